"""Counts and products of 2-bit genotype calls, 32 at a time in a 64-bit word.

The codes are 00 and 11 for the two homozygotes, 10 for a heterozygote and 01 for a missing call.
Copies of the calls are made read-only, as the mapped file is, so that each kernel compiles once.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..ops import call_masks, read_only
from . import kernel, scratch
from .simd import LANES, add_chosen_runs, add_run, popcount, set_run

CALLS = 32  # in a word
ONE = np.uint64(1)
MAX_MASKED_CLASSES = 64  # each takes a pass over the words, so with more it pays to unpack them
TILE_SNPS, TILE_WORDS = 1024, 64
STEPS = (0.0, 1.0, 2.0, -1.0)  # from a SNP's origin, for each code that `_recode` gives


def unpack_calls(packed: NDArray, values: NDArray) -> NDArray:
    of_byte = values[np.arange(256)[:, None] >> [0, 2, 4, 6] & 3].view(np.uint32)[:, 0]
    cells = np.empty(packed.shape, np.uint32)
    _look_up(read_only(np.ascontiguousarray(packed)).reshape(-1), of_byte, cells.reshape(-1))
    return cells.view(np.int8)


@kernel
def _look_up(packed: NDArray, of_byte: NDArray, cells: NDArray) -> None:
    for at in range(len(packed)):
        cells[at] = of_byte[packed[at]]


def count_calls(packed: NDArray, classes: Any) -> NDArray:
    if classes.count > MAX_MASKED_CLASSES:
        return NotImplemented
    counts = np.empty((4, classes.count, len(packed)), np.int32)
    masks = call_masks(classes.on_host == np.arange(classes.count)[:, None], np.uint64)
    packed = read_only(np.ascontiguousarray(packed))
    _count(packed, masks, np.empty_like(masks[0]), classes.totals_on_host, counts)
    return counts


@kernel
def _count(
    packed: NDArray, masks: NDArray, words: NDArray, totals: NDArray, counts: NDArray
) -> None:
    for j in range(len(packed)):
        _copy(packed[j], words)
        for c in range(len(masks)):
            mask, low, high, both = masks[c], 0, 0, 0
            for at in range(len(words)):
                low_bits, high_bits = words[at] & mask[at], words[at] >> ONE & mask[at]
                low += popcount(low_bits)
                high += popcount(high_bits)
                both += popcount(low_bits & high_bits)
            counts[0, c, j] = totals[c] - low - high + both
            counts[1, c, j], counts[2, c, j], counts[3, c, j] = low - both, high - both, both


def call_sums(
    packed: NDArray, values: NDArray, origin: NDArray, weighting: Any
) -> tuple[NDArray, ...]:
    columns, weights, used = map(np.ascontiguousarray, weighting)
    width, size = len(packed), columns.shape[1]
    sums, counts = scratch(-(-(size + 2) // LANES), width, LANES), np.zeros((2, width))
    second_alleles = np.abs(origin - values[0]).astype(np.uint8)  # of the origin
    packed, (mask,) = read_only(np.ascontiguousarray(packed)), call_masks(used[None], np.uint64)
    _sums(
        packed,
        second_alleles,
        mask,
        columns,
        weights,
        scratch(16 * CALLS // 2, LANES),
        sums,
        counts,
    )
    sums = sums.transpose(1, 0, 2).reshape(width, -1)
    sign = np.where((second_alleles == 2) == (values[0] == 2), 1.0, -1.0)
    return sums[:, :size] * sign[:, None], sums[:, size], sums[:, size + 1] * sign, *counts


@kernel
def _sums(
    packed: NDArray,
    origin: NDArray,
    used: NDArray,
    columns: NDArray,
    weights: NDArray,
    table: NDArray,
    sums: NDArray,
    counts: NDArray,
) -> None:
    """Two rows can add only 16 things to a SNP's sums, so these are tabulated for all SNPs."""
    words, recoded = np.zeros(TILE_WORDS, np.uint64), np.empty(TILE_WORDS, np.uint64)
    tile = np.empty((TILE_WORDS, TILE_SNPS + 8), np.uint64)  # so its rows use other cache sets
    terms = np.empty((4 * CALLS, LANES))
    for left in range(0, len(packed), TILE_SNPS):
        width = min(TILE_SNPS, len(packed) - left)
        for top in range(0, len(used), TILE_WORDS):
            mask = used[top : top + TILE_WORDS]
            for j in range(width):
                _copy(packed[left + j][8 * top : 8 * (top + TILE_WORDS)], words)
                missing, moved = _recode(words, mask, origin[left + j], recoded)
                counts[0, left + j] += missing
                counts[1, left + j] += moved
                for at in range(len(mask)):
                    tile[at, j] = recoded[at]
            for at in range(len(mask)):
                for group in range(len(sums)):
                    _tabulate(columns, weights, (top + at) * CALLS, group * LANES, terms, table)
                    line, out = tile[at], sums[group, left:]
                    for j in range(width):
                        add_chosen_runs(table, line[j], out, (j, 0))


@kernel
def _recode(words: NDArray, mask: NDArray, origin: int, recoded: NDArray) -> tuple[int, int]:
    """Code each call by its step from the origin, and count the missing and the moved calls.

    Steps are in copies of the second allele, or of the first if the origin has none of that.
    """
    missing, moved = 0, 0
    for at in range(len(mask)):
        low, high = words[at] & mask[at], words[at] >> ONE & mask[at]
        first, mixed, second = mask[at] & ~(low | high), high & ~low, high & low
        odd = first | second if origin == 1 else mixed
        far = second if origin == 0 else first
        recoded[at] = odd | far << ONE
        missing += popcount(low & ~high)
        moved += popcount(odd | far)
    return missing, moved


@kernel
def _tabulate(
    columns: NDArray, weights: NDArray, top: int, first: int, terms: NDArray, table: NDArray
) -> None:
    """What each pair of a word's rows adds to LANES of the sums, for each pair of codes.

    The sums are the products with the columns, then the weighted squares and cubes.
    """
    rows, size = columns.shape
    for i in range(CALLS):
        for lane in range(LANES):
            k, term = first + lane, 0.0
            if top + i < rows:
                term = columns[top + i, k] if k < size else weights[top + i]
            for code in range(4):
                step = STEPS[code]
                power = step if k < size else step * step if k == size else step * step * step
                terms[4 * i + code, lane] = power * term
    for pair in range(CALLS // 2):
        for codes in range(16):
            set_run(1.0, terms, table, (8 * pair + (codes & 3), 0), (16 * pair + codes, 0))
            add_run(1.0, terms, table, (8 * pair + 4 + (codes >> 2), 0), (16 * pair + codes, 0))


@kernel
def _copy(calls: NDArray, words: NDArray) -> None:
    """A SNP may start at any byte, and need not fill its last word."""
    target = words.view(np.uint8)
    for at in range(len(calls)):
        target[at] = calls[at]
