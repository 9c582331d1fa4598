"""Reads X, a model's terms, labels and named columns, and points out what may be a mistake."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from difflib import get_close_matches
from itertools import chain
from typing import Any

import numpy as np

from .._backend import to_host
from .cells import is_past_floats
from .checks import check_indexes, some, warn
from .containers import mark_missing, read_features, with_names
from .frames import as_frame, column_names, is_pandas, row_labels
from .source import MISSING_CODE, Part, Source, Vector, one_column
from .stores import dense
from .text import Role, parse_text

DECLARE = "make the column a categorical"  # the way to keep every string as a level
LEVELS = "levels"  # among the notations of a model's terms, a column that did not hold numbers

# What pandas, Polars and Arrow call the column of row numbers that pandas writes to a file.
INDEX_NAMES = ("Unnamed: 0", "", "__index_level_0__")
# What PLINK, its readers and survey files write for a missing number.
MISSING_CODES = (-9, -99, -127, -128, -999, -9999, 99, 999, 9999)
SEARCHED_CELLS = 1 << 17  # the search for those looks at the first rows and columns alone
SEARCHED_COLUMNS = 256


def read_predictors(
    X: Any,
    missing_value: Any = None,
    names: Any = None,
    categorical: Any = None,
    numeric: bool = False,
    notations: Mapping[int, str] | None = None,
) -> Source:
    """The X of a screen or scan. With `numeric` all columns are numbers, or else it is refused.

    Two levels then count as 0 and 1, and more ordered categories as 0, 1, 2 and so on.
    `notations` lists the columns whose text was read as numbers in a fit, which new rows repeat.
    """
    features = with_names(read_features(X, "X", missing_value, lazily=True), names)
    _check_exact(features)
    _warn_of_index(features)
    if any(part.is_text for part in features.parts):
        roles = np.full(features.shape[1], Role.NUMBERS if numeric else Role.FEATURE)
        if isinstance(categorical, bool | np.bool_):
            roles[:] = Role.DECLARED if categorical else Role.NUMBERS
        elif categorical is not None:
            roles[features.legend.find("categorical", categorical)] = Role.DECLARED
        roles[list(notations or ())] = Role.NUMBERS
        remedy = DECLARE if numeric else "list the column in categorical="
        features = mark_missing(parse_text(features, "X", roles, remedy, notations), missing_value)
    if missing_value is None:
        warn_of_codes(features, "X", "pass missing_value={}")
    return levels_as_numbers(features) if numeric else features


def levels_as_numbers(features: Source) -> Source:
    """Two levels as 0 and 1, and more ordered categories as 0, 1, 2. Other levels are refused."""
    return features.with_parts(_levels_as_numbers(part, features) for part in features.parts)


def parse_terms(features: Source, argument: str, known: Mapping[int, str] | None = None) -> Source:
    """Covariates or a design, in which the text that is left will become dummies.

    To repeat an earlier design, `known` holds its `notations`.
    """
    if known is not None:
        roles = np.full(features.shape[1], Role.NUMBERS)
        roles[[at for at, notation in known.items() if notation == LEVELS]] = Role.LABELS
        return parse_text(features, argument, roles, DECLARE, known)
    features = parse_text(features, argument, Role.TERM, DECLARE)
    warn_of_codes(features, argument)
    coded = (part.positions().tolist() for part in features.parts if part.labels is not None)
    return replace(
        features, notations=dict.fromkeys(chain(*coded), LEVELS) | {**features.notations}
    )


def read_vector(data: Any, argument: str) -> Vector:
    """Read a list, array, series or single column. Text stays labels, as for strata."""
    one_column(features := read_features(data, argument), argument)
    return parse_text(features, argument, Role.LABELS, DECLARE).column(0)


def read_numbers(data: Any, argument: str) -> Source:
    """Read what must hold numbers, booleans, dates or text that spells them, such as weights."""
    features = parse_text(read_features(data, argument), argument, Role.NUMBERS, DECLARE)
    for part in features.parts:
        if part.labels is not None:
            _, levels = features.column(part.positions()[0]).groups()
            raise TypeError(
                f"{features.legend.describe(part.positions()[0], argument)} must hold numbers or "
                f"booleans, but it holds text or categories such as {some(levels)}. Convert it, "
                "keeping missing values as NaN. For two classes, map them to 0 and 1."
            )
    warn_of_codes(features, argument)
    return features


def _levels_as_numbers(part: Part, features: Source) -> Part:
    if part.labels is None:
        return part
    codes, high = part.data, part.data.max(axis=0)
    # Without its sign, MISSING_CODE is the largest code.
    low = codes.view(f"u{codes.itemsize}").min(axis=0).view(codes.dtype)
    has_more = ((codes > low) & (codes < high)).any(axis=0)
    if has_more.any() and not part.is_ordered:
        raise ValueError(
            f"Column {features.legend.cite(part.positions()[has_more.argmax()])!r} of X is text or "
            "categorical with more than two levels, which have no slope. Use screen(X, y) with "
            "method='lr', or if the levels have an order, make the column an ordered categorical."
        )
    values = np.where(has_more, codes - low, codes > low) if has_more.any() else codes > low
    values = values.astype(codes.dtype if has_more.any() else np.int8)
    np.copyto(values, MISSING_CODE, where=codes == MISSING_CODE)
    return Part(values, part.columns, missing_value=MISSING_CODE)


def warn_of_codes(features: Source, argument: str, remedy: str = "replace {} with NaN") -> None:
    """Point out a value such as -9 that lies far from all others in its column."""
    for part in features.parts:
        for column, code in _missing_codes(part):
            subject = argument if part.is_sparse else features.legend.describe(column, argument)
            warn(
                f"{subject} holds {code}, far from its other values, and it was read as a number. "
                f"If it marks a missing value, {remedy.format(code)}."
            )
            return


def _missing_codes(part: Part) -> Iterator[tuple[int, int]]:
    """Columns that seem to hold one of MISSING_CODES, and that code."""
    if part.dates or part.missing_value is not None or part.is_stored:
        return
    if part.is_sparse:  # its entries and a zero, as one column
        cells = np.append(to_host(part.data.data[:SEARCHED_CELLS]), 0)[:, None]
    else:
        width = min(part.width, SEARCHED_COLUMNS)
        rows = min(part.data.shape[0], SEARCHED_CELLS // width)
        cells = dense(part.data[:rows, :width])
    low, high = float(np.fmin.reduce(cells, axis=None)), float(np.fmax.reduce(cells, axis=None))
    for code in (code for code in MISSING_CODES if low <= code <= high):
        found = cells == code
        for column in np.flatnonzero(found.any(axis=0)) if found.any() else ():
            others = cells[~found[:, column], column].astype(float)
            least, most = (end.reduce(others, initial=np.nan) for end in (np.fmin, np.fmax))
            # Skewed data have lone large values, so a positive code must lie farther out.
            is_far = least > code / 2 if code < 0 else least < most < code / 4
            if is_far and (found[:, column].sum() > 1 or least >= 0 > code):
                yield part.positions()[column], code


def _check_exact(features: Source) -> None:
    """Whole numbers with missing values are counted as floats, which must keep them apart."""
    for part in features.parts:
        cells = part.data
        if not (
            np.ma.isMaskedArray(cells) and cells.dtype.kind in "iu" and is_past_floats(cells.data)
        ):
            continue
        for position, column in zip(part.positions(), cells.T, strict=True):
            distinct = np.unique(column.compressed())
            if len(merged := np.flatnonzero(np.diff(distinct.astype(float)) == 0)):
                raise ValueError(
                    f"{features.legend.describe(position, 'X')} has missing values beside whole "
                    f"numbers past 2**53, such as {distinct[merged[0]]}, which floats cannot tell "
                    "apart. Convert it to text if it holds codes, or else subtract its smallest "
                    "value."
                )


def _warn_of_index(features: Source) -> None:
    if features.names is None or features.shape[1] == 1:
        return
    for name in (features.names[0], features.names[-1]):
        if isinstance(name, str) and name in INDEX_NAMES:
            warn(
                f"X has a column named {name!r}, which looks like the row index of the file that "
                "it was read from, and was tested as a feature. Drop it, or read the file with "
                "index_col=0."
            )


class DataTable:
    """The columns of `data`, by their names as text. Each is read when it is first needed."""

    def __init__(self, data: Any, argument: str) -> None:
        self.argument, self._frame = argument, as_frame(data, argument)
        if self._frame is None:
            raise TypeError(
                f"{argument} must be a data frame or a dict of columns; got {type(data).__name__}."
            )
        if isinstance(data, Mapping) and not data:
            raise ValueError(f"{argument} is an empty dict, but needs at least one column.")
        self.rows, self.index = self._frame.shape[0], row_labels(data)
        self.names = [*map(str, labels := column_names(self._frame))]
        self._labels = dict(zip(self.names, labels, strict=True))

    def __contains__(self, name: Any) -> bool:
        return name in self._labels

    def column(self, name: str) -> Any:
        """A column as the frame holds it."""
        if name not in self:
            nearest = get_close_matches(str(name).lower(), self.names[:1000], 1)
            raise ValueError(
                f"{self.argument} has no column {name!r}. Its columns are {some(self.names, 10)}."
                + "".join(f" The nearest name is {one!r}." for one in nearest)
            )
        if len(self._labels) < len(self.names) and self.names.count(name) > 1:
            raise ValueError(
                f"{self.argument} has several columns named {name!r}. Rename or drop all but one."
            )
        return self._frame[self._labels[name]]

    def vector(self, name: str) -> Vector:
        """A column as labels, such as those of groups or clusters."""
        return read_vector(self.column(name), f"Column {name!r} of {self.argument}")

    def term(self, name: str, known: Mapping[int, str] | None) -> Source:
        """A column of a model, as `parse_terms` reads it."""
        label = f"Column {name!r} of {self.argument}"
        return parse_terms(read_features(self.column(name), label), label, known)

    def series(self, name: str, vector: Vector) -> Any:
        """A column that was read as `vector`, for a formula. Whole numbers become floats."""
        import pandas as pd

        column, part = self.column(name), vector.part
        if is_pandas(column) and (column.dtype.kind in "Mm" or column.dtype.type is pd.Period):
            values = column.array  # with its time zone or its frequency
        elif part.labels is not None and part.is_text:
            values = pd.Series(part.labels[0]).array.take(part.data[:, 0], allow_fill=True)
        elif part.labels is not None:
            values = pd.Categorical.from_codes(part.data[:, 0], part.labels[0], part.is_ordered)
        elif part.dates is not None:
            values = part.data[:, 0].view(part.dates)
        else:
            values = vector.floats()
            if part.is_boolean:
                values, missing = values > 0, np.isnan(values)
                values = pd.arrays.BooleanArray(values, missing) if missing.any() else values
        return pd.Series(values, self.index, copy=False)

    def check_index(self, values: Any, name: str) -> None:
        """Refuse pandas values from elsewhere, if their rows are labelled otherwise."""
        if is_pandas(values) and len(values) == self.rows:
            check_indexes(**{self.argument: self.index, name: values.index})

    def name_of(self, value: Any) -> str | None:
        """The column that a value names, by its own label or that label as text."""
        is_label = isinstance(value, str | int | np.integer | tuple) and not isinstance(value, bool)
        if isinstance(value, tuple) and len(value) > 64:  # these are values for the rows
            return None
        return str(value) if is_label and str(value) in self else None

    def select(self, names: list[str]) -> Any:
        """A frame of some columns, in that order."""
        if names == self.names:
            return self._frame
        for name in names:
            if name not in self or len(self._labels) < len(self.names):
                self.column(name)  # which raises, naming the cause
        return self._frame[[self._labels[name] for name in names]]
