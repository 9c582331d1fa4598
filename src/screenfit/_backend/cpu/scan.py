"""A scan's passes over a dense block, whose cells become floats a tile at a time."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..gram import FULL_LEVERAGE
from ..sparse import Entries
from . import kernel, strided_rows, summing_kernel

TILE_LENGTH, TILE_LINES = 512, 64  # along and across the block's contiguous axis
LOST = 1 << 32  # what a missing cell adds to the count of cells that differ from the origin
MANY_WEIGHTS = 64  # from here, the product needs larger tiles to run at full speed


def column_sums(
    cells: NDArray, missing_value: float | None, origin: NDArray, weighting: Any
) -> tuple[NDArray, ...]:
    columns, weights, used = map(np.ascontiguousarray, weighting)
    size, found = columns.shape[1], []
    lines = TILE_LINES if size < MANY_WEIGHTS else 4 * TILE_LINES
    by_rows = abs(cells.strides[1]) < abs(cells.strides[0]) and cells.shape[1] > 1
    missing = np.nan if missing_value is None else float(missing_value)
    for first, flat, step, width in strided_rows(cells if by_rows else cells.T, int(by_rows)):
        cross, powers = np.zeros((size, width) if by_rows else (width, size)), np.zeros((2, width))
        counts = np.zeros(width, np.int64)
        add, own = _sums_by_rows if by_rows else _sums_by_columns, np.array(origin[first:][:width])
        add(flat, step, missing, own, used, weights, columns, lines, cross, powers, counts)
        lost, moved = np.array(divmod(counts, LOST), float)
        found.append((cross.T if by_rows else cross, *powers, lost, moved))
    return tuple(map(np.concatenate, zip(*found, strict=True)))


def robust_sums(
    x: NDArray, y: NDArray, slope: Any, leverage: Any, variance: Any, covariance: Any
) -> NDArray:
    sums = np.empty(slope.shape)
    _robust(*map(np.ascontiguousarray, (x, y, slope, leverage, variance)), covariance.power, sums)
    return sums


@summing_kernel
def _robust(
    x: NDArray,
    y: NDArray,
    slope: NDArray,
    leverage: NDArray,
    variance: NDArray,
    power: int,
    sums: NDArray,
) -> None:
    factor = np.empty(x.shape[1])  # of each row's squared residual
    for j in range(len(x)):
        own, others, full = x[j], leverage[j % len(leverage)], 0.0
        for i in range(len(own)):
            square = own[i] * own[i]
            room = 1 - others[i] - square if power else 1.0
            is_full = room < 1 - FULL_LEVERAGE
            factor[i] = 0.0 if is_full else square / (room * room if power == 2 else room)
            full += square if is_full else 0.0
        for r in range(y.shape[1]):
            response, rise, total = y[j % len(y), r], slope[j, r], 0.0
            for i in range(len(own)):
                total += factor[i] * (response[i] - rise * own[i]) ** 2
            sums[j, r] = total + full * variance[j, r]


@summing_kernel
def _sums_by_rows(
    flat: NDArray,
    step: int,
    missing: float,
    origins: NDArray,
    used: NDArray,
    row_weights: NDArray,
    weights: NDArray,
    lines: int,
    cross: NDArray,
    powers: NDArray,
    counts: NDArray,
) -> None:
    rows, size, is_weighted = np.flatnonzero(used), weights.shape[1], (row_weights != used).any()
    buffer, products = np.empty(lines * TILE_LENGTH), np.empty(size * TILE_LENGTH)
    for top in range(0, len(rows), lines):
        own_rows = rows[top : top + lines]
        height, own_weights = len(own_rows), weights[own_rows]
        for left in range(0, len(origins), TILE_LENGTH):
            width = min(TILE_LENGTH, len(origins) - left)
            right = left + width
            tile = buffer[: height * width].reshape(height, width)
            origin, count = origins[left:right], counts[left:right]
            squares, cubes = powers[0, left:right], powers[1, left:right]
            for i, row in enumerate(own_rows):
                source, line, weight = flat[row * step + left :], tile[i], row_weights[row]
                for j in range(width):
                    value: Any = np.float64(source[j])
                    absent = (value != value) | (value == missing)
                    value = 0.0 if absent else value - origin[j]
                    line[j] = value
                    square = weight * value * value
                    squares[j] += square
                    if is_weighted:
                        cubes[j] += square * value
                    count[j] += LOST if absent else 1 if value != 0 else 0
            product = products[: size * width].reshape(size, width)
            np.dot(own_weights.T, tile, product)
            for k in range(size):
                target, addend = cross[k, left:right], product[k]
                for j in range(width):
                    target[j] += addend[j]


@summing_kernel
def _sums_by_columns(
    flat: NDArray,
    step: int,
    missing: float,
    origins: NDArray,
    used: NDArray,
    row_weights: NDArray,
    weights: NDArray,
    lines: int,
    cross: NDArray,
    powers: NDArray,
    counts: NDArray,
) -> None:
    (rows, size), is_weighted = weights.shape, (row_weights != used).any()
    buffer, products = np.empty(lines * TILE_LENGTH), np.empty((lines, size))
    for left in range(0, len(origins), lines):
        width = min(lines, len(origins) - left)
        for top in range(0, rows, TILE_LENGTH):
            height = min(TILE_LENGTH, rows - top)
            tile, counted = buffer[: width * height].reshape(width, height), used[top:]
            weight = row_weights[top:]
            for j in range(width):
                source, line, origin = flat[(left + j) * step + top :], tile[j], origins[left + j]
                squares, cubes, count = 0.0, 0.0, 0
                for i in range(height):
                    value: Any = np.float64(source[i])
                    absent = (value != value) | (value == missing)
                    value = value - origin if counted[i] & ~absent else 0.0
                    line[i] = value
                    square = weight[i] * value * value if is_weighted else value * value
                    squares += square
                    cubes += square * value if is_weighted else 0.0
                    count += LOST if absent & counted[i] else 1 if value != 0 else 0
                powers[0, left + j] += squares
                powers[1, left + j] += cubes
                counts[left + j] += count
            np.dot(tile, weights[top : top + height], products[:width])
            for j in range(width):
                for k in range(size):
                    cross[left + j, k] += products[j, k]


def bin_totals(values: NDArray, half: float) -> tuple[NDArray, NDArray]:
    counts, totals = np.zeros((2, len(values), 2 * math.ceil(half) + 1))
    largest = np.maximum(np.maximum(values.max(axis=1), -values.min(axis=1)), 1e-300)
    _bin(np.ascontiguousarray(values), half / largest, counts, totals)
    return counts, totals


@kernel
def _bin(values: NDArray, scales: NDArray, counts: NDArray, totals: NDArray) -> None:
    middle = counts.shape[1] / 2
    for row in range(len(values)):
        scale = scales[row]
        for value in values[row]:
            place = value * scale + middle
            if place >= 0:  # which NaN is not
                counts[row, np.uintp(place)] += value != 0
                totals[row, np.uintp(place)] += value


def entry_sums(values: NDArray, entries: Entries, weighting: Any, width: int) -> Any:
    size = weighting.columns.shape[1]
    sums = np.zeros((width, size + 4))  # a feature's sums lie together, to share a cache line
    _add_entries((*entries[:2], values), tuple(map(np.ascontiguousarray, weighting)), sums)
    return sums[:, :size], *sums[:, size:].T.copy()


@kernel
def _add_entries(entries: tuple, weighting: tuple, sums: NDArray) -> None:
    (rows, features, values), (columns, weights, used) = entries, weighting
    size = columns.shape[1]
    for at in range(len(values)):
        i, j, value = np.uintp(rows[at]), np.uintp(features[at]), values[at]
        if used[i] and value != value:
            sums[j, size + 2] += 1.0
        elif used[i]:
            for k in range(size):
                sums[j, k] += value * columns[i, k]
            square = weights[i] * value * value
            sums[j, size] += square
            sums[j, size + 1] += square * value
            sums[j, size + 3] += value != 0
