"""The tables of many permutations from one product: onehot(permuted labels) @ onehot(X).

Shuffling keeps both margins, so the last slot and the last class follow by subtraction.
"""

import numpy as np

from .._backend import sparse
from .._backend.devices import Array, device_of, namespace
from .._backend.fusion import fusable
from .._backend.ops import in_c_order
from .coded import Codes, DenseCodes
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
    xp, (permutations, height) = device.xp, labels.codes.shape
    dtype = exact_dtype(xp, height)
    rows, columns, slots = codes.entries
    cell = xp.astype(slots, xp.int64) * codes.width + xp.astype(columns, xp.int64)
    entries = sparse.Entries(cell, rows, xp.ones_like(cell, dtype=dtype))
    by_level = sparse.from_entries(entries, (codes.slots * codes.width, height))
    by_class = labels.form("by row", lambda: in_c_order(labels.onehot(dtype).T))
    product = xp.astype(sparse.product(by_level, by_class, device), xp.int32)
    product = xp.reshape(product, (codes.slots, codes.width, labels.count - 1, permutations))
    stored = xp.permute_dims(product, (0, 2, 3, 1))
    zeros = class_totals[:-1, None, None] - xp.sum(stored, axis=0, dtype=xp.int32)
    at_zero = device.arange(codes.slots - 1)[:, None, None, None] == codes.zero_slot
    return in_c_order(stored[:-1, ...] + xp.where(at_zero, zeros, 0))


@fusable("permutations", when=lambda cells, _, labels: cells.size * labels.codes.shape[0] > 1 << 24)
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
