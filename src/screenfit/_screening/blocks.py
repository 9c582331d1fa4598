"""Cuts the columns into blocks whose tables fit the work space."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._backend.devices import Device
from .._backend.ops import item_bytes
from .._backend.schedule import Scheduler
from .._backend.sparse import sample_entry_columns
from .._input.parts import Part
from .coded import SparseBlock

FEATURE_BYTES = 240  # one feature's statistics and their temporaries
CELL_BYTES = 8
ENTRY_BYTES = 16
PIECE_CELLS = 1 << 19  # as many cells as take the time of one more round of statistics
DENSE_BLOCK_BYTES = 24 << 20
LEAST_COLUMNS = 2048
SPARSE_BLOCK_BYTES = 128 << 20  # each block of a CSR matrix visits every row, so they are few


class Block(NamedTuple):
    part: Part
    columns: slice

    def positions(self, columns: np.ndarray) -> np.ndarray:
        """Where some of the part's columns are in the input."""
        return columns if self.part.columns is None else self.part.columns[columns]

    def load(self, device: Device) -> Any:
        if self.part.is_sparse:
            return SparseBlock(self.part, self.columns, device)
        return self.part.read(self.columns, device)


def split_dense(part: Part, table_bytes: int, scheduler: Scheduler, passes: int) -> list[slice]:
    rows = part.data.shape[0]
    work = table_bytes + rows * part.read_bytes(scheduler.device)
    # Large tables would leave rows too short to count at speed.
    room = min(max(DENSE_BLOCK_BYTES, LEAST_COLUMNS * table_bytes), 3 * DENSE_BLOCK_BYTES)
    return scheduler.split(part.width, work, room, passes * rows * item_bytes(part.data))


def split_sparse(part: Part, column_bytes: int, scheduler: Scheduler, passes: int) -> list[slice]:
    """Blocks of about equal work space, though some columns hold far more than others."""
    matrix = part.data
    stored = (ENTRY_BYTES + item_bytes(matrix.data)) * matrix.nnz
    total = column_bytes * part.width + stored
    count = len(scheduler.split(total, 1, SPARSE_BLOCK_BYTES, passes))
    if count == 1:
        return [slice(0, part.width)]
    sample = np.concatenate([[0], sample_entry_columns(matrix, 64 * count), [part.width]])
    used = column_bytes * sample + np.linspace(0, stored, len(sample))
    edges = np.unique(np.interp(np.linspace(0, total, count + 1), used, sample).round())
    return [slice(int(start), int(stop)) for start, stop in pairwise(edges)]


def split_by_cost(costs: np.ndarray, scheduler: Scheduler) -> list[slice]:
    """Runs of columns that fit the work space, given the bytes that each column needs."""
    used = costs.cumsum()
    marks = [run.stop for run in scheduler.split(int(used[-1]), 1, SPARSE_BLOCK_BYTES)]
    edges = np.unique([0, *used.searchsorted(marks, "right")])
    return [slice(int(start), int(stop)) for start, stop in pairwise(edges)]


def group_by_levels(levels: np.ndarray, classes: int) -> Iterator[np.ndarray]:
    """Groups of columns whose tables can be padded to one size with little waste."""
    columns, waste, low = np.bincount(levels), 0, 0
    present = np.flatnonzero(columns).tolist()
    for count, following in pairwise(present):
        waste += columns[low : count + 1].sum() * (following - count)
        if waste * classes > PIECE_CELLS:
            yield np.flatnonzero((levels >= low) & (levels <= count))
            waste, low = 0, count + 1
    yield np.flatnonzero(levels >= low)
