"""P-values for G that hold on thin tables."""

import math
import threading
from typing import NamedTuple

import numpy as np

from .._backend import (
    LAST_AXIS,
    Array,
    Device,
    any_true,
    chi2_log_tail,
    device_of,
    fused,
    namespace,
    put_columns,
    to_host,
)
from .null_mean import null_mean_g
from .tables import CountTerms, Tables
from .thin import MAX_DF, SMOOTH_FLOOR, MarginMemo, Margins, SummedNulls, build_nulls, thin_log_tail

THICK_COUNT = 20.0  # with this much expected in every cell, the chi-square tail is sharp
SMALL_TABLE = 200
MIN_EXCESS = 2.0
STRATA_LEVEL = 0.02
SELDOM_FILLED, SKEWED_SHARE, MAX_STRATUM_DF = 0.5, 0.34, 9


class TableTest(NamedTuple):
    """One entry for each feature. Where df is 0 the tails mean nothing."""

    statistic: Array
    df: Array
    scale: Array  # what the statistic is divided by before its tail is taken
    log_tail: Array  # which ranks the features
    log_pvalue: Array


class Calibration:
    """Tests the tables of one call. Its blocks share this object, from several threads."""

    def __init__(self, rows: int, device: Device, calibrate: bool) -> None:
        self.terms = CountTerms(rows, device)
        self.calibrate = calibrate
        self.nulls, self.sums = MarginMemo(build_nulls), SummedNulls()
        # Thin tables take many short steps, so two threads on them would only fight for the GIL.
        self.turn = threading.Lock()
        self._arguments = rows, device, calibrate

    def __reduce__(self) -> tuple[type, tuple[int, Device, bool]]:
        return Calibration, self._arguments  # another process starts its own memos and locks

    def test(self, tables: Tables, pvalues: bool = True) -> TableTest:
        """Statistics, df and null means add up over the strata.

        Without `pvalues`, the tail that ranks the features stands in for them, which costs less.
        """
        xp = namespace(tables.cells)
        g, log_probability = self.terms.total_likelihood(tables)
        df = tables.total(tables.df)
        mean = tables.total(null_mean_g(tables)) if self.calibrate else df
        scaled, tail_df, scale = _scaled(g, df, mean)
        log_tail = chi2_log_tail(scaled, tail_df, tables.most_df)
        test = TableTest(g, df, scale, log_tail, log_tail)
        if not self.calibrate:
            return test
        log_pvalue = log_tail
        if pvalues:
            smooth = log_tail if tables.strata == 1 else _widened_tail(g, tail_df, scale)
            test = test._replace(log_pvalue=xp.maximum(smooth, log_probability + SMOOTH_FLOOR))
            log_pvalue = self._sharpen(tables, test, mean, log_probability)
        return TableTest(g, df, scale, log_tail, xp.minimum(log_pvalue, 0.0))

    def _sharpen(
        self, tables: Tables, test: TableTest, mean: Array, log_probability: Array
    ) -> Array:
        """The log p-values, with those of thin tables taken from the null of their margins."""
        device = device_of(test.statistic)
        all_at_once = tables.strata == 1 and not device.threaded  # costs a GPU less than picking
        if all_at_once and not any_true(_is_thin(tables, test.statistic, mean)):
            return test.log_pvalue
        xp, excess = device.xp, test.statistic - mean
        wanted = excess > MIN_EXCESS
        if tables.strata > 1:  # the sum's null costs more, so it is kept for where it counts
            small = (tables.total(tables.n_obs) <= SMALL_TABLE) & (test.df <= MAX_DF)
            wanted &= small | (test.log_tail < math.log(STRATA_LEVEL))
        (features,) = xp.nonzero(wanted)
        if features.shape[0] == 0:
            return test.log_pvalue
        levels, classes = _margins_of(tables, features)
        (thin,) = xp.nonzero(
            _needs_own_null(levels, classes, xp.take(excess, features), xp.take(test.df, features))
        )
        if thin.shape[0] == 0:
            return test.log_pvalue

        features = xp.take(features, thin)
        margins = Margins(
            *(to_host(one).reshape(one.shape[0], -1) for one in _margins_of(tables, features))
        )
        g, mean, smooth, floor = (
            to_host(xp.take(one, features))
            for one in (test.statistic, mean, test.log_pvalue, log_probability)
        )
        with self.turn:
            if tables.strata == 1:
                own = thin_log_tail(self.nulls, margins, g, mean, floor)
                own = np.where(np.isnan(own), smooth, own)
            else:
                own = np.maximum(self.sums.log_tail(margins, g, mean, smooth), floor)
        return put_columns(test.log_pvalue, features, device.put(own))


