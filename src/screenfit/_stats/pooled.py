"""The Cochran-Mantel-Haenszel test, for an effect that all strata share.

Statistics that are summed over strata spend degrees of freedom on each one, and so lose power as
the strata multiply. A matched pair even has the same G whichever way it differs. This test adds up
the strata's departures from their expected counts instead, signs and all.
"""

import math
from dataclasses import dataclass

from .._backend import (
    Array,
    any_true,
    chi2_log_tail,
    count_true,
    device_of,
    diagonal,
    inverse_cholesky,
    namespace,
)
from .tables import Tables

# The share of the significance level that this test gets. The rest is for effects that differ.
POOLED_SHARE = 0.9
MAX_LEVELS, MAX_DF = 10, 30
RIDGE, LEAST_VARIANCE = 1e-10, 1e-7  # far above rounding errors, and far below what a stratum adds
FIXED_POINT = 2.0**20  # equal tables must tie, in whatever order their strata are added


@dataclass(frozen=True)
class PooledTest:
    """What the test takes from the strata's margins. Permutations within strata can share it."""

    applies: Array  # (features,): whether the table is small enough
    levels: Array  # (count, features): the levels that occur, and then others
    factor: Array  # (features, cells, cells): makes the departures uncorrelated, with variance 1
    df: Array

    @classmethod
    def of(cls, tables: Tables) -> "PooledTest | None":
        """None if it applies to no feature."""
        device, classes = device_of(tables.cells), tables.class_totals.shape[0]
        if tables.strata == 1 or tables.keys is not None:
            return None
        xp, absent = device.xp, tables.pooled_level_totals == 0
        n_levels = xp.count_nonzero(~absent, axis=0)
        applies = (n_levels > 1) & (n_levels <= min(MAX_LEVELS, 1 + MAX_DF // (classes - 1)))
        applies &= xp.count_nonzero(xp.reshape(tables.df, (tables.strata, -1)), axis=0) > 1
        if not any_true(applies):
            return None
        count = int(xp.max(xp.where(applies, n_levels, 0)))
        levels = xp.argsort(xp.astype(absent, xp.int8), axis=0, stable=True)[:count, :]
        totals = xp.take_along_axis(
            tables.level_totals, xp.tile(levels, (1, tables.strata)), axis=0
        )
        # The last level and class follow from the rest, and so may others.
        covariance = _covariance(tables, xp.astype(totals[:-1, :], xp.float64))
        ridged = covariance + RIDGE * device.eye(covariance.shape[1])
        pivots = diagonal(inverse_cholesky(ridged, diagonal(ridged) > 0)) ** -2
        varies = pivots > LEAST_VARIANCE
        df = count_true(varies)
        return cls(
            applies & (df > 0), levels, inverse_cholesky(covariance, varies), xp.maximum(df, 1.0)
        )

    def take(self, features: Array) -> "PooledTest":
        xp = namespace(features)
        applies, factor, df = (
            xp.take(one, features, axis=0) for one in (self.applies, self.factor, self.df)
        )
        return PooledTest(applies, xp.take(self.levels, features, axis=1), factor, df)

    def log_tail(self, observed: Array, expected: Array, idle: Array, g: Array) -> Array:
        """From cells (levels, classes, labelings, features) that are summed over the strata."""
        xp, (_, classes, count, width) = namespace(observed), observed.shape
        wanted = xp.broadcast_to(
            self.levels[:, None, None, :], (self.levels.shape[0], classes, count, width)
        )
        observed, expected, idle = (
            xp.take_along_axis(one, wanted, axis=0) for one in (observed, expected, idle)
        )
        departure = xp.reshape((observed - expected)[:-1, :-1, ...], (-1, count, width))
        scores = xp.permute_dims(departure, (2, 1, 0)) @ self.factor
        # Strata that say nothing can show that a level is rare, or hide that it is in the others.
        statistic = xp.sum(scores * scores, axis=2).T * xp.minimum(
            _shrinkage(observed, expected, self.df),
            _shrinkage(observed - idle, expected - idle, self.df),
        )
        # One shared effect cannot explain more than a separate effect in each stratum does.
        statistic = xp.minimum(statistic, xp.maximum(xp.sum(g, axis=(0, 1)), 0.0))
        statistic = xp.where(self.applies, xp.round(statistic * FIXED_POINT) / FIXED_POINT, 0.0)
        return chi2_log_tail(statistic, xp.broadcast_to(self.df, statistic.shape))

    def either(self, summed: Array, pooled: Array) -> Array:
        """The log p-value of the two tests together, by Bonferroni's rule with unequal shares."""
        xp = namespace(summed)
        both = xp.minimum(summed - math.log(1 - POOLED_SHARE), pooled - math.log(POOLED_SHARE))
        return xp.where(self.applies, both, summed)


def pooled_cells(tables: Tables) -> tuple[Array, Array, Array, Array]:
    """What the pooled test adds up over strata, as floats (levels, classes, tables).

    These are the cells, what the margins predict, the cells again if their table has only one level
    or one class and so says nothing, and their part of G.
    """
    xp = namespace(tables.cells)
    levels, classes = (
        xp.astype(one, xp.float64) for one in (tables.level_totals, tables.class_totals)
    )
    expected = levels[:, None, :] * classes / xp.maximum(xp.sum(classes, axis=0), 1.0)
    observed = xp.astype(tables.grid(), xp.float64)
    g = 2 * observed * xp.log(xp.maximum(observed, 1.0) / xp.maximum(expected, 1e-30))
    return observed, expected, observed * xp.astype(tables.df == 0, xp.float64), g


def _covariance(tables: Tables, totals: Array) -> Array:
    """(features, cells, cells) of the summed tables, given each stratum's margins."""
    device = device_of(totals)
    xp, every = device.xp, range(totals.shape[0])
    n = xp.astype(xp.maximum(tables.n_obs, 1), xp.float64)
    shares = xp.astype(tables.class_totals[:-1, :], xp.float64) / n
    same = device.eye(shares.shape[0])[:, :, None]
    by_class = shares[:, None, :] * (same - shares) / xp.maximum(n - 1, 1.0)
    blocks = {
        (i, j): tables.total(by_class * (totals[i, :] * (n * float(i == j) - totals[j, :])))
        for i in every
        for j in range(i + 1)
    }
    rows = [xp.concat([blocks[max(i, j), min(i, j)] for j in every], axis=1) for i in every]
    return xp.permute_dims(xp.concat(rows), (2, 0, 1))


def _shrinkage(observed: Array, expected: Array, df: Array) -> Array:
    """What makes a chi-square tail safe on few counts, as a share of the summed table's X2.

    Each count moves towards its expected one, by half a row on 1 df and less on more, and G takes
    X2's place if it is smaller.
    """
    xp = namespace(observed)
    departure, expected = observed - expected, xp.maximum(expected, 1e-9)
    nearer = xp.sign(departure) * xp.maximum(xp.abs(departure) - 0.5 / df**2, 0.0)
    moved = expected + nearer
    g = 2 * xp.sum(moved * xp.log(xp.maximum(moved / expected, 1e-30)) - nearer, axis=(0, 1))
    plain, corrected = (xp.sum(one * one / expected, axis=(0, 1)) for one in (departure, nearer))
    return xp.minimum(g, corrected) / xp.maximum(plain, 1e-9)
