"""The curves that a null model may gain: splines, steps, products and slopes by level.

If y is a curved function of the covariates, then straight lines leave some of them in the
residuals. Every feature that follows the covariates would then seem to explain y.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ..._backend import (
    Array,
    namespace,
    pick,
    to_host,
)
from ..._blocks import Scheduler
from ..._data import ALL
from ..fixed_effect import FixedEffect
from ..linear_fit import LinearFit
from .covariates import FITTED, PRODUCT, SLOPES, SPLINE, STEP, Covariates, Curve
from .explained import product_squares, slope_squares, spline_bases, spline_squares, step_squares
from .splines import SPLINE_TERMS, cubic_terms, rank_terms, spline_knots

LEVEL = 0.01  # the chance that a straight response gains any curve, out of all that are tried
FURTHER_LEVEL = 0.05  # once it has one, a curve too many costs far less than one too few
LEAST_DF = 10  # that a curve must leave
MOST_REFINEMENTS = 6  # of one covariate's spline
MOST_DETAILS = 30  # steps, and curves that are made of other curves
FITTED_LEAD = 3  # the multiple of another curve's log p-value that the fitted value's must reach
STEP_TRIES = 100  # the best of all cuts is about as large as the best of so many independent tests
# Products and slopes are tried for so many of the first terms, and of the latest curves' terms.
MOST_PAIRED, MOST_PAIRED_CURVES = 40, 20

# Gives the log p-values of curves, from the share of the squares that they explain and their df.
LogTail = Callable[[Array, Array], Array]


class _Trial(NamedTuple):
    """Some curves of one kind, each tried on every response."""

    squares: Array  # (curves, m): the share of the residuals' squares that each explains
    df: Array | float  # broadcasts to that shape
    curve: Callable[[int, int], Curve]  # names the one in a row and column of `squares`
    tries: int = 1  # the number of tests of which each is the best


class CurveSearch:
    """The curves that a fit might gain next.

    Each covariate of more than two values may get a spline. Once it has one, that may be refined or
    gain a step. Any two terms may get their product, and any term a slope for each level of the
    largest factor. The fitted value may get a spline too, for a y that is curved in the sum of
    several covariates, as counts are.
    """

    def __init__(
        self, covariates: Covariates, used: np.ndarray, fit: LinearFit, scheduler: Scheduler
    ) -> None:
        """`fit` is that of the covariates on the rows `used`, with any weights."""
        self.covariates, self.used, self.fit = covariates, used, fit
        self.scheduler = scheduler.alone()
        self._rows, width = np.flatnonzero(to_host(fit.weights > 0)), len(covariates.names)
        spare = len(self._rows) - int(fit.rank) - LEAST_DF if width else 0
        self._splines, self._stepped, self._paired = list[Curve](), list[int](), np.arange(0)
        if spare >= SPLINE_TERMS:
            self._list_curves(width)
        several = width + (covariates.effect is not None) > 1 and not covariates.has_small_levels
        self.tries_fitted = several and spare >= SPLINE_TERMS and FITTED not in covariates.curves
        self._levels = None
        if (factor := covariates.factor) is not None and spare >= factor.levels.count:
            self._levels = covariates.effect or factor.levels
        # All the products together take one share of the level, as do all the slopes.
        shares = len(self._splines) + len(self._stepped) + self.tries_fitted
        shares += (len(self._paired) > 1) + (self._levels is not None)
        self.log_shares = math.log(max(shares, 1))
        self.log_level = math.log(FURTHER_LEVEL if covariates.curves else LEVEL)
        batches = self.scheduler.split(len(self._splines), 160 * len(self._rows))
        self._batches = [self._splines[some] for some in batches]
        self._held = None
        if len(batches) == 1:
            self._held = spline_bases(fit, self._spline_terms(self._splines))

    def of(self, covariates: Covariates) -> "CurveSearch":
        """The search for least squares on other covariates, and the same rows."""
        return CurveSearch(covariates, self.used, covariates.fit(self.used), self.scheduler)

    def _list_curves(self, width: int) -> None:
        values, curves = self.covariates.values, self.covariates.curves
        columns = self.scheduler.split(width, 40 * len(self._rows))
        knots = [spline_knots(values[:, some], self._rows) for some in columns]
        self._knots = self.fit.device.xp.concat(knots)
        low, _, middle, _, high = to_host(self._knots).T
        bends = np.flatnonzero((low < middle) & (middle < high)).tolist()
        counts = {at: curves.count(Curve(SPLINE, (at,))) for at in bends}
        self._splines = [Curve(SPLINE, (at,)) for at in bends if counts[at] <= MOST_REFINEMENTS]
        self._paired = np.arange(min(width, MOST_PAIRED))
        details = sum(one.kind == STEP or max(one.columns, default=0) >= width for one in curves)
        if details < MOST_DETAILS:
            self._stepped = [at for at in bends if counts[at]]
            latest = np.arange(width, values.shape[1])[-MOST_PAIRED_CURVES:]
            self._paired = np.r_[self._paired, latest]
        self._sloped = [at for at in self._paired.tolist() if Curve(SLOPES, (at,)) not in curves]

    def best(self, residuals: Array, log_tail: LogTail) -> tuple[np.ndarray, np.ndarray]:
        """Each response's most significant curve and its log p-value, or None and `log_level`.

        The residuals (rows, m) have length 1. The p-values allow for the number of curves tried.
        """
        xp, count = namespace(residuals), residuals.shape[1]
        curves, least = np.full(count, None), np.full(count, self.log_level)
        for squares, df, curve, tries in self._trials(residuals):
            log_pvalue = to_host(log_tail(squares, df + xp.zeros_like(squares)))
            # Rounding makes equivalent curves tie.
            log_pvalue = (log_pvalue + math.log(tries) + self.log_shares).round(6)
            for at in np.flatnonzero(log_pvalue.min(axis=0) < least).tolist():
                row = int(log_pvalue[:, at].argmin())
                curves[at], least[at] = curve(row, at), log_pvalue[row, at]
        return curves, least

    def prefers_fitted(
        self, fitted: Array, residuals: Array, log_tail: LogTail, of_best: np.ndarray
    ) -> np.ndarray:
        """Whether a spline of each response's fitted values (rows, m) is to be its next curve.

        `of_best` holds the log p-values from `best`. This spline can mimic another curve roughly,
        and would then stand in the way of the right one. So it must beat that curve by far.
        """
        basis, df = spline_bases(self.fit, self._terms_of_fitted(fitted))
        effects = basis @ residuals.T[:, :, None]
        log_pvalue = to_host(log_tail((effects.mT @ effects)[:, 0, :].T, df.T))[0]
        bar = np.where(of_best < self.log_level, FITTED_LEAD * of_best, of_best)
        return np.asarray(log_pvalue + self.log_shares < bar)

    def add_curve(self, curve: Curve, fitted: Array = None) -> Covariates:
        """The covariates with one more curve. `fitted` (rows, 1) is needed for FITTED."""
        xp, columns = self.fit.device.xp, np.array(curve.columns)
        covariates = replace(self.covariates, curves=(*self.covariates.curves, curve))
        if curve.kind == SLOPES:
            assert self._levels is not None
            levels, terms = self._levels, self._centred(columns)
            if covariates.effect is not None:
                slopes = (*levels.slopes, terms[:, 0])
                return replace(covariates, effect=replace(levels, slopes=slopes))
            others = self.fit.device.arange(levels.count)[1:]
            terms = xp.where(levels.codes[:, None] == others, terms, 0.0)
        elif curve.kind == PRODUCT:
            terms = xp.prod(self._centred(columns), axis=1, keepdims=True)
        elif curve.kind == STEP:
            terms = xp.astype(pick(covariates.values, ALL, columns) > curve.cut, xp.float64)
        else:
            # The terms are made orthogonal, so that their products too have little to project.
            new = self._terms_of_fitted(fitted) if curve == FITTED else self._spline_terms([curve])
            joined = xp.concat([covariates.values, new[0, ...].T], axis=1)
            basis = replace(covariates, values=joined, effect=None).fit(self.used).basis
            terms = basis[:, -SPLINE_TERMS:] * math.sqrt(len(self._rows))
        return replace(covariates, values=xp.concat([covariates.values, terms], axis=1))

    def _trials(self, residuals: Array) -> Iterator[_Trial]:
        """Of curves that explain as much, the earliest is taken."""
        yield from (self._try_splines(batch, residuals) for batch in self._batches)
        if len(self._paired) > 1:
            yield self._try_products(residuals)
        yield from (self._try_steps(column, residuals) for column in self._stepped)
        if self._levels is not None:
            size = 64 * len(self._rows) + 16 * self._levels.count * residuals.shape[1]
            for some in self.scheduler.split(len(self._sloped), size):
                yield self._try_slopes(self._levels, self._sloped[some], residuals)

    def _try_splines(self, splines: list[Curve], residuals: Array) -> _Trial:
        bases, df = self._held or spline_bases(self.fit, self._spline_terms(splines))
        return _Trial(spline_squares(bases, residuals), df, lambda row, _: splines[row])

    def _try_products(self, residuals: Array) -> _Trial:
        paired, terms_on = self._paired, partial(self._centred, self._paired)
        squares = product_squares(self.fit, terms_on, len(paired), residuals)
        pairs = paired[np.transpose(np.triu_indices(len(paired), 1))]
        best = pairs[to_host(squares).round(12).argmax(axis=1)].tolist()
        largest = namespace(squares).max(squares, axis=1)[None, :]
        return _Trial(largest, 1.0, lambda _, at: Curve(PRODUCT, tuple(best[at])), len(pairs))

    def _try_steps(self, column: int, residuals: Array) -> _Trial:
        values = self.covariates.values[:, column]
        squares, cuts = step_squares(self.fit, values, self._rows, residuals)
        steps = [Curve(STEP, (column,), cut) for cut in to_host(cuts).tolist()]
        return _Trial(squares[None, :], 1.0, lambda _, at: steps[at], STEP_TRIES)

    def _try_slopes(self, levels: FixedEffect, columns: list[int], residuals: Array) -> _Trial:
        squares, df = slope_squares(self.fit, levels, self._centred(np.array(columns)), residuals)
        return _Trial(squares, df, lambda row, _: Curve(SLOPES, (columns[row],)), len(self._sloped))

    def _spline_terms(self, splines: list[Curve]) -> Array:
        """The terms (splines, 3, rows) that each covariate would gain next."""
        columns = np.ravel([curve.columns for curve in splines])
        values = pick(self.covariates.values, ALL, columns)
        terms = cubic_terms(values, pick(self._knots, columns))
        for at, curve in enumerate(splines):
            if earlier := self.covariates.curves.count(curve):
                terms[at, ...] = rank_terms(values[:, at], self._rows, earlier)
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
        return cubic_terms(fitted, spline_knots(tied, self._rows))

    @cached_property
    def _centres_and_units(self) -> Array:
        """Each column's mean and range. The terms of curves are made with a range of about 1."""
        xp, weights = self.fit.device.xp, self.fit.weights
        means = (weights / xp.sum(weights)) @ self.covariates.values
        ranges = self._knots[:, -1] - self._knots[:, 0]
        units = [xp.where(ranges > 0, ranges, xp.inf), xp.ones_like(means[ranges.shape[0] :])]
        return xp.stack([means, xp.concat(units)])

    def _centred(self, columns: np.ndarray, rows: slice = ALL) -> Array:
        """Some columns about their means, and in units of their ranges."""
        found = pick(self._centres_and_units, ALL, columns)
        return (pick(self.covariates.values, rows, columns) - found[0, :]) / found[1, :]


def by_curve(curves: np.ndarray) -> dict[Curve | None, np.ndarray]:
    """The positions of the responses that need each curve, and under None those that need none."""
    members = defaultdict(list)
    for at, curve in enumerate(curves):
        members[curve].append(at)
    return {curve: np.array(some) for curve, some in members.items()}
