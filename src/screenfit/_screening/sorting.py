"""Columns whose values could not be guessed are sorted, to find their levels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from .._backend.devices import Array, namespace, to_host
from .._backend.ops import any_true, in_c_order, item_bytes, pick
from .._backend.schedule import Scheduler
from .._backend.sparse import Columns
from .._input import levels as rule
from .._input.classes import Classes
from .._input.levels import FEW_LEVELS, Cuts, Reading
from .._input.ordered import OrderedColumns
from .blocks import Block, group_by_levels, split_by_cost
from .coded import DenseCodes, SparseBlock, SparseCut, count_cut, group_stored
from .pieces import Piece

# Work space in bytes, for sizing runs of columns.
ENTRY_BYTES = 80
BIN_BYTES = 80
MANY_LEVEL_ROW_BYTES = 80

NARROW = 64  # with fewer columns, rows are too short to work along


@dataclass(frozen=True)
class Sorter:
    """Works on one block. `left` says where in it the columns are; `columns`, where in the part."""

    block: Block
    reading: Reading
    classes: Classes
    scheduler: Scheduler
    table_bytes: Callable[[int], int]
    strata: int

    def pieces(self, data: Array | SparseBlock, left: np.ndarray) -> Iterator[Piece]:
        if isinstance(data, SparseBlock):
            for columns, stored in self.sparse_runs(data, left):
                yield from self._sparse_pieces(columns, stored)
        else:
            for columns, cells in self.dense_runs(data, left):
                yield self._dense_piece(columns, cells)

    def dense_runs(
        self, data: Array, left: np.ndarray, cell_bytes: int = 0
    ) -> Iterator[tuple[np.ndarray, Array]]:
        """The columns in runs small enough to sort: counted rows only, NaN if missing."""
        if not len(left):
            return
        first, counted = self.block.columns.start, self.classes.counted
        if self._as_levels(left + first).any():
            cell_bytes = MANY_LEVEL_ROW_BYTES + 8 * (self.strata - 1)
        else:
            cell_bytes = max(cell_bytes, 3 * max(item_bytes(data), 4) + 2)
        slots = max(2 * self.reading.bins, 12)
        column_bytes = self.table_bytes(slots) + 100 * slots + self.classes.rows * cell_bytes
        for run in self.scheduler.split(len(left), column_bytes, 48 << 20):
            at = left[run]
            if at[-1] - at[0] + 1 == len(at):
                cells = data[:, int(at[0]) : int(at[-1]) + 1]
            else:
                cells = pick(data, slice(None), at)
            if counted is not None:
                cells = namespace(cells).take(cells, counted, axis=0)
            if len(at) < NARROW:
                cells = in_c_order(cells.T).T
            yield at + first, _with_nan(cells, self.block.part.missing_value)

    def sparse_runs(
        self, data: SparseBlock, left: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Columns]]:
        """As `dense_runs`, except that the rows keep their numbers."""
        if not len(left):
            return
        stored, missing_value = (
            group_stored(self.classes.codes, data, left),
            data.part.missing_value,
        )
        costs = BIN_BYTES * self.reading.bins + ENTRY_BYTES * to_host(stored.size)
        for run in split_by_cost(costs, self.scheduler):
            some = stored.take(run)
            if missing_value is not None:
                rows, _, values = some.entries()
                start = namespace(rows).cumulative_sum(some.size) - some.size
                some = Columns(rows, _with_nan(values, missing_value), start, some.size)
            yield left[run] + data.columns.start, some

    def _as_levels(self, columns: np.ndarray) -> np.ndarray:
        return self.reading.levels_in(self.block.part, self.block.positions(columns))

    def _read(self, columns: np.ndarray, ordered: OrderedColumns) -> tuple[Cuts, int]:
        """The columns' cuts, and 1 if a slot is needed for missing values."""
        reading = self.reading
        cuts = rule.find_cuts(ordered, reading.bins, self._as_levels(columns), reading.whole_too)
        return cuts, int(any_true(ordered.size < self.classes.rows))

    def _dense_piece(self, columns: np.ndarray, cells: Array) -> Piece:
        classes, ordered = self.classes.compact, OrderedColumns.of_dense(cells)
        cuts, gaps = self._read(columns, ordered)
        levels = cuts.levels(ordered)
        count = levels.highest.shape[0]
        values = np.arange(-gaps, count, dtype=np.int8 if count <= FEW_LEVELS else np.int32)
        codes = DenseCodes(rule.dense_codes(cells, levels), values)
        counts = codes.count(classes) if count <= FEW_LEVELS else None
        return Piece(columns, lambda: codes, gaps, levels, classes, counts)

    def _sparse_pieces(self, columns: np.ndarray, stored: Columns) -> Iterator[Piece]:
        """Most sparse columns have two levels, so those with more are counted apart."""
        ordered, classes = OrderedColumns.of_stored(stored, self.classes.rows), self.classes
        as_levels = self._as_levels(columns)
        if as_levels.any():
            few = rule.few_values(ordered, self.scheduler.device.put(as_levels), False)[1]
            if (many := as_levels & ~to_host(few)).any():
                at, rest = np.flatnonzero(many), np.flatnonzero(~many)
                yield from self._many_valued(columns[at], stored.take(at))
                if not len(rest):
                    return
                columns, stored, ordered = columns[rest], stored.take(rest), ordered.take(rest)
        cuts, gaps = self._read(columns, ordered)
        for alike in group_by_levels(cuts.counts, classes.count):
            slots = int(cuts.counts[alike].max()) + gaps
            for run in self.scheduler.split(len(alike), self.table_bytes(slots), 64 << 20):
                at = alike[run]
                cut = SparseCut(stored.take(at), cuts.levels(ordered, at), gaps)
                counts = count_cut(classes.codes, cut, classes)
                yield Piece(columns[at], cut.codes, gaps, cut.levels, classes, counts)

    def _many_valued(self, columns: np.ndarray, stored: Columns) -> Iterator[Piece]:
        """Sparse columns with many levels are made dense, a few at a time."""
        rows, counted = len(self.classes.on_host), self.classes.counted
        for run in self.scheduler.split(len(columns), rows * MANY_LEVEL_ROW_BYTES):
            cells = stored.take(run).entries().to_dense((rows, len(columns[run])))
            if counted is not None:
                cells = namespace(cells).take(cells, counted, axis=0)
            yield self._dense_piece(columns[run], cells)


def _with_nan(cells: Array, missing_value: float | None) -> Array:
    """The cells, as floats with NaN if any is missing."""
    xp = namespace(cells)
    if missing_value is None:
        return cells
    floats = xp.astype(cells, xp.float32 if item_bytes(cells) < 4 else xp.float64, copy=False)
    missing = floats == missing_value
    return xp.where(missing, xp.nan, floats) if xp.any(missing) else cells
