"""What the rest of the package may ask of a block of X, whatever the layout of its cells.

Counting gives each value or level a *slot*: a position on the first axis of the counts. The slots
of missing values, if there are any, come first.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..._backend import (
    Array,
    Device,
    Entries,
    Namespace,
    Sparse,
    device_of,
    item_bytes,
    length,
    max_by,
    namespace,
    put_columns,
    sparse,
    true_cells,
)
from ..groups import Classes, Labelings
from ..levels import Levels, OrderedColumns
from ..source import Part

EXACT_ROWS = 1 << 24  # float32 holds every count up to here
TILE_CELLS = 1 << 16


class Weighting(NamedTuple):
    """The rows of one regression, and the columns that every feature is to be multiplied by."""

    columns: Array  # (rows, k), and 0 on the rows that are not used
    weights: Array  # (rows,), likewise
    used: Array  # (rows,), bool


class Products(NamedTuple):
    """Sums over the rows in use of x - origin, which counts as 0 where x is missing.

    The origin keeps an offset from swamping the spread. If one value fills nearly all of a long
    column, it is that value. All fields are float64, with one entry for each column of the block.
    """

    origin: Array
    cross: Array  # (columns, k): with the weighting's columns
    squares: Array  # weighted
    cubes: Array  # weighted; a kernel may leave them 0 if every row in use has weight 1
    missing: Array  # how many cells are missing
    moved: Array  # how many others differ from the origin

    def take(self, columns: slice) -> "Products":
        return Products(*(field[columns, ...] for field in self))


@dataclass(frozen=True)
class Block(ABC):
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

    @property
    @abstractmethod
    def stored_cells(self) -> int:
        """How many cells the part stores."""

    @property
    @abstractmethod
    def loaded_cell_bytes(self) -> float:
        """The work space that it takes to have one stored cell on the device."""

    @property
    @abstractmethod
    def visited_cell_bytes(self) -> float:
        """The memory traffic of one visit to a stored cell, as a measure of its time."""

    def cut_columns(
        self, slices: list[slice], column_bytes: float, cell_bytes: float
    ) -> list["Block"]:
        """A block for each of some equal slices of the part's columns.

        A layout whose columns differ in size may move the edges, to even out the work space.
        """
        return [replace(self, columns=columns) for columns in slices]

    def cut_rows(self, slices: Sequence[slice]) -> list["Block"]:
        """A block for each slice of the rows."""
        return [
            replace(
                self,
                part=replace(self.part, data=self.part.data[rows, :]),
                first_row=self.first_row + rows.start,
            )
            for rows in slices
        ]

    @abstractmethod
    def load(self) -> Any:
        """The cells on the device. A GPU calls this early, while it works on the block before."""

    def narrow(self, columns: slice) -> "Block":
        """Some adjacent columns of the block. A layout may let them share its loaded cells."""
        first = self.columns.start
        return replace(self, columns=slice(first + columns.start, first + columns.stop))

    @abstractmethod
    def floats(self, columns: np.ndarray, rows: slice = slice(None)) -> Array:
        """Some columns as the rows of a new float64 array, with NaN for missing values."""

    def dense_tiles(self) -> Iterator[tuple[slice, Array, float | None]]:
        """The block as dense matrices: their columns, their cells, and what marks a missing one."""
        for columns in tiles(self.shape[1], self.shape[0], self.device, 32):
            yield columns, self.floats(np.r_[columns]).T, None

    @abstractmethod
    def products(self, weightings: Sequence[Weighting]) -> list[Products]:
        """All that a regression on each single column needs, for each of some weightings."""

    def effect_squares(self, indicator: Sparse, origin: Array) -> Array:
        """The squared length of `indicator @ (x - origin)`, for each column without missing cells.

        `indicator` is (levels, rows), and has at most one entry for each row.
        """
        xp, found = self.device.xp, []
        for columns in tiles(self.shape[1], self.shape[0], self.device, 4):
            centred = self.floats(np.r_[columns]).T - origin[columns]
            sums = sparse.product(
                indicator, xp.where(centred == centred, centred, 0.0), self.device
            )
            found.append(xp.sum(sums * sums, axis=0))
        return xp.concat(found)

    @abstractmethod
    def missing_cells(self) -> tuple[Array, Array]:
        """The column and the row of each missing cell."""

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

    @abstractmethod
    def common_values(self, most: int, whole: bool, classes: int) -> np.ndarray:
        """The values that a sample suggests all columns share, if they are worth counting.

        At most `most` of them are not missing, and with `whole` those are whole numbers.
        """

    @abstractmethod
    def counts(self, values: np.ndarray, classes: Classes) -> tuple[Array, Array]:
        """Int32 counts (values, classes, columns), and how many other cells each column has."""

    @abstractmethod
    def coded(self, values: np.ndarray) -> "Codes":
        """The cells with a slot for each of the values, to count against other classes."""

    @abstractmethod
    def sorted(self, columns: np.ndarray, classes: Classes) -> "Sortable":
        """Some of the block's columns on the rows that have a class, ready to be sorted."""


class Codes(ABC):
    """Columns in which every cell has been given one of `slots` slots."""

    slots: int
    width: int

    @abstractmethod
    def count(self, classes: Classes) -> Array:
        """Int32 counts (slots, classes, columns)."""

    @abstractmethod
    def count_labelings(self, labelings: Labelings) -> Array:
        """Int32 counts (slots - 1, classes - 1, labelings, columns), from one product.

        The last slot and the last class follow from the margins, which all labelings share.
        """

    @abstractmethod
    def take(self, columns: Array | slice) -> "Codes":
        """Some of the columns."""

    @abstractmethod
    def take_rows(self, rows: Array, height: int) -> "Codes":
        """Some of the `height` rows."""


