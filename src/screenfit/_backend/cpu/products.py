"""The sums of `products.py`, in one read of the rows."""

from typing import Any

import numpy as np

from ..devices import CPU, Array
from ..products import FULL_LEVERAGE, HIGH_LEVERAGE, has_kernel
from ..sparse_rows import SparseRows
from . import summing_kernel
from .blocks import (
    LANES,
    add_product,
    add_row,
    add_upper_product,
    any_layout,
    padded,
    set_row,
    times_upper,
)
from .buffer import (
    Data,
    add_squares,
    clear,
    load,
    load_residuals,
    new_buffer,
    take,
    take_symmetric,
    transpose,
)

NO_WEIGHTS = np.zeros((0, 0))


def _pack(x: Array, y: Array, weights: Array, x_origin: Array, y_origin: Array) -> Data:
    return x, y, NO_WEIGHTS if weights is None else weights, x_origin, y_origin


def cross_products(*inputs: Array) -> Any:
    data = x, _, _, _, y_origin = _pack(*inputs)
    (height, width), size = y_origin.shape, x.shape[2] + 1
    if not has_kernel(CPU, size, width):
        return NotImplemented
    sums = (
        np.zeros((height, size, size)),
        np.zeros((height, width, size)),
        np.zeros((height, width)),
    )
    _cross(data, *sums)
    return sums


def residual_products(*inputs: Array) -> Any:
    if isinstance(inputs[0], SparseRows):
        return NotImplemented
    coef = inputs[5]
    sums = np.empty(coef.shape), np.zeros(coef.shape[:2])
    _residual(_pack(*inputs[:5]), coef, *sums)
    return sums


def sandwich_products(*inputs: Any) -> Any:
    data, (coef, factor, power, stand_in, outer) = _pack(*inputs[:5]), inputs[5:]
    if not has_kernel(CPU, coef.shape[2], coef.shape[1]):
        return NotImplemented
    total, high = (
        np.empty((*coef.shape, coef.shape[2]) if outer is None else coef.shape),
        np.zeros(len(coef)),
    )
    if outer is None:
        _meats(data, (coef, factor, stand_in), power, total, high)
    else:
        _variances(data, (coef, factor, stand_in, outer), power, total, high)
    return total, high


def cluster_products(*inputs: Any) -> Any:
    data, (coef, clusters, count) = _pack(*inputs[:5]), inputs[5:]
    by_term, (lines, run) = coef.shape[1] > coef.shape[2], sorted(coef.shape[1:])
    table, totals = np.zeros((len(coef) * lines * count, padded(run))), np.zeros((len(coef), count))
    _clusters(data, coef, clusters, by_term, table, totals)
    table = table.reshape(len(coef), lines, count, -1)[..., :run]
    return table.transpose((0, 2, 3, 1) if by_term else (0, 2, 1, 3)), totals


@any_layout(1)
def _cross(data: Data, gram: Array, cross: Array, squares: Array) -> None:
    height, width, size = cross.shape
    buffer = new_buffer(size, width)
    sums = np.empty((padded(size), buffer.shape[1]))
    has_room = size + width <= len(sums)  # then the responses' squares come with the rest
    for fit in range(height):
        clear(sums)
        for start in range(0, data[0].shape[1], len(buffer)):
            count = load(data, fit, start, buffer)
            add_upper_product(buffer, buffer, sums, (count, padded(size), size + width))
            if not has_room:
                add_squares(buffer, count, size, squares, fit)
        take_symmetric(sums, gram[fit])
        take(sums, size, cross, fit)
        for response in range(width if has_room else 0):
            squares[fit, response] = sums[size + response, size + response]


@any_layout(2)
def _residual(data: Data, coef: Array, cross: Array, squares: Array) -> None:
    height, width, size = coef.shape
    buffer, minus = new_buffer(size, width), np.zeros((size, padded(width)))
    sums = np.empty((padded(size), padded(width)))
    for fit in range(height):
        clear(sums)
        transpose(coef, fit, minus, -1.0)
        for start in range(0, data[0].shape[1], len(buffer)):
            count = load_residuals(data, minus, fit, start, buffer)
            add_product(buffer, buffer, sums, (count, size, width), size, 0)
            add_squares(buffer, count, size, squares, fit)
        take(sums, 0, cross, fit)


