"""Turns NumPy arrays of anything (numbers, text, dates, objects) into parts that hold numbers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count, repeat
from typing import Any
from unicodedata import normalize

import numpy as np

from .._backend import Array, is_kind, slices
from .source import MISSING_CODE, Part
from .stores import joined

Describe = Callable[[int], str]  # names an input column in a message
Coded = tuple[np.ndarray, Any]  # positions (or MISSING_CODE) in distinct labels, and those labels

EXACT_FLOATS = 2**53  # float64 holds every whole number up to here
BLOCK_CELLS = 1 << 18  # text is coded a block at a time, as its first codes take 8 bytes each

# Strings that stand for a missing value.
MARKS_AMONG_WORDS = frozenset(
    {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N", "?", "."}
)
# These could be levels among words: sodium, a strand, or the mildest of symptoms.
MARKS = MARKS_AMONG_WORDS | {
    *("na", "Na", "n.a.", "N.A.", "NAN", "NaT", "Null", "None", "NONE", "missing", "Missing"),
    *("MISSING", "-", "--", "..", "\N{EN DASH}", "\N{EM DASH}", "#DIV/0!", "#VALUE!", "#NUM!"),
}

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


def array_parts(array: np.ndarray, columns: np.ndarray, describe: Describe) -> list[Part]:
    """The parts of a 2-D array, whose columns are at `columns` in the input."""
    kind = array.dtype.kind
    if kind in "OUSTMm" and isinstance(array, np.ma.MaskedArray):
        missing: Any = None if kind in "OUST" else np.array("NaT", array.dtype)
        return array_parts(np.where(array.mask, missing, array.data), columns, describe)
    if kind in "UST":
        return _unbox(array, "text", columns)
    if kind == "O":
        if alike := _object_kind(array.ravel("K")):
            return _unbox(array, alike, columns)
        each = zip(array.T, columns[:, None], strict=True)
        return join_parts(_object_column(*pair, describe) for pair in each)
    if kind not in "Mm":
        check_real(array, describe(columns[0]))
    return [values_part(array, columns)]


def values_part(values: np.ndarray, columns: np.ndarray | None) -> Part:
    """Numbers as they are. Dates are whole ticks, so that stamps a nanosecond apart stay apart."""
    if values.dtype.kind not in "Mm":
        return Part(values, columns)
    times = values.astype(values.dtype.newbyteorder("="), copy=False)
    not_a_time = float(np.iinfo(np.int64).min) if np.isnat(times).any() else None
    return Part(times.view(np.int64), columns, missing_value=not_a_time, dates=times.dtype)


def coded_part(codes: np.ndarray, labels: np.ndarray, columns: np.ndarray, **kind: Any) -> Part:
    """Columns that share their labels, given the codes of one column after another."""
    codes = codes.astype(np.min_scalar_type(-len(labels) - 1), copy=False)
    shared = np.fromiter(repeat(labels), object, len(columns))
    return Part(codes.reshape(len(columns), -1).T, columns, shared, MISSING_CODE, **kind)


def join_parts(parts: Iterable[Part]) -> list[Part]:
    """Copy the dense parts that are stored alike into one, so that blocks can be wide."""
    groups = defaultdict(list)
    for one in parts:
        kind = one.data.dtype, one.missing_value, one.dates, one.is_text, one.is_ordered
        groups[kind].append(one)
    return [alike[0] if len(alike) == 1 else _joined(alike) for alike in groups.values()]


def _joined(parts: list[Any]) -> Part:
    columns = np.concatenate([part.columns for part in parts])
    order, labels = np.argsort(columns), parts[0].labels
    if labels is not None:
        labels = np.concatenate([part.labels for part in parts])[order]
    cells = joined([part.data.T for part in parts], 0)[order].T
    return replace(parts[0], data=cells, columns=columns[order], labels=labels)


def sharing_labels(part: Any) -> Iterator[Any]:
    """A part with labels, cut into the parts whose columns share one array of them."""
    changes, columns = np.flatnonzero(np.diff([*map(id, part.labels)])) + 1, part.positions()
    for some in map(slice, [0, *changes], [*changes, part.width]):
        yield replace(part.take(some), columns=columns[some])


def without_codes(part: Any, is_lost: np.ndarray) -> Part:
    """Columns that share their labels, with those for which `is_lost` holds made missing."""
    if not is_lost.any():
        return part
    return replace(part, data=np.where(is_lost[part.data], MISSING_CODE, part.data))


def text_parts(code: Callable[[slice], Coded], rows: int, columns: np.ndarray) -> list[Part]:
    """Columns of text, given a function that codes some of them, one column after another.

    The labels are sorted, after strings lose the spaces around them and take one Unicode form.
    """
    parts, step = [], max(BLOCK_CELLS // rows, 1)
    for block in slices(0, len(columns), step):
        codes, found = code(block)
        found = found.tolist()
        if is_text := all(isinstance(label, str | bytes) for label in found[:1]):
            found = [normalize("NFC", _decoded(label).strip()) for label in found]
        ranks = dict(zip(sorted(dict.fromkeys(found)), count()))
        recode = np.array(
            [*map(ranks.get, found), MISSING_CODE], np.min_scalar_type(-len(ranks) - 1)
        )
        labels = np.fromiter(ranks, object, len(ranks))
        parts.append(coded_part(recode.take(codes), labels, columns[block], is_text=is_text))
    return join_parts(parts)


def _decoded(label: str | bytes) -> str:
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else label


def _code_text(flat: np.ndarray) -> Coded:
    import pandas as pd

    if flat.dtype.kind in "US" and flat.itemsize in (1, 2, 4, 8):  # integers hash far faster
        codes, found = pd.factorize(flat.view(f"u{flat.itemsize}"))
        return codes, found.view(flat.dtype)
    return pd.factorize(flat.astype(object, copy=False))


def _object_kind(values: np.ndarray) -> str | None:
    import pandas as pd

    return _OBJECT_KINDS.get(pd.api.types.infer_dtype(values))


def _object_column(column: np.ndarray, position: np.ndarray, describe: Describe) -> Part:
    import pandas as pd

    if not (kind := _object_kind(column[~pd.isna(column)])):
        # A spreadsheet gives numbers beside "?", and read_csv leaves some of a long column as text.
        marks = [isinstance(one, str) and one.strip() in MARKS for one in column]
        column = np.where(marks, np.array(None), column)
        if (kind := _object_kind(values := column[~pd.isna(column)])) in (None, "text"):
            try:
                kind, _ = "number", np.fromiter(map(float, values), float)
            except (ValueError, TypeError):
                examples = {type(one).__name__: one for one in values[::-1]}
                held = " and ".join(f"{name} ({one!r:.40})" for name, one in examples.items())
                raise TypeError(
                    f"{describe(position[0])} holds {held}, which is neither all numbers nor all "
                    "text. Convert it to one of the two, with None or NaN for missing values."
                ) from None
    return _unbox(column[:, None], kind, position)[0]


def _unbox(cells: np.ndarray, kind: str | None, columns: np.ndarray) -> list[Part]:
    """The parts of text or objects that are all of one of the `_OBJECT_KINDS`."""
    import pandas as pd

    if kind == "text":
        return text_parts(lambda some: _code_text(cells[:, some].ravel("F")), len(cells), columns)
    missing = pd.isna(flat := cells.flatten())
    if kind in ("time", "period"):  # a time of day is a duration, and a period is its first moment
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
    return [values_part(values.reshape(cells.shape), columns)]


def with_missing(values: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """Values of which some may be missing: NaN or NaT, or masked where floats would lose them."""
    if not missing.any():
        return values
    if values.dtype.kind in "Mm":
        return np.where(missing, np.array("NaT", values.dtype), values)
    if values.dtype.kind == "b" or (values.dtype.kind != "f" and is_past_floats(values)):
        return np.ma.MaskedArray(values, missing)
    return np.where(missing, np.result_type(values.dtype, np.float32).type(np.nan), values)


def is_past_floats(values: np.ndarray) -> bool:
    """Whether float64 may round some of these whole numbers, or did."""
    if values.itemsize < 8:
        return False
    low, high = (extreme.reduce(values, axis=None) for extreme in (np.fmin, np.fmax))
    return bool(high >= EXACT_FLOATS or low <= -EXACT_FLOATS)
