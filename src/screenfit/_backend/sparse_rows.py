"""Rows of a design that are mostly zeros, such as dummies, held on the host as CSR.

A row with k entries adds k^2 products to z'z, however many columns there are. Entries may be stored
zeros and in any order within their row, but no cell is stored twice.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .devices import CPU, Device
from .dispatch import fusable
from .ops import slices, true_cells
from .sparse import Sparse

DENSE_CELLS = 1 << 19  # in one dense block of a sparse matrix
SPARSE_SHARE = 1 / 6  # of a row's cells, up to which it pays to pass over the zeros


def worth_skipping(
    device: Device, shape: tuple[int, int], entries: Callable[[], float]
) -> int | None:
    """The `entries` in a row, if it pays to skip the zeros. A GPU is better at dense blocks."""
    if device is not CPU or 64 * math.prod(shape) < CPU.work_bytes():
        return None
    count = entries()
    return math.ceil(count) if count + 1 <= SPARSE_SHARE * shape[1] else None


@dataclass(frozen=True)
class SparseRows:
    """A sparse matrix that acts as a stack (1, rows, columns) in products with dense stacks."""

    matrix: Sparse

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, *self.matrix.shape

    @property
    def size(self) -> int:
        return int(self.matrix.nnz)

    @property
    def mT(self) -> "SparseRows":
        return SparseRows(self.matrix.T)

    def __matmul__(self, stack: np.ndarray) -> np.ndarray:
        return (self.matrix @ stack[0])[None]

    def __abs__(self) -> "SparseRows":
        return SparseRows(with_values(self.matrix, np.abs(self.matrix.data)))

    def __getitem__(self, key: tuple[Any, ...]) -> "SparseRows":
        """`[:, rows]`, for a slice of rows."""
        return SparseRows(some_rows(self.matrix, key[1]))

    def grams(self, weights: np.ndarray) -> np.ndarray:
        """The sum of u z z' (r, m, m) over the rows z, for each column u of `weights` (rows, r)."""
        grams = np.zeros((weights.shape[1], self.shape[2], self.shape[2]))
        for gram, own in zip(grams, weights.T, strict=True):
            add_sparse_gram(self.matrix, own, gram)
            # The upper triangle is copied to the lower a few rows at a time, for the cache.
            for rows in slices(0, len(gram), 64):
                gram[rows, rows] = np.triu(gram[rows, rows]) + np.triu(gram[rows, rows], 1).T
                gram[rows.stop :, rows] = gram[rows, rows.stop :].T
        return grams


def _csr(*arguments: Any, **options: Any) -> Sparse:
    from scipy.sparse import csr_array

    return csr_array(*arguments, **options)


def with_values(matrix: Sparse, values: np.ndarray) -> Sparse:
    return _csr((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def some_rows(matrix: Sparse, rows: slice | np.ndarray) -> Sparse:
    """`matrix[rows]`. SciPy would test the column of each entry in a slice of rows."""
    if not isinstance(rows, slice):
        return matrix[rows]
    starts = matrix.indptr[rows.start : rows.stop + 1]
    entries, shape = slice(starts[0], starts[-1]), (len(starts) - 1, matrix.shape[1])
    return _csr((matrix.data[entries], matrix.indices[entries], starts - starts[0]), shape=shape)


def every_cell(block: np.ndarray) -> Sparse:
    """A dense block with its zeros stored, so that their products with NaN are NaN."""
    rows, width = block.shape
    columns = np.tile(np.arange(width, dtype=np.int32), rows)
    starts = np.arange(0, block.size + 1, width, dtype=np.int32)
    return _csr((block.reshape(-1), columns, starts), shape=block.shape)


def nonzero_cells(block: np.ndarray) -> Sparse:
    rows, columns = (at.astype(np.int32) for at in true_cells(block != 0))
    return _csr((block[rows, columns], (rows, columns)), shape=block.shape)


def level_rows(levels: int, first: int, coding: np.ndarray | None) -> Sparse:
    """A row of dummies for each level, and a last one with NaN. Each stores at least one entry."""
    if coding is None:
        rows = np.arange(first, levels)
        columns, values, width = rows - first, np.ones(len(rows)), len(rows)
    else:
        rows, columns = true_cells(coding != 0)
        values, width = coding[rows, columns], coding.shape[1]
    every = np.arange(levels + 1)
    empty = every[np.bincount(rows, minlength=levels + 1) == 0]
    values = np.concatenate([values, np.where(empty == levels, np.nan, 0.0)])
    cells = (np.concatenate(pair, dtype=np.int32) for pair in ((rows, empty), (columns, 0 * empty)))
    return _csr((values, tuple(cells)), shape=(levels + 1, width))


def row_products(left: Sparse, right: Sparse) -> Sparse:
    """In each row, every entry of `left` times every entry of `right`, which varies slowest."""
    (rows, width), counts = left.shape, np.diff(right.indptr)
    repeated = left if (counts == 1).all() else left[np.repeat(np.arange(rows), counts)]
    counts = np.diff(repeated.indptr)
    values = repeated.data * np.repeat(right.data, counts)
    columns = repeated.indices + np.repeat(right.indices * width, counts)
    shape = (rows, width * right.shape[1])
    return _csr((values, columns, repeated.indptr[right.indptr]), shape=shape)


def joined(matrices: Sequence[Sparse], axis: int) -> Sparse:
    from scipy.sparse import hstack, vstack

    return matrices[0] if len(matrices) == 1 else (hstack if axis else vstack)(matrices, "csr")


def _is_large(matrix: Sparse, *_: Any) -> bool:
    return bool(matrix.nnz >= 1 << 16)


@fusable("sparse", when=_is_large)
def sparse_design(x: Sparse, weights: np.ndarray | None, origin: np.ndarray) -> Sparse:
    """The rows s [1, x - origin] of `gram.py`. Where the origin is not 0 a column fills up."""
    ones = every_cell(np.ones((x.shape[0], 1)))
    design = joined([ones, x - ones @ _csr(origin[None, :])], axis=1)
    if weights is None:
        return design
    roots = np.repeat(np.sqrt(weights), np.diff(design.indptr))
    return with_values(design, np.where(roots > 0, design.data * roots, 0.0))


@fusable("sparse", when=_is_large)
def add_sparse_gram(matrix: Sparse, weights: np.ndarray, gram: np.ndarray) -> None:
    """Add matrix' diag(weights) matrix to the upper triangle of `gram`. The rest may change."""
    weighted = with_values(matrix, matrix.data * np.repeat(weights, np.diff(matrix.indptr)))
    cells = (matrix.T @ weighted).tocoo()
    gram[cells.row, cells.col] += cells.data


@fusable("sparse", when=_is_large)
def quadratic_forms(matrix: Sparse, metric: np.ndarray) -> np.ndarray:
    """z' metric z for each row z, where the metric is symmetric."""
    step = max(DENSE_CELLS // len(metric), 1)
    blocks = (matrix[some] for some in slices(0, matrix.shape[0], step))
    return np.concatenate([block.multiply(block @ metric).sum(axis=1) for block in blocks])
