"""The Kolmogorov filter: the largest gap between any two classes' distribution functions.

A gap is packed into one integer with the class that lags at it, the class of the larger values.
One maximum then finds both, and gaps that differ only by rounding tie. With fewer than two classes
it is -1.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._backend import (
    Array,
    Columns,
    any_true,
    argsort_rows,
    device_of,
    fusable,
    in_c_order,
    is_kind,
    is_large,
    max_by,
    namespace,
    sort_rows,
)
from .._data import Classes
from .._stats import Tables
from .scores import Scores
from .shuffles import Labels
from .tabulate import Block, Piece, Tabulator

GAP_UNITS = 2.0**44
MAX_CLASSES = 1 << 18
GAP_CELL_BYTES = 20  # a count, its share, and the search for the lowest
SORTED_CELL_BYTES = 128


class SortedRows(NamedTuple):
    """Columns end to end, each as its rows in the order of their values, with missing ones last.

    In a sparse column, row -1 stands for all the zeros that are not stored.
    """

    rows: Array
    ends: Array  # whether each entry is the last with its value; False if that is missing
    edges: Array  # where each column starts, and where the last stops
    stops: Array  # where each column's missing values start
    classes: Classes  # of the rows as they are numbered here

    @classmethod
    def of_dense(cls, cells: Array, classes: Classes) -> "SortedRows":
        device = device_of(cells)
        rows, ends, present = sort_columns(cells)
        edges = device.arange(cells.shape[1] + 1) * cells.shape[0]
        rows, ends = (device.xp.reshape(one, (-1,)) for one in (rows, ends))
        return cls(rows, ends, edges, edges[:-1] + present, classes)

    @classmethod
    def of_stored(cls, stored: Columns, classes: Classes) -> "SortedRows":
        device = device_of(stored.size)
        xp, width = device.xp, stored.size.shape[0]
        (lacking,) = xp.nonzero(stored.size < classes.rows)
        rows, columns, values = (
            xp.concat([one, xp.astype(mark, one.dtype)])
            for one, mark in zip(
                stored.entries(), (lacking * 0 - 1, lacking, lacking * 0), strict=True
            )
        )
        present = values == values
        by_value = argsort_rows(xp.where(present, values, 0)[None, :])[0, :]
        group = xp.take(2 * columns + xp.astype(~present, columns.dtype), by_value)
        keys = sort_rows((group << 32 | device.arange(group.shape[0]))[None, :])[0, :]
        order = xp.take(by_value, keys & 0xFFFFFFFF)
        rows, values, group = xp.take(rows, order), xp.take(values, order), keys >> 32
        differs = (values[1:] != values[:-1]) | (group[1:] != group[:-1])
        ends = xp.concat([differs, device.full(1, True, xp.bool)]) & (values == values)
        bounds = xp.searchsorted(group, device.arange(2 * width + 1))
        return cls(rows, ends, in_c_order(bounds[::2]), in_c_order(bounds[1::2]), classes)

    def n_obs(self) -> Array:
        return self.classes.rows - (self.edges[1:] - self.stops)

    def runs(self) -> tuple[Array, Array]:
        """Where each run of equal values ends, and its column."""
        xp = namespace(self.rows)
        (ends,) = xp.nonzero(self.ends)
        return ends, xp.searchsorted(self.edges, ends, side="right") - 1

    def n_levels(self) -> Array:
        xp = namespace(self.rows)
        return xp.diff(xp.searchsorted(xp.nonzero(self.ends)[0], self.edges))

    def commonest(self) -> Array:
        """The rows that hold each column's commonest value."""
        xp, (ends, column) = namespace(self.rows), self.runs()
        starts = xp.maximum(xp.concat([ends[:1] * 0, ends[:-1] + 1]), xp.take(self.edges, column))
        marks = xp.cumulative_sum(xp.astype(self.rows < 0, xp.int64), include_initial=True)
        unstored = xp.take(self.classes.rows - xp.diff(self.edges), column)
        sizes = ends + 1 - starts + unstored * (xp.take(marks, ends + 1) - xp.take(marks, starts))
        return max_by(column, self.stops.shape[0], sizes)


