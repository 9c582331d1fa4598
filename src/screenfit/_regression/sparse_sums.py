"""Sums of z z' over rows that are mostly zeros, in time that follows their entries."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._backend.devices import Array
from .._backend.linalg import times_upper
from .._backend.products import cluster_weights, design_and_residuals, error_variances
from .._backend.sparse_rows import SparseRows, add_gram, mirror, quadratic_forms, sums_in_groups
from .blocks import Block
from .passes import Rows, Sums, add


def sum_with_grams(
    rows: Rows, function: Callable[[Block], tuple[SparseRows, Array, Sums]], count: int
) -> Sums:
    """`count` sums of u z z' (count, 1 + p, 1 + p), then other sums.

    `function` gives a block's z, its u (1, rows, count) or None for ones, and the other sums. The
    threads only make z, since a matrix of sums for each block would cost more than its entries.
    """
    size = rows.job.problem.model.layout.width + 1
    grams = np.zeros((count, size, size))
    totals: list[Sums] = []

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
    rows: Rows, fitted: Sums, factor: Array, power: int, stand_in: Array, outer: Array | None
) -> Sums:
    """As `sandwich_products`, where `fitted` is the two origins and the coefficients."""
    inverse = factor[0] @ factor[0].T if power else None

    def variances(block: Block) -> Any:
        design, residuals = design_and_residuals(*block[:3], *fitted)
        leverage = np.zeros(1) if inverse is None else quadratic_forms(design.matrix, inverse)
        spread, high = error_variances(residuals, leverage[None, :, None], power, stand_in)
        return design, spread, (high,)

    if outer is None:
        grams, high = sum_with_grams(rows, variances, stand_in.shape[1])
        return in_basis(grams[None], factor), high
    influence = factor @ outer.mT

    def diagonals(block: Block) -> Sums:
        design, spread, (high,) = variances(block)
        pull = design @ influence
        return spread.mT @ np.square(pull, out=pull), high

    return rows.sum(diagonals, factor.shape[1] // 4 + stand_in.shape[1])


def cluster_meats(rows: Rows, fitted: Sums, factor: Array) -> Sums:
    """The sum over clusters of the scores' products, and the number of clusters."""
    clusters, (_, width, size) = rows.job.problem.clusters, fitted[2].shape
    assert clusters is not None
    grams, present = np.zeros((width, size, size)), 0
    entries = min(size, rows.x_cells * -(-rows.job.problem.model.rows // clusters.count))
    for part, first, count in rows.whole_clusters(width * entries // 4 + 1):

        def tables(block: Block, first: int = first, count: int = count) -> Sums:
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
