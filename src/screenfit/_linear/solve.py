"""Least squares for a stack of fits, from one pass over their rows.

The pass takes cross-products about one of the fit's own rows. That removes any large offset as the
mean would, but needs no pass of its own, and it makes a constant column exactly 0. The intercept
takes up the rest of the centring.

Each solver gives an upper triangular factor T that makes the design z T orthonormal. Then the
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
    column_squares,
    count_true,
    cross_products,
    design_rows,
    diagonal,
    fused,
    has_gram_kernel,
    inverse_cholesky,
    namespace,
    orthonormalize,
    pick,
    precise_dots,
    put_cells,
    row_dots,
    rows_of_each_fit,
    shifted,
    to_host,
    triangularize,
)
from .._data import ALL
from .rows import HEAD_ROWS, Rows, RowSums
from .stacks import RowBlock

# What rounding can leave of a dependent column, relative to its length and to its spread.
LENGTH_NOISE = 1e-14
SPREAD_NOISE = 1e-11
MAX_OFFSETS = 1e4
MENDABLE = 1e10  # the inflation up to which Cholesky's basis is orthonormal to six digits
RIDGE = 1e-12  # lets Cholesky pass over dependent columns, whose inflation is then 1 / RIDGE
LEAST_SQUARE = 1e-290

# The sum of the variance inflation factors above which each solver moves a fit to QR.
QR_LIMITS = {"auto": 1e4, "cholesky": 1e13, "qr": -1.0}
INFLATION_PER_TERM = 100  # the sum grows with the terms, however independent they are
SPARSE_QR_LIMIT = 1e7  # QR would fill in the zeros
MAX_AMPLIFICATION = 1e4  # of rounding errors in y'y minus the explained sum of squares
MAX_ERROR_GROWTH = 1e5  # of the coefficients: the inflation times that amplification
MAX_POLISHED_CELLS = 1 << 14
QUICK_QR_BYTES = 3072  # of work space for each cell: a design that small is not worth sparing QR


class MissingValues(Exception):
    """Data are taken to be complete, which saves a look at each value, until a sum is NaN."""


def out_of_range(how: str) -> ValueError:
    return ValueError(
        f"X or y holds values too {how} to square in float64, whose range is 1e-308 to 1e308. "
        "Change their units: that changes no t value."
    )


class Moments(NamedTuple):
    """Sums over the rows of z = [1, x - origin] and v = y - y_origin, for a stack of fits."""

    origin: Array  # (stack, p), and 0 without an intercept
    y_origin: Array  # (stack, r)
    gram: Array  # z z' (stack, 1 + p, 1 + p)
    cross: Array  # v z' (stack, r, 1 + p)
    y_squares: Array  # (stack, r)
    n_obs: Array  # (stack,), as floats
    log_weights: Array = None  # their sum (stack,), if the model has weights


def measure(rows: Rows) -> Moments:
    """The first pass over a stack."""
    problem, xp, (origin, y_origin) = rows.problem, rows.device.xp, origins(rows)

    def sums(block: RowBlock) -> RowSums:
        found = cross_products(*block[:3], origin, y_origin)
        if not all_true(_are_finite(diagonal(found[0]), found[2])):
            raise out_of_range("large") if problem.has_missing else MissingValues
        if block.weights is None or not problem.model.weighted:
            return *found, found[0][:, 0, 0]
        used = block.weights > 0
        return *found, count_true(used), xp.sum(xp.log(xp.where(used, block.weights, 1.0)), axis=1)

    needs_no_room = has_gram_kernel(rows.device, 1 + origin.shape[1], y_origin.shape[1])
    return Moments(origin, y_origin, *rows.sum(sums, 0 if needs_no_room else None))


@fused(FIRST_AXIS)
def _are_finite(squares: Array, y_squares: Array) -> Array:
    xp = namespace(squares)
    return xp.isfinite(xp.concat([squares, y_squares], axis=1))


def origins(rows: Rows) -> RowSums:
    """What x and y are taken about: the `heaviest_row`, or 0 without an intercept."""
    if rows.problem.model.intercept:
        return heaviest_row(rows)
    return tuple(rows.device.xp.zeros_like(one[:, 0, :]) for one in rows.head(1)[:2])


def heaviest_row(rows: Rows) -> RowSums:
    """The x and y of the first row of the largest weight. Columns that are mostly 0 get 0."""
    head, problem, xp = rows.head(), rows.problem, rows.device.xp

    def heaviest(block: RowBlock) -> RowSums:
        weights = xp.ones_like(block.y[:, :1, 0]) if block.weights is None else block.weights
        row = xp.argmax(weights, axis=1, keepdims=True)
        columns = block.x, block.y, weights[:, :, None]
        return tuple(rows_of_each_fit(one, row)[:, 0, :] for one in columns)

    def heavier(first: RowSums, second: RowSums) -> RowSums:
        pairs = zip(first, second, strict=True)
        return tuple(xp.where(second[2] > first[2], other, one) for one, other in pairs)

    if head.weights is None:
        # Copies, which are small enough to stay in the cache, and do not change with the input.
        x, y = xp.asarray(head.x[:, 0, :], copy=True), xp.asarray(head.y[:, 0, :], copy=True)
    else:
        found = heaviest(head)
        if rows.stack.rows > HEAD_ROWS and (problem.model.weighted or not all_true(found[2] > 0)):
            found = rows.sum(heaviest, 0, heavier)
        x, y = (xp.where(found[2] > 0, values, 0.0) for values in found[:2])
    if problem.sparse_entries is not None:
        used = head.used()[:, :, None]
        zeros, others = (xp.count_nonzero(one & used, axis=1) for one in (head.x == 0, head.x != 0))
        x = xp.where(zeros > others, 0.0, x)
    return x, y


def design_and_residuals(block: RowBlock, origin: Array, y_origin: Array, coef: Array) -> RowSums:
    """A block's weighted design z and residuals e = v - z coef', for coef (stack, r, 1 + p)."""
    design = design_rows(block.x, block.weights, origin)
    residuals = shifted(block.y, block.weights, y_origin)
    residuals -= design @ coef.mT
    return design, residuals


def residual_sums(rows: Rows, origin: Array, y_origin: Array, coef: Array) -> RowSums:
    """The sums of e z' (stack, r, 1 + p) and of e^2 (stack, r)."""

    def sums(block: RowBlock) -> RowSums:
        design, residuals = design_and_residuals(block, origin, y_origin, coef)
        return (design.mT @ residuals).mT, column_squares(residuals)

    return rows.sum(sums, 3 * (rows.x_cells + 1 + coef.shape[1]))


