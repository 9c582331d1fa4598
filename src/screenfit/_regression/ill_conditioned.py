"""Factors for the fits whose normal equations are too inexact, by the cheapest way that will do."""

from typing import NamedTuple

import numpy as np

from .._backend.devices import Array, device_of, namespace, to_host
from .._backend.linalg import (
    diagonal,
    dots,
    inverse_cholesky,
    matmul,
    orthonormalize,
    row_dots,
    times_upper,
    triangularize,
)
from .._backend.ops import all_true, pick, put_cells
from .._backend.products import design_rows, residual_products, shifted
from .._input.stacks import ALL
from .blocks import Block
from .moments import Moments
from .passes import Rows, Sums
from .tiles import is_small

# What rounding can leave of a dependent column, relative to its length and to its spread.
LENGTH_NOISE = 1e-14
SPREAD_NOISE = 1e-11
MAX_OFFSETS = 1e4
MENDABLE = 1e10  # the inflation up to which Cholesky's basis is orthonormal to six digits
RIDGE = 1e-12  # lets Cholesky pass over dependent columns, whose inflation is then 1 / RIDGE


class Factors(NamedTuple):
    """See `Solution`."""

    factor: Array
    dependence: Array | None
    kept: Array
    effects: Array


def conditioning(moments: Moments, factor: Array, limit: float) -> Sums:
    """The unscaled variances, the inflation, and whether the normal equations will do."""
    squares, variance = diagonal(moments.gram), row_dots(factor, factor)
    inflation = dots(variance, squares)
    # A column also needs QR if its spread is near the rounding of its values.
    offsets = dots(variance[:, 1:], (1e-11 * moments.origin) ** 2) * squares[:, 0]
    return variance, inflation, (inflation <= limit) & (offsets <= MAX_OFFSETS)


def factor_again(
    rows: Rows, moments: Moments, found: Factors, easy: Array, limit: float
) -> tuple[Factors, bool]:
    """The factors with those that are not `easy` replaced, and whether that took QR."""
    xp, tile = rows.device.xp, rows.tile
    noise = LENGTH_NOISE * xp.sqrt(lengths(moments)) + SPREAD_NOISE * _spreads(moments.gram)
    hard = np.flatnonzero(to_host(~easy))
    origins = pick(moments.origin, hard), pick(moments.y_origin, hard)
    factor, kept = pick(found.factor, hard), pick(found.kept, hard)
    may_skip_qr = limit > 0 and not is_small(tile.height * tile.rows * kept.shape[1])
    if may_skip_qr and all_true(conditioning(moments, found.factor, MENDABLE)[2]):
        parts = _by_second_cholesky(rows.some(hard), *origins, kept, factor)
    elif (
        may_skip_qr
        and tile.height == 1
        and (aliased := _without_dependent(rows, moments, kept, noise, limit))
    ):
        return aliased, False
    else:
        parts = _by_reflections(rows.some(hard), *origins, kept, pick(noise, hard))
    wholes = found._replace(dependence=xp.zeros_like(found.factor))
    pairs = zip(wholes, parts, strict=True)
    return Factors(*(put_cells(whole, (hard,), part) for whole, part in pairs)), True


def _by_second_cholesky(
    rows: Rows, origin: Array, y_origin: Array, kept: Array, factor: Array
) -> Factors:
    """The basis z T is nearly orthonormal, so its own normal equations lose nothing."""

    def sums(block: Block) -> Sums:
        design = design_rows(block.x, block.weights, origin)
        basis = design @ factor if rows.is_sparse else times_upper(design, factor)
        return basis.mT @ basis, shifted(block.y, block.weights, y_origin).mT @ basis

    rows = rows.sparse()
    gram, cross = rows.sum(sums, 3 * (kept.shape[1] + y_origin.shape[1]))
    mend = inverse_cholesky(gram, kept)
    nothing = namespace(factor).zeros_like(factor)
    return Factors(times_upper(factor, mend), nothing, kept, matmul(cross, mend))


