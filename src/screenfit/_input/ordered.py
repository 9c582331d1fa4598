"""Order statistics of many columns at once, dense or sparse."""

from dataclasses import dataclass

from .._backend.devices import Array, device_of, namespace
from .._backend.fusion import fusable
from .._backend.ops import is_kind, sort_rows, stable_argsort, sum_by
from .._backend.sparse import Entries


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
    def of_entries(cls, entries: Entries, shape: tuple[int, int]) -> "OrderedColumns":
        device = device_of(entries.values)
        xp, (rows, width) = device.xp, shape
        present = entries.values == entries.values
        values, columns = entries.values[present], entries.columns[present]
        values = xp.take(values, order_entries(columns, values))
        stored = sum_by(columns, width)
        start = xp.cumulative_sum(stored) - stored
        # One spare value lets a column with nothing stored be looked up like the rest.
        values = xp.concat([values, device.zeros(1, values.dtype)])
        negatives = count_up_to(
            values, start, stored, device.zeros((1, width), values.dtype), False
        )
        return cls(values, start, stored, rows - sum_by(entries.columns, width), negatives[0, :])

    @property
    def size(self) -> Array:
        return self.stored if self.zeros is None else self.stored + self.zeros

    def at(self, position: Array) -> Array:
        """The value at each position; the last one for a position past the end."""
        xp = namespace(position)
        position = xp.maximum(xp.minimum(position, self.size - 1), 0)
        if self.zeros is None or self.negatives is None:
            return gather(self.values, self.start + position)
        past_zeros = position >= self.negatives + self.zeros
        stored = xp.where(past_zeros, position - self.zeros, xp.minimum(position, self.negatives))
        found = gather(self.values, self.start + stored)
        return xp.where(past_zeros | (position < self.negatives), found, 0)

    def rank(self, value: Array, inclusive: bool) -> Array:
        """How many of the column's values lie below each value, or at or below it."""
        count = count_up_to(self.values, self.start, self.stored, value, inclusive)
        if self.zeros is None:
            return count
        return count + namespace(count).where(value >= 0 if inclusive else value > 0, self.zeros, 0)


def order_entries(columns: Array, values: Array) -> Array:
    """The order that sorts entries by column, then by value."""
    xp = namespace(values)
    by_value = stable_argsort(values)
    return xp.take(by_value, stable_argsort(xp.take(columns, by_value)))


def gather(values: Array, positions: Array) -> Array:
    """`values[positions]` for 1-D values and positions of any shape."""
    xp = namespace(values)
    return xp.reshape(xp.take(values, xp.reshape(positions, (-1,))), positions.shape)


@fusable("ordered", when=lambda values, *_: values.size > 1 << 20)
def count_up_to(values: Array, start: Array, size: Array, targets: Array, inclusive: bool) -> Array:
    """Binary search for `targets[:, j]` in the sorted run `values[start[j]:start[j] + size[j]]`."""
    xp = namespace(values)
    count = xp.zeros_like(targets, dtype=xp.int64)
    for power in reversed(range(int(xp.max(size)).bit_length())):
        tried = xp.minimum(count + (1 << power), size)
        found = gather(values, start + xp.maximum(tried - 1, 0))
        count = xp.where(found <= targets if inclusive else found < targets, tried, count)
    return count
