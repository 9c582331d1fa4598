"""Fits a block of features: from sums where those keep their digits, and otherwise row by row."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from .._backend import (
    Array,
    Namespace,
    any_true,
    device_of,
    elementwise,
    inverse_cholesky,
    matmul,
    namespace,
    put_block,
    put_columns,
    sort_rows,
    to_host,
)
from .._blocks import Scheduler
from .._data import ALL
from .._linear import COVARIANCES, MIN_MINOR_COUNT
from .blocks import ScanBlock
from .null import BasisRecipe, NullModel, orthonormal, over_bands
from .span import Span, span_of
from .sums import Fits, Lines, Sums, choose_error, row_variances

LEAST_RSS = 2.0**-106  # of a unit y: rounding hides less, and an exact fit keeps a finite t
WHOLE_BYTES = 64 << 20  # a feature that needs more is fitted alone, a band of rows at a time

CANCELLATION = 1e-5  # a difference of sums smaller than this share of them is not trusted
SMALLEST_SQUARES = 1e-200


class InfiniteCell(Exception):
    """Its arguments are the row, and the feature's position in the block."""


class RowResiduals(NamedTuple):
    """What the covariates leave of a batch of features and of y, on each feature's own rows."""

    # For a band of rows: the basis, and x and y at length 1, each as (batch, columns, rows).
    read: Callable[[slice], tuple[Array, Array, Array]]
    bands: list[slice]
    ratio: Array  # (batch, m): the true length of y over that of x, or NaN if either is nothing


def refit(block: ScanBlock, model: NullModel, fits: Fits, doubtful: Array) -> Fits:
    """Replace the fits that the (p, m) mask marks."""
    device, scheduler = block.device, block.plan.scheduler
    xp, flagged = device.xp, to_host(device.xp.nonzero(device.xp.any(doubtful, axis=1))[0])
    needed = 8 * block.shape[0] * (8 + 5 * model.size)
    whole = needed <= (
        min(WHOLE_BYTES, device.work_bytes()) if device.threaded else device.work_bytes() // 2
    )
    source = _whole(model) if whole else _in_bands(model, scheduler)
    coef, stderr, correlation, n_obs, df = fits
    lone = [slice(at, at + 1) for at in range(0 if whole else len(flagged))]
    for tile in lone or scheduler.split(len(flagged), needed):
        features, x = device.put(flagged[tile]), block.floats(flagged[tile])
        if xp.any(infinite := xp.isinf(x) & model.used):
            feature, row = np.argwhere(to_host(infinite))[0]
            raise InfiniteCell(int(row), int(flagged[tile][feature]))
        wanted = xp.nonzero(xp.any(xp.take(doubtful, features, axis=0), axis=0))[0]
        present = model.used & ~xp.isnan(x)
        for responses, residuals in source(x, present, wanted):
            exact = _fit(residuals, xp.take(n_obs, features), model.cov, scheduler)
            coef = put_block(coef, features, responses, exact.coef)
            stderr = put_block(stderr, features, responses, exact.stderr)
            correlation = put_block(correlation, features, responses, exact.correlation)
            df = put_columns(df, features, exact.df)
    return Fits(coef, stderr, correlation, n_obs, df)


CellReader = Callable[[Array, Array, Array], Iterator[tuple[Array, RowResiduals]]]


def _whole(model: NullModel) -> CellReader:
    device = model.recipe.device
    xp, covariates = device.xp, model.recipe.covariates.read(ALL, ALL, ALL, device)[0, ...].T

    @cache
    def shared() -> Span:
        return span_of(covariates, model.used[None, :])

    def source(x: Array, present: Array, responses: Array) -> Iterator[tuple[Array, RowResiduals]]:
        span = shared() if xp.all(present == model.used) else span_of(covariates, present)
        feature = span.project_out(x[:, None, :])
        y = span.project_out(model.residuals(responses).T[None, ...])
        ratio = y.scale * xp.take(model.scale, responses) / feature.scale
        yield responses, RowResiduals(lambda _: (span.vectors, feature.unit, y.unit), [ALL], ratio)

    return source


