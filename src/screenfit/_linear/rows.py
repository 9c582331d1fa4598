"""Passes over the rows of a stack of fits, held in memory or read block by block."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._backend import CPU, Array, Device, length, pick, sort_rows_by, within_job
from .._blocks import ROWS, Cost, limit_blas, map_blocks
from .._data import ALL, MISSING_CODE, Block, Key, Matrix, Source, as_numbers
from .problem import Problem
from .stacks import BLOCK_BYTES, CELL_BYTES, Gathered, RowBlock, Stack, read_block

CACHED_BYTES = 4 << 20  # temporaries of this size stay in the CPU's caches
CLUSTER_TABLE_BYTES = 8 << 20
MANY_TERMS = 2000  # from here on, the terms x terms matrices take more time and room than the rows
HEAD_ROWS = 256

RowSums: TypeAlias = tuple[Array, ...]


class _Section(NamedTuple):
    """The rows of a stored X from `first` on, which are now in memory."""

    matrix: Matrix
    first: int
    shape: tuple[int, ...]  # of all of X

    def read(self, fits: Key, rows: Any, columns: Key, device: Device) -> Array:
        within = slice(rows.start - self.first, rows.stop - self.first)
        return self.matrix.read(fits, within, columns, device)


def run_stacks(
    problem: Problem,
    stacks: Iterable[Stack],
    work: Callable[["Rows"], Any],
    collect: Callable[[Stack, Any], None],
) -> None:
    """Share out the held stacks among threads, and then the blocks of each streamed one."""

    def load(stack: Stack) -> Rows:
        return Rows(problem, stack, read_block(problem, stack, slice(0, stack.rows)))

    def as_part(rows: Rows) -> Any:
        with within_job(problem.cells):
            return work(rows)

    model, stacks = problem.model, list(stacks)
    problem.scheduler.run(as_part, [one for one in stacks if not one.streamed], collect, load)
    serial = model.layout.width < MANY_TERMS or model.options.n_jobs is not None
    for stack in (one for one in stacks if one.streamed):
        is_sparse = stack.height == 1 and problem.sparse_entries is not None
        with problem.device.activate(), limit_blas() if serial else nullcontext():
            collect(stack, work(Rows(problem, stack, None, is_sparse)))


def _add(first: RowSums, second: RowSums) -> RowSums:
    return tuple(one + other for one, other in zip(first, second, strict=True))


@dataclass(frozen=True)
class Rows:
    """The rows of one stack. Those that are not `held` are read again for each pass.

    A pass gives a function a few rows at a time, so that its temporary arrays stay in the cache.
    Those take `cells` floats for each row: by default a few copies of the row, unless it is sparse.
    """

    problem: Problem
    stack: Stack
    held: RowBlock | None
    is_sparse: bool = False  # whether x comes as `SparseRows`
    adjustments: tuple[Callable[[RowBlock], RowBlock], ...] = ()  # of each block that is read

    @property
    def device(self) -> Device:
        return self.problem.device

    @property
    def x_cells(self) -> int:
        """The floats that a row of X takes."""
        if self.is_sparse:
            return 2 * (self.problem.sparse_entries or 0) + 4
        return self.problem.model.layout.width

    def dense(self) -> "Rows":
        """The same rows, with their zeros filled in."""
        return replace(self, is_sparse=False) if self.is_sparse else self

    def adjusted(self, adjust: Callable[[RowBlock], RowBlock]) -> "Rows":
        """The rows as `adjust` leaves them."""
        if self.held is None:
            return replace(self, adjustments=(*self.adjustments, adjust))
        return replace(self, held=adjust(self.held))

    def some(self, chosen: np.ndarray) -> "Rows":
        """The rows of some of the stack's fits."""
        if len(chosen) == self.stack.height:
            return self
        return self.adjusted(lambda block: block.map(lambda array: pick(array, chosen)))

    def head(self, count: int = HEAD_ROWS) -> RowBlock:
        """The first rows, which are dense."""
        return self.dense()._block(slice(0, min(count, self.stack.rows)))

    def each(
        self, function: Callable[[RowBlock], Any], cells: int, collect: Callable[[slice, Any], None]
    ) -> None:
        """Call `collect(rows, function(block))` for each block in order, on the calling thread."""
        self._visit(lambda block, start: list(self._map(function, block, cells, start)), collect)

    def sum(
        self,
        function: Callable[[RowBlock], RowSums],
        cells: int | None = None,
        merge: Callable[[RowSums, RowSums], RowSums] = _add,
    ) -> RowSums:
        """Merge `function` of all blocks of rows, in order."""
        total: list[RowSums] = []
        if cells is None:
            cells = 0 if self.is_sparse else 3 * (self.x_cells + 1 + self.stack.width)

        def merged(block: RowBlock, start: int) -> list[tuple[slice, RowSums]]:
            found = (sums for _, sums in self._map(function, block, cells, start))
            return [(ALL, reduce(merge, found))]

        def gather(_: slice, sums: RowSums) -> None:
            total[:] = [merge(total[0], sums) if total else sums]

        self._visit(merged, gather)
        return total[0]

    def sum_by_cluster(
        self, function: Callable[[RowBlock, Array, int], RowSums], way: int, table: int
    ) -> Iterator[RowSums]:
        """The `sum` of `function(block, codes, count)`, for as many clusters at a time as fit.

        `way` picks one of the problem's clusterings. The function makes tables that have `table`
        floats for each of `count` clusters, which `codes` (stack, rows) numbers from 0.
        """
        clusters, stack = self.problem.clusters[way], self.stack
        count = min(clusters.count, stack.rows)
        cells = 0 if 8 * count * table > CACHED_BYTES // 8 else None  # so that tables are few
        ranges = self.problem.scheduler.split(count, 8 * table, CLUSTER_TABLE_BYTES)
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
                part = replace(stack, rows=int(size[0]), gathered=Gathered(order, start, size))
                yield replace(self, stack=part).sum(of_some, cells)

    def _block(self, some: slice) -> RowBlock:
        if self.held is not None:
            return self.held.rows(some)
        block = read_block(self.problem, self.stack, some, self.is_sparse)
        return reduce(lambda block, adjust: adjust(block), self.adjustments, block)

    def _map(self, function: Callable, block: RowBlock, cells: int, start: int) -> Iterator[Any]:
        """`function` of a few of the block's rows at a time, each with their place in the stack."""
        height, rows, columns = block.x.shape
        row_bytes = 8 * height * cells
        # The rows must be so many that adding up their sums costs little.
        size = max(CACHED_BYTES, row_bytes * max(128, 4 * columns))
        for some in self.problem.scheduler.split(rows, row_bytes, size):
            with within_job(self.problem.cells):
                found = function(block.rows(some))
            yield slice(start + some.start, start + some.stop), found

    def _visit(self, work: Callable[[RowBlock, int], list], collect: Callable[..., None]) -> None:
        """Do `work(block, first row)` on the threads, and `collect` what it lists on this one."""

        def hand_over(_: Any, outcomes: list) -> None:
            for outcome in outcomes:
                collect(*outcome)

        stack, problem, scheduler = self.stack, self.problem, self.problem.scheduler
        if self.held is not None:
            return hand_over(None, work(self.held, 0))
        if self.is_sparse and problem.model.layout.width >= MANY_TERMS:
            scheduler = scheduler.alone()
        columns = (self.x_cells + 2 + stack.width) * (3 if problem.levels else 1)
        row_bytes, stored = CELL_BYTES * stack.height * columns, problem.stored
        if stored is None or stack.gathered is not None:
            blocks = scheduler.split(stack.rows, row_bytes, BLOCK_BYTES)
            scheduler.run(
                lambda at: work(*at), blocks, hand_over, lambda at: (self._block(at), at.start)
            )
            return None

        def of_stored(block: Block) -> list:
            x = _Section(as_numbers(block.part), block.first_row, stored.data.shape)
            where = slice(block.first_row, block.first_row + block.shape[0])
            return work(replace(self, problem=replace(problem, x=x))._block(where), where.start)

        cost = Cost(row_bytes, passes=0, block_bytes=BLOCK_BYTES)
        source = Source.of(stored)
        return map_blocks(of_stored, source, lambda _: cost, collect, scheduler, ROWS)
