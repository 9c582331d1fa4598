"""Covariates as one matrix of numbers and dummies, and the splines that it may gain.

At most one factor of many levels is swept out in place of getting dummies. If y is a curved
function of a covariate, then a straight line leaves some of that covariate in the residuals. Every
feature that follows the covariate would then seem to explain y.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._backend import (
    Array,
    Device,
    any_true,
    count_true,
    device_of,
    diagonal,
    f_tail,
    inverse_cholesky,
    namespace,
    pick,
    sort_rows,
    to_host,
)
from ..._blocks import Scheduler
from ..._data import (
    ALL,
    MISSING_CODE,
    Dummies,
    Source,
    Vector,
    matrix_design,
    parse_terms,
)
from ..linear_fit import FixedEffect, LinearFit

# A factor is swept out, in place of getting dummies, if it has more than this many levels,
MOST_DUMMIES = 30
# or if it has more than a few and they are this small on average.
FEW_LEVELS, SMALL_LEVEL_ROWS = 5, 20

FITTED = -1  # stands for the fitted value, among the terms that may have a spline

LEVEL = 0.01  # the chance that a straight response gains any curve, out of all that are tried
LEAST_DF = 10  # that a curve must leave
KNOT_QUANTILES = np.array([0, 0.15, 0.5, 0.85, 1])
CURVE_TERMS = len(KNOT_QUANTILES) - 2
RIDGE = 1e-12  # the share of a unit column's square that stands for rounding errors


@dataclass(frozen=True)
class Covariates:
    """On the device that does the work, apart from `complete`."""

    values: Array  # (rows, terms), float64: the named terms, and then those of the curves
    names: tuple[str, ...]
    effect: FixedEffect | None
    complete: np.ndarray  # whether each row has every covariate
    curves: tuple[int, ...] = ()  # which of the named terms have a spline, or FITTED

    @property
    def terms(self) -> int:
        """The number of columns, if the fixed effect too were written as dummies."""
        return len(self.names) + (0 if self.effect is None else self.effect.count - 1)

    @property
    def has_small_levels(self) -> bool:
        """Whether the fixed effect's levels, such as matched pairs, are too small to learn from."""
        rows = len(self.complete)
        return self.effect is not None and rows < SMALL_LEVEL_ROWS * self.effect.count

    def fit(self, used: np.ndarray) -> LinearFit:
        """Least squares on a mask of the rows."""
        return LinearFit(self.values, device_of(self.values).put(1.0 * used), self.effect)

    def curve_names(self) -> list[str]:
        return ["the fitted value" if at == FITTED else self.names[at] for at in self.curves]


