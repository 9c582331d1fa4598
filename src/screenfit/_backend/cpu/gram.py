"""The sums of `_backend/gram.py` in one read of the rows, and factors of many small matrices.

For a high stack, one loop is faster than a LAPACK call for each matrix.
"""

from typing import Any

import numpy as np

from ..devices import CPU, Array
from ..gram import FULL_LEVERAGE, HIGH_LEVERAGE, has_kernel
from ..sparse_rows import SparseRows
from .simd import HEIGHT, LANES, add_block, add_run, row_dot, set_run
from .tiles import (
    Data,
    add_product,
    add_squares,
    add_upper_product,
    any_layout,
    clear,
    load,
    new_buffer,
    padded,
    part,
    residual,
    scratch,
    subtract_fit,
    take,
    take_symmetric,
    times_upper,
    transpose,
)

NO_WEIGHTS = np.zeros((0, 0))

MAX_ORDER = 128


def _pack(x: Array, y: Array, weights: Array, *origins: Array) -> Data:
    x_origin, y_origin = map(np.ascontiguousarray, origins)
    return x, y, NO_WEIGHTS if weights is None else weights, x_origin, y_origin


def _residual_space(coef: Array) -> tuple[Array, Array]:
    """The buffer, and room for -coef'."""
    _, width, size = coef.shape
    return new_buffer(size, width), scratch(size, padded(width))


def cross_products(*inputs: Array) -> Any:
    (height, width), size = inputs[4].shape, inputs[0].shape[2] + 1
    if not has_kernel(CPU, size, width):
        return NotImplemented
    out = np.empty((height, size, size)), np.empty((height, width, size)), np.zeros((height, width))
    buffer = new_buffer(size, width)
    _cross(_pack(*inputs), buffer, scratch(padded(size), buffer.shape[1]), *out)
    return out


@any_layout(1)
def _cross(
    data: Data, buffer: Array, sums: Array, gram: Array, cross: Array, squares: Array
) -> None:
    height, width, size = cross.shape
    has_room = size + width <= len(sums)  # then the responses' squares come with the rest
    for fit in range(height):
        clear(sums)
        for start in range(0, data[0].shape[1], len(buffer)):
            count = load(data, fit, start, buffer)
            add_upper_product(buffer, buffer, sums, (count, len(sums), size + width))
            if not has_room:
                add_squares(buffer, count, size, squares, fit)
        take_symmetric(sums, gram, fit)
        take(sums, size, cross, fit)
        for response in range(width if has_room else 0):
            squares[fit, response] = sums[size + response, size + response]


def residual_products(*inputs: Array) -> Any:
    if isinstance(inputs[0], SparseRows):
        return NotImplemented
    coef = inputs[5]
    height, width, size = coef.shape
    out = np.empty(coef.shape), np.zeros((height, width))
    sums = scratch(padded(size), padded(width))
    _residual(_pack(*inputs[:5]), coef, *_residual_space(coef), sums, *out)
    return out


@any_layout(2)
def _residual(
    data: Data, coef: Array, buffer: Array, minus: Array, sums: Array, cross: Array, squares: Array
) -> None:
    height, width, size = coef.shape
    for fit in range(height):
        clear(sums)
        transpose(coef, fit, minus, -1.0)
        for start in range(0, data[0].shape[1], len(buffer)):
            count = load(data, fit, start, buffer)
            subtract_fit(buffer, minus, count, width)
            add_product(buffer, buffer, sums, (count, size, width), size, 0)
            add_squares(buffer, count, size, squares, fit)
        take(sums, 0, cross, fit)


def sandwich_products(*inputs: Any) -> Any:
    data, (coef, factor, power, noise) = _pack(*inputs[:5]), inputs[5:]
    (height, width, size), room = coef.shape, padded(coef.shape[2])
    if not has_kernel(CPU, size, width):
        return NotImplemented
    buffer, high = new_buffer(size, width), np.zeros(height)
    space = scratch(size, room), *scratch(2, len(buffer), room), np.ones(len(buffer))
    total, sums = np.empty((height * width, size, size)), scratch(width, room, room)
    fitted = coef.mT, factor.mT, noise
    _meats(data, fitted, power, buffer, scratch(width, room), space, sums, total, high)
    return total.reshape(*coef.shape, size), high


@part
def _leverages(buffer: Array, count: int, power: int, space: Any) -> int:
    """Find q and u / e^2 (or 0 where h is 1), and count the rows with a high h."""
    (upper, basis, _, scales), high = space, 0
    times_upper(buffer, upper, basis, count, len(upper))
    for row in range(count):
        scales[row] = row_dot(basis, basis, (row, row))
    for row in range(count):
        leverage = scales[row]
        high += leverage > HIGH_LEVERAGE
        rest = 1 - leverage if power else 1.0
        scale = 1 / (rest * rest if power == 2 else rest)
        scales[row] = 0.0 if (power > 0) & (leverage > FULL_LEVERAGE) else scale
    return high


