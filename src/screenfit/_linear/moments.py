"""The first pass: cross-products about one of the fit's own rows.

That removes any large offset as the mean would, but needs no pass of its own, and it makes a
constant column exactly 0. The intercept takes up the rest of the centring.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._backend import (
    FIRST_AXIS,
    Array,
    SparseRows,
    add_gram,
    all_true,
    any_true,
    column_squares,
    count_true,
    cross_products,
    design_rows,
    diagonal,
    fused,
    mirror,
    namespace,
    rows_of_each_fit,
    shifted,
    work_cells,
)
from .read import RowBlock
from .rows import HEAD_ROWS, Rows, RowSums, add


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


class Moments(NamedTuple):
    """Sums over the rows of z = [1, x - origin] and v = y - y_origin, for a stack of fits."""

    origin: Array  # (stack, p), and 0 without an intercept
    y_origin: Array  # (stack, r)
    gram: Array  # z z' (stack, 1 + p, 1 + p)
    cross: Array  # v z' (stack, r, 1 + p)
    y_squares: Array  # (stack, r)
    n_obs: Array  # (stack,), as floats
    log_weights: Array = None  # their sum (stack,), if the model has weights
    noise: Array = None  # the length that a sweep of fixed effects may leave of each column of z


class _NotFinite(Exception):
    pass


def measure(rows: Rows) -> Moments:
    """The moments of a stack. If they show that values are missing, the job learns of it."""
    return Moments(*_noticing_missing(rows, _measure))


def fingerprint(rows: Rows) -> RowSums:
    """The origins, the diagonal of `gram`, `cross` and `y_squares`, at less cost than `measure`."""
    if rows.x_cells > max(16, 4 * rows.stack.width) and not rows.sparse().is_sparse:
        return _noticing_missing(rows, _with_roles_swapped)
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


def _noticing_missing(rows: Rows, sums: Callable[[Rows], RowSums]) -> RowSums:
    # Another thread may notice them first, so this stack may have begun before they were marked.
    marked = rows.job.has_missing
    try:
        return sums(rows)
    except _NotFinite:
        if marked:
            raise out_of_range("large") from None
    rows.job.has_missing = True
    return _noticing_missing(rows, sums)


def _check_finite(*sums: Array) -> None:
    if not all_true(_are_finite(sums)):
        raise _NotFinite


@fused(FIRST_AXIS)
def _are_finite(sums: tuple[Array, ...]) -> Array:
    xp = namespace(sums[0])
    return xp.concat([xp.reshape(xp.isfinite(one), (one.shape[0], -1)) for one in sums], axis=1)


def out_of_range(how: str) -> ValueError:
    return ValueError(
        f"X or y holds values too {how} to square in float64, whose range is 1e-308 to 1e308. "
        "Change their units: that changes no t value."
    )


def check_underflow(moments: Moments) -> None:
    """Tell a column whose squares vanished from one that is constant."""
    columns = diagonal(moments.gram), moments.gram[:, 0, :]
    for squares, sums in (columns, (moments.y_squares, moments.cross[:, :, 0])):
        if any_true((squares < 1e-290) & (sums != 0)):
            raise out_of_range("small")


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
    """What x and y are taken about, which is 0 without an intercept."""
    if rows.job.problem.model.intercept:
        return heaviest_row(rows)
    return tuple(rows.device.xp.zeros_like(one[:, 0, :]) for one in rows.head(1)[:2])


def heaviest_row(rows: Rows) -> RowSums:
    """The x and y of the first row of the largest weight. Columns that are mostly 0 get 0."""
    head, problem, xp = rows.head(), rows.job.problem, rows.device.xp
    if head.weights is None:
        # Copies, which are small enough to stay in the cache, and do not change with the input.
        x, y = xp.asarray(head.x[:, 0, :], copy=True), xp.asarray(head.y[:, 0, :], copy=True)
    else:
        found = _heaviest(head)
        if rows.stack.rows > HEAD_ROWS and (problem.model.weighted or not all_true(found[2] > 0)):
            found = rows.sparse().sum(_heaviest, 0, _heavier)
        x, y = (xp.where(found[2] > 0, values, 0.0) for values in found[:2])
    if problem.sparse_entries is not None:
        used = head.used()[:, :, None]
        zeros, others = (xp.count_nonzero(one & used, axis=1) for one in (head.x == 0, head.x != 0))
        x = xp.where(zeros > others, 0.0, x)
    return x, y


def _heaviest(block: RowBlock) -> RowSums:
    """The x, y and weight of each fit's heaviest row in the block."""
    xp = namespace(block.y)
    weights = xp.ones_like(block.y[:, :1, 0]) if block.weights is None else block.weights
    row = xp.argmax(weights, axis=1, keepdims=True)
    return tuple(rows_of_each_fit(one, row)[:, 0, :] for one in (*block[:2], weights[:, :, None]))


def _heavier(first: RowSums, second: RowSums) -> RowSums:
    xp, later = namespace(first[0]), second[2] > first[2]
    return tuple(xp.where(later, other, one) for one, other in zip(first, second, strict=True))
