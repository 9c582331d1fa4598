"""Compiling CUDA C, and passing arrays to it."""

from functools import cache
from typing import Any

import cupy
import numpy as np

from ..devices import Array

THREADS = 128


@cache
def compiled(source: str, name: str, **macros: int | str) -> Any:
    defines = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
    return cupy.RawKernel(defines + source, name)


def launch(kernel: Any, threads: int, *arguments: Any) -> None:
    """Run at least `threads` threads. Whole numbers are passed as long long."""
    if threads:
        passed = tuple(np.int64(one) if isinstance(one, int) else one for one in arguments)
        kernel((-(-threads // THREADS),), (THREADS,), passed)


def steps(array: Array) -> tuple[int, ...]:
    """The strides, in elements."""
    return tuple(stride // array.itemsize for stride in array.strides)


def c_type(dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return {4: "float", 8: "double"}[dtype.itemsize]
    width = {1: "char", 2: "short", 4: "int", 8: "long long"}[dtype.itemsize]
    return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {width}"
