"""Logistic regression for a stack of designs, by Newton's method.

Each step is a weighted least-squares fit of the residuals y - p with weights p (1 - p). Where the
terms separate the classes, the likelihood has no maximum. Firth's penalty (1993), half the log
determinant of the information, then gives finite estimates.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._backend import (
    Array,
    all_true,
    design_rows,
    device_of,
    diagonal,
    inverse_cholesky,
    namespace,
    pick,
    row_dots,
    to_host,
)
from .._data import ALL, Numbers, Part
from .covariance import CLASSICAL
from .estimates import Estimates
from .fit import fit_problem
from .fixed_effect import FixedEffect
from .problem import Problem

MAX_STEPS = 100
CONVERGED = 1e-11
RIDGE = 1e-14  # lets Cholesky's method pass over a term that the rows in use do not determine
LEAST_INFORMATION = 0.05
DIVERGING = 0.3  # a last step that moves some row's log odds this far shows separation


class LogisticFit(NamedTuple):
    """One entry for each fit of the stack."""

    coef: Array  # (stack, terms), which are added to the starting log odds
    factor: Array  # T (stack, terms, terms), where T T' is the coefficients' covariance
    log_odds: Array  # (stack, rows)
    deviance: Array  # -2 ln(likelihood), without any penalty
    separated: Array  # whether the coefficients were growing without bound


class _Information(NamedTuple):
    """The weighted least-squares problem of one step."""

    design: Array  # with any fixed effect swept out
    factor: Array


def fit_logistic(
    design: Array,
    y: Array,
    used: Array,
    start: Array | float,
    effect: FixedEffect | None = None,
    firth: bool = False,
    tolerance: float = CONVERGED,
) -> LogisticFit:
    """Fit the log odds `start + design @ coef`, plus the terms of each level of `effect`.

    `design` is (stack, rows, terms), finite and well conditioned, as a basis is. The others are
    finite and broadcast to (stack, rows): y is 0 or 1, and `used` marks the rows that count. A fit
    has converged once a step promises to lower its deviance by less than `tolerance`.
    """
    device = device_of(design)
    xp, (height, rows, terms) = device.xp, design.shape
    used = xp.broadcast_to(xp.astype(used, xp.float64), (height, rows))
    log_odds, coef = start * used, device.zeros((height, terms), xp.float64)
    step, move = xp.zeros_like(coef), xp.zeros_like(log_odds)
    best, done = device.full(height, xp.inf, xp.float64), device.zeros(height, xp.bool)
    for _ in range(MAX_STEPS):
        mean, weights = probabilities(log_odds)
        weights, residuals = weights * used, (y - mean) * used
        deviance = 2 * xp.vecdot(_softplus(log_odds * (1 - 2 * y)), used)
        information = stepping = _information(design, weights, effect)
        if all_true(done):
            break
        objective = deviance
        if firth:  # the penalty adds half a row of each class, weighted by the row's leverage
            leverage, log_determinant = _leverage(information, weights, effect)
            residuals, objective = residuals + leverage * (0.5 - mean), deviance - log_determinant
            weights = weights * (1 + leverage)
            stepping = _information(design, weights, effect)

        effects = residuals[:, None, :] @ stepping.design @ stepping.factor
        newton = effects @ stepping.factor.mT
        change = (newton @ stepping.design.mT)[:, 0, :]
        if effect is not None:
            working = residuals / xp.where(weights > 0, weights, 1.0)
            change += effect.fitted(working[:, :, None], weights)[:, :, 0]
        # A fit that got worse goes back half way, and one that has converged stays where it is.
        worse = ~(objective <= best + 1e-9 * xp.abs(best)) & ~done
        keeps, retreats = done[:, None], worse[:, None]
        step = xp.where(keeps, step, xp.where(retreats, step / 2, newton[:, 0, :]))
        move = xp.where(keeps, move, xp.where(retreats, move / 2, change * used))
        direction = xp.astype(~keeps, xp.float64) - 2 * xp.astype(retreats, xp.float64)
        coef, log_odds = coef + direction * step, log_odds + direction * move
        done |= ~worse & (xp.vecdot(residuals, change) < tolerance)
        best = xp.where(worse, best, objective)
    separated = ~(xp.max(xp.abs(move), axis=1) < DIVERGING)
    return LogisticFit(coef, information.factor, log_odds, deviance, separated)


def probabilities(log_odds: Array) -> tuple[Array, Array]:
    """The probability p of the second class, and the variance p (1 - p) without cancellation."""
    xp = namespace(log_odds)
    odds = xp.exp(xp.maximum(-xp.abs(log_odds), -100.0))
    larger = 1 / (1 + odds)
    smaller = odds * larger
    return xp.where(log_odds > 0, larger, smaller), smaller * larger


def own_information(drift: Array, mean: Array, weights: Array) -> Array:
    """The information on each feature's own rows, as a multiple of what a fit gives those rows.

    A feature may be missing in more controls than cases, as when they were measured apart. The
    share of cases on its rows is then not the fit's. `drift` is the sum of y - p on those rows over
    that of the `weights`. The fit's typical probability is moved to match it, which is exact if
    there are no covariates.
    """
    xp = namespace(drift)
    typical = xp.vecdot(weights, mean) / xp.sum(weights)
    return xp.maximum((1 + drift * (1 - typical)) * (1 - drift * typical), LEAST_INFORMATION)


def _softplus(values: Array) -> Array:
    xp = namespace(values)
    return xp.maximum(values, 0.0) + xp.log1p(xp.exp(-xp.abs(values)))


def _information(design: Array, weights: Array, effect: FixedEffect | None) -> _Information:
    device = device_of(design)
    xp = device.xp
    if effect is not None:
        design = design - effect.fitted(design, weights)
    gram = (design.mT * weights[:, None, :]) @ design
    ridge = RIDGE * xp.max(diagonal(gram), axis=1)[:, None, None] * device.eye(gram.shape[1])
    return _Information(design, inverse_cholesky(gram + ridge, diagonal(gram) > 0))


def _leverage(
    information: _Information, weights: Array, effect: FixedEffect | None
) -> tuple[Array, Array]:
    """Each row's leverage, and the log determinant of the information."""
    xp, (design, factor) = namespace(weights), information
    basis, roots = design @ factor, diagonal(factor)
    leverage = weights * row_dots(basis, basis)
    log_determinant = -2 * xp.sum(xp.log(xp.where(roots > 0, roots, 1.0)), axis=1)
    if effect is not None:
        for unit, squares in effect.terms(weights):
            leverage += weights * unit**2
            log_determinant += xp.sum(xp.log(xp.where(squares > 0, squares, 1.0)), axis=1)
    return leverage, log_determinant


