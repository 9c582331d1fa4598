"""Robust covariances, as sandwiches T M T'.

A row's score is its residual e times its design z. The meat M sums the products of the scores: of
each row with itself (HC0 to HC3), with the rows of its cluster (CR1), or with its neighbours (Newey
and West). It is kept in the orthonormal basis z T, where the classical meat is s^2 times the
identity. For many responses only the variances are summed, which costs a factor of p less.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._backend import (
    HIGH_LEVERAGE,
    Array,
    add_gram,
    all_true,
    cluster_products,
    cluster_sums,
    cluster_weights,
    column_squares,
    count_true,
    design_and_residuals,
    diagonal,
    dots,
    inverse_cholesky,
    matmul,
    mirror,
    namespace,
    quadratic_forms,
    row_dots,
    rows_of_each_fit,
    sandwich_products,
    sums_in_groups,
    work_cells,
)
from .covariance import VANISHED, Covariance
from .minor_count import rare_terms
from .moments import Moments, sum_with_grams
from .read import RowBlock
from .rows import Rows, RowSums
from .solve import Solution, outer_factor
from .sweep import Sweep

UNKNOWN_VARIANCE = 1e8  # times s^2: so large that no difference between clusters is significant


class Robust(NamedTuple):
    """The robust errors of a stack of fits."""

    variance: Array  # of the coefficients (stack, r, 1 + p)
    meats: Array | None  # (stack, r, sandwiches, 1 + p, 1 + p)
    df: Array  # of the tests (stack,)
    rare: Array | None  # the terms that get no p-value (stack, 1 + p)
    n_clusters: Array | None  # (stack, ways of clustering)


def robust_errors(
    rows: Rows,
    moments: Moments,
    solution: Solution,
    sweep: Sweep | None,
    df: Array,
    classical: Array,
    whole: bool,
) -> Robust:
    """The errors under the model's covariance, given the residual df and the classical variances.

    `whole` asks for the meats, which joint tests need, as well as the variances.
    """
    problem, xp = rows.job.problem, rows.device.xp
    covariance, intercept = problem.model.options.covariance, problem.model.intercept
    n_obs, noise = moments.n_obs, solution.rss / df[:, None]
    scores = ScoreSums(rows, moments, solution, sweep, whole)
    meats, df_test, may_be_rare, n_clusters = [], df, n_obs > 0, None
    if covariance.power is not None:
        meat, high_leverages = scores.of_rows(covariance, noise)
        meats.append(_scaled(meat, covariance.row_correction(n_obs, df)))
        if intercept and not problem.clusters:
            may_be_rare = high_leverages > 0  # one of under five rows has a leverage of 1/4 or more
    if covariance.lags is not None:
        meats.append(scores.of_neighbours(covariance.lags))
    if problem.clusters:
        sums, counts = zip(*map(scores.of_clusters, range(len(problem.clusters))), strict=True)
        # Two clusterings count the rows that share both twice (Cameron, Gelbach and Miller 2011).
        meat = sums[0] if len(sums) == 1 else sums[0] + sums[1] - sums[2]
        n_clusters = xp.stack(counts[:2], axis=1)
        count = xp.min(n_clusters, axis=1)
        df_test = covariance.df(df, count)
        if covariance.uses_classical:
            for way in range(n_clusters.shape[1]):
                effects, df_between = scores.of_cluster_effects(way, noise, df)
                meats.append(effects)
                # If the fit absorbs every cluster, it cannot tell how much they vary.
                absorbs_all = xp.isinf(df_between)[:, None, None]
                unknown = absorbs_all & (scores.variances(effects) > 2 * classical)
                classical = xp.where(unknown, xp.nan, classical)
                df_test = xp.minimum(df_test, xp.round(df_between))
        elif intercept and whole and len(sums) == 1:
            # The scores of a term that is confined to one cluster vanish in every cluster.
            may_be_rare = ~whiten_meat(meat[:, 0, ...], solution.kept, noise[:, :1])[1]
        # Effects that lie within clusters cost the clusters' scores no degrees of freedom.
        df_scores = df if sweep is None else df + sweep.nested_df
        meats.append(_scaled(meat, count / (count - 1) * (n_obs - 1) / df_scores))

    variance = covariance.combine(classical, [*map(scores.variances, meats)])
    variance = xp.where(df_test[:, None, None] > 0, variance, xp.nan)  # or the sums are rounding
    rare = rare_terms(rows if sweep is None else sweep.before, may_be_rare)
    return Robust(variance, xp.stack(meats, axis=2) if whole else None, df_test, rare, n_clusters)


def _scaled(sums: Array, factor: Array | float) -> Array:
    """Each fit's sums times its own factor."""
    if isinstance(factor, float):
        return sums
    return sums * namespace(sums).reshape(factor, (-1,) + (1,) * (sums.ndim - 1))


