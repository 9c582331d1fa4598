"""Visits every pair of columns once, in bounded memory.

A *panel* of adjacent columns is held as bit planes, and one pass over X pairs it with each block
of later columns. The best pairs so far set a limit on the p-value, and the lower that falls, the
fewer pairs pass the bound and have to be fitted.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..._backend import length, slices, to_host
from ..._blocks import Concat, Cost, Outcome, Scheduler, TopK, map_blocks
from ..._data import FEW_LEVELS, Block
from ..tabulate import Tabulator
from .bound import promising_pairs
from .loglinear import PairTables, critical_values, pair_tests
from .planes import Planes, join_alike, planes_of, word_edges

TIE = 2.0**-30  # log p-values this close are equal but for rounding
PANEL_BYTES = 40 << 20
PANEL_CELLS, LEAST_PANEL_COLUMNS = 1 << 20, 16  # the cells are of one table for each column
BLOCK_COLUMNS = 512  # enough for the kernel, and few enough to share out a triangle of pairs
BLOCK_ROW_BYTES = 4  # for each column, beside a sorted copy of its cells
MAX_GRID_CELLS = 1 << 12  # in one table. Beyond this, only the cells that occur are counted.
# For each cell of each pair, should all pass the bound. A GPU bounds large tables in several steps.
CPU_CELL_BYTES, GPU_CELL_BYTES = 8, 64
FITTED_CELLS = 1 << 17  # in the tables that are fitted at once
FIRST_PAIRS, WORTH_FITTING = 512, 256

# The positions in X of the first and the second features of some pairs, and their tables.
Candidates = tuple[np.ndarray, np.ndarray, PairTables]


def count_levels(tabulator: Tabulator) -> np.ndarray:
    """How many levels each column has."""

    def work(block: Block) -> Iterator[Outcome]:
        for group in tabulator.count(block):
            totals = group.tables().level_totals
            yield [group.positions], [block.device.xp.count_nonzero(totals, axis=0)]

    levels = Concat((tabulator.job.source.shape[1],), tabulator.classes.device)
    tabulator.map(work, levels.add)
    return to_host(levels.arrays[0]).astype(np.int64)


@dataclass(frozen=True)
class PairSearch:
    """The search for the `top` pairs whose log p-value is at most `log_limit`."""

    tabulator: Tabulator
    interaction: bool
    top: int | None
    log_limit: float

    def run(self, levels: np.ndarray) -> list[np.ndarray]:
        """The log p-value, first x width + second, statistic, df and rows of each, best first."""
        scheduler, best = self.tabulator.job.scheduler, TopK(self.top, TIE)
        best.add(*(np.zeros(0, kind) for kind in (float, np.int64, float, np.int64, np.int64)))
        with scheduler.progress_bar(math.comb(np.count_nonzero(levels > 1), 2), "pair") as advance:

            def collect(pairs: int, *hits: np.ndarray) -> None:
                advance(pairs)
                if hits:
                    best.add(*hits)

            for columns in self._panels(levels):
                panel: list[Planes] = []
                self._map(partial(self._planes_within, columns), panel.append)
                panel = join_alike(panel)
                if panel:
                    self._map(partial(self._pair, panel, lambda: best.bound), collect)
        return list(best.best())

    def _panels(self, levels: np.ndarray) -> list[slice]:
        """Each fits in memory, and pairs with a block soon enough for an interrupt to be heard."""
        classes = self.tabulator.classes
        plane_bytes = 8 * word_edges(classes)[-1] + 4 * classes.count
        held = np.where(levels > FEW_LEVELS, 4 * classes.rows, (levels + 1) * plane_bytes)
        cells = levels**2 * classes.count
        has_no_bound = (levels > FEW_LEVELS) | (cells > MAX_GRID_CELLS)
        columns = np.where(has_no_bound, LEAST_PANEL_COLUMNS, PANEL_CELLS // cells.clip(1))
        sizes = np.maximum(held * (levels > 1), PANEL_BYTES // columns)
        return self.tabulator.job.scheduler.alone().split_unevenly(sizes, PANEL_BYTES)

    def _map(self, work: Callable[[Block], Iterable[Outcome]], collect: Callable) -> None:
        job, words = self.tabulator.job, int(word_edges(self.tabulator.classes)[-1])
        column_bytes = BLOCK_ROW_BYTES * 64 * words
        cost = Cost(column_bytes, block_bytes=min(BLOCK_COLUMNS * column_bytes, PANEL_BYTES))
        quiet = Scheduler(job.scheduler.device, job.scheduler.workers, progress=False)
        map_blocks(work, job.source, lambda _: cost, collect, quiet)

    def _planes_within(self, columns: slice, block: Block) -> Iterator[Outcome]:
        start, stop = block.positions.searchsorted([columns.start, columns.stop]).tolist()
        if start < stop:
            for planes in planes_of(block.narrow(slice(start, stop)), self.tabulator):
                yield (planes,)

    def _pair(
        self, panel: list[Planes], bound: Callable[[], float], block: Block
    ) -> Iterator[Outcome]:
        """How many pairs the panel makes with the block, and those that may be among the best."""
        if block.positions[-1] <= min(left.positions[0] for left in panel):
            return
        best, width = TopK(self.top, TIE), self.tabulator.job.source.shape[1]

        def limit() -> float:
            return min(self.log_limit, bound(), best.bound)

        for right in planes_of(block, self.tabulator):
            for left in panel:
                earlier = left.positions.searchsorted(right.positions)
                yield (int(earlier.sum()),)
                some = left.take(slice(0, int(earlier[-1])))
                for first, second, tables in self._candidates(some, right, limit):
                    if len(tables.table):
                        at, log_pvalue, *rest = pair_tests(tables, self.interaction, limit())
                        best.add(log_pvalue, first[at] * width + second[at], *rest)
        if best.held:
            yield 0, *best.best()

    def _candidates(
        self, left: Planes, right: Planes, limit: Callable[[], float]
    ) -> Iterator[Candidates]:
        """The pairs that pass the bound, as soon as there are enough of them to fit together."""
        cells = left.levels * right.levels * self.tabulator.classes.count
        if left.totals is None or right.totals is None or cells > MAX_GRID_CELLS:
            yield from self._every_pair(left, right)
            return
        edges, put = word_edges(self.tabulator.classes), self.tabulator.classes.device.put
        steps, waiting = list(self._steps(left, right, cells)), []
        for number, (down, across) in enumerate(steps, 1):
            some, others = left.take(down), right.take(across)
            starts = put(others.positions.searchsorted(some.positions, "right"))
            least = put(critical_values(limit(), cells))
            found = promising_pairs(starts, some, others, edges, self.interaction, least)
            first, second, grid = map(to_host, found)
            waiting.append((some.positions[first], others.positions[second], grid))
            if number == len(steps) or sum(len(one[0]) for one in waiting) >= WORTH_FITTING:
                first, second, grid = map(np.concatenate, zip(*waiting, strict=True))
                waiting.clear()
                for pairs in slices(0, len(grid), FITTED_CELLS // cells):
                    yield first[pairs], second[pairs], PairTables.of_grid(grid[pairs])

    def _steps(self, left: Planes, right: Planes, cells: int) -> Iterator[tuple[slice, slice]]:
        """Columns of each side to pair at once. Nearly all the first pairs pass, so steps grow."""
        scheduler, words = self.tabulator.job.scheduler, word_edges(self.tabulator.classes)[-1]
        cell_bytes = CPU_CELL_BYTES if scheduler.device.threaded else GPU_CELL_BYTES
        seen = FIRST_PAIRS // 2
        for across in scheduler.split(len(right), 64 * cells * cell_bytes) if len(left) else ():
            column_bytes = cell_bytes * (length(across) * cells + left.levels * words)
            start, most = 0, scheduler.split(len(left), column_bytes)[0].stop
            while start < len(left):
                stop = min(start + min(2 * seen // length(across) + 1, most), len(left))
                yield slice(start, stop), across
                start, seen = stop, seen + (stop - start) * length(across)

    def _every_pair(self, left: Planes, right: Planes) -> Iterator[Candidates]:
        """Tables with so many cells are counted by sorting their rows, and have no bound."""
        classes = self.tabulator.classes
        cells = min(classes.rows, left.levels * right.levels) * classes.count
        step = max(FITTED_CELLS // max(classes.rows, cells), 1)
        few, many = sorted((left, right), key=len)
        for some in slices(0, len(many), step):
            others = many.take(some)
            other_codes = others.codes(classes)
            for at in range(len(few)):
                one = few.take(slice(at, at + 1))
                sides = [(one.positions, one.codes(classes)), (others.positions, other_codes)]
                (first, down), (second, across) = sides if few is left else sides[::-1]
                first, second = np.broadcast_arrays(first, second)
                if (kept := first < second).any():
                    down, across = (side[kept] for side in np.broadcast_arrays(down, across))
                    tables = PairTables.of_codes(down, across, classes.totals_on_host)
                    yield first[kept], second[kept], tables
