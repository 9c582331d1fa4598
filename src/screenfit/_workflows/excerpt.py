"""Some rows and columns of X, read where they are or copied out in their own dtype."""

from dataclasses import dataclass, replace

import numpy as np

from .._backend import Array, Device, device_of, item_bytes, pick, sparse
from .._data import ALL, Part, Source

COPY_BYTES = 48 << 20


@dataclass(frozen=True)
class Excerpt:
    features: Source
    rows: np.ndarray  # the rows of `features` that belong here, rising
    held: np.ndarray | None = None  # where its columns are in X, rising; None if it is X

    def locate(self, positions: np.ndarray) -> np.ndarray:
        """Where some columns of X are in `features`."""
        return positions if self.held is None else np.searchsorted(self.held, positions)

    def has(self, positions: np.ndarray) -> bool:
        return self.held is None or bool(np.isin(positions, self.held).all())

    def narrowed(self, positions: np.ndarray) -> "Excerpt":
        """These columns alone, as a copy if that is small or sparse: they will be read often."""
        self.features.hold(self.locate(positions))
        dense = [part for part in self.features.parts if not part.is_sparse]
        cell_bytes = max((item_bytes(part.data) for part in dense), default=0)
        if not 0 < len(positions) * len(self.rows) * max(cell_bytes, 1e-9) <= COPY_BYTES:
            return self
        held = np.unique(positions)
        copy = _copy(self.features, self.rows, self.locate(held))
        return Excerpt(copy, np.arange(len(self.rows)), held)

    def read(self, positions: np.ndarray, device: Device, rows: slice | np.ndarray = ALL) -> Array:
        """Columns of X in the order given, as float64 with NaN where missing."""
        columns = self.locate(positions)
        if len(self.rows) == self.features.shape[0] and isinstance(rows, slice):
            return self.features.read_floats(columns, device, rows)
        held, order = np.unique(columns, return_inverse=True)
        return _copy(self.features, self.rows[rows], held).read_floats(order, device)


def _copy(features: Source, rows: np.ndarray, columns: np.ndarray) -> Source:
    parts: list[Part] = []
    for part in features.parts:
        held, within = part.locate(columns)
        if not len(within):
            continue
        if part.is_sparse:
            data = sparse.take_columns(part.data, within)
            if len(rows) < features.shape[0] or (np.diff(rows) < 0).any():
                data = data.tocsr()[device_of(data).put(rows)]
            data = sparse.canonical(data)
        elif part.is_stored or 2 * len(within) < part.width:
            data = pick(part.data, rows[:, None], within)
        else:  # whole rows are gathered several times faster than cells
            data = pick(part.data, rows)
            data = data if len(within) == part.width else pick(data, ALL, within)
        whole = len(within) == len(columns)
        parts.append(replace(part, data=data, columns=None if whole else np.flatnonzero(held)))
    return Source(tuple(parts), (len(rows), len(columns)), features.home)
