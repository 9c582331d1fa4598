"""Recognises data frames. Columns of one dtype are read together, so wide frames stay quick."""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ..._backend import CPU, device_of, sparse, to_host
from ..checks import check_indexes
from ..source import Source
from .gathered import gathered


def as_frame(data: Any, lazy: bool = False) -> Any:
    """A pandas or narwhals frame for a frame or series of any library, and otherwise None.

    A lazy frame is collected each time, unless `lazy`.
    """
    if isinstance(data, np.ndarray | list | tuple):
        return None
    pandas = sys.modules.get("pandas")
    if pandas is not None:
        if isinstance(data, pandas.DataFrame):
            return data
        if isinstance(data, pandas.Series):
            return data.to_frame()
        if isinstance(data, pandas.MultiIndex):
            return data.to_frame(index=False)
        if isinstance(data, pandas.Index | pandas.api.extensions.ExtensionArray):
            return pandas.Series(data).to_frame()
    import narwhals as nw

    wrapped = nw.from_native(data, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.LazyFrame):
        return wrapped if lazy else wrapped.collect()
    if isinstance(wrapped, nw.Series):
        return wrapped.to_frame()
    return wrapped if isinstance(wrapped, nw.DataFrame) else None


def is_frame(data: Any) -> bool:
    """Whether `as_frame` gives a frame. This collects nothing."""
    return is_pandas(data) or as_frame(data, lazy=True) is not None


def is_pandas(data: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame | pandas.Series)


def has_fields(data: Any) -> bool:
    """Whether this names its columns without being a frame: a dict, structured array or records."""
    if isinstance(data, np.ndarray):
        return data.dtype.names is not None
    if sparse.is_sparse(data):  # the DOK format is a dict
        return False
    return isinstance(data[0] if isinstance(data, list) and data else data, Mapping)


def frame_of_fields(data: Any, argument: str) -> Any:
    """A pandas frame of something that `has_fields`."""
    import pandas as pd

    if isinstance(data, np.ndarray):
        data = {name: data[name] for name in data.dtype.names or ()}
    if isinstance(data, Mapping):
        data = {name: one if device_of(one) is CPU else to_host(one) for name, one in data.items()}
        series = {name: one for name, one in data.items() if is_pandas(one)}
        check_indexes(**{f"{argument}[{name!r}]": one.index for name, one in series.items()})
    try:
        return pd.DataFrame(data if isinstance(data, list) else dict(data), copy=False)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{argument} ({type(data).__name__}) cannot be read as a table: {error}. Each column "
            "needs one value for each row."
        ) from error


def frame_features(frame: Any, argument: str, index: Any, lazily: bool) -> Source:
    """Read what `as_frame` gave. With `lazily`, many columns of numbers are not copied."""
    listed = frame.columns.tolist() if is_pandas(frame) else frame.columns
    names = np.fromiter(listed, object, frame.shape[1])
    source = Source((), frame.shape, CPU, names, index)
    if not all(frame.shape):
        return source
    describe = partial(source.describe, argument=argument)
    if not is_pandas(frame) and frame.implementation.is_polars():
        from .from_polars import polars_parts

        return source.with_parts(gathered(polars_parts(frame.to_native(), names, describe), lazily))
    import pandas as pd

    from .from_pandas import pandas_parts

    if not is_pandas(frame) and frame.implementation.is_pandas_like():
        frame = frame.to_pandas()
    elif not is_pandas(frame):  # pandas wraps Arrow's columns without a copy
        frame = frame.to_arrow().to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
    return source.with_parts(gathered(pandas_parts(frame, np.arange(len(names)), describe), lazily))
