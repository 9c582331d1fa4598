"""Blocks of a CSR or CSC matrix.

Only the stored entries are visited. The counts of the zeros are what those leave of the totals.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..._backend import (
    Array,
    Columns,
    Entries,
    Sparse,
    any_true,
    argsort_rows,
    as_slice,
    device_of,
    fusable,
    in_c_order,
    is_large,
    item_bytes,
    length,
    namespace,
    pick,
    put_cells,
    sort_rows,
    sparse,
    sum_by,
    to_host,
)
from ..groups import Classes, Labelings
from ..levels import Levels, OrderedColumns, entry_codes, guess_values
from ..source import as_floats
from ..stores import ALL, Key
from .block import Block, CellBytes, Split
from .dense import DenseSortable, SortedRows, matches, with_nan
from .products import Products, Weighting, dense_products, exact_dtype, tiles

ENTRY_BYTES = 16  # of an entry's row and column
SORTED_ENTRY_BYTES = 64  # which also covers the codes that permutations make of the entries
SAMPLED_ENTRIES = 64  # for each block, to find edges that give the blocks equally many


class SparseBlock(Block):
    def cell_bytes(self) -> CellBytes:
        return CellBytes(size := ENTRY_BYTES + item_bytes(self.part.data.data), size)

    @cached_property
    def cells(self) -> Entries:
        """A copy of the entries on the device. The CPU's counting kernels do without it."""
        return self.part.read_entries(self.columns, self.device)

    def dense(self, columns: Key) -> Array:
        stored = self._by_column.take(columns)
        return stored.entries().to_dense((self.shape[0], stored.size.shape[0]))

    def _cells_of(self, columns: slice) -> Entries:
        return self.cells.take("columns", self.device.put(np.r_[columns]), self.shape[1])

    def cut_columns(
        self, slices: list[slice], column_bytes: float, cell_bytes: float
    ) -> list[Block]:
        if len(slices) > 1:
            sample = sparse.sample_entry_columns(self.part.data, SAMPLED_ENTRIES * len(slices))
            sample = np.concatenate([[0], sample, [self.part.width]])
            stored = np.linspace(0, cell_bytes * self.part.stored_cells, len(sample))
            used = column_bytes * sample + stored
            edges = np.interp(np.linspace(0, used[-1], len(slices) + 1), used, sample)
            edges = np.unique(edges.round().astype(int)).tolist()
            slices = [*map(slice, edges, edges[1:])]
        return super().cut_columns(slices, column_bytes, cell_bytes)

    @cached_property
    def _float_entries(self) -> Entries:
        return self.cells._replace(values=as_floats(self.cells.values, self.part.missing_value))

    @cached_property
    def _by_column(self) -> Columns:
        """So that a few columns at a time can be read without a visit to all entries."""
        every_row = self.device.zeros(self.shape[0], self.device.xp.int32)
        return group_stored(every_row, self, np.arange(self.shape[1]))

    def _floats_of(self, columns: np.ndarray) -> Entries:
        entries = self._by_column.take(columns).entries()
        return entries._replace(values=as_floats(entries.values, self.part.missing_value))

    def floats(self, columns: np.ndarray, rows: slice = ALL) -> Array:
        (start, stop, _), entries = rows.indices(self.shape[0]), self._floats_of(columns)
        if stop - start < self.shape[0]:
            entries = entries.take("rows", self.device.arange(start, stop), self.shape[0])
        flipped = Entries(entries.columns, entries.rows, entries.values)
        return flipped.to_dense((len(columns), stop - start))

    def products(self, weightings: Sequence[Weighting]) -> list[Products]:
        xp, (rows, width), entries = self.device.xp, self.shape, self._float_entries
        origin = self.device.zeros(width, xp.float64)
        found = [[origin, *entry_sums(entries.values, entries, one, width)] for one in weightings]
        # A column that is nearly all stored costs no more as a dense one, and may need an origin.
        full = np.flatnonzero(to_host(found[0][-1] + found[0][-2] > 0.75 * rows))
        for some in tiles(len(full), rows, self.device, 32):
            own = dense_products(self.floats(full[some]).T, None, weightings)
            for whole, part in zip(found, own, strict=True):
                pairs = zip(whole, part, strict=True)
                whole[:] = [put_cells(old, (full[some],), new) for old, new in pairs]
        return [Products(*fields) for fields in found]

    def effect_squares(self, indicator: Sparse, origin: Array) -> Array:
        xp, (rows, columns, values) = self.device.xp, self._float_entries
        stored = Entries(rows, columns, xp.where(values == values, values, 0.0))
        sums = (indicator @ sparse.from_entries(stored, self.shape)).tocoo()
        columns, sums = self.device.put(sums.col, xp.int64), self.device.put(sums.data)
        squares = xp.astype(sum_by(columns, self.shape[1], sums * sums), xp.float64)
        for at in np.flatnonzero(to_host(origin != 0)).tolist():
            one = slice(at, at + 1)
            squares[one] = Block.effect_squares(self.narrow(one), indicator, origin[one])
        return squares

    def missing_cells(self) -> tuple[Array, Array]:
        rows, columns, values = self._float_entries
        return columns[values != values], rows[values != values]

    def off_origin(self, columns: np.ndarray, origin: Array) -> Entries:
        if any_true(origin != 0):
            return super().off_origin(columns, origin)
        entries = self._floats_of(columns)
        counted = (entries.values != 0) & (entries.values == entries.values)
        return Entries(*(field[counted] for field in entries))

    def common_values(self, most: int, whole: bool, classes: int) -> np.ndarray:
        part = self.part
        values = guess_values(part.data.data, most - 1, whole, part.missing_value)
        # Slots that stay empty in most columns can cost more than a sort. In word counts, say,
        # most columns hold nothing but zeros and ones.
        if (len(values) - 1) * classes > 10 + self.part.stored_cells / part.width:
            values = guess_values(part.data.data, 1, whole, part.missing_value)
        values = values.astype(np.int8) if part.is_boolean else values  # as its entries are
        return np.union1d(values, np.zeros(1, values.dtype)) if len(values) else values

    def counts(self, values: np.ndarray, classes: Classes) -> tuple[Array, Array]:
        return count_stored(classes.codes, self, values, classes)

    def coded(self, values: np.ndarray) -> "SparseCodes":
        entries = self.cells._replace(values=find_values(self.cells.values, values))
        return SparseCodes(entries, len(values), self.shape[1], int(np.flatnonzero(values == 0)[0]))

    def sorted(
        self, columns: np.ndarray, classes: Classes, cell_bytes: int, split: Split
    ) -> Iterator[tuple[slice, "SparseSortable"]]:
        if classes.counted is None and 2 * len(columns) > self.shape[1]:
            stored = self._by_column.take(columns)  # which later reads of columns then share
        else:
            stored = group_stored(classes.codes, self, columns)
        for some in split(max(SORTED_ENTRY_BYTES, cell_bytes) * to_host(stored.size)):
            group = stored.take(some)
            if self.part.missing_value is not None:  # it may share the whole matrix's values
                (rows, _, values), ends = group.entries(), self.device.xp.cumulative_sum(group.size)
                values = with_nan(values, self.part.missing_value)
                group = Columns(rows, values, ends - group.size, group.size)
            yield some, SparseSortable(group, classes)


