"""Turns NumPy arrays of anything (numbers, text, dates, objects) into numeric parts."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from numbers import Real
from typing import Any
from unicodedata import normalize

import numpy as np

from .._backend import Array, is_kind
from .source import MISSING_CODE, Part
from .text import PIECE_CELLS, is_gap, is_number

Describe = Callable[[int], str]  # names an input column in a message
Coded = tuple[np.ndarray, np.ndarray]  # positions (or MISSING_CODE) in distinct labels, and those

EXACT_FLOATS = 2**53

# What pandas infers for a column of objects, and how it is then read.
_OBJECT_KINDS = {
    **dict.fromkeys(["floating", "mixed-integer-float", "decimal", "empty"], "number"),
    **dict.fromkeys(["date", "datetime", "datetime64"], "date"),
    **dict.fromkeys(["timedelta", "timedelta64"], "duration"),
    **{
        kind: kind
        for kind in ("boolean", "integer", "string", "bytes", "time", "period", "interval")
    },
}


def check_real(array: Array, argument: str) -> None:
    if not is_kind(array, "bool", "integral", "real floating"):
        raise TypeError(
            f"{argument} has dtype {array.dtype}, but must hold real numbers, booleans, text or "
            "dates. Convert it first; for complex values take the real part or the modulus."
        )


def array_parts(array: np.ndarray, columns: np.ndarray | None, describe: Describe) -> list[Part]:
    """The parts of a 2-D array, whose columns are at `columns` in the input."""
    kind = array.dtype.kind
    if kind in "OUSTMm" and isinstance(array, np.ma.MaskedArray):
        gap: Any = None if kind in "OUST" else array.dtype.type("NaT")
        array = np.where(np.ma.getmaskarray(array), gap, array.data)
        kind = array.dtype.kind
    if kind in "Mm":
        ticks = np.where(np.isnat(array), np.nan, array.astype(np.int64))
        return [Part(ticks, columns, dates=array.dtype)]
    if kind in "UST":
        return [_text_array(array, columns)]
    if kind == "O":
        return _object_parts(array, columns, describe)
    check_real(array, describe(0 if columns is None else columns[0]))
    return [Part(array, columns)]


def with_gaps(values: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """Booleans or whole numbers of which some may be missing: as floats where those are exact."""
    if not missing.any():
        return values
    if values.dtype.kind == "b" or is_past_floats(values):
        return np.ma.MaskedArray(values, missing)
    return np.where(missing, np.result_type(values.dtype, np.float32).type(np.nan), values)


def is_past_floats(values: np.ndarray) -> bool:
    """Whether float64 may round some of these whole numbers, or did."""
    if values.itemsize < 8:
        return False
    low, high = (extreme.reduce(values, axis=None) for extreme in (np.fmin, np.fmax))
    return bool(high >= EXACT_FLOATS or low <= -EXACT_FLOATS)


def code_type(labels: Any) -> np.dtype:
    return np.min_scalar_type(-len(labels) - 1)


def coded_part(
    codes: np.ndarray, labels: np.ndarray, columns: np.ndarray | None, ordered: bool = False
) -> Part:
    narrow = codes.astype(code_type(labels), copy=False)
    return Part(narrow, columns, labels, MISSING_CODE, is_ordered=ordered)


def text_part(
    code: Callable[[slice], Coded], shape: tuple[int, int], columns: np.ndarray | None
) -> Part:
    """`code(run)` codes a run of columns, one after another. The part's labels are sorted.

    Strings lose the spaces around them and take one Unicode form, and a blank one is missing.
    """
    import pandas as pd

    (rows, width), pieces = shape, []
    step = max(PIECE_CELLS // rows, 1)
    for start in range(0, width, step):
        codes, labels = code(slice(start, min(start + step, width)))
        pieces.append((codes.astype(code_type(labels), copy=False), labels))
    found = np.concatenate([labels for _, labels in pieces]).tolist()
    is_text = all(isinstance(label, str) for label in found[:1])
    if is_text:
        found = [normalize("NFC", label.strip()) or None for label in found]
    merged, distinct = pd.factorize(np.fromiter(found, object, len(found)))
    listed = distinct.tolist()
    order = np.array(sorted(range(len(listed)), key=listed.__getitem__), np.intp)  # beats argsort
    rank = np.full(len(order) + 1, MISSING_CODE, code_type(order))
    rank[order] = np.arange(len(order))

    cells, start, seen = np.empty(rows * width, rank.dtype), 0, 0
    while pieces:
        codes, labels = pieces.pop(0)
        recode = rank[np.append(merged[seen : seen + len(labels)], MISSING_CODE)]
        recode.take(codes, out=cells[start : start + len(codes)], mode="wrap")
        start, seen = start + len(codes), seen + len(labels)
    part = coded_part(cells.reshape(width, rows).T, distinct[order], columns)
    return replace(part, is_text=is_text)


def _text_array(array: np.ndarray, columns: np.ndarray | None) -> Part:
    import pandas as pd

    by_row = array.shape[1] == 1 or not array.flags.f_contiguous
    lines = array if by_row else array.T

    def code(run: slice) -> Coded:
        flat = lines[run].ravel()
        if flat.dtype.kind in "US" and flat.itemsize:
            return _code_fixed_width(flat)
        return pd.factorize(flat.astype(object, copy=False))

    part = text_part(code, lines.T.shape, columns)
    return replace(part, data=part.data.T) if by_row else part


def _code_fixed_width(flat: np.ndarray) -> Coded:
    """Text of a fixed width hashes far faster as integers, 8 bytes at a time."""
    import pandas as pd

    if flat.itemsize in (1, 2, 4, 8):
        codes, found = pd.factorize(flat.view(f"u{flat.itemsize}"))
        return codes, found.view(flat.dtype)
    letters = flat.view("u4" if flat.dtype.kind == "U" else "u1")
    letters = letters.astype(np.min_scalar_type(letters.max())).view("u1").reshape(len(flat), -1)
    size = letters.shape[1]
    words = letters.view(f"S{size}").astype(f"S{-(-size // 8) * 8}").view("u8")
    codes, found = pd.factorize(words[:, 0])
    for word in words.T[1:]:
        if word.any():
            inner, kinds = pd.factorize(word)
            codes, found = pd.factorize(codes * len(kinds) + inner)
    examples = np.empty(len(found), np.intp)
    examples[codes] = np.arange(len(codes))
    return codes, flat[examples]


def _object_parts(array: np.ndarray, columns: np.ndarray | None, describe: Describe) -> list[Part]:
    import pandas as pd

    positions = np.arange(array.shape[1]) if columns is None else columns
    if kind := _OBJECT_KINDS.get(pd.api.types.infer_dtype(array.ravel("K"))):
        return _unbox(array, kind, columns, describe)
    groups = defaultdict(list)
    for at, column in enumerate(array.T):
        groups[_object_kind(column, describe, positions[at])].append(at)
    if len(groups) == 1:
        return _unbox(array, next(iter(groups)), columns, describe)
    return [
        part
        for kind, members in groups.items()
        for part in _unbox(array[:, members], kind, positions[members], describe)
    ]


def _object_kind(column: np.ndarray, describe: Describe, position: int) -> str:
    import pandas as pd

    inferred = pd.api.types.infer_dtype(column)
    if inferred not in _OBJECT_KINDS:  # NaN or NaT among text or booleans reads as a mix
        column = column[~pd.isna(column)]
        inferred = pd.api.types.infer_dtype(column)
    if inferred in _OBJECT_KINDS:
        return _OBJECT_KINDS[inferred]
    # A spreadsheet gives numbers beside "?", and read_csv turns only some of a long column to text.
    if (odd := next((value for value in column if not _stands_for_number(value)), None)) is None:
        return "mixed"
    other = next((value for value in column if type(value) is not type(odd)), None)
    held = (
        f"{type(value).__name__} ({value!r:.40})" for value in (other, odd) if value is not None
    )
    raise TypeError(
        f"{describe(position)} holds {' and '.join(held)}, which is neither all numbers nor all "
        "text. Convert it to one of the two, with None or NaN for missing values."
    )


def _stands_for_number(value: Any) -> bool:
    if isinstance(value, str):
        return is_number(value.strip()) or is_gap(value.strip())
    return isinstance(value, Real | Decimal | np.bool_)


def _unbox(
    cells: np.ndarray, kind: str, columns: np.ndarray | None, describe: Describe
) -> list[Part]:
    import pandas as pd

    if kind in ("string", "bytes", "period", "interval"):
        return [_text_array(cells, columns)]
    flat = cells.ravel()
    missing = pd.isna(flat)
    if kind == "mixed":
        missing |= [isinstance(value, str) and is_gap(value.strip()) for value in flat]
    if kind == "time":  # of day
        flat = flat.copy()
        flat[~missing] = [str(time.replace(tzinfo=None)) for time in flat[~missing]]

    if kind == "date":
        values = pd.to_datetime(flat, utc=True).tz_localize(None).to_numpy()
    elif kind in ("duration", "time"):
        values = pd.to_timedelta(flat).to_numpy()
    elif kind == "boolean":
        values = with_gaps(np.where(missing, False, flat).astype(bool), missing)
    else:
        values = np.where(missing, np.nan, flat).astype(np.float64)
        if kind == "integer" and EXACT_FLOATS <= (size := np.nanmax(np.abs(values))) <= 2**64:
            exact = np.int64 if size < 2**63 or np.nanmin(values) < 0 else np.uint64
            with suppress(OverflowError):
                values = with_gaps(np.where(missing, 0, flat).astype(exact), missing)
    return array_parts(values.reshape(cells.shape), columns, describe)
