"""Least squares for a stack of fits, from their moments.

Both solvers give an upper triangular factor T that makes the design z T orthonormal. Then the
effects are c = T' z'v, the coefficients are T c, and their unscaled covariance is T T'.
"""

from typing import NamedTuple

import numpy as np

from .._backend import (
    CPU,
    FIRST_AXIS,
    Array,
    all_true,
    any_true,
    count_true,
    design_rows,
    device_of,
    diagonal,
    dots,
    fused,
    inverse_cholesky,
    matmul,
    namespace,
    orthonormalize,
    pick,
    precise_dots,
    put_cells,
    residual_products,
    row_dots,
    shifted,
    to_host,
    triangularize,
    work_cells,
)
from .._data import ALL
from .moments import Moments, check_underflow
from .read import RowBlock
from .rows import Rows, RowSums

# What rounding can leave of a dependent column, relative to its length and to its spread.
LENGTH_NOISE = 1e-14
SPREAD_NOISE = 1e-11
MAX_OFFSETS = 1e4
MENDABLE = 1e10  # the inflation up to which Cholesky's basis is orthonormal to six digits
RIDGE = 1e-12  # lets Cholesky pass over dependent columns, whose inflation is then 1 / RIDGE

# The sum of the variance inflation factors above which each solver moves a fit to QR.
QR_LIMITS = {"auto": 1e4, "cholesky": 1e13, "qr": -1.0}
INFLATION_PER_TERM = 100  # the sum grows with the terms, however independent they are
SPARSE_QR_LIMIT = 1e7  # QR would fill in the zeros
MAX_AMPLIFICATION = 1e4  # of rounding errors in y'y minus the explained sum of squares
MAX_ERROR_GROWTH = 1e9  # inflation x amplification x rows; a pass over few rows is cheap anyway
MAX_POLISHED_CELLS = 1 << 14
QUICK_QR_BYTES = 3072  # of work space for each cell: a design that small is not worth sparing QR


class Factors(NamedTuple):
    """The first three fields of a `Solution`, and the effects c (stack, r, 1 + p)."""

    factor: Array
    dependence: Array | None
    kept: Array
    effects: Array


@fused(FIRST_AXIS)
def conditioning(moments: Moments, factor: Array, limit: float) -> RowSums:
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
    xp, stack = rows.device.xp, rows.stack
    noise = LENGTH_NOISE * xp.sqrt(lengths(moments)) + SPREAD_NOISE * _spreads(moments.gram)
    noise = noise if moments.noise is None else noise + moments.noise
    hard = np.flatnonzero(to_host(~easy))
    origins = pick(moments.origin, hard), pick(moments.y_origin, hard)
    factor, kept = pick(found.factor, hard), pick(found.kept, hard)
    cells = stack.height * stack.rows * kept.shape[1]
    may_skip_qr = limit > 0 and cells * QUICK_QR_BYTES > CPU.work_bytes()
    if may_skip_qr and all_true(conditioning(moments, found.factor, MENDABLE)[2]):
        parts = _by_second_cholesky(rows.some(hard), *origins, kept, factor)
    elif (
        may_skip_qr
        and stack.height == 1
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

    def sums(block: RowBlock) -> RowSums:
        design = design_rows(block.x, block.weights, origin)
        basis = design @ factor
        return basis.mT @ basis, shifted(block.y, block.weights, y_origin).mT @ basis

    rows = rows.sparse()
    gram, cross = rows.sum(sums, 3 * (kept.shape[1] + y_origin.shape[1]))
    mend = inverse_cholesky(gram, kept)
    nothing = namespace(factor).zeros_like(factor)
    return Factors(matmul(factor, mend), nothing, kept, matmul(cross, mend))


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
    rows: Rows, moments: Moments, candidates: Array, noise: Array, limit: float
) -> Factors | None:
    """The factors of one fit, if it is easy but for aliased columns.

    The normal equations only point to such columns. A pass over the rows then measures what is
    left of each, by the same rule as QR, which this spares.
    """
    device, gram, squares = rows.device, moments.gram, diagonal(moments.gram)
    xp, size = device.xp, squares.shape[1]
    ridged = inverse_cholesky(gram + device.eye(size) * (RIDGE * squares[:, None, :]), candidates)
    kept = candidates & (matmul(squares[:, None, :], ridged * ridged)[:, 0, :] < 0.01 / RIDGE)
    suspects = np.flatnonzero(to_host(candidates & ~kept)[0])
    factor = inverse_cholesky(gram, kept)
    if not (len(suspects) and all_true(conditioning(moments, factor, limit)[2])):
        return None
    places = device.put(suspects)[None, :, None] - device.arange(size)

    def on_earlier(cross: Array) -> Array:
        return xp.where(places > 0, matmul(cross, factor), 0.0)

    def left_over(block: RowBlock) -> RowSums:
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
    rows: Rows, origin: Array, y_origin: Array, candidates: Array, noise: Array
) -> Factors:
    """Householder's QR, which never squares z."""
    device = device_of(origin)
    xp, first = device.xp, int(not rows.job.problem.model.intercept)

    def factorise(block: RowBlock) -> RowSums:
        design = design_rows(block.x, block.weights, origin)[:, :, first:]
        return triangularize(design, shifted(block.y, block.weights, y_origin))

    def merge(upper: RowSums, lower: RowSums) -> RowSums:
        return triangularize(*(xp.concat(pair, axis=1) for pair in zip(upper, lower, strict=True)))

    upper, rotated = rows.sum(factorise, 5 * (candidates.shape[1] + y_origin.shape[1]), merge)
    if first:
        upper = xp.concat([xp.zeros_like(upper[:, :, :1]), upper], axis=2)
    upper = xp.where(candidates[:, None, :], upper, 0.0)
    basis, combinations, kept = orthonormalize(upper, noise)
    factor = xp.where(kept[:, None, :], combinations, 0.0)
    # Dropping a column leaves the rest to Gram-Schmidt, whose basis is less than orthogonal.
    mend = inverse_cholesky(matmul(basis.mT, basis), kept)
    dependence = xp.where(kept[:, None, :], 0.0, combinations)
    return Factors(matmul(factor, mend), dependence, kept, matmul(rotated.mT, matmul(basis, mend)))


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
    """Solve the normal equations, and read the rows again only where that loses digits."""
    limit = QR_LIMITS[rows.job.problem.model.options.solver]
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

    coef, ess, rss, cancels = _from_effects(moments, factor, effects, inflation)
    refined = by_qr or dependence is not None or any_true(cancels)
    if refined := refined or (
        limit > QR_LIMITS["auto"] and any_true(inflation > QR_LIMITS["auto"])
    ):
        check_underflow(moments)
        coef, rss = _refine(rows, moments, factor, coef)
    plain = enough is None and dependence is None
    return Solution(
        factor, dependence, kept, plain, enough, variance, inflation, coef, ess, rss, by_qr, refined
    )


