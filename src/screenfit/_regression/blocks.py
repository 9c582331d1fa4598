"""Reads a block of a tile's rows, and finds the gaps in it."""

from typing import Any, NamedTuple

import numpy as np

from .._backend.devices import Array, namespace, to_host
from .._backend.linalg import matmul
from .._backend.ops import any_true
from .._backend.sparse_rows import SparseRows
from .._input.stacks import ALL, Key, Matrix, positions
from .problem import Problem
from .tiles import Tile, length


class RaggedResponses(Exception):
    """Responses that share a tile lack different rows."""


class Block(NamedTuple):
    """Rows of a tile. A row that is left out has weight 0."""

    x: Array  # (stack, rows, p), dense or `SparseRows`
    y: Array  # (stack, rows, r)
    weights: Array | None  # (stack, rows)
    clusters: Array | None  # (stack, rows)

    def rows(self, piece: slice) -> "Block":
        return Block(*(None if one is None else one[:, piece, ...] for one in self))


def read_block(problem: Problem, tile: Tile, piece: slice, sparse: bool = False) -> Block:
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
    return Block(x, y, weights, clusters)


def without_gaps(problem: Problem, block: Block, tile: Tile, piece: slice, uniform: bool) -> Block:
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
