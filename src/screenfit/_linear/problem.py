"""The one form of every regression: a stack of designs, each with its responses."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._backend import Device, worth_skipping
from .._blocks import Scheduler
from .._data import INTERCEPT, Clusters, Groups, Layout, Matrix, Numbers, Part, row_entries

ONE_RESPONSE = Layout(1)


@dataclass(frozen=True)
class FitOptions:
    cov: str
    solver: str
    device: str | Device | None
    n_jobs: int | None
    progress: bool


@dataclass(frozen=True)
class Model:
    """What describes a fit without holding its data."""

    layout: Layout
    intercept: bool
    batch: tuple[int, ...]  # with `by`, the number of groups
    rows: int
    responses: Layout
    many: bool  # whether results have an axis of responses
    options: FitOptions
    weighted: bool = False
    clustered: bool = False
    groups: np.ndarray | None = None
    by: tuple[str, ...] = ()  # the names of the columns that made the groups

    @property
    def names(self) -> tuple[str, ...]:
        return (INTERCEPT,) * self.intercept + self.layout.names

    @property
    def response_names(self) -> Sequence[Any]:
        return self.responses.labels or range(self.responses.width)

    @property
    def fits(self) -> int:
        return math.prod(self.batch)


@dataclass(frozen=True)
class Problem:
    model: Model
    x: Matrix
    y: Matrix | None  # None for new rows to predict
    home: Device
    device: Device
    weights: Numbers | None = None
    clusters: Clusters | None = None
    groups: Groups | None = None
    index: Any = None  # a pandas frame's row labels
    scope: Mapping[str, Any] | None = None  # what a formula could see

    @property
    def stored(self) -> Part | None:
        """X, if it is read from a store."""
        return self.x.part if isinstance(self.x, Numbers) and self.x.part.is_stored else None

    @cached_property
    def sparse_entries(self) -> int | None:
        """The entries in a row of a large X, if they are so few that passes skip the rest."""
        shape = self.model.rows, self.model.layout.width
        return worth_skipping(self.device, shape, lambda: row_entries(self.x))

    def scheduler(self) -> Scheduler:
        options = self.model.options
        return Scheduler(self.device, options.n_jobs, options.progress)
