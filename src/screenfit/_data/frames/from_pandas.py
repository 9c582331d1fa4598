"""Reads pandas frames, through their public interface alone.

To pick columns costs pandas some microseconds for each, which on a wide frame is longer than a
screen takes. So columns of one dtype are converted together, and picked as seldom as possible.
"""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from ..._backend import CPU, as_slice, sparse
from ..cells import Describe, array_parts, coded_part, column_blocks, text_part
from ..source import Part, is_past_floats, with_missing
from ..stores import Key
from .gathered import FrameColumns, group_positions

SHORT_ROWS = 1000  # up to here, picking a column takes longer than converting its cells
ALL = slice(None)

_ARROW_NUMBERS = ("bool", "int", "uint", "float", "double")


def pandas_parts(frame: pd.DataFrame, positions: np.ndarray, describe: Describe) -> Iterator[Part]:
    """The parts of a frame whose columns are at `positions` in the input."""
    dtypes = frame.dtypes.tolist()
    groups, merged = group_positions(_keys(dtypes)), None
    is_short = len(frame) < SHORT_ROWS and 8 * frame.size <= CPU.work_bytes()
    if len(groups) > 1 and is_short and all(_is_plain(dtypes[at[0]], "iuf") for at in groups):
        merged = frame.to_numpy().T
    for at in groups:
        dtype = dtypes[at[0]]
        cells = None if merged is None else merged[at].T
        if cells is not None and (dtype.kind == "f" or not is_past_floats(cells)):
            yield Part(cells.astype(dtype, copy=False), positions[at])
        else:
            yield from _parts(frame, at, dtype, positions[at], describe)


def _is_plain(dtype: Any, kinds: str) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in kinds


def _keys(dtypes: list[Any]) -> list[Hashable]:
    """For each dtype, a key that is the same for those that can be read together."""
    if all(issubclass(kind, np.dtype) for kind in set(map(type, dtypes))):
        return dtypes
    # Extension dtypes are slow to hash, and many columns share one object.
    numbers: dict[Hashable, int] = {}
    distinct = {id(dtype): dtype for dtype in dtypes}
    known = {one: numbers.setdefault(_key(dtype), len(numbers)) for one, dtype in distinct.items()}
    return [known[id(dtype)] for dtype in dtypes]


def _key(dtype: Any) -> tuple[Any, ...]:
    if isinstance(dtype, pd.CategoricalDtype):
        # Unordered dtypes compare equal even when their codes differ, and so do 1 and True.
        return dtype.ordered, dtype.categories.dtype.kind, *dtype.categories.tolist()
    if isinstance(dtype, pd.SparseDtype):
        return pd.SparseDtype, dtype.subtype, _fills_with_zero(dtype)
    return type(dtype), getattr(dtype, "pyarrow_dtype", dtype)


def _fills_with_zero(dtype: pd.SparseDtype) -> bool:
    takes_scipy = dtype.kind in "biuf" and dtype.subtype != np.float16
    return takes_scipy and dtype.fill_value is not pd.NA and dtype.fill_value == 0


def _parts(
    frame: pd.DataFrame, at: np.ndarray, dtype: Any, positions: np.ndarray, describe: Describe
) -> Iterator[Part]:
    """The parts of the columns `at`, which have one dtype."""
    shape, arrow = (len(frame), len(at)), getattr(dtype, "pyarrow_dtype", None)

    def pick(rows: slice = ALL, columns: Key = ALL) -> pd.DataFrame:
        is_all = rows == ALL and len(at[columns]) == frame.shape[1]
        return frame if is_all else frame.iloc[rows, as_slice(at[columns])]

    if isinstance(dtype, pd.CategoricalDtype):
        codes = np.array([array.codes for array in _arrays(pick())]).T
        labels = np.fromiter(dtype.categories, object, len(dtype.categories))
        yield coded_part(codes, labels, positions, bool(dtype.ordered))
    elif isinstance(dtype, pd.SparseDtype) and _fills_with_zero(dtype):
        yield Part(sparse.canonical(pick().sparse.to_coo().tocsc()), positions)
    elif isinstance(dtype, pd.StringDtype) or str(arrow) in ("string", "large_string"):
        arrays = _arrays(pick())
        joined = (np.concatenate(arrays[block], dtype=object) for block in column_blocks(shape))
        coded = map(pd.factorize, joined if len(frame) < SHORT_ROWS else arrays)
        yield text_part(coded, shape, positions)
    elif arrow is not None and not str(arrow).startswith(_ARROW_NUMBERS):
        yield from pandas_parts(_without_arrow(pick()), positions, describe)
    elif isinstance(dtype, pd.DatetimeTZDtype):
        yield from array_parts(pick().to_numpy(f"M8[{dtype.unit}]"), positions, describe)  # in UTC
    elif not getattr(dtype, "isnative", True):  # as from FITS files; pandas cannot pick several
        yield from array_parts(np.array([frame.iloc[:, j] for j in at]).T, positions, describe)
    elif dtype.kind not in "biuf" or (isinstance(dtype, np.dtype) and _is_one_array(frame, at)):
        yield from array_parts(pick().to_numpy(), positions, describe)
    else:
        held = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))
        if hasattr(dtype, "numpy_dtype") and held.kind != "b":  # it may have missing values
            held = np.result_type(held, np.float32)
        yield Part(FrameColumns(lambda *key: _numbers(pick(*key), dtype), shape, held), positions)


def _is_one_array(frame: pd.DataFrame, at: np.ndarray) -> bool:
    """Whether adjacent columns lie in one array, so that `to_numpy` will not copy them."""
    if frame.size < 1 << 16 or not isinstance(as_slice(at), slice):
        return False
    ends = frame.iloc[:1, at[0] : at[-1] + 1 : max(len(at) - 1, 1)]
    return np.may_share_memory(ends.to_numpy(), ends.to_numpy())


def _numbers(frame: pd.DataFrame, dtype: Any) -> np.ndarray:
    if not hasattr(dtype, "numpy_dtype"):  # NumPy's own, or sparse
        return frame.to_numpy(getattr(dtype, "subtype", dtype))
    plain = dtype.numpy_dtype
    floats = frame.to_numpy(np.result_type(plain, np.float32), copy=True, na_value=np.nan)
    if plain.kind == "f":
        return floats
    exact = frame.fillna(0).to_numpy(plain) if is_past_floats(floats) else np.nan_to_num(floats)
    return with_missing(exact.astype(plain), np.isnan(floats))


def _arrays(frame: pd.DataFrame) -> list[Any]:
    return [column.array for _, column in frame.items()]


def _without_arrow(frame: pd.DataFrame) -> pd.DataFrame:
    """Arrow's dates, decimals and dictionaries, in the dtypes that pandas has for them."""
    import pyarrow as pa

    columns = {}
    for at, array in enumerate(_arrays(frame)):
        values = pa.array(array).to_pandas(date_as_object=False).array
        if isinstance(values, pd.Categorical) and not values.ordered:  # listed as they first came
            values = values.set_categories(values.categories.sort_values())
        columns[at] = values
    return pd.DataFrame(columns, copy=False)
