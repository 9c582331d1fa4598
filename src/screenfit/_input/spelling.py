"""Reads the distinct strings of one column as numbers, dates or durations, if they spell them."""

import re
import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

# What stands for a gap among numbers or dates, in lower case. Among words these are words.
_GAPS = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none", "missing", "\\n"}
    | {"?", "-", "--", ".", "..", "\N{EN DASH}", "\N{EM DASH}"}
)
MOSTLY = 0.8  # the share of a column's strings above which the others count as strays
SAMPLE = 32

_SPACERS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_MINUS = "\N{MINUS SIGN}"
_PLAIN = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)", re.ASCII | re.IGNORECASE)
# A number in some notation, perhaps with a currency, a unit or a limit of detection.
_NUMBER_LIKE = re.compile(
    rf"[<>≤≥~(]?=? ?[-+{_MINUS}]?[$€£¥]? ?-?[.,]?\d+([.,{_SPACERS}]\d{{3}})*([.,]\d*)?"
    r"([eE][+-]?\d+)?\s?[-%$€£¥)]?|[-+]?\d+[.,]\d+ ?[^\W\d_]{1,4}(/[^\W\d_]{1,3})?"
)
_CLOCK = r"\d{1,2}:\d\d(:\d\d(\.\d+)?)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = "|".join(
    [
        r"[12]\d{3}([-/.])\d\d?\2\d\d?",
        r"(1[89]|2[01])\d\d-(0[1-9]|1[0-2])",
        r"[0-3]?\d[-/][0-3]?\d[-/](\d\d|[12]\d{3})|[0-3]?\d\.[0-3]?\d\.[12]\d{3}",
        r"[0-3]\d\.[01]\d\.\d\d",
        rf"\d\d?[- ]{_MONTH}[-, ]+(\d\d|\d{{4}})|{_MONTH} \d\d?,? \d{{4}}",
    ]
)
_DATE = re.compile(rf"({_DAY})((T|,? ){_CLOCK}.{{0,8}})?", re.IGNORECASE)
_DURATION = re.compile(
    r"(-?\d+ days?,? \+?)?\d+:[0-5]\d:[0-5]\d(\.\d+)?|-?\d+ days?|[0-2]?\d:[0-5]\d"
)


class Spelled(NamedTuple):
    values: np.ndarray  # float64, NaN for a string that has no clear value
    dates: np.dtype | None = None  # the dtype whose ticks the values are
    doubt: str | None = None  # why the values cannot be relied on, and the remedy


def is_gap(text: str) -> bool:
    return text.lower() in _GAPS


def is_number(text: str) -> bool:
    return bool(_PLAIN.fullmatch(text))


def spells(labels: np.ndarray, value: Any) -> np.ndarray:
    """Which labels are `value`, or that number written out."""
    if not isinstance(value, str | Real):
        return np.zeros(len(labels), bool)
    forms: set[Any]
    if isinstance(value, str):
        forms = {value, value.strip()}
    else:
        forms = {value, str(value), f"{float(value)}", f"{float(value)}".removesuffix(".0")}
    return np.fromiter(map(forms.__contains__, labels.tolist()), bool, len(labels))


