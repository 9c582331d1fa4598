"""The null of G summed over strata: the convolution of the strata's own nulls, on a grid."""

import numpy as np

from .._backend.tails import chi2_log_tail
from .null_mean import null_mean_of
from .thin_memo import MarginMemo, Margins, group
from .thin_nulls import build_nulls, look_up

STEP = 0.125
GRID = np.arange(1024) * STEP
TILT = np.exp(GRID / 4)  # lifts the far tail above the transform's rounding errors
MAX_G = 90.0  # the grid reaches far enough past this for a sum with up to MAX_DF
MAX_DF = 32
LEAST_TAIL = 1e-22  # more than the grid leaves out
TABLES_AT_ONCE = 1024


def summed_log_tail(spectra: MarginMemo, margins: Margins, g: np.ndarray) -> np.ndarray:
    """ln P(G >= min(g, MAX_G)) for each feature. `spectra` remembers `build_spectra`.

    `margins` has each feature's strata side by side, and in each feature at least one varies.
    """
    (varying,) = _df(margins).nonzero()
    terms = np.bincount(varying // (margins.width // g.size))
    starts, log_tail = np.concat([[0], terms.cumsum()]), np.empty(g.size)
    step = TABLES_AT_ONCE // terms.max()
    for first in range(0, g.size, step):
        run, bounds = slice(first, first + step), starts[first : first + step + 1]
        tables = margins.take(varying[bounds[0] : bounds[-1]])
        distinct, which = group(tables.fingerprints())
        built = np.array([*spectra.get(tables.take(distinct)), np.ones(GRID.size // 2 + 1)])
        product = built[which[bounds[:-1] - bounds[0]]]
        for term in range(1, terms[run].max()):
            place = which.take(bounds[:-1] - bounds[0] + term, mode="clip")
            product *= built[np.where(term < terms[run], place, -1)]
        # Each stratum's G was rounded down by at most half a step.
        lowest = np.minimum(g[run], MAX_G) - terms[run] * STEP / 2 - 1e-6
        tail = (np.fft.irfft(product) / TILT * (lowest[:, None] <= GRID)).sum(axis=1)
        log_tail[run] = np.log(np.maximum(tail, LEAST_TAIL))
    return log_tail


def build_spectra(margins: Margins) -> list[np.ndarray]:
    """The Fourier transform of each margin's tilted null, with G rounded to the grid."""
    nulls, df = build_nulls(margins), _df(margins)[:, None]
    mean = null_mean_of(*margins)[:, None]
    g = np.tile(GRID + STEP / 2, (len(nulls), 1))
    which = np.arange(len(nulls)).repeat(GRID.size)
    found = look_up(nulls, which, g.ravel(), mean.take(which), True)
    log_tail = np.where(found.beyond, -np.inf, found.log_tail).reshape(g.shape)
    # A saddlepoint says nothing below the mean, so the chi-square tail fills in there.
    fill = ~found.exact.reshape(g.shape) & ((g < mean + 1) | found.beyond.reshape(g.shape))
    scaled, df = np.broadcast_arrays(g / np.maximum(mean / df, 1), df.astype(float))
    log_tail[fill] = chi2_log_tail(scaled[fill], df[fill])
    tail = np.minimum.accumulate(np.exp(log_tail), axis=1)
    return list(np.fft.rfft(-np.diff(tail, prepend=1) * TILT))


def _df(margins: Margins) -> np.ndarray:
    levels, classes = (np.maximum(one - 1, 0) for one in margins.lengths())
    return levels * classes
