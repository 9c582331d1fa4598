"""P-values for G that hold on thin tables."""

import math
import threading
from functools import reduce
from typing import NamedTuple

import numpy as np

from .._backend.devices import Array, Device, device_of, namespace, to_host
from .._backend.ops import put_columns
from .._backend.tails import chi2_log_tail
from .contingency import CountTerms
from .null_mean import null_mean_g
from .tables import Tables
from .thin import build_nulls, own_log_tail
from .thin_memo import MarginMemo, Margins
from .thin_strata import LEAST_TAIL, MAX_DF, MAX_G, build_spectra, summed_log_tail

FLOOR = 1.5  # a smooth tail is raised to this many times the table's own probability
THICK_COUNT = 20.0  # with this much expected in every cell, the chi-square tail is sharp
SMALL_TABLE = 200
MIN_EXCESS = 2.0
STRATA_LEVEL = 0.02
MAX_THREADS = 3  # on thin tables at once, since each may need some 50 MB


class GTest(NamedTuple):
    """One entry for each feature. Where df is 0 the tails mean nothing."""

    g: Array
    df: Array
    scale: Array  # what G is divided by before its tail is taken
    log_tail: Array  # which ranks the features
    log_pvalue: Array


class Calibration:
    """Tests the tables of one call. Its blocks share this object, from several threads."""

    def __init__(self, rows: int, device: Device, calibrate: bool) -> None:
        self.terms = CountTerms(rows, device)
        self.calibrate = calibrate
        self.nulls, self.spectra = MarginMemo(build_nulls), MarginMemo(build_spectra)
        self.turn = threading.Semaphore(MAX_THREADS)
        self._arguments = rows, device, calibrate

    def __reduce__(self) -> tuple[type, tuple[int, Device, bool]]:
        return Calibration, self._arguments  # another process starts its own memos and locks

    def test(self, strata: list[Tables]) -> GTest:
        """Statistics, df and null means add up over the strata."""
        xp = namespace(strata[0].cells)
        g, log_probability = map(add_up, zip(*map(self.terms.likelihood, strata), strict=True))
        df = add_up([tables.df for tables in strata])
        tail_df = xp.astype(xp.maximum(df, 1), xp.float64)
        if not self.calibrate:
            log_tail = chi2_log_tail(g, tail_df)
            return GTest(g, df, xp.ones_like(g), log_tail, log_tail)

        means = [null_mean_g(tables) for tables in strata]
        scale = xp.maximum(add_up(means) / tail_df, 1.0)
        log_tail = chi2_log_tail(g / scale, tail_df)
        log_pvalue = log_tail if len(strata) == 1 else _widened_tail(g, tail_df, scale)
        log_pvalue = xp.maximum(log_pvalue, log_probability + math.log(FLOOR))
        log_pvalue = self._sharpen(
            strata, means, GTest(g, df, scale, log_tail, log_pvalue), log_probability
        )
        return GTest(g, df, scale, log_tail, xp.minimum(log_pvalue, 0.0))

    def _sharpen(
        self, strata: list[Tables], means: list[Array], test: GTest, log_probability: Array
    ) -> Array:
        """The log p-values, with those of thin tables taken from the null of their own margins."""
        device = device_of(test.g)
        xp, excess = device.xp, test.g - add_up(means)
        wanted = reduce(xp.logical_or, (needs_own_null(tables, excess) for tables in strata))
        if len(strata) > 1:  # a convolution costs more, so it is kept for where it counts
            small = add_up([tables.n_obs for tables in strata]) <= SMALL_TABLE
            wanted &= (test.df <= MAX_DF) & (small | (test.log_tail < math.log(STRATA_LEVEL)))
        (thin,) = xp.nonzero(wanted)
        if thin.shape[0] == 0:
            return test.log_pvalue

        def fetch(array: Array) -> np.ndarray:
            part = to_host(array if array.shape[-1] == 1 else xp.take(array, thin, axis=-1))
            return np.broadcast_to(part, (*array.shape[:-1], thin.shape[0]))

        margins = [
            Margins(fetch(tables.level_totals), fetch(tables.class_totals), fetch(mean))
            for tables, mean in zip(strata, means, strict=True)
        ]
        g, smooth, floor = fetch(test.g), fetch(test.log_pvalue), fetch(log_probability)
        if len(strata) == 1:
            with self.turn:
                own, slope = own_log_tail(self.nulls, margins[0], g)
            # An exact tail holds the table already; its floor only stands in where it underflows.
            own = np.where(np.isnan(own), smooth, own)
            floor = floor + math.log(FLOOR) * (slope < 0)
        else:
            with self.turn:
                own = summed_log_tail(self.spectra, margins, g)
            off_the_grid = (g > MAX_G) | (own <= math.log(LEAST_TAIL))
            own = np.where(off_the_grid, np.minimum(own, smooth), own)
        return put_columns(test.log_pvalue, thin, device.put(np.maximum(own, floor)))


def _widened_tail(g: Array, df: Array, scale: Array) -> Array:
    """Tiny strata raise the variance of G by more than its mean implies, and that adds up."""
    xp = namespace(g)
    scaled = g / scale
    return chi2_log_tail(xp.minimum(scaled, df + (scaled - df) / xp.sqrt(scale)), df)


def needs_own_null(tables: Tables, excess: Array) -> Array:
    """Which tables are thin, with a G that is `excess` above its mean.

    The chi-square tail fails once G is large enough to have emptied a cell, which adds about twice
    the cell's expected count. Near the mean, where p-values are large, it is left alone.
    """
    xp = namespace(excess)
    level, klass = (
        xp.astype(xp.min(xp.where(totals > 0, totals, xp.max(totals)), axis=0), xp.float64)
        for totals in (tables.level_totals, tables.class_totals)
    )
    n = xp.astype(tables.n_obs, xp.float64)
    least_expected = level * (klass / n)
    reached = (excess > 2 * least_expected - MIN_EXCESS) | (n <= SMALL_TABLE)
    return (least_expected < THICK_COUNT) & (excess > MIN_EXCESS) & reached


def add_up(arrays: "list[Array] | tuple[Array, ...]") -> Array:
    return sum(arrays[1:], arrays[0])
