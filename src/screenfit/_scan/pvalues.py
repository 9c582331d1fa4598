"""All the tests of one block of features against one null model."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._backend import Array, pick, put_cells, sort_rows, t_tail, to_host
from .._blocks import Scheduler
from .._data import Block, Products, tiles
from .._linear import (
    CLASSICAL,
    COVARIANCES,
    Covariance,
    Noise,
    NullModel,
    fit_classes,
    fit_numbers,
    minor_count,
    own_information,
)
from .._stats import Bins, bin_rows, normal_log_tail, resampled_sums, two_sided_log_tail
from .logistic import log_odds_ratios, score_tests
from .slopes import FeatureFits, fit_slopes

LEAST_SCORE_ROWS = 20  # on fewer, the score test of two classes has almost no power
FEW_VALUES = 3
# A feature with missing values gets its own null model if it may be a hit, and would else have so
# large an error in its log p-value.
LOG_REFITTED, DRIFT_ERROR = math.log(2e-3), 0.15
LOG_SMALL = math.log(0.05)  # a larger p-value of least squares needs no allowance for the noise


class Tests(NamedTuple):
    """Arrays that broadcast to (features, responses). A fit that cannot be made is NaN."""

    coef: Array
    stderr: Array
    tvalue: Array
    pvalue: Array
    log_pvalue: Array
    correlation: Array  # given the covariates, on the feature's own rows
    df_resid: Array  # int64
    n_obs: Array  # int64


@dataclass(frozen=True)
class TestOptions:
    """How features are tested."""

    covariance: Covariance | None = None  # asks for the plain linear model, with these errors
    min_count: int = 1  # a feature with a smaller minor count gets no p-value
    estimates: bool = True  # if False, a log odds ratio is left at one Newton step from the null
    least_z: float = 1.96  # a smaller logistic score keeps its normal tail


def test_block(
    block: Block, model: NullModel, sums: Products, options: TestOptions, log_limit: float = 0.0
) -> Tests:
    """Tests whose log p-value is above `log_limit` are of no interest, and may be left rough."""
    xp, covariance = block.device.xp, options.covariance or CLASSICAL
    fits = fit_slopes(block, model, sums, covariance)
    slopes, testable = fits.slopes, fits.slopes.df > 0
    if (least := max(options.min_count, covariance.least_minor_count)) > 1:
        testable &= ~_is_rare(fits, least)
    if model.classes is None:
        coef, stderr, tvalue = slopes.coef, slopes.stderr, slopes.coef / slopes.stderr
        pvalue, log_pvalue = t_tail(tvalue, xp.where(testable, slopes.df, xp.nan)[:, None])
        if model.noise is not None:
            log_pvalue = _allow_for_noise(fits, model.noise, log_pvalue, log_limit)
            pvalue = xp.exp(log_pvalue)
    else:
        coef, stderr, log_pvalue = (one[:, None] for one in _logistic(fits, options, log_limit))
        tvalue, log_pvalue = coef / stderr, xp.where(testable[:, None], log_pvalue, xp.nan)
        pvalue = xp.exp(log_pvalue)
    counts = xp.maximum(slopes.df, 0.0), model.count - sums.missing
    df, n_obs = (xp.astype(one, xp.int64)[:, None] for one in counts)
    return Tests(coef, stderr, tvalue, pvalue, log_pvalue, slopes.correlation, df, n_obs)


def _logistic(fits: FeatureFits, options: TestOptions, log_limit: float) -> list[Array]:
    """Each feature's log odds ratio, its error and its log p-value."""
    block, model, _, slopes = fits
    has_few_rows = model.count < LEAST_SCORE_ROWS
    own = own_information(slopes.drift, model.bernoulli.mean, model.fit.weights)
    log_pvalue = score_tests(fits, own, options.least_z)
    coef, stderr = slopes.coef[:, 0] / own, 1 / (slopes.length * own**0.5)
    if options.estimates:
        coef, stderr = log_odds_ratios(fits, own, log_pvalue, 0.0 if has_few_rows else log_limit)
    if has_few_rows:
        return [coef, stderr, _on_few_rows(block, model, log_pvalue)]
    found = [coef, stderr, log_pvalue]
    # A drift changes a log p-value by about as large a share of it.
    error = block.device.xp.abs(slopes.drift * log_pvalue)
    for at in np.flatnonzero(to_host((log_pvalue < LOG_REFITTED) & (error > DRIFT_ERROR))).tolist():
        for whole, refitted in zip(found, _on_own_rows(fits, at, options), strict=True):
            whole[at] = refitted[0]
    return found


def _on_own_rows(fits: FeatureFits, feature: int, options: TestOptions) -> list[Array]:
    """`_logistic` for one feature, beside a null model of just the rows on which it is present."""
    block, model = fits.block.narrow(slice(feature, feature + 1)), fits.model
    used = model.used & ~np.isnan(to_host(block.floats(np.array([0])))[0])
    model = fit_classes(model.bernoulli.y, model.covariates, used, Scheduler(block.device, 1), True)
    fits = fit_slopes(block, model, block.products([model.weighting])[0], CLASSICAL)
    return _logistic(fits, options, 0.0)


