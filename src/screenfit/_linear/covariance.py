"""Robust covariances, as sandwiches T M T'.

The meat M is kept in the orthonormal basis z T, where the classical one is s^2 times the identity.
For many responses only the variances are summed, which costs a factor of p less.
"""

from typing import NamedTuple

import numpy as np

from .._backend import (
    Array,
    SparseRows,
    all_true,
    cluster_products,
    column_squares,
    count_true,
    design_rows,
    device_of,
    matmul,
    namespace,
    put_cells,
    row_dots,
    sandwich_products,
    score_products,
    times_upper,
    to_host,
    work_cells,
)
from .moments import HEAD_ROWS, Moments, cluster_meats, in_basis, row_meats
from .rows import RowBlock, Rows, RowSums
from .solve import QR_LIMITS, Solution

COVARIANCES = ("classical", "HC0", "HC1", "HC2", "HC3", "CR1", "guarded")
# The power of 1 - leverage that divides each squared residual.
LEVERAGE_POWER = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2, "guarded": 2}
MIN_ROWS_OFF_MODE = 5
VANISHED = 1e-12  # the share of the classical variance below which a robust one is only rounding


class Robust(NamedTuple):
    variance: Array  # of the coefficients (stack, r, 1 + p)
    meats: Array | None  # (stack, r, sandwiches, 1 + p, 1 + p)
    df: Array  # of the tests (stack,)
    rare: Array | None  # the terms that get no p-value (stack, 1 + p)


def zero_row(origin: Array) -> Array:
    """z = [1, x - origin] at x = 0, as (stack, 1, 1 + p)."""
    device = device_of(origin)
    row = device.full((origin.shape[0], 1, origin.shape[1] + 1), 1.0)
    row[:, 0, 1:] = -origin
    return row


def outer_factor(factor: Array, origin: Array) -> Array:
    """The factor of the coefficients of [1, x] itself."""
    return namespace(factor).concat([matmul(zero_row(origin), factor), factor[:, 1:, :]], axis=1)


def robust_errors(
    rows: Rows, moments: Moments, solution: Solution, df: Array, classical: Array, full: bool
) -> Robust:
    """`df` is the residuals', NaN if it is 0. `full` asks for the meats."""
    model, xp = rows.job.problem.model, rows.device.xp
    cov, outer = model.options.cov, outer_factor(solution.factor, moments.origin)
    height, width, size = solution.coef.shape
    sandwiches, rare = [], None

    def scaled(total: Array, scale: Array) -> Array:
        return total * xp.reshape(scale, (height,) + (1,) * (total.ndim - 1))

    fitted = moments.origin, moments.y_origin, solution.coef
    # Sums of z z' lose as many digits as the normal equations do.
    sparse = rows.sparse() if not solution.by_qr else rows
    if cov in LEVERAGE_POWER:
        choice = (
            solution.factor,
            LEVERAGE_POWER[cov],
            solution.rss / df[:, None],
            None if full else outer,
        )
        cells = work_cells(rows.device, size, width)
        cells = cells and cells + (full * width + 1) * size
        if sparse.is_sparse:
            total, high = row_meats(sparse, fitted, *choice)
        elif full and not LEVERAGE_POWER[cov] and _is_tall_and_easy(rows, solution):
            (total,) = rows.sum(lambda block: (score_products(*block[:3], *fitted),), cells)
            total = in_basis(total, solution.factor)
        else:
            total, high = rows.sum(
                lambda block: sandwich_products(*block[:3], *fitted, *choice),
                cells,
            )
        sandwiches.append(scaled(total, moments.n_obs / df) if cov == "HC1" else total)
        if cov == "guarded":
            rare = _rare_terms(rows, (high > 0) | (not model.intercept), size)
    if model.clustered:
        if full and sparse.is_sparse:
            total, count = cluster_meats(sparse, fitted, solution.factor)
        else:
            total, count = _cluster_sums(rows, moments, solution, None if full else outer)
        count = xp.where(count > 1, count, xp.nan)
        sandwiches.append(scaled(total, count / (count - 1) * (moments.n_obs - 1) / df))
        df = xp.where(df > 0, count - 1, xp.nan)

    variances = [_diagonal(outer, one) for one in sandwiches] if full else sandwiches
    variance = classical if cov == "guarded" else variances[0]
    for other in variances if cov == "guarded" else ():
        variance = xp.maximum(variance, other)
    # Residuals that the fit itself forces to 0, as in a cluster with its own dummy, say nothing.
    variance = xp.where(variance < VANISHED * classical, xp.nan, variance)
    if not solution.plain:  # without residual degrees of freedom the sums are only rounding
        variance = xp.where(df[:, None, None] > 0, variance, xp.nan)
    meats = sandwiches[0][:, :, None, ...] if len(sandwiches) == 1 else xp.stack(sandwiches, axis=2)
    return Robust(variance, meats if full else None, df, rare)