@fused(LAST_AXIS)
def _scaled(g: Array, df: Array, mean: Array) -> tuple[Array, Array, Array]:
    """G with any excess of its null mean divided out, the df of its tail, and the divisor."""
    xp = namespace(g)
    tail_df = xp.astype(xp.maximum(df, 1), xp.float64)
    scale = xp.maximum(xp.astype(mean, xp.float64, copy=False) / tail_df, 1.0)
    return g / scale, tail_df, scale


@fused(LAST_AXIS)
def _is_thin(tables: Tables, g: Array, mean: Array) -> Array:
    """Which features `_sharpen` would change, if there is one stratum."""
    margins = tables.level_totals[:, :, None], tables.class_totals[:, :, None]
    return (g - mean > MIN_EXCESS) & _needs_own_null(*margins, g - mean, tables.df)


def _widened_tail(g: Array, df: Array, scale: Array) -> Array:
    """Tiny strata raise the variance of G by more than its mean implies, and that adds up."""
    xp = namespace(g)
    scaled = g / scale
    return chi2_log_tail(xp.minimum(scaled, df + (scaled - df) / xp.sqrt(scale)), df)


def _margins_of(tables: Tables, features: Array) -> list[Array]:
    """Level and class totals as (totals, features, strata). One feature may stand for all."""
    xp = namespace(features)

    def chosen(totals: Array) -> Array:
        by_stratum = xp.reshape(totals, (totals.shape[0], tables.strata, -1))
        if totals.shape[1] > 1:
            by_stratum = xp.take(by_stratum, features, axis=2)
        return xp.permute_dims(by_stratum, (0, 2, 1))

    return [chosen(tables.level_totals), chosen(tables.class_totals)]


def _needs_own_null(levels: Array, classes: Array, excess: Array, df: Array) -> Array:
    """Which features have a thin stratum, for a G that is `excess` above its mean.

    The chi-square tail fails once G is large enough to have emptied a cell, which adds about twice
    the cell's expected count. Near the mean, where p-values are large, it is left alone.
    """
    xp = namespace(excess)
    level, in_class = (
        xp.astype(xp.min(xp.where(totals > 0, totals, xp.max(totals)), axis=0), xp.float64)
        for totals in (levels, classes)
    )
    n = xp.astype(xp.sum(classes, axis=0), xp.float64)
    least_expected = level * (in_class / n)
    reached = (excess[:, None] > 2 * least_expected - MIN_EXCESS) | (n <= SMALL_TABLE)
    thin = xp.any((least_expected < THICK_COUNT) & reached, axis=1)
    own_df = (xp.count_nonzero(levels, axis=0) - 1) * (xp.count_nonzero(classes, axis=0) - 1)
    if levels.shape[2] == 1:  # on 1 df, G moves in long steps, and its exact tail costs little
        return thin | ((own_df == 1) & (least_expected < THICK_COUNT))[:, 0]
    # Over many strata, it fails only where a rare level meets a rare class in narrow tables.
    skewed = xp.maximum(level, in_class) < SKEWED_SHARE * n
    seldom = xp.any((least_expected < SELDOM_FILLED) & skewed & (own_df > 0), axis=1)
    return xp.where(df <= MAX_DF, thin, seldom & (xp.max(own_df, axis=1) <= MAX_STRATUM_DF))
