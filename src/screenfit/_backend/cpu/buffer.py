"""A buffer of a few rows [z, v] of one fit, which stays in the cache while it is multiplied."""

from typing import TypeAlias

import numpy as np

from ..devices import Array
from . import kernel, summing_kernel
from .blocks import LANES, add_product, padded

BUFFER_CELLS = 4096

# x, y, the weights (empty if there are none), and the two origins.
Data: TypeAlias = tuple[Array, Array, Array, Array, Array]


@kernel
def new_buffer(size: int, width: int) -> Array:
    columns = padded(size + padded(width))
    columns += LANES * (columns % 32 == 0)  # rows a power of two apart would share cache sets
    return np.zeros((padded(min(128, max(32, size // 2, BUFFER_CELLS // columns))), columns))


@summing_kernel
def load(data: Data, fit: int, start: int, buffer: Array) -> int:
    """Fill the buffer with a fit's rows from `start` on, and say how many it took."""
    x, y, weights, x_origin, y_origin = data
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
def load_residuals(data: Data, minus: Array, fit: int, start: int, buffer: Array) -> int:
    """`load`, with e in place of v. `minus` is -coef' for this fit."""
    count, size = load(data, fit, start, buffer), len(minus)
    add_product(buffer.T, minus, buffer, (size, count, data[1].shape[2]), 0, size)
    return count


@kernel
def _copy(
    values: Array, origin: Array, fit: int, start: int, count: int, buffer: Array, first: int
) -> None:
    top, left = np.uint64(start), np.uint64(first)  # unsigned indices need no test for wrapping
    rows, width = np.uint64(count), np.uint64(values.shape[2])
    if width > 2 * LANES and values.strides[2] < values.strides[1]:
        centres = np.ascontiguousarray(origin[fit])
        for row in range(rows):
            line = np.ascontiguousarray(values[fit, top + row])  # a view, if it can be
            for column in range(width):
                buffer[row, left + column] = line[column] - centres[column]
    else:
        for column in range(width):
            centre = origin[fit, column]
            for row in range(rows):
                buffer[row, left + column] = values[fit, top + row, column] - centre


@kernel
def transpose(stack: Array, fit: int, out: Array, sign: float) -> None:
    for row in range(stack.shape[2]):
        for column in range(stack.shape[1]):
            out[row, column] = sign * stack[fit, column, row]


@summing_kernel
def add_squares(buffer: Array, count: int, size: int, squares: Array, fit: int) -> None:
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
def take(sums: Array, first: int, out: Array, fit: int) -> None:
    """out[fit] = sums[:, first:].T."""
    for response in range(out.shape[1]):
        for term in range(out.shape[2]):
            out[fit, response, term] = sums[term, first + response]


@kernel
def take_symmetric(sums: Array, out: Array) -> None:
    for row in range(len(out)):
        for column in range(row, len(out)):
            out[row, column] = out[column, row] = sums[row, column]


@kernel
def clear(array: Array) -> None:
    cells = array.reshape(-1)
    for at in range(len(cells)):
        cells[at] = 0.0
