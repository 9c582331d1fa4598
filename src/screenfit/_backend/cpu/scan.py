"""A scan's passes over a dense or sparse block. Dense cells become floats a tile at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..gram import FULL_LEVERAGE
from . import kernel, strided_rows, summing_kernel
from .tiles import any_layout

GATHERED_ROWS = 32
TILE_LENGTH, TILE_LINES = 512, 64  # along and across the block's contiguous axis
ROBUST_CELLS = 1 << 14  # in a tile, of which the robust pass holds three
PAIR_CELLS = 1 << 20
LEAST_ROOM = 1 - FULL_LEVERAGE
MANY_WEIGHTS = 64  # from here, the product needs larger tiles to run at full speed


def column_sums(
    cells: np.ndarray, missing_value: float | None, origin: np.ndarray, weighting: Any
) -> tuple[np.ndarray, ...]:
    columns, weights, used = map(np.ascontiguousarray, weighting)
    size, found = columns.shape[1], []
    lines = TILE_LINES if size < MANY_WEIGHTS else 4 * TILE_LINES
    for features, by_rows, place in _contiguous(cells, missing_value, origin, used):
        width = features.stop - features.start
        cross, totals = np.zeros((size, width) if by_rows else (width, size)), np.zeros((4, width))
        add = _sums_by_rows if by_rows else _sums_by_columns
        add(*place, weights, columns, lines, cross, totals)
        found.append((cross.T if by_rows else cross, *totals))
    return tuple(map(np.concatenate, zip(*found, strict=True)))


def column_floats(cells: np.ndarray, columns: np.ndarray, missing_value: float | None) -> Any:
    floats = np.empty((len(columns), len(cells)))
    _gather(cells, columns, np.nan if missing_value is None else float(missing_value), floats)
    return floats


@any_layout(2)
def _gather(cells: np.ndarray, columns: np.ndarray, missing: float, floats: np.ndarray) -> None:
    """A few rows at a time, so that their cache lines and pages serve every column."""
    for top in range(0, len(cells), GATHERED_ROWS):
        for at in range(len(columns)):
            column = np.uintp(columns[at])
            for row in range(top, min(top + GATHERED_ROWS, len(cells))):
                value = np.float64(cells[np.uintp(row), column])
                floats[at, np.uintp(row)] = np.nan if value == missing else value


def robust_sums(
    cells: np.ndarray,
    missing_value: float | None,
    origin: np.ndarray,
    weighting: Any,
    lines: Any,
    covariance: Any,
) -> np.ndarray:
    (width, rank), tidy = lines.x_coef.shape, np.ascontiguousarray
    weights = tidy(weighting.columns)
    inverse, y_coef = np.empty((width, 0)), np.empty((0, width, rank))
    if lines.whitener is not None:  # leverage is b' G^-1 b, a sum over the pairs of b's entries
        first, second = np.triu_indices(rank)
        inverse = (lines.whitener.mT @ lines.whitener)[:, first, second] * (1 + (first != second))
        y_coef = lines.y_coef.transpose(2, 0, 1)
    found = []
    for at, by_rows, place in _contiguous(cells, missing_value, origin, weighting.used):
        fitted = [lines.x_coef[at], 1 / lines.x_squares[at], lines.slope[at].T]
        fitted += [inverse[at], y_coef[:, at]]
        sums = np.zeros((1 + lines.slope.shape[1], at.stop - at.start))  # last: x^2 at leverage 1
        along = min(TILE_LENGTH, sums.shape[1] if by_rows else len(weights))
        across = max(ROBUST_CELLS // along, min(rank, 128))
        height, step = (across, along) if by_rows else (along, across)
        height = min(height, PAIR_CELLS // max(inverse.shape[1], 1) + 1)
        _robust(by_rows, height, step, *place, weights, *map(tidy, fitted), covariance.power, sums)
        found.append(sums[:-1].T + sums[-1, :, None] * lines.variance[at])
    return np.concatenate(found)


def _contiguous(
    cells: np.ndarray, missing_value: float | None, origin: np.ndarray, used: np.ndarray
) -> Iterator[tuple[slice, bool, tuple[Any, ...]]]:
    """Slices of features, whether their memory runs along rows, and the kernels' arguments."""
    by_rows = abs(cells.strides[1]) < abs(cells.strides[0]) and cells.shape[1] > 1
    missing = np.nan if missing_value is None else float(missing_value)
    for first, flat, step, width in strided_rows(cells if by_rows else cells.T, int(by_rows)):
        features = slice(first, first + width)
        yield features, by_rows, (flat, step, missing, np.array(origin[features]), used)


@summing_kernel
def _sums_by_rows(
    flat: Any, step: int, missing: float, origins: Any, used: Any, row_weights: Any, weights: Any,
    lines: int, cross: Any, totals: Any,
) -> None:  # fmt: skip
    rows, size = np.flatnonzero(used), weights.shape[1]
    buffer, products = np.empty(lines * TILE_LENGTH), np.empty(size * TILE_LENGTH)
    for top in range(0, len(rows), lines):
        own_rows = rows[top : top + lines]
        height, own_weights = len(own_rows), weights[own_rows]
        for left in range(0, len(origins), TILE_LENGTH):
            width = min(TILE_LENGTH, len(origins) - left)
            right = left + width
            tile = buffer[: height * width].reshape(height, width)
            origin, squares = origins[left:right], totals[0, left:right]
            cubes, lost, moved = totals[1, left:right], totals[2, left:right], totals[3, left:right]
            for i, row in enumerate(own_rows):
                source, line, weight = flat[row * step + left :], tile[i], row_weights[row]
                for j in range(width):
                    value: Any = np.float64(source[j])
                    absent = (value != value) | (value == missing)
                    value = 0.0 if absent else value - origin[j]
                    line[j] = value
                    square = weight * value * value
                    squares[j] += square
                    cubes[j] += square * value
                    lost[j] += 1.0 if absent else 0.0
                    moved[j] += 1.0 if value != 0 else 0.0
            product = products[: size * width].reshape(size, width)
            np.dot(own_weights.T, tile, product)
            for k in range(size):
                target, addend = cross[k, left:right], product[k]
                for j in range(width):
                    target[j] += addend[j]