@dataclass(frozen=True)
class SparseCodes:
    """As `DenseCodes`: entries whose values are slots, and the slot of the zeros not stored."""

    entries: Entries
    slots: int
    width: int
    zero_slot: Array | int  # one for each column, or one for all

    @classmethod
    def of_dense(cls, slots: Array, count: int) -> "SparseCodes":
        """From each cell's slot. With many slots, the one-hot matrix of dense cells is sparse."""
        device, (height, width) = device_of(slots), slots.shape
        place = device.arange(height * width)
        entries = Entries(place // width, place % width, device.xp.reshape(slots, (-1,)))
        return cls(entries, count, width, 0)

    def count(self, classes: Classes) -> Array:
        rows, columns, slots = self.entries
        counts = count_entries(slots, rows, columns, (self.slots, self.width), classes)
        return self._with_zeros(counts, classes.totals[:, None])

    def count_labelings(self, labelings: Labelings) -> Array:
        (rows, columns, slots), (count, height) = self.entries, labelings.codes.shape
        device = device_of(slots)
        xp, dtype = device.xp, exact_dtype(device.xp, height)
        cell = xp.astype(slots, xp.int64) * self.width + xp.astype(columns, xp.int64)
        entries = Entries(cell, rows, xp.ones_like(cell, dtype=dtype))
        by_level = sparse.from_entries(entries, (self.slots * self.width, height))
        counts = xp.astype(sparse.product(by_level, labelings.by_row(dtype), device), xp.int32)
        counts = xp.reshape(counts, (self.slots, self.width, labelings.count - 1, count))
        counts = in_c_order(xp.permute_dims(counts, (0, 2, 3, 1)))
        return self._with_zeros(counts, labelings.totals[:-1, None, None])[:-1, ...]

    def _with_zeros(self, counts: Array, totals: Array) -> Array:
        xp = namespace(counts)
        zeros = totals - xp.sum(counts, axis=0, dtype=counts.dtype)
        if isinstance(self.zero_slot, int):
            counts[self.zero_slot, ...] += zeros
            return counts
        for slot in range(int(xp.min(self.zero_slot)), int(xp.max(self.zero_slot)) + 1):
            counts[slot, ...] += xp.where(self.zero_slot == slot, zeros, 0)
        return counts

    def take(self, columns: Key) -> "SparseCodes":
        if length(columns) == self.width:
            return self
        zero_slot, wanted = self.zero_slot, device_of(self.entries.values).put(np.r_[columns])
        zero_slot = zero_slot if isinstance(zero_slot, int) else pick(zero_slot, columns)
        entries = self.entries.take("columns", wanted, self.width)
        return SparseCodes(entries, self.slots, length(columns), zero_slot)

    def take_rows(self, rows: Array, height: int) -> "SparseCodes":
        return replace(self, entries=self.entries.take("rows", rows, height))


@dataclass(frozen=True)
class SparseSortable:
    """As `DenseSortable`, for stored entries, column by column. The rows keep their numbers."""

    stored: Columns
    classes: Classes

    def take(self, columns: np.ndarray) -> "SparseSortable":
        return SparseSortable(self.stored.take(as_slice(columns)), self.classes)

    def dense(self) -> DenseSortable:
        shape = len(self.classes.on_host), self.stored.size.shape[0]
        return DenseSortable.of(self.stored.entries().to_dense(shape), self.classes, None)

    def ordered(self) -> OrderedColumns:
        return OrderedColumns.of_stored(self.stored, self.classes.rows)

    def sorted_rows(self) -> SortedRows:
        stored, classes = self.stored, self.classes
        device = device_of(stored.size)
        xp, width = device.xp, stored.size.shape[0]
        (lacking,) = xp.nonzero(stored.size < classes.rows)
        pairs = zip(stored.entries(), (lacking * 0 - 1, lacking, lacking * 0), strict=True)
        rows, columns, values = (xp.concat([one, xp.astype(new, one.dtype)]) for one, new in pairs)
        present = values == values
        by_value = argsort_rows(xp.where(present, values, 0)[None, :])[0, :]
        group = xp.take(2 * columns + xp.astype(~present, columns.dtype), by_value)
        keys = sort_rows((group << 32 | device.arange(group.shape[0]))[None, :])[0, :]
        order = xp.take(by_value, keys & 0xFFFFFFFF)
        rows, values, group = xp.take(rows, order), xp.take(values, order), keys >> 32
        differs = (values[1:] != values[:-1]) | (group[1:] != group[:-1])
        ends = xp.concat([differs, device.full(1, True, xp.bool)]) & (values == values)
        bounds = xp.searchsorted(group, device.arange(2 * width + 1))
        return SortedRows(rows, ends, in_c_order(bounds[::2]), in_c_order(bounds[1::2]), classes)

    def count(
        self, levels: Levels, missing_slots: int
    ) -> tuple[Callable[[], SparseCodes], Array | None]:
        cut = SparseCut(self.stored, levels, missing_slots)
        return cut.codes, count_cut(self.classes.codes, cut, self.classes)


@dataclass(frozen=True)
class SparseCut:
    """Sparse columns and their levels. A first slot may take the missing values."""

    stored: Columns
    levels: Levels
    missing_slots: int

    @property
    def slots(self) -> int:
        return int(self.levels.highest.shape[0]) + self.missing_slots

    @cached_property
    def zero_slot(self) -> Array:
        bounds = self.levels.highest[:-1, :]
        return namespace(bounds).count_nonzero(bounds < 0, axis=0) + self.missing_slots

    def codes(self) -> SparseCodes:
        entries = self.stored.entries()
        slots = entry_codes(entries.values, entries.columns, self.levels) + self.missing_slots
        width = self.stored.size.shape[0]
        return SparseCodes(entries._replace(values=slots), self.slots, width, self.zero_slot)


@fusable("scan", when=lambda values, *_: is_large(values.size, 1 << 17))
def entry_sums(
    values: Array, entries: Entries, weighting: Weighting, width: int
) -> tuple[Array, ...]:
    """The fields of `Products` after the origin, which is 0. The values are floats."""
    device = device_of(values)
    xp, (rows, columns, _) = device.xp, entries
    used, weights = xp.take(weighting.used, rows), xp.take(weighting.weights, rows)
    absent = used & (values != values)
    values = xp.where(used & ~absent, values, 0.0)
    matrix = sparse.from_entries(Entries(columns, rows, values), (width, weighting.used.shape[0]))
    terms = weights * values * values, weights * values * values * values, absent, values != 0
    totals = (sum_by(columns, width, xp.astype(one, xp.float64)) for one in terms)
    cross = sparse.product(matrix, weighting.columns, device)
    return cross, *(xp.astype(total, xp.float64) for total in totals)


@fusable("sparse", when=lambda _, block, *__: is_large(block.part.stored_cells))
def count_stored(
    class_codes: Array, block: SparseBlock, values: np.ndarray, classes: Classes
) -> tuple[Array, Array]:
    """The same as `SparseBlock.counts`. The class codes come first, as they say where to count."""
    codes = block.coded(values)
    _, columns, slots = codes.entries
    return codes.count(classes), sum_by(columns[slots < 0], codes.width)


@fusable("sparse", when=lambda _, block, wanted: is_large(block.part.stored_cells, 1 << 18))
def group_stored(class_codes: Array, block: SparseBlock, wanted: np.ndarray) -> Columns:
    """The entries that some of a block's columns have in the rows that are counted."""
    xp, entries = namespace(class_codes), block.cells
    width = block.shape[1]
    if len(wanted) < width:
        entries = entries.take("columns", block.device.put(wanted), width)
    counted = xp.take(class_codes, entries.rows) >= 0
    return Columns.of_entries(Entries(*(array[counted] for array in entries)), len(wanted))


@fusable("sparse", when=lambda _, cut, classes: is_large(cut.stored.values.size, 1 << 18))
def count_cut(class_codes: Array, cut: SparseCut, classes: Classes) -> Array:
    """Counts by slot, for entries whose rows all have a class."""
    return cut.codes().count(classes)


@fusable("counts", when=lambda codes, *_: is_large(codes.size, 1 << 18))
def count_entries(
    codes: Array, rows: Array, columns: Array, shape: tuple[int, int], classes: Classes
) -> Array:
    """Count stored entries: int32 (slots, classes, columns), for `shape` (slots, columns).

    Entries whose code is negative are left out.
    """
    xp, (slots, width) = namespace(codes), shape
    number = xp.take(classes.codes, rows)
    cell = (xp.astype(codes, xp.int64) * classes.count + number) * width + columns
    counts = sum_by(cell[(codes >= 0) & (number >= 0)], slots * classes.count * width)
    return xp.reshape(xp.astype(counts, xp.int32), (slots, classes.count, width))


@fusable("counts", when=lambda cells, values: is_large(cells.size))
def find_values(cells: Array, values: np.ndarray) -> Array:
    """The position in `values` of each of the 1-D cells, as int8, and -1 if it is not there."""
    xp = device_of(cells).xp
    codes = xp.full_like(cells, -1, dtype=xp.int8)
    for at, value in enumerate(values):
        codes = xp.where(matches(cells, value), at, codes)
    return codes
