"""Finds the selected columns in a new X, and takes them out of whatever container holds it."""

from typing import Any

import numpy as np

from .._backend import pick, sparse
from .checks import some
from .containers import (
    as_array,
    is_annotated,
    is_bed,
    is_dask,
    is_pydata_sparse,
    settle,
    stored_features,
)
from .frames import as_frame, column_names, has_fields, is_pandas
from .legend import Legend, positions_by_name
from .stores import ALL


def match_columns(X: Any, positions: np.ndarray, legend: Legend) -> np.ndarray:
    """Where X has the columns that were at `positions` in the matrix that `legend` describes."""
    own, width, names = _own_names(X), legend.width, legend.names
    if own is not None and names is not None and own != names.tolist():
        found = positions_by_name(own, wanted := names[positions].tolist())
        if unclear := [name for name in wanted if len(found.get(name, ())) != 1]:
            raise ValueError(
                f"X must have exactly one column for each selected feature, but not so for "
                f"{some(unclear)}. Pass a frame with those columns, or an array in the old order."
            )
        return np.array([found[name][0] for name in wanted], np.int64)
    if own is not None and len(own) == width:
        return positions
    shape = settle(X, "X").shape
    if tuple(shape[1:]) != (width,) and (len(shape), width) != (1, 1):
        raise ValueError(
            f"X has shape {tuple(shape)}, but the screen was of {width:,} columns. Pass rows of "
            "the same features; for a single row use X[None, :]."
        )
    return positions


def _own_names(X: Any) -> list[Any] | None:
    if is_bed(X) or is_annotated(X):
        names = X.sid if is_bed(X) else X.var_names
        return None if names is None else names.tolist()
    frame = as_frame(X, "X", lazy=True)
    return None if frame is None else column_names(frame)


def take_columns(X: Any, positions: np.ndarray) -> Any:
    """Some columns of X, in the same kind of container unless that is a file."""
    if is_bed(X):
        return X.read((ALL, positions), num_threads=1)
    if is_annotated(X) or is_pydata_sparse(X) or is_dask(X):
        return (X[:, None] if is_dask(X) and X.ndim == 1 else X)[:, positions]
    if sparse.is_sparse(X):
        return sparse.take(X, ALL, positions)
    if (stored := stored_features(X)) is not None:
        return stored.parts[0].take(positions).data
    if (frame := as_frame(X, "X")) is None:
        array = as_array(X, "X")
        return pick(array if array.ndim == 2 else array[:, None], ALL, positions)
    if not has_fields(X):
        return (
            frame.iloc[:, positions]
            if is_pandas(frame)
            else frame[:, positions.tolist()].to_native()
        )
    names = frame.columns[positions].tolist()
    if isinstance(X, np.ndarray):
        from numpy.lib.recfunctions import repack_fields

        return repack_fields(X[names]).copy()
    if isinstance(X, list):
        return [{name: record.get(name) for name in names} for record in X]
    return {name: X[name] for name in names}
