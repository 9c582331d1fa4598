"""The sums of `_backend/gram.py` in one read of the rows, and factors of many small matrices."""

from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from ..devices import CPU
from ..gram import has_gram_kernel
from ..sparse_rows import SparseRows
from . import any_layout, padded, scratch, summing_kernel
from .simd import HEIGHT, LANES, add_block, add_run, prefetch, row_dot, set_run, subtract_run

# A part of a kernel. With no wrapper for Python and no reference counts, it compiles sooner.
part = register_jitable(_nrt=False, error_model="numpy", fastmath={"reassoc", "contract"})

NO_WEIGHTS = np.zeros((0, 0))
TILE_CELLS = 4096
AHEAD_CELLS = 1024  # how far ahead of its reads a kernel asks for memory
MAX_ORDER = 128  # beyond this, a LAPACK call for each matrix of a stack is as fast as one loop


def design_rows(x: NDArray, weights: NDArray | None, origin: NDArray) -> NDArray:
    if isinstance(x, SparseRows):
        return NotImplemented
    design = np.empty((*x.shape[:2], x.shape[2] + 1))
    _design_rows(x, NO_WEIGHTS if weights is None else weights, origin, design)
    return design


@any_layout(3)
def _design_rows(x: NDArray, weights: NDArray, origin: NDArray, design: NDArray) -> None:
    for fit in range(len(x)):
        for row in range(x.shape[1]):
            root = design[fit, row, 0] = np.sqrt(weights[fit, row]) if len(weights) else 1.0
            for column in range(x.shape[2]):
                value = root * (x[fit, row, column] - origin[fit, column])
                design[fit, row, np.uint64(1 + column)] = value if root > 0 else 0.0


