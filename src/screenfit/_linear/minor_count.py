"""The minor count of a column: the number of rows that differ from its most common value.

With clusters it is the number of clusters that hold such a row. Only small counts matter. If a
count is under k, then the most common value is that of the first 2 k - 1 rows, or of one row from
each of that many clusters. So those few rows give the value, and one pass counts the exceptions.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np

from .._backend import (
    Array,
    SparseRows,
    all_true,
    any_true,
    cluster_sums,
    design_rows,
    namespace,
    rows_of_each_fit,
)
from .estimates import StackFit
from .rows import HEAD_ROWS, Rows, RowSums
from .solve import heaviest_row
from .stacks import RowBlock


def minor_count(x: Array, enough: int) -> Array:
    """The minor count of each column of x (rows, columns), or `enough` if that is less.

    NaN cells are passed over.
    """
    xp, columns = namespace(x), x.T[:, :, None]
    used = columns[:, :, 0] == columns[:, :, 0]
    first, found, _ = _first_rows(columns, used, None, 2 * enough - 1)
    mode = _most_common(first, found, enough)
    return xp.minimum(xp.count_nonzero(_differs(columns, used, mode), axis=(1, 2)), enough)


def rare_terms(rows: Rows, fit: StackFit) -> Array | None:
    """The terms (stack, 1 + p) that the covariance cannot test, or None if there are none.

    A factor's reference level has no column, but it is rare just when the sum of the factor's
    dummies is. Then none of the contrasts with it can be tested, and nor can the intercept or
    the factor's interactions. `rows` are as they were before any fixed effects were swept out.
    """
    device, xp, model = rows.device, fit.xp, rows.problem.model
    layout, enough = model.layout, model.options.covariance.least_minor_count
    if not (enough and layout.width):
        return None
    ways = range(len(rows.problem.clusters[:2]))

    def too_few(columns: Callable[[RowBlock], Array]) -> Array:
        counts = (_minor_counts(rows, columns, way, enough) for way in ways or [None])
        return ~model.options.covariance.testable(reduce(xp.minimum, counts))

    rare = xp.zeros_like(fit.design.kept)
    rare[:, 1:] = too_few(lambda block: block.x)
    if factors := [term.columns for term in layout.grouped or () if len(term.columns) > 1]:
        members = np.zeros((1 + layout.width, len(factors)))
        members[0] = 1.0
        for at, columns in enumerate(factors):
            members[1 + columns.start : 1 + columns.stop, at] = 1.0
        sums = device.put(members)
        references = too_few(lambda block: block.x @ sums[None, 1:, :])
        rare |= xp.astype(references, xp.float64) @ sums.T > 0
    for term, above in layout.containing().items():
        is_rare = xp.all(rare[:, 1 + term.columns.start : 1 + term.columns.stop], axis=1)
        rare |= is_rare[:, None] & device.put(np.isin(np.arange(-1, layout.width), above))
    for way in ways:
        rare[:, 1:] |= _has_few_controls(rows, fit, way, enough)
    return rare if any_true(rare) else None


def _has_few_controls(rows: Rows, fit: StackFit, way: int, enough: int) -> Array:
    """Whether each column (stack, p) is measured against fewer than `enough` control clusters.

    A treatment may switch on in every cluster but one, and so have a large minor count. Beside
    effects of time, its estimate then rests on the one cluster in which it never changes. That
    shows in what the other terms leave of the column: the controls hold most of its squares.
    """
    xp, value = fit.xp, heaviest_row(rows)[0][:, None, :]

    def over_controls(rows: Rows, measure: Callable[[RowBlock], Array]) -> RowSums:
        """The number of each column's controls, and their share of a measure of the rows."""

        def tables(block: RowBlock, *clusters: Array) -> RowSums:
            used = xp.astype(block.used()[:, :, None], xp.float64)
            columns = _differs(block.x, block.used(), value), used, measure(block)
            return tuple(cluster_sums(one, None, *clusters) for one in columns)

        count = held = total = 0.0
        for differing, size, sums in rows.sum_by_cluster(tables, way, 2 * value.shape[2]):
            is_control = xp.astype(
                (size > 0) & ((differing == 0) | (differing == size)), xp.float64
            )
            count, total = count + xp.sum(is_control, axis=1), total + xp.sum(sums, axis=1)
            held += xp.sum(is_control * sums, axis=1)
        return count, held / total

    def left_squares(block: RowBlock) -> Array:
        block = block if fit.effects is None else fit.effects.subtract(block)
        return (fit.basis(fit.weighted(block)[0]) @ fit.factor[:, 1:, :].mT) ** 2

    # The other terms must explain half of such a column, and unlike a measurement it has ties.
    suspect = fit.design.vif()[:, 1:] > (2 if fit.effects is None else 0)
    if any_true(suspect):
        suspect &= xp.count_nonzero(rows.head().x == value, axis=1) > 1
    if any_true(suspect):
        count = over_controls(rows, lambda block: block.y[:, :, :1])[0]
        suspect &= (count > 0) & (count < enough)
    if any_true(suspect):
        suspect &= over_controls(rows.dense(), left_squares)[1] > 0.5
    return suspect


