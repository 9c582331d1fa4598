"""The Kolmogorov filter: the largest gap between any two classes' distribution functions.

A gap is packed into one integer with the class that lags at it, the class of the larger values.
One maximum then finds both, and gaps that differ only by rounding tie.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._backend.devices import Array, device_of, namespace
from .._backend.fusion import fusable
from .._backend.ops import argsort_rows, in_c_order, is_kind, max_by, sort_rows, sum_by
from .._backend.sparse import Entries
from .._input.classes import Classes
from .._input.ordered import order_entries
from .pieces import Piece
from .scores import Scores
from .tables import Tables
from .tabulate import Block, Tabulator

GAP_UNITS = 2.0**44
MAX_CLASSES = 1 << 18
SORTED_CELL_BYTES = 128


class Gaps(NamedTuple):
    packed: Array
    n_obs: Array
    n_levels: Array
    n_classes: Array
    commonest: Array  # the rows that hold the commonest value

    def size(self) -> Array:
        xp = namespace(self.packed)
        return xp.astype(self.packed // MAX_CLASSES, xp.float64) / GAP_UNITS


class SortedRows(NamedTuple):
    """Columns end to end, each with its values rising and NaN last, and the row of each value."""

    values: Array
    rows: Array
    edges: Array  # where each column starts, and where the last stops
    sparse: Entries | None = None  # if given, row -1 marks the place of the zeros it lacks

    @classmethod
    def of_dense(cls, cells: Array) -> "SortedRows":
        device = device_of(cells)
        xp, (height, width) = device.xp, cells.shape
        keys = in_c_order(cells.T)
        values = sort_rows(keys)
        if is_kind(keys, "real floating") and xp.any(xp.isnan(values[:, -1])):
            # NumPy's argsort is ten times slower with NaN.
            keys = xp.where(xp.isnan(keys), xp.inf, xp.minimum(keys, xp.finfo(keys.dtype).max))
        values, rows = (xp.reshape(one, (-1,)) for one in (values, argsort_rows(keys)))
        return cls(values, rows, device.arange(width + 1) * height)

    @classmethod
    def of_entries(cls, entries: Entries, width: int) -> "SortedRows":
        device = device_of(entries.values)
        xp, present = device.xp, entries.values == entries.values
        marks = (device.full(width, -1), device.arange(width), device.zeros(width))
        rows, columns, values = (
            xp.concat([one[present], xp.astype(mark, one.dtype)])
            for one, mark in zip(entries, marks, strict=True)
        )
        order = order_entries(columns, values)
        edges = xp.cumulative_sum(sum_by(columns, width), include_initial=True)
        return cls(xp.take(values, order), xp.take(rows, order), edges, entries)

    def gaps(self, classes: Classes) -> Gaps:
        return Gaps(*sorted_gaps(self.values, self, classes, GAP_UNITS, MAX_CLASSES))


@dataclass(frozen=True)
class GapScorer:
    tabulator: Tabulator
    min_count: int

    def __call__(self, block: Block, data: Any) -> Iterator[tuple[np.ndarray, Scores]]:
        for columns, source in self.sources(block, data):
            if isinstance(source, Piece):
                yield columns, self._scores(table_gaps(source.tables(False)))
            else:
                yield columns, self._scores(source.gaps(self.tabulator.classes.compact))

    def sources(self, block: Block, data: Any) -> Iterator[tuple[np.ndarray, Piece | SortedRows]]:
        """Counted columns where they hold few values, and sorted ones elsewhere."""
        piece, left = self.tabulator.guessed(block, data)
        if piece is not None:
            yield piece.columns, piece
        for columns, values in self.tabulator.unguessed(block, data, left, SORTED_CELL_BYTES):
            if block.part.is_sparse:
                yield columns, SortedRows.of_entries(values, len(columns))
            else:
                yield columns, SortedRows.of_dense(values)

    def _scores(self, gaps: Gaps) -> Scores:
        xp, size = namespace(gaps.packed), gaps.size()
        untested = xp.full_like(size, xp.nan)
        return Scores(
            score=size,
            statistic=size,
            df=xp.zeros_like(gaps.packed),
            log_pvalue=untested,
            log_tail=untested,
            scale=1 / xp.sqrt(xp.astype(gaps.n_obs, xp.float64)),
            n_obs=gaps.n_obs,
            n_levels=gaps.n_levels,
            binned=size < 0,
            enriched=MAX_CLASSES - 1 - gaps.packed % MAX_CLASSES,
            testable=(gaps.n_classes > 1) & (gaps.n_obs - gaps.commonest >= self.min_count),
        )


def _packed_gaps(
    shares: Iterator[Array], units: float = GAP_UNITS, base: int = MAX_CLASSES
) -> Array:
    """From each class's distribution function in turn, which is NaN if the class is absent."""
    for number, share in enumerate(shares):
        xp = namespace(share)
        if number == 0:
            high, low = xp.zeros_like(share), xp.full_like(share, xp.inf)
            lagging = xp.zeros_like(share, dtype=xp.int64)
        lagging = xp.where(share < low, number, lagging)
        high, low = xp.where(share > high, share, high), xp.where(share < low, share, low)
    return xp.astype(xp.maximum(high - low, 0.0) * units + 0.5, xp.int64) * base + (
        base - 1 - lagging
    )


