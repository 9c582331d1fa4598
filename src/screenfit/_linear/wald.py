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
    device_of,
    diagonal,
    f_tail,
    namespace,
    orthonormalize,
    pick,
    to_host,
    whiten,
)
from .._data import ALL
from .covariance import VANISHED
from .estimates import ByDesign, Estimates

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
    """How far the fits are from meeting each of some sets of constraints."""

    df: Array  # the number of constraints that count (fits, responses or 1, tests)
    classical: Array  # the sum of squares (fits, responses, tests)
    robust: list[Array]  # the same in the metric of each meat


def wald(estimates: Estimates, columns: np.ndarray, given: np.ndarray | None = None) -> WaldTest:
    """Tests (fits, responses, tests) that sets of coefficients are 0.

    `columns` (tests, q) holds positions among the 1 + p coefficients, where 0 is the intercept and
    -1 pads a smaller set. Each test compares the fits with and without its columns, and its df is
    the difference in rank: columns that the remaining ones determine count for nothing. The columns
    in `given`, of the same form, are left out of both fits. A robust fit must have been made by
    `fit_problem(problem, full=True)`.
    """
    if given is None:
        excess = _without(estimates, columns)
    else:
        before, after = _without(estimates, given), _without(estimates, np.c_[given, columns])
        robust = [one - other for one, other in zip(after.robust, before.robust, strict=True)]
        excess = Excess(after.df - before.df, after.classical - before.classical, robust)
    return _f_test(estimates, excess, _choosing(estimates, columns), estimates.design.rare)


def wald_constraints(estimates: Estimates, matrix: np.ndarray, target: np.ndarray) -> WaldTest:
    """The one test that `matrix` (q, 1 + p) times the coefficients is `target`.

    It cannot be made if it involves a coefficient that has no p-value of its own.
    """
    home, design = estimates.home, estimates.design
    constraints = home.put(matrix)[None, :, :]
    excess = _excess(estimates, constraints, None, home.put(target), REPEATED)
    marks = (one for one in (~design.kept, design.rare, design.confounded) if one is not None)
    return _f_test(estimates, excess, constraints, reduce(home.xp.logical_or, marks))


def _choosing(estimates: Estimates, columns: np.ndarray) -> Array:
    """Sets of columns as constraints (tests, q, 1 + p), with a row of zeros for padding."""
    return estimates.home.put(
        1.0 * (columns[:, :, None] == np.arange(estimates.design.kept.shape[2]))
    )


def _times(constraints: Array, matrix: Array) -> Array:
    """Every test's rows (..., tests, q, 1 + p) times one matrix (..., 1 + p, m)."""
    xp, (*lead, tests, count, size) = namespace(matrix), constraints.shape
    product = xp.reshape(constraints, (*lead, tests * count, size)) @ matrix
    return xp.reshape(product, (*product.shape[:-2], tests, count, matrix.shape[-1]))


def _without(estimates: Estimates, columns: np.ndarray) -> Excess:
    """What is lost by leaving out each set of columns."""
    constraints = _choosing(estimates, columns)
    contrasts = _identified(estimates.design, columns, constraints)
    # Only aliasing makes such constraints repeat, however nearly dependent the columns are.
    return _excess(estimates, constraints, contrasts, 0.0, 1e-3 * REPEATED)


def _identified(design: ByDesign, columns: np.ndarray, constraints: Array) -> Array | None:
    """The combinations (..., tests, q, q) of the tested coefficients that the data determine.

    An aliased column that stays in the model can stand in for the tested columns that it is made
    of. So only the combinations orthogonal to each such dependence can be tested. None means all.
    """
    aliased, dependences = design.dependences()
    if not len(aliased):
        return None
    device = device_of(dependences)
    xp, stays = device.xp, ~(columns[:, :, None] == aliased).any(axis=1, keepdims=True)
    # In units of each column's length, what rounding leaves does not depend on the data's units.
    lengths = _times(constraints, xp.where(design.kept, xp.sqrt(design.squares), 0.0)[..., None])
    binding = xp.where(device.put(stays), _times(constraints, dependences) * lengths, 0.0)
    active = np.flatnonzero(to_host(xp.any(binding != 0, axis=(0, 1, 2, 3))))
    if not len(active):
        return None
    own = xp.where(lengths > 0, device.eye(columns.shape[1]), 0.0)
    both = xp.concat([pick(binding, *[ALL] * 4, active), own], axis=-1)
    free = orthonormalize(both, 1e-7 * xp.sqrt(xp.vecdot(both, both, axis=-2)))[0]
    return (free[..., len(active) :] * lengths).mT


