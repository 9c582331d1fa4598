"""The products of dense cells with the columns of a regression, in one pass.

With B an orthonormal basis of the covariates and r a response's residual, a feature x needs only
B'x, r'x and x'x: its own residual has squared length x'x - |B'x|^2, and its slope is r'x over that.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._backend import (
    Array,
    Device,
    Namespace,
    all_true,
    any_true,
    device_of,
    fusable,
    is_kind,
    is_large,
    namespace,
    pick,
    slices,
    sort_rows,
)
from ..source import as_floats

EXACT_ROWS = 1 << 24  # float32 holds every count up to here
TILE_CELLS = 1 << 16
JOINT_WEIGHTINGS = 6  # from so many, one product for all beats a pass for each
VOTED_ROWS, VOTERS = 1000, 15  # on this many rows, the origin is the median of that many


class Weighting(NamedTuple):
    """The rows of one regression, and the columns that every feature is to be multiplied by."""

    columns: Array  # (rows, k), and 0 on the rows that are not used
    weights: Array  # (rows,), likewise
    used: Array  # (rows,), bool


class Products(NamedTuple):
    """Sums over the rows in use of x - origin, which counts as 0 where x is missing.

    The origin keeps an offset from swamping the spread. If one value fills nearly all of a long
    column, it is that value. All fields are float64, with one entry for each column of the block.
    """

    origin: Array
    cross: Array  # (columns, k): with the weighting's columns
    squares: Array  # weighted
    cubes: Array  # weighted; a kernel may leave them 0 if every row in use has weight 1
    missing: Array  # how many cells are missing
    moved: Array  # how many others differ from the origin

    def take(self, columns: slice) -> "Products":
        return Products(*(field[columns, ...] for field in self))


def tiles(count: int, rows: int, device: Device, size: float = 1, least: int = 1) -> list[slice]:
    """Slices of `count` columns, whose floats suit the CPU's cache or a GPU's work space.

    `size` makes them so many times larger, and they have `least` columns if that is within reason.
    """
    room = TILE_CELLS * size if device.threaded else device.work_bytes() // 256
    step = max(int(room // rows), min(least, int(16 * room // rows)), 1)
    return slices(0, count, step)


def exact_dtype(xp: Namespace, rows: int) -> Any:
    """The narrowest float in which a product counts this many rows exactly."""
    return xp.float32 if rows <= EXACT_ROWS else xp.float64


def dense_products(
    cells: Array, missing_value: float | None, weightings: Sequence[Weighting]
) -> list[Products]:
    origin = median_origin(as_floats(pick(cells, voting_rows(cells.shape[0])), missing_value))
    if len(weightings) < JOINT_WEIGHTINGS:
        return [
            Products(origin, *column_sums(cells, missing_value, origin, one)) for one in weightings
        ]
    cross, *totals = _joint_sums(cells, missing_value, origin, weightings)
    ends = np.cumsum([0, *(one.columns.shape[1] for one in weightings)]).tolist()
    return [
        Products(origin, cross[ends[at] : ends[at + 1], :].T, *(one[at, :] for one in totals))
        for at in range(len(weightings))
    ]


def voting_rows(rows: int) -> np.ndarray:
    """The rows whose values decide each column's origin."""
    return np.linspace(0, rows - 1, 1 if rows < VOTED_ROWS else VOTERS).astype(int)


def median_origin(sample: Array) -> Array:
    """The middle value in each column of the voting rows, or 0 if all of them are NaN."""
    xp, origin = namespace(sample), sample[0, :]
    if sample.shape[0] > 1:
        middle = xp.count_nonzero(sample == sample, axis=0)[:, None] // 2
        origin = xp.take_along_axis(sort_rows(sample.T), middle, axis=1)[:, 0]
    return xp.where(xp.isfinite(origin), origin, 0.0)


@fusable("scan", when=lambda cells, *_: is_large(cells.size))
def column_sums(
    cells: Array, missing_value: float | None, origin: Array, weighting: Weighting
) -> tuple[Array, ...]:
    """The fields of `Products` after the origin."""
    cross, *totals = _joint_sums(cells, missing_value, origin, [weighting])
    return cross.T, *(one[0, :] for one in totals)


def _joint_sums(
    cells: Array, missing_value: float | None, origin: Array, weightings: Sequence[Weighting]
) -> list[Array]:
    """The cross products (k, columns) of all weightings, and the totals (weightings, columns)."""
    device, (rows, width), found = device_of(cells), cells.shape, []
    xp, columns = device.xp, [one.columns for one in weightings]
    columns = (columns[0] if len(columns) == 1 else xp.concat(columns, axis=1)).T
    weights = xp.stack([one.weights for one in weightings])
    used = xp.stack([one.used for one in weightings])
    counter = xp.astype(used, exact_dtype(xp, rows))  # a product is the fastest count
    counted = xp.any(used, axis=0)[:, None]
    # Wider tiles reread the weights less often.
    for tile in tiles(width, rows, device, least=min(4 * columns.shape[0], 256)):
        centred = xp.astype(cells[:, tile], xp.float64)
        centred -= origin[tile]
        absent = find_missing(cells[:, tile], missing_value)
        lost = device.zeros((len(weightings), centred.shape[1]), counter.dtype)
        if absent is not None and any_true(absent):
            centred, lost = xp.where(absent, 0.0, centred), counter @ xp.astype(absent, lost.dtype)
        if not all_true(counted):  # the other rows may hold infinity
            centred = xp.where(counted, centred, 0.0)
        moved = counter @ xp.astype(centred != 0, counter.dtype)
        cross, powers = columns @ centred, centred * centred
        squares = weights @ powers
        powers *= centred
        found.append((cross, squares, weights @ powers, lost, moved))
    whole = (xp.concat(field, axis=1) for field in zip(*found, strict=True))
    return [xp.astype(field, xp.float64, copy=False) for field in whole]


def find_missing(cells: Array, missing_value: float | None) -> Array | None:
    """A mask of the missing cells, or None if this dtype can hold none."""
    xp = namespace(cells)
    if is_kind(cells, "real floating"):
        absent = xp.isnan(cells)
        return absent if missing_value is None else absent | (cells == missing_value)
    limits = xp.iinfo(cells.dtype)
    if missing_value is None or missing_value % 1 or not limits.min <= missing_value <= limits.max:
        return None
    return cells == int(missing_value)
