"""Reads pandas frames, and Arrow tables as the arrays that pandas wraps them in."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from ..._backend import sparse
from ..cells import Coded, Describe, array_parts, coded_part, text_part, with_gaps
from ..source import Part, computable
from ..stores import Key
from .gathered import Found, Scattered, group_positions, nested_type


def pandas_parts(frame: Any, describe: Describe) -> Found:
    # The public ways to columns take 5 to 15 microseconds each, many times as long as a screen.
    manager, rows = frame._mgr, frame.shape[0]
    blocks = [block.values for block in manager.blocks]
    owners, places = manager.blknos, manager.blklocs
    for at in group_positions(_number_dtypes([block.dtype for block in blocks])[owners]):
        columns, first = None if len(at) == frame.shape[1] else at, blocks[owners[at[0]]]
        if isinstance(first, np.ndarray):
            yield from _plain_parts(blocks, owners[at], places[at], columns, describe)
        elif first.ndim == 1:
            arrays = [blocks[owner] for owner in owners[at].tolist()]
            yield from _extension_parts(arrays, rows, columns, describe)
        elif isinstance(first.dtype, pd.PeriodDtype):
            yield from array_parts(frame.iloc[:, at].to_numpy(), columns, describe)
        else:  # dates, in UTC if they have a zone, or durations
            used, dtype = np.unique(owners[at]).tolist(), f"{first.dtype.kind}8[{first.unit}]"
            plain = {owner: np.asarray(blocks[owner], dtype) for owner in used}
            yield from _plain_parts(plain, owners[at], places[at], columns, describe)


def arrow_parts(table: Any, describe: Describe) -> Found:
    types = table.schema.types
    for at in group_positions(_number_dtypes(types)):
        columns = None if len(at) == len(types) else at
        arrays = list(map(table.column, at.tolist()))
        yield from _extension_parts(arrays, len(table), columns, describe)


def _join(arrays: list[Any]) -> Any:
    """pandas extension arrays or Arrow columns, end to end in one extension array."""
    first = arrays[0]
    if isinstance(first, pd.api.extensions.ExtensionArray):
        return first if len(arrays) == 1 else first._concat_same_type(arrays)
    import pyarrow as pa

    chunks = [chunk for array in arrays for chunk in array.iterchunks()]
    return pd.arrays.ArrowExtensionArray(pa.chunked_array(chunks, first.type))


def _number_dtypes(dtypes: list[Any]) -> np.ndarray:
    """A number for each dtype, which is the same for those that can be read together."""
    numbers: dict[Hashable, int] = {}
    # Extension dtypes are slow to hash, and many columns share one object.
    known = {
        identity: numbers.setdefault(_key(dtype), len(numbers))
        for identity, dtype in dict(zip(map(id, dtypes), dtypes, strict=True)).items()
    }
    return np.fromiter(map(known.__getitem__, map(id, dtypes)), np.intp, len(dtypes))


def _key(dtype: Any) -> tuple[Any, ...]:
    if isinstance(dtype, pd.CategoricalDtype):
        # Unordered dtypes compare equal even when their codes differ, and so do 1 and True.
        return dtype.ordered, dtype.categories.dtype.kind, *dtype.categories.tolist()
    if isinstance(dtype, pd.SparseDtype):
        return pd.SparseDtype, dtype.subtype, _fills_with_zero(dtype)
    return type(dtype), getattr(dtype, "pyarrow_dtype", dtype)


def _fills_with_zero(dtype: Any) -> bool:
    return dtype.kind in "biuf" and dtype.fill_value is not pd.NA and dtype.fill_value == 0


def _plain_parts(
    blocks: Any, owners: np.ndarray, places: np.ndarray, columns: Any, describe: Describe
) -> Found:
    """Column j is row `places[j]` of the NumPy array `blocks[owners[j]]`."""

    def gather(key: Key) -> np.ndarray:
        block, row = owners[key], places[key]
        starts = np.flatnonzero((block[1:] != block[:-1]) | (row[1:] != row[:-1] + 1)) + 1
        firsts, lasts = np.append(0, starts), np.append(starts, len(row)) - 1
        edges = block[firsts].tolist(), row[firsts].tolist(), (row[lasts] + 1).tolist()
        runs = [blocks[owner][start:stop] for owner, start, stop in zip(*edges, strict=True)]
        return (runs[0] if len(runs) == 1 else np.concatenate(runs)).T

    first = blocks[owners[0]]
    if (owners == owners[0]).all() and (places[1:] == places[:-1] + 1).all():
        yield from array_parts(first[places[0] : places[-1] + 1].T, columns, describe)
    elif first.dtype.kind in "biuf":
        yield Scattered(gather, (first.shape[1], len(owners)), first.dtype, columns)
    else:
        yield from array_parts(gather(slice(None)), columns, describe)


def _extension_parts(arrays: list[Any], rows: int, columns: Any, describe: Describe) -> Found:
    dtype, shape = _join(arrays[:1]).dtype, (rows, len(arrays))
    arrow = getattr(dtype, "pyarrow_dtype", None)

    def flat(key: Key) -> Any:
        return _join(arrays[key] if isinstance(key, slice) else [arrays[at] for at in key.tolist()])

    def gather(key: Key) -> np.ndarray:
        return _numbers(flat(key)).reshape(-1, rows).T

    def code(run: slice) -> Coded:
        codes, labels = flat(run).factorize()
        return codes, labels.to_numpy(object)

    if isinstance(dtype, pd.CategoricalDtype):
        codes = np.concatenate([array.codes for array in arrays]).reshape(-1, rows).T
        labels = np.fromiter(dtype.categories, object, len(dtype.categories))
        yield coded_part(codes, labels, columns, bool(dtype.ordered))
    elif hasattr(arrow, "index_type"):  # a dictionary
        yield from _dictionary_parts(arrays, rows, columns, describe)
    elif isinstance(dtype, pd.SparseDtype) and _fills_with_zero(dtype):
        yield Part(_sparse_matrix(arrays, rows), columns)
    elif str(arrow) == "string_view":  # which pandas holds, but cannot work on
        arrays = [_join([array]).__arrow_array__().cast("large_string") for array in arrays]
        yield from _extension_parts(arrays, rows, columns, describe)
    elif dtype.kind in "biuf":
        held = dtype.subtype if isinstance(dtype, pd.SparseDtype) else dtype.numpy_dtype
        held = held if held.kind == "b" else np.result_type(held, np.float32)
        yield Scattered(gather, shape, held, columns)
    elif dtype.type is str:
        yield text_part(code, shape, columns)
    elif getattr(arrow, "num_fields", 0):
        raise nested_type(describe(0 if columns is None else columns[0]), arrow)
    else:
        whole = flat(slice(None))
        cells = np.asarray(whole if arrow is None else whole.__arrow_array__())
        yield from array_parts(cells.reshape(-1, rows).T, columns, describe)


def _sparse_matrix(arrays: list[Any], rows: int) -> sparse.Sparse:
    indices = [array.sp_index.indices for array in arrays]
    columns = np.repeat(np.arange(len(arrays), dtype=np.int32), list(map(len, indices)))
    values = np.concatenate([array.sp_values for array in arrays])
    values = values if values.dtype == bool else computable(values)
    flipped = sparse.Entries(columns, np.concatenate(indices), values)
    return sparse.from_entries(flipped, (len(arrays), rows)).T


def _numbers(array: Any) -> np.ndarray:
    if isinstance(array.dtype, pd.SparseDtype):
        return np.asarray(array)
    dtype = array.dtype.numpy_dtype
    if dtype.kind == "f":
        return array.to_numpy(dtype, na_value=np.nan)
    return with_gaps(array.to_numpy(dtype, na_value=dtype.type(0).item()), array.isna())


def _dictionary_parts(arrays: list[Any], rows: int, columns: Any, describe: Describe) -> Found:
    """Arrow's categoricals. One without an order lists its categories as they first came."""
    categoricals = [_join([array]).__arrow_array__().to_pandas().array for array in arrays]
    if not categoricals[0].ordered:
        categoricals = [one.set_categories(one.categories.sort_values()) for one in categoricals]
    for at in group_positions(_number_dtypes([one.dtype for one in categoricals])):
        within = columns if len(at) == len(arrays) else at if columns is None else columns[at]
        yield from _extension_parts([categoricals[one] for one in at], rows, within, describe)
