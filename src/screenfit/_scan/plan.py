"""Cuts one pass over X into blocks of columns, and a tall X into bands of rows as well."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .._backend import LARGE_CELLS, sparse
from .._blocks import Scheduler
from .._data import MISSING_CODE, Part, Source, as_floats
from .blocks import DenseScanBlock, Plan, ScanBlock, as_indicators
from .null import NullModel
from .sparse import SparseScanBlock

FIT_BYTES = 64  # of one fit's results, and again of the arrays that it passes through
ENTRY_BYTES = 32
ENTRY_CELLS = 8  # a stored entry takes as long as this many dense cells
BAND_ROWS = 1 << 15
BANDED_BYTES = 96 << 20
SAMPLED_ENTRIES = 1 << 14


class ManyLevels(Exception):
    """Its argument is the position, in its block, of a text column with more than two levels."""


class Cut(NamedTuple):
    part: Part
    columns: slice  # of the part
    positions: np.ndarray  # of those columns in X

    def as_numbers(self, block: ScanBlock) -> ScanBlock:
        if self.part.labels is None or not isinstance(block, DenseScanBlock):
            return block
        values, crowded = as_indicators(block.part.data)
        if len(crowded):
            raise ManyLevels(crowded[0])
        return replace(block, part=Part(values, missing_value=MISSING_CODE))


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

    def alone(self) -> "Pass":
        """For a task that has one thread, and its own rows."""
        return replace(self, across=self.across.alone(), down=self.down.alone(), bands=None)

    def cut(self, part: Part) -> list[Cut]:
        positions = part.positions()
        spans = self._sparse_spans(part) if part.is_sparse else self._dense_spans(part)
        return [Cut(part, span, positions[span]) for span in spans]

    def _dense_spans(self, part: Part) -> list[slice]:
        rows, scheduler = part.data.shape[0], self.across
        height = rows if self.bands is None else self.bands[0].stop * self.down.workers
        needed = height * (1 + part.read_bytes(scheduler.device))
        needed += 0 if part.labels is None else 4 * rows
        if self.bands is not None:  # each block makes the weights afresh, so it must be wide
            return scheduler.split(part.width, 4 * self.feature_bytes + needed, BANDED_BYTES)
        # With many responses, wider blocks reread the weights less often.
        room = 32 << 20 if self.feature_bytes > 64 * FIT_BYTES else 16 << 20
        return scheduler.split(part.width, self.feature_bytes + needed, room, 4 * rows)

    def _sparse_spans(self, part: Part) -> list[slice]:
        stored = ENTRY_BYTES * part.data.nnz
        shares = self.across.split(stored + self.feature_bytes * part.width, 1, 32 << 20, 2)
        if len(shares) == 1:
            return [slice(0, part.width)]
        needed = np.full(part.width, float(self.feature_bytes))
        if stored:
            sample = sparse.sample_entry_columns(part.data, SAMPLED_ENTRIES)
            np.add.at(needed, sample, stored / len(sample))
        cuts = np.searchsorted(np.cumsum(needed), [share.stop for share in shares[:-1]])
        return [slice(*pair) for pair in pairwise(np.unique([0, *cuts, part.width]).tolist())]

    def load(self, cut: Cut) -> ScanBlock:
        part, device, height = cut.part, self.across.device, cut.part.data.shape[0]
        plan = Plan(self.down, self.bands or [slice(0, height)], self.large, self.features)
        if part.is_sparse:
            entries = part.read_entries(cut.columns, device)
            entries = entries._replace(values=as_floats(entries.values, part.missing_value))
            return SparseScanBlock(plan, entries, height, len(cut.positions))
        cells = part.data[:, cut.columns] if self.bands else part.read(cut.columns, device)
        return DenseScanBlock(plan, Part(cells, missing_value=part.missing_value))