class Factors(NamedTuple):
    """The first column of z is always the ones. Without an intercept it is not kept."""

    factor: Array  # T (stack, 1 + p, 1 + p), zero in the rows and columns that are not kept
    kept: Array  # (stack, 1 + p)
    effects: Array = None  # c (stack, r, 1 + p), if it is more exact than the moments would give
    dependence: Array = None  # in each aliased column, the combination of columns that vanishes


class Solution(NamedTuple):
    """What follows from the `Factors`."""

    variance: Array  # the diagonal of T T' (stack, 1 + p)
    inflation: Array  # the sum of the variance inflation factors (stack,)
    is_easy: Array  # whether the normal equations will do (stack,)
    coef: Array  # of v on z (stack, r, 1 + p)
    ess: Array  # the explained sum of squares, without the intercept's share (stack, r)
    rss: Array  # (stack, r)
    cancels: Array  # whether so many digits cancelled that the residuals must be fitted (stack, r)


def solve(
    rows: Rows, moments: Moments, kept: Array, noise: Array | float
) -> tuple[Factors, Solution, bool]:
    """Solve the normal equations, and read the rows again only where that loses digits.

    `kept` and `noise` are as in `candidates`. The last result says if the solution was refined.
    """
    model, xp = rows.problem.model, rows.device.xp
    limit = QR_LIMITS[model.options.solver]
    if limit > 0:
        usual = INFLATION_PER_TERM * model.layout.width
        limit = max(limit, SPARSE_QR_LIMIT if rows.is_sparse else usual)
    factors = Factors(inverse_cholesky(moments.gram, kept), kept)
    found = _solution(moments, factors, limit)
    if is_hard := not all_true(found.is_easy):
        factors = _factor_again(rows, moments, factors, found.is_easy, noise, limit)
        found = _solution(moments, factors, limit)
    if not (is_hard or any_true(found.cancels)):
        return factors, found, False
    cross, squares = residual_sums(rows, moments.origin, moments.y_origin, found.coef)
    effects = cross @ factors.factor
    coef = found.coef + effects @ factors.factor.mT
    rss = xp.maximum(squares - row_dots(effects, effects), 0.0)
    return factors, found._replace(coef=coef, rss=rss), True


