"""Each feature's least-squares slope beside the null model, on the feature's own rows.

The slope comes from the sums of one pass over X wherever those keep their digits. Otherwise it is
worked out row by row. For a logistic model the same slope is one Newton step from the null.
"""

from typing import NamedTuple

import numpy as np

from .._backend import (
    EVERY_AXIS,
    Array,
    Entries,
    fused,
    inverse_cholesky,
    matmul,
    namespace,
    pick,
    put_block,
    put_cells,
    sparse,
    to_host,
)
from .._data import ALL, Block, Products, tiles
from .._linear import Covariance, LinearFit, NullModel
from .robust import Lines, robust_variances

CANCELLATION = 1e-5  # a difference of sums smaller than this share of them is not trusted
SMALLEST_SQUARES = 1e-200
LEAST_RSS = 2.0**-106  # of a unit y: rounding hides less, and an exact fit keeps a finite t


class InfiniteCell(Exception):
    """Its arguments are the row, and the feature's position in X."""


class Slopes(NamedTuple):
    """One row for each feature. NaN marks a feature that cannot be fitted."""

    coef: Array  # (features, responses)
    stderr: Array
    correlation: Array
    length: Array  # of what the covariates leave of the feature
    n_obs: Array  # float64
    df: Array
    share: Array  # of the model's weight, on the rows where the feature is present
    x_coef: Array  # (features, terms): the feature, less its origin, on the model's basis
    by_row: np.ndarray  # whether the sums were not enough, so that `x_coef` cannot be used


def fit_slopes(block: Block, model: NullModel, sums: Products, covariance: Covariance) -> Slopes:
    xp, terms = block.device.xp, model.fit.basis.shape[1]
    if most := int(xp.max(sums.missing)) * (model.covariates.effect is None):
        each = 6 * most + 5 * terms * sums.cross.shape[1] + block.shape[0] // 2
        found = [
            _from_sums(block.narrow(some), model, sums.take(some), covariance, True)
            for some in tiles(block.shape[1], each, block.device, 96)
        ]
        *fields, doubtful = map(xp.concat, zip(*found, strict=True))
    else:
        *fields, doubtful = _from_sums(block, model, sums, covariance, False)
    by_row = to_host(xp.any(doubtful, axis=1))
    slopes, features = Slopes(*fields, by_row), np.flatnonzero(by_row)  # type: ignore[call-arg]
    depth = 8 + 5 * (terms + doubtful.shape[1])
    for some in tiles(len(features), block.shape[0] * depth, block.device, 64):
        responses = np.flatnonzero(to_host(xp.any(pick(doubtful, features[some]), axis=0)))
        slopes = _refit(block, model, covariance, slopes, features[some], responses)
    return slopes


def _from_sums(
    block: Block, model: NullModel, sums: Products, covariance: Covariance, incomplete: bool
) -> tuple[Array, ...]:
    """The fields of `Slopes` up to `x_coef`, and a mask of the fits that lost too many digits."""
    device, terms, effect = block.device, model.fit.basis.shape[1], model.covariates.effect
    xp, x_coef, xy = device.xp, sums.cross[:, :terms], sums.cross[:, terms:]
    y_coef = whitener = None
    if incomplete:
        # A feature's missing rows are taken back out of the sums over all rows.
        lost, lost_squares = _sums_over_missing(block, model)
        gram = device.eye(terms) - lost[..., :terms]
        share = gram[:, 0, 0]
        whitener = inverse_cholesky(gram, device.full(gram.shape[:2], True, xp.bool)).mT
        x_white = matmul(whitener, x_coef[..., None])
        y_white = -matmul(whitener, lost[..., terms:])
        xx = sums.squares - xp.sum(x_white * x_white, axis=(1, 2))
        xy = xy - xp.sum(x_white * y_white, axis=1)
        yy = 1 - lost_squares - xp.sum(y_white * y_white, axis=1)
        x_coef, y_coef = matmul(whitener.mT, x_white)[..., 0], matmul(whitener.mT, y_white)
        doubt = CANCELLATION * (xp.sum(whitener * whitener, axis=(1, 2)) - (terms - 1))[:, None]
    else:
        xx = sums.squares - (x_coef[:, 0] ** 2 if terms == 1 else xp.vecdot(x_coef, x_coef))
        yy, doubt, share = 1.0, CANCELLATION, xp.ones_like(xx)
    if effect is not None:
        xx -= block.effect_squares(effect.indicator(model.fit.weights), sums.origin)
        # The sums leave out what a level's missing rows change, and each row's share of its level.
        needs_rows = (sums.missing > 0) | covariance.is_robust
        doubt = xp.where(needs_rows, xp.inf, xp.full_like(xx, doubt))[:, None]

    n_obs = model.count - sums.missing
    df = n_obs - (model.rank + 1)
    for_features = xx[:, None], sums.squares[:, None], sums.moved[:, None], df[:, None]
    coef, stderr, correlation, doubtful = _classical(xy, yy, *for_features, doubt, model.lengths)
    if covariance.is_robust and effect is None:
        classical = (stderr / model.lengths) ** 2
        lines = Lines(x_coef, xx, coef / model.lengths, classical * xx[:, None], y_coef, whitener)
        robust = robust_variances(block, model, sums.origin, lines, covariance)
        robust *= covariance.row_correction(n_obs[:, None], df[:, None])
        stderr = xp.sqrt(covariance.combine(classical, [robust])) * model.lengths
    return coef, stderr, correlation, xp.sqrt(xx), n_obs, df, share, x_coef, doubtful


