"""Searches in sorted columns."""

import cupy

from ..devices import Array

_count_up_to = cupy.ElementwiseKernel(
    "raw T values, int64 start, int64 size, T target, bool inclusive",
    "int64 count",
    """
    long long low = start, high = start + size;
    while (low < high) {
        long long middle = (low + high) >> 1;
        if (values[middle] < target || (inclusive && values[middle] == target)) low = middle + 1;
        else high = middle;
    }
    count = low - start;
    """,
    "count_up_to",
)


def count_up_to(values: Array, start: Array, size: Array, targets: Array, inclusive: bool) -> Array:
    return _count_up_to(values, start, size, targets, inclusive)
