"""How features become the columns of a model, which depends on X alone.

A number can be one column, its values. A feature of levels can be dummies, each of which marks a
range of values, so that pooling levels needs no recoding. Whole numbers such as genotypes can be
either, and selection chooses between the two.

A missing value is filled by regression on the other columns. If a cause were filled with its mean,
then its correlates would know more about those rows than it does, and so would seem to matter.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .._backend import CPU
from .._data import Source
from .._linear import MIN_MINOR_COUNT
from .study import Sample

MAX_STEPS, SETTLED = 25, 1e-3  # of the EM algorithm, and a change in correlation that ends it
RIDGE = 1e-6
BATCH_CELLS = 1 << 21


def column_reader(source: Source, expected: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A function that reads any of some columns of X, with no pass over X for each call.

    It gives a new float64 array (columns, rows) on the host, with NaN for missing values.
    """
    source.hold(expected := np.unique(expected).astype(np.int64))
    is_copied = len(expected) and any(part.is_sparse for part in source.parts)
    held = source.take(expected) if is_copied else source

    def read(positions: np.ndarray) -> np.ndarray:
        if not len(positions):
            return np.zeros((0, source.shape[0]))
        columns = np.searchsorted(expected, positions) if is_copied else positions
        with source.home.activate():
            return np.ascontiguousarray(held.read_floats(columns, CPU).T)

    return read


class Coding(NamedTuple):
    """One way in which a feature can enter a model."""

    position: int  # in X
    ranges: np.ndarray | None  # (dummies, 2): the values that each dummy marks; None for a slope
    between: float  # the share of the feature's variance that lies between clusters

    @property
    def width(self) -> int:
        return 1 if self.ranges is None else len(self.ranges)

    def columns(self, values: np.ndarray) -> np.ndarray:
        """The columns (width, rows) for the feature's values, with NaN where those are missing."""
        if self.ranges is None:
            return values[None, :]
        marked = (values >= self.ranges[:, :1]) & (values <= self.ranges[:, 1:])
        return np.where(np.isnan(values), np.nan, marked)


class Kinds(NamedTuple):
    """How each feature of X may enter a model."""

    has_slope: np.ndarray
    has_dummies: np.ndarray
    is_text: np.ndarray  # whether its levels are in no order

    def codings(self, position: int, values: np.ndarray, rows: Sample) -> list[Coding]:
        """A feature's slope, its dummies, or both in that order, given its values on some rows.

        A feature whose minor count is under 5 units gets neither.
        """
        known = ~np.isnan(values)
        levels, sizes = np.unique(values[known], return_counts=True)
        if (
            not len(levels)
            or rows.reached(known & (values != levels[sizes.argmax()])) < MIN_MINOR_COUNT
        ):
            return []
        between = rows.between(values)
        found = [Coding(position, None, between)] if self.has_slope[position] else []
        if self.has_dummies[position]:
            ranges = _dummies(values, levels, sizes, bool(self.is_text[position]), rows)
            found += [Coding(position, ranges, between)] if len(ranges) > len(found) else []
        return found


def _dummies(
    values: np.ndarray, levels: np.ndarray, sizes: np.ndarray, is_text: bool, rows: Sample
) -> np.ndarray:
    """The lowest and highest value that each dummy marks.

    Neighbouring rare numbers are pooled, and join the level below if they are still rare. Rare
    text is pooled as the reference. Failing that, the lowest level is the reference.
    """
    rare = (sizes < MIN_MINOR_COUNT).tolist()
    starts = [at for at in range(len(rare)) if is_text or not (at and rare[at - 1] and rare[at])]
    kept, pooled = [], ~np.isnan(values)
    for start, stop in pairwise([*starts, len(levels)]):
        if stop > start + 1 or not rare[start]:
            marked = (values >= levels[start]) & (values <= levels[stop - 1])
            if rows.reached(marked) >= MIN_MINOR_COUNT:
                kept.append(start)
                pooled ^= marked
    ends = [
        (start, start if is_text else stop - 1) for start, stop in pairwise([*kept, len(levels)])
    ]
    has_reference = is_text and rows.reached(pooled) >= MIN_MINOR_COUNT
    return levels[np.array(ends if has_reference else ends[1:], int).reshape(-1, 2)]


@dataclass(frozen=True)
class Filling:
    """The joint mean and spread of a design's columns, from which missing values are predicted."""

    means: np.ndarray
    scales: np.ndarray
    precision: np.ndarray  # the inverse of the correlation matrix

    @classmethod
    def of(cls, columns: np.ndarray) -> "Filling":
        """By maximum likelihood as if the columns were normal (Dempster, Laird and Rubin 1977)."""
        missing, (rows, width) = np.isnan(columns), columns.shape
        means = np.where(missing, 0.0, columns).sum(axis=0) / np.maximum((~missing).sum(axis=0), 1)
        centred = np.where(missing, 0.0, columns - means)
        scales = np.abs(centred).max(axis=0, initial=0.0)
        scales[scales <= 1e-14 * np.abs(means)] = np.inf
        centred /= scales
        spread = np.maximum(centred.std(axis=0), 1e-100)
        centred /= spread
        covariance, unsure, centre = np.eye(width), np.zeros((width, width)), np.zeros(width)
        for _ in range(MAX_STEPS):
            before, covariance = covariance, (centred.T @ centred + unsure) / rows
            precision = np.linalg.inv(covariance + RIDGE * np.eye(width))
            if not missing.any() or np.abs(covariance - before).max() < SETTLED:
                break
            unsure = _fill(centred, missing, precision)
            centre += (shift := centred.mean(axis=0))
            centred -= shift
        scales = np.where(np.isinf(scales), 1.0, scales * spread)
        return cls(means + centre * scales, scales, precision)

    def fill(self, columns: np.ndarray) -> np.ndarray:
        """The columns, with each missing value predicted from the rest of its row."""
        if not (missing := np.isnan(columns)).any():
            return columns
        centred = (columns - self.means) / self.scales
        _fill(centred, missing, self.precision)
        return np.where(missing, self.means + centred * self.scales, columns)


def _fill(centred: np.ndarray, missing: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Write the conditional means in place, and return the sum of the conditional covariances."""
    counts, width = missing.sum(axis=1), len(precision)
    centred[missing], unsure = 0.0, np.zeros(width * width)
    for count in np.unique(counts[counts > 0]).tolist():
        alike = np.flatnonzero(counts == count)
        for rows in np.array_split(alike, 1 + len(alike) * count * count // BATCH_CELLS):
            lost = np.nonzero(missing[rows])[1].reshape(len(rows), count)
            cells = lost[:, :, None] * width + lost[:, None, :]
            covariance = np.linalg.inv(precision.reshape(-1)[cells])
            pull = np.take_along_axis(centred[rows] @ precision, lost, axis=1)
            centred[rows[:, None], lost] = -(covariance @ pull[:, :, None])[:, :, 0]
            unsure += np.bincount(cells.ravel(), covariance.ravel(), len(unsure))
    return unsure.reshape(width, width)
