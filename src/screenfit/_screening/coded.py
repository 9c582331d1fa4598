"""Columns whose levels are known, which can be counted against any classes."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .._backend.devices import Array, Device, device_of, namespace
from .._backend.fusion import fusable, is_large
from .._backend.ops import sum_by
from .._backend.sparse import Columns, Entries
from .._input.classes import Classes
from .._input.levels import Levels, entry_codes
from .._input.parts import Part
from .counts import count_entries, count_values, find_values


@dataclass(frozen=True)
class DenseCodes:
    """Cells that each equal one of `values`. Counts have one slot for each value."""

    cells: Array
    values: np.ndarray

    @property
    def slots(self) -> int:
        return len(self.values)

    @property
    def width(self) -> int:
        return int(self.cells.shape[1])

    def count(self, classes: Classes) -> Array:
        return count_values(self.cells, self.values, classes)

    def take_rows(self, rows: Array, height: int) -> "DenseCodes":
        return replace(self, cells=namespace(rows).take(self.cells, rows, axis=0))

    def take(self, columns: Array | slice) -> "DenseCodes":
        if isinstance(columns, slice):
            return replace(self, cells=self.cells[:, columns])
        return replace(self, cells=namespace(self.cells).take(self.cells, columns, axis=1))


@dataclass(frozen=True)
class SparseCodes:
    """Entries whose values are slots, and the slot of the zeros that are not stored."""

    entries: Entries
    slots: int
    width: int
    zero_slot: Array | int  # one for each column, or one for all

    def count(self, classes: Classes) -> Array:
        rows, columns, codes = self.entries
        counts = count_entries(codes, rows, columns, (self.slots, self.width), classes)
        xp = namespace(counts)
        zeros = xp.sum(counts, axis=0, dtype=counts.dtype)
        zeros -= classes.totals[:, None]
        if isinstance(self.zero_slot, int):
            counts[self.zero_slot, ...] -= zeros
            return counts
        for slot in range(int(xp.min(self.zero_slot)), int(xp.max(self.zero_slot)) + 1):
            counts[slot, ...] -= xp.where(self.zero_slot == slot, zeros, 0)
        return counts

    def take_rows(self, rows: Array, height: int) -> "SparseCodes":
        return replace(self, entries=self.entries.take("rows", rows, height))

    def take(self, columns: Array | slice) -> "SparseCodes":
        if isinstance(columns, slice):
            if columns == slice(0, self.width):
                return self
            columns = device_of(self.entries.values).arange(columns.start, columns.stop)
        zero_slot = self.zero_slot
        if not isinstance(zero_slot, int):
            zero_slot = namespace(columns).take(zero_slot, columns)
        entries = self.entries.take("columns", columns, self.width)
        return SparseCodes(entries, self.slots, columns.shape[0], zero_slot)


Codes = DenseCodes | SparseCodes


@dataclass(frozen=True)
class SparseBlock:
    """A range of a sparse part's columns, whose entries are copied out only if they are needed."""

    part: Part
    columns: slice
    device: Device

    @cached_property
    def entries(self) -> Entries:
        return self.part.read_entries(self.columns, self.device)


@dataclass(frozen=True)
class SparseGuess:
    """A sparse block, and the values that it is thought to hold. One of them is 0."""

    block: SparseBlock
    values: np.ndarray

    def count(self, classes: Classes) -> tuple[Array, Array]:
        """Counts by slot, and how many entries of each column hold some other value."""
        return count_stored(classes.codes, self, classes)

    @cached_property
    def codes(self) -> SparseCodes:
        entries, columns = self.block.entries, self.block.columns
        entries = entries._replace(values=find_values(entries.values, self.values))
        zero_slot = int(np.flatnonzero(self.values == 0)[0])
        return SparseCodes(entries, len(self.values), columns.stop - columns.start, zero_slot)

    def take(self, columns: Array | slice) -> SparseCodes:
        return self.codes.take(columns)


@fusable("sparse", when=lambda _, guess, classes: is_large(guess.block.part.data.nnz))
def count_stored(class_codes: Array, guess: SparseGuess, classes: Classes) -> tuple[Array, Array]:
    """`SparseGuess.count`. The class codes come first because they say where to count."""
    _, columns, slots = guess.codes.entries
    return guess.codes.count(classes), sum_by(columns[slots < 0], guess.codes.width)


@fusable("sparse", when=lambda _, block, wanted: is_large(block.part.data.nnz, 1 << 18))
def group_stored(class_codes: Array, block: SparseBlock, wanted: np.ndarray) -> Columns:
    """The entries that some of a block's columns have in the rows that are counted."""
    xp, entries = namespace(class_codes), block.entries
    width = block.columns.stop - block.columns.start
    if len(wanted) < width:
        entries = entries.take("columns", block.device.put(wanted), width)
    counted = xp.take(class_codes, entries.rows) >= 0
    return Columns.of_entries(Entries(*(array[counted] for array in entries)), len(wanted))


@dataclass(frozen=True)
class SparseCut:
    """Sparse columns and their levels. With `gaps`, a first slot takes the missing values."""

    stored: Columns
    levels: Levels
    gaps: int

    @property
    def slots(self) -> int:
        return int(self.levels.highest.shape[0]) + self.gaps

    @cached_property
    def zero_slot(self) -> Array:
        bounds = self.levels.highest[:-1, :]
        return namespace(bounds).count_nonzero(bounds < 0, axis=0) + self.gaps

    def codes(self) -> SparseCodes:
        entries = self.stored.entries()
        slots = entry_codes(entries.values, entries.columns, self.levels) + self.gaps
        width = self.stored.size.shape[0]
        return SparseCodes(entries._replace(values=slots), self.slots, width, self.zero_slot)


@fusable("sparse", when=lambda _, cut, classes: is_large(cut.stored.values.size, 1 << 18))
def count_cut(class_codes: Array, cut: SparseCut, classes: Classes) -> Array:
    """Counts by slot, for entries whose rows all have a class."""
    return cut.codes().count(classes)