@fused(EVERY_AXIS)
def _classical(
    xy: Array,
    yy: Array,
    xx: Array,
    squares: Array,
    moved: Array,
    df: Array,
    doubt: Array,
    scale: Array,
) -> tuple[Array, Array, Array, Array]:
    """Slope, error, correlation and doubtfulness, from the products of the two residuals."""
    xp, slope = namespace(xy), xy / xx
    rss = yy - slope * xy
    sound = (xx > doubt * squares) & (squares > SMALLEST_SQUARES) & (df > 0)
    trusted = sound & (rss > doubt + (doubt * squares) * (slope * slope))
    # A constant feature is NaN already, as is a response that the covariates explain in full.
    doubtful = ~trusted & (moved > 0) & (scale > 0)
    correlation = xy / xp.sqrt(xx * yy) + 0 * scale
    return slope * scale, xp.sqrt(rss / (df * xx)) * scale, correlation, doubtful


def _sums_over_missing(block: Block, model: NullModel) -> tuple[Array, Array]:
    """Over each feature's missing rows: basis' [basis, residuals], and the residuals' squares."""
    device, (features, rows) = block.device, block.missing_cells()
    xp, basis, residuals, count = device.xp, model.fit.basis, model.residuals, rows.shape[0]
    if 0 < count < basis.shape[0]:  # only the rows with a missing cell are needed
        basis, residuals = xp.take(basis, rows, axis=0), xp.take(residuals, rows, axis=0)
        rows = device.arange(count)
    marks = Entries(features, rows, device.full(count, 1.0, xp.float64))
    marks = sparse.from_entries(marks, (block.shape[1], basis.shape[0]))
    both = xp.concat([basis, residuals], axis=1)
    lost = [
        sparse.product(marks, basis[:, at, None] * both, device) for at in range(basis.shape[1])
    ]
    return xp.stack(lost, axis=1), sparse.product(marks, residuals * residuals, device)


class OwnRows(NamedTuple):
    """Some features, and the null model's design on the rows where each is present."""

    fit: LinearFit  # a stack with a fit for each feature, or the model's own if none lacks a row
    unit: Array  # (features, rows): each one's weighted residuals, at length 1
    length: Array  # the true length, or NaN if the covariates determine the feature

    @classmethod
    def of(cls, block: Block, model: NullModel, features: np.ndarray) -> "OwnRows":
        xp, x, used = block.device.xp, block.floats(features), model.weighting.used
        if xp.any(infinite := xp.isinf(x) & used):
            feature, row = np.argwhere(to_host(infinite))[0]
            raise InfiniteCell(int(row), int(block.positions[features[feature]]))
        if xp.any(missing := xp.isnan(x) & used):
            weights = xp.where(missing, 0.0, model.fit.weights)
            fit = LinearFit(model.covariates.values, weights, model.covariates.effect)
            unit, length = (one[..., 0] for one in fit.unit_residuals(x[:, :, None]))
        else:
            fit, (unit, length) = model.fit, model.fit.unit_residuals(x.T)
            unit = unit.T
        return cls(fit, unit, xp.where(length > 0, length, xp.nan))


def _refit(
    block: Block,
    model: NullModel,
    covariance: Covariance,
    slopes: Slopes,
    features: np.ndarray,
    responses: np.ndarray,
) -> Slopes:
    """The slopes, with those of some features and responses worked out from their residuals."""
    xp, (fit, x, x_length) = block.device.xp, OwnRows.of(block, model, features)
    y, y_length = fit.unit_residuals(model.unweighted(pick(model.residuals, ALL, responses)))
    ratio = xp.where(y_length > 0, y_length, xp.nan) * pick(model.lengths, responses)
    ratio = ratio / x_length[:, None]
    n_obs, lost_rank = pick(slopes.n_obs, features), model.fit.rank - fit.rank
    df = n_obs - (model.rank + 1) + xp.astype(lost_rank, xp.float64)
    spare = xp.where(df > 0, df, xp.nan)[:, None]

    slope = x[:, None, :] @ y
    errors = y - x[:, :, None] * slope
    variance = xp.sum(errors * errors, axis=1) / spare
    if covariance.is_robust:
        leverage = (fit.leverage + x * x)[:, :, None]
        weights = covariance.row_weight(errors, leverage, variance[:, None, :])
        robust = ((x * x)[:, None, :] @ weights)[:, 0, :] + 0 * spare
        robust *= covariance.row_correction(n_obs[:, None], spare)
        variance = covariance.combine(variance, [robust])
    stderr = xp.sqrt(xp.maximum(variance, LEAST_RSS / spare)) * ratio
    correlation = xp.maximum(xp.minimum(slope[:, 0, :], 1.0), -1.0) + 0 * ratio
    at = block.device.put(features), block.device.put(responses)
    return slopes._replace(
        coef=put_block(slopes.coef, *at, slope[:, 0, :] * ratio),
        stderr=put_block(slopes.stderr, *at, stderr),
        correlation=put_block(slopes.correlation, *at, correlation),
        length=put_cells(slopes.length, (features,), x_length),
        df=put_cells(slopes.df, (features,), df),
    )
