"""What the regression kernels share: a tile of rows that stays in the cache, and products on it.

A tile holds a few rows [z, v] of one fit. Each kernel is compiled once for any layout of its input.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import numba
import numpy as np
from numba.extending import register_jitable

from ..devices import Array
from . import kernel
from .simd import HEIGHT, LANES, add_block, prefetch, row_dot, set_block, set_run, subtract_run

# A part of a kernel. With no wrapper for Python and no reference counts, it compiles sooner.
part = register_jitable(_nrt=False, error_model="numpy", fastmath={"reassoc", "contract"})

BUFFER_CELLS = 4096
AHEAD_CELLS = 1024  # how far ahead of its reads a kernel asks for memory

# x, y, the weights (empty if there are none), and the two origins, which are contiguous.
Data: TypeAlias = tuple[Array, Array, Array, Array, Array]


def any_layout(inputs: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A kernel that is compiled once, whatever the strides of its first `inputs` arguments.

    Those are arrays or tuples of arrays, and are only read. The kernel can allocate nothing.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        dispatcher = kernel(function, fastmath={"contract"}, _nrt=False, no_cfunc_wrapper=True)
        compiled: dict[Any, Any] = {}

        def call(*arguments: Any) -> Any:
            key = _kind(arguments[:inputs])
            if key not in compiled:
                types = [numba.typeof(one) for one in arguments]
                types[:inputs] = map(_strided, types[:inputs])
                compiled[key] = dispatcher.compile(tuple(types))
            return compiled[key](*arguments)

        return call

    return decorate


def _kind(arrays: Any) -> Any:
    return tuple(map(_kind, arrays)) if isinstance(arrays, tuple) else (arrays.dtype, arrays.ndim)


def _strided(kind: Any) -> Any:
    if isinstance(kind, numba.types.BaseTuple):
        return numba.types.Tuple([_strided(one) for one in cast(Any, kind).types])
    return kind.copy(layout="A", readonly=True)


def padded(size: int) -> int:
    return -(-size // LANES) * LANES


def scratch(*shape: int) -> np.ndarray:
    """Zeros that begin on a cache line, so that no vector of LANES lies across two."""
    size = math.prod(shape)
    cells = np.zeros(size + LANES)
    return cells[-cells.ctypes.data % 64 // 8 :][:size].reshape(shape)


@part
def add_product(
    left: np.ndarray,
    right: np.ndarray,
    out: np.ndarray,
    shape: tuple[int, int, int],
    source: int,
    target: int,
) -> None:
    """out[:m, target:][:, :n] += left[:depth, :m].T @ right[:depth, source:][:, :n].

    `shape` is (depth, m, n). All three must be padded for m and n to be rounded up to LANES.
    """
    for row in range(0, shape[1], HEIGHT):
        for column in range(0, shape[2], LANES):
            add_block(
                left, right, out, (0, shape[0]), (row, source + column), (row, target + column)
            )


@part
def add_upper_product(
    left: np.ndarray, right: np.ndarray, out: np.ndarray, shape: tuple[int, int, int]
) -> None:
    """As `add_product`, but the result is right only on and above the diagonal."""
    for row in range(0, shape[1], HEIGHT):
        for column in range(row - row % LANES, shape[2], LANES):
            add_block(left, right, out, (0, shape[0]), (row, column), (row, column))


@part
def times_upper(
    rows: np.ndarray, upper: np.ndarray, out: np.ndarray, count: int, size: int
) -> None:
    """out[:count] = rows[:count, :size] @ upper, for an upper triangular matrix."""
    for row in range(0, count, HEIGHT):
        for column in range(0, size, LANES):
            depth = 0, size if size < column + LANES else column + LANES
            set_block(rows.T, upper, out, depth, (row, column), (row, column))


def new_buffer(size: int, width: int) -> Array:
    columns = padded(size + padded(width))
    columns += LANES * (columns % 32 == 0)  # rows a power of two apart would share cache sets
    return scratch(padded(min(128, max(32, size // 2, BUFFER_CELLS // columns))), columns)


@part
def load(data: Data, fit: int, start: int, buffer: Array, jump: int = 0) -> int:
    """Fill the buffer with a fit's rows from `start` on, and say how many it took.

    `jump` is how far on the next row lies, if rows are taken out of order.
    """
    x, y, weights, x_origin, y_origin = data
    count, size = x.shape[1] - start, x.shape[2] + 1
    count = count if count < len(buffer) else len(buffer)
    for side in range(2):  # y comes second, since x may write past its end
        values, origin, first = (y, y_origin, size) if side else (x, x_origin, 1)
        width = values.shape[2]
        if width >= LANES and values.strides[2] == 8:
            ahead = jump if jump else 1 + AHEAD_CELLS // width
            for row in range(count):
                for column in range(0, width, LANES):
                    source, target = (fit, start + row, column), (row, first + column)
                    subtract_run(values, origin, buffer, source, target)
                    prefetch(values, (fit, start + row + ahead, column))
        else:
            for column in range(width):
                centre, at = origin[fit, column], np.uint64(first + column)
                for row in range(0, count if values.strides[1] == 8 else 0, LANES):
                    prefetch(values, (fit, start + count + row, column))
                for row in range(count):  # unsigned indices need no test for wrapping
                    buffer[row, at] = values[fit, np.uint64(start + row), column] - centre
    for row in range(count):
        buffer[row, 0] = 1.0
        prefetch(x, (fit, start + count + row, 0))
    for row in range(count if weights.shape[0] else 0):
        weight = weights[fit, np.uint64(start + row)]
        if weight != 1:
            for column in range(0, size + y.shape[2], LANES):
                set_run(np.sqrt(weight), buffer, buffer, (row, column), (row, column))
    return count


@part
def subtract_fit(buffer: Array, minus: Array, count: int, width: int) -> None:
    """Turn v into e, where `minus` is -coef' for this fit."""
    add_product(buffer.T, minus, buffer, (len(minus), count, width), 0, len(minus))


@part
def residual(buffer: Array, minus: Array, size: int, row: int, response: int) -> float:
    """One e, where `minus` is -coef. For few responses this is quicker than `subtract_fit`."""
    return buffer[row, np.uint64(size + response)] + row_dot(buffer, minus, (row, response))


@part
def transpose(stack: Array, fit: int, out: Array, sign: float) -> None:
    for row in range(stack.shape[2]):
        for column in range(stack.shape[1]):
            out[row, column] = sign * stack[fit, column, row]


@part
def add_squares(buffer: Array, count: int, size: int, squares: Array, fit: int) -> None:
    if squares.shape[1] < LANES:
        for column in range(squares.shape[1]):
            total = 0.0
            for row in range(count):
                value = buffer[row, np.uint64(size + column)]
                total += value * value
            squares[fit, column] += total
    else:
        for row in range(count):
            for column in range(squares.shape[1]):
                value = buffer[row, np.uint64(size + column)]
                squares[fit, column] += value * value


@part
def take(sums: Array, first: int, out: Array, fit: int) -> None:
    """out[fit] = sums[:, first:].T."""
    for response in range(out.shape[1]):
        for term in range(out.shape[2]):
            out[fit, response, term] = sums[term, np.uint64(first + response)]


@part
def take_symmetric(sums: Array, out: Array, at: int) -> None:
    for row in range(out.shape[1]):
        for column in range(row + 1):
            out[at, row, column] = out[at, column, row] = sums[column, row]


@part
def clear(matrix: Array) -> None:
    for row in range(len(matrix)):
        for column in range(0, matrix.shape[1], LANES):
            set_run(0.0, matrix, matrix, (row, column), (row, column))
