"""The score test and the log odds ratio of each feature, for a response of two classes.

The estimate is found with as little work as its accuracy needs. One Newton step from the null
serves a weak feature. The next choice maximises the likelihood along the feature's residual, which
is the saddlepoint of its score. A strong feature is refitted together with all the covariates.
Estimates are in units in which the score has a variance of 1, until they are returned.
"""

import math

import numpy as np

from .._backend import Array, namespace, pick, put_cells, to_host
from .._linear import NullModel, fit_logistic, probabilities
from .._stats import bernoulli_sums, normal_log_tail, solve_saddlepoint, two_sided_log_tail
from .slopes import FeatureFits, ListedRows

LOG_HIT = math.log(1e-3)
WEAK_ERROR, HIT_ERROR = 0.1, 0.002  # that an estimate is allowed, in standard errors
FIRTH_STEPS = 4  # each of which takes the leverages from the estimate before
MATCHED_ROWS = 6  # levels with no more rows than this, on average, are matched sets


def score_tests(fits: FeatureFits, own: Array, least_z: float) -> Array:
    """The log p-values. A score beyond `least_z` gets its own variance and the saddlepoint tail.

    A fit draws each probability towards its row's class, so p (1 - p) is too small by a factor of
    about 1 - leverage. In matched pairs that is a half. Small scores get the mean of that factor.
    `own` is the features' `own_information`.
    """
    xp, fit, slopes = fits.block.device.xp, fits.model.fit, fits.slopes
    z, rows = xp.abs(slopes.coef[:, 0] * slopes.length), max(int(xp.count_nonzero(fit.weights)), 1)
    z /= xp.sqrt(own)
    log_pvalue = normal_log_tail(z * math.sqrt(1 - int(fit.rank) / rows))
    inflated = fit.weights / xp.maximum(1 - fit.leverage, 1e-6)
    for listed in fits.listed(np.flatnonzero(to_host(z > least_z))):
        share = xp.vecdot(squares := listed.unit**2, listed.on_rows(fit.weights))
        sums = bernoulli_sums(listed.unit, listed.on_rows(fits.model.bernoulli.mean), 1 - share)
        inflation = xp.vecdot(squares, listed.on_rows(inflated)) / share
        adjusted = pick(z, listed.features) / xp.sqrt(inflation)
        log_tail = two_sided_log_tail(sums, adjusted, normal_log_tail(adjusted))
        log_pvalue = put_cells(log_pvalue, (listed.features,), log_tail)
    return log_pvalue


