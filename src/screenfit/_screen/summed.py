"""Counts add over rows, so chunks of rows are counted where they are and only counts travel.

That settles each column of a few values. The others must be sorted, and are gathered whole.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .._backend import to_host
from .._data import FEW_LEVELS, MAX_WHOLE_LEVELS, Classes, Levels, size
from .tabulate import DENSE_BLOCK_BYTES, Block, Piece, Tabulator

MISSING = None
COUNT_BYTES = 16  # for a class of a typical column: a chunk with less to a column travels itself


class Counts(NamedTuple):
    """Of some rows of a strip of columns, on the host."""

    by_value: dict[Any, np.ndarray]  # (classes, columns) for each value, and for MISSING
    counted: np.ndarray  # the columns that hold no other value


@dataclass(frozen=True)
class SummedCounts:
    tabulator: Tabulator
    work: Callable[[Block, Any], Any]

    def summarise(self, rows: slice, columns: slice, cells: Any) -> Counts:
        whole, device = self.tabulator, self.tabulator.scheduler.device
        classes = Classes(whole.classes.on_host[rows], whole.classes.count, device)
        if not classes.rows:
            return Counts({}, np.ones(size(columns), bool))
        own = replace(whole, classes=classes, scheduler=whole.scheduler.alone())
        part = replace(whole.features.parts[0], data=cells, columns=np.r_[columns])
        found = Counts({}, np.zeros(size(columns), bool))

        def add(_: Block, piece: Piece | None) -> None:
            if piece is None:
                return
            found.counted[piece.columns] = True
            values = [MISSING] * piece.gaps + list(to_host(piece.levels.lowest)[:, 0])
            for value, counts in zip(values, to_host(piece.counts), strict=True):
                if value not in found.by_value:
                    found.by_value[value] = np.zeros((classes.count, part.width), np.int32)
                found.by_value[value][:, piece.columns] += counts

        own.scheduler.run(lambda *block: own.guessed(*block)[0], own.cut(part), own.load, add)
        return self.merge([found])

    def merge(self, sums: Sequence[Counts]) -> Counts:
        by_value: dict[Any, np.ndarray] = {}
        for some in sums:
            for value, counts in some.by_value.items():
                by_value[value] = by_value.get(value, 0) + counts
        counted = np.all([some.counted for some in sums], axis=0)
        if len(by_value) > FEW_LEVELS:
            return Counts({}, np.zeros_like(counted))
        return Counts(by_value, counted)

    def finish(self, columns: slice, total: Counts) -> tuple[list[Any], np.ndarray]:
        """The outcomes of the columns that are settled, and the positions of the others."""
        tabulator, positions = self.tabulator, np.r_[columns]
        scheduler = tabulator.scheduler.alone()
        device, part = scheduler.device, tabulator.features.parts[0]
        values = sorted(total.by_value.keys() - {MISSING})
        distinct = sum(total.by_value[value].any(axis=0) for value in values)
        few = (distinct <= MAX_WHOLE_LEVELS) | tabulator.reading.as_levels[columns]
        settled = total.counted & few & bool(values)
        done, slots = np.flatnonzero(settled), [MISSING] * (MISSING in total.by_value) + values

        def load(run: slice) -> Piece:
            counts = device.put(np.stack([total.by_value[one][:, done[run]] for one in slots]))
            shared = device.put(np.array(values)[:, None])
            levels = Levels(shared, shared, device.zeros(1, device.xp.bool))
            gaps = len(slots) - len(values)
            return Piece(positions[done[run]], _no_codes, gaps, levels, tabulator.classes, counts)

        column_bytes = tabulator.table_bytes(len(slots))
        runs = scheduler.split(len(done), column_bytes, DENSE_BLOCK_BYTES)
        outcomes = scheduler.run(
            lambda _, piece: self.work(Block(part, columns), piece), runs, load
        )
        return outcomes, positions[~settled]


def run_on_counts(
    tabulator: Tabulator, work: Callable[[Block, Any], Any], collect: Callable[[Any], None]
) -> None:
    """`Tabulator.run`, for work that needs only the counts of each piece."""
    part, additive = tabulator.features.parts[0], None
    if part.is_stored and part.data.column_bytes > COUNT_BYTES * tabulator.classes.count:
        additive = SummedCounts(tabulator, work)
    tabulator.run(work, collect, additive=additive)


def _no_codes() -> Any:
    raise AssertionError("Summed counts have no cells.")
