"""Picks columns out of a user's container, and keeps the container."""

from typing import Any

import numpy as np

from .._backend import CPU, device_of, pick, sparse
from .checks import some
from .containers import (
    as_array,
    is_annotated,
    is_bed,
    is_dask,
    is_pydata_sparse,
    read_features,
    stored_features,
)
from .frames import as_frame, frame_of_fields, has_fields, is_pandas
from .source import positions_by_name


def match_columns(
    X: Any, positions: np.ndarray, width: int, names: np.ndarray | None
) -> np.ndarray:
    """Where X has the columns that were at `positions` among `width` columns called `names`."""
    wanted = [] if names is None else names[positions].tolist()
    if wanted and is_pandas(X) and X.ndim == 2 and X.columns.nlevels == 1 and X.columns.is_unique:
        places = X.columns.get_indexer(np.fromiter(wanted, object))  # which lists no other name
        if places.min() >= 0:
            return places.astype(np.int64)
    own = _own_names(X)
    if own is not None and names is not None and own != names.tolist():
        found = positions_by_name(own, wanted)
        if unclear := [name for name in wanted if len(found.get(name, ())) != 1]:
            raise ValueError(
                f"X must have exactly one column for each selected feature, but not so for "
                f"{some(unclear)}. Pass a frame with those columns, or an array in the old order."
            )
        return np.array([found[name][0] for name in wanted], np.int64)
    if own is not None and len(own) == width:
        return positions
    if hasattr(X, "shape") and not has_fields(X):
        shape = X.shape
    else:
        shape = as_array(X, "X").shape if own is None else read_features(X).shape
    if tuple(shape[1:]) != (width,) and (len(shape), width) != (1, 1):
        raise ValueError(
            f"X has shape {tuple(shape)}, but the screen was of {width:,} columns. Pass rows of "
            "the same features; for a single row use X[None, :]."
        )
    return positions


def _own_names(X: Any) -> list[Any] | None:
    if is_bed(X):
        return None if X.sid is None else X.sid.tolist()
    if is_annotated(X):
        return X.var_names.tolist()
    if has_fields(X):
        return frame_of_fields(X, "X").columns.tolist()
    frame = as_frame(X, lazy=True) if device_of(X) is CPU else None
    if frame is None:
        return None
    if is_pandas(frame):
        return frame.columns.tolist()
    return frame.columns if hasattr(frame, "shape") else frame.collect_schema().names()


def _take_fields(X: Any, names: list[Any]) -> Any:
    if isinstance(X, np.ndarray):
        from numpy.lib.recfunctions import repack_fields

        return repack_fields(X[names]).copy()
    if isinstance(X, list):
        return [{name: record.get(name) for name in names} for record in X]
    return {name: X[name] for name in names}


def take_columns(X: Any, positions: np.ndarray) -> Any:
    if has_fields(X):
        return _take_fields(X, frame_of_fields(X, "X").columns[positions].tolist())
    if is_annotated(X) or is_pydata_sparse(X):
        return X[:, positions]
    with device_of(X).activate():
        if sparse.is_sparse(X):
            return sparse.take_columns(X, positions)
        if is_bed(X):
            return X.read((slice(None), positions), num_threads=1)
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
