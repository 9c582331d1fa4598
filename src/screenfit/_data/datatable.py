"""A data frame or a dict of columns, whose columns are looked up by name."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np

from .._backend import CPU, device_of, to_host
from .checks import check_indexes, check_rows, some
from .containers import Vector, as_labels, one_column, read_features
from .frames import as_frame, frame_of_fields, has_fields, is_pandas
from .source import Source
from .variables import parse_terms


class DataTable:
    """The columns of `data`, by their names as text. Each is read when it is first needed."""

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
        self._sources: dict[str, Source] = {}
        self.index = data.index if is_pandas(data) else None
        if isinstance(data, Mapping):
            if not labels:
                raise ValueError(f"{argument} is an empty dict, but needs at least one column.")
            check_rows(**{name: self.source(name) for name in self.names})
            self.rows = self.source(self.names[0]).shape[0]
            indexes = (self.source(name).index for name in self.names)
            self.index = next((index for index in indexes if index is not None), None)
        else:
            self.rows = self._data.shape[0]

    def __contains__(self, name: Any) -> bool:
        return name in self._labels

    def column(self, name: str) -> Any:
        """A column as the user's container holds it, but on the host."""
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
        column = self._data[self._labels[name]]
        if np.isscalar(column) or not hasattr(column, "__len__"):  # a dict may hold a single row
            return [column]
        return column if device_of(column) is CPU else to_host(column)

    def source(self, name: str) -> Source:
        """A column whose text is still as it was written."""
        if name not in self._sources:
            self._sources[name] = read_features(self.column(name), self._describe(name))
        return self._sources[name]

    def vector(self, name: str) -> Vector:
        """A column as labels, such as those of groups or clusters."""
        return as_labels(self.source(name), self._describe(name))

    def _describe(self, name: str) -> str:
        return f"Column {name!r} of {self.argument}"

    def term(self, name: str, numbers: bool | None) -> Vector:
        """A column of a model, in which text may spell `numbers`. With None its values decide."""
        known, label = None if numbers is None else np.array([numbers]), self._describe(name)
        return one_column(parse_terms(self.source(name), label, known), label)

    def series(self, name: str, vector: Vector) -> Any:
        """A column that was read as `vector`, for a formula. Whole numbers become floats."""
        import pandas as pd

        column, part = self.column(name), vector.part
        if is_pandas(column) and (column.dtype.kind in "Mm" or column.dtype.type is pd.Period):
            values = column.array  # with its time zone or its frequency
        elif part.is_text:
            values = pd.Series(part.labels).array.take(part.data[:, 0], allow_fill=True)
        elif part.labels is not None:
            values = pd.Categorical.from_codes(part.data[:, 0], part.labels, part.is_ordered)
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
