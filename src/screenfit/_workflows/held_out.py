"""Tests each selected feature beside the others, on the rows that selection did not see."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._backend import CPU, chi2_log_tail, f_tail
from .._blocks import Scheduler
from .._linear import (
    COVARIANCES,
    Covariance,
    Estimates,
    FitOptions,
    fit_logistic,
    fit_logit,
    fit_problem,
    plain_problem,
    probabilities,
    wald,
)
from .._stats import BernoulliSums, two_sided_log_tail
from .terms import Terms

GUARDED = COVARIANCES["guarded"]


class FeatureTests(NamedTuple):
    """One entry for each selected feature, NaN if it could not be tested."""

    log_pvalue: np.ndarray
    coef: np.ndarray  # NaN too for a feature of several columns, like the rest
    stderr: np.ndarray
    df: np.ndarray  # of the t distribution that gives its interval


@dataclass(frozen=True)
class HeldOut:
    """The fitting rows of one split, on the host."""

    y: np.ndarray
    clusters: np.ndarray | None
    covariance: Covariance | None  # None for a logistic model

    def test(self, controls: np.ndarray, columns: np.ndarray, terms: Terms) -> FeatureTests:
        """Whether each feature's columns add to the controls and the other features' columns."""
        if not len(terms.feature):
            return FeatureTests(*np.zeros((4, 0)))
        _, starts, widths = np.unique(terms.feature, return_index=True, return_counts=True)
        steps, design = np.arange(widths.max()), np.c_[controls, columns]
        sets = np.where(
            steps < widths[:, None], 1 + controls.shape[1] + starts[:, None] + steps, -1
        )
        if self.covariance is not None:
            options = FitOptions(self.covariance, device=CPU, n_jobs=1, progress=False)
            problem = plain_problem(design, self.y, options, clusters=self.clusters)
            estimates = fit_problem(problem, full=True)
            log_pvalue = _f_tests(estimates, sets, terms.df[starts])
            stderr, df = estimates.response.stderr[0, 0], estimates.design.df_test[0, 0]
        else:
            log_pvalue, estimates, stderr, df = self._logistic(design, sets, terms.df[starts])
        single = np.where(widths == 1, 1.0, np.nan)
        coef = estimates.response.coef[0, 0, sets[:, 0]]
        return FeatureTests(log_pvalue, coef * single, stderr[sets[:, 0]] * single, df * single)

    def _logistic(
        self, design: np.ndarray, sets: np.ndarray, robust_df: np.ndarray
    ) -> tuple[np.ndarray, Estimates, np.ndarray, float]:
        """Score tests. With clusters, the fit's weighted regression must pass guarded tests too."""
        covariance = COVARIANCES["classical"] if self.clusters is None else GUARDED
        options = FitOptions(covariance, device=CPU, n_jobs=1, progress=False)
        fit = fit_logit(plain_problem(design, self.y, options, clusters=self.clusters))
        centred = design - design.mean(axis=0)
        scaled = np.c_[np.ones(len(design)), centred / np.abs(centred).max(axis=0)]
        scaled = np.where(fit.estimates.design.kept[0, 0], scaled, 0.0)
        batches = Scheduler(CPU, 1).split(len(sets), 32 * scaled.size)
        tests = [_score_tests(scaled, self.y, sets[some], fit.deviance) for some in batches]
        log_pvalue, df = np.concatenate(tests), math.inf
        if self.clusters is not None:
            log_pvalue = np.maximum(log_pvalue, _f_tests(fit.estimates, sets, robust_df))
            df = fit.estimates.design.df_test[0, 0]
        return log_pvalue, fit.estimates, fit.stderr, df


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


def _score_tests(
    design: np.ndarray, y: np.ndarray, sets: np.ndarray, deviance: float
) -> np.ndarray:
    """The log p-values of sets of columns, each under the logistic model of all the other columns.

    One column is tested as in `scan`. Several must pass both the score test and the likelihood
    ratio against the whole model's `deviance`, which err in different cases.
    """
    tested = np.where(sets[:, :, None] >= 0, design.T[sets], 0.0)
    others = (sets[:, :, None] != np.arange(design.shape[1])).all(axis=1)
    reduced = design * others[:, None, :]
    null = fit_logistic(reduced, y, np.True_, 0.0, tolerance=1e-9)
    means, weights = probabilities(null.log_odds)
    basis = reduced @ null.factor
    left = tested - ((tested * weights[:, None, :]) @ basis) @ basis.mT
    room = np.maximum(1 - weights * np.vecdot(basis, basis), 1e-6)
    score, variance = (
        left @ (y - means)[:, :, None],
        (left * (weights / room)[:, None, :]) @ left.mT,
    )
    values, vectors = np.linalg.eigh(np.nan_to_num(variance))
    varies = values > 1e-6
    statistic = np.sum(np.where(varies, (vectors.mT @ score)[:, :, 0] ** 2 / values, 0.0), axis=1)
    df, z = varies.sum(axis=1).astype(float), np.sqrt(statistic)
    unit = left[:, 0] / np.sqrt(np.vecdot(left[:, 0] ** 2, weights))[:, None]
    is_single = (sets[:, 1:] < 0).all(axis=1) & (df > 0)
    sums = BernoulliSums(unit, means, np.zeros(len(z)))
    log_pvalue = two_sided_log_tail(sums, np.where(is_single, z, np.nan), z * np.nan)
    statistic = np.where(is_single, statistic, np.minimum(statistic, null.deviance - deviance))
    log_pvalue = np.where(
        np.isnan(log_pvalue), chi2_log_tail(statistic, np.maximum(df, 1)), log_pvalue
    )
    return np.where(df > 0, log_pvalue, np.nan)
