"""The columns that can stand for a feature in a model. They depend on X alone.

A number can be one column, its values. A feature of levels can be dummies, each of which marks a
range of values, so that pooling levels needs no recoding. Whole numbers such as genotypes can be
either, and selection chooses between the two.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .._backend import CPU, sort_rows, sort_rows_by
from .._blocks import Scheduler
from .._data import Key
from .._linear import MIN_MINOR_COUNT as MIN_ROWS

SAMPLE_UNITS = 32


class Terms(NamedTuple):
    """One entry for each column. A feature's columns are adjacent."""

    feature: np.ndarray  # its feature's place in a list of features
    low: np.ndarray  # a dummy marks the values from `low` up to `high`; NaN for plain numbers
    high: np.ndarray
    mean: np.ndarray
    between: np.ndarray  # the share of its variance that lies between clusters, beyond chance
    df: np.ndarray  # of its feature's robust covariance, which rests on few rows if that is rare

    @classmethod
    def join(cls, parts: "Iterable[Terms]") -> "Terms":
        empty = cls(np.zeros(0, np.int64), *np.zeros((5, 0)))
        return cls(*map(np.concatenate, zip(empty, *parts, strict=True)))

    def take(self, columns: Key) -> "Terms":
        return Terms(*(one[columns] for one in self))

    def columns(self, cells: np.ndarray) -> np.ndarray:
        """The columns (rows, terms) for the features' cells, with NaN where those are missing."""
        columns = cells.T[self.feature]
        if len(dummies := np.flatnonzero(~np.isnan(self.low))):
            own = columns[dummies]
            marked = (own >= self.low[dummies, None]) & (own <= self.high[dummies, None])
            columns[dummies] = np.where(np.isnan(own), np.nan, marked)
        return columns.T

    def filled(self, cells: np.ndarray) -> np.ndarray:
        """The same, with each column's mean where its feature is missing."""
        columns = self.columns(cells)
        np.copyto(columns, self.mean, where=np.isnan(columns))
        return columns


class Units:
    """The independent units of the fitting rows: the rows themselves, or their clusters."""

    def __init__(self, rows: int, clusters: np.ndarray | None) -> None:
        self.count, self.codes = rows, None
        if clusters is not None:
            self.codes = np.unique(clusters, return_inverse=True)[1]
            self.count = int(self.codes.max()) + 1
            self.order, self.sizes = sort_rows_by(self.codes, self.count)

    def one_row_of(self, count: int) -> slice | np.ndarray:
        """A row from each of the first so many units."""
        if self.codes is None:
            return slice(count)
        return self.order[(np.cumsum(self.sizes) - self.sizes)[:count]]

    def totals(self, cells: np.ndarray) -> np.ndarray:
        starts = np.cumsum(self.sizes) - self.sizes
        return np.add.reduceat(cells[self.order], starts, axis=0, dtype=float)

    def reached(self, marked: np.ndarray) -> np.ndarray:
        """How many units have a marked row, in each column."""
        return np.count_nonzero(marked if self.codes is None else self.totals(marked), axis=0)

    def between(self, cells: np.ndarray, mean: np.ndarray) -> np.ndarray:
        if self.codes is None or self.count == len(cells):
            return np.zeros(cells.shape[1])
        centred = np.nan_to_num(cells - mean)
        share = (1 / self.sizes) @ self.totals(centred) ** 2 / np.sum(centred**2, axis=0)
        chance = (self.count - 1) / (len(cells) - 1)
        return np.maximum((share - chance) / (1 - chance), 0)


class Kinds(NamedTuple):
    """How each of some features may enter a model."""

    has_slope: np.ndarray
    has_dummies: np.ndarray
    is_text: np.ndarray  # whether its levels are in no order

    def take(self, features: np.ndarray) -> "Kinds":
        return Kinds(*(one[features] for one in self))


def plan_terms(cells: np.ndarray, kinds: Kinds, units: Units) -> tuple[Terms, Terms]:
    """The slopes and the dummies of the features whose cells on the fitting rows are given.

    A feature that hardly varies on those rows gets neither.
    """
    numbers, levels = np.flatnonzero(kinds.has_slope), np.flatnonzero(kinds.has_dummies)
    slopes = dummies = Terms.join([])
    if len(numbers):
        slopes = _numbers(cells[:, numbers], units)
        slopes = slopes._replace(feature=numbers[slopes.feature])
    if len(levels):
        dummies = _levels(cells[:, levels], kinds.is_text[levels], units)
        dummies = dummies._replace(feature=levels[dummies.feature])
    return slopes, dummies


