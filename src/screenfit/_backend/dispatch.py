"""Swaps a portable array function for a fused kernel when the work is large enough."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import is_dataclass
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar, cast

from .devices import device_of

Function = TypeVar("Function", bound=Callable[..., Any])

# Tests set this to True or False to force or forbid kernels whatever the size.
FORCED: bool | None = None

# For `fused`: the axes along which items lie, and the mark of a table to `take` from.
FIRST_AXIS, LAST_AXIS, EVERY_AXIS, LOOKUP = slice(1), slice(-1, None), slice(None), "lookup"

LARGE_CELLS = 1 << 20
_job_cells: ContextVar[int] = ContextVar("job_cells", default=0)


def is_large(size: int, least: int = LARGE_CELLS) -> bool:
    """For `when`. A large job is worth its kernels even where it is cut into small steps."""
    return size > (least >> 6 if _job_cells.get() > 4 * LARGE_CELLS else least)


@contextmanager
def within_job(cells: int) -> Iterator[None]:
    """Mark the work inside as one step of a job on this many cells."""
    before = _job_cells.set(cells)
    try:
        yield
    finally:
        _job_cells.reset(before)


def fusable(module: str, when: Callable[..., bool]) -> Callable[[Function], Function]:
    """Mark an array API function as the definition of a kernel.

    The kernel is the function of the same name and arguments in `_backend/cpu/<module>.py` or
    `_backend/cuda/<module>.py`, chosen by where the first argument lives. It may return
    NotImplemented to decline an input. `when(*args)` says whether the input is large enough to be
    worth loading Numba for. A GPU compiles every operation anyway, so it always takes its kernel.
    """

    def decorate(portable: Function) -> Function:
        @wraps(portable)
        def dispatcher(*args: Any) -> Any:
            package = device_of(args[0]).kernels
            wanted = (package != "cpu" or when(*args)) if FORCED is None else FORCED
            if package and wanted and (fused := _find(package, module, portable.__name__)):
                result = fused(*args)
                if result is not NotImplemented:
                    return result
            return portable(*args)

        return cast(Function, dispatcher)

    return decorate


@cache
def _find(package: str, module: str, name: str) -> Callable[..., Any] | None:
    path = f"{__package__}.{package}.{module}"
    return getattr(import_module(path), name, None) if find_spec(path) else None


def fused(axes: slice, **others: slice | str) -> Callable[[Function], Function]:
    """Let a GPU run an array API function as one kernel, which is compiled from the function.

    The function must treat each item along `axes` alone, and never branch on values. A thread takes
    one item, for which those axes have length 1, and unrolls the other axes. If those are long, the
    function runs as it is. `others` gives other axes for arguments or their fields, by name.

    Arrays may be in tuples and dataclasses, and the first argument must be or start with one.
    A float is a number like any array's. Each value of any other type has its own kernel.
    """

    def decorate(formula: Function) -> Function:
        @wraps(formula)
        def dispatcher(*args: Any) -> Any:
            first = args[0]
            if isinstance(first, tuple) or is_dataclass(first):
                first = next(iter(first if isinstance(first, tuple) else vars(first).values()))
            if FORCED is not False and device_of(first).kernels == "cuda":
                from .cuda.traced.kernel import run

                if (result := run(formula, {"": axes, **others}, args)) is not NotImplemented:
                    return result
            return formula(*args)

        return cast(Function, dispatcher)

    return decorate
