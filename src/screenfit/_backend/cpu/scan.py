"""A scan's passes over a dense or sparse block. Dense cells become floats a tile at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..gram import FULL_LEVERAGE
from . import kernel, strided_rows, summing_kernel

TILE_LENGTH, TILE_LINES = 512, 64  # along and across the block's contiguous axis
ROBUST_CELLS = 1 << 14  # in a tile, of which the robust pass holds three
PAIR_CELLS = 1 << 20
LEAST_ROOM = 1 - FULL_LEVERAGE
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
    (width, rank), tidy = lines.x_coef.shape, np.ascontiguousarray
    weights = tidy(weights)
    inverse, y_coef = np.empty((width, 0)), np.empty((0, width, rank))
    if lines.whitener is not None:  # leverage is b' G^-1 b, a sum over the pairs of b's entries
        first, second = np.triu_indices(rank)
        inverse = (lines.whitener.mT @ lines.whitener)[:, first, second] * (1 + (first != second))
        y_coef = lines.y_coef.transpose(2, 0, 1)
    pieces = []
    for at, by_rows, run in _runs(values, cells):
        fitted = [lines.x_coef[at], 1 / lines.x_squares[at], lines.slope[at].T]
        fitted += [inverse[at], y_coef[:, at]]
        sums = np.zeros((1 + lines.slope.shape[1], at.stop - at.start))  # last: x^2 at leverage 1
        along = min(TILE_LENGTH, sums.shape[1] if by_rows else len(weights))
        across = max(ROBUST_CELLS // along, min(rank, 128))
        height, step = (across, along) if by_rows else (along, across)
        height = min(height, PAIR_CELLS // max(inverse.shape[1], 1) + 1)
        _robust(by_rows, height, step, *run, weights, *map(tidy, fitted), power, sums)
        pieces.append(sums[:-1].T + sums[-1, :, None] * lines.variance[at])
    return np.concatenate(pieces)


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
    by_rows: bool, height: int, width: int, flat: Any, step: int, missing: float, shift: Any,
    used: Any, weights: Any, x_coef: Any, scale: Any, slope: Any, inverse: Any, y_coef: Any,
    power: int, sums: Any,
) -> None:  # fmt: skip
    """Tiles lie as the block does, so that every inner loop runs along memory."""
    rows, gappy = len(weights), len(y_coef) > 0
    basis, y = np.empty((height, x_coef.shape[1])), np.empty((len(slope), height))
    buffers = np.zeros((3, height * width))
    shared, pairs = np.empty(height), np.empty((height, inverse.shape[1]))
    for top in range(0, rows, height):
        bottom = min(top + height, rows)
        some = basis[: bottom - top]
        _unpack(weights[top:bottom], some, y, shared, pairs)
        for left in range(0, len(shift), width):
            right = min(left + width, len(shift))
            x = _product(some, x_coef[left:right], by_rows, buffers[0])
            factor = buffers[1, : x.size].reshape(x.shape)
            fitted = buffers[2, : x.size].reshape(x.shape)
            if gappy:
                _product(pairs[: len(some)], inverse[left:right], by_rows, buffers[2])
            corner = flat[top * step + left :] if by_rows else flat[left * step + top :]
            _weigh(
                by_rows, corner, step, missing, shift[left:], used[top:], scale[left:], shared,
                gappy, power, fitted, x, factor, sums[len(y), left:],
            )  # fmt: skip
            for r in range(len(y)):
                if gappy:
                    _product(some, y_coef[r, left:right], by_rows, buffers[2])
                _add(by_rows, y[r], slope[r, left:], fitted, x, factor, sums[r, left:])


@summing_kernel
def _unpack(weights: Any, basis: Any, y: Any, leverage: Any, pairs: Any) -> None:
    rank = basis.shape[1]
    for i in range(len(basis)):
        total, to = 0.0, 0
        for k in range(rank):
            basis[i, k] = weights[i, k]
            total += basis[i, k] * basis[i, k]
        for r in range(len(y)):
            y[r, i] = weights[i, rank + r]
        leverage[i] = total
        for k in range(rank if pairs.shape[1] else 0):
            for other in range(k, rank):
                pairs[i, to] = basis[i, k] * basis[i, other]
                to += 1


@summing_kernel
def _product(of_rows: Any, of_features: Any, by_rows: bool, buffer: Any) -> Any:
    first, second = (of_rows, of_features) if by_rows else (of_features, of_rows)
    tile = buffer[: len(first) * len(second)].reshape(len(first), len(second))
    np.dot(first, second.T, tile)
    return tile


@summing_kernel
def _weight(x: float, leverage: float, scale: float, power: int) -> tuple[float, float]:
    """What multiplies a row's squared residual, and what multiplies the classical variance."""
    room = 1 - leverage - x * x * scale if power else 1.0
    factor = x * x / (room * room if power == 2 else room)
    return 0.0 if room < LEAST_ROOM else factor, x * x if room < LEAST_ROOM else 0.0


