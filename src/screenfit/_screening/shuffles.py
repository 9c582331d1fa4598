"""Permutations of the rows that are the same on every device and in every batch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from .._backend.devices import Array, Device, device_of, to_host
from .._backend.fusion import fusable
from .._backend.ops import argsort_rows, gather, in_c_order, put_columns, sort_rows, split_mix

KEY_BYTES = 48  # of work space, for each row of each permutation being drawn


class Shuffler:
    """Sorts each stratum's rows by a hash of the seed, the permutation's number and the row."""

    def __init__(self, strata: np.ndarray, seed: int, device: Device) -> None:
        """`strata` has each row's stratum, and a negative number for rows that are left out."""
        self.device, self.height = device, len(strata)
        self.rows = np.argsort(strata, kind="stable")[np.count_nonzero(strata < 0) :]
        self.strata = strata[self.rows].astype(np.uint64)
        self.origin = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])

    def shuffle(self, values: np.ndarray, numbers: slice, gap: float) -> Array:
        """(permutations, rows) shuffled values, with `gap` on the rows that are left out."""
        device, count = self.device, len(self.rows)
        xp, bits = device.xp, max(1, int(self.strata[-1]).bit_length())
        values = values[self.rows] if count < self.height or self.strata[-1] else values
        # Classes ride in the keys' last bits, since a sort is far faster than an argsort.
        riding = values.dtype.kind != "f"
        mask = (1 << int(values.max()).bit_length()) - 1 if riding else 0
        fixed = self.strata << np.uint64(64 - bits)
        fixed |= values.astype(np.uint64) if riding else 0
        keys = random_keys(device.put(fixed), self.origin, numbers, bits, mask)
        if riding:
            shuffled = xp.astype(sort_rows(keys) & mask, getattr(xp, values.dtype.name))
        else:
            shuffled = gather(device.put(values), argsort_rows(keys))
        if count == self.height and self.strata[-1] == 0:
            return shuffled
        whole = device.full((shuffled.shape[0], self.height), gap, shuffled.dtype)
        return put_columns(whole, device.put(self.rows), shuffled)


@fusable("permutations", when=lambda fixed, _, numbers, *__: fixed.size * numbers.stop > 1 << 21)
def random_keys(fixed: Array, origin: int, numbers: slice, top_bits: int, mask: int) -> Array:
    """(permutations, rows) hashes, with the bits of `fixed` at the top and under the mask."""
    device, count = device_of(fixed), fixed.shape[0]
    number = device.arange(numbers.start, numbers.stop, dtype=device.xp.uint64)[:, None]
    keys = split_mix(number * count + device.arange(count, dtype=device.xp.uint64) + origin)
    return keys >> top_bits & ~mask % (1 << 64) | fixed


@dataclass(frozen=True)
class Labels:
    """(permutations, rows) class codes, negative on rows that are left out."""

    codes: Array
    count: int
    _forms: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def on_host(self) -> np.ndarray:
        return to_host(self.codes)

    def form(self, key: Any, make: Callable[[], Any]) -> Any:
        """Something derived from the codes that all blocks need, made once."""
        if key not in self._forms:
            self._forms[key] = make()
        return self._forms[key]

    def onehot(self, dtype: Any) -> Array:
        """((classes - 1) x permutations, rows). The last class follows from the totals."""
        device = device_of(self.codes)
        xp = device.xp

        def make() -> Array:
            classes = device.arange(self.count - 1, dtype=self.codes.dtype)[:, None, None]
            return xp.reshape(xp.astype(self.codes == classes, dtype), (-1, self.codes.shape[1]))

        return self.form(dtype, make)

    def by_row(self, dtype: Any) -> Array:
        """The transpose of `onehot`, in C order."""
        xp = device_of(self.codes).xp
        return self.form(
            ("by row", dtype), lambda: xp.astype(in_c_order(self.onehot(xp.bool).T), dtype)
        )

    def on_rows(self, key: Any, rows: Array | None) -> "Labels":
        if rows is None:
            return self
        xp = device_of(rows).xp
        return self.form(key, lambda: Labels(xp.take(self.codes, rows, axis=1), self.count))
