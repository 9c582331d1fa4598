"""The null of G summed over strata: the convolution of the strata's own nulls, on a grid."""

import numpy as np

from .._backend.tails import chi2_log_tail
from .thin import build_nulls, look_up
from .thin_memo import MarginMemo, Margins

STEP = 0.125
GRID = np.arange(1024) * STEP
TILT = np.exp(GRID / 4)  # lifts the far tail above the transform's rounding errors
MAX_G = 90.0  # the grid reaches far enough past this for a sum with up to MAX_DF
MAX_DF = 32
LEAST_TAIL = 1e-22  # more than the grid leaves out
FEATURES_AT_ONCE = 512


def summed_log_tail(spectra: MarginMemo, strata: list[Margins], g: np.ndarray) -> np.ndarray:
    """ln P(G >= min(g, MAX_G)) for each feature. `spectra` remembers `build_spectra`."""
    log_tail = np.empty(g.size)
    for start in range(0, g.size, FEATURES_AT_ONCE):
        run = np.arange(start, min(start + FEATURES_AT_ONCE, g.size))
        product, terms = np.ones((run.size, GRID.size // 2 + 1), complex), np.zeros(run.size)
        for margins in strata:
            varying = np.flatnonzero(_df(margins.take(run)))
            terms[varying] += 1
            if varying.size:
                for features, built, sharing in spectra.batches(margins.take(run[varying])):
                    product[varying[features]] *= np.repeat(built, sharing, axis=0)
        # Each stratum's G was rounded down by at most half a step.
        lowest = np.minimum(g[run], MAX_G) - terms * STEP / 2 - 1e-6
        tail = (np.fft.irfft(product) / TILT * (lowest[:, None] <= GRID)).sum(axis=1)
        log_tail[run] = np.log(np.maximum(tail, LEAST_TAIL))
    return log_tail


def build_spectra(margins: Margins) -> list[np.ndarray]:
    """The Fourier transform of each margin's tilted null, with G rounded to the grid."""
    nulls, mean, df = build_nulls(margins), margins.null_mean[:, None], _df(margins)[:, None]
    g = np.tile(GRID + STEP / 2, (len(nulls), 1))
    log_tail = look_up(nulls, np.full(len(nulls), GRID.size), g.ravel())[0].reshape(g.shape)
    largest = np.array([np.inf if null is None or null[2, -1] else null[0, -1] for null in nulls])
    log_tail[g > largest[:, None]] = -np.inf
    # A saddlepoint says nothing below the mean, so the chi-square tail fills in there.
    fill = np.isinf(largest)[:, None] & ((g < mean + 1) | np.isnan(log_tail))
    scaled, df = np.broadcast_arrays(g / np.maximum(mean / df, 1), df.astype(float))
    log_tail[fill] = chi2_log_tail(scaled[fill], df[fill])
    tail = np.minimum.accumulate(np.exp(log_tail), axis=1)
    return list(np.fft.rfft(-np.diff(tail, prepend=1) * TILT))


def _df(margins: Margins) -> np.ndarray:
    levels, classes = (np.maximum(np.count_nonzero(one, axis=0) - 1, 0) for one in margins[:2])
    return levels * classes
