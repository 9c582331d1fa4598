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
from .._input.design import Layout, plain_term
from .._input.groups import sort_rows_by
from .._input.parts import Features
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
    found = [Terms(np.zeros(0, np.int64), *np.zeros((4, 0)))]
    for run in Scheduler(CPU, 1).split(len(selected), 40 * len(rows)):
        positions = selected[run]
        cells, is_number = source.read(positions, CPU), kinds.is_number[positions]
        if (infinite := np.isinf(cells) & is_number).any():
            row, column = np.argwhere(infinite)[0]
            raise infinite_cell("X", rows[row], kinds.features.name_of(positions[column]))
        terms = _plan(cells, is_number, kinds.is_text[positions], units)
        found.append(terms._replace(feature=terms.feature + run.start))
    return Terms(*map(np.concatenate, zip(*found, strict=True)))


def _plan(cells: np.ndarray, is_number: np.ndarray, is_text: np.ndarray, units: Units) -> Terms:
    rows, width = cells.shape
    # A level is a run of its sorted column, and `start` and `size` say where.
    ordered = sort_rows(cells.T)
    opens = np.ones(ordered.shape, bool)
    np.not_equal(ordered[:, 1:], ordered[:, :-1], out=opens[:, 1:])
    start = np.flatnonzero(opens)
    size, value = np.diff(start, append=ordered.size), ordered.reshape(-1)[start]
    start, size, value = (one[~np.isnan(value)] for one in (start, size, value))
    feature = start // rows
    present = np.bincount(feature, size, width)

    def by_feature(values: np.ndarray) -> np.ndarray:
        return np.bincount(feature, values, width)

    commonest = np.zeros(width, np.int64)
    np.maximum.at(commonest, feature, size)
    varies, kept = present - commonest >= MIN_ROWS, (size >= MIN_ROWS) & ~is_number[feature]
    pooled = present - by_feature(size * kept)
    if units.codes is not None:
        mode, tops = np.zeros(width), size == commonest[feature]
        mode[feature[tops]] = value[tops]
        known = ~np.isnan(cells)
        varies &= units.reached(known & (cells != mode)) >= MIN_ROWS
        candidates = np.flatnonzero(kept)
        for some in Scheduler(CPU, 1).split(len(candidates), 24 * rows):
            at = candidates[some]
            marked = cells[:, feature[at]] == value[at]
            kept[at] = units.reached(marked) >= MIN_ROWS
            row, column = np.nonzero(marked & kept[at])
            known[row, feature[at][column]] = False
        pooled = units.reached(known)

    # A pool of rare levels is the reference if it is large enough. If not, the lowest level is,
    # and a rare number joins the level below it.
    at = np.flatnonzero(kept)
    owner, has_pool = feature[at], pooled >= MIN_ROWS
    is_first, is_last = np.diff(owner, prepend=-1) != 0, np.diff(owner, append=width) != 0
    ends = np.where(is_last, np.searchsorted(feature, owner, "right"), np.roll(at, -1))
    last = np.where((has_pool | is_text)[owner], at, ends - 1)
    dummy = has_pool[owner] | ~is_first
    at, last, owner = at[dummy], last[dummy], owner[dummy]
    share = (start[last] + size[last] - start[at]) / present[owner]

    numbers = np.flatnonzero(is_number & varies)
    mean, blank = by_feature(value * size) / present, np.full(len(numbers), np.nan)
    owner = np.concatenate([owner, numbers])
    terms = Terms(
        owner,
        np.concatenate([value[at], blank]),
        np.concatenate([value[last], blank]),
        np.concatenate([share, mean[numbers]]),
        np.nan_to_num(units.between(cells, mean))[owner],
    )
    return terms.take(np.argsort(owner, kind="stable"))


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
        """A lone column has its feature's name, and dummies are named as in `ols`."""
        names, terms = list(covariate_names), self.terms
        grouped = [plain_term(name, at, 1) for at, name in enumerate(names)]
        part_of = np.zeros(len(self.selected), np.int64)
        for at, part in enumerate(features.parts[1:], 1):
            part_of[np.isin(self.selected, part.positions())] = at
        for position, number, width in zip(self.selected, part_of, self.widths(), strict=True):
            name = f"x{position}" if features.names is None else str(features.names[position])
            part, first = features.parts[number], len(names) - len(covariate_names)
            low = terms.low[first : first + width]
            if width:
                grouped.append(plain_term(name, len(names), width))
            if width == 1 and part.labels is None and (np.isnan(low[0]) or low[0] == 1):
                names.append(name)
            else:
                labels = label_values(part, low).tolist()
                names += [f"{name}[T.{_plain(label)}]" for label in labels]
        return Layout(len(names), tuple(names), tuple(grouped))


def _plain(label: object) -> object:
    return int(label) if isinstance(label, float) and label.is_integer() else label
