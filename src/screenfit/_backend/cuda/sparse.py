"""Columns of a CSR matrix. CuPy's own slicing takes work space for every entry of the matrix."""

from typing import Any

import cupy

from ..sparse import Columns, Entries, Sparse
from .sorted import count_up_to


def column_entries(matrix: Sparse, columns: slice) -> Any:
    if matrix.format != "csr" or columns.stop - columns.start == matrix.shape[1]:
        return NotImplemented
    starts = matrix.indptr.astype(cupy.int64)
    edges = cupy.asarray([[columns.start], [columns.stop]], matrix.indices.dtype)
    first, last = count_up_to(matrix.indices, starts[:-1], cupy.diff(starts), edges, False)
    # The rows of a CSR matrix are the columns of its transpose.
    found = Columns(matrix.indices, matrix.data, starts[:-1] + first, last - first).entries()
    return Entries(found.columns.astype(cupy.int32), found.rows - columns.start, found.values)
