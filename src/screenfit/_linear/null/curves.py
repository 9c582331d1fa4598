"""The curves that a null model may gain: splines of the covariates, and their products.

If y is a curved function of the covariates, then straight lines leave some of them in the
residuals. Every feature that follows the covariates would then seem to explain y.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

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
from ..._data import ALL, tiles
from ..linear_fit import LinearFit
from .covariates import FITTED, Covariates, Curve

LEVEL = 0.01  # the chance that a straight response gains any curve, out of all that are tried
LEAST_DF = 10  # that a curve must leave
KNOT_QUANTILES = np.array([0, 0.15, 0.5, 0.85, 1])
SPLINE_TERMS = len(KNOT_QUANTILES) - 2
MOST_REFINEMENTS = 6  # of one covariate's spline
MOST_PAIRED = 40  # products are tried among this many of the first terms
RIDGE = 1e-12  # the share of a unit column's square that stands for rounding errors


class CurveSearch:
    """The curves that a fit might gain next.

    Each covariate of more than two values may get a spline, or have its spline refined. With
    several covariates, any two may get their product. The fitted value may then get a spline too,
    for a y that is curved in their sum, as counts are.
    """

    def __init__(self, covariates: Covariates, fit: LinearFit, scheduler: Scheduler) -> None:
        self.covariates, self.fit = covariates, fit
        self._used, width = np.flatnonzero(to_host(fit.weights > 0)), len(covariates.names)
        has_room = len(self._used) - int(fit.rank) >= LEAST_DF + SPLINE_TERMS
        self.splines: list[Curve] = []
        if width and has_room:
            columns = scheduler.alone().split(width, 40 * len(self._used))
            knots = [_knots(covariates.values[:, some], self._used) for some in columns]
            self._knots = fit.device.xp.concat(knots)
            low, _, middle, _, high = to_host(self._knots).T
            bends = [(at,) for at in np.flatnonzero((low < middle) & (middle < high)).tolist()]
            self.splines = [
                one for one in bends if covariates.curves.count(one) <= MOST_REFINEMENTS
            ]
        self._paired = min(width, MOST_PAIRED) if has_room and width > 1 else 0
        several = width + (covariates.effect is not None) > 1 and not covariates.has_small_levels
        self.tries_fitted = several and has_room and FITTED not in covariates.curves
        # All the products together take one share of the level.
        shares = len(self.splines) + self.tries_fitted + bool(self._paired)
        self.log_level = math.log(LEVEL / max(shares, 1))
        batches = scheduler.alone().split(len(self.splines), 160 * len(self._used))
        self._batches = [self.splines[some] for some in batches]
        self._held = _beside(fit, self._spline_terms(self.splines)) if len(batches) == 1 else None

    def explained(self, residuals: Array) -> tuple[Array, Array]:
        """The squares (splines, m) that each of `splines` explains, and its df (splines, 1)."""
        xp, found = namespace(residuals), [(residuals[:0, :], residuals[:0, :1])]
        for batch in self._batches:
            basis, df = self._held or _beside(self.fit, self._spline_terms(batch))
            effects = xp.reshape(basis, (-1, basis.shape[2])) @ residuals
            found.append((xp.sum(xp.reshape(effects**2, (*basis.shape[:2], -1)), axis=1), df))
            del basis  # before the next is made
        return tuple(map(xp.concat, zip(*found, strict=True)))

    def explained_by_fitted(self, fitted: Array, residuals: Array) -> tuple[Array, Array]:
        """The squares (1, m) that a spline of each response's fitted values explains, and df."""
        basis, df = _beside(self.fit, self._terms_of_fitted(fitted))
        effects = basis @ residuals.T[:, :, None]
        return (effects.mT @ effects)[:, 0, :].T, df.T

    def best(
        self,
        residuals: Array,
        of_splines: Array,
        of_fitted: Array,
        log_tail: Callable[[Array, Array], Array],
    ) -> list[Curve | None]:
        """For each response, its most significant curve, or None if none passes.

        `of_splines` (splines, m) and `of_fitted` (1, m) hold the splines' log p-values.
        `log_tail(squares, df)` gives those of the products, from the squares that they explain.
        """
        log_pvalues = [to_host(of_splines), to_host(of_fitted)]
        pairs = np.transpose(np.triu_indices(self._paired, 1))
        if len(pairs):
            xp, squares = namespace(residuals), self._explained_by_products(residuals)
            squares = pick(squares, ALL, *pairs.T)
            pairs = pairs[to_host(squares).round(12).argmax(axis=1)]  # each response's best
            largest = xp.max(squares, axis=1)[None, :]
            of_product = to_host(log_tail(largest, xp.ones_like(largest)))
            log_pvalues.append(of_product + math.log(squares.shape[1]))
        rounded = np.concatenate(log_pvalues).round(6)  # so that equivalent curves tie
        others, best = [*self.splines, FITTED], rounded.argmin(axis=0)
        curves: list[Curve | None] = [None] * len(best)
        for at in np.flatnonzero(rounded.min(axis=0) < self.log_level).tolist():
            curves[at] = others[best[at]] if best[at] < len(others) else tuple(pairs[at].tolist())
        return curves

    def add_curve(self, covariates: Covariates, curve: Curve, fitted: Array = None) -> Covariates:
        """The covariates with one more curve. `fitted` (rows, 1) is needed for FITTED."""
        xp = self.fit.device.xp
        if curve == FITTED:
            terms = self._terms_of_fitted(fitted)[0, ...].T
        elif len(curve) == 1:
            terms = self._spline_terms([curve])[0, ...].T
        else:
            terms = xp.prod(pick(self._centred(ALL), ALL, np.array(curve)), axis=1, keepdims=True)
        joined = xp.concat([covariates.values, terms], axis=1)
        return replace(covariates, values=joined, curves=(*covariates.curves, curve))

    def _spline_terms(self, splines: list[Curve]) -> Array:
        """The terms (splines, 3, rows) that each covariate would gain next."""
        columns = np.ravel(splines)
        values = pick(self.covariates.values, ALL, columns)
        terms = _cubic_terms(values, pick(self._knots, columns))
        for at, curve in enumerate(splines):
            if earlier := self.covariates.curves.count(curve):
                terms[at, ...] = _rank_terms(values[:, at], self._used, earlier)
        return terms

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

    @cached_property
    def _centre_and_unit(self) -> tuple[Array, Array]:
        weights, knots = self.fit.weights, self._knots[: self._paired, :]
        xp, widths = namespace(knots), knots[:, -1] - knots[:, 0]
        mean = (weights / xp.sum(weights)) @ self.covariates.values[:, : self._paired]
        return mean, xp.where(widths > 0, widths, xp.inf)

    def _centred(self, rows: slice) -> Array:
        """The terms that may be paired, about their means and in units of their ranges."""
        mean, unit = self._centre_and_unit
        return (self.covariates.values[rows, : self._paired] - mean) / unit

    def _explained_by_products(self, residuals: Array) -> Array:
        """At least how many squares (m, terms, terms) the product of each two terms explains.

        The bound passes over the fit's projection of the products, which would take far longer.
        About their means, most products have little to project.
        """
        device, (rows, count) = self.fit.device, residuals.shape
        xp, scores, sizes = device.xp, 0.0, 0.0
        for some in tiles(rows, min(count, self._paired) * self._paired, device, least=256):
            roots = xp.sqrt(self.fit.weights[some, None])
            terms = xp.where(roots > 0, self._centred(some), 0.0)
            weighted = residuals[some, :] * roots
            if count > self._paired:  # the two narrower factors are multiplied out first
                scores += weighted.T @ _row_products(terms, terms)
            else:
                scores += _row_products(weighted, terms).T @ terms
            squares = terms * terms * roots
            sizes += squares.T @ squares
        scores = xp.reshape(scores, (count, self._paired, self._paired))
        return scores * scores / (sizes + RIDGE)


