"""A data frame or a dict of columns, whose columns are looked up by name."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._backend.devices import CPU, device_of, to_host
from .align import check_rows
from .checks import some
from .frames import as_frame, is_pandas
from .parts import Part
from .sources import Vector, label_values, read_vector


def any_vector(values: Any, argument: str) -> Vector:
    """`read_vector`, with a short way for a pandas series of plain numbers."""
    plain = is_pandas(values) and values.ndim == 1 and isinstance(values.dtype, np.dtype)
    if plain and values.dtype.kind in "biuf" and len(values):
        return Vector(Part(values.to_numpy()[:, None]), values.index)
    return read_vector(values, argument)


class DataTable:
    def __init__(self, data: Any, argument: str) -> None:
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
            check_rows(**{name: self.vector(name) for name in self.names})
            self.rows = self.vector(self.names[0]).shape[0]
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

    def series(self, name: str) -> Any:
        """A column as a pandas series, numbered from 0."""
        import pandas as pd

        column = self.column(name)
        if is_pandas(column):
            return pd.Series(column.array, copy=False)
        part = self.vector(name).part
        if part.labels is not None:
            return pd.Series(pd.Categorical.from_codes(part.data[:, 0], part.labels))
        return pd.Series(label_values(part, part.read(slice(None), CPU)[:, 0]), copy=False)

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
