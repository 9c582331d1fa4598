"""The robust sum of a feature if all its cells were 0, without a visit to each cell.

A row with basis b, leverage h and residual r leaves t = -b'c of such a feature, and adds

    t^2 (r - slope t)^2 / (1 - h - t^2 / S)^power

where c and S are the feature's coordinates and squared residual length. With the constant as the
only basis, t and h are the same on all rows. Otherwise t is small if the feature is rare, and the
sum to fourth order in t is a polynomial in c whose coefficients all features share.
"""

from typing import NamedTuple

import numpy as np

from .._backend.devices import Array, namespace
from .scan_blocks import Block
from .scan_model import NullModel
from .scan_sums import Lines
from .scan_weights import over_bands

ROUNDING = 1e-14  # of a sum over rows, to be multiplied by the inflation that leverage gives it
LARGEST_SHARE = 0.1  # of a row's 1 - h that t^2 / S may take, for the series' bound to hold
MOMENT_BYTES = 16 << 20
TILE_BYTES = 2 << 20


class ZeroSums(NamedTuple):
    total: Array  # (p, m)
    error: Array  # a bound, which is infinite or NaN where the total does not apply


def zero_sums(block: Block, model: NullModel, lines: Lines, power: int) -> ZeroSums | None:
    """None if visiting every cell is the cheaper way."""
    if model.rank == 1:
        return _beside_constant(model.count, lines, power)
    (rows, width), count = block.shape, len(model.responses)
    moments = (model.rank * (model.rank + 1) // 2) ** 2 * (count + 1)
    cell = model.rank + 40 + 8 * count  # the work of a visit, counted in products
    if 8 * moments > MOMENT_BYTES or 2 * moments * (rows + width) > cell * rows * width:
        return None
    return _series(block, model, lines, power)


def _beside_constant(rows: int, lines: Lines, power: int) -> ZeroSums:
    xp, constant = namespace(lines.slope), rows**-0.5
    left = -constant * lines.x_coef
    fitted, room = lines.slope * left, 1 - left * left / lines.x_squares[:, None]
    if lines.y_coef is None or lines.whitener is None:
        room -= 1 / rows
    else:
        fitted += constant * lines.y_coef[:, 0, :]
        room -= lines.whitener[:, 0, :] ** 2 / rows
    # Over all rows the residuals sum to 0, and their squares to 1.
    total = (1 + rows * fitted * fitted) * (left * left / room**power)
    return ZeroSums(total, xp.abs(total) * (ROUNDING / xp.maximum(room, 0.0)))


def _series(block: Block, model: NullModel, lines: Lines, power: int) -> ZeroSums:
    device, scheduler, rank = block.device, block.plan.scheduler, model.rank
    xp, (rows, width), count = device.xp, block.shape, len(model.responses)
    first, second = (device.put(at) for at in np.triu_indices(rank))
    size = first.shape[0]

    def pairs(columns: Array) -> Array:
        return xp.take(columns, first, axis=0) * xp.take(columns, second, axis=0)

    def measure(at: slice) -> list[Array]:
        weights = model.band(at).weights.T
        basis, y = weights[:rank, :], weights[rank:, None, :]
        leverage, products = xp.sum(basis * basis, axis=0), pairs(basis)
        weight = (1 - leverage) ** -power
        rooted = products * xp.sqrt(weight)
        tilted = rooted * (y / xp.sqrt(1 - leverage))
        return [
            xp.max(leverage, keepdims=True),
            (weight * y * y) @ products.T,
            (basis * (weight * y)) @ products.T,
            rooted @ rooted.T,
            tilted @ tilted.mT,
        ]

    def merge(left: Array, right: Array) -> Array:
        return xp.maximum(left, right) if left.ndim == 1 else left + right

    alone = scheduler.alone()
    bands = alone.split(rows, 8 * size * (count + 3), max(TILE_BYTES, 32 * size * size * count))
    highest, second_order, third_order, fourth_order, tilted_order = over_bands(
        measure, bands, alone, merge
    )
    repeats, pieces = xp.astype(first != second, xp.float64)[:, None] + 1, []
    for tile in alone.split(width, 8 * size * (count + 3), TILE_BYTES):
        c, slope, squares = lines.x_coef[tile, :].T, lines.slope[tile, :].T, lines.x_squares[tile]
        products = pairs(c) * repeats
        noise = (second_order @ products)[:, 0, :]
        cubic = 2 * slope * xp.sum((third_order @ products) * c, axis=1)
        signal = slope * slope * xp.sum((fourth_order @ products) * products, axis=0)
        tilt = power * xp.sum((tilted_order @ products) * products, axis=1) / squares
        rest = xp.sum(c[1:, :] ** 2, axis=0) * xp.maximum(highest - 1 / model.count, 0.0)
        reach = xp.abs(c[0, :]) * model.count**-0.5 + xp.sqrt(rest)  # the largest |t|
        share = reach * reach / (squares * xp.maximum(1 - highest, 0.0))
        mixed = 2 * xp.sqrt(xp.abs(noise * signal)) + signal  # by Cauchy and Schwarz
        error = power * share * (mixed + 2 * share * (noise + mixed))
        error += ROUNDING * (noise + mixed) / (1 - highest)
        usable = (share < LARGEST_SHARE) & (highest < 1 - 1e-6)
        pieces.append(((noise + cubic + signal + tilt).T, xp.where(usable, error, xp.inf).T))
    total, error = map(xp.concat, zip(*pieces, strict=True))
    if lines.whitener is not None:  # a feature with gaps has leverages of its own
        complete = xp.all(lines.whitener == device.eye(rank), axis=(1, 2))
        error = xp.where(complete[:, None], error, xp.inf)
    return ZeroSums(total, error)
