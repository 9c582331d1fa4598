"""What a fit says about single rows: fitted values, residuals, leverage and predictions.

All come from q = T' z, the row in the fit's orthonormal basis, so no n x n matrix is formed.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from .._backend.devices import Array, namespace
from .._backend.linalg import diagonal, matmul, row_dots
from .._backend.ops import pick, put_cells
from .._backend.products import FULL_LEVERAGE, design_rows, shifted
from .._backend.tails import t_quantile
from .._input.stacks import Key, positions
from .estimates import ByDesign, ByResponse, Estimates, frozen
from .moments import measure
from .passes import Block, Job, Rows
from .problem import Problem
from .tiles import Tile, length, plan

# Gives (stack, rows, responses), or (stack, rows, 1) if responses make no difference.
RowFunction: TypeAlias = Callable[[Block, ByDesign, ByResponse], Array]


def for_each_row(
    problem: Problem, estimates: Estimates, function: RowFunction, by_response: bool = True
) -> Array:
    """`function` of every row, shaped like y. Rows with missing values get NaN.

    Unless `by_response`, there is no axis of responses where they all share their rows.
    """
    model, home, device = problem.model, problem.home, problem.device
    job = Job(problem, problem.scheduler(), patterns_known=True)
    by_response = by_response or estimates.pattern is not None
    fits = model.fits if problem.groups is None else 1
    with home.activate():
        out = [home.full((fits, model.rows, model.responses.width if by_response else 1), np.nan)]

    def work(rows: Rows) -> list[Any]:
        tile = rows.tile
        pieces: list[Any] = []
        design, response = estimates.of_tile(tile, device)

        def keep(*piece: Any) -> None:
            if tile.streamed:  # it is too large to gather, and this is the calling thread
                write(tile, [piece])
            else:
                pieces.append(piece)

        if problem.y is not None:
            _check_unchanged(rows, design, response)
        if by_response or positions(tile.responses, model.responses.width)[0] == 0:
            rows.each(
                lambda block: function(block, design, response),
                4 * (model.layout.width + 1 + tile.width),
                keep,
            )
        return pieces

    def write(tile: Tile, pieces: list[Any]) -> None:
        for piece, values in pieces:
            out[0] = _write(out[0], tile, piece, home.put(values), by_response)

    job.run(plan(problem, job.scheduler, estimates.pattern), work, write)
    shape = (*(model.batch if problem.groups is None else ()), model.rows)
    with home.activate():
        return frozen(
            home.xp.reshape(out[0], (*shape, -1) if model.many and by_response else shape)
        )


def _write(out: Array, tile: Tile, piece: slice, values: Array, by_response: bool) -> Array:
    xp, count = namespace(out), length(piece)
    columns: Key = tile.responses if by_response else slice(0, 1)
    width = tile.width if by_response else 1
    values = xp.broadcast_to(values, (tile.height, count, width))
    values = xp.reshape(values, (length(tile.fits), length(tile.patterns), count, width))
    values = xp.reshape(xp.permute_dims(values, (0, 2, 1, 3)), (length(tile.fits), count, -1))
    rows, real = tile.locate(piece)
    if isinstance(rows, slice):
        return put_cells(out, (tile.fits, rows, columns), values)
    values, rows = xp.reshape(values, (rows.size, -1)), rows.reshape(-1)
    if real is not None:
        values, rows = pick(values, np.flatnonzero(real)), rows[real.reshape(-1)]
    keys = (rows, columns) if isinstance(columns, slice) else (rows[:, None], columns)
    return put_cells(out, (slice(0, 1), *keys), values[None, :, :])


def check_input(problem: Problem, estimates: Estimates) -> None:
    job = Job(problem, problem.scheduler(), patterns_known=True)
    job.run(
        plan(problem, job.scheduler, estimates.pattern),
        lambda rows: _check_unchanged(rows, *estimates.of_tile(rows.tile, problem.device)),
        lambda *_: None,
    )


def _check_unchanged(rows: Rows, design: ByDesign, response: ByResponse) -> None:
    """The fit keeps no copy of its input, so it must still give the same sums."""
    xp = rows.device.xp
    try:
        now = measure(rows)
    except ValueError:
        raise _changed() from None
    lengths, y_lengths = xp.sqrt(design.squares), xp.sqrt(now.y_squares)
    root = xp.maximum(lengths[:, :1], 1e-150)
    for old, new, scale in (
        (design.origin, now.origin, lengths[:, 1:] / root + 1e-3 * xp.abs(now.origin)),
        (response.y_origin, now.y_origin, y_lengths / root + 1e-3 * xp.abs(now.y_origin)),
        (design.squares, diagonal(now.gram), design.squares),
        (response.cross, now.cross, y_lengths[:, :, None] * lengths[:, None, :]),
    ):
        if not xp.all(xp.abs(old - new) <= 1e-12 * scale):
            raise _changed()


def _changed() -> RuntimeError:
    return RuntimeError(
        "X, y or the weights were changed after the fit, which holds no copy of them. Fit again, "
        "or pass copies to ols if you mean to change them."
    )


def _centred_fit(block: Block, design: ByDesign, response: ByResponse) -> Array:
    return matmul(design_rows(block.x, None, design.origin), response.shifted_coef().mT)


def fitted(block: Block, design: ByDesign, response: ByResponse) -> Array:
    values = _centred_fit(block, design, response) + response.y_origin[:, None, :]
    return values if block.y is None else values + 0 * block.y  # NaN where y is


def residuals(block: Block, design: ByDesign, response: ByResponse) -> Array:
    return shifted(block.y, None, response.y_origin) - _centred_fit(block, design, response)


def _basis(block: Block, design: ByDesign) -> Array:
    return matmul(design_rows(block.x, None, design.origin), design.kept_factor())


def _weights(block: Block) -> Array | float:
    return 1.0 if block.weights is None else block.weights[:, :, None]


def leverage(block: Block, design: ByDesign, response: ByResponse) -> Array:
    basis, undefined = _basis(block, design), 0 * (block.y[:, :, :1] + response.rss[:, None, :1])
    return row_dots(basis, basis)[:, :, None] * _weights(block) + undefined


def standardized(block: Block, design: ByDesign, response: ByResponse) -> Array:
    """Residuals over their standard errors, with the fit's own sigma."""
    xp, share = namespace(block.x), leverage(block, design, response)
    variance = (response.rss / (design.n_obs - design.rank)[:, None])[:, None, :] * (1 - share)
    scaled = residuals(block, design, response) * xp.sqrt(_weights(block) / variance)
    return xp.where(share > FULL_LEVERAGE, xp.nan, scaled)


