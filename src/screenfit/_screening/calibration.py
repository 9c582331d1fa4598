"""P-values for G that hold on thin tables."""

import math
from typing import NamedTuple

from .._backend.devices import Array, Device, namespace
from .._backend.tails import chi2_log_tail
from .contingency import CountTerms
from .null_mean import null_mean_g
from .tables import Tables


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

    def test(self, strata: list[Tables]) -> GTest:
        """Statistics, df and null means add up over the strata."""
        xp = namespace(strata[0].cells)
        g, log_probability = map(add_up, zip(*map(self.terms.likelihood, strata), strict=True))
        df = add_up([tables.df for tables in strata])
        tail_df = xp.astype(xp.maximum(df, 1), xp.float64)
        if not self.calibrate:
            log_tail = chi2_log_tail(g, tail_df)
            return GTest(g, df, xp.ones_like(g), log_tail, log_tail)

        scale = xp.maximum(add_up([null_mean_g(tables) for tables in strata]) / tail_df, 1.0)
        log_tail = chi2_log_tail(g / scale, tail_df)
        # No tail can be much smaller than the probability of the table itself.
        floor = xp.minimum(log_probability + math.log(2), 0.0)
        return GTest(g, df, scale, log_tail, xp.maximum(log_tail, floor))


def add_up(arrays: "list[Array] | tuple[Array, ...]") -> Array:
    return sum(arrays[1:], arrays[0])
