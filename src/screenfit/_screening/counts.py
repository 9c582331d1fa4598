"""Counting as a product: counts[level, class, j] = onehot(y)[:, class] . (X[:, j] == level)."""

from typing import Any

import numpy as np

from .._backend import sparse
from .._backend.devices import Array, Namespace, device_of
from .._backend.fusion import fusable, is_large
from .._backend.ops import cast_into, in_c_order
from .._input.classes import Classes

EXACT_ROWS = 1 << 24  # float32 holds every count up to here
PRODUCT_CELLS = 1 << 18  # so that the one-hot stays in cache
MIN_PRODUCT_ROWS = 64
MAX_DENSE_CLASSES = 32  # beyond this the one-hot of y is sparse


def exact_dtype(xp: Namespace, rows: int) -> Any:
    """The narrowest float in which a product counts this many rows exactly."""
    return xp.float32 if rows <= EXACT_ROWS else xp.float64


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


@fusable("counts", when=lambda codes, *_: is_large(codes.size, 1 << 18))
def count_entries(
    codes: Array, rows: Array, columns: Array, shape: tuple[int, int], classes: Classes
) -> Array:
    """Count stored entries: int32 (slots, classes, columns), for `shape` (slots, columns).

    Entries whose code is negative are left out.
    """
    device = device_of(codes)
    xp, (slots, width) = device.xp, shape
    kept = codes >= 0
    cell = xp.astype(codes[kept], xp.int64) * width + xp.astype(columns[kept], xp.int64)
    dtype = exact_dtype(xp, classes.rows)
    ones = xp.ones_like(cell, dtype=dtype)
    by_level = sparse.from_entries(
        sparse.Entries(rows[kept], cell, ones), (classes.codes.shape[0], slots * width)
    )
    by_class = _sparse_class_onehot(classes.codes, classes.count, dtype)
    counts = xp.astype(sparse.product(by_class, by_level, device), xp.int32)
    return in_c_order(xp.permute_dims(xp.reshape(counts, (classes.count, slots, width)), (1, 0, 2)))


def _class_onehot(codes: Array, count: int) -> Array | sparse.Sparse:
    device = device_of(codes)
    xp = device.xp
    if count > MAX_DENSE_CLASSES:
        return _sparse_class_onehot(codes, count, xp.float32)
    return xp.astype(device.arange(count, dtype=codes.dtype)[:, None] == codes, xp.float32)


def _sparse_class_onehot(codes: Array, count: int, dtype: Any) -> sparse.Sparse:
    xp = device_of(codes).xp
    (rows,) = xp.nonzero(codes >= 0)
    entries = sparse.Entries(xp.take(codes, rows), rows, xp.ones_like(rows, dtype=dtype))
    return sparse.from_entries(entries, (count, codes.shape[0]))


@fusable("counts", when=lambda cells, values: is_large(cells.size))
def find_values(cells: Array, values: np.ndarray) -> Array:
    """The position in `values` of each of the 1-D cells, as int8, and -1 if it is not there."""
    xp = device_of(cells).xp
    codes = xp.full_like(cells, -1, dtype=xp.int8)
    for at, value in enumerate(values):
        codes = xp.where(matches(cells, value), at, codes)
    return codes
