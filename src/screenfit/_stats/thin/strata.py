"""The null distribution of G summed over strata, from the nulls of the strata's own margins.

With few degrees of freedom they are convolved. With more the sum is smooth and too long for the
grid, so their cumulant functions are added, and Barndorff-Nielsen's r* turns that into a tail.
"""

import math
from collections.abc import Iterator

import numpy as np

from ..._backend import chi2_log_tail, slices, special
from ..null_mean import null_mean_of
from .margins import MarginMemo, Margins, group
from .nulls import build_nulls, look_up

STEP = 0.125
GRID = np.arange(1024) * STEP
LIFT = np.exp(GRID / 4)  # raises the far tail above the transform's rounding errors
MAX_G = 90.0  # the grid reaches far enough past this for a sum with up to MAX_DF
MAX_DF = 32
LOG_LEAST_TAIL = math.log(1e-22)  # more than the grid leaves out
TILTS = np.geomspace(0.004, 2.5, 22)  # t weights a sum by exp(t G / 2)
CONTINUITY = 2.0  # about half of a step in G
BUILT_AT_ONCE = 256
TERMS_AT_ONCE = 1 << 20


class SummedNulls:
    """Remembers the strata's nulls during one call."""

    def __init__(self) -> None:
        self.spectra, self.cumulants = MarginMemo(_spectra), MarginMemo(_cumulants)

    def log_tail(
        self, margins: Margins, g: np.ndarray, mean: np.ndarray, smooth: np.ndarray
    ) -> np.ndarray:
        """ln P(G >= g) for each feature. `smooth` takes over where that is off the grid.

        `margins` has each feature's strata side by side, and in each feature at least one varies.
        """
        df, log_tail = _df(margins).reshape(g.size, -1), np.empty(g.size)
        few = df.sum(axis=1) <= MAX_DF
        for at, terms in _terms(
            self.spectra, margins, (df > 0) & few[:, None], np.multiply, GRID.size
        ):
            # Each stratum's G was rounded down by at most half a step.
            lowest = np.minimum(g[at], MAX_G) - np.count_nonzero(df[at], axis=1) * STEP / 2 - 1e-6
            tail = (np.fft.irfft(terms) / LIFT * (lowest[:, None] <= GRID)).sum(axis=1)
            log_tail[at] = np.log(np.maximum(tail, 0))
        for at, terms in _terms(
            self.cumulants, margins, (df > 0) & ~few[:, None], np.add, 3 * TILTS.size
        ):
            log_tail[at] = _saddlepoint(terms, (g[at] - mean[at] - CONTINUITY) / 2)
        off_the_grid = (few & (g > MAX_G)) | (log_tail <= LOG_LEAST_TAIL)
        log_tail = np.maximum(log_tail, LOG_LEAST_TAIL)
        return np.where(off_the_grid, np.minimum(log_tail, smooth), log_tail)


def _terms(
    memo: MarginMemo, margins: Margins, chosen: np.ndarray, combine: np.ufunc, size: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Batches of features, and for each what the memo has for its chosen strata, combined."""
    counts = chosen.sum(axis=1)
    features = np.flatnonzero(counts)
    step = max(TERMS_AT_ONCE // (size * max(counts.max(), 1)), 1)
    for some in slices(0, features.size, step):
        at = features[some]
        feature, stratum = chosen[at].nonzero()
        tables = margins.take(at[feature] * chosen.shape[1] + stratum)
        first, which = group(tables.fingerprints())
        batches = np.split(first, range(BUILT_AT_ONCE, first.size, BUILT_AT_ONCE))
        built = np.array([one for batch in batches for one in memo.get(tables.take(batch))])
        yield at, combine.reduceat(built[which], counts[at].cumsum() - counts[at])


def _saddlepoint(cumulants: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """ln of the tail at an excess of G / 2 over its mean, from K, K' and K'' at each tilt."""
    k, first, second = cumulants.swapaxes(0, 1)
    w = np.sqrt(2 * (TILTS * first - k))
    z = np.where(w > 0.5, w + np.log(TILTS * np.sqrt(second) / w) / w, w)  # r* is singular at 0
    z = np.fmax.accumulate(np.pad(z, ((0, 0), (1, 0))), axis=1)
    knots, rows = np.pad(first, ((0, 0), (1, 0))), np.arange(excess.size)
    at = np.count_nonzero(first[:, :-1] < excess[:, None], axis=1)
    share = (excess - knots[rows, at]) / np.maximum(np.diff(knots)[rows, at], 1e-9)
    log_tail = special("log_ndtr", -(z[rows, at] + share.clip(0, 1) * np.diff(z)[rows, at]))
    return log_tail - TILTS[-1] * np.maximum(excess - first[:, -1], 0)  # as Chernoff's bound falls


def _spectra(margins: Margins) -> list[np.ndarray]:
    return list(np.fft.rfft(_on_grid(margins) * LIFT))


def _cumulants(margins: Margins) -> list[np.ndarray]:
    """K, K' and K'' at each tilt, for G / 2 less its mean."""
    found = []
    for mass in _on_grid(margins):
        half, mass = GRID[mass > 0] / 2, mass[mass > 0] / mass.sum()
        half -= (half * mass).sum()
        weight = mass * np.exp(TILTS[:, None] * half)
        total = weight.sum(axis=1)
        first = (weight * half).sum(axis=1) / total
        second = (weight * (half - first[:, None]) ** 2).sum(axis=1) / total
        found.append(np.array([np.log(total), first, second]))
    return found


def _on_grid(margins: Margins) -> np.ndarray:
    """(margins, GRID) probabilities, with G rounded to the grid."""
    nulls, mass = build_nulls(margins), np.zeros((margins.width, GRID.size))
    for row, ((edge, log_tail, _), _, exact) in zip(mass, nulls, strict=True):
        if exact:
            tail = np.exp(log_tail[:-1])
            tail[:-1] -= tail[1:]
            row[:] = np.bincount(np.rint(edge[1:] / STEP).astype(int), tail, row.size)[: row.size]
    smooth = np.flatnonzero([not null.exact for null in nulls])
    if smooth.size:
        some = margins.take(smooth)
        g, df, mean = np.broadcast_arrays(
            GRID + STEP / 2, _df(some)[:, None] * 1.0, null_mean_of(*some)[:, None]
        )
        found = look_up(nulls, smooth.repeat(GRID.size), g.ravel(), mean.ravel(), True)
        log_tail = found.log_tail.reshape(g.shape)
        # A saddlepoint says nothing below the mean, so the chi-square tail fills in there.
        fill = (g < mean + 1) | np.isnan(log_tail)
        log_tail[fill] = chi2_log_tail((g / np.maximum(mean / df, 1))[fill], df[fill])
        mass[smooth] = -np.diff(np.minimum.accumulate(np.exp(log_tail), axis=1), prepend=1)
    return mass


def _df(margins: Margins) -> np.ndarray:
    levels, classes = (np.maximum(one - 1, 0) for one in margins.lengths())
    return levels * classes
