"""The rule that says which text columns hold measurements, and converts those.

A column of at most 10 distinct strings is levels, and so is a categorical. Beyond that, text that
spells numbers or dates is read as them, unless it looks like codes.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from .cells import PIECE_CELLS
from .checks import some, warn
from .levels import MAX_WHOLE_LEVELS
from .parts import MISSING_CODE, Features, Part
from .spelling import is_gap, read_spelled, spells

LABEL_FILL = 0.9
CODE_DIGITS = 5  # as in a postcode
EXACT_DIGITS = 15
_has_digit = re.compile(r"\d").search
_is_padded = re.compile(r"0\d").match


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
    features: Features, argument: str, wants: np.ndarray, remedy: str, missing_value: Any = None
) -> Features:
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
    features: Features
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


def _holding(part: Part, positions: np.ndarray, features: Features) -> Part:
    return replace(part, columns=None if len(positions) == features.shape[1] else positions)
