"""What a screen is asked to do: its input, its options and the classes to count against."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._backend import Device, choose_device
from .._blocks import Scheduler
from .._data import (
    MISSING_CODE,
    Classes,
    Reading,
    Response,
    Source,
    Vector,
    check_choice,
    check_count,
    check_flag,
    check_room,
    some,
)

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


def check_feature_room(source: Source, scheduler: Scheduler, each: int, remedy: str) -> None:
    """Refuse results of `each` bytes for a feature, if they cannot be held."""
    width = source.shape[1]
    for device in {one.name: one for one in (source.home, scheduler.device)}.values():
        check_room(f"The results for {width:,} features", each * width, device, remedy)


def make_reading(source: Source, bins: Any, categorical: Any, missing: Any) -> Reading:
    """Check the arguments that say how columns become levels."""
    check_choice("missing", missing, ("omit", "level"))
    if check_count("bins", bins, 2) > MAX_BINS:
        raise ValueError(
            f"bins must be at most {MAX_BINS}; got {bins}. To make every distinct value a level, "
            "pass categorical=True."
        )
    as_levels = np.zeros(source.shape[1], bool)
    for_all = isinstance(categorical, bool | np.bool_)
    if categorical is not None:
        as_levels[slice(None) if for_all else source.find("categorical", categorical)] = (
            categorical if for_all else True
        )
    return Reading(int(bins), as_levels, bool(categorical) if for_all else True, missing == "level")


@dataclass(frozen=True)
class Target:
    """The classes to count against. With strata, each stratum has its own copy of the classes."""

    response: Response
    strata: np.ndarray | None = None  # each row's stratum
    n_strata: int = 1

    def classes(self, device: Device) -> Classes:
        """Each stratum's classes are numbered after those of the one before."""
        codes, size = self.response.codes, len(self.response.labels)
        if self.strata is not None:
            known = (codes != MISSING_CODE) & (self.strata != MISSING_CODE)
            codes = np.where(known, self.strata.astype(np.int64) * size + codes, MISSING_CODE)
        return Classes(codes, size * self.n_strata, device)


def make_target(response: Response, strata: Vector | None) -> Target:
    """Refuse a y that does not vary, overall or within any stratum."""
    if len(response.labels) < 2:
        held = f"only the value {some(response.labels)}" if len(response.labels) else "no values"
        raise ValueError(
            f"y has {held} on the rows in use, so no feature can be related to it. It needs at "
            "least two classes or values; check how the rows were chosen."
        )
    if strata is None:
        return Target(response)
    codes, labels = strata.groups()
    counted = (codes != MISSING_CODE) & (response.codes != MISSING_CODE)
    pairs = np.unique(codes[counted] * len(response.labels) + response.codes[counted])
    if len(pairs) == len(np.unique(codes[counted])):
        raise ValueError(
            f"y does not vary within any of the {len(labels):,} strata, so nothing can be tested. "
            "strata must name groups such as batches or sites, each with several classes."
        )
    return Target(response, codes, len(labels))
