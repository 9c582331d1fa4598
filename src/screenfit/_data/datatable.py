"""A data frame or a dict of columns, whose columns are looked up by name."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .._backend import CPU, device_of, to_host
from .checks import check_indexes, check_rows, some, warn
from .containers import Vector, one_column, read_vector
from .frames import as_frame, frame_of_fields, has_fields, is_pandas
from .levels import MAX_WHOLE_LEVELS
from .source import Part, Source
from .text import read_spelled
from .variables import parse_terms


def any_vector(values: Any, argument: str) -> Vector:
    """`read_vector`, with a short way for an array or pandas series of plain numbers."""
    if (
        type(values) is np.ndarray
        and values.ndim == 1
        and values.dtype.char in "dlq"
        and len(values)
    ):
        return Vector(Part(values[:, None]))
    plain = is_pandas(values) and values.ndim == 1 and isinstance(values.dtype, np.dtype)
    if plain and values.dtype.kind in "biuf" and len(values):
        return Vector(Part(values.to_numpy()[:, None]), values.index)
    return read_vector(values, argument)


def warn_of_spelled(columns: Iterable[tuple[Any, Part, int]]) -> None:
    """Of text that is to become many dummies, but spells numbers or dates: (name, part, column)."""
    found = []
    for name, part, at in columns:
        if part.is_text and part.labels is not None and len(part.labels) > MAX_WHOLE_LEVELS:
            own = part.labels[np.flatnonzero(np.bincount(part.data[:, at] + 1)[1:])]
            found += [name] * (len(own) > MAX_WHOLE_LEVELS and read_spelled(own) is not None)
    if found:
        warn(
            f"Numbers or dates stored as text got a dummy for each value: {some(found)}. Convert "
            "such a column to fit a slope. To keep the dummies, make it a categorical, or write "
            "C(...) in a formula."
        )


class DataTable:
    def __init__(self, data: Any, argument: str) -> None:
        if has_fields(data) and not isinstance(data, Mapping):
            data = frame_of_fields(data, argument)
        frame: Any = data if isinstance(data, Mapping) else as_frame(data)
        self._data = frame
        if self._data is None:
            raise TypeError(
                f"{argument} must be a data frame or a dict of columns; got {type(data).__name__}."
            )
        labels = list(self._data if isinstance(data, Mapping) else self._data.columns)
        self.argument = argument
        self.names = [str(label) for label in labels]
        self._labels = dict(zip(self.names, labels, strict=True))
        self._vectors: dict[str, Vector] = {}
        self.index = data.index if is_pandas(data) else None
        if isinstance(data, Mapping):
            if not labels:
                raise ValueError(f"{argument} is an empty dict, but needs at least one column.")
            check_rows(**{name: self.vector(name) for name in self.names})
            self.rows = self.vector(self.names[0]).shape[0]
            indexes = (self.vector(name).index for name in self.names)
            self.index = next((index for index in indexes if index is not None), None)
        else:
            self.rows = self._data.shape[0]

    def __contains__(self, name: Any) -> bool:
        return name in self._labels

    def column(self, name: str) -> Any:
        if name not in self:
            raise ValueError(
                f"{self.argument} has no column {name!r}. Its columns are {some(self.names, 10)}."
            )
        if len(self._labels) < len(self.names) and Counter(self.names)[name] > 1:
            raise ValueError(
                f"{self.argument} has several columns named {name!r}. Rename or drop all but one."
            )
        column = self._data[self._labels[name]]
        if column is None or np.isscalar(column):  # a dict may hold one row as plain values
            return [column]
        return column if device_of(column) is CPU else to_host(column)

    def vector(self, name: str) -> Vector:
        if name not in self._vectors:
            label = f"Column {name!r} of {self.argument}"
            self._vectors[name] = any_vector(self.column(name), label)
        return self._vectors[name]

    def term(self, name: str, numbers: bool | None) -> Vector:
        """A column of a model, in which text may spell `numbers`. With None its values decide."""
        vector, label = self.vector(name), f"Column {name!r} of {self.argument}"
        if not vector.part.is_text:
            return vector
        features = Source((vector.part,), (self.rows, 1), CPU)
        wanted = None if numbers is None else np.array([numbers])
        return one_column(parse_terms(features, label, wanted), label)

    def series(self, name: str, vector: Vector) -> Any:
        """A column that was read as `vector`, for a formula. Whole numbers become floats."""
        import pandas as pd

        column, part = self.column(name), vector.part
        if is_pandas(column) and column.dtype.kind in "Mm":
            values = column.array  # with its time zone
        elif part.is_text:
            values = pd.Series(part.labels).array.take(part.data[:, 0], allow_fill=True)
        elif part.labels is not None:
            values = pd.Categorical.from_codes(part.data[:, 0], part.labels, part.is_ordered)
        else:
            values = vector.floats()
            if part.dates is not None:
                values = np.nan_to_num(values, nan=-(2.0**63)).astype(np.int64).view(part.dates)
            elif part.is_boolean:
                gaps = np.isnan(values)
                values = pd.arrays.BooleanArray(values > 0, gaps) if gaps.any() else values > 0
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
        import pandas as pd

        if names == self.names and not isinstance(self._data, Mapping):
            return self._data
        for name in names:
            if name not in self or len(self._labels) < len(self.names):
                self.column(name)  # which raises, naming the cause
        labels = [self._labels[name] for name in names]
        if isinstance(self._data, Mapping):
            return pd.DataFrame({label: self.column(str(label)) for label in labels})
        return self._data[labels]
