"""Dask arrays. Each slab is one task, which Dask runs where the slab's chunks are."""

import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import cloudpickle
import dask
import dask.threaded
import numpy as np
from dask.base import get_scheduler
from dask.sizeof import sizeof

from .._backend import CPU, device_of, sparse
from .stores import Additive, Key, Store, dense, joined, oriented, settled, size

# Outcomes come back in rounds, so that they never pile up. Later rounds are sized by the last.
FIRST_ROUND_STRIPS = 64
LEAST_ROUND_STRIPS = 16
FAN_IN = 8


class Parcel:
    """Functions that go to each worker once, and keep their caches there from task to task."""

    def __init__(self, content: Any, packed: bytes | None = None) -> None:
        self.content = pickle.loads(packed) if packed else content
        self._packed = packed

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker passes on what it was sent, since its threads may be filling the caches.
        self._packed = self._packed or cloudpickle.dumps(self.content)
        return Parcel, (None, self._packed)


class DaskStore(Store):
    def __init__(self, source: Any) -> None:
        super().__init__(source, source.dtype, source.chunks)
        self.home = device_of(source._meta)
        self._is_sparse = sparse.is_sparse(source._meta)

    def computes(self, axis: int) -> bool:
        """Dividing chunks holds all of a strip at once, and only a cluster can spill that."""
        on_cluster = get_scheduler(collections=[self.source]).__module__.startswith("distributed")
        return on_cluster or all(self.fits(axis, strip) for _, strip in self._spans(axis))

    def fits(self, axis: int, strip: slice) -> bool:
        return self._is_sparse or super().fits(axis, strip)

    def compute(
        self,
        axis: int,
        task: Callable[[Key, Any], list[Any]],
        additive: Additive | None,
        threads: int,
    ) -> Iterator[tuple[int, list[Any]]]:
        """For each strip, its size and the outcomes of `task(span, cells)` on its slabs."""
        chunks = self.source.to_delayed()
        chunks = chunks.T if axis else chunks
        strips, across = self._spans(axis), self._spans(1 - axis)
        additive = additive if len(across) > 1 else None
        parcel = dask.delayed(Parcel((task, additive)), traverse=False)

        def summed(number: int, strip: slice) -> Any:
            sums = [
                _later(_summarise, parcel, rows, strip, chunks[number, at]) for at, rows in across
            ]
            while len(sums) > FAN_IN:
                groups = (sums[first : first + FAN_IN] for first in range(0, len(sums), FAN_IN))
                sums = [_later(_merge, parcel, *group) for group in groups]
            return _later(_finish, parcel, strip, *sums)

        def slabs(number: int, strip: slice, left: np.ndarray | None) -> Iterator[Any]:
            own = [chunks[number, at] for at, _ in across]
            whole = strip if left is None else slice(0, len(left))
            for run in [whole] if self.fits(axis, whole) else self.cut(axis, whole):
                span, pieces = run if left is None else left[run], own
                if left is not None or run != strip:
                    pieces = [_later(_portion, one, axis, span, strip.start) for one in own]
                yield _later(_run, parcel, axis, span, *pieces)

        count = FIRST_ROUND_STRIPS
        while strips:
            some, strips = strips[:count], strips[count:]
            found: Any = [([], None)] * len(some)
            if additive is not None:
                found = self._gather([summed(*one) for one in some], threads)
            tasks = [
                [*slabs(*one, left)] if left is None or len(left) else []
                for one, (_, left) in zip(some, found, strict=True)
            ]
            rest = self._gather(tasks, threads)
            count = int(CPU.work_bytes() * len(some) / sizeof([found, rest]))
            count = max(count, LEAST_ROUND_STRIPS)
            for (_, strip), (first, _), more in zip(some, found, rest, strict=True):
                yield size(strip), [one for outcomes in (first, *more) for one in outcomes]

    def _spans(self, axis: int) -> list[tuple[int, slice]]:
        """The number and span of each chunk that is not empty."""
        pairs = enumerate(pairwise(self.edges[axis]))
        return [(number, slice(*pair)) for number, pair in pairs if pair[0] < pair[1]]

    def _gather(self, tasks: Any, threads: int | None = None) -> Any:
        options = {}
        with ExitStack() as stack:
            threaded = get_scheduler(collections=[self.source]) is dask.threaded.get
            if threaded and dask.config.get("pool", None) is None:
                # Leaving this pool waits for its threads, which Dask's own would leave running.
                threads = dask.config.get("num_workers", None) or threads
                options["pool"] = stack.enter_context(ThreadPoolExecutor(threads, "screenfit"))
            # The graph holds y and its permutations, so that it outlives any worker.
            stack.enter_context(
                dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"})
            )
            return dask.compute(tasks, **options)[0]

    def _slice(self, rows: slice, columns: Key) -> Any:
        source = self.source
        if self._is_sparse:  # not every format can be indexed
            source = source.map_blocks(settled, meta=settled(source._meta))
        grid = self._gather(source[rows, columns].to_delayed().tolist())
        return joined([joined([*map(settled, row)], 1) for row in grid], 0)

    def _pick(self, columns: np.ndarray) -> Iterator[np.ndarray]:
        for run in self.cut(1, slice(0, len(columns))):
            yield dense(self._slice(slice(None), columns[run]))


def _later(function: Callable[..., Any], *arguments: Any) -> Any:
    return dask.delayed(function)(*arguments)


def _portion(chunk: Any, axis: int, span: Key, origin: int) -> Any:
    cells = settled(chunk)
    with (device := device_of(cells)).activate():
        if isinstance(span, slice):
            within = slice(span.start - origin, span.stop - origin)
            return cells[oriented(axis, within, slice(None))].copy()  # which frees the chunk
        return cells[:, device.put(span - origin)]


def _run(parcel: Parcel, axis: int, span: Key, *chunks: Any) -> list[Any]:
    with device_of(chunks[0]).activate():
        return parcel.content[0](span, joined([*map(settled, chunks)], 1 - axis))


def _summarise(parcel: Parcel, rows: slice, columns: slice, chunk: Any) -> Any:
    return parcel.content[1].summarise(rows, columns, settled(chunk))


def _merge(parcel: Parcel, *sums: Any) -> Any:
    return parcel.content[1].merge(sums)


def _finish(parcel: Parcel, columns: slice, *sums: Any) -> Any:
    return parcel.content[1].finish(columns, _merge(parcel, *sums))
