"""Loops over the stored entries of a sparse matrix, by ranges of columns or by rows."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from ..devices import Array
from ..sparse import Columns, Entries
from . import kernel, summing_kernel
from .simd import prefetch_address

SEARCH_FROM = 256  # in a shorter row, a vector pass beats a search's chain of cache misses
LOOK_AHEAD = 12
TILE = 512


@kernel
def _fetch_span(array: Any, span: Any) -> None:
    """Short spans lie far apart, where the processor would not think to read ahead."""
    first, size = array.ctypes.data + np.uintp(span[0] * array.itemsize), span[1] - span[0]
    for offset in range(0, min(size * array.itemsize + 63, 256), 64):
        prefetch_address(first + np.uintp(offset))


def _spans(matrix: Any, columns: slice) -> np.ndarray:
    """Where the columns' entries start and stop, for each row of CSR or each column of CSC."""
    if matrix.format == "csc":
        edges = matrix.indptr[columns.start : columns.stop + 1]
        return np.column_stack([edges[:-1], edges[1:]])
    spans = np.empty((matrix.shape[0], 2), matrix.indptr.dtype)
    _find_spans(matrix.indptr, matrix.indices, columns.start, columns.stop, spans)
    return spans


@kernel
def _find_spans(indptr: Any, indices: Any, start: int, stop: int, spans: Any) -> None:
    start, stop = indices.dtype.type(start), indices.dtype.type(stop)
    for row in range(len(spans)):
        some = indices[indptr[row] : indptr[row + 1]]
        low = high = np.int32(0)
        if len(some) < SEARCH_FROM:
            for at in range(len(some)):
                low, high = np.int32(low + (some[at] < start)), np.int32(high + (some[at] < stop))
        else:
            for power in range(30, -1, -1):
                step = np.int32(1 << power)
                if step <= len(some) - low and some[low + step - 1] < start:
                    low = np.int32(low + step)
                if step <= len(some) - high and some[high + step - 1] < stop:
                    high = np.int32(high + step)
        spans[row, 0], spans[row, 1] = indptr[row] + low, indptr[row] + high


def column_entries(matrix: Any, columns: slice) -> Any:
    if matrix.format != "csr" or matrix.dtype.char == "g":  # Numba has no long double
        return NotImplemented
    spans = _spans(matrix, columns)
    count = int(np.sum(spans[:, 1] - spans[:, 0]))
    rows, found = np.empty(count, np.int32), np.empty(count, np.int32)
    values = np.empty(count, matrix.data.dtype)
    _copy_spans(spans, matrix.indices, matrix.data, columns.start, rows, found, values)
    return Entries(rows, found, values)


@kernel
def _copy_spans(
    spans: Any, indices: Any, data: Any, start: int, rows: Any, columns: Any, values: Any
) -> None:
    to = np.uintp(0)
    for row in range(len(spans)):
        ahead = spans[min(row + LOOK_AHEAD, len(spans) - 1)]
        _fetch_span(indices, ahead)
        _fetch_span(data, ahead)
        for at in range(np.uintp(spans[row, 0]), np.uintp(spans[row, 1])):
            rows[to], columns[to], values[to] = row, indices[at] - start, data[at]
            to += np.uintp(1)


def count_stored(class_codes: np.ndarray, block: Any, values: np.ndarray, classes: Any) -> Any:
    matrix, columns = block.part.data, block.columns
    if matrix.dtype.char == "g":
        return NotImplemented
    width, values = columns.stop - columns.start, values.astype(matrix.dtype)
    counts = np.zeros((len(values), classes.count, width), np.int32)
    strays = np.zeros(width, np.int32)
    by_row, spans = matrix.format == "csr", _spans(matrix, columns)
    # Taking rows class by class keeps one class's counts in cache.
    lines = classes.order if by_row else np.arange(width, dtype=np.int32)
    stored = (lines, spans.take(lines, axis=0), matrix.indices, matrix.data, by_row, columns.start)
    _count_spans(*stored, values, class_codes, counts, strays)
    _add_zeros(counts, np.flatnonzero(values == 0)[0], classes.totals)
    return counts, strays