def _row_products(left: Array, right: Array) -> Array:
    """The product of each column of `left` with each column of `right`, side by side."""
    return namespace(left).reshape(left[:, :, None] * right[:, None, :], (left.shape[0], -1))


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
    device, low, (rows, count) = device_of(values), knots[:, :1], values.shape
    xp, terms = device.xp, device.empty((count, SPLINE_TERMS, rows), device.xp.float64)
    width = xp.where(knots[:, -1:] > low, knots[:, -1:] - low, 1.0)
    knots = ((knots[:, :-1] - low) / width)[:, :, None]
    for some in tiles(rows, count * SPLINE_TERMS, device, least=1024):
        position = ((values[some, :].T - low) / width)[:, None, :]
        inside = xp.minimum(position, 1.0)
        rise = xp.maximum(inside - knots, 0.0)
        cubes = (rise + 3 * (position - inside)) * rise * rise
        cubes *= 1 / xp.where(knots < 1, 1 - knots, 1.0)
        terms[:, :, some] = cubes[:, :-1, :] - cubes[:, -1:, :]
    return terms


def _rank_terms(values: Array, used: np.ndarray, refinement: int) -> Array:
    """The terms (3, rows) of a spline's refinement, which is numbered from 1.

    Five knots cannot follow a cycle, or the log of a very skewed covariate. So each refinement
    adds the next three Chebyshev polynomials of the ranks, which are finest near the ends.
    """
    device = device_of(values)
    xp, ordered = device.xp, device.xp.sort(pick(values, used), stable=False)
    ranks = sum(xp.searchsorted(ordered, values, side=side) for side in ("left", "right"))
    degrees = np.arange(1.0, SPLINE_TERMS + 1) + SPLINE_TERMS * (refinement - 1)
    angles = xp.acos(xp.astype(ranks, xp.float64) / len(used) - 1)
    return xp.cos(device.put(degrees[:, None]) * angles)


def _beside(fit: LinearFit, terms: Array) -> tuple[Array, Array]:
    """An orthonormal basis of what a fit leaves of each spline's terms, and its df (splines, 1)."""
    xp, (count, size, rows) = fit.device.xp, terms.shape
    left = fit.unit_residuals(xp.reshape(terms, (count * size, rows)).T)[0]
    left = xp.reshape(left.T, terms.shape)
    gram = left @ left.mT
    ridged = inverse_cholesky(gram + RIDGE * fit.device.eye(size), diagonal(gram) > 0)
    kept = (diagonal(ridged) ** 2 < 1e-3 / RIDGE) & (diagonal(gram) > 0)
    return inverse_cholesky(gram, kept).mT @ left, count_true(kept)[:, None]


def share_log_tail(share: Array, df: Array | float, df_before: float) -> Array:
    """The F test's log p-value, when `df` more terms explain this share of the squares left."""
    xp = namespace(share)
    df = df + xp.zeros_like(share)
    valid = (df > 0) & (df < df_before) & (share > 0)
    df_after = xp.where(valid, df_before - df, 1.0)
    fvalue = xp.where(valid, share / df / xp.maximum(1 - share, 1e-15) * df_after, 0.0)
    return f_tail(fvalue, xp.where(valid, df, 1.0), df_after)[1]
