"""A saddlepoint approximation to the null of G under fixed margins.

Tilted by exp(t G / 2), a table's columns are independent but for the row totals. So the cumulant
function K(t) of G / 2 is a sum over columns, and a normal density conditions it on the row totals,
at the row parameters that restore them. Short columns are summed exactly. Long ones are Poisson
cells, conditioned on their total in the same way. Barndorff-Nielsen's r* turns K into a tail.
"""

import math
from functools import cache
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from ..._backend import special
from .margins import Null

# Tilt t weights a table by exp(t G / 2). A Poisson cell cannot be tilted by 1 or more.
POISSON_TILTS = 0, 0.01, 0.04, 0.1, 0.18, 0.28, 0.4, 0.53, 0.65, 0.76, 0.85, 0.91, 0.95, 0.975
TILTS = np.array([*POISSON_TILTS, 1.05, 1.15, 1.3, 1.5, 1.8, 2.2])
LOG_MEAN_STEP = 0.01
LOG_MEANS = np.arange(-24, 10, LOG_MEAN_STEP)
MAX_SHORT_TOTAL = 20
MAX_OUTCOMES = 130

MAX_ROWS = 64
MAX_STEPS = 30
CONVERGED = 1e-6  # Newton's decrement
NORMAL_COUNT = 5  # a lone long column is taken as normal if its cells expect this much
PIECES = 3  # straight pieces between one tilt's G and the next

# Guards against discreteness, set so that `benchmarks.thin_tables --random` finds them enough.
MIN_SHIFT = 0.25
SPARSE_COUNT = 0.8
NEARLY_EQUAL = 1.15
TINY_COLUMN = 3
FEW_OUTSIDE = 3
TINY_TABLE = 30
FEW_IN_SMALL_ROWS = 8
FEW_SHARING_COLUMNS = 11


def longest_short_column(n_rows: int) -> int:
    """The largest column total whose outcomes are few enough to list."""
    totals = range(MAX_SHORT_TOTAL + 1)
    return max(total for total in totals if math.comb(total + n_rows - 1, total) <= MAX_OUTCOMES)


