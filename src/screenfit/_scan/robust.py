"""A second pass over a block, for the standard errors that weigh each row's own residual.

The variance of a slope is the sum over rows of x^2 u, divided by (x'x)^2. Here x is what the
covariates leave of the feature, and u is the row's error variance as the `Covariance` estimates it.
"""

from typing import NamedTuple

import numpy as np

from .._backend import Array, fusable, is_large, namespace, pick, put_cells, sum_by, to_host
from .._data import Block, Weighting, centred_tiles, tiles
from .._linear import Covariance, NullModel

LEAST_ROOM = 1e-3  # if 1 - leverage is smaller where a feature is 0, all its cells are visited


class Lines(NamedTuple):
    """The fitted model of each feature and response, in the coordinates of the basis."""

    x_coef: Array  # (features, terms): the feature on the basis
    x_squares: Array  # (features,): the squared length of what is left of the feature
    slope: Array  # (features, m)
    variance: Array  # (features, m): the classical s^2
    # Both are None without missing cells, which make the basis other than orthonormal.
    y_coef: Array | None  # (features, terms, m): the responses' residuals on the basis
    whitener: Array | None  # (features, terms, terms): lower triangular, and mends the basis

    def take(self, features: slice | np.ndarray) -> "Lines":
        return Lines(*(None if field is None else pick(field, features) for field in self))


def robust_variances(
    block: Block, model: NullModel, origin: Array, lines: Lines, covariance: Covariance
) -> Array:
    """The variances (features, m) of the slopes on the unit residuals."""
    xp, weighting = block.device.xp, model.weighting
    if block.part.is_sparse and lines.x_coef.shape[1] == 1:
        total = _beside_constant(block, model, origin, lines, covariance)
    else:
        total = xp.concat(
            [
                robust_sums(cells, marker, origin[some], weighting, lines.take(some), covariance)
                for some, cells, marker in block.dense_tiles()
            ]
        )
    return total / lines.x_squares[:, None] / lines.x_squares[:, None]


@fusable("scan", when=lambda cells, *_: is_large(cells.size))
def robust_sums(
    cells: Array,
    missing_value: float | None,
    origin: Array,
    weighting: Weighting,
    lines: Lines,
    covariance: Covariance,
) -> Array:
    """The sum of x^2 u, for each feature and response."""
    xp, terms, found = namespace(cells), lines.x_coef.shape[1], []
    basis, responses = weighting.columns[:, :terms], weighting.columns[:, terms:].T[..., None]
    leverage, ones = xp.sum(basis * basis, axis=1, keepdims=True), xp.ones_like(basis[:, 0])
    depth = responses.shape[0] + (0 if lines.whitener is None else terms)
    for tile, x, absent in centred_tiles(cells, missing_value, origin, weighting.used, depth):
        x_coef, x_squares, slope, variance, y_coef, whitener = lines.take(tile)
        x -= basis @ x_coef.T
        if absent is not None:
            x = xp.where(absent, 0.0, x)
        errors = responses - x * slope.T[:, None, :]
        if y_coef is not None and whitener is not None:
            errors -= basis @ xp.permute_dims(y_coef, (2, 1, 0))
            leverage = xp.sum((basis @ xp.permute_dims(whitener, (1, 2, 0))) ** 2, axis=0)
        x *= x
        weights = covariance.row_weight(errors, x / x_squares + leverage, variance.T[:, None, :])
        found.append((ones @ (weights * x)).T)
    return xp.concat(found)


def _beside_constant(
    block: Block, model: NullModel, origin: Array, lines: Lines, covariance: Covariance
) -> Array:
    """`robust_sums` without covariates, from a visit to the stored cells alone.

    All rows on which a feature is 0 have the same x and leverage. So their sum follows from the
    sums of y and its squares over them, which are what the other rows leave of 0 and 1.
    """
    device, count, width = block.device, model.count, block.shape[1]
    xp, used, constant = device.xp, model.weighting.used, count**-0.5
    zero, offset, leverage = -constant * lines.x_coef, xp.zeros_like(lines.slope), 1 / count
    if lines.y_coef is not None and lines.whitener is not None:
        offset, leverage = constant * lines.y_coef[:, 0, :], lines.whitener[:, 0, :] ** 2 / count
    leverage = leverage + xp.zeros_like(zero)

    def terms(columns: Array, x: Array, y: Array) -> Array:
        own = (leverage, offset, lines.x_squares[:, None], lines.slope, lines.variance)
        base, mean, squares, slope, variance = (xp.take(one, columns, axis=0) for one in own)
        return x * x * covariance.row_weight(y - mean - slope * x, base + x * x / squares, variance)

    # First every row counts as if the feature were 0 on it, and then the others are corrected.
    room = 1 - leverage - zero * zero / lines.x_squares[:, None]
    squares = 1 + count * (offset + lines.slope * zero) ** 2
    total = zero * zero * covariance.row_weight(xp.sqrt(squares), 1 - room, lines.variance)
    rows, columns, values = block.off_origin(np.arange(width), 0 * origin)
    lost_columns, lost_rows = block.missing_cells()
    for at, own, stored in ((rows, columns, values), (lost_rows, lost_columns, None)):
        for some in tiles(at.shape[0], 12 * total.shape[1], device, 64):
            y = xp.take(model.residuals, at[some], axis=0)
            x = xp.take(zero, own[some], axis=0)
            change = -terms(own[some], x, y)
            if stored is not None:
                change += terms(own[some], x + stored[some, None], y)
            change = xp.where(xp.take(used, at[some])[:, None], change, 0.0)
            sums = [sum_by(own[some], width, change[:, one]) for one in range(total.shape[1])]
            total += xp.stack(sums, axis=1)

    dense = np.flatnonzero(to_host((origin != 0) | (room[:, 0] < LEAST_ROOM)))
    for some in tiles(len(dense), block.shape[0], device, 32):
        features = dense[some]
        inputs = pick(origin, features), model.weighting, lines.take(features), covariance
        total = put_cells(total, (features,), robust_sums(block.floats(features).T, None, *inputs))
    return total
