"""Skips features that repeat one already selected.

The association of two features is their squared Pearson correlation, with missing values at the
column's mean. Text of three or more levels has no correlation, so two such columns are compared by
X2 / n / (the larger number of levels - 1), which is 1 only if each determines the other.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from .._backend import sparse
from .._backend.devices import CPU, Array, to_host
from .._backend.ops import sum_by
from .._backend.schedule import Scheduler
from .._input.parts import MISSING_CODE, Features, as_floats
from .contingency import pearson
from .tables import Tables

NO_PROXY = -1
BATCH = 512


@dataclass(frozen=True)
class _Columns:
    positions: np.ndarray
    mean: Array
    entries: sparse.Entries | None  # of sparse X, with the mean where a value is missing
    norm: np.ndarray | None = None  # about the mean


class Pruner:
    def __init__(
        self, features: Features, used: np.ndarray, n_levels: np.ndarray, scheduler: Scheduler
    ) -> None:
        """`used` is a mask of the rows to measure association on."""
        self.features, self.used, self.scheduler = features, used, scheduler
        self.unordered = np.zeros(features.shape[1], bool)
        for part in features.parts:
            if part.labels is not None:
                self.unordered[part.positions()] = True
        self.unordered &= n_levels > 2

    def walk(
        self, candidates: np.ndarray, most: int, limit: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The features kept, in order, and for each input feature the one that stands for it."""
        proxy = np.full(self.features.shape[1], NO_PROXY)
        batches: list[tuple[_Columns, list[int]]] = []
        selected: list[int] = []
        size = min(BATCH, 2 * most + 8)
        self.features.hold(candidates[: max(size, most + most // 4)])
        for start in range(0, len(candidates), size):
            batch = self._read(candidates[start : start + size])
            closest, stand_in = (
                np.zeros(len(batch.positions)),
                np.full(len(batch.positions), NO_PROXY),
            )
            for earlier, kept in batches:
                among = self._association(earlier, batch)[kept]
                closer = among.max(axis=0) > closest
                stand_in[closer] = earlier.positions[kept][among.argmax(axis=0)][closer]
                closest = np.maximum(closest, among.max(axis=0))
            within, kept = self._association(batch, batch), []
            for at, position in enumerate(batch.positions.tolist()):
                if closest[at] > limit:
                    proxy[position] = stand_in[at]
                    continue
                if len(selected) == most:
                    return np.array(selected, np.int64), proxy
                selected.append(position)
                kept.append(at)
                stand_in[within[at] > closest] = position
                closest = np.maximum(closest, within[at])
            if kept:
                batches.append((batch, kept))
        return np.array(selected, np.int64), proxy

    def _association(self, left: _Columns, right: _Columns) -> np.ndarray:
        assert left.norm is not None and right.norm is not None
        # Rounded, so that every device draws the line in the same place.
        squared = np.nan_to_num(
            (self._products(left, right) / left.norm[:, None] / right.norm) ** 2
        )
        rows, columns = (self.unordered[one.positions] for one in (left, right))
        squared[rows], squared[:, columns] = 0, 0
        if rows.any() and columns.any():
            others = self._level_codes(right.positions[columns])
            for at, codes in zip(
                np.flatnonzero(rows), self._level_codes(left.positions[rows]).T, strict=True
            ):
                squared[at, columns] = _shared_levels(codes, others)
        return squared.round(10)

    def _read(self, positions: np.ndarray) -> _Columns:
        device, part = self.scheduler.device, self.features.parts[0]
        xp, width, rows = device.xp, len(positions), int(self.used.sum())
        if len(self.features.parts) == 1 and part.is_sparse:
            entries = replace(part, data=sparse.take_columns(part.data, positions)).read_entries(
                slice(0, width), device
            )
            entries = entries.take("rows", device.put(np.flatnonzero(self.used)), len(self.used))
            values = as_floats(entries.values, part.missing_value)
            gap = xp.isnan(values)
            total = sum_by(entries.columns, width, xp.where(gap, 0.0, values))
            mean = total / xp.astype(rows - sum_by(entries.columns[gap], width), xp.float64)
            values = xp.where(gap, xp.take(mean, entries.columns), values)
            squares = sum_by(entries.columns, width, values * values) - rows * mean * mean
            return _Columns(
                positions, mean, entries._replace(values=values), to_host(xp.sqrt(squares))
            )

        total, count = device.zeros(width, xp.float64), device.zeros(width, xp.int64)
        for cells in self._cells(positions):
            total += xp.sum(xp.where(xp.isfinite(cells), cells, 0.0), axis=0)
            count += xp.count_nonzero(xp.isfinite(cells), axis=0)
        columns = _Columns(positions, total / xp.astype(count, xp.float64), None)
        squares = sum(xp.sum(cells * cells, axis=0) for cells in self._centred(columns))
        return replace(columns, norm=to_host(xp.sqrt(squares)))

    def _cells(self, positions: np.ndarray) -> Iterator[Array]:
        device = self.scheduler.device
        for rows in self.scheduler.split(len(self.used), 48 * BATCH):
            cells = self.features.read_floats(positions, device, rows)
            yield device.xp.take(cells, device.put(np.flatnonzero(self.used[rows])), axis=0)

    def _centred(self, columns: _Columns) -> Iterator[Array]:
        xp = self.scheduler.device.xp
        for cells in self._cells(columns.positions):
            yield xp.where(xp.isfinite(cells), cells - columns.mean, 0.0)

    def _products(self, left: _Columns, right: _Columns) -> np.ndarray:
        if left.entries is None or right.entries is None:
            if left is right:
                return to_host(sum(cells.T @ cells for cells in self._centred(left)))
            pairs = zip(self._centred(left), self._centred(right), strict=True)
            return to_host(sum(first.T @ second for first, second in pairs))
        rows = int(self.used.sum())
        flipped = left.entries._replace(rows=left.entries.columns, columns=left.entries.rows)
        raw = sparse.product(
            sparse.from_entries(flipped, (len(left.positions), rows)),
            sparse.from_entries(right.entries, (rows, len(right.positions))),
            self.scheduler.device,
        )
        return to_host(raw - rows * left.mean[:, None] * right.mean)

    def _level_codes(self, positions: np.ndarray) -> np.ndarray:
        """Each text column's levels numbered from 0."""
        columns = []
        for at in range(len(positions)):
            cells = self.features.read_floats(positions[at : at + 1], CPU)[self.used, 0]
            codes = np.unique(cells, return_inverse=True)[1]
            columns.append(np.where(np.isnan(cells), MISSING_CODE, codes).astype(np.int32))
        return np.array(columns).T


def _shared_levels(codes: np.ndarray, others: np.ndarray) -> np.ndarray:
    tables = Tables.of_codes(others, int(others.max()) + 1, codes, int(codes.max()) + 1)
    levels = np.maximum(
        *(np.count_nonzero(one, axis=0) for one in (tables.level_totals, tables.class_totals))
    )
    return pearson(tables) / np.maximum(tables.n_obs * (levels - 1), 1)
