"""A scan's passes over a dense block, which is turned into floats one cached tile at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..products import FULL_LEVERAGE
from . import strided_rows, summing_kernel

TILE_LENGTH, TILE_LINES = 512, 64  # along and across the block's contiguous axis
ROBUST_ROWS, ROBUST_COLUMNS = 256, 64
MANY_WEIGHTS = 64  # from here, the product needs larger tiles to run at full speed


def column_sums(values: np.ndarray, cells: Any, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    weights, size = np.ascontiguousarray(weights), weights.shape[1]
    lines = TILE_LINES if size < MANY_WEIGHTS else 4 * TILE_LINES
    pieces = []
    for features, by_rows, run in _runs(values, cells):
        width = features.stop - features.start
        cross, totals = np.zeros((size, width) if by_rows else (width, size)), np.zeros((3, width))
        (_sums_by_rows if by_rows else _sums_by_columns)(*run, weights, lines, cross, totals)
        pieces.append((cross.T if by_rows else cross, *totals))
    return tuple(map(np.concatenate, zip(*pieces, strict=True)))


def robust_sums(
    values: np.ndarray, cells: Any, weights: np.ndarray, lines: Any, power: int
) -> np.ndarray:
    weights, out = np.ascontiguousarray(weights), np.zeros(lines.slope.shape)
    no_gaps = np.empty((0, 0, 0))
    for features, by_rows, run in _runs(values, cells):
        fitted = (no_gaps if one is None else np.ascontiguousarray(one[features]) for one in lines)
        _robust(by_rows, *run, weights, *fitted, power, 1 - FULL_LEVERAGE, out[features])
    return out


def _runs(values: np.ndarray, cells: Any) -> Iterator[tuple[slice, bool, tuple[Any, ...]]]:
    """Ranges of features, whether their memory runs along rows, and the kernels' arguments."""
    by_rows = abs(values.strides[1]) < abs(values.strides[0]) and values.shape[1] > 1
    missing = np.nan if cells.missing_value is None else float(cells.missing_value)
    for first, flat, step, width in strided_rows(values if by_rows else values.T, int(by_rows)):
        features = slice(first, first + width)
        yield features, by_rows, (flat, step, missing, cells.shift[features], cells.used)


@summing_kernel
def _sums_by_rows(
    flat: Any, step: int, missing: float, shift: Any, used: Any, weights: Any, lines: int,
    cross: Any, totals: Any,
) -> None:  # fmt: skip
    rows, size = weights.shape
    buffer, products = np.empty(lines * TILE_LENGTH), np.empty(size * TILE_LENGTH)
    for top in range(0, rows, lines):
        height = min(lines, rows - top)
        for left in range(0, len(shift), TILE_LENGTH):
            width = min(TILE_LENGTH, len(shift) - left)
            right = left + width
            tile = buffer[: height * width].reshape(height, width)
            origin, squares = shift[left:right], totals[0, left:right]
            gaps, moved = totals[1, left:right], totals[2, left:right]
            for i in range(height):
                source, line = flat[(top + i) * step + left :], tile[i]
                if not used[top + i]:
                    line[:] = 0.0
                    continue
                for j in range(width):
                    value: Any = np.float64(source[j])
                    gap = (value != value) | (value == missing)
                    value = 0.0 if gap else value - origin[j]
                    line[j] = value
                    squares[j] += value * value
                    gaps[j] += 1.0 if gap else 0.0
                    moved[j] += 1.0 if value != 0 else 0.0
            product = products[: size * width].reshape(size, width)
            np.dot(weights[top : top + height].T, tile, product)
            for k in range(size):
                target, addend = cross[k, left:right], product[k]
                for j in range(width):
                    target[j] += addend[j]


@summing_kernel
def _sums_by_columns(
    flat: Any, step: int, missing: float, shift: Any, used: Any, weights: Any, lines: int,
    cross: Any, totals: Any,
) -> None:  # fmt: skip
    rows, size = weights.shape
    buffer, products = np.empty(lines * TILE_LENGTH), np.empty((lines, size))
    for left in range(0, len(shift), lines):
        width = min(lines, len(shift) - left)
        for top in range(0, rows, TILE_LENGTH):
            height = min(TILE_LENGTH, rows - top)
            tile, wanted = buffer[: width * height].reshape(width, height), used[top:]
            for j in range(width):
                source, line, origin = flat[(left + j) * step + top :], tile[j], shift[left + j]
                squares, gaps, moved = 0.0, 0, 0
                for i in range(height):
                    value: Any = np.float64(source[i])
                    gap = (value != value) | (value == missing)
                    value = value - origin if wanted[i] & ~gap else 0.0
                    line[i] = value
                    squares += value * value
                    gaps += gap & wanted[i]
                    moved += value != 0
                totals[0, left + j] += squares
                totals[1, left + j] += gaps
                totals[2, left + j] += moved
            np.dot(tile, weights[top : top + height], products[:width])
            for j in range(width):
                for k in range(size):
                    cross[left + j, k] += products[j, k]