@fused(FIRST_AXIS)
def _from_effects(moments: Moments, factor: Array, effects: Array, inflation: Array) -> RowSums:
    """The coefficients, the two sums of squares, and whether too many digits have cancelled."""
    xp, squares = namespace(factor), diagonal(moments.gram)
    coef, slopes = matmul(effects, factor.mT), effects[:, :, 1:]
    ess = row_dots(slopes, slopes)
    rss = moments.y_squares - effects[:, :, 0] ** 2 - ess
    reach = matmul(xp.abs(coef), xp.sqrt(squares)[:, :, None])[:, :, 0] ** 2
    allowed = xp.minimum(MAX_ERROR_GROWTH / (inflation * (moments.n_obs + 1000)), MAX_AMPLIFICATION)
    return coef, ess, rss, reach + 1e-280 > allowed[:, None] * rss


def _candidates(rows: Rows, moments: Moments, squares: Array) -> tuple[Array, Array | None]:
    """The columns to fit, and whether each fit has enough rows: None if there is no doubt."""
    xp, intercept = rows.device.xp, rows.job.problem.model.intercept
    kept, enough = squares > 1e-290, None
    if moments.noise is not None:
        kept &= squares > moments.noise**2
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
    if rows.stack.streamed or rows.stack.rows * coef.size > MAX_POLISHED_CELLS:
        return coef
    xp, (x, y, weights, *_) = rows.device.xp, rows.head(rows.stack.rows)
    design = xp.concat([xp.ones_like(y[:, :, :1]), x], axis=2)
    if weights is not None:
        design, y = (xp.where(weights[:, :, None] > 0, one, 0.0) for one in (design, y))
    designs = xp.broadcast_to(design[:, None, :, :], (*coef.shape[:2], *design.shape[1:]))
    terms = xp.concat([designs, y.mT[:, :, :, None]], axis=3)
    signed = xp.concat([-coef, xp.ones_like(coef[:, :, :1])], axis=2)
    residuals = precise_dots(terms, signed[:, :, None, :])
    residuals = residuals if weights is None else residuals * weights[:, None, :]
    cross = precise_dots(designs.mT, residuals[:, :, None, :])
    cross[:, :, 1:] += cross[:, :, :1] * zero[:, :, 1:]
    step = matmul(matmul(cross, factor), factor.mT)
    step[:, :, :1] = matmul(step, zero.mT)
    return coef + step


@fused(FIRST_AXIS)
def zero_row(origin: Array) -> Array:
    """z = [1, x - origin] at x = 0, as (stack, 1, 1 + p)."""
    device = device_of(origin)
    row = device.full((origin.shape[0], 1, origin.shape[1] + 1), 1.0)
    row[:, 0, 1:] = -origin
    return row


def outer_factor(factor: Array, origin: Array) -> Array:
    """Columns of coefficients of z, such as those of T, as coefficients of [1, x] itself."""
    return namespace(factor).concat([matmul(zero_row(origin), factor), factor[:, 1:, :]], axis=1)
