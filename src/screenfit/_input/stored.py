"""Recognises the containers that are read a piece at a time, and runs blocks of columns."""

import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from .._backend import sparse
from .._backend.devices import CPU, device_of
from .._backend.schedule import Scheduler
from .._backend.stores import BedStore, Store
from .checks import check_room
from .frames import as_frame
from .parts import Features, Part


def is_bed(data: Any) -> bool:
    # An open_bed cannot exist before its module is loaded.
    return "bed_reader" in sys.modules and isinstance(data, sys.modules["bed_reader"].open_bed)


def is_sliced(data: Any) -> bool:
    """Whether this has a shape, a NumPy dtype and slicing, and is not held in a known way."""
    if isinstance(data, np.ndarray | np.generic) or not hasattr(data, "shape"):
        return False
    if sparse.is_sparse(data) or device_of(data) is not CPU or as_frame(data) is not None:
        return False
    try:
        np.dtype(data.dtype)
    except (AttributeError, TypeError):
        return False
    return hasattr(data, "__getitem__")


def stored_features(data: Any) -> Features | None:
    """A matrix of numbers that stays in its store. None for anything else, which is read whole."""
    if is_bed(data):
        store: Store = BedStore(data)
        part = Part(store, missing_value=BedStore.MISSING_CALL)
        return Features((_near(part),), store.shape, CPU, data.sid.astype(object))
    if not (is_sliced(data) and len(data.shape) == 2 and np.dtype(data.dtype).kind in "biuf"):
        return None
    store = Store(data, data.dtype, getattr(data, "chunks", None))
    return Features((_near(Part(store)),), store.shape, store.home)


def _near(part: Part) -> Part:
    """A single column, or a store no larger than a slab, is read once for all passes."""
    store, (rows, width) = part.data, part.data.shape
    if rows and width and (width == 1 or store.is_small(store.shape)):
        return replace(part, data=store.read(slice(0, rows), slice(0, width)))
    return part


def read_whole(data: Any, argument: str) -> Any:
    """All of a store, in memory."""
    dtype = np.dtype(np.float32 if is_bed(data) else data.dtype)
    check_room(
        f"{argument} ({type(data).__name__}, shape {tuple(data.shape)}, dtype {dtype})",
        math.prod(data.shape) * dtype.itemsize,
        CPU,
        "Only an X of numbers with two axes is read in pieces: store text as integer codes, and "
        "fit a stack or many responses in portions.",
    )
    return data.read() if is_bed(data) else data[(slice(None),) * len(data.shape)]


def run_columns(
    features: Features,
    scheduler: Scheduler,
    cut: Callable[[Part], Iterable[Any]],
    load: Callable[[Any], Any],
    work: Callable[[Any, Any], Any],
    collect: Callable[[Any], None],
) -> None:
    """`collect(work(block, load(block)))` for each block that `cut` makes of each part, in order.

    The slabs of a store come to `cut` as parts in memory. Only `collect` is sure to run in this
    process, so the other functions must change nothing outside themselves.
    """
    first = features.parts[0]
    if not first.is_stored:
        blocks = [block for part in features.parts for block in cut(part)]
        scheduler.run(work, blocks, load, lambda _, outcome: collect(outcome))
        return

    def cut_slab(span: slice, cells: Any) -> list[Any]:
        return list(cut(replace(first, data=cells, columns=np.arange(span.start, span.stop))))

    scheduler.sweep(first.data, 1, cut_slab, load, work, collect)
