"""Puts together what blocks find: side by side, or by keeping the best."""

from collections.abc import Sequence

import numpy as np

from .._backend import Array, Device, as_slice, put_cells, stable_argsort


class Concat:
    """Fills arrays that have an entry for each feature, or for each feature and response."""

    def __init__(self, shape: tuple[int, ...], device: Device) -> None:
        self.shape, self.device = shape, device
        self.arrays: list[Array] = []

    def add(self, positions: Sequence[np.ndarray], arrays: Sequence[Array]) -> None:
        """`positions` holds rising positions for each axis, and the arrays broadcast to those."""
        device = self.device
        keys: tuple[slice | np.ndarray, ...] = tuple(map(as_slice, positions))
        if not any(isinstance(key, slice) for key in keys):
            keys = np.ix_(*positions)
        with device.activate():
            arrays = [device.put(one) for one in arrays]
            self.arrays = self.arrays or [device.empty(self.shape, one.dtype) for one in arrays]
            pairs = zip(self.arrays, arrays, strict=True)
            self.arrays = [put_cells(whole, keys, values) for whole, values in pairs]


class TopK:
    """Keeps the `count` entries with the lowest keys, or all of them if `count` is None.

    Keys within `tie` of each other are taken in the order of their entries' numbers, so the result
    does not depend on how X was cut into blocks. All arrays are on the host.
    """

    def __init__(self, count: int | None, tie: float = 0) -> None:
        self.count, self.tie = count, tie
        self.held = 0
        self.bound = np.inf  # no entry with a higher key can still be kept
        self._entries: list[Sequence[np.ndarray]] = []

    def add(self, keys: np.ndarray, numbers: np.ndarray, *fields: np.ndarray) -> None:
        self._entries.append((keys, numbers, *fields))
        self.held += len(keys)
        if self.count and self.held >= 2 * self.count:
            self.bound = float(self.best()[0].max()) + self.tie

    def best(self) -> Sequence[np.ndarray]:
        """The keys, numbers and fields of the entries that are kept, best first."""
        arrays = [np.concatenate(field) for field in zip(*self._entries, strict=True)]
        by_number = arrays[1].argsort(kind="stable")
        order = by_number[stable_argsort(arrays[0][by_number], self.tie)[: self.count]]
        self._entries, self.held = [[array[order] for array in arrays]], len(order)
        return self._entries[0]
