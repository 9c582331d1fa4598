"""Turns NumPy arrays of anything (numbers, text, dates, objects) into numeric parts."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from .._backend.devices import Array
from .._backend.ops import is_kind
from .parts import MISSING_CODE, Part

# What pandas infers for a column of objects, and how it is then read.
_OBJECT_KINDS = {
    **dict.fromkeys(["integer", "floating", "mixed-integer-float", "decimal", "empty"], "number"),
    **dict.fromkeys(["string", "bytes", "time", "period", "interval"], "text"),
    **dict.fromkeys(["date", "datetime", "datetime64"], "date"),
    **dict.fromkeys(["timedelta", "timedelta64"], "duration"),
    "boolean": "boolean",
}


def check_real(array: Array, argument: str) -> None:
    if not is_kind(array, "bool", "integral", "real floating"):
        raise TypeError(
            f"{argument} has dtype {array.dtype}, but must hold real numbers, booleans, text or "
            "dates. Convert it first; for complex values take the real part or the modulus."
        )


def array_parts(
    array: np.ndarray, columns: np.ndarray | None, describe: Callable[[int], str]
) -> list[Part]:
    """The parts of a 2-D array. `describe(position)` names an input column in a message."""
    kind = array.dtype.kind
    if kind in "OUSTMm" and isinstance(array, np.ma.MaskedArray):
        gap: Any = None if kind in "OUST" else array.dtype.type("NaT")
        array = np.where(np.ma.getmaskarray(array), gap, array.data)
        kind = array.dtype.kind
    if kind in "Mm":
        ticks = np.where(np.isnat(array), np.nan, array.astype(np.int64))
        return [Part(ticks, columns, dates=array.dtype)]
    if kind in "UST":
        return [_text_part(array, columns)]
    if kind == "O":
        return _object_parts(array, columns, describe)
    check_real(array, describe(0 if columns is None else columns[0]))
    return [Part(array, columns)]


def coded_part(codes: np.ndarray, labels: Any, columns: np.ndarray | None) -> Part:
    narrow = codes.astype(np.min_scalar_type(-len(labels) - 1), copy=False)
    return Part(narrow, columns, np.asarray(labels), MISSING_CODE)


def _text_part(array: np.ndarray, columns: np.ndarray | None) -> Part:
    import pandas as pd

    order: Any = "F" if array.flags.f_contiguous else "C"
    flat = array.ravel(order)
    if flat.dtype.kind in "US" and flat.itemsize in (1, 2, 4, 8):
        # Short fixed-width text, such as DNA bases, hashes far faster as integers.
        codes, found = pd.factorize(flat.view(f"u{flat.itemsize}"))
        labels, rank = np.unique(found.view(flat.dtype), return_inverse=True)
        codes = rank.astype(np.min_scalar_type(-len(labels) - 1))[codes]
    else:
        codes, labels = pd.factorize(flat.astype(object, copy=False), sort=True)
    return coded_part(codes.reshape(array.shape, order=order), labels, columns)


def _object_parts(
    array: np.ndarray, columns: np.ndarray | None, describe: Callable[[int], str]
) -> list[Part]:
    import pandas as pd

    positions = np.arange(array.shape[1]) if columns is None else columns
    groups = defaultdict(list)
    for at, column in enumerate(array.T):
        inferred = pd.api.types.infer_dtype(column, skipna=True)
        if inferred not in _OBJECT_KINDS:  # NaN or NaT among text or booleans reads as a mix
            column = column[~pd.isna(column)]
            inferred = pd.api.types.infer_dtype(column)
        if inferred not in _OBJECT_KINDS:
            examples = {type(value).__name__: value for value in column[::-1]}
            raise TypeError(
                f"{describe(positions[at])} holds "
                f"{' and '.join(f'{kind} ({value!r})' for kind, value in examples.items())}, "
                "which is neither all numbers nor all text. Convert it to one of the two, with "
                "None or NaN for missing values."
            )
        groups[_OBJECT_KINDS[inferred]].append(at)

    parts = []
    for kind, members in groups.items():
        cells, where = (
            (array, columns) if len(groups) == 1 else (array[:, members], positions[members])
        )
        if kind == "text":
            parts.append(_text_part(cells, where))
        else:
            parts.extend(array_parts(_unbox(cells, kind), where, describe))
    return parts


def _unbox(cells: np.ndarray, kind: str) -> np.ndarray:
    import pandas as pd

    if kind == "date":
        dates = pd.to_datetime(cells.ravel(), utc=True).tz_localize(None)
        return dates.to_numpy().reshape(cells.shape)
    if kind == "duration":
        return pd.to_timedelta(cells.ravel()).to_numpy().reshape(cells.shape)
    missing = pd.isna(cells)
    if kind == "boolean":
        values = np.where(missing, False, cells).astype(bool)
        return np.ma.MaskedArray(values, missing) if missing.any() else values
    return np.where(missing, np.nan, cells).astype(np.float64)
