"""Robust covariances, as sandwiches T M T'.

A row's score is its residual e times its design z. The meat M sums the products of the scores: of
each row with itself (HC0 to HC3), with the rows of its cluster (CR1), or with its neighbours (Newey
and West). It is kept in the orthonormal basis z T, where the classical meat is s^2 times the
identity. For many responses only the variances are summed, which costs a factor of p less.
"""

from functools import cached_property

from .._backend import (
    Array,
    all_true,
    cluster_products,
    cluster_sums,
    cluster_weights,
    column_squares,
    count_true,
    namespace,
    row_dots,
    rows_of_each_fit,
    weighted_grams,
)
from .estimates import ByDesign, ByResponse, FitStatus, StackFit
from .minor_count import rare_terms
from .rows import Rows, RowSums
from .stacks import RowBlock
from .sweep import Sweep

UNKNOWN_VARIANCE = 1e8  # times s^2: so large that no difference between clusters is significant


def robust_errors(
    rows: Rows, fit: StackFit, sweep: Sweep | None, whole: bool
) -> tuple[ByDesign, ByResponse]:
    """A classical fit, with the errors and tests of the model's covariance in place of its own.

    `whole` asks for the meats, which joint tests need, as well as the variances.
    """
    problem, xp, design = rows.problem, rows.device.xp, fit.design
    covariance = problem.model.options.covariance
    n_obs, df, classical = design.n_obs, design.df_test, fit.response.stderr**2
    scores = ScoreSums(fit.accurate(rows), fit, whole)
    meats, df_test, n_clusters = [], df, None
    if covariance.power is not None:
        meats.append(_scaled(scores.of_rows(), covariance.row_correction(n_obs, df)))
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
                effects, df_between = scores.of_cluster_effects(way)
                meats.append(effects)
                # If the fit absorbs every cluster, it cannot tell how much they vary.
                absorbs_all = xp.isinf(df_between)[:, None, None]
                unknown = absorbs_all & (scores.variances(effects) > 2 * classical)
                classical = xp.where(unknown, xp.nan, classical)
                df_test = xp.minimum(df_test, xp.round(df_between))
        # Effects that lie within clusters cost the clusters' scores no degrees of freedom.
        df_scores = df if sweep is None else df + sweep.nested_df
        meats.append(_scaled(meat, count / (count - 1) * (n_obs - 1) / df_scores))

    variance = covariance.combine(classical, [*map(scores.variances, meats)])
    has_error = (design.kept & (df_test[:, None] > 0))[:, None, :]  # or the sums are rounding
    status = xp.where(df_test > 0, design.status, int(FitStatus.NO_RESIDUAL_DF))
    status = xp.maximum(status, design.status)
    rare = rare_terms(rows if sweep is None else sweep.before, fit)
    design = design._replace(df_test=df_test, status=status, rare=rare, n_clusters=n_clusters)
    response = fit.response._replace(stderr=xp.sqrt(xp.where(has_error, variance, xp.nan)))
    return design, response._replace(meats=xp.stack(meats, axis=2) if whole else None)


def _scaled(sums: Array, factor: Array | float) -> Array:
    """Each fit's sums times its own factor."""
    if isinstance(factor, float):
        return sums
    return sums * namespace(sums).reshape(factor, (-1,) + (1,) * (sums.ndim - 1))


