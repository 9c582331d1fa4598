"""The tests of the pairs that the bound has left. They are few, so the work is done on the host.

A table keeps only the combinations of levels that occur. The log-linear model with no three-way
term is a multinomial logistic model of the class, with log odds u[level a, k] + v[level b, k]. It
is fitted by Newton's method, which unlike proportional fitting stays quick for linked features and
for fits that tend to 0. Each step is solved by conjugate gradients, so no matrix is ever formed.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..._backend import chi2_log_tail, special

MAX_STEPS = 100  # of each kind: Newton's, conjugate gradients' and halvings
SETTLED = 1e-10  # a fit is done when a step gains less deviance than this, beyond rounding
RIDGE = 1e-12  # the model has more parameters than it can tell apart


@dataclass(frozen=True)
class PairTables:
    """Some pairs' tables, with a *cell* for each combination of two levels that has rows."""

    size: int  # how many tables there are
    levels: int  # of both features together: the second's are numbered after the first's
    table: np.ndarray  # of each cell
    first: np.ndarray
    second: np.ndarray
    counts: np.ndarray  # float64 (classes, cells)

    @classmethod
    def of_grid(cls, grid: np.ndarray) -> "PairTables":
        """From counts (pairs, first levels, second levels, classes)."""
        size, down, across, _ = grid.shape
        table, first, second = np.nonzero(grid.any(axis=3))
        counts = grid[table, first, second].T.astype(float, order="C")
        return cls(size, down + across, table, first, down + second, counts)

    @classmethod
    def of_codes(cls, first: np.ndarray, second: np.ndarray, sizes: np.ndarray) -> "PairTables":
        """From levels (pairs, rows), of rows that come in classes of these sizes. -1 is missing."""
        down, across = int(first.max()) + 1, int(second.max()) + 1
        table, row = ((first >= 0) & (second >= 0)).nonzero()
        keys = (table * down + first[table, row]) * across + second[table, row]
        keys, cell = np.unique(keys, return_inverse=True)
        slot = np.arange(len(sizes)).repeat(sizes)[row] * len(keys) + cell
        counts = np.bincount(slot, minlength=len(sizes) * len(keys)).reshape(len(sizes), -1)
        table, level = np.divmod(keys // across, down)
        return cls(len(first), down + across, table, level, down + keys % across, counts * 1.0)

    def take(self, wanted: np.ndarray) -> "PairTables":
        """The tables in a mask."""
        kept = np.flatnonzero(wanted[self.table])
        return replace(
            self,
            size=int(wanted.sum()),
            table=(wanted.cumsum() - 1)[self.table[kept]],
            first=self.first[kept],
            second=self.second[kept],
            counts=self.counts.take(kept, axis=1),
        )

    @cached_property
    def rows(self) -> np.ndarray:
        """How many rows each cell has, over all classes."""
        return self.counts.sum(axis=0)

    @cached_property
    def _ends(self) -> list[np.ndarray]:
        """For each feature, where each count belongs in a flat array (classes, levels, tables)."""
        start = np.arange(len(self.counts))[:, None] * (self.levels * self.size) + self.table
        return [start + level * self.size for level in (self.first, self.second)]

    def total(self, values: np.ndarray | None) -> np.ndarray:
        """Each table's sum of a value for each cell, or else its number of cells."""
        return np.bincount(self.table, values, self.size)

    def margins(self, values: np.ndarray) -> np.ndarray:
        """Sums (classes x levels, tables) of values (classes, cells)."""
        size = len(values) * self.levels * self.size
        one, other = (np.bincount(ends.ravel(), values.ravel(), size) for ends in self._ends)
        return (one + other).reshape(len(values) * self.levels, self.size)

    def spread(self, effects: np.ndarray) -> np.ndarray:
        """The transpose of `margins`: each count gets the sum of its two levels' effects."""
        return effects.take(self._ends[0]) + effects.take(self._ends[1])

    def cycles(self) -> np.ndarray:
        """Cells less levels plus connected parts: (a - 1)(b - 1) if no cell is empty."""
        first, second = (ends[0] for ends in self._ends)
        root = every = np.arange(self.levels * self.size)
        while (root[first] != root[second]).any():
            root, lower = root.copy(), np.minimum(root[first], root[second])
            np.minimum.at(root, np.r_[root[first], root[second]], np.r_[lower, lower])
            root = root[root]
        parts = (root == every).reshape(self.levels, self.size).sum(axis=0)
        return self.total(None) - self.levels + parts

    def fit(self, log_odds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The expected counts, and each table's deviance."""
        odds = np.exp(log_odds - log_odds.max(axis=0))
        fitted = odds * (self.rows / odds.sum(axis=0))
        ratio = np.where(self.counts > 0, self.counts / fitted, 1.0)
        return fitted, 2 * self.total((self.counts * np.log(ratio)).sum(axis=0))

    def pearson(self, fitted: np.ndarray) -> np.ndarray:
        return self.total(((self.counts - fitted) ** 2 / np.maximum(fitted, 1e-300)).sum(axis=0))


class PairTests(NamedTuple):
    table: np.ndarray  # which tables these are
    log_pvalue: np.ndarray
    statistic: np.ndarray
    df: np.ndarray
    n_obs: np.ndarray


def critical_values(log_limit: float, most_df: int) -> np.ndarray:
    """For each df from 0, a little less than the statistic that has this log p-value."""
    exact = special("chdtri", np.arange(1.0, most_df + 1), np.exp(max(log_limit, -690.0)))
    return np.r_[np.inf, exact * (1 - 1e-8) - 1e-6]


def pair_tests(tables: PairTables, interaction: bool, log_limit: float) -> PairTests:
    """The tests whose log p-value is at most the limit.

    On thin tables the tail of G is too small where expected counts are near 1, and that of
    Pearson's X2 where they are near 0. So the p-value is the tail of the smaller statistic.
    """
    by_class = tables.margins(tables.counts).reshape(len(tables.counts), tables.levels, tables.size)
    classes = by_class.sum(axis=1) / 2
    free = tables.cycles() if interaction else tables.total(None) - 1
    df = free * (np.count_nonzero(classes, axis=0) - 1)
    log_odds = np.log(classes)[:, tables.table]
    if interaction:
        naive_bayes = tables.spread(np.log(by_class)) - np.maximum(log_odds, 0)
        least = critical_values(log_limit, int(df.max()))[df]
        g, pearson = _fit_without_interaction(tables, naive_bayes, least)
    else:
        fitted, g = tables.fit(log_odds)
        pearson = tables.pearson(fitted)
    (at,) = ((df > 0) & ~np.isnan(g)).nonzero()
    log_pvalue = chi2_log_tail(np.minimum(g, pearson)[at], df[at] * 1.0)
    at, log_pvalue = at[log_pvalue <= log_limit], log_pvalue[log_pvalue <= log_limit]
    n_obs = classes.sum(axis=0).astype(np.int64)
    return PairTests(at, log_pvalue, np.maximum(g[at], 0), df[at], n_obs[at])


def _fit_without_interaction(
    tables: PairTables, log_odds: np.ndarray, least: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """G and X2 of each table. A fit is given up, with NaN, once its deviance is under `least`."""
    g, pearson = np.empty((2, tables.size))
    active, gain = np.arange(tables.size), np.full(tables.size, np.inf)
    slack = SETTLED + 1e-14 * tables.total(tables.rows)
    fitted, deviance = tables.fit(log_odds)
    for _ in range(MAX_STEPS):
        g[active], pearson[active] = deviance, tables.pearson(fitted)
        going = (deviance >= least[active]) & (gain > slack[active])
        if not going.any():
            break
        log_odds, fitted = (one.compress(going[tables.table], 1) for one in (log_odds, fitted))
        tables, active, before = tables.take(going), active[going], deviance[going]
        step = _newton_step(tables, fitted)
        for _ in range(MAX_STEPS):
            fitted, deviance = tables.fit(log_odds + step)
            if not (worse := ~(deviance <= before + slack[active])).any():
                break
            step[:, worse[tables.table]] /= 2
        log_odds, gain = log_odds + step, before - deviance
    return np.where(g >= least, g, np.nan), pearson


def _newton_step(tables: PairTables, fitted: np.ndarray) -> np.ndarray:
    """The change in the log odds. Each table stops by itself, whatever others are beside it."""
    shares = fitted / tables.rows
    diagonal = tables.margins(fitted * (1 - shares)) + RIDGE
    residual = tables.margins(tables.counts - fitted)
    effects, direction = np.zeros_like(residual), residual / diagonal
    size = (residual * direction).sum(axis=0)
    enough = 1e-8 * size + 1e-24
    for _ in range(MAX_STEPS):
        if not (going := size > enough).any():
            break
        change = tables.spread(direction)
        change -= (shares * change).sum(axis=0)
        curved = tables.margins(fitted * change) + RIDGE * diagonal * direction
        length = np.where(going, size / (direction * curved).sum(axis=0), 0.0)
        effects += length * direction
        residual -= length * curved
        before, size = size, (residual * residual / diagonal).sum(axis=0)
        direction = residual / diagonal + np.where(going, size / before, 0.0) * direction
    return tables.spread(effects)