@summing_kernel
def _weigh(
    by_rows: bool, flat: Any, step: int, missing: float, shift: Any, used: Any, scale: Any,
    shared: Any, gappy: bool, power: int, own: Any, x: Any, factor: Any, full: Any,
) -> None:  # fmt: skip
    """Turn the fitted values in `x` into residuals, and fill `factor`."""
    for line in range(len(x)):
        source, left, weights, leverages = flat[line * step :], x[line], factor[line], own[line]
        if by_rows:
            wanted, common = used[line], shared[line]
            for j in range(len(left)):
                value: Any = np.float64(source[j])
                present = wanted & (value == value) & (value != missing)
                left[j] = value = (value - shift[j]) - left[j] if present else 0.0
                weights[j], extra = _weight(
                    value, leverages[j] if gappy else common, scale[j], power
                )
                full[j] += extra
        else:
            origin, unit, total = shift[line], scale[line], 0.0
            for i in range(len(left)):
                value = np.float64(source[i])
                present = used[i] & (value == value) & (value != missing)
                left[i] = value = (value - origin) - left[i] if present else 0.0
                weights[i], extra = _weight(
                    value, leverages[i] if gappy else shared[i], unit, power
                )
                total += extra
            full[line] += total


@summing_kernel
def _add(by_rows: bool, y: Any, slope: Any, fitted: Any, x: Any, factor: Any, sums: Any) -> None:
    for line in range(len(x)):
        left, weights, fit = x[line], factor[line], fitted[line]
        if by_rows:
            own = y[line]
            for j in range(len(left)):
                sums[j] += weights[j] * (own - fit[j] - slope[j] * left[j]) ** 2
        else:
            own, total = slope[line], 0.0
            for i in range(len(left)):
                total += weights[i] * (y[i] - fit[i] - own * left[i]) ** 2
            sums[line] += total


def entry_sums(values: np.ndarray, entries: Any, band: Any, width: int, large: bool) -> Any:
    weights = np.ascontiguousarray(band.weights)
    size = weights.shape[1]
    sums = np.zeros((width, size + 3))  # a feature's sums lie together, to share a cache line
    _sums(entries.rows, entries.columns, values, band.used, weights, sums)
    return sums[:, :size], *sums[:, size:].T.copy()


@kernel
def _sums(rows: Any, columns: Any, values: Any, used: Any, weights: Any, sums: Any) -> None:
    size = weights.shape[1]
    for at in range(len(values)):
        i, j, value = np.uintp(rows[at]), np.uintp(columns[at]), values[at]
        if not used[i]:
            continue
        if value != value:
            sums[j, size + 1] += 1.0
            continue
        for k in range(size):
            sums[j, k] += value * weights[i, k]
        sums[j, size] += value * value
        sums[j, size + 2] += value != 0


def entry_corrections(
    values: np.ndarray, entries: Any, band: Any, lines: Any, power: int, large: bool
) -> np.ndarray:
    (width, rank), count = lines.x_coef.shape, lines.slope.shape[1]
    fitted = np.zeros((width, rank + 2 + 4 * count))
    fitted[:, :rank], fitted[:, rank] = lines.x_coef, 1 / lines.x_squares
    fitted[:, rank + 1] = 1.0 if lines.whitener is None else lines.whitener[:, 0, 0] ** 2
    fitted[:, rank + 2 :: 4], fitted[:, rank + 3 :: 4] = lines.slope, lines.variance
    if lines.y_coef is not None:
        fitted[:, rank + 4 :: 4] = lines.y_coef[:, 0, :]
    weights = np.ascontiguousarray(band.weights)
    _corrections(
        entries.rows, entries.columns, values, band.used, weights, rank, power, 1 - FULL_LEVERAGE,
        fitted,
    )  # fmt: skip
    return fitted[:, rank + 5 :: 4]


@summing_kernel
def _corrections(
    rows: Any, columns: Any, values: Any, used: Any, weights: Any, rank: int, power: int,
    least_room: float, fitted: Any,
) -> None:  # fmt: skip
    """A row of `fitted` has x_coef, 1 / x_squares and the whitener's square.

    Then come, for each response, its slope, variance, y_coef and the sum to add to.
    """
    for at in range(len(values)):
        i, j, value = np.uintp(rows[at]), np.uintp(columns[at]), values[at]
        if not used[i]:
            continue
        zero = leverage = 0.0
        for k in range(rank):
            zero -= weights[i, k] * fitted[j, k]
            leverage += weights[i, k] * weights[i, k]
        x = value + zero if value == value else 0.0
        free = 1 - leverage * fitted[j, rank + 1]
        room = free - x * x * fitted[j, rank] if power else 1.0
        zero_room = free - zero * zero * fitted[j, rank] if power else 1.0
        added = x * x / (room * room if power == 2 else room)
        removed = zero * zero / (zero_room * zero_room if power == 2 else zero_room)
        for r in range(weights.shape[1] - rank):
            own = rank + 2 + 4 * r
            slope, variance = fitted[j, own], fitted[j, own + 1]
            y = weights[i, rank + r] - weights[i, 0] * fitted[j, own + 2]
            more = x * x * variance if room < least_room else added * (y - slope * x) ** 2
            less = removed * (y - slope * zero) ** 2
            fitted[j, own + 3] += more - (
                zero * zero * variance if zero_room < least_room else less
            )
