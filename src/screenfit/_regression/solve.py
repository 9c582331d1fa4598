"""Least squares for a stack of fits, from their moments.

Both solvers give an upper triangular factor T that makes the design z T orthonormal. Then the
effects are c = T' z'v, the coefficients are T c, and their unscaled covariance is T T'.
"""

from typing import NamedTuple

from .._backend.devices import Array, namespace
from .._backend.linalg import (
    count_true,
    diagonal,
    inverse_cholesky,
    matmul,
    precise_dots,
    row_dots,
)
from .._backend.ops import all_true, any_true
from .._backend.products import residual_products, work_cells
from .ill_conditioned import Factors, conditioning, factor_again, lengths
from .moments import Moments, check_underflow
from .passes import Rows

# The sum of the variance inflation factors above which each solver moves a fit to QR.
QR_LIMITS = {"auto": 1e4, "cholesky": 1e13, "qr": -1.0}
INFLATION_PER_TERM = 100  # the sum grows with the terms, however independent they are
SPARSE_QR_LIMIT = 1e7  # QR would fill in the zeros
MAX_AMPLIFICATION = 1e4  # of rounding errors in y'y minus the explained sum of squares
MAX_ERROR_GROWTH = 1e9  # inflation x amplification x rows; a pass over few rows is cheap anyway
MAX_POLISHED_CELLS = 1 << 14


class Solution(NamedTuple):
    """The first column is always the ones. Without an intercept it is not kept."""

    factor: Array  # T (stack, 1 + p, 1 + p), zero in the rows and columns that are not kept
    dependence: Array | None  # in each aliased column, the combination of columns that vanishes
    kept: Array  # (stack, 1 + p)
    plain: bool  # whether it is certain that all terms are kept, with rows to spare
    enough: Array | None  # whether there are as many rows as terms (stack,); None if all have
    variance: Array  # the diagonal of T T' (stack, 1 + p)
    inflation: Array  # the sum of the variance inflation factors (stack,)
    coef: Array  # of v on z (stack, r, 1 + p)
    ess: Array  # the explained sum of squares, without the intercept's share (stack, r)
    rss: Array  # (stack, r)
    by_qr: bool  # whether the normal equations were too inexact for some fit
    refined: bool  # whether rounding was large enough to call for a pass over the residuals


def solve(rows: Rows, moments: Moments) -> Solution:
    xp, limit = rows.device.xp, QR_LIMITS[rows.job.problem.model.options.solver]
    if limit > 0:
        usual = max(limit, INFLATION_PER_TERM * moments.origin.shape[1])
        limit = max(limit, SPARSE_QR_LIMIT) if rows.sparse().is_sparse else usual
    squares = diagonal(moments.gram)
    kept, enough = _candidates(rows, moments, squares)
    factor, dependence, by_qr = inverse_cholesky(moments.gram, kept), None, False
    effects = matmul(moments.cross, factor)
    variance, inflation, easy = conditioning(moments, factor, limit)
    if not all_true(easy):
        found = Factors(factor, None, kept, effects)
        (factor, dependence, kept, effects), by_qr = factor_again(rows, moments, found, easy, limit)
        variance, inflation, _ = conditioning(moments, factor, limit)

    coef, slopes = matmul(effects, factor.mT), effects[:, :, 1:]
    ess = row_dots(slopes, slopes)
    rss = moments.y_squares - effects[:, :, 0] ** 2 - ess
    reach = matmul(xp.abs(coef), xp.sqrt(squares)[:, :, None])[:, :, 0] ** 2
    allowed = xp.minimum(MAX_ERROR_GROWTH / (inflation * (moments.n_obs + 1000)), MAX_AMPLIFICATION)
    refined = by_qr or dependence is not None or any_true(reach + 1e-280 > allowed[:, None] * rss)
    if refined := refined or (
        limit > QR_LIMITS["auto"] and any_true(inflation > QR_LIMITS["auto"])
    ):
        check_underflow(moments)
        coef, rss = _refine(rows, moments, factor, coef)
    plain = enough is None and dependence is None
    return Solution(
        factor, dependence, kept, plain, enough, variance, inflation, coef, ess, rss, by_qr, refined
    )


def _candidates(rows: Rows, moments: Moments, squares: Array) -> tuple[Array, Array | None]:
    """The columns to fit, and whether each fit has enough rows: None if there is no doubt."""
    xp, intercept = rows.device.xp, rows.job.problem.model.intercept
    kept, enough = squares > 1e-290, None
    if not (all_true(kept) and all_true(moments.n_obs > squares.shape[1])):
        check_underflow(moments)
        # Columns of zeros do not count, so that they can pad a stack of designs of unequal width.
        terms = count_true(lengths(moments) > 0) - int(not intercept)
        enough = moments.n_obs >= xp.maximum(terms, 1.0)
        kept &= enough[:, None]
    if not intercept:
        kept[:, 0] = False
    return kept, enough


def _refine(rows: Rows, moments: Moments, factor: Array, coef: Array) -> tuple[Array, Array]:
    """Fit the residuals themselves, for the digits that cancelled."""
    xp = namespace(coef)
    rows = rows.sparse()
    cross, squares = rows.sum(
        lambda block: residual_products(*block[:3], moments.origin, moments.y_origin, coef),
        0 if rows.is_sparse else work_cells(rows.device, coef.shape[2], coef.shape[1]),
    )
    effects = matmul(cross, factor)
    return coef + matmul(effects, factor.mT), xp.maximum(squares - row_dots(effects, effects), 0.0)


def polish(rows: Rows, factor: Array, coef: Array, zero: Array) -> Array:
    """One more refinement of the coefficients of [1, x], with sums in twice the precision.

    It is slow, so only small problems get it. They then have the digits that the data determine.
    """
    if rows.tile.streamed or rows.tile.rows * coef.size > MAX_POLISHED_CELLS:
        return coef
    xp, (x, y, weights, _) = rows.device.xp, rows.head(rows.tile.rows)
    design = xp.concat([xp.ones_like(y[:, :, :1]), x], axis=2)
    if weights is not None:
        design, y = (xp.where(weights[:, :, None] > 0, one, 0.0) for one in (design, y))
    spread = xp.broadcast_to(design[:, None, :, :], (*coef.shape[:2], *design.shape[1:]))
    terms = xp.concat([spread, y.mT[:, :, :, None]], axis=3)
    signed = xp.concat([-coef, xp.ones_like(coef[:, :, :1])], axis=2)
    residuals = precise_dots(terms, signed[:, :, None, :])
    residuals = residuals if weights is None else residuals * weights[:, None, :]
    cross = precise_dots(spread.mT, residuals[:, :, None, :])
    cross[:, :, 1:] += cross[:, :, :1] * zero[:, :, 1:]
    step = matmul(matmul(cross, factor), factor.mT)
    step[:, :, :1] = matmul(step, zero.mT)
    return coef + step