@summing_kernel
def _spread(
    buffer: Array, upper: Array, basis: Array, count: int, power: int, stand_in: Array
) -> int:
    """Fill `basis` with q, turn the buffer's e into u, and count the rows of high leverage."""
    times_upper(buffer, upper, basis, count, len(upper))
    high, size, width = 0, np.uint64(len(upper)), np.uint64(len(stand_in))
    for row in range(count):
        leverage = 0.0
        for first in range(np.uint64(0), size, np.uint64(LANES)):
            for lane in range(np.uint64(LANES)):  # a fixed length unrolls; the padding is 0
                leverage += basis[row, first + lane] ** 2
        high += leverage > HIGH_LEVERAGE
        scale = 1.0 if power == 0 else 1 / (1 - leverage)
        scale *= scale if power == 2 else 1.0
        if power and leverage > FULL_LEVERAGE:
            for response in range(width):
                buffer[row, size + response] = stand_in[response]
        elif width == 1:
            buffer[row, size] *= buffer[row, size] * scale
        else:
            for response in range(width):
                buffer[row, size + response] *= buffer[row, size + response] * scale
    return high


@any_layout(2)
def _meats(data: Data, fitted: Any, power: int, meats: Array, high: Array) -> None:
    coef, factor, stand_in = fitted
    height, width, size = coef.shape
    buffer, room = new_buffer(size, width), padded(size)
    minus, upper = np.zeros((size, padded(width))), np.zeros((size, room))
    basis, scaled = np.zeros((len(buffer), room)), np.zeros((len(buffer), room))
    sums = np.empty((width, room, room))
    for fit in range(height):
        clear(sums)
        transpose(coef, fit, minus, -1.0)
        transpose(factor, fit, upper.T, 1.0)
        for start in range(0, data[0].shape[1], len(buffer)):
            count = load_residuals(data, minus, fit, start, buffer)
            high[fit] += _spread(buffer, upper, basis, count, power, stand_in[fit])
            for response in range(width):
                for column in range(0, size, LANES):
                    for row in range(count):
                        source = size + response, column
                        set_row(buffer, basis, scaled, (row, row + 1), source, (row, column))
                add_upper_product(scaled, basis, sums[response], (count, size, size))
        for response in range(width):
            take_symmetric(sums[response], meats[fit, response])


@any_layout(2)
def _variances(data: Data, fitted: Any, power: int, variances: Array, high: Array) -> None:
    coef, factor, stand_in, outer = fitted
    height, width, size = coef.shape
    buffer, room = new_buffer(size, width), padded(size)
    minus, sums = np.zeros((size, padded(width))), np.empty((room, padded(width)))
    upper, back = np.zeros((size, room)), np.zeros((size, room))
    basis, pull = np.zeros((len(buffer), room)), np.zeros((len(buffer), room))
    for fit in range(height):
        clear(sums)
        transpose(coef, fit, minus, -1.0)
        transpose(factor, fit, upper.T, 1.0)
        transpose(outer, fit, back, 1.0)
        for start in range(0, data[0].shape[1], len(buffer)):
            count = load_residuals(data, minus, fit, start, buffer)
            high[fit] += _spread(buffer, upper, basis, count, power, stand_in[fit])
            clear(pull)
            add_product(basis.T, back, pull, (size, count, size), 0, 0)
            for row in range(count):
                for column in range(size):
                    pull[row, column] *= pull[row, column]
            add_product(pull, buffer, sums, (count, size, width), size, 0)
        take(sums, 0, variances, fit)


@any_layout(3)
def _clusters(
    data: Data, coef: Array, clusters: Array, by_term: bool, table: Array, totals: Array
) -> None:
    """The table's rows hold the terms of one response, or `by_term` the responses of one term."""
    (height, width, size), groups = coef.shape, totals.shape[1]
    buffer, minus = new_buffer(size, width), np.zeros((size, padded(width)))
    lines, scalars, vectors = (size, 0, size) if by_term else (width, size, 0)
    for fit in range(height):
        transpose(coef, fit, minus, -1.0)
        for start in range(0, data[0].shape[1], len(buffer)):
            count = load_residuals(data, minus, fit, start, buffer)
            for row in range(count):
                totals[fit, np.uint64(clusters[fit, start + row])] += buffer[row, 0] ** 2
            for line in range(lines):
                first = (fit * lines + line) * groups
                for row in range(count):
                    at = first + clusters[fit, start + row]
                    for column in range(0, table.shape[1], LANES):
                        source = scalars + line, vectors + column
                        add_row(buffer, buffer, table, (row, row + 1), source, (at, column))
