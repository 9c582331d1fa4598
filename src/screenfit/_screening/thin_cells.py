"""The tilted distributions of one cell and of one short column, for the saddlepoint."""

import math
from functools import cache
from itertools import combinations_with_replacement

import numpy as np

from .._backend.ops import special

# Tilt t weights a table by exp(t G / 2). A Poisson cell cannot be tilted by 1 or more.
POISSON_TILTS = 0, 0.01, 0.04, 0.1, 0.18, 0.28, 0.4, 0.53, 0.65, 0.76, 0.85, 0.91, 0.95, 0.975
TILTS = np.array([*POISSON_TILTS, 1.05, 1.15, 1.3, 1.5, 1.8, 2.2])
LOG_MEAN_STEP = 0.01
LOG_MEANS = np.arange(-24, 10, LOG_MEAN_STEP)
MAX_SHORT_TOTAL = 20
MAX_OUTCOMES = 130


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
