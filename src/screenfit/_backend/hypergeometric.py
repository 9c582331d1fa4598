"""E[N ln(N / E N)] for a hypergeometric N: the cell of a table with totals a and b, and n rows."""

from typing import Any

import numpy as np

from .devices import Array, device_of, namespace
from .dispatch import EVERY_AXIS, fusable, fused, is_large
from .ops import any_true, slices, special

SERIES_FROM = 16.0  # the expected count from which the moment series is good to about 1e-5
SUMMED_COUNTS = 52  # below that, larger counts have a probability under 1e-12
GRID = 2.0**32  # terms are rounded to this grid, so that they add up exactly in any order
CELLS_AT_ONCE = 1 << 14
# A thin cell's least count is under its mean.
K_LOG_K = np.arange(SERIES_FROM + SUMMED_COUNTS) * np.log(
    np.arange(SERIES_FROM + SUMMED_COUNTS).clip(1)
)


@fusable(
    "special",
    when=lambda levels, classes, *_: is_large(levels.size * classes.shape[0], 1 << 15),
)
def expected_gains(levels: Array, classes: Array, repeats: Array, rows: Array) -> Array:
    """For each of (levels, tables) totals, the sum of the expectation over its table's classes.

    `classes` are (classes, tables) totals, each of which counts `repeats` times, and `rows` is n.
    All but `levels` may have one entry that stands for every table.
    """
    xp = namespace(levels)
    a, b, weight, n = (xp.astype(one, xp.float64) for one in (levels, classes, repeats, rows))
    b = xp.where(weight > 0, b, 0.0)
    step = max(16 * CELLS_AT_ONCE // (a.shape[1] * b.shape[0]), 1)
    batches = (a[some, None, :] for some in slices(0, a.shape[0], step))
    return xp.concat([xp.sum(_cell_means(batch, b, n) * weight, axis=1) for batch in batches])


def moment_series(a: Any, b: Any, n: Any) -> Any:
    """Taylor's series about the mean, in the central moments m2 to m4 and the leading m5 and m6."""
    u, v = a * (n - a), b * (n - b)
    inverse_mean = n / (a * b)
    m2 = u * (v / (n * n * (n - 1)))
    spread = m2 * inverse_mean
    skew = (n - 2 * a) * ((n - 2 * b) / (n * (n - 2)))  # m3 / m2
    excess = (n * (n + 1) - 6 * (u + v) + 6 * (5 * n - 6) * m2) / ((n - 2) * (n - 3))  # k4 / m2
    second = excess / 12 + spread * (spread - skew) / 2
    return spread * (0.5 + inverse_mean * (spread / 4 - skew / 6 + inverse_mean * second))


@fused(EVERY_AXIS)
def _by_series(a: Array, b: Array, n: Array) -> tuple[Array, Array]:
    """The means by the series, and which cells are too thin for it."""
    varies = ((a > 0) & (a < n)) & ((b > 0) & (b < n))
    means = namespace(a).where(varies, moment_series(a, b, n), 0.0)
    return means, varies & (a * b < SERIES_FROM * n)


def _cell_means(a: Array, b: Array, n: Array) -> Array:
    xp, (means, thin) = namespace(a), _by_series(a, b, n)
    if any_true(thin):
        means[thin] = _direct_sums(*(xp.broadcast_to(one, thin.shape)[thin] for one in (a, b, n)))
    return xp.round(means * GRID) / GRID


def _direct_sums(a: Array, b: Array, n: Array) -> Array:
    """Sum over the hypergeometric distribution, once for each distinct triple."""
    xp = namespace(a)
    if a.shape[0] <= 256:
        return _sum_distribution(a, b, n)
    a, b, n = (xp.astype(one, xp.int64) for one in (a, b, n))
    pairs, pair = xp.unique_inverse(a << 32 | b)
    triples, triple = xp.unique_inverse(xp.astype(pair, xp.int64) << 32 | n)
    pairs, count = xp.take(pairs, triples >> 32), triples.shape[0]
    cells = [xp.astype(one & 0xFFFFFFFF, xp.float64) for one in (pairs >> 32, pairs, triples)]
    batches = slices(0, count, CELLS_AT_ONCE)
    sums = [_sum_distribution(*(one[batch] for one in cells)) for batch in batches]
    return xp.take(xp.concat(sums), triple)


def _sum_distribution(a: Array, b: Array, n: Array) -> Array:
    device = device_of(a)
    xp = device.xp
    lowest, highest = xp.maximum(a + b - n, 0.0), xp.minimum(a, b)
    terms = min(SUMMED_COUNTS, int(xp.max(highest - lowest)) + 1)
    count = lowest + device.arange(terms, dtype=xp.float64)[:, None]
    below = count[:-1, :]
    odds = (a - below) * (b - below) / ((below + 1) * (n - a - b + 1 + below))
    weight = xp.cumulative_prod(odds, axis=0, include_initial=True)  # P(count) / P(lowest)
    gain = xp.take(device.put(K_LOG_K), xp.reshape(xp.astype(count, xp.int64), (-1,)))
    mean = a * b / n
    total = xp.sum(weight * xp.reshape(gain, count.shape), axis=0)
    return total / xp.sum(weight, axis=0) - special("xlogy", mean, mean)
