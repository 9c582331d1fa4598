"""The result of `ols`. Each statistic reads as its definition, from a few stored arrays."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any

import numpy as np

from .._backend import Array, pick, t_quantile
from .._data import check_choice, check_fraction
from .._linear import Estimates, FitStatus, Problem, fit_problem, frozen, wald, wald_constraints
from .._report import Result, Table
from . import hypotheses, row_values, summary
from .hypotheses import FTest, find_terms, read_constraints, read_equations
from .predict import predict

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


def on_demand(compute: Callable[[Any], Any]) -> Any:
    """An attribute that is computed on first use, on the device that holds the result."""

    @wraps(compute)
    def attribute(self: "OLSResult") -> Any:
        with self._estimates.home.activate():
            return compute(self)

    return cached_property(attribute)


def _by_term(name: str, doc: str) -> Any:
    def read(self: "OLSResult") -> Array:
        return self._estimates.terms(getattr(self._estimates.response, name))

    return property(read, doc=doc)


def _by_row(function: row_values.RowFunction, doc: str, by_response: bool = True) -> Any:
    def read(self: "OLSResult") -> Array:
        return row_values.for_each_row(self._inputs(), self._estimates, function, by_response)

    read.__doc__ = doc
    return on_demand(read)


@dataclass(frozen=True, eq=False, repr=False)
class OLSResult(Result):
    """Linear models fitted by `ols`.

    Values for each term are shaped (..., terms) or (..., terms, responses), with the intercept
    first. Values for each fit are (...) or (..., responses). Values for each row are shaped like
    y, with NaN where X or y is missing; they read the input again, so it must be unchanged.
    """

    _estimates: Estimates
    _problem: Problem | None
    device: str

    stderr = _by_term("stderr", "The standard errors, under `cov`.")
    tvalue = _by_term("tvalue", "`coef / stderr`.")
    pvalue = _by_term("pvalue", "Two-sided p-values from the t distribution.")
    log_pvalue = _by_term("log_pvalue", "Their natural logs, finite where they underflow.")

    fitted = _by_row(row_values.fitted, "The projection of y onto the design.")
    residuals = _by_row(row_values.residuals, "`y - fitted`, not weighted.")
    standardized_residuals = _by_row(row_values.standardized, "Residuals over their errors.")
    studentized_residuals = _by_row(row_values.studentized, "The same, with sigma from the rest.")
    cooks_distance = _by_row(row_values.cooks_distance, "Each row's influence on the fit.")
    leverage = _by_row(
        row_values.leverage,
        "The hat matrix's diagonal (..., rows), or as y if responses lack different rows.",
        by_response=False,
    )

    __iter__ = None  # `fit[0]` is a term, but a fit is not a sequence

    def __getitem__(self, terms: Any) -> "Coefficients":
        """Some terms, by name or position: `fit["age"].pvalue`, `print(fit[["age", "arm"]])`."""
        chosen = find_terms(self._estimates.model, terms)
        return Coefficients(self, chosen, len(chosen) == 1 and np.isscalar(terms))

    @on_demand
    def coef(self) -> Array:
        """The coefficients. One is NaN if it is aliased, or depends on which level is."""
        estimates, xp = self._estimates, self._estimates.home.xp
        coef, confounded = estimates.response.coef, estimates.design.confounded
        if confounded is not None:
            coef = xp.where(estimates.by_response(confounded), xp.nan, coef)
        return estimates.terms(coef)

    @property
    def names(self) -> list[str]:
        """The names of the terms."""
        return list(self._estimates.model.names)

    @property
    def groups(self) -> np.ndarray | None:
        """The sorted labels of `by`, which label the leading axis."""
        return frozen(self._estimates.model.groups)

    @property
    def cov(self) -> str:
        """The covariance that errors and tests use."""
        return self._estimates.covariance.name

    def _shared(self, array: Array, whole: bool = False) -> Array:
        estimates, xp = self._estimates, self._estimates.home.xp
        array = xp.astype(array, xp.int64) if whole else array
        return estimates.public(estimates.by_response(array))

    @on_demand
    def aliased(self) -> Array:
        """Whether each term depends on earlier ones, and was left out."""
        design = self._estimates.design
        aliased = ~design.kept & (design.status != int(FitStatus.TOO_FEW_ROWS))[:, :, None]
        return self._estimates.terms(self._estimates.by_response(aliased))

    @on_demand
    def status(self) -> Array:
        """A `FitStatus` for each fit: 0 if all is well."""
        return self._shared(self._estimates.design.status)

    @on_demand
    def n_obs(self) -> Array:
        """The number of rows used."""
        return self._shared(self._estimates.design.n_obs, whole=True)

    @on_demand
    def df_resid(self) -> Array:
        """Rows used, less terms fitted and the degrees of freedom that fixed effects take."""
        return self._shared(self._estimates.design.df_resid(), whole=True)

    @on_demand
    def rss(self) -> Array:
        """The (weighted) residual sum of squares."""
        return self._estimates.public(self._estimates.response.rss)

    @on_demand
    def sigma(self) -> Array:
        """The residual standard deviation. Its square is unbiased."""
        return self._estimates.public(self._estimates.response.noise**0.5)

    @on_demand
    def _total(self) -> Array:
        response = self._estimates.response
        return response.ess + response.rss if response.total is None else response.total

    @on_demand
    def r2(self) -> Array:
        """The share of variance explained: about the mean, or about 0 without an intercept."""
        response = self._estimates.response
        explained = response.ess if response.total is None else response.total - response.rss
        return self._estimates.public(explained / self._total)

    @on_demand
    def within_r2(self) -> Array:
        """The share explained of what the fixed effects leave. Without any it is `r2`."""
        response = self._estimates.response
        return self._estimates.public(response.ess / (response.ess + response.rss))

    @on_demand
    def adj_r2(self) -> Array:
        """R2, adjusted for the number of terms."""
        estimates, model = self._estimates, self._estimates.model
        df = estimates.by_response(estimates.design.n_obs) - int(
            model.intercept or bool(model.effects)
        )
        return estimates.public(1 - estimates.response.noise * df / self._total)

    @on_demand
    def vif(self) -> Array:
        """Variance inflation factors: 1 / (1 - R2) of each column on the others that were kept.

        That R2 is defined as the fit's `within_r2` is. The intercept gets NaN.
        """
        estimates, design = self._estimates, self._estimates.design
        inflation = estimates.home.xp.where(design.kept, design.vif(), np.nan)
        inflation[:, :, 0] = np.nan
        return estimates.terms(estimates.by_response(inflation))

    @on_demand
    def _overall(self) -> FTest:
        return hypotheses.overall_test(self._with_covariances)

    @property
    def fvalue(self) -> Array:
        """The F statistic for all terms but the intercept, under `cov`."""
        return self._overall.statistic

    @property
    def f_pvalue(self) -> Array:
        """The p-value of `fvalue`."""
        return self._overall.pvalue

    def _criterion(self, penalty: Callable[[Array], Array]) -> Array:
        """-2 ln(likelihood), plus `penalty(rows)` for each term."""
        estimates, xp = self._estimates, self._estimates.home.xp
        design = estimates.design
        n, rank = estimates.by_response(design.n_obs), estimates.by_response(design.rank)
        logs = estimates.by_response(design.log_weights) if estimates.model.weighted else 0.0
        deviance = n * (xp.log(2 * math.pi * estimates.response.rss / n) + 1) - logs
        return deviance + penalty(n) * rank

    @on_demand
    def log_likelihood(self) -> Array:
        """The normal log-likelihood at its maximum."""
        return self._estimates.public(self._criterion(lambda n: 0.0) / -2)

    @on_demand
    def aic(self) -> Array:
        """Akaike's criterion. As in statsmodels, sigma does not count as a parameter."""
        return self._estimates.public(self._criterion(lambda n: 2.0))

    @on_demand
    def bic(self) -> Array:
        """Schwarz's criterion, counted in the same way."""
        return self._estimates.public(self._criterion(self._estimates.home.xp.log))

    @on_demand
    def vcov(self) -> Array:
        """The coefficients' covariance: (..., terms, terms) or (..., responses, terms, terms)."""
        estimates, first = self._with_covariances, int(not self._estimates.model.intercept)
        home, xp, response = estimates.home, estimates.home.xp, estimates.response
        outer = estimates.by_response(estimates.design.outer())
        if response.meats is None:
            matrix = outer @ outer.mT * response.noise[:, :, None, None]
        else:
            matrix = outer @ response.meats[:, :, -1, :, :] @ outer.mT
        # Guarded errors are the largest of several, which only adds to the diagonal.
        variance = response.stderr[:, :, :, None] * response.stderr[:, :, None, :]
        matrix = xp.where((home.eye(outer.shape[2]) > 0) | xp.isnan(variance), variance, matrix)
        return estimates.public(matrix[:, :, first:, first:])

    def conf_int(self, level: float = 0.95) -> Array:
        """Intervals of coverage `level`, from t: the shape of `coef`, then (lower, upper).

        A term that is too rare for a p-value has no interval either.
        """
        estimates, response = self._estimates, self._estimates.response
        level = check_fraction("level", level, 0.95)
        with estimates.home.activate():
            quantile = t_quantile((1 + level) / 2, estimates.design.df_test)
            half = response.stderr * estimates.by_response(quantile)[:, :, None]
            if (rare := estimates.design.rare) is not None:
                half = estimates.home.xp.where(estimates.by_response(rare), np.nan, half)
            ends = estimates.home.xp.stack([response.coef - half, response.coef + half], axis=3)
            return estimates.terms(ends)

    def f_test(self, terms: Any = None, *, R: Any = None, q: Any = None) -> FTest:
        """Wald's test, under `cov`, that `terms` are all 0, or that R @ coef = q (by default 0).

        `terms` are names or positions in `names`; a factor's name stands for all its dummies. The
        test compares the fits with and without them, so columns that the other terms determine
        add no degrees of freedom. `terms` may also be equations, such as "a = b, 2 * c = 1".
        R has a column for each of `names`, and rows that repeat others do not count. A constraint
        that involves a NaN coefficient makes the test NaN.
        """
        model = self._estimates.model
        if (terms is None) == (R is None) or (q is not None and R is None):
            raise TypeError("f_test takes either a list of terms, or R= with an optional q=.")
        constraints = read_equations(model, terms) if R is None else read_constraints(model, R, q)
        with self._estimates.home.activate():
            if constraints is None:
                columns = np.sort(find_terms(model, terms)) + (not model.intercept)
                test = wald(self._with_covariances, columns[None, :])
            else:
                test = wald_constraints(self._with_covariances, *constraints)
            return hypotheses.collect_tests(self._estimates, test, f"F test, {self.cov} covariance")

    def anova(self) -> FTest:
        """Test each term after all others that do not contain it (type II), under `cov`.

        A factor's dummies, or a spline's columns, are one term. The result has an axis of `names`.
        """
        with self._estimates.home.activate():
            return hypotheses.type_two_tests(self._with_covariances)

    def predict(
        self,
        X_new: Any,
        interval: str | None = None,
        level: float = 0.95,
        *,
        weights: Any = None,
        by: Any = None,
        absorb: Any = None,
    ) -> Any:
        """The predicted means, or with an `interval` a result with `mean`, `lower` and `upper`.

        `interval` is "confidence", for the mean, or "prediction", for a new observation of
        precision `weights` (by default 1). Frames are matched by column name. With groups, each
        row is predicted by its own group's fit if `by` is given or `X_new` has the fit's `by`
        columns, and otherwise by every group's. The means are (..., rows) or (..., rows,
        responses), with NaN for a row that has a missing value. An unseen level is an error.
        `absorb` gives the new rows' labels for fixed effects that are not columns of `X_new`.
        """
        check_choice("interval", interval, (None, "confidence", "prediction"))
        level = check_fraction("level", level, 0.95)
        estimates = self._estimates if interval is None else self._with_covariances
        scope = None if self._problem is None else self._problem.scope
        return predict(estimates, scope, X_new, interval, level, weights, by, absorb)

    def to_frame(self, level: float = 0.95) -> "pd.DataFrame":
        """A row for each fit, response and term, with intervals of coverage `level`."""
        return summary.frame(self, np.arange(len(self.names)), level)

    def plot(
        self, kind: str = "coefficients", *, fit: Any = None, response: Any = None, **options: Any
    ) -> "Axes":
        """Draw one fit, and return the Axes. `ax=` draws on one of yours.

        `kind` is "coefficients" (which takes `terms`, `level` and `intercept=True`), "residuals",
        "qq" or "leverage". `fit` and `response` pick one of many, by label or position.
        """
        return summary.plot(self, kind, fit, response, **options)

    def _table(self) -> Table:
        return summary.table(self)

    def _inputs(self) -> Problem:
        if self._problem is None:
            raise RuntimeError(
                "This needs the fit's input, which a pickle leaves out. Read it before pickling, "
                "use predict, or fit again."
            )
        return self._problem

    @cached_property
    def _with_covariances(self) -> Estimates:
        """The estimates, refitted if only the diagonals of robust covariances were kept."""
        estimates = self._estimates
        if not estimates.covariance.is_robust or estimates.response.meats is not None:
            return estimates
        # Any pass over the rows checks that they are unchanged.
        row_values.for_each_row(self._inputs(), estimates, row_values.weight_used, False)
        return fit_problem(self._inputs(), full=True)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_problem": None}


