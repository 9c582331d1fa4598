"""What the regression kernels share: a small matrix product, and one compilation for any layout."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from . import kernel

LANES = 8
# Rows of sums that stay in registers. Only AVX-512 has room for eight.
HEIGHT = 8 if binding.get_host_cpu_features().get("avx512f") else 4


def any_layout(inputs: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A kernel that is compiled once, whatever the strides of its first `inputs` arguments.

    Those are arrays or tuples of arrays, and are only read.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        dispatcher = kernel(function, fastmath={"contract"})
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


@kernel
def padded(size: int) -> int:
    return -(-size // LANES) * LANES


def _block_product(height: int, adds: bool) -> Any:
    """Writes or adds left[rows, i:][:, :height].T @ right[rows, j:][:, :LANES] to `out`.

    The arguments are left, right, out, then the pairs rows (start, stop), (i, j) and (row, column).
    LLVM vectorises only innermost loops, which would reload the sums at each step.
    """

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kinds, vector, lane = signature.args, ir.VectorType(ir.DoubleType(), LANES), ir.IntType(32)
        arrays = [context.make_array(kinds[at])(context, builder, values[at]) for at in range(3)]
        (start, stop), (i, j), (row, column) = (
            cgutils.unpack_tuple(builder, one) for one in values[3:]
        )

        def cell(at: int, *place: Any) -> Any:
            return cgutils.get_item_pointer(context, builder, kinds[at], arrays[at], place)

        def run(at: int, *place: Any) -> Any:
            return builder.bitcast(cell(at, *place), vector.as_pointer())

        targets = [run(2, builder.add(row, row.type(step)), column) for step in range(height)]
        initial = (builder.load(one, align=8) if adds else vector(None) for one in targets)
        sums = [cgutils.alloca_once_value(builder, one) for one in initial]
        with cgutils.for_range_slice(builder, start, stop, row.type(1)) as (at, _):
            across = builder.load(run(1, at, j), align=8)
            for step, total in enumerate(sums):
                scalar = builder.load(cell(0, at, builder.add(i, i.type(step))))
                spread = builder.insert_element(vector(None), scalar, lane(0))
                spread = builder.shuffle_vector(spread, spread, ir.VectorType(lane, LANES)(None))
                product = builder.fmul(spread, across, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for one, total in zip(targets, sums, strict=True):
            builder.store(builder.load(total), one, align=8)

    def define(_: Any, left: Any, right: Any, out: Any, rows: Any, source: Any, target: Any) -> Any:
        return numba.void(left, right, out, *[numba.types.UniTuple(numba.intp, 2)] * 3), build

    return intrinsic(define)


_add_block, _set_block = _block_product(HEIGHT, True), _block_product(HEIGHT, False)
add_row, set_row = _block_product(1, True), _block_product(1, False)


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
            _add_block(
                left, right, out, (0, shape[0]), (row, source + column), (row, target + column)
            )


@kernel
def add_upper_product(
    left: np.ndarray, right: np.ndarray, out: np.ndarray, shape: tuple[int, int, int]
) -> None:
    """As `add_product`, but the result is right only on and above the diagonal."""
    for row in range(0, shape[1], HEIGHT):
        for column in range(row - row % LANES, shape[2], LANES):
            _add_block(left, right, out, (0, shape[0]), (row, column), (row, column))


@kernel
def times_upper(
    rows: np.ndarray, upper: np.ndarray, out: np.ndarray, count: int, size: int
) -> None:
    """out[:count] = rows[:count, :size] @ upper, for an upper triangular matrix."""
    for row in range(0, count, HEIGHT):
        for column in range(0, size, LANES):
            depth = 0, min(size, column + LANES)
            _set_block(rows.T, upper, out, depth, (row, column), (row, column))
