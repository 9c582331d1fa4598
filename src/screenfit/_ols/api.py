"""The public function: checks its options, fits, and reports what the user should know."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .._backend import Device, to_host
from .._data import check_choice, check_flag
from .._linear import Estimates, FitOptions, FitStatus, Problem, fit_problem, read_covariance
from .arguments import Extras, array_problem, formula_problem
from .messages import check_size, report
from .result import OLSResult
from .row_values import for_each_row, weight_used


def ols(
    X: Any,
    y: Any = None,
    *,
    data: Any = None,
    intercept: bool = True,
    weights: Any = None,
    cov: str | None = None,
    clusters: Any = None,
    lags: int | None = None,
    absorb: Any = None,
    by: Any = None,
    solver: str = "auto",
    names: Sequence[str] | None = None,
    device: str | Device | None = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> OLSResult:
    """Fit linear models by least squares: one, or many responses, a stack, or one for each group.

    Rows with a missing value are left out, fit by fit and response by response. A column that
    depends on earlier ones is aliased: its results are NaN and the rest are those of the fit
    without it. A single fit with fewer rows than terms raises; among many it gets a `status`.

    Parameters
    ----------
    X
        An array (..., rows, columns), a vector, a sparse matrix, or a data frame whose text and
        categorical columns become dummies. Or a formula, such as "y ~ log(a) + C(g) * b", which
        is run as Python code.
    y
        One response if it has one axis fewer than X, and otherwise (..., rows, responses).
        Batch axes broadcast.
    data
        The frame, dict of columns or list of records that a formula reads.
    intercept
        Whether to add one, as the first term. Without it R2 and F are uncentred.
    weights
        Precision weights (..., rows). A row of weight 0 does not count.
    cov
        "classical", "HC0" to "HC3", "CR1", "HAC" or "guarded". The default is "classical", or
        "CR1" with `clusters`. "guarded" takes the largest of the classical and the robust errors,
        and gives no p-value to a term whose minor count is under 5. That is the number of rows, or
        of clusters, that differ from the term's most common value.
    clusters
        Labels (..., rows) of rows whose errors may be correlated, or a list or frame of two such
        vectors for two-way clusters. Tests have one degree of freedom fewer than the clusters.
    lags
        For "HAC" (Newey and West), the most rows by which correlated errors can lie apart.
    absorb
        Labels of fixed effects, or a list or frame of several. Each level gets its own intercept,
        which is not reported, and a row that is alone in its level is left out. In a formula,
        write them after a bar: "y ~ x | firm + year".
    by
        Labels of groups to fit apart, which gives results a leading axis, labelled by `groups`.
        With a frame, `y` and these other values for each row may name its columns.
    solver
        "auto" solves the normal equations by Cholesky and moves ill-conditioned fits to QR.
        "qr" always uses Householder's QR, and "cholesky" only where the equations are singular.
    names
        Names for the columns of an array X, in place of x0, x1, ...
    device
        "cpu", "cuda", "cuda:N" or "auto". By default the work runs where X is.
    n_jobs
        The most threads to use.
    progress
        Whether long work shows a progress bar.

    Returns
    -------
    OLSResult
        `coef`, `stderr`, `tvalue` and `pvalue` are (..., terms) or (..., terms, responses), with
        the intercept first. Each p-value tests that its coefficient is 0, against the t
        distribution with `df_resid` degrees of freedom, or one fewer than the clusters.

    Raises
    ------
    ValueError
        If an input holds infinity, a weight is negative, the inputs' rows or pandas indexes
        differ, or a single fit has more terms than rows.
    RuntimeError
        If several fixed effects are so weakly linked that their sweep does not converge.

    Warns
    -----
    ScreenfitWarning
        Once for all fits, if some have aliased or nearly dependent terms, or too few rows.

    Examples
    --------
    >>> import screenfit as sf
    >>> sf.ols([1, 2, 3, 4], [1, 3, 2, 4]).coef.round(2).tolist()
    [0.5, 0.8]

    With an intercept for each firm, only the differences within firms decide the slope.

    >>> panel = {"x": [1, 2, 3, 4, 5, 6], "y": [9, 10, 11, 2, 4, 4], "firm": list("aaabbb")}
    >>> float(sf.ols("y ~ x | firm", data=panel)["x"].coef.round(2))
    1.0
    """
    covariance = read_covariance(cov, clusters is not None, lags)
    check_choice("solver", solver, ("auto", "cholesky", "qr"))
    options = FitOptions(covariance, solver, device, n_jobs, check_flag("progress", progress))
    extras = Extras(weights, clusters, by, absorb)
    problem, estimates = read_and_fit(X, y, data, intercept, names, extras, options)
    return OLSResult(estimates, problem, problem.device.name)


def read_and_fit(
    X: Any,
    y: Any,
    data: Any,
    intercept: bool,
    names: Sequence[str] | None,
    extras: Extras,
    options: FitOptions,
    classes: bool = False,
    missing_value: float | str | None = None,
) -> tuple[Problem, Estimates]:
    """The problem that the arguments state, and its fit. With `classes`, y becomes 0 or 1."""
    intercept, function = check_flag("intercept", intercept), "logit" if classes else "ols"
    if isinstance(X, str):
        if missing_value is not None:
            raise ValueError("missing_value is not for a formula. Replace it by NaN in the data.")
        if (y is None) == (data is None):
            raise TypeError("A formula needs data=, a data frame, and no y: it names its response.")
        if not intercept:
            raise ValueError("A formula decides its own intercept: write 'y ~ 0 + ...' for none.")
        read = partial(formula_problem, X, y if data is None else data, extras, options, classes)
    elif y is None or data is not None:
        raise TypeError(
            f"Call {function}(X, y) with arrays or frames, or {function}('y ~ a + b', data=frame) "
            f"with a formula; got X of type {type(X).__name__} and "
            f"{'no y' if y is None else 'data='}."
        )
    else:
        read = partial(array_problem, X, y, intercept, extras, options, classes, missing_value)
    problem = read() if names is None else _renamed(read(), names)
    check_size(problem.model, problem.home)
    estimates = fit_problem(problem)
    if (used := _rows_that_set_levels(problem, estimates)) is not None:
        problem = read(used)
        estimates = fit_problem(problem)
    report(estimates)
    return problem, estimates


def _rows_that_set_levels(problem: Problem, estimates: Estimates) -> np.ndarray | None:
    """The rows used, if a level may have got its dummy only from rows that were left out."""
    model = problem.model
    if model.layout.grouped is None or not any(model.layout.recipe.levels.values()):
        return None
    if not (to_host(estimates.design.status) >= FitStatus.ALIASED).any():
        return None
    weights = to_host(for_each_row(problem, estimates, weight_used, by_response=False))
    lead = model.fits if problem.groups is None else 1
    used = np.max(weights.reshape(lead, model.rows, -1) > 0, axis=(0, 2))
    return used if 0 < used.sum() < model.rows else None


def _renamed(problem: Problem, names: Sequence[str]) -> Problem:
    layout = problem.model.layout
    if layout.labels is not None:
        raise ValueError("names is for arrays. A frame or a formula names its own columns.")
    if isinstance(names, str) or len(names) != layout.width:
        raise ValueError(
            f"names needs one name for each of the {layout.width:,} columns of X, and none for "
            f"the intercept; got {1 if isinstance(names, str) else len(names):,}."
        )
    layout = replace(layout, labels=tuple(map(str, names)))
    return replace(problem, model=replace(problem.model, layout=layout))
