"""The loops of `sparse_rows.py`, over the entries of each row."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from ..devices import Array
from . import kernel, summing_kernel


def _arrays(matrix: Any) -> tuple[Array, Array, Array]:
    """Unsigned indices need no test for wrapping, and one width needs one compilation."""
    starts, columns = (
        np.require(one, np.int32, ["C", "W"]).view(np.uint32)
        for one in (matrix.indptr, matrix.indices)
    )
    return starts, columns, np.require(matrix.data, np.float64, ["C", "W"])


def sparse_design(x: Any, weights: Array | None, origin: Array) -> Any:
    (rows, width), moved = x.shape, np.flatnonzero(origin)
    # Each row begins with the ones and the moved columns, in places of their own.
    places = np.zeros(width, np.uint32)
    places[moved] = 1 + np.arange(len(moved))
    leading = np.append(0, 1 + moved).astype(np.uint32), np.append(1.0, -origin[moved])
    room = x.nnz + rows * (1 + len(moved))
    out = np.zeros(rows + 1, np.uint32), np.empty(room, np.uint32), np.empty(room)
    roots = np.ones(rows) if weights is None else np.sqrt(weights)
    _design(*_arrays(x), roots, places, *leading, *out)
    starts, columns, values = out[0].view(np.int32), out[1].view(np.int32), out[2]
    return csr_array((values[: starts[-1]], columns[: starts[-1]], starts), shape=(rows, 1 + width))


@kernel
def _design(
    starts: Array,
    columns: Array,
    values: Array,
    roots: Array,
    places: Array,
    first_columns: Array,
    first_values: Array,
    out_starts: Array,
    out_columns: Array,
    out_values: Array,
) -> None:
    end, one = np.uint64(0), np.uint64(1)
    for row in range(len(roots)):
        root, first = roots[row], end
        if root > 0:
            for at in range(len(first_columns)):
                out_columns[end], out_values[end] = first_columns[at], first_values[at] * root
                end += one
            for entry in range(starts[row], starts[row + 1]):
                place = places[columns[entry]]
                if place > 0:
                    out_values[first + place] = (values[entry] + first_values[place]) * root
                else:
                    out_columns[end], out_values[end] = columns[entry] + 1, values[entry] * root
                    end += one
        out_starts[row + 1] = end


def add_sparse_gram(matrix: Any, weights: Array, gram: Array) -> None:
    _add_gram(*_arrays(matrix), np.require(weights, None, ["C", "W"]), gram)


@kernel
def _add_gram(starts: Array, columns: Array, values: Array, weights: Array, gram: Array) -> None:
    for row in range(len(weights)):
        stop = starts[row + 1]
        for entry in range(starts[row], stop):
            column, value = columns[entry], values[entry] * weights[row]
            for other in range(entry, stop):
                beside = columns[other]
                gram[min(column, beside), max(column, beside)] += value * values[other]


def quadratic_forms(matrix: Any, metric: Array) -> Array:
    out = np.empty(matrix.shape[0])
    _quadratic_forms(*_arrays(matrix), np.require(metric, None, ["C", "W"]), out)
    return out


@summing_kernel
def _quadratic_forms(
    starts: Array, columns: Array, values: Array, metric: Array, out: Array
) -> None:
    for row in range(len(out)):
        total, stop = 0.0, starts[row + 1]
        for entry in range(starts[row], stop):
            column = columns[entry]
            along = -0.5 * metric[column, column] * values[entry]
            for other in range(entry, stop):
                along += metric[column, columns[other]] * values[other]
            total += along * values[entry]
        out[row] = 2 * total
