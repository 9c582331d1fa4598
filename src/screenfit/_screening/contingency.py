"""Statistics of contingency tables.

Sums over cells are taken in fixed point. Integer addition is exact, so a statistic does not depend
on the order of levels and classes, on padding or on the device, and equal tables tie exactly.
"""

import math
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from .._backend.devices import Array, Device, device_of, namespace, to_host
from .._backend.fusion import fusable, is_large
from .._backend.ops import special
from .tables import Tables

ALWAYS_TABULATED_ROWS = 1 << 18
MAX_TABULATED_ROWS = 1 << 21
PEARSON_CELLS = 1 << 18
G_ROUNDING_PER_ROW = 4e-15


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

    def sum(self, counts: Array, terms: int = 2) -> Array:
        """The first `terms` functions, each summed over the first axis of 2-D counts."""
        if self.tabulated and self.rows <= max(ALWAYS_TABULATED_ROWS, 4 * math.prod(counts.shape)):
            return lookup_sum(counts, self.table[:terms, :])
        device = device_of(counts)
        distinct, position = device.xp.unique_inverse(counts)
        table = device.put(_evaluate(to_host(distinct), self.rows, self.unit)[:terms])
        return lookup_sum(device.xp.astype(position, counts.dtype), table)

    def likelihood(self, tables: Tables) -> Likelihood:
        """Of each table."""
        return self._from_sums(self._sums(tables))

    def total_likelihood(self, tables: Tables) -> Likelihood:
        """Of each feature, over all its strata."""
        return self._from_sums(tables.total(self._sums(tables)))

    def _sums(self, tables: Tables) -> Array:
        xp = namespace(tables.cells)
        total = xp.astype(tables.n_obs[None, :], tables.cells.dtype)
        sums = self.sum(tables.cells) - self.sum(tables.level_totals)
        sums += self.sum(total) - self.sum(tables.class_totals)
        return sums

    def _from_sums(self, sums: Array) -> Likelihood:
        xp = namespace(sums)
        return Likelihood(self.as_g(sums[0, :]), xp.astype(sums[1, :], xp.float64) * -self.unit)

    def as_g(self, sums: Array) -> Array:
        xp = namespace(sums)
        g = xp.astype(sums, xp.float64) * (2 * self.unit)
        return xp.where(g > G_ROUNDING_PER_ROW * self.rows, g, 0.0)


@fusable("counts", when=lambda counts, table: is_large(counts.size, 1 << 17))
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

    def shares(run: slice) -> Array:
        cells = xp.astype(tables.cells[run, :], xp.float64)
        share = cells * cells / xp.maximum(tables.margin_products(run), 1.0)
        return xp.sum(xp.astype(xp.round(share * float(one)), xp.int64), axis=0)

    runs = (slice(start, min(start + step, count)) for start in range(0, count, step))
    excess: Array = sum(map(shares, runs), -one)
    ratio = xp.astype(excess, xp.float64) / float(one)
    return xp.where(ratio > G_ROUNDING_PER_ROW / 4, ratio, 0.0) * xp.astype(
        tables.n_obs, xp.float64
    )


def most_enriched(tables: Tables, level: Array) -> Array:
    """The class with the most rows in the given level, relative to what independence predicts."""
    if tables.strata == 1:
        return first_largest_ratio(tables.row(level), tables.class_totals)
    xp = namespace(level)
    row = tables.row(xp.tile(level, (tables.strata,)))
    in_level = xp.astype(xp.sum(row, axis=0, dtype=row.dtype), xp.float64)
    expected = xp.astype(tables.class_totals, xp.float64) * (
        in_level / xp.astype(xp.maximum(tables.n_obs, 1), xp.float64)
    )
    # In fixed point, a tie between classes falls the same way in any order of addition.
    units = xp.astype(expected * 2.0**30 + 0.5, xp.int64)
    return first_largest_ratio(tables.total(row), tables.total(units))


@fusable("counts", when=lambda top, bottom: is_large(top.size, 1 << 17))
def first_largest_ratio(top: Array, bottom: Array) -> Array:
    """For each column, the first row with the largest `top / bottom`. 0 / 0 counts as 0."""
    xp = namespace(top)
    bottom = xp.astype(bottom, xp.float64)
    return xp.argmax(xp.astype(top, xp.float64) / xp.where(bottom > 0, bottom, 1.0), axis=0)