def lengths(moments: Moments) -> Array:
    """The squared length of each column of [1, x], to within a small factor."""
    xp, squares = namespace(moments.gram), diagonal(moments.gram)
    origin = xp.concat([xp.zeros_like(squares[:, :1]), moments.origin], axis=1)
    return squares + squares[:, :1] * origin * origin


def _spreads(gram: Array) -> Array:
    """The length of each column about its mean."""
    xp = namespace(gram)
    about_mean = diagonal(gram) - gram[:, 0, :] * (gram[:, 0, :] / gram[:, 0, :1])
    return xp.sqrt(xp.where(about_mean > 0, about_mean, 0.0))


def _without_dependent(
    rows: Rows, moments: Moments, wanted: Array, noise: Array, limit: float
) -> Factors | None:
    """The factors of one fit, if it is easy but for aliased columns.

    The normal equations only point to such columns. A pass over the rows then measures what is
    left of each, by the same rule as QR, which this spares.
    """
    device, gram, squares = rows.device, moments.gram, diagonal(moments.gram)
    xp, size = device.xp, squares.shape[1]
    ridged = inverse_cholesky(gram + device.eye(size) * (RIDGE * squares[:, None, :]), wanted)
    kept = wanted & (matmul(squares[:, None, :], ridged * ridged)[:, 0, :] < 0.01 / RIDGE)
    suspects = np.flatnonzero(to_host(wanted & ~kept)[0])
    factor = inverse_cholesky(gram, kept)
    if not (len(suspects) and all_true(conditioning(moments, factor, limit)[2])):
        return None
    places = device.put(suspects)[None, :, None] - device.arange(size)

    def on_earlier(cross: Array) -> Array:
        return xp.where(places > 0, matmul(cross, factor), 0.0)

    def left_over(block: Block) -> Sums:
        nothing = device.zeros((1, len(suspects)))
        y = xp.broadcast_to(nothing[:, None, :], (1, block.x.shape[1], len(suspects)))
        return residual_products(block.x, y, block.weights, moments.origin, nothing, -weights)

    effects = on_earlier(pick(gram, ALL, suspects))
    weights = xp.astype(places == 0, xp.float64) - matmul(effects, factor.mT)
    cross, lengths = rows.sparse().sum(
        left_over, 3 * len(suspects) + 3 * size * (not rows.sparse().is_sparse)
    )
    effects = on_earlier(cross)
    weights = weights - matmul(effects, factor.mT)
    allowed = matmul(xp.abs(weights), noise[:, :, None])[:, :, 0]
    if not all_true(lengths - row_dots(effects, effects) <= allowed * allowed):
        return None
    dependence = put_cells(xp.zeros_like(factor), (ALL, ALL, suspects), weights.mT)
    return Factors(factor, dependence, kept, matmul(moments.cross, factor))


def _by_reflections(
    rows: Rows, origin: Array, y_origin: Array, wanted: Array, noise: Array
) -> Factors:
    """Householder's QR, which never squares z."""
    device = device_of(origin)
    xp, first = device.xp, int(not rows.job.problem.model.intercept)

    def factorise(block: Block) -> Sums:
        design = design_rows(block.x, block.weights, origin)[:, :, first:]
        return triangularize(design, shifted(block.y, block.weights, y_origin))

    def merge(upper: Sums, lower: Sums) -> Sums:
        return triangularize(*(xp.concat(pair, axis=1) for pair in zip(upper, lower, strict=True)))

    upper, rotated = rows.sum(factorise, 5 * (wanted.shape[1] + y_origin.shape[1]), merge)
    if first:
        upper = xp.concat([xp.zeros_like(upper[:, :, :1]), upper], axis=2)
    upper = xp.where(wanted[:, None, :], upper, 0.0)
    basis, combinations, kept = orthonormalize(upper, noise)
    factor = xp.where(kept[:, None, :], combinations, 0.0)
    # Dropping a column leaves the rest to Gram-Schmidt, whose basis is less than orthogonal.
    mend = inverse_cholesky(matmul(basis.mT, basis), kept)
    dependence = xp.where(kept[:, None, :], 0.0, combinations)
    return Factors(matmul(factor, mend), dependence, kept, matmul(rotated.mT, matmul(basis, mend)))
