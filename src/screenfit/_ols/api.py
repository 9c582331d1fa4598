"""`ols`: checks its options, fits, and reports fits that are too large or that fail in some way."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._backend import Array, Device, any_true, to_host
from .._data import check_choice, check_flag, check_room, some, warn
from .._linear import (
    NEARLY_DEPENDENT,
    Estimates,
    FitOptions,
    FitStatus,
    Model,
    Problem,
    fit_problem,
    read_covariance,
)
from .._report import plural
from .arguments import Arguments
from .result import OLSResult
from .row_values import for_each_row, weight_used
from .summary import describe

MAX_TERMS = 20_000  # each terms x terms matrix then takes 3.2 GB
COEFFICIENT_BYTES = 50  # with its tests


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
    arguments = Arguments(X, y, data, intercept, names, options, clusters, weights, absorb, by)
    problem, estimates = read_and_fit(arguments)
    return OLSResult(estimates, problem, problem.device.name)


def read_and_fit(arguments: Arguments) -> tuple[Problem, Estimates]:
    """The problem that the arguments state, and its fit by least squares."""
    problem = arguments.problem()
    _check_size(model := problem.model, problem.home)
    estimates = fit_problem(problem)
    # A level may have got its dummy only from rows that were then left out.
    has_dummies = model.layout.grouped is not None and any(model.layout.recipe.levels.values())
    if has_dummies and (to_host(estimates.design.status) >= FitStatus.ALIASED).any():
        weights = to_host(for_each_row(problem, estimates, weight_used, by_response=False))
        lead = model.fits if problem.groups is None else 1
        used = np.max(weights.reshape(lead, model.rows, -1) > 0, axis=(0, 2))
        if 0 < used.sum() < model.rows:
            estimates = fit_problem(problem := arguments.problem(used))
    _report(estimates)
    return problem, estimates


def _check_size(model: Model, home: Device) -> None:
    """Refuse, before any work, a model that has no unique fit or whose results are too large."""
    terms = model.layout.width + model.intercept
    if terms > model.rows and not model.batch:
        raise _too_few_rows(model, model.rows)
    if terms > MAX_TERMS:
        raise ValueError(
            f"The model has {terms:,} terms, and ols takes at most {MAX_TERMS:,}.{_widest(model)} "
            "Use screen_and_fit to choose among them, or scan to test one at a time."
        )
    needed = COEFFICIENT_BYTES * model.fits * terms * max(model.responses.width, terms // 6)
    needed += 8 * model.fits * model.levels * (terms + model.responses.width + 2)
    check_room(
        f"{plural(model.fits, 'design')} of {plural(terms + model.levels, 'term')}, each with "
        f"{plural(model.responses.width, 'response')},",
        needed,
        home,
        "Fit them in portions, or use scan_hits to test single columns and keep only the hits.",
    )


def _widest(model: Model) -> str:
    term = max(model.layout.grouped or (), key=lambda term: len(term.columns), default=None)
    if term is None or 2 * len(term.columns) < model.layout.width or len(term.columns) < 10:
        return ""
    return (
        f" {term.name!r} alone has {len(term.columns):,}: if it holds numbers stored as text, "
        "convert it, and if it labels groups of rows, pass it in absorb= instead."
    )


def _too_few_rows(model: Model, rows: int) -> ValueError:
    if model.effects and rows < model.rows:
        return ValueError(
            f"Only {rows:,} of the {model.rows:,} rows are complete and share their levels of "
            f"{some(list(model.effects))} with other rows, which is too few for a fit. A factor "
            "with a level for nearly every row cannot be absorbed."
        )
    lost = f" without a missing value or zero weight (of {model.rows:,})" * (rows < model.rows)
    remedy = "Drop the columns with the most missing values, or use" if lost else "Use"
    return ValueError(
        f"The model has {plural(len(model.names), 'term')} but only {plural(rows, 'row')}{lost}, "
        f"so it has no unique fit.{_widest(model)} {remedy} screen_and_fit to choose among the "
        "columns."
    )


def _report(estimates: Estimates) -> None:
    """Raise for a lone fit that failed. Otherwise warn once, of all that is not plain."""
    model, design, home = estimates.model, estimates.design, estimates.home
    with home.activate():
        if not any_true(design.status):
            return
        status = to_host(estimates.by_response(design.status))
        status = np.broadcast_to(status, estimates.response.rss.shape)
        if not model.batch and (status == FitStatus.TOO_FEW_ROWS).all():
            raise _too_few_rows(model, int(home.xp.max(design.n_obs)))
        causes = {one: int((status == one).sum()) for one in FitStatus if one}
        fitted = (design.status < int(FitStatus.TOO_FEW_ROWS))[:, :, None]
        notes = []
        if names := _named(model, ~design.kept & fitted):
            effects = " and the fixed effects" * bool(model.effects)
            notes.append(
                f"Aliased, being constant or a combination of earlier columns{effects}: {names}. "
                "The results are NaN there, and otherwise those of the fit without."
            )
        if design.confounded is not None and any_true(design.confounded):
            anywhere = np.max(to_host(design.confounded), axis=(0, 1))[1:]
            terms = [term.name for term in model.layout.terms if anywhere[term.columns].any()]
            notes.append(
                f"Coefficients of {some(terms)} are NaN too, since they would depend on which "
                "level is aliased: a reference level is absent, or one term determines another. "
                "Choose another reference, drop that term, or write a * b in place of a:b."
            )
        if names := _named(model, design.inflation() > NEARLY_DEPENDENT / design.kept.shape[2]):
            notes.append(
                f"Nearly dependent on the other columns, and so poorly determined: {names}. Centre "
                "before taking powers, use poly(), or drop a column."
            )
    if causes[FitStatus.NO_RESIDUAL_DF]:
        why = "as many terms as rows" + " or a single cluster" * model.clustered
        notes.append(f"With {why} there are no standard errors.")
    if causes[FitStatus.TOO_FEW_ROWS]:
        notes.append("With fewer rows than terms all results are NaN.")
    if status.size > 1:
        counts = ", ".join(f"{count:,} {describe(one)}" for one, count in causes.items() if count)
        notes.insert(
            0, f"{sum(causes.values()):,} of {status.size:,} fits have a status: {counts}."
        )
    warn(" ".join(notes))


def _named(model: Model, flagged: Array) -> str:
    """The terms that are flagged in any fit, for an array (fits, patterns, 1 + p)."""
    anywhere = np.max(to_host(flagged), axis=(0, 1))[1:]
    return some(np.array(model.layout.names, dtype=object)[anywhere])
