"""Cuts any regression into tiles: stacks of fits with equally many rows and responses.

A single fit, many responses, a stack and groups differ only in how they are cut. Groups are padded
with rows of weight 0. Responses that lack different rows are stacked as fits of their own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from .._backend import CPU, Array, length, namespace, pick
from .._blocks import Scheduler
from .._data import ALL, Key
from .problem import Model, Problem

BLOCK_BYTES = 64 << 20
CELL_BYTES = 16  # a float, and as much again for the passes over it
SMALL_CELL_BYTES = 3072


@dataclass(frozen=True)
class Tile:
    """Each of `fits` with each of `patterns`, which have equally many of `responses`."""

    fits: Key
    patterns: Key
    responses: Key
    rows: int
    streamed: bool = False  # whether it is too tall to hold, so that each pass reads it again
    # Where rows are gathered, fit f has the rows order[starts[f]:][:sizes[f]].
    order: np.ndarray | None = None
    starts: np.ndarray | None = None
    sizes: np.ndarray | None = None

    @property
    def height(self) -> int:
        return length(self.fits) * length(self.patterns)

    @property
    def width(self) -> int:
        return length(self.responses) // length(self.patterns)

    def is_all(self, model: Model) -> bool:
        """Whether this has every fit and response, in order."""
        in_order = isinstance(self.fits, slice) and isinstance(self.responses, slice)
        return in_order and (self.height, self.width) == (model.fits, model.responses.width)

    def locate(self, piece: slice) -> tuple[Key, np.ndarray | None]:
        """The input's rows for a piece of the tile's, and which of them are not padding."""
        if self.order is None or self.starts is None or self.sizes is None:
            return piece, None
        steps, sizes = np.arange(piece.start, piece.stop), self.sizes[:, None]
        real = steps < sizes
        rows = self.order.take(self.starts[:, None] + steps, mode="clip")  # any row can pad
        return rows, None if real.all() else real

    def cut(self, array: Array, by_response: bool) -> Array:
        """The tile's share of an array (fits, patterns or responses, ...), as a stack."""
        across = self.responses if by_response else self.patterns
        both = isinstance(self.fits, np.ndarray) and isinstance(across, np.ndarray)
        share = pick(array, np.asarray(self.fits)[:, None] if both else self.fits, across)
        lead = (self.height, self.width) if by_response else (self.height,)
        return namespace(share).reshape(share, (*lead, *array.shape[2:]))


def is_small(cells: int) -> bool:
    """Whether work on so many cells is too little to plan or schedule."""
    return cells * SMALL_CELL_BYTES <= CPU.work_bytes()


def whole_tile(model: Model) -> Tile:
    return Tile(slice(0, model.fits), slice(0, 1), slice(0, model.responses.width), model.rows)


def plan_tiles(
    problem: Problem, scheduler: Scheduler, pattern: np.ndarray | None, response_cells: int = 0
) -> list[Tile]:
    """Tiles that cover the problem. `pattern` numbers the responses by the rows that they lack."""
    terms = problem.model.layout.width + 1
    clusters = 0 if problem.clusters is None else problem.clusters.count
    swept = problem.stored is not None and problem.groups is None
    tiles, model = [], problem.model
    cells = (model.rows + 8 * terms) * (terms + model.responses.width) * model.fits
    if not (swept or pattern is not None or problem.groups) and is_small(cells * terms):
        return [whole_tile(model)]
    for whole in _by_size(problem):
        rows = whole.rows
        per_design = CELL_BYTES * (rows * (terms + 1) + 6 * terms**2)
        held = CELL_BYTES * (8 * terms + response_cells)
        per_response = held + CELL_BYTES * (rows + 2 * min(clusters, rows) * terms)
        for patterns, responses in _by_pattern(problem.model.responses.width, pattern):
            width = length(responses) // length(patterns)
            count = length(whole.fits) * length(patterns)
            if not swept and _fits_a_block(scheduler, count * (per_design + width * per_response)):
                every = _share(responses, ALL, slice(0, width))
                tiles.append(_narrow(whole, slice(0, length(whole.fits)), patterns, every, False))
                continue
            # Enough responses must share a tile to pay for factoring its design.
            least = per_design + min(width, 4 * terms) * per_response
            streamed = swept or not _fits_a_block(scheduler, least)
            cost = held + 64 * CELL_BYTES if streamed else per_response
            shares = scheduler.split(width, cost, BLOCK_BYTES)
            size = per_design + length(shares[0]) * per_response
            sets = scheduler.split(length(patterns), size, BLOCK_BYTES)
            fits = scheduler.split(length(whole.fits), size * length(sets[0]), BLOCK_BYTES)
            tiles += [
                _narrow(whole, some, _at(patterns, few), _share(responses, few, share), streamed)
                for some in fits
                for few in sets
                for share in shares
            ]
    return tiles


def _fits_a_block(scheduler: Scheduler, size: float) -> bool:
    return len(scheduler.split(2, size / 2, BLOCK_BYTES)) == 1


def _at(key: Key, piece: slice) -> Key:
    return piece if isinstance(key, slice) else key[piece]


def _share(responses: Key, sets: slice, share: slice) -> Key:
    return share if isinstance(responses, slice) else responses[sets, share].reshape(-1)


def _narrow(whole: Tile, some: slice, patterns: Key, responses: Key, streamed: bool) -> Tile:
    tile = Tile(_at(whole.fits, some), patterns, responses, whole.rows, streamed)
    if whole.starts is None or whole.sizes is None:
        return tile
    starts, sizes = whole.starts[some], whole.sizes[some]
    return replace(tile, rows=int(sizes.max()), order=whole.order, starts=starts, sizes=sizes)


def _by_size(problem: Problem) -> Iterator[Tile]:
    """All the fits, or groups whose sizes are within a quarter of each other."""
    groups, nothing = problem.groups, slice(0, 0)
    if groups is None:
        yield Tile(slice(0, problem.model.fits), nothing, nothing, problem.model.rows)
        return
    starts, band = groups.starts, np.log(np.maximum(groups.sizes, 16)) // np.log(1.25)
    for one in np.unique(band):
        fits = np.flatnonzero(band == one)
        fits = fits[np.argsort(groups.sizes[fits], kind="stable")]
        sizes = groups.sizes[fits]
        yield Tile(fits, nothing, nothing, int(sizes[-1]), False, groups.order, starts[fits], sizes)


def _by_pattern(count: int, pattern: np.ndarray | None) -> Iterator[tuple[Key, Key]]:
    """Patterns that have equally many responses, and those responses (patterns, responses)."""
    if pattern is None:
        yield slice(0, 1), slice(0, count)
        return
    order, sizes = np.argsort(pattern, kind="stable"), np.bincount(pattern)
    starts = np.cumsum(sizes) - sizes
    for size in np.unique(sizes):
        patterns = np.flatnonzero(sizes == size)
        yield patterns, order[starts[patterns, None] + np.arange(size)]
