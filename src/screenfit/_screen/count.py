"""Counting as a product: counts[level, class, j] = onehot(y)[:, class] . (X[:, j] == level)."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._backend import (
    Array,
    Columns,
    Device,
    Entries,
    Namespace,
    cast_into,
    device_of,
    fusable,
    in_c_order,
    is_large,
    namespace,
    sparse,
    sum_by,
)
from .._data import Classes, Levels, Part, entry_codes

EXACT_ROWS = 1 << 24  # float32 holds every count up to here
PRODUCT_CELLS = 1 << 18  # so that the one-hot stays in cache
MIN_PRODUCT_ROWS = 64
MAX_DENSE_CLASSES = 32  # beyond this the one-hot of y is sparse


def exact_dtype(xp: Namespace, rows: int) -> Any:
    """The narrowest float in which a product counts this many rows exactly."""
    return xp.float32 if rows <= EXACT_ROWS else xp.float64


def matches(cells: Array, value: np.generic) -> Array:
    """Where the cells equal the value. NaN matches NaN."""
    return cells != cells if value != value else cells == value.item()


@fusable("counts", when=lambda block, *_: is_large(block.size))
def count_values(block: Array, values: np.ndarray, classes: Classes) -> Array:
    """How often each value occurs in each class and column: int32 (values, classes, columns)."""
    device = device_of(block)
    xp, (rows, width) = device.xp, block.shape
    counts = device.zeros((len(values), classes.count, width), xp.int32)
    step = min(EXACT_ROWS, max(MIN_PRODUCT_ROWS, PRODUCT_CELLS // max(width, MAX_DENSE_CLASSES)))
    # One buffer serves throughout: on a small input, fresh pages would cost more than the product.
    buffer = xp.empty_like(block[: min(step, rows), :], dtype=xp.float32)  # in the block's order
    for start in range(0, rows, step):
        some = slice(start, min(start + step, rows))
        by_level = buffer[: some.stop - start, :]
        by_class = _class_onehot(classes.codes[some], classes.count)
        for at, value in enumerate(values):
            cast_into(by_level, matches(block[some, :], value))
            if sparse.is_sparse(by_class):
                product = sparse.product(by_class, by_level, device)
            else:
                product = by_class @ by_level
            counts[at, ...] += xp.astype(product, xp.int32)
    return counts


@fusable("counts", when=lambda codes, *_: is_large(codes.size, 1 << 18))
def count_entries(
    codes: Array, rows: Array, columns: Array, shape: tuple[int, int], classes: Classes
) -> Array:
    """Count stored entries: int32 (slots, classes, columns), for `shape` (slots, columns).

    Entries whose code is negative are left out.
    """
    device = device_of(codes)
    xp, (slots, width) = device.xp, shape
    kept = codes >= 0
    cell = xp.astype(codes[kept], xp.int64) * width + xp.astype(columns[kept], xp.int64)
    dtype = exact_dtype(xp, classes.rows)
    ones = xp.ones_like(cell, dtype=dtype)
    by_level = sparse.from_entries(
        sparse.Entries(rows[kept], cell, ones), (classes.codes.shape[0], slots * width)
    )
    by_class = _sparse_class_onehot(classes.codes, classes.count, dtype)
    counts = xp.astype(sparse.product(by_class, by_level, device), xp.int32)
    return in_c_order(xp.permute_dims(xp.reshape(counts, (classes.count, slots, width)), (1, 0, 2)))


def _class_onehot(codes: Array, count: int) -> Array | sparse.Sparse:
    device = device_of(codes)
    xp = device.xp
    if count > MAX_DENSE_CLASSES:
        return _sparse_class_onehot(codes, count, xp.float32)
    return xp.astype(device.arange(count, dtype=codes.dtype)[:, None] == codes, xp.float32)


def _sparse_class_onehot(codes: Array, count: int, dtype: Any) -> sparse.Sparse:
    xp = device_of(codes).xp
    (rows,) = xp.nonzero(codes >= 0)
    entries = sparse.Entries(xp.take(codes, rows), rows, xp.ones_like(rows, dtype=dtype))
    return sparse.from_entries(entries, (count, codes.shape[0]))


@fusable("counts", when=lambda cells, values: is_large(cells.size))
def find_values(cells: Array, values: np.ndarray) -> Array:
    """The position in `values` of each of the 1-D cells, as int8, and -1 if it is not there."""
    xp = device_of(cells).xp
    codes = xp.full_like(cells, -1, dtype=xp.int8)
    for at, value in enumerate(values):
        codes = xp.where(matches(cells, value), at, codes)
    return codes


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
