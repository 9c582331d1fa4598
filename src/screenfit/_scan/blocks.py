"""A block of features on the working device, and what a scan asks of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .._backend import Array, Device, namespace, sparse, to_host, true_cells
from .._blocks import Scheduler
from .._data import ALL, MISSING_CODE, Part
from .null import Band, NullModel, over_bands
from .sums import Cells, Lines, Sums, column_sums, find_missing, joint_sums, robust_sums

OUTVOTED_ROWS = 1 << 14  # among more, a rare value as the shift would swamp the spread
JOINT_MODELS = 6  # from so many, one product for all beats a pass for each


@dataclass(frozen=True)
class Plan:
    """How the blocks of one pass over X are worked on."""

    scheduler: Scheduler  # its threads share out the bands, if there are several
    bands: Sequence[slice]  # of rows
    large: bool  # as in `Cells`
    features: int  # in all of X


@dataclass(frozen=True)
class ScanBlock(ABC):
    plan: Plan

    @property
    def device(self) -> Device:
        return self.plan.scheduler.device

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    def search_bytes(self) -> int:
        """The work space that `gaps` takes for each feature."""
        return 0

    @abstractmethod
    def cut(self, rows: slice, features: slice) -> Self: ...

    @abstractmethod
    def floats(self, features: np.ndarray, rows: slice = ALL) -> Array:
        """Some features as the rows of a float64 array, with NaN for missing."""

    @abstractmethod
    def shift(self, model: NullModel) -> Array:
        """As in `Cells`."""

    @abstractmethod
    def band_sums(self, band: Band, shift: Array) -> Sequence[Array]:
        """The fields of `Sums`, for a block that has the band's rows."""

    @abstractmethod
    def gaps(self) -> tuple[Array, Array]:
        """The feature and the row of each missing cell."""

    @abstractmethod
    def robust_sums(self, model: NullModel, shift: Array, lines: Lines, power: int) -> Array:
        """As the function of that name."""

    def add_up(
        self, model: NullModel, work: Callable[[Self, Band], Sequence[Array]]
    ) -> Sequence[Array]:
        """The sum of `work(block, band)` over the bands of rows."""
        bands, scheduler = self.plan.bands, self.plan.scheduler
        if len(bands) == 1:
            return work(self, model.band(ALL))
        return over_bands(lambda at: work(self.cut(at, ALL), model.band(at)), bands, scheduler)

    def sums(self, models: Sequence[NullModel]) -> list[tuple[Sums, Array]]:
        """For each model, the sums and the shift that they are about."""

        def about(model: NullModel, shift: Array) -> tuple[Sums, Array]:
            return Sums(*self.add_up(model, lambda one, band: one.band_sums(band, shift))), shift

        return [about(model, self.shift(model)) for model in models]

    def lost_sums(self, model: NullModel) -> Sequence[Array]:
        """Over each feature's missing rows: basis' weights (p, rank, rank + m), and y^2 (p, m)."""
        device, rank = self.device, model.rank

        def work(block: ScanBlock, band: Band) -> tuple[Array, Array]:
            (features, rows), weights = block.gaps(), band.weights
            if (
                0 < (count := rows.shape[0]) < weights.shape[0]
            ):  # only the rows with gaps are needed
                weights, rows = device.xp.take(weights, rows, axis=0), device.arange(count)
            entries = sparse.Entries(features, rows, device.full(count, 1.0, device.xp.float64))
            gaps = sparse.from_entries(entries, (block.shape[1], weights.shape[0]))
            lost = [
                sparse.product(gaps, weights[:, k, None] * weights, device) for k in range(rank)
            ]
            squares = sparse.product(gaps, weights[:, rank:] ** 2, device)
            return device.xp.stack(lost, axis=1), squares

        return self.add_up(model, work)


@dataclass(frozen=True)
class DenseScanBlock(ScanBlock):
    part: Part  # if there are several bands, each goes to the device only when it is read

    @property
    def shape(self) -> tuple[int, int]:
        return self.part.data.shape

    @property
    def search_bytes(self) -> int:
        return 4 * self.plan.bands[0].stop

    def cut(self, rows: slice, features: slice) -> Self:
        return replace(self, part=replace(self.part, data=self.part.data[rows, features]))

    def floats(self, features: np.ndarray, rows: slice = ALL) -> Array:
        return self.part.read_floats(features, self.device, rows).T

    def shift(self, model: NullModel) -> Array:
        xp, used = self.device.xp, model.recipe.used

        def row_from(start: int) -> Array:
            at = start + int(used[start:].argmax())
            return self.part.read_floats(ALL, self.device, slice(at, at + 1))[0, :]

        shift = row_from(0)
        if len(used) > OUTVOTED_ROWS:
            middle, late = row_from(len(used) // 3), row_from(2 * len(used) // 3)
            shift = xp.where(middle == late, middle, shift)
        return xp.where(xp.isfinite(shift), shift, 0.0)

    def sums(self, models: Sequence[NullModel]) -> list[tuple[Sums, Array]]:
        if len(models) < JOINT_MODELS:
            return super().sums(models)
        xp, shift = self.device.xp, self.shift(models[0])

        def work(rows: slice) -> Sequence[Array]:
            bands = [model.band(rows) for model in models]
            used = xp.stack([one.used for one in bands])
            values, cells = self.cut(rows, ALL)._read(xp.any(used, axis=0), shift)
            return joint_sums(
                values, cells, xp.concat([one.weights for one in bands], axis=1), used
            )

        cross, *totals = over_bands(work, self.plan.bands, self.plan.scheduler)
        ends = np.cumsum([model.size for model in models]).tolist()
        return [
            (Sums(cross[end - model.size : end, :].T, *(one[at, :] for one in totals)), shift)
            for at, (model, end) in enumerate(zip(models, ends, strict=True))
        ]

    def band_sums(self, band: Band, shift: Array) -> Sequence[Array]:
        return column_sums(*self._read(band.used, shift), band.weights)

    def gaps(self) -> tuple[Array, Array]:
        missing: Array = find_missing(self.part.read(ALL, self.device), self.part.missing_value)
        return true_cells(missing.T)

    def robust_sums(self, model: NullModel, shift: Array, lines: Lines, power: int) -> Array:
        def work(block: DenseScanBlock, band: Band) -> list[Array]:
            return [robust_sums(*block._read(band.used, shift), band.weights, lines, power)]

        return self.add_up(model, work)[0]

    def _read(self, used: Array, shift: Array) -> tuple[Array, Cells]:
        cells = Cells(self.part.missing_value, shift, used, self.plan.large)
        return self.part.read(ALL, self.device), cells


def as_indicators(codes: Array) -> tuple[Array, np.ndarray]:
    """Text as 0 for each column's first level and 1 for its last, and the columns with more."""
    xp, missing = namespace(codes), codes == MISSING_CODE
    high = xp.max(codes, axis=0)
    low = xp.min(xp.where(missing, high, codes), axis=0)
    crowded = np.flatnonzero(to_host(xp.any((codes > low) & (codes < high), axis=0)))
    return xp.astype(codes > low, xp.int8) + MISSING_CODE * xp.astype(missing, xp.int8), crowded
