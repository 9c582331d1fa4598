"""From blocks of columns to counted pieces.

Most wide data hold a few values that all columns share. So a block is first counted against the
values seen in a sample, in one pass. A column whose counts add up to its rows is done, and only
the others are sorted to find their levels.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._backend import (
    Array,
    Columns,
    Device,
    any_true,
    in_c_order,
    item_bytes,
    namespace,
    pick,
    sample_entry_columns,
    to_host,
    within_job,
)
from .._blocks import Scheduler, run_columns
from .._data import (
    FEW_LEVELS,
    MAX_WHOLE_LEVELS,
    MISSING_CODE,
    Additive,
    Classes,
    Cuts,
    Levels,
    OrderedColumns,
    Part,
    Reading,
    Source,
    dense_codes,
    few_values,
    find_cuts,
    guess_values,
    is_missing,
)
from .._stats import Tables
from .count import Codes, DenseCodes, SparseBlock, SparseCut, SparseGuess, count_cut, group_stored

FEATURE_BYTES = 240  # one feature's statistics and their temporaries
CELL_BYTES = 8
ENTRY_BYTES = 16
PIECE_CELLS = 1 << 19  # as many cells as take the time of one more round of statistics
DENSE_BLOCK_BYTES = 24 << 20
LEAST_COLUMNS = 2048
SPARSE_BLOCK_BYTES = 128 << 20  # each block of a CSR matrix visits every row, so they are few

# Work space in bytes, for sizing runs of columns.
SORTED_ENTRY_BYTES = 80
BIN_BYTES = 80
MANY_LEVEL_ROW_BYTES = 80

NARROW = 64  # with fewer columns, rows are too short to work along


class Block(NamedTuple):
    part: Part
    columns: slice

    def positions(self, columns: np.ndarray) -> np.ndarray:
        """Where some of the part's columns are in the input."""
        return columns if self.part.columns is None else self.part.columns[columns]

    def load(self, device: Device) -> Any:
        if self.part.is_sparse:
            return SparseBlock(self.part, self.columns, device)
        return self.part.read(self.columns, device)


def split_dense(part: Part, table_bytes: int, scheduler: Scheduler, passes: int) -> list[slice]:
    rows = part.data.shape[0]
    work = table_bytes + rows * part.read_bytes(scheduler.device)
    # Large tables would leave rows too short to count at speed.
    room = min(max(DENSE_BLOCK_BYTES, LEAST_COLUMNS * table_bytes), 3 * DENSE_BLOCK_BYTES)
    return scheduler.split(part.width, work, room, passes * rows * item_bytes(part.data))


def split_sparse(part: Part, column_bytes: int, scheduler: Scheduler, passes: int) -> list[slice]:
    """Blocks of about equal work space, though some columns hold far more than others."""
    matrix = part.data
    stored = (ENTRY_BYTES + item_bytes(matrix.data)) * matrix.nnz
    total = column_bytes * part.width + stored
    count = len(scheduler.split(total, 1, SPARSE_BLOCK_BYTES, passes))
    if count == 1:
        return [slice(0, part.width)]
    sample = np.concatenate([[0], sample_entry_columns(matrix, 64 * count), [part.width]])
    used = column_bytes * sample + np.linspace(0, stored, len(sample))
    edges = np.unique(np.interp(np.linspace(0, total, count + 1), used, sample).round())
    return [slice(int(start), int(stop)) for start, stop in pairwise(edges)]


def split_by_cost(costs: np.ndarray, scheduler: Scheduler) -> list[slice]:
    """Runs of columns that fit the work space, given the bytes that each column needs."""
    used = costs.cumsum()
    marks = [run.stop for run in scheduler.split(int(used[-1]), 1, SPARSE_BLOCK_BYTES)]
    edges = np.unique([0, *used.searchsorted(marks, "right")])
    return [slice(int(start), int(stop)) for start, stop in pairwise(edges)]


def group_by_levels(levels: np.ndarray, classes: int) -> Iterator[np.ndarray]:
    """Groups of columns whose tables can be padded to one size with little waste."""
    columns, waste, low = np.bincount(levels), 0, 0
    present = np.flatnonzero(columns).tolist()
    for count, following in pairwise(present):
        waste += columns[low : count + 1].sum() * (following - count)
        if waste * classes > PIECE_CELLS:
            yield np.flatnonzero((levels >= low) & (levels <= count))
            waste, low = 0, count + 1
    yield np.flatnonzero(levels >= low)


