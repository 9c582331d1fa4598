"""Where arrays live and where work runs."""

import os
import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import array_api_compat as compat
import numpy as np

Array: TypeAlias = Any
Namespace: TypeAlias = Any

WORK_BYTES = 192 << 20
TRACED = "cuda.traced"  # the kernels of arrays that stand for data while a formula is compiled
_HOST_TYPES = (list, tuple, np.ndarray, np.generic)


@dataclass(frozen=True)
class Device:
    """An array API namespace and one of its devices. This class itself serves any namespace."""

    name: str
    xp: Namespace
    handle: Any
    kernels: str | None = None  # the package of fused kernels for this device
    threaded: bool = True  # whether blocks run on several threads, or queue on the device

    def put(self, array: Array, dtype: Any = None) -> Array:
        """A number or dense array from anywhere, on this device; copied only if it must be."""
        at_home = self is CPU and type(array) is np.ndarray  # the usual case, and quick to tell
        if not at_home and (np.isscalar(array) or device_of(array) != self):
            array = self._upload(to_host(array))
        return array if dtype is None else self.xp.astype(array, dtype, copy=False)

    def full(self, shape: int | tuple[int, ...], value: float, dtype: Any = None) -> Array:
        return self.xp.full(shape, value, dtype=dtype, device=self.handle)

    def empty(self, shape: int | tuple[int, ...], dtype: Any = None) -> Array:
        return self.xp.empty(shape, dtype=dtype, device=self.handle)

    def zeros(self, shape: int | tuple[int, ...], dtype: Any = None) -> Array:
        return self.xp.zeros(shape, dtype=dtype, device=self.handle)

    def arange(self, *bounds: int, dtype: Any = None) -> Array:
        return self.xp.arange(*bounds, dtype=dtype, device=self.handle)

    def eye(self, size: int) -> Array:
        return self.xp.eye(size, dtype=self.xp.float64, device=self.handle)

    def activate(self) -> AbstractContextManager[Any]:
        """A context for arithmetic on this device.

        It can be made on one thread and entered on another, which then shares the maker's stream.
        Undefined results are NaN by design, so NumPy's warnings about them are off inside it.
        """
        return np.errstate(all="ignore")

    def work_bytes(self) -> int:
        """The memory that all blocks in flight may use together."""
        return WORK_BYTES

    def _upload(self, array: np.ndarray) -> Array:
        return self.xp.asarray(array, device=self.handle)

    def __reduce__(self) -> tuple[Any, ...]:
        # Modules cannot be pickled, but an array finds its device again.
        return device_of, (self.zeros(0),)


CPU = Device("cpu", np, "cpu", kernels="cpu")


class DevicePool(ThreadPoolExecutor):
    """Threads whose tasks run on the device and stream of the thread that submits them."""

    def __init__(self, device: Device, threads: int | None, initializer: Any = None) -> None:
        super().__init__(threads, "screenfit", initializer)
        self.device = device

    def submit(self, task: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future:
        def run(context: AbstractContextManager[Any]) -> Any:
            with context:
                return task(*arguments, **options)

        return super().submit(run, self.device.activate())


def device_of(array: Array) -> Device:
    """The device that holds a dense or sparse array. Anything else is on the CPU."""
    if isinstance(array, _HOST_TYPES):
        return CPU
    if isinstance(traced := getattr(type(array), "device", None), Device):
        return traced
    if type(array).__module__.startswith("cupyx.scipy.sparse"):
        array = array.data
    if compat.is_cupy_array(array):
        return _cuda_device(array.device.id)
    if type(array).__module__.startswith("array_api_strict"):
        return Device(str(array.device), array.__array_namespace__(), array.device)
    return CPU


def namespace(array: Array) -> Namespace:
    """The array API namespace of an array."""
    return device_of(array).xp


def to_host(array: Array) -> np.ndarray:
    """A dense array from any device, as a NumPy array. Host arrays are not copied."""
    device = device_of(array)
    if device is CPU:
        return np.asarray(array)
    if device.kernels == "cuda":
        with device.activate():
            return array.get(order="A")
    return np.asarray(array.to_device(device.xp.Device("CPU_DEVICE")))


def host_scalar(value: Any) -> Any:
    """An array without axes, which is what CuPy's reductions give, as a NumPy number."""
    return to_host(value)[()] if getattr(value, "shape", None) == () else value


def choose_device(request: str | Device | None, home: Device) -> Device:
    """Resolve a `device=` argument for data that live on `home`."""
    argument = "device"
    if request is None:
        argument, request = "SCREENFIT_DEVICE", os.environ.get("SCREENFIT_DEVICE") or home
    if isinstance(request, Device):
        return request
    if request == "cpu":
        return CPU
    match = isinstance(request, str) and re.fullmatch(r"auto|cuda(?::(\d+))?", request)
    if not match:
        raise ValueError(
            f"{argument} must be 'cpu', 'cuda', 'cuda:N' or 'auto'; got {request!r}. "
            "Leave it out to compute where the data are."
        )
    if match[1] is None and home.kernels == "cuda":
        return home
    try:
        from .cuda.device import working_gpu

        return working_gpu(None if match[1] is None else int(match[1]))
    except (ImportError, RuntimeError) as error:
        if request == "auto":
            return CPU
        raise RuntimeError(
            f"{argument}={request!r} needs a working GPU, but: {error}. Install screenfit with "
            "its 'cuda12' or 'cuda13' extra on a machine with an NVIDIA driver, or pass "
            "device='cpu' or device='auto'."
        ) from error


@cache
def _cuda_device(index: int) -> Device:
    from .cuda.device import gpu

    return gpu(index)


def memory_bytes(device: Device) -> float:
    """All the memory that a device has, to refuse results that could never fit."""
    if device.kernels == "cuda":
        return device.handle.mem_info[1]
    if not hasattr(os, "sysconf"):  # Windows, which refuses such an allocation by itself
        return float("inf")
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
