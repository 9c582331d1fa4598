"""Skips features that repeat one already selected.

The association of two features is their squared Pearson correlation, with missing values at the
column's mean. Text of three or more levels has no correlation, so two such columns are compared by
X2 / n / (the larger number of levels - 1), which is 1 only if each determines the other.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._backend import (
    CPU,
    Array,
    Sparse,
    all_true,
    namespace,
    pick,
    slices,
    sparse,
    to_host,
    within_job,
)
from .._data import MISSING_CODE, Classes, as_floats, count_values
from .._stats import Tables, pearson
from .job import ScreenJob

NO_PROXY = -1
BATCH = 512  # candidates that are compared at once
ROWS_AT_ONCE = 2048  # of dense columns, which are read again for each comparison
MAX_COUNTED_LEVELS = 32
DIGITS = 10  # associations are rounded, so that every device draws the line in the same place


def prune_candidates(
    job: ScreenJob,
    used: np.ndarray,
    columns: np.ndarray,
    n_levels: np.ndarray,
    most: int,
    limit: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Walk along some columns, and keep up to `most` that are not too like an earlier one.

    Returns the places in `columns` of those kept, and for each place the one that stands for it.
    `used` is a mask of the rows to measure association on.
    """
    measure = Associations(job, used, columns, n_levels)
    job.source.hold(columns[: max(min(BATCH, 2 * most + 8), most + most // 4)])
    # As a scheduler's one block, the products keep to `n_jobs`.
    return job.scheduler.run(lambda _: _walk(measure, most, limit), [0])[0]


def _walk(measure: "Associations", most: int, limit: float) -> tuple[np.ndarray, np.ndarray]:
    count, start, size = len(measure.columns), 0, min(BATCH, most + most // 8 + 8)
    proxy, selected = np.full(count, NO_PROXY), list[int]()
    earlier: Batch | None = None
    while start < count:
        batch, within = measure.read(np.arange(start, min(start + size, count)))
        start, size = start + size, min(BATCH, 2 * size)
        closest, stand_in = np.zeros(len(batch.places)), np.full(len(batch.places), NO_PROXY)
        for some in slices(0, len(selected), 4 * BATCH):
            assert earlier is not None
            other = earlier.take(some)
            among = measure.between(other, batch)
            closer = among.max(axis=0) > np.maximum(closest, limit)
            stand_in[closer] = other.places[among[:, closer].argmax(axis=0)]
            closest[closer] = among[:, closer].max(axis=0)
        for at, place in enumerate(batch.places.tolist()):
            if closest[at] > limit:
                proxy[place] = stand_in[at]
            elif len(selected) == most:
                return np.array(selected, np.int64), proxy
            else:
                selected.append(place)
                stand_in[within[at] > closest] = place
                closest = np.maximum(closest, within[at])
        kept = batch.take(np.flatnonzero(proxy[batch.places] == NO_PROXY))
        earlier = kept if earlier is None else earlier.join(kept)
    return np.array(selected, np.int64), proxy


class Batch(NamedTuple):
    """Some of the candidates, with what it takes to standardise them."""

    places: np.ndarray  # among the candidates
    unit: np.ndarray  # values are divided by this, so that their squares stay in range
    mean: np.ndarray  # in that unit
    scale: np.ndarray  # 1 / the norm about the mean; 0 for a column that has no correlation
    stored: Sparse | None  # the columns of a sparse X as rows, on the host and in that unit

    def take(self, some: np.ndarray | slice) -> "Batch":
        return Batch._make(None if field is None else field[some] for field in self)

    def join(self, other: "Batch") -> "Batch":
        stored = None if self.stored is None else sparse.concatenate([self.stored, other.stored], 0)
        return Batch._make([*map(np.append, self[:-1], other[:-1]), stored])


class Associations:
    """Measures the associations among the candidates, which are some `columns` of X."""

    def __init__(
        self, job: ScreenJob, used: np.ndarray, columns: np.ndarray, n_levels: np.ndarray
    ) -> None:
        self.source, self.device = job.source, job.scheduler.device
        self.used, self.rows, self.columns = used, int(used.sum()), columns
        text = [part.positions() for part in self.source.parts if part.labels is not None]
        self.is_text = np.isin(columns, np.concatenate([[], *text])) & (n_levels > 2)

    def read(self, places: np.ndarray) -> tuple[Batch, np.ndarray]:
        """Some of the candidates, and the associations among them."""
        is_sparse = len(self.source.parts) == 1 and self.source.parts[0].is_sparse
        batch = self._read_sparse(places) if is_sparse else self._read_dense(places)
        products = self._products(batch, batch)
        usable = (products.diagonal() > 0) & ~self.is_text[places]
        batch = batch._replace(scale=np.where(usable, products.diagonal() ** -0.5, 0.0))
        return batch, self.between(batch, batch, products)

    def between(self, left: Batch, right: Batch, products: np.ndarray | None = None) -> np.ndarray:
        """The association of each left column with each right one."""
        products = self._products(left, right) if products is None else products
        squared = (products * left.scale[:, None] * right.scale) ** 2
        down, across = (np.flatnonzero(self.is_text[one.places]) for one in (left, right))
        if len(down) and len(across):
            others = self._level_codes(right.places[across])
            for at, codes in zip(down, self._level_codes(left.places[down]).T, strict=True):
                squared[at, across] = _shared_levels(codes, others)
        return squared.round(DIGITS)

    def _read_sparse(self, places: np.ndarray) -> Batch:
        part, width = self.source.parts[0].take(self.columns[places]), len(places)
        entries = part.read_entries(slice(0, width), CPU)
        row, column, values = (field[self.used[entries.rows]] for field in entries)
        values = as_floats(values, part.missing_value)
        known = np.isfinite(values)
        total = np.bincount(column[known], values[known], width)
        mean = total / (self.rows - np.bincount(column[~known], minlength=width))
        # A column without zeros may lie far from 0, and can be centred as it is.
        shift = mean * (np.bincount(column, minlength=width) == self.rows)
        values = np.where(known, values, mean[column]) - shift[column]
        unit = _unit(np.bincount(column, np.abs(values), width))
        entries = sparse.Entries(column, row, values / unit[column])
        stored = sparse.from_entries(entries, (width, len(self.used)))
        return Batch(places, unit, (mean - shift) / unit, np.ones(width), stored)

    def _read_dense(self, places: np.ndarray) -> Batch:
        xp, (total, count, size) = self.device.xp, np.zeros((3, len(places)))
        for cells in self._rows_of(places):
            known = xp.isfinite(cells)
            cells = xp.where(known, cells, 0.0)
            total += to_host(xp.sum(cells, axis=0))
            count += to_host(xp.count_nonzero(known, axis=0))
            size += to_host(xp.sum(xp.abs(cells), axis=0))
        unit = _unit(size)
        return Batch(places, unit, total / np.maximum(count, 1) / unit, np.ones(len(places)), None)

    def _rows_of(self, places: np.ndarray) -> Iterator[Array]:
        for rows in slices(0, len(self.used), ROWS_AT_ONCE):
            cells = self.source.read_floats(self.columns[places], self.device, rows)
            yield cells if self.used[rows].all() else pick(cells, np.flatnonzero(self.used[rows]))

    def _centred(self, batch: Batch) -> Iterator[Array]:
        for cells in self._rows_of(batch.places):
            xp, centred = namespace(cells), cells * self.device.put(1 / batch.unit)
            centred -= self.device.put(batch.mean)
            known = xp.isfinite(centred)
            yield centred if all_true(known) else xp.where(known, centred, 0.0)

    def _products(self, left: Batch, right: Batch) -> np.ndarray:
        """The inner products of the columns less their means."""
        if left.stored is not None and right.stored is not None:
            raw = (left.stored @ right.stored.T).toarray()
            return raw - self.rows * np.outer(left.mean, right.mean)
        if left is right:
            return to_host(sum(cells.T @ cells for cells in self._centred(left)))
        pairs = zip(self._centred(left), self._centred(right), strict=True)
        return to_host(sum(first.T @ second for first, second in pairs))

    def _level_codes(self, places: np.ndarray) -> np.ndarray:
        """(rows, columns) levels of text columns, each numbered from 0."""
        found = []
        for column in self.columns[places, None]:
            cells = self.source.read_floats(column, CPU)[self.used, 0]
            levels, codes = np.unique(cells, return_inverse=True)
            codes[np.isnan(cells)] = MISSING_CODE
            found.append(codes.astype(np.min_scalar_type(-len(levels))))
        return np.column_stack(found)


def _shared_levels(codes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The association of one text column with each of some others."""
    classes, levels = Classes(codes, int(codes.max()) + 1, CPU), int(others.max()) + 1
    if max(levels, classes.count) <= MAX_COUNTED_LEVELS:
        with within_job(others.size * others.shape[1]):
            counts = count_values(others, np.arange(levels, dtype=others.dtype), classes)
        tables = Tables.of_grid(counts, None)
    else:
        tables = Tables.of_codes(others, levels, codes, classes.count)
    sides = (np.count_nonzero(one, axis=0) for one in (tables.level_totals, tables.class_totals))
    return pearson(tables) / np.maximum(tables.n_obs * (np.maximum(*sides) - 1), 1)


def _unit(size: np.ndarray) -> np.ndarray:
    """A power of two near each size, which divides without rounding."""
    return 2.0 ** np.floor(np.log2(np.maximum(size, 1e-300)))
