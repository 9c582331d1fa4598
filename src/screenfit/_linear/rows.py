"""Passes over the rows of a batch of fits, held in memory or read block by block."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._backend import (
    CPU,
    Array,
    Device,
    SparseRows,
    any_true,
    length,
    matmul,
    namespace,
    pick,
    sort_rows_by,
    to_host,
)
from .._blocks import ROWS, Cost, Scheduler, map_blocks, one_blas_thread
from .._data import ALL, MISSING_CODE, Block, Key, Matrix, Source, as_numbers, positions
from .plan import BLOCK_BYTES, CELL_BYTES, Tile, is_small
from .problem import Problem

PIECE_BYTES = 4 << 20  # temporaries of this size stay in the CPU's caches
CLUSTER_TABLE_BYTES = 8 << 20
THREADED_TERMS = 2000  # from here on, factoring one design is worth BLAS's own threads

RowSums: TypeAlias = tuple[Array, ...]


class RaggedResponses(Exception):
    """Responses that share a tile lack different rows."""


class RowBlock(NamedTuple):
    """Rows of a tile. A row that is left out has weight 0."""

    x: Array  # (stack, rows, p), dense or `SparseRows`
    y: Array  # (stack, rows, r)
    weights: Array | None  # (stack, rows)
    clusters: Array | None  # (stack, rows)

    def rows(self, piece: slice) -> "RowBlock":
        return RowBlock(*(None if one is None else one[:, piece, ...] for one in self))


def read_block(problem: Problem, tile: Tile, piece: slice, sparse: bool = False) -> RowBlock:
    device = problem.device
    xp, fits, sets = device.xp, length(tile.fits), length(tile.patterns)
    rows, real = tile.locate(piece)

    def read(matrix: Matrix, columns: Key = ALL) -> Array:
        return matrix.read(tile.fits, rows, columns, device)

    def spread(block: Array, shared: bool = True) -> Array:
        if block.shape[0] == fits and sets == 1:
            return block
        _, count, width = block.shape
        width = width if shared else tile.width
        block = xp.reshape(block, (block.shape[0], count, 1 if shared else sets, width))
        block = xp.broadcast_to(xp.permute_dims(block, (0, 2, 1, 3)), (fits, sets, count, width))
        return xp.reshape(block, (tile.height, count, width))

    source: Any = problem.x
    if sparse:
        x = SparseRows(source.read_sparse(rows if isinstance(rows, slice) else rows[0]))
    else:
        x = spread(read(source))
    y = None if problem.y is None else spread(read(problem.y, tile.responses), shared=False)
    weights = clusters = None
    if problem.weights is not None:
        weights = read(problem.weights)
        weights = spread(xp.where(weights > 0, weights, 0.0))[:, :, 0]
    if real is not None:
        weights = _only(weights, device.put(np.repeat(real, sets, axis=0)))
    if problem.clusters is not None:
        codes = read(problem.clusters.codes)
        if any_true(unknown := xp.isnan(codes)):
            weights = _only(weights, spread(~unknown)[:, :, 0])
            codes = xp.where(unknown, 0.0, codes)
        clusters = spread(xp.astype(codes, xp.int64))[:, :, 0]
    return RowBlock(x, y, weights, clusters)


def without_gaps(
    problem: Problem, block: RowBlock, tile: Tile, piece: slice, uniform: bool
) -> RowBlock:
    """The block with weight 0 in each row that has a missing value.

    Unless the tile's responses are known to be `uniform` in the rows they lack, that is checked.
    """
    xp, weights = problem.device.xp, block.weights
    for argument, values in (("X", block.x), ("y", block.y)):
        if isinstance(values, SparseRows):
            for row in values.rows_with(np.isinf)[:1]:
                only = slice(piece.start + row, piece.start + row + 1)
                _refuse_infinity(problem, argument, values[:, row : row + 1].dense(), tile, only)
            if len(missing := values.rows_with(np.isnan)):
                weights = _only(weights, np.bincount(missing, minlength=length(piece))[None] == 0)
            continue
        suspect = ~xp.isfinite(_row_sums(values))
        if not any_true(suspect):
            continue
        cells = values[suspect]
        if any_true(xp.isinf(cells)):
            _refuse_infinity(problem, argument, to_host(values), tile, piece)
        gaps = xp.isnan(cells)
        if argument == "y" and not uniform:
            uneven = xp.any(gaps, axis=1)
            if tile.width == problem.model.responses.width:
                uneven &= ~xp.all(gaps, axis=1)
            if any_true(uneven if weights is None else uneven & (weights[suspect] > 0)):
                raise RaggedResponses
        missing = xp.zeros_like(suspect)
        missing[suspect] = xp.any(gaps, axis=1)
        weights = _only(weights, ~missing)
    return block._replace(weights=weights)


def _refuse_infinity(
    problem: Problem, argument: str, values: np.ndarray, tile: Tile, piece: slice
) -> None:
    model = problem.model
    unit, row, column = np.argwhere(np.isinf(values))[0].tolist()
    value, (fit, pattern) = values[unit, row, column], divmod(unit, length(tile.patterns))
    rows = tile.locate(piece)[0]
    place = f"row {piece.start + row if isinstance(rows, slice) else rows[fit, row]}"
    if argument == "X":
        place += f", column {model.layout.names[column]!r}"
    elif model.many:
        at = positions(tile.responses, model.responses.width)[pattern * tile.width + column]
        place += f", response {model.response_names[at]!r}"
    if model.batch and model.groups is None:
        where = np.unravel_index(positions(tile.fits, model.fits)[fit], model.batch)
        place += f", fit {[int(one) for one in where]}"
    raise ValueError(
        f"{argument} holds {value} in {place} (counting from 0). Replace it by a number, or "
        "by NaN to leave the row out. The log of 0 and division by 0 are common causes."
    )


def _only(weights: Array | None, used: Array) -> Array:
    xp = namespace(used)
    return xp.astype(used, xp.float64) if weights is None else xp.where(used, weights, 0.0)


def _row_sums(values: Array) -> Array:
    if values.shape[2] == 1:
        return values[:, :, 0]
    xp = namespace(values)
    ones = xp.ones_like(values[:, :1, :]).mT
    return matmul(values, ones)[:, :, 0]


class Slab(NamedTuple):
    """The rows of a stored X from `first` on, which are now in memory."""

    matrix: Matrix
    first: int
    shape: tuple[int, ...]  # of all of X

    def read(self, fits: Key, rows: Any, columns: Key, device: Device) -> Array:
        within = slice(rows.start - self.first, rows.stop - self.first)
        return self.matrix.read(fits, within, columns, device)


@dataclass
class FitJob:
    """What the tiles of a problem share."""

    problem: Problem
    scheduler: Scheduler
    # Data are taken to be complete, which saves a look at each value, until a sum comes out NaN.
    has_gaps: bool = False
    patterns_known: bool = False  # whether the tiles were cut by the rows that responses lack

    def run(
        self,
        tiles: Sequence[Tile],
        work: Callable[["Rows"], Any],
        collect: Callable[[Tile, Any], None],
    ) -> None:
        """Held tiles run side by side. Streamed ones run in turn, with blocks side by side."""
        held = [tile for tile in tiles if not tile.streamed]
        self.scheduler.run(
            work,
            held,
            collect,
            lambda tile: Rows(self, tile, read_block(self.problem, tile, slice(0, tile.rows))),
        )
        model, device = self.problem.model, self.problem.device
        serial = model.layout.width < THREADED_TERMS or model.options.n_jobs is not None
        for tile in tiles:
            if tile.streamed:
                with device.activate(), one_blas_thread() if serial else nullcontext():
                    collect(tile, work(Rows(self, tile, None)))

    def run_alone(self, tile: Tile, work: Callable[["Rows"], Any]) -> Any:
        """`work` on a problem's only tile."""
        if tile.streamed or self.problem.model.options.n_jobs is not None:
            outcomes: list[Any] = []
            self.run([tile], work, lambda _, outcome: outcomes.append(outcome))
            return outcomes[0]
        with self.problem.device.activate():  # there is nothing to schedule
            return work(Rows(self, tile, read_block(self.problem, tile, slice(0, tile.rows))))

    def without_gaps(self, block: RowBlock, tile: Tile, piece: slice) -> RowBlock:
        return without_gaps(self.problem, block, tile, piece, self.patterns_known)


