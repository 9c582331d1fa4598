"""Dask arrays. A pass over one runs as a task for each section, wherever Dask has its chunks.

This file loads Dask, so it is imported only once a Dask array has arrived.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import cloudpickle
import dask
import dask.threaded
from dask.base import get_scheduler
from dask.sizeof import sizeof

from .._backend import CPU, Array, Device, DevicePool, device_of, length, sparse
from .stores import ALL, Key, Store, as_matrix, joined, oriented

# Outcomes come back in rounds, so that they never pile up. Later rounds are sized by the last.
FIRST_ROUND_CHUNKS = 64
LEAST_ROUND_CHUNKS = 16

Task = Callable[[slice, Array], list[Any]]


class DaskStore(Store):
    """A Dask array, whose chunks may be dense or sparse, and on the host or on a GPU."""

    picks_columns = True

    def __init__(self, source: Any) -> None:
        self._is_sparse = sparse.is_sparse(source._meta)
        if self._is_sparse:  # not every format can be indexed
            source = source.map_blocks(as_matrix, meta=as_matrix(source._meta))
        super().__init__(source, source.dtype, source.chunks)
        self.home = device_of(source._meta)

    @property
    def _scheduler(self) -> Any:
        return get_scheduler(collections=[self.source])

    @property
    def _on_cluster(self) -> bool:
        return self._scheduler.__module__.startswith("distributed")

    def fits(self, axis: int, group: slice) -> bool:
        return self._is_sparse or super().fits(axis, group)

    def cluster_threads(self) -> int:
        """How many threads the cluster has at the moment, or 0 if there is no cluster."""
        return sum(self._scheduler.__self__.nthreads().values()) if self._on_cluster else 0

    def run_tasks(
        self, task: Task, axis: int, device: Device, threads: int
    ) -> Iterator[tuple[slice, list[Any]]] | None:
        """Each section's place and what `task` gives for it, if the work can go to the chunks.

        To divide chunks Dask holds all that span the other axis, and only a cluster can spill them.
        """
        chunks = [slice(*pair) for pair in pairwise(self.edges[axis]) if pair[0] < pair[1]]
        if not (self._on_cluster or all(self.fits(axis, one) for one in chunks)):
            return None
        parcel = dask.delayed(_Parcel(task), traverse=False)

        def rounds(chunks: list[slice], count: int) -> Iterator[tuple[slice, list[Any]]]:
            while chunks:
                some, chunks = chunks[:count], chunks[count:]
                cuts = ([one] if self.fits(axis, one) else self.cut(axis, one) for one in some)
                sections = [section for cut in cuts for section in cut]
                cells = self.source[oriented(axis, slice(some[0].start, some[-1].stop), ALL)]
                sizes = {axis: tuple(map(length, sections)), 1 - axis: -1}
                cells = cells.rechunk(sizes, method="tasks").to_delayed().ravel()
                tasks = [
                    dask.delayed(_run)(parcel, *pair) for pair in zip(sections, cells, strict=True)
                ]
                found = self._compute(tasks, device, threads)
                count = max(int(CPU.work_bytes() * len(some) / sizeof(found)), LEAST_ROUND_CHUNKS)
                yield from zip(sections, found, strict=True)

        return rounds(chunks, FIRST_ROUND_CHUNKS)

    def _compute(self, tasks: Any, device: Device, threads: int | None = None) -> Any:
        """The values of delayed objects, from whichever scheduler the user has set up."""
        options = {}
        with ExitStack() as stack:
            if self._scheduler is dask.threaded.get and dask.config.get("pool", None) is None:
                # Leaving this pool waits for its threads, which Dask's own would leave running.
                threads = dask.config.get("num_workers", None) or threads
                options["pool"] = stack.enter_context(DevicePool(device, threads))
            # The graph holds y and its permutations, so that it outlives any worker.
            stack.enter_context(
                dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"})
            )
            return dask.compute(tasks, **options)[0]

    def _slice(self, rows: slice, columns: Key) -> Any:
        grid = self._compute(self.source[rows, columns].to_delayed().tolist(), self.home)
        return joined([joined([*map(as_matrix, row)], 1) for row in grid], 0)


class _Parcel:
    """A function that goes to each worker once, and keeps its caches there from task to task."""

    def __init__(self, task: Any, packed: bytes | None = None) -> None:
        self.task: Task = pickle.loads(packed) if packed else task
        self._packed = packed

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker passes on what it was sent, since its threads may be filling the caches.
        self._packed = self._packed or cloudpickle.dumps(self.task)
        return _Parcel, (None, self._packed)


def _run(parcel: _Parcel, where: slice, cells: Array) -> list[Any]:
    with device_of(cells).activate():
        return parcel.task(where, as_matrix(cells))