def _in_bands(model: NullModel, scheduler: Scheduler) -> CellReader:
    """The lone feature is treated as one more response."""
    device, covariates = model.recipe.device, model.recipe.covariates
    xp = device.xp

    def residuals(x: Array, present: Array, responses: Array) -> RowResiduals:
        y = xp.concat([x.T, model.residuals(responses)], axis=1)
        size = 1 + covariates.shape[1] + y.shape[1]
        recipe = BasisRecipe(covariates, y, ALL, to_host(present)[0], device, size)
        recipe, lengths, _ = orthonormal(recipe, scheduler)

        def read(rows: slice) -> tuple[Array, Array, Array]:
            block, rank = (
                recipe.read(rows).T[None, ...],
                recipe.rounds[-1].mix.shape[1] - y.shape[1],
            )
            return block[:, :rank, :], block[:, rank : rank + 1, :], block[:, rank + 1 :, :]

        ratio = device.put(lengths[None, 1:] / lengths[0]) * xp.take(model.scale, responses)
        return RowResiduals(read, recipe.bands(scheduler), ratio)

    def source(x: Array, present: Array, responses: Array) -> Iterator[tuple[Array, RowResiduals]]:
        for run in scheduler.split(responses.shape[0], 24 * x.shape[1], WHOLE_BYTES):
            yield responses[run], residuals(x, present, responses[run])

    return source


def _fit(residuals: RowResiduals, n_obs: Array, cov: str, scheduler: Scheduler) -> Fits:
    xp, (read, bands, ratio) = namespace(n_obs), residuals

    def products(rows: slice) -> list[Array]:
        basis, x, y = read(rows)
        return [y @ x.mT, xp.sum(basis * basis, axis=(1, 2))]

    def squares(rows: slice) -> list[Array]:
        _, x, y = read(rows)
        return [xp.sum((y - slope * x) ** 2, axis=-1)]

    def robust_squares(rows: slice) -> list[Array]:
        basis, x, y = read(rows)
        leverage = xp.sum(basis * basis, axis=1, keepdims=True) + x * x
        spread = row_variances(
            y - slope * x, leverage, error[..., None], COVARIANCES[cov].power or 0
        )
        return [(spread @ (x * x).mT)[..., 0]]

    slope, rank = over_bands(products, bands, scheduler)
    df = n_obs - xp.round(rank) - 1
    spare = xp.where(df > 0, df, xp.nan)[:, None]
    error = over_bands(squares, bands, scheduler)[0] / spare
    if cov != "classical":
        robust = over_bands(robust_squares, bands, scheduler)[0] + 0 * spare
        error = choose_error(cov, error, robust, n_obs[:, None] / spare)
    error = xp.maximum(error, LEAST_RSS / spare)
    correlation = xp.maximum(xp.minimum(slope[..., 0], 1.0), -1.0) + 0 * ratio
    return Fits(slope[..., 0] * ratio, xp.sqrt(error) * ratio, correlation, n_obs, df)


def fit_block(
    block: ScanBlock, model: NullModel, sums: Sums, shift: Array, min_count: int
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
    least = max(min_count, MIN_MINOR_COUNT if model.cov == "guarded" else 1)
    return fits, _rare(block, model, sums, least) if least > 1 else None


def from_sums(
    block: ScanBlock, model: NullModel, sums: Sums, shift: Array, gappy: bool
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
    if model.cov != "classical":
        error = (stderr / model.scale) ** 2
        lines = Lines(x_coef, xx, coef / model.scale, error * xx[:, None], y_coef, whitener)
        robust = (
            block.robust_sums(model, shift, lines, COVARIANCES[model.cov].power or 0) / xx[:, None]
        )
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


def _rare(block: ScanBlock, model: NullModel, sums: Sums, least: int) -> Array:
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
