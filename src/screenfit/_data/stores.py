"""Matrices that are read a little at a time, such as h5py datasets and Zarr arrays.

A pass reads *sections*: adjacent whole chunks along one axis, with all of the other axis. A section
is an ordinary matrix in memory, so the functions that work on blocks never meet a store.
"""

import math
import pickle
import shutil
import tempfile
import threading
from bisect import bisect_right
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from .._backend import CPU, Array, Device, device_of, length, slices, sparse, to_host

# As shares of the CPU's work space: the usual section, and the largest. Two are held at once.
SECTION_SHARE = 1 / 3
LARGEST_SECTION_SHARE = 4 / 3
MAX_SPILLED_SECTIONS = 1024  # the index of a spill grows as the square of this


ALL = slice(None)

Key = slice | np.ndarray
Sections = Generator[tuple[slice, Any], None, None]


class Store:
    """`source` has two axes and can be sliced. Only one thread at a time reads it."""

    ndim = 2
    picks_columns = False  # whether `_slice` also takes an array of columns
    packed: np.ndarray | None = None  # (SNPs, bytes), if this is a mapped .bed file

    def __init__(self, source: Any, dtype: Any, chunks: Any, shape: Any = None) -> None:
        """`chunks` has for each axis one size or a size for each chunk. None is no chunks."""
        self.source, self.dtype, self.home = source, np.dtype(dtype), CPU
        rows, width = shape or source.shape
        self.shape = int(rows), int(width)
        chunks = chunks or (1, 1)
        self.edges: list[Sequence[int]] = [
            [0, *accumulate(sizes)] if np.ndim(sizes) else range(0, count + sizes, sizes)
            for sizes, count in zip(chunks, self.shape, strict=True)
        ]
        self._lock = threading.RLock()
        self._copy: np.ndarray | None = None
        self._held: dict[int, np.ndarray] = {}

    def __getstate__(self) -> dict[str, Any]:
        # Block functions refer to the store, and must not take it along to another process.
        return {"shape": self.shape, "dtype": self.dtype}

    def __getitem__(self, key: tuple[Key, Key]) -> np.ndarray:
        """Dense cells on the host. Either index may be an array, and two arrays are crossed."""
        rows, columns = key
        if not isinstance(columns, slice):
            self.hold(columns)
            picked = [self._held[at][rows] for at in columns.tolist()]
            return np.array(picked).T if picked else np.empty((self.shape[0], 0), self.dtype)[rows]
        if isinstance(rows, slice):
            ends = map(slice.indices, (rows, columns), self.shape)
            return dense(self.read(*(slice(start, stop) for start, stop, _ in ends)))
        with self._lock:
            if self._copy is None:  # or else every gather of rows would decode every chunk
                matrices = (dense(cells) for _, cells in self.sections(0) if cells is not None)
                self._copy = self._stack(matrices, self.shape)
        return self._copy[rows, columns]

    def hold(self, columns: np.ndarray) -> None:
        """Keep these columns at hand, decoding their chunks once for all of them."""
        with self._lock:
            if new := sorted(set(columns.tolist()) - self._held.keys()):
                matrices = (cells.T for cells in self._pick(np.array(new)))
                held = self._stack(matrices, (len(new), self.shape[0]))
                self._held.update(zip(new, held, strict=True))

    def read(self, rows: slice, columns: slice) -> Any:
        """A dense or canonical sparse matrix."""
        with self._lock:
            cells = as_matrix(self._slice(rows, columns))
        if cells.shape != (length(rows), length(columns)):
            raise ValueError(
                f"A {type(self.source).__name__} of shape {self.shape} gave shape {cells.shape} "
                f"for [{rows.start}:{rows.stop}, {columns.start}:{columns.stop}]. It must slice "
                "as a NumPy array does, and keep its shape during the call."
            )
        return cells

    def sections(self, axis: int) -> Sections:
        """Each section's place and cells, in order. Cells of None only give a chance to stop."""
        line, across = self.shape[1 - axis], slice(0, self.shape[1 - axis])
        for group in self.chunk_groups(axis, line):
            if self.fits(axis, group):
                yield group, self.read(*oriented(axis, group, across))
                continue
            sections = self.cut(axis, group)
            room = shutil.disk_usage(tempfile.gettempdir()).free // 2
            count = min(
                max(room // self.bytes_of(length(sections[0]) * line), 1), MAX_SPILLED_SECTIONS
            )
            for first in range(0, len(sections), count):
                yield from self._spilled(axis, sections[first : first + count])

    def run_tasks(self, task: Any, axis: int, device: Device, threads: int) -> Iterator | None:
        """None, unless the store takes the work to its sections: see `DaskStore`."""
        return None

    def cluster_threads(self) -> int:
        return 0

    def chunk_groups(self, axis: int, line: int) -> Iterator[slice]:
        """Groups of whole chunks that each make a section, if a row or column has `line` cells."""
        edges, count, start = self.edges[axis], self.shape[axis], 0
        while start < count:
            reach = bisect_right(edges, start + self._lines_in_section(line)) - 1
            stop = min(edges[max(reach, bisect_right(edges, start))], count)
            yield slice(start, stop)
            start = stop

    def fits(self, axis: int, group: slice) -> bool:
        """Whether this much of the axis, with all of the other, may be held in memory."""
        needed = self.bytes_of(length(group) * self.shape[1 - axis])
        return length(group) == 1 or needed <= LARGEST_SECTION_SHARE * CPU.work_bytes()

    def cut(self, axis: int, group: slice) -> list[slice]:
        """A group that does not fit, as sections that divide its chunks."""
        return slices(group.start, group.stop, self._lines_in_section(self.shape[1 - axis]))

    def bytes_of(self, cells: int) -> int:
        return cells * self.dtype.itemsize

    def is_small(self, shape: Sequence[int]) -> bool:
        return self.bytes_of(math.prod(shape)) <= SECTION_SHARE * CPU.work_bytes()

    def _lines_in_section(self, line: int) -> int:
        return max(1, int(SECTION_SHARE * CPU.work_bytes()) // self.bytes_of(line))

    def _slice(self, rows: slice, columns: Key) -> Any:
        return self.source[rows, columns]

    def _spilled(self, axis: int, sections: list[slice]) -> Sections:
        """Sections that share chunks. Each chunk is decoded once, and waits in a temporary file."""
        group = slice(sections[0].start, sections[-1].stop)
        places: list[list[int]] = [[] for _ in sections]
        with tempfile.TemporaryFile() as file:
            for within in self.chunk_groups(1 - axis, length(group)):
                chunks = self.read(*oriented(axis, group, within))
                for where, own in zip(sections, places, strict=True):
                    own.append(file.tell())
                    some = slice(where.start - group.start, where.stop - group.start)
                    pickle.dump(chunks[oriented(axis, some, ALL)], file, protocol=5)
                del chunks
                yield slice(0, 0), None

            def fetch(place: int) -> Any:
                file.seek(place)
                return pickle.load(file)

            for where, own in zip(sections, places, strict=True):
                yield where, joined([*map(fetch, own)], 1 - axis)

    def _pick(self, columns: np.ndarray) -> Iterator[np.ndarray]:
        """Dense columns, which are given in rising order, a few at a time."""
        if self.picks_columns:
            for within in self.cut(1, slice(0, len(columns))):
                yield dense(self._slice(ALL, columns[within]))
            return
        for group in self.chunk_groups(1, self.shape[0]):
            some = columns[slice(*np.searchsorted(columns, [group.start, group.stop]))]
            for within in self.cut(1, slice(0, len(some))):
                where = slice(int(some[within][0]), int(some[within][-1]) + 1)
                chunks = (self.read(rows, where) for rows in self.chunk_groups(0, length(group)))
                yield np.concatenate(
                    [dense(chunks[:, some[within] - where.start]) for chunks in chunks]
                )

    def _stack(self, matrices: Iterable[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        """The matrices one under another: in memory if they are small, and otherwise on disk."""
        if self.is_small(shape):
            return np.concatenate(list(matrices))
        with tempfile.TemporaryFile() as file:
            dtype = np.dtype(np.float32) if self.dtype.kind == "b" else self.dtype  # to hold NaN
            for matrix in matrices:
                dtype = dtype if file.tell() else np.result_type(dtype, matrix)
                file.write(matrix.astype(dtype, "C", "safe", copy=False).data)
            file.flush()
            return np.asarray(np.memmap(file, dtype, "r", shape=shape))


def oriented(axis: int, along: slice, across: slice) -> tuple[slice, slice]:
    return (across, along) if axis else (along, across)


def as_matrix(cells: Any) -> Any:
    """What a slice of a store gave, as an array or a canonical sparse matrix."""
    if sparse.is_sparse(cells):
        return sparse.canonical(cells)
    if device_of(cells) is not CPU or isinstance(cells, np.ma.MaskedArray):
        return cells
    return np.asarray(cells)


def joined(matrices: list[Any], axis: int) -> Any:
    if len(matrices) == 1:
        return matrices[0]
    if sparse.is_sparse(matrices[0]):
        return sparse.concatenate(matrices, axis)
    if any(isinstance(matrix, np.ma.MaskedArray) for matrix in matrices):
        return np.ma.concatenate(matrices, axis)
    return device_of(matrices[0]).xp.concat(matrices, axis=axis)


def dense(cells: Array) -> np.ndarray:
    """On the host, with NaN for masked cells."""
    if isinstance(cells, np.ma.MaskedArray):
        return np.ma.filled(cells.astype(np.result_type(cells.dtype, np.float32)), np.nan)
    return to_host(cells.toarray() if sparse.is_sparse(cells) else cells)
