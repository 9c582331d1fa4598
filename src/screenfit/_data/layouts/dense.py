"""Blocks in which every cell is stored.

Counting is a product: counts[value, class, j] = onehot(y)[:, class] . (X[:, j] == value).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..._backend import (
    Array,
    any_true,
    argsort_rows,
    as_slice,
    cast_into,
    device_of,
    fusable,
    in_c_order,
    is_kind,
    is_large,
    item_bytes,
    namespace,
    pick,
    sort_rows,
    sparse,
    true_cells,
)
from ..groups import Classes, Labelings
from ..levels import FEW_LEVELS, Levels, OrderedColumns, dense_codes, guess_values
from ..source import as_floats
from .block import (
    EXACT_ROWS,
    Block,
    Codes,
    Products,
    Sortable,
    SortedRows,
    Weighting,
    exact_dtype,
    with_nan,
)
from .products import dense_products, find_missing

PRODUCT_CELLS = 1 << 18  # so that the one-hot matrix stays in cache
MIN_PRODUCT_ROWS = 64
MAX_DENSE_CLASSES = 32  # beyond this the one-hot matrix of y is sparse
NARROW = 64  # with fewer columns, rows are too short to work along


@dataclass(frozen=True)
class DenseBlock(Block):
    @property
    def stored_cells(self) -> int:
        return int(math.prod(self.part.data.shape))

    @property
    def loaded_cell_bytes(self) -> int:
        return self.part.read_bytes(self.device)

    @property
    def visited_cell_bytes(self) -> int:
        return item_bytes(self.part.data)

    @cached_property
    def cells(self) -> Array:
        """The block on the device, in its own dtype if possible. Do not write to it."""
        return self.part.read(self.columns, self.device)

    def load(self) -> Array:
        return self.cells

    def narrow(self, columns: slice) -> Block:
        narrowed = super().narrow(columns)
        vars(narrowed)["cells"] = self.cells[:, columns]
        return narrowed

    def floats(self, columns: np.ndarray, rows: slice = slice(None)) -> Array:
        return column_floats(self.cells[rows, :], columns, self.part.missing_value)

    def dense_tiles(self) -> Iterator[tuple[slice, Array, float | None]]:
        yield slice(0, self.shape[1]), self.cells, self.part.missing_value

    def products(self, weightings: Sequence[Weighting]) -> list[Products]:
        return dense_products(self.cells, self.part.missing_value, weightings)

    def missing_cells(self) -> tuple[Array, Array]:
        missing: Array = find_missing(self.cells, self.part.missing_value)
        return true_cells(missing.T)

    def common_values(self, most: int, whole: bool, classes: int) -> np.ndarray:
        return guess_values(self.cells, most, whole, self.part.missing_value)

    def counts(self, values: np.ndarray, classes: Classes) -> tuple[Array, Array]:
        xp, counts = self.device.xp, self.coded(values).count(classes)
        return counts, classes.rows - xp.sum(counts, axis=(0, 1), dtype=xp.int32)

    def coded(self, values: np.ndarray) -> "DenseCodes":
        return DenseCodes(self.cells, values)

    def sorted(self, columns: np.ndarray, classes: Classes) -> "DenseSortable":
        return DenseSortable.of(self.cells, columns, classes, self.part.missing_value)


class DenseCodes(Codes):
    """Cells that each equal one of `values`, with a slot for each value."""

    def __init__(self, cells: Array, values: np.ndarray) -> None:
        self.cells, self.values = cells, values
        self.slots, self.width = len(values), cells.shape[1]

    def count(self, classes: Classes) -> Array:
        return count_values(self.cells, self.values, classes)

    def count_labelings(self, labelings: Labelings) -> Array:
        return count_permuted(self.cells, self.values[:-1], labelings)

    def take(self, columns: Array | slice) -> "DenseCodes":
        if isinstance(columns, slice):
            return DenseCodes(self.cells[:, columns], self.values)
        return DenseCodes(namespace(self.cells).take(self.cells, columns, axis=1), self.values)

    def take_rows(self, rows: Array, height: int) -> "DenseCodes":
        return DenseCodes(namespace(rows).take(self.cells, rows, axis=0), self.values)


class DenseSortable(Sortable):
    """Some columns of a dense block. They are copied out only when they come to be sorted."""

    def __init__(
        self,
        read: Callable[[np.ndarray | slice], Array],
        cell_bytes: int,
        columns: np.ndarray,
        classes: Classes,
        missing_value: float | None,
    ) -> None:
        """`read` gives any of the block's columns, with `cell_bytes` for each cell."""
        self._read, self._cell_bytes = read, cell_bytes
        self._columns, self._missing_value = columns, missing_value
        self._every_row, self.classes = classes, classes.compact

    @classmethod
    def of(
        cls, cells: Array, columns: np.ndarray, classes: Classes, missing_value: float | None
    ) -> "DenseSortable":
        read = partial(pick, cells, slice(None))
        return cls(read, item_bytes(cells), columns, classes, missing_value)

    @cached_property
    def cells(self) -> Array:
        at, counted = self._columns, self._every_row.counted
        cells = self._read(as_slice(at))
        if counted is not None:
            cells = namespace(cells).take(cells, counted, axis=0)
        return with_nan(in_c_order(cells.T).T if len(at) < NARROW else cells, self._missing_value)

    def work_bytes(self, dense_cell_bytes: int) -> np.ndarray:
        cell_bytes = max(dense_cell_bytes, 3 * max(self._cell_bytes, 4) + 2)
        return np.full(len(self._columns), self.classes.rows * cell_bytes)

    def take(self, columns: np.ndarray) -> "DenseSortable":
        if len(columns) == len(self._columns):
            return self
        return DenseSortable(
            self._read,
            self._cell_bytes,
            self._columns[columns],
            self._every_row,
            self._missing_value,
        )

    def dense(self) -> "DenseSortable":
        return self

    def ordered(self) -> OrderedColumns:
        return OrderedColumns.of_dense(self.cells)

    def sorted_rows(self) -> SortedRows:
        device, (height, width) = self.classes.device, self.cells.shape
        rows, ends, present = sort_columns(self.cells)
        edges = device.arange(width + 1) * height
        rows, ends = (device.xp.reshape(one, (-1,)) for one in (rows, ends))
        return SortedRows(rows, ends, edges, edges[:-1] + present, self.classes)

    def count(self, levels: Levels, missing_slots: int) -> tuple[Callable[[], Codes], Array | None]:
        count = levels.highest.shape[0]
        values = np.arange(
            -missing_slots, count, dtype=np.int8 if count <= FEW_LEVELS else np.int32
        )
        codes = DenseCodes(dense_codes(self.cells, levels), values)
        return lambda: codes, codes.count(self.classes) if count <= FEW_LEVELS else None


@fusable("scan", when=lambda cells, columns, _: is_large(cells.shape[0] * len(columns)))
def column_floats(cells: Array, columns: np.ndarray, missing_value: float | None) -> Array:
    """Some columns as the rows of a float64 array, with NaN for missing values."""
    return as_floats(in_c_order(pick(cells, slice(None), columns).T), missing_value)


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


def _class_onehot(codes: Array, count: int) -> Array | sparse.Sparse:
    device = device_of(codes)
    xp = device.xp
    if count > MAX_DENSE_CLASSES:
        return sparse_class_onehot(codes, count, xp.float32)
    return xp.astype(device.arange(count, dtype=codes.dtype)[:, None] == codes, xp.float32)


def sparse_class_onehot(codes: Array, count: int, dtype: Any) -> sparse.Sparse:
    """A (classes, rows) matrix with a 1 at the class of each row that has one."""
    xp = device_of(codes).xp
    (rows,) = xp.nonzero(codes >= 0)
    entries = sparse.Entries(xp.take(codes, rows), rows, xp.ones_like(rows, dtype=dtype))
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
