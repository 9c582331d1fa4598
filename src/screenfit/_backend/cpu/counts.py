"""Counting without one-hot matrices, and sums over tables of counts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import kernel, strided_rows

TILE = 2048  # columns whose counters stay in the first-level cache
MAX_MASKED_CELLS = 24  # beyond this, a pass for each cell of a column's table is the slower way


def count_values(block: NDArray, values: NDArray, classes: Any) -> NDArray:
    width = block.shape[1]
    counts = np.zeros((len(values), classes.count, width), np.int32)
    values = values.astype(block.dtype)
    if width >= 16 and abs(block.strides[1]) < abs(block.strides[0]):
        count, codes, lines = _count_by_rows, (classes.order, classes.totals), strided_rows(block)
    elif len(values) * classes.count <= MAX_MASKED_CELLS:
        count, codes, lines = _count_by_masks, classes.codes.astype("i1"), strided_rows(block.T, 0)
    else:
        count, codes, lines = _count_by_cells, classes.codes, strided_rows(block.T, 0)
    for first, flat, stride, length in lines:
        count(flat, stride, values, codes, counts, first, length)
    return counts


@kernel
def _count_by_rows(
    flat: NDArray,
    stride: int,
    values: NDArray,
    classes: tuple,
    counts: NDArray,
    first: int,
    width: int,
) -> None:
    """Add `row == value` into byte counters, class by class, and empty them before they wrap."""
    order, totals = classes
    partial = np.zeros((len(values), TILE), np.uint8)
    for left in range(0, width, TILE):
        size = min(TILE, width - left)
        stop = 0
        for class_code in range(len(totals)):
            start, stop = stop, stop + totals[class_code]
            for batch in range(start, stop, 255):
                for row in order[batch : min(batch + 255, stop)]:
                    cells = flat[row * stride + left : row * stride + left + size]
                    for slot in range(len(values)):
                        value, counter = values[slot], partial[slot]
                        if value == value:
                            for j in range(size):
                                counter[j] += np.uint8(cells[j] == value)
                        else:
                            for j in range(size):
                                counter[j] += np.uint8(cells[j] != cells[j])
                for slot in range(len(values)):
                    total, counter = counts[slot, class_code, first + left :], partial[slot]
                    for j in range(size):
                        total[j] += counter[j]
                        counter[j] = 0


@kernel
def _count_by_masks(
    flat: NDArray,
    stride: int,
    values: NDArray,
    codes: NDArray,
    counts: NDArray,
    first: int,
    width: int,
) -> None:
    """For contiguous columns: one vector pass over a cached stretch for each cell of the table."""
    rows = len(codes)
    for j in range(width):
        for top in range(0, rows, 8192):
            size = min(8192, rows - top)
            cells, labels = flat[j * stride + top :], codes[top:]
            for slot in range(len(values)):
                value = values[slot]
                for class_code in range(counts.shape[1]):
                    label, total = np.int8(class_code), np.uint16(0)
                    if value == value:
                        for i in range(size):
                            total = np.uint16(total + ((cells[i] == value) & (labels[i] == label)))
                    else:
                        for i in range(size):
                            total = np.uint16(
                                total + ((cells[i] != cells[i]) & (labels[i] == label))
                            )
                    counts[slot, class_code, first + j] += total


@kernel
def _count_by_cells(
    flat: NDArray,
    stride: int,
    values: NDArray,
    codes: NDArray,
    counts: NDArray,
    first: int,
    width: int,
) -> None:
    rows = len(codes)
    slots = np.empty(rows, np.int8)
    table = np.empty((counts.shape[1] + 1, len(values) + 1), np.int32)
    for j in range(width):
        _find_values(flat[j * stride : j * stride + rows], values, slots)
        table[:] = 0
        for i in range(rows):
            table[np.uint32(codes[i] + 1), np.uint32(slots[i] + 1)] += 1
        for slot in range(len(values)):
            for class_code in range(counts.shape[1]):
                counts[slot, class_code, first + j] = table[class_code + 1, slot + 1]


def find_values(cells: NDArray, values: NDArray) -> NDArray:
    codes = np.empty(len(cells), np.int8)
    _find_values(np.ascontiguousarray(cells), values.astype(cells.dtype), codes)
    return codes


@kernel
def _find_values(cells: NDArray, values: NDArray, codes: NDArray) -> None:
    for top in range(0, len(cells), TILE):
        some, found = cells[top : top + TILE], codes[top : top + TILE]
        found[:] = -1
        for slot in range(len(values)):
            value, step = values[slot], np.int8(slot + 1)
            for i in range(len(some)):
                match = (some[i] == value) | ((some[i] != some[i]) & (value != value))
                found[i] += step if match else np.int8(0)


def count_entries(
    codes: NDArray, rows: NDArray, columns: NDArray, shape: tuple[int, int], classes: Any
) -> NDArray:
    counts = np.zeros((shape[0], classes.count, shape[1]), np.int32)
    _count_entries(codes, rows, columns, classes.codes, counts)
    return counts


@kernel
def _count_entries(
    codes: NDArray, rows: NDArray, columns: NDArray, classes: NDArray, counts: NDArray
) -> None:
    for at in range(len(codes)):
        class_code = classes[np.uintp(rows[at])]
        if class_code >= 0 and codes[at] >= 0:
            counts[np.uintp(codes[at]), np.uintp(class_code), np.uintp(columns[at])] += 1


def lookup_sum(counts: NDArray, table: NDArray) -> NDArray:
    sums = np.zeros((len(table), counts.shape[1]), table.dtype)
    _lookup_sum(np.ascontiguousarray(counts, np.int32), table, sums)
    return sums


@kernel
def _lookup_sum(counts: NDArray, table: NDArray, sums: NDArray) -> None:
    for left in range(0, counts.shape[1], TILE // 2):
        for i in range(counts.shape[0]):
            some = counts[i, left : left + TILE // 2]
            for term in range(len(table)):
                total, values = sums[term, left:], table[term]
                for j in range(len(some)):
                    total[j] += values[np.uint32(some[j])]


def highest_mean(grid: NDArray, values: NDArray, class_totals: NDArray) -> NDArray:
    classes, levels = np.zeros(grid.shape[2], np.int64), np.flatnonzero(values.any(axis=1))
    _highest_mean(*map(np.ascontiguousarray, (grid, values, class_totals)), levels, classes)
    return classes


@kernel
def _highest_mean(
    grid: NDArray, values: NDArray, totals: NDArray, levels: NDArray, classes: NDArray
) -> None:
    shared = totals.shape[1] == 1
    for left in range(0, grid.shape[2], TILE // 4):
        width = min(TILE // 4, grid.shape[2] - left)
        best, sums, found = np.zeros(width), np.zeros(width), classes[left:]
        for at in range(grid.shape[1]):
            for level in levels:
                cells, own = grid[level, at, left:], values[level, left:]
                for j in range(width):
                    sums[j] += cells[j] * own[j]
            one, each = totals[at, 0], totals[at, left:]
            for j in range(width):
                mean = sums[j] / (one if shared else each[j])  # NaN for 0 / 0, which never wins
                found[j] = at if mean > best[j] else found[j]
                best[j], sums[j] = mean if mean > best[j] else best[j], 0.0
