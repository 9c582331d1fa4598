"""A block of sparse features, whose passes visit the stored entries alone. Their shift is 0.

A robust sum is taken as if every cell were 0, and then corrected at the stored entries.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from .._backend import sparse
from .._backend.devices import Array, device_of, to_host
from .._backend.fusion import LARGE_CELLS, fusable
from .._backend.ops import put_block, sum_by
from .._input.parts import Part
from .._input.stacks import ALL
from .scan_blocks import Block, DenseBlock
from .scan_model import Band, NullModel
from .scan_sums import Lines, row_variances
from .scan_zeros import zero_sums

TOLERANCE = 1e-9  # of a robust sum: one that may be further out is redone cell by cell
RUN_BYTES = 32 << 20


@dataclass(frozen=True)
class SparseBlock(Block):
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

        def work(block: SparseBlock, band: Band) -> list[Array]:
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
            block = DenseBlock(plan, Part(rest.cut(ALL, tile)._dense().T))
            found = block.robust_sums(model, xp.take(shift, at), fitted, power)
            total = put_block(total, at, ALL, found)
        return total


def _large(*arguments: Any) -> bool:
    return bool(arguments[-1])


@fusable("scan_sparse", when=_large)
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


@fusable("scan_sparse", when=_large)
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
