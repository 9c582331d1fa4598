"""Loops over the stored entries of a sparse matrix, by ranges of columns or by rows."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from ..sparse import Columns, Entries, Sparse
from . import kernel, summing_kernel
from .simd import prefetch_address

SEARCH_FROM = 256  # in a shorter row, a vector pass beats a search's chain of cache misses
LOOK_AHEAD = 12
TILE = 512

# A range of columns, as the *lines* that the matrix stores: the rows of CSR or the columns of CSC.
# The fields are where each line's entries start and stop, the indices, the data, whether the lines
# are rows, and the first column.
Lines: TypeAlias = tuple[NDArray, NDArray, NDArray, bool, int]


def _lines(matrix: Sparse, columns: slice) -> Lines:
    if matrix.format == "csc":
        edges = matrix.indptr[columns.start : columns.stop + 1]
        spans = np.column_stack([edges[:-1], edges[1:]])
    else:
        spans = np.empty((matrix.shape[0], 2), matrix.indptr.dtype)
        _find_spans(matrix.indptr, matrix.indices, columns.start, columns.stop, spans)
    data = matrix.data.view(np.int8) if matrix.dtype == bool else matrix.data
    return spans, matrix.indices, data, matrix.format == "csr", columns.start


@kernel
def _find_spans(indptr: NDArray, indices: NDArray, start: int, stop: int, spans: NDArray) -> None:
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


@kernel
def _fetch(array: NDArray, spans: NDArray, line: int) -> None:
    """Ask for the entries of a line to come, which lie where the processor would not look."""
    line = min(line + LOOK_AHEAD, len(spans) - 1)
    start, size = spans[line, 0] * array.itemsize, spans[line, 1] - spans[line, 0]
    for offset in range(0, min(size * array.itemsize + 63, 256), 64):
        prefetch_address(array.ctypes.data + np.uintp(start + offset))


def column_entries(matrix: Sparse, columns: slice) -> Entries:
    if matrix.format != "csr" or matrix.dtype.char in "g?":  # Numba has no long double
        return NotImplemented
    lines = _lines(matrix, columns)
    count = int(np.diff(lines[0]).sum())
    entries = Entries(*(np.empty(count, kind) for kind in (np.int32, np.int32, matrix.dtype)))
    _copy(lines, *entries)
    return entries


@kernel
def _copy(lines: Lines, rows: NDArray, columns: NDArray, values: NDArray) -> None:
    (spans, indices, data, _, start), to = lines, np.uintp(0)
    for row in range(len(spans)):
        _fetch(indices, spans, row)
        _fetch(data, spans, row)
        for at in range(np.uintp(spans[row, 0]), np.uintp(spans[row, 1])):
            rows[to], columns[to], values[to] = row, indices[at] - start, data[at]
            to += np.uintp(1)


def count_stored(
    class_codes: NDArray, block: Any, values: NDArray, classes: Any
) -> tuple[NDArray, NDArray]:
    if block.part.data.dtype.char == "g":
        return NotImplemented
    spans, indices, data, by_row, start = _lines(block.part.data, block.columns)
    counts = np.zeros((len(values), classes.count, block.shape[1]), np.int32)
    strays = np.zeros(block.shape[1], np.int32)
    # Taking rows class by class keeps one class's counts in cache.
    order = classes.order if by_row else np.arange(len(spans), dtype=np.int32)
    lines = spans.take(order, axis=0), indices, data, by_row, start
    _count(lines, order, values.astype(data.dtype), class_codes, counts, strays)
    zeros = counts[np.flatnonzero(values == 0)[0]]  # every row that is in no other slot
    zeros[:] = classes.totals[:, None]
    for slot in np.flatnonzero(values != 0):
        zeros -= counts[slot]
    return counts, strays


@kernel
def _count(
    lines: Lines,
    order: NDArray,
    values: NDArray,
    classes: NDArray,
    counts: NDArray,
    strays: NDArray,
) -> None:
    spans, indices, data, by_row, start = lines
    for step, line in enumerate(order):
        _fetch(indices, spans, step)
        _fetch(data, spans, step)
        of_row = classes[line if by_row else 0]
        for at in range(np.uintp(spans[step, 0]), np.uintp(spans[step, 1])):
            class_code = of_row if by_row else classes[np.uintp(indices[at])]
            column = np.uintp(indices[at] - start if by_row else line)
            cell, slot = data[at], len(values) - 1
            while slot >= 0 and not _matches(cell, values[slot]):
                slot -= 1
            if slot < 0:
                strays[column] += 1
            elif class_code >= 0:
                counts[np.uintp(slot), np.uintp(class_code), column] += 1


@kernel
def _matches(cell: float, value: float) -> bool:
    return cell == value or (cell != cell and value != value)


def group_stored(class_codes: NDArray, block: Any, wanted: NDArray) -> Columns:
    if block.part.data.dtype.char == "g":
        return NotImplemented
    lines = spans, indices, data, by_row, _ = _lines(block.part.data, block.columns)
    if not by_row and class_codes.min() >= 0:
        start, stop = spans[wanted].astype(np.int64).T
        return Columns(indices, data, start.copy(), stop - start)
    sizes, places = np.zeros(block.shape[1], np.int32), np.zeros(block.shape[1], np.int64)
    _measure_columns(lines, class_codes, sizes)
    size = sizes[wanted].astype(np.int64)
    places[wanted] = start = 1 + size.cumsum() - size
    rows, values = (np.empty(1 + size.sum(), kind) for kind in (np.int32, data.dtype))
    _fill_columns(lines, class_codes, places, rows, values)
    return Columns(rows, values, start, size)


@kernel
def _measure_columns(lines: Lines, classes: NDArray, sizes: NDArray) -> None:
    spans, indices, _, by_row, start = lines
    for line in range(len(spans)):
        _fetch(indices, spans, line)
        for at in range(np.uintp(spans[line, 0]), np.uintp(spans[line, 1])):
            row, column = (line, indices[at] - start) if by_row else (np.intp(indices[at]), line)
            sizes[np.uintp(column)] += classes[np.uintp(row)] >= 0


@kernel
def _fill_columns(
    lines: Lines, classes: NDArray, places: NDArray, rows: NDArray, values: NDArray
) -> None:
    """`places` says where each column's next entry goes. Entries to skip go to place 0."""
    spans, indices, data, by_row, start = lines
    for line in range(len(spans)):
        _fetch(indices, spans, line)
        _fetch(data, spans, line)
        for at in range(np.uintp(spans[line, 0]), np.uintp(spans[line, 1])):
            row, column = (line, indices[at] - start) if by_row else (np.intp(indices[at]), line)
            to = np.uintp(places[np.uintp(column)] * (classes[np.uintp(row)] >= 0))
            rows[to], values[to] = row, data[at]
            places[np.uintp(column)] += to > 0
            # There are too many columns for the processor to see that each is written in order.
            prefetch_address(rows.ctypes.data + to * np.uintp(4) + np.uintp(64))
            prefetch_address(values.ctypes.data + to * np.uintp(values.itemsize) + np.uintp(64))


