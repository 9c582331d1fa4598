"""The rule that says which text columns hold measurements, and converts those.

A column of at most 10 distinct strings is levels, and so is a categorical. Beyond that, text that
spells numbers or dates is read as them, unless it looks like codes.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .checks import some, warn
from .levels import MAX_WHOLE_LEVELS
from .source import MISSING_CODE, Part, Source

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

PIECE_CELLS = 1 << 18  # text is coded in pieces, as its first codes take 8 bytes
LABEL_FILL = 0.9
CODE_DIGITS = 5  # as in a postcode
EXACT_DIGITS = 15
_has_digit = re.compile(r"\d").search
_is_padded = re.compile(r"0\d").match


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


class Want(IntEnum):
    """What the caller asks of a text column."""

    AS_WRITTEN = 0
    LEVELS = 1  # in which "NA" and the like are missing, if the rest are numbers
    TERM = 2  # of a model, where text is the usual way to ask for dummies
    FEATURE = 3
    RESPONSE = 4
    NUMBERS = 5


class _Verdict(NamedTuple):
    values: np.ndarray | None = None  # for each string, if the column is to hold them
    dates: np.dtype | None = None
    drops_gaps: bool = False  # whether it stays text, in which "NA" and the like are missing
    guess: str | None = None  # what whole numbers were taken for, if they may be the other


def look_like_labels(distinct: np.ndarray, rows: int) -> bool:
    """Whether distinct whole numbers may be the numbers of classes."""
    low, count = distinct.min(), len(distinct)
    return bool(low in (0, 1) and LABEL_FILL * (distinct.max() - low + 1) <= count <= rows / 2)


def parse_text(
    features: Source, argument: str, wants: np.ndarray, remedy: str, missing_value: Any = None
) -> Source:
    """`wants` has a Want for each column, and `remedy` says how a user asks for levels."""
    reader = _Reader(features, argument, wants, remedy, missing_value, defaultdict(list))
    parts = tuple(new for part in features.parts for new in reader.parts(part))
    for guess, positions in reader.guessed.items():
        names = some([features.name_of(at) for at in sorted(positions)])
        where = argument if features.shape[1] == 1 else f"these columns of {argument}: {names}"
        other = f"codes, {remedy}" if guess == "numbers" else "measurements, convert it to numbers"
        warn(
            f"Whole numbers stored as text were read as {guess} in {where}. If a column holds "
            f"{other}."
        )
    return replace(features, parts=parts)


@dataclass(frozen=True)
class _Reader:
    features: Source
    argument: str
    wants: np.ndarray
    remedy: str
    missing_value: Any
    guessed: dict[str, list[int]]

    def parts(self, part: Part) -> Iterator[Part]:
        labels, positions = part.labels, part.positions()
        if labels is None or not part.is_text or not any(map(_has_digit, labels)):
            yield part
            return
        gaps = np.fromiter(map(is_gap, labels), bool, len(labels))
        gaps |= spells(labels, self.missing_value)
        wants = self.wants[positions]
        if len(labels) <= MAX_WHOLE_LEVELS and not gaps.any() and wants.max() < Want.NUMBERS:
            yield part
            return

        changed: dict[Any, list[tuple[np.ndarray, np.ndarray, np.ndarray]]] = defaultdict(list)
        drops_gaps = np.zeros(part.width, bool)
        for members, used in _alike(part, wants):
            marks, used = int(gaps[used].sum()), used[~gaps[used]]
            verdict = self._judge(labels[used], marks, positions[members[0]])
            drops_gaps[members] = verdict.drops_gaps and marks
            if verdict.values is not None:
                changed[verdict.dates].append((members, used, verdict.values))
            if verdict.guess is not None:
                self.guessed[verdict.guess] += positions[members].tolist()

        stays = np.ones(part.width, bool)
        for dates, found in changed.items():
            members, values = _look_up(part, found)
            stays[members] = False
            yield _holding(Part(values, dates=dates), positions[members], self.features)
        if stays.any():
            codes = part.data if stays.all() else part.data[:, stays]
            if drops_gaps.any():
                dropped = np.append(gaps, True)[codes] & drops_gaps[stays]
                codes = np.where(dropped, MISSING_CODE, codes)
            yield _holding(replace(part, data=codes), positions[stays], self.features)

    def _judge(self, strings: np.ndarray, marks: int, position: int) -> _Verdict:
        """A column that holds `strings`, and `marks` others that may stand for gaps."""
        want = Want(self.wants[position])
        if want == Want.AS_WRITTEN or (marks > 1 and not len(strings)):
            return _Verdict()
        if not len(strings):
            return _Verdict(np.empty(0)) if want == Want.NUMBERS else _Verdict(drops_gaps=True)
        stays = want == Want.LEVELS or (want < Want.NUMBERS and len(strings) <= MAX_WHOLE_LEVELS)
        if (stays and not marks) or (spelled := read_spelled(strings)) is None:
            return _Verdict()
        values, dates, doubt = spelled
        if stays or (dates is not None and want == Want.TERM):
            return _Verdict(drops_gaps=doubt is None)
        if dates is None and want < Want.NUMBERS:
            if verdict := _judge_whole(strings, values, marks, want, self.features.shape[0]):
                return verdict
            if doubt is None and (padded := next(filter(_is_padded, strings), None)):
                doubt = f"{padded!r} has a leading zero, as a code may. Convert it to numbers"
        if doubt is not None:
            raise ValueError(
                f"{self.features.describe(position, self.argument)} holds "
                f"{'numbers' if dates is None else 'dates or times'} stored as text, but {doubt}."
                + f" If each string is a level of its own, {self.remedy}."
                * int(want < Want.NUMBERS)
            )
        return _Verdict(values, dates)


def _judge_whole(
    strings: np.ndarray, values: np.ndarray, marks: int, want: Want, rows: int
) -> _Verdict | None:
    """Many whole numbers may be codes or measurements. None if nothing suggests codes."""
    known = ~np.isnan(values)
    digits, clean = strings[known], bool(known.all())
    if not (len(digits) and all(text.removesuffix(".0").isdigit() for text in digits)):
        return None
    bare, widths = all(map(str.isdigit, digits)), set(map(len, digits))
    repeated, is_term = len(strings) <= rows / 2, want == Want.TERM
    if bare and (max(widths) > EXACT_DIGITS or any(map(_is_padded, digits))):
        return _Verdict(drops_gaps=clean)
    if bare and repeated and len(widths) == 1 and max(widths) >= CODE_DIGITS:
        return _Verdict(drops_gaps=clean, guess=None if is_term else "levels")
    # A mark such as "?" explains why numbers were left as text. Without one, it may be meant.
    explained = clean and marks > 0
    if look_like_labels(values[known], rows) and (is_term or not explained):
        return _Verdict(drops_gaps=clean, guess="levels" if want == Want.FEATURE else None)
    if explained or not clean:
        return None
    if is_term:
        return _Verdict() if repeated else _Verdict(values)
    return _Verdict(values, guess="numbers" if bare else None)


def _alike(part: Part, wants: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Columns that hold the same labels and are wanted alike, and those labels' codes."""
    assert part.labels is not None
    count, (rows, width) = len(part.labels), part.data.shape
    if count > 59 or width == 1:
        for at, codes in enumerate(part.data.T):
            codes = codes[codes != MISSING_CODE]
            used = np.unique(codes) if count > rows else np.flatnonzero(np.bincount(codes))
            yield np.array([at]), used
        return
    bits, step = np.append(8 << np.arange(count), 0), max(PIECE_CELLS // rows, 1)
    keys = wants.astype(np.int64)
    for start in range(0, width, step):
        run = slice(start, start + step)
        keys[run] |= np.bitwise_or.reduce(bits[part.data[:, run]], axis=0)
    order = np.argsort(keys, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        yield members, np.flatnonzero(keys[members[0]] & bits)


def _look_up(
    part: Part, found: list[tuple[np.ndarray, np.ndarray, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """The columns in `found`, rising, and their values."""
    assert part.labels is not None
    columns = np.sort(np.concatenate([members for members, _, _ in found]))
    cells = np.empty((part.data.shape[0], len(columns)), order="F")
    table = np.full(len(part.labels) + 1, np.nan)
    for members, used, values in found:
        table[used] = values  # "1,500" may mean one thing here and another in the next column
        cells[:, np.searchsorted(columns, members)] = table[part.data[:, members]]
        table[used] = np.nan
    return columns, cells


def _holding(part: Part, positions: np.ndarray, features: Source) -> Part:
    return replace(part, columns=None if len(positions) == features.shape[1] else positions)