def studentized(block: Block, design: ByDesign, response: ByResponse) -> Array:
    """The same, with the sigma of a fit without the row."""
    xp, inner = namespace(block.x), standardized(block, design, response)
    df = (design.n_obs - design.rank)[:, None, None]
    return inner * xp.sqrt(xp.where(df > 1, df - 1, xp.nan) / xp.maximum(df - inner * inner, 0.0))


def cooks_distance(block: Block, design: ByDesign, response: ByResponse) -> Array:
    share, inner = leverage(block, design, response), standardized(block, design, response)
    return inner * inner * share / ((1 - share) * design.rank[:, None, None])


def weight_used(block: Block, design: ByDesign, response: ByResponse) -> Array:
    """0 in each row that the fit left out."""
    return namespace(block.x).ones_like(block.y[:, :, :1]) * _weights(block)


def response_used(block: Block, design: ByDesign, response: ByResponse) -> Array:
    return namespace(block.x).where(weight_used(block, design, response) > 0, block.y, 0.0)


def predicted(block: Block, design: ByDesign, response: ByResponse) -> Array:
    """NaN for a row that breaks a dependence among the fit's columns: no data bear on it."""
    xp, values = namespace(block.x), fitted(block, design, response)
    if xp.all(design.kept[:, 1:]):
        return values
    # A constant column was aliased without a combination: it is its own.
    own = xp.eye(design.kept.shape[1], dtype=xp.bool, device=design.kept.device)
    vanishing = xp.where(design.kept[:, None, :], 0.0, xp.where(own, 1.0, design.factor))[:, :, 1:]
    rows = design_rows(block.x, None, design.origin)
    typical = xp.sqrt(design.squares / design.squares[:, :1])[:, None, :]
    rounding = 1e-8 * (xp.abs(rows) + typical)
    rounding[:, :, 1:] += 1e-13 * xp.abs(block.x)
    broken = xp.abs(matmul(rows, vanishing)) > matmul(rounding, xp.abs(vanishing))
    return xp.where(xp.any(broken, axis=2, keepdims=True), xp.nan, values)


def margin(cov: str, level: float, of_new_row: bool) -> RowFunction:
    """Half the interval for the predicted mean, or for one more observation if `of_new_row`."""

    def half_width(block: Block, design: ByDesign, response: ByResponse) -> Array:
        xp, basis = namespace(block.x), _basis(block, design)
        noise = (response.rss / (design.n_obs - design.rank)[:, None])[:, None, :]
        found = row_dots(basis, basis)[:, :, None] * noise * float(cov in ("classical", "guarded"))
        for at in range(0 if response.meats is None else response.meats.shape[2]):
            spread = basis[:, None, :, :] @ response.meats[:, :, at, :, :]
            found = xp.maximum(found, xp.sum(spread * basis[:, None, :, :], axis=3).mT)
        found = found + noise / _weights(block) if of_new_row else found
        return xp.sqrt(found) * t_quantile((1 + level) / 2, design.df_test)[:, None, None]

    return half_width
