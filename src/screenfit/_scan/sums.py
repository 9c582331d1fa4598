"""The two passes that a scan makes over a dense block. Each has fused kernels.

With B an orthonormal basis of the covariates and r a response's residual, a feature x needs only
B'x, r'x and x'x: its own residual has squared length x'x - |B'x|^2, and its slope is r'x over that.
Robust errors take a second pass, which weighs each row's squared residual.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .._backend import (
    FULL_LEVERAGE,
    Array,
    all_true,
    any_true,
    device_of,
    fusable,
    is_kind,
    namespace,
)

TILE_CELLS = 1 << 16


class Cells(NamedTuple):
    """How the cells of a block count: x - shift, or 0 where x is missing or the row is unused."""

    missing_value: float | None
    shift: Array  # (p,), float64: keeps an offset from swamping the spread
    used: Array  # (n,), bool
    large: bool  # whether the whole scan repays loading a kernel, however small this block is


class Sums(NamedTuple):
    cross: Array  # (p, rank + m): products with the model's weights
    squares: Array  # (p,)
    gaps: Array  # (p,): how many cells in used rows are missing, as float64
    moved: Array  # (p,): how many cells count as other than 0, as float64


class Lines(NamedTuple):
    """The fitted model of each feature and response, in the coordinates of the basis."""

    x_coef: Array  # (p, rank): the feature on the basis
    x_squares: Array  # (p,): the squared length of what is left of the feature
    slope: Array  # (p, m)
    variance: Array  # (p, m): the classical s^2
    # Both are None without gaps. With them, the basis is no longer orthonormal on a feature's rows.
    y_coef: Array | None  # (p, rank, m): the responses' residuals on the basis
    whitener: Array | None  # (p, rank, rank): lower triangular, makes it orthonormal again


class Fits(NamedTuple):
    """One row for each feature. NaN marks a feature that cannot be fitted."""

    coef: Array  # (p, m)
    stderr: Array  # (p, m)
    correlation: Array  # (p, m)
    n_obs: Array  # (p,), float64
    df: Array  # (p,), float64


def _large(_: Array, cells: Cells, *__: Any) -> bool:
    return cells.large


@fusable("scan", when=_large)
def column_sums(values: Array, cells: Cells, weights: Array) -> tuple[Array, ...]:
    """The fields of `Sums`."""
    cross, *totals = joint_sums(values, cells, weights, cells.used[None, :])
    return cross.T, *(one[0, :] for one in totals)


def joint_sums(values: Array, cells: Cells, weights: Array, used: Array) -> tuple[Array, ...]:
    """The fields of `Sums` with features last, for each of some row sets `used` (sets, n).

    `weights` holds those of all the sets side by side, and `cells.used` is their union.
    """
    xp, pieces = namespace(values), []
    ones = xp.astype(used, xp.float64)  # a product sums down columns faster than `sum` does
    # Whole numbers below 2^24 are exact in float32, whose products take half the time.
    counter = xp.astype(used, xp.float32 if used.shape[1] < 1 << 24 else xp.float64)
    wide = min(4 * weights.shape[1], 256)  # wider tiles reread the weights less often
    for _, centred, gaps in _centred_tiles(values, cells, 1, wide):
        cross, moved = weights.T @ centred, counter @ xp.astype(centred != 0, counter.dtype)
        lost = xp.zeros_like(moved) if gaps is None else counter @ xp.astype(gaps, counter.dtype)
        centred *= centred
        pieces.append((cross, ones @ centred, lost, moved))
    fields = zip(*pieces, strict=True)
    whole = pieces[0] if len(pieces) == 1 else [xp.concat(field, axis=1) for field in fields]
    return tuple(xp.astype(field, xp.float64, copy=False) for field in whole)


@fusable("scan", when=_large)
def robust_sums(values: Array, cells: Cells, weights: Array, lines: Lines, power: int) -> Array:
    """The sum over rows of (feature's residual)^2 * `row_variances`, of shape (p, m)."""
    xp = namespace(values)
    rank = lines.x_coef.shape[1]
    basis, responses = weights[:, :rank], weights[:, rank:].T[..., None]
    leverage, ones = xp.sum(basis * basis, axis=1, keepdims=True), xp.ones_like(weights[:, 0])
    pieces = []
    depth = responses.shape[0] + (0 if lines.whitener is None else rank)
    for tile, x, gaps in _centred_tiles(values, cells, depth):
        x_coef, x_squares, slope, variance = (one[tile, ...] for one in lines[:4])
        x -= basis * x_coef.T if rank == 1 else basis @ x_coef.T
        if gaps is not None:
            x = xp.where(gaps, 0.0, x)
        errors = x * -slope.T[:, None, :]
        errors += responses
        if lines.y_coef is not None and lines.whitener is not None:
            y_coef, whitener = lines.y_coef[tile, ...], lines.whitener[tile, ...]
            errors -= basis @ xp.permute_dims(y_coef, (2, 1, 0))
            leverage = xp.sum((basis @ xp.permute_dims(whitener, (1, 2, 0))) ** 2, axis=0)
        x *= x
        total = x * (1 / x_squares)
        total += leverage
        spread = row_variances(errors, total, variance.T[:, None, :], power)
        spread *= x
        pieces.append((ones @ spread).T)
    return xp.concat(pieces)


def row_variances(errors: Array, leverage: Array, variance: Array, power: int) -> Array:
    """Each row's own estimate of its variance, with the classical one where leverage is 1."""
    xp, spread = namespace(errors), errors * errors
    if power:
        room = 1 - leverage
        if power == 2:
            room *= room
        spread /= room
        if xp.any(full := leverage > FULL_LEVERAGE):
            return xp.where(full, variance, spread)
    return spread


def choose_error(cov: str, classical: Array, robust: Array, n_over_df: Array) -> Array:
    if cov == "guarded":
        return namespace(robust).maximum(classical, robust)
    return robust * n_over_df if cov == "HC1" else robust


def find_missing(values: Array, missing_value: float | None) -> Array | None:
    """A mask of the missing cells, or None if this dtype can hold none."""
    xp = namespace(values)
    if values.dtype == xp.float64 or is_kind(values, "real floating"):
        absent = xp.isnan(values)
        return absent if missing_value is None else absent | (values == missing_value)
    limits = xp.iinfo(values.dtype)
    if missing_value is None or missing_value % 1 or not limits.min <= missing_value <= limits.max:
        return None
    return values == int(missing_value)


def _centred_tiles(
    values: Array, cells: Cells, depth: int, least: int = 1
) -> Iterator[tuple[slice, Array, Array | None]]:
    """Ranges of columns, their cells as they count, and a mask of the gaps if there are any.

    A tile's float arrays, `depth` deep, suit the CPU's cache or fill a share of a GPU's work space.
    """
    device, (rows, width) = device_of(values), values.shape
    xp, used = device.xp, None if all_true(cells.used) else cells.used[:, None]
    room = TILE_CELLS if device.threaded else device.work_bytes() // 256
    step = max(room // (rows * depth), min(least, 16 * room // rows), 1)
    for start in range(0, width, step):
        tile = slice(start, min(start + step, width))
        centred = xp.astype(values[:, tile], xp.float64)
        gaps = find_missing(
            centred if values.dtype == xp.float64 else values[:, tile], cells.missing_value
        )
        centred -= cells.shift[tile]
        if gaps is None or not any_true(gaps):
            yield tile, centred if used is None else xp.where(used, centred, 0.0), None
        elif used is None:
            yield tile, xp.where(gaps, 0.0, centred), gaps
        else:
            yield tile, xp.where(used & ~gaps, centred, 0.0), gaps & used
