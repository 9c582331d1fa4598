"""Reads data frames, through their libraries' public interfaces alone.

To pick a column costs a library some microseconds, which on a wide frame is longer than a screen
takes. So numbers of one dtype are converted together, and so is text.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from .._backend import CPU, as_slice, device_of, sparse, to_host
from .cells import (
    Coded,
    Describe,
    array_parts,
    coded_part,
    is_past_floats,
    join_parts,
    text_parts,
    with_missing,
)
from .checks import check_indexes
from .legend import Legend
from .source import MISSING_CODE, Part, Source
from .stores import ALL, Key, Store

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

COPY_SHARE = 2 / 3  # of the CPU's work space, which is what a store's sections take
SHORT_ROWS = 1000  # up to here, picking a column takes longer than converting its cells

_ARROW_NUMBERS = ("bool", "int", "uint", "float", "double")


def as_frame(data: Any, argument: str, lazy: bool = False) -> Any:
    """A pandas or narwhals frame for a frame or series of any library, or for what `has_fields`.

    Anything else gives None. A lazy frame is collected each time, unless `lazy`.
    """
    if has_fields(data):
        return frame_of_fields(data, argument)
    if isinstance(data, np.ndarray | list | tuple) or device_of(data) is not CPU:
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
    """Whether this is a frame or series of any library. This collects nothing."""
    return is_pandas(data) or (not has_fields(data) and as_frame(data, "", lazy=True) is not None)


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


def frame_of_fields(data: Any, argument: str) -> "pd.DataFrame":
    """A pandas frame of something that `has_fields`."""
    import pandas as pd

    if isinstance(data, np.ndarray):
        data = {name: data[name] for name in data.dtype.names or ()}
    if isinstance(data, Mapping):
        data = {name: _for_pandas(one) for name, one in data.items()}
        if all(not hasattr(one, "__len__") or np.isscalar(one) for one in data.values()):
            data = {name: [one] for name, one in data.items()}  # a single row
        series = {name: one for name, one in data.items() if is_pandas(one)}
        check_indexes(**{f"{argument}[{name!r}]": one.index for name, one in series.items()})
    try:
        return pd.DataFrame(data if isinstance(data, list) else dict(data), copy=False)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{argument} ({type(data).__name__}) cannot be read as a table: {error}. Each column "
            "needs one value for each row."
        ) from error


def _for_pandas(column: Any) -> Any:
    """pandas would refuse an array on a GPU, and forget the order of a Polars Enum's levels."""
    import pandas as pd

    if type(getattr(column, "dtype", None)).__name__ == "Enum":
        return pd.Categorical(column.to_list(), column.dtype.categories.to_list(), ordered=True)
    return column if device_of(column) is CPU else to_host(column)


def row_labels(data: Any) -> Any:
    """The index of a pandas object, or of the series in a dict. Otherwise None."""
    columns = data.values() if isinstance(data, Mapping) else [data]
    return next((one.index for one in columns if is_pandas(one)), None)


def column_names(frame: Any) -> list[Any]:
    """The names in what `as_frame` gave."""
    if is_pandas(frame):
        return frame.columns.tolist()
    return frame.columns if hasattr(frame, "shape") else frame.collect_schema().names()


class FrameColumns(Store):
    """Columns of numbers that lie apart in memory, so that reading them makes a copy.

    The source is a function that puts some side by side, in a dtype that the store's can hold.
    """

    picks_columns = True

    def __init__(
        self, gather: Callable[[slice, Key], np.ndarray], shape: tuple[int, int], dtype: np.dtype
    ) -> None:
        super().__init__(gather, dtype, (shape[0], 1), shape)

    def _slice(self, rows: slice, columns: Key) -> Any:
        return self.source(rows, columns)


def read_frame(frame: Any, argument: str, index: Any, lazily: bool) -> Source:
    """Read what `as_frame` gave. With `lazily`, numbers too many to copy stay in the frame."""
    names = np.fromiter(column_names(frame), object, frame.shape[1])
    source = Source((), frame.shape[0], Legend(frame.shape[1], names), index=index)
    if not all(frame.shape):
        return source
    describe = partial(source.legend.describe, argument=argument)
    if not is_pandas(frame) and frame.implementation.is_polars():
        found = _polars_parts(frame.to_native(), names, describe)
    else:
        found = _pandas_parts(frame if is_pandas(frame) else _to_pandas(frame), describe)
    parts, room = [], COPY_SHARE * CPU.work_bytes()
    for part in found:
        if part.is_stored:
            size = part.data.bytes_of(frame.shape[0] * part.width)
            if not lazily or size <= room or part.width == 1:
                part, room = replace(part, data=part.data.source(ALL, ALL)), room - size
        parts.append(part)
    return source.with_parts(parts)


