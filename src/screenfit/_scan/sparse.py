"""A block of sparse features, whose passes visit the stored entries alone. Their shift is 0.

A robust sum is taken as if every cell were 0, and then corrected at the stored entries.

A row with basis b, leverage h and residual r leaves t = -b'c of such a feature, and adds

    t^2 (r - slope t)^2 / (1 - h - t^2 / S)^power

where c and S are the feature's coordinates and squared residual length. With the constant as the
only basis, t and h are the same on all rows. Otherwise t is small if the feature is rare, and the
sum to fourth order in t is a polynomial in c whose coefficients all features share.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from .._backend import (
    LARGE_CELLS,
    Array,
    device_of,
    fusable,
    namespace,
    put_block,
    sparse,
    sum_by,
    to_host,
)
from .._blocks import Scheduler
from .._data import ALL, Part
from .blocks import DenseScanBlock, ScanBlock
from .null import Band, NullModel, over_bands
from .sums import Lines, row_variances

ROUNDING = 1e-14  # of a sum over rows, to be multiplied by the inflation that leverage gives it
LARGEST_SHARE = 0.1  # of a row's 1 - h that t^2 / S may take, for the series' bound to hold
MOMENT_BYTES = 16 << 20
TILE_BYTES = 2 << 20

TOLERANCE = 1e-9  # of a robust sum: one that may be further out is redone cell by cell
RUN_BYTES = 32 << 20


class ZeroSums(NamedTuple):
    total: Array  # (p, m)
    error: Array  # a bound, which is infinite or NaN where the total does not apply


class ZeroMoments(NamedTuple):
    """Sums over rows, with g = (1 - h)^-power and P the products of each two entries of b."""

    highest: Array  # the largest h
    noise: Array  # of g r^2 P, for each response
    cubic: Array  # of g r b P'
    signal: Array  # of g P P'
    tilt: Array  # of g r^2 P P' / (1 - h)


def zero_sums(block: ScanBlock, model: NullModel, lines: Lines, power: int) -> ZeroSums | None:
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


def _moments(model: NullModel, power: int, scheduler: Scheduler) -> ZeroMoments:
    xp, rank, count = scheduler.device.xp, model.rank, len(model.responses)

    def measure(rows: slice) -> ZeroMoments:
        weights = model.band(rows).weights.T
        basis, y = weights[:rank, :], weights[rank:, None, :]
        leverage, pairs = xp.sum(basis * basis, axis=0), _pairs(basis)
        weight = (1 - leverage) ** -power
        rooted = pairs * xp.sqrt(weight)
        tilted = rooted * (y / xp.sqrt(1 - leverage))
        return ZeroMoments(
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
    return ZeroMoments(*over_bands(measure, bands, scheduler, merge))


def _series(
    moments: ZeroMoments, rows: int, lines: Lines, power: int, scheduler: Scheduler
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


@dataclass(frozen=True)
class SparseScanBlock(ScanBlock):
    entries: sparse.Entries  # float64, with NaN for missing
    height: int
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    def cut(self, rows: slice, features: slice) -> Self:
        entries, sizes = self.entries, []
        for axis, span, size in (("rows", rows, self.height), ("columns", features, self.width)):
            start, stop, _ = span.indices(size)
            sizes.append(stop - start)
            if stop - start < size:
                entries = entries.take(axis, self.device.arange(start, stop), size)
        return replace(self, entries=entries, height=sizes[0], width=sizes[1])

    def _take(self, features: np.ndarray) -> Self:
        entries = self.entries.take("columns", self.device.put(features), self.width)
        return replace(self, entries=entries, width=len(features))

    def _dense(self) -> Array:
        rows, columns, values = self.entries
        return sparse.Entries(columns, rows, values).to_dense((self.width, self.height))

    def floats(self, features: np.ndarray, rows: slice = ALL) -> Array:
        return self._take(features).cut(rows, ALL)._dense()

    def shift(self, model: NullModel) -> Array:
        return self.device.zeros(self.width, self.device.xp.float64)

    def band_sums(self, band: Band, shift: Array) -> Sequence[Array]:
        return entry_sums(self.entries.values, self.entries, band, self.width, self.plan.large)

    def gaps(self) -> tuple[Array, Array]:
        rows, columns, values = self.entries
        missing = self.device.xp.isnan(values)
        return columns[missing], rows[missing]

    def robust_sums(self, model: NullModel, shift: Array, lines: Lines, power: int) -> Array:
        xp, scheduler = self.device.xp, self.plan.scheduler

        def work(block: SparseScanBlock, band: Band) -> list[Array]:
            entries = block.entries
            return [entry_corrections(entries.values, entries, band, lines, power, self.plan.large)]

        total, wanted = xp.zeros_like(lines.slope), xp.isfinite(lines.slope)
        if (zeros := zero_sums(self, model, lines, power)) is not None:
            total = zeros.total + self.add_up(model, work)[0]
            wanted &= ~(zeros.error <= TOLERANCE * total)
            if model.cov == "guarded":  # which has no use for a sum under the classical one
                wanted &= ~(total + zeros.error <= lines.variance * lines.x_squares[:, None])
        features = to_host(xp.nonzero(xp.any(wanted, axis=1))[0])
        if not len(features):
            return total
        rest = self._take(features)
        plan = replace(
            self.plan, large=self.plan.large or len(features) * self.height > LARGE_CELLS
        )
        for tile in scheduler.split(len(features), 8 * self.height, 16 << 20):
            at = self.device.put(features[tile])
            fitted = Lines(*(one if one is None else xp.take(one, at, axis=0) for one in lines))
            block = DenseScanBlock(plan, Part(rest.cut(ALL, tile)._dense().T))
            found = block.robust_sums(model, xp.take(shift, at), fitted, power)
            total = put_block(total, at, ALL, found)
        return total


def _large(*arguments: Any) -> bool:
    return bool(arguments[-1])


@fusable("scan", when=_large)
def entry_sums(
    values: Array, entries: sparse.Entries, band: Band, width: int, large: bool
) -> tuple[Array, ...]:
    """The fields of `Sums`."""
    device = device_of(values)
    xp, pieces = device.xp, []
    for rows, columns, stored in _runs(entries, 64):
        gaps = xp.isnan(stored)
        lost = device.zeros(width, xp.float64)
        if xp.any(gaps) or not xp.all(band.used):
            used = xp.take(band.used, rows)
            stored = xp.where(used & ~gaps, stored, 0.0)
            lost = sum_by(columns, width, xp.astype(gaps & used, xp.float64))
        shape = (width, band.used.shape[0])
        matrix = sparse.from_entries(sparse.Entries(columns, rows, stored), shape)
        cross = sparse.product(matrix, band.weights, device)
        moved = sum_by(columns, width, xp.astype(stored != 0, xp.float64))
        pieces.append((cross, sum_by(columns, width, stored * stored), lost, moved))
    return tuple(sum(field[1:], field[0]) for field in zip(*pieces, strict=True))


@fusable("scan", when=_large)
def entry_corrections(
    values: Array, entries: sparse.Entries, band: Band, lines: Lines, power: int, large: bool
) -> Array:
    """What the stored entries add to `robust_sums`, less what zeros in their place would.

    Gaps are allowed for only where the basis is the constant alone.
    """
    device, (width, rank), count = device_of(values), lines.x_coef.shape, lines.slope.shape[1]
    xp, total = device.xp, device.zeros(width * count, device.xp.float64)
    for rows, columns, stored in _runs(entries, 64 + 32 * rank + 80 * count):
        weights = xp.take(band.weights, rows, axis=0)
        basis, y = weights[:, :rank], weights[:, rank:]
        x_coef, x_squares, slope, variance = (xp.take(one, columns, axis=0) for one in lines[:4])
        zero, leverage = -xp.vecdot(basis, x_coef), xp.vecdot(basis, basis)
        if lines.y_coef is not None and lines.whitener is not None:
            y = y - basis[:, :1] * xp.take(lines.y_coef[:, 0, :], columns, axis=0)
            leverage *= xp.take(lines.whitener[:, 0, 0], columns) ** 2
        actual = xp.where(xp.take(band.used, rows) & ~xp.isnan(stored), stored + zero, 0.0)
        added, removed = (
            x * x * row_variances(y - slope * x, share, variance, power)
            for x in (actual[:, None], zero[:, None])
            for share in [leverage[:, None] + x * x / x_squares[:, None]]
        )
        cell = xp.astype(columns, xp.int64)[:, None] * count + device.arange(count)
        total += sum_by(xp.reshape(cell, (-1,)), width * count, xp.reshape(added - removed, (-1,)))
    return xp.reshape(total, (width, count))


def _runs(entries: sparse.Entries, entry_bytes: int) -> Iterator[sparse.Entries]:
    device, count = device_of(entries.values), entries.values.shape[0]
    step = (RUN_BYTES if device.threaded else device.work_bytes() // 4) // entry_bytes + 1
    for start in range(0, max(count, 1), step):
        yield sparse.Entries(*(one[start : min(start + step, count)] for one in entries))
