"""P-values for G that hold on thin tables."""

import math
from typing import NamedTuple

from .._backend.devices import Array, Device, device_of, namespace, to_host
from .._backend.ops import put_columns
from .._backend.tails import chi2_log_tail
from .contingency import CountTerms
from .null_mean import null_mean_g
from .tables import Tables
from .thin import ThinNulls

FLOOR = 1.5  # a smooth tail is raised to this many times the table's own probability
THICK_COUNT = 20.0  # with this much expected in every cell, the chi-square tail is sharp
SMALL_TABLE = 200
MIN_EXCESS = 2.0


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
        self.thin_nulls = ThinNulls()

    def test(self, strata: list[Tables]) -> GTest:
        """Statistics, df and null means add up over the strata."""
        xp = namespace(strata[0].cells)
        g, log_probability = map(add_up, zip(*map(self.terms.likelihood, strata), strict=True))
        df = add_up([tables.df for tables in strata])
        tail_df = xp.astype(xp.maximum(df, 1), xp.float64)
        if not self.calibrate:
            log_tail = chi2_log_tail(g, tail_df)
            return GTest(g, df, xp.ones_like(g), log_tail, log_tail)

        null_mean = add_up([null_mean_g(tables) for tables in strata])
        scale = xp.maximum(null_mean / tail_df, 1.0)
        log_tail = chi2_log_tail(g / scale, tail_df)
        log_pvalue = xp.maximum(log_tail, log_probability + math.log(FLOOR))
        if len(strata) == 1:
            log_pvalue = self._sharpen(strata[0], g, null_mean, log_probability, log_pvalue)
        return GTest(g, df, scale, log_tail, xp.minimum(log_pvalue, 0.0))

    def _sharpen(
        self, tables: Tables, g: Array, null_mean: Array, log_probability: Array, log_pvalue: Array
    ) -> Array:
        """Replace the p-values of the tables that need the null of their own margins."""
        device = device_of(g)
        xp = device.xp
        (thin,) = xp.nonzero(needs_own_null(tables, g - null_mean))
        if thin.shape[0] == 0:
            return log_pvalue

        def of_thin(array: Array) -> Array:
            return array if array.shape[-1] == 1 else xp.take(array, thin, axis=-1)

        facts = tables.level_totals, tables.class_totals, g, null_mean
        found = device.put(self.thin_nulls.log_tail(*(to_host(of_thin(one)) for one in facts)))
        own, smooth, floor = found[0, :], found[1, :] < 0, of_thin(log_probability)
        # An exact tail holds the table already; its floor only stands in where it underflows.
        floor = xp.where(smooth, floor + math.log(FLOOR), floor)
        own = xp.where(xp.isnan(own), of_thin(log_pvalue), xp.maximum(own, floor))
        return put_columns(log_pvalue, thin, own)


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
