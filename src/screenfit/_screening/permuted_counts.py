"""The tables of many permutations from one product: onehot(permuted labels) @ onehot(X).

Shuffling keeps both margins, so the last slot and the last class follow by subtraction.
"""

import numpy as np

from .._backend import sparse
from .._backend.devices import Array, device_of, namespace
from .._backend.fusion import fusable, is_large
from .._backend.ops import in_c_order
from .coded import Codes, DenseCodes, SparseCodes
from .contingency import lookup_sum
from .counts import exact_dtype, matches
from .pieces import level_counts
from .shuffles import Labels
from .tables import Tables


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
