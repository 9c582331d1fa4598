"""Wald's F test of linear constraints on the coefficients, under the fit's own covariance.

A constraint c'b is the direction T'c in the fit's orthonormal basis. The directions are made
orthonormal in turn, which drops those that repeat others, so that no covariance matrix is inverted.
The same steps whiten the estimates, and the classical statistic is then a sum of squares.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from .._backend import (
    Array,
    all_true,
    column_squares,
    count_true,
    device_of,
    diagonal,
    dots,
    f_tail,
    inverse_cholesky,
    matmul,
    namespace,
    orthonormalize,
    pick,
    row_dots,
    to_host,
)
from .._data import ALL
from .estimates import ByDesign, ByResponse, Estimates
from .sandwich import whiten_meat
from .solve import outer_factor

REPEATED = 1e-12  # the most that is left of a constraint that follows from the others
MAX_INFLATION = 1e6  # up to which Cholesky leaves ten digits
EXACT_FIT = 1e-20  # of the variance of y: a residual variance below this is rounding error


class WaldTest(NamedTuple):
    """F tests, as arrays of one shape. The statistic of a test that cannot be made is NaN."""

    statistic: Array
    df_num: Array
    df_denom: Array
    sum_sq: Array  # what the constraints add to the residual sum of squares
    robust: Array  # the least statistic under the robust estimates, without the classical one

    def tails(self) -> tuple[Array, Array]:
        """The p-values and their natural logs."""
        xp = namespace(self.statistic)
        valid = (self.statistic == self.statistic) & (self.df_num > 0) & (self.df_denom > 0)
        found = f_tail(*(xp.where(valid, one, 1.0) for one in self[:3]))
        return xp.where(valid, found[0], xp.nan), xp.where(valid, found[1], xp.nan)


class Excess(NamedTuple):
    """How far a stack of fits is from meeting each of some sets of constraints."""

    df: Array  # the number of constraints that count (stack, 1, tests)
    classical: Array  # the sum of squares (stack, r, tests)
    robust: list[Array]  # the same in the metric of each meat


def wald(estimates: Estimates, columns: np.ndarray, given: np.ndarray | None = None) -> WaldTest:
    """Tests (fits, responses, tests) that sets of coefficients are 0.

    `columns` (tests, q), or (fits, tests, q) if the fits differ, holds positions among the 1 + p
    coefficients, where 0 is the intercept and -1 pads a smaller set. Each test compares the fits
    with and without its columns, and its df is the difference in rank: columns that the remaining
    ones determine count for nothing. The columns in `given`, of the same form, are left out of
    both fits. A robust fit must have been made by `fit_problem(problem, full=True)`.
    """
    design, response = estimates.stacked()
    columns = _for_stack(estimates, design, columns)
    if given is None:
        excess = _without(estimates, design, response, columns)
    else:
        given = _for_stack(estimates, design, given)
        before = _without(estimates, design, response, given)
        after = _without(estimates, design, response, np.concatenate([given, columns], axis=2))
        robust = [one - other for one, other in zip(after.robust, before.robust, strict=True)]
        excess = Excess(after.df - before.df, after.classical - before.classical, robust)
    untestable = None if design.rare is None else _at(design.rare, columns)
    return _f_test(estimates, design, response, excess, untestable)


def wald_constraints(estimates: Estimates, matrix: np.ndarray, target: np.ndarray) -> WaldTest:
    """The one test that `matrix` (q, 1 + p) times the coefficients is `target`.

    It cannot be made if it involves a coefficient that has no p-value of its own.
    """
    home, (design, response) = estimates.home, estimates.stacked()
    xp, constraints = home.xp, home.put(matrix)
    coef = xp.where(design.kept[:, None, :], response.coef, 0.0)
    directions = constraints @ outer_factor(design.kept_factor(), design.origin)
    values = (coef @ constraints.T - home.put(target)).mT
    excess = _excess(estimates, response, directions[:, None, ...], values[:, None, ...], REPEATED)
    marks = (one for one in (~design.kept, design.rare, design.confounded) if one is not None)
    untestable = reduce(xp.logical_or, marks) & xp.any(constraints != 0, axis=0)
    return _f_test(estimates, design, response, excess, untestable[:, None, :])


def _for_stack(estimates: Estimates, design: ByDesign, columns: np.ndarray) -> np.ndarray:
    """Sets of columns as (stack, tests, q). A fit is in the stack once for each of its patterns."""
    height = design.kept.shape[0]
    if columns.ndim == 2:
        return np.broadcast_to(columns, (height, *columns.shape))
    return np.repeat(columns, height // estimates.model.fits, axis=0)


def _at(array: Array, columns: np.ndarray) -> Array:
    """The entries (stack, tests, q, ...) of an array (stack, 1 + p, ...), with 0 for padding."""
    found = pick(array, np.arange(len(columns))[:, None, None], columns)
    if columns.min() >= 0:
        return found
    device = device_of(array)
    is_real = device.put((columns >= 0).reshape(columns.shape + (1,) * (array.ndim - 2)))
    return device.xp.where(is_real, found, device.xp.zeros_like(found))


def _without(
    estimates: Estimates, design: ByDesign, response: ByResponse, columns: np.ndarray
) -> Excess:
    """What is lost by leaving out each set of columns."""
    xp = estimates.home.xp
    directions = _at(outer_factor(design.kept_factor(), design.origin), columns)
    values = _at(xp.where(design.kept[:, None, :], response.coef, 0.0).mT, columns)
    if (contrasts := _identified(design, columns)) is not None:
        directions, values = contrasts @ directions, contrasts @ values
    # Only aliasing makes such constraints repeat, however nearly dependent the columns are.
    return _excess(estimates, response, directions, values, 1e-3 * REPEATED)


def _identified(design: ByDesign, columns: np.ndarray) -> Array | None:
    """The combinations (stack, tests, q, q) of the tested coefficients that the data determine.

    An aliased column that stays in the model can stand in for the tested columns that it is made
    of. So only the combinations orthogonal to each such dependence can be tested. None means all.
    """
    aliased, dependences = design.dependences()
    if not len(aliased):
        return None
    device, (height, tests, size) = device_of(dependences), columns.shape
    xp, stays = device.xp, ~(columns[:, :, :, None] == aliased).any(axis=2, keepdims=True)
    is_kept = _at(design.kept, columns)[:, :, :, None]
    binding = xp.where(is_kept & device.put(stays), _at(dependences, columns), 0.0)
    active = np.flatnonzero(to_host(xp.any(binding != 0, axis=(0, 1, 2))))
    if not len(active):
        return None
    # In units of each column's length, what rounding leaves does not depend on the data's units.
    lengths = xp.where(is_kept, _at(xp.sqrt(design.squares), columns)[:, :, :, None], 1.0)
    binding = pick(binding, ALL, ALL, ALL, active) * lengths
    own = xp.where(is_kept, device.eye(size), 0.0)
    both = xp.reshape(xp.concat([binding, own], axis=3), (height * tests, size, -1))
    free = orthonormalize(both, 1e-7 * xp.sqrt(column_squares(both)))[0][:, :, len(active) :]
    return (xp.reshape(free, (height, tests, size, size)) * lengths).mT


def _excess(
    estimates: Estimates, response: ByResponse, directions: Array, values: Array, repeated: float
) -> Excess:
    """From constraints' directions (stack, tests, q, 1 + p) and values (stack, tests, q, r)."""
    xp, (height, tests, count, size), width = estimates.home.xp, directions.shape, values.shape[3]
    directions = xp.reshape(directions, (height * tests, count, size)).mT
    gram = matmul(directions.mT, directions)
    squares = diagonal(gram)
    whiten = inverse_cholesky(gram, counted := squares > 0)
    if all_true(dots(row_dots(whiten, whiten), squares) <= MAX_INFLATION):
        basis = None if response.meats is None else matmul(directions, whiten)
    else:
        basis, whiten, counted = orthonormalize(directions, repeated * xp.sqrt(squares))
        whiten = xp.where(counted[:, None, :], whiten, 0.0)
    effects = matmul(xp.reshape(values, (height * tests, count, width)).mT, whiten)
    classical = xp.reshape(row_dots(effects, effects), (height, tests, width)).mT
    df = xp.reshape(count_true(counted), (height, 1, tests))
    if basis is None or response.meats is None:
        return Excess(df, classical, [])

    def for_each_test(array: Array, *rest: int) -> Array:
        """An array that broadcasts against (stack, r, tests, *rest), with those axes joined."""
        return xp.reshape(xp.broadcast_to(array, (height, width, tests, *rest)), (-1, *rest))

    effects = xp.permute_dims(
        xp.reshape(effects, (height, tests, width, 1, count)), (0, 2, 1, 3, 4)
    )
    effects = for_each_test(effects, 1, count)
    counted = for_each_test(xp.reshape(counted, (height, 1, tests, count)), count)
    basis = xp.reshape(basis, (height, 1, tests, size, count))
    noise, floor = _noise(estimates, response)
    # Where the classical estimate is a candidate too, a robust one may vanish without harm.
    least = for_each_test(noise[..., None] * float(not estimates.covariance.uses_classical), 1)
    robust = []
    for at in range(response.meats.shape[2]):
        half = xp.reshape(basis.mT, (height, 1, -1, size)) @ response.meats[:, :, at, :, :]
        meat = xp.reshape(half, (height, width, tests, count, size)) @ basis
        meat += floor[..., None, None] * estimates.home.eye(count)
        factor, is_sound = whiten_meat(for_each_test(meat, count, count), counted, least)
        scores = matmul(effects, factor)
        found = xp.where(is_sound, row_dots(scores, scores)[:, 0], xp.nan)
        robust.append(xp.reshape(found, classical.shape))
    return Excess(df, classical, robust)


