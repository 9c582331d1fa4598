"""Permutations of the rows that are the same on every device and in every batch.

Shuffling keeps both margins, so the last slot and the last class follow by subtraction.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from .._backend import (
    Array,
    Device,
    argsort_rows,
    device_of,
    fusable,
    gather,
    in_c_order,
    is_large,
    namespace,
    put_columns,
    sort_rows,
    sparse,
    split_mix,
    to_host,
)
from .._stats import Tables, lookup_sum
from .count import Codes, DenseCodes, SparseCodes, exact_dtype, matches
from .tabulate import level_counts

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


def inner_counts(codes: Codes, labels: Labels, class_totals: Array) -> Array:
    """int32 (slots - 1, classes - 1, permutations, columns)."""
    if isinstance(codes, DenseCodes):
        return count_permuted(codes.cells, codes.values[:-1], labels)
    device = device_of(class_totals)
    xp = device.xp
    stored = count_permuted_entries(codes.entries.values, codes, labels)
    zeros = class_totals[:-1, None, None] - xp.sum(stored, axis=0, dtype=xp.int32)
    inner = stored[:-1, ...]
    if not isinstance(codes.zero_slot, int):
        return inner + xp.where(
            device.arange(codes.slots - 1)[:, None, None, None] == codes.zero_slot, zeros, 0
        )
    if codes.zero_slot < codes.slots - 1:
        inner[codes.zero_slot, ...] += zeros
    return inner


@fusable(
    "permutations",
    when=lambda slots, _, labels: is_large(slots.size * labels.codes.shape[0], 1 << 22),
)
def count_permuted_entries(slots: Array, codes: SparseCodes, labels: Labels) -> Array:
    """The stored entries' counts: int32 (slots, classes - 1, permutations, columns)."""
    device = device_of(slots)
    xp, (permutations, height) = device.xp, labels.codes.shape
    dtype = exact_dtype(xp, height)
    cell = xp.astype(slots, xp.int64) * codes.width + xp.astype(codes.entries.columns, xp.int64)
    entries = sparse.Entries(cell, codes.entries.rows, xp.ones_like(cell, dtype=dtype))
    by_level = sparse.from_entries(entries, (codes.slots * codes.width, height))
    product = xp.astype(sparse.product(by_level, labels.by_row(dtype), device), xp.int32)
    product = xp.reshape(product, (codes.slots, codes.width, labels.count - 1, permutations))
    return in_c_order(xp.permute_dims(product, (0, 2, 3, 1)))


@fusable(
    "permutations",
    when=lambda cells, _, labels: is_large(cells.size * labels.codes.shape[0], 1 << 24),
)
def count_permuted(cells: Array, values: np.ndarray, labels: Labels) -> Array:
    xp = namespace(cells)
    dtype = exact_dtype(xp, cells.shape[0])
    products = [labels.onehot(dtype) @ xp.astype(matches(cells, one), dtype) for one in values]
    shape = (len(values), labels.count - 1, labels.codes.shape[0], cells.shape[1])
    return xp.reshape(xp.astype(xp.stack(products), xp.int32), shape)


def permuted_tables(
    inner: Array, slot_totals: Array, class_totals: Array, gaps: int, missing_is_level: bool
) -> Tables:
    """Whole tables, each permutation's after those of the one before."""
    device = device_of(inner)
    xp, (slots, classes, permutations, width) = device.xp, inner.shape
    counts = xp.empty(
        (slots + 1, classes + 1, permutations, width), dtype=xp.int32, device=device.handle
    )
    counts[:-1, :-1, ...] = inner
    counts[:-1, -1, ...] = slot_totals[:-1, None, :] - xp.sum(inner, axis=1, dtype=xp.int32)
    counts[-1, ...] = class_totals[:, None, None] - xp.sum(counts[:-1, ...], axis=0, dtype=xp.int32)
    counts = level_counts(xp.reshape(counts, (slots + 1, classes + 1, -1)), gaps, missing_is_level)
    return Tables.of_grid(counts, class_totals if missing_is_level or not gaps else None)


@fusable("permutations", when=lambda inner, *_: inner.size > 1 << 15)
def sum_table_terms(
    inner: Array,
    slot_totals: Array,
    class_totals: Array,
    gaps: int,
    table: Array,
    offset: Array,
    factor: float,
) -> Array:
    """factor * (sum of table[cell] - sum of table[class total] + offset), for each table.

    The first `gaps` slots are left out of the tables. The result is (permutations, columns).
    """
    xp = namespace(inner)
    tables = permuted_tables(inner, slot_totals, class_totals, gaps, False)
    sums = lookup_sum(tables.cells, table[None, :]) - lookup_sum(
        tables.class_totals, table[None, :]
    )
    return xp.astype(xp.reshape(sums, inner.shape[2:]) + offset, xp.float64) * factor


@fusable("permutations", when=lambda statistics, *_: statistics.size > 1 << 15)
def tally(
    statistics: Array, threshold: Array, weight: Array, group: Array, groups: int
) -> tuple[Array, Array]:
    """How often each column reaches its threshold, and each row's top weighted value by group.

    Those are (columns,) and (groups, permutations). NaN and negative values count as 0.
    """
    xp = namespace(statistics)
    statistics = xp.where(statistics > 0, statistics, 0.0)
    weighted = statistics * weight
    tops = [xp.max(xp.where(group == one, weighted, 0.0), axis=1) for one in range(groups)]
    return xp.count_nonzero(statistics >= threshold, axis=0), xp.stack(tops)
