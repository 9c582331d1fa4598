"""The null model of numbers: least squares with the curves that it clearly needs, and its noise."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._backend import (
    Array,
    pick,
    to_host,
)
from ..._blocks import Scheduler
from ..._data import ALL
from ..._stats import NoiseTables
from ..linear_fit import LinearFit
from .covariates import FITTED, Covariates
from .curves import LEVEL, CurveSearch, by_curve
from .explained import share_log_tail
from .model import NullModel
from .noise import Noise, Standardised
from .spread import level_scales, row_scales, spread_search

TILE_BYTES = 1 << 20


# Some columns of y, and what makes the covariates with the next curve that they need.
_Unsettled = tuple[np.ndarray, Callable[[], Covariates]]


def fit_numbers(
    y: Array,
    covariates: Covariates,
    used: np.ndarray,
    scheduler: Scheduler,
    plain: bool = False,
    responses: np.ndarray | None = None,
) -> Iterator[NullModel]:
    """Least squares for each column of y. Those that need the same curves share a model."""
    count, kept = y.shape[1], None
    responses = np.arange(count) if responses is None else responses
    scheduler = Scheduler(scheduler.device, scheduler.workers, progress=False)
    pending: list[_Unsettled] = [(np.arange(count), lambda: covariates)] if count else []
    while pending:
        some, design = pending.pop()
        values, terms = y if len(some) == count else pick(y, ALL, some), design()
        del design  # which holds the last fit
        model = _least_squares(values, terms, used, scheduler, responses[some])
        model = replace(model, kept=(kept := model.kept if kept is None else kept))
        if plain or model.df < 3:
            yield model
        else:
            yield from _settle(model, values, some, pending, scheduler)
        del model


def _response_tiles(y: Array, scheduler: Scheduler) -> list[slice]:
    return scheduler.split(y.shape[1], 8 * y.shape[0], max(TILE_BYTES, 8 * 8 * y.shape[0]))


def _least_squares(
    y: Array, covariates: Covariates, used: np.ndarray, scheduler: Scheduler, responses: np.ndarray
) -> NullModel:
    xp, fit = scheduler.device.xp, covariates.fit(used)
    found = scheduler.run(lambda at: fit.unit_residuals(y[:, at]), _response_tiles(y, scheduler))
    left = (xp.concat(field, axis=-1) for field in zip(*found, strict=True))
    return NullModel.of(responses, covariates, used, fit, left)


def _settle(
    model: NullModel,
    y: Array,
    positions: np.ndarray,
    pending: list[_Unsettled],
    scheduler: Scheduler,
) -> list[NullModel]:
    """The model, with its noise, of any responses that need no curve. The rest join `pending`."""
    search = CurveSearch(model.covariates, model.used, model.fit, scheduler)
    spread, tiles = spread_search(search), _response_tiles(y, scheduler)
    by_tile = scheduler.run(lambda at: _check(model.take(at), y[:, at], search, spread.fit), tiles)
    checks = _Checks(*map(np.concatenate, zip(*by_tile, strict=True)))
    needs = by_curve(checks.curve)
    for curve, members in needs.items():
        if curve == FITTED:
            for one in members[:, None]:
                fitted = model.take(one).fitted(pick(y, ALL, one))
                pending.append((positions[one], partial(search.add_curve, FITTED, fitted)))
        elif curve is not None:
            pending.append((positions[members], partial(search.add_curve, curve)))
    if (settled := needs.get(None)) is None:
        return []
    done = model.take(settled) if len(needs) > 1 else model
    own = _Checks(*(field[settled] for field in checks))
    rows = zip(done.responses.tolist(), own.outlier_row.tolist(), strict=True)
    outliers = {response: row for response, row in rows if row >= 0}
    return [replace(done, noise=_tabulate(done, own, spread, scheduler), outliers=outliers)]


class _Checks(NamedTuple):
    """What the residuals show, on the host and for each response."""

    curve: np.ndarray  # the `Curve` that the mean needs most, or None
    is_not_normal: np.ndarray
    spread_varies: np.ndarray
    outlier_row: np.ndarray  # -1 if there is none


def _check(model: NullModel, y: Array, search: CurveSearch, spread_fit: LinearFit) -> _Checks:
    device, count, noise = model.fit.device, y.shape[1], Standardised.of(model.residuals, model.fit)
    curves, varies = np.full(count, None), np.zeros(count, bool)
    if model.rank > 1:
        # One search serves the mean and the spread.
        sizes, rank = noise.sizes(), int(spread_fit.rank)
        left, length = spread_fit.unit_residuals(sizes)
        df = device.put(np.repeat([1.0 * model.df, model.count - rank], count))
        both = device.xp.concat([model.residuals, left], axis=1)
        curves, curved = search.best(both, partial(share_log_tail, df_before=df))
        if search.tries_fitted:
            for at in _curved_in_fitted(model, y, search, curved):
                curves[at] = FITTED

        # The level is shared between a straight and a curved change of spread.
        share = 1 - length * length / _squares_about_mean(model, sizes)
        straight = to_host(share_log_tail(share, rank - 1.0, model.count - 1))
        varies = (np.minimum(straight, curved[count:]) < math.log(LEVEL / 2)) & to_host(length > 0)
    return _Checks(curves[:count], noise.is_not_normal(), varies, noise.outlier_rows())


def _squares_about_mean(model: NullModel, values: Array) -> Array:
    weights = model.fit.weights
    values = model.fit.device.xp.where(weights[:, None] > 0, values, 0.0)
    return weights @ (values - weights @ values / model.count) ** 2


def _curved_in_fitted(
    model: NullModel, y: Array, search: CurveSearch, of_best: np.ndarray
) -> np.ndarray:
    """The responses that need a spline of the fitted value, which must be more than noise."""
    explained = _squares_about_mean(model, fitted := model.fitted(y))
    overall = share_log_tail(explained / (explained + 1), model.rank - 1.0, model.count - 1)
    if not len(some := np.flatnonzero(to_host(overall) < math.log(LEVEL))):
        return some
    own = pick(fitted, ALL, some), pick(model.residuals, ALL, some)
    log_tail = partial(share_log_tail, df_before=model.df)
    return some[search.prefers_fitted(*own, log_tail, of_best[some])]


def _tabulate(
    model: NullModel, checks: _Checks, spread: CurveSearch, scheduler: Scheduler
) -> Noise | None:
    """The noise of the responses that failed a check of it."""
    xp, varies = model.fit.device.xp, checks.spread_varies
    alike = {True: np.flatnonzero(varies), False: np.flatnonzero(checks.is_not_normal & ~varies)}
    # Among small levels, unequal spreads cannot be told from heavy tails, so both are allowed for.
    by_level = model.covariates.has_small_levels
    varies = varies | (checks.is_not_normal & by_level)
    tasks = [
        (has_spread, members[tile])
        for has_spread, members in alike.items()
        for tile in scheduler.split(len(members), 8 * model.count + (1 << 17), 4 * TILE_BYTES)
    ]
    if not tasks:
        return None

    def tabulate(task: tuple[bool, np.ndarray]) -> tuple[Array, ...]:
        has_spread, members = task
        noise = Standardised.of(pick(model.residuals, ALL, members), model.fit)
        scales = noise.values[:, :0]  # none, for a constant spread
        if has_spread:
            scales = row_scales(noise, spread)
            noise = noise.divided_by(scales)
            scales *= noise.spread * math.sqrt(model.df)
        if by_level:
            own = level_scales(noise, model.fit)
            scales = own * (scales if has_spread else noise.spread * math.sqrt(model.df))
            noise = noise.divided_by(own)
        return scales.T, *NoiseTables.of(noise.values.T, noise.size)

    scales, *tables = map(xp.concat, zip(*scheduler.run(tabulate, tasks), strict=True))
    order = np.concatenate([members for _, members in tasks])
    table_of, scale_of = np.full(len(varies), -1), np.zeros(len(varies), np.int64)
    table_of[order] = np.arange(len(order))
    scale_of[order[varies[order]]] = 1 + np.arange(scales.shape[0])
    scales = xp.concat([xp.ones_like(model.fit.weights)[None, :], scales])
    return Noise(table_of, scale_of, NoiseTables(*tables), scales)