def log_odds_ratios(
    fits: FeatureFits, own: Array, log_pvalue: Array, log_limit: float
) -> tuple[Array, Array]:
    """The estimates and their errors. Those above `log_limit` stay at the first Newton step.

    `own` is the features' `own_information`.
    """
    xp, model, slopes = fits.block.device.xp, fits.model, fits.slopes
    z, information = slopes.coef[:, 0] * slopes.length, float(xp.sum(model.fit.weights))
    odds = xp.stack([z, 1 + 0 * z, 0 * z], axis=1)  # the estimate, its error, and if it separates
    is_hit, skewness = log_pvalue < LOG_HIT, _skewness(fits, information)

    # The first step's error follows from the next two terms of the likelihood's Taylor series.
    imbalance = xp.vecdot(model.fit.weights, xp.abs(1 - 2 * model.bernoulli.mean))
    cubic = imbalance * skewness * z * z / (2 * information**1.5)
    error = cubic + (skewness**2 + 3) * xp.abs(z) ** 3 / (12 * information)
    rough = again = (is_hit | (error > WEAK_ERROR)) & (log_pvalue <= log_limit)
    for step in range(FIRTH_STEPS):
        for listed in fits.listed(np.flatnonzero(to_host(again))):
            start = pick(odds[:, 0], listed.features) * min(step, 1)
            found = _along_residual(listed, model, pick(z, listed.features), start)
            odds = put_cells(odds, (listed.features,), found)
        again = is_hit & (odds[:, 2] > 0)

    # That holds the covariates' coefficients fixed, which matters less to a rare feature.
    size = xp.where(is_hit, xp.abs(odds[:, 0]), xp.abs(z))  # z overstates a rare hit's effect
    error = size**3 / (4 * information) + xp.abs(odds[:, 0] - z) / (1 + skewness**2)
    rough &= ~xp.where(is_hit, error < HIT_ERROR, error < WEAK_ERROR)
    odds[:, 0] /= own
    odds[:, 1] /= xp.sqrt(own)
    for listed in fits.whole(np.flatnonzero(to_host(rough)), 1 + model.fit.basis.shape[1] // 2):
        found = _in_full(listed, model, pick(odds[:, 0], listed.features))
        odds = put_cells(odds, (listed.features, slice(2)), found)
    shrinkage = _matched_shrinkage(model)
    return odds[:, 0] * shrinkage / slopes.length, odds[:, 1] * shrinkage**0.5 / slopes.length


def _skewness(fits: FeatureFits, information: float) -> Array:
    """The size of each feature's skewness, or a guess where the sums do not give it."""
    xp, sums, total = fits.block.device.xp, fits.sums, information * fits.slopes.share
    mean = sums.cross[:, 0] * math.sqrt(information) / total
    variance = sums.squares / total - mean * mean
    size = xp.abs(sums.cubes / total - mean * (3 * variance + mean * mean)) / variance**1.5
    return xp.where((size < xp.inf) & (fits.model.covariates.effect is None), size, 3.0)


def _along_residual(listed: ListedRows, model: NullModel, z: Array, start: Array) -> Array:
    """The best multiple of each feature's residual, its error, and 1 if the feature separates.

    One that does gets Firth's penalty, as half a row of each class shared out by its leverages at
    the estimate `start`.
    """
    xp, unit, means = namespace(z), listed.unit, listed.on_rows(model.bernoulli.mean)
    rest = 1 - xp.vecdot(unit * unit, listed.on_rows(model.fit.weights))
    separated, every = (
        xp.astype(_separates(listed, model), xp.float64),
        model.fit.device.arange(z.shape[0]),
    )
    sums = penalised = bernoulli_sums(unit, means, rest)
    if xp.any(separated > 0):
        log_odds = listed.on_rows(model.bernoulli.log_odds) + start[:, None] * unit
        leverage = unit * unit * probabilities(log_odds)[1]
        leverage *= (separated / (xp.sum(leverage, axis=1) + rest))[:, None]
        z = z + xp.vecdot(unit * leverage, 0.5 - means)
        penalised = bernoulli_sums(unit, means, rest, 1 + leverage)
    t = solve_saddlepoint(penalised, z, every).t
    return xp.stack([t, sums.cumulants(t, every)[2] ** -0.5, separated], axis=1)


def _separates(listed: ListedRows, model: NullModel) -> Array:
    """Whether no value of a feature in one class lies beyond any of its values in the other."""
    xp, y, lowest, highest = namespace(listed.unit), model.bernoulli.y, [], []
    for label in (0.0, 1.0):
        own = listed.present & (listed.on_rows(y) == label)
        low = xp.min(xp.where(own, listed.values, xp.inf), axis=1)
        high = xp.max(xp.where(own, listed.values, -xp.inf), axis=1)
        if listed.rows is not None:  # the rows that are not listed hold 0
            size = xp.count_nonzero((y == label) & (model.fit.weights > 0))
            has_zero = xp.count_nonzero(own, axis=1) < size
            low = xp.where(has_zero, xp.minimum(low, 0.0), low)
            high = xp.where(has_zero, xp.maximum(high, 0.0), high)
        lowest.append(low)
        highest.append(high)
    return (highest[0] <= lowest[1]) | (highest[1] <= lowest[0])


def _in_full(listed: ListedRows, model: NullModel, guess: Array) -> Array:
    """Maximum likelihood with all the covariates, or Firth's estimate where there is no maximum."""
    xp, (y, log_odds, *_), effect = namespace(guess), model.bernoulli, model.covariates.effect
    basis = xp.broadcast_to(model.plain_basis, (*listed.unit.shape, model.fit.basis.shape[1]))
    design = xp.concat([basis.mT, listed.unit[:, None, :]], axis=1).mT
    fit = fit_logistic(design, y, listed.present, log_odds + guess[:, None] * listed.unit, effect)
    odds = xp.stack([guess + fit.coef[:, -1], fit.factor[:, -1, -1]], axis=1)
    if len(some := np.flatnonzero(to_host(fit.separated))):
        present = pick(listed.present, some)
        fit = fit_logistic(pick(design, some), y, present, log_odds, effect, firth=True)
        odds = put_cells(odds, (some,), xp.stack([fit.coef[:, -1], fit.factor[:, -1, -1]], axis=1))
    return odds


def _matched_shrinkage(model: NullModel) -> float:
    """An intercept for each matched set of m rows inflates log odds ratios by about m / (m - 1).

    For pairs the factor is exactly 2 (Breslow 1981), so undoing it gives the conditional estimate.
    """
    xp, fit = model.fit.device.xp, model.fit
    levels, rows = int(fit.rank - xp.count_nonzero(fit.kept)), int(xp.count_nonzero(fit.weights))
    return 1 - levels / rows if 0 < rows <= MATCHED_ROWS * levels else 1.0
