"""Turns y into classes for a screen, and allows for covariates by way of the null model.

Binning plain residuals would let the covariates back in, through ties and unequal spread. So each
row is ranked only among rows of about the same fitted value and spread. Those ranks are uniform
whatever the covariates are, so their bins can be calibrated and permuted like any classes.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._backend import CPU, Device, to_host
from .._blocks import Scheduler
from .._data import (
    MISSING_CODE,
    Classes,
    Outcomes,
    Part,
    Response,
    Source,
    Vector,
    are_many_labels,
    read_response,
    some,
)
from .._linear import Covariates, NullModel, check_finite, fit_numbers, read_covariates
from .._report import plural
from .job import ScreenJob

SLICE_ROWS, LEAST_SLICE_ROWS = 40, 8
TIED_SHARE = 0.1  # if one value holds more of y, a slice must be narrow for its ranks to be fair
ROWS_PER_PATTERN = 4
TIE_STREAM = 0x71E5  # keeps the order of ties apart from other uses of the seed


class RowData(NamedTuple):
    """What a screen knows of the rows, beside X."""

    y: Outcomes
    strata: Vector | None
    covariates: Source | None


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


def classes_of(job: ScreenJob, rows: RowData) -> tuple[Response, list[str]]:
    """The classes of y, or of what the covariates leave of it, and notes on how they were found."""
    y, strata, covariates = rows
    if covariates is None:
        response = read_response(y.vector(), job.reading.bins, y.declared)
        return response, [response.describe()]
    values = measurements(y)
    if values is None:
        remedy = (
            "method='correlation', which gives a logistic score test"
            if y.n_classes[0] == 2
            else "categorical_y=False if y is a measurement"
        )
        raise ValueError(
            f"covariates need a y of numbers for this method, but y was read as "
            f"{len(y.groups()[1]):,} classes. Pass groups as strata=, or use {remedy}."
        )
    design = read_covariates(covariates, len(values), CPU, strata)
    used = design.complete & ~np.isnan(values)
    (model,) = fit_numbers(values[:, None], design, used, Scheduler(CPU, 1))
    if np.isnan(model.lengths[0]):
        raise ValueError(
            f"The covariates determine y on the {model.count:,} rows where all are present, so "
            "nothing is left to screen for. Check that y is not among them."
        )
    response = binned_residuals(model, values, job.reading.bins, job.seed)
    terms = plural(design.terms, "covariate term")
    curves = [f"with a spline of {name}" for name in model.covariates.curve_names()]
    return response, [response.describe(), f"{terms} regressed out of y", *curves]


def measurements(y: Outcomes) -> np.ndarray | None:
    """A lone y as floats on the host, unless it is two classes or the labels of more."""
    vector = y.vector()
    if y.n_classes[0] or (y.declared is None and are_many_labels(vector)):
        return None
    values = to_host(y.values).astype(float)
    check_finite(values, "y", y.source.name_of)
    return values[:, 0]


def binned_residuals(model: NullModel, y: np.ndarray, bins: int, seed: int) -> Response:
    """Bins of the residuals' percentiles within slices, for a least-squares model on the host."""
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(TIE_STREAM,)))
    rows, residuals = np.flatnonzero(model.used), model.residuals[model.used, 0]
    value_of, repeats = np.unique(y[rows], return_inverse=True, return_counts=True)[1:]
    slices, noise = _patterns(model.covariates, rows), model.noise
    scales = None if noise is None or not noise.scale_of[0] else noise.scales[1, rows]
    if slices is None:
        size = SLICE_ROWS
        if repeats.max() > TIED_SHARE * len(rows):
            size = int(np.clip(math.sqrt(len(rows)), LEAST_SLICE_ROWS, SLICE_ROWS))
        fitted = (y[rows] - y[rows].mean()) / model.lengths[0] - residuals
        keys = [fitted] if scales is None else [scales, fitted]
        count = max(round((len(rows) / size) ** (1 / len(keys))), 1)
        slices = np.zeros(len(rows), int)
        for key in keys:
            place = _ranks(slices, _tied(key), rng)
            slices = slices * count + place * count // np.bincount(slices)[slices]

    residuals = residuals if scales is None else residuals / scales
    alike = np.unique(slices * len(repeats) + value_of, return_inverse=True)[1]
    shared = (np.bincount(alike, residuals) / np.bincount(alike))[alike]
    percent = np.full(len(y), np.nan)
    ranks = _ranks(slices, _tied(shared), rng) + rng.random(len(rows))
    percent[rows] = 100 * ranks / np.bincount(slices)[slices]
    return read_response(Vector(Part(percent[:, None])), bins, False)


def _patterns(covariates: Covariates, rows: np.ndarray) -> np.ndarray | None:
    """A number for each row's combination of covariates, unless there are too many of those."""
    effect, patterns = covariates.effect, np.zeros(len(rows), np.int64)
    for column in [
        *covariates.values.T[: len(covariates.names)],
        *([effect.codes] if effect else []),
    ]:
        distinct, own = np.unique(column[rows], return_inverse=True)
        distinct, patterns = np.unique(patterns * len(distinct) + own, return_inverse=True)
        if ROWS_PER_PATTERN * len(distinct) >= len(rows):
            return None
    return patterns


def _tied(values: np.ndarray) -> np.ndarray:
    """The values, rounded so that those which differ only by rounding errors are equal."""
    return np.round(values * (math.pi * 1e9 / max(np.abs(values).max(), 1e-300)))


def _ranks(slices: np.ndarray, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each value's rank from 0 within its slice, with ties broken at random."""
    order, sizes = np.lexsort((rng.random(len(values)), values, slices)), np.bincount(slices)
    ranks = np.empty(len(values), np.int64)
    ranks[order] = np.arange(len(values)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return ranks