def add(first: RowSums, second: RowSums) -> RowSums:
    return tuple(one + other for one, other in zip(first, second, strict=True))


class Rows:
    """The rows of one tile."""

    def __init__(
        self, job: FitJob, tile: Tile, held: RowBlock | None, is_sparse: bool = False
    ) -> None:
        self.job, self.tile, self.device = job, tile, job.problem.device
        self._held, self._gaps_marked, self.is_sparse = held, False, is_sparse

    def sparse(self) -> "Rows":
        """The same rows, which come as `SparseRows` if they are many and mostly zeros."""
        problem, tile = self.job.problem, self.tile
        if tile.streamed and tile.height == 1 and problem.sparse_entries is not None:
            return Rows(self.job, tile, None, is_sparse=True)
        return self

    @property
    def x_cells(self) -> int:
        """The floats that a row of X takes."""
        problem = self.job.problem
        return (
            2 * (problem.sparse_entries or 0) + 4 if self.is_sparse else problem.model.layout.width
        )

    def _block(self, piece: slice) -> RowBlock:
        job, tile = self.job, self.tile
        if self._held is None:
            block = read_block(job.problem, tile, piece, self.is_sparse)
            return job.without_gaps(block, tile, piece) if job.has_gaps else block
        if job.has_gaps and not self._gaps_marked:
            self._held = job.without_gaps(self._held, tile, slice(0, tile.rows))
            self._gaps_marked = True
        return self._held if length(piece) == tile.rows else self._held.rows(piece)

    def head(self, count: int) -> RowBlock:
        return self._block(slice(0, min(count, self.tile.rows)))

    def each(
        self, function: Callable[[RowBlock], Any], cells: int, collect: Callable[[slice, Any], None]
    ) -> None:
        """Collect `function` of each piece of rows, in order. It takes `cells` floats a row."""
        self._visit(lambda block, start: list(self._map(function, block, cells, start)), collect)

    def sum(
        self,
        function: Callable[[RowBlock], RowSums],
        cells: int,
        merge: Callable[..., RowSums] = add,
    ) -> RowSums:
        """Merge `function` of all pieces of rows, in order. It takes `cells` floats a row."""
        if self._held is not None and is_small(cells * self._held.x.shape[0] * self.tile.rows):
            return function(self._block(slice(0, self.tile.rows)))
        total: list[RowSums] = []

        def merged(block: RowBlock, start: int) -> list[tuple[slice, RowSums]]:
            return [
                (ALL, reduce(merge, (sums for _, sums in self._map(function, block, cells, 0))))
            ]

        def gather(_: slice, sums: RowSums) -> None:
            total[:] = [merge(total[0], sums) if total else sums]

        self._visit(merged, gather)
        return total[0]

    def _map(self, function: Callable, block: RowBlock, cells: int, start: int) -> Iterator[Any]:
        height, rows, columns = block.x.shape
        row_bytes = 8 * height * cells
        # Pieces must be tall enough that adding up their sums costs little.
        size = max(PIECE_BYTES, row_bytes * max(128, 4 * columns))
        for piece in self.job.scheduler.split(rows, row_bytes, size):
            yield (
                slice(start + piece.start, start + piece.stop),
                function(block if length(piece) == rows else block.rows(piece)),
            )

    def _visit(self, work: Callable[[RowBlock, int], list], collect: Callable[..., None]) -> None:
        def hand_over(_: Any, outcomes: list) -> None:
            for outcome in outcomes:
                collect(*outcome)

        tile, scheduler = self.tile, self.job.scheduler
        if self._held is not None:
            return hand_over(None, work(self._block(slice(0, tile.rows)), 0))
        columns = self.x_cells + 2 + tile.width
        row_bytes, stored = CELL_BYTES * tile.height * columns, self.job.problem.stored
        if stored is None or tile.order is not None:
            blocks = scheduler.split(tile.rows, row_bytes, BLOCK_BYTES)
            scheduler.run(
                lambda at: work(*at), blocks, hand_over, lambda at: (self._block(at), at.start)
            )
            return None

        def of_stored(block: Block) -> list:
            held = Slab(as_numbers(block.part), block.first_row, stored.data.shape)
            rows = Rows(replace(self.job, problem=replace(self.job.problem, x=held)), tile, None)
            where = slice(block.first_row, block.first_row + block.shape[0])
            return work(rows._block(where), where.start)

        cost = Cost(row_bytes, passes=0, block_bytes=BLOCK_BYTES, held_rows=tile.rows)
        source = Source((stored,), stored.data.shape, CPU)
        return map_blocks(of_stored, source, lambda _: cost, collect, scheduler, ROWS)

    def some(self, chosen: np.ndarray) -> "Rows":
        """The rows of some of the stack's fits."""
        if self._held is None or len(chosen) == self.tile.height:
            return self
        block = self._block(slice(0, self.tile.rows))
        block = RowBlock(*(None if one is None else pick(one, chosen) for one in block))
        subset = Rows(self.job, self.tile, block)
        subset._gaps_marked = True
        return subset

    def whole_clusters(self, cells: int) -> Iterator[tuple["Rows", int, int]]:
        """Parts that divide no cluster, each with its first cluster and its number of them.

        A table of `cells` floats for each of a part's clusters is small enough to hold.
        """
        clusters, tile = self.job.problem.clusters, self.tile
        assert clusters is not None
        count = min(clusters.count, tile.rows)
        ranges = self.job.scheduler.split(count, 8 * cells, CLUSTER_TABLE_BYTES)
        if self._held is not None or len(ranges) == 1:
            yield self, 0, count
            return
        rows = tile.locate(slice(0, tile.rows))[0]
        codes = clusters.codes.read(tile.fits, rows, ALL, CPU)[0, :, 0]
        order, sizes = sort_rows_by(np.nan_to_num(codes, nan=MISSING_CODE).astype(int), count)
        order = order if isinstance(rows, slice) else rows[0, order]
        ends = np.concatenate([[0], np.cumsum(sizes)])
        for some in ranges:
            start, size = ends[[some.start]], ends[[some.stop]] - ends[some.start]
            if size[0]:
                part = replace(tile, rows=int(size[0]), order=order, starts=start, sizes=size)
                yield Rows(self.job, part, None, self.is_sparse), some.start, length(some)
