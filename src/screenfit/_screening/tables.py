"""Contingency tables for a block of features, with features along the last axis."""

from dataclasses import dataclass
from functools import cached_property

from .._backend.devices import Array, device_of, namespace
from .._backend.ops import sort_rows, sum_by


@dataclass(frozen=True)
class Tables:
    """The cells of each table, padded with zeros, and its margins.

    With few levels the cells are the whole levels x classes grid. With many they are just those
    that occur, and `keys` says which: level * classes + class.
    """

    cells: Array  # (cells, features)
    level_totals: Array  # (levels, features)
    class_totals: Array  # (classes, features), or (classes, 1) if all features share them
    keys: Array | None = None

    @classmethod
    def of_grid(cls, counts: Array, class_totals: Array | None) -> "Tables":
        """From (levels, classes, features) counts, and the class totals if none is missing."""
        xp = namespace(counts)
        shared = None if class_totals is None else class_totals[:, None]
        return cls(
            xp.reshape(counts, (-1, counts.shape[2])),
            xp.sum(counts, axis=1, dtype=counts.dtype),
            xp.sum(counts, axis=0, dtype=counts.dtype) if shared is None else shared,
        )

    @classmethod
    def of_codes(cls, codes: Array, levels: int, classes: Array, count: int) -> "Tables":
        """From (rows, features) levels and each row's class. Negative codes are left out."""
        xp = namespace(codes)
        by_row = xp.astype(classes, xp.int64)[:, None]
        keys = xp.astype(codes, xp.int64) * count + by_row
        keys, cells = count_runs(xp.where((codes >= 0) & (by_row >= 0), keys, -1))
        cells, keys = xp.where(keys >= 0, cells, 0), xp.maximum(keys, 0)
        return cls(
            cells, _add_up(cells, keys // count, levels), _add_up(cells, keys % count, count), keys
        )

    @property
    def width(self) -> int:
        return int(self.cells.shape[1])

    @cached_property
    def n_obs(self) -> Array:
        """Rows in each table; like `class_totals`, one entry may stand for all."""
        return namespace(self.cells).sum(self.class_totals, axis=0)

    @cached_property
    def df(self) -> Array:
        xp = namespace(self.cells)
        levels = xp.count_nonzero(self.level_totals, axis=0)
        classes = xp.count_nonzero(self.class_totals, axis=0)
        return xp.maximum(levels - 1, 0) * xp.maximum(classes - 1, 0)

    def grid(self) -> Array:
        """(levels, classes, features), for tables without `keys`."""
        shape = (self.level_totals.shape[0], self.class_totals.shape[0], self.width)
        return namespace(self.cells).reshape(self.cells, shape)

    def margin_products(self) -> Array:
        """Level total times class total, for each cell, in float64."""
        xp, count = namespace(self.cells), self.class_totals.shape[0]
        levels = xp.astype(self.level_totals, xp.float64)
        classes = xp.astype(self.class_totals, xp.float64)
        if self.keys is None:
            return xp.reshape(levels[:, None, :] * classes, self.cells.shape)
        by_level = xp.take_along_axis(levels, self.keys // count, axis=0)
        return by_level * xp.take_along_axis(classes, self.keys % count, axis=0)

    def row(self, level: Array) -> Array:
        """(classes, features) counts of one given level of each feature."""
        xp, count = namespace(self.cells), self.class_totals.shape[0]
        if self.keys is not None:
            wanted = xp.where(self.keys // count == level, self.cells, 0)
            return _add_up(wanted, self.keys % count, count)
        grid = self.grid()
        row = grid[-1, ...]
        for at in range(int(xp.min(level)), grid.shape[0] - 1):
            row = xp.where(level == at, grid[at, ...], row)
        return row


def count_runs(values: Array) -> tuple[Array, Array]:
    """Each column's distinct values in rising order, and their int32 counts padded with zeros."""
    xp = namespace(values)
    ordered = sort_rows(values.T).T
    steps = xp.astype(ordered[1:, :] != ordered[:-1, :], xp.int64)
    run = xp.cumulative_sum(steps, axis=0, include_initial=True)
    counts = _add_up(None, run, int(xp.max(run[-1, :])) + 1)
    last = xp.cumulative_sum(counts, axis=0) - 1
    return xp.take_along_axis(ordered, last, axis=0), counts


def _add_up(weights: Array | None, index: Array, size: int) -> Array:
    """(size, columns) int32 totals of the weights (or counts) at each index, column by column."""
    device = device_of(index)
    xp, width = device.xp, index.shape[1]
    flat = xp.reshape(index * width + device.arange(width), (-1,))
    if weights is not None:
        weights = xp.astype(xp.reshape(weights, (-1,)), xp.float64)
    return xp.reshape(xp.astype(sum_by(flat, size * width, weights), xp.int32), (size, width))