@dataclass(frozen=True)
class GapScorer:
    tabulator: Tabulator
    min_count: int

    def __call__(self, block: Block, data: Any) -> Iterator[tuple[np.ndarray, Scores]]:
        for columns, source in self.sources(block, data):
            if isinstance(source, Piece):
                yield columns, self._of_tables(source)
            else:
                yield columns, self.of_sorted(source)

    def sources(self, block: Block, data: Any) -> Iterator[tuple[np.ndarray, Piece | SortedRows]]:
        """Counted columns where they hold few values, and sorted ones elsewhere."""
        piece, left = self.tabulator.guessed(block, data)
        if piece is not None:
            yield piece.columns, piece
        sorter, classes = self.tabulator.sorter(block), self.tabulator.classes
        if block.part.is_sparse:
            for columns, stored in sorter.sparse_runs(data, left):
                yield columns, SortedRows.of_stored(stored, classes)
        else:
            for columns, cells in sorter.dense_runs(data, left, SORTED_CELL_BYTES):
                yield columns, SortedRows.of_dense(cells, classes.compact)

    def _of_tables(self, piece: Piece) -> Scores:
        tables = piece.tables(False)
        xp, device = namespace(tables.cells), device_of(tables.cells)
        high, low, shares = _table_shares(tables)
        numbers = device.arange(shares.shape[1], dtype=xp.int32)[:, None]
        lagging = xp.min(xp.where(shares == low[:, None, :], numbers, MAX_CLASSES - 1), axis=1)
        packed = xp.max(
            _pack(high - low, xp.astype(lagging, xp.int64), GAP_UNITS, MAX_CLASSES), axis=0
        )
        packed = xp.where(xp.count_nonzero(tables.class_totals, axis=0) > 1, packed, -1)
        outside = tables.n_obs - xp.max(tables.level_totals, axis=0)
        n_levels = xp.count_nonzero(tables.level_totals, axis=0)
        return _scores(packed, tables.n_obs, n_levels, outside >= self.min_count)

    def of_sorted(self, columns: SortedRows) -> Scores:
        classes, n_obs, n_levels = columns.classes, columns.n_obs(), columns.n_levels()
        packed = packed_gaps(
            columns.rows, columns, classes.codes[None, :], classes.totals, GAP_UNITS, MAX_CLASSES
        )
        varies = n_levels > self.min_count
        if self.min_count > 1 and any_true(~varies):
            varies = n_obs - columns.commonest() >= self.min_count
        return _scores(packed[0, :], n_obs, n_levels, varies)


def _scores(packed: Array, n_obs: Array, n_levels: Array, varies: Array) -> Scores:
    xp, size = namespace(packed), _size(packed)
    untested = xp.full_like(size, xp.nan)
    return Scores(
        score=size,
        statistic=size,
        df=xp.zeros_like(packed),
        log_pvalue=untested,
        log_tail=untested,
        scale=1 / xp.sqrt(xp.astype(n_obs, xp.float64)),
        n_obs=n_obs,
        n_levels=n_levels,
        binned=size < 0,
        enriched=MAX_CLASSES - 1 - packed % MAX_CLASSES,
        testable=(packed >= 0) & varies,
    )


def _pack(gap: Array, lagging: Array, units: float, base: int) -> Array:
    xp = namespace(gap)
    return xp.astype(xp.maximum(gap, 0.0) * units + 0.5, xp.int64) * base + (base - 1 - lagging)


