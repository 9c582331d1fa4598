"""Divides the rows in two, and prepares y for screening from the screening rows alone."""

from dataclasses import dataclass

import numpy as np

from .._backend import f_tail, to_host
from .._data import MISSING_CODE, Part, Response, Source, Vector, as_numbers, read_response, some
from .._linear import MIN_MINOR_COUNT
from .._report import plural
from .._scan import covariate_values
from .._screen import Target, finite_numbers, regress_out

MIN_CLUSTERS = 2 * MIN_MINOR_COUNT + 2  # so that each half has enough for a feature to vary
RISK_GROUPS = 4
RISK_LEVEL = 0.01  # strata cost power, so the covariates must first show that they matter
STREAM = 0x5F17  # keeps the splits apart from data that were simulated with the same seed


@dataclass(frozen=True)
class Split:
    screening: np.ndarray  # positions of rows, rising
    fitting: np.ndarray


@dataclass(frozen=True)
class Study:
    """All that is known of the rows apart from X, on the host."""

    y: np.ndarray  # as it is fitted
    classes: Response | None  # None if y is to be cut into intervals
    covariates: np.ndarray
    covariate_names: tuple[str, ...]
    clusters: np.ndarray | None
    usable: np.ndarray  # the rows on which none of these is missing
    bins: int
    note: str  # how y is fitted

    def split(self, seed: int, number: int) -> Split:
        """Line the rows or clusters up by class, ties at random, and deal them out in pairs."""
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(STREAM, number)))
        rows = self.usable
        classes = np.zeros(len(rows), int) if self.classes is None else self.classes.codes[rows]
        if self.clusters is None:
            order = rng.permutation(len(rows))
            narrow = classes.astype(np.min_scalar_type(classes.max()))  # these sort by radix
            screened = np.zeros(len(rows), bool)
            screened[order[np.argsort(narrow[order], kind="stable")[1::2]]] = True
        else:
            cluster = self.clusters[rows]
            sizes, totals = np.bincount(cluster), np.bincount(cluster, classes)
            order = np.lexsort((rng.random(len(sizes)), sizes, totals))
            firsts = np.arange(len(sizes) % 2, len(sizes), 2)
            screened = np.isin(cluster, order[firsts + rng.integers(2, size=len(firsts))])
        return Split(rows[screened], rows[~screened])

    def seen(self, split: Split) -> np.ndarray:
        """y as the screen may see it: NaN off the screening rows."""
        y = np.full(len(self.y), np.nan)
        y[split.screening] = self.y[split.screening]
        return y

    def target(self, split: Split) -> tuple[Target, str]:
        """The classes to screen against, and a note on what became of the covariates."""
        y, terms = self.seen(split), plural(self.covariates.shape[1], "covariate term")
        adjusted = bool(self.covariates.shape[1] and np.ptp(y[split.screening]))
        left = regress_out(y, self.covariates) if adjusted else y
        if self.classes is None:
            response = read_response(as_vector(left), self.bins, False)
            return Target(response, None, 1), f"{terms} regressed out of y" * adjusted
        codes = np.where(np.isnan(y), MISSING_CODE, self.classes.codes)
        response = Response(codes, self.classes.labels, False)
        if not (adjusted and _explained(y, left, self.covariates.shape[1])):
            return Target(response, None, 1), ""
        # A class has no residual to cut, so rows are compared with rows of like expected y.
        expected = ((y - left) / np.nanstd(y)).round(8)
        strata = read_response(as_vector(expected), RISK_GROUPS, False)
        count = len(strata.labels)
        return Target(response, strata.codes, count), f"tested within {count} strata of {terms}"


def as_vector(values: np.ndarray) -> Vector:
    return Vector(Part(values[:, None]))


def _explained(y: np.ndarray, residuals: np.ndarray, terms: int) -> bool:
    rows, rss = int(np.count_nonzero(~np.isnan(y))), np.nansum(residuals**2)
    df = max(rows - terms - 1, 1)
    fvalue = (rows * np.nanvar(y) / rss - 1) * df / terms
    return bool(f_tail(np.array([fvalue]), terms, df)[0][0] < RISK_LEVEL)


def read_study(
    y: Vector,
    covariates: Source | None,
    clusters: Vector | None,
    bins: int,
    categorical_y: bool | None,
) -> Study:
    values, note = _fitted_values(y, categorical_y)
    design, names = covariate_values(covariates, len(values))
    design = to_host(design)
    present = ~(np.isnan(values) | np.isnan(design).any(axis=1))
    codes = None
    if clusters is not None:
        codes = clusters.groups()[0]
        present &= codes != MISSING_CODE
        codes[present] = np.unique(codes[present], return_inverse=True)[1]
    usable = np.flatnonzero(present)
    _check_size(len(usable), len(values), len(names), None if codes is None else codes[usable])
    _check_varies(values[usable])
    response = read_response(y, bins, categorical_y)

    return Study(
        values, None if response.binned else response, design, names, codes, usable, bins, note
    )


def _fitted_values(y: Vector, categorical_y: bool | None) -> tuple[np.ndarray, str]:
    if y.part.labels is None and not categorical_y:
        with_days = y if y.part.dates is None else Vector(as_numbers(y.part).part)
        return finite_numbers(with_days), ""
    codes, labels = y.groups()
    if len(labels) > 2:
        raise ValueError(
            f"y has the classes {some(labels)}, but a linear model needs numbers or two classes. "
            "Use screen(X, y), which takes any number, or test one class against the rest, as in "
            f"y == {some(labels[:1])}."
        )
    if y.part.labels is None:
        return finite_numbers(y), ""
    return np.where(codes == MISSING_CODE, np.nan, codes), f"{some(labels[1:])} counts as 1"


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
