"""What a fit says about single rows: fitted values, residuals, leverage and predictions.

All come from z = [1, x - origin] and from q = T' z, the row in the fit's orthonormal basis, so no
n x n matrix is formed.
"""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, TypeAlias

import numpy as np

from .._backend import (
    FULL_LEVERAGE,
    Array,
    SparseRows,
    all_true,
    design_rows,
    length,
    matmul,
    namespace,
    pick,
    put_cells,
    quadratic_forms,
    row_dots,
    shifted,
    t_quantile,
)
from .._data import Key, positions
from .._linear import (
    SPARSE_QR_LIMIT,
    ByDesign,
    ByResponse,
    Covariance,
    Estimates,
    FitJob,
    FittedEffects,
    Problem,
    RowBlock,
    Rows,
    Stack,
    fingerprint,
    frozen,
    plan_stacks,
)

SMALL_OFFSET = 16  # times a column's spread: leaving it in costs about one digit
SMALL_CELLS = 1 << 14


class StackFit:
    """The estimates of a stack, and what all its blocks of rows need of them."""

    def __init__(self, design: ByDesign, response: ByResponse) -> None:
        self.design, self.response, self.xp = design, response, namespace(design.kept)

    @cached_property
    def effects(self) -> FittedEffects | None:
        design, y_effects = self.design, self.response.y_effects
        if y_effects is None:
            return None
        return FittedEffects(design.x_effects, y_effects.mT, design.level_weights, design.probe)

    def within(self, rows: Rows) -> Rows:
        """The rows as the fit saw them, which is after any fixed effects were subtracted."""
        if self.effects is None:
            return rows
        return rows.adjusted(self.effects.known).adjusted(self.effects.subtract)

    def baseline(self, block: RowBlock) -> Array:
        """What was subtracted from y: its origin, or each row's fixed effects."""
        if self.effects is None:
            return self.response.y_origin[:, None, :]
        return self.effects.of_rows(self.effects.y, block)

    @cached_property
    def absorbed(self) -> Array:
        """The largest fixed effect of each column of z (stack, 1 + p), which sets its rounding."""
        xp, sizes = self.xp, self.xp.zeros_like(self.design.squares)
        if self.effects is not None:
            effects = self.effects.x
            sizes[:, 1:] = xp.max(xp.where(effects == effects, xp.abs(effects), 0.0), axis=1)
        return sizes

    @cached_property
    def coef(self) -> Array:
        return self.response.shifted_coef().mT

    @cached_property
    def factor(self) -> Array:
        return self.design.kept_factor()

    @cached_property
    def noise(self) -> Array:
        """s^2 (stack, 1, responses)."""
        return (self.response.rss / (self.design.n_obs - self.design.rank)[:, None])[:, None, :]

    @cached_property
    def spreads(self) -> Array:
        """The root mean square of each column of z (stack, 1 + p)."""
        return self.xp.sqrt(self.design.squares / self.design.squares[:, :1])

    @cached_property
    def _offsets_are_small(self) -> bool:
        return all_true(self.xp.abs(self.design.origin) <= SMALL_OFFSET * self.spreads[:, 1:])

    def times(self, x: Array, matrix: Array) -> Array:
        """z @ matrix. Where that is accurate enough, x is multiplied as it is, with no copy."""
        origin, first, rest = self.design.origin[:, None, :], matrix[:, :1, :], matrix[:, 1:, :]
        if x.size > SMALL_CELLS and self._offsets_are_small:
            product, first = x @ rest, first - matmul(origin, rest)
        elif isinstance(x, SparseRows):
            return design_rows(x, None, self.design.origin) @ matrix
        else:
            product = (x - origin) @ rest
        product += first
        return product

    def variances(self, x: Array, meat: int | None = None) -> Array:
        """q'q (stack, rows, 1), or q' M q for each response's M of one of the sandwiches."""
        xp, meats = self.xp, self.response.meats
        if isinstance(x, SparseRows):
            if x.shape[1] > x.shape[2] and self._metrics:
                design = design_rows(x, None, self.design.origin).matrix
                metrics = self._metrics[0 if meat is None else 1 + meat]()
                return np.stack([quadratic_forms(design, one) for one in metrics], axis=1)[None]
            step = max(SMALL_CELLS * 32 // x.shape[2], 1)
            blocks = (x[:, at : at + step].dense() for at in range(0, x.shape[1], step))
            return np.concatenate([self.variances(some, meat) for some in blocks], axis=1)
        basis = self.times(x, self.factor)
        if meat is None:
            return row_dots(basis, basis)[:, :, None]
        return xp.vecdot(basis[:, None, :, :] @ meats[:, :, meat, :, :], basis[:, None, :, :]).mT

    @cached_property
    def _metrics(self) -> list[Callable[[], Array]]:
        """For sparse rows, T T' and each T M T', on demand. Nothing if they would lose digits."""
        factor, meats = self.factor[0], self.response.meats
        if not np.vecdot(factor, factor) @ self.design.squares[0] <= SPARSE_QR_LIMIT:
            return []
        return [cache(lambda: [factor @ factor.T])] + [
            cache(lambda at=at: factor @ meats[0, :, at] @ factor.T)
            for at in range(0 if meats is None else meats.shape[2])
        ]

    @cached_property
    def vanishing(self) -> Array | None:
        return self.design.vanishing()[1]

    def unscaled_variances(self, block: RowBlock) -> Array:
        """The variance of each row's fitted value (stack, rows, 1), if the errors' is 1."""
        found = self.variances(block.x)
        return found if self.effects is None else found + self.effects.variances(block)


# Gives (stack, rows, responses), or (stack, rows, 1) if responses make no difference.
RowFunction: TypeAlias = Callable[[RowBlock, StackFit], Array]


def fitted(block: RowBlock, fit: StackFit) -> Array:
    values = fit.times(block.x, fit.coef)
    values += fit.baseline(block)
    if block.y is not None and block.weights is not None:
        values += 0 * block.y  # NaN where y is
    return values


def residuals(block: RowBlock, fit: StackFit) -> Array:
    values = shifted(block.y, None, fit.response.y_origin)
    values -= fit.times(block.x, fit.coef)
    return values


def _weights(block: RowBlock) -> Array | float:
    return 1.0 if block.weights is None else block.weights[:, :, None]


def leverage(block: RowBlock, fit: StackFit) -> Array:
    undefined = 0 * (block.y[:, :, :1] + fit.response.rss[:, None, :1])
    return fit.unscaled_variances(block) * _weights(block) + undefined


def _standardized(block: RowBlock, fit: StackFit, share: Array) -> Array:
    scaled = residuals(block, fit) * fit.xp.sqrt(_weights(block) / (fit.noise * (1 - share)))
    return fit.xp.where(share > FULL_LEVERAGE, fit.xp.nan, scaled)


def standardized(block: RowBlock, fit: StackFit) -> Array:
    """Residuals over their standard errors, with the fit's own sigma."""
    return _standardized(block, fit, leverage(block, fit))


def studentized(block: RowBlock, fit: StackFit) -> Array:
    """The same, with the sigma of a fit without the row."""
    xp, inner = fit.xp, standardized(block, fit)
    df = (fit.design.n_obs - fit.design.rank)[:, None, None]
    return inner * xp.sqrt(xp.where(df > 1, df - 1, xp.nan) / xp.maximum(df - inner * inner, 0.0))


def cooks_distance(block: RowBlock, fit: StackFit) -> Array:
    share = leverage(block, fit)
    inner = _standardized(block, fit, share)
    return inner * inner * share / ((1 - share) * fit.design.rank[:, None, None])


def weight_used(block: RowBlock, fit: StackFit) -> Array:
    """0 in each row that the fit left out."""
    return fit.xp.ones_like(block.y[:, :, :1]) * _weights(block)


def response_used(block: RowBlock, fit: StackFit) -> Array:
    """y as it was given, with 0 in each row that the fit left out."""
    y = block.y if fit.effects is None else block.y + fit.baseline(block)
    return fit.xp.where(weight_used(block, fit) > 0, y, 0.0)


def predicted(block: RowBlock, fit: StackFit) -> Array:
    """NaN for a row that breaks a dependence among the fit's columns: no data bear on it."""
    xp, values, vanishing = fit.xp, fitted(block, fit), fit.vanishing
    if fit.effects is not None:
        values = xp.where(fit.effects.are_linked(block), values, xp.nan)
    if vanishing is None:
        return values
    sizes, origin = xp.abs(vanishing), fit.design.origin
    rounding = 1e-8 * matmul((fit.spreads + fit.absorbed)[:, None, :], sizes)
    rounding += 1e-13 * matmul(xp.abs(origin)[:, None, :], sizes[:, 1:, :])
    step, found = max(SMALL_CELLS * 32 // sizes.shape[2], 1), []
    for start in range(0, block.x.shape[1], step):
        rows = design_rows(
            block.x[:, start : min(start + step, block.x.shape[1]), ...], None, origin
        )
        broken = xp.abs(rows @ vanishing) > 1e-8 * (abs(rows) @ sizes) + rounding
        found.append(xp.any(broken, axis=2, keepdims=True))
    return xp.where(xp.concat(found, axis=1), xp.nan, values)


def undetermined(block: RowBlock, fit: StackFit) -> Array:
    """1 in each row that has no prediction although none of its values is missing."""
    xp = fit.xp
    lost = xp.isnan(predicted(block, fit)) & ~xp.isnan(fitted(block, fit))
    if fit.effects is not None:
        lost |= (~fit.effects.are_known(block) & block.is_labelled(fit.effects.x.shape[1]))[
            :, :, None
        ]
    return xp.astype(lost, xp.float64)


def margin(covariance: Covariance, level: float, of_new_row: bool) -> RowFunction:
    """Half the interval for the predicted mean, or for one more observation if `of_new_row`."""

    def half_width(block: RowBlock, fit: StackFit) -> Array:
        xp, meats = fit.xp, fit.response.meats
        each = [fit.variances(block.x, at) for at in range(0 if meats is None else meats.shape[2])]
        found = covariance.combine(fit.unscaled_variances(block) * fit.noise, each)
        found = found + fit.noise / _weights(block) if of_new_row else found
        return xp.sqrt(found) * t_quantile((1 + level) / 2, fit.design.df_test)[:, None, None]

    return half_width


def for_each_row(
    problem: Problem,
    estimates: Estimates,
    function: RowFunction,
    by_response: bool = True,
    checked: bool = False,
) -> Array:
    """`function` of every row, shaped like y. Rows with missing values get NaN.

    Unless `by_response`, there is no axis of responses where they all share their rows. `checked`
    says that `check_input` has just passed.
    """
    model, home, device = problem.model, problem.home, problem.device
    job = _job(problem, checked)
    by_response = by_response or estimates.pattern is not None
    fits = model.fits if problem.groups is None else 1
    whole = (fits, model.rows, model.responses.width if by_response else 1)
    shape = (*(model.batch if problem.groups is None else ()), model.rows)
    shape = (*shape, -1) if model.many and by_response else shape

    with home.activate():  # only a row without a group is never written
        out = [home.zeros(whole) if problem.groups is None else home.full(whole, np.nan)]

    def work(rows: Rows) -> list[Any]:
        stack, fit = rows.stack, StackFit(*estimates.of_stack(rows.stack, device))
        rows = fit.within(rows)
        if problem.y is not None and not checked:
            _check_unchanged(rows, fit)
        blocks: list[Any] = []

        def keep(some: slice, values: Array) -> None:
            if stack.streamed:  # it is too large to gather, and this is the calling thread
                write(stack, [(some, values)])
            else:
                blocks.append((some, values))

        if by_response or positions(stack.responses, model.responses.width)[0] == 0:
            rows = rows.sparse()
            cells = 2 * stack.width + (0 if rows.is_sparse else rows.x_cells + 2)
            rows.each(lambda block: function(block, fit), cells, keep)
        return blocks

    def write(stack: Stack, blocks: list[Any]) -> None:
        for some, values in blocks:
            out[0] = _write(out[0], stack, some, home.put(values), by_response)

    job.run(plan_stacks(problem, job.scheduler, estimates.pattern), work, write)
    with home.activate():
        return frozen(home.xp.reshape(out[0], shape))


def _write(out: Array, stack: Stack, some: slice, values: Array, by_response: bool) -> Array:
    xp, count = namespace(out), length(some)
    columns: Key = stack.responses if by_response else slice(0, 1)
    width = stack.width if by_response else 1
    values = xp.broadcast_to(values, (stack.height, count, width))
    values = xp.reshape(values, (length(stack.fits), length(stack.patterns), count, width))
    values = xp.reshape(xp.permute_dims(values, (0, 2, 1, 3)), (length(stack.fits), count, -1))
    rows, real = stack.locate(some)
    if isinstance(rows, slice):
        return put_cells(out, (stack.fits, rows, columns), values)
    values, rows = xp.reshape(values, (rows.size, -1)), rows.reshape(-1)
    if real is not None:
        values, rows = pick(values, np.flatnonzero(real)), rows[real.reshape(-1)]
    keys = (rows, columns) if isinstance(columns, slice) else (rows[:, None], columns)
    return put_cells(out, (slice(0, 1), *keys), values[None, :, :])


def _job(problem: Problem, checked: bool) -> FitJob:
    """Missing values are looked for at once, unless the check of the input will notice them."""
    has_missing = problem.y is not None and (checked or bool(problem.levels))
    return FitJob(problem, problem.scheduler(), has_missing, patterns_known=True)


def check_input(problem: Problem, estimates: Estimates) -> None:
    """Raise if the input was changed after the fit."""

    def check(rows: Rows) -> None:
        fit = StackFit(*estimates.of_stack(rows.stack, problem.device))
        _check_unchanged(fit.within(rows), fit)

    job = _job(problem, checked=False)
    job.run(plan_stacks(problem, job.scheduler, estimates.pattern), check, lambda *_: None)


def _check_unchanged(rows: Rows, fit: StackFit) -> None:
    """The fit keeps no copy of its input, so it must still give the same sums."""
    xp, design, response = fit.xp, fit.design, fit.response
    try:
        origin, y_origin, squares, cross, y_squares = fingerprint(rows)
    except ValueError:
        raise _changed() from None
    lengths, y_lengths = xp.sqrt(design.squares), xp.sqrt(y_squares)
    root = xp.maximum(lengths[:, :1], 1e-150)
    lengths += 1e-3 * root * fit.absorbed
    for old, new, scale in (
        (design.origin, origin, lengths[:, 1:] / root + 1e-3 * xp.abs(origin)),
        (response.y_origin, y_origin, y_lengths / root + 1e-3 * xp.abs(y_origin)),
        (design.squares, squares, lengths * lengths),
        (response.cross, cross, y_lengths[:, :, None] * lengths[:, None, :]),
    ):
        if not all_true(xp.abs(old - new) <= 1e-12 * scale):
            raise _changed()


def _changed() -> RuntimeError:
    return RuntimeError(
        "X, y or the weights were changed after the fit, which holds no copy of them. Fit again, "
        "or pass copies to ols if you mean to change them."
    )
