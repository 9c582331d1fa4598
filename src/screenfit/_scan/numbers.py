"""P-values of slopes, for a numeric response whose noise is not normal or not constant.

The score of a feature is the sum over rows of x_i times noise_i. Where the classical p-value is
small, the saddlepoint tail of that sum replaces it if it is larger.
"""

import math

import numpy as np

from .._backend import Array, gather, pick, put_cells, special, to_host
from .._data import tiles
from .._stats import COEFFICIENT_BINS, Bins, ResampledSums, bin_rows, two_sided_log_tail
from .residuals import FeatureRows

LOG_SMALL = math.log(0.05)


def allow_for_noise(rows: FeatureRows, log_pvalue: Array, log_limit: float) -> Array:
    """The classical log p-values (features, m), raised as the model's noise requires.

    Those above `log_limit` are of no interest, and may be left as they are.
    """
    model, slopes, device = rows.model, rows.slopes, rows.block.device
    xp, noise = device.xp, model.noise
    assert noise is not None
    small = (log_pvalue <= min(LOG_SMALL, log_limit)) & device.put(noise.table_of >= 0)
    feature, response = map(to_host, xp.nonzero(small))
    if not len(feature):
        return log_pvalue

    # Responses of constant spread share a feature's binned coefficients.
    keys = feature * noise.scales.shape[0] + noise.scale_of[response]
    keys, key_of = np.unique(keys, return_inverse=True)
    bins, spread, place = _binned(rows, *np.divmod(keys, noise.scales.shape[0]))
    sigma = pick(model.lengths, response) / math.sqrt(model.df) * pick(spread, place[key_of])
    z = xp.abs(pick(slopes.coef, feature, response)) * pick(slopes.length, feature) / sigma
    varies, found = device.put(noise.scale_of[response] > 0), []
    # A score is divided by the residuals' own spread, which counts as for normal noise at most.
    thinning = xp.minimum(pick(noise.tables.kurtosis, noise.table_of[response]) + 2, 2.0)
    thinning = xp.where(varies, 0.0, thinning / (8 * model.df))
    for some in tiles(len(feature), bins.counts.shape[1], device, 16):
        chosen = place[key_of[some]], noise.table_of[response[some]]
        sums = ResampledSums(bins, noise.tables, *map(device.put, chosen))
        found.append(two_sided_log_tail(sums, z[some], thinning[some]))
    log_tail = xp.concat(found)
    normal = xp.where(varies, special("log_ndtr", -z) + math.log(2), -xp.inf)
    log_tail = xp.where(xp.isnan(log_tail), normal, log_tail)
    larger = xp.maximum(log_tail, pick(log_pvalue, feature, response))
    return put_cells(log_pvalue, (feature, response), larger)


def _binned(
    rows: FeatureRows, features: np.ndarray, scales: np.ndarray
) -> tuple[Bins, Array, np.ndarray]:
    """The coefficients of the scores of features (in rising order), each under one of the scales.

    Also each score's standard deviation relative to a constant spread, and its row in the two.
    """
    device, noise, found, order = rows.block.device, rows.model.noise, [], []
    xp = device.xp
    assert noise is not None
    for listed in rows.listed(np.unique(features)):
        own = np.flatnonzero(np.isin(features, listed.features))
        within = np.searchsorted(listed.features, features[own])
        for some in tiles(len(own), listed.unit.shape[1], device, 4):
            terms, spread = listed.unit, device.full(len(own[some]), 1.0, xp.float64)
            if scales[own].any() or len(own[some]) < len(own):
                terms, at = pick(terms, within[some]), scales[own[some]]
                listed_squares = xp.vecdot(terms, terms)
                if listed.rows is None:
                    terms *= pick(noise.scales, at)
                else:
                    cells = (
                        pick(listed.rows, within[some])
                        + device.put(at * rows.block.shape[0])[:, None]
                    )
                    terms *= gather(xp.reshape(noise.scales, (-1,)), cells)
                spread = xp.sqrt(xp.vecdot(terms, terms) / listed_squares)
            counts, means = bin_rows(terms, COEFFICIENT_BINS)
            found.append((counts, means / spread[:, None], spread))
        order.append(own)
    counts, means, spread = map(xp.concat, zip(*found, strict=True))
    return Bins(counts, means), spread, np.argsort(np.concatenate(order))
