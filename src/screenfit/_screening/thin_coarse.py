"""Rounds margins, so that those that differ little share one null.

The totals of a side are sorted into a few bands, and each band's mean is rounded to a geometric
grid on which equal totals stay equal. Small whole totals are kept, since they set the steps that G
moves in. The steps are set so that tails above 0.002 seldom move by more than a quarter.
"""

import math

import numpy as np

from .._backend.ops import split_mix
from .thin_memo import Margins, group

BANDS = np.array([0, 0.04, 0.15, 0.32, 0.5, 0.68, 0.83, 0.93, 0.98])  # and the largest total
KEPT_BITS = 6  # of the number of rows, and of the number of totals
STEP = math.log(1.3)
MINOR_SHARES = 0.12, 0.03  # of the rows outside the largest total; each adds a step
KEPT_TOTAL = 3
# With so few rows outside a level or class, G takes few values, and they must stay in place.
FEW_OUTSIDE = 24
FEW_STEP, FEW_KEPT_TOTAL = math.log(1.15), 16
SHORT_SIDE, SHORT_STEP = 6, math.log(1.04)


def coarsen(margins: Margins) -> tuple[Margins, np.ndarray]:
    """The distinct rounded margins, and which of them stands for each table."""
    rows = margins.levels.sum(axis=0)
    rounded = _leading_bits(rows)
    few = rows - np.maximum(*(totals.max(axis=0) for totals in margins)) <= FEW_OUTSIDE
    sides = [_bands(totals, rows, rounded, few) for totals in margins]
    keys = rounded.astype(np.uint64)
    for edges, means in sides:
        salts = split_mix(np.arange(1, len(means) + 1, dtype=np.uint64))[:, None]
        keys = split_mix(keys + edges[-1].astype(np.uint64))
        keys = keys + split_mix(means.view(np.uint64) + salts).sum(axis=0)
    first, which = group(keys)

    def chosen(array: np.ndarray) -> np.ndarray:
        return array if array.shape[-1] == 1 else array.take(first, axis=-1)

    totals = (_fill(chosen(edges), chosen(means), chosen(rounded)) for edges, means in sides)
    return Margins(*totals), which


def _leading_bits(counts: np.ndarray) -> np.ndarray:
    fraction, exponent = np.frexp(counts)
    return np.ldexp(np.rint(fraction * 2**KEPT_BITS), exponent - KEPT_BITS)


def _edges(length: np.ndarray) -> np.ndarray:
    """Where the bands start and stop. Up to ten totals each have their own."""
    even = np.minimum(np.arange(len(BANDS))[:, None], length - 1)
    spread = np.rint(BANDS[:, None] * (length - 1))
    inner = np.where(length <= len(BANDS) + 1, even, spread)
    return np.vstack([inner, length - 1, length]).astype(np.intp)


def _bands(
    totals: np.ndarray, rows: np.ndarray, rounded: np.ndarray, few: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The edges of the rounded side's bands, and their rounded means."""
    length = np.count_nonzero(totals, axis=0)
    kept = _leading_bits(length)
    edges = _edges(length)
    running = np.zeros((totals.shape[1], len(totals) + 1), np.int64)
    np.sort(totals.T, axis=1).cumsum(axis=1, out=running[:, 1:])
    origin = np.arange(totals.shape[1]) * (len(totals) + 1) + (len(totals) - length)
    sizes = np.diff(edges, axis=0)
    means = np.diff(running.take(edges + origin), axis=0) / np.maximum(sizes, 1)

    share = means * sizes / (rows - means[-1])
    step = STEP * (1 + (share < MINOR_SHARES[0]) + (share < MINOR_SHARES[1]))
    step = np.where(few, np.where(length <= SHORT_SIDE, SHORT_STEP, FEW_STEP), step)
    # What a total has beyond one row is what can vary, so that is what is rounded.
    steps = np.rint(np.log((means - 1) / (rows / length - 1)) / step)
    near = 1 + np.where(means > 1, (rounded / kept - 1) * np.exp(steps * step), 0.0)
    whole = np.rint(means)
    small = whole <= np.where(few, FEW_KEPT_TOTAL, KEPT_TOTAL)
    return _edges(kept), np.where(small & (abs(means - whole) <= abs(means - 1) / 25), whole, near)


def _fill(edges: np.ndarray, means: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Whole totals that add up to `rows`. The largest take up most of what rounding left over."""
    sizes = np.diff(edges, axis=0)
    pull = np.where(sizes > 0, means - 1, 0.0) ** 2 + 1e-9
    spare = rows - (sizes * means).cumsum(axis=0)[-1]
    means = np.maximum(means + spare * pull / (sizes * pull).cumsum(axis=0)[-1], 1)
    place = np.arange(edges[-1].max())[:, None]
    band = np.zeros((len(place), edges.shape[1]), np.intp)
    for edge in edges[1:-1]:
        band += place >= edge
    totals = np.take_along_axis(means, band, axis=0) * (place < edges[-1])
    running = np.where(place < edges[-1] - 1, np.floor(totals.cumsum(axis=0) + 0.5), rows)
    return np.diff(running, axis=0, prepend=0).astype(np.int64)
