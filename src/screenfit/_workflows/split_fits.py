"""Fits on the rows held out, as stacks, and the test of each feature's columns as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._backend import (
    Array,
    f_tail,
    inverse_cholesky,
    matmul,
    namespace,
    pick,
    row_dots,
    to_host,
)
from .._blocks import Scheduler
from .._data import ALL, Layout, Matrix, Numbers, Part
from .._linear import COVARIANCES, Estimates, FitOptions, Problem, fit_problem, plain_problem
from .choice import Choice

CELL_BYTES = 24  # of work space, for each cell of a stack of designs
SQUARE_BYTES = 80  # and for each cell of a terms x terms matrix
STACK_BYTES = 16 << 20
HELD_BYTES = 48 << 20
ROUNDING = 1e-20  # of the variance of y: a residual variance below this is rounding error


class SplitTests(NamedTuple):
    """One entry for each selected feature, NaN if it could not be tested."""

    log_pvalue: np.ndarray
    coef: np.ndarray  # NaN too for a feature of several columns


class Runs(NamedTuple):
    """For each feature to test, where its coefficients are in a stack of fits."""

    fits: np.ndarray
    starts: np.ndarray
    widths: np.ndarray
    robust_df: np.ndarray


@dataclass(frozen=True)
class Fitter:
    y: np.ndarray
    cov: str
    scheduler: Scheduler
    n_jobs: int | None

    def problem(self, choice: Choice, layout: Layout | None = None) -> Problem:
        """One split's fit. Its design is made once if it is small, and else for each pass."""
        design, device = choice.design, self.scheduler.device
        x: Matrix = design
        if 0 < 8 * design.shape[0] * design.shape[1] <= HELD_BYTES:
            x = Numbers(Part(design.read(ALL, ALL, ALL, device)[0, ...]))
        return self._problem(x, self.y[choice.split.fitting], choice.units.codes, layout)

    def test(
        self, problem: Problem, choices: Sequence[Choice]
    ) -> tuple[Estimates, list[SplitTests]]:
        estimates = fit_problem(problem, full=True)
        widths = [one.design.widths() for one in choices]
        fits = np.repeat(np.arange(len(choices)), [*map(len, widths)])
        first = 1 + choices[0].design.covariates.shape[1]
        starts = np.concatenate([first + np.cumsum(one) - one for one in widths])
        df = np.concatenate([one.design.robust_df() for one in choices])
        found = test_runs(problem, estimates, Runs(fits, starts, np.concatenate(widths), df))
        return estimates, [
            SplitTests(*(one[fits == at] for one in found)) for at in range(len(widths))
        ]

    def test_together(self, choices: Sequence[Choice]) -> list[SplitTests]:
        """Each split's selected features in one model. Small fits are stacked."""
        rows, width = np.max([one.design.shape for one in choices], axis=0).tolist()
        tests = []
        for run in self._runs(len(choices), rows, width):
            some = choices[run]
            problem = self.problem(some[0]) if len(some) == 1 else self._stack(some, rows, width)
            tests += self.test(problem, some)[1]
        return tests

    def test_alone(self, choice: Choice) -> np.ndarray:
        """The log p-value of each selected feature, with only the covariates beside it."""
        design, device = choice.design, self.scheduler.device
        xp, (rows, given), widths = device.xp, design.covariates.shape, design.widths()
        y, found = self.y[choice.split.fitting], np.full(len(widths), np.nan)
        for width in np.unique(widths[widths > 0]).tolist():
            alike = np.flatnonzero(widths == width)
            for run in self._runs(len(alike), rows, given + width):
                terms = design.terms.take(np.isin(design.terms.feature, alike[run]))
                count = run.stop - run.start
                x = xp.reshape(design.read_terms(terms, ALL, device), (rows, count, width))
                shared = xp.broadcast_to(device.put(design.covariates), (count, rows, given))
                x = xp.concat([shared, xp.permute_dims(x, (1, 0, 2))], axis=2)
                problem = self._problem(Numbers(Part(x)), y, choice.units.codes)
                starts, df = np.full(count, 1 + given), design.robust_df()[alike[run]]
                runs = Runs(np.arange(count), starts, np.full(count, width), df)
                found[alike[run]] = test_runs(
                    problem, fit_problem(problem, full=True), runs
                ).log_pvalue
        return found

    def _runs(self, count: int, rows: int, width: int) -> list[slice]:
        each = (CELL_BYTES * rows + SQUARE_BYTES * width) * (width + 1)
        return self.scheduler.split(count, each, STACK_BYTES)

    def _stack(self, choices: Sequence[Choice], rows: int, width: int) -> Problem:
        """Columns of zeros and rows without a y pad the smaller designs."""
        device = self.scheduler.device
        x = device.zeros((len(choices), rows, max(width, 1)), device.xp.float64)
        y, clusters = np.full(x.shape[:2], np.nan), np.zeros(x.shape[:2])
        for at, choice in enumerate(choices):
            height, size = choice.design.shape
            x[at, :height, :size] = choice.design.read(ALL, ALL, ALL, device)[0, ...]
            y[at, :height] = self.y[choice.split.fitting]
            clusters[at, :height] = 0 if choice.units.codes is None else choice.units.codes
        clustered = choices[0].units.codes is not None
        return self._problem(Numbers(Part(x)), y, clusters if clustered else None)

    def _problem(
        self, x: Matrix, y: np.ndarray, codes: np.ndarray | None, layout: Layout | None = None
    ) -> Problem:
        device, progress = self.scheduler.device, self.scheduler.progress
        options = FitOptions(COVARIANCES[self.cov], "auto", device, self.n_jobs, progress)
        y = np.broadcast_to(y, x.shape[:-1])
        return plain_problem(x, y, options, clusters=codes, layout=layout)


