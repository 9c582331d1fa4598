"""Reads Polars frames."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from ..._backend import CPU
from ..cells import Coded, Describe, array_parts, coded_part, column_blocks, text_part
from ..source import MISSING_CODE, Part, is_past_floats, with_missing
from ..stores import Key
from .gathered import FrameColumns, group_positions

_PLAIN = {
    pl.Boolean: np.dtype(bool),
    **{getattr(pl, f"Int{bits}"): np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{getattr(pl, f"UInt{bits}"): np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{getattr(pl, f"Float{bits}"): np.dtype(f"float{bits}") for bits in (32, 64)},
}


def polars_parts(frame: pl.DataFrame, names: np.ndarray, describe: Describe) -> Iterator[Part]:
    # To list the dtypes of a wide frame takes longer than to screen it, if it holds genotypes.
    size = frame.height * frame.width
    may_be = frame.to_series().dtype == pl.Int8 and size == frame.estimated_size()
    if may_be and 2 * size <= CPU.work_bytes() and (cells := frame.to_numpy()).dtype == np.int8:
        yield Part(cells)
        return
    kinds = list(map(type, dtypes := frame.dtypes))
    groups = group_positions(kinds if set(kinds) <= _PLAIN.keys() else [*map(_key, dtypes)])
    for at in groups:
        alike = frame if len(groups) == 1 else frame[names[at].tolist()]
        yield from _parts(alike, names[at], at, describe)


def _key(dtype: pl.DataType) -> Hashable:
    """A key that is the same for dtypes that can be read together."""
    if isinstance(dtype, pl.Enum):
        return tuple(dtype.categories.to_list())
    return repr(dtype)


def _parts(
    frame: pl.DataFrame, names: np.ndarray, positions: np.ndarray, describe: Describe
) -> Iterator[Part]:
    """The parts of a frame with one dtype."""
    dtype, (rows, width) = frame.to_series().dtype, frame.shape

    def pick(columns: Key) -> pl.DataFrame:
        return frame if len(names[columns]) == width else frame[names[columns].tolist()]

    def code(block: slice) -> Coded:
        text = pl.concat([one.cast(pl.String) if declared else one for one in pick(block)])
        labels = text.unique().drop_nulls()
        return _codes(text.cast(pl.Enum(labels))), labels.to_numpy()

    if dtype.is_nested():
        raise TypeError(
            f"{describe(positions[0])} has the nested type {dtype}. Expand it into one column for "
            "each value, or drop it."
        )
    if (declared := dtype == pl.Categorical) or dtype == pl.String:
        part = text_part(map(code, column_blocks(frame.shape)), frame.shape, positions)
        yield replace(part, is_text=not declared)
    elif isinstance(dtype, pl.Enum):
        codes = _codes(pl.concat(frame.get_columns())).reshape(width, rows).T
        yield coded_part(codes, dtype.categories.to_numpy(), positions, ordered=True)
    elif dtype.is_numeric() or dtype in (pl.Boolean, pl.Null):
        held = _PLAIN.get(type(dtype), np.dtype(float))
        if held.kind in "iu" and frame.estimated_size() > rows * width * held.itemsize:  # has nulls
            held = np.result_type(held, np.float32)
        store = FrameColumns(lambda down, across: _numbers(pick(across)[down]), frame.shape, held)
        yield Part(store, positions)
    else:
        yield from array_parts(frame.to_numpy(), positions, describe)


def _codes(enum: pl.Series) -> np.ndarray:
    return enum.to_physical().cast(pl.Int32).fill_null(MISSING_CODE).to_numpy()


def _numbers(frame: pl.DataFrame) -> np.ndarray:
    """With nulls, `to_numpy` rounds whole numbers to floats and makes objects of booleans."""
    if (kind := type(frame.to_series().dtype)) not in _PLAIN:  # decimals, and 16 or 128 bits
        return frame.cast(pl.Float64).to_numpy()
    if kind is not pl.Boolean:
        cells = frame.to_numpy()
        if cells.dtype == _PLAIN[kind] or not is_past_floats(cells):
            return cells
    flat = pl.concat(frame.get_columns())
    values = flat.fill_null(strategy="zero").to_numpy()
    return with_missing(values, flat.is_null().to_numpy()).reshape(-1, frame.height).T
