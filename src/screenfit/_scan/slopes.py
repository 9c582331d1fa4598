"""Each feature's least-squares slope beside the null model, and what that model leaves of it.

The slope comes from the sums of one pass over X wherever those keep their digits. Otherwise it is
worked out row by row. For a logistic model the same slope is one Newton step from the null.

Robust errors, saddlepoint tails and odds ratios read a feature again, for its residual on each row.
Of a rare feature they list only the rows that differ from its most common value. The others hold
little of the score's variance, in many small parts, and so count as one normal term (as in SAIGE).
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._backend import (
    EVERY_AXIS,
    Array,
    Columns,
    Entries,
    all_true,
    device_of,
    fusable,
    fused,
    gather,
    in_c_order,
    inverse_cholesky,
    is_large,
    namespace,
    pick,
    put_block,
    put_cells,
    row_dots,
    sparse,
    to_host,
)
from .._data import ALL, VOTED_ROWS, Block, Products, tiles
from .._linear import Covariance, LinearFit, NullModel

CANCELLATION = 1e-5  # a difference of sums smaller than this share of them is not trusted
SMALLEST_SQUARES = 1e-200
LEAST_RSS = 2.0**-106  # of a unit y: rounding hides less, and an exact fit keeps a finite t
RARE_SHARE = 1 / 8.1  # of the rows that are listed, and of the variance that the others may hold


class InfiniteCell(Exception):
    """Its arguments are the row, and the feature's position in X."""


class Slopes(NamedTuple):
    """One row for each feature. NaN marks a feature that cannot be fitted."""

    coef: Array  # (features, responses)
    stderr: Array
    correlation: Array
    doubtful: Array  # whether the sums were not enough, so that `x_coef` cannot be used
    length: Array  # (features,): of what the covariates leave of the feature
    df: Array
    share: Array  # of the model's weight, on the rows where the feature is present
    drift: Array  # the weighted mean of the first response's residuals on those rows
    x_coef: Array  # (features, terms): the feature, less its origin, on the model's basis


class ListedRows(NamedTuple):
    """Some features on the rows that are listed for each. Arrays are (features, listed)."""

    features: np.ndarray  # positions in the block
    rows: Array | None  # None if all rows are listed
    present: Array  # False where a cell is missing, has no weight, or is only padding
    values: Array  # the feature less its origin
    unit: Array  # its residual, scaled so that the weighted squares of all rows add up to 1

    def on_rows(self, values: Array) -> Array:
        """The model's values (rows, ...) as (features, listed, ...), or as one set for all."""
        if self.rows is None:
            return values[None, ...]
        xp = namespace(values)
        found = xp.take(values, xp.reshape(self.rows, (-1,)), axis=0)
        return xp.reshape(found, (*self.rows.shape, *values.shape[1:]))


