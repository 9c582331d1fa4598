"""From blocks of X to count tables.

Most wide data hold a few values that all columns share. So a block is first counted against the
values seen in a sample, in one pass. A column whose counts add up to its rows is done, and only
the others are sorted to find their levels.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from .._backend import LAST_AXIS, Array, any_true, device_of, fused, namespace, pick, to_host
from .._blocks import Cost, Outcome, map_blocks
from .._data import (
    FEW_LEVELS,
    MAX_WHOLE_LEVELS,
    MISSING_CODE,
    Block,
    Classes,
    Codes,
    DenseCodes,
    Levels,
    Part,
    Sortable,
    few_values,
    find_cuts,
    is_missing,
    read_levels,
)
from .._stats import Calibration, Tables
from .job import ScreenJob

# Work space in bytes, from which the sizes of blocks follow.
FEATURE_BYTES = 240  # one feature's statistics and their temporaries
TABLE_CELL_BYTES = 8  # one cell of a table
BIN_BYTES = 80  # the search for one bin of a column
MANY_LEVEL_ROW_BYTES = 80  # one row of a column that may have a level for every row
DENSE_BLOCK_BYTES = 24 << 20
SPARSE_BLOCK_BYTES = 128 << 20  # each block of a CSR matrix visits every row, so they are few
SORTED_BYTES = 48 << 20

LEAST_COLUMNS = 2048  # in a dense block, whose rows would else be too short to count at speed
PADDING_CELLS = 1 << 19  # as many empty cells as take the time of one more round of statistics


@dataclass(frozen=True)
class CountedColumns:
    """Some columns of a block, with their levels found and counted."""

    tabulator: "Tabulator"
    part: Part
    positions: np.ndarray  # in X, rising
    missing_slots: int  # the first slots stand for missing values, and the rest for `levels`
    levels: Levels
    classes: Classes  # of the rows that the codes have
    make_codes: Callable[[], Codes]
    counts: Array | None  # (slots, classes, columns), unless there are too many slots

    @property
    def missing_levels(self) -> int:
        """1 if the first level stands for missing values, and 0 if there is no such level."""
        return int(self.tabulator.job.reading.missing_is_level and self.missing_slots > 0)

    @cached_property
    def codes(self) -> Codes:
        """Made on demand, since that may copy the block and most screens need only the counts."""
        return self.make_codes()

    def against(self, classes: Classes) -> "CountedColumns":
        """The same columns, counted against other classes of the same rows."""
        codes = self.codes
        counts = None if self.counts is None else codes.count(classes)
        return replace(self, make_codes=lambda: codes, classes=classes, counts=counts)

    def without_last_class(self) -> "CountedColumns":
        counts = None if self.counts is None else self.counts[:, :-1, :]
        return replace(self, classes=self.classes.without_last, counts=counts)

    def tables(self, strata: int = 1) -> Tables:
        """The tables of each stratum that has rows. Its classes follow those of the one before."""
        counts, classes = self.counts, self.classes
        device, size = classes.device, classes.count // strata
        xp, used = device.xp, classes.totals_on_host.reshape(strata, size).any(axis=1).repeat(size)
        strata, kept = int(used.sum()) // size, slice(None) if used.all() else np.flatnonzero(used)
        totals = pick(classes.totals, kept) if self.counts_every_row else None
        if counts is not None:
            counts = counts if used.all() else xp.take(counts, device.put(kept), axis=1)
            return Tables.of_grid(self.by_level(counts), totals, strata)
        assert isinstance(self.codes, DenseCodes)
        added = self.missing_levels
        numbers = device.put(np.r_[MISSING_CODE, used.cumsum() - 1][classes.on_host + 1])
        levels = self.codes.slots - self.missing_slots + added
        return Tables.of_codes(self.codes.cells + added, levels, numbers, size, strata, totals)

    @property
    def counts_every_row(self) -> bool:
        return bool(self.missing_levels or not self.missing_slots)

    def level_values(self, level_totals: Array) -> Array:
        """Values (levels, columns) whose mean says in which class a column is high.

        Levels in order count up from the lowest: by their values, or by their places if they are
        bins. A level for missing values is one below the others. In no order, only the last counts.
        """
        in_order = self.part.labels is None or self.part.is_ordered
        values = _level_values(self.levels, level_totals, in_order, self.missing_levels)
        return namespace(values).broadcast_to(values, level_totals.shape)

    def by_level(self, counts: Array) -> Array:
        """Counts by slot as counts by level. Missing values are left out or come first."""
        missing = self.missing_slots
        if missing == self.missing_levels or not self.missing_levels:
            return counts[missing - self.missing_levels :, ...]
        xp = namespace(counts)
        lowest = xp.sum(counts[:missing, ...], axis=0, keepdims=True, dtype=counts.dtype)
        return xp.concat([lowest, counts[missing:, ...]])


class Tabulator:
    """Counts the blocks of one screen against its classes, and holds what their tests share."""

    def __init__(
        self, job: ScreenJob, classes: Classes, strata: int = 1, cell_bytes: int = TABLE_CELL_BYTES
    ) -> None:
        """Each stratum has its own copy of the classes. `cell_bytes` is for a table's cell."""
        self.job, self.classes, self.strata, self.cell_bytes = job, classes, strata, cell_bytes
        self.calibration = Calibration(classes.rows, classes.device, job.calibrate)

    def map(
        self, work: Callable[[Block], Iterable[Outcome]], collect: Callable, passes: int = 1
    ) -> None:
        """`map_blocks`, for work that takes about as long as counting each block `passes` times."""
        cost = partial(self._cost, passes=passes)
        map_blocks(work, self.job.source, cost, collect, self.job.scheduler)

    def count(self, block: Block) -> Iterator[CountedColumns]:
        """Every column of the block, in one group or another."""
        counted, others = self.count_common_values(block)
        if counted is not None:
            yield counted
        for positions, columns in self.sortable(block, others):
            yield from self._count_sorted(block.part, positions, columns)

    def count_common_values(self, block: Block) -> tuple[CountedColumns | None, np.ndarray]:
        """The columns that hold only a sample's values, and where the others are in the block."""
        device, positions = block.device, block.positions
        values, every_column = self._common_values(block), np.arange(len(positions))
        missing_slots = int(is_missing(values, block.part.missing_value).sum())
        if len(values) == missing_slots:
            return None, every_column
        counts, uncounted = block.counts(values, self.classes)
        if block.part.is_packed and not any_true(counts[0, ...] != 0):  # no call is missing
            values, counts, missing_slots = values[1:], counts[1:, ...], 0
        chosen: slice | np.ndarray = slice(0, len(positions))
        others = every_column[:0]
        if any_true(uncounted):
            done = to_host(uncounted == 0)
            if not done.any():
                return None, every_column
            chosen, others = every_column[done], every_column[~done]
            positions, counts = positions[done], device.xp.take(counts, device.put(chosen), axis=2)
        shared = device.put(values[missing_slots:, None])
        levels = Levels(shared, shared, device.zeros(1, device.xp.bool))
        cells = (lambda: block.coded(values).take(chosen)), counts
        group = CountedColumns(
            self, block.part, positions, missing_slots, levels, self.classes, *cells
        )
        return group, others

    def sortable(
        self, block: Block, columns: np.ndarray, cell_bytes: int = 0
    ) -> Iterator[tuple[np.ndarray, Sortable]]:
        """Some of the block's columns in groups small enough to sort, with their positions in X."""
        if not len(columns):
            return
        positions, reading = block.positions[columns], self.job.reading
        if reading.levels_in(block.part, positions).any():
            cell_bytes = MANY_LEVEL_ROW_BYTES
        room = SPARSE_BLOCK_BYTES if block.part.is_sparse else SORTED_BYTES

        def split(costs: np.ndarray) -> list[slice]:
            return self.job.scheduler.split_unevenly(costs + BIN_BYTES * reading.bins, room)

        for some, group in block.sorted(columns, self.classes, cell_bytes, split):
            yield positions[some], group

    def _count_sorted(
        self, part: Part, positions: np.ndarray, columns: Sortable
    ) -> Iterator[CountedColumns]:
        """Tables are padded to one size, so columns are counted with those that are like them."""
        reading, scheduler = self.job.reading, self.job.scheduler
        ordered, as_levels = columns.ordered(), reading.levels_in(part, positions)
        missing_slots = int(any_true(ordered.size < self.classes.rows))

        def counted(at: np.ndarray, some: Sortable, levels: Levels) -> CountedColumns:
            cells = some.count(levels, missing_slots)
            return CountedColumns(
                self, part, positions[at], missing_slots, levels, some.classes, *cells
            )

        rest = np.arange(len(positions))
        if as_levels.any():
            few = to_host(few_values(ordered, scheduler.device.put(as_levels), False)[1])
            many, rest = rest[as_levels & ~few], rest[~as_levels | few]
            row_bytes = MANY_LEVEL_ROW_BYTES * min(self.strata, 2)
            for some in scheduler.split(len(many), self.classes.rows * row_bytes, SORTED_BYTES):
                at = many[some]
                levels = read_levels(ordered.take(at), reading.bins, as_levels[at], False)
                yield counted(at, columns.take(at).dense(), levels)
            if not len(rest):
                return
            ordered = ordered.take(rest)
        cuts = find_cuts(ordered, reading.bins, as_levels[rest], reading.whole_too)
        for alike in _group_by_levels(cuts.counts, self.classes.count):
            slots = int(cuts.counts[alike].max()) + missing_slots
            for some in scheduler.split(len(alike), self._table_bytes(slots), 64 << 20):
                at = rest[alike[some]]
                yield counted(at, columns.take(at), cuts.levels(ordered, alike[some]))

    def _table_bytes(self, slots: int) -> int:
        """The work space for one column's tables and their statistics."""
        copies = 1 if self.strata == 1 else 2  # strata are laid side by side
        return self.strata * FEATURE_BYTES + copies * slots * self.classes.count * self.cell_bytes

    def _cost(self, whole: Block, passes: int) -> Cost:
        part = whole.part
        if part.is_sparse:
            table_bytes = self._table_bytes(max(2, len(self._common_values(whole))))
            return Cost(table_bytes, passes=passes, block_bytes=SPARSE_BLOCK_BYTES)
        slots = FEW_LEVELS if self.job.reading.as_levels.any() else MAX_WHOLE_LEVELS
        slots = slots if part.labels is None else min(max(map(len, part.labels)), FEW_LEVELS)
        table_bytes = self._table_bytes(slots + 1)
        room = min(max(DENSE_BLOCK_BYTES, LEAST_COLUMNS * table_bytes), 3 * DENSE_BLOCK_BYTES)
        return Cost(table_bytes, passes=passes, block_bytes=room)

    def _common_values(self, block: Block) -> np.ndarray:
        """The values to count first, with the missing ones leading."""
        reading = self.job.reading
        any_values = bool(reading.levels_in(block.part, block.positions).all())
        if not (any_values or reading.whole_too):
            return np.zeros(0)
        most = FEW_LEVELS if any_values else MAX_WHOLE_LEVELS
        values = block.common_values(most, not any_values, self.classes.count)
        return values[np.argsort(~is_missing(values, block.part.missing_value), kind="stable")]


