"""The t tail that `_backend/tails.py` describes, and expectations over hypergeometric cells.

NumPy's vector code takes the tail's logs. Thin cells queue up, to be summed side by side.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import erfcx

from ..hypergeometric import GRID, K_LOG_K, SERIES_FROM, SUMMED_COUNTS, moment_series
from ..tails import LEAST_SHAPE, sinh_series
from . import kernel

CHUNK = 1 << 14
SERIES = sinh_series()
# (1 + 2 z) erfcx(z) is nearly flat in (z - 4) / (z + 4) (Shepherd and Laframboise 1981).
ERFCX = np.polynomial.chebyshev.cheb2poly(
    np.polynomial.chebyshev.chebinterpolate(
        lambda q: (1 + 8 * (1 + q) / (1 - q)) * erfcx(4 * (1 + q) / (1 - q)), 23
    )
)[::-1].copy()

TILE = 256

_series = kernel(moment_series, inline="always")


def t_tail(tvalue: NDArray, df: Any) -> tuple[NDArray, NDArray]:
    operands: Any = [tvalue, np.asarray(df), None, None]
    roles: Any = [["readonly", "contig"]] * 2 + [["writeonly", "allocate", "contig"]] * 2
    with np.nditer(
        operands,
        ["external_loop", "buffered", "zerosize_ok"],
        roles,
        op_dtypes=[np.float64] * 4,
        buffersize=CHUNK,
    ) as chunks:
        for t, degrees, tail, log_tail in chunks:
            distance, shape = np.log1p(t * t / degrees), degrees / 2
            _scaled_tails(distance, shape, tail, log_tail)
            np.log(tail, out=log_tail)
            log_tail -= (shape - 0.25) * distance
            np.minimum(log_tail, 0.0, out=log_tail)
            np.exp(log_tail, out=tail)
        return chunks.operands[2], chunks.operands[3]


def _expand(distance: float, shape: float) -> tuple[float, float]:
    """The scaled tail, and the expansion's value at t = 0, which normalises it."""
    rate = shape - 0.25
    exponent, step = rate * distance, 1 / (rate * rate)
    root = math.sqrt(exponent)
    q, flat = (root - 4) / (root + 4), 0.0
    for at in range(len(ERFCX)):
        flat = flat * q + ERFCX[at]
    gamma, whole, source = flat / (1 + 2 * root), 1.0, root / math.sqrt(math.pi)
    total, norm = gamma, 1.0
    for at in range(1, len(SERIES)):
        order = 2 * at - 1.5
        gamma = (order * (order + 1) * gamma + source * (exponent + order + 1)) * step
        whole *= order * (order + 1) * step
        source *= distance * distance
        total += SERIES[at] * gamma
        norm += SERIES[at] * whole
    return total / norm, norm


_expansion = kernel(_expand, inline="always")


def _fill(distance: NDArray, shape: NDArray, out: NDArray, norms: NDArray) -> None:
    for at in range(len(out)):  # a loop without branches, which vectorises
        raised = shape[at] + max(0.0, np.ceil(LEAST_SHAPE - shape[at]))
        out[at], norms[at] = _expansion(distance[at], raised)
    for at in range(len(out)):
        if not shape[at] > 0:
            out[at] = np.nan
        elif distance[at] > 1 or shape[at] < LEAST_SHAPE:
            out[at] = _by_power_series(distance[at], shape[at], out[at], norms[at])


@kernel
def _by_power_series(distance: float, shape: float, total: float, norm: float) -> float:
    """The scaled tail, given the expansion at a shape raised in whole steps to LEAST_SHAPE."""
    steps = max(0, math.ceil(LEAST_SHAPE - shape))
    shape += steps
    x = math.exp(-distance)
    front = math.sqrt(-math.expm1(-distance) * math.sqrt(x) * (shape - 0.25) / math.pi) / (
        shape * norm
    )
    if distance > 1:
        total, term, order = 0.0, front, shape
        while term > 1e-17 * front:
            total += term
            order += 1
            term *= x * (order - 0.5) / order
    for _ in range(steps):
        front *= shape / (shape - 0.5)
        shape -= 1
        total = total * x + front
    return total


_scaled_tails = kernel(_fill, fastmath={"contract"})


def expected_gains(levels: NDArray, classes: NDArray, repeats: NDArray, rows: NDArray) -> NDArray:
    def whole(totals: NDArray) -> NDArray:
        return np.array(
            np.broadcast_to(totals, (len(totals), levels.shape[1])), np.int32, order="C"
        )

    sums = np.zeros(levels.shape)
    operands = whole(levels), whole(classes), whole(repeats), whole(rows[None])[0]
    _expected_gains(*operands, sums.reshape(-1), np.empty((7, 2 * TILE)), np.empty(2 * TILE, int))
    return sums


@kernel
def _expected_gains(
    levels: NDArray,
    classes: NDArray,
    repeats: NDArray,
    rows: NDArray,
    sums: NDArray,
    queue: NDArray,
    places: NDArray,
) -> None:
    width, queued = levels.shape[1], 0
    for first in range(0, width, TILE):
        sizes = rows[first : first + TILE]
        for level in range(len(levels)):
            totals, found = levels[level, first:], sums[level * width + first :]
            for class_code in range(len(classes)):
                others, weights, thin = classes[class_code, first:], repeats[class_code, first:], 0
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
def _sum_distributions(queue: NDArray, places: NDArray, size: int, sums: NDArray) -> None:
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
