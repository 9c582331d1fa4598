"""Passes over the rows of a stack of fits, held in memory or read block by block."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._backend import CPU, Array, Device, length, pick, sort_rows_by
from .._blocks import ROWS, Cost, Scheduler, map_blocks, one_blas_thread
from .._data import ALL, MISSING_CODE, Block, Key, Matrix, Source, as_numbers
from .plan import BLOCK_BYTES, CELL_BYTES, Stack
from .problem import Problem
from .read import RowBlock, read_block, without_missing

CACHED_BYTES = 4 << 20  # temporaries of this size stay in the CPU's caches
CLUSTER_TABLE_BYTES = 8 << 20
THREADED_TERMS = 2000  # from here on, factoring one design is worth BLAS's own threads
HEAD_ROWS = 256

RowSums: TypeAlias = tuple[Array, ...]
Adjustment: TypeAlias = Callable[[RowBlock], RowBlock]


class _Section(NamedTuple):
    """The rows of a stored X from `first` on, which are now in memory."""

    matrix: Matrix
    first: int
    shape: tuple[int, ...]  # of all of X

    def read(self, fits: Key, rows: Any, columns: Key, device: Device) -> Array:
        within = slice(rows.start - self.first, rows.stop - self.first)
        return self.matrix.read(fits, within, columns, device)


@dataclass
class FitJob:
    """What the stacks of a problem share."""

    problem: Problem
    scheduler: Scheduler
    # Data are taken to be complete, which saves a look at each value, until a sum comes out NaN.
    has_missing: bool = False
    patterns_known: bool = False  # whether the stacks were cut by the rows that responses lack

    def run(
        self,
        stacks: Sequence[Stack],
        work: Callable[["Rows"], Any],
        collect: Callable[[Stack, Any], None],
    ) -> None:
        """Share out the held stacks among threads, and then the blocks of each streamed one."""

        def load(stack: Stack) -> Rows:
            return Rows(self, stack, read_block(self.problem, stack, slice(0, stack.rows)))

        self.scheduler.run(work, [one for one in stacks if not one.streamed], collect, load)
        model, device = self.problem.model, self.problem.device
        serial = model.layout.width < THREADED_TERMS or model.options.n_jobs is not None
        for stack in (one for one in stacks if one.streamed):
            with device.activate(), one_blas_thread() if serial else nullcontext():
                collect(stack, work(Rows(self, stack)))


def add(first: RowSums, second: RowSums) -> RowSums:
    return tuple(one + other for one, other in zip(first, second, strict=True))


@dataclass
class Rows:
    """The rows of one stack. Those that are not `held` are read again for each pass."""

    job: FitJob
    stack: Stack
    held: RowBlock | None = None
    is_sparse: bool = False
    adjustments: tuple[Adjustment, ...] = ()  # applied to each block that is read
    is_marked: bool = False  # whether the held rows with missing values have weight 0

    @property
    def device(self) -> Device:
        return self.job.problem.device

    @property
    def x_cells(self) -> int:
        """The floats that a row of X takes."""
        problem = self.job.problem
        return (
            2 * (problem.sparse_entries or 0) + 4 if self.is_sparse else problem.model.layout.width
        )

    def sparse(self) -> "Rows":
        """The same rows, which come as `SparseRows` if they are many and mostly zeros."""
        is_one_tall_fit = self.stack.streamed and self.stack.height == 1
        if is_one_tall_fit and self.job.problem.sparse_entries is not None:
            return replace(self, is_sparse=True)
        return self

    def adjusted(self, adjust: Adjustment) -> "Rows":
        """The rows as `adjust` leaves them. Any missing values must have been noticed before."""
        if self.held is None:
            return replace(self, adjustments=(*self.adjustments, adjust))
        return replace(self, held=adjust(self.head(self.stack.rows)), is_marked=True)

    def some(self, chosen: np.ndarray) -> "Rows":
        """The rows of some of the stack's fits."""
        if len(chosen) == self.stack.height:
            return self
        return self.adjusted(lambda block: block.map(lambda array: pick(array, chosen)))

    def head(self, count: int = HEAD_ROWS) -> RowBlock:
        return self._block(slice(0, min(count, self.stack.rows)))

    def each(
        self, function: Callable[[RowBlock], Any], cells: int, collect: Callable[[slice, Any], None]
    ) -> None:
        """Collect `function` of each block of rows, in order. It takes `cells` floats a row."""
        self._visit(lambda block, start: list(self._map(function, block, cells, start)), collect)

    def sum(
        self,
        function: Callable[[RowBlock], RowSums],
        cells: int,
        merge: Callable[..., RowSums] = add,
    ) -> RowSums:
        """Merge `function` of all blocks of rows, in order. It takes `cells` floats a row."""
        total: list[RowSums] = []

        def merged(block: RowBlock, start: int) -> list[tuple[slice, RowSums]]:
            found = (sums for _, sums in self._map(function, block, cells, start))
            return [(ALL, reduce(merge, found))]

        def gather(_: slice, sums: RowSums) -> None:
            total[:] = [merge(total[0], sums) if total else sums]

        self._visit(merged, gather)
        return total[0]

    def sum_by_cluster(
        self, function: Callable[[RowBlock, Array, int], RowSums], way: int, table: int, cells: int
    ) -> Iterator[RowSums]:
        """The `sum` of `function(block, codes, count)`, for as many clusters at a time as fit.

        `way` picks one of the problem's clusterings. The function makes tables that have `table`
        floats for each of `count` clusters, which `codes` (stack, rows) numbers from 0.
        """
        clusters, stack = self.job.problem.clusters[way], self.stack
        count = min(clusters.count, stack.rows)
        ranges = self.job.scheduler.split(count, 8 * table, CLUSTER_TABLE_BYTES)
        if self.held is not None or len(ranges) == 1:
            yield self.sum(lambda block: function(block, block.clusters[way], count), cells)
            return
        rows = stack.locate(slice(0, stack.rows))[0]
        codes = clusters.codes.read(stack.fits, rows, ALL, CPU)[0, :, 0]
        order, sizes = sort_rows_by(np.nan_to_num(codes, nan=MISSING_CODE).astype(int), count)
        order = order if isinstance(rows, slice) else rows[0, order]
        ends = np.concatenate([[0], np.cumsum(sizes)])
        for some in ranges:

            def of_some(block: RowBlock, some: slice = some) -> RowSums:
                return function(block, block.clusters[way] - some.start, length(some))

            start, size = ends[[some.start]], ends[[some.stop]] - ends[some.start]
            if size[0]:
                part = replace(stack, rows=int(size[0]), order=order, starts=start, sizes=size)
                yield replace(self, stack=part).sum(of_some, cells)

    def _block(self, some: slice) -> RowBlock:
        job, stack = self.job, self.stack
        if self.held is None:
            block = read_block(job.problem, stack, some, self.is_sparse)
            if job.has_missing:
                block = without_missing(job.problem, block, stack, some, job.patterns_known)
            return reduce(lambda block, adjust: adjust(block), self.adjustments, block)
        if job.has_missing and not self.is_marked:
            every = slice(0, stack.rows)
            self.held = without_missing(job.problem, self.held, stack, every, job.patterns_known)
            self.is_marked = True
        return self.held if length(some) == stack.rows else self.held.rows(some)

    def _map(self, function: Callable, block: RowBlock, cells: int, start: int) -> Iterator[Any]:
        """`function` of a few of the block's rows at a time, each with their place in the stack."""
        height, rows, columns = block.x.shape
        row_bytes = 8 * height * cells
        # The rows must be so many that adding up their sums costs little.
        size = max(CACHED_BYTES, row_bytes * max(128, 4 * columns))
        for some in self.job.scheduler.split(rows, row_bytes, size):
            yield (
                slice(start + some.start, start + some.stop),
                function(block if length(some) == rows else block.rows(some)),
            )

    def _visit(self, work: Callable[[RowBlock, int], list], collect: Callable[..., None]) -> None:
        """Do `work(block, first row)` on the threads, and `collect` what it lists on this one."""

        def hand_over(_: Any, outcomes: list) -> None:
            for outcome in outcomes:
                collect(*outcome)

        stack, problem, scheduler = self.stack, self.job.problem, self.job.scheduler
        if self.held is not None:
            return hand_over(None, work(self._block(slice(0, stack.rows)), 0))
        columns = (self.x_cells + 2 + stack.width) * (3 if problem.levels else 1)
        row_bytes, stored = CELL_BYTES * stack.height * columns, problem.stored
        if stored is None or stack.order is not None:
            blocks = scheduler.split(stack.rows, row_bytes, BLOCK_BYTES)
            scheduler.run(
                lambda at: work(*at), blocks, hand_over, lambda at: (self._block(at), at.start)
            )
            return None

        def of_stored(block: Block) -> list:
            x = _Section(as_numbers(block.part), block.first_row, stored.data.shape)
            rows = replace(self, job=replace(self.job, problem=replace(problem, x=x)))
            where = slice(block.first_row, block.first_row + block.shape[0])
            return work(rows._block(where), where.start)

        cost = Cost(row_bytes, passes=0, block_bytes=BLOCK_BYTES, held_rows=stack.rows)
        source = Source((stored,), stored.data.shape, CPU)
        return map_blocks(of_stored, source, lambda _: cost, collect, scheduler, ROWS)
