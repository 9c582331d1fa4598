"""Expectations over hypergeometric cells. Thin cells queue up, to be summed side by side."""

import math
from typing import Any

import numpy as np

from ..hypergeometric import GRID, K_LOG_K, SERIES_FROM, SUMMED_COUNTS, moment_series
from . import kernel

TILE = 256

_series = kernel(moment_series, inline="always")


def expected_gains(
    levels: np.ndarray, classes: np.ndarray, repeats: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    def whole(totals: np.ndarray) -> np.ndarray:
        return np.array(
            np.broadcast_to(totals, (len(totals), levels.shape[1])), np.int32, order="C"
        )

    sums = np.zeros(levels.shape)
    operands = whole(levels), whole(classes), whole(repeats), whole(rows[None])[0]
    _expected_gains(*operands, sums.reshape(-1), np.empty((7, 2 * TILE)), np.empty(2 * TILE, int))
    return sums


@kernel
def _expected_gains(
    levels: Any, classes: Any, repeats: Any, rows: Any, sums: Any, queue: Any, places: Any
) -> None:
    width, queued = levels.shape[1], 0
    for first in range(0, width, TILE):
        sizes = rows[first : first + TILE]
        for level in range(len(levels)):
            totals, found = levels[level, first:], sums[level * width + first :]
            for klass in range(len(classes)):
                others, weights, thin = classes[klass, first:], repeats[klass, first:], 0
                for j in range(len(sizes)):
                    a, b, n = float(totals[j]), float(others[j]), float(sizes[j])
                    varies = (a > 0) & (a < n) & (b > 0) & (b < n) & (weights[j] > 0)
                    thick = a * b >= SERIES_FROM * n
                    term = np.rint(_series(a, b, n) * GRID) / GRID * weights[j]
                    found[j] += term if varies & thick else 0.0
                    thin += varies & ~thick
                for j in range(len(sizes) if thin else 0):
                    a, b, n = float(totals[j]), float(others[j]), float(sizes[j])
                    at = np.uintp(queued)
                    queue[0, at], queue[1, at], queue[2, at], queue[3, at] = a, b, n, weights[j]
                    places[at] = level * width + first + j
                    varies = (a > 0) & (a < n) & (b > 0) & (b < n) & (weights[j] > 0)
                    queued += varies & (a * b < SERIES_FROM * n)
                if queued >= TILE:
                    _sum_distributions(queue, places, queued, sums)
                    queued = 0
    _sum_distributions(queue, places, queued, sums)


@kernel
def _sum_distributions(queue: Any, places: Any, size: int, sums: Any) -> None:
    a, b, n, weight, mass, total = queue[0], queue[1], queue[2], queue[4], queue[5], queue[6]
    terms, shifted = 0.0, False
    for j in range(size):
        lowest = max(a[j] + b[j] - n[j], 0.0)
        terms, shifted = max(terms, min(a[j], b[j]) - lowest + 1), shifted | (lowest > 0)
        weight[j], mass[j], total[j] = 1.0, 1.0, K_LOG_K[int(lowest)]
    for step in range(1, min(int(terms), SUMMED_COUNTS)):
        for j in range(size):
            below = max(a[j] + b[j] - n[j], 0.0) + (step - 1)
            rest = n[j] - a[j] - b[j] + 1 + below
            weight[j] *= (a[j] - below) * (b[j] - below) / ((below + 1) * rest)
            mass[j] += weight[j]
        if shifted:
            for j in range(size):
                total[j] += weight[j] * K_LOG_K[np.uint32(max(a[j] + b[j] - n[j], 0.0) + step)]
        else:
            gain = K_LOG_K[step]
            for j in range(size):
                total[j] += weight[j] * gain
    for j in range(size):
        mean = a[j] * b[j] / n[j]
        term = total[j] / mass[j] - mean * math.log(mean)
        sums[np.uintp(places[j])] += np.rint(term * GRID) / GRID * queue[3, j]
