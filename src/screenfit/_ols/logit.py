"""`logit`: one logistic model."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .._backend import Array, Device, device_of, t_quantile, t_tail, to_host
from .._data import check_choice, check_flag, check_fraction, check_room, warn
from .._linear import (
    Estimates,
    FitOptions,
    LogitFit,
    Problem,
    fit_logit,
    probabilities,
    read_covariance,
)
from .._report import Result, Table, format_cell, format_label, format_pvalues, plural
from .._stats import normal_log_tail
from .api import read_and_fit
from .arguments import Arguments
from .predict import Scope, predict
from .summary import SHOWN_TERMS, title

if TYPE_CHECKING:
    import pandas as pd


def logit(
    X: Any,
    y: Any = None,
    *,
    data: Any = None,
    intercept: bool = True,
    cov: str | None = None,
    clusters: Any = None,
    missing_value: float | str | None = None,
    names: Any = None,
    device: str | Device | None = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> "LogitResult":
    """Fit a logistic regression by maximum likelihood.

    Rows with a missing value are left out, and a column that depends on earlier ones is aliased,
    as in `ols`. If some combination of the terms separates the classes, the likelihood has no
    maximum. The estimates are then Firth's, which are finite, and a warning says so.

    Parameters
    ----------
    X, data, intercept, names, device, n_jobs, progress
        As in `ols`, for one design: an array, a sparse matrix, a frame or a formula.
    y : (n,)
        Two classes of any type. The later in sorted order counts as 1, but "control" and the
        like count as 0.
    cov : {None, "classical", "HC0", "HC1", "HC2", "HC3", "CR1", "guarded"}
        The standard errors. The default is "classical", or "CR1" with `clusters`.
    clusters : (n,) labels, or a column's name, optional
        Rows that may be correlated.
    missing_value : number or string, optional
        Marks missing cells of an array or frame X, beside NaN.

    Returns
    -------
    LogitResult
        Each p-value is Wald's test that a coefficient is 0, against the normal distribution. With
        `clusters` it is against t, with the degrees of freedom that `ols` gives them.

    Examples
    --------
    >>> import screenfit as sf
    >>> answers = ["no", "no", "no", "yes", "no", "no", "yes", "yes"]
    >>> fit = sf.logit([0, 0, 0, 0, 1, 1, 1, 1], answers)
    >>> fit.odds_ratio.round(3).tolist()
    [0.333, 3.0]
    >>> fit.predict([0, 1]).round(2).tolist()
    [0.25, 0.5]
    """
    check_choice("cov", cov, [None, "classical", "HC0", "HC1", "HC2", "HC3", "CR1", "guarded"])
    covariance = read_covariance(cov, clusters is not None)
    options = FitOptions(covariance, "auto", device, n_jobs, check_flag("progress", progress))
    given = X, y, data, intercept, names, options, clusters
    problem, linear = read_and_fit(Arguments(*given, missing_value=missing_value, is_logistic=True))
    model = problem.model
    if model.batch or model.effects:
        raise ValueError(
            "logit fits one design, and absorbs no fixed effects. Write a factor as a term, as in "
            "'y ~ x + C(firm)', and use scan to fit many features one at a time."
        )
    cells = model.rows * len(model.names)
    check_room(
        f"A design of {cells:,} cells", 40 * cells, problem.device, "Use fewer terms or rows."
    )
    with problem.scheduler.activate():
        result = LogitResult.of(problem, fit_logit(problem, linear))
    if result.separated:
        warn(
            "The terms separate the classes on some rows, so maximum likelihood has no finite "
            "solution. The estimates are Firth's. Wald's p-values are then too large: to test one "
            "term, use scan."
        )
    return result


@dataclass(frozen=True, eq=False, repr=False)
class LogitResult(Result):
    """A logistic model. Values for each term are vectors, with the intercept first.

    Attributes
    ----------
    coef, stderr, tvalue, pvalue, log_pvalue
        The log odds ratios, NaN where aliased, and Wald's tests of them.
    fitted
        The probability of the second class in each row, and NaN where a row was left out.
    classes
        The labels of the classes that count as 0 and as 1.
    separated
        Whether the terms separate the classes, so that the estimates are Firth's.
    n_obs, log_likelihood, cov
        The rows that were used, the log-likelihood of the fit, and the kind of standard error.
    """

    coef: Array
    stderr: Array
    tvalue: Array
    pvalue: Array
    log_pvalue: Array
    fitted: Array
    n_obs: int
    log_likelihood: float
    separated: bool
    classes: tuple[Any, Any]
    cov: str
    device: str
    _df: float  # of the t distribution that the tests refer to; infinite for the normal
    _estimates: Estimates
    _scope: Scope

    @classmethod
    def of(cls, problem: Problem, fit: LogitFit) -> "LogitResult":
        estimates, first = fit.estimates, int(not problem.model.intercept)
        xp = estimates.home.xp
        with estimates.home.activate():
            coef, stderr = estimates.response.coef[0, 0, first:], fit.stderr[first:]
            tvalue = coef / stderr
            df = float(estimates.design.df_test[0, 0]) if problem.clusters else math.inf
            log_pvalue = t_tail(tvalue, df)[1] if problem.clusters else normal_log_tail(abs(tvalue))
            untested = xp.isnan(estimates.response.pvalue[0, 0, first:])
            if estimates.covariance.is_robust:
                log_pvalue = xp.where(untested, xp.nan, log_pvalue)
            tests = coef, stderr, tvalue, xp.exp(log_pvalue), log_pvalue
            fitted = probabilities(fit.log_odds)[0] + 0 * fit.log_odds
            summary = int(estimates.design.n_obs[0, 0]), fit.log_likelihood, fit.separated
        setting = problem.model.responses.recipe, estimates.covariance.name, problem.device.name
        return cls(*tests, fitted, *summary, *setting, df, estimates, problem.scope)

    @property
    def names(self) -> list[str]:
        """The names of the terms."""
        return list(self._estimates.model.names)

    @property
    def odds_ratio(self) -> Array:
        """`exp(coef)`. For the intercept it is the odds where all other terms are 0."""
        with (device := device_of(self.coef)).activate():
            return device.xp.exp(self.coef)

    def conf_int(self, level: float = 0.95) -> Array:
        """Wald's intervals for `coef`, as (terms, 2). Their exponentials are for `odds_ratio`."""
        level, device = check_fraction("level", level, 0.95), device_of(self.coef)
        with device.activate():
            quantile = float(t_quantile((1 + level) / 2, np.array(self._df)))
            reach = quantile * self.stderr + 0 * self.pvalue
            return device.xp.stack([self.coef - reach, self.coef + reach], axis=1)

    def predict(self, X_new: Any) -> Array:
        """The probability of the second class for each new row. Frames are matched by name."""
        log_odds = predict(self._estimates, self._scope, X_new, None, 0.95)
        with device_of(log_odds).activate():
            return probabilities(log_odds)[0] + 0 * log_odds

    def to_frame(self, level: float = 0.95) -> "pd.DataFrame":
        """A row for each term, with intervals of coverage `level`."""
        import pandas as pd

        fields = ("coef", "stderr", "tvalue", "pvalue", "log_pvalue", "odds_ratio")
        columns = {"term": self.names} | {name: to_host(getattr(self, name)) for name in fields}
        lower, upper = to_host(self.conf_int(level)).T
        with np.errstate(over="ignore"):
            ends = {"odds_ratio_lower": np.exp(lower), "odds_ratio_upper": np.exp(upper)}
        return pd.DataFrame(columns | {"lower": lower, "upper": upper} | ends)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_scope": None}

    def _table(self) -> Table:
        model, frame = self._estimates.model, self.to_frame()[:SHOWN_TERMS]
        headings = {"odds_ratio_lower": "2.5%", "odds_ratio_upper": "97.5%"}
        shown = "term", "coef", "stderr", "odds_ratio", *headings
        columns = {headings.get(name, name): frame[name].to_numpy() for name in shown}
        columns["pvalue"] = format_pvalues(frame["log_pvalue"])
        lost, (first, second) = model.rows - self.n_obs, map(format_label, self.classes)
        header = [
            f"{plural(self.n_obs, 'row')}{f' ({lost:,} left out)' * bool(lost)}, "
            f"{plural(len(self.names), 'term')}, {self.cov} errors, on {self.device}",
            f"y is 1 for '{second}' and 0 for '{first}'; "
            f"log-likelihood {format_cell(self.log_likelihood)}",
        ]
        hidden = len(self.names) - len(frame)
        footer = [f"and {hidden:,} more terms; to_frame() has them all"] if hidden else []
        footer.append("The intervals are for the odds ratios.")
        if self.separated:
            footer.append("The terms separate the classes, so these are Firth's estimates.")
        return Table(title("Logistic regression", model), header, columns, footer)
