"""The first pass: cross-products about one of the fit's own rows.

That removes any large offset as the mean would, but needs no pass of its own, and it makes a
constant column exactly 0. The intercept takes up the rest of the centring.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._backend import (
    Array,
    SparseRows,
    add_gram,
    all_true,
    any_true,
    cluster_weights,
    column_squares,
    count_true,
    cross_products,
    design_and_residuals,
    design_rows,
    device_of,
    diagonal,
    error_variances,
    mirror,
    namespace,
    quadratic_forms,
    shifted,
    sums_in_groups,
    times_upper,
    work_cells,
)
from .rows import RowBlock, Rows, RowSums, add

HEAD_ROWS = 256


def sum_with_grams(
    rows: Rows, function: Callable[[RowBlock], tuple[SparseRows, Array, RowSums]], count: int
) -> RowSums:
    """`count` sums of u z z' (count, 1 + p, 1 + p), then other sums.

    `function` gives a block's z, its u (1, rows, count) or None for ones, and the other sums. The
    threads only make z, since a matrix of sums for each block would cost more than its entries.
    """
    size = rows.job.problem.model.layout.width + 1
    grams = np.zeros((count, size, size))
    totals: list[RowSums] = []

    def collect(_: slice, outcome: Any) -> None:
        design, weights, sums = outcome
        for at, gram in enumerate(grams):
            add_gram(design.matrix, None if weights is None else weights[0, :, at], gram)
        totals[:] = [add(totals[0], sums) if totals else sums]

    rows.each(function, 0, collect)
    for gram in grams:
        mirror(gram)
    return grams, *totals[0]


def row_meats(
    rows: Rows, fitted: RowSums, factor: Array, power: int, stand_in: Array, outer: Array | None
) -> RowSums:
    """As `sandwich_products`, where `fitted` is the two origins and the coefficients."""
    inverse = factor[0] @ factor[0].T if power else None

    def variances(block: RowBlock) -> Any:
        design, residuals = design_and_residuals(*block[:3], *fitted)
        leverage = np.zeros(1) if inverse is None else quadratic_forms(design.matrix, inverse)
        spread, high = error_variances(residuals, leverage[None, :, None], power, stand_in)
        return design, spread, (high,)

    if outer is None:
        grams, high = sum_with_grams(rows, variances, stand_in.shape[1])
        return in_basis(grams[None], factor), high
    influence = factor @ outer.mT

    def diagonals(block: RowBlock) -> RowSums:
        design, spread, (high,) = variances(block)
        pull = design @ influence
        return spread.mT @ np.square(pull, out=pull), high

    return rows.sum(diagonals, factor.shape[1] // 4 + stand_in.shape[1])


def cluster_meats(rows: Rows, fitted: RowSums, factor: Array) -> RowSums:
    """The sum over clusters of the scores' products, and the number of clusters."""
    clusters, (_, width, size) = rows.job.problem.clusters, fitted[2].shape
    assert clusters is not None
    grams, present = np.zeros((width, size, size)), 0
    entries = min(size, rows.x_cells * -(-rows.job.problem.model.rows // clusters.count))
    for part, first, count in rows.whole_clusters(width * entries // 4 + 1):

        def tables(block: RowBlock, first: int = first, count: int = count) -> RowSums:
            design, residuals = design_and_residuals(*block[:3], *fitted)
            assert block.clusters is not None
            groups = block.clusters - first
            scores = (
                sums_in_groups(design.matrix, one, groups[0], count) for one in residuals[0].T
            )
            return cluster_weights(block.weights, groups, count), *scores

        weights, *scores = part.sum(tables, 0)
        for table, gram in zip(scores, grams, strict=True):
            add_gram(table, None, gram)
        present += int(np.count_nonzero(weights))
    for gram in grams:
        mirror(gram)
    return in_basis(grams[None], factor), np.full(1, float(present))


def in_basis(grams: Array, factor: Array) -> Array:
    """T' G T, in place of each response's G (stack, r, 1 + p, 1 + p)."""
    for at in range(grams.shape[1]):
        grams[:, at, :, :] = times_upper(times_upper(grams[:, at, :, :], factor).mT, factor)
    return grams


class Moments(NamedTuple):
    """Sums over the rows of z = [1, x - origin] and v = y - y_origin, for a stack of fits."""

    origin: Array  # (stack, p), and 0 without an intercept
    y_origin: Array  # (stack, r)
    gram: Array  # z z' (stack, 1 + p, 1 + p)
    cross: Array  # v z' (stack, r, 1 + p)
    y_squares: Array  # (stack, r)
    n_obs: Array  # (stack,), as floats
    log_weights: Array = None  # their sum (stack,), if the model has weights


class _NotFinite(Exception):
    pass


def measure(rows: Rows) -> Moments:
    return Moments(*_marking_gaps(rows, _measure))


def fingerprint(rows: Rows) -> RowSums:
    """The origins, the diagonal of `gram`, `cross` and `y_squares`, at less cost than `measure`."""
    if rows.x_cells > max(16, 4 * rows.tile.width) and not rows.sparse().is_sparse:
        return _marking_gaps(rows, _with_roles_swapped)
    found = measure(rows)
    return found.origin, found.y_origin, diagonal(found.gram), found.cross, found.y_squares


def _with_roles_swapped(rows: Rows) -> RowSums:
    """As responses, the columns of X are not multiplied by each other."""
    xp, (origin, y_origin) = rows.device.xp, _origins(rows)

    def sums(block: RowBlock) -> RowSums:
        gram, cross, squares = cross_products(block.y, block.x, block.weights, y_origin, origin)
        _check_finite(diagonal(gram), squares)
        return gram, cross, squares

    cells = work_cells(rows.device, 1 + y_origin.shape[1], origin.shape[1])
    gram, cross, squares = rows.sum(sums, cells)
    cross = xp.concat([gram[:, 1:, :1], cross[:, :, 1:].mT], axis=2)
    squares = xp.concat([gram[:, 0, :1], squares], axis=1)
    return origin, y_origin, squares, cross, diagonal(gram)[:, 1:]


def _marking_gaps(rows: Rows, sums: Callable[[Rows], RowSums]) -> RowSums:
    # Another thread may find the gaps first, so this tile may have begun before they were marked.
    marked = rows.job.has_gaps
    try:
        return sums(rows)
    except _NotFinite:
        if marked:
            raise _out_of_range("large") from None
    rows.job.has_gaps = True
    return _marking_gaps(rows, sums)


def _check_finite(*sums: Array) -> None:
    for one in sums:
        if not all_true(namespace(one).isfinite(one)):
            raise _NotFinite


def _out_of_range(how: str) -> ValueError:
    return ValueError(
        f"X or y holds values too {how} to square in float64, whose range is 1e-308 to 1e308. "
        "Change their units: that changes no t value."
    )


def check_underflow(moments: Moments) -> None:
    """Tell a column whose squares vanished from one that is constant."""
    columns = diagonal(moments.gram), moments.gram[:, 0, :]
    for squares, sums in (columns, (moments.y_squares, moments.cross[:, :, 0])):
        if any_true((squares < 1e-290) & (sums != 0)):
            raise _out_of_range("small")


def _measure(rows: Rows) -> RowSums:
    model, xp = rows.job.problem.model, rows.device.xp
    origin, y_origin = _origins(rows)

    def counts(weights: Array) -> RowSums:
        """The rows used and their log weights, unless the weights are only 0 and 1."""
        if not model.weighted:
            return ()
        used = weights > 0
        return count_true(used), xp.sum(xp.log(xp.where(used, weights, 1.0)), axis=1)

    def sums(block: RowBlock) -> RowSums:
        gram, cross, y_squares = cross_products(*block[:3], origin, y_origin)
        _check_finite(diagonal(gram), y_squares)
        return gram, cross, y_squares, *counts(block.weights)

    def sparse_sums(block: RowBlock) -> Any:
        design = design_rows(block.x, block.weights, origin)
        responses = shifted(block.y, block.weights, y_origin)
        cross, y_squares = (design.mT @ responses).mT, column_squares(responses)
        _check_finite(cross, y_squares)
        return design, None, (cross, y_squares, *counts(block.weights))

    if (rows := rows.sparse()).is_sparse:
        gram, cross, y_squares, *counted = sum_with_grams(rows, sparse_sums, 1)
        _check_finite(diagonal(gram))
    else:
        cells = work_cells(rows.device, 1 + origin.shape[1], y_origin.shape[1])
        gram, cross, y_squares, *counted = rows.sum(sums, cells)
    return origin, y_origin, gram, cross, y_squares, *(counted or [gram[:, 0, 0]])


def _origins(rows: Rows) -> RowSums:
    """The first row, or the first of the largest weight. Columns that are mostly 0 stay so."""
    head, problem, xp = rows.head(HEAD_ROWS), rows.job.problem, rows.device.xp
    if not problem.model.intercept:
        return xp.zeros_like(head.x[:, 0, :]), xp.zeros_like(head.y[:, 0, :])
    if head.weights is None:
        # Copies, which are small enough to stay in the cache, and do not change with the input.
        x, y = xp.asarray(head.x[:, 0, :], copy=True), xp.asarray(head.y[:, 0, :], copy=True)
    else:
        found = _heaviest(head)
        if rows.tile.rows > HEAD_ROWS and (problem.model.weighted or not all_true(found[2] > 0)):
            found = rows.sparse().sum(_heaviest, 0, _heavier)
        x, y = (xp.where(found[2] > 0, values, 0.0) for values in found[:2])
    if problem.sparse_entries is not None:
        used = True if head.weights is None else head.weights[:, :, None] > 0
        zeros, others = (xp.count_nonzero(one & used, axis=1) for one in (head.x == 0, head.x != 0))
        x = xp.where(zeros > others, 0.0, x)
    return x, y


def _heaviest(block: RowBlock) -> RowSums:
    """A row's x, y and weight."""
    xp, weights = namespace(block.y), block.weights
    if weights is None or weights.shape[0] == 1:
        row = 0 if weights is None else int(xp.argmax(weights))
        x, y, weights, _ = block.rows(slice(row, row + 1))
        x = x.dense() if isinstance(x, SparseRows) else x
        return x[:, 0, :], y[:, 0, :], xp.ones_like(y[:, 0, :1]) if weights is None else weights
    device = device_of(block.x)
    fit, row = (
        device.arange(block.x.shape[0])[:, None],
        xp.argmax(weights, axis=1)[:, None],
    )
    x, y = (one[fit, row, device.arange(one.shape[2])] for one in block[:2])
    return x, y, weights[fit, row]


def _heavier(first: RowSums, second: RowSums) -> RowSums:
    xp, later = namespace(first[0]), second[2] > first[2]
    return tuple(xp.where(later, other, one) for one, other in zip(first, second, strict=True))
