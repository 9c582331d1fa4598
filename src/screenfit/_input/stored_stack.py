"""A stack of matrices in an h5py dataset, a Zarr or Dask array, or the like."""

import math
import threading
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._backend.devices import CPU, Array, Device, device_of
from .._backend.stores import Store, size
from .parts import Part
from .stacks import ALL, Key, Numbers, positions, read_stack
from .stored import check_shape_known, is_dask, is_sliced

HELD_SLABS = 2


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


class _Slabs:
    """Runs of whole chunks along the first axis. The last few that were read are held."""

    def __init__(self, source: Any) -> None:
        flat, chunks = _Flat(source), getattr(source, "chunks", None) or (1, 1)
        self.store = Store(
            flat, source.dtype, (chunks[0], np.multiply(chunks[1], flat.inner).tolist())
        )
        runs = list(self.store.runs(0, flat.shape[1]))
        # Chunks that span too many fits are decoded once, into a temporary file.
        longest = max(map(size, runs))
        self.spills = longest > 1 and not self.store.is_small((longest, flat.shape[1]))
        runs = self.store.cut(0, slice(0, flat.shape[0])) if self.spills else runs
        self.edges = np.array([0, *(run.stop for run in runs)])
        self._held: dict[int, Any] = {}
        self._lock = threading.Lock()

    def __getitem__(self, at: int) -> Any:
        with self._lock:
            if at not in self._held:
                if len(self._held) == HELD_SLABS:
                    del self._held[next(iter(self._held))]
                run, across = (
                    slice(*self.edges[at : at + 2].tolist()),
                    slice(0, self.store.shape[1]),
                )
                self._held[at] = (
                    self.store[np.r_[run], ALL] if self.spills else self.store.read(run, across)
                )
            return self._held[at]


@dataclass(frozen=True)
class StoredStack:
    slabs: _Slabs
    own: tuple[int, ...]  # the shape in the store, where `shape` may be broadcast
    shape: tuple[int, ...]

    def over(self, batch: tuple[int, ...]) -> "StoredStack":
        return replace(self, shape=(*batch, *self.shape[-2:]))

    def read(self, fits: Key, rows: Key, columns: Key, device: Device) -> Array:
        batch, own = self.shape[:-2], self.own[:-2]
        places = np.unravel_index(positions(fits, math.prod(batch)), batch)[-len(own) :]
        fits = np.ravel_multi_index(places, own, mode="clip")  # an axis of 1 broadcasts
        starts = self.slabs.edges * math.prod(own[1:])
        slab = np.searchsorted(starts, fits, "right") - 1
        pieces = []
        for members in np.split(np.arange(len(fits)), np.flatnonzero(np.diff(slab)) + 1):
            at = int(slab[members[0]])
            cells, within = self.slabs[at].reshape(-1, *self.own[-2:]), fits[members] - starts[at]
            is_run = (np.diff(within) == 1).all()
            key = slice(int(within[0]), int(within[-1]) + 1) if is_run else within
            pieces.append(Numbers(Part(cells)).read(key, rows, columns, device))
        return pieces[0] if len(pieces) == 1 else device.xp.concat(pieces)


def any_stack(data: Any, argument: str, add_axis: bool = False) -> tuple[Any, Device]:
    """As `read_stack`, but a large store of numbers on the host stays there. Also the home."""
    if is_sliced(data) and np.dtype(data.dtype).kind in "biuf":
        check_shape_known(data, argument)
        shape = (*map(int, data.shape), *[1] * add_axis)
        on_host = not is_dask(data) or device_of(data._meta) is CPU
        if on_host and all(shape) and len((slabs := _Slabs(data)).edges) > 2:
            return StoredStack(slabs, shape, shape), CPU
    stack = read_stack(data, argument, add_axis)
    return stack, device_of(stack.part.data)