@summing_kernel
def _sums_by_columns(
    flat: Any, step: int, missing: float, origins: Any, used: Any, row_weights: Any, weights: Any,
    lines: int, cross: Any, totals: Any,
) -> None:  # fmt: skip
    rows, size = weights.shape
    buffer, products = np.empty(lines * TILE_LENGTH), np.empty((lines, size))
    for left in range(0, len(origins), lines):
        width = min(lines, len(origins) - left)
        for top in range(0, rows, TILE_LENGTH):
            height = min(TILE_LENGTH, rows - top)
            tile, wanted = buffer[: width * height].reshape(width, height), used[top:]
            weight = row_weights[top:]
            for j in range(width):
                source, line, origin = flat[(left + j) * step + top :], tile[j], origins[left + j]
                squares, cubes, lost, moved = 0.0, 0.0, 0, 0
                for i in range(height):
                    value: Any = np.float64(source[i])
                    absent = (value != value) | (value == missing)
                    value = value - origin if wanted[i] & ~absent else 0.0
                    line[i] = value
                    square = weight[i] * value * value
                    squares += square
                    cubes += square * value
                    lost += absent & wanted[i]
                    moved += value != 0
                totals[0, left + j] += squares
                totals[1, left + j] += cubes
                totals[2, left + j] += lost
                totals[3, left + j] += moved
            np.dot(tile, weights[top : top + height], products[:width])
            for j in range(width):
                for k in range(size):
                    cross[left + j, k] += products[j, k]


@summing_kernel
def _robust(
    by_rows: bool, height: int, width: int, flat: Any, step: int, missing: float, origins: Any,
    used: Any, weights: Any, x_coef: Any, scale: Any, slope: Any, inverse: Any, y_coef: Any,
    power: int, sums: Any,
) -> None:  # fmt: skip
    """Tiles lie as the block does, so that every inner loop runs along memory."""
    rows, incomplete = len(weights), len(y_coef) > 0
    basis, y = np.empty((height, x_coef.shape[1])), np.empty((len(slope), height))
    buffers = np.zeros((3, height * width))
    shared, pairs = np.empty(height), np.empty((height, inverse.shape[1]))
    for top in range(0, rows, height):
        bottom = min(top + height, rows)
        some = basis[: bottom - top]
        _unpack(weights[top:bottom], some, y, shared, pairs)
        for left in range(0, len(origins), width):
            right = min(left + width, len(origins))
            x = _product(some, x_coef[left:right], by_rows, buffers[0])
            factor = buffers[1, : x.size].reshape(x.shape)
            fitted = buffers[2, : x.size].reshape(x.shape)
            if incomplete:
                _product(pairs[: len(some)], inverse[left:right], by_rows, buffers[2])
            corner = flat[top * step + left :] if by_rows else flat[left * step + top :]
            _weigh(
                by_rows, corner, step, missing, origins[left:], used[top:], scale[left:], shared,
                incomplete, power, fitted, x, factor, sums[len(y), left:],
            )  # fmt: skip
            for r in range(len(y)):
                if incomplete:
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
    by_rows: bool, flat: Any, step: int, missing: float, origins: Any, used: Any, scale: Any,
    shared: Any, incomplete: bool, power: int, own: Any, x: Any, factor: Any, full: Any,
) -> None:  # fmt: skip
    """Turn the fitted values in `x` into residuals, and fill `factor`."""
    for line in range(len(x)):
        source, left, weights, leverages = flat[line * step :], x[line], factor[line], own[line]
        if by_rows:
            wanted, common = used[line], shared[line]
            for j in range(len(left)):
                value: Any = np.float64(source[j])
                present = wanted & (value == value) & (value != missing)
                left[j] = value = (value - origins[j]) - left[j] if present else 0.0
                weights[j], extra = _weight(
                    value, leverages[j] if incomplete else common, scale[j], power
                )
                full[j] += extra
        else:
            origin, unit, total = origins[line], scale[line], 0.0
            for i in range(len(left)):
                value = np.float64(source[i])
                present = used[i] & (value == value) & (value != missing)
                left[i] = value = (value - origin) - left[i] if present else 0.0
                weights[i], extra = _weight(
                    value, leverages[i] if incomplete else shared[i], unit, power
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


def entry_sums(values: np.ndarray, entries: Any, weighting: Any, width: int) -> Any:
    columns, weights, used = map(np.ascontiguousarray, weighting)
    size = columns.shape[1]
    sums = np.zeros((width, size + 4))  # a feature's sums lie together, to share a cache line
    _sums(entries.rows, entries.columns, values, used, weights, columns, sums)
    return sums[:, :size], *sums[:, size:].T.copy()


@kernel
def _sums(
    rows: Any, columns: Any, values: Any, used: Any, row_weights: Any, weights: Any, sums: Any
) -> None:
    size = weights.shape[1]
    for at in range(len(values)):
        i, j, value = np.uintp(rows[at]), np.uintp(columns[at]), values[at]
        if not used[i]:
            continue
        if value != value:
            sums[j, size + 2] += 1.0
            continue
        for k in range(size):
            sums[j, k] += value * weights[i, k]
        square = row_weights[i] * value * value
        sums[j, size] += square
        sums[j, size + 1] += square * value
        sums[j, size + 3] += value != 0
