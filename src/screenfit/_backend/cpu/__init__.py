"""Numba kernels. Each stands in for the `fusable` function of the same name."""

from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a loop for the scheduler's threads.

    Numba's own thread pools (`parallel=True`) are unsafe under fork and concurrent callers.
    """
    return numba.njit(function, nogil=True, cache=True, error_model="numpy", **options)


def summing_kernel(function: Callable[..., Any]) -> Any:
    """A `kernel` whose float sums may be reordered, so that they vectorise. NaN stays NaN."""
    return kernel(function, fastmath={"reassoc", "contract"})