def _size(packed: Array) -> Array:
    xp = namespace(packed)
    return xp.astype(xp.maximum(packed, 0) // MAX_CLASSES, xp.float64) / GAP_UNITS


def table_gaps(tables: Tables) -> Array:
    high, low, _ = _table_shares(tables)
    return namespace(high).max(high - low, axis=0)


def _table_shares(tables: Tables) -> tuple[Array, Array, Array]:
    """The highest and lowest of the classes' distribution functions, and all of them.

    The last level, where all are 1, is left out. An absent class is put above the rest.
    """
    xp, grid = namespace(tables.cells), tables.grid()
    shares = xp.astype(grid[: max(grid.shape[0] - 1, 1), ...], xp.float64)
    for level in range(1, shares.shape[0]):  # there are few, and NumPy's running sum is slow
        shares[level, ...] += shares[level - 1, ...]
    totals = xp.astype(tables.class_totals, xp.float64)
    shares /= xp.maximum(totals, 1.0)
    high = xp.max(shares, axis=1)
    shares += 2 * xp.astype(totals == 0, xp.float64)
    return high, xp.min(shares, axis=1), shares


@fusable("gaps", when=lambda cells: is_large(cells.size, 1 << 18))
def sort_columns(cells: Array) -> tuple[Array, Array, Array]:
    """(columns, rows) `rows` and `ends` of `SortedRows`, and how many values are not missing."""
    device = device_of(cells)
    xp, (height, width) = device.xp, cells.shape
    keys = in_c_order(cells.T)
    values, present = sort_rows(keys), device.full(width, height)
    ends = xp.concat(
        [values[:, 1:] != values[:, :-1], device.full((width, 1), True, xp.bool)], axis=1
    )
    if is_kind(keys, "real floating") and any_true(xp.isnan(values[:, -1])):
        ends, present = ends & (values == values), xp.count_nonzero(values == values, axis=1)
        if not any_true(values == xp.inf):  # NumPy's argsort is ten times slower with NaN
            keys = xp.where(xp.isnan(keys), xp.inf, keys)
    return argsort_rows(keys), ends, present


def _many_steps(rows: Array, _: SortedRows, labels: Array, totals: Array, *__: Any) -> bool:
    return is_large(rows.size * labels.shape[0] * totals.size, 1 << 19)


@fusable("gaps", when=_many_steps)
def packed_gaps(
    rows: Array, columns: SortedRows, labels: Array, totals: Array, units: float, base: int
) -> Array:
    """(labellings, columns) gaps for (labellings, rows) classes, which all have these totals."""
    device = device_of(rows)
    xp, edges, (ends, column) = device.xp, columns.edges, columns.runs()
    count, width = labels.shape[0], columns.stops.shape[0]
    labels = xp.where(rows >= 0, xp.take(labels, xp.maximum(rows, 0), axis=1), -1)
    marks = xp.cumulative_sum(xp.astype(rows < 0, xp.int64), include_initial=True)
    past_zeros = xp.take(marks, ends + 1) > xp.take(xp.take(marks, edges), column)

    high = device.zeros((count, ends.shape[0]), xp.float64)
    low, lagging = high + 2, xp.astype(high, xp.int64)
    occurring = device.zeros((count, width), xp.int64)
    for number in range(totals.shape[0]):
        running = xp.cumulative_sum(
            xp.astype(labels == number, xp.int64), axis=1, include_initial=True
        )
        start, stop, end, below = (
            xp.take(running, at, axis=1) for at in (edges[:-1], columns.stops, edges[1:], ends + 1)
        )
        total = xp.astype(totals[number], xp.int64)
        size, zeros = total - (end - stop), total - (end - start)
        occurring += xp.astype(size > 0, xp.int64)
        start, size, zeros = (xp.take(one, column, axis=1) for one in (start, size, zeros))
        below = below - start + xp.where(past_zeros, zeros, 0)
        share = xp.astype(below, xp.float64) / xp.astype(size, xp.float64)  # NaN if it is absent
        lagging = xp.where(share < low, number, lagging)
        high, low = xp.where(share > high, share, high), xp.where(share < low, share, low)
    index = xp.reshape(device.arange(count)[:, None] * width + column, (-1,))
    best = max_by(index, count * width, xp.reshape(_pack(high - low, lagging, units, base), (-1,)))
    return xp.where(occurring > 1, xp.reshape(best, (count, width)), -1)


@fusable(
    "gaps",
    when=lambda rows, _, __, run, totals: is_large(rows.size * (run.stop - run.start), 1 << 18),
)
def permuted_gaps(
    rows: Array, columns: SortedRows, labels: Labels, run: slice, totals: Array
) -> Array:
    """(permutations, columns) gaps under a run of the permutations."""
    return _size(packed_gaps(rows, columns, labels.codes[run, :], totals, GAP_UNITS, MAX_CLASSES))
