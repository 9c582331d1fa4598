"""What a fit says about single rows: fitted values, residuals, leverage and predictions."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from .._backend import (
    FULL_LEVERAGE,
    Array,
    all_true,
    design_rows,
    device_of,
    length,
    namespace,
    pick,
    put_cells,
    shifted,
    t_quantile,
    to_host,
)
from .._data import ALL, Key, positions
from .._linear import (
    Covariance,
    Estimates,
    Problem,
    RowBlock,
    Rows,
    Stack,
    StackFit,
    frozen,
    origins,
    plan_stacks,
    residual_sums,
    run_stacks,
)

SMALL_OFFSET = 16  # times a column's spread: leaving it in costs about one digit
SMALL_CELLS = 1 << 14

# Gives (stack, rows, responses), or (stack, rows, 1) if responses make no difference.
RowFunction: TypeAlias = Callable[[RowBlock, StackFit], Array]


def _spreads(fit: StackFit) -> Array:
    """The root mean square of each column of z (stack, 1 + p)."""
    return fit.xp.sqrt(fit.design.squares / fit.design.squares[:, :1])


def _explained(block: RowBlock, fit: StackFit) -> Array:
    """z times the coefficients. Where that is accurate enough, x is multiplied with no copy."""
    origin, first, slopes = fit.design.origin, fit.coef.mT[:, :1, :], fit.coef.mT[:, 1:, :]
    is_near = fit.xp.abs(origin) <= SMALL_OFFSET * _spreads(fit)[:, 1:]
    if block.x.size <= SMALL_CELLS or not all_true(is_near):
        return design_rows(block.x, None, origin) @ fit.coef.mT
    product = block.x @ slopes
    product += first - origin[:, None, :] @ slopes
    return product


def _baseline(block: RowBlock, fit: StackFit) -> Array:
    """What was subtracted from y: its origin, or each row's fixed effects."""
    if fit.effects is None:
        return fit.response.y_origin[:, None, :]
    return fit.effects.of_rows(fit.effects.y, block)


def _variances(block: RowBlock, fit: StackFit, sandwich: int | None = None) -> Array:
    """The variance of each row's fitted value under a sandwich, or else if the errors' is 1."""
    found = fit.variances(fit.basis(design_rows(block.x, None, fit.design.origin)), sandwich)
    return found if fit.effects is None else found + fit.effects.variances(block)


def fitted(block: RowBlock, fit: StackFit) -> Array:
    values = _explained(block, fit)
    values += _baseline(block, fit)
    if block.y is not None and block.weights is not None:
        values += 0 * block.y  # NaN where y is
    return values


def residuals(block: RowBlock, fit: StackFit) -> Array:
    values = shifted(block.y, None, fit.response.y_origin)
    values -= _explained(block, fit)
    return values


def leverage(block: RowBlock, fit: StackFit) -> Array:
    undefined = 0 * (block.y[:, :, :1] + fit.response.rss[:, None, :1])
    return _variances(block, fit) * block.precisions() + undefined


def _standardized(block: RowBlock, fit: StackFit, share: Array) -> Array:
    scaled = residuals(block, fit) * fit.xp.sqrt(block.precisions() / (fit.noise * (1 - share)))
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
    return fit.xp.ones_like(block.y[:, :, :1]) * block.precisions()


def response_used(block: RowBlock, fit: StackFit) -> Array:
    """y as it was given, with 0 in each row that the fit left out."""
    y = block.y if fit.effects is None else block.y + _baseline(block, fit)
    return fit.xp.where(weight_used(block, fit) > 0, y, 0.0)


def _absorbed(fit: StackFit) -> Array:
    """The largest fixed effect of each column of z (stack, 1 + p), which sets its rounding."""
    xp, sizes = fit.xp, fit.xp.zeros_like(fit.design.squares)
    if fit.effects is not None:
        effects = fit.effects.x
        sizes[:, 1:] = xp.max(xp.where(effects == effects, xp.abs(effects), 0.0), axis=1)
    return sizes


def predicted(block: RowBlock, fit: StackFit) -> Array:
    """NaN for a row that breaks a dependence among the fit's columns: no data bear on it."""
    xp, values, vanishing = fit.xp, fitted(block, fit), fit.design.vanishing()[1]
    if fit.effects is not None:
        values = xp.where(fit.effects.are_linked(block), values, xp.nan)
    if vanishing is None:
        return values
    sizes, origin = xp.abs(vanishing), fit.design.origin
    rounding = 1e-8 * ((_spreads(fit) + _absorbed(fit))[:, None, :] @ sizes)
    rounding += 1e-13 * (xp.abs(origin)[:, None, :] @ sizes[:, 1:, :])
    rows = design_rows(block.x, None, origin)
    broken = xp.abs(rows @ vanishing) > 1e-8 * (abs(rows) @ sizes) + rounding
    return xp.where(xp.any(broken, axis=2, keepdims=True), xp.nan, values)


def undetermined(block: RowBlock, fit: StackFit) -> Array:
    """1 in each row that has no prediction although none of its values is missing."""
    xp = fit.xp
    lost = xp.isnan(predicted(block, fit)) & ~xp.isnan(fitted(block, fit))
    if fit.effects is not None:
        is_labelled = block.is_labelled(fit.effects.x.shape[1])
        lost |= (is_labelled & ~fit.effects.are_known(block))[:, :, None]
    return xp.astype(lost, xp.float64)


