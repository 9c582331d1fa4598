"""The numbers that a regression reads in blocks: a matrix, or a stack with any batch axes."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from .._backend import (
    CPU,
    Array,
    Device,
    Sparse,
    as_slice,
    device_of,
    is_kind,
    length,
    pick,
    slices,
    sparse_rows,
)
from .containers import as_array, check_shape_known, is_dask, is_sliced
from .source import Part, as_floats, computable
from .stores import ALL, Key, Store

HELD_SECTIONS = 2


class Matrix(Protocol):
    """What a regression reads its blocks from."""

    @property
    def shape(self) -> tuple[int, ...]:
        """(batch axes..., rows, columns)."""

    def read(self, fits: Key, rows: Key, columns: Key, device: Device) -> Array:
        """A float64 block (fits, rows, columns), NaN where missing. Do not write to it.

        A stack takes `fits` from its flattened batch axes. A plain matrix has one fit, unless
        `rows` is an index array (fits, rows).
        """


def row_entries(matrix: Matrix) -> float:
    """About how many entries a row has in `matrix.read_sparse(rows)`. Infinite without that."""
    return getattr(matrix, "entries", math.inf)


@dataclass(frozen=True)
class Numbers:
    """One dense or sparse matrix, or a dense stack."""

    part: Part

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.part.data.shape)

    def read(self, fits: Key, rows: Key, columns: Key, device: Device) -> Array:
        part = self.part
        if part.data.ndim > 2:
            return as_floats(device.put(computable(self._cut(fits, rows, columns))), None)
        if isinstance(rows, slice):
            return part.read_floats(columns, device, rows)[None, :, :]
        block = part.read_floats(columns, device, rows.reshape(-1))
        return device.xp.reshape(block, (*rows.shape, block.shape[1]))

    @cached_property
    def entries(self) -> float:
        data, (rows, width) = self.part.data, self.shape[-2:]
        if data.ndim > 2 or self.part.is_stored or device_of(data) is not CPU:
            return math.inf
        if self.part.is_sparse and data.format != "csr":
            return math.inf
        if self.part.is_sparse:  # the fullest stretch of rows decides how many a block can take
            return max(data.nnz / rows, np.diff(data.indptr[::1024]).max(initial=0) / 1024)
        sample = data[:: max(rows // 64, 1)]
        found = np.count_nonzero(sample) / len(sample)
        return found if 4 * found < width else width

    def read_sparse(self, rows: Key) -> Sparse:
        """Some rows, as float64 CSR on the host."""
        part, width = self.part, self.shape[1]
        if not part.is_sparse and self.entries == width:
            return sparse_rows.every_cell(self.read(ALL, rows, ALL, CPU).reshape(-1, width))
        if part.is_sparse:
            block = sparse_rows.some_rows(part.data, rows)
        else:
            ranges = _in_steps(rows, max(sparse_rows.DENSE_CELLS // width, 1))
            blocks = [sparse_rows.nonzero_cells(computable(part.data[some])) for some in ranges]
            block = sparse_rows.joined(blocks, axis=0)
        return sparse_rows.with_values(block, as_floats(block.data, part.missing_value))

    def _cut(self, fits: Key, rows: Key, columns: Key) -> Array:
        data, batch = self.part.data, self.shape[:-2]
        if len(batch) == 1:
            at: tuple[Key, ...] = (fits,)
        else:
            at = np.unravel_index(positions(fits, int(np.prod(batch))), batch)
        if isinstance(rows, np.ndarray):  # some rows of one fit
            only = (int(positions(key, size)[0]) for key, size in zip(at, batch, strict=True))
            return pick(pick(data[(*only, ALL, ALL)], rows), ALL, ALL, columns)
        if isinstance(columns, slice):
            return pick(data[..., rows, columns], *at)
        crossed = (positions(key, size)[:, None] for key, size in zip(at, batch, strict=True))
        return pick(data[..., rows, :], *crossed, ALL, columns).mT

    def over(self, batch: tuple[int, ...]) -> "Numbers":
        """The same numbers, with batch axes (if there are any) broadcast to `batch`."""
        if self.shape[:-2] in ((), batch):
            return self
        data, shape = self.part.data, (*batch, *self.shape[-2:])
        return Numbers(Part(device_of(data).xp.broadcast_to(data, shape)))


def is_plain(data: Any) -> bool:
    """Whether this is a NumPy array of float64, not empty, which needs no checks or conversion."""
    return type(data) is np.ndarray and data.dtype == np.float64 and data.size > 0


def _in_steps(rows: Key, step: int) -> list[Key]:
    if isinstance(rows, slice):
        return [*slices(rows.start, rows.stop, step)]
    return [rows[some] for some in slices(0, len(rows), step)]


def positions(key: Key, size: int) -> np.ndarray:
    return np.arange(*key.indices(size)) if isinstance(key, slice) else key


def read_stack(data: Any, argument: str, add_axis: bool = False) -> Numbers:
    """Read an array of numbers with batch axes. `add_axis` makes each vector a column."""
    array = as_array(data, argument)
    if isinstance(array, np.ma.MaskedArray):
        array = computable(array)
    if not is_kind(array, "bool", "integral", "real floating"):
        raise TypeError(
            f"{argument} has dtype {array.dtype}, but an array with batch axes must hold real "
            "numbers or booleans. Convert it, or put the fits in one frame and use by=."
        )
    if not all(array.shape):
        raise ValueError(
            f"{argument} has shape {array.shape}, with an empty axis. Check the filter or join "
            "that made it."
        )
    return Numbers(Part(array[..., None] if add_axis else array))


class FlatStore(Store):
    """A stored stack as a matrix, with a row for each place on its first axis.

    It is read in sections of whole chunks along that axis, and the last few are held.
    """

    def __init__(self, source: Any) -> None:
        self.inner, chunks = math.prod(source.shape[2:]), getattr(source, "chunks", None) or (1, 1)
        chunks = chunks[0], np.multiply(chunks[1], self.inner).tolist()
        rows, width = source.shape[0], source.shape[1] * self.inner
        super().__init__(source, source.dtype, chunks, (rows, width))
        self.ranges = list(self.chunk_groups(0, width))
        # Chunks that hold too many fits are decoded once, into a temporary file.
        longest = max(map(length, self.ranges))
        self.spills = longest > 1 and not self.is_small((longest, width))
        self.ranges = self.cut(0, slice(0, rows)) if self.spills else self.ranges
        self._sections: dict[int, np.ndarray] = {}

    def _slice(self, rows: slice, columns: Any) -> Any:
        across = slice(columns.start // self.inner, columns.stop // self.inner)
        block = self.source[(rows, across, *[ALL] * (len(self.source.shape) - 2))]
        block = block.compute() if is_dask(block) else np.asanyarray(block)
        return block.reshape(len(block), -1)

    def section(self, at: int) -> np.ndarray:
        with self._lock:
            if at not in self._sections:
                if len(self._sections) == HELD_SECTIONS:
                    del self._sections[next(iter(self._sections))]
                rows = self.ranges[at]
                self._sections[at] = self[np.r_[rows] if self.spills else rows, ALL]
            return self._sections[at]


@dataclass(frozen=True)
class StoredStack:
    """A stack that stays in its store."""

    store: FlatStore
    own: tuple[int, ...]  # the shape in the store, where `shape` may be broadcast
    shape: tuple[int, ...]

    def over(self, batch: tuple[int, ...]) -> "StoredStack":
        return replace(self, shape=(*batch, *self.shape[-2:]))

    def read(self, fits: Key, rows: Key, columns: Key, device: Device) -> Array:
        batch, own = self.shape[:-2], self.own[:-2]
        places = np.unravel_index(positions(fits, math.prod(batch)), batch)[-len(own) :]
        fits = np.ravel_multi_index(places, own, mode="clip")  # an axis of 1 broadcasts
        starts = np.array([some.start for some in self.store.ranges]) * math.prod(own[1:])
        section, blocks = np.searchsorted(starts, fits, "right") - 1, []
        for members in np.split(np.arange(len(fits)), np.flatnonzero(np.diff(section)) + 1):
            at = int(section[members[0]])
            stack = Numbers(Part(self.store.section(at).reshape(-1, *self.own[-2:])))
            within = fits[members] - starts[at]
            key = as_slice(within) if (np.diff(within) == 1).all() else within
            blocks.append(stack.read(key, rows, columns, device))
        return blocks[0] if len(blocks) == 1 else device.xp.concat(blocks)


def any_stack(data: Any, argument: str, add_axis: bool = False) -> tuple[Any, Device]:
    """As `read_stack`, but a large store of numbers on the host stays there. Also the home."""
    if is_sliced(data) and np.dtype(data.dtype).kind in "biuf":
        check_shape_known(data, argument)
        shape = (*map(int, data.shape), *[1] * add_axis)
        on_host = not is_dask(data) or device_of(data._meta) is CPU
        if on_host and all(shape) and len((store := FlatStore(data)).ranges) > 1:
            return StoredStack(store, shape, shape), CPU
    stack = read_stack(data, argument, add_axis)
    return stack, device_of(stack.part.data)
