"""How much of a fit's residuals each kind of curve would explain, without a new fit.

The residuals (rows, m) are weighted and have length 1, so their squares are shares of the whole.
"""

from collections.abc import Callable

import numpy as np

from ..._backend import (
    Array,
    cluster_products,
    count_true,
    diagonal,
    f_tail,
    inverse_cholesky,
    namespace,
    pick,
    to_host,
)
from ..._data import tiles
from ..fixed_effect import FixedEffect
from ..linear_fit import LinearFit

RIDGE = 1e-12  # the share of a unit column's square that stands for rounding errors


def spline_bases(fit: LinearFit, terms: Array) -> tuple[Array, Array]:
    """An orthonormal basis of what a fit leaves of each spline's terms, and its df (splines, 1)."""
    xp, (count, size, rows) = fit.device.xp, terms.shape
    left = fit.unit_residuals(xp.reshape(terms, (count * size, rows)).T)[0]
    left = xp.reshape(left.T, terms.shape)
    gram = left @ left.mT
    ridged = inverse_cholesky(gram + RIDGE * fit.device.eye(size), diagonal(gram) > 0)
    kept = (diagonal(ridged) ** 2 < 1e-3 / RIDGE) & (diagonal(gram) > 0)
    return inverse_cholesky(gram, kept).mT @ left, count_true(kept)[:, None]


def spline_squares(bases: Array, residuals: Array) -> Array:
    """The squares (splines, m) that each of `spline_bases` explains."""
    xp = namespace(bases)
    effects = xp.reshape(bases, (-1, bases.shape[2])) @ residuals
    return xp.sum(xp.reshape(effects**2, (*bases.shape[:2], -1)), axis=1)


def product_squares(
    fit: LinearFit, terms_on: Callable[[slice], Array], width: int, residuals: Array
) -> Array:
    """At least how many squares (m, pairs) each product explains, in the order of `triu_indices`.

    `terms_on` gives some rows of the terms, about their means. Most products of those have little
    for the fit to project, so the bound passes over that step, which would take far longer.
    """
    xp, (rows, count) = fit.device.xp, residuals.shape
    first, second = np.triu_indices(width, 1)
    scores = sizes = 0.0
    for some in tiles(rows, min(count, width) * width, fit.device, least=256):
        roots = xp.sqrt(fit.weights[some, None])
        terms = xp.where(roots > 0, terms_on(some), 0.0).T
        weighted, own = terms * roots.T, residuals[some, :]
        if 2 * count > width:  # the two narrower factors are multiplied out first
            scores += (pick(weighted, first) * pick(terms, second)) @ own
        else:
            scores += pick(weighted @ (terms[:, :, None] * own), first, second)
        squares = weighted * terms
        sizes += squares @ squares.T
    return (scores * scores / (pick(sizes, first, second)[:, None] + RIDGE)).T


def step_squares(
    fit: LinearFit, values: Array, rows: np.ndarray, residuals: Array
) -> tuple[Array, Array]:
    """The squares (m,) that each response's best step in a covariate explains, and its cut (m,).

    The cut is where the running sum of the residuals is furthest from 0, over the `rows` that have
    weight. Only the rows near it bear on the step, so where those are noisy it counts for less.
    """
    xp, order = fit.device.xp, rows[to_host(fit.device.xp.argsort(pick(values, rows)))]
    ordered = pick(values, order)
    sums = xp.cumulative_sum(pick(residuals * xp.sqrt(fit.weights)[:, None], order), axis=0)
    sums = xp.where((ordered[1:] > ordered[:-1])[:, None], xp.abs(sums[:-1, :]), -1.0)
    cuts = xp.take(ordered, xp.argmax(xp.round(sums * 1e9), axis=0))
    step = fit.unit_residuals(xp.astype(values[:, None] > cuts, xp.float64))[0]
    effect = xp.sum(step * residuals, axis=0)
    nearby = len(rows) * xp.sum((step * (residuals - step * effect)) ** 2, axis=0)
    return effect**2 / xp.maximum(effect**2 + nearby, 1.0), cuts


def slope_squares(
    fit: LinearFit, levels: FixedEffect, terms: Array, residuals: Array
) -> tuple[Array, Array]:
    """About how many squares (terms, m) each term's slopes by level explain, and their df.

    An outlier or a wide spread at either end of a level looks like a slope. So each row's own
    square counts only as much as it would in the level's mean, whatever the row's place.
    """
    xp, weights = fit.device.xp, fit.weights[None, :]
    earlier = levels.terms(weights)
    unit, sizes = levels.next_term(terms.T, weights, earlier)
    weighted = (unit * xp.sqrt(weights)).T[None, ...]
    effects = cluster_products(weighted, residuals[None, ...], levels.codes[None, :], levels.count)
    excess = xp.where(levels.on_rows(sizes) > 0, unit**2 - earlier[0].unit ** 2, 0.0)
    squares = xp.sum(effects[0, ...] ** 2, axis=0) - (excess * weights) @ residuals**2
    df = count_true(sizes > 0)[:, None] - 1  # the fit has one slope already
    return xp.where((df > 0) & (squares > 0), squares, 0.0), df


def share_log_tail(share: Array, df: Array | float, df_before: Array | float) -> Array:
    """The F test's log p-value, when `df` more terms explain this share of the squares left."""
    xp = namespace(share)
    df = df + xp.zeros_like(share)
    valid = (df > 0) & (df < df_before) & (share > 0)
    df_after = xp.where(valid, df_before - df, 1.0)
    fvalue = xp.where(valid, share / df / xp.maximum(1 - share, 1e-15) * df_after, 0.0)
    return f_tail(fvalue, xp.where(valid, df, 1.0), df_after)[1]
