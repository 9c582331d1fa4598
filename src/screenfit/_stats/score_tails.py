"""Tails of a score S = sum of a_i times noise_i, for independent noise that need not be normal.

When a few rows decide S, its normal tail can be wrong by orders of magnitude. The saddlepoint
approximation uses the whole cumulant function K(t) = ln E exp(t S) instead. It solves K'(t) = s,
and turns the solution into a tail by Barndorff-Nielsen's r* (1986). This is the method of SAIGE
(Zhou et al. 2018) for two classes, and of SPACox (Bi et al. 2020) for any other noise.

Every sum here is scaled to a variance of 1. Terms too small to be listed count as one normal term.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._backend import (
    Array,
    device_of,
    fusable,
    gather,
    is_large,
    namespace,
    put_columns,
    special,
    sum_by,
)

NEGLIGIBLE_CHANGE = 0.03  # in a log p-value: where the saddlepoint would change less, it is skipped
MAX_STEPS = 50
SOLVED = 1e-5  # the squared distance from K'(t) to s, in units of the variance K''(t)
NEGLIGIBLE_EXPONENT = 20.0  # a tail this much smaller in logs adds nothing to the other one
LEAST_NORMAL_VARIANCE = 1e-9

# Half the number of bins for a sum's coefficients, and for the noise. Neither is a round number,
# so that values in simple ratios never lie on the edge of a bin, where rounding would decide.
COEFFICIENT_BINS, NOISE_BINS = 31.3712, 63.3712
HALF_KNOTS, LARGEST_VALUE = (
    64,
    12.0,
)  # the tables' unit is such that no value of the noise is larger


class Sums(NamedTuple):
    """A batch of sums, with the third and fourth cumulants of each."""

    skewness: Array
    kurtosis: Array
    # Gives K, K' and K'' of the sums at some rising positions, from each one's t and the positions.
    cumulants: Callable[[Array, Array], tuple[Array, Array, Array]]


class Saddlepoint(NamedTuple):
    t: Array
    exponent: Array  # t s - K(t), so that exp(-exponent) is Chernoff's bound on the tail
    variance: Array  # K''(t)


def normal_log_tail(z: Array) -> Array:
    """ln P(|S| >= z) for a normal S."""
    return special("log_ndtr", -z) + math.log(2)


def two_sided_log_tail(sums: Sums, z: Array, plain: Array, thinning: Array | None = None) -> Array:
    """ln P(|S| >= z) for each sum, or `plain` where that is close to the normal tail or z is NaN.

    A sum that is scaled by the spread of its own noise has thinner tails. To first order, each one
    falls in logs by `thinning` times t^4.
    """
    xp = namespace(z)
    # These are the leading terms of the change, by Edgeworth's and Cramer's expansions.
    change = (sums.skewness * z**3 / 6) ** 2 / 2 + xp.abs(sums.kurtosis) * z * z * (z * z - 2) / 24
    (which,) = xp.nonzero(change > NEGLIGIBLE_CHANGE)
    if not which.shape[0]:
        return plain
    longer = xp.copysign(xp.take(z, which), xp.take(sums.skewness, which))
    first = solve_saddlepoint(sums, longer, which)
    second = solve_saddlepoint(sums, -longer, which, first.exponent + NEGLIGIBLE_EXPONENT)
    tails = [_log_tail(first), _log_tail(second)]
    for at, point in enumerate(() if thinning is None else (first, second)):
        tails[at] -= xp.take(thinning, which) * xp.minimum(xp.abs(point.t), xp.abs(longer)) ** 4
    found = put_columns(xp.full_like(z, xp.nan), which, xp.minimum(xp.logaddexp(*tails), 0.0))
    return xp.where(xp.isnan(found), plain, found)


def _log_tail(point: Saddlepoint) -> Array:
    """By r*. That fails at the edge of the support, where Chernoff's bound takes over."""
    xp = namespace(point.t)
    w = xp.sqrt(2 * xp.maximum(point.exponent, 1e-12))
    r_star = w + xp.log(xp.abs(point.t) * xp.sqrt(point.variance) / w) / w
    return xp.minimum(special("log_ndtr", -r_star), -point.exponent)


