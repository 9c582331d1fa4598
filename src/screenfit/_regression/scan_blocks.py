"""A block of features on the working device, dense or sparse, and what a scan asks of it."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from .._backend import sparse
from .._backend.devices import Array, Device, namespace, to_host
from .._backend.ops import sum_by, true_cells
from .._backend.schedule import Scheduler
from .._input.parts import MISSING_CODE, Part, as_floats
from .scan_model import NullModel
from .scan_sums import (
    Cells,
    Lines,
    Sums,
    column_sums,
    find_missing,
    robust_sums,
    row_variances,
    take_lines,
)


@dataclass(frozen=True)
class DenseBlock:
    part: Part
    scheduler: Scheduler
    large: bool  # as in `Cells`

    @property
    def device(self) -> Device:
        return self.scheduler.device

    def __getitem__(self, features: slice) -> "DenseBlock":
        return replace(self, part=replace(self.part, data=self.part.data[:, features]))

    def floats(self, features: np.ndarray, rows: slice = slice(None)) -> Array:
        """Some features as the rows of a float64 array, with NaN for missing."""
        return self.part.read_floats(features, self.device, rows).T

    def sums(self, model: NullModel) -> Sums:
        return Sums(*column_sums(self.part.data, self._cells(model), model.weights))

    def gaps(self) -> tuple[Array, Array]:
        """The feature and the row of each missing cell."""
        missing: Array = find_missing(self.part.data, self.part.missing_value)
        return true_cells(missing.T)

    def robust_sums(self, model: NullModel, lines: Lines, power: int) -> Array:
        cells = self._cells(model)
        return robust_sums(self.part.data, cells, model.weights, lines, power)

    def shift(self, model: NullModel) -> Array:
        xp, first = self.device.xp, int(model.rows[0])
        shift = as_floats(self.part.data[first, :], self.part.missing_value)
        return xp.where(xp.isfinite(shift), shift, 0.0)

    def _cells(self, model: NullModel) -> Cells:
        return Cells(self.part.missing_value, self.shift(model), model.used, self.large)


class SparseBlock(DenseBlock):
    """Its part holds a float64 CSC matrix, with NaN for missing. The shift is 0."""

    @cached_property
    def _entries(self) -> sparse.Entries:
        return self.part.read_entries(slice(0, self.part.width), self.device)

    def shift(self, model: NullModel) -> Array:
        return self.device.zeros(self.part.width, self.device.xp.float64)

    def _counted(self, model: NullModel) -> tuple[Array, Array]:
        """The entries' values as they count, and which entries are gaps."""
        xp = self.device.xp
        rows, _, values = self._entries
        gaps = xp.isnan(values)
        if len(model.rows) == self.part.data.shape[0]:
            return xp.where(gaps, 0.0, values), gaps
        used = xp.take(model.used, rows)
        return xp.where(used & ~gaps, values, 0.0), gaps & used

    def sums(self, model: NullModel) -> Sums:
        xp, (height, width) = self.device.xp, self.part.data.shape
        rows, columns, stored = self._entries
        values, gaps = self._counted(model)
        matrix = self.part.data.T
        if xp.any(values != stored):
            matrix = sparse.from_entries(sparse.Entries(columns, rows, values), (width, height))
        terms = (values * values, xp.astype(gaps, xp.float64), xp.astype(values != 0, xp.float64))
        cross = sparse.product(matrix, model.weights, self.device)
        return Sums(cross, *(sum_by(columns, width, term) for term in terms))

    def gaps(self) -> tuple[Array, Array]:
        rows, columns, values = self._entries
        missing = self.device.xp.isnan(values)
        return columns[missing], rows[missing]

    def robust_sums(self, model: NullModel, lines: Lines, power: int) -> Array:
        xp, (height, width) = self.device.xp, self.part.data.shape
        if model.rank == 1:
            return self._robust_sums_from_entries(model, lines, power)
        # Covariates give each zero its own residual and leverage, so every cell must be visited.
        pieces = []
        for tile in self.scheduler.split(width, 10 * height, cpu_bytes=64 << 20):
            values = self.part.read(tile, self.device)
            cells = Cells(
                None, self.device.zeros(values.shape[1], xp.float64), model.used, self.large
            )
            fitted = take_lines(lines, tile)
            pieces.append(robust_sums(values, cells, model.weights, fitted, power))
        return xp.concat(pieces)

    def _robust_sums_from_entries(self, model: NullModel, lines: Lines, power: int) -> Array:
        """With an intercept alone, the zeros of a feature share a fitted value and a leverage."""
        xp, width = self.device.xp, self.part.width
        values, gaps = self._counted(model)
        listed = gaps | (values != 0)
        rows, columns = self._entries.rows[listed], self._entries.columns[listed]
        values, gaps = values[listed], gaps[listed]

        constant = len(model.rows) ** -0.5
        mean = lines.x_coef[:, 0] * constant
        zeros = len(model.rows) - xp.astype(sum_by(columns, width), xp.float64)
        count = len(model.rows) - sum_by(columns, width, xp.astype(gaps, xp.float64))
        x = xp.where(gaps, 0.0, values - xp.take(mean, columns))
        leverage = xp.take(1 / count, columns) + x * x / xp.take(lines.x_squares, columns)
        zero_leverage = 1 / count + mean * mean / lines.x_squares
        pieces = []
        for at in range(len(model.responses)):
            slope, variance = lines.slope[:, at], lines.variance[:, at]
            at_zero = -slope * mean
            if lines.y_coef is not None:
                at_zero += lines.y_coef[:, 0, at] * constant
            y = xp.take(model.weights[:, 1 + at], rows)
            errors = y - xp.take(at_zero, columns) - xp.take(slope, columns) * values
            spread = row_variances(errors, leverage, xp.take(variance, columns), power)
            # Over all rows y sums to 0 and its squares to 1.
            squares = 1 - sum_by(columns, width, y * y) + zeros * at_zero**2
            squares += 2 * at_zero * sum_by(columns, width, y)
            typical = xp.sqrt(xp.maximum(squares, 0.0) / xp.maximum(zeros, 1.0))
            zero_spread = row_variances(typical, zero_leverage, variance, power)
            pieces.append(sum_by(columns, width, x * x * spread) + zeros * mean**2 * zero_spread)
        return xp.stack(pieces, axis=1)


