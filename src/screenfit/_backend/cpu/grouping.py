"""A counting sort, and a gather that keeps more reads in flight than NumPy's."""

from typing import Any

import numpy as np

from . import kernel
from .blocks import any_layout


def sort_rows_by(codes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    order, sizes = np.empty(len(codes), np.int64), np.zeros(count, np.int64)
    _sort(codes, order, sizes, np.empty_like(sizes))
    return order[: sizes.sum()], sizes


@kernel
def _sort(codes: np.ndarray, order: np.ndarray, sizes: np.ndarray, places: np.ndarray) -> None:
    for code in codes:
        if code >= 0:
            sizes[code] += 1
    total = 0
    for code in range(len(sizes)):
        places[code] = total
        total += sizes[code]
    for row, code in enumerate(codes):
        if code >= 0:
            order[places[code]] = row
            places[code] += 1


def take_rows(matrix: np.ndarray, rows: Any) -> Any:
    by_column = matrix.shape[1] == 1 or matrix.strides[0] < matrix.strides[1]
    if not (by_column and type(matrix) is type(rows) is np.ndarray and matrix.dtype == np.float64):
        return NotImplemented
    out = np.empty((matrix.shape[1], len(rows)))
    _gather(matrix, rows, out)
    return out.T


@any_layout(2)
def _gather(matrix: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for column in range(len(out)):
        for at in range(len(rows)):
            out[column, at] = matrix[np.uint64(rows[at]), column]