class Sortable(ABC):
    """Columns whose levels are not yet known. Their missing values are NaN."""

    classes: Classes  # of the rows as they are numbered here

    @abstractmethod
    def work_bytes(self, dense_cell_bytes: int) -> np.ndarray:
        """The work space to sort each column, if a dense cell takes at least the given bytes."""

    @abstractmethod
    def take(self, columns: np.ndarray) -> "Sortable":
        """Some of the columns, given in rising order."""

    @abstractmethod
    def dense(self) -> "Sortable":
        """The same columns with every cell stored, as columns of many levels must be."""

    @abstractmethod
    def ordered(self) -> OrderedColumns:
        """Each column's values in order."""

    @abstractmethod
    def sorted_rows(self) -> "SortedRows":
        """Each column's rows in the order of their values."""

    @abstractmethod
    def count(self, levels: Levels, missing_slots: int) -> tuple[Callable[[], Codes], Array | None]:
        """A way to get the cells' codes, and their counts unless the levels are too many."""


class SortedRows(NamedTuple):
    """Columns end to end, each as its rows in the order of their values, with missing ones last.

    In a sparse column, row -1 stands for all the zeros that are not stored.
    """

    rows: Array
    ends: Array  # whether each entry is the last with its value; False if that is missing
    edges: Array  # where each column starts, and where the last stops
    stops: Array  # where each column's missing values start
    classes: Classes  # of the rows as they are numbered here

    def n_obs(self) -> Array:
        """How many values of each column are not missing."""
        return self.classes.rows - (self.edges[1:] - self.stops)

    def tie_ends(self) -> tuple[Array, Array]:
        """Where each run of equal values ends, and its column."""
        xp = namespace(self.rows)
        (ends,) = xp.nonzero(self.ends)
        return ends, xp.searchsorted(self.edges, ends, side="right") - 1

    def n_levels(self) -> Array:
        """How many distinct values each column has."""
        xp = namespace(self.rows)
        return xp.diff(xp.searchsorted(xp.nonzero(self.ends)[0], self.edges))

    def mode_count(self) -> Array:
        """How many rows hold each column's most common value."""
        xp, (ends, column) = namespace(self.rows), self.tie_ends()
        starts = xp.maximum(xp.concat([ends[:1] * 0, ends[:-1] + 1]), xp.take(self.edges, column))
        marks = xp.cumulative_sum(xp.astype(self.rows < 0, xp.int64), include_initial=True)
        unstored = xp.take(self.classes.rows - xp.diff(self.edges), column)
        sizes = ends + 1 - starts + unstored * (xp.take(marks, ends + 1) - xp.take(marks, starts))
        return max_by(column, self.stops.shape[0], sizes)

    def within(self, splits: Iterable[Classes]) -> Iterator["SortedRows"]:
        """The rows that have a class in each split. Leaving rows out keeps them in order."""
        device = device_of(self.rows)
        xp = device.xp
        (marks,) = xp.nonzero(self.rows < 0)
        # The entries of a run of equal values share a number, and missing ones have none.
        run = xp.cumulative_sum(
            xp.astype(self.ends, xp.int32), dtype=xp.int32, include_initial=True
        )
        entry = device.arange(self.rows.shape[0])
        present = entry < xp.take(self.stops, xp.searchsorted(self.edges, entry, side="right") - 1)
        run = xp.where(present, run[:-1], -1)
        for classes in splits:
            screened = xp.take(device.put(np.append(classes.on_host >= 0, False)), self.rows)
            (kept,) = xp.nonzero(screened)
            if marks.shape[0]:  # which stay where some screening row is not stored
                stored = xp.diff(xp.searchsorted(kept, self.edges))
                column = xp.searchsorted(self.edges, marks, side="right") - 1
                (kept,) = xp.nonzero(
                    put_columns(screened, marks, xp.take(stored, column) < classes.rows)
                )
            own = xp.take(run, kept)
            ends = (own != xp.concat([own[1:], device.full(1, -1, own.dtype)])) & (own >= 0)
            bounds = (xp.searchsorted(kept, at) for at in (self.edges, self.stops))
            yield SortedRows(xp.take(self.rows, kept), ends, next(bounds), next(bounds), classes)


def tiles(count: int, rows: int, device: Device, size: float = 1, least: int = 1) -> list[slice]:
    """Slices of `count` columns, whose floats suit the CPU's cache or a GPU's work space.

    `size` makes them so many times larger, and they have `least` columns if that is within reason.
    """
    room = TILE_CELLS * size if device.threaded else device.work_bytes() // 256
    step = max(int(room // rows), min(least, int(16 * room // rows)), 1)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def exact_dtype(xp: Namespace, rows: int) -> Any:
    """The narrowest float in which a product counts this many rows exactly."""
    return xp.float32 if rows <= EXACT_ROWS else xp.float64


def with_nan(cells: Array, missing_value: float | None) -> Array:
    """The cells, as floats with NaN if any is missing."""
    xp = namespace(cells)
    if missing_value is None:
        return cells
    floats = xp.astype(cells, xp.float32 if item_bytes(cells) < 4 else xp.float64, copy=False)
    missing = floats == missing_value
    return xp.where(missing, xp.nan, floats) if xp.any(missing) else cells
