"""Counts and sorts columns in which every cell is stored.

Counting is a product: counts[value, class, j] = onehot(y)[:, class] . (X[:, j] == value). It gives
each value or level a *slot*, which is a position on the first axis of the counts. The slots of
missing values, if there are any, come first.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._backend import (
    Array,
    any_true,
    argsort_rows,
    as_slice,
    device_of,
    fusable,
    in_c_order,
    is_kind,
    is_large,
    item_bytes,
    max_by,
    namespace,
    pick,
    put_columns,
    slices,
    sort_rows,
    sparse,
)
from ..groups import Classes, Labelings
from ..levels import FEW_LEVELS, Levels, OrderedColumns, dense_codes
from ..stores import ALL, Key
from .products import EXACT_ROWS, exact_dtype

PRODUCT_CELLS = 1 << 18  # so that the one-hot matrix stays in cache
MIN_PRODUCT_ROWS = 64
MAX_DENSE_CLASSES = 32  # beyond this the one-hot matrix of y is sparse
NARROW = 64  # with fewer columns, rows are too short to work along


class DenseCodes:
    """Cells that each equal one of `values`, with a slot for each value."""

    def __init__(self, cells: Array, values: np.ndarray) -> None:
        self.cells, self.values = cells, values
        self.slots, self.width = len(values), cells.shape[1]

    def count(self, classes: Classes) -> Array:
        """Int32 counts (slots, classes, columns)."""
        return count_values(self.cells, self.values, classes)

    def count_labelings(self, labelings: Labelings) -> Array:
        """Int32 counts (slots - 1, classes - 1, labelings, columns), from one product.

        The last slot and the last class follow from the margins, which all labelings share.
        """
        return count_permuted(self.cells, self.values[:-1], labelings)

    def take(self, columns: Key) -> "DenseCodes":
        return DenseCodes(pick(self.cells, ALL, columns), self.values)

    def take_rows(self, rows: Array, height: int) -> "DenseCodes":
        """Some of the `height` rows."""
        return DenseCodes(namespace(rows).take(self.cells, rows, axis=0), self.values)


@dataclass(frozen=True)
class DenseSortable:
    """Columns whose levels are not yet known. Their missing values are NaN."""

    cells: Array
    classes: Classes  # of the rows as they are numbered here

    @classmethod
    def of(cls, cells: Array, classes: Classes, missing_value: float | None) -> "DenseSortable":
        """The rows that have a class."""
        if classes.counted is not None:
            cells = namespace(cells).take(cells, classes.counted, axis=0)
        cells = in_c_order(cells.T).T if cells.shape[1] < NARROW else cells
        return cls(with_nan(cells, missing_value), classes.compact)

    def take(self, columns: np.ndarray) -> "DenseSortable":
        """Some of the columns, given in rising order."""
        return self.of(pick(self.cells, ALL, as_slice(columns)), self.classes, None)

    def dense(self) -> "DenseSortable":
        """The same columns with every cell stored, as columns of many levels must be."""
        return self

    def ordered(self) -> OrderedColumns:
        return OrderedColumns.of_dense(self.cells)

    def sorted_rows(self) -> "SortedRows":
        device, (height, width) = self.classes.device, self.cells.shape
        rows, ends, present = sort_columns(self.cells)
        edges = device.arange(width + 1) * height
        rows, ends = (device.xp.reshape(one, (-1,)) for one in (rows, ends))
        return SortedRows(rows, ends, edges, edges[:-1] + present, self.classes)

    def count(
        self, levels: Levels, missing_slots: int
    ) -> tuple[Callable[[], DenseCodes], Array | None]:
        """A way to get the cells' codes, and their counts unless the levels are too many."""
        count = levels.highest.shape[0]
        values = np.arange(-missing_slots, count).astype("i1" if count <= FEW_LEVELS else "i4")
        codes = DenseCodes(dense_codes(self.cells, levels), values)
        return lambda: codes, codes.count(self.classes) if count <= FEW_LEVELS else None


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


def with_nan(cells: Array, missing_value: float | None) -> Array:
    """The cells, as floats with NaN if any is missing."""
    xp = namespace(cells)
    if missing_value is None:
        return cells
    floats = xp.astype(cells, xp.float32 if item_bytes(cells) < 4 else xp.float64, copy=False)
    missing = floats == missing_value
    return xp.where(missing, xp.nan, floats) if xp.any(missing) else cells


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
    # One buffer serves throughout: on a small input, fresh pages would double the time.
    buffer = xp.empty_like(block[: min(step, rows), :], dtype=xp.float32)  # in the block's order
    for some in slices(0, rows, step):
        by_level = buffer[: some.stop - some.start, :]
        by_class = _class_onehot(classes.codes[some], classes.count)
        for at, value in enumerate(values):
            found = matches(block[some, :], value)
            by_level[...] = found if device.kernels else xp.astype(found, xp.float32)
            counts[at, ...] += xp.astype(sparse.product(by_class, by_level, device), xp.int32)
    return counts


def _class_onehot(codes: Array, count: int) -> Array | sparse.Sparse:
    device = device_of(codes)
    xp = device.xp
    if count <= MAX_DENSE_CLASSES:
        return xp.astype(device.arange(count, dtype=codes.dtype)[:, None] == codes, xp.float32)
    (rows,) = xp.nonzero(codes >= 0)
    entries = sparse.Entries(xp.take(codes, rows), rows, xp.ones_like(rows, dtype=xp.float32))
    return sparse.from_entries(entries, (count, codes.shape[0]))


@fusable(
    "permutations",
    when=lambda cells, _, labels: is_large(cells.size * labels.codes.shape[0], 1 << 24),
)
def count_permuted(cells: Array, values: np.ndarray, labels: Labelings) -> Array:
    """Int32 counts (values, classes - 1, labelings, columns): onehot(labels) @ onehot(X)."""
    xp = namespace(cells)
    dtype = exact_dtype(xp, cells.shape[0])
    products = [labels.onehot(dtype) @ xp.astype(matches(cells, one), dtype) for one in values]
    shape = (len(values), labels.count - 1, labels.codes.shape[0], cells.shape[1])
    return xp.reshape(xp.astype(xp.stack(products), xp.int32), shape)


@fusable("kolmogorov", when=lambda cells: is_large(cells.size, 1 << 18))
def sort_columns(cells: Array) -> tuple[Array, Array, Array]:
    """`SortedRows.rows` and `.ends` as (columns, rows), and how many values are not missing."""
    device = device_of(cells)
    xp, (height, width) = device.xp, cells.shape
    keys = in_c_order(cells.T)
    values, present = sort_rows(keys), device.full(width, height)
    ends = xp.concat(
        [values[:, 1:] != values[:, :-1], device.full((width, 1), True, xp.bool)], axis=1
    )
    if is_kind(keys, "real floating") and any_true(xp.isnan(values[:, -1])):
        ends, present = ends & (values == values), xp.count_nonzero(values == values, axis=1)
        if not any_true(values == xp.inf):  # NumPy's argsort is ten times slower with NaN
            keys = xp.where(xp.isnan(keys), xp.inf, keys)
    return argsort_rows(keys), ends, present