def solve_saddlepoint(
    sums: Sums, target: Array, which: Array, enough: Array | None = None
) -> Saddlepoint:
    """Solve K'(t) = target for the sums `which`, or stop once the exponent passes `enough`.

    Newton's method is applied to ln |K'|, which is nearly straight when one large term dominates.
    A step that leaves the interval known to hold the solution is replaced by its midpoint.
    """
    device = device_of(target)
    xp = device.xp
    sign, goal = xp.copysign(xp.ones_like(target), target), xp.maximum(xp.abs(target), 1e-9)
    # The first guess is exact for a Poisson variable of the same skewness.
    bend = xp.maximum(xp.take(sums.skewness, which) * target, -0.7)
    size = goal * xp.where(xp.abs(bend) > 1e-6, xp.log1p(bend) / bend, 1.0)
    low, high = xp.zeros_like(goal), xp.full_like(goal, xp.inf)
    enough = high if enough is None else enough
    found, active = [xp.zeros_like(goal) for _ in Saddlepoint._fields], device.arange(goal.shape[0])
    for _ in range(MAX_STEPS):
        value, mean, variance = sums.cumulants(sign * size, xp.take(which, active))
        short, exponent = goal - sign * mean, size * goal - value
        solved = short * short <= SOLVED * variance
        last = xp.where(solved, short / variance, 0.0)
        best = sign * (size + last), exponent + short * last / 2, variance
        found = [put_columns(whole, active, new) for whole, new in zip(found, best, strict=True)]

        low, high = xp.where(short > 0, size, low), xp.where(short > 0, high, size)
        step = xp.log(goal / (sign * mean)) * (sign * mean) / variance
        step = xp.where(short > 0, xp.minimum(xp.maximum(step, short / variance), 9 * size), step)
        inside = (size + step > low) & (size + step < high)
        size = xp.where(inside, size + step, xp.minimum((low + high) / 2, 2 * size))
        (going,) = xp.nonzero(~solved & (exponent < enough))
        if not going.shape[0]:
            break
        state = (active, sign, goal, size, low, high, enough)
        active, sign, goal, size, low, high, enough = (xp.take(one, going) for one in state)
    return Saddlepoint(*found)


def bernoulli_sums(terms: Array, means: Array, normal: Array, counts: Array | None = None) -> Sums:
    """Sums of a_i (y_i - mean_i), where y_i is 1 with probability mean_i and otherwise 0.

    `terms` (sums, rows) holds the a_i, and one row of `means` may stand for all. Each sum also has
    a `normal` term of some variance. `counts` says how often each row counts, if not once.
    """
    xp, counted = namespace(terms), terms if counts is None else terms * counts
    at_zero, normal = xp.vecdot(counted, means), xp.maximum(normal, LEAST_NORMAL_VARIANCE)

    def cumulants(t: Array, which: Array) -> tuple[Array, Array, Array]:
        def own(array: Array) -> Array:
            return array if array.shape[0] in (1, t.shape[0]) else xp.take(array, which, axis=0)

        a, mean, weighted = own(terms), own(means), own(counted)
        tilted = xp.exp(xp.minimum(a * t[:, None], 600.0))
        tilted *= mean
        generating = tilted + (1 - mean)
        tilted /= generating
        logs = xp.log(generating) if counts is None else xp.log(generating) * own(counts)
        return (
            xp.sum(logs, axis=1) + t * (own(normal) * t / 2 - own(at_zero)),
            xp.vecdot(weighted, tilted) - own(at_zero) + own(normal) * t,
            xp.vecdot(weighted * a, tilted * (1 - tilted)) + own(normal),
        )

    cubes, variances = counted * terms * terms, means * (1 - means)
    skewness = xp.vecdot(cubes, variances * (1 - 2 * means))
    return Sums(skewness, xp.vecdot(cubes * terms, variances * (1 - 6 * variances)), cumulants)


class Bins(NamedTuple):
    """The values of each row of a matrix, as the count and the mean of each of some bins."""

    counts: Array  # (rows, bins); zeros are not counted
    means: Array

    def power_sum(self, power: int) -> Array:
        terms = self.counts
        for _ in range(power):
            terms = terms * self.means
        return namespace(terms).sum(terms, axis=1)


def bin_rows(values: Array, half: float = COEFFICIENT_BINS) -> Bins:
    """About 2 x `half` equal bins for each row, which reach its largest size on both sides of 0."""
    counts, totals = bin_totals(values, half)
    return Bins(counts, totals / namespace(counts).maximum(counts, 1.0))


@fusable("scan", when=lambda values, _: is_large(values.size))
def bin_totals(values: Array, half: float) -> tuple[Array, Array]:
    """The number and the sum of the values other than 0 in each bin, for `bin_rows`."""
    device, middle = device_of(values), math.ceil(half)
    xp, (rows, bins) = device.xp, (values.shape[0], 2 * middle + 1)
    largest = xp.maximum(xp.max(xp.abs(values), axis=1, keepdims=True), 1e-300)
    index = xp.astype(values * (half / largest) + (middle + 0.5), xp.int64)
    index = xp.reshape(index + bins * device.arange(rows)[:, None], (-1,))
    counts, totals = (
        xp.reshape(sum_by(index, rows * bins, xp.reshape(one, (-1,))), (rows, bins))
        for one in (xp.astype(values != 0, xp.float64), values)
    )
    return counts, totals


