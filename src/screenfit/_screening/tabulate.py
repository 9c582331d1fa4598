"""From blocks of columns to counted pieces.

Most wide data hold a few values that all columns share. So a block is first counted against the
values seen in a sample, in one pass. A column whose counts add up to its rows is done, and only
the others are sorted to find their levels.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .._backend.devices import Array, namespace, to_host
from .._backend.ops import item_bytes, pick
from .._backend.schedule import Scheduler
from .._backend.sparse import Entries
from .._backend.stores import Additive
from .._input import levels as rule
from .._input.classes import Classes
from .._input.levels import FEW_LEVELS, MAX_WHOLE_LEVELS, Levels
from .._input.ordered import OrderedColumns
from .._input.parts import Features, Part
from .._input.stored import run_columns
from .blocks import CELL_BYTES, FEATURE_BYTES, Block, split_dense, split_sparse
from .coded import Codes, DenseCodes, SparseCodes, SparseGuess
from .pieces import Piece

# Work space in bytes, for sizing blocks.
SORTED_ENTRY_BYTES = 80
MANY_LEVEL_ROW_BYTES = 80


@dataclass(frozen=True)
class Reading:
    """How columns become levels."""

    bins: int
    as_levels: np.ndarray  # for each input column, whether every distinct value is a level
    whole_too: bool  # whether the same holds for columns of a few whole numbers
    missing_is_level: bool


@dataclass(frozen=True)
class Tabulator:
    features: Features
    reading: Reading
    classes: Classes
    scheduler: Scheduler
    strata: int = 1  # each has its own run of the classes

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
        sort = self._sorted_entries if block.part.is_sparse else self._sorted_cells
        for columns, values in self.unguessed(block, data, left):
            yield from sort(block, columns, values)

    def guessed(self, block: Block, data: Any) -> tuple[Piece | None, np.ndarray]:
        """The columns that hold only a sample's values, and where the others are in the block."""
        if isinstance(data, Piece):  # counted already, a chunk of rows at a time
            return data, data.columns[:0]
        part, device = block.part, self.scheduler.device
        xp = device.xp
        columns = np.arange(block.columns.start, block.columns.stop)
        cells = part.data.data if part.is_sparse else data
        values = self._guess(part, cells, block.positions(columns))
        gaps = int(rule.is_missing(values, part.missing_value).sum())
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

    def unguessed(
        self, block: Block, data: Any, left: np.ndarray, cell_bytes: int = 0
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """The columns `left` in runs small enough to sort: counted rows only, NaN if missing."""
        part, device, counted = block.part, self.scheduler.device, self.classes.counted
        xp, width = device.xp, block.columns.stop - block.columns.start
        if not len(left):
            return
        slots = max(2 * self.reading.bins, 12)
        table_bytes = self.table_bytes(slots) + 100 * slots
        if part.is_sparse:
            data = data.entries
            row_bytes = data.values.shape[0] / width * SORTED_ENTRY_BYTES
        elif self._as_levels(part, block.positions(left + block.columns.start)).any():
            row_bytes = self.classes.rows * (MANY_LEVEL_ROW_BYTES + 8 * (self.strata - 1))
        else:
            row_bytes = self.classes.rows * max(cell_bytes, 3 * max(item_bytes(data), 4) + 2)

        for run in self.scheduler.split(len(left), table_bytes + row_bytes, 48 << 20):
            at = left[run]
            if part.is_sparse:
                values = data if len(at) == width else data.take("columns", device.put(at), width)
                if counted is not None:
                    values = values.take("rows", counted, self.features.shape[0])
                values = values._replace(values=_with_nan(values.values, part.missing_value))
            else:
                if at[-1] - at[0] + 1 == len(at):
                    values = data[:, int(at[0]) : int(at[-1]) + 1]
                else:
                    values = pick(data, slice(None), at)
                if counted is not None:
                    values = xp.take(values, counted, axis=0)
                values = _with_nan(values, part.missing_value)
            yield at + block.columns.start, values

    def table_bytes(self, slots: int) -> int:
        """The work space for one column's tables and their statistics."""
        copies = 1 if self.strata == 1 else 2  # strata are laid side by side
        return self.strata * FEATURE_BYTES + copies * slots * self.classes.count * CELL_BYTES

    def _split(self, part: Part, passes: int) -> list[slice]:
        if not part.is_sparse:
            return split_dense(part, self.table_bytes, self.scheduler, passes)
        slots = max(2, len(self._guess(part, part.data.data, part.positions())))
        return split_sparse(part, self.table_bytes(slots), self.scheduler, passes)

    def _as_levels(self, part: Part, positions: np.ndarray) -> np.ndarray:
        return self.reading.as_levels[positions] | (part.labels is not None or part.is_boolean)

    def _guess(self, part: Part, cells: Array, positions: np.ndarray) -> np.ndarray:
        """The values to count first, missing ones leading."""
        any_values = bool(self._as_levels(part, positions).all())
        most = FEW_LEVELS if any_values else MAX_WHOLE_LEVELS * self.reading.whole_too
        values = (
            rule.guess_values(cells, most - part.is_sparse, not any_values, part.missing_value)
            if most
            else np.zeros(0)
        )
        if part.is_sparse and len(values):
            values = values.astype(np.int8) if part.is_boolean else values  # as its entries are
            values = np.union1d(values, np.zeros(1, values.dtype))
        return values[np.argsort(~rule.is_missing(values, part.missing_value), kind="stable")]

    def _read_levels(
        self, block: Block, columns: np.ndarray, ordered: OrderedColumns
    ) -> tuple[Levels, int]:
        """The columns' levels, and 1 if a slot is needed for missing values."""
        device = self.scheduler.device
        as_levels = device.put(self._as_levels(block.part, block.positions(columns)))
        levels = rule.read_levels(ordered, self.reading.bins, as_levels, self.reading.whole_too)
        return levels, int(bool(device.xp.any(ordered.size < self.classes.rows)))

    def _sorted_cells(self, block: Block, columns: np.ndarray, cells: Array) -> Iterator[Piece]:
        classes = self.classes.compact
        levels, gaps = self._read_levels(block, columns, OrderedColumns.of_dense(cells))
        count = levels.highest.shape[0]
        values = np.arange(-gaps, count, dtype=np.int8 if count <= FEW_LEVELS else np.int32)
        codes = DenseCodes(rule.dense_codes(cells, levels), values)
        counts = codes.count(classes) if count <= FEW_LEVELS else None
        yield Piece(columns, lambda: codes, gaps, levels, classes, counts)

    def _sorted_entries(
        self, block: Block, columns: np.ndarray, entries: Entries
    ) -> Iterator[Piece]:
        device, classes = self.scheduler.device, self.classes.compact
        xp, width = device.xp, len(columns)
        ordered = OrderedColumns.of_entries(entries, (classes.rows, width))
        as_levels = self._as_levels(block.part, block.positions(columns))
        if as_levels.any():
            many = as_levels & ~to_host(rule.few_values(ordered, device.put(as_levels), False)[1])
            if many.any():
                yield from self._many_valued_entries(block, columns, entries, many)
                return
        levels, gaps = self._read_levels(block, columns, ordered)
        slots = rule.entry_codes(entries.values, entries.columns, levels) + gaps
        zero_slot = xp.count_nonzero(levels.highest[:-1, :] < 0, axis=0) + gaps
        count = levels.highest.shape[0] + gaps
        codes = SparseCodes(entries._replace(values=slots), count, width, zero_slot)
        yield Piece(columns, lambda: codes, gaps, levels, classes, codes.count(classes))

    def _many_valued_entries(
        self, block: Block, columns: np.ndarray, entries: Entries, many: np.ndarray
    ) -> Iterator[Piece]:
        """Columns with many levels are made dense, a few at a time."""
        rows = self.classes.rows

        def take(at: np.ndarray) -> Entries:
            return entries.take("columns", self.scheduler.device.put(at), len(columns))

        if not many.all():
            yield from self._sorted_entries(block, columns[~many], take(np.flatnonzero(~many)))
        wide = np.flatnonzero(many)
        for run in self.scheduler.split(len(wide), rows * MANY_LEVEL_ROW_BYTES):
            at = wide[run]
            yield from self._sorted_cells(block, columns[at], take(at).to_dense((rows, len(at))))


def _with_nan(cells: Array, missing_value: float | None) -> Array:
    """The cells, as floats with NaN if any is missing."""
    xp = namespace(cells)
    if missing_value is None:
        return cells
    floats = xp.astype(cells, xp.float32 if item_bytes(cells) < 4 else xp.float64, copy=False)
    missing = floats == missing_value
    return xp.where(missing, xp.nan, floats) if xp.any(missing) else cells
