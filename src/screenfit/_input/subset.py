"""Picks columns out of a user's container, and keeps the container."""

from typing import Any

import numpy as np

from .._backend import sparse
from .._backend.devices import CPU, device_of
from .._backend.ops import pick
from .checks import some
from .frames import as_frame, is_pandas
from .sources import as_array
from .stored import is_bed, is_dask, stored_features


def match_columns(
    X: Any, positions: np.ndarray, width: int, names: np.ndarray | None
) -> np.ndarray:
    """Where X has the columns that were at `positions` among `width` columns called `names`."""
    frame = as_frame(X) if device_of(X) is CPU else None
    own = X.sid.tolist() if is_bed(X) else None if frame is None else list(frame.columns)
    if own is not None and names is not None and own != names.tolist():
        found: dict[Any, list[int]] = {}
        for at, name in enumerate(own):
            found.setdefault(name, []).append(at)
        wanted = names[positions].tolist()
        if unclear := [name for name in wanted if len(found.get(name, ())) != 1]:
            raise ValueError(
                f"X must have exactly one column for each selected feature, but not so for "
                f"{some(unclear)}. Pass a frame with those columns, or an array in the old order."
            )
        return np.array([found[name][0] for name in wanted], np.int64)
    shape = X.shape if hasattr(X, "shape") else as_array(X, "X").shape
    if tuple(shape[1:]) != (width,) and (len(shape), width) != (1, 1):
        raise ValueError(
            f"X has shape {tuple(shape)}, but the screen was of {width:,} columns. Pass rows of "
            "the same features; for a single row use X[None, :]."
        )
    return positions


def take_columns(X: Any, positions: np.ndarray) -> Any:
    with device_of(X).activate():
        if sparse.is_sparse(X):
            return sparse.take_columns(X, positions)
        if is_bed(X):
            return X.read((slice(None), positions))
        if is_dask(X):
            return (X if X.ndim == 2 else X[:, None])[:, positions]
        if (stored := stored_features(X)) is not None:
            X = stored.parts[0].data
            if stored.parts[0].is_stored:
                return X[:, positions]
            return take_columns(X, positions)
        frame = as_frame(X) if device_of(X) is CPU else None
        if frame is None:
            array = as_array(X, "X")
            return pick(array if array.ndim == 2 else array[:, None], slice(None), positions)
        if is_pandas(frame):
            return frame.iloc[:, positions]
        return frame[:, positions.tolist()].to_native()
