"""Array operations that the array API standard lacks, or that need care to be fast."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from .devices import CPU, TRACED, Array, device_of, namespace, to_host
from .dispatch import EVERY_AXIS, fusable, fused

# A gap between distribution functions is counted in these units, and shares an int64 with a class.
GAP_UNITS, GAP_CLASSES = 2.0**44, 1 << 18


def native(function: Callable[..., Any], *arrays: Array) -> Any:
    """`function(module, *arrays)` with NumPy or CuPy. Other libraries' arrays go through NumPy."""
    device = device_of(arrays[0])
    if device.kernels == "cuda":
        with device.activate():
            return function(import_module("cupy"), *arrays)
    if device is CPU:
        return function(np, *arrays)
    on_host = (array if np.isscalar(array) else to_host(array) for array in arrays)
    return device.put(np.asarray(function(np, *on_host)))


def special(name: str, *arguments: Array) -> Array:
    """A function of `scipy.special` that CuPy also has. Arguments are float64 arrays or floats."""
    first = next((one for one in arguments if not np.isscalar(one)), arguments[0])
    if device_of(first).kernels == TRACED:
        return getattr(namespace(first), name)(*arguments)

    def evaluate(module: Any, _: Array, *values: Array) -> Array:
        library = import_module("scipy.special" if module is np else "cupyx.scipy.special")
        return getattr(library, name)(*values)

    return native(evaluate, first, *arguments)


def is_kind(array: Array, *kinds: str) -> bool:
    """Whether the dtype is one of the standard's kinds, such as "bool" or "real floating"."""
    return _is_dtype(namespace(array).isdtype, array.dtype, kinds)


@cache
def _is_dtype(isdtype: Callable[..., bool], dtype: Any, kinds: tuple[str, ...]) -> bool:
    return bool(isdtype(dtype, kinds))


def item_bytes(array: Array) -> int:
    xp = device_of(array).xp
    if is_kind(array, "bool"):
        return 1
    return int((xp.finfo if is_kind(array, "real floating") else xp.iinfo)(array.dtype).bits) // 8


def sum_by(index: Array, size: int, weights: Array | None = None) -> Array:
    """The count (int64), or the sum of `weights` (float64), at each index in `range(size)`."""

    def add(module: Any, index: Array, weights: Array | None = None) -> Array:
        if module is np:
            return np.bincount(index, weights, minlength=size)
        # CuPy's bincount synchronises twice.
        total = module.zeros(size, module.int64 if weights is None else module.float64)
        module.add.at(total, index, 1 if weights is None else weights)
        return total

    return native(add, index) if weights is None else native(add, index, weights)


def max_by(index: Array, size: int, values: Array) -> Array:
    """The largest of some non-negative int64 values at each index in `range(size)`, or else 0."""

    def largest(module: Any, index: Array, values: Array) -> Array:
        best = module.zeros(size, module.uint64)  # CuPy's scatter takes no signed 64-bit type
        module.maximum.at(best, index, values.astype(module.uint64))
        return best.view(module.int64)

    return native(largest, index, values)


def argsort_rows(array: Array) -> Array:
    """The order within each row of a 2-D array without NaN. Ties fall in any order."""
    return native(lambda module, array: module.argsort(array, axis=1), array)


def in_c_order(array: Array) -> Array:
    return native(lambda module, array: module.ascontiguousarray(array), array)