def _rests_on_rare(block: RowBlock, fit: StackFit) -> Array:
    """Whether each row is one of the exceptions of a term that is too rare to test.

    Those lie over a standard deviation from the column's mean. A rare intercept is in every row.
    """
    xp, design, device = fit.xp, fit.design, device_of(fit.coef)
    chosen = np.flatnonzero(to_host(design.rare).any(axis=0))
    columns = device.put(1.0 * (np.arange(design.rare.shape[1])[:, None] == chosen))[None, :, :]
    mean, square = (
        one[:, None, :] @ columns / design.sums[:, None, :1]
        for one in (design.sums, design.squares)
    )
    values = design_rows(block.x, None, design.origin) @ columns
    is_far = (values - mean) ** 2 >= square - mean**2
    return xp.any(is_far & pick(design.rare, ALL, chosen)[:, None, :], axis=2, keepdims=True)


def margin(covariance: Covariance, level: float, of_new_row: bool) -> RowFunction:
    """Half the interval for the predicted mean, or for one more observation if `of_new_row`."""

    def half_width(block: RowBlock, fit: StackFit) -> Array:
        xp, meats = fit.xp, fit.response.meats
        each = [_variances(block, fit, at) for at in range(0 if meats is None else meats.shape[2])]
        found = covariance.combine(_variances(block, fit) * fit.noise, each)
        found = found + fit.noise / block.precisions() if of_new_row else found
        if fit.design.rare is not None:
            found = xp.where(_rests_on_rare(block, fit), xp.nan, found)
        return xp.sqrt(found) * t_quantile((1 + level) / 2, fit.design.df_test)[:, None, None]

    return half_width


def for_each_row(
    problem: Problem, estimates: Estimates, function: RowFunction, by_response: bool = True
) -> Array:
    """`function` of every row, shaped like y. Rows with missing values get NaN.

    Unless `by_response`, there is no axis of responses where they all share their rows. If the
    rows are the fit's own, this raises if they were changed after the fit.
    """
    model, home, is_own = problem.model, problem.home, problem.y is not None
    problem = replace(problem, has_missing=is_own and estimates.has_missing)
    by_response = by_response or estimates.pattern is not None
    fits = model.fits if problem.groups is None else 1
    whole = (fits, model.rows, model.responses.width if by_response else 1)
    shape = (*(model.batch if problem.groups is None else ()), model.rows)
    shape = (*shape, -1) if model.many and by_response else shape
    with home.activate():  # only a row without a group is never written
        out = home.zeros(whole) if problem.groups is None else home.full(whole, np.nan)

    def work(rows: Rows) -> list[tuple[slice, Array]]:
        stack, fit, blocks = rows.stack, estimates.of_stack(rows.stack, problem.device), []
        if fit.effects is not None:
            rows = rows.adjusted(fit.effects.known).adjusted(fit.effects.subtract)
        if is_own:
            _check_unchanged(rows, fit)

        def keep(some: slice, values: Array) -> None:
            if stack.streamed:  # it is too large to gather, and this is the calling thread
                write(stack, [(some, values)])
            else:
                blocks.append((some, values))

        if by_response or positions(stack.responses, model.responses.width)[0] == 0:
            rows, kept, rare = fit.accurate(rows), fit.design.kept, fit.design.rare
            doubtful = to_host(~kept if rare is None else ~kept | rare).any(axis=0).sum()
            cells = 2 * (stack.width + 2 * int(doubtful)) + rows.x_cells
            rows.each(lambda block: function(block, fit), cells, keep)
        return blocks

    def write(stack: Stack, blocks: list[tuple[slice, Array]]) -> None:
        nonlocal out
        for some, values in blocks:
            out = _write(out, stack, some, home.put(values), by_response)

    run_stacks(problem, plan_stacks(problem, estimates.pattern), work, write)
    with home.activate():
        return frozen(home.xp.reshape(out, shape))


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


def _check_unchanged(rows: Rows, fit: StackFit) -> None:
    """The fit keeps no copy of its input, so that must still give the same sums.

    They are the sums of z (v - c), for a constant c that leaves no row without a say.
    """
    xp, design, response = fit.xp, fit.design, fit.response
    lengths = xp.sqrt(design.squares)
    root = xp.maximum(lengths[:, :1], 1e-150)
    lengths += 1e-3 * root * _absorbed(fit)
    spread, coef = xp.sqrt(response.ess + response.rss) / root, xp.zeros_like(fit.coef)
    coef[:, :, 0] = xp.where(spread > 0, spread, 1.0)
    origin, y_origin = origins(rows)
    cross, squares = residual_sums(rows, origin, y_origin, coef)
    expected, y_lengths = response.cross - coef[:, :, :1] * design.sums[:, None, :], squares**0.5
    y_lengths += root * coef[:, :, 0]
    for old, new, scale in (
        (design.origin, origin, lengths[:, 1:] / root + 1e-3 * xp.abs(design.origin)),
        (response.y_origin, y_origin, y_lengths / root + 1e-3 * xp.abs(response.y_origin)),
        (expected, cross, y_lengths[:, :, None] * lengths[:, None, :]),
    ):
        if not all_true(xp.abs(old - new) - 1e-12 * scale <= 0):
            raise RuntimeError(
                "X, y or the weights were changed after the fit, which holds no copy of them. Fit "
                "again, or pass copies to ols if you mean to change them."
            )
