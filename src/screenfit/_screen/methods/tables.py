"""LR-SIS, PC-SIS and IG-SIS: three scores of the same contingency tables."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ..._backend import LAST_AXIS, LOOKUP, Array, chi2_log_tail, fusable, fused, namespace
from ..._data import Labelings
from ..._stats import (
    Calibration,
    PooledTest,
    Tables,
    TableTest,
    lookup_sum,
    most_enriched,
    pearson,
    pooled_cells,
)
from ..labelings import LabeledValues, Product, complete_counts, under_labelings
from ..permutations import Tally
from ..scores import Scores, rank_key
from ..tabulate import CountedColumns, Tabulator
from .method import ClassMethod, Group


class TableMethod(ClassMethod):
    """A statistic of a contingency table that is chi-square under independence.

    A subclass needs only a name, a title and `statistic`. It then has strata, permutations,
    repeated splits and p-values that hold on thin tables.
    """

    rank_by = "tail"

    def test(self, tables: Tables, calibration: Calibration, pvalues: bool = True) -> TableTest:
        """The chi-square tail. A calibrated p-value is at least that of G, whose null is known."""
        xp = namespace(tables.cells)
        statistic, df = tables.total(self.statistic(tables, calibration)), tables.total(tables.df)
        tail_df = xp.astype(xp.maximum(df, 1), xp.float64)
        log_tail = log_pvalue = chi2_log_tail(statistic, tail_df, tables.most_df)
        if pvalues and calibration.calibrate:  # a tiny expected count inflates X2 far more than G
            log_pvalue = xp.maximum(log_tail, calibration.test(tables).log_pvalue)
        return TableTest(statistic, df, xp.ones_like(statistic), log_tail, log_pvalue)

    def score(self, statistic: Array, n_obs: Array, n_levels: Array) -> Array:
        """The size of the association, from float64 arrays."""
        return statistic / n_obs

    def scores(self, group: Group) -> Scores:
        assert isinstance(group, CountedColumns)
        tables = group.tables(group.tabulator.strata)
        scores = self._of_tables(tables, group.tabulator, pvalues=True)
        enriched = most_enriched(tables, group.level_values(tables.pooled_level_totals))
        return scores._replace(binned=group.levels.binned, enriched=enriched)

    def keys(self, tables: Tables, tabulator: Tabulator) -> Array:
        return rank_key(self._of_tables(tables, tabulator, pvalues=False), self.rank_by)

    def tally(self, scores: Scores, tabulator: Tabulator) -> Tally:
        if not _pools_strata(tabulator):
            return super().tally(scores, tabulator)
        unscaled = scores._replace(scale=namespace(scores.scale).ones_like(scores.scale))
        return Tally(unscaled, 1 - scores.log_tail, False, tabulator.job.permutations)

    def relabeled(self, group: Group, labelings: Labelings) -> Iterator[LabeledValues]:
        """Within strata, a permutation is judged as the data are: by summed and pooled tests."""
        assert isinstance(group, CountedColumns)
        tabulator = group.tabulator
        if not _pools_strata(tabulator):
            yield from super().relabeled(group, labelings)
            return
        tables, calibration = group.tables(tabulator.strata), tabulator.calibration
        device, test = group.classes.device, self.test(tables, calibration, pvalues=False)
        xp, pooled = device.xp, PooledTest.of(tables)

        def additive(tables: Tables) -> Array:
            """The statistic, and then the cells that the pooled test needs."""
            cells = () if pooled is None else pooled_cells(tables)
            flat = (xp.reshape(one, (-1, tables.width)) for one in cells)
            return xp.concat([self.statistic(tables, calibration)[None, :], *flat])

        for positions, numbers, sums in under_labelings(group, labelings, additive):
            at = device.put(np.searchsorted(group.positions, positions))
            df = xp.astype(xp.maximum(xp.take(test.df, at), 1), xp.float64)
            scaled = sums[0, ...] / xp.take(test.scale, at)
            log_tail = chi2_log_tail(scaled, xp.broadcast_to(df, scaled.shape))
            if pooled is not None:
                cells = xp.reshape(sums[1:, ...], (4, -1, labelings.count, *scaled.shape))
                own = pooled.take(at)
                log_tail = own.either(log_tail, own.log_tail(*(cells[at, ...] for at in range(4))))
            yield positions, numbers, 1 - log_tail

    def _of_tables(self, tables: Tables, tabulator: Tabulator, pvalues: bool) -> Scores:
        """The scores that the tables alone give, which are all but `binned` and `enriched`."""
        xp, test = namespace(tables.cells), self.test(tables, tabulator.calibration, pvalues)
        log_tail, log_pvalue = test.log_tail, test.log_pvalue
        if tabulator.calibration.calibrate and (pooled := PooledTest.of(tables)) is not None:
            cells = (tables.total(one)[:, :, None, :] for one in pooled_cells(tables))
            shared = pooled.log_tail(*cells)[0, :]
            log_tail = pooled.either(log_tail, shared)
            log_pvalue = xp.minimum(pooled.either(log_pvalue, shared), 0.0)
        n_obs, least = tables.total(tables.n_obs), tabulator.job.min_count
        score, n_levels, testable = _summary(test, tables.pooled_level_totals, n_obs, self, least)
        return Scores(
            score=score,
            statistic=test.statistic,
            df=test.df,
            log_pvalue=log_pvalue,
            log_tail=log_tail,
            scale=test.scale,
            n_obs=n_obs,
            n_levels=n_levels,
            binned=None,
            enriched=None,
            testable=testable,
        )


@fused(LAST_AXIS)
def _summary(
    test: TableTest, level_totals: Array, n_obs: Array, method: TableMethod, min_count: int
) -> tuple[Array, Array, Array]:
    """Each feature's score and number of levels, and whether it can be tested."""
    xp = namespace(level_totals)
    n_levels = xp.count_nonzero(level_totals, axis=0)
    minor_count = n_obs - xp.max(level_totals, axis=0)
    sizes = xp.astype(n_obs, xp.float64), xp.astype(n_levels, xp.float64)
    testable = (test.df > 0) & (minor_count >= min_count)
    return method.score(test.statistic, *sizes), n_levels, testable