def _positions_of_each(dtypes: Sequence[Any]) -> list[np.ndarray]:
    """For each name of a dtype, where it occurs. Names are slow, but many share one object."""
    numbers: dict[str, int] = {}
    distinct = dict(zip(map(id, dtypes), dtypes, strict=True)).items()
    known = {key: numbers.setdefault(str(dtype), len(numbers)) for key, dtype in distinct}
    if len(numbers) == 1:
        return [np.arange(len(dtypes))]
    codes = np.fromiter(map(known.get, map(id, dtypes)), np.intp, len(dtypes))
    return [np.flatnonzero(codes == number) for number in numbers.values()]


def _to_pandas(frame: Any) -> "pd.DataFrame":
    """pandas wraps Arrow's columns without a copy."""
    import pandas as pd

    if frame.implementation.is_pandas_like():
        return frame.to_pandas()
    return frame.to_arrow().to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)


def _pandas_parts(frame: "pd.DataFrame", describe: Describe) -> Iterator[Part]:
    dtypes = frame.dtypes.tolist()
    groups, merged = _positions_of_each(dtypes), None
    kinds = (dtypes[at[0]] for at in groups)
    are_numbers = all(isinstance(one, np.dtype) and one.kind in "iuf" for one in kinds)
    is_short = len(frame) < SHORT_ROWS and 8 * frame.size <= CPU.work_bytes()
    if len(groups) > 1 and are_numbers and is_short:
        merged = frame.to_numpy().T
    for at in groups:
        dtype, cells = dtypes[at[0]], None if merged is None else merged[at].T
        if cells is not None and (dtype.kind == "f" or not is_past_floats(cells)):
            yield Part(cells.astype(dtype, copy=False), at)
        else:
            yield from _pandas_alike(frame, at, dtype, describe)


def _pandas_alike(
    frame: "pd.DataFrame", at: np.ndarray, dtype: Any, describe: Describe
) -> list[Part]:
    """The parts of the columns `at`, whose dtypes have one name."""
    import pandas as pd

    arrow, is_numpy = str(getattr(dtype, "pyarrow_dtype", "")), isinstance(dtype, np.dtype)
    is_swapped = is_numpy and not dtype.isnative  # as from FITS files; pandas cannot pick several

    def pick(rows: slice = ALL, columns: Key = ALL) -> Any:
        is_all = rows == ALL and len(at[columns]) == frame.shape[1]
        return frame if is_all else frame.iloc[rows, as_slice(at[columns])]

    def each_column() -> list[Any]:
        if is_swapped:
            return [frame.iloc[:, position].array for position in at]
        return [column.array for _, column in pick().items()]

    if isinstance(dtype, pd.StringDtype) or arrow in ("string", "large_string"):
        arrays = each_column()

        def code(some: slice) -> Coded:
            alone = len(arrays[some]) == 1  # Arrow then codes it without making objects
            return pd.factorize(
                arrays[some][0] if alone else np.concatenate(arrays[some], dtype=object)
            )

        return text_parts(code, len(frame), at)
    is_number = dtype.kind in "biuf" and (not arrow or arrow.startswith(_ARROW_NUMBERS))
    if is_swapped or not (is_number or is_numpy):
        others = map(_without_arrow, each_column()) if arrow else each_column()
        return join_parts(_pandas_others(others, at, describe))
    if is_numpy and (not is_number or _is_one_array(frame, at)):
        return array_parts(pick().to_numpy(), at, describe)
    held = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))
    fill = getattr(dtype, "fill_value", pd.NA)
    if fill is not pd.NA and fill == 0 and held != np.float16:  # as SciPy can hold it
        arrays = each_column()
        rows, values = [one.sp_index.indices for one in arrays], [one.sp_values for one in arrays]
        return [Part(sparse.from_columns(rows, values, len(frame)), at)]
    if hasattr(dtype, "numpy_dtype") and held.kind != "b":  # it may have missing values
        held = np.result_type(held, np.float32)
    shape = len(frame), len(at)
    return [Part(FrameColumns(lambda *key: _pandas_numbers(pick(*key), dtype), shape, held), at)]


def _pandas_others(arrays: Iterable[Any], at: np.ndarray, describe: Describe) -> Iterator[Part]:
    """Categories, dates with a time zone, and all else that is neither plain numbers nor text."""
    import pandas as pd

    for _, adjacent in groupby(arrays, lambda one: id(one.dtype)):
        alike = list(adjacent)
        dtype, own, at = alike[0].dtype, at[: len(alike)], at[len(alike) :]
        if isinstance(dtype, pd.CategoricalDtype):
            codes, labels = [one.codes for one in alike], dtype.categories.tolist()
            yield coded_part(
                np.array(codes), np.fromiter(labels, object), own, is_ordered=dtype.ordered
            )
        else:
            in_utc = f"M8[{dtype.unit}]" if isinstance(dtype, pd.DatetimeTZDtype) else None
            yield from array_parts(
                np.array([np.asarray(one, in_utc) for one in alike]).T, own, describe
            )


