"""All the tests of one block of features against one null model."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._backend import Array, put_cells, sort_rows, t_tail, to_host
from .._blocks import Scheduler
from .._data import Block, Products, tiles
from .._linear import COVARIANCES, Covariance, NullModel, fit_numbers, minor_count
from .classes import logistic_tests
from .numbers import allow_for_noise
from .residuals import FeatureRows
from .slopes import fit_slopes

LEAST_SCORE_ROWS = 20  # on fewer, the score test of two classes has almost no power
FEW_VALUES = 3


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
    xp, covariance = block.device.xp, options.covariance or COVARIANCES["classical"]
    slopes = fit_slopes(block, model, sums, covariance)
    rows, testable = FeatureRows(block, model, sums, slopes), slopes.df > 0
    if (least := max(options.min_count, covariance.least_minor_count)) > 1:
        testable &= ~_is_rare(block, model, sums, least)
    if model.classes is None:
        coef, stderr = slopes.coef, slopes.stderr
        tvalue = coef / stderr
        pvalue, log_pvalue = t_tail(tvalue, xp.where(testable, slopes.df, xp.nan)[:, None])
        if model.noise is not None:
            log_pvalue = allow_for_noise(rows, log_pvalue, log_limit)
            pvalue = xp.exp(log_pvalue)
    else:
        limit = 0.0 if model.count < LEAST_SCORE_ROWS else log_limit
        coef, stderr, log_pvalue = logistic_tests(rows, options.least_z, options.estimates, limit)
        if model.count < LEAST_SCORE_ROWS:
            log_pvalue = _on_few_rows(block, model, log_pvalue)
        coef, stderr = coef[:, None], stderr[:, None]
        tvalue, log_pvalue = coef / stderr, xp.where(testable, log_pvalue, xp.nan)[:, None]
        pvalue = xp.exp(log_pvalue)
    counts = (
        xp.astype(one, xp.int64)[:, None] for one in (xp.maximum(slopes.df, 0.0), slopes.n_obs)
    )
    return Tests(coef, stderr, tvalue, pvalue, log_pvalue, slopes.correlation, *counts)


def _on_few_rows(block: Block, model: NullModel, log_pvalue: Array) -> Array:
    """The guarded linear test, in place of the score test, for features of many values."""
    assert model.classes is not None
    xp, y = block.device.xp, model.classes.y[:, None]
    (linear,) = fit_numbers(y, model.covariates, model.used, Scheduler(block.device, 1), True)
    options = TestOptions(COVARIANCES["guarded"])
    guarded = test_block(block, linear, block.products([linear.weighting])[0], options).log_pvalue
    many = []
    for some in tiles(block.shape[1], block.shape[0], block.device, 8):
        values = sort_rows(xp.where(model.weighting.used, block.floats(np.r_[some]), xp.nan))
        many.append(xp.count_nonzero(values[:, 1:] > values[:, :-1], axis=1) >= FEW_VALUES)
    return xp.where(xp.concat(many) & ~xp.isnan(guarded[:, 0]), guarded[:, 0], log_pvalue)


def _is_rare(block: Block, model: NullModel, sums: Products, least: int) -> Array:
    """Which features have a minor count under `least`."""
    xp, rare = block.device.xp, sums.moved < least
    # With `least` rows at the origin and as many off it, no value can hold nearly all of them.
    unsure = np.flatnonzero(to_host(~rare & (model.count - sums.missing - sums.moved < least)))
    height, first = block.shape[0], int(model.used.argmax())
    for stop in (min(first + 4 * least, height), height):  # the first rows clear most features
        still = [unsure[:0]]
        for some in tiles(len(unsure), stop, block.device, 16):
            x = block.floats(unsure[some], slice(0, stop))
            x = xp.where(model.weighting.used[:stop], x, xp.nan)
            still.append(unsure[some][to_host(minor_count(x.T, None, least) < least)])
        unsure = np.concatenate(still)
    return put_cells(rare, (unsure,), block.device.full(len(unsure), True, xp.bool))
