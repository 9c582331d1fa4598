"""The score test and the log odds ratio of each feature, for a response of two classes.

The estimate is found with as little work as its accuracy needs. One Newton step from the null
serves a weak feature. The next choice maximises the likelihood along the feature's residual, which
is the saddlepoint of its score. A strong feature is refitted together with all the covariates.
"""

import math
from typing import NamedTuple

import numpy as np

from .._backend import Array, namespace, pick, put_cells, special, to_host
from .._linear import NullModel, fit_logistic
from .._stats import BernoulliSums, solve_saddlepoint, two_sided_log_tail
from .residuals import FeatureRows, ListedRows

LOG_HIT = math.log(1e-3)
# The error that an estimate is allowed, in standard errors.
WEAK_ERROR, HIT_ERROR = 0.1, 0.002
MATCHED_ROWS = 6  # levels with no more rows than this, on average, are matched sets


class Odds(NamedTuple):
    """For each feature, in units in which its score has a variance of 1."""

    coef: Array
    stderr: Array


def logistic_tests(
    rows: FeatureRows, least_z: float, estimates: bool, log_limit: float
) -> tuple[Array, Array, Array]:
    """Each feature's log odds ratio, its standard error, and the score test's log p-value.

    A score beyond `least_z` gets its own variance and the saddlepoint tail. An estimate stays at
    its first Newton step without `estimates`, or if its p-value is above `log_limit`.
    """
    model, slopes, xp = rows.model, rows.slopes, rows.block.device.xp
    z, weighted_rows = slopes.coef[:, 0] * slopes.length, int(xp.count_nonzero(model.fit.weights))
    # Fitting the covariates shrinks the score's variance by about the mean leverage.
    log_pvalue = _normal_log_tail(z * math.sqrt(1 - int(model.fit.rank) / max(weighted_rows, 1)))
    odds, errors = Odds(z + 0.0, 1 + 0 * z), _Errors(rows, z)
    small, rough = to_host(xp.abs(z) > least_z), to_host(errors.of_first_step() > WEAK_ERROR)
    rough &= estimates & (small | to_host(log_pvalue <= log_limit))

    refitted = [np.zeros(0, np.int64)]
    for listed in rows.listed(np.flatnonzero(small | rough)):
        features, own_z = listed.features, pick(z, listed.features)
        sums, inflation = _score_sums(listed, model)
        adjusted = xp.where(xp.abs(own_z) > least_z, xp.abs(own_z) / xp.sqrt(inflation), xp.nan)
        log_tail = two_sided_log_tail(sums, adjusted)
        log_tail = xp.where(xp.isnan(log_tail), _normal_log_tail(adjusted), log_tail)
        log_tail = xp.where(xp.isnan(adjusted), pick(log_pvalue, features), log_tail)
        log_pvalue = put_cells(log_pvalue, (features,), log_tail)

        is_hit, wanted = to_host(log_tail < LOG_HIT), to_host(log_tail <= log_limit) & estimates
        if len(some := np.flatnonzero(wanted & (rough[features] | is_hit))):
            found, separated = _along_residual(listed, model, sums, own_z, some)
            odds = _with(odds, features[some], found)
            error = to_host(errors.along_residual(features[some], found.coef))
            again = ~(error < np.where(is_hit[some], HIT_ERROR, WEAK_ERROR))
            refitted.append(features[some][again | (separated & is_hit[some])])

    depth = 2 + model.fit.basis.shape[1]
    for listed in rows.whole(np.sort(np.concatenate(refitted)), depth // 2):
        odds = _with(
            odds, listed.features, _in_full(listed, model, pick(odds.coef, listed.features))
        )
    shrinkage = _matched_shrinkage(model, weighted_rows) if estimates else 1.0
    coef, stderr = odds.coef * shrinkage, odds.stderr * math.sqrt(shrinkage)
    return coef / slopes.length, stderr / slopes.length, log_pvalue


def _normal_log_tail(z: Array) -> Array:
    return special("log_ndtr", -namespace(z).abs(z)) + math.log(2)


def _with(odds: Odds, features: np.ndarray, found: Odds) -> Odds:
    return Odds(*(put_cells(old, (features,), new) for old, new in zip(odds, found, strict=True)))


def _score_sums(listed: ListedRows, model: NullModel) -> tuple[BernoulliSums, Array]:
    """The scores as sums over rows, and the factor that leverage adds to the variance of each.

    A fit draws each probability towards its row's class, so p (1 - p) is too small by a factor of
    about 1 - leverage. In matched pairs that is a half.
    """
    assert model.classes is not None
    xp, weights = namespace(listed.unit), listed.on_rows(model.fit.weights)
    squares = listed.unit * listed.unit
    share = xp.vecdot(squares, weights)
    inflated = weights / xp.maximum(1 - listed.on_rows(model.fit.leverage), 1e-6)
    sums = BernoulliSums(listed.unit, listed.on_rows(model.classes.mean), 1 - share)
    return sums, xp.vecdot(squares, inflated) / share


class _Errors:
    """Roughly how far the cheaper estimates are from the full one, in standard errors."""

    def __init__(self, rows: FeatureRows, z: Array) -> None:
        model, sums, xp = rows.model, rows.sums, namespace(z)
        assert model.classes is not None
        self.z, self.information = z, float(xp.sum(model.fit.weights))
        self.imbalance = xp.vecdot(model.fit.weights, xp.abs(1 - 2 * model.classes.mean))
        self.skewness = xp.full_like(z, 3.0)  # a guess, where the sums do not hold the mean
        if model.covariates.effect is None:
            total = self.information * rows.slopes.share
            mean = sums.cross[:, 0] * math.sqrt(self.information) / total
            variance = sums.squares / total - mean * mean
            third = sums.cubes / total - mean * (3 * variance + mean * mean)
            known = xp.abs(third) / variance**1.5
            self.skewness = xp.where(known < xp.inf, known, self.skewness)

    def of_first_step(self) -> Array:
        """By the next two terms of the likelihood's Taylor series."""
        xp, squares = namespace(self.z), self.z * self.z
        cubic = self.imbalance * self.skewness * squares / (2 * self.information**1.5)
        return cubic + (self.skewness**2 + 3) * squares * xp.abs(self.z) / (12 * self.information)

    def along_residual(self, features: np.ndarray, coef: Array) -> Array:
        """From holding the covariates' coefficients fixed, which matters less to a rare feature."""
        xp, z, skewness = namespace(coef), pick(self.z, features), pick(self.skewness, features)
        return xp.abs(coef - z) / (1 + skewness**2) + xp.abs(z) ** 3 / (4 * self.information)


def _along_residual(
    listed: ListedRows, model: NullModel, sums: BernoulliSums, z: Array, some: np.ndarray
) -> tuple[Odds, np.ndarray]:
    """The best multiple of the residual of some of the features, and whether each separates.

    One that does gets Firth's penalty, as half a row of each class shared out by leverage.
    """
    xp, which = namespace(z), model.fit.device.put(some)
    separated = _separates(listed, model, some)
    if not xp.any(separated):
        t, _, variance = solve_saddlepoint(sums, xp.take(z, which), which)
        return Odds(t, variance**-0.5), to_host(separated)
    marks = put_cells(xp.zeros_like(z), (some,), xp.astype(separated, xp.float64))
    leverage = listed.unit**2 * listed.on_rows(model.fit.weights) * marks[:, None]
    target = z + xp.vecdot(listed.unit * leverage, 0.5 - sums.means)
    penalised = BernoulliSums(listed.unit, sums.means, sums.normal_variance, 1 + leverage)
    t, _, variance = solve_saddlepoint(penalised, xp.take(target, which), which)
    variance = xp.where(separated, sums.cumulants(t, which).variance, variance)
    return Odds(t, variance**-0.5), to_host(separated)


def _separates(listed: ListedRows, model: NullModel, some: np.ndarray) -> Array:
    """Whether no value of a feature in one class lies beyond any of its values in the other."""
    assert model.classes is not None
    xp, y = namespace(listed.unit), listed.on_rows(model.classes.y)
    values, present = pick(listed.values, some), pick(listed.present, some)
    y, lowest, highest = y if listed.rows is None else pick(y, some), [], []
    for label in (0.0, 1.0):
        own = present & (y == label)
        low = xp.min(xp.where(own, values, xp.inf), axis=1)
        high = xp.max(xp.where(own, values, -xp.inf), axis=1)
        if listed.rows is not None:  # the rows that are not listed hold 0
            size = xp.count_nonzero((model.classes.y == label) & (model.fit.weights > 0))
            has_zero = xp.count_nonzero(own, axis=1) < size
            low = xp.where(has_zero, xp.minimum(low, 0.0), low)
            high = xp.where(has_zero, xp.maximum(high, 0.0), high)
        lowest.append(low)
        highest.append(high)
    return (highest[0] <= lowest[1]) | (highest[1] <= lowest[0])


def _in_full(listed: ListedRows, model: NullModel, guess: Array) -> Odds:
    """Maximum likelihood with all the covariates, or Firth's estimate where there is no maximum."""
    assert model.classes is not None
    xp, (y, log_odds, *_), effect = namespace(guess), model.classes, model.covariates.effect
    basis = xp.broadcast_to(model.plain_basis, (*listed.unit.shape, model.fit.basis.shape[1]))
    design = xp.concat([basis.mT, listed.unit[:, None, :]], axis=1).mT
    fit = fit_logistic(design, y, listed.present, log_odds + guess[:, None] * listed.unit, effect)
    odds = Odds(guess + fit.coef[:, -1], fit.factor[:, -1, -1] + 0.0)
    if len(some := np.flatnonzero(to_host(fit.separated))):
        fit = fit_logistic(
            pick(design, some), y, pick(listed.present, some), log_odds, effect, True
        )
        odds = _with(odds, some, Odds(fit.coef[:, -1], fit.factor[:, -1, -1]))
    return odds


def _matched_shrinkage(model: NullModel, weighted_rows: int) -> float:
    """An intercept for each matched set of m rows inflates log odds ratios by about m / (m - 1).

    For pairs the factor is exactly 2 (Breslow 1981), so undoing it gives the conditional estimate.
    """
    levels = int(model.fit.rank) - int(namespace(model.fit.kept).count_nonzero(model.fit.kept))
    return 1 - levels / weighted_rows if 0 < weighted_rows <= MATCHED_ROWS * levels else 1.0
