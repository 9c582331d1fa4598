"""All that `screen_and_fit` knows of the rows apart from X, and how it divides them in two."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._backend import CPU, to_host
from .._blocks import Scheduler
from .._data import (
    ALL,
    MISSING_CODE,
    Layout,
    Outcomes,
    Source,
    Vector,
    matrix_design,
    parse_terms,
    some,
)
from .._linear import (
    MIN_MINOR_COUNT,
    Covariates,
    NullModel,
    check_finite,
    factor_of_dummies,
    fit_classes,
    fit_numbers,
)
from .._report import plural
from .._screen import measurements

MIN_CLUSTERS = 2 * MIN_MINOR_COUNT + 2  # so that each half has enough for a feature to vary
STREAM = 0x5F17  # keeps the splits apart from data that were simulated with the same seed


class Sample:
    """Some rows, and their independent units: the rows themselves, or their clusters."""

    def __init__(self, positions: np.ndarray, clusters: np.ndarray | None = None) -> None:
        self.positions, self.units, self.clusters = positions, len(positions), None
        if clusters is not None:
            self.clusters = np.unique(clusters[positions], return_inverse=True)[1]
            self.units = int(self.clusters.max()) + 1

    def __len__(self) -> int:
        return len(self.positions)

    def reached(self, marked: np.ndarray) -> int:
        """How many units have a marked row."""
        counts = marked if self.clusters is None else np.bincount(self.clusters, marked)
        return int(np.count_nonzero(counts))

    def between(self, values: np.ndarray) -> float:
        """The share of the values' variance that lies between clusters, beyond chance."""
        if self.clusters is None or self.units == len(self):
            return 0.0
        centred = standardised(values)
        share = np.bincount(self.clusters, centred) ** 2 @ (1 / np.bincount(self.clusters))
        chance = (self.units - 1) / (len(self) - 1)
        return max(float(share - chance) / (1 - chance), 0.0)

    def repeats(self, between: Any) -> Any:
        """Kish's design effect: how many rows say as much as one that is independent."""
        return 1 + between * (len(self) / self.units - 1)


class Split(NamedTuple):
    screening: Sample
    fitting: Sample


@dataclass(frozen=True)
class Study:
    """All arrays are on the host, and have an entry for each row of X."""

    y: np.ndarray  # as it is fitted
    classes: np.ndarray | None  # the labels, if y has two classes
    is_logistic: bool  # if so, y is 0 or 1
    covariates: np.ndarray
    covariate_layout: Layout
    clusters: np.ndarray | None
    usable: np.ndarray  # the rows on which none of these is missing

    def split(self, seed: int, number: int) -> Split:
        """Line the rows or clusters up by class, ties at random, and deal them out in pairs."""
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(STREAM, number)))
        rows = self.usable
        classes = np.zeros(len(rows), int) if self.classes is None else self.class_codes[rows]
        if self.clusters is None:
            order = rng.permutation(len(rows))
            screened = np.zeros(len(rows), bool)
            screened[order[np.argsort(classes[order] > 0, stable=True)[1::2]]] = True
        else:
            cluster = self.clusters[rows]
            sizes, totals = np.bincount(cluster), np.bincount(cluster, classes)
            order = np.lexsort((rng.random(len(sizes)), sizes, totals))
            firsts = np.arange(len(sizes) % 2, len(sizes), 2)
            screened = np.isin(cluster, order[firsts + rng.integers(2, size=len(firsts))])
        return Split(Sample(rows[screened], self.clusters), Sample(rows[~screened], self.clusters))

    @property
    def class_codes(self) -> np.ndarray:
        return np.where(np.isnan(self.y), MISSING_CODE, self.y > np.nanmin(self.y))

    def mask(self, rows: np.ndarray) -> np.ndarray:
        return np.bincount(rows, minlength=len(self.y)) > 0

    def null_model(self, rows: Sample, columns: np.ndarray | None = None) -> NullModel:
        """The model of y on the covariates and any curves that it needs, or on plain `columns`."""
        used, scheduler, plain = self.mask(rows.positions), Scheduler(CPU, 1), columns is not None
        columns = self.covariates if columns is None else columns
        factor = None if plain else factor_of_dummies(columns, self.covariate_layout)
        covariates = Covariates(columns, ("",) * columns.shape[1], None, used, factor)
        if self.is_logistic:
            return fit_classes(self.y, covariates, used, scheduler, plain)
        return next(fit_numbers(self.y[:, None], covariates, used, scheduler, plain))