def _noise(estimates: Estimates, response: ByResponse) -> tuple[Array, Array]:
    """s^2 (stack, r, 1), and what an exact fit adds to every variance.

    After an exact fit, the coefficients that should be 0 and their errors are both rounding errors.
    """
    xp, shape = estimates.home.xp, (*response.rss.shape, 1)
    total = (estimates.response.ess + estimates.response.rss) * EXACT_FIT
    floor = xp.reshape(total / estimates.by_response(estimates.design.n_obs), shape)
    noise = xp.reshape(estimates.noise(), shape)
    return noise, xp.where(noise < floor, floor, 0.0)


def _f_test(
    estimates: Estimates,
    design: ByDesign,
    response: ByResponse,
    excess: Excess,
    untestable: Array | None,
) -> WaldTest:
    """`untestable` (stack, tests, any) marks the tests that involve a term without a p-value."""
    xp, df = estimates.home.xp, design.df_test[:, None, None]
    valid = (excess.df > 0) & (df > 0)
    if untestable is not None:
        valid &= ~xp.any(untestable, axis=2)[:, None, :]
    noise, sum_sq = sum(_noise(estimates, response)), xp.maximum(excess.classical, 0.0)
    # Each robust statistic is the classical one with another variance in place of s^2.
    variances = [xp.where(sum_sq > 0, sum_sq / xp.abs(one), noise) for one in excess.robust]
    mean_square = xp.where(valid, sum_sq / excess.df, xp.nan)
    found = (
        mean_square / estimates.covariance.combine(noise, variances),
        excess.df,
        df,
        xp.where(excess.df > 0, sum_sq, xp.nan),
        mean_square / reduce(xp.maximum, variances or [noise]),
    )
    shape = (*estimates.response.rss.shape, -1)
    return WaldTest(*(xp.reshape(one, shape) for one in xp.broadcast_arrays(*found)))
