"""The one reading of y: each response holds numbers, two classes or several classes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._backend import Array, namespace, to_host
from .checks import as_text, check_flag, some, warn
from .containers import count_axes, is_bed, read_features, settle
from .frames import is_pandas
from .levels import MAX_WHOLE_LEVELS, OrderedColumns, dense_codes, read_levels
from .source import MISSING_CODE, Part, Source, Vector, in_days, one_column
from .stores import ALL
from .text import Role, parse_text
from .variables import warn_of_codes

FIRST_ROWS = 100  # which show that most responses have more than two values
LABEL_FILL = 0.9  # the share of the numbers up to the largest label that must be in use
MOST_PLAIN_LABELS = 25  # more labels of about equal counts could as well be an even score
THIN_TAIL_ROWS = 3
# The usual words for the class that the other is compared with, in lower case.
REFERENCE_WORDS = frozenset(
    {"control", "controls", "ctrl", "ctl", "unaffected", "healthy", "normal", "wt", "wildtype"}
    | {"wild type", "wild-type", "placebo", "untreated", "unexposed", "uninfected", "non-case"}
)


@dataclass(frozen=True)
class Outcomes:
    """One or many responses. `shape` is (rows, responses), also where y was a vector.

    A response with exactly two distinct values has two classes, whatever its type. With more,
    text and categories are classes, and numbers are numbers unless they were declared classes.
    """

    source: Source
    is_vector: bool  # whether y had one axis, so that results need no axis of responses
    declared: bool | None  # the caller's `categorical_y`
    numeric: bool  # whether three or more ordered categories count 0, 1, 2

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape

    @property
    def index(self) -> Any:
        return self.source.index

    def vector(self) -> Vector:
        """The only response. Several are refused."""
        return one_column(self.source, "y")

    def groups(self, column: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Each row's class (MISSING_CODE if it has none) and the classes' labels, on the host."""
        return self.source.column(column).groups()

    @cached_property
    def n_classes(self) -> np.ndarray:
        """For each response, its number of classes, or 0 if it holds numbers or is constant."""
        counts, home = np.zeros(self.shape[1], np.int64), self.source.home
        for part in self.source.parts:
            columns = part.positions()
            if part.labels is not None or self.declared:
                found = np.array([len(self.groups(at)[1]) for at in columns])
                is_scale = self.numeric and part.is_ordered and not self.declared
                counts[columns] = np.where((found < 2) | ((found > 2) & is_scale), 0, found)
            elif self.declared is None:
                with home.activate():
                    first = part.read_floats(ALL, home, slice(0, min(FIRST_ROWS, self.shape[0])))
                    few = np.flatnonzero(_count_up_to_three(first) < 3)
                    if len(few):
                        cells = part.read_floats(few, home)
                        counts[columns[few]] = 2 * (_count_up_to_three(cells) == 2)
        return counts

    @cached_property
    def values(self) -> Array:
        """The responses as numbers where y lives, with NaN for missing. Do not write to them.

        Numbers keep their values (and their dtype, if all share one), and dates count in days.
        Classes of text or categories count 0, 1, 2 in the order of their labels.
        """
        source = in_days(self.source)
        first = source.parts[0]
        with source.home.activate():
            if len(source.parts) == 1 and first.labels is None and first.missing_value is None:
                return first.read(ALL, source.home)
            values = source.read_floats(np.arange(self.shape[1]), source.home)
        for part in source.parts:  # only host data have labels
            for at in part.positions() if part.labels is not None else ():
                if self.n_classes[at]:
                    codes = self.groups(at)[0]
                    values[:, at] = np.where(codes == MISSING_CODE, np.nan, codes)
        return values

    def warn_of_plink_codes(self, X: Any) -> None:
        """PLINK writes 1 for a control, 2 for a case and 0 for a status that is not known."""
        if is_bed(X) and self.shape[1] == 1 and self.groups()[1].tolist() == [0, 1, 2]:
            warn(
                "y holds 0, 1 and 2, which were read as numbers. If they are PLINK's codes for "
                "missing, control and case, replace 0 with NaN."
            )

    def refuse_several_classes(self, remedy: str = "Use screen(X, y)") -> None:
        """For a model that needs numbers or two classes. `remedy` says what takes more."""
        if len(several := np.flatnonzero(self.n_classes > 2)):
            labels = self.groups(several[0])[1]
            raise ValueError(
                f"{self.source.legend.describe(several[0], 'y')} has the classes {some(labels)}, "
                f"but must be numeric or have two classes. {remedy}, or test one class against the "
                f"rest, as in y == {some(labels[-1:])} on the rows where y is known."
            )


def read_outcomes(y: Any, categorical_y: bool | None = None, numeric: bool = False) -> Outcomes:
    """Read y, of shape (n,) or (n, m). `numeric` is for a model that uses its values."""
    role = Role.NUMBERS if numeric else Role.RESPONSE
    if categorical_y is not None:
        categorical_y = check_flag("categorical_y", categorical_y)
        role = Role.DECLARED if categorical_y else Role.NUMBERS
    remedy = "make y a categorical" if numeric else "pass categorical_y=True"
    source = parse_text(read_features(y := settle(y, "y"), "y"), "y", role, remedy)
    if is_pandas(y) and not np.any(y.count()):
        raise ValueError(
            "y is missing in every row, so it has no values to test. If it came from reindex or "
            "merge, no ID matched: check that the IDs on both sides are text, as with dtype=str."
        )
    source = source.with_parts(map(reference_first, source.parts))
    if not categorical_y:
        warn_of_codes(source, "y")
    return Outcomes(source, count_axes(y) == 1, categorical_y, role == Role.NUMBERS)