@cache
def column_outcomes(n_rows: int, total: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each way to fill a column: its counts k, sum k ln(k / total), and ln of its multiplicity."""
    ways = combinations_with_replacement(range(n_rows), total)
    counts = np.array([np.bincount(way, minlength=n_rows) for way in ways], float)
    log_ways = math.lgamma(total + 1) - special("gammaln", counts + 1).sum(axis=1)
    return counts, special("xlogy", counts, counts / total).sum(axis=1), log_ways


def cell_terms(tilt: np.ndarray, log_mean: np.ndarray, normal: np.ndarray) -> list[np.ndarray]:
    """rho, d rho / dm and variance / m, for a Poisson cell tilted by `TILTS[tilt]` to mean m.

    The Legendre transform of the cell's cumulant function is (1 - t)(m ln m - m) - rho. Where
    `normal`, the terms are their limits for large m, which go on past t = 1.
    """
    position = (np.clip(log_mean, LOG_MEANS[0], LOG_MEANS[-3]) - LOG_MEANS[0]) / LOG_MEAN_STEP
    position = np.where(normal, LOG_MEANS.size - 2, position)
    below = position.astype(np.int64)
    position -= below
    below += tilt * LOG_MEANS.size
    terms = []
    for table in _cell_tables():
        low = table.take(below)
        terms.append(low + position * (table.take(below + 1) - low))
    return terms


@cache
def _cell_tables() -> np.ndarray:
    tables = np.zeros((3, TILTS.size, LOG_MEANS.size))
    tables[0] = -np.log(np.abs(1 - TILTS))[:, None] / 2
    tables[2] = 1 / (1 - TILTS)[:, None]
    k = np.arange(600.0)
    k_log_k, log_factorial = special("xlogy", k, k) - k, special("gammaln", k + 1)
    target = np.concat([np.linspace(-26, -5, 80, endpoint=False), np.linspace(-5, 4.4, 200)])
    for index, t in enumerate(POISSON_TILTS):
        theta = target - t * np.log(
            np.exp(target) + math.exp(-1)
        )  # the log mean comes out near target
        log_weight = theta[:, None] * k + (t * k_log_k - log_factorial)
        top = log_weight.max(axis=1)
        weight = np.exp(np.maximum(log_weight - top[:, None], -200))
        total, first, second = np.einsum("mk,pk->pm", weight, k ** np.arange(3)[:, None])
        mean = first / total
        log_mean = np.log(mean)
        rho = top + np.log(total) - theta * mean + (1 - t) * mean * (log_mean - 1)
        terms = rho, (1 - t) * log_mean - theta, second / first - mean
        # Past the largest mean summed, each term closes on its limit as a power of the mean.
        fade = np.exp(np.minimum(log_mean[-1] - LOG_MEANS[:-2], 0))
        for table, term, power in zip(tables[:, index, :-2], terms, (1, 2, 2), strict=True):
            table += (np.interp(LOG_MEANS[:-2], log_mean, term) - table) * fade**power
    return tables.reshape(3, -1)


class Problems(NamedTuple):
    """Pairs of a margin and a tilt, along the last axis. Equal columns make one entry."""

    margin: np.ndarray
    tilt: np.ndarray  # index into TILTS
    normal: np.ndarray
    rows: np.ndarray  # (rows, problems) totals
    log_share: np.ndarray
    alpha: np.ndarray  # (rows, problems) parameters
    short_count: np.ndarray  # (short totals, problems)
    long_count: np.ndarray  # (long totals, problems)
    long_total: np.ndarray
    mean: np.ndarray  # (rows, long totals, problems) tilted cell means


class TiltedSums(NamedTuple):
    """What columns add to K, to the tilted row totals and to their covariance."""

    value: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray


def saddlepoint_nulls(rows: np.ndarray, columns: np.ndarray) -> list[Null | None]:
    """The null of each margin, or None. Totals are sorted, and `columns` may start with zeros."""
    g, z, t = _knots(cumulants(rows, columns), _too_coarse(rows, columns))
    means = g[:, 0].tolist()
    # Atoms lie further apart near the top of G's range, which only tilts past 1 reach.
    g += _continuity_correction(rows, columns)[:, None] * np.maximum(t, 1)
    # r* is nearly straight in sqrt(G), whatever the degrees of freedom.
    edge, log_tail = _subdivide(np.sqrt(g)) ** 2, special("log_ndtr", -_subdivide(z))
    nulls = np.zeros((len(rows), 3, edge.shape[1] + 1))
    nulls[:, 0, 1:], nulls[:, 1, 1:], nulls[:, 1, 0] = edge, log_tail, log_tail[:, 0]
    nulls[:, 2, 1:-1] = np.diff(log_tail) / np.maximum(np.diff(edge), 1e-9)
    nulls[:, 2, -1] = -t[:, -1] / 2  # Chernoff's bound goes on at the last tilt's rate
    return [
        Null(nulls[at], mean, False) if t[at, -1] > 0 else None for at, mean in enumerate(means)
    ]


def cumulants(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """K(t) = ln E0[exp(t G / 2)] as (margins, TILTS); NaN where there is no saddlepoint."""
    p, short_totals = _problems(rows, columns)
    k = np.full((len(rows), TILTS.size), np.nan)
    for iteration in range(MAX_STEPS):
        sums, shift, variance = _long_columns(p)
        for total, count in zip(short_totals, p.short_count, strict=True):
            having = np.flatnonzero(count)
            for whole, part in zip(sums, _short_column(p, having, total), strict=True):
                whole[..., having] += count[having] * part
        value, mean, covariance = sums

        # The last row's total follows from the others, so its parameter stays put.
        covariance = covariance[:-1, :-1].T + 1e-12 * np.eye(len(mean) - 1)
        shortfall = p.rows - mean
        step = np.zeros_like(shortfall)
        step[:-1] = np.linalg.solve(covariance, shortfall[:-1].T[..., None])[..., 0].T
        gain = _add(step * shortfall)
        decrement = np.abs(gain) + _add(p.long_count * np.abs(_add(variance * shift * shift)))
        done, going = decrement < CONVERGED, np.flatnonzero(decrement >= CONVERGED)
        value -= _add(p.alpha * p.rows) + gain / 2
        log_det = _log_det(covariance[done], (p.normal & (TILTS[p.tilt] > 1))[done])
        k[p.margin[done], p.tilt[done]] = value[done] - log_det / 2
        if not going.size:
            break

        # Ever shorter steps stop Newton from cycling between the modes of a steeply tilted column.
        step /= np.maximum(1, np.abs(step).max(axis=0) * (1 + iteration / 4))
        shift += step[:, None] - _add(variance * step[:, None]) / _add(variance)
        mean = p.mean * np.exp(np.clip(variance / p.mean * shift, -2, 2))
        p = p._replace(alpha=p.alpha + step, mean=mean)
        p = Problems(*(field.take(going, axis=-1) for field in p))
    return k - k[:, :1]


def _problems(rows: np.ndarray, columns: np.ndarray) -> tuple[Problems, list[int]]:
    long = columns > longest_short_column(rows.shape[1])
    short_totals = np.unique(columns[~long & (columns > 0)])
    short_count = (columns == short_totals[:, None, None]).sum(axis=2)

    place = (long & (np.diff(columns, axis=1, prepend=0) > 0)).cumsum(axis=1) - 1
    entry = place[long], np.nonzero(long)[0]
    long_total = np.ones((place.max() + 1, len(rows)))
    long_count = np.zeros_like(long_total)
    long_total[entry] = columns[long]
    np.add.at(long_count, entry, 1)

    # A lone long column is fixed by the short ones, so like them it bears tilts past 1.
    share = rows.T / rows.sum(axis=1)
    n_long = long.sum(axis=1)
    normal = (n_long == 1) & (share[0] * columns[:, -1] >= NORMAL_COUNT)
    margin, tilt = np.nonzero((TILTS < 1) | (normal | (n_long == 0))[:, None])
    normal, rows, share, short_count, long_count, long_total = (
        one.take(margin, axis=-1)
        for one in (normal, rows.T, share, short_count, long_count, long_total)
    )
    log_share = np.log(share)
    # Tilting favours a lone observation in a cell that expects m by m^-t, which alpha must undo.
    expected = share * ((columns * columns).sum(axis=1) / columns.sum(axis=1)).take(margin)
    alpha = np.minimum(
        np.maximum(TILTS[tilt] - 1, 0) * log_share, TILTS[tilt] * np.log(np.minimum(expected, 1))
    )
    alpha *= ~normal
    columns_of = short_count, long_count, long_total, share[:, None] * long_total
    return Problems(
        margin, tilt, normal, rows, log_share, alpha, *columns_of
    ), short_totals.tolist()


def _short_column(p: Problems, having: np.ndarray, total: int) -> TiltedSums:
    counts, log_likelihood, log_ways = column_outcomes(len(p.rows), total)
    t = TILTS[p.tilt[having]]
    parameters = np.ascontiguousarray((p.alpha[:, having] + (1 - t) * p.log_share[:, having]).T)
    # einsum, unlike BLAS, rounds alike whatever else is in the batch.
    log_weight = np.einsum("pr,qr->pq", parameters, counts)
    log_weight += t[:, None] * log_likelihood + log_ways
    top = log_weight.max(axis=1)
    weight = np.exp(log_weight - top[:, None])
    mass = weight.sum(axis=1)
    square = np.einsum("pq,qrs->prs", weight, counts[:, :, None] * counts[:, None]).T / mass
    mean = _add(square) / total
    return TiltedSums(top + np.log(mass), mean, square - mean[:, None] * mean)


def _long_columns(p: Problems) -> tuple[TiltedSums, np.ndarray, np.ndarray]:
    """The sums, the shift of each cell's parameter that fits its column total, and its variance."""
    log_mean, spread = np.log(p.mean), 1 - TILTS[p.tilt]
    rho, rho_slope, dispersion = cell_terms(p.tilt, log_mean, p.normal)
    variance = dispersion * p.mean
    column_variance, shortfall = _add(variance), p.long_total - _add(p.mean)
    pull = p.alpha[:, None] - spread * (log_mean - np.log(p.long_total) - p.log_share[:, None])
    shift = pull + rho_slope
    beta = (shortfall - _add(variance * shift)) / column_variance
    shift += beta
    move = variance * shift

    value = _add(p.mean * pull + rho + move * shift / 2) - (beta + spread) * shortfall
    value -= np.log(np.abs(column_variance) / p.long_total) / 2
    covariance = np.zeros((len(p.rows), *p.rows.shape))
    for cells, scale in zip(variance.swapaxes(0, 1), p.long_count / column_variance, strict=True):
        covariance -= cells[:, None] * (cells * scale)
    # A column's total is fixed, so each row of its covariance sums to 0.
    diagonal = np.arange(len(p.rows))
    covariance[diagonal, diagonal] = 0
    covariance[diagonal, diagonal] = -_add(covariance)
    mean = _add((p.long_count * (p.mean + move)).swapaxes(0, 1))
    return TiltedSums(_add(p.long_count * value), mean, covariance), shift, variance


def _add(terms: np.ndarray) -> np.ndarray:
    """The sum along the first axis, in order, so that the batch cannot change its rounding."""
    if terms.size > len(terms) or not terms.size:
        return np.add.reduce(np.ascontiguousarray(terms))
    return terms.cumsum(axis=0)[-1]  # along a contiguous axis, NumPy would add in pairs


def _log_det(covariance: np.ndarray, flipped: np.ndarray) -> np.ndarray:
    """A normal column tilted past 1 has a negative variance, which must outweigh all the rest."""
    log_det = np.linalg.slogdet(covariance)[1]
    if flipped.any():
        log_det[flipped] = np.log(-np.linalg.eigvalsh(covariance[flipped])).sum(axis=1)
    return log_det


def _knots(k: np.ndarray, coarse: np.ndarray) -> list[np.ndarray]:
    """G, r* and t at the mean and at each tilt. A bad knot repeats the one before it."""
    chord = np.diff(k) / np.diff(TILTS)
    second = 2 * np.diff(chord) / (TILTS[2:] - TILTS[:-2])
    first = chord[:, :-1] + second * np.diff(TILTS)[:-1] / 2
    t = TILTS[1:-1]
    w = np.sqrt(2 * (t * first - k[:, 1:-1]))
    z = w + np.log(t * np.sqrt(second) / w) / w
    z[coarse] = -special("ndtri", np.exp(-np.minimum(w[coarse] ** 2 / 2, 700)))  # Chernoff's bound
    slope = chord[:, :1] - second[:, :1] * TILTS[1] / 2  # K'(0)
    mean = 2 * np.fmax(slope, 0.1)
    g = mean + 2 * (first - slope)
    # r* is singular at the mean, and nothing is trusted beyond the first tilt that fails.
    central = np.isfinite(second) & ~np.logical_or.accumulate(w > 0.5, axis=1)
    good = np.logical_and.accumulate(central | np.isfinite(z), axis=1) & ~central & (z > 0)
    zero = np.zeros((len(k), 1))
    return [
        np.maximum.accumulate(np.concat([start, np.where(good, one, 0)], axis=1), axis=1)
        for start, one in ((mean, g), (zero, z), (zero, t))
    ]


def _too_coarse(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Whether so few observations move G that its tilted distribution is far from normal."""
    sharing = np.maximum(columns[:, :-1] - 1, 0).sum(axis=1)
    return (rows[:, :-1].sum(axis=1) <= FEW_IN_SMALL_ROWS) | (sharing <= FEW_SHARING_COLUMNS)


def _continuity_correction(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Half the step that G moves in: a smooth tail shifted so far covers the atoms."""
    n, row, column = rows.sum(axis=1).astype(float), rows[:, -1], columns[:, -1]
    next_row, next_column = rows[:, -2], columns[:, -2]
    # A dominant row hardly moves G, and across nearly equal columns nor does an observation alone.
    even = column * np.count_nonzero(columns, axis=1) < NEARLY_EQUAL * n
    fullest = np.where(even, next_row, row) / n * column
    steps = [
        # Few cells hold two observations, and G counts those that do.
        (4 * np.log(2), (fullest < SPARSE_COUNT) | (column <= TINY_COLUMN)),
        # Beside one long column, G counts the tiny columns' observations in rare rows.
        (
            2 * np.log(np.minimum(row / rows[:, 0], column / next_column)),
            next_column <= TINY_COLUMN,
        ),
        # Beside one long row, it counts the tiny rows' observations outside a dominant column.
        (2 * np.log(np.minimum(row / next_row, column / next_column)), next_row <= TINY_COLUMN),
        # G counts the few observations outside both the largest row and the largest column.
        (2 * np.log(n / next_row / next_column), (n - row) * (n - column) / n < FEW_OUTSIDE),
    ]
    step = np.max([np.where(applies, size, 0) for size, applies in steps], axis=0)
    return np.maximum(step / 2, MIN_SHIFT) + np.log(2) * (n <= TINY_TABLE)


def _subdivide(knots: np.ndarray) -> np.ndarray:
    inner = knots[:, :-1, None] + np.diff(knots)[..., None] * (np.arange(PIECES) / PIECES)
    return np.concat([inner.reshape(len(knots), -1), knots[:, -1:]], axis=1)
