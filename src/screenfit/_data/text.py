"""The one rule for a column of text, which looks at that column alone.

1. Text that spells numbers, dates, durations or true and false is read as those values. Where the
   notation is unclear it is refused, unless it has so few distinct strings that they make levels.
2. Bare whole numbers may also be codes, so the column's `Role` decides what they are.
3. Anything else is words, and each distinct string is a level.

Marks such as "NA" are missing values throughout. A categorical column is never changed.
The patterns here only recognise a kind of text, and NumPy and pandas do the parsing.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from .cells import (
    MARKS,
    MARKS_AMONG_WORDS,
    join_parts,
    sharing_labels,
    values_part,
    with_missing,
    without_codes,
)
from .checks import some, warn
from .levels import MAX_WHOLE_LEVELS
from .source import MISSING_CODE, Part, Source

MOST_WARNINGS = 5  # for one argument

_WHOLE = re.compile(r"\d+")
_CODE = re.compile(r"0\d.*|\d{16,}")  # a number would lose its leading zero or its last digits
_NAME = re.compile(r"[^\W\d][\w ]*|\d+\+")
_GENOTYPE = re.compile(r"((\w)[/|]?\2)+")  # in which case tells the alleles apart, as in Aa
_has_digit = re.compile(r"\d").search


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


class Role(IntEnum):
    """What a column of text is for."""

    DECLARED = 0  # the caller asked for a level for each string, so only blanks are missing
    LABELS = 1  # names of groups, such as strata, which are never converted
    TERM = 2  # of a model, where whole numbers that repeat ask for dummies, as in R
    RESPONSE = 3  # where a few whole numbers keep their spelling, as the names of classes
    FEATURE = 4
    NUMBERS = 5  # as for weights, where even "007" is a number


class _Verdict(NamedTuple):
    """What becomes of the distinct strings of a column."""

    missing: np.ndarray  # which of them mark a missing value
    values: np.ndarray | None = None  # of the others, unless they stay levels
    note: str | None = None  # a warning's text, which follows the column's name
    notation: str = ""


def parse_text(
    source: Source,
    argument: str,
    roles: Role | np.ndarray,
    remedy: str,
    known: Mapping[int, str] | None = None,
) -> Source:
    """Apply the rule to each column of text. `remedy` says how a user keeps every string.

    `known` holds the `notations` of an earlier reading of the same columns.
    """
    if not any(part.is_text for part in source.parts):
        return source
    roles, noted = np.broadcast_to(roles, source.shape[1]), defaultdict(list)
    notations: dict[int, str] = {}
    parts, converted = [part for part in source.parts if not part.is_text], []
    for part in (one for text in source.parts if text.is_text for one in sharing_labels(text)):
        labels = part.labels[0]
        if _are_plain_words(labels):
            converted.append(part)
            continue
        for role, notation, used, members in _columns_alike(part, roles, known or {}):
            columns = part.positions()[members]
            try:
                verdict = _judge(labels[used], role, source.shape[0], notation)
            except UnclearText as cause:
                levels = f" If each string is a level of its own, {remedy}."
                raise ValueError(
                    f"{source.legend.describe(columns[0], argument)} holds numbers or dates "
                    f"stored as text, but {cause}.{levels * (role != Role.NUMBERS)}"
                ) from None
            if verdict.note:
                noted[verdict.note].extend(columns.tolist())
            if verdict.values is not None:
                notations |= dict.fromkeys(columns.tolist(), verdict.notation)
            converted.append(
                _converted(replace(part.take(members), columns=columns), used, verdict)
            )
    for note, columns in list(noted.items())[:MOST_WARNINGS]:
        others = some([source.legend.cite(at) for at in sorted(columns)[1:]])
        warn(
            f"{source.legend.describe(min(columns), argument)} {note} To keep each string as a "
            f"level, {remedy}." + f" The same goes for {others}." * bool(others)
        )
    return replace(source.with_parts(parts + join_parts(converted)), notations=notations)


def _judge(strings: np.ndarray, role: Role, rows: int, known: str) -> _Verdict:
    """The rule, for the distinct strings of one column."""
    if role == Role.DECLARED:
        return _Verdict(strings == "")
    missing = np.fromiter(map(MARKS.__contains__, strings), bool, len(strings))
    rest = strings[~missing]
    if role == Role.NUMBERS and not len(rest):
        return _Verdict(missing, np.empty(0))
    if not len(rest) or (role == Role.LABELS and not missing.any()):
        return _judge_words(strings)
    is_few = len(rest) <= MAX_WHOLE_LEVELS
    try:
        # A few strings such as "1:20" and "7 days" are more often the names of conditions.
        spelled = read_spelled(rest, role == Role.NUMBERS or not is_few, known)
    except UnclearText as cause:
        # Whole numbers may stand beside names, as chromosomes 1 to 22 do beside X and Y.
        are_names = (matches(_WHOLE, rest) | matches(_NAME, rest)).all()
        if role == Role.LABELS or (is_few and are_names):
            return _judge_words(strings)
        can_be_levels = is_few or (are_names and len(rest) <= rows / 2)
        if len(rest) > 2 and (role == Role.NUMBERS or not can_be_levels):
            raise
        return _Verdict(missing, None, f"was read as levels, because {cause}.")
    if spelled is None:
        return _judge_words(strings)
    if role == Role.LABELS:
        return _Verdict(missing)
    verdict = _Verdict(missing, spelled[0], None, spelled[1])
    is_settled = role == Role.NUMBERS or spelled[0].dtype.kind != "f"
    return verdict if is_settled else _judge_numbers(rest, verdict, role, rows)


def _judge_numbers(strings: np.ndarray, numbers: _Verdict, role: Role, rows: int) -> _Verdict:
    """Choose between the verdict `numbers` and levels, for strings that may be codes."""
    levels, are_whole = numbers._replace(values=None), matches(_WHOLE, strings).all()
    if matches(_CODE, strings).any():
        note = "was read as levels, because of its leading zeros. Convert measurements to numbers."
        return levels._replace(note=None if are_whole else note)
    # A mark explains why a file's reader left numbers as text. Without one, it may be meant.
    if numbers.missing.any() or not are_whole:
        return numbers
    if len(strings) <= MAX_WHOLE_LEVELS:
        return numbers if role == Role.FEATURE else levels
    widths = set(map(len, strings))
    are_postcodes = len(widths) == 1 and min(widths) >= 5
    are_numbered = max(map(int, strings)) <= len(strings)  # from 0 or 1, as classes are
    if len(strings) > rows / 2 or not (role == Role.TERM or are_postcodes or are_numbered):
        return numbers._replace(
            note="has whole numbers stored as text, which were read as numbers."
        )
    note = "has whole numbers stored as text, which were read as levels. Convert measurements."
    return levels._replace(note=None if role == Role.RESPONSE else note)


def _judge_words(strings: np.ndarray) -> _Verdict:
    missing = np.fromiter(map(MARKS_AMONG_WORDS.__contains__, strings), bool, len(strings))
    notes = []
    if len(marks := strings[missing & (strings != "")]):
        notes.append(f"holds {some(marks)}, which was read as a missing value.")
    if twins := _twins(strings[~missing]):
        notes.append(
            f"holds both {twins[0]!r} and {twins[1]!r}, which were read as different levels. If "
            "they mean the same, spell them alike."
        )
    return _Verdict(missing, None, " It also ".join(notes) or None)


def _twins(strings: np.ndarray) -> tuple[str, str] | None:
    """Two words that differ only in case, in the width of their letters or by a final stop."""
    seen: dict[str, str] = {}
    for text in strings:
        plain = normalize("NFKC", text).casefold().removesuffix(".")
        if seen.setdefault(plain, text) is not text and not _GENOTYPE.fullmatch(plain):
            return seen[plain], text
    return None


def _are_plain_words(labels: np.ndarray) -> bool:
    """Whether the rule leaves any column of these strings alone, so that none needs a look."""
    if any(map(_has_digit, labels)) or not MARKS.isdisjoint(labels) or _twins(labels):
        return False
    return not any(label.lower() in ("true", "false") for label in labels)


def _columns_alike(
    part: Part, roles: np.ndarray, known: Mapping[int, str]
) -> Iterator[tuple[Role, str, np.ndarray, np.ndarray]]:
    """Each role, known notation and rising set of codes that occurs, with the part's columns."""
    import pandas as pd

    groups = defaultdict(list)
    for at, position in enumerate(part.positions().tolist()):
        used = np.sort(pd.unique(part.data[:, at])).tobytes()
        groups[roles[position], known.get(position, ""), used].append(at)
    for (role, notation, used), members in groups.items():
        codes = np.frombuffer(used, part.data.dtype)
        yield Role(role), notation, codes[codes != MISSING_CODE], np.array(members)


def _converted(part: Any, used: np.ndarray, verdict: _Verdict) -> Part:
    """What columns that share their labels become, given the verdict on the codes that they use."""
    place = np.zeros(len(part.labels[0]) + 1, np.int32)  # 0 is missing, as for MISSING_CODE
    place[used[~verdict.missing]] = np.arange(np.count_nonzero(~verdict.missing)) + 1
    if (values := verdict.values) is None:
        return without_codes(part, place == 0) if verdict.missing.any() else part
    # Genotypes and other small whole numbers take one byte each.
    if values.dtype.kind == "f" and (np.abs(values) < 100).all() and not (values % 1).any():
        values = values.astype(np.int8)
    places = place[part.data]
    return values_part(with_missing(np.insert(values, 0, 0)[places], places == 0), part.columns)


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