def read_covariates(
    given: Source | None, rows: int, device: Device, strata: Vector | None = None
) -> Covariates:
    """Text and categories become dummies, or a fixed effect. The strata are one more factor."""
    factors: dict[int | None, tuple[np.ndarray, np.ndarray]] = {}
    if strata is not None:
        factors[None] = strata.groups()
    if given is not None:
        given = parse_terms(given, "covariates")
        for part in (part for part in given.parts if part.labels is not None):
            for column in part.positions().tolist():
                factors[column] = given.column(column).groups()

    effect, complete = None, np.ones(rows, bool)
    if factors:
        widest = max(factors, key=lambda column: len(factors[column][1]))
        codes, labels = factors[widest]
        if len(labels) > max(min(MOST_DUMMIES, rows // SMALL_LEVEL_ROWS), FEW_LEVELS):
            effect = FixedEffect(device.put(np.maximum(codes, 0).astype(np.int64)), len(labels))
            complete, _ = codes != MISSING_CODE, factors.pop(widest)
            if widest is not None and given is not None:
                given = given.take(np.delete(np.arange(given.shape[1]), widest))

    matrices, names = [], tuple[str, ...]()
    if given is not None and given.shape[1]:
        matrix, layout = matrix_design(given, intercept=True)
        matrices, names = [matrix], layout.names
    if None in factors:
        codes, labels = factors[None]
        complete &= codes != MISSING_CODE
        matrices += [Dummies(codes, len(labels), 1)] * (len(labels) > 1)
        names += tuple(f"strata[T.{label}]" for label in labels[1:])
    xp = device.xp
    found = Covariates(device.zeros((rows, 0), xp.float64), names, effect, complete)
    if found.terms and found.terms + 3 > rows:
        raise too_few_rows(rows, found.terms)
    if not matrices:
        return found
    columns = [matrix.read(ALL, ALL, ALL, device)[0, ...] for matrix in matrices]
    values = columns[0] if len(columns) == 1 else xp.concat(columns, axis=1)
    check_finite(values, "covariates", names.__getitem__)
    if any_true(missing := xp.isnan(values)):
        complete &= ~to_host(xp.any(missing, axis=1))
        values = xp.where(missing, 0.0, values)
    return replace(found, values=values)


def check_finite(values: Array, argument: str, name_of: Callable[[int], Any]) -> None:
    """Refuse infinity in a matrix of floats. NaN is a missing value."""
    if any_true(infinite := device_of(values).xp.isinf(values)):
        row, column = np.argwhere(to_host(infinite))[0].tolist()
        raise infinite_cell(argument, row, name_of(column))


def infinite_cell(argument: str, row: int, column: Any) -> ValueError:
    return ValueError(
        f"{argument} is infinite in row {row}, column {column!r}. Replace it with a number, or "
        "with NaN to leave it out."
    )


def too_few_rows(rows: int, terms: int) -> ValueError:
    present = f"present on {rows:,} row{'s' * (rows != 1)}"
    if terms == 0:
        return ValueError(f"y is {present}, but testing a slope takes 3.")
    return ValueError(
        f"y and the covariates are {present}, but testing a feature beside {terms:,} covariate "
        f"term{'s' * (terms != 1)} takes {terms + 3:,}. Use fewer covariates (text gives a term "
        "for each level), or drop those that are mostly missing."
    )


def _knots(values: Array, used: np.ndarray) -> Array:
    """Knots (variables, 5) at quantiles of each column's distinct values on the rows `used`."""
    device, ordered = device_of(values), sort_rows(pick(values, used).T)
    xp = device.xp
    rises = xp.astype(ordered[:, 1:] > ordered[:, :-1], xp.int32)
    rank = xp.cumulative_sum(rises, axis=1, dtype=xp.int32, include_initial=True)
    ranks = xp.astype(rank[:, -1:], xp.float64) * device.put(KNOT_QUANTILES) + 0.5
    places = xp.count_nonzero(rank[:, None, :] < xp.astype(ranks, xp.int32)[:, :, None], axis=2)
    return xp.take_along_axis(ordered, places, axis=1)


def _cubic_terms(values: Array, knots: Array) -> Array:
    """The terms (variables, 3, rows) that join a straight line to make a spline of each column.

    This is the truncated power basis of Hastie, Tibshirani and Friedman (2009, section 5.2.1). The
    spline is straight outside its first and last knots.
    """
    xp, low = namespace(values), knots[:, :1]
    width = xp.where(knots[:, -1:] > low, knots[:, -1:] - low, 1.0)
    position, knots = (values.T - low) / width, (knots[:, :-1] - low) / width
    inside = xp.minimum(position, 1.0)
    rise = xp.maximum(inside[:, None, :] - knots[:, :, None], 0.0)
    cubes = rise + 3 * (position - inside)[:, None, :]
    rise *= rise
    cubes *= rise
    cubes *= 1 / xp.where(knots < 1, 1 - knots, 1.0)[:, :, None]
    return cubes[:, :-1, :] - cubes[:, -1:, :]


def _beside(fit: LinearFit, terms: Array) -> tuple[Array, Array]:
    """An orthonormal basis of what a fit leaves of each spline's terms, and its df (splines, 1)."""
    xp, (count, size, rows) = fit.device.xp, terms.shape
    left = fit.unit_residuals(xp.reshape(terms, (count * size, rows)).T)[0]
    left = xp.reshape(left.T, terms.shape)
    gram = left @ left.mT
    ridged = inverse_cholesky(gram + RIDGE * fit.device.eye(size), diagonal(gram) > 0)
    kept = (diagonal(ridged) ** 2 < 1e-3 / RIDGE) & (diagonal(gram) > 0)
    return inverse_cholesky(gram, kept).mT @ left, count_true(kept)[:, None]


class CurveSearch:
    """The splines that a fit might gain.

    There is one for each covariate with more than two values. With several covariates, there is
    also one of the fitted value, for a y that is curved in their sum, as counts are.
    """

    def __init__(self, covariates: Covariates, fit: LinearFit, scheduler: Scheduler) -> None:
        self.covariates, self.fit = covariates, fit
        self._used, width = np.flatnonzero(to_host(fit.weights > 0)), len(covariates.names)
        has_room = len(self._used) - int(fit.rank) >= LEAST_DF + CURVE_TERMS
        self.candidates = np.zeros(0, np.int64)
        if width and has_room:
            self._knots = _knots(covariates.values[:, :width], self._used)
            low, _, middle, _, high = to_host(self._knots).T
            bends = np.flatnonzero((low < middle) & (middle < high))
            self.candidates = np.setdiff1d(bends, covariates.curves)
        several = width + (covariates.effect is not None) > 1 and not covariates.has_small_levels
        self.tries_fitted = several and has_room and FITTED not in covariates.curves
        self.log_level = math.log(LEVEL / max(len(self.candidates) + self.tries_fitted, 1))
        batches = scheduler.alone().split(len(self.candidates), 160 * len(self._used))
        self._batches = [self.candidates[some] for some in batches]
        self._held = _beside(fit, self._terms(self.candidates)) if len(batches) == 1 else None

    def _terms(self, which: np.ndarray) -> Array:
        return _cubic_terms(pick(self.covariates.values, ALL, which), pick(self._knots, which))

    def _terms_of_fitted(self, fitted: Array) -> Array:
        xp, weights = namespace(fitted), self.fit.weights
        counts = weights[:, None] > 0
        mean = (weights / xp.sum(weights)) @ xp.where(counts, fitted, 0.0)
        fitted = xp.where(counts, fitted - mean, 0.0)
        size = xp.max(xp.abs(fitted), axis=0)
        fitted /= xp.where(size > 0, size, 1.0)
        # Rows with the same covariates must tie, whatever rounding did to their fitted values.
        tied = xp.round(fitted * (math.pi * 1e8)) / (math.pi * 1e8)
        return _cubic_terms(fitted, _knots(tied, self._used))

    def explained(self, residuals: Array) -> tuple[Array, Array]:
        """The squares (candidates, m) that each spline explains, and its df (candidates, 1)."""
        xp, found = namespace(residuals), [(residuals[:0, :], residuals[:0, :1])]
        for batch in self._batches:
            basis, df = self._held or _beside(self.fit, self._terms(batch))
            effects = xp.reshape(basis, (-1, basis.shape[2])) @ residuals
            found.append((xp.sum(xp.reshape(effects**2, (*basis.shape[:2], -1)), axis=1), df))
        return tuple(map(xp.concat, zip(*found, strict=True)))

    def explained_by_fitted(self, fitted: Array, residuals: Array) -> tuple[Array, Array]:
        """The squares (1, m) that a spline of each response's fitted values explains, and df."""
        basis, df = _beside(self.fit, self._terms_of_fitted(fitted))
        effects = basis @ residuals.T[:, :, None]
        return (effects.mT @ effects)[:, 0, :].T, df.T

    def best(self, log_pvalues: Array) -> np.ndarray:
        """For each response, its most significant spline, or NaN if none passes.

        `log_pvalues` has a row for each candidate, and then one for the fitted value.
        """
        log_pvalues = to_host(log_pvalues).round(6)  # so that equivalent splines tie
        curve = np.append(self.candidates, FITTED)[log_pvalues.argmin(axis=0)]
        return np.where(log_pvalues.min(axis=0) < self.log_level, curve, np.nan)

    def add_curve(self, covariates: Covariates, curve: int, fitted: Array = None) -> Covariates:
        """The covariates with one more spline. `fitted` (rows, 1) is needed for FITTED."""
        terms = self._terms_of_fitted(fitted) if curve == FITTED else self._terms(np.array([curve]))
        joined = self.fit.device.xp.concat([covariates.values, terms[0, ...].T], axis=1)
        return replace(covariates, values=joined, curves=(*covariates.curves, curve))


def share_log_tail(share: Array, df: Array | float, df_before: float) -> Array:
    """The F test's log p-value, when `df` more terms explain this share of the squares left."""
    xp = namespace(share)
    df = df + xp.zeros_like(share)
    valid = (df > 0) & (df < df_before) & (share > 0)
    df_after = xp.where(valid, df_before - df, 1.0)
    fvalue = xp.where(valid, share / df / xp.maximum(1 - share, 1e-15) * df_after, 0.0)
    return f_tail(fvalue, xp.where(valid, df, 1.0), df_after)[1]
