"""Writes the kernel of a `fused` formula, and launches it with a thread for each item."""

import inspect
import math
import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, NamedTuple

import cupy
import numpy as np

from ...dispatch import LOOKUP
from ..device import c_type, launch, steps
from .array import INDEX, Cell, Traced

# Beyond these, a thread would run out of registers, and the kernel would be slow to compile.
MAX_INPUT_CELLS, MAX_CELLS = 256, 2000


class Slot(NamedTuple):
    """An array among the arguments, as far as the kernel's code depends on it."""

    number: int
    dtype: np.dtype
    shape: tuple[int, ...] | None  # as one thread sees it; None for a float passed by value
    threaded: range  # the axes that are shared out among the threads
    is_lookup: bool


class Kernel(NamedTuple):
    compiled: Any
    inputs: list[Slot]  # those that the code reads
    outputs: list[Slot]
    results: Any  # what the formula returns, with a `Slot` for each array


def _mapped(function: Callable[[Any, str], Any], value: Any, name: str = "") -> Any:
    """Tuples and dataclasses, with `function(member, its name)` in place of their members."""
    if is_dataclass(value):
        members = {one.name: getattr(value, one.name) for one in fields(value)}
        return type(value)(**{key: _mapped(function, one, key) for key, one in members.items()})  # type: ignore[misc]
    if not isinstance(value, tuple) or isinstance(value, Slot):
        return function(value, name)
    if names := getattr(value, "_fields", None):
        return type(value)(*(_mapped(function, *pair) for pair in zip(value, names, strict=True)))
    return tuple(_mapped(function, one, name) for one in value)


@cache
def _parameters(formula: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(formula).parameters)


def run(formula: Callable[..., Any], axes: dict[str, Any], arguments: tuple[Any, ...]) -> Any:
    """`formula(*arguments)` in one launch. It declines if an item has too many cells, or none."""
    arrays: list[Any] = []
    cells = 0

    def describe(value: Any, name: str) -> Any:
        nonlocal cells
        if not isinstance(value, cupy.ndarray | float):
            return value
        arrays.append(value)
        if isinstance(value, float):
            return Slot(len(arrays) - 1, np.dtype(float), None, range(0), False)
        is_lookup = axes.get(name) is LOOKUP
        threaded = range(value.ndim)[slice(-1, None) if is_lookup else axes.get(name, axes[""])]
        shape = tuple(1 if at in threaded else size for at, size in enumerate(value.shape))
        cells += math.prod(shape)
        return Slot(
            len(arrays) - 1, value.dtype, shape, threaded[: 0 if is_lookup else None], is_lookup
        )

    pairs = zip(arguments, _parameters(formula), strict=False)
    described = tuple(_mapped(describe, *pair) for pair in pairs)
    if cells > MAX_INPUT_CELLS:
        return NotImplemented
    kernel = _compile(formula, axes[""].start, axes[""].stop, described)
    if kernel is None:
        return NotImplemented

    shapes = ([arrays[one.number].shape[at] for at in one.threaded] for one in kernel.inputs)
    items = np.broadcast_shapes(*shapes)
    for one in kernel.outputs:
        shape = list(one.shape or ())
        shape[one.threaded.start : one.threaded.stop] = items
        arrays.append(cupy.empty(shape, one.dtype))
    passed = [math.prod(items), *items]
    for one in kernel.inputs + kernel.outputs:
        if one.shape is None:
            passed.append(np.float64(arrays[one.number]))
        else:  # an axis of length 1 is broadcast
            array = arrays[one.number]
            passed += (
                array,
                *(step * (n > 1) for step, n in zip(steps(array), array.shape, strict=True)),
            )
    launch(kernel.compiled, passed[0], *passed)
    return _mapped(
        lambda one, _: arrays[one.number] if isinstance(one, Slot) else one, kernel.results
    )


