"""Reads and checks what `screen` and `count_tables` have in common."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._backend import choose_device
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
from .tabulate import Tabulator

MAX_ROWS = 2**31 - 1
MAX_BINS = 256
# Threads share the work space. More would mean more blocks, and each visits every row of a CSR.
MAX_SPARSE_THREADS = 8
RESULT_BYTES = 128  # for each feature of a screen, at the peak


def make_scheduler(features: Source, device: Any, n_jobs: Any, progress: Any) -> Scheduler:
    if features.shape[0] > MAX_ROWS:
        raise ValueError(
            f"X has {features.shape[0]:,} rows, and at most {MAX_ROWS:,} can be counted. "
            "Screen a sample of the rows."
        )
    chosen = choose_device(device, features.home)
    scheduler = Scheduler(chosen, n_jobs, check_flag("progress", progress))
    if scheduler.workers > MAX_SPARSE_THREADS and any(part.is_sparse for part in features.parts):
        return Scheduler(chosen, MAX_SPARSE_THREADS, progress)
    return scheduler


def check_feature_room(features: Source, scheduler: Scheduler, each: int, remedy: str) -> None:
    """Refuse results of `each` bytes for a feature, if they cannot be held."""
    width = features.shape[1]
    for device in {one.name: one for one in (features.home, scheduler.device)}.values():
        check_room(f"The results for {width:,} features", each * width, device, remedy)


def make_reading(features: Source, bins: Any, categorical: Any, missing: Any) -> Reading:
    check_choice("missing", missing, ("omit", "level"))
    if check_count("bins", bins, 2) > MAX_BINS:
        raise ValueError(
            f"bins must be at most {MAX_BINS}; got {bins}. To make every distinct value a level, "
            "pass categorical=True."
        )
    as_levels = np.zeros(features.shape[1], bool)
    for_all = isinstance(categorical, bool | np.bool_)
    if categorical is not None:
        as_levels[slice(None) if for_all else features.find("categorical", categorical)] = (
            categorical if for_all else True
        )
    return Reading(int(bins), as_levels, bool(categorical) if for_all else True, missing == "level")


@dataclass(frozen=True)
class Target:
    """The classes to count against. With strata, each stratum has its own copy of the classes."""

    response: Response
    strata: np.ndarray | None  # each row's stratum
    n_strata: int

    def class_codes(self, size: int) -> np.ndarray:
        """Each row's class, where each stratum has its own `size` of them, or MISSING_CODE."""
        codes = self.response.codes
        if self.strata is None:
            return codes
        known = (codes != MISSING_CODE) & (self.strata != MISSING_CODE)
        return np.where(known, self.strata.astype(np.int64) * size + codes, MISSING_CODE)

    def tabulator(self, features: Source, reading: Reading, scheduler: Scheduler) -> Tabulator:
        count = len(self.response.labels)
        classes = Classes(self.class_codes(count), count * self.n_strata, scheduler.device)
        return Tabulator(features, reading, classes, scheduler, self.n_strata)


def make_target(response: Response, strata: Vector | None) -> Target:
    if len(response.labels) < 2:
        held = f"only the value {some(response.labels)}" if len(response.labels) else "no values"
        raise ValueError(
            f"y has {held} on the rows in use, so no feature can be related to it. It needs at "
            "least two classes or values; check how the rows were chosen."
        )
    if strata is None:
        return Target(response, None, 1)
    codes, labels = strata.groups()
    counted = (codes != MISSING_CODE) & (response.codes != MISSING_CODE)
    pairs = np.unique(codes[counted] * len(response.labels) + response.codes[counted])
    if len(pairs) == len(np.unique(codes[counted])):
        raise ValueError(
            f"y does not vary within any of the {len(labels):,} strata, so nothing can be tested. "
            "strata must name groups such as batches or sites, each with several classes."
        )
    return Target(response, codes, len(labels))