class Pearson(TableMethod):
    """Pearson's X2, divided by n."""

    name, title = "chi2", "PC-SIS"

    def statistic(self, tables: Tables, calibration: Calibration) -> Array:
        return pearson(tables)


class LikelihoodRatio(TableMethod):
    """The likelihood-ratio statistic G, divided by n."""

    name, title = "lr", "LR-SIS"

    def statistic(self, tables: Tables, calibration: Calibration) -> Array:
        return calibration.terms.likelihood(tables).g

    def test(self, tables: Tables, calibration: Calibration, pvalues: bool = True) -> TableTest:
        return calibration.test(tables, pvalues)

    def relabeled(self, group: Group, labelings: Labelings) -> Iterator[LabeledValues]:
        """G is a sum over cells, so a permutation's needs no table to be built."""
        assert isinstance(group, CountedColumns)
        tabulator, terms = group.tabulator, group.tabulator.calibration.terms
        merges_slots = group.missing_levels and group.missing_slots > 1
        needs_tables = merges_slots or labelings.holds_out_last or _pools_strata(tabulator)
        if needs_tables or not terms.tabulated:
            return super().relabeled(group, labelings)
        skipped = group.missing_slots - group.missing_levels

        def of_product(product: Product) -> Array:
            xp, level_totals = namespace(product.inner), product.slot_totals[skipped:, :]
            rows = xp.sum(level_totals, axis=0, keepdims=True, dtype=xp.int32)
            offset = (terms.sum(rows, 1) - terms.sum(level_totals, 1))[0, :]
            return sum_table_terms(*product, skipped, terms.table[0, :], offset, 2 * terms.unit)

        of_tables = partial(self.statistic, calibration=tabulator.calibration)
        return under_labelings(group, labelings, of_tables, of_product)


class InformationGain(LikelihoodRatio):
    """The mutual information G / 2n, divided by the log of the number of levels."""

    name, title, rank_by = "ig", "IG-SIS", "score"

    def score(self, statistic: Array, n_obs: Array, n_levels: Array) -> Array:
        return statistic / n_obs / (2 * namespace(statistic).log(n_levels))


def _pools_strata(tabulator: Tabulator) -> bool:
    return tabulator.strata > 1 and tabulator.calibration.calibrate


@fusable("permutations", when=lambda inner, *_: inner.size > 1 << 15)
@fused(slice(-2, None), slot_totals=LAST_AXIS, class_totals=slice(0), table=LOOKUP)
def sum_table_terms(
    inner: Array,
    slot_totals: Array,
    class_totals: Array,
    missing_slots: int,
    table: Array,
    offset: Array,
    factor: float,
) -> Array:
    """factor * (sum of table[cell] - sum of table[class total] + offset), for each table.

    The first `missing_slots` are left out of the tables. The result is (permutations, columns).
    """
    xp = namespace(inner)
    tables = Tables.of_grid(
        complete_counts(inner, slot_totals, class_totals)[missing_slots:, ...],
        None if missing_slots else class_totals,
    )
    sums = lookup_sum(tables.cells, table[None, :]) - lookup_sum(
        tables.class_totals, table[None, :]
    )
    return xp.astype(xp.reshape(sums, inner.shape[2:]) + offset, xp.float64) * factor