@dataclass(frozen=True)
class Piece:
    """The first `gaps` slots of the codes stand for missing values, and the rest for `levels`."""

    columns: np.ndarray  # positions in the part, rising
    make_codes: Callable[[], Codes]
    gaps: int
    levels: Levels
    classes: Classes  # of the rows that the codes have
    counts: Array  # (slots, classes, columns), or None if there are too many slots

    @cached_property
    def codes(self) -> Codes:
        """Made on demand: that may copy the block, and most screens need only the counts."""
        return self.make_codes()

    def tables(
        self, missing_is_level: bool, strata: int = 1, classes: Classes | None = None
    ) -> Tables:
        """The tables of each stratum that has rows. Its classes follow those of the one before.

        Missing values are left out, or make the lowest level. `classes` replaces the piece's own.
        """
        counts = self.counts
        if classes is None:
            classes = self.classes
        elif counts is not None:
            counts = self.codes.count(classes)
        device, size = classes.device, classes.count // strata
        xp, used = device.xp, classes.totals_on_host.reshape(strata, size).any(axis=1).repeat(size)
        strata, kept = int(used.sum()) // size, slice(None) if used.all() else np.flatnonzero(used)
        totals = pick(classes.totals, kept) if missing_is_level or not self.gaps else None
        if counts is not None:
            counts = counts if used.all() else xp.take(counts, device.put(kept), axis=1)
            return Tables.of_grid(level_counts(counts, self.gaps, missing_is_level), totals, strata)
        assert isinstance(self.codes, DenseCodes)
        added = int(missing_is_level and self.gaps)
        numbers = device.put(np.r_[MISSING_CODE, used.cumsum() - 1][classes.on_host + 1])
        levels = self.codes.slots - self.gaps + added
        return Tables.of_codes(self.codes.cells + added, levels, numbers, size, strata, totals)


def level_counts(counts: Array, gaps: int, missing_is_level: bool) -> Array:
    """Counts by slot as counts by level."""
    if not (missing_is_level and gaps):
        return counts[gaps:, ...]
    if gaps == 1:
        return counts
    xp = namespace(counts)
    missing = xp.sum(counts[:gaps, ...], axis=0, keepdims=True, dtype=counts.dtype)
    return xp.concat([missing, counts[gaps:, ...]])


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
        costs = BIN_BYTES * self.reading.bins + SORTED_ENTRY_BYTES * to_host(stored.size)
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
        cuts = find_cuts(ordered, reading.bins, self._as_levels(columns), reading.whole_too)
        return cuts, int(any_true(ordered.size < self.classes.rows))

    def _dense_piece(self, columns: np.ndarray, cells: Array) -> Piece:
        classes, ordered = self.classes.compact, OrderedColumns.of_dense(cells)
        cuts, gaps = self._read(columns, ordered)
        levels = cuts.levels(ordered)
        count = levels.highest.shape[0]
        values = np.arange(-gaps, count, dtype=np.int8 if count <= FEW_LEVELS else np.int32)
        codes = DenseCodes(dense_codes(cells, levels), values)
        counts = codes.count(classes) if count <= FEW_LEVELS else None
        return Piece(columns, lambda: codes, gaps, levels, classes, counts)

    def _sparse_pieces(self, columns: np.ndarray, stored: Columns) -> Iterator[Piece]:
        """Most sparse columns have two levels, so those with more are counted apart."""
        ordered, classes = OrderedColumns.of_stored(stored, self.classes.rows), self.classes
        as_levels = self._as_levels(columns)
        if as_levels.any():
            few = few_values(ordered, self.scheduler.device.put(as_levels), False)[1]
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


