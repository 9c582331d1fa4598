"""Runs one function over blocks: threads, bounded memory, streaming, progress, interruption."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import count as count_up
from numbers import Integral
from typing import Any

import numpy as np

from .._backend import CPU, Device, available_cores
from .._data import Additive, Key, Part, Source, Store, size

PROGRESS_DELAY_SECONDS = 1.0
WORTH_THREADS_BYTES = 16 << 20
INTERRUPTIBLE_BYTES = 1 << 30


class Scheduler:
    """Cuts work into blocks that fit the device's work space, and runs them."""

    def __init__(self, device: Device, n_jobs: int | None = None, progress: bool = True) -> None:
        self.device = device
        self.workers = _count_workers(n_jobs) if device.threaded else 1
        self.progress = progress
        self._capped = n_jobs is not None

    def alone(self) -> "Scheduler":
        """For work within a task, which has one thread and shows no progress."""
        return Scheduler(self.device, 1, progress=False)

    def split(
        self, count: int, item_bytes: float, cpu_bytes: int = 32 << 20, scanned_bytes: float = 0
    ) -> list[slice]:
        """Near-equal slices of `range(count)`, for items that each need `item_bytes` to work on.

        `cpu_bytes` is the block size that suits the CPU's caches. A GPU takes all that fits.
        `scanned_bytes` is what an item reads in place: that takes time, but no work space.
        """
        if self.device.threaded:
            budget = min(cpu_bytes, self.device.work_bytes() // self.workers)
        else:
            budget = self.device.work_bytes() // 2  # the next block arrives during this one
        blocks = -(-count // max(1, int(budget // max(item_bytes, 1))))
        if self.device.threaded and count * scanned_bytes > WORTH_THREADS_BYTES:
            blocks = max(blocks, 2, int(count * scanned_bytes // INTERRUPTIBLE_BYTES))
        if blocks > 1:
            # A block's Python steps hold the GIL, so small jobs are not spread over every core.
            worth = max(2, int(count * (item_bytes + scanned_bytes) // WORTH_THREADS_BYTES))
            threads = min(self.workers, worth)
            blocks = min(count, -(-blocks // threads) * threads)
        step = -(-count // max(blocks, 1)) or 1
        if step > 256:
            step = -(-step // 64) * 64  # keeps vector loads aligned
        return [slice(start, min(start + step, count)) for start in range(0, count, step)]

    def run(
        self,
        work: Callable[[Any, Any], Any],
        blocks: Sequence[Any],
        load: Callable[[Any], Any],
        collect: Callable[[Any, Any], None] | None = None,
    ) -> list[Any]:
        """`work(block, load(block))` for each block, returned in order.

        `load` reads a block's data onto the device; on a GPU it overlaps the work on the block
        before. With `collect`, each result goes to `collect(block, result)`, in order and on the
        calling thread, and is not kept. An error or interrupt stops all threads before it spreads.
        """
        results: list[Any] = []
        with ExitStack() as stack:
            stack.enter_context(self.device.activate())
            if self.device.threaded and (len(blocks) > 1 or self._capped):
                stack.enter_context(_limit_blas(1 if len(blocks) > 1 else self.workers))
            outcomes = stack.enter_context(closing(self._outcomes(work, blocks, load)))
            advance = stack.enter_context(self._progress_bar(len(blocks)))
            for block, outcome in zip(blocks, outcomes, strict=True):
                if collect is None:
                    results.append(outcome)
                else:
                    collect(block, outcome)
                advance()
        return results

    def sweep(
        self,
        store: Store,
        axis: int,
        cut: Callable[[Any, Any], Sequence[Any]],
        load: Callable[[Any], Any],
        work: Callable[[Any, Any], Any],
        collect: Callable[[Any], None],
        additive: Additive | None = None,
    ) -> None:
        """`run` on the blocks `cut(span, cells)` of each slab, while the next slab is being read.

        The outcomes go to `collect`, which alone is sure to run in this process. They come in
        order, except that with `additive` the columns that it leaves over come late.
        """
        progress = self._progress_bar(store.shape[axis], ("row", "column")[axis])
        if store.computes(axis):
            alone = self.alone()

            def task(span: Any, cells: Any) -> list[Any]:
                return alone.run(work, cut(span, cells), load)

            with self.device.activate(), progress as advance:
                for count, outcomes in store.compute(axis, task, additive, self.workers):
                    for outcome in outcomes:
                        collect(outcome)
                    advance(count)
            return
        quiet = Scheduler(self.device, self.workers, progress=False)
        with (
            closing(store.slabs(axis)) as slabs,
            closing(Scheduler(CPU, 1)._ahead(lambda _: next(slabs, None), count_up(), 1)) as read,
            progress as advance,
        ):
            for span, cells in iter(read.__next__, None):
                if cells is not None:
                    quiet.run(work, cut(span, cells), load, lambda _, outcome: collect(outcome))
                del cells  # before a third slab is begun
                advance(size(span))

    def _outcomes(self, work: Callable, blocks: Sequence[Any], load: Callable) -> Any:
        if len(blocks) <= 1 or (self.device.threaded and self.workers == 1):
            for block in blocks:
                yield work(block, load(block))
        elif self.device.threaded:
            yield from self._ahead(lambda block: work(block, load(block)), blocks, 2 * self.workers)
        else:
            with closing(self._ahead(load, blocks, 1)) as loaded:
                for block in blocks:
                    yield work(block, next(loaded))

    def _ahead(self, task: Callable, blocks: Iterable[Any], depth: int) -> Any:
        """Yield `task(block)` in order, from threads that stay at most `depth` blocks ahead."""

        def in_context(context: Any, block: Any) -> Any:
            with context:
                return task(block)

        pool = ThreadPoolExecutor(self.workers, thread_name_prefix="screenfit")
        pending: deque[Future] = deque()
        try:
            for block in blocks:
                pending.append(pool.submit(in_context, self.device.activate(), block))
                if len(pending) > depth:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    @contextmanager
    def _progress_bar(self, total: int, unit: str = "block") -> Iterator[Callable[..., Any]]:
        if not (self.progress and total > 1 and _watched()):
            yield lambda *_: None
            return
        from tqdm import tqdm

        class Bar(tqdm):
            monitor_interval = 0  # tqdm's monitor thread would outlive the call

        with Bar(total=total, delay=PROGRESS_DELAY_SECONDS, leave=False, unit=unit) as bar:
            yield bar.update


def _watched() -> bool:
    """Whether someone can see a progress bar: a notebook or a terminal."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def _count_workers(n_jobs: int | None) -> int:
    cores = available_cores()
    if n_jobs is None:
        return cores
    if isinstance(n_jobs, bool) or not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(
            f"n_jobs must be a whole number other than 0; got {n_jobs!r}. Pass the most threads "
            "to use, or -1 or None for all cores."
        )
    return min(n_jobs, cores) if n_jobs > 0 else max(1, cores + 1 + n_jobs)


_limiting = threading.Lock()


@contextmanager
def _limit_blas(threads: int) -> Iterator[None]:
    """The count is global, and only the thread that set it can restore it. Others leave it be."""
    if not _limiting.acquire(blocking=False):
        yield
        return
    try:
        with _blas_controller().limit(limits=threads):
            yield
    finally:
        _limiting.release()


@cache
def _blas_controller() -> Any:
    import scipy.linalg  # noqa: F401  (the controller sees only libraries that are loaded)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """For the steps between runs: BLAS threads, once woken, spin and starve the next run's."""
    with _limit_blas(1):
        yield


def run_columns(
    features: Source,
    scheduler: Scheduler,
    cut: Callable[[Part], Iterable[Any]],
    load: Callable[[Any], Any],
    work: Callable[[Any, Any], Any],
    collect: Callable[[Any], None],
    additive: Additive | None = None,
) -> None:
    """`collect(work(block, load(block)))` for each block that `cut` makes of each part.

    The slabs of a store come to `cut` as parts in memory. Only `collect` is sure to run in this
    process, so the other functions must change nothing outside themselves.
    """

    def cut_slab(part: Part, span: Key, cells: Any) -> list[Any]:
        columns = np.r_[span] if part.columns is None else part.columns[span]
        return list(cut(replace(part, data=cells, columns=columns)))

    if blocks := [block for part in features.parts if not part.is_stored for block in cut(part)]:
        scheduler.run(work, blocks, load, lambda _, outcome: collect(outcome))
    for part in features.parts:
        if part.is_stored:
            scheduler.sweep(part.data, 1, partial(cut_slab, part), load, work, collect, additive)
