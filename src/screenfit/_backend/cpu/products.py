"""The sums of `products.py`, from a few rows [z, v] at a time, in a buffer that stays cached."""

from typing import Any

import numpy as np

from ..devices import CPU, Array
from ..products import FULL_LEVERAGE, HIGH_LEVERAGE, has_kernel
from . import kernel, summing_kernel
from .blocks import LANES, add_product, add_upper_product, any_layout, padded, times_upper

BUFFER_CELLS = 4096
NO_WEIGHTS = np.zeros((0, 0))


def _takes(x: np.ndarray, y: np.ndarray) -> bool:
    return has_kernel(CPU, x.shape[2] + 1, y.shape[2])


def _given(weights: np.ndarray | None) -> np.ndarray:
    return NO_WEIGHTS if weights is None else weights


def _outputs(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.empty((len(x), y.shape[2], x.shape[2] + 1)), np.zeros((len(x), y.shape[2]))


def cross_products(x: Array, y: Array, weights: Array, x_origin: Array, y_origin: Array) -> Any:
    if not _takes(x, y):
        return NotImplemented
    sums = np.empty((len(x), x.shape[2] + 1, x.shape[2] + 1)), *_outputs(x, y)
    _cross(x, y, _given(weights), x_origin, y_origin, *sums)
    return sums


def residual_products(
    x: Array, y: Array, weights: Array, x_origin: Array, y_origin: Array, coef: Array
) -> Any:
    if not _takes(x, y):
        return NotImplemented
    sums = _outputs(x, y)
    _residual(x, y, _given(weights), x_origin, y_origin, coef, *sums)
    return sums


def sandwich_products(
    x: Array,
    y: Array,
    weights: Array,
    x_origin: Array,
    y_origin: Array,
    coef: Array,
    factor: Array,
    power: int,
    stand_in: Array,
    outer: Array,
) -> Any:
    if not _takes(x, y):
        return NotImplemented
    inputs, high = (
        (x, y, _given(weights), x_origin, y_origin, coef, factor, stand_in),
        np.zeros(len(x)),
    )
    total = np.empty((*coef.shape, coef.shape[2]) if outer is None else coef.shape)
    if outer is None:
        _meats(*inputs, power, total, high)
    else:
        _variances(*inputs, outer, power, total, high)
    return total, high


def cluster_products(
    x: Array,
    y: Array,
    weights: Array,
    x_origin: Array,
    y_origin: Array,
    coef: Array,
    clusters: Array,
    count: int,
) -> Any:
    if not _takes(x, y):
        return NotImplemented
    table = np.zeros((len(x), y.shape[2], count, x.shape[2] + 1))
    _clusters(x, y, _given(weights), x_origin, y_origin, coef, clusters, table)
    return table


@kernel
def _new_buffer(size: int, width: int) -> Array:
    columns = padded(size + padded(width))
    columns += LANES * (columns % 32 == 0)  # rows a power of two apart would share cache sets
    return np.zeros((padded(min(128, max(32, BUFFER_CELLS // columns))), columns))


@summing_kernel
def _load(
    x: Array,
    y: Array,
    weights: Array,
    x_origin: Array,
    y_origin: Array,
    fit: int,
    start: int,
    buffer: Array,
) -> int:
    """Fill the buffer with a fit's rows from `start` on, and say how many it took."""
    count, size = min(len(buffer), x.shape[1] - start), x.shape[2] + 1
    _copy(x, x_origin, fit, start, count, buffer, 1)
    _copy(y, y_origin, fit, start, count, buffer, size)
    for row in range(count):
        buffer[row, 0] = 1.0
    for row in range(count if weights.size else 0):
        weight = weights[fit, start + row]
        if weight != 1:
            root = np.sqrt(weight)
            for column in range(size + y.shape[2]):
                buffer[row, column] = buffer[row, column] * root if weight > 0 else 0.0
    return count


@kernel
def _copy(
    values: Array, origin: Array, fit: int, start: int, count: int, buffer: Array, first: int
) -> None:
    top, left = np.uint64(start), np.uint64(first)  # unsigned indices need no test for wrapping
    rows, width = np.uint64(count), np.uint64(values.shape[2])
    if width > 2 * LANES and values.strides[2] < values.strides[1]:
        for row in range(rows):
            for column in range(width):
                buffer[row, left + column] = values[fit, top + row, column] - origin[fit, column]
    else:
        for column in range(width):
            centre = origin[fit, column]
            for row in range(rows):
                buffer[row, left + column] = values[fit, top + row, column] - centre


@kernel
def _transpose(stack: Array, fit: int, out: Array, sign: float) -> None:
    for row in range(stack.shape[2]):
        for column in range(stack.shape[1]):
            out[row, column] = sign * stack[fit, column, row]


@summing_kernel
def _add_squares(buffer: Array, count: int, size: int, squares: Array, fit: int) -> None:
    first, width = np.uint64(size), np.uint64(squares.shape[1])
    if width < LANES:
        for column in range(width):
            total = 0.0
            for row in range(count):
                total += buffer[row, first + column] ** 2
            squares[fit, column] += total
    else:
        for row in range(count):
            for column in range(width):
                squares[fit, column] += buffer[row, first + column] ** 2


@kernel
def _take(sums: Array, first: int, out: Array, fit: int) -> None:
    """out[fit] = sums[:, first:].T."""
    for response in range(out.shape[1]):
        for term in range(out.shape[2]):
            out[fit, response, term] = sums[term, first + response]


@kernel
def _take_symmetric(sums: Array, out: Array) -> None:
    for row in range(len(out)):
        for column in range(row, len(out)):
            out[row, column] = out[column, row] = sums[row, column]


@kernel
def _clear(array: Array) -> None:
    cells = array.reshape(-1)
    for at in range(len(cells)):
        cells[at] = 0.0


@any_layout(5)
def _cross(
    x: Array,
    y: Array,
    weights: Array,
    x_origin: Array,
    y_origin: Array,
    gram: Array,
    cross: Array,
    squares: Array,
) -> None:
    size, width = x.shape[2] + 1, y.shape[2]
    buffer = _new_buffer(size, width)
    sums = np.empty((padded(size), buffer.shape[1]))
    has_room = size + width <= len(sums)  # then the responses' squares come with the rest
    for fit in range(len(x)):
        _clear(sums)
        for start in range(0, x.shape[1], len(buffer)):
            count = _load(x, y, weights, x_origin, y_origin, fit, start, buffer)
            add_upper_product(buffer, buffer, sums, (count, padded(size), size + width))
            if not has_room:
                _add_squares(buffer, count, size, squares, fit)
        _take_symmetric(sums, gram[fit])
        _take(sums, size, cross, fit)
        for response in range(width if has_room else 0):
            squares[fit, response] = sums[size + response, size + response]


@any_layout(6)
def _residual(
    x: Array,
    y: Array,
    weights: Array,
    x_origin: Array,
    y_origin: Array,
    coef: Array,
    cross: Array,
    squares: Array,
) -> None:
    size, width = x.shape[2] + 1, y.shape[2]
    buffer = _new_buffer(size, width)
    minus, sums = np.zeros((size, padded(width))), np.empty((padded(size), padded(width)))
    for fit in range(len(x)):
        _clear(sums)
        _transpose(coef, fit, minus, -1.0)
        for start in range(0, x.shape[1], len(buffer)):
            count = _load(x, y, weights, x_origin, y_origin, fit, start, buffer)
            add_product(buffer.T, minus, buffer, (size, count, width), 0, size)
            add_product(buffer, buffer, sums, (count, size, width), size, 0)
            _add_squares(buffer, count, size, squares, fit)
        _take(sums, 0, cross, fit)


@summing_kernel
def _spread(
    buffer: Array, basis: Array, count: int, size: int, power: int, stand_in: Array, fit: int
) -> int:
    """Turn the buffer's residuals e into u, and count the rows of high leverage."""
    high, first = 0, np.uint64(size)
    for row in range(count):
        leverage = 0.0
        for column in range(first):
            leverage += basis[row, column] ** 2
        high += leverage > HIGH_LEVERAGE
        scale = 1.0 if power == 0 else 1 / (1 - leverage)
        scale *= scale if power == 2 else 1.0
        for response in range(np.uint64(stand_in.shape[1])):
            buffer[row, first + response] *= buffer[row, first + response] * scale
        if power and leverage > FULL_LEVERAGE:
            for response in range(np.uint64(stand_in.shape[1])):
                buffer[row, first + response] = stand_in[fit, response]
    return high


@any_layout(8)
def _meats(
    x: Array,
    y: Array,
    weights: Array,
    x_origin: Array,
    y_origin: Array,
    coef: Array,
    factor: Array,
    stand_in: Array,
    power: int,
    meats: Array,
    high: Array,
) -> None:
    size, width = x.shape[2] + 1, y.shape[2]
    buffer, room = _new_buffer(size, width), padded(size)
    minus, upper = np.zeros((size, padded(width))), np.zeros((size, room))
    basis, scaled = np.zeros((len(buffer), room)), np.zeros((len(buffer), room))
    sums = np.empty((width, room, room))
    for fit in range(len(x)):
        _clear(sums)
        _transpose(coef, fit, minus, -1.0)
        _transpose(factor, fit, upper.T, 1.0)
        for start in range(0, x.shape[1], len(buffer)):
            count = _load(x, y, weights, x_origin, y_origin, fit, start, buffer)
            add_product(buffer.T, minus, buffer, (size, count, width), 0, size)
            times_upper(buffer, upper, basis, count, size)
            high[fit] += _spread(buffer, basis, count, size, power, stand_in, fit)
            for response in range(width):
                for row in range(count):
                    spread = buffer[row, size + response]
                    for column in range(size):
                        scaled[row, column] = basis[row, column] * spread
                add_upper_product(scaled, basis, sums[response], (count, size, size))
        for response in range(width):
            _take_symmetric(sums[response], meats[fit, response])


@any_layout(9)
def _variances(
    x: Array,
    y: Array,
    weights: Array,
    x_origin: Array,
    y_origin: Array,
    coef: Array,
    factor: Array,
    stand_in: Array,
    outer: Array,
    power: int,
    out: Array,
    high: Array,
) -> None:
    size, width = x.shape[2] + 1, y.shape[2]
    buffer, room = _new_buffer(size, width), padded(size)
    minus, upper, back = (
        np.zeros((size, padded(width))),
        np.zeros((size, room)),
        np.zeros((size, room)),
    )
    basis, pull = np.zeros((len(buffer), room)), np.zeros((len(buffer), room))
    sums = np.empty((room, padded(width)))
    for fit in range(len(x)):
        _clear(sums)
        _transpose(coef, fit, minus, -1.0)
        _transpose(factor, fit, upper.T, 1.0)
        _transpose(outer, fit, back, 1.0)
        for start in range(0, x.shape[1], len(buffer)):
            count = _load(x, y, weights, x_origin, y_origin, fit, start, buffer)
            add_product(buffer.T, minus, buffer, (size, count, width), 0, size)
            times_upper(buffer, upper, basis, count, size)
            high[fit] += _spread(buffer, basis, count, size, power, stand_in, fit)
            _clear(pull)
            add_product(basis.T, back, pull, (size, count, size), 0, 0)
            for row in range(count):
                for column in range(size):
                    pull[row, column] *= pull[row, column]
            add_product(pull, buffer, sums, (count, size, width), size, 0)
        _take(sums, 0, out, fit)


@any_layout(7)
def _clusters(
    x: Array,
    y: Array,
    weights: Array,
    x_origin: Array,
    y_origin: Array,
    coef: Array,
    clusters: Array,
    table: Array,
) -> None:
    size, width = x.shape[2] + 1, y.shape[2]
    buffer, minus = _new_buffer(size, width), np.zeros((size, padded(width)))
    for fit in range(len(x)):
        _transpose(coef, fit, minus, -1.0)
        for start in range(0, x.shape[1], len(buffer)):
            count = _load(x, y, weights, x_origin, y_origin, fit, start, buffer)
            add_product(buffer.T, minus, buffer, (size, count, width), 0, size)
            for response in range(width):
                for row in range(count):
                    cluster, residual = clusters[fit, start + row], buffer[row, size + response]
                    for column in range(size):
                        table[fit, response, cluster, column] += residual * buffer[row, column]
