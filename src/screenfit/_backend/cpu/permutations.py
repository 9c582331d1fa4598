"""Permuted counts by population count: rows are bits, and a product is popcount(a & b)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import kernel, scratch, strided_rows
from .simd import BIT_LANES, count_common_bits
from .sorted import scramble

LEAST_TABLES = 256  # that are summed side by side


def random_keys(fixed: NDArray, origin: int, numbers: slice, top_bits: int, mask: int) -> NDArray:
    keys = np.empty((numbers.stop - numbers.start, len(fixed)), np.uint64)
    first = (origin + numbers.start * len(fixed)) % (1 << 64)
    _random_keys(fixed, *np.array([first, top_bits, mask], np.uint64), keys)
    return keys


@kernel
def _random_keys(
    fixed: NDArray, counter: NDArray, top_bits: NDArray, mask: NDArray, keys: NDArray
) -> None:
    for b in range(len(keys)):
        row = keys[b]
        for i in range(len(row)):
            row[i] = scramble(counter + np.uint64(i)) >> top_bits & ~mask | fixed[i]
        counter += np.uint64(len(row))


def count_permuted(cells: NDArray, values: NDArray, labels: Any) -> NDArray:
    def pack_labels() -> NDArray:
        octets = np.packbits(labels.onehot(np.bool_), axis=1, bitorder="little")
        return np.pad(octets, ((0, 0), (0, -octets.shape[1] % 8))).view(np.uint64)

    by_class, width = labels.form("bits", pack_labels), cells.shape[1]
    tiles = -(-width // BIT_LANES)
    by_level = scratch(tiles, len(values), by_class.shape[1], BIT_LANES).view(np.uint64)
    for first, flat, stride, length in strided_rows(cells):
        _pack_columns(flat, stride, len(cells), values.astype(cells.dtype), by_level, first, length)
    counts = np.empty((len(values), len(by_class), tiles * BIT_LANES), np.int32)
    _count_bits(by_level, by_class, counts)
    return counts.reshape(len(values), labels.count - 1, len(labels.codes), -1)[..., :width]


@kernel
def _count_bits(by_level: NDArray, by_class: NDArray, counts: NDArray) -> None:
    for tile in range(len(by_level)):
        bits, words = by_level[tile], (0, by_class.shape[1])
        for slot in range(len(counts)):
            for row in range(len(by_class)):
                count_common_bits(
                    by_class, bits, (row, slot), words, counts, (slot, row, tile * BIT_LANES)
                )


@kernel
def _pack_columns(
    flat: NDArray, stride: int, rows: int, values: NDArray, bits: NDArray, first: int, width: int
) -> None:
    words = np.empty(width, np.uint64)
    for word in range(-(-rows // 64)):
        for slot in range(len(values)):
            value = values[slot]
            words[:] = 0
            for row in range(64 * word, min(64 * word + 64, rows)):
                cells, bit = flat[row * stride : row * stride + width], np.uint64(1 << (row & 63))
                for j in range(width):
                    match = (cells[j] == value) | ((cells[j] != cells[j]) & (value != value))
                    words[j] |= bit if match else np.uint64(0)
            for j in range(width):
                bits[(first + j) // BIT_LANES, slot, word, (first + j) % BIT_LANES] = words[j]


def sum_table_terms(
    inner: NDArray,
    slot_totals: NDArray,
    class_totals: NDArray,
    missing_slots: int,
    table: NDArray,
    offset: NDArray,
    factor: float,
) -> NDArray:
    slots, classes, permutations, width = inner.shape
    out = np.empty((permutations, width))
    repeats = min(max(LEAST_TABLES // width, 1), permutations)  # so that loops are long
    slot_totals, offset = np.tile(slot_totals, repeats), np.tile(offset, repeats)
    flat = np.ascontiguousarray(inner).reshape(slots, classes, -1)
    _sum_table_terms(
        flat, slot_totals, class_totals, missing_slots, table, offset, factor, out.reshape(-1)
    )
    return out


@kernel
def _sum_table_terms(
    inner: NDArray,
    slot_totals: NDArray,
    class_totals: NDArray,
    missing_slots: int,
    table: NDArray,
    offset: NDArray,
    factor: float,
    out: NDArray,
) -> None:
    (slots, classes, tables), step = inner.shape, len(offset)
    sums, left_in_class = np.empty(step, np.int64), np.empty(step, np.int32)
    left_in_slot = np.empty((slots, step), np.int32)
    for first in range(0, tables, step):
        width, found = min(step, tables - first), out[first:]
        for j in range(width):
            sums[j] = offset[j]
        for slot in range(slots):
            for j in range(width):
                left_in_slot[slot, j] = slot_totals[slot, j]
        for class_code in range(classes + 1):
            left_in_class[:] = class_totals[class_code]
            for slot in range(slots + 1):
                if slot == missing_slots:
                    for j in range(width):
                        sums[j] -= table[np.uint32(left_in_class[j])]
                if slot == slots:
                    cells = left_in_class
                else:
                    cells = (
                        inner[slot, class_code, first:]
                        if class_code < classes
                        else left_in_slot[slot]
                    )
                    for j in range(width):
                        left_in_class[j] -= cells[j]
                    if class_code < classes:
                        for j in range(width):
                            left_in_slot[slot, j] -= cells[j]
                if slot >= missing_slots:
                    for j in range(width):
                        sums[j] += table[np.uint32(cells[j])]
        for j in range(width):
            found[j] = sums[j] * factor


def tally(
    statistics: NDArray,
    threshold: NDArray,
    weight: NDArray,
    group: NDArray,
    groups: int,
) -> tuple[NDArray, NDArray]:
    matched, tops = np.zeros(len(group), np.int64), np.zeros((groups, len(statistics)))
    _tally(np.ascontiguousarray(statistics), threshold, weight, group, matched, tops)
    return matched, tops


@kernel
def _tally(
    statistics: NDArray,
    threshold: NDArray,
    weight: NDArray,
    group: NDArray,
    matched: NDArray,
    tops: NDArray,
) -> None:
    for b in range(len(statistics)):
        row = statistics[b]
        for j in range(len(row)):
            matched[j] += (row[j] if row[j] > 0 else 0.0) >= threshold[j]
        for j in range(len(row)):
            if row[j] * weight[j] > tops[np.uintp(group[j]), b]:
                tops[np.uintp(group[j]), b] = row[j] * weight[j]