def test_runs(problem: Problem, estimates: Estimates, runs: Runs) -> SplitTests:
    """F tests that runs of adjacent coefficients are 0.

    Under several covariances the smallest statistic counts, as in `OLSResult.f_test`.
    """
    fits, starts, widths, robust_df = runs
    device, cov = estimates.home, estimates.covariance.name
    xp, (design, response) = device.xp, estimates.stacked()
    factor, df = design.kept_factor(), design.df_test
    coef = xp.where(design.kept, response.coef[:, 0, :], 0.0)
    noise = response.rss[:, 0] / design.df_resid()
    # After an exact fit, the other coefficients and their errors are both rounding errors.
    floor = (ROUNDING * (response.ess + response.rss)[:, 0] / design.n_obs)[:, None, None] * factor
    # Each covariance is one of these times the transpose of the factor.
    halves = [noise[:, None, None] * factor] if cov in ("classical", "guarded") else []
    for kind in range(0 if response.meats is None else response.meats.shape[2]):
        halves.append(matmul(factor, response.meats[:, 0, kind, ...]))

    found, inflation = (
        SplitTests(*np.full((2, len(fits)), np.nan)),
        design.n_obs / design.df_resid(),
    )
    for width in np.unique(widths[widths > 0]).tolist():
        alike = np.flatnonzero(widths == width)
        at = fits[alike, None], starts[alike, None] + np.arange(width)
        kept, estimate, right = pick(design.kept, *at), pick(coef, *at), pick(factor, *at).mT
        count = xp.astype(xp.count_nonzero(kept, axis=1), xp.float64)
        statistics, least = [], pick(floor, *at)
        for half in halves:
            root = inverse_cholesky(matmul(pick(half, *at) + least, right), kept)
            scores = matmul(estimate[:, None, :], root)
            statistics.append(row_dots(scores, scores)[:, 0] / count)
        log_pvalue = _log_tail(xp.min(xp.stack(statistics), axis=0), count, pick(df, fits[alike]))
        if cov == "guarded":
            # Welch's allowance, in Hotelling's form, for a variance that rests on few rows. It
            # stands in for what HC3 adds to the variance for the model's size, so that is undone.
            own = device.put(robust_df[alike])
            robust = xp.min(xp.stack(statistics[1:]), axis=0) * pick(inflation, fits[alike])
            welch = _log_tail(robust * (own - count + 1) / own, count, own - count + 1)
            log_pvalue = xp.maximum(log_pvalue, welch)
        found.log_pvalue[alike] = to_host(log_pvalue)
        if width == 1:
            found.coef[alike] = to_host(xp.where(kept, estimate, xp.nan))[:, 0]
    return found


def _log_tail(statistic: Array, df_num: Array, df: Array) -> Array:
    """NaN where the covariance is singular, or has fewer df than there are columns."""
    xp = namespace(statistic)
    valid = xp.isfinite(statistic) & (df >= df_num)
    log_tail = f_tail(*(xp.where(valid, one, 1.0) for one in (statistic, df_num, df)))[1]
    return xp.where(valid, log_tail, xp.nan)
