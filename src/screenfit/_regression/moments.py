"""The first pass: cross-products about one of the fit's own rows.

That removes any large offset as the mean would, but needs no pass of its own, and it makes a
constant column exactly 0. The intercept takes up the rest of the centring.
"""

from typing import NamedTuple

from .._backend.devices import Array, device_of, namespace
from .._backend.linalg import diagonal
from .._backend.ops import all_true, any_true
from .._backend.products import cross_products, work_cells
from .passes import Block, Rows, Sums

HEAD_ROWS = 256


class Moments(NamedTuple):
    """Sums over the rows of z = [1, x - origin] and v = y - y_origin, for a stack of fits."""

    origin: Array  # (stack, p), and 0 without an intercept
    y_origin: Array  # (stack, r)
    gram: Array  # z z' (stack, 1 + p, 1 + p)
    cross: Array  # v z' (stack, r, 1 + p)
    y_squares: Array  # (stack, r)
    n_obs: Array  # (stack,), as floats
    log_weights: Array = None  # their sum (stack,), if the model has weights


class _NotFinite(Exception):
    pass


def measure(rows: Rows) -> Moments:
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


def check_underflow(moments: Moments) -> None:
    """Tell a column whose squares vanished from one that is constant."""
    columns = diagonal(moments.gram), moments.gram[:, 0, :]
    for squares, sums in (columns, (moments.y_squares, moments.cross[:, :, 0])):
        if any_true((squares < 1e-290) & (sums != 0)):
            raise _out_of_range("small")


def _measure(rows: Rows) -> Moments:
    model, xp = rows.job.problem.model, rows.device.xp
    origin, y_origin = _origins(rows)

    def sums(block: Block) -> Sums:
        x, y, weights, _ = block
        gram, cross, y_squares = cross_products(x, y, weights, origin, y_origin)
        if not (all_true(xp.isfinite(diagonal(gram))) and all_true(xp.isfinite(y_squares))):
            raise _NotFinite
        if weights is None or not model.weighted:  # the weights, if any, are 0 and 1
            return gram, cross, y_squares, gram[:, 0, 0]
        used = weights > 0
        logs = xp.sum(xp.log(xp.where(used, weights, 1.0)), axis=1)
        return gram, cross, y_squares, xp.sum(xp.astype(used, xp.float64), axis=1), logs

    cells = work_cells(rows.device, 1 + origin.shape[1], y_origin.shape[1])
    return Moments(origin, y_origin, *rows.sum(sums, cells))


def _origins(rows: Rows) -> Sums:
    """The first row, or the first of the largest weight."""
    head, model = rows.head(HEAD_ROWS), rows.job.problem.model
    xp = rows.device.xp
    if not model.intercept:
        return xp.zeros_like(head.x[:, 0, :]), xp.zeros_like(head.y[:, 0, :])
    if head.weights is None:
        # Copies, which are small enough to stay in the cache, and do not change with the input.
        return xp.asarray(head.x[:, 0, :], copy=True), xp.asarray(head.y[:, 0, :], copy=True)
    found = _heaviest(head)
    if rows.tile.rows > HEAD_ROWS and (model.weighted or not all_true(found[2] > 0)):
        found = rows.sum(_heaviest, 0, _heavier)
    return tuple(xp.where(found[2] > 0, values, 0.0) for values in found[:2])


def _heaviest(block: Block) -> Sums:
    """A row's x, y and weight."""
    if block.weights is None:
        return block.x[:, 0, :], block.y[:, 0, :], namespace(block.x).ones_like(block.y[:, 0, :1])
    device = device_of(block.x)
    fit, row = (
        device.arange(block.x.shape[0])[:, None],
        device.xp.argmax(block.weights, axis=1)[:, None],
    )
    x, y = (one[fit, row, device.arange(one.shape[2])] for one in block[:2])
    return x, y, block.weights[fit, row]


def _heavier(first: Sums, second: Sums) -> Sums:
    xp, later = namespace(first[0]), second[2] > first[2]
    return tuple(xp.where(later, other, one) for one, other in zip(first, second, strict=True))
