"""Tests the selected features on the rows that selection did not see, and combines the splits.

When many features follow a hidden factor, such as ancestry or a batch, a selected one can stand in
for causes that were not selected. So the tests control for principal components of the features.
Those come from X alone, and all splits share them.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._backend import CPU, chi2_log_tail, f_tail, slices
from .._blocks import Scheduler
from .._data import Layout, Source
from .._linear import (
    CLASSICAL,
    COVARIANCES,
    Covariance,
    Estimates,
    FitOptions,
    LinearFit,
    Problem,
    fit_logit,
    fit_problem,
    plain_problem,
    probabilities,
    wald,
)
from .._stats import adjust, bernoulli_sums, normal_log_tail, two_sided_log_tail
from .selection import GrowingFit, Selection
from .study import mean_filled, standardised
from .terms import Coding, Filling, column_reader

MOST_COMPONENTS, SAMPLED_COLUMNS, SAMPLED_ROWS, LEAST_COLUMNS = 5, 384, 2048, 24
MOST_KURTOSIS = 50.0  # a rarer feature would make a component out of a few rows
# A component must stand this far above noise, and above the eigenvalue of this rank. The second
# rule passes over many small groups of neighbours, each of which is above the noise.
ABOVE_NOISE, ABOVE_OTHERS, OTHERS_RANK = 1.15, 2.0, 12
READ_CELLS = 1 << 21
LEAST_QUANTILE = 0.05
GUARDED = COVARIANCES["guarded"]


class Components(NamedTuple):
    scores: np.ndarray  # (usable rows, components)
    loadings: dict[int, np.ndarray]  # of each sampled column of X, once it is standardised

    @classmethod
    def of(cls, source: Source, is_text: np.ndarray, usable: np.ndarray) -> "Components":
        """From evenly spaced columns that are not text, and evenly spaced usable rows."""
        nothing, numbers = cls(np.zeros((len(usable), 0)), {}), np.flatnonzero(~is_text)
        if min(len(numbers), len(usable)) < LEAST_COLUMNS:
            return nothing
        positions, rows = _spaced(numbers, SAMPLED_COLUMNS), _spaced(usable, SAMPLED_ROWS)
        read, step = column_reader(source, positions), max(READ_CELLS // source.shape[0], 1)
        batches = slices(0, len(positions), step)
        sample = standardised(np.vstack([read(positions[some]).take(rows, 1) for some in batches]))
        kurtosis = len(rows) * np.vecdot(squares := sample * sample, squares)
        varies = (kurtosis > 0) & (kurtosis < MOST_KURTOSIS)
        if len(sample := sample[varies]) < LEAST_COLUMNS:
            return nothing
        gram = sample @ sample.T if len(sample) < len(rows) else sample.T @ sample  # the smaller
        values = np.linalg.eigvalsh(gram)[::-1]
        noise = (1 + math.sqrt(len(sample) / len(rows))) ** 2  # the Marchenko-Pastur law's edge
        least = max(ABOVE_NOISE * noise, ABOVE_OTHERS * values[OTHERS_RANK])
        if not (count := int(np.count_nonzero(values[:MOST_COMPONENTS] > least))):
            return nothing
        loadings = np.zeros((len(positions), count))
        loadings[varies] = np.linalg.eigh(sample @ sample.T)[1][:, -count:]
        scores = np.zeros((len(usable), count))
        for some in batches:
            scores += standardised(read(positions[some]).take(usable, 1)).T @ loadings[some]
        return cls(scores, dict(zip(positions.tolist(), loadings, strict=True)))


def _spaced(values: np.ndarray, most: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(most, len(values))).round().astype(int)]


class FeatureTest(NamedTuple):
    """Of one selected feature. What could not be tested is NaN."""

    coding: Coding
    log_pvalue: float
    log_adjusted: float  # by Holm's method, and 0 if there was no test
    coef: float  # NaN for a feature of several columns, like the rest
    stderr: float
    df: float  # of the t distribution that gives its interval


class HeldOut:
    """The fitting rows of one split, with their missing values filled."""

    def __init__(self, selection: Selection, covariance: Covariance | None) -> None:
        """Without a `covariance` the model is logistic."""
        self.selection, self.covariance, study = selection, covariance, selection.study
        self.rows, self.y = selection.split.fitting, study.y[selection.split.fitting.positions]
        columns = [one.columns(selection.values[one.position]).T for one in selection.codings]
        design = np.hstack([study.covariates, *columns])
        self.filling = Filling.of(design[study.usable])
        self.design = self.filling.fill(design[self.rows.positions])
        edges = np.cumsum([study.covariates.shape[1], *(one.width for one in selection.codings)])
        self.covariates, *self.columns = np.split(self.design, edges[:-1], axis=1)

    @cached_property
    def controls(self) -> np.ndarray:
        """The covariates, with any curves of them that y needs on these rows."""
        if not self.covariates.shape[1]:
            return self.covariates
        return self.selection.study.null_model(self.rows).covariates.values[self.rows.positions]

    def test_all(self, components: Components) -> list[FeatureTest]:
        """Each feature beside the others, the covariates, their curves and the components."""
        selection, study = self.selection, self.selection.study
        if not selection.codings:
            return []
        scores = components.scores
        for at in selection.values.keys() & components.loadings:  # none may control for itself
            own = standardised(selection.values[at][study.usable])
            scores = scores - np.outer(own, components.loadings[at])
        scores = scores[np.searchsorted(study.usable, self.rows.positions)]
        return self._test(np.c_[self.controls, scores], self.columns, selection.codings)

    def test_alone(self) -> list[FeatureTest]:
        """Each feature beside the covariates and their curves only."""
        pairs = zip(self.columns, self.selection.codings, strict=True)
        return [self._test(self.controls, [columns], [coding])[0] for columns, coding in pairs]

    def problem(
        self, design: np.ndarray, scheduler: Scheduler, layout: Layout | None = None
    ) -> Problem:
        """A logistic model has classical errors, or with clusters the guarded ones."""
        covariance = self.covariance or (CLASSICAL if self.rows.clusters is None else GUARDED)
        options = FitOptions(covariance, device=scheduler.device, n_jobs=scheduler.workers)
        options = replace(options, progress=scheduler.progress)
        return plain_problem(design, self.y, options, clusters=self.rows.clusters, layout=layout)

    def _test(
        self, controls: np.ndarray, columns: list[np.ndarray], codings: list[Coding]
    ) -> list[FeatureTest]:
        design, widths = np.hstack([controls, *columns]), np.array([one.width for one in codings])
        starts, steps = controls.shape[1] + np.cumsum(widths) - widths, np.arange(widths.max())
        sets = np.where(steps < widths[:, None], 1 + starts[:, None] + steps, -1)
        problem, found = self.problem(design, Scheduler(CPU, 1, progress=False)), list[Any]()
        if self.covariance is None:
            estimates, stderr = (fit := fit_logit(problem)).estimates, fit.stderr
            found += self._score_tests(design * estimates.design.kept[0, 0, 1:], codings, starts)
        else:
            estimates = fit_problem(problem, full=True)
            stderr = estimates.response.stderr[0, 0]
        df = math.inf
        if self.covariance is not None or self.rows.clusters is not None:
            robust_df = np.array(list(map(self._robust_df, columns, codings)))
            found.append(_f_tests(estimates, sets, robust_df))
            df = estimates.design.df_test[0, 0]
        log_pvalue, single = np.max(found, axis=0), np.where(widths == 1, 1.0, np.nan)
        adjusted = np.fmin(adjust(log_pvalue, "holm", logs=True), 0.0)
        coef, stderr = estimates.response.coef[0, 0, 1 + starts], stderr[1 + starts]
        fitted = coef * single, stderr * single, df * single
        return list(map(FeatureTest, codings, log_pvalue, adjusted, *fitted))

    def _score_tests(
        self, design: np.ndarray, codings: list[Coding], starts: np.ndarray
    ) -> list[list[float]]:
        """One or two lists of log p-values for the features, whose columns begin at `starts`.

        A feature may be missing more often in one class, so it is tested on its own rows. The
        filled values of the others then still mark that class, and regression has put a trace of
        the tested feature into them. So it must also pass with the others filled by their means.
        """
        values, widths = self.selection.values, [one.width for one in codings]
        present = ~np.isnan([values[one.position][self.rows.positions] for one in codings])
        first, designs = starts[0], [design]
        if len(codings) > 1 and not present.all():
            features = np.where(present.repeat(widths, axis=0), design.T[first:], np.nan)
            designs.append(np.c_[design[:, :first], mean_filled(features).T])
        tested = map(np.arange, starts, starts + widths)
        pairs = list(zip(present, tested, strict=True))
        return [[_score_test(one[own], self.y[own], at) for own, at in pairs] for one in designs]

    def _robust_df(self, columns: np.ndarray, coding: Coding) -> float:
        """Of a feature's robust covariance, which rests on few rows if the feature is rare."""
        leverage, count = LinearFit(columns).leverage - 1 / len(columns), coding.width
        return count * (count + 1) / (2 * leverage @ leverage * self.rows.repeats(coding.between))


