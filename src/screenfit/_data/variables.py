"""Reads X, y and a model's terms, each with its text parsed as suits it."""

from dataclasses import replace
from typing import Any

import numpy as np

from .cells import is_past_floats
from .checks import check_flag, warn
from .containers import Vector, mark_missing, one_column, read_features, with_names
from .source import MISSING_CODE, Part, Source
from .text import Want, parse_text

# What pandas, Polars and Arrow call the column of row numbers that pandas writes to a file.
_INDEX_NAMES = ("Unnamed: 0", "", "__index_level_0__")
_DECLARE = "make the column a categorical"


def read_predictors(
    X: Any,
    missing_value: Any = None,
    names: Any = None,
    categorical: Any = None,
    numeric: bool = False,
) -> Source:
    """The X of a screen or scan. `numeric` is for methods that use values, not levels."""
    features = with_names(read_features(X, "X", in_slabs=True), names)
    _check_exact(features)
    _warn_of_index(features)
    if numeric:
        return as_measurements(mark_missing(features, missing_value), "X")
    if has_text(features):
        wants = np.full(features.shape[1], Want.FEATURE)
        if isinstance(categorical, bool | np.bool_):
            wants[:] = Want.AS_WRITTEN if categorical else Want.NUMBERS
        elif categorical is not None:
            wants[features.find("categorical", categorical)] = Want.AS_WRITTEN
        features = parse_text(features, "X", wants, "list it in categorical=", missing_value)
    return mark_missing(features, missing_value)


def read_y(y: Any, categorical_y: bool | None = None, numeric: bool = False) -> Vector:
    """The y of a screen, as classes or numbers. `numeric` is as for X."""
    features, want = read_features(y, "y"), Want.RESPONSE
    if categorical_y is not None:
        want = Want.AS_WRITTEN if check_flag("categorical_y", categorical_y) else Want.NUMBERS
    vector = one_column(features, "y")
    if vector.part.labels is None:
        return vector
    if want == Want.NUMBERS or (numeric and want == Want.RESPONSE):
        vector = one_column(as_measurements(features, "y", want != Want.NUMBERS), "y")
        if vector.part.labels is None and vector.part.missing_value is not None:
            return replace(vector, part=Part(vector.floats()[:, None]))
        return vector
    return one_column(parse_text(features, "y", np.array([want]), "pass categorical_y=True"), "y")


def parse_terms(features: Source, argument: str, numbers: np.ndarray | None = None) -> Source:
    """For covariates and designs, where text means dummies unless it is plainly a measurement.

    To repeat an earlier design, `numbers` marks the columns that were numbers in it.
    """
    if not has_text(features):
        return features
    wants = np.full(features.shape[1], Want.TERM)
    if numbers is not None:
        wants = np.where(numbers, Want.NUMBERS, Want.LEVELS)
    return parse_text(features, argument, wants, _DECLARE)


def as_measurements(features: Source, argument: str, two_levels: bool = True) -> Source:
    """For what needs numbers: ordered categories count 0, 1, 2, and text the numbers it spells.

    Other labels are left for the caller to refuse. With `two_levels` the caller reads two levels as
    0 and 1, so nothing changes unless a column has more.
    """
    coded = [part for part in features.parts if part.labels is not None]
    if not coded or (two_levels and not any(map(_has_three_levels, coded))):
        return features
    features = parse_text(features, argument, np.full(features.shape[1], Want.NUMBERS), _DECLARE)
    return replace(features, parts=tuple(map(_ranks, features.parts)))


def has_text(features: Source) -> bool:
    return any(part.is_text for part in features.parts)


def _has_three_levels(part: Part) -> bool:
    if part.labels is None or len(part.labels) < 3:
        return False
    for codes in (part.data[:, :64], part.data):
        high = codes.max(axis=0)
        low = codes.view(f"u{codes.itemsize}").min(axis=0)  # in which MISSING_CODE is the largest
        if ((codes > low.view(codes.dtype)) & (codes < high)).any():
            return True
    return False


def _ranks(part: Part) -> Part:
    return Part(part.data, part.columns, missing_value=MISSING_CODE) if part.is_ordered else part


def _check_exact(features: Source) -> None:
    """Whole numbers with gaps are counted as floats, which must keep them apart."""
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
                    f"{features.describe(position, 'X')} has missing values beside whole numbers "
                    f"past 2**53, such as {distinct[merged[0]]}, which floats cannot tell apart. "
                    "Convert it to text if it holds codes, or else subtract its smallest value."
                )


def _warn_of_index(features: Source) -> None:
    if features.names is None or features.shape[1] == 1:
        return
    for name in (features.names[0], features.names[-1]):
        if isinstance(name, str) and name in _INDEX_NAMES:
            warn(
                f"X has a column named {name!r}, which looks like the row index of the file that "
                "it was read from, and was tested as a feature. Drop it, or read the file with "
                "index_col=0."
            )
