"""One screen of many labelings of the rows, which serves both permutations and repeated splits.

The tables of all labelings come from one product, onehot(labelings) @ onehot(X). Every labeling
has the same margins, so the last slot and the last class follow by subtraction.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._backend import Array, device_of, slices
from .._data import Classes, DenseCodes, Labelings, SparseCodes
from .._stats import Tables
from .tabulate import CountedColumns, Tabulator

# Beyond these, counting each labeling afresh is the cheaper way.
MAX_DENSE_PRODUCT_CLASSES, MAX_SPARSE_PRODUCT_CLASSES = 64, 17
MAX_CELLS_PER_ROW, MAX_TABLE_CELLS = 4, 1 << 15
LABELINGS_AT_ONCE = 16
COLUMNS_AT_ONCE = 64  # whose bits the kernels count side by side

# The positions of some columns in X, some of the labelings, and a value for each pair of those.
LabeledValues = tuple[np.ndarray, slice, Array]


class Product(NamedTuple):
    """The counts of some columns under every labeling, in one stratum."""

    inner: Array  # (slots - 1, classes - 1, labelings, columns)
    slot_totals: Array  # (slots, columns)
    class_totals: Array


def under_labelings(
    group: CountedColumns,
    labelings: Labelings,
    of_tables: Callable[[Tables], Array],
    of_product: Callable[[Product], Array] | None = None,
) -> Iterator[LabeledValues]:
    """Evaluate `of_tables` for each labeling and column, and add up its values over the strata.

    The values may have leading axes. `of_product` may give the same values, as (labelings,
    columns), without building the tables.
    """
    tabulator = group.tabulator
    strata = 1 if labelings.holds_out_last else tabulator.strata
    labelings = on_rows_of(group.classes, labelings, tabulator)
    counted = _ready_for_product(group, labelings.count)
    if counted is None:
        yield from _one_by_one(group, labelings, strata, of_tables)
        return
    codes, classes, size = counted.codes, counted.classes, labelings.count
    assert counted.counts is not None
    if codes.slots == 1:
        return

    def through_tables(product: Product) -> Array:
        counts, totals = complete_counts(*product), product.class_totals
        if labelings.holds_out_last:
            counts, totals = counts[:, :-1, :], totals[:-1]
        tables = Tables.of_grid(group.by_level(counts), totals if group.counts_every_row else None)
        values = of_tables(tables)
        return xp.reshape(values, (*values.shape[:-1], *product.inner.shape[2:]))

    xp, count, is_dense = classes.device.xp, labelings.codes.shape[0], isinstance(codes, DenseCodes)
    column_bytes = count * (
        16 + codes.slots * size * (4 if of_product else 40 if strata == 1 else 100)
    )
    column_bytes += is_dense * 8 * classes.rows
    in_stratum = slices(0, size * strata, size)
    in_stratum = [one for one in in_stratum if classes.totals_on_host[one].any()]
    room = (16 if is_dense else 32) << 20
    step = tabulator.job.scheduler.split(codes.width, column_bytes, room)[0].stop
    step -= step % COLUMNS_AT_ONCE if COLUMNS_AT_ONCE < step < codes.width else 0
    for columns in slices(0, codes.width, step):
        some, total = codes.take(columns), None
        for own in in_stratum if strata > 1 else [slice(0, classes.count)]:
            rows = None if strata == 1 else classes.rows_of(own)
            within = labelings.on_rows(own.start, rows)
            cells = some if rows is None else some.take_rows(rows, len(classes.on_host))
            slot_totals = xp.sum(counted.counts[:, own, columns], axis=1, dtype=xp.int32)
            product = Product(cells.count_labelings(within), slot_totals, within.totals)
            values = (of_product or through_tables)(product)
            total = values if total is None else total + values
        yield group.positions[columns], slice(0, count), total


def on_rows_of(classes: Classes, labelings: Labelings, tabulator: Tabulator) -> Labelings:
    """The labelings for a group of columns, which may have kept only the rows that are counted."""
    kept = None if classes is tabulator.classes else tabulator.classes.counted
    return labelings.on_rows("counted", kept)


def _ready_for_product(group: CountedColumns, classes: int) -> CountedColumns | None:
    """The columns with their counts, if one product is the way to count all the labelings."""
    codes = group.codes
    is_dense = isinstance(codes, DenseCodes) and group.counts is not None
    if classes > (MAX_DENSE_PRODUCT_CLASSES if is_dense else MAX_SPARSE_PRODUCT_CLASSES):
        return None
    if group.counts is not None:
        return group
    most = min(MAX_CELLS_PER_ROW * group.classes.rows, MAX_TABLE_CELLS)
    if codes.slots * group.classes.count > most:
        return None
    assert isinstance(codes, DenseCodes)
    stored = SparseCodes.of_dense(codes.cells + group.missing_slots, codes.slots)
    return replace(group, make_codes=lambda: stored, counts=stored.count(group.classes))


def _one_by_one(
    group: CountedColumns, labelings: Labelings, strata: int, of_tables: Callable[[Tables], Array]
) -> Iterator[LabeledValues]:
    device, size = group.classes.device, labelings.count
    first_of_stratum = np.maximum(group.classes.on_host, 0) // size * size if strata > 1 else 0

    def evaluate(codes: np.ndarray) -> Array:
        classes = Classes(first_of_stratum + codes, size * strata, device)
        tables = group.against(
            classes.without_last if labelings.holds_out_last else classes
        ).tables(strata)
        return tables.total(of_tables(tables))

    for some in slices(0, len(labelings.on_host), LABELINGS_AT_ONCE):
        yield (
            group.positions,
            some,
            device.xp.stack([*map(evaluate, labelings.on_host[some])], axis=-2),
        )


def complete_counts(inner: Array, slot_totals: Array, class_totals: Array) -> Array:
    """(slots, classes, tables) counts of a `Product`, one labeling's tables after another's."""
    device = device_of(inner)
    xp, (slots, classes, count, width) = device.xp, inner.shape
    counts = device.empty((slots + 1, classes + 1, count, width), xp.int32)
    counts[:-1, :-1, ...] = inner
    counts[:-1, -1, ...] = slot_totals[:-1, None, :] - xp.sum(inner, axis=1, dtype=xp.int32)
    counts[-1, ...] = class_totals[:, None, None] - xp.sum(counts[:-1, ...], axis=0, dtype=xp.int32)
    return xp.reshape(counts, (slots + 1, classes + 1, -1))
