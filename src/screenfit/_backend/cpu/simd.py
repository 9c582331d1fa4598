"""All the hand-written LLVM: vector arithmetic, prefetching and population counts.

LLVM vectorises only long innermost loops by itself, so the arithmetic here works on runs of LANES
floats. Arrays must be contiguous along their last axis, and padded so that whole runs fit.
"""

from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils

# Its own annotations miss that a call leaves out the first argument.
intrinsic: Any = numba.extending.intrinsic

LANES = 8
BIT_LANES = 64  # columns whose bits are counted side by side
# Rows of sums that stay in registers. Only AVX-512 has room for eight.
HEIGHT = 8 if binding.get_host_cpu_features().get("avx512f") else 4

_RUN, _LANE = ir.VectorType(ir.DoubleType(), LANES), ir.IntType(32)
_PAIR, _TRIPLE = (numba.types.UniTuple(numba.intp, count) for count in (2, 3))


class _Call:
    """The arguments of an intrinsic, while its code is being written."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder = context, builder
        self.kinds, self.values = signature.args, values

    def indices(self, at: int) -> Any:
        return cgutils.unpack_tuple(self.builder, self.values[at])

    def _array(self, at: int) -> Any:
        return self.context.make_array(self.kinds[at])(self.context, self.builder, self.values[at])

    def width(self, at: int) -> Any:
        return self.builder.extract_value(self._array(at).shape, self.kinds[at].ndim - 1)

    def cell(self, at: int, *place: Any) -> Any:
        array = self._array(at)
        return cgutils.get_item_pointer(self.context, self.builder, self.kinds[at], array, place)

    def run(self, at: int, *place: Any) -> Any:
        return self.builder.bitcast(self.cell(at, *place), _RUN.as_pointer())

    def load(self, at: int, *place: Any) -> Any:
        return self.builder.load(self.run(at, *place), align=1)

    def splat(self, scalar: Any, lanes: int = LANES) -> Any:
        first = self.builder.insert_element(
            ir.VectorType(scalar.type, lanes)(None), scalar, _LANE(0)
        )
        return self.builder.shuffle_vector(first, first, ir.VectorType(_LANE, lanes)(None))

    def multiply_add(self, left: Any, right: Any, total: Any) -> Any:
        product = self.builder.fmul(left, right, flags=["contract"])
        return self.builder.fadd(total, product, flags=["contract"])

    def llvm(self, name: str, returns: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(returns, [one.type for one in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}")
        return self.builder.call(function, arguments)

    def prefetch(self, pointer: Any, cache: int) -> None:
        """Start to read the data at `pointer` into the first-level or second-level cache."""
        pointer = self.builder.bitcast(pointer, cgutils.voidptr_t)
        self.llvm("prefetch.p0", ir.VoidType(), pointer, _LANE(0), _LANE(4 - cache), _LANE(1))


def _code(write: Any) -> Any:
    return lambda context, builder, *rest: write(_Call(context, builder, *rest), builder)


@intrinsic
def subtract_run(_: Any, values: Any, origin: Any, out: Any, source: Any, target: Any) -> Any:
    """out[target:] = values[fit, row, column:] - origin[fit, column:], and 0 past the row's end."""

    def write(call: _Call, builder: Any) -> None:
        (fit, row, column), target = call.indices(3), call.run(2, *call.indices(4))
        runs = call.run(0, fit, row, column), call.run(1, fit, column)
        left = builder.sub(call.width(0), column)
        with builder.if_else(builder.icmp_signed(">=", left, left.type(LANES))) as (whole, last):
            with whole:
                builder.store(
                    builder.fsub(*(builder.load(one, align=1) for one in runs)), target, 8
                )
            with last:
                lanes = ir.VectorType(left.type, LANES)(list(range(LANES)))
                rest = _LANE(1), builder.icmp_signed("<", lanes, call.splat(left)), _RUN(None)
                loaded = (call.llvm("masked.load.v8f64.p0", _RUN, one, *rest) for one in runs)
                builder.store(builder.fsub(*loaded), target, 8)

    return numba.void(values, origin, out, _TRIPLE, _PAIR), _code(write)


@intrinsic
def prefetch(_: Any, stack: Any, place: Any) -> Any:
    """Ask for a cell that will be read soon. It may lie outside the array."""

    def write(call: _Call, builder: Any) -> None:
        call.prefetch(call.cell(0, *call.indices(1)), cache=2)

    return numba.void(stack, _TRIPLE), _code(write)


def _scaled_run(adds: bool) -> Any:
    """Writes or adds factor * matrix[source:] to out[target:]. 0 times NaN is written as 0."""

    def write(call: _Call, builder: Any) -> None:
        factor, run, place = call.values[0], call.load(1, *call.indices(3)), call.indices(4)
        if adds:
            run = call.multiply_add(call.splat(factor), run, call.load(2, *place))
        else:
            is_zero = builder.fcmp_ordered("==", factor, factor.type(0))
            run = builder.select(is_zero, _RUN(None), builder.fmul(call.splat(factor), run))
        builder.store(run, call.run(2, *place), 8)

    def define(_: Any, factor: Any, matrix: Any, out: Any, source: Any, target: Any) -> Any:
        return numba.void(numba.float64, matrix, out, _PAIR, _PAIR), _code(write)

    return intrinsic(define)


