"""Reads some rows of a stack of fits, and gives weight 0 to those with a missing value."""

from collections.abc import Callable
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import numpy as np

from .._backend import Array, SparseRows, any_true, device_of, length, matmul, namespace, to_host
from .._data import ALL, Key, Matrix, positions
from .plan import Stack
from .problem import Problem


class RaggedResponses(Exception):
    """Responses that share a stack lack different rows."""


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
        return self.map(lambda array: array[:, some, ...])

    def used(self) -> Array:
        """Whether each row (stack, rows) counts."""
        if self.weights is not None:
            return self.weights > 0
        device = device_of(self.x)
        return device.full(self.x.shape[:2], True, device.xp.bool)

    def is_labelled(self, count: int) -> Array:
        """Whether each row has all its labels. A missing one is the last of `count` levels."""
        return reduce(and_, (one < count - 1 for one in self.levels))

    def only(self, used: Array) -> "RowBlock":
        """The block with weight 0 in each row that is not `used`."""
        xp, weights = namespace(used), self.weights
        weights = xp.astype(used, xp.float64) if weights is None else xp.where(used, weights, 0.0)
        return self._replace(weights=weights)


def read_block(problem: Problem, stack: Stack, some: slice, sparse: bool = False) -> RowBlock:
    """Some of the stack's rows, on the problem's device. `sparse` asks for x as `SparseRows`."""
    device = problem.device
    xp, fits, sets = device.xp, length(stack.fits), length(stack.patterns)
    rows, real = stack.locate(some)

    def read(matrix: Matrix, columns: Key = ALL) -> Array:
        return matrix.read(stack.fits, rows, columns, device)

    def stacked(block: Array, shared: bool = True) -> Array:
        """An entry for each fit and pattern. Patterns have their own columns unless `shared`."""
        if block.shape[0] == fits and sets == 1:
            return block
        _, count, width = block.shape
        width = width if shared else stack.width
        block = xp.reshape(block, (block.shape[0], count, 1 if shared else sets, width))
        block = xp.broadcast_to(xp.permute_dims(block, (0, 2, 1, 3)), (fits, sets, count, width))
        return xp.reshape(block, (stack.height, count, width))

    source: Any = problem.x
    if sparse:
        x = SparseRows(source.read_sparse(rows if isinstance(rows, slice) else rows[0]))
    else:
        x = stacked(read(source))
    y = None if problem.y is None else stacked(read(problem.y, stack.responses), shared=False)
    levels = (stacked(device.put(np.atleast_2d(one[rows])[:, :, None])) for one in problem.levels)
    block = RowBlock(x, y, None, (), tuple(one[:, :, 0] for one in levels))
    if problem.weights is not None:
        weights = read(problem.weights)
        block = block._replace(weights=stacked(xp.where(weights > 0, weights, 0.0))[:, :, 0])
    if real is not None:
        block = block.only(device.put(np.repeat(real, sets, axis=0)))
    for clusters in problem.clusters:
        codes = read(clusters.codes)
        if any_true(unknown := xp.isnan(codes)):
            block, codes = block.only(stacked(~unknown)[:, :, 0]), xp.where(unknown, 0.0, codes)
        codes = stacked(xp.astype(codes, xp.int64))[:, :, 0]
        block = block._replace(clusters=(*block.clusters, codes))
    return block


def without_missing(
    problem: Problem, block: RowBlock, stack: Stack, some: slice, uniform: bool
) -> RowBlock:
    """The block with weight 0 in each row that has a missing value.

    Unless the stack's responses are known to be `uniform` in the rows they lack, that is checked.
    """
    xp = problem.device.xp
    for argument, values in (("X", block.x), ("y", block.y)):
        if isinstance(values, SparseRows):
            for row in values.rows_with(np.isinf)[:1]:
                only = slice(some.start + row, some.start + row + 1)
                _refuse_infinity(problem, argument, values[:, row : row + 1].dense(), stack, only)
            if len(missing := values.rows_with(np.isnan)):
                block = block.only(np.bincount(missing, minlength=length(some))[None] == 0)
            continue
        suspect = ~xp.isfinite(_row_sums(values))
        if not any_true(suspect):
            continue
        cells = values[suspect]
        if any_true(xp.isinf(cells)):
            _refuse_infinity(problem, argument, to_host(values), stack, some)
        is_nan = xp.isnan(cells)
        if argument == "y" and not uniform:
            uneven = xp.any(is_nan, axis=1)
            if stack.width == problem.model.responses.width:
                uneven &= ~xp.all(is_nan, axis=1)
            if any_true(uneven & block.used()[suspect]):
                raise RaggedResponses
        missing = xp.zeros_like(suspect)
        missing[suspect] = xp.any(is_nan, axis=1)
        block = block.only(~missing)
    return block


def _refuse_infinity(
    problem: Problem, argument: str, values: np.ndarray, stack: Stack, some: slice
) -> None:
    model = problem.model
    unit, row, column = np.argwhere(np.isinf(values))[0].tolist()
    value, (fit, pattern) = values[unit, row, column], divmod(unit, length(stack.patterns))
    rows = stack.locate(some)[0]
    place = f"row {some.start + row if isinstance(rows, slice) else rows[fit, row]}"
    if argument == "X":
        place += f", column {model.layout.names[column]!r}"
    elif model.many:
        at = positions(stack.responses, model.responses.width)[pattern * stack.width + column]
        place += f", response {model.response_names[at]!r}"
    if model.batch and model.groups is None:
        where = np.unravel_index(positions(stack.fits, model.fits)[fit], model.batch)
        place += f", fit {[int(one) for one in where]}"
    raise ValueError(
        f"{argument} holds {value} in {place} (counting from 0). Replace it by a number, or "
        "by NaN to leave the row out. The log of 0 and division by 0 are common causes."
    )


def _row_sums(values: Array) -> Array:
    """A row's sum is finite unless it has a missing or infinite value, or overflows."""
    if values.shape[2] == 1:
        return values[:, :, 0]
    xp = namespace(values)
    ones = xp.ones_like(values[:, :1, :]).mT
    return matmul(values, ones)[:, :, 0]