def copy_by_rows(array: Array, dtype: Any = None) -> Array:
    """A C-ordered copy of a 2-D array, in another dtype if one is given."""
    device, (height, width) = device_of(array), array.shape
    copy = device.empty(array.shape, dtype or array.dtype)
    # NumPy would walk a transpose from end to end, and lose it from the cache.
    is_transposed = device is CPU and abs(array.strides[1]) > abs(array.strides[0])
    step = max(128, (1 << 15) // max(height, 1)) if is_transposed else max(width, 1)
    for some in slices(0, width, step):
        copy[:, some] = array[:, some] if device.kernels else device.xp.astype(array, copy.dtype)
    return copy


def sort_rows(array: Array) -> Array:
    """A C-ordered copy of a 2-D array with each row sorted, NaN last."""

    def sort(_: Any, ordered: Array) -> Array:
        # NumPy sorts 8-bit values far faster by radix, which is its stable sort.
        ordered.sort(axis=1, **({"kind": "stable"} if ordered.itemsize == 1 else {}))
        return ordered

    return native(sort, copy_by_rows(array))


def stable_argsort(keys: Array, slack: float = 0) -> Array:
    """The ascending order of 1-D keys without NaN, ties by index.

    A key that is at most `slack` above the one before it ties with that one.
    """
    device = device_of(keys)
    xp, count = device.xp, keys.shape[0]
    if count < 2 or not (slack or (device is CPU and 512 < count < 1 << 31)):
        return xp.argsort(keys, stable=True)
    # On the CPU, two vectorised sorts are also several times faster than one merge sort.
    order = argsort_rows(keys[None, :])[0, :]
    ordered, steps = xp.take(keys, order), device.zeros(count, xp.int64)
    steps[1:] = _rises(ordered[:-1], ordered[1:], float(slack) or 0)
    bits = count.bit_length()
    return xp.sort(xp.cumulative_sum(steps) << bits | order, stable=False) & (1 << bits) - 1


@fused(EVERY_AXIS)
def _rises(before: Array, after: Array, slack: float) -> Array:
    xp = namespace(before)
    return xp.astype(after > before + slack, xp.int64)


def running_max(values: Array) -> Array:
    """The largest value so far along a 1-D array."""
    device = device_of(values)
    if device is CPU:
        return np.maximum.accumulate(values)
    xp, reach = device.xp, 1
    while reach < values.shape[0]:
        values = xp.concat([values[:reach], xp.maximum(values[reach:], values[:-reach])])
        reach *= 2
    return values


def true_cells(mask: Array) -> tuple[Array, Array]:
    """The rows and columns of a matrix's true cells, in no set order."""
    if device_of(mask) is not CPU:
        return device_of(mask).xp.nonzero(mask)
    # NumPy searches a flat mask many times faster than a matrix.
    if mask.flags.f_contiguous:
        return divmod(np.flatnonzero(mask.T), mask.shape[0])[::-1]
    return divmod(np.flatnonzero(mask), mask.shape[1])


def pick(array: Array, *keys: slice | np.ndarray) -> Array:
    """`array[keys]` for slices and host index arrays, which broadcast together as in NumPy."""
    if all(isinstance(key, slice) for key in keys):
        return array[(*keys, ...)]

    def gather(module: Any, array: Array) -> Array:
        first, *rest = (key if isinstance(key, slice) else module.asarray(key) for key in keys)
        # `take` is faster than indexing, but it first copies an array that is not in C order.
        if not rest and array.flags.c_contiguous:
            return array.take(first, axis=0)
        if not rest and array.ndim == 2 and array.flags.f_contiguous:
            return module.moveaxis(array.T.take(first, axis=1), 0, -1)
        return array[(first, *rest)]

    return native(gather, array)


def gather(values: Array, positions: Array) -> Array:
    """`values[positions]` for 1-D values and positions of any shape."""
    xp = namespace(values)
    return xp.reshape(xp.take(values, xp.reshape(positions, (-1,))), positions.shape)


def put_cells(target: Array, keys: tuple[Any, ...], values: Array) -> Array:
    """`target[keys] = values`, as in NumPy. Use the result: it may be a copy."""
    if all(isinstance(key, slice) for key in keys):
        target[(*keys, ...)] = values
        return target

    def assign(_: Any, target: Array, values: Array) -> Array:
        put = device_of(target).put
        index = (key if key is ... or isinstance(key, slice) else put(key) for key in keys)
        target[tuple(index)] = values
        return target

    return native(assign, target, values)


def put_columns(target: Array, columns: Array, values: Array) -> Array:
    """`put_cells` along the last axis."""
    return put_cells(target, (..., columns), values)


def put_block(target: Array, rows: Array | slice, columns: Array | slice, values: Array) -> Array:
    """`put_cells` for each of some rows crossed with each of some columns."""
    if not (isinstance(rows, slice) or isinstance(columns, slice)):
        rows = rows[:, None]
    return put_cells(target, (rows, columns), values)


def any_true(mask: Array) -> bool:
    """`xp.any`, without the microseconds that NumPy's takes to start."""
    if type(mask) is np.ndarray:
        return bool(np.count_nonzero(mask))
    return holds(mask, True)


def all_true(mask: Array) -> bool:
    if type(mask) is np.ndarray:
        return bool(np.count_nonzero(mask) == mask.size)
    return not holds(mask, False)


@fusable("device", when=lambda *_: False)
def holds(mask: Array, truth: bool) -> bool:
    """Whether any value is true, or whether any is false."""
    xp = namespace(mask)
    return bool(xp.any(mask) if truth else not xp.all(mask))


def split_mix(counter: Array) -> Array:
    """Random uint64 bits for each uint64 counter, by SplitMix64."""
    state = counter * 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)


def read_only(array: np.ndarray) -> np.ndarray:
    """A view that cannot be written to."""
    view = array.view()
    view.flags.writeable = False
    return view


@fusable("sorted", when=lambda codes, count: len(codes) >= 1 << 19)
def sort_rows_by(codes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows in stable order of their codes, less those coded -1, and the number with each."""
    sizes = np.bincount(codes + 1, minlength=count + 1)
    narrow = count < 1 << 15  # NumPy sorts 16-bit keys by radix
    order = np.argsort(codes.astype(np.int16), kind="stable") if narrow else stable_argsort(codes)
    return order[sizes[0] :], sizes[1:]


@fusable("sorted", when=lambda matrix, rows: matrix.size >= 1 << 19)
def take_rows(matrix: Array, rows: slice | np.ndarray) -> Array:
    return pick(matrix, rows)


def slices(start: int, stop: int, step: int) -> list[slice]:
    """A range in consecutive slices of `step` positions, of which the last may be shorter."""
    return [slice(at, min(at + step, stop)) for at in range(start, stop, step)]


def as_slice(rising: np.ndarray) -> slice | np.ndarray:
    """Rising positions as a slice if they are adjacent, since indexing by that copies nothing."""
    first, last = int(rising[0]), int(rising[-1])
    return slice(first, last + 1) if last - first + 1 == len(rising) else rising


def length(positions: slice | np.ndarray) -> int:
    """How many positions there are, in an array or in a slice that has both ends and no step."""
    return int(positions.stop - positions.start) if isinstance(positions, slice) else positions.size


def call_masks(marked: np.ndarray, word: type[np.unsignedinteger]) -> np.ndarray:
    """Each row of a boolean matrix as words of 2-bit calls, whose low bits are its values."""
    size = 8 * np.dtype(word).itemsize
    bits = np.zeros((len(marked), -(-2 * marked.shape[1] // size) * size), bool)
    bits[:, : 2 * marked.shape[1] : 2] = marked
    return np.packbits(bits, axis=1, bitorder="little").view(word)
