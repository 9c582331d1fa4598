"""Columns of a CSR matrix. CuPy's own slicing takes work space for every entry of the matrix."""

import cupy

from ..devices import Array
from ..dispatch import EVERY_AXIS, LOOKUP, fused
from ..sparse import Entries, Sparse
from .sorted import count_up_to
from .traced.array import full


def column_entries(matrix: Sparse, columns: slice) -> Entries:
    if matrix.format != "csr" or columns.stop - columns.start == matrix.shape[1]:
        return NotImplemented
    starts = matrix.indptr.astype(cupy.int64)
    edges = cupy.asarray([[columns.start], [columns.stop]], matrix.indices.dtype)
    first, last = count_up_to(matrix.indices, starts[:-1], cupy.diff(starts), edges, False)
    ends = cupy.cumsum(last - first)
    numbers, shifts = cupy.arange(int(ends[-1])), starts[:-1] + last - ends
    return _entries(numbers, ends, shifts, matrix.indices, matrix.data, edges[0], float(len(ends)))


@fused(EVERY_AXIS, ends=LOOKUP, shifts=LOOKUP, indices=LOOKUP, data=LOOKUP)
def _entries(
    numbers: Array,
    ends: Array,
    shifts: Array,
    indices: Array,
    data: Array,
    left: Array,
    rows: Array,
) -> Entries:
    """The block's entries by number. A row's stop at its `ends`, and lie `shifts` further in X."""
    xp = numbers.device.xp
    row = count_up_to(ends, full((), 0), rows, numbers, True)
    at = numbers + xp.take(shifts, row)
    return Entries(xp.astype(row, xp.int32), xp.take(indices, at) - left, xp.take(data, at))
