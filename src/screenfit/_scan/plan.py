"""Cuts one pass over X into blocks of columns, and a tall X into bands of rows as well."""

from collections.abc import Sequence
from dataclasses import dataclass

from .._backend import LARGE_CELLS
from .._blocks import Cost, Scheduler
from .._data import MISSING_CODE, Block, Part, Source, as_floats
from .blocks import DenseScanBlock, Plan, ScanBlock, as_indicators
from .null import NullModel
from .sparse import SparseScanBlock

FIT_BYTES = 64  # of one fit's results, and again of the arrays that it passes through
ENTRY_BYTES = 12
ENTRY_CELLS = 8  # a stored entry takes as long as this many dense cells
BAND_ROWS = 1 << 15
BANDED_BYTES = 96 << 20


class ManyLevels(Exception):
    """Its argument is the position, in its block, of a text column with more than two levels."""


@dataclass(frozen=True)
class Pass:
    across: Scheduler  # runs the blocks
    down: Scheduler  # runs the bands of a block
    bands: Sequence[slice] | None  # None if blocks are not cut into bands
    feature_bytes: int
    large: bool
    features: int

    @classmethod
    def over(cls, features: Source, models: list[NullModel], scheduler: Scheduler) -> "Pass":
        (rows, width), counts = features.shape, [len(model.responses) for model in models]
        size = sum(model.size for model in models)
        feature_bytes = FIT_BYTES * (sum(counts) + max(counts) + 2) + 16 * size
        sweeps = sum(1 if one.cov == "classical" else len(one.responses) for one in models)
        cells = sum(
            ENTRY_CELLS * part.data.nnz if part.is_sparse else rows * part.width
            for part in features.parts
        )
        large = sweeps * cells > LARGE_CELLS
        dense = not any(part.is_sparse or part.is_stored for part in features.parts)
        # Blocks of whole columns would be too narrow to read at speed.
        tall = dense and rows > BAND_ROWS and scheduler.device.threaded
        if not tall and all(one.held is not None for one in models):
            return cls(scheduler, scheduler, None, feature_bytes, large, width)
        alone = scheduler.alone()
        height = min(BAND_ROWS, max(rows // (2 * scheduler.workers), BAND_ROWS // 32))
        bands = alone.split(rows, 8 * size, min(8 * size * height, 4 << 20) if dense else 16 << 20)
        if not dense:
            return cls(scheduler, alone, bands, feature_bytes, large, width)
        # Progress is shown by the blocks if there are several, and otherwise by the bands.
        many = (4 * feature_bytes + bands[0].stop * scheduler.workers) * width > BANDED_BYTES
        across = Scheduler(scheduler.device, 1, scheduler.progress and many)
        down = Scheduler(scheduler.device, scheduler.workers, scheduler.progress and not many)
        return cls(across, down, bands, feature_bytes, large, width)

    def cost(self, whole: Block) -> Cost:
        if whole.part.is_sparse:
            return Cost(self.feature_bytes, ENTRY_BYTES, passes=2)
        text_bytes = 0 if whole.part.labels is None else 4 * whole.shape[0]
        if self.bands is not None:  # each block makes the weights afresh, so it must be wide
            height = self.bands[0].stop * self.down.workers
            return Cost(4 * self.feature_bytes + text_bytes, 1, 0, BANDED_BYTES, height)
        # With many responses, wider blocks reread the weights less often.
        room = 32 << 20 if self.feature_bytes > 64 * FIT_BYTES else 16 << 20
        return Cost(self.feature_bytes + text_bytes, 1, 4 / whole.visited_cell_bytes, room)

    def load(self, block: Block) -> ScanBlock:
        part, (height, width) = block.part, block.shape
        plan = Plan(self.down, self.bands or [slice(0, height)], self.large, self.features)
        if part.is_sparse:
            entries = block.load()
            entries = entries._replace(values=as_floats(entries.values, part.missing_value))
            return SparseScanBlock(plan, entries, height, width)
        cells = part.data[:, block.columns] if self.bands else block.load()
        if part.labels is None:
            return DenseScanBlock(plan, Part(cells, missing_value=part.missing_value))
        values, crowded = as_indicators(cells)
        if len(crowded):
            raise ManyLevels(crowded[0])
        return DenseScanBlock(plan, Part(values, missing_value=MISSING_CODE))