@intrinsic
def row_dot(_: Any, left: Any, right: Any, rows: Any) -> Any:
    """left[i] @ right[j], as far as `right` reaches, for `rows` (i, j)."""

    def write(call: _Call, builder: Any) -> Any:
        (i, j), sums = call.indices(2), cgutils.alloca_once_value(builder, _RUN(None))
        with cgutils.for_range_slice(builder, i.type(0), call.width(1), i.type(LANES)) as (at, _):
            runs = call.load(0, i, at), call.load(1, j, at)
            builder.store(call.multiply_add(*runs, builder.load(sums)), sums)
        total = builder.load(sums)
        for gap in (4, 2, 1):
            swapped = ir.VectorType(_LANE, LANES)([lane ^ gap for lane in range(LANES)])
            total = builder.fadd(total, builder.shuffle_vector(total, total, swapped))
        return builder.extract_element(total, _LANE(0))

    return numba.float64(left, right, _PAIR), _code(write)


@intrinsic
def add_block(_: Any, left: Any, right: Any, out: Any, rows: Any, source: Any, target: Any) -> Any:
    """Adds left[rows, i:][:, :HEIGHT].T @ right[rows, j:][:, :LANES] to `out` from `target` on.

    `rows` is (start, stop), and `source` is (i, j). Only `left` may have any strides.
    """

    def write(call: _Call, builder: Any) -> None:
        (start, stop), (i, j), (row, column) = map(call.indices, (3, 4, 5))
        targets = [call.run(2, builder.add(row, row.type(step)), column) for step in range(HEIGHT)]
        sums = [cgutils.alloca_once_value(builder, builder.load(one, align=8)) for one in targets]
        with cgutils.for_range_slice(builder, start, stop, row.type(1)) as (at, _):
            across = call.load(1, at, j)
            for step, total in enumerate(sums):
                scalar = builder.load(call.cell(0, at, builder.add(i, i.type(step))))
                builder.store(
                    call.multiply_add(call.splat(scalar), across, builder.load(total)), total
                )
        for one, total in zip(targets, sums, strict=True):
            builder.store(builder.load(total), one, align=8)

    return numba.void(left, right, out, _PAIR, _PAIR, _PAIR), _code(write)


add_run, set_run = _scaled_run(True), _scaled_run(False)


@intrinsic
def add_chosen_runs(_: Any, table: Any, word: Any, out: Any, target: Any) -> Any:
    """out[target:] += table[16 * i + digit i], for the 16 hexadecimal digits of `word`.

    The rows of `table` must be LANES long.
    """

    def write(call: _Call, builder: Any) -> None:
        word, whole = call.values[1], call.values[1].type
        first, runs = call.run(0, whole(0), whole(0)), []
        for place in range(16):
            digit = builder.and_(builder.lshr(word, whole(4 * place)), whole(15))
            row = builder.gep(builder.gep(first, [whole(16 * place)]), [digit])
            runs.append(builder.load(row, align=8))
        while len(runs) > 1:  # in pairs, so that the additions need not wait for one another
            runs = [*map(builder.fadd, runs[::2], runs[1::2])]
        target = call.run(2, *call.indices(3))
        builder.store(builder.fadd(builder.load(target, align=8), runs[0]), target, 8)

    return numba.void(table, numba.uint64, out, _PAIR), _code(write)


@intrinsic
def prefetch_address(_: Any, address: Any) -> Any:
    """Ask for the memory at an address, which will be read at once."""

    def write(call: _Call, builder: Any) -> None:
        call.prefetch(builder.inttoptr(call.values[0], cgutils.voidptr_t), cache=1)

    return numba.void(numba.uintp), _code(write)


@intrinsic
def popcount(_: Any, word: Any) -> Any:
    """The number of bits that are set in an integer."""
    return word(word), _code(lambda call, builder: builder.ctpop(call.values[0]))


@intrinsic
def count_common_bits(
    _: Any, left: Any, right: Any, pair: Any, words: Any, out: Any, target: Any
) -> Any:
    """out[target + j] = the bits that left[a, words] shares with right[b, words, j].

    `pair` is (a, b), `words` is (start, stop), and j takes BIT_LANES values along the last axis.
    `out` is int32 or float64.
    """

    def write(call: _Call, builder: Any) -> None:
        (a, b), (start, stop) = call.indices(2), call.indices(3)
        bits = ir.VectorType(ir.IntType(64), BIT_LANES)
        total = cgutils.alloca_once_value(builder, bits(None))
        with cgutils.for_range_slice(builder, start, stop, a.type(1)) as (word, _):
            across = builder.bitcast(call.cell(1, b, word, a.type(0)), bits.as_pointer())
            own = call.splat(builder.load(call.cell(0, a, word)), BIT_LANES)
            common = builder.and_(builder.load(across, align=8), own)
            found = call.llvm(f"ctpop.v{BIT_LANES}i64", bits, common)
            builder.store(builder.add(builder.load(total), found), total)
        counts = ir.VectorType(call.context.get_value_type(out.dtype), BIT_LANES)
        convert = builder.sitofp if out.dtype == numba.float64 else builder.trunc
        pointer = builder.bitcast(call.cell(4, *call.indices(5)), counts.as_pointer())
        builder.store(convert(builder.load(total), counts), pointer, 4)

    place = numba.types.UniTuple(numba.intp, out.ndim)
    return numba.void(left, right, _PAIR, _PAIR, out, place), _code(write)