def split_part(part: Part, feature_bytes: float, scheduler: Scheduler) -> list[slice]:
    """Blocks of a part's columns, each of which needs `feature_bytes` beside its cells."""
    if not part.is_sparse:
        per_cell = 1 + part.read_bytes(scheduler.device) + (0 if part.labels is None else 4)
        return scheduler.split(part.width, feature_bytes + part.data.shape[0] * per_cell, 16 << 20)
    ends = np.cumsum(feature_bytes + 120.0 * sparse.entries_per_column(part.data))
    shares = scheduler.split(int(ends[-1]), 1, cpu_bytes=96 << 20)
    cuts = np.searchsorted(ends, [share.stop for share in shares[:-1]])
    edges = np.unique([0, *cuts, part.width]).tolist()
    return [slice(*pair) for pair in pairwise(edges)]


def load_block(part: Part, features: slice, scheduler: Scheduler, large: bool) -> DenseBlock:
    device = scheduler.device
    if not part.is_sparse:
        values = part.read(features, device)
        return DenseBlock(Part(values, None, part.labels, part.missing_value), scheduler, large)
    rows, columns, values = part.read_entries(features, device)
    flipped = sparse.Entries(columns, rows, as_floats(values, part.missing_value))
    shape = (features.stop - features.start, part.data.shape[0])
    return SparseBlock(Part(sparse.from_entries(flipped, shape).T), scheduler, large)


def as_indicators(codes: Array) -> tuple[Array, np.ndarray]:
    """Text as 0 for each column's first level and 1 for its last, and the columns with more."""
    xp, missing = namespace(codes), codes == MISSING_CODE
    high = xp.max(codes, axis=0)
    low = xp.min(xp.where(missing, high, codes), axis=0)
    crowded = np.flatnonzero(to_host(xp.any((codes > low) & (codes < high), axis=0)))
    return xp.astype(codes > low, xp.int8) + MISSING_CODE * xp.astype(missing, xp.int8), crowded