def mean_filled(columns: np.ndarray) -> np.ndarray:
    """Columns (..., rows), each with its mean wherever it is not finite."""
    if (known := np.isfinite(columns)).all():
        return columns
    total = np.where(known, columns, 0.0).sum(axis=-1, keepdims=True)
    return np.where(known, columns, total / np.maximum(known.sum(axis=-1, keepdims=True), 1))


def standardised(columns: np.ndarray) -> np.ndarray:
    """Columns (..., rows) at mean 0 and length 1. A constant one is 0, as is a missing value."""
    columns = mean_filled(columns)
    columns = columns - (mean := columns.mean(axis=-1, keepdims=True))
    largest = np.maximum(columns.max(axis=-1, keepdims=True), -columns.min(axis=-1, keepdims=True))
    columns /= np.where(largest > 1e-14 * np.abs(mean), largest, np.inf)  # keeps squares in range
    columns /= np.maximum(np.sqrt(np.vecdot(columns, columns)), 1.0)[..., None]
    return columns


def read_study(
    y: Outcomes, covariates: Source | None, clusters: Vector | None, linear: bool
) -> Study:
    """With `linear`, two classes keep their values and get least squares, as numbers do."""
    classes, values = None, measurements(y)
    if values is None:
        codes, classes = y.groups()
        if len(classes) != 2:
            hint = " If y is a measurement, pass categorical_y=False." * (not y.n_classes[0])
            raise ValueError(
                f"y has the classes {some(classes)}, but a model needs numbers or two classes. Use "
                "screen(X, y), which takes any number, or test one class against the rest, as in "
                f"y == {some(classes[:1])}.{hint}"
            )
        values = np.where(codes < 0, np.nan, to_host(y.values)[:, 0] if linear else codes).astype(
            float
        )
    design, layout = np.zeros((len(values), 0)), Layout(0, ())
    if covariates is not None:
        matrix, layout = matrix_design(parse_terms(covariates, "covariates"), intercept=True)
        _check_size(len(values), len(values), layout.width, None)
        design = matrix.read(ALL, ALL, ALL, CPU)[0]
        check_finite(design, "covariates", layout.names.__getitem__)
    present = ~(np.isnan(values) | np.isnan(design).any(axis=1))
    groups = None
    if clusters is not None:
        groups = clusters.groups()[0]
        present &= groups != MISSING_CODE
        groups[present] = np.unique(groups[present], return_inverse=True)[1]
    usable = np.flatnonzero(present)
    _check_size(len(usable), len(values), layout.width, None if groups is None else groups[usable])
    _check_varies(values[usable])
    is_logistic = classes is not None and not linear
    return Study(values, classes, is_logistic, np.nan_to_num(design), layout, groups, usable)


def _check_size(rows: int, given: int, terms: int, clusters: np.ndarray | None) -> None:
    least = max(2 * MIN_MINOR_COUNT + 2, 4 * (terms + 2))
    if rows < least:
        lost = f" (of {given:,}) with y, covariates and cluster all present" * (rows < given)
        with_terms = f" with {plural(terms, 'covariate term')}" * bool(terms)
        raise ValueError(
            f"X has {plural(rows, 'row')}{lost}, and screen_and_fit{with_terms} needs at least "
            f"{least:,}, since it fits on half of them. Use scan or screen, which use all rows."
        )
    if clusters is not None and (count := int(clusters.max()) + 1) < MIN_CLUSTERS:
        raise ValueError(
            f"clusters has {plural(count, 'group')}, and screen_and_fit needs at least "
            f"{MIN_CLUSTERS}, since it estimates errors from half of them. Pass a few batches or "
            "sites as text in covariates= instead."
        )


def _check_varies(y: np.ndarray) -> None:
    if (off := len(y) - int(np.unique(y, return_counts=True)[1].max())) < 2:
        raise ValueError(
            f"y has one value on all{' but one of' * off} the {len(y):,} rows in use, so it cannot "
            "vary in both halves of a split. Check how the rows were chosen."
        )