def _places(slot: Slot) -> np.ndarray:
    """The code for each of a thread's cells. `item_1` is its place on the last threaded axis."""
    name, shape = f"array_{slot.number}_", slot.shape
    if shape is None:
        return np.array(name, object)
    places = np.empty(shape, object)
    for index in np.ndindex(shape):
        terms = [
            f"item_{slot.threaded.stop - at}" if at in slot.threaded else own
            for at, own in enumerate(index)
        ]
        if slot.is_lookup:
            terms[-1] = f"({INDEX})"
        offset = " + ".join(f"{term} * {name}step_{at}" for at, term in enumerate(terms))
        places[index] = f"{name}[{offset or 0}]"
    return places


@cache
def _compile(
    formula: Callable[..., Any], start: int | None, stop: int | None, described: tuple[Any, ...]
) -> Kernel | None:
    given: list[tuple[Slot, Traced]] = []
    outputs: list[tuple[Slot, Traced]] = []

    def trace(slot: Any, _: str) -> Any:
        if not isinstance(slot, Slot):
            return slot
        load = np.frompyfunc(lambda code: Cell(code, slot.dtype), 1, 1)
        given.append((slot, Traced(load(_places(slot)), slot.dtype)))
        given[-1][1].cells.flags.writeable = False
        return given[-1][1]

    def store(result: Any, _: str) -> Any:
        if not isinstance(result, Traced):
            return result
        for slot, known in given + outputs:
            if known is result:
                return slot
        threaded = range(result.ndim)[start:stop]
        outputs.append(
            (Slot(len(given) + len(outputs), result.dtype, result.shape, threaded, False), result)
        )
        return outputs[-1][0]

    results = _mapped(store, formula(*_mapped(trace, described)))
    needed: set[Cell] = set()
    waiting = [cell for _, result in outputs for cell in result.cells.flat]
    while waiting:
        if (cell := waiting.pop()) not in needed:
            needed.add(cell)
            waiting += cell.operands
    if len(needed) > MAX_CELLS or not any("array_" in cell.code for cell in needed):
        return None

    # Names that do not depend on earlier traces let CuPy find the kernel in its cache on disk.
    names = {cell: f"v{at}" for at, cell in enumerate(sorted(needed, key=lambda one: one.number))}
    lines = []
    for cell, name in names.items():
        code = re.sub(r"\$(\d)", r"{\1}", cell.code.replace("{", "{{").replace("}", "}}"))
        code = code.format(*(names[one] for one in cell.operands))
        lines.append(f"const {c_type(cell.dtype)} {name} = {code};")
    for slot, result in outputs:
        pairs = zip(_places(slot).flat, result.cells.flat, strict=True)
        lines += (f"{place} = {names[cell]};" for place, cell in pairs)
    body = "\n".join(lines)
    inputs, written = (
        [one for one, _ in given if f"array_{one.number}_" in body],
        [one for one, _ in outputs],
    )
    name = f"fused_{formula.__name__.strip('_')}"
    # Products are not fused into sums, so that the answers are those of the array operations.
    compiled = cupy.RawKernel(_source(name, inputs, written, body), name, ("--fmad=false",))
    return Kernel(compiled, inputs, written, results)


def _source(name: str, inputs: list[Slot], outputs: list[Slot], body: str) -> str:
    depth = max(len(one.threaded) for one in inputs)
    parameters = ["long long items", *(f"long long size_{at}" for at in range(depth, 0, -1))]
    for slot in inputs + outputs:
        array, pointer = f"array_{slot.number}_", "* __restrict__" * (slot.shape is not None)
        parameters.append(f"{c_type(slot.dtype)}{pointer} {array}")
        parameters += (f"long long {array}step_{at}" for at in range(len(slot.shape or ())))
    places = "".join(
        f"const long long item_{at} = rest % size_{at}; rest /= size_{at};"
        for at in range(1, depth)
    )
    return f"""extern "C" __global__ void {name}({", ".join(parameters)}) {{
        long long rest = blockIdx.x * (long long)blockDim.x + threadIdx.x;
        if (rest >= items) return;
        {places} const long long item_{depth} = rest;
        {body}
    }}"""
