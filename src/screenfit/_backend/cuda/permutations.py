"""The tables of many labelings, as an int8 product."""

from typing import Any

import cupy
import numpy as np

from ..devices import Array
from .tensor_cores import int8_product, padded, transposed

_MATCHES = """
extern "C" __global__ void matches(LAYOUT, T value) {
    FIND_COLUMN
    auto match = [&](T cell, long long) { return cell == value || cell != cell && value != value; };
    TRANSPOSE(match)
}
"""


def count_permuted(cells: Array, values: np.ndarray, labels: Any) -> Array:
    rows, width = cells.shape

    def make_onehot() -> Array:
        return cupy.pad(labels.onehot(cupy.int8), ((0, 0), (0, padded(rows) - rows)))

    onehot = labels.form("padded", make_onehot)
    counts = cupy.empty((len(values), len(onehot), padded(width)), np.int32)
    for value, out in zip(values.astype(cells.dtype), counts, strict=True):
        int8_product(onehot, transposed(_MATCHES, "matches", cells, value), out)
    return counts.reshape(len(values), labels.count - 1, len(labels.codes), -1)[..., :width]
