"""The tables of pairs by population count, and their bounds, for a tile of right columns at once.

Every innermost loop goes along the tile, so all of the arithmetic is in vectors.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import kernel, scratch
from .simd import BIT_LANES, count_common_bits

BOUND, DF, ROWS, SHARES, LEVELS, CLASSES = range(6)  # the rows of `sums`


def promising_pairs(
    starts: NDArray, left: Any, right: Any, edges: NDArray, interaction: bool, least: Any
) -> tuple[NDArray, NDArray, NDArray]:
    room = len(left) * len(right)  # of which only the pages that are filled take memory
    first, second = np.empty((2, room), np.int32)
    tables = np.empty((room, left.levels, right.levels, len(edges) - 1), np.int32)
    one = [np.ascontiguousarray(np.moveaxis(array, 2, 0)) for array in (left.cells, left.totals)]
    other = [_in_tiles(array) for array in (right.cells, right.totals.astype(float))]
    options = starts, len(right), edges, interaction, least
    found = _search((*one, *other), options, first, second, tables)
    return first[:found], second[:found], tables[:found].copy()


def _in_tiles(array: NDArray) -> NDArray:
    """(a, b, columns) as (tiles, a, b, BIT_LANES), padded with zeros."""
    tiles = scratch(-(-array.shape[2] // BIT_LANES), *array.shape[:2], BIT_LANES).view(array.dtype)
    for number, tile in enumerate(tiles):
        some = array[:, :, number * BIT_LANES : (number + 1) * BIT_LANES]
        tile[:, :, : some.shape[2]] = some
    return tiles


@kernel
def _search(sides: tuple, options: tuple, first: NDArray, second: NDArray, tables: NDArray) -> int:
    left, left_totals, right, right_totals = sides
    starts, width, edges, interaction, least = options
    (_, down, across, classes), lanes, found = tables.shape, right.shape[3], 0
    counts = np.empty((left.shape[1] + 1, right.shape[1] + 1, classes, lanes))
    margins, sums = np.empty((down + across + 1, classes, lanes)), np.empty((6, lanes))
    for tile in range(len(right)):
        for i in range(len(left)):
            if starts[i] >= min((tile + 1) * lanes, width):
                break
            _count(left[i], left_totals[i], right[tile], right_totals[tile], edges, counts)
            _bound(counts, down, across, interaction, margins, sums)
            for j in range(max(starts[i] - tile * lanes, 0), min(width - tile * lanes, lanes)):
                if sums[BOUND, j] >= least[int(sums[DF, j])]:
                    first[found], second[found] = i, tile * lanes + j
                    for a, b, k in np.ndindex(down, across, classes):
                        tables[found, a, b, k] = counts[a, b, k, j]
                    found += 1
    return found


@kernel
def _count(
    left: NDArray,
    left_totals: NDArray,
    right: NDArray,
    right_totals: NDArray,
    edges: NDArray,
    counts: NDArray,
) -> None:
    """`counts` (left slots, right slots, classes, tile). The last slots follow from the totals."""
    down, across, lanes = len(left), len(right), counts.shape[3]
    for k in range(len(edges) - 1):
        for b in range(across):  # outside, so that a right plane stays in the first-level cache
            for a in range(down):
                words = edges[k], edges[k + 1]
                count_common_bits(left, right, (a, b), words, counts, (a, b, k, 0))
        for b in range(across + 1):
            for j in range(lanes):
                counts[down, b, k, j] = right_totals[b, k, j]
        for a in range(down):
            for j in range(lanes):
                counts[a, across, k, j] = left_totals[a, k]
            for b in range(across):
                for j in range(lanes):
                    counts[a, across, k, j] -= counts[a, b, k, j]
            for b in range(across + 1):
                for j in range(lanes):
                    counts[down, b, k, j] -= counts[a, b, k, j]


@kernel
def _bound(
    counts: NDArray, down: int, across: int, interaction: bool, margins: NDArray, sums: NDArray
) -> None:
    """Puts the bounds on G and on df in the first two rows of `sums`. The rest is work space."""
    (classes, lanes), last = counts.shape[2:], down + across
    margins.fill(0)
    sums.fill(0)
    for k in range(classes):
        for a in range(down):
            for b in range(across):
                for j in range(lanes):
                    margins[a, k, j] += counts[a, b, k, j]
                for j in range(lanes):
                    margins[down + b, k, j] += counts[a, b, k, j]
            for j in range(lanes):
                margins[last, k, j] += margins[a, k, j]
        for j in range(lanes):
            sums[CLASSES, j] += min(margins[last, k, j], 1.0)
    for level in range(last):
        for j in range(lanes):
            sums[ROWS, j] = margins[level, 0, j]
        for k in range(1, classes):
            for j in range(lanes):
                sums[ROWS, j] += margins[level, k, j]
        for j in range(lanes):
            sums[LEVELS, j] += min(sums[ROWS, j], 1.0)
    # A cell's share of class k becomes margins[a, k] * margins[down + b, k].
    for k in range(classes):
        for a in range(down):
            for j in range(lanes):
                total = margins[last, k, j]
                margins[a, k, j] = margins[a, k, j] / max(total, 1.0) if interaction else total
    if not interaction:
        margins[down:last].fill(1)
    for a in range(down):
        for b in range(across):
            for j in range(lanes):
                sums[ROWS, j] = sums[SHARES, j] = 0
            for k in range(classes):
                for j in range(lanes):
                    sums[ROWS, j] += counts[a, b, k, j]
                    sums[SHARES, j] += margins[a, k, j] * margins[down + b, k, j]
            for j in range(lanes):
                sums[DF, j] += min(sums[ROWS, j], 1.0)
            for k in range(classes):
                for j in range(lanes):  # both are scaled alike, which saves a division
                    observed = counts[a, b, k, j] * sums[SHARES, j]
                    fitted = sums[ROWS, j] * margins[a, k, j] * margins[down + b, k, j]
                    term = counts[a, b, k, j] * (observed - fitted) * (observed + 5 * fitted)
                    sums[BOUND, j] += term / (fitted * (2 * observed + fitted) + 1e-300)
    for j in range(lanes):
        cells = sums[DF, j]
        free = max(cells - sums[LEVELS, j] + 1, 1.0) * (cells >= 4) if interaction else cells - 1
        sums[DF, j] = free * (sums[CLASSES, j] - 1)