def cross_products(
    x: NDArray, y: NDArray, weights: NDArray | None, *origins: NDArray
) -> tuple[NDArray, ...]:
    height, size, width = len(y), x.shape[2] + 1, y.shape[2]
    if isinstance(x, SparseRows) or not has_gram_kernel(CPU, size, width):
        return NotImplemented
    columns = padded(size + padded(width))
    columns += LANES * (columns % 32 == 0)  # rows a power of two apart would share cache sets
    tile = scratch(padded(min(128, max(32, size // 2, TILE_CELLS // columns))), columns)
    data = x, y, NO_WEIGHTS if weights is None else weights, *map(np.ascontiguousarray, origins)
    out = np.empty((height, size, size)), np.empty((height, width, size)), np.zeros((height, width))
    _cross_products(data, tile, scratch(padded(size), columns), *out)
    return out


@any_layout(1)
def _cross_products(
    data: tuple[NDArray, ...],
    tile: NDArray,
    sums: NDArray,
    gram: NDArray,
    cross: NDArray,
    squares: NDArray,
) -> None:
    """`tile` is room for a few rows [z, v], and `sums` for z' [z, v] on and above the diagonal."""
    height, width, size = cross.shape
    has_room = size + width <= len(sums)  # then the responses' squares come with the rest
    for fit in range(height):
        _clear(sums)
        for start in range(0, data[0].shape[1], len(tile)):
            count = _load(data, fit, start, tile)
            for row in range(0, len(sums), HEIGHT):
                for column in range(row - row % LANES, size + width, LANES):
                    add_block(tile, tile, sums, (0, count), (row, column), (row, column))
            for row in range(0 if has_room else count):
                for response in range(width):
                    squares[fit, response] += tile[row, np.uint64(size + response)] ** 2
        for term in range(size):
            for other in range(term + 1):
                gram[fit, term, other] = gram[fit, other, term] = sums[other, term]
        for response in range(width):
            for term in range(size):
                cross[fit, response, term] = sums[term, np.uint64(size + response)]
            if has_room:
                squares[fit, response] = sums[size + response, size + response]


@part
def _load(data: tuple[NDArray, ...], fit: int, start: int, tile: NDArray) -> int:
    """Fill the tile with a fit's rows [z, v] from `start` on, and say how many it took."""
    x, y, weights, x_origin, y_origin = data
    count, size = x.shape[1] - start, x.shape[2] + 1
    count = count if count < len(tile) else len(tile)
    for side in range(2):  # y comes second, since x may write past its end
        values, origin, first = (y, y_origin, size) if side else (x, x_origin, 1)
        width = values.shape[2]
        if width >= LANES and values.strides[2] == 8:
            ahead = 1 + AHEAD_CELLS // width
            for row in range(count):
                for column in range(0, width, LANES):
                    source, target = (fit, start + row, column), (row, first + column)
                    subtract_run(values, origin, tile, source, target)
                    prefetch(values, (fit, start + row + ahead, column))
        else:
            for column in range(width):
                centre, at = origin[fit, column], np.uint64(first + column)
                for row in range(0, count if values.strides[1] == 8 else 0, LANES):
                    prefetch(values, (fit, start + count + row, column))
                for row in range(count):  # unsigned indices need no test for wrapping
                    tile[row, at] = values[fit, np.uint64(start + row), column] - centre
    for row in range(count):
        tile[row, 0] = 1.0
        prefetch(x, (fit, start + count + row, 0))
    for row in range(count if weights.shape[0] else 0):
        weight = weights[fit, np.uint64(start + row)]
        if weight != 1:
            for column in range(0, size + y.shape[2], LANES):
                set_run(np.sqrt(weight), tile, tile, (row, column), (row, column))
    return count


@part
def _clear(matrix: NDArray) -> None:
    for row in range(len(matrix)):
        for column in range(0, matrix.shape[1], LANES):
            set_run(0.0, matrix, matrix, (row, column), (row, column))


def add_cluster_products(table: NDArray, left: NDArray, right: NDArray, clusters: NDArray) -> Any:
    if isinstance(right, SparseRows):
        return NotImplemented
    contiguous = (np.require(one, None, ["C", "W"]) for one in (left, right, clusters))
    return _add_products(table, *contiguous)


@summing_kernel
def _add_products(table: NDArray, left: NDArray, right: NDArray, clusters: NDArray) -> None:
    for fit in range(len(table)):
        for row in range(left.shape[1]):
            cluster = np.uint64(clusters[fit, row])
            for first in range(left.shape[2]):
                factor = left[fit, row, first]
                for second in range(right.shape[2]):
                    table[fit, cluster, first, second] += factor * right[fit, row, second]


def inverse_cholesky(gram: NDArray, kept: NDArray) -> NDArray:
    if gram.shape[1] > MAX_ORDER:
        return NotImplemented
    factor, size = np.empty(gram.shape), gram.shape[1]
    _inverse_cholesky(gram, kept, scratch(size, padded(size)), scratch(1, padded(size)), factor)
    return factor


@any_layout(2)
def _inverse_cholesky(
    gram: NDArray, kept: NDArray, upper: NDArray, link: NDArray, factor: NDArray
) -> None:
    """`upper` is room for one factor, and `link` for a column of the Cholesky factor."""
    size = gram.shape[1]
    for at in range(len(gram)):
        _clear(upper)
        for column in range(size):
            if not kept[at, column]:
                continue
            _clear(link)
            for first in range(0, column, LANES):
                for step in range(column if column < first + LANES else first + LANES):
                    if kept[at, step]:
                        add_run(gram[at, step, column], upper, link, (step, first), (0, first))
            scale = 1 / np.sqrt(gram[at, column, column] - row_dot(link, link, (0, 0)))
            for row in range(column):
                factor[at, row, column] = -row_dot(upper, link, (row, 0)) * scale
            for row in range(column):
                upper[row, column] = factor[at, row, column]
            upper[column, column] = scale
        for row in range(size):
            for column in range(size):
                factor[at, row, column] = upper[row, column]