def whiten_meat(meat: Array, counted: Array, noise: Array) -> tuple[Array, Array]:
    """The `inverse_cholesky` of a stack of meats, and whether each is sound.

    A meat is not sound if it is singular, or if it vanishes beside `noise` (stack, 1).
    """
    factor = inverse_cholesky(meat, counted)
    scale = namespace(meat).maximum(diagonal(meat), noise)
    return factor, VANISHED * dots(row_dots(factor, factor), scale) < 1


@dataclass(frozen=True)
class ScoreSums:
    """Sums of products of the scores of a stack of fits.

    Each sum is a meat (stack, r, 1 + p, 1 + p) if `whole`, and otherwise the variances
    (stack, r, 1 + p) that the meat would give the coefficients.
    """

    rows: Rows
    moments: Moments
    solution: Solution
    sweep: Sweep | None
    whole: bool

    @cached_property
    def _sparse_rows(self) -> Rows:
        """Sparse sums of z z' lose as many digits as the normal equations, so not after QR."""
        return self.rows if self.solution.by_qr else self.rows.sparse()

    @cached_property
    def _outer(self) -> Array:
        return outer_factor(self.solution.factor, self.moments.origin)

    @cached_property
    def _basis(self) -> Array:
        """What turns a row of z into the coordinates of the sums."""
        return self.solution.factor if self.whole else matmul(self.solution.factor, self._outer.mT)

    def _inputs(self, block: RowBlock) -> tuple[Array, Array, Array, Array, Array, Array]:
        """The arguments of the backend's functions that need the residuals."""
        origins = self.moments.origin, self.moments.y_origin
        return block.x, block.y, block.weights, *origins, self.solution.coef

    def _products(self, scores: Array) -> Array:
        """The sum over units of the products of their scores (stack, units, r, 1 + p)."""
        xp, (height, count, width, size) = namespace(scores), scores.shape
        if not self.whole:
            pulls = xp.reshape(self._basis.mT[:, None, :, :] @ scores.mT, (height, count, -1))
            return xp.reshape(column_squares(pulls), (height, size, width)).mT
        scores = xp.reshape(xp.permute_dims(scores, (0, 2, 1, 3)), (height, -1, size))
        scores = xp.reshape(matmul(scores, self._basis), (height * width, count, size))
        return xp.reshape(matmul(scores.mT, scores), (height, width, size, size))

    def _in_basis(self, grams: Array) -> Array:
        """T' G T, in place of the sums G (r, 1 + p, 1 + p) of one sparse fit."""
        factor = self.solution.factor
        for at, gram in enumerate(grams):
            grams[at] = factor[0].T @ gram @ factor[0]
        return grams[None]

    def variances(self, sums: Array) -> Array:
        """The coefficients' variances, from any of the sums."""
        if not self.whole:
            return sums
        xp, size = namespace(sums), sums.shape[3]
        outer = xp.reshape(xp.broadcast_to(self._outer[:, None, ...], sums.shape), (-1, size, size))
        half = matmul(outer, xp.reshape(sums, outer.shape))
        return xp.reshape(row_dots(half, outer), sums.shape[:3])

    def of_rows(self, covariance: Covariance, noise: Array) -> RowSums:
        """The sum for independent rows, and the number of rows with a high leverage."""
        rows, factor, power = self._sparse_rows, self.solution.factor, covariance.power or 0
        xp, (_, width, size) = rows.device.xp, self.solution.coef.shape
        if self.whole and not rows.is_sparse and not (power and self.sweep):
            cells = work_cells(rows.device, size, width)
            return rows.sum(
                lambda block: sandwich_products(*self._inputs(block), factor, power, noise),
                cells and cells + (width + 1) * size,
            )
        inverse = factor[0] @ factor[0].T if power and rows.is_sparse else None

        def leverages(block: RowBlock, design: Array) -> Array:
            if inverse is not None:
                return quadratic_forms(design.matrix, inverse)[None]
            basis = matmul(design, factor)
            if self.sweep is None:
                return row_dots(basis, basis)
            weights = 1.0 if block.weights is None else block.weights
            share = weights * self.sweep.effects.variances(block)[:, :, 0]
            return row_dots(basis, basis) + xp.where(block.used(), share, 0.0)

        def weighted(block: RowBlock) -> tuple[Array, Array, RowSums]:
            design, residuals = design_and_residuals(*self._inputs(block))
            leverage = leverages(block, design) if power else xp.zeros_like(residuals[:, :, 0])
            weights = covariance.row_weight(residuals, leverage[:, :, None], noise[:, None, :])
            return design, weights, (count_true(leverage > HIGH_LEVERAGE),)

        def sums(block: RowBlock) -> RowSums:
            design, weights, (high,) = weighted(block)
            if not self.whole:
                return (((design @ self._basis) ** 2).mT @ weights).mT, high
            return self._products(xp.sqrt(weights)[..., None] * design[:, :, None, :]), high

        if not (self.whole and rows.is_sparse):
            return rows.sum(sums, 3 * (size + width) + 2 * self.whole * width * size)
        grams, high = sum_with_grams(rows, weighted, width)
        return self._in_basis(grams), high

    def of_clusters(self, way: int) -> RowSums:
        """The sum for one of the problem's clusterings, and its number of clusters."""
        rows, (_, width, size) = self.rows, self.solution.coef.shape
        if self._sparse_rows.is_sparse and self.whole:
            return self._of_sparse_clusters(way)

        def tables(block: RowBlock, clusters: Array, count: int) -> RowSums:
            return cluster_products(*self._inputs(block), clusters, count)

        cells, total, present = work_cells(rows.device, size, width), 0.0, 0.0
        cells = cells and cells + 6 * min(size, width)
        for scores, weights in rows.sum_by_cluster(tables, way, width * size, cells):
            total += self._products(scores)
            present += count_true(weights > 0)
        return total, present

    def _of_sparse_clusters(self, way: int) -> RowSums:
        rows, (_, width, size) = self._sparse_rows, self.solution.coef.shape

        def tables(block: RowBlock, clusters: Array, count: int) -> RowSums:
            design, residuals = design_and_residuals(*self._inputs(block))
            scores = (
                sums_in_groups(design.matrix, one, clusters[0], count) for one in residuals[0].T
            )
            return cluster_weights(block.weights, clusters, count), *scores

        mean_size = -(-rows.job.problem.model.rows // rows.job.problem.clusters[way].count)
        table_cells = width * min(size, rows.x_cells * mean_size) // 4 + 1
        grams, present = np.zeros((width, size, size)), 0.0
        for weights, *scores in rows.sum_by_cluster(tables, way, table_cells, 0):
            for table, gram in zip(scores, grams, strict=True):
                add_gram(table, None, gram)
            present += count_true(weights > 0)
        for gram in grams:
            mirror(gram)
        return self._in_basis(grams), present

    def of_cluster_effects(self, way: int, noise: Array, df: Array) -> RowSums:
        """The sum if each cluster has a random effect (Moulton 1986), and the df between clusters.

        CR1 is too small when few clusters decide a term, since the fit then absorbs much of their
        effects. This is to CR1 what classical errors are to HC3. With q the clusters' sums of the
        orthonormal design, C = diag(sizes) - q q' is what the fit leaves of the clusters'
        indicators. The variances within and between clusters follow from the expected sums of
        squares (Henderson 1953), which need only the traces of C and of its square.
        """
        device, (_, width, size) = self.rows.device, self.solution.coef.shape
        xp, factor, rows = device.xp, self.solution.factor, self._sparse_rows
        if self.sweep is not None:  # fixed effects take up the mean, as an intercept would
            factor = xp.asarray(factor, copy=True)
            factor[:, 0, 0] = self.moments.gram[:, 0, 0] ** -0.5

        def tables(block: RowBlock, clusters: Array, count: int) -> RowSums:
            roots = None if block.weights is None else xp.sqrt(block.weights)
            both = design_and_residuals(*self._inputs(block))
            return tuple(cluster_sums(one, roots, clusters, count) for one in both)

        gram = device.zeros(factor.shape)
        trace = squares = total = residual_squares = 0.0
        cells = 3 * (rows.x_cells + width + 2)
        for sums, residual_sums in rows.sum_by_cluster(tables, way, size + width, cells):
            sizes, q = sums[:, :, 0], matmul(sums, factor)
            absorbed = row_dots(q, q)
            gram += matmul(q.mT, q)
            total += xp.sum(sizes, axis=1, keepdims=True)
            trace += xp.sum(sizes - absorbed, axis=1, keepdims=True)
            squares += xp.sum(sizes * (sizes - 2 * absorbed), axis=1, keepdims=True)
            residual_squares += column_squares(residual_sums)
        squares += xp.sum(gram * gram, axis=(1, 2))[:, None]
        divisor, excess = squares - trace * trace / df[:, None], residual_squares - noise * trace
        between = xp.where(divisor > 1e-9 * squares, xp.maximum(excess / divisor, 0.0), 0.0)
        within = xp.maximum(noise - between * trace / df[:, None], 0.0)
        # If the fit absorbs every cluster, only contrasts within clusters can be tested.
        absorbs_all = trace < 1e-6 * total
        between = xp.where(absorbs_all, UNKNOWN_VARIANCE * noise, between)
        within = xp.where(absorbs_all, noise, within)
        df_between = xp.where(absorbs_all, xp.inf, trace * trace / squares)[:, 0]
        if self.whole:
            meat = between[:, :, None, None] * gram[:, None, :, :]
            return meat + within[:, :, None, None] * device.eye(size), df_between
        own, shared = (row_dots(one, self._outer) for one in (self._outer, self._outer @ gram))
        parts = xp.stack([within, between], axis=2)
        return matmul(parts, xp.stack([own, shared], axis=1)), df_between

    def of_neighbours(self, lags: int) -> Array:
        """Newey and West's sum, in which rows d apart count 1 - d / (lags + 1) times.

        Two such rows share lags + 1 - d windows of lags + 1 consecutive rows. So the sum is that of
        the windows' summed scores, as if they were clusters, over lags + 1. Rows that the fit
        leaves out take no place in a window.
        """
        device, (height, width, size) = self.rows.device, self.solution.coef.shape
        # Longer windows only add more of those that hold every row, whose scores sum to 0.
        xp, reach = device.xp, min(lags, self.rows.stack.rows)
        earlier, total = device.zeros((height, reach, width * size)), 0.0

        def add_windows(scores: Array, used: Array) -> None:
            """Add the windows that end in the used rows, which may begin in `earlier` rows."""
            nonlocal earlier, total
            scores = xp.concat([earlier, scores], axis=1)
            if not all_true(used):  # the rows that are left out move to the front
                is_used = xp.concat([device.full((height, reach), True, xp.bool), used], axis=1)
                order = xp.argsort(xp.astype(is_used, xp.int8), axis=1, stable=True)
                scores = rows_of_each_fit(scores, order)
            count, running = used.shape[1], xp.cumulative_sum(scores, axis=1, include_initial=True)
            is_new = device.arange(count, dtype=xp.float64) >= count_true(~used)[:, None]
            sums = xp.where(is_new[:, :, None], running[:, -count:, :] - running[:, :count, :], 0.0)
            sums = xp.reshape(sums, (height, count, width, size))
            earlier, total = scores[:, count:, :], total + self._products(sums)

        def add_block(_: slice, block: RowBlock) -> None:
            design, residuals = design_and_residuals(*self._inputs(block))
            scores = residuals[:, :, :, None] * design[:, :, None, :]
            add_windows(xp.reshape(scores, (height, -1, width * size)), block.used())

        self.rows.each(lambda block: block, 6 * width * size, add_block)
        if reach:
            add_windows(xp.zeros_like(earlier), device.full((height, reach), True, xp.bool))
        return total / (lags + 1)