@summing_kernel
def _robust(
    by_rows: bool, flat: Any, step: int, missing: float, shift: Any, used: Any, weights: Any,
    x_coef: Any, x_squares: Any, slope: Any, variance: Any, y_coef: Any, whitener: Any,
    power: int, least_room: float, out: Any,
) -> None:  # fmt: skip
    (rows, size), rank = weights.shape, x_coef.shape[1]
    basis, tile = np.empty((size, ROBUST_ROWS)), np.empty((ROBUST_COLUMNS, ROBUST_ROWS + 8))
    x, shared, own = np.empty(ROBUST_ROWS), np.empty(ROBUST_ROWS), np.empty(ROBUST_ROWS)
    spare, factor = np.empty(ROBUST_ROWS), np.empty(ROBUST_ROWS)
    for top in range(0, rows, ROBUST_ROWS):
        height, wanted = min(ROBUST_ROWS, rows - top), used[top:]
        for i in range(height):
            shared[i] = 0.0
            for k in range(size):
                basis[k, i] = weights[top + i, k]
                shared[i] += basis[k, i] ** 2 if k < rank else 0.0
        for left in range(0, len(shift), ROBUST_COLUMNS):
            width = min(ROBUST_COLUMNS, len(shift) - left)
            _load(flat, step, by_rows, top, height, left, width, tile)
            for j in range(left, left + width):
                line, origin, inverse = tile[j - left], shift[j], 1 / x_squares[j]
                _combine(x_coef[j], basis, height, x)
                if len(whitener):
                    own[:] = 0.0
                    for k in range(rank):
                        _combine(whitener[j, k, : k + 1], basis, height, spare)
                        for i in range(height):
                            own[i] += spare[i] * spare[i]
                leverage, full = own if len(whitener) else shared, 0.0
                for i in range(height):
                    value = line[i]
                    present = wanted[i] & (value == value) & (value != missing)
                    x[i] = value = value - origin - x[i] if present else 0.0
                    room = 1 - leverage[i] - value * value * inverse if power else 1.0
                    divisor = room * room if power == 2 else room
                    factor[i] = 0.0 if room < least_room else value * value / divisor
                    full += value * value if room < least_room else 0.0
                for r in range(size - rank):
                    y, beta, total = basis[rank + r], slope[j, r], 0.0
                    if len(whitener):
                        _combine(y_coef[j, :, r], basis, height, spare)
                        for i in range(height):
                            total += factor[i] * (y[i] - spare[i] - beta * x[i]) ** 2
                    else:
                        for i in range(height):
                            total += factor[i] * (y[i] - beta * x[i]) ** 2
                    out[j, r] += total + full * variance[j, r]


@summing_kernel
def _load(
    flat: Any, step: int, by_rows: bool, top: int, height: int, left: int, width: int, tile: Any
) -> None:
    """Copy part of the block into `tile`, with features as rows."""
    if by_rows:
        for i in range(height):
            source = flat[(top + i) * step + left :]
            for j in range(width):
                tile[j, i] = source[j]
    else:
        for j in range(width):
            source = flat[(left + j) * step + top :]
            for i in range(height):
                tile[j, i] = source[i]


@summing_kernel
def _combine(coef: Any, basis: Any, height: int, out: Any) -> None:
    """out = coef @ basis[:len(coef)], four terms at a time to spare loads and stores."""
    odd = len(coef) % 4
    for i in range(height):
        out[i] = 0.0
    for k in range(odd):
        a = coef[k]
        for i in range(height):
            out[i] += a * basis[k, i]
    for k in range(odd, len(coef), 4):
        a, b, c, d = coef[k], coef[k + 1], coef[k + 2], coef[k + 3]
        p, q, r, s = basis[k], basis[k + 1], basis[k + 2], basis[k + 3]
        for i in range(height):
            out[i] += a * p[i] + b * q[i] + c * r[i] + d * s[i]
