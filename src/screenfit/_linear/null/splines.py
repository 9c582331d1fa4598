"""The terms of natural cubic splines, and of their refinements."""

import numpy as np

from ..._backend import Array, device_of, pick, put_columns, sort_rows
from ..._data import tiles

KNOT_QUANTILES = np.array([0, 0.15, 0.5, 0.85, 1])
SPLINE_TERMS = len(KNOT_QUANTILES) - 2


def spline_knots(values: Array, used: np.ndarray) -> Array:
    """Knots (variables, 5) at quantiles of each column's distinct values on the rows `used`."""
    device, ordered = device_of(values), sort_rows(pick(values, used).T)
    xp = device.xp
    rises = xp.astype(ordered[:, 1:] > ordered[:, :-1], xp.int32)
    rank = xp.cumulative_sum(rises, axis=1, dtype=xp.int32, include_initial=True)
    ranks = xp.astype(rank[:, -1:], xp.float64) * device.put(KNOT_QUANTILES) + 0.5
    places = xp.count_nonzero(rank[:, None, :] < xp.astype(ranks, xp.int32)[:, :, None], axis=2)
    return xp.take_along_axis(ordered, places, axis=1)


def cubic_terms(values: Array, knots: Array) -> Array:
    """The terms (variables, 3, rows) that join a straight line to make a spline of each column.

    This is the truncated power basis of Hastie, Tibshirani and Friedman (2009, section 5.2.1). The
    spline is straight outside its first and last knots.
    """
    device, low, (rows, count) = device_of(values), knots[:, :1], values.shape
    xp, terms = device.xp, device.empty((count, SPLINE_TERMS, rows), device.xp.float64)
    width = xp.where(knots[:, -1:] > low, knots[:, -1:] - low, 1.0)
    knots = ((knots[:, :-1] - low) / width)[:, :, None]
    for some in tiles(rows, count * SPLINE_TERMS, device, least=1024):
        position = ((values[some, :].T - low) / width)[:, None, :]
        inside = xp.minimum(position, 1.0)
        rise = xp.maximum(inside - knots, 0.0)
        cubes = (rise + 3 * (position - inside)) * rise * rise
        cubes *= 1 / xp.where(knots < 1, 1 - knots, 1.0)
        terms[:, :, some] = cubes[:, :-1, :] - cubes[:, -1:, :]
    return terms


def rank_terms(values: Array, used: np.ndarray, refinement: int) -> Array:
    """The terms (3, rows) of a spline's refinement, which is numbered from 1.

    Five knots cannot follow a cycle, or the log of a very skewed covariate. So each refinement
    adds the next three Chebyshev polynomials of the ranks, which are finest near the ends.
    """
    device = device_of(values)
    xp, ordered = device.xp, device.xp.sort(pick(values, used), stable=False)
    order = xp.argsort(values, stable=False)  # a search is far faster for values in order
    wanted = xp.take(values, order)
    ranks = sum(xp.searchsorted(ordered, wanted, side=side) for side in ("left", "right"))
    ranks = put_columns(xp.empty_like(ranks), order, ranks)
    degrees = np.arange(1.0, SPLINE_TERMS + 1) + SPLINE_TERMS * (refinement - 1)
    angles = xp.acos(xp.astype(ranks, xp.float64) / len(used) - 1)
    return xp.cos(device.put(degrees[:, None]) * angles)