@any_layout(2)
def _meats(
    data: Data,
    fitted: Any,
    power: int,
    buffer: Array,
    minus: Array,
    space: Any,
    sums: Array,
    meats: Array,
    high: Array,
) -> None:
    (coef, factor, noise), (upper, basis, scaled, scales) = fitted, space
    height, size, width = coef.shape
    for fit in range(height):
        transpose(coef, fit, minus, -1.0)
        transpose(factor, fit, upper, 1.0)
        for start in range(0, data[0].shape[1], len(buffer)):
            count = load(data, fit, start, buffer)
            high[fit] += _leverages(buffer, count, power, space)
            for response in range(width):
                for row in range(count):
                    error = residual(buffer, minus, size, row, response)
                    weight = error * error * scales[row] if scales[row] else noise[fit, response]
                    for column in range(0, size, LANES):
                        set_run(weight, basis, scaled, (row, column), (row, column))
                add_upper_product(scaled, basis, sums[response], (count, size, size))
        for response in range(width):
            take_symmetric(sums[response], meats, fit * width + response)
            clear(sums[response])


def cluster_products(*inputs: Any) -> Any:
    data, (coef, clusters, count) = _pack(*inputs[:5]), inputs[5:]
    (height, width, size), totals = coef.shape, np.zeros((len(coef), count))
    if width < LANES:
        table = scratch(height * count * width, padded(size))
        space = new_buffer(size, width), scratch(width, padded(size))
        _clusters(data, coef.mT, clusters, *space, table, totals)
        return table.reshape(height, count, width, -1)[..., :size], totals
    table = scratch(height * count * padded(size), padded(width))
    order = np.argsort(clusters, axis=1, kind="stable")
    _sorted_clusters(data, coef, clusters, order, *_residual_space(coef), table, totals)
    return table.reshape(height, count, padded(size), -1)[:, :, :size, :width].mT, totals


@any_layout(3)
def _clusters(
    data: Data,
    coef: Array,
    clusters: Array,
    buffer: Array,
    minus: Array,
    table: Array,
    totals: Array,
) -> None:
    """A row of the table holds the terms of one cluster and response."""
    (height, size, width), groups = coef.shape, totals.shape[1]
    for fit in range(height):
        transpose(coef, fit, minus, -1.0)
        for start in range(0, data[0].shape[1], len(buffer)):
            for row in range(load(data, fit, start, buffer)):
                cluster = clusters[fit, np.uint64(start + row)]
                totals[fit, np.uint64(cluster)] += buffer[row, 0] * buffer[row, 0]
                for response in range(width):
                    error = residual(buffer, minus, size, row, response)
                    line = (fit * groups + cluster) * width + response
                    for column in range(0, size, LANES):
                        add_run(error, buffer, table, (row, column), (line, column))


@any_layout(4)
def _sorted_clusters(
    data: Data,
    coef: Array,
    clusters: Array,
    order: Array,
    buffer: Array,
    minus: Array,
    table: Array,
    totals: Array,
) -> None:
    """For many responses. With its rows together, a cluster's sums stay in registers."""
    (height, width, size), (rows, groups) = coef.shape, (order.shape[1], totals.shape[1])
    room = len(table) // totals.size
    for fit in range(height):
        transpose(coef, fit, minus, -1.0)
        for start in range(0, rows, len(buffer)):
            count, first = rows - start if rows - start < len(buffer) else len(buffer), 0
            for row in range(count):
                this, later = order[fit, start + row], order[fit, (start + row + 1) % rows]
                load(data, fit, this, buffer[row : row + 1], later - this)
            subtract_fit(buffer, minus, count, width)
            for row in range(count):
                cluster = clusters[fit, order[fit, start + row]]
                totals[fit, cluster] += buffer[row, 0] * buffer[row, 0]
                if row + 1 == count or cluster != clusters[fit, order[fit, start + row + 1]]:
                    for term in range(0, size, HEIGHT):
                        line = (fit * groups + cluster) * room + term
                        for column in range(0, width, LANES):
                            source = term, size + column
                            add_block(
                                buffer, buffer, table, (first, row + 1), source, (line, column)
                            )
                    first = row + 1


def inverse_cholesky(gram: np.ndarray, kept: np.ndarray) -> Any:
    if gram.shape[1] > MAX_ORDER:
        return NotImplemented
    factor, size = np.empty(gram.shape), gram.shape[1]
    _inverse_cholesky(gram, kept, scratch(size, padded(size)), scratch(1, padded(size)), factor)
    return factor


@any_layout(2)
def _inverse_cholesky(
    gram: np.ndarray, kept: np.ndarray, upper: np.ndarray, link: np.ndarray, factor: np.ndarray
) -> None:
    """`upper` is room for one factor, and `link` for a column of the Cholesky factor."""
    size = gram.shape[1]
    for at in range(len(gram)):
        clear(upper)
        for column in range(size):
            if not kept[at, column]:
                continue
            clear(link)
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
