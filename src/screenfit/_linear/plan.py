"""Cuts any regression into stacks of fits with equally many rows and responses.

A single fit, many responses, a stack and groups differ only in how they are cut. Groups are padded
with rows of weight 0. Responses that lack different rows are stacked as fits of their own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from .._backend import Array, length, namespace, pick
from .._blocks import Scheduler
from .._data import ALL, Key
from .problem import Problem

BLOCK_BYTES = 64 << 20
CELL_BYTES = 16  # a float, and as much again for the passes over it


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
    streamed: bool = False  # whether it is too tall to hold, so that each pass reads it again
    # Where rows are gathered, fit f has the rows order[starts[f]:][:sizes[f]].
    order: np.ndarray | None = None
    starts: np.ndarray | None = None
    sizes: np.ndarray | None = None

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
        if self.order is None or self.starts is None or self.sizes is None:
            return some, None
        steps, sizes = np.arange(some.start, some.stop), self.sizes[:, None]
        real = steps < sizes
        rows = self.order.take(self.starts[:, None] + steps, mode="clip")  # any row can pad
        return rows, None if real.all() else real

    def cut(self, array: Array, by_response: bool) -> Array:
        """The stack's share of an array (fits, patterns or responses, ...), as a stack."""
        across = self.responses if by_response else self.patterns
        both = isinstance(self.fits, np.ndarray) and isinstance(across, np.ndarray)
        share = pick(array, np.asarray(self.fits)[:, None] if both else self.fits, across)
        lead = (self.height, self.width) if by_response else (self.height,)
        return namespace(share).reshape(share, (*lead, *array.shape[2:]))


def plan_stacks(
    problem: Problem, scheduler: Scheduler, pattern: np.ndarray | None, response_cells: int = 0
) -> list[Stack]:
    """Tiles that cover the problem. `pattern` numbers the responses by the rows that they lack."""
    terms, levels = problem.model.layout.width + 1, problem.model.levels
    clusters = max((one.count for one in problem.clusters), default=0)
    from_store = problem.stored is not None and problem.groups is None
    stacks = []
    for whole in _by_size(problem):
        rows = whole.rows
        column = rows * (2 if levels else 1)  # fixed effects are swept out of a copy
        per_design = CELL_BYTES * ((column + 3 * levels) * (terms + 1) + 6 * terms**2)
        held = CELL_BYTES * (8 * terms + 3 * levels + response_cells)
        per_response = held + CELL_BYTES * (column + 2 * min(clusters, rows) * terms)
        for patterns, responses in _by_pattern(problem.model.responses.width, pattern):
            width = length(responses) // length(patterns)
            count = length(whole.fits) * length(patterns)
            if not from_store and _fits_a_block(
                scheduler, count * (per_design + width * per_response)
            ):
                every = _share(responses, ALL, slice(0, width))
                stacks.append(_narrow(whole, slice(0, length(whole.fits)), patterns, every, False))
                continue
            # Enough responses must share a stack to pay for factoring its design.
            least = per_design + min(width, 4 * terms) * per_response
            streamed = from_store or not _fits_a_block(scheduler, least)
            cost = held + 64 * CELL_BYTES if streamed else per_response
            shares = scheduler.split(width, cost, BLOCK_BYTES)
            size = per_design + length(shares[0]) * per_response
            sets = scheduler.split(length(patterns), size, BLOCK_BYTES)
            fits = scheduler.split(length(whole.fits), size * length(sets[0]), BLOCK_BYTES)
            stacks += [
                _narrow(whole, some, _at(patterns, few), _share(responses, few, share), streamed)
                for some in fits
                for few in sets
                for share in shares
            ]
    return stacks


def _fits_a_block(scheduler: Scheduler, size: float) -> bool:
    return len(scheduler.split(2, size / 2, BLOCK_BYTES)) == 1


def _at(key: Key, some: slice) -> Key:
    return some if isinstance(key, slice) else key[some]


def _share(responses: Key, sets: slice, share: slice) -> Key:
    return share if isinstance(responses, slice) else responses[sets, share].reshape(-1)


def _narrow(whole: Stack, some: slice, patterns: Key, responses: Key, streamed: bool) -> Stack:
    stack = Stack(_at(whole.fits, some), patterns, responses, whole.rows, streamed)
    if whole.starts is None or whole.sizes is None:
        return stack
    starts, sizes = whole.starts[some], whole.sizes[some]
    return replace(stack, rows=int(sizes.max()), order=whole.order, starts=starts, sizes=sizes)


def _by_size(problem: Problem) -> Iterator[Stack]:
    """All the fits, or groups whose sizes are within a quarter of each other."""
    groups, nothing = problem.groups, slice(0, 0)
    if groups is None:
        yield Stack(slice(0, problem.model.fits), nothing, nothing, problem.model.rows)
        return
    starts, size_class = groups.starts, np.log(np.maximum(groups.sizes, 16)) // np.log(1.25)
    for one in np.unique(size_class):
        fits = np.flatnonzero(size_class == one)
        fits = fits[np.argsort(groups.sizes[fits], kind="stable")]
        sizes = groups.sizes[fits]
        yield Stack(
            fits, nothing, nothing, int(sizes[-1]), False, groups.order, starts[fits], sizes
        )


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