def _allow_for_noise(fits: FeatureFits, noise: Noise, log_pvalue: Array, log_limit: float) -> Array:
    """The classical log p-values, for responses whose noise is not normal or not constant.

    The score of a feature is the sum over rows of x_i times noise_i. Where the classical p-value is
    small, the saddlepoint tail of that sum replaces it if it is larger.
    """
    model, slopes, device = fits.model, fits.slopes, fits.block.device
    small = (log_pvalue <= min(LOG_SMALL, log_limit)) & device.put(noise.table_of >= 0)
    xp, (feature, response) = device.xp, map(to_host, device.xp.nonzero(small))
    if not len(feature):
        return log_pvalue

    # Responses of constant spread share a feature's binned coefficients.
    keys = feature * noise.scales.shape[0] + noise.scale_of[response]
    keys, key_of = np.unique(keys, return_inverse=True)
    bins, spread, place = _binned(fits, noise.scales, *np.divmod(keys, noise.scales.shape[0]))
    # The noise is taken to be as wide as on all rows, or on the feature's own if that is wider.
    sigma = pick(model.lengths, response) / math.sqrt(model.df)
    on_all = pick(slopes.coef, feature, response) * pick(slopes.length, feature) / sigma
    on_own = pick(slopes.correlation, feature, response) * xp.sqrt(pick(slopes.df, feature) + 1)
    z = xp.minimum(xp.abs(on_all), xp.abs(on_own)) / pick(spread, place[key_of])
    varies, found = device.put(noise.scale_of[response] > 0), []
    normal = xp.where(varies, normal_log_tail(z), -xp.inf)
    # A score is divided by the residuals' own spread, which counts as for normal noise at most.
    thinning = xp.minimum(pick(noise.tables.kurtosis, noise.table_of[response]) + 2, 2.0)
    thinning = xp.where(varies, 0.0, thinning / (8 * model.df))
    for some in tiles(len(feature), bins.counts.shape[1], device):
        own = Bins(*(pick(one, place[key_of[some]]) for one in bins))
        sums = resampled_sums(own, noise.tables, device.put(noise.table_of[response[some]]))
        found.append(two_sided_log_tail(sums, z[some], normal[some], thinning[some]))
    larger = xp.maximum(xp.concat(found), pick(log_pvalue, feature, response))
    return put_cells(log_pvalue, (feature, response), larger)


def _binned(
    fits: FeatureFits, scales: Array, features: np.ndarray, scale_of: np.ndarray
) -> tuple[Bins, Array, np.ndarray]:
    """The coefficients of the scores of features (in rising order), each under one of the scales.

    Also each score's standard deviation relative to a constant spread, and its row in the two.
    """
    device, found, order = fits.block.device, [], []
    xp = device.xp
    for listed in fits.listed(np.unique(features)):
        order.append(own := np.flatnonzero(np.isin(features, listed.features)))
        within = np.searchsorted(listed.features, features[own])
        for some in tiles(len(own), listed.unit.shape[1], device, 4):
            terms, at = listed.unit, scale_of[own[some]]
            spread = device.full(len(at), 1.0, xp.float64)
            if scale_of[own].any() or len(at) < len(own):
                terms = pick(terms, within[some])
                squares = xp.vecdot(terms, terms)
                if listed.rows is None:
                    terms *= pick(scales, at)
                else:
                    terms *= pick(scales, at[:, None], to_host(listed.rows)[within[some]])
                spread = xp.sqrt(xp.vecdot(terms, terms) / squares)
            counts, means = bin_rows(terms)
            found.append((counts, means / spread[:, None], spread))
    counts, means, spread = map(xp.concat, zip(*found, strict=True))
    return Bins(counts, means), spread, np.argsort(np.concatenate(order))


def _on_few_rows(block: Block, model: NullModel, log_pvalue: Array) -> Array:
    """The guarded linear test, in place of the score test, for features of many values."""
    xp, y = block.device.xp, model.bernoulli.y[:, None]
    (linear,) = fit_numbers(y, model.covariates, model.used, Scheduler(block.device, 1), True)
    options = TestOptions(COVARIANCES["guarded"])
    guarded = test_block(block, linear, block.products([linear.weighting])[0], options).log_pvalue
    many = []
    for some in tiles(block.shape[1], block.shape[0], block.device, 8):
        values = sort_rows(xp.where(model.weighting.used, block.floats(np.r_[some]), xp.nan))
        many.append(xp.count_nonzero(values[:, 1:] > values[:, :-1], axis=1) >= FEW_VALUES)
    return xp.where(xp.concat(many) & ~xp.isnan(guarded[:, 0]), guarded[:, 0], log_pvalue)


def _is_rare(fits: FeatureFits, least: int) -> Array:
    """Which features have a minor count under `least`."""
    block, model, sums, _ = fits
    xp, rare = block.device.xp, sums.moved < least
    # With `least` rows at the origin and as many off it, no value can hold nearly all of them.
    unsure = np.flatnonzero(to_host(~rare & (model.count - sums.missing - sums.moved < least)))
    height, first = block.shape[0], int(model.used.argmax())
    for stop in (min(first + 4 * least, height), height):  # the first rows clear most features
        still = [unsure[:0]]
        for some in tiles(len(unsure), stop, block.device, 16):
            x = block.floats(unsure[some], slice(0, stop))
            x = xp.where(model.weighting.used[:stop], x, xp.nan)
            still.append(unsure[some][to_host(minor_count(x.T, least) < least)])
        unsure = np.concatenate(still)
    return put_cells(rare, (unsure,), block.device.full(len(unsure), True, xp.bool))
