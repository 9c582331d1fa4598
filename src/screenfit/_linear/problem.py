"""The one form of every regression: a stack of designs, each with its responses."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from .._backend import CPU, Array, Device, choose_device, device_of, worth_skipping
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
    x: Array | Matrix,
    y: Array,
    options: FitOptions,
    weights: Array | None = None,
    clusters: np.ndarray | None = None,
    layout: Layout | None = None,
) -> Problem:
    """The regression of y on an intercept and x, for numbers that need no checks.

    x is (rows, p) or a stack (fits, rows, p). y has one axis fewer, or a last axis of responses.
    `weights` and the host codes `clusters` are (rows,) or (fits, rows). NaN leaves a row out. The
    results stay on the device that does the work.
    """
    device = choose_device(options.device, CPU if hasattr(x, "read") else device_of(x))
    x = x if hasattr(x, "read") else Numbers(Part(x))
    many = y.ndim >= len(x.shape)
    y = Numbers(Part(y if many else y[..., None]))
    weights = None if weights is None else Numbers(Part(weights[..., None]))
    ways = () if clusters is None else (number_clusters(clusters),)
    inputs = (x, y, weights, *(one.codes for one in ways))
    model = Model(
        layout=layout or Layout(x.shape[-1]),
        intercept=True,
        batch=max(one.shape[:-2] for one in inputs if one is not None),
        rows=x.shape[-2],
        responses=Layout(y.shape[-1]),
        many=many,
        options=options,
        weighted=weights is not None,
        clustered=bool(ways),
    )
    return Problem(model, x, y, device, device, weights, ways)
