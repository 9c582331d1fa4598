"""Fits a block of features: from sums where those keep their digits, and otherwise row by row."""

import numpy as np

from .._backend.devices import Array, Namespace, device_of, to_host
from .._backend.fusion import elementwise
from .._backend.linalg import inverse_cholesky, matmul
from .._backend.ops import any_true, put_columns, sort_rows
from .._input.stacks import ALL
from .covariance import LEVERAGE_POWER, MIN_ROWS_OFF_MODE
from .scan_blocks import Block
from .scan_exact import refit
from .scan_model import NullModel
from .scan_sums import Fits, Lines, Sums, choose_error

CANCELLATION = 1e-5  # a difference of sums smaller than this share of them is not trusted
SMALLEST_SQUARES = 1e-200


def fit_block(
    block: Block, model: NullModel, sums: Sums, shift: Array, min_count: int
) -> tuple[Fits, Array | None]:
    """The fits, and which features are too rare for a p-value (None if none can be)."""
    xp, plan = block.device.xp, block.plan
    if most := float(xp.max(sums.gaps)):
        height = plan.bands[0].stop
        gap_bytes = 48 * min(most, height) + 40 * model.rank * model.size + block.search_bytes
        pieces = [
            from_sums(
                block.cut(ALL, at), model, Sums(*(one[at, ...] for one in sums)), shift[at], True
            )
            for at in plan.scheduler.split(block.shape[1], gap_bytes, cpu_bytes=48 << 20)
        ]
        fits = Fits(*map(xp.concat, zip(*(piece[0] for piece in pieces), strict=True)))
        doubtful = xp.concat([piece[1] for piece in pieces])
    else:
        fits, doubtful = from_sums(block, model, sums, shift, False)
    if any_true(doubtful):
        fits = refit(block, model, fits, doubtful)
    least = max(min_count, MIN_ROWS_OFF_MODE if model.cov == "guarded" else 1)
    return fits, _rare(block, model, sums, least) if least > 1 else None


def from_sums(
    block: Block, model: NullModel, sums: Sums, shift: Array, gappy: bool
) -> tuple[Fits, Array]:
    """The fits, and a mask of those that lost too many digits."""
    xp, rank = block.device.xp, model.rank
    x_coef, xy = sums.cross[:, :rank], sums.cross[:, rank:]
    y_coef = whitener = None
    if gappy:
        # A feature's missing rows are taken back out of the sums over all rows.
        lost, lost_squares = block.lost_sums(model)
        whitener = _whitener(block.device.eye(rank) - lost[..., :rank])
        times = xp.multiply if rank == 1 else matmul
        x_white, y_white = times(whitener, x_coef[..., None]), -times(whitener, lost[..., rank:])
        xx = sums.squares - xp.sum(x_white * x_white, axis=(1, 2))
        xy = xy - xp.sum(x_white * y_white, axis=1)
        yy = 1 - lost_squares - xp.sum(y_white * y_white, axis=1)
        x_coef, y_coef = times(whitener.mT, x_white)[..., 0], times(whitener.mT, y_white)
        doubt = CANCELLATION * (xp.sum(whitener * whitener, axis=(1, 2)) - (rank - 1))[:, None]
    else:
        xx = sums.squares - (x_coef[:, 0] ** 2 if rank == 1 else xp.vecdot(x_coef, x_coef))
        yy, doubt = 1.0, CANCELLATION

    n_obs = model.count - sums.gaps
    df = n_obs - (rank + 1)
    for_features = (one[:, None] for one in (xx, sums.squares, sums.moved, df))
    coef, stderr, correlation, doubtful = elementwise(
        _classical, xy, yy, *for_features, doubt, model.scale
    )
    if model.cov in LEVERAGE_POWER:
        error = (stderr / model.scale) ** 2
        lines = Lines(x_coef, xx, coef / model.scale, error * xx[:, None], y_coef, whitener)
        robust = block.robust_sums(model, shift, lines, LEVERAGE_POWER[model.cov]) / xx[:, None]
        error = choose_error(model.cov, error, robust / xx[:, None], (n_obs / df)[:, None])
        stderr = xp.sqrt(error) * model.scale
    return Fits(coef, stderr, correlation, n_obs, df), doubtful


def _classical(xp: Namespace, *arrays: Array) -> tuple[Array, Array, Array, Array]:
    """Slope, error, correlation and doubtfulness, from the products of the two residuals."""
    xy, yy, xx, squares, moved, df, doubt, scale = arrays
    slope = xy / xx
    rss = yy - slope * xy
    sound = (xx > doubt * squares) & (squares > SMALLEST_SQUARES) & (df > 0)
    trusted = sound & (rss > doubt + (doubt * squares) * (slope * slope))
    # A constant feature is NaN already, as is a response that the covariates explain in full.
    doubtful = ~trusted & (moved > 0) & (scale > 0)
    correlation = xy / xp.sqrt(xx * yy) + 0 * scale
    return slope * scale, xp.sqrt(rss / (df * xx)) * scale, correlation, doubtful


def _whitener(gram: Array) -> Array:
    """L^-1 for each L L' in a stack, with NaN or infinity where there is none."""
    device = device_of(gram)
    if gram.shape[1] == 1:
        return gram**-0.5
    return inverse_cholesky(gram, device.full(gram.shape[:2], True, device.xp.bool)).mT


def _rare(block: Block, model: NullModel, sums: Sums, least: int) -> Array:
    """Which features have fewer than `least` rows off their commonest value."""
    device = block.device
    xp = device.xp
    rare = sums.moved < least
    # With `least` rows on the shift and as many off it, no value can hold nearly all of them.
    unsure = to_host(xp.nonzero(~rare & (model.count - sums.gaps - sums.moved < least))[0])
    if not len(unsure):
        return rare
    height, first = block.shape[0], int(model.recipe.used.argmax())
    for stop in (min(first + 4 * least, height), height):  # most are cleared early
        still = [unsure[:0]]
        for tile in block.plan.scheduler.split(len(unsure), 32 * stop):
            x = xp.where(model.used[:stop], block.floats(unsure[tile], slice(0, stop)), xp.nan)
            still.append(unsure[tile][to_host(_nearly_constant(x, least))])
        unsure = np.concatenate(still)
    return put_columns(rare, device.put(unsure), device.full(len(unsure), True, xp.bool))


def _nearly_constant(x: Array, least: int) -> Array:
    """Whether one value holds all but fewer than `least` of the values in each row."""
    device = device_of(x)
    xp = device.xp
    count = xp.count_nonzero(~xp.isnan(x), axis=1, keepdims=True)
    ordered = sort_rows(x)
    starts = device.arange(min(least, x.shape[1]))
    ends = xp.take_along_axis(ordered, xp.maximum(starts + count - least, 0), axis=1)
    return xp.any(ordered[:, : starts.shape[0]] == ends, axis=1) | (count[:, 0] <= least)