def _minor_counts(
    rows: Rows, columns: Callable[[RowBlock], Array], way: int | None, enough: int
) -> Array:
    """The minor counts (stack, columns) of a stack of fits, which are exact below `enough`.

    `columns` gives the columns to judge for a block of rows, and `way` says which of the problem's
    clusterings to count, if any.
    """
    xp, few = rows.device.xp, 2 * enough - 1

    def first_rows(block: RowBlock) -> RowSums:
        codes = None if way is None else block.clusters[way]
        return _first_rows(columns(block), block.used(), codes, few)

    def merge(upper: RowSums, lower: RowSums) -> RowSums:
        x, used, codes = (xp.concat(pair, axis=1) for pair in zip(upper, lower, strict=True))
        return _first_rows(x, used, None if way is None else codes, few)

    head = first_rows(rows.head())
    if rows.stack.rows > HEAD_ROWS and not all_true(head[1]):
        head = rows.sum(first_rows, 3, merge)
    mode = _most_common(head[0], head[1], enough)
    if all_true((least := xp.count_nonzero(_differs(head[0], head[1], mode), axis=1)) >= enough):
        return least  # as for any measurement

    def count(block: RowBlock, *clusters: Array) -> RowSums:
        differs = _differs(columns(block), block.used(), mode)
        if clusters:
            return (cluster_sums(differs, None, *clusters),)
        return (differs.mT @ xp.ones_like(block.y[:, :, :1]),)

    if way is None:
        return rows.sum(count, rows.x_cells + 1)[0][:, :, 0]
    tables = rows.sum_by_cluster(count, way, mode.shape[2])
    return sum(xp.count_nonzero(table, axis=1) for (table,) in tables)


def _first_rows(x: Array, used: Array, clusters: Array | None, count: int) -> RowSums:
    """The first `count` used rows of each fit that are in different clusters.

    The result is their x, whether each was found, and their clusters.
    """
    xp = namespace(used)
    if clusters is None:
        order = xp.argsort(xp.astype(~used, xp.int8), axis=1, stable=True)
        order = order[:, : min(count, used.shape[1])]
        return rows_of_each_fit(x, order), xp.take_along_axis(used, order, axis=1), order
    found = []
    for _ in range(count):
        row = xp.argmax(xp.astype(used, xp.int8), axis=1, keepdims=True)
        cluster = xp.take_along_axis(clusters, row, axis=1)
        found.append((row, xp.take_along_axis(used, row, axis=1), cluster))
        used = used & (clusters != cluster)
    order, used, clusters = (xp.concat(one, axis=1) for one in zip(*found, strict=True))
    return rows_of_each_fit(x, order), used, clusters


def _most_common(head: Array, used: Array, enough: int) -> Array:
    """The most common value (stack, 1, columns) of a few rows, if under `enough` rows differ."""
    xp, mode, most = namespace(head), head[:, :1, :], 0
    for row in range(min(enough, head.shape[1])):
        value = head[:, row : row + 1, :]
        votes = xp.count_nonzero((head == value) & used[:, :, None], axis=1, keepdims=True)
        mode, most = xp.where(votes > most, value, mode), xp.maximum(votes, most)
    return mode


def _differs(x: Array, used: Array, mode: Array) -> Array:
    """1.0 in each cell of a used row that is not the column's `mode`, and otherwise 0.0."""
    if isinstance(x, SparseRows):
        cells = design_rows(x, 1.0 * used, mode[:, 0, :]).matrix[:, 1:]
        return SparseRows((cells != 0).astype(np.float64))
    xp = namespace(x)
    return xp.astype((x != mode) & used[:, :, None], xp.float64)
