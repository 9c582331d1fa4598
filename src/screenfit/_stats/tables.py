"""Contingency tables for a block of features, with features along the last axis.

Sums over cells are taken in fixed point. Integer addition is exact, so a statistic does not depend
on the order of levels and classes, on padding or on the device, and equal tables tie exactly.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from .._backend import (
    LAST_AXIS,
    LOOKUP,
    Array,
    Device,
    device_of,
    fusable,
    fused,
    is_large,
    namespace,
    put_columns,
    slices,
    sort_rows,
    special,
    sum_by,
    to_host,
)

ALWAYS_TABULATED_ROWS = 1 << 18
MAX_TABULATED_ROWS = 1 << 21
PEARSON_CELLS = 1 << 18
G_ROUNDING_PER_ROW = 4e-15


@dataclass(frozen=True)
class Tables:
    """The cells of each table, padded with zeros, and its margins.

    With few levels the cells are the whole levels x classes grid. With many they are just those
    that occur, and `keys` says which: level * classes + class.

    With strata there is a table for each stratum and feature, the first stratum's tables first.
    If they have keys, each numbers just the levels that occur in it, and `shared_levels` says which
    of the feature's levels each cell has.
    """

    cells: Array  # (cells, tables)
    level_totals: Array  # (levels, tables)
    class_totals: Array  # (classes, tables), or (classes, 1) if all tables share them
    keys: Array | None = None
    strata: int = 1
    stratum_totals: Array | None = None  # (classes, strata), if all features share them
    shared_levels: Array | None = None

    @classmethod
    def of_grid(cls, counts: Array, class_totals: Array | None, strata: int = 1) -> "Tables":
        """From (levels, strata * classes, features) counts, and their totals if none is missing."""
        xp, (levels, _, width) = namespace(counts), counts.shape
        shared = None if class_totals is None else xp.reshape(class_totals, (strata, -1)).T
        if strata > 1:
            counts = xp.permute_dims(xp.reshape(counts, (levels, strata, -1, width)), (0, 2, 1, 3))
            counts = xp.reshape(counts, (levels, -1, strata * width))
        whole = shared is None or strata > 1
        return cls(
            xp.reshape(counts, (-1, counts.shape[2])),
            xp.sum(counts, axis=1, dtype=counts.dtype),
            xp.sum(counts, axis=0, dtype=counts.dtype) if whole else shared,
            None,
            strata,
            shared,
        )

    @classmethod
    def of_codes(
        cls,
        codes: Array,
        levels: int,
        classes: Array,
        count: int,
        strata: int = 1,
        class_totals: Array | None = None,
    ) -> "Tables":
        """From (rows, features) levels and each row's class. Negative codes are left out.

        Each stratum has its own `count` classes, numbered after those of the one before.
        """
        xp, grid, width = namespace(codes), levels * count, codes.shape[1]
        codes, by_row = xp.astype(codes, xp.int64), xp.astype(classes, xp.int64)[:, None]
        counted = (codes >= 0) & (by_row >= 0)
        if strata * grid <= 2 * codes.shape[0]:  # the whole grid is no larger than the codes
            slot = xp.where(counted, codes * (strata * count) + by_row, strata * grid)
            counts = _add_up(None, slot, strata * grid + 1)[:-1, :]
            return cls.of_grid(xp.reshape(counts, (levels, -1, width)), class_totals, strata)
        keys = codes * count + (by_row // count * grid + by_row % count)
        keys, cells = count_distinct(xp.where(counted, keys, -1))
        cells, keys = xp.where(keys >= 0, cells, 0), xp.maximum(keys, 0)
        shared_levels = keys // count
        if strata > 1:
            cells, keys = _side_by_side(cells, keys % grid, keys // grid, strata)
            shared_levels = keys // count
            rises = xp.astype(shared_levels[1:, :] > shared_levels[:-1, :], xp.int64)
            keys = xp.cumulative_sum(rises, axis=0, include_initial=True) * count + keys % count
            levels = cells.shape[0]
        shared = None if class_totals is None else xp.reshape(class_totals, (strata, -1)).T
        own = _add_up(cells, keys % count, count) if shared is None or strata > 1 else shared
        level_totals = _add_up(cells, keys // count, levels)
        return cls(cells, level_totals, own, keys, strata, shared, shared_levels)

    @property
    def width(self) -> int:
        """The number of tables."""
        return int(self.cells.shape[1])

    def total(self, values: Array) -> Array:
        """Each feature's sum over the strata, of values with a last axis of tables."""
        if self.strata == 1:
            return values
        xp = namespace(values)
        return xp.sum(xp.reshape(values, (*values.shape[:-1], self.strata, -1)), axis=-2)

    @cached_property
    def pooled_level_totals(self) -> Array:
        """(levels, features) rows in each level, over all strata."""
        if self.shared_levels is None or self.strata == 1:
            return self.total(self.level_totals)
        xp, shape = namespace(self.cells), (-1, self.width // self.strata)
        levels = xp.reshape(self.shared_levels, shape)
        return _add_up(xp.reshape(self.cells, shape), levels, int(xp.max(levels)) + 1)

    @cached_property
    def n_obs(self) -> Array:
        """Rows in each table; like `class_totals`, one entry may stand for all."""
        return namespace(self.cells).sum(self.class_totals, axis=0)

    @cached_property
    @fused(LAST_AXIS)
    def df(self) -> Array:
        xp = namespace(self.cells)
        levels = xp.count_nonzero(self.level_totals, axis=0)
        classes = xp.count_nonzero(self.class_totals, axis=0)
        return xp.maximum(levels - 1, 0) * xp.maximum(classes - 1, 0)

    @property
    def most_df(self) -> int:
        """A bound on any feature's df, which the shapes alone give."""
        most = (self.level_totals.shape[0] - 1) * (self.class_totals.shape[0] - 1)
        return max(int(most) * self.strata, 1)

    def grid(self) -> Array:
        """(levels, classes, features), for tables without `keys`."""
        shape = (self.level_totals.shape[0], self.class_totals.shape[0], self.width)
        return namespace(self.cells).reshape(self.cells, shape)

    def margin_products(self, some: slice) -> Array:
        """Level total times class total, for some of each table's cells, in float64."""
        device, count = device_of(self.cells), self.class_totals.shape[0]
        xp, keys = device.xp, self.keys
        take = xp.take if keys is None else xp.take_along_axis
        keys = device.arange(some.start, some.stop) if keys is None else keys[some, :]
        by_level = xp.astype(take(self.level_totals, keys // count, axis=0), xp.float64)
        return by_level * xp.astype(take(self.class_totals, keys % count, axis=0), xp.float64)

    def class_sums(self, values: Array) -> Array:
        """(classes, tables) sums over the rows, of a value (levels, features) for each level."""
        xp, count = namespace(values), self.class_totals.shape[0]
        if self.keys is None or self.shared_levels is None:
            values = xp.tile(values, (1, self.strata))
            return xp.sum(xp.astype(self.grid(), xp.float64) * values[:, None, :], axis=0)
        levels = xp.reshape(self.shared_levels, (-1, values.shape[1]))
        own = xp.reshape(xp.take_along_axis(values, levels, axis=0), self.cells.shape)
        return _sum_at(own * xp.astype(self.cells, xp.float64), self.keys % count, count)


def _side_by_side(cells: Array, keys: Array, stratum: Array, strata: int) -> tuple[Array, Array]:
    """Cells that lie stratum after stratum down each column, with a column for each table."""
    device = device_of(cells)
    xp, width = device.xp, cells.shape[1]
    sizes = _add_up(None, stratum, strata)
    before = xp.take_along_axis(xp.cumulative_sum(sizes, axis=0) - sizes, stratum, axis=0)
    row, occurs = device.arange(cells.shape[0])[:, None] - before, cells > 0
    place = ((row * strata + stratum) * width + device.arange(width))[occurs]
    size = (int(xp.max(xp.where(occurs, row, 0))) + 1) * strata * width

    def spread(values: Array) -> Array:
        spaced = put_columns(device.zeros(size, values.dtype), place, values[occurs])
        return xp.reshape(spaced, (-1, strata * width))

    return spread(cells), spread(keys)


def count_distinct(values: Array) -> tuple[Array, Array]:
    """Each column's distinct values in rising order, and their int32 counts padded with zeros."""
    xp = namespace(values)
    ordered = sort_rows(values.T).T
    steps = xp.astype(ordered[1:, :] != ordered[:-1, :], xp.int64)
    rank = xp.cumulative_sum(steps, axis=0, include_initial=True)
    counts = _add_up(None, rank, int(xp.max(rank[-1, :])) + 1)
    last = xp.cumulative_sum(counts, axis=0) - 1
    return xp.take_along_axis(ordered, last, axis=0), counts


def _sum_at(weights: Array | None, index: Array, size: int) -> Array:
    """(size, columns) totals of the weights (or counts) at each index, column by column."""
    device = device_of(index)
    xp, width = device.xp, index.shape[1]
    flat = xp.reshape(index * width + device.arange(width), (-1,))
    if weights is not None:
        weights = xp.astype(xp.reshape(weights, (-1,)), xp.float64)
    return xp.reshape(sum_by(flat, size * width, weights), (size, width))


def _add_up(counts: Array | None, index: Array, size: int) -> Array:
    """`_sum_at` for whole numbers, which come back as int32."""
    xp = namespace(index)
    return xp.astype(_sum_at(counts, index, size), xp.int32)


class Likelihood(NamedTuple):
    g: Array  # 2 sum N_rk ln(N_rk n / (N_r N_k))
    log_probability: Array  # of the table itself, given its margins and no association


def _evaluate(counts: np.ndarray, rows: int, unit: float) -> np.ndarray:
    counts = counts.astype(float)
    terms = [special("xlogy", counts, counts / rows), special("gammaln", counts + 1)]
    return np.rint(np.stack(terms) / unit).astype(np.int64)


def _table(rows: int, unit: float) -> np.ndarray:
    return _evaluate(np.arange(rows + 1), rows, unit)


_remembered_table = lru_cache(maxsize=2)(_table)  # folds and simulations repeat their size


class CountTerms:
    """N ln(N / n) and ln N! in fixed point, for counts N up to n.

    G and ln P are both (cells + total - levels - classes) sums of one of these.
    """

    def __init__(self, rows: int, device: Device) -> None:
        self.rows = rows
        self.unit = 2.0 ** (math.ceil(math.log2(rows * math.log(rows) + 2)) - 60)
        self.device = device
        self.tabulated = rows <= MAX_TABULATED_ROWS

    @cached_property
    def table(self) -> Array:
        make = _remembered_table if self.rows <= ALWAYS_TABULATED_ROWS else _table
        return self.device.put(make(self.rows, self.unit))

    def _is_worth_a_table(self, counts: Array) -> bool:
        worth = max(ALWAYS_TABULATED_ROWS, 4 * math.prod(counts.shape))
        return self.tabulated and self.rows <= worth

    def sum(self, counts: Array, terms: int = 2) -> Array:
        """The first `terms` functions, each summed over the first axis of 2-D counts."""
        if self._is_worth_a_table(counts):
            return lookup_sum(counts, self.table[:terms, :])
        device = device_of(counts)
        distinct, position = device.xp.unique_inverse(counts)
        table = device.put(_evaluate(to_host(distinct), self.rows, self.unit)[:terms])
        return lookup_sum(device.xp.astype(position, counts.dtype), table)

    def likelihood(self, tables: Tables) -> Likelihood:
        """G and the log probability of each table."""
        return self._from_sums(self._sums(tables))

    def total_likelihood(self, tables: Tables) -> Likelihood:
        """G and the log probability of each feature, over all its strata."""
        return self._from_sums(tables.total(self._sums(tables)))

    def _sums(self, tables: Tables) -> Array:
        if self._is_worth_a_table(tables.cells):
            return _looked_up(tables, self.table)
        return _less_margins(tables, self.sum)

    def _from_sums(self, sums: Array) -> Likelihood:
        return _likelihood(sums, self.unit, G_ROUNDING_PER_ROW * self.rows)


def _less_margins(tables: Tables, add_up: Callable[[Array], Array]) -> Array:
    total = namespace(tables.cells).astype(tables.n_obs[None, :], tables.cells.dtype)
    sums = add_up(tables.cells) - add_up(tables.level_totals)
    sums += add_up(total) - add_up(tables.class_totals)
    return sums


@fused(LAST_AXIS, table=LOOKUP)
def _looked_up(tables: Tables, table: Array) -> Array:
    return _less_margins(tables, lambda counts: lookup_sum(counts, table))


@fused(LAST_AXIS)
def _likelihood(sums: Array, unit: float, rounding: float) -> Likelihood:
    xp = namespace(sums)
    g, log_probability = (xp.astype(sums[at, :], xp.float64) for at in range(2))
    g = g * (2 * unit)
    return Likelihood(xp.where(g > rounding, g, 0.0), log_probability * -unit)


@fusable("counts", when=lambda counts, table: is_large(counts.size, 1 << 17))
@fused(LAST_AXIS, table=LOOKUP)
def lookup_sum(counts: Array, table: Array) -> Array:
    """`out[t, j] = sum over i of table[t, counts[i, j]]`."""
    xp = namespace(counts)
    found = xp.take(table, xp.reshape(counts, (-1,)), axis=1)
    return xp.sum(xp.reshape(found, (table.shape[0], *counts.shape)), axis=1)


def pearson(tables: Tables) -> Array:
    """X2 = n (sum N_rk^2 / (N_r N_k) - 1), to which empty cells add nothing."""
    xp = namespace(tables.cells)
    one = 1 << (62 - tables.class_totals.shape[0].bit_length())  # the sum is at most the classes
    count = tables.cells.shape[0]
    step = max(count // 8, PEARSON_CELLS // tables.width) + 1  # each needs five floats

    def shares(some: slice) -> Array:
        cells = xp.astype(tables.cells[some, :], xp.float64)
        share = cells * cells / xp.maximum(tables.margin_products(some), 1.0)
        return xp.sum(xp.astype(xp.round(share * float(one)), xp.int64), axis=0)

    excess: Array = sum(map(shares, slices(0, count, step)), -one)
    ratio = xp.astype(excess, xp.float64) / float(one)
    return xp.where(ratio > G_ROUNDING_PER_ROW / 4, ratio, 0.0) * xp.astype(
        tables.n_obs, xp.float64
    )


def most_enriched(tables: Tables, values: Array) -> Array:
    """The class with the highest mean of a value (levels, features) that each level has.

    The values are not negative. With strata, each row is compared with its own stratum's mean.
    """
    if tables.strata == 1 and tables.keys is None:
        return highest_mean(tables.grid(), values, tables.class_totals)
    xp, sums = namespace(values), tables.class_sums(values)
    totals = xp.astype(tables.class_totals, xp.float64)
    mean = xp.sum(sums, axis=0) / xp.maximum(xp.sum(totals, axis=0), 1.0)
    excess, totals = tables.total(sums - totals * mean), tables.total(totals)
    # Rounded, so that a tie between classes falls the same way in any order of addition.
    excess = xp.round(excess / totals * (2.0**30 / xp.maximum(xp.max(values, axis=0), 1e-290)))
    return xp.argmax(xp.where(totals > 0, excess, -xp.inf), axis=0)


@fusable("counts", when=lambda grid, *_: is_large(grid.size, 1 << 18))
@fused(LAST_AXIS)
def highest_mean(grid: Array, values: Array, class_totals: Array) -> Array:
    """For each table, the first class with the highest mean value. 0 / 0 counts as 0."""
    xp = namespace(grid)
    sums = xp.sum(xp.astype(grid, xp.float64) * values[:, None, :], axis=0)
    return xp.argmax(sums / xp.astype(xp.maximum(class_totals, 1), xp.float64), axis=0)