def _is_tall_and_easy(rows: Rows, solution: Solution) -> bool:
    """Whether to turn the sums into the orthonormal basis, in place of each row."""
    is_tall = rows.tile.rows >= max(4096, 4 * solution.kept.shape[1])
    return is_tall and not solution.by_qr and all_true(solution.inflation <= QR_LIMITS["auto"])


def _diagonal(outer: Array, meat: Array) -> Array:
    """The diagonal of outer M outer', for each response's M."""
    xp = namespace(meat)
    height, width, size, _ = meat.shape
    each = outer
    if width > 1:
        each = xp.reshape(xp.broadcast_to(outer[:, None, :, :], meat.shape), (-1, size, size))
    diagonal = row_dots(
        times_upper(xp.reshape(meat, each.shape).mT, each, transposed=True).mT, each
    )
    return xp.reshape(xp.maximum(diagonal, 0.0), (height, width, size))


def _cluster_sums(
    rows: Rows, moments: Moments, solution: Solution, outer: Array | None
) -> tuple[Array, Array]:
    """The sum over clusters of the scores' products (or squares), and the number of clusters."""
    xp, (height, width, size) = rows.device.xp, solution.coef.shape
    basis = solution.factor if outer is None else matmul(solution.factor, outer.mT)
    total = present = 0.0
    for part, first, count in rows.whole_clusters(width * size):

        def table(block: RowBlock, first: int = first, count: int = count) -> RowSums:
            x, y, weights, clusters = block
            assert clusters is not None
            fixed = (moments.origin, moments.y_origin, solution.coef)
            return cluster_products(
                x, y, weights, *fixed, clusters - first if first else clusters, count
            )

        cells = work_cells(rows.device, size, width)
        scores, weights = part.sum(table, cells and cells + 6 * min(size, width))
        if outer is None:
            scores = xp.reshape(xp.permute_dims(scores, (0, 2, 1, 3)), (height, -1, size))
            scores = xp.reshape(times_upper(scores, basis), (height * width, count, size))
            total += matmul(scores.mT, scores)
        else:
            scores = basis.mT[:, None, :, :] @ scores.mT
            total += column_squares(xp.reshape(scores, (height, count, size * width)))
        present += count_true(weights > 0)
    if outer is None:
        return xp.reshape(total, (height, width, size, size)), present
    return xp.reshape(total, (height, size, width)).mT, present


def _rare_terms(rows: Rows, suspect: Array, size: int) -> Array | None:
    """The columns with fewer than 5 rows off their commonest value.

    With an intercept, one of those rows has a leverage of at least 1/4: other fits are spared.
    """
    device, chosen = device_of(suspect), np.flatnonzero(to_host(suspect))
    if not len(chosen) or size == 1:
        return None
    xp, rows, few = device.xp, rows.some(chosen), 2 * MIN_ROWS_OFF_MODE - 1

    def used_rows(block: RowBlock) -> Array:
        return (
            xp.ones_like(block.y[:, :, 0], dtype=xp.bool)
            if block.weights is None
            else block.weights > 0
        )

    def first_used(x: Array, used: Array) -> RowSums:
        order = xp.argsort(xp.astype(~used, xp.int8), axis=1, stable=True)[
            :, : min(few, x.shape[1])
        ]
        spread = xp.broadcast_to(order[:, :, None], (*order.shape, size - 1))
        return xp.take_along_axis(x, spread, axis=1), xp.take_along_axis(used, order, axis=1)

    def merge(upper: RowSums, lower: RowSums) -> RowSums:
        return first_used(*(xp.concat(pair, axis=1) for pair in zip(upper, lower, strict=True)))

    # If so few rows differ, the commonest value of the first 9 rows is the commonest of all.
    first = rows.head(HEAD_ROWS)
    head, used = first_used(first.x, used_rows(first))
    if rows.tile.rows > HEAD_ROWS and not all_true(used):
        head, used = rows.sum(lambda block: first_used(block.x, used_rows(block)), 3, merge)
    head = xp.where(used[:, :, None], head, xp.nan)
    votes = xp.count_nonzero(head[:, :, None, :] == head[:, None, :, :], axis=2)
    mode = xp.take_along_axis(head, xp.argmax(votes, axis=1, keepdims=True), axis=1)

    def count_off(block: RowBlock) -> RowSums:
        if not isinstance(block.x, SparseRows):
            return (xp.count_nonzero((block.x != mode) & used_rows(block)[:, :, None], axis=1),)
        cells = design_rows(block.x, 1.0 * used_rows(block), mode[:, 0, :]).matrix
        return (np.bincount(cells.indices[cells.data != 0], minlength=size)[None, 1:],)

    rows = rows.sparse()
    (off,) = rows.sum(count_off, rows.x_cells // 2 + 1)
    rare = device.zeros((len(chosen), size), xp.bool)
    rare[:, 1:] = (off > 0) & (off < MIN_ROWS_OFF_MODE)  # a constant column is an intercept
    return put_cells(device.zeros((suspect.shape[0], size), xp.bool), (chosen,), rare)