@kernel
def _count_spans(
    lines: Any,
    spans: Any,
    indices: Any,
    data: Any,
    by_row: bool,
    start: int,
    values: Any,
    classes: Any,
    counts: Any,
    strays: Any,
) -> None:
    for step, line in enumerate(lines):
        ahead = spans[min(step + LOOK_AHEAD, len(spans) - 1)]
        _fetch_span(indices, ahead)
        _fetch_span(data, ahead)
        for at in range(np.uintp(spans[step, 0]), np.uintp(spans[step, 1])):
            class_code = classes[np.uintp(line if by_row else indices[at])]
            column = np.uintp(indices[at] - start if by_row else line)
            cell, slot = data[at], -1
            for one in range(len(values)):
                if cell == values[one] or (cell != cell and values[one] != values[one]):
                    slot = one
            if class_code >= 0 and slot >= 0:
                counts[np.uintp(slot), np.uintp(class_code), column] += 1
            elif slot < 0:
                strays[column] += 1


@kernel
def _add_zeros(counts: Any, zero_slot: int, totals: Any) -> None:
    """Every row that is in no other slot holds a zero."""
    for class_code in range(len(totals)):
        zeros = counts[zero_slot, class_code]
        zeros[:] = totals[class_code]
        for slot in range(len(counts)):
            if slot != zero_slot:
                others = counts[slot, class_code]
                for j in range(len(zeros)):
                    zeros[j] -= others[j]


def group_stored(class_codes: np.ndarray, block: Any, wanted: np.ndarray) -> Any:
    matrix, columns = block.part.data, block.columns
    if matrix.dtype.char == "g":
        return NotImplemented
    data = matrix.data.view(np.int8) if matrix.dtype == bool else matrix.data
    spans, by_row = _spans(matrix, columns), matrix.format == "csr"
    if not by_row and class_codes.min() >= 0:
        start, stop = spans[wanted].astype(np.int64).T
        return Columns(matrix.indices, data, start.copy(), stop - start)
    stored = (spans, matrix.indices, by_row, columns.start, class_codes)
    sizes = np.zeros(columns.stop - columns.start, np.int32)
    _measure_columns(*stored, sizes)
    size = sizes[wanted].astype(np.int64)
    start = size.cumsum() - size
    places = np.full(len(sizes), -1)
    places[wanted] = start
    rows, values = np.empty(size.sum(), np.int32), np.empty(size.sum(), data.dtype)
    _fill_columns(*stored, data, places, rows, values)
    return Columns(rows, values, start, size)


@kernel
def _measure_columns(
    spans: Any, indices: Any, by_row: bool, start: int, classes: Any, sizes: Any
) -> None:
    for line in range(len(spans)):
        _fetch_span(indices, spans[min(line + LOOK_AHEAD, len(spans) - 1)])
        for at in range(np.uintp(spans[line, 0]), np.uintp(spans[line, 1])):
            row, column = (line, indices[at] - start) if by_row else (np.intp(indices[at]), line)
            sizes[np.uintp(column)] += classes[np.uintp(row)] >= 0


@kernel
def _fill_columns(
    spans: Any,
    indices: Any,
    by_row: bool,
    start: int,
    classes: Any,
    data: Any,
    places: Any,
    rows: Any,
    values: Any,
) -> None:
    """`places` says where each column's next entry goes, or is negative to skip the column."""
    for line in range(len(spans)):
        ahead = spans[min(line + LOOK_AHEAD, len(spans) - 1)]
        _fetch_span(indices, ahead)
        _fetch_span(data, ahead)
        for at in range(np.uintp(spans[line, 0]), np.uintp(spans[line, 1])):
            row, column = (line, indices[at] - start) if by_row else (np.intp(indices[at]), line)
            to = places[np.uintp(column)]
            if to >= 0 and classes[np.uintp(row)] >= 0:
                rows[np.uintp(to)], values[np.uintp(to)] = row, data[at]
                places[np.uintp(column)] = to + 1


def count_cut(class_codes: np.ndarray, cut: Any, classes: Any) -> np.ndarray:
    bounds = np.ascontiguousarray(cut.levels.highest[:-1])
    counts = np.empty((cut.slots, classes.count, bounds.shape[1]), np.int32)
    _count_cut(
        *cut.stored, bounds, cut.missing_slots, cut.zero_slot, class_codes, classes.totals, counts
    )
    return counts


