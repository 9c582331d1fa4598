"""Cuts any regression into stacks of fits with equally many rows and responses, and reads them.

A single fit, many responses, a stack and groups differ only in how they are cut. Groups are padded
with rows of weight 0. Responses that lack different rows are stacked as fits of their own.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import and_
from typing import NamedTuple

import numpy as np

from .._backend import Array, SparseRows, any_true, device_of, length, to_host
from .._data import ALL, Key, Matrix, positions
from .problem import Problem

BLOCK_BYTES = 64 << 20
CELL_BYTES = 16  # a float, and as much again for the passes over it


class Gathered(NamedTuple):
    """Rows that are not adjacent in the input. Fit f has the rows order[starts[f]:][:sizes[f]]."""

    order: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray


@dataclass(frozen=True)
class Stack:
    """Fits that are solved together, along the first axis of every array.

    A pattern is a set of rows that some responses lack. The stack has an entry for each of `fits`
    with each of `patterns`, and `responses` lists equally many responses for each pattern in turn.
    """

    fits: Key
    patterns: Key
    responses: Key
    rows: int
    streamed: bool  # whether it is too tall to hold, so that each pass reads it again
    gathered: Gathered | None

    @property
    def height(self) -> int:
        """The number of entries in the stack."""
        return length(self.fits) * length(self.patterns)

    @property
    def width(self) -> int:
        """The number of responses that each entry has."""
        return length(self.responses) // length(self.patterns)

    def locate(self, some: slice) -> tuple[Key, np.ndarray | None]:
        """The input's rows for some of the stack's, and which of them are not padding."""
        if self.gathered is None:
            return some, None
        (order, starts, sizes), steps = self.gathered, np.arange(some.start, some.stop)
        real = steps < sizes[:, None]
        rows = order.take(starts[:, None] + steps, mode="clip")  # any row can pad
        return rows, None if real.all() else real


def plan_stacks(
    problem: Problem, pattern: np.ndarray | None, response_cells: int = 0
) -> Iterator[Stack]:
    """Stacks that cover the problem. `pattern` numbers the responses by the rows that they lack."""
    model, groups, split = problem.model, problem.groups, problem.scheduler.split
    terms, levels = model.layout.width + 1, model.levels
    clusters = max((one.count for one in problem.clusters), default=0)
    from_store = problem.stored is not None and groups is None
    starts = None if groups is None else groups.starts
    for (fits, rows), (patterns, responses) in product(
        _by_size(problem), _by_pattern(model.responses.width, pattern)
    ):
        width = length(responses) // length(patterns)
        column = rows * (2 if levels else 1)  # fixed effects are swept out of a copy
        per_design = CELL_BYTES * ((column + 3 * levels) * (terms + 1) + 6 * terms**2)
        held = CELL_BYTES * (8 * terms + 3 * levels + response_cells)
        per_response = held + CELL_BYTES * (column + 2 * min(clusters, rows) * terms)
        # Enough responses must share a stack to pay for factoring its design.
        least = per_design + min(width, 4 * terms) * per_response
        streamed = from_store or len(split(2, least / 2, BLOCK_BYTES)) > 1
        shares = split(width, held + 64 * CELL_BYTES if streamed else per_response, BLOCK_BYTES)
        size = per_design + length(shares[0]) * per_response
        sets = split(length(patterns), size, BLOCK_BYTES)
        for some in split(length(fits), size * length(sets[0]), BLOCK_BYTES):
            own, gathered = some if isinstance(fits, slice) else fits[some], None
            if groups is not None and starts is not None:
                gathered = Gathered(groups.order, starts[own], groups.sizes[own])
                rows = int(gathered.sizes.max())
            for few, share in product(sets, shares):
                if isinstance(patterns, slice) or isinstance(responses, slice):
                    yield Stack(own, few, share, rows, streamed, gathered)
                else:
                    listed = responses[few, share].reshape(-1)
                    yield Stack(own, patterns[few], listed, rows, streamed, gathered)


def _by_size(problem: Problem) -> Iterator[tuple[Key, int]]:
    """All the fits, or groups whose sizes are within a quarter of each other, and their rows."""
    if problem.groups is None:
        yield slice(0, problem.model.fits), problem.model.rows
        return
    sizes = problem.groups.sizes
    order = np.argsort(sizes, kind="stable")
    size_class = np.log(np.maximum(sizes[order], 16)) // np.log(1.25)
    for fits in np.split(order, 1 + np.flatnonzero(np.diff(size_class))):
        yield fits, int(sizes[fits[-1]])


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


def find_patterns(problem: Problem) -> np.ndarray | None:
    """Number the responses by the rows that they lack. None if all lack the same.

    Each row has three random keys, and a response is known by their sums over its missing rows.
    The keys are whole numbers, whose sums are exact.
    """
    y, device, split = problem.y, problem.device, problem.scheduler.split
    if y is None or (count := y.shape[-1]) == 1:
        return None
    xp, random, marks = device.xp, np.random.default_rng(0), np.zeros((count, 3))
    row_bytes, rows = CELL_BYTES * (count + 3), y.shape[-2]
    fits = split(problem.model.fits if len(y.shape) > 2 else 1, row_bytes * rows)
    with device.activate():
        for some, own in product(fits, split(rows, row_bytes * length(fits[0]))):
            missing = xp.reshape(xp.isnan(y.read(some, own, ALL, device)), (-1, count))
            if any_true(missing):
                keys = device.put(1.0 * random.integers(1, 1 << 21, (missing.shape[0], 3)))
                marks += to_host(xp.astype(missing, xp.float64).mT @ keys)
    if (marks == marks[0]).all():
        return None
    return np.unique(marks, axis=0, return_inverse=True)[1].reshape(-1)


class RowBlock(NamedTuple):
    """Rows of a stack. A row that is left out has weight 0."""

    x: Array  # (stack, rows, p), dense or `SparseRows`
    y: Array  # (stack, rows, r)
    weights: Array | None  # (stack, rows), like the codes below
    clusters: tuple[Array, ...] = ()
    levels: tuple[Array, ...] = ()  # of the absorbed factors

    def map(self, function: Callable[[Array], Array]) -> "RowBlock":
        """The block with `function` applied to each of its arrays."""
        x, y, weights = (None if one is None else function(one) for one in self[:3])
        return RowBlock(x, y, weights, *(tuple(map(function, codes)) for codes in self[3:]))

    def rows(self, some: slice) -> "RowBlock":
        is_whole = length(some) == self.x.shape[1]
        return self if is_whole else self.map(lambda array: array[:, some, ...])

    def used(self) -> Array:
        """Whether each row (stack, rows) counts."""
        if self.weights is not None:
            return self.weights > 0
        device = device_of(self.x)
        return device.full(self.x.shape[:2], True, device.xp.bool)

    def precisions(self) -> Array | float:
        """The weights, in a form that broadcasts against y."""
        return 1.0 if self.weights is None else self.weights[:, :, None]

    def is_labelled(self, count: int) -> Array:
        """Whether each row has all its labels. A missing one is the last of `count` levels."""
        return reduce(and_, (one < count - 1 for one in self.levels))

    def only(self, used: Array) -> "RowBlock":
        """The block with weight 0 in each row that is not `used`."""
        xp, weights = device_of(used).xp, self.weights
        weights = xp.astype(used, xp.float64) if weights is None else xp.where(used, weights, 0.0)
        return self._replace(weights=weights)


def read_block(problem: Problem, stack: Stack, some: slice, sparse: bool = False) -> RowBlock:
    """Some of the stack's rows, on the problem's device. `sparse` asks for x as `SparseRows`."""
    device = problem.device
    xp, fits, sets = device.xp, length(stack.fits), length(stack.patterns)
    rows, real = stack.locate(some)

    def stacked(block: Array, shared: bool = True) -> Array:
        """An entry for each fit and pattern. Patterns have their own columns unless `shared`."""
        if block.shape[0] == fits and sets == 1:
            return block
        _, count, width = block.shape
        width = width if shared else stack.width
        block = xp.reshape(block, (block.shape[0], count, 1 if shared else sets, width))
        block = xp.broadcast_to(xp.permute_dims(block, (0, 2, 1, 3)), (fits, sets, count, width))
        return xp.reshape(block, (stack.height, count, width))

    def read(matrix: Matrix, columns: Key = ALL) -> Array:
        return stacked(matrix.read(stack.fits, rows, columns, device), shared=columns is ALL)

    if sparse:
        x = SparseRows(problem.x.read_sparse(rows if isinstance(rows, slice) else rows[0]))  # type: ignore[attr-defined]
    else:
        x = read(problem.x)
    y = None if problem.y is None else read(problem.y, stack.responses)
    levels = (stacked(device.put(np.atleast_2d(one[rows])[:, :, None])) for one in problem.levels)
    block = RowBlock(x, y, None, (), tuple(one[:, :, 0] for one in levels))
    if problem.weights is not None:
        weights = read(problem.weights)[:, :, 0]
        block = block._replace(weights=xp.where(weights > 0, weights, 0.0))
    if real is not None:
        block = block.only(device.put(np.repeat(real, sets, axis=0)))
    for clusters in problem.clusters:
        codes = read(clusters.codes)[:, :, 0]
        if any_true(unknown := xp.isnan(codes)):
            block, codes = block.only(~unknown), xp.where(unknown, 0.0, codes)
        block = block._replace(clusters=(*block.clusters, xp.astype(codes, xp.int64)))
    for argument, values in zip("Xy", block[:2], strict=True) if problem.has_missing else ():
        # A row's sum is finite unless it has a missing or infinite value, or overflows.
        sums = (values @ device.full((stack.height, values.shape[2], 1), 1.0))[:, :, 0]
        if any_true(suspect := ~xp.isfinite(sums)):
            cells = values.matrix.data if isinstance(values, SparseRows) else values[suspect]
            if any_true(xp.isinf(cells)):
                raise _infinity(problem, argument, values, stack, some)
            block = block.only(~xp.isnan(sums))
    return block


def _infinity(
    problem: Problem, argument: str, values: Array, stack: Stack, some: slice
) -> ValueError:
    model, rows = problem.model, stack.locate(some)[0]
    if isinstance(values, SparseRows):
        cells = values.matrix.tocoo()
        first = np.argmax(np.isinf(cells.data))
        entry, row, column, value = 0, cells.row[first], cells.col[first], cells.data[first]
    else:
        entry, row, column = np.argwhere(np.isinf(values := to_host(values)))[0]
        value = values[entry, row, column]
    fit, pattern = divmod(entry, length(stack.patterns))
    place = f"row {some.start + row if isinstance(rows, slice) else rows[fit, row]}"
    if argument == "X":
        place += f", column {model.layout.names[column]!r}"
    elif model.many:
        at = positions(stack.responses, model.responses.width)[pattern * stack.width + column]
        place += f", response {model.response_names[at]!r}"
    if model.batch and model.groups is None:
        where = np.unravel_index(positions(stack.fits, model.fits)[fit], model.batch)
        place += f", fit {[int(one) for one in where]}"
    return ValueError(
        f"{argument} holds {value} in {place} (counting from 0). Replace it by a number, or "
        "by NaN to leave the row out. The log of 0 and division by 0 are common causes."
    )