class _Values(NamedTuple):
    """Each feature's distinct values in rising order, feature after feature."""

    feature: np.ndarray
    value: np.ndarray
    size: np.ndarray
    width: int

    @classmethod
    def of(cls, cells: np.ndarray) -> "_Values":
        ordered = sort_rows(cells.T)
        opens = np.ones(ordered.shape, bool)
        np.not_equal(ordered[:, 1:], ordered[:, :-1], out=opens[:, 1:])
        start = np.flatnonzero(opens)
        size, value = np.diff(start, append=ordered.size), ordered.reshape(-1)[start]
        known = ~np.isnan(value)
        return cls(start[known] // len(cells), value[known], size[known], cells.shape[1])

    def total(self, weights: np.ndarray) -> np.ndarray:
        """Each feature's sum over its rows, for a weight on each value."""
        return np.bincount(self.feature, self.size * weights, self.width)

    def rows(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """The rows with values from entry `first` up to entry `last`."""
        running = np.cumsum(self.size)
        return running[last] - running[first] + self.size[first]

    def last_before(self, firsts: np.ndarray) -> np.ndarray:
        """For rising entries, the last of the same feature that comes before the next one."""
        ends = np.searchsorted(self.feature, self.feature[firsts], "right")
        return np.minimum(ends, np.append(firsts[1:], len(self.size))) - 1


def _numbers(cells: np.ndarray, units: Units) -> Terms:
    missing = np.isnan(cells)
    incomplete, ones = missing.any(), np.ones(len(cells))
    known = np.where(missing, 0.0, cells) if incomplete else cells
    mean = ones @ known / (len(cells) - (np.count_nonzero(missing, axis=0) if incomplete else 0))
    leverage = np.where(missing, 0.0, known - mean) if incomplete else known - mean
    leverage /= np.abs(leverage).max(axis=0)  # which keeps squares in range
    leverage *= leverage
    leverage /= ones @ leverage
    leverage *= leverage
    # A few units clear nearly every feature, which spares a sort of all its rows.
    sample = cells[units.one_row_of(SAMPLE_UNITS)]
    varies = _varies(sample, Units(len(sample), None))
    if not varies.all():
        varies[~varies] = _varies(cells[:, ~varies], units)
    owner = np.flatnonzero(varies)
    between, df = _spread(cells, mean, 1, ones @ leverage, units)
    blank = np.full(len(owner), np.nan)
    return Terms(owner, blank, blank, mean[owner], between[owner], df[owner])


def _levels(cells: np.ndarray, is_text: np.ndarray, units: Units) -> Terms:
    width, values = cells.shape[1], _Values.of(cells)
    present = values.total(np.ones(1))
    first, last = _dummies(cells, values, is_text, units)
    owner = values.feature[first]
    share = values.rows(first, last) / present[owner]
    reference = 1 - np.bincount(owner, share, width)
    squares = np.bincount(owner, (1 - share) ** 2 / share, width) + (1 - reference) ** 2 / reference
    mean, count = values.total(values.value) / present, np.bincount(owner, minlength=width)
    between, df = _spread(cells, mean, count, squares / present, units)
    return Terms(owner, values.value[first], values.value[last], share, between[owner], df[owner])


def _spread(
    cells: np.ndarray,
    mean: np.ndarray,
    terms: np.ndarray | int,
    leverage_squares: np.ndarray,
    units: Units,
) -> tuple[np.ndarray, np.ndarray]:
    """The `between` and `df` of features that have so many terms."""
    between = np.nan_to_num(units.between(cells, mean))
    repeats = 1 + between * (len(cells) / units.count - 1)
    return between, terms * (terms + 1) / (2 * leverage_squares * repeats)


def _varies(cells: np.ndarray, units: Units) -> np.ndarray:
    """Whether each feature has a minor count of at least 5, in units."""
    values = _Values.of(cells)
    commonest, mode = np.zeros(values.width, np.int64), np.zeros(values.width)
    np.maximum.at(commonest, values.feature, values.size)
    tops = values.size == commonest[values.feature]
    mode[values.feature[tops]] = values.value[tops]
    return units.reached((cells != mode) & ~np.isnan(cells)) >= MIN_ROWS


def _dummies(
    cells: np.ndarray, values: _Values, is_text: np.ndarray, units: Units
) -> tuple[np.ndarray, np.ndarray]:
    """The first and last of the `values` that each dummy marks.

    Neighbouring rare numbers are pooled, and join the level below if they are still rare. Rare
    text is pooled as the reference. Failing that, the lowest level is the reference.
    """
    feature, rare = values.feature, values.size < MIN_ROWS
    joins = rare & np.roll(rare, 1) & (np.diff(feature, prepend=-1) == 0) & ~is_text[feature]
    first = np.flatnonzero(~joins)
    last = values.last_before(first)
    kept = values.rows(first, last) >= MIN_ROWS
    first, last = first[kept], last[kept]
    if units.codes is None:
        pooled = values.total(rare)
    else:
        kept, left = np.ones(len(first), bool), ~np.isnan(cells)
        for some in Scheduler(CPU, 1).split(len(first), 24 * len(cells)):
            own = cells[:, feature[first[some]]]
            marked = (own >= values.value[first[some]]) & (own <= values.value[last[some]])
            kept[some] = units.reached(marked) >= MIN_ROWS
            row, column = np.nonzero(marked & kept[some])
            left[row, feature[first[some]][column]] = False
        first, pooled = first[kept], units.reached(left)
    owner = feature[first]
    last = np.where(is_text[owner], first, values.last_before(first))
    dummy = (np.diff(owner, prepend=-1) == 0) | (is_text & (pooled >= MIN_ROWS))[owner]
    return first[dummy], last[dummy]
