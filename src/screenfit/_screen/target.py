"""Turns y, or what the covariates leave of it, into the classes that a screen counts against."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._backend import CPU, Device, to_host
from .._blocks import Scheduler
from .._data import (
    MISSING_CODE,
    Classes,
    Outcomes,
    Response,
    Source,
    Vector,
    are_many_labels,
    read_response,
    some,
)
from .._linear import check_finite, fit_numbers, read_covariates
from .._report import plural
from .job import ScreenJob
from .slices import binned_residuals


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
    curves = [f"with {name}" for name in model.covariates.curve_names()]
    return response, [response.describe(), f"{terms} regressed out of y", *curves]


def measurements(y: Outcomes) -> np.ndarray | None:
    """A lone y as floats on the host, unless it is two classes or the labels of more."""
    vector = y.vector()
    if y.n_classes[0] or (y.declared is None and are_many_labels(vector)):
        return None
    values = to_host(y.values).astype(float)
    check_finite(values, "y", y.source.legend.cite)
    return values[:, 0]
