"""What the regression kernels share: a small matrix product, and one compilation for any layout."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from . import kernel, summing_kernel

LANES = 8
# Rows of sums that stay in registers. Only AVX-512 has room for eight.
HEIGHT = 8 if binding.get_host_cpu_features().get("avx512f") else 4


def any_layout(inputs: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A kernel that is compiled once, whatever the strides of its first `inputs` arguments."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        dispatcher = summing_kernel(function)
        compiled: dict[Any, Any] = {}

        def call(*arguments: Any) -> Any:
            key = tuple((one.dtype, one.ndim) for one in arguments[:inputs])
            if key not in compiled:
                types = [numba.typeof(one) for one in arguments]
                types[:inputs] = [one.copy(layout="A", readonly=True) for one in types[:inputs]]
                compiled[key] = dispatcher.compile(tuple(types))
            return compiled[key](*arguments)

        return call

    return decorate


@kernel
def padded(size: int) -> int:
    return -(-size // LANES) * LANES


def _define_block(
    _: Any, left: Any, right: Any, out: Any, depth: Any, row: Any, column: Any, target: Any
) -> Any:
    """out[row:, target:] += left[:depth, row:].T @ right[:depth, column:], for HEIGHT x LANES.

    LLVM vectorises only innermost loops, which would reload the sums at each step.
    """

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector, index = ir.VectorType(ir.DoubleType(), LANES), values[3].type
        kinds, (depth, row, column, target) = signature.args, values[3:]
        arrays = [context.make_array(kinds[at])(context, builder, values[at]) for at in range(3)]
        lane = ir.IntType(32)

        def cell(at: int, *place: Any) -> Any:
            return cgutils.get_item_pointer(context, builder, kinds[at], arrays[at], place)

        def run(at: int, *place: Any) -> Any:
            return builder.bitcast(cell(at, *place), vector.as_pointer())

        rows = [builder.add(row, index(step)) for step in range(HEIGHT)]
        sums = [
            cgutils.alloca_once_value(builder, builder.load(run(2, one, target), align=8))
            for one in rows
        ]
        with cgutils.for_range(builder, depth) as loop:
            across = builder.load(run(1, loop.index, column), align=8)
            for one, total in zip(rows, sums, strict=True):
                scalar = builder.load(cell(0, loop.index, one))
                spread = builder.insert_element(vector(None), scalar, lane(0))
                spread = builder.shuffle_vector(spread, spread, ir.VectorType(lane, LANES)(None))
                product = builder.fmul(spread, across, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for one, total in zip(rows, sums, strict=True):
            builder.store(builder.load(total), run(2, one, target), align=8)

    return numba.void(left, right, out, *[numba.intp] * 4), build


_add_block: Any = intrinsic(_define_block)


@kernel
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
            _add_block(left, right, out, shape[0], row, source + column, target + column)


@kernel
def add_upper_product(
    left: np.ndarray, right: np.ndarray, out: np.ndarray, shape: tuple[int, int, int]
) -> None:
    """As `add_product`, but the result is right only on and above the diagonal."""
    for row in range(0, shape[1], HEIGHT):
        for column in range(row - row % LANES, shape[2], LANES):
            _add_block(left, right, out, shape[0], row, column, column)


@kernel
def times_upper(
    rows: np.ndarray, upper: np.ndarray, out: np.ndarray, count: int, size: int
) -> None:
    """out[:count] = rows[:count, :size] @ upper, for an upper triangular matrix."""
    cells = out.reshape(-1)
    for at in range(padded(count) * out.shape[1]):
        cells[at] = 0.0
    for row in range(0, count, HEIGHT):
        for column in range(0, size, LANES):
            _add_block(rows.T, upper, out, min(size, column + LANES), row, column, column)
