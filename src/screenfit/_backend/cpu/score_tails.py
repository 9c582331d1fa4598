"""The two loops of a saddlepoint tail with resampled noise: binning, and reading the tables."""

import math

import numpy as np

from . import kernel, summing_kernel


def bin_totals(values: np.ndarray, half: float) -> tuple[np.ndarray, np.ndarray]:
    counts, totals = np.zeros((2, len(values), 2 * math.ceil(half) + 1))
    largest = np.maximum(np.maximum(values.max(axis=1), -values.min(axis=1)), 1e-300)
    _bin(np.ascontiguousarray(values), half / largest, counts, totals)
    return counts, totals


@kernel
def _bin(values: np.ndarray, scales: np.ndarray, counts: np.ndarray, totals: np.ndarray) -> None:
    middle = counts.shape[1] / 2
    for row in range(len(values)):
        scale = scales[row]
        for value in values[row]:
            place = value * scale + middle
            if place >= 0:  # which NaN is not
                counts[row, np.uintp(place)] += value != 0
                totals[row, np.uintp(place)] += value


def tabulated_cumulants(
    t: np.ndarray,
    counts: np.ndarray,
    means: np.ndarray,
    rows: np.ndarray,
    derivatives: np.ndarray,
    sets: np.ndarray,
    knots: np.ndarray,
    scale: float,
) -> tuple[np.ndarray, ...]:
    found = np.zeros((3, len(t)))
    _cumulants(t, (counts, means), rows, derivatives, sets, knots, scale, found)
    return tuple(found)


@summing_kernel
def _cumulants(
    t: np.ndarray,
    bins: tuple[np.ndarray, np.ndarray],
    rows: np.ndarray,
    derivatives: np.ndarray,
    sets: np.ndarray,
    knots: np.ndarray,
    scale: float,
    found: np.ndarray,
) -> None:
    for at in range(len(t)):
        counts, means, table = bins[0][rows[at]], bins[1][rows[at]], derivatives[sets[at]]
        value = mean = variance = 0.0
        for one in range(len(counts)):
            if counts[one]:
                tilt = means[one] * t[at]
                place = (tilt / (abs(tilt) + scale) + 1) * (len(knots) / 2)
                knot = np.uintp(place if place < len(knots) else len(knots) - 1)
                step, first, second = tilt - knots[knot], table[knot, 1], table[knot, 2]
                bend, weight = step * table[knot, 3], counts[one] * means[one]
                rise = step * (first + step * (second / 2 + bend * (1 / 6)))
                value += counts[one] * (table[knot, 0] + rise)
                mean += weight * (first + step * (second + bend / 2))
                variance += weight * means[one] * max(second + bend, 0.0)
        found[0, at], found[1, at], found[2, at] = value, mean, variance
