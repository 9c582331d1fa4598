"""Recognises the containers that are read a piece at a time, and runs blocks of columns."""

import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .._backend import sparse
from .._backend.devices import CPU, device_of
from .._backend.schedule import Scheduler
from .._backend.stores import Additive, BedStore, Key, Store, dense
from .checks import check_room
from .frames import is_frame
from .parts import Features, Part


def is_bed(data: Any) -> bool:
    # An open_bed cannot exist before its module is loaded.
    return "bed_reader" in sys.modules and isinstance(data, sys.modules["bed_reader"].open_bed)


def is_dask(data: Any) -> bool:
    return "dask.array" in sys.modules and isinstance(data, sys.modules["dask.array"].Array)


def is_sliced(data: Any) -> bool:
    """Whether this has a shape, a NumPy dtype and slicing, and is not held in a known way."""
    if isinstance(data, np.ndarray | np.generic) or not hasattr(data, "shape"):
        return False
    if sparse.is_sparse(data) or device_of(data) is not CPU or is_frame(data):
        return False
    try:
        np.dtype(data.dtype)
    except (AttributeError, TypeError):
        return False
    return hasattr(data, "__getitem__")


def stored_features(data: Any, argument: str = "X") -> Features | None:
    """A matrix of numbers that stays in its store. None for anything else, which is read whole."""
    if is_bed(data):
        store: Store = BedStore(data)
        part = Part(store, missing_value=BedStore.MISSING_CALL)
        return Features((_near(part),), store.shape, CPU, data.sid.astype(object))
    if not (is_sliced(data) and len(data.shape) == 2 and np.dtype(data.dtype).kind in "biuf"):
        return None
    if data.shape[1] == 1:
        return None
    if is_dask(data):
        from .._backend.cluster import DaskStore

        check_shape_known(data, argument)
        store = DaskStore(data)
        return Features((Part(store),), store.shape, store.home)
    store = Store(data, data.dtype, getattr(data, "chunks", None))
    return Features((_near(Part(store)),), store.shape, CPU)


def _near(part: Part) -> Part:
    """A store no larger than a slab is read once for all passes."""
    store, (rows, width) = part.data, part.data.shape
    if rows and width and store.is_small(store.shape):
        return replace(part, data=store.read(slice(0, rows), slice(0, width)))
    return part


def check_shape_known(data: Any, argument: str) -> None:
    if any(count != count for count in data.shape):
        raise ValueError(
            f"{argument} is a Dask array of shape {data.shape}, whose chunk sizes are unknown. "
            f"Call {argument}.compute_chunk_sizes() first."
        )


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
    if is_bed(data):
        return data.read()
    cells = data.compute() if is_dask(data) else data[(slice(None),) * len(data.shape)]
    return dense(cells) if sparse.is_sparse(cells) else cells


def run_columns(
    features: Features,
    scheduler: Scheduler,
    cut: Callable[[Part], Iterable[Any]],
    load: Callable[[Any], Any],
    work: Callable[[Any, Any], Any],
    collect: Callable[[Any], None],
    additive: Additive | None = None,
) -> None:
    """`collect(work(block, load(block)))` for each block that `cut` makes of each part.

    The slabs of a store come to `cut` as parts in memory. Only `collect` is sure to run in this
    process, so the other functions must change nothing outside themselves.
    """

    def cut_slab(part: Part, span: Key, cells: Any) -> list[Any]:
        columns = np.r_[span] if part.columns is None else part.columns[span]
        return list(cut(replace(part, data=cells, columns=columns)))

    if blocks := [block for part in features.parts if not part.is_stored for block in cut(part)]:
        scheduler.run(work, blocks, load, lambda _, outcome: collect(outcome))
    for part in features.parts:
        if part.is_stored:
            scheduler.sweep(part.data, 1, partial(cut_slab, part), load, work, collect, additive)
