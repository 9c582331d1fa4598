"""Least squares for a stack of fits, from their moments.

Both solvers give an upper triangular factor T that makes the design z T orthonormal. Then the
effects are c = T' z'v, the coefficients are T c, and their unscaled covariance is T T'.
"""

from typing import NamedTuple

import numpy as np

from .._backend.devices import Array, device_of, namespace, to_host
from .._backend.linalg import (
    diagonal,
    inverse_cholesky,
    matmul,
    orthonormalize,
    row_dots,
    triangularize,
)
from .._backend.ops import pick, put_cells
from .._backend.products import design_rows, residual_products, shifted, work_cells
from .moments import Moments
from .passes import Block, Rows, Sums

MAX_INFLATION = 1e4  # of the normal equations, summed over the columns
MAX_AMPLIFICATION = 1e4  # of rounding errors in y'y minus the explained sum of squares
MAX_ERROR_GROWTH = 1e9
# What rounding can leave of a dependent column, relative to its length and to its spread.
LENGTH_NOISE = 1e-14
SPREAD_NOISE = 1e-11


class Solution(NamedTuple):
    """The first column is always the ones. Without an intercept it is not kept."""

    factor: Array  # T (stack, 1 + p, 1 + p), zero in the rows and columns that are not kept
    dependence: Array | None  # in each aliased column, the combination of columns that vanishes
    kept: Array  # (stack, 1 + p)
    enough: Array  # whether there are as many rows as terms (stack,)
    variance: Array  # the diagonal of T T' (stack, 1 + p)
    inflation: Array  # the sum of the variance inflation factors (stack,)
    coef: Array  # of v on z (stack, r, 1 + p)
    ess: Array  # the explained sum of squares, without the intercept's share (stack, r)
    rss: Array  # (stack, r)


def dots(left: Array, right: Array) -> Array:
    """`row_dots` for two arrays (stack, columns)."""
    return row_dots(left[:, None, :], right[:, None, :])[:, 0]


def count_true(mask: Array) -> Array:
    """The number of true values in each row of (stack, columns), as floats."""
    xp = namespace(mask)
    floats = xp.astype(mask, xp.float64)
    return dots(floats, floats)


def solve(rows: Rows, moments: Moments) -> Solution:
    device, model = rows.device, rows.job.problem.model
    xp, solver = device.xp, model.options.solver
    squares = diagonal(moments.gram)
    origin = xp.concat([xp.zeros_like(squares[:, :1]), moments.origin], axis=1)
    lengths = squares + squares[:, :1] * origin * origin
    kept = squares > 0
    if not model.intercept:
        kept[:, 0] = False
    # Columns of zeros do not count, so that they can pad a stack of designs of unequal width.
    enough = moments.n_obs >= xp.maximum(count_true(lengths > 0) - int(not model.intercept), 1.0)
    kept &= enough[:, None]

    factor, dependence = inverse_cholesky(moments.gram, kept), None
    effects = matmul(moments.cross, factor)
    variance = row_dots(factor, factor)
    # The second part sends a column to QR if its spread is near the rounding of its values.
    inflation = dots(variance, squares + 1e-22 * lengths)
    limit = {"auto": MAX_INFLATION, "cholesky": 1e13, "qr": -1.0}[solver]
    if not xp.all(inflation <= limit):
        hard = np.flatnonzero(to_host(~(inflation <= limit)))
        noise = LENGTH_NOISE * xp.sqrt(lengths) + SPREAD_NOISE * _spreads(moments.gram)
        inputs = (pick(one, hard) for one in (moments.origin, moments.y_origin, kept, noise))
        found = _by_qr(rows.some(hard), *inputs)
        wholes = factor, xp.zeros_like(factor), kept, effects
        factor, dependence, kept, effects = (
            put_cells(whole, (hard,), part) for whole, part in zip(wholes, found, strict=True)
        )
        variance = row_dots(factor, factor)
        inflation = dots(variance, squares)

    coef = matmul(effects, factor.mT)
    ess = row_dots(effects[:, :, 1:], effects[:, :, 1:])
    rss = moments.y_squares - effects[:, :, 0] ** 2 - ess
    reach = matmul(xp.abs(coef), xp.sqrt(squares)[:, :, None])[:, :, 0] ** 2
    allowed = xp.minimum(MAX_ERROR_GROWTH / (inflation * moments.n_obs), MAX_AMPLIFICATION)
    if dependence is not None or xp.any(reach > allowed[:, None] * rss):
        coef, rss = _refine(rows, moments, factor, coef)
    return Solution(factor, dependence, kept, enough, variance, inflation, coef, ess, rss)


def _spreads(gram: Array) -> Array:
    """The length of each column about its mean."""
    xp = namespace(gram)
    about_mean = diagonal(gram) - gram[:, 0, :] * (gram[:, 0, :] / gram[:, 0, :1])
    return xp.sqrt(xp.where(about_mean > 0, about_mean, 0.0))


def _by_qr(rows: Rows, origin: Array, y_origin: Array, wanted: Array, noise: Array) -> Sums:
    """The factor, the dependences, the kept columns and the effects, without squaring z."""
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
    return matmul(factor, mend), dependence, kept, matmul(rotated.mT, matmul(basis, mend))


def _refine(rows: Rows, moments: Moments, factor: Array, coef: Array) -> tuple[Array, Array]:
    """Fit the residuals themselves, for the digits that cancelled."""
    xp = namespace(coef)
    cross, squares = rows.sum(
        lambda block: residual_products(*block[:3], moments.origin, moments.y_origin, coef),
        work_cells(rows.device, coef.shape[1] + coef.shape[2]),
    )
    effects = matmul(cross, factor)
    return coef + matmul(effects, factor.mT), xp.maximum(squares - row_dots(effects, effects), 0.0)
