"""Shares out work among threads, within a budget of memory, and stops cleanly when interrupted."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import cache
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np

from .._backend import Device, DevicePool, available_cores, slices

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

    @property
    def is_single(self) -> bool:
        """Whether all work is to stay on the calling thread, as `n_jobs=1` asks on the CPU."""
        return self.device.threaded and self._capped and self.workers == 1

    @contextmanager
    def activate(self) -> Iterator[None]:
        """For a whole call: its device is current, and `n_jobs=1` holds between its runs too."""
        with self.device.activate(), limit_blas() if self.is_single else nullcontext():
            yield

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
        return slices(0, count, step)

    def split_unevenly(self, item_bytes: np.ndarray, cpu_bytes: int) -> list[slice]:
        """As `split`, for items that each need their own number of bytes."""
        used = item_bytes.cumsum()
        marks = [some.stop for some in self.split(int(used[-1]), 1, cpu_bytes)]
        edges = np.unique([0, *used.searchsorted(marks, "right")]).tolist()
        return [slice(*pair) for pair in pairwise(edges)]

    def run(
        self,
        work: Callable[[Any], Any],
        items: Sequence[Any],
        collect: Callable[[Any, Any], None] | None = None,
        load: Callable[[Any], Any] = lambda item: item,
    ) -> list[Any]:
        """Return `work(load(item))` for each item, in order.

        `load` reads an item's data onto the device; on a GPU it overlaps the work on the item
        before. With `collect`, each result goes to `collect(item, result)`, in order and on the
        calling thread, and is not kept. An error or interrupt stops all threads before it spreads.
        """
        results: list[Any] = []
        with ExitStack() as stack:
            stack.enter_context(self.device.activate())
            if self.device.threaded and (len(items) > 1 or self._capped):
                stack.enter_context(limit_blas(1 if len(items) > 1 else self.workers))
            outcomes = stack.enter_context(closing(self._outcomes(work, items, load)))
            advance = stack.enter_context(self.progress_bar(len(items)))
            for item, outcome in zip(items, outcomes, strict=True):
                if collect is None:
                    results.append(outcome)
                else:
                    collect(item, outcome)
                advance()
        return results

    def _outcomes(self, work: Callable, items: Sequence[Any], load: Callable) -> Generator:
        if len(items) <= 1 or (self.device.threaded and self.workers == 1):
            for item in items:
                yield work(load(item))
        elif self.device.threaded:
            yield from self.ahead(lambda item: work(load(item)), items, 2 * self.workers)
        else:
            with closing(self.ahead(load, items)) as loaded:
                for _ in items:
                    yield work(next(loaded))

    def ahead(self, task: Callable, items: Iterable[Any], depth: int = 1) -> Generator:
        """Yield `task(item)` in order, from threads that stay at most `depth` items ahead."""
        pool = DevicePool(self.device, self.workers, _limit_openmp)
        pending: deque[Future] = deque()
        try:
            for item in items:
                pending.append(pool.submit(task, item))
                if len(pending) > depth:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    @contextmanager
    def progress_bar(self, total: int, unit: str = "block") -> Iterator[Callable[..., Any]]:
        """Give a function that advances a bar. The bar shows only if the work takes long."""
        is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        if not (self.progress and total > 1 and is_watched):
            yield lambda *_: None
            return
        from tqdm import tqdm

        class Bar(tqdm):
            monitor_interval = 0  # tqdm's monitor thread would outlive the call

        with Bar(total=total, delay=PROGRESS_DELAY_SECONDS, leave=False, unit=unit) as bar:
            yield bar.update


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
def limit_blas(threads: int = 1) -> Iterator[None]:
    """Limit BLAS's threads, which once woken would spin and starve our own.

    Its count is global, so only the first thread to come sets and restores it.
    """
    with ExitStack() as stack:
        stack.enter_context(_limit_openmp(threads))
        if _limiting.acquire(blocking=False):
            stack.callback(_limiting.release)
            stack.enter_context(_thread_pools("blas").limit(limits=threads))
        yield


def _limit_openmp(threads: int = 1) -> Any:
    """A BLAS that runs on OpenMP, as MKL does, has a count for each calling thread."""
    return _thread_pools("openmp").limit(limits=threads)


@cache
def _thread_pools(kind: str) -> Any:
    import scipy.linalg  # noqa: F401  (the controller sees only libraries that are loaded)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api=kind)
