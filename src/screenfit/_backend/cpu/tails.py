"""The t tail, by the expansion that `tails.py` describes. NumPy's vector code takes the logs."""

import math
from typing import Any

import numpy as np
from scipy.special import erfcx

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


def t_tail(tvalue: np.ndarray, df: Any) -> tuple[np.ndarray, np.ndarray]:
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


def _fill(distance: np.ndarray, shape: np.ndarray, out: np.ndarray, norms: np.ndarray) -> None:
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