def _excess(
    estimates: Estimates,
    constraints: Array,
    contrasts: Array | None,
    target: Array | float,
    repeated: float,
) -> Excess:
    """For `constraints` (tests, q, 1 + p) on the coefficients, or for `contrasts` of those."""
    xp, design, response = estimates.home.xp, estimates.design, estimates.response
    coef = xp.where(estimates.by_response(design.kept), response.coef, 0.0)
    values = _times(constraints, coef[..., None]).mT - target
    directions = _times(constraints, design.outer())
    if contrasts is not None:
        directions, values = contrasts @ directions, values @ estimates.by_response(contrasts).mT
    gram = directions @ directions.mT
    counted = diagonal(gram) > 0
    factor, inflation = whiten(gram, counted)
    if all_true(inflation <= MAX_INFLATION):
        basis = directions.mT @ factor
    else:
        basis, factor, counted = orthonormalize(directions.mT, repeated * xp.sqrt(diagonal(gram)))
        factor = xp.where(counted[..., None, :], factor, 0.0)
    counted, effects = estimates.by_response(counted), values @ estimates.by_response(factor)
    robust = []
    for at in range(0 if response.meats is None else response.meats.shape[2]):
        noise, floor = (one[..., None] for one in _noise(estimates))
        own = estimates.by_response(basis)
        meat = _times(own.mT, response.meats[:, :, at, :, :]) @ own
        meat += floor[..., None] * estimates.home.eye(gram.shape[-1])
        # Where the classical estimate is a candidate too, a robust one may vanish without harm.
        least = 0.0 if estimates.covariance.uses_classical else noise
        factor, inflation = whiten(meat, counted, least)
        found = xp.sum((effects @ factor) ** 2, axis=(-2, -1))
        robust.append(xp.where(VANISHED * inflation < 1, found, xp.nan))
    df = xp.sum(xp.astype(counted, xp.float64), axis=-1)
    return Excess(df, xp.sum(effects**2, axis=(-2, -1)), robust)


def _noise(estimates: Estimates) -> tuple[Array, Array]:
    """s^2 (fits, responses, 1), and what an exact fit adds to every variance.

    After an exact fit, the coefficients that should be 0 and their errors are both rounding errors.
    """
    response, n_obs = estimates.response, estimates.by_response(estimates.design.n_obs)
    noise = response.noise[..., None]
    floor = (EXACT_FIT * (response.ess + response.rss) / n_obs)[..., None]
    return noise, estimates.home.xp.where(noise < floor, floor, 0.0)


def _f_test(
    estimates: Estimates, excess: Excess, constraints: Array, untestable: Array | None
) -> WaldTest:
    """A test is NaN if its constraints involve an `untestable` term (fits, patterns, 1 + p)."""
    xp, df = estimates.home.xp, estimates.by_response(estimates.design.df_test)[..., None]
    valid = (excess.df > 0) & (df > 0)
    if untestable is not None:
        involved = xp.astype(untestable, xp.float64) @ xp.max(xp.abs(constraints), axis=1).T
        valid &= estimates.by_response(involved) == 0
    noise, sum_sq = sum(_noise(estimates)), xp.maximum(excess.classical, 0.0)
    # Each robust statistic is the classical one with another variance in place of s^2.
    variances = [xp.where(sum_sq > 0, sum_sq / xp.abs(one), noise) for one in excess.robust]
    mean_square = xp.where(valid, sum_sq / excess.df, xp.nan)
    statistic = mean_square / estimates.covariance.combine(noise, variances)
    robust = mean_square / reduce(xp.maximum, variances or [noise])
    sum_sq = xp.where(excess.df > 0, sum_sq, xp.nan)
    return WaldTest(*xp.broadcast_arrays(statistic, excess.df, df, sum_sq, robust))
