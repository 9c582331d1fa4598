"""Order statistics of many columns at once, dense or sparse."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._backend.devices import Array, device_of, namespace
from .._backend.fusion import fusable, is_large
from .._backend.ops import gather, is_kind, pick, sort_rows, stable_argsort, sum_by
from .._backend.sparse import Columns


@dataclass(frozen=True)
class OrderedColumns:
    """Each column's values in rising order, without its missing ones.

    Methods take and give arrays with one column for each of these columns.
    """

    values: Array  # all columns end to end
    start: Array
    stored: Array
    zeros: Array | None = None  # zeros that are not stored
    negatives: Array | None = None  # where those zeros belong

    @classmethod
    def of_dense(cls, block: Array) -> "OrderedColumns":
        device = device_of(block)
        xp, (rows, width) = device.xp, block.shape
        values = xp.reshape(sort_rows(block.T), (-1,))
        start = device.arange(width) * rows
        stored = device.full(width, rows)
        if is_kind(block, "real floating"):  # NaN sorts last, past infinity
            infinity = device.full((1, width), xp.inf, block.dtype)
            stored = count_up_to(values, start, stored, infinity, True)[0, :]
        return cls(values, start, stored)

    @classmethod
    def of_stored(cls, columns: Columns, rows: int) -> "OrderedColumns":
        values, start, stored = sort_stored(columns.values, columns)
        zero = device_of(values).zeros((1, start.shape[0]), values.dtype)
        negatives = count_up_to(values, start, stored, zero, False)[0, :]
        return cls(values, start, stored, rows - columns.size, negatives)

    def take(self, columns: np.ndarray) -> "OrderedColumns":
        fields = (self.start, self.stored, self.zeros, self.negatives)
        start, stored, *sparse = (pick(one, columns) for one in fields if one is not None)
        return OrderedColumns(self.values, start, stored, *sparse)

    @cached_property
    def size(self) -> Array:
        return self.stored if self.zeros is None else self.stored + self.zeros

    def at(self, position: Array) -> Array:
        """The value at each position; the last one for a position past the end."""
        return values_at(self.values, self, position)

    def rank(self, value: Array, inclusive: bool) -> Array:
        """How many of the column's values lie below each value, or at or below it."""
        count = count_up_to(self.values, self.start, self.stored, value, inclusive)
        if self.zeros is None:
            return count
        return count + namespace(count).where(value >= 0 if inclusive else value > 0, self.zeros, 0)


def _has_many(values: Array, *_: Any) -> bool:
    return is_large(values.size, 1 << 18)


@fusable("ordered", when=_has_many)
def values_at(values: Array, ordered: OrderedColumns, position: Array) -> Array:
    xp, zeros, negatives = namespace(position), ordered.zeros, ordered.negatives
    position = xp.maximum(xp.minimum(position, ordered.size - 1), 0)
    if zeros is None or negatives is None:
        return gather(values, ordered.start + position)
    past_zeros = position >= negatives + zeros
    stored = xp.where(past_zeros, position - zeros, xp.minimum(position, negatives))
    return xp.where(past_zeros | (position < negatives), gather(values, ordered.start + stored), 0)


@fusable("ordered", when=_has_many)
def sort_stored(values: Array, columns: Columns) -> tuple[Array, Array, Array]:
    """The first three fields of `OrderedColumns`."""
    device = device_of(values)
    _, column, values = columns.entries()
    xp, present = device.xp, values == values
    values, column = values[present], column[present]
    stored = sum_by(column, columns.size.shape[0])
    by_value = stable_argsort(values)
    values = xp.take(values, xp.take(by_value, stable_argsort(xp.take(column, by_value))))
    # One spare value lets a column with nothing stored be looked up like the rest.
    values = xp.concat([values, device.zeros(1, values.dtype)])
    return values, xp.cumulative_sum(stored) - stored, stored


@fusable("ordered", when=lambda values, _, marks: _has_many(values) and len(marks) > 256)
def alike_columns(
    values: Array, ordered: OrderedColumns, marks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Groups of columns with one mark, and ties, signs and whole numbers in the same places.

    Gives a column from each group, and each column's group. The kernel compares 64-bit hashes.
    Array operations would take longer to find groups than those save, so here each stands alone.
    """
    return np.arange(len(marks)), np.arange(len(marks))


@fusable("ordered", when=lambda values, *rest: _has_many(values) or _has_many(rest[2]))
def count_up_to(values: Array, start: Array, size: Array, targets: Array, inclusive: bool) -> Array:
    """Binary search for `targets[:, j]` in the sorted run `values[start[j]:start[j] + size[j]]`."""
    xp = namespace(values)
    count = xp.zeros_like(targets, dtype=xp.int64)
    for power in reversed(range(int(xp.max(size)).bit_length())):
        tried = xp.minimum(count + (1 << power), size)
        found = gather(values, start + xp.maximum(tried - 1, 0))
        count = xp.where(found <= targets if inclusive else found < targets, tried, count)
    return count
