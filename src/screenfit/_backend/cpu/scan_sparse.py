"""A scan's passes over the stored entries of a sparse block."""

from typing import Any

import numpy as np

from ..products import FULL_LEVERAGE
from . import kernel, summing_kernel


def entry_sums(values: np.ndarray, entries: Any, band: Any, width: int, large: bool) -> Any:
    weights = np.ascontiguousarray(band.weights)
    size = weights.shape[1]
    sums = np.zeros((width, size + 3))  # a feature's sums lie together, to share a cache line
    _sums(entries.rows, entries.columns, values, band.used, weights, sums)
    return sums[:, :size], *sums[:, size:].T.copy()


@kernel
def _sums(rows: Any, columns: Any, values: Any, used: Any, weights: Any, sums: Any) -> None:
    size = weights.shape[1]
    for at in range(len(values)):
        i, j, value = np.uintp(rows[at]), np.uintp(columns[at]), values[at]
        if not used[i]:
            continue
        if value != value:
            sums[j, size + 1] += 1.0
            continue
        for k in range(size):
            sums[j, k] += value * weights[i, k]
        sums[j, size] += value * value
        sums[j, size + 2] += value != 0


def entry_corrections(
    values: np.ndarray, entries: Any, band: Any, lines: Any, power: int, large: bool
) -> np.ndarray:
    (width, rank), count = lines.x_coef.shape, lines.slope.shape[1]
    fitted = np.zeros((width, rank + 2 + 4 * count))
    fitted[:, :rank], fitted[:, rank] = lines.x_coef, 1 / lines.x_squares
    fitted[:, rank + 1] = 1.0 if lines.whitener is None else lines.whitener[:, 0, 0] ** 2
    fitted[:, rank + 2 :: 4], fitted[:, rank + 3 :: 4] = lines.slope, lines.variance
    if lines.y_coef is not None:
        fitted[:, rank + 4 :: 4] = lines.y_coef[:, 0, :]
    weights = np.ascontiguousarray(band.weights)
    _corrections(
        entries.rows, entries.columns, values, band.used, weights, rank, power, 1 - FULL_LEVERAGE,
        fitted,
    )  # fmt: skip
    return fitted[:, rank + 5 :: 4]


@summing_kernel
def _corrections(
    rows: Any, columns: Any, values: Any, used: Any, weights: Any, rank: int, power: int,
    least_room: float, fitted: Any,
) -> None:  # fmt: skip
    """A row of `fitted` has x_coef, 1 / x_squares and the whitener's square.

    Then come, for each response, its slope, variance, y_coef and the sum to add to.
    """
    for at in range(len(values)):
        i, j, value = np.uintp(rows[at]), np.uintp(columns[at]), values[at]
        if not used[i]:
            continue
        zero = leverage = 0.0
        for k in range(rank):
            zero -= weights[i, k] * fitted[j, k]
            leverage += weights[i, k] * weights[i, k]
        x = value + zero if value == value else 0.0
        free = 1 - leverage * fitted[j, rank + 1]
        room = free - x * x * fitted[j, rank] if power else 1.0
        zero_room = free - zero * zero * fitted[j, rank] if power else 1.0
        added = x * x / (room * room if power == 2 else room)
        removed = zero * zero / (zero_room * zero_room if power == 2 else zero_room)
        for r in range(weights.shape[1] - rank):
            own = rank + 2 + 4 * r
            slope, variance = fitted[j, own], fitted[j, own + 1]
            y = weights[i, rank + r] - weights[i, 0] * fitted[j, own + 2]
            more = x * x * variance if room < least_room else added * (y - slope * x) ** 2
            less = removed * (y - slope * zero) ** 2
            fitted[j, own + 3] += more - (
                zero * zero * variance if zero_room < least_room else less
            )
