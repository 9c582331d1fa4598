"""LR-SIS, PC-SIS and IG-SIS: three scores of the same contingency tables."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._backend import Array, chi2_log_tail, device_of, namespace
from .._stats import Calibration, Tables, most_enriched, pearson
from .scores import Scores
from .tabulate import Block, Piece, Tabulator


@dataclass(frozen=True)
class TableScorer:
    tabulator: Tabulator
    method: str
    calibration: Calibration
    min_count: int

    def __call__(self, block: Block, data: Any) -> Iterator[tuple[np.ndarray, Scores]]:
        for piece in self.tabulator.pieces(block, data):
            yield piece.columns, self.score(piece, self.tables(piece))

    def tables(self, piece: Piece) -> Tables:
        return piece.tables(self.tabulator.reading.missing_is_level, self.tabulator.strata)

    def score(self, piece: Piece, tables: Tables) -> Scores:
        xp = namespace(tables.cells)
        test = self.calibration.test(tables)
        statistic, scale, log_tail, log_pvalue = test.g, test.scale, test.log_tail, test.log_pvalue
        if self.method == "chi2":
            statistic, scale = tables.total(pearson(tables)), xp.ones_like(scale)
            log_tail = chi2_log_tail(statistic, xp.astype(xp.maximum(test.df, 1), xp.float64))
            # A cell with a tiny expected count inflates X2 far more than G.
            log_pvalue = (
                xp.maximum(log_tail, log_pvalue) if self.calibration.calibrate else log_tail
            )

        level_totals = tables.total(tables.level_totals)
        n_obs = tables.total(tables.n_obs)
        n_levels = xp.count_nonzero(level_totals, axis=0)
        score = statistic / xp.astype(n_obs, xp.float64)
        if self.method == "ig":
            score /= 2 * xp.log(xp.astype(n_levels, xp.float64))
        testable = (test.df > 0) & varies_enough(level_totals, n_obs, self.min_count)
        enriched = most_enriched(tables, highest_level(level_totals))
        return Scores(
            score,
            statistic,
            test.df,
            log_pvalue,
            log_tail,
            scale,
            n_obs,
            n_levels,
            piece.levels.binned,
            enriched,
            testable,
        )


def varies_enough(level_totals: Array, n_obs: Array, min_count: int) -> Array:
    xp = namespace(level_totals)
    return n_obs - xp.max(level_totals, axis=0) >= min_count


def highest_level(level_totals: Array) -> Array:
    device = device_of(level_totals)
    levels = device.arange(level_totals.shape[0], dtype=level_totals.dtype)[:, None]
    return device.xp.max(device.xp.minimum(level_totals, 1) * levels, axis=0)
