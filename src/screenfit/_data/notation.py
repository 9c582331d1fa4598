"""Reads strings as the numbers, dates or durations that they spell, or says why that is unclear.

The patterns only recognise a kind of text. NumPy and pandas do the parsing.
"""

import re
import warnings
from contextlib import suppress

import numpy as np

# Strings that stand for a missing value.
MARKS_AMONG_WORDS = frozenset(
    {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N", "?", "."}
)
# These could be levels among words: sodium, a strand, or the mildest of symptoms.
MARKS = MARKS_AMONG_WORDS | {
    *("na", "Na", "n.a.", "N.A.", "NAN", "NaT", "Null", "None", "NONE", "missing", "Missing"),
    *("MISSING", "-", "--", "..", "\N{EN DASH}", "\N{EM DASH}", "#DIV/0!", "#VALUE!", "#NUM!"),
}

# The notations that can give one string two values. The empty string is neither of a pair.
POINT, COMMA, DAY_FIRST, MONTH_FIRST = "decimal point", "decimal comma", "day first", "month first"
Spelled = tuple[np.ndarray, str]  # values, and the notation that their strings showed

MOSTLY = 0.8  # the share of a column's strings above which the others count as strays
SAMPLE = 32  # strings, which show that most columns hold words

_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_MINUS = "\N{MINUS SIGN}"
# A number in any notation, perhaps with a currency, a unit or a limit of detection.
_NUMBER = re.compile(
    rf"[<>≤≥~(]?=? ?[-+{_MINUS}]?[$€£¥]? ?-?[.,]?\d+([.,{_SPACES}]\d{{3}})*([.,]\d*)?"
    r"(e[+-]?\d+)?\s?[-%$€£¥)]?|[-+]?\d+[.,]\d+ ?[^\W\d_]{1,4}(/[^\W\d_]{1,3})?",
    re.IGNORECASE,
)
_YEAR = r"(?:1[6-9]|2[01])\d\d"
_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|(nov|dec)(ember)?)\.?"
)
_WEEKDAY = r"(mon|tue|wed|thu|fri|sat|sun)([a-z]{0,3}day)?,? "
_DAYS = (
    rf"([12]\d{{3}}|9999|0000)[-/.]\d\d?[-/.]\d\d?|{_YEAR}([-/](0[1-9]|1[0-2])|-?Q[1-4])",
    rf"[0-3]?\d[-/][0-3]?\d[-/]\d\d|[0-3]?\d[-/.][0-3]?\d[-/.]{_YEAR}|[0-3]\d\.[01]\d\.\d\d",
    rf"\d\d?(st|nd|rd|th|\.)?[-/ ]?{_MONTH}[-/, ]*(\d\d|{_YEAR})|(0[1-9]|1[0-2])/{_YEAR}",
    rf"{_MONTH}([- ]+\d\d?(st|nd|rd|th)?,?( [\d:]{{8}})?)?[- ]{_YEAR}|{_MONTH}-\d\d",
)
_DATE = re.compile(
    rf"({_WEEKDAY})?({'|'.join(_DAYS)})([T,: ]+\d\d?(:\d\d[\d:.]*| ?[ap]m).{{0,12}})?",
    re.IGNORECASE,
)
_DURATION = re.compile(r"(-?\d+ days?,? \+?)?\d+:[0-5]\d:[0-5]\d(\.\d+)?|-?\d+ days?|\d\d?:[0-5]\d")


class UnclearText(ValueError):
    """Strings that mostly spell values, but not in one clear way. The message has the remedy."""


def matches(pattern: re.Pattern[str], strings: np.ndarray) -> np.ndarray:
    return np.fromiter(map(bool, map(pattern.fullmatch, strings)), bool, len(strings))


