"""The tables of pairs, as int8 products."""

import cupy
import numpy as np

from ..devices import Array, device_of
from ..ops import slices
from .tensor_cores import int8_product, padded

# The product moves the bits of each half of a byte to the low bits of four bytes.
_spread = cupy.ElementwiseKernel(
    "uint64 word, uint8 shift",
    "uint32 flags",
    "flags = (word >> shift & 15) * 0x204081 & 0x01010101;",
    "spread",
)


def _onehot(planes: Array) -> Array:
    """(planes, words, columns) bits as int8 (planes x columns, rows), with rows of padding."""
    count, words, width = planes.shape
    flags = cupy.zeros((padded(count * width), words, 16), np.uint32)
    shifts = cupy.asarray(np.arange(0, 64, 4, dtype=np.uint8))
    _spread(planes.mT[..., None], shifts, flags[: count * width].reshape(count, width, words, 16))
    return flags.reshape(len(flags), -1).view(np.int8)


def count_common_rows(left: Array, right: Array, edges: np.ndarray) -> Array:
    height, width = (len(side) * side.shape[2] for side in (left, right))
    products = cupy.zeros((len(edges) - 1, height, padded(width)), np.int32)
    step = device_of(left).work_bytes() // (4 * 64 * (height + width)) + 1
    for out, first, last in zip(products, edges[:-1], edges[1:], strict=True):
        for words in slices(first, last, step):
            int8_product(
                _onehot(left[:, words])[:height], _onehot(right[:, words]), out, words.start > first
            )
    shape = len(products), len(left), left.shape[2], len(right), right.shape[2]
    return products[..., :width].reshape(shape).transpose(1, 3, 0, 2, 4)
