"""Matrices that are read a piece at a time, such as h5py datasets and Zarr arrays.

A pass reads slabs: runs of whole chunks along one axis, which span all of the other. A slab is an
ordinary matrix in memory, so the block functions never meet a store.
"""

import math
import pickle
import shutil
import tempfile
import threading
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from .._backend import CPU, Array, device_of, sparse, to_host

# As shares of the CPU's work space: the usual slab, and the largest. Two slabs are held at once.
SLAB_SHARE = 1 / 3
LARGEST_SLAB_SHARE = 4 / 3
MAX_SPILLED_SLABS = 1024  # the index of a spill grows as the square of this

Key = slice | np.ndarray
Slabs = Generator[tuple[slice, Any], None, None]


class Additive(Protocol):
    """Work on columns that needs only sums over their rows, so that chunks need not meet."""

    def summarise(self, rows: slice, columns: slice, cells: Any, /) -> Any: ...

    def merge(self, sums: Sequence[Any], /) -> Any: ...

    def finish(self, columns: slice, total: Any, /) -> tuple[list[Any], np.ndarray]:
        """The outcomes, and the positions of the columns that need their cells after all."""


class Store:
    """`source` has two axes and can be sliced. Only one thread at a time reads it."""

    ndim = 2

    def __init__(self, source: Any, dtype: Any, chunks: Any) -> None:
        """`chunks` has for each axis one size or a size for each chunk. None is no chunks."""
        self.source, self.dtype, self.home = source, np.dtype(dtype), CPU
        self.shape = (int(source.shape[0]), int(source.shape[1]))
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

    def __getitem__(self, key: tuple[Any, ...]) -> np.ndarray:
        """Dense cells on the host. Either index may be an array, and two arrays are crossed."""
        rows, columns = key[:2]
        rows = rows if isinstance(rows, slice) else rows.reshape(-1)
        if not isinstance(columns, slice):
            self.hold(columns)
            picked = [self._held[at][rows] for at in columns.tolist()]
            return np.array(picked).T if picked else np.empty((self.shape[0], 0), self.dtype)[rows]
        if isinstance(rows, slice):
            return dense(self.read(*map(_bounded, (rows, columns), self.shape)))
        with self._lock:
            if self._copy is None:  # or else every gather of rows would decode every chunk
                pieces = (dense(cells) for _, cells in self.slabs(0) if cells is not None)
                self._copy = self._stack(pieces, self.shape)
        return self._copy[rows, columns]

    def hold(self, columns: np.ndarray) -> None:
        """Keep these columns at hand, decoding their chunks once for all of them."""
        with self._lock:
            if new := sorted(set(columns.tolist()) - self._held.keys()):
                pieces = (cells.T for cells in self._pick(np.array(new)))
                held = self._stack(pieces, (len(new), self.shape[0]))
                self._held.update(zip(new, held, strict=True))

    def read(self, rows: slice, columns: slice) -> Any:
        """A dense or canonical sparse matrix."""
        with self._lock:
            cells = settled(self._slice(rows, columns))
        if cells.shape != (size(rows), size(columns)):
            raise ValueError(
                f"A {type(self.source).__name__} of shape {self.shape} gave shape {cells.shape} "
                f"for [{rows.start}:{rows.stop}, {columns.start}:{columns.stop}]. It must slice "
                "as a NumPy array does, and keep its shape during the call."
            )
        return cells

    def computes(self, axis: int) -> bool:
        """Whether work goes to the chunks through `compute`, in place of `slabs` coming here."""
        return False

    def compute(
        self, axis: int, task: Callable[..., list[Any]], additive: Additive | None, threads: int
    ) -> Iterator[tuple[int, list[Any]]]:
        raise NotImplementedError

    def slabs(self, axis: int) -> Slabs:
        """Each slab's span and cells, in order. None for cells only marks a place to stop."""
        line, across = self.shape[1 - axis], slice(0, self.shape[1 - axis])
        for strip in self.runs(axis, line):
            if self.fits(axis, strip):
                yield strip, self.read(*oriented(axis, strip, across))
                continue
            spans = self.cut(axis, strip)
            room = shutil.disk_usage(tempfile.gettempdir()).free // 2
            count = min(max(room // self.bytes_of(size(spans[0]) * line), 1), MAX_SPILLED_SLABS)
            for first in range(0, len(spans), count):
                yield from self._spilled(axis, spans[first : first + count])

    def runs(self, axis: int, line: int) -> Iterator[slice]:
        """Runs of whole chunks, of one slab's size if each place on the axis has `line` cells."""
        edges, count, start = self.edges[axis], self.shape[axis], 0
        while start < count:
            reach = bisect_right(edges, start + self._lines_in_slab(line)) - 1
            stop = min(edges[max(reach, bisect_right(edges, start))], count)
            yield slice(start, stop)
            start = stop

    def fits(self, axis: int, strip: slice) -> bool:
        """Whether this much of the axis, with all of the other, may be held in memory."""
        needed = self.bytes_of(size(strip) * self.shape[1 - axis])
        return size(strip) == 1 or needed <= LARGEST_SLAB_SHARE * CPU.work_bytes()

    def cut(self, axis: int, strip: slice) -> list[slice]:
        """A strip that does not fit, as slabs that divide its chunks."""
        step = self._lines_in_slab(self.shape[1 - axis])
        return [
            slice(at, min(at + step, strip.stop)) for at in range(strip.start, strip.stop, step)
        ]

    def bytes_of(self, cells: int) -> int:
        return cells * self.dtype.itemsize

    @property
    def column_bytes(self) -> int:
        """Of one column within a typical chunk."""
        return self.bytes_of(self.shape[0] // (len(self.edges[0]) - 1))

    def is_small(self, shape: tuple[int, int]) -> bool:
        return self.bytes_of(math.prod(shape)) <= SLAB_SHARE * CPU.work_bytes()

    def _lines_in_slab(self, line: int) -> int:
        return max(1, int(SLAB_SHARE * CPU.work_bytes()) // self.bytes_of(line))

    def _slice(self, rows: slice, columns: slice) -> Any:
        return self.source[rows, columns]

    def _spilled(self, axis: int, spans: list[slice]) -> Slabs:
        """Slabs that share chunks. Each chunk is decoded once, and waits in a temporary file."""
        strip = slice(spans[0].start, spans[-1].stop)
        places: list[list[int]] = [[] for _ in spans]
        with tempfile.TemporaryFile() as file:
            for run in self.runs(1 - axis, size(strip)):
                tile = self.read(*oriented(axis, strip, run))
                for span, own in zip(spans, places, strict=True):
                    own.append(file.tell())
                    pickle.dump(portion(tile, axis, span, strip.start), file, protocol=5)
                del tile
                yield slice(0, 0), None

            def fetch(place: int) -> Any:
                file.seek(place)
                return pickle.load(file)

            for span, own in zip(spans, places, strict=True):
                yield span, joined([*map(fetch, own)], 1 - axis)

    def _pick(self, columns: np.ndarray) -> Iterator[np.ndarray]:
        """Dense columns, which are given in rising order, a few at a time."""
        for strip in self.runs(1, self.shape[0]):
            some = columns[slice(*np.searchsorted(columns, [strip.start, strip.stop]))]
            for run in self.cut(1, slice(0, len(some))):
                span = slice(int(some[run][0]), int(some[run][-1]) + 1)
                tiles = (self.read(rows, span) for rows in self.runs(0, size(strip)))
                yield np.concatenate([dense(tile[:, some[run] - span.start]) for tile in tiles])

    def _stack(self, pieces: Iterable[np.ndarray], shape: tuple[int, int]) -> np.ndarray:
        """The pieces one under another: in memory if they are small, and otherwise on disk."""
        if self.is_small(shape):
            return np.concatenate(list(pieces))
        with tempfile.TemporaryFile() as file:
            dtype: Any = None
            for piece in pieces:
                dtype = piece.dtype if dtype is None else dtype
                file.write(piece.astype(dtype, "C", "safe", copy=False).data)
            file.flush()
            return np.asarray(np.memmap(file, dtype, "r", shape=shape))


class BedStore(Store):
    """bed-reader's `open_bed`. A file holds one SNP after another."""

    MISSING_CALL = -127

    def __init__(self, source: Any) -> None:
        super().__init__(source, np.int8, (max(source.shape[0], 1), 1))

    def _slice(self, rows: slice, columns: Key) -> Any:
        return self.source.read((rows, columns), dtype="int8")

    def _pick(self, columns: np.ndarray) -> Iterator[np.ndarray]:
        for run in self.cut(1, slice(0, len(columns))):
            yield self._slice(slice(None), columns[run])


def size(span: slice) -> int:
    return int(span.stop - span.start)


def oriented(axis: int, along: slice, across: slice) -> tuple[slice, slice]:
    return (across, along) if axis else (along, across)


def portion(cells: Any, axis: int, span: slice, origin: int) -> Any:
    """A span of a matrix whose first row or column is number `origin`."""
    return cells[oriented(axis, slice(span.start - origin, span.stop - origin), slice(None))]


def settled(cells: Any) -> Any:
    """What a slice of a store gave, as an array or a canonical sparse matrix."""
    if sparse.is_sparse(cells):
        return sparse.canonical(cells)
    if device_of(cells) is not CPU or isinstance(cells, np.ma.MaskedArray):
        return cells
    return np.asarray(cells)


def joined(pieces: list[Any], axis: int) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    if sparse.is_sparse(pieces[0]):
        return sparse.concatenate(pieces, axis)
    if any(isinstance(piece, np.ma.MaskedArray) for piece in pieces):
        return np.ma.concatenate(pieces, axis)
    return device_of(pieces[0]).xp.concat(pieces, axis=axis)


def dense(cells: Array) -> np.ndarray:
    """On the host, with NaN for masked cells."""
    if isinstance(cells, np.ma.MaskedArray):
        return np.ma.filled(cells.astype(np.result_type(cells.dtype, np.float32)), np.nan)
    return to_host(cells.toarray() if sparse.is_sparse(cells) else cells)


def _bounded(span: slice, count: int) -> slice:
    return slice(*span.indices(count)[:2])
