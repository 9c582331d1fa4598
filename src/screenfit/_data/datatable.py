"""A data frame or a dict of columns, whose columns are looked up by name."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np

from .checks import check_indexes, some
from .containers import read_features
from .frames import as_frame, column_names, is_pandas, row_labels
from .source import Source, Vector
from .variables import parse_terms, read_vector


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
