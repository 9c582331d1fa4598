"""Rows in order of their group."""

import numpy as np

from .devices import Array
from .fusion import fusable
from .ops import pick, stable_argsort


@fusable("grouping", when=lambda codes, count: len(codes) >= 1 << 19)
def sort_rows_by(codes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows in stable order of their codes, less those coded -1, and the number with each."""
    sizes = np.bincount(codes + 1, minlength=count + 1)
    narrow = count < 1 << 15  # NumPy sorts 16-bit keys by radix
    order = np.argsort(codes.astype(np.int16), kind="stable") if narrow else stable_argsort(codes)
    return order[sizes[0] :], sizes[1:]


@fusable("grouping", when=lambda matrix, rows: matrix.size >= 1 << 19)
def take_rows(matrix: Array, rows: slice | np.ndarray) -> Array:
    return pick(matrix, rows)
