"""The one rule for a column of text, which looks at that column alone.

1. Text that spells numbers, dates, durations or true and false is read as those values. Where the
   notation is unclear it is refused, unless it has so few distinct strings that they make levels.
2. Bare whole numbers may also be codes, so the column's `Role` decides what they are.
3. Anything else is words, and each distinct string is a level.

Marks such as "NA" are missing values throughout. A categorical column is never changed.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from .cells import coded_part, join_parts, sharing_labels, values_part, with_missing
from .checks import some, warn
from .levels import MAX_WHOLE_LEVELS
from .notation import MARKS, MARKS_AMONG_WORDS, UnclearText, matches, read_spelled
from .source import MISSING_CODE, Part, Source

MOST_WARNINGS = 5  # for one argument

_WHOLE = re.compile(r"\d+")
_CODE = re.compile(r"0\d.*|\d{16,}")  # a number would lose its leading zero or its last digits
_NAME = re.compile(r"[^\W\d][\w ]*|\d+\+")
_GENOTYPE = re.compile(r"((\w)[/|]?\2)+")  # in which case tells the alleles apart, as in Aa
_has_digit = re.compile(r"\d").search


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
    roles, notations, noted = np.broadcast_to(roles, source.shape[1]), {}, defaultdict(list)

    def parsed(part: Part) -> Iterator[Part]:
        every_position = part.positions()
        for labels, columns in sharing_labels(part):
            shared = replace(part.take(columns), columns=every_position[columns])
            if _are_plain_words(labels):
                yield shared
                continue
            for (role, notation, used), members in _columns_alike(shared, roles, known or {}):
                positions, strings = shared.positions()[members], labels[used]
                try:
                    verdict = _judge(strings, role, source.shape[0], notation)
                except UnclearText as cause:
                    raise ValueError(
                        f"{source.describe(positions[0], argument)} holds numbers or dates stored "
                        f"as text, but {cause}."
                        + f" If each string is a level of its own, {remedy}."
                        * (role != Role.NUMBERS)
                    ) from None
                if verdict.note:
                    noted[verdict.note].extend(positions.tolist())
                if verdict.values is not None:
                    notations.update(dict.fromkeys(positions.tolist(), verdict.notation))
                yield _converted(shared.data[:, members], used, labels, verdict, positions)

    parts = [
        one
        for part in source.parts
        for one in (join_parts(parsed(part)) if part.is_text else [part])
    ]
    for note, columns in list(noted.items())[:MOST_WARNINGS]:
        others = some([source.name_of(at) for at in sorted(columns)[1:]])
        warn(
            f"{source.describe(min(columns), argument)} {note} To keep each string as a level, "
            f"{remedy}." + f" The same goes for {others}." * bool(others)
        )
    return replace(source.with_parts(parts), notations=notations)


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
) -> Iterator[tuple[tuple[Role, str, np.ndarray], list[int]]]:
    """Each role, known notation and rising set of codes that occurs, with the part's columns."""
    import pandas as pd

    groups = defaultdict(list)
    for at, position in enumerate(part.positions().tolist()):
        used = np.sort(pd.unique(part.data[:, at])).tobytes()
        groups[roles[position], known.get(position, ""), used].append(at)
    for (role, notation, used), members in groups.items():
        codes = np.frombuffer(used, part.data.dtype)
        yield (Role(role), notation, codes[codes != MISSING_CODE]), members


def _converted(
    codes: np.ndarray, used: np.ndarray, labels: np.ndarray, verdict: _Verdict, columns: np.ndarray
) -> Part:
    """What some columns become, given the verdict on the codes that they use."""
    missing, values = verdict.missing, verdict.values
    if values is None:
        if missing.any():
            codes = np.where(np.isin(codes, used[missing]), MISSING_CODE, codes)
        return coded_part(codes.T, labels, columns, is_text=True)
    # Genotypes and other small whole numbers take one byte each.
    if values.dtype.kind == "f" and (np.abs(values) < 100).all() and not (values % 1).any():
        values = values.astype(np.int8)
    place = np.zeros(len(labels) + 1, np.int32)  # the last entry takes MISSING_CODE
    place[used[~missing]] = np.arange(1, len(values) + 1)
    places = place[codes]
    return values_part(with_missing(np.insert(values, 0, 0)[places], places == 0), columns)