def _of_chosen(name: str) -> Any:
    def read(self: "Coefficients") -> Array:
        batch = [slice(None)] * len(self._fit._estimates.model.batch)
        with self._fit._estimates.home.activate():
            values = pick(getattr(self._fit, name), *batch, self._chosen)
        return frozen(values[(*batch, 0, ...)] if self._is_single else values)

    return property(read, doc=f"The fit's `{name}` for these terms.")


@dataclass(frozen=True, eq=False, repr=False)
class Coefficients(Result):
    """Some terms of a fit, as `fit[terms]` picks them. It prints as the fit does.

    The arrays are shaped like the fit's, with no axis of terms if one column was picked by itself.
    """

    _fit: OLSResult
    _chosen: np.ndarray
    _is_single: bool

    coef = _of_chosen("coef")
    stderr = _of_chosen("stderr")
    tvalue = _of_chosen("tvalue")
    pvalue = _of_chosen("pvalue")
    log_pvalue = _of_chosen("log_pvalue")

    @property
    def names(self) -> list[str]:
        """The names of these terms."""
        return np.array(self._fit.names, object)[self._chosen].tolist()

    def to_frame(self, level: float = 0.95) -> "pd.DataFrame":
        """A row for each fit, response and term, with intervals of coverage `level`."""
        return summary.frame(self._fit, self._chosen, level)

    def _table(self) -> Table:
        return summary.table(self._fit, self._chosen)
