"""The robust sum of a feature if all its cells were 0, without a visit to each cell.

A row with basis b, leverage h and residual r leaves t = -b'c of such a feature, and adds

    t^2 (r - slope t)^2 / (1 - h - t^2 / S)^power

where c and S are the feature's coordinates and squared residual length. With the constant as the
only basis, t and h are the same on all rows. Otherwise t is small if the feature is rare, and the
sum to fourth order in t is a polynomial in c whose coefficients all features share.
"""

from typing import NamedTuple

import numpy as np

from .._backend.devices import Array, device_of, namespace
from .._backend.schedule import Scheduler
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


class Moments(NamedTuple):
    """Sums over rows, with g = (1 - h)^-power and P the products of each two entries of b."""

    highest: Array  # the largest h
    noise: Array  # of g r^2 P, for each response
    cubic: Array  # of g r b P'
    signal: Array  # of g P P'
    tilt: Array  # of g r^2 P P' / (1 - h)


def zero_sums(block: Block, model: NullModel, lines: Lines, power: int) -> ZeroSums | None:
    """None if visiting every cell is the cheaper way."""
    if model.rank == 1:
        return _beside_constant(model.count, lines, power)
    rows, count = block.shape[0], len(model.responses)
    products = (model.rank * (model.rank + 1) // 2) ** 2 * (count + 1)  # for a row or a feature
    visit, width = model.rank + 40 + 8 * count, block.plan.features  # also counted in products
    if 8 * products > MOMENT_BYTES or 2 * products * (rows + width) > visit * rows * width:
        return None
    alone = block.plan.scheduler.alone()
    if "moments" not in model.memo:
        model.memo["moments"] = _moments(model, power, alone)
    return _series(model.memo["moments"], model.count, lines, power, alone)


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


def _pairs(columns: Array, both_ways: bool = False) -> Array:
    """The product of each two rows. `both_ways` counts i times j and j times i in one."""
    device = device_of(columns)
    xp, (first, second) = device.xp, np.triu_indices(columns.shape[0])
    products = xp.take(columns, device.put(first), axis=0)
    products *= xp.take(columns, device.put(second), axis=0)
    return products * device.put(1.0 + (first != second))[:, None] if both_ways else products


def _moments(model: NullModel, power: int, scheduler: Scheduler) -> Moments:
    xp, rank, count = scheduler.device.xp, model.rank, len(model.responses)

    def measure(rows: slice) -> Moments:
        weights = model.band(rows).weights.T
        basis, y = weights[:rank, :], weights[rank:, None, :]
        leverage, pairs = xp.sum(basis * basis, axis=0), _pairs(basis)
        weight = (1 - leverage) ** -power
        rooted = pairs * xp.sqrt(weight)
        tilted = rooted * (y / xp.sqrt(1 - leverage))
        return Moments(
            xp.max(leverage, keepdims=True),
            (weight * y * y) @ pairs.T,
            (basis * (weight * y)) @ pairs.T,
            rooted @ rooted.T,
            tilted @ tilted.mT,
        )

    def merge(left: Array, right: Array) -> Array:
        return xp.maximum(left, right) if left.ndim == 1 else left + right

    row_bytes = 4 * rank * (rank + 1) * (count + 3)
    bands = scheduler.split(model.used.shape[0], row_bytes, max(TILE_BYTES, rank**2 * row_bytes))
    return Moments(*over_bands(measure, bands, scheduler, merge))


def _series(
    moments: Moments, rows: int, lines: Lines, power: int, scheduler: Scheduler
) -> ZeroSums:
    device, (width, rank), count = scheduler.device, lines.x_coef.shape, lines.slope.shape[1]
    xp, highest, pieces = device.xp, moments.highest, []
    for tile in scheduler.split(width, 4 * rank * (rank + 1) * (count + 3), TILE_BYTES):
        c, slope, squares = lines.x_coef[tile, :].T, lines.slope[tile, :].T, lines.x_squares[tile]
        pairs = _pairs(c, both_ways=True)
        noise = (moments.noise @ pairs)[:, 0, :]
        cubic = 2 * slope * xp.sum((moments.cubic @ pairs) * c, axis=1)
        signal = slope * slope * xp.sum((moments.signal @ pairs) * pairs, axis=0)
        tilt = power * xp.sum((moments.tilt @ pairs) * pairs, axis=1) / squares
        rest = xp.sum(c[1:, :] ** 2, axis=0) * xp.maximum(highest - 1 / rows, 0.0)
        reach = xp.abs(c[0, :]) * rows**-0.5 + xp.sqrt(rest)  # the largest |t|
        share = reach * reach / (squares * xp.maximum(1 - highest, 0.0))
        mixed = 2 * xp.sqrt(xp.abs(noise * signal)) + signal  # by Cauchy and Schwarz
        error = power * share * (mixed + 2 * share * (noise + mixed))
        length = xp.sum(c * c, axis=0)  # terms of this size may have cancelled
        error += ROUNDING * length * (1 + rank * length * slope**2) * highest / (1 - highest) ** 3
        usable = (share < LARGEST_SHARE) & (highest < 1 - 1e-6)
        pieces.append(((noise + cubic + signal + tilt).T, xp.where(usable, error, xp.inf).T))
    total, error = map(xp.concat, zip(*pieces, strict=True))
    if lines.whitener is not None:  # a feature with gaps has leverages of its own
        complete = xp.all(lines.whitener == device.eye(rank), axis=(1, 2))
        error = xp.where(complete[:, None], error, xp.inf)
    return ZeroSums(total, error)