class FeatureFits(NamedTuple):
    """A block's features, each fitted beside one null model."""

    block: Block
    model: NullModel
    sums: Products
    slopes: Slopes

    def listed(self, features: np.ndarray, rare: Array | None = None) -> Iterator[ListedRows]:
        """The features a few at a time and in no set order, with only a `rare` one's own rows."""
        block, model, sums, slopes = self
        if not len(features):
            return
        if rare is None:
            rare = slopes.length**2 > (1 - RARE_SHARE) * sums.squares
            rare &= (sums.moved < RARE_SHARE * model.count) & (block.shape[0] >= VOTED_ROWS)
        rare = to_host(rare)[features] & ~self._by_row(features) & (model.covariates.effect is None)
        yield from self.whole(features[~rare])
        # Features are padded to one size, so each goes with others of about its own.
        widths = 4 ** np.ceil(np.log2(np.maximum(to_host(sums.moved)[features], 16)) / 2)
        for width in np.unique(widths[rare]).tolist():
            alike, depth = features[rare & (widths == width)], model.weighting.columns.shape[1]
            for some in tiles(len(alike), int(width * (1 + depth / 8)), block.device, 4):
                yield self._rare(alike[some])

    def whole(self, features: np.ndarray, depth: int = 1) -> Iterator[ListedRows]:
        """The features on all rows. The caller makes `depth` arrays of that size."""
        block, model, sums, slopes = self
        xp, effect, by_row = block.device.xp, model.covariates.effect, self._by_row(features)
        depth, counts = max(depth, model.fit.basis.shape[1] * by_row.any()), model.fit.weights > 0
        for some in tiles(len(features), block.shape[0] * depth, block.device, 4):
            own = features[some]
            values = block.floats(own)
            values -= pick(sums.origin, own)[:, None]
            present = (values == values) & counts
            is_complete = all_true(present)
            values = values if is_complete else xp.where(present, values, 0.0)
            unit = -pick(slopes.x_coef, own) @ model.plain_basis.T
            unit += values
            if effect is not None:
                unit -= effect.fitted(values.T[None, ...], model.fit.weights[None, :])[0, ...].T
            unit *= 1 / pick(slopes.length, own)[:, None]
            if len(again := np.flatnonzero(by_row[some])):
                exact = _fit_own_rows(block, model, own[again])[1]
                unit = put_cells(unit, (again,), model.unweighted(exact.T).T)
            unit = unit if is_complete else xp.where(present, unit, 0.0)
            yield ListedRows(own, None, present, values, unit)

    def _by_row(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(to_host(pick(self.slopes.doubtful, features)).any(axis=1))

    def _rare(self, features: np.ndarray) -> ListedRows:
        block, model, sums, slopes = self
        xp, entries = block.device.xp, block.off_origin(features, pick(sums.origin, features))
        counts = xp.take(model.fit.weights, entries.rows) > 0
        cells = Columns.of_entries(Entries(*(one[counts] for one in entries)), len(features))
        place = block.device.arange(int(xp.max(cells.size)))
        present = place < cells.size[:, None]
        at = xp.where(present, cells.start[:, None] + place, 0)
        values = xp.where(present, gather(cells.values, at), 0.0)
        listed = ListedRows(features, gather(cells.rows, at), present, values, None)
        fitted = listed.on_rows(model.plain_basis) @ pick(slopes.x_coef, features)[:, :, None]
        unit = (values - fitted[:, :, 0]) / pick(slopes.length, features)[:, None]
        return listed._replace(unit=xp.where(present, unit, 0.0))


def fit_slopes(
    block: Block, model: NullModel, sums: Products, covariance: Covariance
) -> FeatureFits:
    xp, terms = block.device.xp, model.fit.basis.shape[1]
    if most := int(xp.max(sums.missing)) * (model.covariates.effect is None):
        each = 6 * most + 5 * terms * sums.cross.shape[1] + block.shape[0] // 2
        found = [
            _from_sums(block.narrow(some), model, sums.take(some), covariance, True)
            for some in tiles(block.shape[1], each, block.device, 96)
        ]
        slopes = Slopes(*map(xp.concat, zip(*found, strict=True)))
    else:
        slopes = _from_sums(block, model, sums, covariance, False)
    features = np.flatnonzero(to_host(xp.any(slopes.doubtful, axis=1)))
    cells = block.shape[0] * (8 + 5 * sums.cross.shape[1])  # that the refit of one feature holds
    for some in tiles(len(features), cells, block.device, 64):
        slopes = _refit(FeatureFits(block, model, sums, slopes), covariance, features[some])
    return FeatureFits(block, model, sums, slopes)


def _from_sums(
    block: Block, model: NullModel, sums: Products, covariance: Covariance, incomplete: bool
) -> Slopes:
    device, terms, effect = block.device, model.fit.basis.shape[1], model.covariates.effect
    xp, x_coef, xy = device.xp, sums.cross[:, :terms], sums.cross[:, terms:]
    y_coef = whitener = None
    if incomplete:
        # A feature's missing rows are taken back out of the sums over all rows. The basis is not
        # orthonormal on the rows that remain, but the whitener makes it so.
        lost, lost_squares = _sums_over_missing(block, model)
        gram = device.eye(terms) - lost[..., :terms]
        share = gram[:, 0, 0]
        drift = -lost[:, 0, terms] / (share * xp.sqrt(xp.sum(model.fit.weights))) * model.lengths[0]
        whitener = inverse_cholesky(gram, device.full(gram.shape[:2], True, xp.bool)).mT
        x_white = whitener @ x_coef[..., None]
        y_white = -whitener @ lost[..., terms:]
        xx = sums.squares - xp.sum(x_white * x_white, axis=(1, 2))
        xy = xy - xp.sum(x_white * y_white, axis=1)
        yy = 1 - lost_squares - xp.sum(y_white * y_white, axis=1)
        x_coef, y_coef = (whitener.mT @ x_white)[..., 0], whitener.mT @ y_white
        doubt = CANCELLATION * (xp.sum(whitener * whitener, axis=(1, 2)) - (terms - 1))[:, None]
    else:
        xx = sums.squares - (x_coef[:, 0] ** 2 if terms == 1 else row_dots(x_coef, x_coef))
        yy, doubt, share, drift = 1.0, CANCELLATION, xp.ones_like(xx), xp.zeros_like(xx)
    if effect is not None:  # the sums do not say what a level's missing rows change
        for term in effect.coordinates(model.fit.weights):
            xx -= block.effect_squares(term, sums.origin)
        doubt = xp.where(sums.missing > 0, xp.inf, xp.full_like(xx, doubt))[:, None]

    df = model.df - 1 - sums.missing
    for_features = xx[:, None], sums.squares[:, None], sums.moved[:, None], df[:, None]
    found = _classical(xy, yy, *for_features, doubt, model.lengths)
    slopes = Slopes(*found, xp.sqrt(xx), df, share, drift, x_coef)
    if not covariance.is_robust:
        return slopes
    fits = FeatureFits(block, model, sums, slopes)
    return slopes._replace(stderr=_robust_errors(fits, covariance, y_coef, whitener))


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


def _robust_errors(
    fits: FeatureFits, covariance: Covariance, y_coef: Array | None, whitener: Array | None
) -> Array:
    """The standard errors that weigh each row's own residual, from a second pass over the block.

    Where cells are missing, `y_coef` fits the responses' residuals again on each feature's rows.
    """
    block, model, sums, slopes = fits
    xp, terms, n_obs = block.device.xp, model.fit.basis.shape[1], model.count - sums.missing
    scale, residuals = model.lengths / slopes.length[:, None], in_c_order(model.residuals.T).T
    slope, variance = slopes.coef / scale, (slopes.stderr / scale) ** 2
    features = np.flatnonzero(to_host((sums.moved > 0) & ~xp.all(slopes.doubtful, axis=1)))
    depth = 1 if y_coef is None else 1 + sums.cross.shape[1] // 4
    groups, robust = fits.whole(features, depth), 0 * slope
    if block.part.is_sparse and terms == 1:
        groups = fits.listed(features, 2 * sums.moved < n_obs)
    for listed in groups:
        at, x = listed.features, listed.unit
        y, leverage = listed.on_rows(residuals).mT, listed.on_rows(model.fit.leverage)
        if y_coef is not None:
            basis = listed.on_rows(model.fit.basis).mT
            y, white = y - pick(y_coef, at).mT @ basis, pick(whitener, at) @ basis
            white *= white
            leverage = xp.sum(white, axis=1)
        total = robust_sums(x, y, pick(slope, at), leverage, pick(variance, at), covariance)
        if listed.rows is not None:
            # The other rows share one x and one leverage, and hold the rest of the squares.
            errors = y - pick(slope, at)[..., None] * x[:, None, :]
            errors = xp.where(listed.present[:, None, :], errors, 0.0)
            rest = pick(variance, at) * pick(slopes.df, at)[:, None] - xp.vecdot(errors, errors)
            square = ((1 - xp.vecdot(x, x)) / pick(n_obs - sums.moved, at))[:, None]
            shared = square + 1 / pick(n_obs, at)[:, None]
            total += square * covariance.row_weight(xp.sqrt(xp.abs(rest)), shared, 0.0)
        robust = put_cells(robust, (at,), total)
    robust *= covariance.row_correction(n_obs[:, None], slopes.df[:, None])
    return xp.sqrt(covariance.combine(variance, [robust])) * scale


@fusable("scan", when=lambda x, y, *_: is_large(x.size * y.shape[1]))
def robust_sums(
    x: Array, y: Array, slope: Array, leverage: Array, variance: Array, covariance: Covariance
) -> Array:
    """The sum over rows of x^2 times the row's error variance, for each feature and response.

    x is (features, rows) and of length 1, and y is (features, m, rows). `leverage` is the null
    model's. A first axis of length 1 stands for all features, in y and in `leverage`.
    """
    xp, squares, found = namespace(x), (x * x)[:, None, :], []
    for some in tiles(y.shape[1], x.size, device_of(x), 4):
        errors = y[:, some, :] - slope[:, some, None] * x[:, None, :]
        own, noise = leverage[:, None, :] + squares, variance[:, some, None]
        found.append(xp.vecdot(covariance.row_weight(errors, own, noise), squares))
    return xp.concat(found, axis=1)


def _fit_own_rows(
    block: Block, model: NullModel, features: np.ndarray
) -> tuple[LinearFit, Array, Array]:
    """The null model's design on each feature's rows, its unit residuals, and their true length.

    The design is a stack with a fit for each feature, or the model's own if none lacks a row.
    """
    xp, x, used = block.device.xp, block.floats(features), model.weighting.used
    if xp.any(infinite := xp.isinf(x) & used):
        feature, row = np.argwhere(to_host(infinite))[0]
        raise InfiniteCell(int(row), int(block.positions[features[feature]]))
    if not xp.any(missing := xp.isnan(x) & used):
        unit, length = model.fit.unit_residuals(x.T)
        return model.fit, unit.T, length
    weights = xp.where(missing, 0.0, model.fit.weights)
    fit = LinearFit(model.covariates.values, weights, model.covariates.effect)
    unit, length = fit.unit_residuals(x[:, :, None])
    return fit, unit[..., 0], length[..., 0]


def _refit(fits: FeatureFits, covariance: Covariance, features: np.ndarray) -> Slopes:
    """The slopes, with the doubtful ones of some features worked out from their residuals."""
    block, model, sums, slopes = fits
    xp, (fit, x, x_length) = block.device.xp, _fit_own_rows(block, model, features)
    responses = np.flatnonzero(to_host(pick(slopes.doubtful, features)).any(axis=0))
    y, y_length = fit.unit_residuals(model.unweighted(pick(model.residuals, ALL, responses)))
    first = model.unweighted(model.residuals[:, :1])[:, 0] * model.lengths[0]
    drift = fit.weights @ first / xp.sum(fit.weights, axis=-1) + xp.zeros_like(x_length)
    x_length, y_length = (xp.where(one > 0, one, xp.nan) for one in (x_length, y_length))
    ratio = y_length * pick(model.lengths, responses) / x_length[:, None]
    df = pick(slopes.df, features) + xp.astype(model.fit.rank - fit.rank, xp.float64)
    spare = xp.where(df > 0, df, xp.nan)[:, None]

    slope = (x[:, None, :] @ y)[:, 0, :]
    variance = xp.sum((y - x[:, :, None] * slope[:, None, :]) ** 2, axis=1) / spare
    if covariance.is_robust:
        y, leverage = xp.reshape(y, (-1, *y.shape[-2:])), xp.reshape(fit.leverage, (-1, x.shape[1]))
        robust = robust_sums(x, y.mT, slope, leverage, variance, covariance) + 0 * spare
        n_obs = model.count - pick(sums.missing, features)[:, None]
        variance = covariance.combine(variance, [robust * covariance.row_correction(n_obs, spare)])
    stderr = xp.sqrt(xp.maximum(variance, LEAST_RSS / spare)) * ratio
    correlation = xp.maximum(xp.minimum(slope, 1.0), -1.0) + 0 * ratio
    at = block.device.put(features), block.device.put(responses)
    return slopes._replace(
        coef=put_block(slopes.coef, *at, slope * ratio),
        stderr=put_block(slopes.stderr, *at, stderr),
        correlation=put_block(slopes.correlation, *at, correlation),
        length=put_cells(slopes.length, (features,), x_length),
        df=put_cells(slopes.df, (features,), df),
        drift=put_cells(slopes.drift, (features,), drift),
    )
