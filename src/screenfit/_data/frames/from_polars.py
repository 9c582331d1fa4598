"""Reads Polars frames."""

import gc
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from ..cells import Coded, Describe, array_parts, coded_part, is_past_floats, text_part, with_gaps
from ..source import MISSING_CODE
from ..stores import Key
from .gathered import Found, Scattered, group_positions, nested_type

_PLAIN = {
    pl.Boolean: np.dtype(bool),
    **{getattr(pl, f"Int{bits}"): np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{getattr(pl, f"UInt{bits}"): np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{getattr(pl, f"Float{bits}"): np.dtype(f"float{bits}") for bits in (32, 64)},
}
_WITH_PARAMETERS = {pl.Enum, pl.Datetime, pl.Duration}


def polars_parts(frame: Any, names: np.ndarray, describe: Describe) -> Found:
    for at in group_positions(_number_dtypes(frame)):
        if len(at) == len(names):
            yield from _parts(frame, names, None, describe)
        else:
            yield from _parts(frame[names[at].tolist()], names[at], at, describe)


def _number_dtypes(frame: Any) -> np.ndarray:
    """A number for each column, which is the same for columns that can be read together."""
    # Polars makes an object for each column. That many would set off a collection of the whole
    # heap, which takes longer than a screen, unless they are gone before the collector looks.
    collecting = gc.isenabled()
    gc.disable()
    try:
        dtypes = frame.dtypes
        keys: list[Any] = list(map(type, dtypes))
        if not _WITH_PARAMETERS.isdisjoint(kinds := set(keys)):
            kinds = set(keys := list(map(_key, dtypes)))
        del dtypes
    finally:
        if collecting:
            gc.enable()
    if len(kinds) == 1:
        return np.zeros(len(keys), np.intp)
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return np.fromiter(map(numbers.__getitem__, keys), np.intp, len(keys))


def _key(dtype: Any) -> Any:
    if type(dtype) is pl.Enum:
        return tuple(dtype.categories.to_list())
    return repr(dtype) if type(dtype) in _WITH_PARAMETERS else type(dtype)


def _parts(frame: Any, names: np.ndarray, columns: Any, describe: Describe) -> Found:
    """The parts of a frame with one dtype."""
    dtype, (rows, width) = frame.to_series().dtype, frame.shape

    def some(key: Key) -> Any:
        wanted = names[key]
        return frame if len(wanted) == width else frame[wanted.tolist()]

    def code(run: slice) -> Coded:
        series = some(run).get_columns()
        text = pl.concat([one.cast(pl.String) for one in series] if declared else series)
        labels = text.unique().drop_nulls()
        return _codes(text.cast(pl.Enum(labels))), labels.to_numpy()

    if dtype.is_nested():
        raise nested_type(describe(0 if columns is None else columns[0]), dtype)
    if (declared := dtype == pl.Categorical) or dtype == pl.String:
        yield replace(text_part(code, frame.shape, columns), is_text=not declared)
    elif dtype == pl.Enum:
        codes = _codes(pl.concat(frame.get_columns())).reshape(width, rows).T
        yield coded_part(codes, dtype.categories.to_numpy(), columns, ordered=True)
    elif (held := _PLAIN.get(type(dtype))) is not None:
        if held.kind in "iu" and frame.estimated_size() > rows * width * held.itemsize:  # has nulls
            held = np.result_type(held, np.float32)
        yield Scattered(lambda key: _numbers(some(key), type(dtype)), frame.shape, held, columns)
    elif dtype.is_numeric() or dtype == pl.Null:  # decimals, and 16-bit or 128-bit numbers
        yield Scattered(
            lambda key: some(key).cast(pl.Float64).to_numpy(), frame.shape, np.dtype(float), columns
        )
    else:
        yield from array_parts(frame.to_numpy(), columns, describe)


def _codes(enum: Any) -> np.ndarray:
    return enum.to_physical().cast(pl.Int32).fill_null(MISSING_CODE).to_numpy()


def _numbers(frame: Any, kind: type) -> np.ndarray:
    """With nulls, `to_numpy` rounds whole numbers to floats and makes objects of booleans."""
    if kind is not pl.Boolean:
        cells = frame.to_numpy()
        if cells.dtype == _PLAIN[kind] or not is_past_floats(cells):
            return cells
    flat = pl.concat(frame.get_columns())
    values = flat.fill_null(strategy="zero").to_numpy()
    return with_gaps(values, flat.is_null().to_numpy()).reshape(-1, frame.height).T
