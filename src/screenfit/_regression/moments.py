"""The first pass: cross-products about an origin near the means, so that few digits cancel."""

import math
from typing import NamedTuple

from .._backend.devices import Array, device_of
from .._backend.linalg import diagonal, matmul
from .._backend.products import cross_products, work_cells
from .passes import Block, Rows, Sums

HEAD_ROWS = 16
# An origin is moved when the mean's distance from it makes up this share of a sum of squares.
FAR_SHARE = 0.99
MAX_MOVES = 3


class Moments(NamedTuple):
    """Sums over the rows of z = [1, x - origin] and v = y - y_origin, for a stack of fits."""

    origin: Array  # (stack, p)
    y_origin: Array  # (stack, r)
    gram: Array  # z z' (stack, 1 + p, 1 + p)
    cross: Array  # v z' (stack, r, 1 + p)
    y_squares: Array  # (stack, r)
    n_obs: Array  # (stack,), as floats
    log_weights: Array  # (stack,)


class _NotFinite(Exception):
    pass


def measure(rows: Rows) -> Moments:
    """A column that is constant comes out exactly 0, if the model has an intercept."""
    # Another thread may find the gaps first, so this tile may have begun before they were marked.
    marked = rows.job.has_gaps
    try:
        return _measure(rows)
    except _NotFinite:
        if marked:
            raise _out_of_range("large") from None
    rows.job.has_gaps = True
    return measure(rows)


def _out_of_range(how: str) -> ValueError:
    return ValueError(
        f"X or y holds values too {how} to square in float64, whose range is 1e-308 to 1e308. "
        "Change their units: that changes no t value."
    )


def _measure(rows: Rows) -> Moments:
    device, head = rows.device, rows.head(HEAD_ROWS)
    xp, (height, _, columns) = device.xp, head.x.shape
    if not rows.job.problem.model.intercept:
        return _about(
            rows, device.zeros((height, columns)), device.zeros((height, rows.tile.width))
        )
    moments = _about(rows, *_means(head))
    for _ in range(MAX_MOVES):
        gram = moments.gram
        total = gram[:, 0, :1]
        sums = xp.concat([gram[:, 0, 1:], moments.cross[:, :, 0]], axis=1)
        squares = xp.concat([diagonal(gram)[:, 1:], moments.y_squares], axis=1)
        if not xp.any(xp.abs(sums) > xp.sqrt(squares) * xp.sqrt(FAR_SHARE * total)):
            break
        if xp.any((squares == 0) & (sums != 0)):
            raise _out_of_range("small")
        step = xp.where(total > 0, sums / total, 0.0)
        moments = _about(
            rows, moments.origin + step[:, :columns], moments.y_origin + step[:, columns:]
        )
    return moments


def _means(block: Block) -> tuple[Array, Array]:
    device = device_of(block.x)
    xp, (height, count, _) = device.xp, block.x.shape
    if block.weights is None:
        ones = xp.broadcast_to(device.full((1, 1, count), 1.0), (height, 1, count))
        return matmul(ones, block.x)[:, 0, :] / count, matmul(ones, block.y)[:, 0, :] / count
    zeros = (device.zeros((height, values.shape[2])) for values in block[:2])
    gram, cross, _ = cross_products(*block[:3], *zeros)
    total = xp.where(gram[:, 0, :1] > 0, gram[:, 0, :1], 1.0)
    return gram[:, 0, 1:] / total, cross[:, :, 0] / total


def _about(rows: Rows, origin: Array, y_origin: Array) -> Moments:
    device, weighted = rows.device, rows.job.problem.model.weighted
    xp, height = device.xp, origin.shape[0]

    def sums(block: Block) -> Sums:
        x, y, weights, _ = block
        gram, cross, y_squares = cross_products(x, y, weights, origin, y_origin)
        if not math.isfinite(float(xp.sum(diagonal(gram)) + xp.sum(y_squares))):
            raise _NotFinite
        if weights is None or not weighted:  # the weights, if any, are 0 and 1
            return gram, cross, y_squares, gram[:, 0, 0], device.zeros(height)
        used = weights > 0
        logs = xp.sum(xp.log(xp.where(used, weights, 1.0)), axis=1)
        return gram, cross, y_squares, xp.astype(xp.count_nonzero(used, axis=1), xp.float64), logs

    cells = work_cells(device, 1 + origin.shape[1] + y_origin.shape[1])
    return Moments(origin, y_origin, *rows.sum(sums, cells))