class LogitFit(NamedTuple):
    estimates: Estimates  # of the weighted regression
    stderr: Array  # (1 + p,), where the first is the intercept's
    log_likelihood: float  # at the estimates
    separated: bool  # whether the estimates are Firth's
    log_odds: Array  # of each row, and NaN where it was left out


def fit_logit(problem: Problem, linear: Estimates | None = None) -> LogitFit:
    """One model whose y is 0, 1 or NaN. `linear` is its least-squares fit, if that is at hand.

    At the maximum of the likelihood, the coefficients are those of a weighted regression of the
    working response, log odds + (y - p) / w, with weights w = p (1 - p). So that regression gives
    them, along with the aliasing, the robust errors and the predictions of `ols`.
    """
    device, model, covariance = problem.device, problem.model, problem.model.options.covariance
    xp = device.xp
    assert problem.y is not None
    if linear is None:
        plain = replace(model, options=replace(model.options, covariance=CLASSICAL))
        linear = fit_problem(replace(problem, model=plain, clusters=()))
    with device.activate():
        x, y = (one.read(ALL, ALL, ALL, device) for one in (problem.x, problem.y))
        used = xp.all(x == x, axis=2) & (y == y)[:, :, 0]
        for clusters in problem.clusters:
            used &= ~xp.isnan(clusters.codes.read(ALL, ALL, ALL, device)[:, :, 0])
        origin, factor = (
            device.put(one[0, ...]) for one in (linear.design.origin, linear.design.factor)
        )
        kept = np.flatnonzero(to_host(linear.design.kept))
        basis = design_rows(x, xp.astype(used, xp.float64), origin) @ pick(factor, ALL, ALL, kept)
        y = xp.where(used, y[:, :, 0], 0.0)
        fit = fit_logistic(basis, y, used, 0.0)
        if separated := bool(fit.separated[0]):
            fit = fit_logistic(basis, y, used, 0.0, firth=True, tolerance=1e-16)
        mean, weights = probabilities(fit.log_odds)
        residuals = y - mean
        if separated:
            rotated = basis @ fit.factor
            residuals += weights * row_dots(rotated, rotated) * (0.5 - mean)
        log_odds = xp.where(used, fit.log_odds, xp.nan)
        y, weights = (Numbers(Part(one.T)) for one in (log_odds + residuals / weights, weights))
        log_likelihood = -float(fit.deviance[0]) / 2
    working = replace(problem, model=replace(model, weighted=True), y=y, weights=weights)
    estimates, home = fit_problem(working, full=True), problem.home
    with home.activate():
        outer, robust = estimates.design.outer()[0, 0, ...], estimates.response.stderr[0, 0, :]
        known = home.xp.where(estimates.design.kept[0, 0, :], home.xp.vecdot(outer, outer), np.nan)
        stderr = covariance.combine(known, [robust**2]) ** 0.5
        return LogitFit(estimates, stderr, log_likelihood, separated, home.put(log_odds[0, :]))