@fused(FIRST_AXIS)
def candidates(moments: Moments, noise: Array | float, intercept: bool) -> RowSums:
    """The columns to fit, the fits with enough rows, and the columns whose squares underflow.

    A column that is no longer than its `noise` is aliased.
    """
    xp, squares = namespace(moments.gram), diagonal(moments.gram)
    # Columns of zeros do not count, so that they can pad a stack of designs of unequal width.
    terms = count_true((squares[:, 1:] > 0) | (moments.origin != 0)) + float(intercept)
    enough = (moments.n_obs >= terms) & (moments.n_obs > 0)
    kept = (squares > LEAST_SQUARE + noise * noise) & enough[:, None]
    if not intercept:
        kept[:, 0] = False
    sums = xp.concat([moments.gram[:, 0, :], moments.cross[:, :, 0]], axis=1)
    underflows = (xp.concat([squares, moments.y_squares], axis=1) < LEAST_SQUARE) & (sums != 0)
    return kept, enough, underflows


@fused(FIRST_AXIS)
def _solution(moments: Moments, factors: Factors, limit: float) -> Solution:
    xp, (factor, _, effects, _) = namespace(moments.gram), factors
    effects = moments.cross @ factor if effects is None else effects
    squares, variance = diagonal(moments.gram), row_dots(factor, factor)
    inflation = row_dots(variance, squares)
    # A column also needs QR if its spread is near the rounding of its values.
    offsets = row_dots(variance[:, 1:], (1e-11 * moments.origin) ** 2) * squares[:, 0]
    is_easy = (inflation <= limit) & (offsets <= MAX_OFFSETS)
    coef, ess = effects @ factor.mT, row_dots(effects[:, :, 1:], effects[:, :, 1:])
    rss = moments.y_squares - effects[:, :, 0] ** 2 - ess
    reach = (xp.abs(coef) @ xp.sqrt(squares)[:, :, None])[:, :, 0] ** 2
    allowed = xp.minimum(MAX_ERROR_GROWTH / inflation, MAX_AMPLIFICATION)[:, None]
    cancels = (reach + 1e-280 > allowed * rss) | (inflation[:, None] > QR_LIMITS["auto"])
    return Solution(variance, inflation, is_easy, coef, ess, rss, cancels)


def _factor_again(
    rows: Rows, moments: Moments, found: Factors, is_easy: Array, noise: Array | float, limit: float
) -> Factors:
    """The factors, with those of the fits that are not easy made again from the rows."""
    xp, stack, gram = rows.device.xp, rows.stack, moments.gram
    about_mean = diagonal(gram) - gram[:, 0, :] * (gram[:, 0, :] / gram[:, 0, :1])
    spreads = xp.sqrt(xp.where(about_mean > 0, about_mean, 0.0))
    origin = xp.concat([xp.zeros_like(spreads[:, :1]), moments.origin], axis=1)
    lengths = xp.sqrt(diagonal(gram) + gram[:, 0, :1] * origin * origin)  # within a small factor
    noise = noise + LENGTH_NOISE * lengths + SPREAD_NOISE * spreads
    cells = stack.height * stack.rows * gram.shape[1]
    may_skip_qr = limit > 0 and cells * QUICK_QR_BYTES > CPU.work_bytes()
    is_mendable = may_skip_qr and all_true(_solution(moments, found, MENDABLE).is_easy)
    if may_skip_qr and not is_mendable and stack.height == 1:
        aliased = _without_dependent(rows, moments, found.kept, noise, limit)
        if aliased is not None:
            return aliased
    hard = np.flatnonzero(to_host(~is_easy))
    arrays = moments.origin, moments.y_origin, found.kept, found.factor if is_mendable else noise
    method = _by_second_cholesky if is_mendable else _by_reflections
    parts = method(rows.some(hard).dense(), *(pick(one, hard) for one in arrays))
    wholes = found.factor, found.kept, moments.cross @ found.factor, xp.zeros_like(gram)
    pairs = zip(wholes, parts, strict=True)
    return Factors(*(put_cells(whole, (hard,), part) for whole, part in pairs))


def _by_second_cholesky(
    rows: Rows, origin: Array, y_origin: Array, kept: Array, factor: Array
) -> Factors:
    """The basis z T is nearly orthonormal, so its own normal equations lose nothing."""

    def sums(block: RowBlock) -> RowSums:
        basis = design_rows(block.x, block.weights, origin) @ factor
        return basis.mT @ basis, shifted(block.y, block.weights, y_origin).mT @ basis

    gram, cross = rows.sum(sums)
    mend = inverse_cholesky(gram, kept)
    return Factors(factor @ mend, kept, cross @ mend, rows.device.zeros(gram.shape))


