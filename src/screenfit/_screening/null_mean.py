"""E0[G]: the mean of G over the tables with given margins, when there is no association.

Each cell N is then hypergeometric, so E0[G] = 2 sum E[N ln(N / E N)] splits into terms that each
depend on one level total, one class total and n.
"""

from .._backend.devices import Array, device_of, namespace
from .._backend.ops import put_columns, special, sum_by
from .._input.ordered import gather
from .tables import Tables, count_runs

SERIES_FROM = 16.0  # the expected count from which the moment series is good to about 1e-5
SUMMED_COUNTS = 56  # below that, larger counts have a probability under 1e-13
GRID = 2.0**32  # terms are rounded to this grid, so that they add up exactly in any order
CELLS_AT_ONCE = 1 << 14
MAX_PLAIN_CELLS = 256


def null_mean_g(tables: Tables) -> Array:
    xp = namespace(tables.cells)
    levels, classes = tables.level_totals, tables.class_totals
    level_repeats = class_repeats = None
    if levels.shape[0] * classes.shape[0] > MAX_PLAIN_CELLS:
        # Totals that add up to n take at most sqrt(2 n) distinct values.
        levels, level_repeats = count_runs(levels)
        classes, class_repeats = count_runs(classes)

    if classes.shape[1] == 1:  # then a level's terms depend on its total alone
        device, size = device_of(levels), int(xp.max(levels)) + 1
        (totals,) = xp.nonzero(sum_by(xp.reshape(levels, (-1,)), size))
        terms = _weighted_sum(_cell_means(totals, classes, tables.n_obs), class_repeats)
        by_level = gather(put_columns(device.zeros(size, xp.float64), totals, terms), levels)
    else:
        by_level = xp.stack(
            [
                _weighted_sum(_cell_means(levels[at, :], classes, tables.n_obs), class_repeats)
                for at in range(levels.shape[0])
            ]
        )
    return 2 * _weighted_sum(by_level, level_repeats)


def _weighted_sum(terms: Array, repeats: Array | None) -> Array:
    xp = namespace(terms)
    return xp.sum(terms if repeats is None else terms * xp.astype(repeats, xp.float64), axis=0)


def _cell_means(level: Array, klass: Array, rows: Array) -> Array:
    """E[N ln(N / E N)] for totals that broadcast together."""
    xp = namespace(level)
    a, b, n = (xp.astype(one, xp.float64) for one in (level, klass, rows))
    varies = ((a > 0) & (a < n)) & ((b > 0) & (b < n))
    means = xp.where(varies, _moment_series(a, b, n), 0.0)
    thin = varies & (a * b < SERIES_FROM * n)
    if xp.any(thin):
        a, b, n = (xp.broadcast_to(one, thin.shape)[thin] for one in (level, klass, rows))
        means[thin] = _direct_sums(*(xp.astype(one, xp.int64) for one in (a, b, n)))
    return xp.round(means * GRID) / GRID


def _moment_series(a: Array, b: Array, n: Array) -> Array:
    """Taylor's series about the mean, in the central moments m2 to m4 and the leading m5 and m6."""
    u, v = a * (n - a), b * (n - b)
    inverse_mean = n / (a * b)
    m2 = u * (v / (n * n * (n - 1)))
    spread = m2 * inverse_mean
    skew = (n - 2 * a) * ((n - 2 * b) / (n * (n - 2)))  # m3 / m2
    excess = (n * (n + 1) - 6 * (u + v) + 6 * (5 * n - 6) * m2) / ((n - 2) * (n - 3))  # k4 / m2
    second = excess / 12 + spread * (spread - skew) / 2
    return spread * (0.5 + inverse_mean * (spread / 4 - skew / 6 + inverse_mean * second))


def _direct_sums(a: Array, b: Array, n: Array) -> Array:
    """Sum over the hypergeometric distribution, once for each distinct triple."""
    xp = namespace(a)
    if a.shape[0] <= 512:
        return _sum_distribution(a, b, n)
    pairs, pair = xp.unique_inverse(a << 32 | b)
    triples, triple = xp.unique_inverse(xp.astype(pair, xp.int64) << 32 | n)
    pairs = xp.take(pairs, triples >> 32)
    a, b, n = pairs >> 32, pairs & 0xFFFFFFFF, triples & 0xFFFFFFFF
    runs = [
        slice(at, min(at + CELLS_AT_ONCE, a.shape[0])) for at in range(0, a.shape[0], CELLS_AT_ONCE)
    ]
    return xp.take(xp.concat([_sum_distribution(a[at], b[at], n[at]) for at in runs]), triple)


def _sum_distribution(a: Array, b: Array, n: Array) -> Array:
    device = device_of(a)
    xp = device.xp
    a, b, n = (xp.astype(one, xp.float64) for one in (a, b, n))
    lowest, highest = xp.maximum(a + b - n, 0.0), xp.minimum(a, b)
    terms = min(SUMMED_COUNTS, int(xp.max(highest - lowest)) + 1)
    count = lowest + device.arange(terms, dtype=xp.float64)[:, None]
    below = count[:-1, :]
    odds = (
        xp.maximum(a - below, 0.0)
        * xp.maximum(b - below, 0.0)
        / ((below + 1) * (n - a - b + below + 1))
    )
    weight = xp.cumulative_prod(odds, axis=0, include_initial=True)  # P(count) / P(lowest)
    gain = special("xlogy", count, count * (n / (a * b)))
    return xp.sum(weight * gain, axis=0) / xp.sum(weight, axis=0)
