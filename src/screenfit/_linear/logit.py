"""One logistic model, by reweighting the least-squares engine.

At the maximum of the likelihood, the coefficients are those of a weighted regression of the working
response, log odds + (y - p) / w, with weights w = p (1 - p). So that regression gives them, along
with the aliasing, the robust errors and the predictions of `ols`.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._backend import Array, design_rows, pick, row_dots, to_host
from .._data import ALL, Numbers, Part
from .covariance import CLASSICAL
from .estimates import Estimates
from .fit import fit_problem
from .logistic import fit_logistic, probabilities
from .problem import Problem
from .solve import outer_factor


class LogitFit(NamedTuple):
    estimates: Estimates  # of the weighted regression
    stderr: Array  # (1 + p,), where the first is the intercept's
    deviance: float  # the least that the model can reach, even if only in the limit
    log_likelihood: float  # at the estimates
    separated: bool  # whether the estimates are Firth's
    log_odds: Array  # of each row, and NaN where it was left out


def fit_logit(problem: Problem, linear: Estimates | None = None) -> LogitFit:
    """For a single fit whose y is 0, 1 or NaN. `linear` is its least-squares fit, if at hand."""
    device, model = problem.device, problem.model
    xp = device.xp
    assert problem.y is not None
    if linear is None:
        plain = replace(
            model, options=replace(model.options, covariance=CLASSICAL), clustered=False
        )
        linear = fit_problem(replace(problem, model=plain, clusters=()))
    with device.activate():
        x, y = (one.read(ALL, ALL, ALL, device) for one in (problem.x, problem.y))
        used = xp.all(x == x, axis=2) & (y == y)[:, :, 0]
        for clusters in problem.clusters:
            used &= ~xp.isnan(clusters.codes.read(ALL, ALL, ALL, device)[:, :, 0])
        origin, factor = (
            device.put(one[:, 0, ...])
            for one in (linear.design.origin, linear.design.kept_factor())
        )
        kept = np.flatnonzero(to_host(linear.design.kept)[0, 0])
        basis = design_rows(x, xp.astype(used, xp.float64), origin) @ pick(factor, ALL, ALL, kept)
        y = xp.where(used, y[:, :, 0], 0.0)
        best = fit = fit_logistic(basis, y, used, 0.0)
        if separated := bool(best.separated[0]):
            fit = fit_logistic(basis, y, used, 0.0, firth=True, tolerance=1e-16)
        mean, weights = probabilities(fit.log_odds)
        residuals = y - mean
        if separated:
            rotated = basis @ fit.factor
            residuals += weights * row_dots(rotated, rotated) * (0.5 - mean)
        log_odds = xp.where(used, fit.log_odds, xp.nan)
        working, weights = (
            Numbers(Part(one.T)) for one in (log_odds + residuals / weights, weights)
        )
    estimates = fit_problem(
        replace(problem, model=replace(model, weighted=True), y=working, weights=weights), full=True
    )

    home, design = estimates.home, estimates.design
    with home.activate():
        outer = outer_factor(design.kept_factor()[:, 0, ...], design.origin[:, 0, :])
        stderr = home.xp.where(
            design.kept[0, 0, :], row_dots(outer, outer)[0, :] ** 0.5, home.xp.nan
        )
        if model.options.covariance.is_robust:
            robust = estimates.response.stderr[0, 0, :]
            stderr = (
                home.xp.maximum(stderr, robust)
                if model.options.covariance.uses_classical
                else robust
            )
        deviance, log_likelihood = float(best.deviance[0]), -float(fit.deviance[0]) / 2
        return LogitFit(
            estimates, stderr, deviance, log_likelihood, separated, home.put(log_odds[0, :])
        )
