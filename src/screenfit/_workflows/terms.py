"""The columns that stand for selected features in a fit. They depend on X alone.

A cut feature is one column, its values. A feature of levels is dummies, each of which marks a
range of values, so that pooling levels needs no recoding.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._backend.devices import CPU, Array, Device
from .._backend.ops import pick, sort_rows
from .._backend.schedule import Scheduler
from .._input.design import Columns, Layout, plain_term
from .._input.groups import sort_rows_by
from .._input.parts import Features, Part
from .._input.sources import label_values
from .._input.stacks import ALL, Key
from .._regression.covariance import MIN_ROWS_OFF_MODE as MIN_ROWS
from .._regression.scan_run import infinite_cell
from .excerpt import Excerpt


class Terms(NamedTuple):
    """One entry for each column. A feature's columns are adjacent."""

    feature: np.ndarray  # its feature's place among those selected
    low: np.ndarray  # a dummy marks the values from `low` up to `high`; NaN for plain numbers
    high: np.ndarray
    fill: np.ndarray  # the column's mean, which stands in where the feature is missing
    between: np.ndarray  # the share of its variance that lies between clusters, beyond chance
    df: np.ndarray  # of its feature's robust covariance, which rests on few rows if that is rare

    def take(self, columns: Key) -> "Terms":
        return Terms(*(one[columns] for one in self))


class Units:
    """The independent units of the fitting rows: the rows themselves, or their clusters."""

    def __init__(self, rows: int, clusters: np.ndarray | None) -> None:
        self.count, self.codes = rows, None
        if clusters is not None:
            self.codes = np.unique(clusters, return_inverse=True)[1]
            self.count = int(self.codes.max()) + 1
            self.order, self.sizes = sort_rows_by(self.codes, self.count)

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


@dataclass(frozen=True)
class Kinds:
    """For each column of X."""

    features: Features
    is_number: np.ndarray
    is_text: np.ndarray


def plan_terms(
    source: Excerpt, selected: np.ndarray, rows: np.ndarray, kinds: Kinds, units: Units
) -> Terms:
    """`source` holds the fitting `rows`. A feature that hardly varies on them gets no column."""
    found = [Terms(np.zeros(0, np.int64), *np.zeros((5, 0)))]
    for run in Scheduler(CPU, 1).split(len(selected), 40 * len(rows)):
        positions = selected[run]
        cells, is_number = source.read(positions, CPU), kinds.is_number[positions]
        if (infinite := np.isinf(cells) & is_number).any():
            row, column = np.argwhere(infinite)[0]
            raise infinite_cell("X", rows[row], kinds.features.name_of(positions[column]))
        terms = _plan(cells, is_number, kinds.is_text[positions], units)
        found.append(terms._replace(feature=terms.feature + run.start))
    return Terms(*map(np.concatenate, zip(*found, strict=True)))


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


def _plan(cells: np.ndarray, is_number: np.ndarray, is_text: np.ndarray, units: Units) -> Terms:
    (rows, width), values = cells.shape, _Values.of(cells)
    present = values.total(np.ones(1))
    first, last = _dummies(cells, values, ~is_number, is_text, units)
    owner = values.feature[first]
    share = values.rows(first, last) / present[owner]
    reference = 1 - np.bincount(owner, share, width)
    of_levels = (
        np.bincount(owner, (1 - share) ** 2 / share, width) + (1 - reference) ** 2 / reference
    )

    mean = values.total(values.value) / present
    squares = (values.value - mean[values.feature]) ** 2
    of_numbers = values.total((squares / values.total(squares)[values.feature]) ** 2)
    leverage_squares = np.where(is_number, of_numbers, of_levels / present)
    numbers = np.flatnonzero(is_number & _varies(cells, values, units))
    owner, blank = np.concatenate([owner, numbers]), np.full(len(numbers), np.nan)
    between, count = np.nan_to_num(units.between(cells, mean)), np.bincount(owner, minlength=width)
    df = count * (count + 1) / (2 * leverage_squares * (1 + between * (rows / units.count - 1)))
    terms = Terms(
        owner,
        np.concatenate([values.value[first], blank]),
        np.concatenate([values.value[last], blank]),
        np.concatenate([share, mean[numbers]]),
        between[owner],
        df[owner],
    )
    return terms.take(np.argsort(owner, kind="stable"))


def _varies(cells: np.ndarray, values: _Values, units: Units) -> np.ndarray:
    """Whether enough units are off each feature's commonest value."""
    commonest, mode = np.zeros(values.width, np.int64), np.zeros(values.width)
    np.maximum.at(commonest, values.feature, values.size)
    tops = values.size == commonest[values.feature]
    mode[values.feature[tops]] = values.value[tops]
    return units.reached((cells != mode) & ~np.isnan(cells)) >= MIN_ROWS