class ScoreSums:
    """Sums of products of the scores of a stack of fits.

    Each sum is a meat (stack, r, 1 + p, 1 + p) if `whole`, and otherwise the variances
    (stack, r, 1 + p) that the meat would give the coefficients.
    """

    def __init__(self, rows: Rows, fit: StackFit, whole: bool) -> None:
        self.rows, self.fit, self.whole, self.outer = rows, fit, whole, fit.design.outer()

    @cached_property
    def _inverse(self) -> Array:
        """What turns a row's score into its pull on the coefficients."""
        return self.fit.factor @ self.outer.mT

    def _products(self, scores: Array) -> Array:
        """The sum over units of the products of their scores (stack, units, r, 1 + p)."""
        xp, (height, count, width, size) = self.fit.xp, scores.shape
        if not self.whole:
            pulls = xp.reshape(self._inverse.mT[:, None, :, :] @ scores.mT, (height, count, -1))
            return xp.reshape(column_squares(pulls), (height, size, width)).mT
        scores = xp.reshape(xp.permute_dims(scores, (0, 2, 1, 3)), (height, -1, size))
        scores = xp.reshape(scores @ self.fit.factor, (height * width, count, size))
        return xp.reshape(scores.mT @ scores, (height, width, size, size))

    def variances(self, sums: Array) -> Array:
        """The coefficients' variances, from any of the sums."""
        outer = self.outer[:, None, :, :]
        return self.fit.xp.vecdot(outer @ sums, outer) if self.whole else sums

    def of_rows(self) -> Array:
        """The sum for independent rows."""
        rows, fit, xp = self.rows if self.whole else self.rows.dense(), self.fit, self.fit.xp
        covariance, (_, width, size) = rows.problem.model.options.covariance, fit.coef.shape

        def sums(block: RowBlock) -> RowSums:
            design, residuals = fit.weighted(block)
            basis = fit.basis(design)
            leverage = fit.variances(basis) if covariance.power else 0 * residuals[:, :, :1]
            if covariance.power and fit.effects is not None:
                share = fit.effects.variances(block) * block.precisions()
                leverage += xp.where(block.used()[:, :, None], share, 0.0)
            weights = covariance.row_weight(residuals, leverage, fit.noise)
            if self.whole:
                return (weighted_grams(basis, weights),)
            return ((((basis @ self.outer.mT) ** 2).mT @ weights).mT,)

        if rows.is_sparse:
            return fit.factor.mT @ rows.sum(sums)[0] @ fit.factor
        return rows.sum(sums, 3 * (size + width) + self.whole * width * size)[0]

    def of_clusters(self, way: int) -> RowSums:
        """The sum for one of the problem's clusterings, and its number of clusters."""

        def tables(block: RowBlock, clusters: Array, count: int) -> RowSums:
            design, residuals = self.fit.weighted(block)
            scores = cluster_products(residuals, design, clusters, count)
            return scores, cluster_weights(block.weights, clusters, count)

        (_, width, size), total, present = self.fit.coef.shape, 0.0, 0.0
        for scores, weights in self.rows.sum_by_cluster(tables, way, width * size):
            total += self._products(scores)
            present += count_true(weights > 0)
        return total, present

    def of_cluster_effects(self, way: int) -> RowSums:
        """The sum if each cluster has a random effect (Moulton 1986), and the df between clusters.

        CR1 is too small when few clusters decide a term, since the fit then absorbs much of their
        effects. This is to CR1 what classical errors are to HC3. With q the clusters' sums of the
        orthonormal design, C = diag(sizes) - q q' is what the fit leaves of the clusters'
        indicators. The variances within and between clusters follow from the expected sums of
        squares (Henderson 1953), which need only the traces of C and of its square.
        """
        fit, device, (_, width, size) = self.fit, self.rows.device, self.fit.coef.shape
        xp, factor, noise, df = device.xp, fit.factor, fit.response.noise, fit.design.df_test
        if fit.effects is not None:  # they take up the mean, as an intercept would
            factor = xp.asarray(factor, copy=True)
            factor[:, 0, 0] = fit.design.squares[:, 0] ** -0.5

        def tables(block: RowBlock, clusters: Array, count: int) -> RowSums:
            roots = None if block.weights is None else xp.sqrt(block.weights)
            return tuple(cluster_sums(one, roots, clusters, count) for one in fit.weighted(block))

        gram = device.zeros(factor.shape)
        trace = squares = total = residual_squares = 0.0
        for sums, residual_sums in self.rows.sum_by_cluster(tables, way, size + width):
            sizes, q = sums[:, :, 0], sums @ factor
            absorbed = row_dots(q, q)
            gram += q.mT @ q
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
        own, shared = (row_dots(one, self.outer) for one in (self.outer, self.outer @ gram))
        parts = xp.stack([within, between], axis=2)
        return parts @ xp.stack([own, shared], axis=1), df_between

    def of_neighbours(self, lags: int) -> Array:
        """Newey and West's sum, in which rows d apart count 1 - d / (lags + 1) times.

        Two such rows share lags + 1 - d windows of lags + 1 consecutive rows. So the sum is that of
        the windows' summed scores, as if they were clusters, over lags + 1. Rows that the fit
        leaves out take no place in a window.
        """
        device, (height, width, size) = self.rows.device, self.fit.coef.shape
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
            design, residuals = self.fit.weighted(block)
            scores = residuals[:, :, :, None] * design[:, :, None, :]
            add_windows(xp.reshape(scores, (height, -1, width * size)), block.used())

        self.rows.dense().each(lambda block: block, 6 * width * size, add_block)
        if reach:
            add_windows(xp.zeros_like(earlier), device.full((height, reach), True, xp.bool))
        return total / (lags + 1)
