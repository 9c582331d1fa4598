"""Runs a pass over a Dask array as tasks, one for each section, wherever Dask has its chunks."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import dask
from dask.sizeof import sizeof

from .._backend import CPU, Array, device_of, length
from .._data import DaskStore, as_matrix
from .scheduler import Scheduler

# Outcomes come back in rounds, so that they never pile up. Later rounds are sized by the last.
FIRST_ROUND_CHUNKS = 64
LEAST_ROUND_CHUNKS = 16

Task = Callable[[slice, Array], list[Any]]


class _Parcel:
    """A function that goes to each worker once, and keeps its caches there from task to task."""

    def __init__(self, task: Any, packed: bytes | None = None) -> None:
        self.task: Task = pickle.loads(packed) if packed else task
        self._packed = packed

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker passes on what it was sent, since its threads may be filling the caches.
        self._packed = self._packed or cloudpickle.dumps(self.task)
        return _Parcel, (None, self._packed)


def run_tasks(
    task: Task, store: DaskStore, axis: int, scheduler: Scheduler
) -> Iterator[tuple[int, list[Any]]]:
    """Yield each section's length along the axis, and what `task(where, cells)` gave for it."""
    parcel = dask.delayed(_Parcel(task), traverse=False)
    chunks, count = store.chunks_along(axis), FIRST_ROUND_CHUNKS
    while chunks:
        some, chunks = chunks[:count], chunks[count:]
        sections = [
            section
            for chunk in some
            for section in ([chunk] if store.fits(axis, chunk) else store.cut(axis, chunk))
        ]
        pairs = zip(sections, store.delayed_sections(axis, sections), strict=True)
        tasks = [dask.delayed(_run)(parcel, where, cells) for where, cells in pairs]
        found = store.compute(tasks, scheduler.device, scheduler.workers)
        count = max(int(CPU.work_bytes() * len(some) / sizeof(found)), LEAST_ROUND_CHUNKS)
        yield from zip(map(length, sections), found, strict=True)


def _run(parcel: _Parcel, where: slice, cells: Array) -> list[Any]:
    with device_of(cells).activate():
        return parcel.task(where, as_matrix(cells))
