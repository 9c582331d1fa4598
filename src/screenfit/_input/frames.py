"""Data frames. Columns of one dtype are read together, so that wide frames stay quick."""

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from .._backend import sparse
from .._backend.devices import CPU
from .cells import array_parts, coded_part
from .parts import MISSING_CODE, Features, Part

Describe = Callable[[int], str]


def as_frame(data: Any) -> Any:
    """A pandas or narwhals frame for a frame or series of any library, and otherwise None."""
    if isinstance(data, np.ndarray | list | tuple):
        return None
    pandas = sys.modules.get("pandas")
    if pandas is not None:
        if isinstance(data, pandas.DataFrame):
            return data
        if isinstance(data, pandas.Series):
            return data.to_frame()
        if isinstance(data, pandas.Index | pandas.api.extensions.ExtensionArray):
            return pandas.Series(data).to_frame()
    import narwhals as nw

    wrapped = nw.from_native(data, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.LazyFrame):
        return wrapped.collect()
    if isinstance(wrapped, nw.Series):
        return wrapped.to_frame()
    return wrapped if isinstance(wrapped, nw.DataFrame) else None


def is_pandas(data: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame | pandas.Series)


def frame_features(data: Any, frame: Any, argument: str) -> Features:
    """Read `data`, whose `as_frame` is `frame`."""
    names = np.fromiter(frame.columns, object, frame.shape[1])

    def describe(position: int) -> str:
        return argument if len(names) == 1 else f"Column {names[position]!r} of {argument}"

    read = _pandas_parts if is_pandas(frame) else _narwhals_parts
    parts = tuple(read(frame, describe)) if all(frame.shape) else ()
    return Features(parts, frame.shape, CPU, names, data.index if is_pandas(data) else None)


def _group(keys: Iterable[Hashable]) -> list[tuple[Any, np.ndarray | None]]:
    """Each distinct key with its positions, which are None if there is one key."""
    groups = defaultdict(list)
    for position, key in enumerate(keys):
        groups[key].append(position)
    return [(key, np.array(at) if len(groups) > 1 else None) for key, at in groups.items()]


def _pandas_parts(frame: Any, describe: Describe) -> Iterator[Part]:
    import pandas as pd

    def key(dtype: Any) -> Hashable:
        # Unordered categorical dtypes compare equal even when their codes differ.
        return tuple(dtype.categories) if isinstance(dtype, pd.CategoricalDtype) else dtype

    for dtype, columns in _group(map(key, frame.dtypes.tolist())):
        group = frame if columns is None else frame.iloc[:, columns]
        if isinstance(dtype, tuple):
            codes = np.array([column.array.codes for _, column in group.items()])
            yield coded_part(codes.T, np.fromiter(dtype, object, len(dtype)), columns)
        elif isinstance(dtype, pd.SparseDtype) and not dtype.fill_value and dtype.kind in "biuf":
            yield Part(sparse.canonical(group.sparse.to_coo().tocsc()), columns)
        elif isinstance(dtype, np.dtype) or dtype.kind not in "iuf":
            yield from array_parts(group.to_numpy(), columns, describe)
        else:
            yield Part(group.to_numpy(dtype=np.float64, na_value=np.nan), columns)


def _narwhals_parts(frame: Any, describe: Describe) -> Iterator[Part]:
    import narwhals as nw

    # On a wide frame, translating every dtype takes five times as long as reading the values.
    polars = frame.implementation.is_polars()
    for _, columns in _group(frame.to_native().dtypes if polars else frame.schema.values()):
        group = frame if columns is None else frame[:, columns.tolist()]
        dtype = group.get_column(group.columns[0]).dtype
        if dtype.is_nested():
            raise TypeError(
                f"{describe(0 if columns is None else columns[0])} has the nested type {dtype}. "
                "Expand it into one column for each value, or drop it."
            )
        for part in array_parts(group.to_numpy(), columns, describe):
            yield _in_order(part, dtype.categories) if isinstance(dtype, nw.Enum) else part


def _in_order(part: Part, categories: Iterable[str]) -> Part:
    """Recode text by the declared order of its categories, as a pandas categorical is."""
    if part.labels is None:
        return part
    position = {label: at for at, label in enumerate(categories)}
    recode = np.array([*(position[label] for label in part.labels), MISSING_CODE])
    return coded_part(recode[part.data], np.array(list(position), object), part.columns)
