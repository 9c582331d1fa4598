"""Contingency tables for a block of features, with features along the last axis."""

from dataclasses import dataclass
from functools import cached_property

from .._backend.devices import Array, device_of, namespace
from .._backend.fusion import fusable, is_large
from .._backend.ops import put_columns, sort_rows, sum_by


@dataclass(frozen=True)
class Tables:
    """The cells of each table, padded with zeros, and its margins.

    With few levels the cells are the whole levels x classes grid. With many they are just those
    that occur, and `keys` says which: level * classes + class.

    With strata there is a table for each stratum and feature, the first stratum's tables first.
    """

    cells: Array  # (cells, tables)
    level_totals: Array  # (levels, tables)
    class_totals: Array  # (classes, tables), or (classes, 1) if all tables share them
    keys: Array | None = None
    strata: int = 1
    stratum_totals: Array | None = None  # (classes, strata), if all features share them

    @classmethod
    def of_grid(cls, counts: Array, class_totals: Array | None, strata: int = 1) -> "Tables":
        """From (levels, strata * classes, features) counts, and their totals if none is missing."""
        xp, (levels, _, width) = namespace(counts), counts.shape
        shared = None if class_totals is None else xp.reshape(class_totals, (strata, -1)).T
        if strata > 1:
            counts = xp.permute_dims(xp.reshape(counts, (levels, strata, -1, width)), (0, 2, 1, 3))
            counts = xp.reshape(counts, (levels, -1, strata * width))
        whole = shared is None or strata > 1
        return cls(
            xp.reshape(counts, (-1, counts.shape[2])),
            xp.sum(counts, axis=1, dtype=counts.dtype),
            xp.sum(counts, axis=0, dtype=counts.dtype) if whole else shared,
            None,
            strata,
            shared,
        )

    @classmethod
    def of_codes(
        cls,
        codes: Array,
        levels: int,
        classes: Array,
        count: int,
        strata: int = 1,
        class_totals: Array | None = None,
    ) -> "Tables":
        """From (rows, features) levels and each row's class. Negative codes are left out.

        Each stratum has its own `count` classes, numbered after those of the one before.
        """
        xp, grid, width = namespace(codes), levels * count, codes.shape[1]
        codes, by_row = xp.astype(codes, xp.int64), xp.astype(classes, xp.int64)[:, None]
        counted = (codes >= 0) & (by_row >= 0)
        if strata * grid <= 2 * codes.shape[0]:  # the whole grid is no larger than the codes
            slot = xp.where(counted, codes * (strata * count) + by_row, strata * grid)
            counts = _add_up(None, slot, strata * grid + 1)[:-1, :]
            return cls.of_grid(xp.reshape(counts, (levels, -1, width)), class_totals, strata)
        keys = codes * count + (by_row // count * grid + by_row % count)
        keys, cells = count_runs(xp.where(counted, keys, -1))
        cells, keys = xp.where(keys >= 0, cells, 0), xp.maximum(keys, 0)
        if strata > 1:
            cells, keys = _side_by_side(cells, keys % grid, keys // grid, strata)
        shared = None if class_totals is None else xp.reshape(class_totals, (strata, -1)).T
        own = _add_up(cells, keys % count, count) if shared is None or strata > 1 else shared
        return cls(cells, _add_up(cells, keys // count, levels), own, keys, strata, shared)

    @property
    def width(self) -> int:
        """The number of tables."""
        return int(self.cells.shape[1])

    def total(self, values: Array) -> Array:
        """Each feature's sum over the strata, of values with a last axis of tables."""
        if self.strata == 1:
            return values
        xp = namespace(values)
        return xp.sum(xp.reshape(values, (*values.shape[:-1], self.strata, -1)), axis=-2)

    def without_last_stratum(self) -> "Tables":
        strata = self.strata - 1
        run = (..., slice(0, strata * (self.width // self.strata)))
        shared = None if self.stratum_totals is None else self.stratum_totals[:, :strata]
        return Tables(
            self.cells[run],
            self.level_totals[run],
            self.class_totals[run] if shared is None or strata > 1 else shared,
            None if self.keys is None else self.keys[run],
            strata,
            shared,
        )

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

    def margin_products(self, run: slice) -> Array:
        """Level total times class total, for a run of each table's cells, in float64."""
        device, count = device_of(self.cells), self.class_totals.shape[0]
        xp, keys = device.xp, self.keys
        take = xp.take if keys is None else xp.take_along_axis
        keys = device.arange(run.start, run.stop) if keys is None else keys[run, :]
        by_level = xp.astype(take(self.level_totals, keys // count, axis=0), xp.float64)
        return by_level * xp.astype(take(self.class_totals, keys % count, axis=0), xp.float64)

    def row(self, level: Array) -> Array:
        """(classes, features) counts of one given level of each feature."""
        xp, count = namespace(self.cells), self.class_totals.shape[0]
        if self.keys is not None:
            wanted = xp.where(self.keys // count == level, self.cells, 0)
            return _add_up(wanted, self.keys % count, count)
        return level_row(self.grid(), level)


@fusable("counts", when=lambda grid, level: is_large(grid.size, 1 << 18))
def level_row(grid: Array, level: Array) -> Array:
    """`out[k, j] = grid[level[j], k, j]`."""
    xp, row = namespace(grid), grid[-1, ...]
    for at in range(int(xp.min(level)), grid.shape[0] - 1):
        row = xp.where(level == at, grid[at, ...], row)
    return row


def _side_by_side(cells: Array, keys: Array, stratum: Array, strata: int) -> tuple[Array, Array]:
    """Cells that lie stratum after stratum down each column, with a column for each table."""
    device = device_of(cells)
    xp, width = device.xp, cells.shape[1]
    sizes = _add_up(None, stratum, strata)
    before = xp.take_along_axis(xp.cumulative_sum(sizes, axis=0) - sizes, stratum, axis=0)
    row, occurs = device.arange(cells.shape[0])[:, None] - before, cells > 0
    place = ((row * strata + stratum) * width + device.arange(width))[occurs]
    size = (int(xp.max(xp.where(occurs, row, 0))) + 1) * strata * width

    def spread(values: Array) -> Array:
        spaced = put_columns(device.zeros(size, values.dtype), place, values[occurs])
        return xp.reshape(spaced, (-1, strata * width))

    return spread(cells), spread(keys)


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