def _f_tests(estimates: Estimates, sets: np.ndarray, robust_df: np.ndarray) -> np.ndarray:
    """The log p-values of the F tests that each set of coefficients is 0."""
    tests = wald(estimates, sets)
    log_pvalue = tests.tails()[1][0, 0]
    if estimates.covariance is not GUARDED:
        return log_pvalue
    # Welch's allowance, in Hotelling's form, for a variance that rests on few rows. It stands in
    # for what HC3 adds to the variance for the model's size, so that is undone.
    count, design = tests.df_num[0, 0], estimates.design
    df = robust_df - count + 1
    statistic = tests.robust[0, 0] * (design.n_obs / design.df_resid())[0, 0] * df / robust_df
    valid = np.isfinite(statistic) & (df >= count) & (count > 0)
    welch = f_tail(*(np.where(valid, one, 1.0) for one in (statistic, count, df)))[1]
    return np.where(valid, np.maximum(log_pvalue, welch), np.nan)


def _score_test(design: np.ndarray, y: np.ndarray, tested: np.ndarray) -> float:
    """The log p-value of some columns, under the logistic model of all the other columns.

    One column is tested as in `scan`. Several must pass both the score test and the likelihood
    ratio, which err in different cases.
    """
    null = GrowingFit.of(y, True, np.delete(design, tested, axis=1), tolerance=1e-9)
    left, weights = standardised(design.T[tested]) * math.sqrt(len(y)), null.weights
    left -= ((left * weights) @ null.basis) @ null.basis.T
    room = np.maximum(1 - weights * np.vecdot(null.basis, null.basis), 1e-6)
    values, vectors = np.linalg.eigh(np.nan_to_num((left * (weights / room)) @ left.T))
    if not (df := np.count_nonzero(varies := values > 1e-6)):
        return math.nan
    scores = null.residuals @ left.T @ vectors
    statistic = np.sum(scores[varies] ** 2 / values[varies], keepdims=True)
    if len(tested) > 1:
        whole = null.grown(standardised(design.T[tested]))
        statistic = np.minimum(statistic, null.deviance - whole.deviance)
        return chi2_log_tail(statistic, np.array([float(df)]))[0]
    unit, means = left / math.sqrt(left[0] ** 2 @ weights), probabilities(null.log_odds)[0]
    sums, z = bernoulli_sums(unit, means[None], np.zeros(1)), np.sqrt(statistic)
    return two_sided_log_tail(sums, z, normal_log_tail(z))[0]


class Combined(NamedTuple):
    """What the splits found of a feature that some of them selected."""

    log_pvalue: float
    frequency: float
    coef: float  # these three are medians over the splits that have them
    stderr: float
    df: float

    @classmethod
    def of(cls, tests: Sequence[FeatureTest], splits: int) -> "Combined":
        """Meinshausen, Meier and Buehlmann's rule (2009): the best of all quantiles from 5% up.

        The k-th smallest adjusted p-value among B splits is multiplied by B / k, and the least of
        these by 1 - ln 0.05, which pays for the search.
        """
        search = 1 - math.log(LEAST_QUANTILE) if splits > 1 else 1.0
        k, rising = np.arange(1, len(tests) + 1), np.sort([one.log_adjusted for one in tests])
        scaled = (rising + np.log(search * splits / k))[k >= LEAST_QUANTILE * splits - 1e-9]
        fields = np.array([(one.coef, one.stderr, one.df) for one in tests]).T
        medians = (statistics.median(one[one == one].tolist() or [math.nan]) for one in fields)
        return cls(float(scaled.min(initial=0.0)), len(tests) / splits, *medians)