@fused(LAST_AXIS)
def _level_values(levels: Levels, level_totals: Array, in_order: bool, added: int) -> Array:
    device, count = device_of(level_totals), level_totals.shape[0]
    xp, place = device.xp, device.arange(count, dtype=device.xp.float64)[:, None]
    if count <= 2:
        return place
    if not in_order:
        last = xp.max(xp.where(level_totals > 0, place, 0.0), axis=0)
        return xp.astype(place == last, xp.float64)
    values = xp.astype(levels.lowest[: count - added, :], xp.float64)
    values = values - values[:1, :]
    values = xp.where(~levels.binned & (values[-1, :] < 1e290), values, place[: count - added, :])
    if added:
        lowest = xp.min(xp.where(level_totals[1:, :] > 0, values, values[-1, :]), axis=0)
        values = xp.concat([xp.zeros_like(lowest)[None, :], xp.maximum(values - lowest, 0.0) + 1])
    return values


def _group_by_levels(levels: np.ndarray, classes: int) -> Iterator[np.ndarray]:
    """Groups of columns whose tables can be padded to one size with little waste."""
    columns, waste, low = np.bincount(levels), 0, 0
    present = np.flatnonzero(columns).tolist()
    for count, following in pairwise(present):
        waste += columns[low : count + 1].sum() * (following - count)
        if waste * classes > PADDING_CELLS:
            yield np.flatnonzero((levels >= low) & (levels <= count))
            waste, low = 0, count + 1
    yield np.flatnonzero(levels >= low)
