"""From blocks of columns to counted pieces.

Most wide data hold a few values that all columns share. So a block is first counted against the
values seen in a sample, in one pass. A column whose counts add up to its rows is done, and only
the others are sorted to find their levels.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .._backend.devices import Array, to_host
from .._backend.fusion import within_job
from .._backend.schedule import Scheduler
from .._backend.stores import Additive
from .._input import levels as rule
from .._input.classes import Classes
from .._input.levels import FEW_LEVELS, MAX_WHOLE_LEVELS, Levels, Reading
from .._input.parts import Features, Part
from .._input.stored import run_columns
from .blocks import CELL_BYTES, FEATURE_BYTES, Block, split_dense, split_sparse
from .coded import Codes, DenseCodes, SparseGuess
from .pieces import Piece
from .sorting import Sorter


@dataclass(frozen=True)
class Tabulator:
    features: Features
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
            rule.guess_values(cells, most - part.is_sparse, not any_values, part.missing_value)
            if most
            else np.zeros(0)
        )
        if part.is_sparse and len(values):
            values = values.astype(np.int8) if part.is_boolean else values  # as its entries are
            values = np.union1d(values, np.zeros(1, values.dtype))
            # Slots that stay empty in most columns can cost more than a sort.
            if (len(values) - 2) * self.classes.count > 30 + 3 * part.data.nnz / part.width:
                return values[:0]
        return values[np.argsort(~rule.is_missing(values, part.missing_value), kind="stable")]


def _cells(part: Part) -> int:
    """The size of the job, in dense cells. A sparse entry or column is worth several."""
    return 8 * (part.data.nnz + part.width) if part.is_sparse else math.prod(part.data.shape)
