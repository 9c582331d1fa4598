"""Turns NumPy arrays of anything (numbers, text, dates, objects) into numeric parts."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any
from unicodedata import normalize

import numpy as np

from .._backend import Array, is_kind
from .source import EXACT_FLOATS, MISSING_CODE, Part, dates_part, with_missing
from .text import MARKS

Describe = Callable[[int], str]  # names an input column in a message
Coded = tuple[np.ndarray, np.ndarray]  # positions (or MISSING_CODE) in distinct labels, and those


BLOCK_CELLS = 1 << 18  # text is coded a block at a time, as its first codes take 8 bytes each

# What pandas infers for a column of objects, and how it is then read.
_OBJECT_KINDS = {
    **dict.fromkeys(["floating", "mixed-integer-float", "decimal", "empty"], "number"),
    **dict.fromkeys(["date", "datetime", "datetime64"], "date"),
    **dict.fromkeys(["timedelta", "timedelta64"], "duration"),
    **dict.fromkeys(["string", "bytes", "interval"], "text"),
    **{kind: kind for kind in ("boolean", "integer", "time", "period")},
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
        missing: Any = None if kind in "OUST" else np.array("NaT", array.dtype)
        array = np.where(np.ma.getmaskarray(array), missing, array.data)
        kind = array.dtype.kind
    if kind in "Mm":
        return [dates_part(array, columns)]
    if kind in "UST":
        return [_text_array(array, columns)]
    if kind == "O":
        return _object_parts(array, columns, describe)
    check_real(array, describe(0 if columns is None else columns[0]))
    return [Part(array, columns)]


def code_type(labels: Any) -> np.dtype:
    return np.min_scalar_type(-len(labels) - 1)


def coded_part(
    codes: np.ndarray, labels: np.ndarray, columns: np.ndarray | None, ordered: bool = False
) -> Part:
    narrow = codes.astype(code_type(labels), copy=False)
    return Part(narrow, columns, labels, MISSING_CODE, is_ordered=ordered)


def text_part(blocks: Iterable[Coded], shape: tuple[int, int], columns: np.ndarray | None) -> Part:
    """Join blocks of whole columns, each coded by itself, under one list of sorted labels.

    Strings lose the spaces around them and take one Unicode form.
    """
    import pandas as pd

    coded = [(codes.astype(code_type(labels), copy=False), labels) for codes, labels in blocks]
    found = np.concatenate([np.asarray(labels, object) for _, labels in coded]).tolist()
    if is_text := all(isinstance(label, str | bytes) for label in found[:1]):
        found = [normalize("NFC", _decoded(label).strip()) for label in found]
    merged, distinct = pd.factorize(np.fromiter(found, object, len(found)))
    listed = distinct.tolist()
    order = np.array(sorted(range(len(listed)), key=listed.__getitem__), np.intp)  # beats argsort
    rank = np.full(len(order) + 1, MISSING_CODE, code_type(order))
    rank[order] = np.arange(len(order))

    cells, start, seen = np.empty(shape[::-1], rank.dtype), 0, 0
    for codes, labels in coded:
        recode = rank[np.append(merged[seen : seen + len(labels)], MISSING_CODE)]
        recode.take(codes, out=cells.reshape(-1)[start : start + len(codes)], mode="wrap")
        start, seen = start + len(codes), seen + len(labels)
    return replace(coded_part(cells.T, distinct[order], columns), is_text=is_text)


def column_blocks(shape: tuple[int, ...]) -> list[slice]:
    """The columns of text that are coded together."""
    step = max(BLOCK_CELLS // shape[0], 1)
    return [slice(start, start + step) for start in range(0, shape[1], step)]


def _decoded(label: str | bytes) -> str:
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else label


def _text_array(array: np.ndarray, columns: np.ndarray | None) -> Part:
    import pandas as pd

    by_row = array.shape[1] == 1 or not array.flags.f_contiguous
    lines = array if by_row else array.T

    def code(block: slice) -> Coded:
        flat = lines[block].ravel()
        if flat.dtype.kind in "US" and flat.itemsize:
            return _code_fixed_width(flat)
        return pd.factorize(flat.astype(object, copy=False))

    part = text_part(map(code, column_blocks(lines.T.shape)), lines.T.shape, columns)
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
    values = [one for one in column if not _is_mark(one)]
    if (kind := _OBJECT_KINDS.get(pd.api.types.infer_dtype(values), "text")) != "text":
        return f"marked {kind}"
    with suppress(ValueError, TypeError):
        np.fromiter(map(float, values), float)
        return "marked number"
    examples = {type(one).__name__: one for one in values[::-1]}
    held = " and ".join(f"{name} ({one!r:.40})" for name, one in examples.items())
    raise TypeError(
        f"{describe(position)} holds {held}, which is neither all numbers nor all text. Convert it "
        "to one of the two, with None or NaN for missing values."
    )


def _is_mark(value: Any) -> bool:
    return isinstance(value, str) and value.strip() in MARKS


def _unbox(
    cells: np.ndarray, kind: str, columns: np.ndarray | None, describe: Describe
) -> list[Part]:
    import pandas as pd

    if kind == "text":
        return [_text_array(cells, columns)]
    flat = cells.ravel()
    if kind.startswith("marked "):
        flat = np.fromiter((None if _is_mark(one) else one for one in flat), object)
        kind = kind.removeprefix("marked ")
    missing = pd.isna(flat)
    if kind in ("time", "period"):  # a time of day is a duration, and a period is its first moment
        flat = flat.copy()
        flat[~missing] = [
            one.start_time if kind == "period" else str(one.replace(tzinfo=None))
            for one in flat[~missing]
        ]

    if kind in ("date", "period"):
        values = pd.to_datetime(flat, utc=True).tz_localize(None).to_numpy()
    elif kind in ("duration", "time"):
        values = pd.to_timedelta(flat).to_numpy()
    elif kind == "boolean":
        values = with_missing(np.where(missing, False, flat).astype(bool), missing)
    else:
        values = np.where(missing, np.nan, flat).astype(np.float64)
        if kind == "integer" and EXACT_FLOATS <= (size := np.nanmax(np.abs(values))) <= 2**64:
            exact = np.int64 if size < 2**63 or np.nanmin(values) < 0 else np.uint64
            with suppress(OverflowError):
                values = with_missing(np.where(missing, 0, flat).astype(exact), missing)
    return array_parts(values.reshape(cells.shape), columns, describe)
