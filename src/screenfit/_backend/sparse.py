"""SciPy and CuPy sparse matrices, which the array API does not cover."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .devices import CPU, Array, Device, device_of, namespace, to_host
from .dispatch import fusable
from .ops import pick, put_columns, slices, stable_argsort, sum_by

Sparse: TypeAlias = Any

_MODULES = ("scipy.sparse", "cupyx.scipy.sparse")
INDEXING_BYTES = 48  # for each entry of a CSR matrix, however few columns CuPy takes from it


class Entries(NamedTuple):
    """The stored entries of a block of columns, as dense 1-D arrays in no set order."""

    rows: Array
    columns: Array
    values: Array

    def on(self, device: Device) -> "Entries":
        return Entries(*map(device.put, self))

    def take(self, axis: str, wanted: Array, size: int) -> "Entries":
        """The entries in some of the `size` "rows" or "columns", which are numbered afresh."""
        device = device_of(wanted)
        xp = device.xp
        numbers = device.arange(wanted.shape[0], dtype=xp.int32)
        numbers = put_columns(device.full(size, -1, xp.int32), wanted, numbers)
        renumbered = xp.take(numbers, getattr(self, axis))
        (kept,) = xp.nonzero(renumbered >= 0)
        return Entries(*(xp.take(array, kept) for array in self._replace(**{axis: renumbered})))

    def to_dense(self, shape: tuple[int, int]) -> Array:
        device = device_of(self.values)
        xp = device.xp
        cell = xp.astype(self.rows, xp.int64) * shape[1] + xp.astype(self.columns, xp.int64)
        flat = device.zeros(shape[0] * shape[1], self.values.dtype)
        return xp.reshape(put_columns(flat, cell, self.values), shape)


class Columns(NamedTuple):
    """Stored entries, column by column: column j has `size[j]` of them from `start[j]` on."""

    rows: Array
    values: Array
    start: Array
    size: Array

    @classmethod
    def of_entries(cls, entries: Entries, width: int) -> "Columns":
        xp = namespace(entries.values)
        order, size = stable_argsort(entries.columns), sum_by(entries.columns, width)
        rows, values = xp.take(entries.rows, order), xp.take(entries.values, order)
        return cls(rows, values, xp.cumulative_sum(size) - size, size)

    def take(self, columns: np.ndarray | slice) -> "Columns":
        """Some of the columns, with no entry copied."""
        return self._replace(start=pick(self.start, columns), size=pick(self.size, columns))

    def entries(self) -> Entries:
        device = device_of(self.size)
        xp = device.xp
        ends = xp.cumulative_sum(self.size)
        count = int(ends[-1])
        columns = xp.cumulative_sum(sum_by(ends, count + 1)[:-1])
        at = device.arange(count) + xp.take(self.start + self.size - ends, columns)
        return Entries(xp.take(self.rows, at), columns, xp.take(self.values, at))


def is_sparse(matrix: Any) -> bool:
    # A sparse matrix cannot exist before its module is loaded.
    return any(name in sys.modules and sys.modules[name].issparse(matrix) for name in _MODULES)


def canonical(matrix: Sparse) -> Sparse:
    """CSR or CSC with sorted indices and no duplicates. The input is never changed."""
    with device_of(matrix).activate():
        if matrix.format in ("csr", "csc") and matrix.has_canonical_format:
            return matrix
        # CuPy's conversions may sum the source's duplicates in place.
        matrix = matrix.copy()
        matrix = matrix if matrix.format == "csc" else matrix.tocsr()
        matrix.sum_duplicates()
        return matrix


def sample_entry_columns(matrix: Sparse, count: int) -> np.ndarray:
    """The sorted columns of about `count` evenly spaced entries of a canonical matrix."""
    step = matrix.nnz // count | 1
    if matrix.format == "csc":
        return np.searchsorted(to_host(matrix.indptr), np.arange(0, matrix.nnz, step), "right") - 1
    return np.sort(to_host(matrix.indices[: matrix.nnz : step]))


@fusable("sparse", when=lambda matrix, columns: matrix.format == "csr" and matrix.nnz > 1 << 21)
def column_entries(matrix: Sparse, columns: slice) -> Entries:
    """The entries in a range of columns of a canonical matrix, numbered from the range's start."""
    block = matrix if columns.stop - columns.start == matrix.shape[1] else matrix[:, columns]
    block = block.tocoo(copy=False)
    return Entries(block.row, block.col, block.data)


def take(matrix: Sparse, rows: slice | np.ndarray, columns: slice | np.ndarray) -> Sparse:
    """Some rows crossed with some columns, of a matrix in any format."""
    matrix = matrix if matrix.format in ("csr", "csc") else canonical(matrix)
    device = device_of(matrix)
    with device.activate():
        if not isinstance(rows, slice):
            matrix, rows = matrix[device.put(rows)], slice(None)
        if isinstance(columns, slice):
            return matrix[rows, columns]
        index, needed = device.put(columns), INDEXING_BYTES * matrix.nnz
        if device is CPU or matrix.format == "csc" or needed <= device.work_bytes():
            return matrix[:, index] if rows == slice(None) else matrix[rows, index]
        height = matrix.shape[0]
        step = max(height * device.work_bytes() // needed, 1)
        taken = [matrix[some][:, index] for some in slices(0, height, step)]
        return concatenate(taken, 0)[rows]


def concatenate(matrices: list[Sparse], axis: int) -> Sparse:
    module = import_module(_MODULES[device_of(matrices[0]).kernels == "cuda"])
    return canonical((module.hstack if axis else module.vstack)(matrices))


def from_entries(entries: Entries, shape: tuple[int, int]) -> Sparse:
    """A CSR matrix of float entries, for `product`. Entries in one cell add up."""
    device = device_of(entries.values)
    on_gpu = device.kernels == "cuda"
    rows, columns, values = entries if on_gpu else entries.on(CPU)
    return import_module(_MODULES[on_gpu]).csr_array((values, (rows, columns)), shape=shape)


def from_columns(rows: Sequence[np.ndarray], values: Sequence[np.ndarray], height: int) -> Sparse:
    """A CSC matrix on the host, given the rising rows and the values of each column's entries."""
    stored = np.concatenate(values), np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    return canonical(import_module(_MODULES[0]).csc_array(stored, shape=(height, len(rows))))


def from_rows(columns: Array, values: Array, width: int) -> Sparse:
    """A CSR matrix whose rows each have equally many entries, in rising `columns`."""
    on_gpu = device_of(values).kernels == "cuda"
    device, (rows, count) = device_of(values) if on_gpu else CPU, values.shape
    entries = (device.put(one).reshape(-1) for one in (values, columns))
    starts = device.arange(0, rows * count + 1, count)
    return import_module(_MODULES[on_gpu]).csr_array((*entries, starts), shape=(rows, width))


def product(left: Sparse | Array, right: Sparse | Array, device: Device) -> Array:
    """`left @ right` as a dense array on `device`. The right side is sparse only if the left is."""
    if is_sparse(right):
        return device.put((left @ right).toarray())
    return device.put(left @ device_of(left).put(right))
