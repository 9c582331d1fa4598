"""Sorting columns and rows, and searching what is sorted."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..sparse import Columns
from . import any_layout, kernel, strided_rows
from .simd import prefetch_address

SEARCHES = 128
GATHERED_ROWS, AHEAD_ROWS = 2048, 192
LONG_ROW = 24  # NumPy is quicker to copy contiguous rows of so many cells
# Lengths to which columns are padded, so that NumPy's vector sort takes many in one call.
PADDED = np.unique(np.ceil(2.0 ** np.arange(0, 32.5, 0.5)).astype(np.int64))


def sort_stored(values: NDArray, columns: Columns) -> tuple[NDArray, ...]:
    dtype = np.promote_types(values.dtype, np.int32) if values.itemsize < 4 else values.dtype
    start, stored = np.empty((2, len(columns.size)), np.int64)
    edges = _lay_out(columns.size, PADDED, start, stored)
    ordered = np.empty(edges[-1], dtype)
    last = dtype.type(np.inf if dtype.kind == "f" else np.iinfo(dtype).max)
    _pad(values, columns.start, columns.size, last, ordered, start, stored)
    for at in np.flatnonzero(np.diff(edges)[1:]) + 1:
        ordered[edges[at] : edges[at + 1]].reshape(-1, PADDED[at]).sort()
    return ordered, start, stored


@kernel
def _lay_out(size: NDArray, lengths: NDArray, start: NDArray, room: NDArray) -> NDArray:
    """Give each column room beside those of its length. Returns where each length begins."""
    edges = np.zeros(len(lengths) + 1, np.int64)
    for j in range(len(size)):
        kind = 0
        while lengths[kind] < size[j]:
            kind += 1
        start[j], room[j] = edges[kind + 1], kind
        edges[kind + 1] += lengths[kind]
    for kind in range(len(lengths)):
        edges[kind + 1] += edges[kind]
    for j in range(len(size)):
        start[j], room[j] = start[j] + edges[room[j]], lengths[room[j]]
    return edges


@kernel
def _pad(
    values: NDArray,
    first: NDArray,
    size: NDArray,
    last: float,
    padded: NDArray,
    start: NDArray,
    room: NDArray,
) -> None:
    """Copy the columns, with `last` for NaN and padding. `room` becomes the count of the rest."""
    for j in range(len(size)):
        column, target, present = values[first[j] :], padded[start[j] :], 0
        for i in range(room[j]):
            target[i] = last
        for i in range(size[j]):
            target[i] = column[i] if column[i] == column[i] else last
            present += column[i] == column[i]
        room[j] = present


def alike_columns(values: NDArray, ordered: Any, marks: NDArray) -> tuple[NDArray, NDArray]:
    hashes = marks.astype(np.uint64)
    if ordered.zeros is not None:
        hashes |= (ordered.zeros << 32 | ordered.negatives << 1).view(np.uint64)
    _hash_patterns(values, ordered.start, ordered.stored, hashes)
    examples, entry = np.empty((2, len(hashes)), np.int64)
    table = np.full(2 << len(hashes).bit_length(), -1, np.int32)
    return examples[: _number(hashes, table, examples, entry)], entry


@kernel
def _number(hashes: NDArray, table: NDArray, examples: NDArray, entry: NDArray) -> int:
    """Number the distinct hashes by open addressing, and return how many there are."""
    count, mask = 0, len(table) - 1
    for j in range(len(hashes)):
        at = np.int64(hashes[j] >> np.uint64(1)) & mask
        while table[at] >= 0 and hashes[examples[table[at]]] != hashes[j]:
            at = (at + 1) & mask
        if table[at] < 0:
            table[at], examples[count] = count, j
            count += 1
        entry[j] = table[at]
    return count


@kernel
def scramble(state: Any) -> np.uint64:
    """`ops.split_mix` of one counter."""
    state = np.uint64(state) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@kernel
def _hash_patterns(values: NDArray, start: NDArray, stored: NDArray, found: NDArray) -> None:
    for j in range(len(found)):
        column = values[start[j] : start[j] + stored[j]]
        total = scramble(scramble(found[j]) + np.uint64(stored[j]))
        for i in range(len(column)):
            value = column[i]
            whole = (np.floor(value) == value) & (value - value == 0)
            tied = value == column[max(i - 1, 0)]
            total += scramble(8 * i + 4 * (value == 0) + 2 * whole + tied)
        found[j] = scramble(total)


def count_up_to(
    values: NDArray, start: NDArray, size: NDArray, targets: NDArray, inclusive: bool
) -> NDArray:
    counts = np.zeros(targets.shape, np.int64)
    if len(values):
        search = _count_by_buckets if len(targets) > max(size.max(), SEARCHES) else _count_up_to
        search(values, start, size, np.ascontiguousarray(targets), inclusive, counts)
    return counts


@kernel
def _count_up_to(
    values: NDArray,
    start: NDArray,
    size: NDArray,
    targets: NDArray,
    inclusive: bool,
    counts: NDArray,
) -> None:
    """Many searches take each step together, so that they wait for memory side by side."""
    rows = max(1, SEARCHES // targets.shape[1])
    for left in range(0, targets.shape[1], SEARCHES):
        first, length = start[left : left + SEARCHES], size[left : left + SEARCHES]
        longest = 1
        for j in range(len(length)):
            longest = max(longest, length[j])
        for top in range(0, targets.shape[0], rows):
            step = 1 << int(np.log2(longest))
            while step:
                for i in range(top, min(top + rows, targets.shape[0])):
                    found, wanted = counts[i, left:], targets[i, left:]
                    for j in range(len(length)):
                        tried = min(found[j] + step, length[j])
                        value = values[np.uintp(first[j] + max(tried - 1, 0))]
                        below = (value < wanted[j]) | (inclusive & (value == wanted[j]))
                        found[j] += (tried - found[j]) * below
                step >>= 1


@kernel
def _count_by_buckets(
    values: NDArray,
    start: NDArray,
    size: NDArray,
    targets: NDArray,
    inclusive: bool,
    counts: NDArray,
) -> None:
    """For more targets than values: an index of even buckets leaves a step or two to search."""
    for j in range(len(size)):
        column, last = values[start[j] : start[j] + size[j]], 2 * size[j]
        if not len(column):
            continue
        least = np.float64(column[0])
        scale = last / (np.float64(column[-1]) - least)
        scale = scale if 0 < scale < np.inf else 0.0
        edges = np.zeros(last + 2, np.int64)
        for value in column:
            edges[_bucket(value, least, scale, last) + 1] += 1
        for at in range(last + 1):
            edges[at + 1] += edges[at]
        for i in range(len(targets)):
            target = targets[i, j]
            at = _bucket(target, least, scale, last)
            low, high = edges[at], edges[at + 1]
            while low < high:
                middle = (low + high) >> 1
                if column[middle] < target or (inclusive and column[middle] == target):
                    low = middle + 1
                else:
                    high = middle
            counts[i, j] = low


@kernel
def _bucket(value: float, least: float, scale: float, last: int) -> int:
    place = (np.float64(value) - least) * scale
    return int(min(place, last)) if place > 0 else 0  # NaN too


def count_bounds_passed(block: NDArray, bounds: NDArray) -> NDArray:
    if abs(block.strides[1]) > abs(block.strides[0]):
        return NotImplemented  # NumPy is as quick down contiguous columns
    codes = np.empty(block.shape, np.int8)
    for first, flat, stride, width in strided_rows(block):
        _count_bounds_passed(flat, stride, np.ascontiguousarray(bounds), codes, first, width)
    return codes


@kernel
def _count_bounds_passed(
    flat: NDArray, stride: int, bounds: NDArray, codes: NDArray, first: int, width: int
) -> None:
    for i in range(len(codes)):
        cells, found = flat[i * stride : i * stride + width], codes[i, first:]
        for j in range(width):
            found[j] = -np.int8(cells[j] != cells[j])
        for level in range(len(bounds)):
            bound = bounds[level, first:]
            for j in range(width):
                found[j] += np.int8(cells[j] > bound[j])


def sort_rows_by(codes: NDArray, count: int) -> tuple[NDArray, NDArray]:
    order = np.empty(len(codes), np.int32 if len(codes) < 1 << 31 else np.int64)
    sizes = np.zeros(count, np.int64)
    _sort(codes, order, sizes, np.empty_like(sizes))
    return order[: sizes.sum()], sizes


@kernel
def _sort(codes: NDArray, order: NDArray, sizes: NDArray, places: NDArray) -> None:
    for code in codes:
        if code >= 0:
            sizes[code] += 1
    total = 0
    for code in range(len(sizes)):
        places[code] = total
        total += sizes[code]
    for row, code in enumerate(codes):
        if code >= 0:
            order[places[code]] = row
            places[code] += 1


def take_rows(matrix: NDArray, rows: slice | NDArray) -> NDArray:
    if not (type(matrix) is type(rows) is np.ndarray and matrix.dtype == np.float64):
        return NotImplemented
    if matrix.shape[1] >= LONG_ROW and matrix.strides[0] > matrix.strides[1]:
        return NotImplemented
    out = np.empty((matrix.shape[1], len(rows)))
    _gather(matrix, rows, out)
    return out.T


@any_layout(2)
def _gather(matrix: NDArray, rows: NDArray, out: NDArray) -> None:
    """Scattered rows are asked for well ahead, so that many are on their way at once."""
    down, across = matrix.strides
    for top in range(0, len(rows), GATHERED_ROWS):
        for column in range(len(out)):
            for at in range(top, min(top + GATHERED_ROWS, len(rows))):
                coming = rows[np.uintp(min(at + AHEAD_ROWS, len(rows) - 1))]
                prefetch_address(matrix.ctypes.data + np.uintp(coming * down + column * across))
                out[column, np.uintp(at)] = matrix[np.uintp(rows[np.uintp(at)]), column]
