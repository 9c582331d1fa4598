"""How the spread of a numeric response varies from row to row.

It is constant unless the covariates are shown to affect it. Its log is then linear in them, and
gains curves as the mean does.
"""

import math
from dataclasses import replace
from functools import partial

from ..._backend import Array, device_of, put_columns
from ..linear_fit import LinearFit
from .curves import LEVEL, CurveSearch, by_curve
from .explained import share_log_tail
from .noise import Standardised

SCALE_STEPS = 8
LEAST_LOG_SCALE = -4.0
PRIOR_DF = 2  # the weight of the common variance, in that of a small level


def spread_search(mean: CurveSearch) -> CurveSearch:
    """The spread starts from the terms of the mean, apart from levels as small as matched pairs."""
    if not mean.covariates.has_small_levels:
        return mean
    return mean.of(replace(mean.covariates, effect=None, factor=None))


def row_scales(residuals: Standardised, search: CurveSearch) -> Array:
    """Each row's scale (rows, m). Curves are added until the scaled residuals show none."""
    scales = _fit_scales(residuals, search.fit)
    left = search.fit.unit_residuals(residuals.divided_by(scales).sizes())[0]
    df = int(search.used.sum()) - int(search.fit.rank)
    curves, log_pvalue = search.best(left, partial(share_log_tail, df_before=df))
    curves[log_pvalue >= math.log(LEVEL)] = None  # a faint curve of the spread does no harm
    for curve, some in by_curve(curves).items():
        if curve is not None:
            curved = row_scales(residuals.take(some), search.of(search.add_curve(curve)))
            scales = put_columns(scales, some, curved)
    return scales


def _fit_scales(residuals: Standardised, design: LinearFit) -> Array:
    """Each row's scale (rows, m), by a gamma regression with a log link on the design."""
    device = device_of(residuals.values)
    xp, sizes = device.xp, residuals.values**2
    log_mean = xp.zeros_like(sizes)
    for _ in range(SCALE_STEPS):
        excess = xp.where(residuals.known, sizes * xp.exp(-log_mean) - 1, 0.0)
        step = xp.where(residuals.known, excess - design.residualize(excess), 0.0)
        log_mean += step / xp.maximum(xp.max(step, axis=0) / 2, 1.0)
    return xp.exp(xp.maximum(log_mean / 2, LEAST_LOG_SCALE))


def level_scales(residuals: Standardised, fit: LinearFit) -> Array:
    """For each row (rows, m), the spread in its level of the fit's fixed effect.

    A feature's own effect also widens the levels that hold it. So each level's variance is drawn
    towards the common one, as if it had a few more rows of ordinary spread (Smyth 2004).
    """
    assert fit.effect is not None
    xp, values, effect = fit.device.xp, residuals.values, fit.effect
    known = xp.astype(residuals.known.T, xp.float64)
    squares = replace(effect, slopes=()).fitted((values * values)[None, ...], known)[0, ...]
    df = xp.maximum(effect.on_rows(effect.totals(known)).T - 1 - len(effect.slopes), 0.0)
    return xp.sqrt((df * squares + PRIOR_DF) / (df + PRIOR_DF))