def table_gaps(tables: Tables) -> Gaps:
    xp = namespace(tables.cells)
    inverse = 1 / xp.astype(tables.class_totals, xp.float64)
    below = xp.cumulative_sum(xp.astype(tables.grid(), xp.float64), axis=0)
    packed = _packed_gaps(below[:, at, :] * inverse[at, :] for at in range(inverse.shape[0]))
    return Gaps(
        xp.max(packed, axis=0),
        tables.n_obs,
        xp.count_nonzero(tables.level_totals, axis=0),
        xp.count_nonzero(tables.class_totals, axis=0),
        xp.max(tables.level_totals, axis=0),
    )


@fusable("ordered", when=lambda values, *_: values.size > 1 << 18)
def sorted_gaps(
    values: Array, columns: SortedRows, classes: Classes, units: float, base: int
) -> tuple[Array, ...]:
    """The fields of `Gaps`, by walking up each column from one distinct value to the next."""
    device = device_of(values)
    xp, width, edges = device.xp, columns.edges.shape[0] - 1, columns.edges
    labels = xp.take(classes.codes, xp.maximum(columns.rows, 0))
    labels = xp.where((columns.rows >= 0) & (values == values), labels, -1)
    starts = sum_by(edges, values.shape[0] + 1) > 0
    (ends,) = xp.nonzero(starts[1:] | xp.concat([values[1:] != values[:-1], starts[:1]]))
    column = xp.searchsorted(edges, ends, side="right") - 1
    past_zero = xp.take(values, ends) >= 0
    if columns.sparse is not None:
        cell = xp.astype(xp.take(classes.codes, columns.sparse.rows), xp.int64) * width
        stored = sum_by(cell + columns.sparse.columns, classes.count * width)
        zeros = classes.totals[:, None] - xp.reshape(stored, (classes.count, width))
    rows_below, n_obs, n_classes = xp.zeros_like(ends), device.zeros(width, xp.int64), []

    def share(number: int) -> Array:
        running = xp.cumulative_sum(xp.astype(labels == number, xp.int64), include_initial=True)
        at_edges = xp.take(running, edges)
        total = at_edges[1:] - at_edges[:-1]
        below = xp.take(running, ends + 1) - xp.take(at_edges, column)
        if columns.sparse is not None:
            total += zeros[number, :]
            below += xp.where(past_zero, xp.take(zeros[number, :], column), 0)
        rows_below[...] += below
        n_obs[...] += total
        n_classes.append(total > 0)
        return xp.astype(below, xp.float64) * xp.take(1 / xp.astype(total, xp.float64), column)

    packed = _packed_gaps(map(share, range(classes.count)), units, base)
    runs = xp.diff(
        rows_below + xp.take(xp.cumulative_sum(n_obs) - n_obs, column), prepend=n_obs[:1] * 0
    )
    return (
        max_by(column, width, packed),
        n_obs,
        sum_by(column[runs > 0], width),
        xp.count_nonzero(xp.stack(n_classes), axis=0),
        max_by(column, width, runs),
    )
