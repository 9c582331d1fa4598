"""Numbers that are read in blocks: a matrix, or a stack of matrices with any batch axes."""

import math
import threading
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from .._backend import (
    CPU,
    Array,
    Device,
    Sparse,
    device_of,
    is_kind,
    length,
    pick,
    sparse_rows,
    take_rows,
)
from .containers import as_array, check_shape_known, is_dask, is_sliced
from .frames import as_frame, frame_of_fields, has_fields
from .source import Part, as_floats, computable
from .stores import Key, Store

ALL = slice(None)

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
        part, xp = self.part, device.xp
        if part.data.ndim > 2:
            return as_floats(device.put(computable(self._cut(fits, rows, columns))), None)
        if isinstance(rows, slice) and isinstance(columns, slice):
            if device is CPU and is_plain(part.data) and part.missing_value is None:
                return part.data[None, rows, columns]
            return part.read_floats(columns, device, rows)[None, :, :]
        flat = rows if isinstance(rows, slice) else rows.reshape(-1)
        if part.is_sparse:
            cells = part.data[flat if isinstance(flat, slice) else _beside(part, flat)]
            cells = cells[:, columns if isinstance(columns, slice) else _beside(part, columns)]
        elif part.is_stored:
            cells = part.data[flat, columns]
        elif isinstance(columns, slice):
            cells = take_rows(part.data[:, columns], flat)
        else:
            cells = pick(part.data, flat if isinstance(flat, slice) else flat[:, None], columns)
        block = replace(part, data=cells).read_floats(ALL, device)
        if isinstance(rows, slice):
            return block[None, :, :]
        return xp.reshape(block, (*rows.shape, block.shape[1]))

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
        return [slice(at, min(at + step, rows.stop)) for at in range(rows.start, rows.stop, step)]
    return [rows[at : at + step] for at in range(0, len(rows), step)]


def _beside(part: Part, index: np.ndarray) -> Array:
    return device_of(part.data).put(index)


def positions(key: Key, size: int) -> np.ndarray:
    return np.arange(*key.indices(size)) if isinstance(key, slice) else key


def settle(data: Any, argument: str) -> Any:
    """Frames, sparse matrices, stores and arrays as they are, and anything else as an array."""
    if type(data) is np.ndarray and data.dtype.names is None:
        return data
    if has_fields(data):
        return frame_of_fields(data, argument)
    if hasattr(data, "shape"):
        return data
    frame = as_frame(data)  # a lazy frame is collected once
    return as_array(data, argument) if frame is None else frame


def count_axes(data: Any) -> int:
    """The number of axes of what `settle` returns."""
    return len(data.shape)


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


class _Flat:
    """The store as a matrix, with a row for each place on its first axis."""

    def __init__(self, source: Any) -> None:
        self.source, self.inner = source, math.prod(source.shape[2:])
        self.shape = source.shape[0], source.shape[1] * self.inner

    def __getitem__(self, key: tuple[slice, slice]) -> Any:
        rows, cells = key
        across = slice(cells.start // self.inner, cells.stop // self.inner)
        block = self.source[(rows, across, *[ALL] * (len(self.source.shape) - 2))]
        block = block.compute() if is_dask(block) else np.asanyarray(block)
        return block.reshape(len(block), -1)


class _Sections:
    """Sections of whole chunks along the first axis. The last few that were read are held."""

    def __init__(self, source: Any) -> None:
        flat, chunks = _Flat(source), getattr(source, "chunks", None) or (1, 1)
        self.store = Store(
            flat, source.dtype, (chunks[0], np.multiply(chunks[1], flat.inner).tolist())
        )
        ranges = list(self.store.chunk_groups(0, flat.shape[1]))
        # Chunks that hold too many fits are decoded once, into a temporary file.
        longest = max(map(length, ranges))
        self.spills = longest > 1 and not self.store.is_small((longest, flat.shape[1]))
        ranges = self.store.cut(0, slice(0, flat.shape[0])) if self.spills else ranges
        self.edges = np.array([0, *(some.stop for some in ranges)])
        self._held: dict[int, Any] = {}
        self._lock = threading.Lock()

    def __getitem__(self, at: int) -> Any:
        with self._lock:
            if at not in self._held:
                if len(self._held) == HELD_SECTIONS:
                    del self._held[next(iter(self._held))]
                some, across = (
                    slice(*self.edges[at : at + 2].tolist()),
                    slice(0, self.store.shape[1]),
                )
                self._held[at] = (
                    self.store[np.r_[some], ALL] if self.spills else self.store.read(some, across)
                )
            return self._held[at]


@dataclass(frozen=True)
class StoredStack:
    sections: _Sections
    own: tuple[int, ...]  # the shape in the store, where `shape` may be broadcast
    shape: tuple[int, ...]

    def over(self, batch: tuple[int, ...]) -> "StoredStack":
        return replace(self, shape=(*batch, *self.shape[-2:]))

    def read(self, fits: Key, rows: Key, columns: Key, device: Device) -> Array:
        batch, own = self.shape[:-2], self.own[:-2]
        places = np.unravel_index(positions(fits, math.prod(batch)), batch)[-len(own) :]
        fits = np.ravel_multi_index(places, own, mode="clip")  # an axis of 1 broadcasts
        starts = self.sections.edges * math.prod(own[1:])
        section = np.searchsorted(starts, fits, "right") - 1
        blocks = []
        for members in np.split(np.arange(len(fits)), np.flatnonzero(np.diff(section)) + 1):
            at = int(section[members[0]])
            cells, within = (
                self.sections[at].reshape(-1, *self.own[-2:]),
                fits[members] - starts[at],
            )
            is_adjacent = (np.diff(within) == 1).all()
            key = slice(int(within[0]), int(within[-1]) + 1) if is_adjacent else within
            blocks.append(Numbers(Part(cells)).read(key, rows, columns, device))
        return blocks[0] if len(blocks) == 1 else device.xp.concat(blocks)


def any_stack(data: Any, argument: str, add_axis: bool = False) -> tuple[Any, Device]:
    """As `read_stack`, but a large store of numbers on the host stays there. Also the home."""
    if is_sliced(data) and np.dtype(data.dtype).kind in "biuf":
        check_shape_known(data, argument)
        shape = (*map(int, data.shape), *[1] * add_axis)
        on_host = not is_dask(data) or device_of(data._meta) is CPU
        if on_host and all(shape) and len((sections := _Sections(data)).edges) > 2:
            return StoredStack(sections, shape, shape), CPU
    stack = read_stack(data, argument, add_axis)
    return stack, device_of(stack.part.data)
