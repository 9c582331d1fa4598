"""Reads a few columns of X at a time onto the host, without a pass over X for each reading."""

import numpy as np

from .._backend import CPU
from .._data import ALL, Source


class ColumnReader:
    """Gives any of the columns that it was told to expect."""

    def __init__(self, source: Source, expected: np.ndarray) -> None:
        self._source, self._held = source, None
        source.hold(expected := np.unique(expected).astype(np.int64))
        if len(expected) and any(part.is_sparse for part in source.parts):
            self._source, self._held = source.take(expected), expected

    def read(self, positions: np.ndarray, rows: slice = ALL) -> np.ndarray:
        """A new float64 array (rows, columns), with NaN for missing. Text gives its codes."""
        if not len(positions):
            return np.zeros((len(range(self._source.shape[0])[rows]), 0))
        columns = positions if self._held is None else np.searchsorted(self._held, positions)
        with self._source.home.activate():
            return self._source.read_floats(columns, CPU, rows)
