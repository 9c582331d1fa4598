"""Searches in sorted columns."""

from typing import Any

import numpy as np

from . import kernel, strided_rows


def count_up_to(
    values: np.ndarray, start: np.ndarray, size: np.ndarray, targets: np.ndarray, inclusive: bool
) -> np.ndarray:
    counts = np.empty(targets.shape, np.int64)
    _count_up_to(values, start, size, np.ascontiguousarray(targets), inclusive, counts)
    return counts


@kernel
def _count_up_to(
    values: Any, start: Any, size: Any, targets: Any, inclusive: bool, counts: Any
) -> None:
    for i in range(targets.shape[0]):
        for j in range(targets.shape[1]):
            low, high, target = start[j], start[j] + size[j], targets[i, j]
            while low < high:
                middle = (low + high) >> 1
                if values[middle] < target or (inclusive and values[middle] == target):
                    low = middle + 1
                else:
                    high = middle
            counts[i, j] = low - start[j]


def count_bounds_passed(block: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    if abs(block.strides[1]) > abs(block.strides[0]):
        return NotImplemented  # NumPy is as quick down contiguous columns
    codes = np.empty(block.shape, np.int8)
    for first, flat, stride, width in strided_rows(block):
        _count_bounds_passed(flat, stride, np.ascontiguousarray(bounds), codes, first, width)
    return codes


@kernel
def _count_bounds_passed(
    flat: Any, stride: int, bounds: Any, codes: Any, first: int, width: int
) -> None:
    for i in range(len(codes)):
        cells, found = flat[i * stride : i * stride + width], codes[i, first:]
        for j in range(width):
            found[j] = -np.int8(cells[j] != cells[j])
        for level in range(len(bounds)):
            bound = bounds[level, first:]
            for j in range(width):
                found[j] += np.int8(cells[j] > bound[j])


def sorted_gaps(values: np.ndarray, columns: Any, classes: Any, units: float, base: int) -> Any:
    if columns.sparse is not None:
        return NotImplemented
    found = np.zeros((5, len(columns.edges) - 1), np.int64)
    _sorted_gaps(
        values, columns.rows, columns.edges, classes.codes, classes.totals, units, base, found
    )
    return tuple(found)


@kernel
def _sorted_gaps(
    values: Any, rows: Any, edges: Any, codes: Any, totals: Any, units: float, base: int, found: Any
) -> None:
    below, inverse = np.empty(len(totals)), np.empty(len(totals))
    for j in range(len(edges) - 1):
        column, order = values[edges[j] : edges[j + 1]], rows[edges[j] : edges[j + 1]]
        size = len(column)
        below[:] = totals
        while size and column[size - 1] != column[size - 1]:
            size -= 1
            below[codes[order[size]]] -= 1
        for klass in range(len(totals)):
            inverse[klass] = 1 / below[klass]
            found[3, j] += below[klass] > 0
        below[:] = 0
        best = levels = commonest = start = 0
        for i in range(size):
            below[np.uint32(codes[np.uintp(order[i])])] += 1
            if i + 1 < size and column[i] == column[i + 1]:
                continue
            high, low, lagging = 0.0, np.inf, 0
            for klass in range(len(totals)):
                share = below[klass] * inverse[klass]
                lagging = klass if share < low else lagging
                high, low = share if share > high else high, share if share < low else low
            best = max(best, int((high - low) * units + 0.5) * base + (base - 1 - lagging))
            levels, commonest, start = levels + 1, max(commonest, i + 1 - start), i + 1
        found[0, j], found[1, j], found[2, j], found[4, j] = best, size, levels, commonest
