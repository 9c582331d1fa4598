"""The null model of two classes: a logistic regression, with the curves that it clearly needs."""

import math
from dataclasses import replace

import numpy as np

from ..._backend import (
    Array,
    chi2_log_tail,
)
from ..._blocks import Scheduler
from ..linear_fit import LinearFit
from ..logistic import fit_logistic, probabilities
from .covariates import FITTED, Covariates, Curve
from .curves import CurveSearch
from .model import Bernoulli, NullModel

DETERMINED = 1e-9  # a row whose class has all but this much of the probability says nothing more


def fit_classes(
    y: Array,
    covariates: Covariates,
    used: np.ndarray,
    scheduler: Scheduler,
    plain: bool = False,
    response: int = 0,
) -> NullModel:
    """The logistic model of y (rows,), whose larger value counts as 1. `plain` adds no curves."""
    model = straight = _logistic(y, covariates, used, response)
    while covariates.names and not (plain or math.isnan(float(model.lengths[0]))):
        search = CurveSearch(model.covariates, used, model.fit, scheduler)
        if (curve := _best_logistic_curve(model, search)) is None:
            break
        # With few cases the score test is too eager, so the likelihood ratio has the last word.
        covariates = search.add_curve(curve, model.bernoulli.log_odds[:, None])
        curved = _logistic(y, covariates, used, response)
        gain = (model.bernoulli.deviance - curved.bernoulli.deviance) * model.df / model.count
        terms = max(curved.rank - model.rank, 1.0)
        log_pvalue = chi2_log_tail(np.array([gain]), np.array([terms]))[0]
        if not log_pvalue + search.log_shares < search.log_level:
            break
        model = replace(curved, kept=straight.kept)
    return model


def _best_logistic_curve(model: NullModel, search: CurveSearch) -> Curve | None:
    """By score tests, which need no new fit."""
    xp, total = model.fit.device.xp, float(model.lengths[0]) ** 2 * model.df / model.count

    def log_tail(squares: Array, df: Array) -> Array:
        return chi2_log_tail(squares * total, xp.maximum(df, 1.0))

    curves, of_best = search.best(residuals := model.residuals, log_tail)
    log_odds = model.bernoulli.log_odds[:, None]
    if search.tries_fitted and search.prefers_fitted(log_odds, residuals, log_tail, of_best)[0]:
        return FITTED
    curve: Curve | None = curves[0]
    return curve


def _logistic(y: Array, covariates: Covariates, used: np.ndarray, response: int) -> NullModel:
    design = covariates.fit(used)
    xp, counts = design.device.xp, design.weights > 0
    y = xp.astype(y == xp.max(xp.where(counts, y, -xp.inf)), xp.float64)
    cases = float(xp.vecdot(y, design.weights))
    start = math.log(max(cases, 0.5) / max(np.count_nonzero(used) - cases, 0.5))
    found = fit_logistic(design.basis[None, ...], y, counts, start, covariates.effect)
    mean, weights = probabilities(found.log_odds[0, :])
    weights = xp.where(counts & (xp.abs(y - mean) > DETERMINED), weights, 0.0)
    fit = LinearFit(covariates.values, weights, covariates.effect)
    left = fit.unit_residuals(((y - mean) / weights)[:, None])
    classes = Bernoulli(y, found.log_odds[0, :], mean, float(found.deviance[0]))
    model = NullModel.of(np.array([response]), covariates, used, design, left)
    return replace(model, fit=fit, classes=classes)
