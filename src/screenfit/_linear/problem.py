"""The one form of every regression: a stack of designs, each with its responses."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from .._backend import CPU, Device, choose_device, worth_skipping
from .._blocks import Scheduler
from .._data import (
    INTERCEPT,
    Clusters,
    Groups,
    Layout,
    Matrix,
    Numbers,
    Part,
    number_clusters,
    row_entries,
)
from .covariance import CLASSICAL, Covariance


@dataclass(frozen=True)
class FitOptions:
    """The arguments of `ols` that say how to fit, and not what."""

    covariance: Covariance = CLASSICAL
    solver: str = "auto"
    device: str | Device | None = None
    n_jobs: int | None = None
    progress: bool = True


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
    effects: Mapping[str, np.ndarray] = field(default_factory=dict)  # the absorbed factors' labels

    @property
    def names(self) -> tuple[str, ...]:
        return (INTERCEPT,) * self.intercept + self.layout.names

    @property
    def response_names(self) -> Sequence[Any]:
        return self.responses.labels or range(self.responses.width)

    @property
    def fits(self) -> int:
        return math.prod(self.batch)

    @property
    def levels(self) -> int:
        """The number of levels of all the absorbed factors."""
        return sum(map(len, self.effects.values()))


@dataclass(frozen=True)
class Problem:
    """A model and its data. The results go to `home`, and the work is done on `device`."""

    model: Model
    x: Matrix
    y: Matrix | None  # None for new rows to predict
    home: Device
    device: Device
    weights: Numbers | None = None
    clusters: tuple[Clusters, ...] = ()  # see `read_clusters`
    groups: Groups | None = None
    levels: tuple[np.ndarray, ...] = ()  # of the absorbed factors: see `number_levels`
    scope: Mapping[str, Any] | None = None  # what a formula could see
    has_missing: bool = False  # whether rows are searched for missing values as they are read

    @property
    def stored(self) -> Part | None:
        """X, if it is read from a store."""
        return self.x.part if isinstance(self.x, Numbers) and self.x.part.is_stored else None

    @property
    def cells(self) -> int:
        """The size of X and y over all the fits, which says if kernels are worth loading."""
        model = self.model
        rows = model.rows * (model.fits if self.groups is None else 1)
        return rows * (model.layout.width + model.responses.width)

    @cached_property
    def sparse_entries(self) -> int | None:
        """The entries in a row of a large X, if they are so few that passes skip the rest."""
        if self.levels:  # sweeping them out fills in the zeros
            return None
        shape = self.model.rows, self.model.layout.width
        return worth_skipping(self.device, shape, lambda: row_entries(self.x))

    @cached_property
    def scheduler(self) -> Scheduler:
        options = self.model.options
        return Scheduler(self.device, options.n_jobs, options.progress)


def plain_problem(
    x: np.ndarray,
    y: np.ndarray,
    options: FitOptions,
    clusters: np.ndarray | None,
    layout: Layout | None,
) -> Problem:
    """One regression on an intercept and x, for numbers and cluster codes that need no checks."""
    ways = () if clusters is None else (number_clusters(clusters),)
    layout, device = layout or Layout(x.shape[1]), choose_device(options.device, CPU)
    model = Model(layout, True, (), len(y), Layout(1), False, options, clustered=bool(ways))
    return Problem(model, Numbers(Part(x)), Numbers(Part(y[:, None])), device, device, None, ways)
