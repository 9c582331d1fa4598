"""What kernels on tiles share: one compilation for any strides, and aligned work space."""

import math
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np

from . import kernel
from .simd import LANES


def any_layout(inputs: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A kernel that is compiled once, whatever the strides of its first `inputs` arguments.

    Those are arrays or tuples of arrays, and are only read. The kernel can allocate nothing.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        dispatcher = kernel(function, fastmath={"contract"}, _nrt=False, no_cfunc_wrapper=True)
        compiled: dict[Any, Any] = {}

        def call(*arguments: Any) -> Any:
            key = _kind(arguments[:inputs])
            if key not in compiled:
                types = [numba.typeof(one) for one in arguments]
                types[:inputs] = map(_strided, types[:inputs])
                compiled[key] = dispatcher.compile(tuple(types))
            return compiled[key](*arguments)

        return call

    return decorate


def _kind(arrays: Any) -> Any:
    return tuple(map(_kind, arrays)) if isinstance(arrays, tuple) else (arrays.dtype, arrays.ndim)


def _strided(kind: Any) -> Any:
    if isinstance(kind, numba.types.BaseTuple):
        return numba.types.Tuple([_strided(one) for one in cast(Any, kind).types])
    return kind.copy(layout="A", readonly=True)


def padded(size: int) -> int:
    return -(-size // LANES) * LANES


def scratch(*shape: int) -> np.ndarray:
    """Zeros that begin on a cache line, so that no vector of LANES lies across two."""
    size = math.prod(shape)
    cells = np.zeros(size + LANES)
    return cells[-cells.ctypes.data % 64 // 8 :][:size].reshape(shape)