def _dummies(
    cells: np.ndarray, values: _Values, has_levels: np.ndarray, is_text: np.ndarray, units: Units
) -> tuple[np.ndarray, np.ndarray]:
    """The first and last of the `values` that each dummy marks.

    Neighbouring rare numbers are pooled, and join the level below if they are still rare. Rare
    text is pooled as the reference. Failing that, the lowest level is the reference.
    """
    feature, rare = values.feature, values.size < MIN_ROWS
    joins = rare & np.roll(rare, 1) & (np.diff(feature, prepend=-1) == 0) & ~is_text[feature]
    first = np.flatnonzero(has_levels[feature] & ~joins)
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


@dataclass(frozen=True)
class HeldOutDesign:
    """The covariates and then the terms, on the fitting rows. It is built block by block."""

    source: Excerpt
    selected: np.ndarray
    terms: Terms
    covariates: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.covariates), self.covariates.shape[1] + len(self.terms.feature)

    def widths(self) -> np.ndarray:
        """Each selected feature's number of columns."""
        return np.bincount(self.terms.feature, minlength=len(self.selected))

    def robust_df(self) -> np.ndarray:
        """For each selected feature, q (q + 1) / (2 sum of its q columns' squared leverages)."""
        df = np.full(len(self.selected), np.nan)
        df[self.terms.feature] = self.terms.df
        return df

    def read(self, fits: Key, rows: Key, columns: Key, device: Device) -> Array:
        rows = rows if isinstance(rows, slice) else rows.reshape(-1)
        block = self.read_terms(self.terms, rows, device)
        if self.covariates.shape[1]:
            block = device.xp.concat([device.put(self.covariates[rows]), block], axis=1)
        return pick(block, ALL, columns)[None, ...]

    def read_terms(self, terms: Terms, rows: Key, device: Device) -> Array:
        xp, is_number = device.xp, np.isnan(terms.low)
        if not len(is_number):
            return device.zeros((len(self.covariates[rows]), 0), xp.float64)
        block = cells = self.source.read(self.selected[terms.feature], device, rows)
        if not is_number.all():
            marked = (cells >= device.put(terms.low)) & (cells <= device.put(terms.high))
            block = xp.astype(marked, xp.float64)
            if is_number.any():
                block = xp.where(device.put(is_number), cells, block)
        missing = xp.isnan(cells)
        return xp.where(missing, device.put(terms.fill), block) if xp.any(missing) else block

    def layout(self, features: Features, covariate_names: tuple[str, ...]) -> Layout:
        """Numbers and indicators have their feature's name, and dummies are named as in `ols`."""
        names, terms = list(covariate_names), self.terms
        grouped = [plain_term(name, at, 1) for at, name in enumerate(names)]
        part_of = np.zeros(len(self.selected), np.int64)
        for at, part in enumerate(features.parts[1:], 1):
            part_of[np.isin(self.selected, part.positions())] = at
        as_it_is = np.isnan(terms.low)
        ones = np.flatnonzero((terms.low == 1) & (self.widths()[terms.feature] == 1))
        for some in Scheduler(CPU, 1).split(len(ones), 24 * self.shape[0]):
            cells = self.source.read(self.selected[terms.feature[ones[some]]], CPU)
            as_it_is[ones[some]] = ((cells == 0) | (cells == 1) | np.isnan(cells)).all(axis=0)
        for position, number, width in zip(self.selected, part_of, self.widths(), strict=True):
            name = f"x{position}" if features.names is None else str(features.names[position])
            part, first = features.parts[number], len(names) - len(covariate_names)
            if not width:
                continue
            grouped.append(plain_term(name, len(names), width))
            if as_it_is[first] and part.labels is None:
                names.append(name)
                continue
            lows, highs = (
                _labels(part, one[first : first + width]) for one in (terms.low, terms.high)
            )
            for low, high in zip(lows, highs, strict=True):
                names.append(f"{name}[T.{low}]" if low == high else f"{name}[T.{low} to {high}]")
        recipe = Columns(len(names), tuple(names), {}, True)  # `predict` then matches by name
        return Layout(len(names), tuple(names), tuple(grouped), recipe)


def _labels(part: Part, values: np.ndarray) -> list[object]:
    labels = label_values(part, values).tolist()
    return [int(one) if isinstance(one, float) and one.is_integer() else one for one in labels]
