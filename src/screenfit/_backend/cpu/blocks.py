"""What the regression kernels share: small matrix products, and one compilation for any layout."""

import math
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numba.extending import register_jitable

from . import kernel
from .runs import HEIGHT, LANES, add_block, set_block

# A part of a kernel. With no wrapper for Python and no reference counts, it compiles sooner.
part = register_jitable(_nrt=False, error_model="numpy", fastmath={"reassoc", "contract"})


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
    """Zeros that begin on a cache line, so that no run of LANES lies across two."""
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