class NoiseTables(NamedTuple):
    """The cumulant function of a random draw from each of some sets of values."""

    unit: Array  # (sets,): in which the values are tabulated
    skewness: Array
    kurtosis: Array
    derivatives: Array  # (sets, knots, 4): the function and its first three derivatives

    @classmethod
    def of(cls, values: Array, count: int) -> "NoiseTables":
        """Each row has `count` values of mean 0 and variance 1, and is padded with zeros."""
        device, bins = device_of(values), bin_rows(values, NOISE_BINS)
        xp = device.xp
        unit = xp.max(xp.abs(values), axis=1) / LARGEST_VALUE
        zeros = count - xp.sum(bins.counts, axis=1, keepdims=True)
        shares = xp.concat([bins.counts, zeros], axis=1) / count
        means = xp.concat([bins.means, 0 * zeros], axis=1) / unit[:, None]
        within = xp.maximum(1 - bins.power_sum(2) / count, 0.0)[:, None] / unit[:, None] ** 2

        knots = device.put(KNOTS)
        ends = xp.max(means, axis=1, keepdims=True), xp.min(means, axis=1, keepdims=True)
        highest = knots * xp.where(knots > 0, *ends)
        tilts = xp.exp(xp.maximum(knots[:, None] * means[:, None, :] - highest[:, :, None], -600.0))
        moments = tilts @ xp.stack([shares * means**power for power in range(4)], axis=2)
        total = moments[:, :, 0]
        first, second, third = (moments[:, :, power] / total for power in (1, 2, 3))
        derivatives = [
            xp.log(total) + highest + within * knots * knots / 2,
            first + within * knots,
            xp.maximum(second - first * first, 0.0) + within,
            xp.where(
                xp.abs(knots) < float(KNOTS[-1]), third - first * (3 * second - 2 * first**2), 0.0
            ),
        ]
        kurtosis = bins.power_sum(4) / count - 3 * (bins.power_sum(2) / count) ** 2
        return cls(unit, bins.power_sum(3) / count, kurtosis, xp.stack(derivatives, axis=2))


# The knots crowd near 0, where a cumulant function bends most.
_STEPS = np.arange(-HALF_KNOTS, HALF_KNOTS + 1) / (HALF_KNOTS + 0.5)
KNOTS = _STEPS / (1 - np.abs(_STEPS))


def resampled_sums(bins: Bins, noise: NoiseTables, sets: Array) -> Sums:
    """A sum for each row of binned coefficients, whose noise is drawn from one of the `sets`."""
    device, count = device_of(sets), len(KNOTS)
    xp, knots = device.xp, device.put(KNOTS)
    squares, cubes, fourths = map(bins.power_sum, (2, 3, 4))
    # The normal term stands for the rows that are not listed, and the differences within bins.
    normal = xp.maximum(1 - squares, LEAST_NORMAL_VARIANCE)

    def cumulants(t: Array, which: Array) -> tuple[Array, Array, Array]:
        """By Taylor's series from the knot that is nearest to each bin's tilt."""
        rest, table, counts, means = (xp.take(one, which, axis=0) for one in (normal, sets, *bins))
        means *= xp.take(noise.unit, table)[:, None]
        tilt = means * t[:, None]
        place = (tilt / (xp.abs(tilt) + 1) + 1) * (count / 2)
        knot = xp.astype(xp.where(place < count, place, count - 1.0), xp.int64)
        step, cells = tilt - gather(knots, knot), xp.reshape(knot + count * table[:, None], (-1,))
        found = xp.take(xp.reshape(noise.derivatives, (-1, 4)), cells, axis=0)
        value, first, second, third = (xp.reshape(found[:, at], tilt.shape) for at in range(4))
        value = value + step * (first + step * (second / 2 + step * third / 6))
        return (
            xp.vecdot(counts, value) + rest * t * t / 2,
            xp.vecdot(counts * means, first + step * (second + step * third / 2)) + rest * t,
            xp.vecdot(counts * means * means, xp.maximum(second + step * third, 0.0)) + rest,
        )

    skewness, kurtosis = xp.take(noise.skewness, sets), xp.take(noise.kurtosis, sets)
    return Sums(cubes * skewness, fourths * kurtosis, cumulants)
