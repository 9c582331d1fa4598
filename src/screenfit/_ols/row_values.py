"""What a fit says about single rows: fitted values, residuals, leverage and predictions.

All come from z = [1, x - origin] and from q = T' z, the row in the fit's orthonormal basis, so no
n x n matrix is formed.
"""

from collections.abc import Callable
from functools import cache, cached_property, reduce
from typing import Any, TypeAlias

import numpy as np

from .._backend import (
    FULL_LEVERAGE,
    Array,
    SparseRows,
    all_true,
    design_rows,
    device_of,
    length,
    matmul,
    namespace,
    pick,
    put_cells,
    quadratic_forms,
    row_dots,
    shifted,
    t_quantile,
    times_upper,
    to_host,
)
from .._data import ALL, Key, positions
from .._linear import (
    SPARSE_QR_LIMIT,
    ByDesign,
    ByResponse,
    Estimates,
    FitJob,
    Problem,
    RowBlock,
    Rows,
    Tile,
    fingerprint,
    frozen,
    is_small,
    plan_tiles,
    read_block,
    whole_tile,
)

SMALL_OFFSET = 16  # times a column's spread: leaving it in costs about one digit
SMALL_CELLS = 1 << 14


class TileFit:
    """The estimates of a tile, and what all its blocks of rows need of them."""

    def __init__(self, design: ByDesign, response: ByResponse) -> None:
        self.design, self.response, self.xp = design, response, namespace(design.kept)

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
            pieces = (x[:, at : at + step].dense() for at in range(0, x.shape[1], step))
            return np.concatenate([self.variances(piece, meat) for piece in pieces], axis=1)
        if x.shape[2] < 256:
            basis = self.times(x, self.factor)
        else:
            basis = times_upper(design_rows(x, None, self.design.origin), self.factor)
        if meat is None:
            return row_dots(basis, basis)[:, :, None]
        spread = basis[:, None, :, :] @ meats[:, :, meat, :, :]
        return xp.vecdot(spread, basis[:, None, :, :]).mT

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
        """For each column that some fit aliased, the combination of z that vanishes there."""
        xp, kept = self.xp, self.design.kept
        if all_true(kept[:, 1:]):
            return None
        aliased = 1 + np.flatnonzero(~to_host(kept[:, 1:]).all(axis=0))
        device = device_of(kept)
        # A constant column was aliased without a combination: it is its own.
        own = device.arange(kept.shape[1])[:, None] == device.put(aliased)
        combinations = xp.where(own, 1.0, pick(self.design.factor, ALL, ALL, aliased))
        return xp.where(pick(kept, ALL, aliased)[:, None, :], 0.0, combinations)


# Gives (stack, rows, responses), or (stack, rows, 1) if responses make no difference.
RowFunction: TypeAlias = Callable[[RowBlock, TileFit], Array]


def fitted(block: RowBlock, fit: TileFit) -> Array:
    values = fit.times(block.x, fit.coef)
    values += fit.response.y_origin[:, None, :]
    if block.y is not None and block.weights is not None:
        values += 0 * block.y  # NaN where y is
    return values


def residuals(block: RowBlock, fit: TileFit) -> Array:
    values = shifted(block.y, None, fit.response.y_origin)
    values -= fit.times(block.x, fit.coef)
    return values


def _weights(block: RowBlock) -> Array | float:
    return 1.0 if block.weights is None else block.weights[:, :, None]


def leverage(block: RowBlock, fit: TileFit) -> Array:
    undefined = 0 * (block.y[:, :, :1] + fit.response.rss[:, None, :1])
    return fit.variances(block.x) * _weights(block) + undefined


def _standardized(block: RowBlock, fit: TileFit, share: Array) -> Array:
    scaled = residuals(block, fit) * fit.xp.sqrt(_weights(block) / (fit.noise * (1 - share)))
    return fit.xp.where(share > FULL_LEVERAGE, fit.xp.nan, scaled)


def standardized(block: RowBlock, fit: TileFit) -> Array:
    """Residuals over their standard errors, with the fit's own sigma."""
    return _standardized(block, fit, leverage(block, fit))


def studentized(block: RowBlock, fit: TileFit) -> Array:
    """The same, with the sigma of a fit without the row."""
    xp, inner = fit.xp, standardized(block, fit)
    df = (fit.design.n_obs - fit.design.rank)[:, None, None]
    return inner * xp.sqrt(xp.where(df > 1, df - 1, xp.nan) / xp.maximum(df - inner * inner, 0.0))


def cooks_distance(block: RowBlock, fit: TileFit) -> Array:
    share = leverage(block, fit)
    inner = _standardized(block, fit, share)
    return inner * inner * share / ((1 - share) * fit.design.rank[:, None, None])


def weight_used(block: RowBlock, fit: TileFit) -> Array:
    """0 in each row that the fit left out."""
    return fit.xp.ones_like(block.y[:, :, :1]) * _weights(block)


def response_used(block: RowBlock, fit: TileFit) -> Array:
    return fit.xp.where(weight_used(block, fit) > 0, block.y, 0.0)