@dataclass(frozen=True)
class Tabulator:
    features: Source
    reading: Reading
    classes: Classes
    scheduler: Scheduler
    strata: int = 1  # each has its own run of the classes
    cell_bytes: int = CELL_BYTES  # of work space, for each cell of a table

    def run(
        self,
        work: Callable[[Block, Any], Any],
        collect: Callable[[Any], None],
        passes: int = 1,
        additive: Additive | None = None,
    ) -> None:
        """Call `work(block, data)` for every block, and hand what it returns to `collect`.

        `passes` says how many counts of a block the work is worth, which keeps blocks brief.
        """
        cut = partial(self.cut, passes=passes)
        work = partial(within_job, sum(map(_cells, self.features.parts)), work)
        run_columns(self.features, self.scheduler, cut, self.load, work, collect, additive)

    def cut(self, part: Part, passes: int = 1) -> list[Block]:
        return [Block(part, columns) for columns in self._split(part, passes)]

    def load(self, block: Block) -> Any:
        return block.load(self.scheduler.device)

    def pieces(self, block: Block, data: Any) -> Iterator[Piece]:
        """Every column of the block, in one piece or another."""
        piece, left = self.guessed(block, data)
        if piece is not None:
            yield piece
        yield from self.sorter(block).pieces(data, left)

    def sorter(self, block: Block) -> Sorter:
        return Sorter(
            block, self.reading, self.classes, self.scheduler, self.table_bytes, self.strata
        )

    def guessed(self, block: Block, data: Any) -> tuple[Piece | None, np.ndarray]:
        """The columns that hold only a sample's values, and where the others are in the block."""
        if isinstance(data, Piece):  # counted already, a chunk of rows at a time
            return data, data.columns[:0]
        part, device = block.part, self.scheduler.device
        xp = device.xp
        columns = np.arange(block.columns.start, block.columns.stop)
        cells = part.data.data if part.is_sparse else data
        values = self._guess(part, cells, block.positions(columns))
        gaps = int(is_missing(values, part.missing_value).sum())
        if len(values) == gaps:
            return None, columns - columns[0]

        guess: Codes | SparseGuess
        if part.is_sparse:
            guess = SparseGuess(data, values)
            counts, strays = guess.count(self.classes)
        else:
            guess = DenseCodes(data, values)
            counts = guess.count(self.classes)
            strays = self.classes.rows - xp.sum(counts, axis=(0, 1), dtype=xp.int32)

        chosen, left = slice(0, len(columns)), columns[:0]
        if xp.any(strays):
            done = to_host(strays == 0)
            if not done.any():
                return None, columns - columns[0]
            chosen, left = device.put(np.flatnonzero(done)), np.flatnonzero(~done)
            columns, counts = columns[done], xp.take(counts, chosen, axis=2)
        shared = device.put(values[gaps:, None])
        levels = Levels(shared, shared, device.zeros(1, xp.bool))
        return Piece(columns, partial(guess.take, chosen), gaps, levels, self.classes, counts), left

    def table_bytes(self, slots: int) -> int:
        """The work space for one column's tables and their statistics."""
        copies = 1 if self.strata == 1 else 2  # strata are laid side by side
        return self.strata * FEATURE_BYTES + copies * slots * self.classes.count * self.cell_bytes

    def _split(self, part: Part, passes: int) -> list[slice]:
        if not part.is_sparse:
            slots = MAX_WHOLE_LEVELS if part.labels is None else min(len(part.labels), FEW_LEVELS)
            if part.labels is None and self.reading.as_levels.any():
                slots = FEW_LEVELS
            return split_dense(part, self.table_bytes(slots + 1), self.scheduler, passes)
        slots = max(2, len(self._guess(part, part.data.data, part.positions())))
        return split_sparse(part, self.table_bytes(slots), self.scheduler, passes)

    def _guess(self, part: Part, cells: Array, positions: np.ndarray) -> np.ndarray:
        """The values to count first, missing ones leading."""
        any_values = bool(self.reading.levels_in(part, positions).all())
        most = FEW_LEVELS if any_values else MAX_WHOLE_LEVELS * self.reading.whole_too
        values = (
            guess_values(cells, most - part.is_sparse, not any_values, part.missing_value)
            if most
            else np.zeros(0)
        )
        if part.is_sparse and len(values):
            values = values.astype(np.int8) if part.is_boolean else values  # as its entries are
            values = np.union1d(values, np.zeros(1, values.dtype))
            # Slots that stay empty in most columns can cost more than a sort.
            if (len(values) - 2) * self.classes.count > 30 + 3 * part.data.nnz / part.width:
                return values[:0]
        return values[np.argsort(~is_missing(values, part.missing_value), kind="stable")]


def _cells(part: Part) -> int:
    """The size of the job, in dense cells. A sparse entry or column is worth several."""
    return 8 * (part.data.nnz + part.width) if part.is_sparse else math.prod(part.data.shape)