def _without_dependent(
    rows: Rows, moments: Moments, eligible: Array, noise: Array, limit: float
) -> Factors | None:
    """The factors of one fit, if it is easy but for aliased columns.

    The normal equations only point to such columns. A pass over the rows then measures what is
    left of each, by the same rule as QR, which this spares.
    """
    device, gram, squares = rows.device, moments.gram, diagonal(moments.gram)
    xp, size = device.xp, squares.shape[1]
    ridged = inverse_cholesky(gram + device.eye(size) * (RIDGE * squares[:, None, :]), eligible)
    kept = eligible & ((squares[:, None, :] @ (ridged * ridged))[:, 0, :] < 0.01 / RIDGE)
    suspects = np.flatnonzero(to_host(eligible & ~kept)[0])
    factor = inverse_cholesky(gram, kept)
    if not (len(suspects) and all_true(_solution(moments, Factors(factor, kept), limit).is_easy)):
        return None
    places = device.put(suspects)[None, :, None] - device.arange(size)

    def on_earlier(cross: Array) -> Array:
        return xp.where(places > 0, cross @ factor, 0.0)

    def left_over(block: RowBlock) -> RowSums:
        design = design_rows(block.x, block.weights, moments.origin)
        left = design @ weights.mT
        return (design.mT @ left).mT, column_squares(left)

    effects = on_earlier(pick(gram, ALL, suspects))
    weights = xp.astype(places == 0, xp.float64) - effects @ factor.mT
    cross, lengths = rows.sum(left_over, 3 * (len(suspects) + rows.x_cells))
    effects = on_earlier(cross)
    weights = weights - effects @ factor.mT
    allowed = (xp.abs(weights) @ noise[:, :, None])[:, :, 0]
    if not all_true(lengths - row_dots(effects, effects) <= allowed * allowed):
        return None
    dependence = put_cells(xp.zeros_like(factor), (ALL, ALL, suspects), weights.mT)
    return Factors(factor, kept, None, dependence)


def _by_reflections(
    rows: Rows, origin: Array, y_origin: Array, eligible: Array, noise: Array
) -> Factors:
    """Householder's QR, which never squares z."""
    xp, first = rows.device.xp, int(not rows.problem.model.intercept)

    def factorise(block: RowBlock) -> RowSums:
        design = design_rows(block.x, block.weights, origin)[:, :, first:]
        return triangularize(design, shifted(block.y, block.weights, y_origin))

    def merge(upper: RowSums, lower: RowSums) -> RowSums:
        return triangularize(*(xp.concat(pair, axis=1) for pair in zip(upper, lower, strict=True)))

    upper, rotated = rows.sum(factorise, 5 * (eligible.shape[1] + y_origin.shape[1]), merge)
    if first:
        upper = xp.concat([xp.zeros_like(upper[:, :, :1]), upper], axis=2)
    upper = xp.where(eligible[:, None, :], upper, 0.0)
    basis, combinations, kept = orthonormalize(upper, noise)
    factor = xp.where(kept[:, None, :], combinations, 0.0)
    # Dropping a column leaves the rest to Gram-Schmidt, whose basis is less than orthogonal.
    mend = inverse_cholesky(basis.mT @ basis, kept)
    dependence = xp.where(kept[:, None, :], 0.0, combinations)
    return Factors(factor @ mend, kept, rotated.mT @ (basis @ mend), dependence)


def polish(rows: Rows, factors: Factors, coef: Array, origin: Array) -> Array:
    """One more refinement of the coefficients of [1, x], with sums in twice the precision.

    It is slow, so only small problems get it. They then have the digits that the data determine.
    """
    if rows.held is None or rows.stack.rows * coef.size > MAX_POLISHED_CELLS:
        return coef
    xp, (x, y, weights, *_) = rows.device.xp, rows.held
    design = xp.concat([xp.ones_like(y[:, :, :1]), x], axis=2)
    if weights is not None:
        design, y = (xp.where(weights[:, :, None] > 0, one, 0.0) for one in (design, y))
    designs = xp.broadcast_to(design[:, None, :, :], (*coef.shape[:2], *design.shape[1:]))
    terms = xp.concat([designs, y.mT[:, :, :, None]], axis=3)
    known = xp.where(factors.kept[:, None, :], coef, 0.0)
    signed = xp.concat([-known, xp.ones_like(coef[:, :, :1])], axis=2)
    residuals = precise_dots(terms, signed[:, :, None, :])
    residuals = residuals if weights is None else residuals * weights[:, None, :]
    cross = precise_dots(designs.mT, residuals[:, :, None, :])
    cross[:, :, 1:] -= cross[:, :, :1] * origin[:, None, :]
    step = cross @ factors.factor @ factors.factor.mT
    return coef + outer_factor(step.mT, origin).mT


def outer_factor(factor: Array, origin: Array) -> Array:
    """Columns of coefficients of z, such as those of T, as coefficients of [1, x] itself."""
    slopes = factor[..., 1:, :]
    intercept = factor[..., :1, :] - origin[..., None, :] @ slopes
    return namespace(factor).concat([intercept, slopes], axis=-2)
