"""Redoes, from explicit residuals, the fits whose sums lost too many digits."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from .._backend.devices import Array, namespace, to_host
from .._backend.ops import put_block, put_columns
from .._backend.schedule import Scheduler
from .._input.stacks import ALL
from .covariance import LEVERAGE_POWER
from .scan_blocks import Block
from .scan_model import NullModel
from .scan_span import Span, span_of
from .scan_sums import Fits, choose_error, row_variances
from .scan_weights import Recipe, orthonormal, over_bands

LEAST_RSS = 2.0**-106  # of a unit y: rounding hides less, and an exact fit keeps a finite t
WHOLE_BYTES = 64 << 20  # a feature that needs more is fitted alone, a band of rows at a time


class InfiniteCell(Exception):
    """Its arguments are the row, and the feature's position in the block."""


class Residuals(NamedTuple):
    """What the covariates leave of a batch of features and of y, on each feature's own rows."""

    # For a band of rows: the basis, and x and y at length 1, each as (batch, columns, rows).
    read: Callable[[slice], tuple[Array, Array, Array]]
    bands: list[slice]
    ratio: Array  # (batch, m): the true length of y over that of x, or NaN if either is nothing


def refit(block: Block, model: NullModel, fits: Fits, doubtful: Array) -> Fits:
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


Source = Callable[[Array, Array, Array], Iterator[tuple[Array, Residuals]]]


def _whole(model: NullModel) -> Source:
    device = model.recipe.device
    xp, covariates = device.xp, model.recipe.covariates.read(ALL, ALL, ALL, device)[0, ...].T

    @cache
    def shared() -> Span:
        return span_of(covariates, model.used[None, :])

    def source(x: Array, present: Array, responses: Array) -> Iterator[tuple[Array, Residuals]]:
        span = shared() if xp.all(present == model.used) else span_of(covariates, present)
        feature = span.project_out(x[:, None, :])
        y = span.project_out(model.residuals(responses).T[None, ...])
        ratio = y.scale * xp.take(model.scale, responses) / feature.scale
        yield responses, Residuals(lambda _: (span.vectors, feature.unit, y.unit), [ALL], ratio)

    return source


def _in_bands(model: NullModel, scheduler: Scheduler) -> Source:
    """The lone feature is treated as one more response."""
    device, covariates = model.recipe.device, model.recipe.covariates
    xp = device.xp

    def residuals(x: Array, present: Array, responses: Array) -> Residuals:
        y = xp.concat([x.T, model.residuals(responses)], axis=1)
        size = 1 + covariates.shape[1] + y.shape[1]
        recipe = Recipe(covariates, y, ALL, to_host(present)[0], device, size)
        recipe, lengths, _ = orthonormal(recipe, scheduler)

        def read(rows: slice) -> tuple[Array, Array, Array]:
            block, rank = (
                recipe.read(rows).T[None, ...],
                recipe.rounds[-1].mix.shape[1] - y.shape[1],
            )
            return block[:, :rank, :], block[:, rank : rank + 1, :], block[:, rank + 1 :, :]

        ratio = device.put(lengths[None, 1:] / lengths[0]) * xp.take(model.scale, responses)
        return Residuals(read, recipe.bands(scheduler), ratio)

    def source(x: Array, present: Array, responses: Array) -> Iterator[tuple[Array, Residuals]]:
        for run in scheduler.split(responses.shape[0], 24 * x.shape[1], WHOLE_BYTES):
            yield responses[run], residuals(x, present, responses[run])

    return source


def _fit(residuals: Residuals, n_obs: Array, cov: str, scheduler: Scheduler) -> Fits:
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
        spread = row_variances(y - slope * x, leverage, error[..., None], LEVERAGE_POWER[cov])
        return [(spread @ (x * x).mT)[..., 0]]

    slope, rank = over_bands(products, bands, scheduler)
    df = n_obs - xp.round(rank) - 1
    spare = xp.where(df > 0, df, xp.nan)[:, None]
    error = over_bands(squares, bands, scheduler)[0] / spare
    if cov in LEVERAGE_POWER:
        robust = over_bands(robust_squares, bands, scheduler)[0] + 0 * spare
        error = choose_error(cov, error, robust, n_obs[:, None] / spare)
    error = xp.maximum(error, LEAST_RSS / spare)
    correlation = xp.maximum(xp.minimum(slope[..., 0], 1.0), -1.0) + 0 * ratio
    return Fits(slope[..., 0] * ratio, xp.sqrt(error) * ratio, correlation, n_obs, df)