def count_cut(class_codes: NDArray, cut: Any, classes: Any) -> NDArray:
    bounds = np.ascontiguousarray(cut.levels.highest[:-1])
    counts = np.empty((cut.slots, classes.count, bounds.shape[1]), np.int32)
    _count_cut(tuple(cut.stored), bounds, cut.zero_slot, class_codes, classes.totals, counts)
    return counts


@kernel
def _count_cut(
    stored: tuple,
    bounds: NDArray,
    zero_slot: NDArray,
    classes: NDArray,
    totals: NDArray,
    counts: NDArray,
) -> None:
    """Every row starts as a zero, and each entry moves one to the slot of its value."""
    (rows, values, start, size), missing_slots = stored, len(counts) - len(bounds) - 1
    for left in range(0, len(size), TILE):
        zero_slots = zero_slot[left : left + TILE]
        for slot in range(counts.shape[0]):
            for class_code in range(counts.shape[1]):
                some, total = counts[slot, class_code, left:], totals[class_code]
                for j in range(len(zero_slots)):
                    some[j] = total if zero_slots[j] == slot else 0
        for j in range(np.uintp(left), np.uintp(left + len(zero_slots))):
            for at in range(np.uintp(start[j]), np.uintp(start[j] + size[j])):
                slot = missing_slots * (values[at] == values[at])
                for level in range(len(bounds)):
                    slot += values[at] > bounds[level, j]
                own = np.uintp(classes[np.uintp(rows[at])])
                counts[np.uintp(slot), own, j] += 1
                counts[np.uintp(zero_slot[j]), own, j] -= 1


def _arrays(matrix: Sparse) -> tuple[NDArray, NDArray, NDArray]:
    """Unsigned indices need no test for wrapping, and one width needs one compilation."""
    starts, columns = (
        np.require(one, np.int32, ["C", "W"]).view(np.uint32)
        for one in (matrix.indptr, matrix.indices)
    )
    return starts, columns, np.require(matrix.data, np.float64, ["C", "W"])


def sparse_design(x: Sparse, weights: NDArray | None, origin: NDArray) -> Sparse:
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
    starts: NDArray,
    columns: NDArray,
    values: NDArray,
    roots: NDArray,
    places: NDArray,
    first_columns: NDArray,
    first_values: NDArray,
    out_starts: NDArray,
    out_columns: NDArray,
    out_values: NDArray,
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


def add_sparse_gram(matrix: Sparse, weights: NDArray, gram: NDArray) -> None:
    _add_gram(*_arrays(matrix), np.require(weights, None, ["C", "W"]), gram)


@kernel
def _add_gram(
    starts: NDArray, columns: NDArray, values: NDArray, weights: NDArray, gram: NDArray
) -> None:
    for row in range(len(weights)):
        stop = starts[row + 1]
        for entry in range(starts[row], stop):
            column, value = columns[entry], values[entry] * weights[row]
            for other in range(entry, stop):
                beside = columns[other]
                gram[min(column, beside), max(column, beside)] += value * values[other]


def quadratic_forms(matrix: Sparse, metric: NDArray) -> NDArray:
    out = np.empty(matrix.shape[0])
    _quadratic_forms(*_arrays(matrix), np.require(metric, None, ["C", "W"]), out)
    return out


@summing_kernel
def _quadratic_forms(
    starts: NDArray, columns: NDArray, values: NDArray, metric: NDArray, out: NDArray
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
