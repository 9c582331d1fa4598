"""What a screen is asked to do: X, how its columns become levels, and where the work runs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._backend import choose_device
from .._blocks import Scheduler
from .._data import Reading, Source, check_choice, check_count, check_flag, check_room

MAX_ROWS = 2**31 - 1
MAX_BINS = 256
# Threads share the work space. More would mean more blocks, and each visits every row of a CSR.
MAX_SPARSE_THREADS = 8
RESULT_BYTES = 128  # for each feature of a screen, at the peak


@dataclass(frozen=True)
class ScreenJob:
    """X and the checked options of `screen`, which have the same names and meanings there."""

    source: Source
    reading: Reading
    scheduler: Scheduler
    calibrate: bool = True
    min_count: int = 1
    permutations: int = 0
    seed: int = 0

    def check_room(self, remedy: str, copies: int = 1) -> None:
        """Refuse the job if so many copies of the results for every feature cannot be held."""
        width = self.source.shape[1]
        what, size = f"The results for {width:,} features", copies * RESULT_BYTES * width
        for device in (self.source.home, self.scheduler.device):
            check_room(what, size, device, remedy)


def make_scheduler(source: Source, device: Any, n_jobs: Any, progress: Any) -> Scheduler:
    """Check the arguments that say where and how a screen runs."""
    if source.shape[0] > MAX_ROWS:
        raise ValueError(
            f"X has {source.shape[0]:,} rows, and at most {MAX_ROWS:,} can be counted. "
            "Screen a sample of the rows."
        )
    chosen = choose_device(device, source.home)
    scheduler = Scheduler(chosen, n_jobs, check_flag("progress", progress))
    if scheduler.workers > MAX_SPARSE_THREADS and any(part.is_sparse for part in source.parts):
        return Scheduler(chosen, MAX_SPARSE_THREADS, progress)
    return scheduler


def make_reading(source: Source, bins: Any, categorical: Any, missing: Any) -> Reading:
    """Check the arguments that say how columns become levels."""
    check_choice("missing", missing, ("omit", "level"))
    if check_count("bins", bins, 2) > MAX_BINS:
        raise ValueError(
            f"bins must be at most {MAX_BINS}; got {bins}. To make every distinct value a level, "
            "pass categorical=True."
        )
    for_all = isinstance(categorical, bool | np.bool_)
    as_levels = np.broadcast_to(for_all and categorical, source.shape[1])
    if not (for_all or categorical is None):
        as_levels = as_levels.copy()
        as_levels[source.legend.find("categorical", categorical)] = True
    return Reading(int(bins), as_levels, not for_all or bool(categorical), missing == "level")