def read_spelled(strings: np.ndarray) -> Spelled | None:
    """What distinct strings, none of them a gap, stand for. None if they are mostly words."""
    if (plain := _plain_numbers(strings)) is not None:
        return Spelled(plain)
    sample = strings[:: len(strings) // SAMPLE + 1]
    for pattern, read in ((_DATE, _dates), (_DURATION, _durations), (_NUMBER_LIKE, _numbers)):
        if _matches(pattern, sample).mean() > 0.5 and _matches(pattern, strings).mean() > MOSTLY:
            return read(strings)
    return None


def _matches(pattern: re.Pattern[str], strings: np.ndarray) -> np.ndarray:
    return np.fromiter(map(bool, map(pattern.fullmatch, strings)), bool, len(strings))


def _plain_numbers(strings: np.ndarray) -> np.ndarray | None:
    try:
        values = strings.astype(np.float64)
    except ValueError:
        return None
    return None if "_" in "".join(strings) else values  # float("1_2") is 12


def _numbers(strings: np.ndarray) -> Spelled:
    point, comma = (_in_notation(strings, *marks) for marks in (".,", ",."))
    whole = [values for values in (point, comma) if not np.isnan(values).any()]
    if len(whole) == 2 and len(differ := np.flatnonzero(point != comma)):
        at = differ[0]
        return Spelled(
            np.where(point == comma, point, np.nan),
            doubt=f"{strings[at]!r} may mean {point[at]:.15g} or {comma[at]:.15g}. Say which when "
            "reading the file, as in read_csv(thousands=',') or read_csv(decimal=',')",
        )
    if whole:
        return Spelled(whole[0])
    best = min(point, comma, key=lambda values: np.isnan(values).sum())
    stray = strings[np.isnan(best).argmax()]
    return Spelled(
        best,
        doubt=f"{stray!r} is not a plain number like the others. Convert the column to numbers, "
        "with NaN for missing values",
    )


def _in_notation(strings: np.ndarray, decimal: str, thousands: str) -> np.ndarray:
    whole = rf"([1-9]\d?\d?([{thousands}{_SPACERS}]\d{{3}})+|\d+)"
    pattern = rf"[-+{_MINUS}]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?|-?[iI]nf"
    fits = _matches(re.compile(pattern, re.ASCII), strings)
    plain = str.maketrans(decimal + _MINUS, ".-", thousands + _SPACERS)
    values = np.full(len(strings), np.nan)
    values[fits] = [float(text.translate(plain)) for text in strings[fits]]
    return values


def _dates(strings: np.ndarray) -> Spelled:
    import pandas as pd
    from pandas.tseries.api import guess_datetime_format

    first = next(text for text in strings if _DATE.fullmatch(text))
    forms: Sequence[Any] = ["ISO8601"]
    if not first[:4].isdigit():
        with warnings.catch_warnings(action="ignore"):  # pandas warns of the order that it finds
            forms = [guess_datetime_format(first, dayfirst=order) for order in (False, True)]
    dtype = np.dtype("M8[us]")
    readings = [
        _ticks(pd.to_datetime(strings, format=form, errors="coerce", utc=True), dtype)
        for form in dict.fromkeys(filter(None, forms))
    ]
    whole = [ticks for ticks in readings if not np.isnan(ticks).any()]
    if len(whole) == 2 and (whole[0] != whole[1]).any():
        doubt = f"{strings[(whole[0] != whole[1]).argmax()]!r} may have the day or the month first"
    elif whole:
        return Spelled(whole[0], dtype)
    elif readings:
        best = min(readings, key=lambda ticks: np.isnan(ticks).sum())
        doubt = f"{strings[np.isnan(best).argmax()]!r} is not a date like the others"
    else:
        doubt = f"the order and century of {first!r} are not clear"
    remedy = "Convert the column, as in pandas.to_datetime(column, format='%d/%m/%Y')"
    return Spelled(np.full(len(strings), np.nan), dtype, f"{doubt}. {remedy}")


def _durations(strings: np.ndarray) -> Spelled:
    import pandas as pd

    dtype, fits = np.dtype("m8[us]"), _matches(_DURATION, strings)
    full = [text + ":00" * (text.count(":") == 1) for text in np.where(fits, strings, "NaT")]
    ticks = _ticks(pd.to_timedelta(full, errors="coerce"), dtype)
    if not np.isnan(ticks).any():
        return Spelled(ticks, dtype)
    doubt = f"{strings[np.isnan(ticks).argmax()]!r} is not a duration like the others"
    return Spelled(ticks, dtype, f"{doubt}. Convert the column with pandas.to_timedelta")


def _ticks(times: Any, dtype: np.dtype) -> np.ndarray:
    return np.where(times.isna(), np.nan, times.to_numpy(dtype).view(np.int64))