def reference_first(part: Part) -> Part:
    """Of two classes, one such as "control" comes first and counts as 0, however they sort."""
    if part.labels is None or part.is_ordered:
        return part
    codes, labels = part.data, part.labels.copy()
    for at, own in enumerate(part.labels):
        if REFERENCE_WORDS.isdisjoint(words := [str(label).lower() for label in own]):
            continue
        used = np.flatnonzero(np.bincount(codes[:, at] + 1)[1:])
        if [words[code] in REFERENCE_WORDS for code in used] == [False, True]:
            codes, labels[at] = codes.copy("K") if codes is part.data else codes, own[::-1]
            codes[:, at] = np.where(codes[:, at] < 0, MISSING_CODE, len(own) - 1 - codes[:, at])
    return replace(part, data=codes, labels=labels)


def _count_up_to_three(cells: Array) -> np.ndarray:
    """How many distinct values each column has, where 3 stands for more, and 1 for none."""
    xp, present = namespace(cells), cells == cells
    low = xp.min(xp.where(present, cells, xp.inf), axis=0)
    high = xp.max(xp.where(present, cells, -xp.inf), axis=0)
    between = xp.any((cells > low) & (cells < high), axis=0)
    return to_host(1 + xp.astype(low < high, xp.int8) + xp.astype(between, xp.int8))


@dataclass(frozen=True)
class Response:
    """Each row's class on the host (MISSING_CODE if it has none), and the classes' labels."""

    codes: np.ndarray
    labels: np.ndarray
    binned: bool

    def describe(self) -> str:
        if self.binned:
            return f"y was cut into {len(self.labels)} intervals"
        return f"y was read as {len(self.labels):,} classes ({some(self.labels, 4)})"


def read_response(y: Vector, bins: int, categorical: bool | None) -> Response:
    codes, labels = y.groups()
    numeric = y.part.labels is None and not y.part.is_boolean
    if categorical is False and not numeric:
        raise ValueError(
            f"categorical_y=False asks to cut y into intervals, but y holds {some(labels)}. "
            "Leave categorical_y out, or convert y to numbers."
        )
    if numeric and categorical is None:
        categorical = y.part.dates is None and _are_classes(codes, labels, True)
    if numeric and not categorical and len(labels) > 1:
        return _cut(codes, labels, bins)
    return Response(codes, labels, False)


def are_many_labels(y: Vector) -> bool:
    """Whether y holds numbers that only label classes, and too many to be a count or a rating."""
    codes, distinct = y.groups()
    is_number = y.part.labels is None and y.part.dates is None
    return is_number and len(distinct) > MAX_WHOLE_LEVELS and _are_classes(codes, distinct, False)


def _are_classes(codes: np.ndarray, distinct: np.ndarray, in_doubt: bool) -> bool:
    """A few whole numbers are classes. So are more from 0 or 1 up, unless they look measured.

    The counts of a measurement's values change smoothly from each value to the next, and those of
    labels do not. Where that cannot tell them apart, the answer is `in_doubt`, with a warning.
    """
    distinct, count = distinct.astype(float), len(distinct)
    if not np.all(np.isfinite(distinct) & (np.floor(distinct) == distinct)):
        return False
    if count <= MAX_WHOLE_LEVELS:
        return True
    sizes = np.bincount(codes[codes != MISSING_CODE])
    is_filled = distinct[0] in (0, 1) and count >= LABEL_FILL * (distinct[-1] - distinct[0] + 1)
    if not is_filled or 2 * count > sizes.sum():
        return False
    roots = np.sqrt(sizes)  # whose variance is 1/4 by chance alone
    # This is von Neumann's ratio, which is near 1 if the sizes are in no order.
    roughness = np.mean(np.diff(roots) ** 2) / max(2 * roots.var(), 1e-9)
    is_smooth = roots.var() > 0.1 and roughness < max(0.25, 1 - 3 / np.sqrt(count))
    has_thin_tail = sizes[-3:].min() <= THIN_TAIL_ROWS
    is_smooth |= has_thin_tail and sizes[-count // 3 :].mean() < sizes.mean() / 2  # on few rows
    if is_smooth and sizes.max() > 1.5 * max(sizes[0], sizes[-1]):  # a bell
        return False
    if not (is_smooth or (count > MOST_PLAIN_LABELS and 0.1 < roots.var() < 0.5)):
        return True
    read, other = ("classes", "a measurement") if in_doubt else ("a measurement", "labels")
    remedy = "pass categorical_y=False" if in_doubt else "test one class against the rest"
    warn(
        f"y holds the whole numbers {distinct[0]:.0f} to {distinct[-1]:.0f}, and was read as "
        f"{read}. If they are {other}, {remedy}."
    )
    return in_doubt


def _cut(ranks: np.ndarray, distinct: np.ndarray, bins: int) -> Response:
    # Cuts depend only on order, so the ranks stand in for numbers and dates alike.
    column = np.where(ranks == MISSING_CODE, np.nan, ranks)[:, None]
    levels = read_levels(OrderedColumns.of_dense(column), bins, np.array([False]), False)
    low, high = (distinct[edge[:, 0].astype(int)] for edge in (levels.lowest, levels.highest))
    return Response(dense_codes(column, levels)[:, 0], interval_labels(low, high), True)


def interval_labels(lowest: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """Text such as "[18, 35]", with as many digits as it takes to tell the intervals apart."""
    count, edges = len(lowest), np.concatenate([lowest, highest])
    for form in ("{:.4g}", "{:.8g}", "{:.17g}"):
        text = [*map(form.format, edges.tolist())] if edges.dtype.kind == "f" else as_text(edges)
        labels = [*map("[{}, {}]".format, text[:count], text[count:])]
        if len(set(labels)) == len(labels):
            break
    return np.array(labels, dtype=object)
