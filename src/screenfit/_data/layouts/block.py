"""A block of X: what the rest of the package may ask of it, whatever the layout of its cells.

`Block` does all of its work on dense cells. Another layout gives those in `dense`, and overrides
whatever it can do without them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..._backend import (
    Array,
    Device,
    Entries,
    Sparse,
    as_slice,
    copy_by_rows,
    device_of,
    item_bytes,
    length,
    pick,
    sparse,
    true_cells,
)
from ..groups import Classes
from ..levels import guess_values
from ..source import Part, as_floats, is_computable
from ..stores import ALL, Key
from .dense import DenseCodes, DenseSortable
from .products import Products, Weighting, dense_products, find_missing, tiles

if TYPE_CHECKING:
    from . import Codes, Sortable

Split = Callable[[np.ndarray], list[slice]]  # groups columns, given the work space of each


class CellBytes(NamedTuple):
    """What one stored cell takes."""

    loaded: float  # of work space, to have it on the device
    visited: float  # of memory traffic for one visit, as a measure of its time


@dataclass(frozen=True)
class Block:
    """Some columns of one part of X. Their cells go to the device only when they are needed."""

    part: Part
    columns: slice  # of the part
    device: Device
    first_row: int = 0  # the row of X at which the part starts

    @property
    def shape(self) -> tuple[int, int]:
        return self.part.data.shape[0], length(self.columns)

    @cached_property
    def positions(self) -> np.ndarray:
        """Where the block's columns are in X."""
        columns = self.part.columns
        return np.r_[self.columns] if columns is None else columns[self.columns]

    def cell_bytes(self) -> CellBytes:
        data, size = self.part.data, item_bytes(self.part.data)
        if isinstance(data, np.ma.MaskedArray):
            return CellBytes(16, size)
        if not is_computable(data):
            return CellBytes(max(size, 8), size)
        return CellBytes(0 if device_of(data) == self.device else size, size)

    def cut_columns(
        self, slices: list[slice], column_bytes: float, cell_bytes: float
    ) -> list["Block"]:
        """A block for each of some equal slices of the part's columns.

        A layout whose columns differ in size may move the edges, to even out the work space.
        """
        return [replace(self, columns=columns) for columns in slices]

    @cached_property
    def cells(self) -> Any:
        """The cells on the device, in the block's own layout. Do not write to them."""
        return self.part.read(self.columns, self.device)

    def dense(self, columns: Key) -> Array:
        """Some columns as a dense matrix, in which the part's `missing_value` still stands."""
        return pick(self.cells, ALL, columns)

    def narrow(self, columns: slice) -> "Block":
        """Some adjacent columns of the block, which share its loaded cells."""
        first = self.columns.start
        narrowed = replace(self, columns=slice(first + columns.start, first + columns.stop))
        vars(narrowed)["cells"] = self._cells_of(columns)
        return narrowed

    def _cells_of(self, columns: slice) -> Any:
        return self.cells[:, columns]

    def floats(self, columns: np.ndarray, rows: slice = ALL) -> Array:
        """Some columns as the rows of a new float64 array, with NaN for missing values."""
        return column_floats(self.cells[rows, :], columns, self.part.missing_value)

    def products(self, weightings: Sequence[Weighting]) -> list[Products]:
        """All that a regression on each single column needs, for each of some weightings."""
        return dense_products(self.cells, self.part.missing_value, weightings)

    def effect_squares(self, indicator: Sparse, origin: Array) -> Array:
        """The squared length of `indicator @ (x - origin)`, for each column without missing cells.

        `indicator` is (levels, rows), and has at most one entry for each row.
        """
        xp, found = self.device.xp, []
        for columns in tiles(self.shape[1], self.shape[0], self.device, 4):
            centred = self.floats(np.r_[columns]).T - origin[columns]
            centred = xp.where(centred == centred, centred, 0.0)
            sums = sparse.product(indicator, centred, self.device)
            found.append(xp.sum(sums * sums, axis=0))
        return xp.concat(found)

    def missing_cells(self) -> tuple[Array, Array]:
        """The column and the row of each missing cell."""
        missing: Array = find_missing(self.cells, self.part.missing_value)
        return true_cells(missing.T)

    def off_origin(self, columns: np.ndarray, origin: Array) -> Entries:
        """The cells of some columns that differ from their origin, less it, and not missing.

        The columns are numbered from 0, in the order given.
        """
        xp, found = self.device.xp, []
        for some in tiles(len(columns), self.shape[0], self.device, 8):
            centred = self.floats(columns[some])
            centred -= origin[some, None]
            column, row = true_cells((centred != 0) & (centred == centred))
            found.append((row, column + some.start, centred[column, row]))
        return Entries(*map(xp.concat, zip(*found, strict=True)))

    def common_values(self, most: int, whole: bool, classes: int) -> np.ndarray:
        """The values that a sample suggests all columns share, if they are worth counting.

        At most `most` of them are not missing, and with `whole` those are whole numbers.
        """
        return guess_values(self.cells, most, whole, self.part.missing_value)

    def counts(self, values: np.ndarray, classes: Classes) -> tuple[Array, Array]:
        """Int32 counts (values, classes, columns), and how many other cells each column has."""
        xp, counts = self.device.xp, self.coded(values).count(classes)
        return counts, classes.rows - xp.sum(counts, axis=(0, 1), dtype=xp.int32)

    def coded(self, values: np.ndarray) -> "Codes":
        """The cells with a slot for each of the values, to count against other classes."""
        return DenseCodes(self.cells, values)

    def sorted(
        self, columns: np.ndarray, classes: Classes, cell_bytes: int, split: Split
    ) -> Iterator[tuple[slice, "Sortable"]]:
        """Some of the columns on the rows that have a class, in groups that are ready to be sorted.

        A dense cell is taken to need at least `cell_bytes` of work space.
        """
        cell_bytes = max(cell_bytes, 3 * max(item_bytes(self.part.data), 4) + 2)
        for some in split(np.full(len(columns), classes.rows * cell_bytes)):
            cells = self.dense(as_slice(columns[some]))
            yield some, DenseSortable.of(cells, classes, self.part.missing_value)


def column_floats(cells: Array, columns: np.ndarray, missing_value: float | None) -> Array:
    """Some columns as the rows of a float64 array, with NaN for missing values."""
    are_adjacent = len(columns) > 1 and bool((np.diff(columns) == 1).all())
    cells = pick(cells, ALL, as_slice(columns) if are_adjacent else columns)
    return as_floats(copy_by_rows(cells.T, device_of(cells).xp.float64), missing_value)