def _without_arrow(values: Any) -> Any:
    """Arrow's dates, decimals and dictionaries, in the dtypes that pandas has for them."""
    import pandas as pd
    import pyarrow as pa

    values = pa.array(values).to_pandas(date_as_object=False).array
    if isinstance(values, pd.Categorical) and not values.ordered:  # listed as they first came
        return values.set_categories(values.categories.sort_values())
    return values


def _is_one_array(frame: "pd.DataFrame", at: np.ndarray) -> bool:
    """Whether adjacent columns lie in one array, so that `to_numpy` will not copy them."""
    if frame.size < 1 << 16 or not isinstance(as_slice(at), slice):
        return False
    ends = frame.iloc[:1, at[0] : at[-1] + 1 : max(len(at) - 1, 1)]
    return np.may_share_memory(ends.to_numpy(), ends.to_numpy())


def _pandas_numbers(frame: "pd.DataFrame", dtype: Any) -> np.ndarray:
    if not hasattr(dtype, "numpy_dtype"):  # NumPy's own, or sparse
        return frame.to_numpy(getattr(dtype, "subtype", dtype))
    plain = dtype.numpy_dtype
    floats = frame.to_numpy(np.result_type(plain, np.float32), copy=True, na_value=np.nan)
    if plain.kind == "f":
        return floats
    exact = frame.fillna(0).to_numpy(plain) if is_past_floats(floats) else np.nan_to_num(floats)
    return with_missing(exact.astype(plain), np.isnan(floats))


def _polars_parts(frame: "pl.DataFrame", names: np.ndarray, describe: Describe) -> Iterator[Part]:
    import polars as pl

    # To list the dtypes of a wide frame takes longer than to screen it, if it holds genotypes.
    size = frame.height * frame.width
    may_be = frame.to_series().dtype == pl.Int8 and size == frame.estimated_size()
    if may_be and 2 * size <= CPU.work_bytes() and (cells := frame.to_numpy()).dtype == np.int8:
        yield Part(cells)
        return
    for at in _positions_of_each([*map(type, frame.dtypes)]):
        alike = frame if len(at) == frame.width else frame[names[at].tolist()]
        yield from _polars_alike(alike, names[at], at, describe)


def _polars_alike(
    frame: "pl.DataFrame", names: np.ndarray, at: np.ndarray, describe: Describe
) -> list[Part]:
    """The parts of a frame whose dtypes are of one class."""
    import polars as pl

    dtype = frame.to_series().dtype

    def pick(columns: Key) -> Any:
        return frame if len(names[columns]) == len(at) else frame[names[columns].tolist()]

    def code(column: Any) -> Coded:
        codes = column.to_physical().cast(pl.Int32).fill_null(MISSING_CODE)
        return codes.to_numpy(), column.dtype.categories.to_numpy()

    def code_text(columns: slice) -> Coded:
        text = pl.concat([one if dtype == pl.String else one.cast(str) for one in pick(columns)])
        return code(text.cast(pl.Enum(text.unique().drop_nulls())))

    if dtype.is_nested():
        raise TypeError(
            f"{describe(at[0])} has the nested type {dtype}. Expand it into one column for each "
            "value, or drop it."
        )
    if dtype in (pl.String, pl.Categorical):
        parts = text_parts(code_text, frame.height, at)
        return [replace(part, is_text=dtype == pl.String) for part in parts]
    if dtype.is_numeric() or dtype in (pl.Boolean, pl.Null):
        return [Part(_polars_numbers(frame, pick), at)]
    return join_parts(
        coded_part(*code(column), position, is_ordered=True)
        if dtype == pl.Enum
        else array_parts(column.to_numpy()[:, None], position, describe)[0]
        for column, position in zip(frame, at[:, None], strict=True)
    )


def _polars_numbers(frame: "pl.DataFrame", pick: Callable[[Key], Any]) -> FrameColumns:
    """With nulls, `to_numpy` rounds whole numbers to floats and makes objects of booleans."""
    import polars as pl

    name = str(frame.to_series().dtype).lower().replace("boolean", "bool")
    is_plain = name in np.sctypeDict  # unlike decimals, or 128 bits
    plain = np.dtype(name if is_plain else float)

    def gather(rows: slice, columns: Key) -> np.ndarray:
        some = pick(columns)[rows] if is_plain else pick(columns)[rows].cast(pl.Float64)
        if plain.kind != "b":
            cells = some.to_numpy()
            if cells.dtype == plain or not is_past_floats(cells):
                return cells
        flat = pl.concat(some.get_columns())
        values = flat.fill_null(strategy="zero").to_numpy()
        return with_missing(values, flat.is_null().to_numpy()).reshape(-1, some.height).T

    has_nulls = frame.estimated_size() > frame.height * frame.width * plain.itemsize
    held = np.result_type(plain, np.float32) if has_nulls and plain.kind in "iu" else plain
    return FrameColumns(gather, frame.shape, held)