def read_spelled(strings: np.ndarray, durations: bool = True, known: str = "") -> Spelled | None:
    """The values of distinct strings, of which none marks a missing value. None for words.

    Where the strings fit two notations, the one that is `known` from earlier rows decides.
    """
    if len(strings) < SAMPLE and {text.lower() for text in strings} <= {"true", "false"}:
        return np.array([text.lower() == "true" for text in strings]), ""
    with suppress(ValueError):
        values, text = strings.astype(np.float64), "".join(strings)
        if "_" not in text and not (known == COMMA and "." in text):  # float("1_2") is 12
            return values, POINT if "." in text else ""
    sample = strings[:: len(strings) // SAMPLE + 1]
    for pattern, read in ((_DATE, _dates), (_NUMBER, _numbers), (_DURATION, _durations)):
        if matches(pattern, sample).mean() <= 0.5 or (pattern is _DURATION and not durations):
            continue
        # Among a few strings, one stray is already a large share.
        if (strays := ~matches(pattern, strings)).sum() <= max((1 - MOSTLY) * len(strings), 1):
            return read(strings, strays, known)
    return None


def _numbers(strings: np.ndarray, _strays: np.ndarray, known: str) -> Spelled:
    # A sign of currency or percentage that all of the strings have is their unit.
    unit = next((sign for sign in "$€£¥%" if all(sign in text for text in strings)), "")
    bare = np.array([text.replace(unit, "").strip() for text in strings], object)
    point, comma = _in_notation(bare, ".", ","), _in_notation(bare, ",", ".")
    best, other = sorted((point, comma), key=lambda values: np.isnan(values).sum())
    if np.isnan(best).any():
        raise UnclearText(
            f"{strings[np.isnan(best).argmax()]!r} is not a plain number like the others. "
            "Convert the column to numbers, with NaN for missing values"
        )
    if np.isnan(other).any():
        return best, POINT if best is point else COMMA
    if known not in (POINT, COMMA) and (point != comma).any():
        at = (point != comma).argmax()
        raise UnclearText(
            f"{strings[at]!r} may mean {point[at]:.15g} or {comma[at]:.15g}. Say which when "
            "reading the file, as in read_csv(thousands=',') or read_csv(decimal=',')"
        )
    return comma if known == COMMA else point, known


def _in_notation(strings: np.ndarray, decimal: str, thousands: str) -> np.ndarray:
    """NaN for a string that does not fit. pandas' own `thousands=` would read "1,5" as 15."""
    whole = rf"([1-9]\d?\d?([{thousands}{_SPACES}]\d{{3}})+|\d+)"
    pattern = rf"[-+{_MINUS}]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[+-]?\d+)?|-?inf"
    fits = matches(re.compile(pattern, re.IGNORECASE), strings)
    plain = str.maketrans(decimal + _MINUS, ".-", thousands + _SPACES)
    values = np.full(len(strings), np.nan)
    values[fits] = [float(text.translate(plain)) for text in strings[fits]]
    return values


def _dates(strings: np.ndarray, strays: np.ndarray, known: str) -> Spelled:
    import pandas as pd
    from pandas.tseries.api import guess_datetime_format

    remedy = "Convert the column, as in pandas.to_datetime(column, format='%d/%m/%Y')"
    text = pd.Series(strings, dtype=object)
    if not (year_first := text[~strays].str.match(r"\d{4}")).all():
        rest = text[~strays][~year_first]
        if (short := rest[~rest.str.contains(_YEAR)]).size:
            raise UnclearText(f"the order and century of {short.iloc[0]!r} are not clear. {remedy}")
        pairs = rest.str.extract(r"^(?:\w+,? )?(\d\d?)[-/.](\d\d?)[-/.]").dropna().astype(int)
        day_first, month_first = (pairs > 12).any()
        if day_first != month_first:
            known = DAY_FIRST if day_first else MONTH_FIRST
        is_unclear = (day_first and month_first) or known not in (DAY_FIRST, MONTH_FIRST)
        if is_unclear and (differ := pairs.index[pairs[0] != pairs[1]]).size:
            raise UnclearText(f"{text[differ[0]]!r} may have the day or the month first. {remedy}")

    day_first = known == DAY_FIRST
    unit = "ns" if any(map(re.compile(r":\d\d\.\d{7}").search, strings)) else "us"
    values, left = np.full(len(strings), "NaT", f"M8[{unit}]"), ~strays
    with warnings.catch_warnings(action="ignore"):  # pandas warns of the order that it finds
        # One format is quick. "mixed" takes what is left, one string at a time.
        for form in ("ISO8601", guess_datetime_format(text[left].iloc[-1], day_first), "mixed"):
            if form and left.any():
                found = pd.to_datetime(strings[left], "coerce", day_first, utc=True, format=form)
                values[left] = found.tz_localize(None).to_numpy()
                left &= np.isnat(values)
    if np.isnat(values).any():
        raise UnclearText(
            f"{strings[np.isnat(values).argmax()]!r} is not a date like the others. {remedy}"
        )
    return values, known


def _durations(strings: np.ndarray, strays: np.ndarray, known: str) -> Spelled:
    import pandas as pd

    if strays.any():
        raise UnclearText(
            f"{strings[strays.argmax()]!r} is not a duration like the others. Convert the column "
            "with pandas.to_timedelta"
        )
    with_seconds = [text + ":00" * (text.count(":") == 1) for text in strings]
    return pd.to_timedelta(with_seconds).to_numpy(), ""
