"""Numba kernels. Each stands in for the `fusable` function of the same name."""

import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numpy.lib.stride_tricks import as_strided

from .simd import LANES

COPY_BYTES = 8 << 20

# A kernel's machine code includes helpers and constants from other files of the backend, but Numba
# watches only the kernel's own file. So each cache entry is named after all of them.
_SOURCES = [path for up in (0, 1) for path in sorted(Path(__file__).parents[up].glob("*.py"))]
_VERSION = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:12]


class _OptionalCache(FunctionCache):
    """Numba's cache on disk, except that a call still succeeds when the disk is full."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Numba would first import its whole compiler, which cached machine code does not need."""
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a loop for the scheduler's threads.

    Numba's own thread pools (`parallel=True`) are unsafe under fork and concurrent callers.
    """
    function.__qualname__ += f"_{_VERSION}"
    compiled: Any = numba.njit(function, nogil=True, error_model="numpy", **options)
    # Numba raises if it can write neither beside the package nor in the user's home.
    with suppress(RuntimeError):
        compiled._cache = _OptionalCache(function)
    return compiled


def summing_kernel(function: Callable[..., Any]) -> Any:
    """A `kernel` whose float sums may be reordered, so that they vectorise. NaN stays NaN."""
    return kernel(function, fastmath={"reassoc", "contract"})


def strided_rows(block: np.ndarray, along: int = 1) -> Iterator[tuple[int, np.ndarray, int, int]]:
    """A 2-D block as `(first, flat, stride, length)`, with row i at `flat[i * stride:]`.

    Numba vectorises only what it knows to be contiguous, which a slice of a matrix is not. Rows
    that really are not contiguous are copied in tiles `along` an axis, `length` long from `first`.
    """
    size, (rows, width) = block.itemsize, block.shape
    stride, rest = divmod(block.strides[0], size)
    if (width == 1 or block.strides[1] == size) and stride >= 0 and not rest:
        reach = (rows - 1) * stride + width
        yield 0, as_strided(block, (reach,), (size,), writeable=False), stride, block.shape[along]
        return
    step = max(1, COPY_BYTES // (block.shape[1 - along] * size))
    for first in range(0, block.shape[along], step):
        tile = block[:, first : first + step] if along else block[first : first + step]
        yield first, *next(strided_rows(np.array(tile, order="C"), along))[1:]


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
