"""Arrays whose cells are C expressions, and the part of the array API that formulas use on them.

NumPy does the indexing, broadcasting and reshaping, on arrays of objects.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import count
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...devices import TRACED, Device

INDEX = "@"  # in the code of a lookup table's cell, the place for the position along the table
_numbers = count()


class Cell:
    """One number. In its code, $0 stands for the first operand, and so on."""

    def __init__(self, code: str, dtype: np.dtype, *operands: "Cell") -> None:
        self.code, self.dtype, self.operands = code, dtype, operands
        self.number = next(_numbers)  # so that every cell comes after its operands


class Traced:
    """What one thread sees of an array. A mask selects nothing, so all cells are worked out."""

    device: Device
    __array_ufunc__ = None  # NumPy's scalars then leave their operators to this class

    def __init__(self, cells: Any, dtype: Any) -> None:
        self.cells, self.dtype = np.asarray(cells, object), np.dtype(dtype)
        self.shape, self.ndim = self.cells.shape, self.cells.ndim

    def moved(self, function: Callable[..., Any], *arguments: Any) -> "Traced":
        """The same cells, as a NumPy function rearranges them."""
        return Traced(function(self.cells, *arguments), self.dtype)

    def __getitem__(self, key: Any) -> "Traced":
        return self if isinstance(key, Traced) else Traced(self.cells[key], self.dtype)

    def __setitem__(self, key: Any, values: Any) -> None:
        if isinstance(key, Traced):
            key, values = ..., where(key, values, self)
        self.cells[key] = astype(values, self.dtype).cells

    def __bool__(self) -> bool:
        raise TypeError("A fused formula cannot branch on the values of its arrays.")

    def __matmul__(self, other: "Traced") -> "Traced":
        return xp.sum(xp.multiply(self[..., None], other[..., None, :, :]), axis=-2)

    def __pow__(self, power: int) -> "Traced":
        return reduce(xp.multiply, [self] * power)

    def diagonal(self, *arguments: int) -> "Traced":
        return self.moved(np.diagonal, *arguments)

    @property
    def mT(self) -> "Traced":
        return self.moved(np.swapaxes, -1, -2)

    T = mT


def apply(code: str, dtype: Any, *operands: Traced) -> Traced:
    """The code for each cell of some arrays that broadcast."""
    make = np.frompyfunc(partial(Cell, code, np.dtype(dtype)), len(operands), 1)
    return Traced(make(*(one.cells for one in operands)), dtype)


def astype(value: Any, dtype: Any, copy: bool = True) -> Traced:
    """An array or a number in a dtype."""
    dtype = np.dtype(dtype)
    if isinstance(value, Traced):
        return value.moved(np.copy) if value.dtype == dtype else apply("$0", dtype, value)
    if dtype.kind != "f":
        return Traced(Cell(f"{int(value) % 2**64}ULL", dtype), dtype)
    code = repr(float(value)) if math.isfinite(value) else f"{np.nan_to_num(np.sign(value))} / 0.0"
    return Traced(Cell(code, dtype), dtype)


def _alike(*values: Any) -> list[Traced]:
    dtype = np.result_type(*(getattr(one, "dtype", one) for one in values))
    return [astype(one, dtype) for one in values]


def _operation(code: str, result: type | None = None) -> Callable[..., Traced]:
    """`result` is bool for a test, and float where whole numbers give fractions."""

    def operate(*values: Any) -> Traced:
        operands = _alike(*values, *[1.0] * (result is float))[: len(values)]
        return apply(code, bool if result is bool else operands[0].dtype, *operands)

    return operate


def where(mask: Traced, *values: Any) -> Traced:
    first, second = _alike(*values)
    return apply("$0 ? $1 : $2", first.dtype, mask, first, second)


def _reduction(code: str, dtype: Any = None, of_truth: bool = False) -> Callable[..., Traced]:
    """Sums of whole numbers are int64, which `dtype` says."""

    def reduced(array: Traced, axis: Any = None, keepdims: bool = False, **given: Any) -> Traced:
        array = astype(array, bool) if of_truth else array
        own = array.dtype if dtype is None or array.dtype.kind == "f" else dtype
        array = astype(array, given.get("dtype", own))
        join = np.frompyfunc(partial(Cell, code, array.dtype), 2, 1, identity=None)
        if array.cells.size == 0:
            return full(
                np.sum(np.zeros(array.shape), axis, keepdims=keepdims).shape, 0, array.dtype
            )
        return Traced(join.reduce(array.cells, axis, keepdims=keepdims), array.dtype)

    return reduced


def argmax(array: Traced, axis: int) -> Traced:
    """The first of the largest values, or the first NaN."""
    array = array.moved(np.moveaxis, axis, 0)
    best, place = array[0], full(array.shape[1:], 0, np.int64)
    for at in range(1, array.shape[0]):
        wins = apply("$1 == $1 && !($0 <= $1)", bool, array[at], best)
        best, place = where(wins, array[at], best), where(wins, at, place)
    return place


def take(table: Traced, index: Traced, axis: int = -1) -> Traced:
    """Along the last axis of a lookup table, for a 1-D index."""

    def load(cell: Cell, at: Cell) -> Cell:
        return Cell(cell.code.replace(INDEX, "$0"), cell.dtype, at)

    return Traced(np.frompyfunc(load, 2, 1)(table.cells, index.cells), table.dtype)


def full(shape: Any, value: float, dtype: Any = None, device: Any = None) -> Traced:
    number = astype(value, np.result_type(value) if dtype is None else dtype)
    return number.moved(np.broadcast_to, shape).moved(np.copy)


def _joined(join: Callable[..., Any], arrays: Sequence[Traced], axis: int = 0) -> Traced:
    arrays = _alike(*arrays)
    return Traced(join([one.cells for one in arrays], axis), arrays[0].dtype)


def arange(*bounds: int, dtype: Any = None, device: Any = None) -> Traced:
    return xp.stack([astype(one, dtype or np.int64) for one in range(*bounds)])


_LARGER, _SMALLER = ("$0 != $0 || $0 > $1 ? $0 : $1", "$0 != $0 || $0 < $1 ? $0 : $1")
_ARITHMETIC = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "and": "&",
    "or": "|",
    "xor": "^",
    "rshift": ">>",
}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_OPERATORS = {
    **{name: _operation(f"$0 {sign} $1") for name, sign in _ARITHMETIC.items()},
    **{name: _operation(f"$0 {sign} $1", bool) for name, sign in _COMPARISONS.items()},
    "truediv": _operation("$0 / $1", float),
    # These two are for whole numbers and a positive divisor, and round down as Python does.
    "floordiv": _operation("$0 / $1 - ($0 % $1 < 0)"),
    "mod": _operation("$0 % $1 + ($0 % $1 < 0) * $1"),
    "neg": _operation("-$0"),
    "invert": _operation("!$0", bool),
}
for _name, _operate in _OPERATORS.items():
    setattr(Traced, f"__{_name}__", _operate)
    setattr(Traced, f"__r{_name}__", lambda right, left, operate=_operate: operate(left, right))

xp: Any = SimpleNamespace(
    **{name: getattr(np, name) for name in ("bool", "int8", "int32", "int64", "float64")},
    **{name: _operation(f"{name}($0)", float) for name in ("sqrt", "log", "floor", "erfcx")},
    inf=math.inf,
    nan=math.nan,
    isdtype=np.isdtype,
    astype=astype,
    asarray=lambda array, copy: array.moved(np.copy),
    abs=_operation("$0 < 0 ? -$0 : $0"),
    isfinite=_operation("$0 - $0 == 0", bool),
    multiply=_OPERATORS["mul"],
    maximum=_operation(_LARGER),
    minimum=_operation(_SMALLER),
    where=where,
    sum=_reduction("$0 + $1", np.int64),
    count_nonzero=_reduction("$0 + $1", np.int64, of_truth=True),
    any=_reduction("$0 || $1", of_truth=True),
    all=_reduction("$0 && $1", of_truth=True),
    max=_reduction(_LARGER),
    min=_reduction(_SMALLER),
    argmax=argmax,
    vecdot=lambda left, right: xp.sum(left * right, axis=-1),
    take=take,
    reshape=lambda array, shape: array.moved(np.reshape, shape),
    concat=partial(_joined, np.concatenate),
    stack=partial(_joined, np.stack),
    arange=arange,
    full=full,
    empty=partial(full, value=0.0),
    zeros_like=lambda array: full(array.shape, 0, array.dtype),
    ones_like=lambda array, dtype=None: full(array.shape, 1, dtype or array.dtype),
)
Traced.device = Device("traced", xp, None, kernels=TRACED)
