"""Skips features that repeat one already selected.

It is their squared Pearson correlation, with missing values at the column's mean. Text of three or
more levels has no correlation, so two such columns are compared by X2 / n / (the larger number of
levels - 1), which is 1 only if each determines the other.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._backend import CPU, Array, all_true, namespace, pick, sparse, sum_by, to_host, within_job
from .._blocks import Scheduler
from .._data import MISSING_CODE, Classes, Source, as_floats, count_values
from .._stats import Tables, pearson

RUN_ROWS = 4096  # of a dense group, that are read at once
HELD_BYTES = 128 << 20  # beyond this, dense groups are read again for each product
MAX_COUNTED_LEVELS = 32

NO_PROXY = -1
BATCH = 512
MAX_FETCHED = 1 << 14
DIGITS = 10  # associations are rounded, so that every device draws the line in the same place


class Group(NamedTuple):
    """Some columns, with the mean wherever a value is missing."""

    positions: np.ndarray
    unit: Array  # values are divided by this, so that their squares stay in range
    mean: Array  # in that unit
    scale: Array  # 1 / the norm about the mean; 0 for a column that has no correlation
    cells: Any  # sparse entries; or dense, less the mean; or None if they are not held
    codes: np.ndarray | None = None  # (rows, columns) levels of a batch with such text


class Associations:
    def __init__(
        self, features: Source, used: np.ndarray, n_levels: np.ndarray, scheduler: Scheduler
    ) -> None:
        self.features, self.used, self.device = features, used, scheduler.device
        self.rows, self.held = int(used.sum()), 0
        self.is_sparse = len(features.parts) == 1 and features.parts[0].is_sparse
        self.unordered = np.zeros(features.shape[1], bool)
        for part in features.parts:
            if part.labels is not None:
                self.unordered[part.positions()] = True
        self.unordered &= n_levels > 2

    def read(self, positions: np.ndarray, size: int) -> Iterator[Group]:
        """The columns in groups, whose scales `within` has yet to find."""
        runs = [slice(at, min(at + size, len(positions))) for at in range(0, len(positions), size)]
        if self.is_sparse:
            stored = self._stored(positions)
            yield from (self._read_sparse(positions[run], stored.take(run)) for run in runs)
        else:
            yield from (self._read_dense(positions[run]) for run in runs)

    def within(self, group: Group) -> tuple[Group, np.ndarray]:
        """The group with its scales, and the squared correlations among its columns."""
        xp, products = self.device.xp, self._products(group, group)
        squares = xp.linalg.diagonal(products)
        usable = (squares > 0) & self.device.put(~self.unordered[group.positions])
        group = group._replace(scale=xp.where(usable, 1 / xp.sqrt(squares), 0.0))
        return group, _squared(products, group, group)

    def with_later(self, group: Group, column: int, squared: np.ndarray) -> np.ndarray:
        """A row of `within`, right for the later columns even if they are text."""
        if group.codes is not None and self.unordered[group.positions[column]]:
            squared[column:] = self._shared_levels(group.codes[:, column], group.codes[:, column:])
        return squared

    def between(self, left: Group, right: Group) -> np.ndarray:
        text = self.unordered[left.positions]
        if text.all():
            squared = np.zeros((len(text), len(right.positions)))
        else:
            squared = _squared(self._products(left, right), left, right)
        if right.codes is not None and text.any():
            codes = self._level_codes(left.positions)
            for at in np.flatnonzero(text):
                squared[at] = self._shared_levels(codes[:, at], right.codes)
        return squared

    def keep(self, group: Group, columns: np.ndarray, after: Group | None) -> Group:
        """Some of a group's columns, following those of another."""
        xp, index = self.device.xp, self.device.put(columns)
        cells = group.cells
        if self.is_sparse:
            cells = cells.take("columns", index, len(group.positions))
        elif cells is not None:
            self.held += 8 * self.rows * len(columns)
            cells = xp.take(cells, index, axis=1) if self.held <= HELD_BYTES else None
        fields = [pick(one, columns) for one in group[:4]]
        if after is None:
            return Group._make([*fields, cells, None])
        if self.is_sparse:
            moved = cells._replace(columns=cells.columns + len(after.positions))
            cells = sparse.Entries(
                *(xp.concat(pair) for pair in zip(after.cells, moved, strict=True))
            )
        elif cells is not None:
            cells = None if after.cells is None else xp.concat([after.cells, cells], axis=1)
        pairs = zip(after, fields, strict=False)
        return Group._make([*(namespace(pair[0]).concat(pair) for pair in pairs), cells, None])

    def _stored(self, positions: np.ndarray) -> sparse.Columns:
        part = self.features.parts[0]
        part = replace(part, data=sparse.take_columns(part.data, positions))
        entries = part.read_entries(slice(0, len(positions)), self.device)
        if self.rows < len(self.used):
            entries = entries.take(
                "rows", self.device.put(np.flatnonzero(self.used)), len(self.used)
            )
        return sparse.Columns.of_entries(entries, len(positions))

    def _read_sparse(self, positions: np.ndarray, stored: sparse.Columns) -> Group:
        xp, width, entries = self.device.xp, len(positions), stored.entries()
        values = as_floats(entries.values, self.features.parts[0].missing_value)
        gap = ~xp.isfinite(values)
        total = sum_by(entries.columns, width, xp.where(gap, 0.0, values))
        mean = total / xp.astype(self.rows - sum_by(entries.columns[gap], width), xp.float64)
        values = xp.where(gap, xp.take(mean, entries.columns), values)
        # A column without zeros may lie far from 0, and can be centred as it is.
        shift = xp.where(stored.size == self.rows, mean, 0.0)
        values = values - xp.take(shift, entries.columns)
        unit = _unit(sum_by(entries.columns, width, xp.abs(values)))
        entries = entries._replace(values=values / xp.take(unit, entries.columns))
        return Group(positions, unit, (mean - shift) / unit, None, entries)

    def _read_dense(self, positions: np.ndarray) -> Group:
        xp = self.device.xp
        total = count = unit = self.device.zeros(len(positions), xp.float64)
        for cells in self._runs(positions):
            present, sums, known = cells.shape[0], xp.sum(cells, axis=0), cells
            if not all_true(xp.isfinite(sums)):
                present = xp.astype(xp.count_nonzero(xp.isfinite(cells), axis=0), xp.float64)
                known = xp.where(xp.isfinite(cells), cells, 0.0)
                sums = xp.sum(known, axis=0)
            total, count = total + sums, count + present
            if cells.shape[0]:
                unit = xp.maximum(unit, xp.maximum(xp.max(known, axis=0), -xp.min(known, axis=0)))
        unit = _unit(unit)
        mean = total / xp.maximum(count, 1.0) / unit
        held = _centre(cells, unit, mean) if len(self.used) <= RUN_ROWS else None
        codes = self._level_codes(positions) if self.unordered[positions].any() else None
        return Group(positions, unit, mean, None, held, codes)

    def _runs(self, positions: np.ndarray) -> Iterator[Array]:
        for start in range(0, len(self.used), RUN_ROWS):
            rows = slice(start, min(start + RUN_ROWS, len(self.used)))
            cells, used = self.features.read_floats(positions, self.device, rows), self.used[rows]
            yield cells if used.all() else pick(cells, np.flatnonzero(used))

    def _centred(self, group: Group) -> Iterator[Array]:
        if group.cells is not None:
            return iter([group.cells])
        return (_centre(cells, group.unit, group.mean) for cells in self._runs(group.positions))

    def _products(self, left: Group, right: Group) -> Array:
        """Of the columns less their means."""
        if self.is_sparse:
            rows, columns, values = left.cells
            flipped = sparse.Entries(columns, rows, values)
            raw = sparse.product(
                sparse.from_entries(flipped, (len(left.positions), self.rows)),
                sparse.from_entries(right.cells, (self.rows, len(right.positions))),
                self.device,
            )
            raw -= (self.rows * left.mean)[:, None] * right.mean
            return raw
        if left is right:
            return sum(cells.T @ cells for cells in self._centred(left))
        pairs = zip(self._centred(left), self._centred(right), strict=True)
        return sum(first.T @ second for first, second in pairs)

    def _level_codes(self, positions: np.ndarray) -> np.ndarray:
        """Each text column's levels numbered from 0. Other columns are all missing."""
        codes = np.full((self.rows, len(positions)), MISSING_CODE, np.int8)
        for at in np.flatnonzero(self.unordered[positions]):
            cells = self.features.read_floats(positions[at : at + 1], CPU)[self.used, 0]
            levels, found = np.unique(cells, return_inverse=True)
            codes = codes.astype(
                np.promote_types(codes.dtype, np.min_scalar_type(-len(levels))), copy=False
            )
            codes[:, at] = np.where(np.isnan(cells), MISSING_CODE, found)
        return codes

    def _shared_levels(self, codes: np.ndarray, others: np.ndarray) -> np.ndarray:
        classes, levels = Classes(codes, int(codes.max()) + 1, CPU), max(int(others.max()) + 1, 1)
        if max(levels, classes.count) <= MAX_COUNTED_LEVELS:
            values = np.arange(levels, dtype=others.dtype)
            with within_job(others.size * others.shape[1]):
                counts = count_values(others, values, classes)
            tables = Tables.of_grid(counts, None)
        else:
            tables = Tables.of_codes(others, levels, codes, classes.count)
        most = np.maximum(
            *(np.count_nonzero(one, axis=0) for one in (tables.level_totals, tables.class_totals))
        )
        return pearson(tables) / np.maximum(tables.n_obs * (most - 1), 1)