@kernel
def _count_cut(
    rows: Any,
    values: Any,
    start: Any,
    size: Any,
    bounds: Any,
    missing_slots: int,
    zero_slot: Any,
    classes: Any,
    totals: Any,
    counts: Any,
) -> None:
    """Every row starts as a zero, and each entry moves one to the slot of its value."""
    slots = np.empty(TILE, np.int32)
    for left in range(0, len(size), TILE):
        zero_slots = zero_slot[left : left + TILE]
        for slot in range(counts.shape[0]):
            for class_code in range(counts.shape[1]):
                some, total = counts[slot, class_code, left:], totals[class_code]
                for j in range(len(zero_slots)):
                    some[j] = total if zero_slots[j] == slot else 0
        for j in range(left, left + len(zero_slots)):
            table, zeros = counts[:, :, j], counts[zero_slot[j], :, j]
            for first in range(start[j], start[j] + size[j], TILE):
                cells = values[first : min(first + TILE, start[j] + size[j])]
                for i in range(len(cells)):
                    slots[i] = missing_slots if cells[i] == cells[i] else 0
                for level in range(len(bounds)):
                    bound = bounds[level, j]
                    for i in range(len(cells)):
                        slots[i] += cells[i] > bound
                for i in range(len(cells)):
                    own = np.uintp(classes[np.uintp(rows[np.uintp(first + i)])])
                    table[np.uintp(slots[i]), own] += 1
                    zeros[own] -= 1


def _arrays(matrix: Any) -> tuple[Array, Array, Array]:
    """Unsigned indices need no test for wrapping, and one width needs one compilation."""
    starts, columns = (
        np.require(one, np.int32, ["C", "W"]).view(np.uint32)
        for one in (matrix.indptr, matrix.indices)
    )
    return starts, columns, np.require(matrix.data, np.float64, ["C", "W"])


def sparse_design(x: Any, weights: Array | None, origin: Array) -> Any:
    (rows, width), moved = x.shape, np.flatnonzero(origin)
    # Each row begins with the ones and the moved columns, in places of their own.
    places = np.zeros(width, np.uint32)
    places[moved] = 1 + np.arange(len(moved))
    leading = np.append(0, 1 + moved).astype(np.uint32), np.append(1.0, -origin[moved])
    room = x.nnz + rows * (1 + len(moved))
    out = np.zeros(rows + 1, np.uint32), np.empty(room, np.uint32), np.empty(room)
    roots = np.ones(rows) if weights is None else np.sqrt(weights)
    _design(*_arrays(x), roots, places, *leading, *out)
    starts, columns, values = out[0].view(np.int32), out[1].view(np.int32), out[2]
    return csr_array((values[: starts[-1]], columns[: starts[-1]], starts), shape=(rows, 1 + width))


@kernel
def _design(
    starts: Array,
    columns: Array,
    values: Array,
    roots: Array,
    places: Array,
    first_columns: Array,
    first_values: Array,
    out_starts: Array,
    out_columns: Array,
    out_values: Array,
) -> None:
    end, one = np.uint64(0), np.uint64(1)
    for row in range(len(roots)):
        root, first = roots[row], end
        if root > 0:
            for at in range(len(first_columns)):
                out_columns[end], out_values[end] = first_columns[at], first_values[at] * root
                end += one
            for entry in range(starts[row], starts[row + 1]):
                place = places[columns[entry]]
                if place > 0:
                    out_values[first + place] = (values[entry] + first_values[place]) * root
                else:
                    out_columns[end], out_values[end] = columns[entry] + 1, values[entry] * root
                    end += one
        out_starts[row + 1] = end


def add_sparse_gram(matrix: Any, weights: Array, gram: Array) -> None:
    _add_gram(*_arrays(matrix), np.require(weights, None, ["C", "W"]), gram)


@kernel
def _add_gram(starts: Array, columns: Array, values: Array, weights: Array, gram: Array) -> None:
    for row in range(len(weights)):
        stop = starts[row + 1]
        for entry in range(starts[row], stop):
            column, value = columns[entry], values[entry] * weights[row]
            for other in range(entry, stop):
                beside = columns[other]
                gram[min(column, beside), max(column, beside)] += value * values[other]


def quadratic_forms(matrix: Any, metric: Array) -> Array:
    out = np.empty(matrix.shape[0])
    _quadratic_forms(*_arrays(matrix), np.require(metric, None, ["C", "W"]), out)
    return out


@summing_kernel
def _quadratic_forms(
    starts: Array, columns: Array, values: Array, metric: Array, out: Array
) -> None:
    for row in range(len(out)):
        total, stop = 0.0, starts[row + 1]
        for entry in range(starts[row], stop):
            column = columns[entry]
            along = -0.5 * metric[column, column] * values[entry]
            for other in range(entry, stop):
                along += metric[column, columns[other]] * values[other]
            total += along * values[entry]
        out[row] = 2 * total
