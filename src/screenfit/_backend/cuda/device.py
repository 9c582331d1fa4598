"""A CUDA device: its streams, its free memory, fast uploads to it, and compiling kernels for it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import array_api_compat.cupy as xp
import cupy
import cupyx
import numpy as np

from ..devices import Array, Device, available_cores

MAX_WORK_BYTES = 8 << 30  # larger blocks gain nothing
STAGING_BYTES = 8 << 20
MAX_UPLOAD_THREADS = 12

THREADS = 128


class CudaDevice(Device):
    def activate(self) -> AbstractContextManager[Any]:
        return self._on_stream(cupy.cuda.get_current_stream(self.handle.id))

    @contextmanager
    def _on_stream(self, stream: Any) -> Iterator[None]:
        # A fresh Device object: one shared between threads would mix up their previous devices.
        with cupy.cuda.Device(self.handle.id), np.errstate(all="ignore"):
            # In CuPy 14.2, leaving `with stream` would undo a caller's `stream.use()`.
            before = cupy.cuda.get_current_stream()
            stream.use()
            try:
                yield
            finally:
                before.use()

    def put(self, array: Array, dtype: Any = None) -> Array:
        array = super().put(array)
        if dtype is None or array.dtype == dtype:
            return array
        with self.activate():
            return array.astype(dtype)

    def work_bytes(self) -> int:
        pool = cupy.get_default_memory_pool()
        with self.activate():
            free = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
            if limit := pool.get_limit():
                free = min(free, limit - pool.used_bytes())
        # The other half is for results and for the pool's fragments.
        return min(free // 2, MAX_WORK_BYTES)

    def _upload(self, array: np.ndarray) -> Array:
        with self.activate():
            if array.nbytes < 2 * STAGING_BYTES:
                return cupy.asarray(array)
            if array.ndim > 1 and abs(array.strides[0]) < abs(array.strides[-1]):
                return self._upload_rows(array.T).T
            return self._upload_rows(array)

    def _upload_rows(self, array: np.ndarray) -> Array:
        """Copy through pinned buffers on several threads: one thread cannot fill the bus."""
        out = cupy.empty(array.shape, array.dtype)
        # The pool may hand out memory that queued kernels have yet to finish with.
        allocated = cupy.cuda.get_current_stream().record()
        copies = _copies(array, out)

        def copy_share(share: list[tuple[np.ndarray, Array]]) -> None:
            with cupy.cuda.Device(self.handle.id):
                streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
                buffers = [
                    cupyx.empty_pinned(STAGING_BYTES // array.itemsize, array.dtype)
                    for _ in streams
                ]
                for stream in streams:
                    stream.wait_event(allocated)
                for turn, (source, target) in enumerate(share):
                    stream = streams[turn % 2]
                    stream.synchronize()
                    staged = buffers[turn % 2][: source.size].reshape(source.shape)
                    np.copyto(staged, source)
                    target.data.copy_from_host_async(staged.ctypes.data, staged.nbytes, stream)
                for stream in streams:
                    stream.synchronize()

        count = min(available_cores(), MAX_UPLOAD_THREADS, len(copies))
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(copy_share, [copies[first::count] for first in range(count)]))
        return out


def _copies(source: np.ndarray, target: Array) -> list[tuple[np.ndarray, Array]]:
    """Matching parts of two arrays, each contiguous in `target` and small enough to stage."""
    step = STAGING_BYTES // (source.nbytes // len(source))
    if step == 0:
        return [copy for pair in zip(source, target, strict=True) for copy in _copies(*pair)]
    return [(source[at : at + step], target[at : at + step]) for at in range(0, len(source), step)]


@cache
def gpu(index: int) -> Device:
    return CudaDevice(f"cuda:{index}", xp, cupy.cuda.Device(index), kernels="cuda", threaded=False)


def working_gpu(index: int | None) -> Device:
    """The given or current GPU. Raises RuntimeError or ImportError if it cannot compute."""
    return _tried(cupy.cuda.runtime.getDevice() if index is None else index)


@cache
def _tried(index: int) -> Device:
    count = cupy.cuda.runtime.getDeviceCount()
    if index >= count:
        raise RuntimeError(f"this machine has {count} GPU(s), numbered from 0")
    # A card can be present without cuBLAS and cuSOLVER.
    with cupy.cuda.Device(index):
        cupy.linalg.cholesky(cupy.eye(2) @ cupy.eye(2))
    return gpu(index)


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
    if dtype.kind == "b":
        return "bool"
    if dtype.kind == "f":
        return {4: "float", 8: "double"}[dtype.itemsize]
    width = {1: "char", 2: "short", 4: "int", 8: "long long"}[dtype.itemsize]
    return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {width}"


_mark = cupy.ElementwiseKernel(
    "T value, bool truth", "raw bool found", "if (bool(value) == truth) found[0] = true;", "mark"
)


def holds(mask: Array, truth: bool) -> bool:
    """A test of a whole mask in one launch. CuPy's reductions take two, and seconds to compile."""
    return bool(_mark(mask, truth, cupy.zeros(1, bool)))
