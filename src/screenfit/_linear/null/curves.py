"""Natural splines, and the test of whether one would improve a fit.

If y is a curved function of a covariate, then a straight line leaves some of that covariate in the
residuals. Every feature that follows the covariate would then seem to explain y.
"""

import math
from dataclasses import replace

import numpy as np

from ..._backend import (
    Array,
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
from ..._data import ALL
from ..linear_fit import LinearFit
from .covariates import FITTED, Covariates

LEVEL = 0.01  # the chance that a straight response gains any curve, out of all that are tried
LEAST_DF = 10  # that a curve must leave
KNOT_QUANTILES = np.array([0, 0.15, 0.5, 0.85, 1])
CURVE_TERMS = len(KNOT_QUANTILES) - 2
RIDGE = 1e-12  # the share of a unit column's square that stands for rounding errors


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