def predicted(block: RowBlock, fit: TileFit) -> Array:
    """NaN for a row that breaks a dependence among the fit's columns: no data bear on it."""
    xp, values, vanishing = fit.xp, fitted(block, fit), fit.vanishing
    if vanishing is None:
        return values
    sizes, origin = xp.abs(vanishing), fit.design.origin
    rounding = 1e-8 * matmul(fit.spreads[:, None, :], sizes)
    rounding += 1e-13 * matmul(xp.abs(origin)[:, None, :], sizes[:, 1:, :])
    step, found = max(SMALL_CELLS * 32 // sizes.shape[2], 1), []
    for start in range(0, block.x.shape[1], step):
        rows = design_rows(
            block.x[:, start : min(start + step, block.x.shape[1]), ...], None, origin
        )
        broken = xp.abs(rows @ vanishing) > 1e-8 * (abs(rows) @ sizes) + rounding
        found.append(xp.any(broken, axis=2, keepdims=True))
    return xp.where(xp.concat(found, axis=1), xp.nan, values)


def margin(cov: str, level: float, of_new_row: bool) -> RowFunction:
    """Half the interval for the predicted mean, or for one more observation if `of_new_row`."""

    def half_width(block: RowBlock, fit: TileFit) -> Array:
        xp, meats = fit.xp, fit.response.meats
        each = [fit.variances(block.x, at) for at in range(0 if meats is None else meats.shape[2])]
        if cov in ("classical", "guarded"):
            each.append(fit.variances(block.x) * fit.noise)
        found = xp.maximum(reduce(xp.maximum, each), 0.0)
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
    job = FitJob(problem, problem.scheduler(), has_gaps=checked, patterns_known=True)
    by_response = by_response or estimates.pattern is not None
    fits = model.fits if problem.groups is None else 1
    whole = (fits, model.rows, model.responses.width if by_response else 1)
    shape = (*(model.batch if problem.groups is None else ()), model.rows)
    shape = (*shape, -1) if model.many and by_response else shape

    def prepare(rows: Rows) -> TileFit:
        fit = TileFit(*estimates.of_tile(rows.tile, device))
        if problem.y is not None and not checked:
            _check_unchanged(rows, fit.design, fit.response)
        return fit

    cells = fits * model.rows * (model.layout.width + model.responses.width)
    if is_small(cells) and problem.groups is None and estimates.pattern is None:
        tile = whole_tile(model)
        with device.activate():
            rows = Rows(job, tile, read_block(problem, tile, slice(0, model.rows)))
            fit = prepare(rows)
            values = function(rows.head(model.rows), fit)
            if values.shape != whole:
                values = device.xp.asarray(device.xp.broadcast_to(values, whole), copy=True)
            return frozen(home.put(device.xp.reshape(values, shape)))

    with home.activate():  # only a row without a group is never written
        out = [home.zeros(whole) if problem.groups is None else home.full(whole, np.nan)]

    def work(rows: Rows) -> list[Any]:
        tile, fit = rows.tile, prepare(rows)
        pieces: list[Any] = []

        def keep(*piece: Any) -> None:
            if tile.streamed:  # it is too large to gather, and this is the calling thread
                write(tile, [piece])
            else:
                pieces.append(piece)

        if by_response or positions(tile.responses, model.responses.width)[0] == 0:
            rows = rows.sparse()
            cells = 2 * tile.width + (0 if rows.is_sparse else rows.x_cells + 2)
            rows.each(lambda block: function(block, fit), cells, keep)
        return pieces

    def write(tile: Tile, pieces: list[Any]) -> None:
        for piece, values in pieces:
            out[0] = _write(out[0], tile, piece, home.put(values), by_response)

    job.run(plan_tiles(problem, job.scheduler, estimates.pattern), work, write)
    with home.activate():
        return frozen(home.xp.reshape(out[0], shape))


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
    job = FitJob(problem, problem.scheduler(), patterns_known=True)
    job.run(
        plan_tiles(problem, job.scheduler, estimates.pattern),
        lambda rows: _check_unchanged(rows, *estimates.of_tile(rows.tile, problem.device)),
        lambda *_: None,
    )


def _check_unchanged(rows: Rows, design: ByDesign, response: ByResponse) -> None:
    """The fit keeps no copy of its input, so it must still give the same sums."""
    xp = rows.device.xp
    try:
        origin, y_origin, squares, cross, y_squares = fingerprint(rows)
    except ValueError:
        raise _changed() from None
    lengths, y_lengths = xp.sqrt(design.squares), xp.sqrt(y_squares)
    root = xp.maximum(lengths[:, :1], 1e-150)
    for old, new, scale in (
        (design.origin, origin, lengths[:, 1:] / root + 1e-3 * xp.abs(origin)),
        (response.y_origin, y_origin, y_lengths / root + 1e-3 * xp.abs(y_origin)),
        (design.squares, squares, design.squares),
        (response.cross, cross, y_lengths[:, :, None] * lengths[:, None, :]),
    ):
        if not all_true(xp.abs(old - new) <= 1e-12 * scale):
            raise _changed()


def _changed() -> RuntimeError:
    return RuntimeError(
        "X, y or the weights were changed after the fit, which holds no copy of them. Fit again, "
        "or pass copies to ols if you mean to change them."
    )