def _unit(size: Array) -> Array:
    """A power of two near each size, which divides without rounding."""
    xp = namespace(size)
    return 2.0 ** xp.floor(xp.log2(xp.maximum(size, 1e-300)))


def _centre(cells: Array, unit: Array, mean: Array) -> Array:
    xp, centred = namespace(cells), cells * (1 / unit)
    centred -= mean
    finite = xp.isfinite(centred)
    return centred if all_true(finite) else xp.where(finite, centred, 0.0)


def _squared(products: Array, left: Group, right: Group) -> np.ndarray:
    products = products * left.scale[:, None]
    products *= right.scale
    products *= products
    return to_host(products)


class Pruner:
    def __init__(
        self, features: Source, used: np.ndarray, n_levels: np.ndarray, scheduler: Scheduler
    ) -> None:
        """`used` is a mask of the rows to measure association on."""
        self.features, self.scheduler = features, scheduler
        self.associations = Associations(features, used, n_levels, scheduler)

    def walk(
        self, candidates: np.ndarray, most: int, limit: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The features kept, in order, and for each input feature the one that stands for it."""
        self.features.hold(candidates[: max(min(BATCH, 2 * most + 8), most + most // 4)])
        # As a scheduler's one block, the products keep to `n_jobs`.
        return self.scheduler.run(lambda _: self._walk(candidates, most, limit), [0])[0]

    def _walk(
        self, candidates: np.ndarray, most: int, limit: float
    ) -> tuple[np.ndarray, np.ndarray]:
        measure, proxy = self.associations, np.full(self.features.shape[1], NO_PROXY)
        groups: list[Group] = []
        selected: list[int] = []
        near = limit - 10.0**-DIGITS
        for batch in self._batches(candidates, most):
            batch, within = measure.within(batch)
            positions = batch.positions
            closest, stand_in = np.zeros(len(positions)), np.full(len(positions), NO_PROXY)
            for group in groups:
                among = measure.between(group, batch)
                (at,) = (among.max(axis=0) > near).nonzero()
                among = among[:, at].round(DIGITS)
                closer = among.max(axis=0) > closest[at]
                stand_in[at[closer]] = group.positions[among.argmax(axis=0)[closer]]
                closest[at[closer]] = among.max(axis=0)[closer]

            kept, has_like = (
                [],
                (np.triu(within > near, 1)).any(axis=1) | measure.unordered[positions],
            )
            for index, position in enumerate(positions.tolist()):
                if closest[index] > limit:
                    proxy[position] = stand_in[index]
                    continue
                if len(selected) == most:
                    return np.array(selected, np.int64), proxy
                selected.append(position)
                kept.append(index)
                if has_like[index]:
                    row = measure.with_later(batch, index, within[index]).round(DIGITS)
                    stand_in[row > closest] = position
                    closest = np.maximum(closest, row)
            if kept:
                joined = bool(groups) and len(groups[-1].positions) + len(kept) <= BATCH
                groups.append(measure.keep(batch, np.array(kept), groups.pop() if joined else None))
        return np.array(selected, np.int64), proxy

    def _batches(self, candidates: np.ndarray, most: int) -> Iterator[Group]:
        """Fetching from a CSR matrix reads all of it, so ever more batches are fetched at once."""
        size = min(BATCH, most + most // 8 + 8)
        start, fetched = 0, -(-(most + most // 8) // size) * size
        while start < len(candidates):
            fetched = min(max(fetched, size), MAX_FETCHED)
            yield from self.associations.read(candidates[start : start + fetched], size)
            start, fetched, size = start + fetched, 4 * fetched, min(BATCH, 2 * size)
