"""A test of a whole mask in one launch. CuPy's reductions take two, and seconds to compile."""

import cupy

from ..devices import Array

_mark = cupy.ElementwiseKernel(
    "T value, bool truth", "raw bool found", "if (bool(value) == truth) found[0] = true;", "mark"
)


def holds(mask: Array, truth: bool) -> bool:
    return bool(_mark(mask, truth, cupy.zeros(1, bool)))
