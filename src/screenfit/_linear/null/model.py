"""Fits the null model of each response: its mean given the covariates, and its noise.

Two classes get a logistic regression, and numbers get least squares. Either gains one curve
after another, for as long as that clearly improves the fit.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ..._backend import (
    CPU,
    Array,
    Device,
    any_true,
    chi2_log_tail,
    device_of,
    pick,
    to_host,
)
from ..._blocks import Scheduler
from ..._data import ALL, Weighting
from ..._stats import NoiseTables
from ..fixed_effect import FixedEffect
from ..linear_fit import LinearFit
from ..logistic import fit_logistic, probabilities
from .covariates import FITTED, Covariates, Curve
from .curves import LEVEL, CurveSearch, by_curve
from .explained import share_log_tail
from .noise import Noise, Standardised
from .spread import level_scales, row_scales, spread_search

DETERMINED = 1e-9  # a row whose class has all but this much of the probability says nothing more

MODEL_BYTES = 96 << 20  # of the models that share one pass over X
LEAST_RESPONSES = 32  # that share a pass, however tall they are
TILE_BYTES = 1 << 20
HOST_CELLS = 1 << 16


class Bernoulli(NamedTuple):
    """A response of two classes under its logistic model. Each array has an entry for each row."""

    y: Array  # 0 or 1
    log_odds: Array
    mean: Array
    deviance: float


@dataclass(frozen=True)
class NullModel:
    """Responses that share their rows and their design, fitted on the covariates alone.

    A logistic model has one response. Its fit is weighted by p (1 - p) and its residuals are
    Pearson's, so that a feature's score and its variance are those of weighted least squares.
    Rows whose class the covariates determine are used, but have weight 0.
    """

    responses: np.ndarray  # positions among the columns of y
    covariates: Covariates
    used: np.ndarray  # the rows that have y and every covariate
    fit: LinearFit
    rank: int  # of the design on the rows in use, whatever their weights
    kept: np.ndarray  # whether each covariate term adds to the earlier ones, before any curves
    residuals: Array  # (rows, m), each of length 1, or 0 if nothing is left of the response
    lengths: Array  # (m,): their true lengths, or NaN if nothing is left
    classes: Bernoulli | None = None
    noise: Noise | None = None  # None if the noise of every response seems normal
    outliers: dict[int, int] = field(default_factory=dict)  # a gross outlier's row, by response

    @classmethod
    def of(
        cls,
        responses: np.ndarray,
        covariates: Covariates,
        used: np.ndarray,
        fit: LinearFit,
        left: Iterable[Array],
    ) -> "NullModel":
        """From the unweighted fit, and the responses' unit residuals and their lengths."""
        xp, (residuals, lengths) = fit.device.xp, left
        kept = to_host(fit.kept)[1 : 1 + len(covariates.names)]
        lengths = xp.where(lengths > 0, lengths, xp.nan)
        return cls(responses, covariates, used, fit, int(fit.rank), kept, residuals, lengths)

    def take(self, some: slice | np.ndarray) -> "NullModel":
        """The model of some of the responses, before their noise is known."""
        residuals, lengths = pick(self.residuals, ALL, some), pick(self.lengths, some)
        return replace(self, responses=self.responses[some], residuals=residuals, lengths=lengths)

    def fitted(self, y: Array) -> Array:
        """The fitted values of least squares, in units of the residuals' lengths."""
        return y / self.lengths - self.residuals

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(self.used))

    @property
    def df(self) -> int:
        """The residual degrees of freedom."""
        return self.count - self.rank

    @property
    def bernoulli(self) -> Bernoulli:
        assert self.classes is not None
        return self.classes

    @cached_property
    def weighting(self) -> Weighting:
        """What a block multiplies its columns by: the basis, and then the residuals."""
        device, weights = self.fit.device, self.fit.weights
        columns = device.xp.concat([self.fit.basis, self.residuals], axis=1)
        if self.classes is not None:
            columns *= device.xp.sqrt(weights)[:, None]
        return Weighting(columns, weights, device.put(self.used))

    def on(self, device: Device) -> "NullModel":
        """The model on the device that tests features, wherever it was fitted."""
        return self if self.fit.device == device else _moved(self, device)

    def unweighted(self, columns: Array) -> Array:
        """Columns such as the basis or the residuals, without the roots of the rows' weights."""
        if self.classes is None:
            return columns
        xp, weights = self.fit.device.xp, self.fit.weights
        return columns * xp.where(weights > 0, 1 / xp.sqrt(weights), 0.0)[:, None]

    @cached_property
    def plain_basis(self) -> Array:
        """The basis as a function of the covariates alone."""
        return self.unweighted(self.fit.basis)


def _moved(part: Any, device: Device) -> Any:
    """A part of a model with its floats on the device. Masks and positions stay on the host."""
    if isinstance(part, np.ndarray) and part.dtype.kind == "f":
        return device.put(part)
    if isinstance(part, FixedEffect):
        return FixedEffect(device.put(part.codes), part.count, tuple(map(device.put, part.slopes)))
    if isinstance(part, NullModel | Covariates | LinearFit):
        part = copy(part)
        vars(part).update({name: _moved(one, device) for name, one in vars(part).items()})
        if isinstance(part, LinearFit):
            part.kept, part.rank = device.put(part.kept), device.put(part.rank)
    elif hasattr(part, "_make"):
        return part._make(_moved(one, device) for one in part)
    return device if isinstance(part, Device) else part


def null_device(device: Device, rows: int, columns: int) -> Device:
    """Where to fit null models that have so many columns of y and covariates in all.

    A fit takes hundreds of short steps, so a small one would keep a GPU waiting for the host.
    """
    return device if device.threaded or rows * columns > HOST_CELLS else CPU


def null_models(
    y: Array, two_classes: np.ndarray, covariates: Covariates, plain: bool, scheduler: Scheduler
) -> Iterator[list[NullModel]]:
    """Models for all columns of y, as many at a time as may be held for one pass over X.

    y is (rows, m) with NaN for missing, and stays where it is. The columns that `two_classes`
    marks have two values. `plain` asks for least squares on the covariates as they are.
    """
    device, (rows, count) = device_of(covariates.values), y.shape
    scheduler = scheduler if device == scheduler.device else Scheduler(device, 1)
    budget = min(MODEL_BYTES, device.work_bytes() // 2) if device.threaded else 6 * MODEL_BYTES
    step = max(budget // (24 * rows), min(budget // (2 * rows), LEAST_RESPONSES), 1)
    models: list[NullModel] = []
    held = 0
    for start in range(0, count, step):
        values = device.put(y[:, start : min(start + step, count)], device.xp.float64)
        for members, used in _by_missing_rows(values, covariates.complete):
            is_logistic = two_classes[start + members] & (not plain)
            numbers = members[~is_logistic]
            own = values if len(numbers) == values.shape[1] else pick(values, ALL, numbers)
            logistic = (
                fit_classes(values[:, at], covariates, used, scheduler, response=start + at)
                for at in members[is_logistic].tolist()
            )
            linear = fit_numbers(own, covariates, used, scheduler, plain, start + numbers)
            for model in chain(linear, logistic):
                size = 8 * rows * (3 * model.fit.basis.shape[1] + 2 * len(model.responses) + 4)
                if models and held + size > budget:
                    yield models
                    models, held = [], 0
                models.append(model)
                held += size
    yield models


def _by_missing_rows(y: Array, complete: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each set of responses that lack the same rows, and the rows that they can use."""
    if not any_true(absent := y != y):
        yield np.arange(y.shape[1]), complete
        return
    missing, groups = to_host(absent).T & complete, defaultdict(list)
    for at, pattern in enumerate(np.packbits(missing, axis=1)):
        groups[pattern.tobytes()].append(at)
    for members in groups.values():
        yield np.array(members), complete & ~missing[members[0]]


def fit_classes(
    y: Array,
    covariates: Covariates,
    used: np.ndarray,
    scheduler: Scheduler,
    plain: bool = False,
    response: int = 0,
) -> NullModel:
    """The logistic model of y (rows,), whose larger value counts as 1. `plain` adds no curves."""
    model = straight = _logistic(y, covariates, used, response)
    while covariates.names and not (plain or math.isnan(float(model.lengths[0]))):
        search = CurveSearch(model.covariates, used, model.fit, scheduler)
        if (curve := _best_logistic_curve(model, search)) is None:
            break
        # With few cases the score test is too eager, so the likelihood ratio has the last word.
        covariates = search.add_curve(curve, model.bernoulli.log_odds[:, None])
        curved = _logistic(y, covariates, used, response)
        gain = (model.bernoulli.deviance - curved.bernoulli.deviance) * model.df / model.count
        terms = max(curved.rank - model.rank, 1.0)
        log_pvalue = chi2_log_tail(np.array([gain]), np.array([terms]))[0]
        if not log_pvalue + search.log_shares < search.log_level:
            break
        model = replace(curved, kept=straight.kept)
    return model


def _best_logistic_curve(model: NullModel, search: CurveSearch) -> Curve | None:
    """By score tests, which need no new fit."""
    xp, total = model.fit.device.xp, float(model.lengths[0]) ** 2 * model.df / model.count

    def log_tail(squares: Array, df: Array) -> Array:
        return chi2_log_tail(squares * total, xp.maximum(df, 1.0))

    curve: Curve | None = search.best(model.residuals, log_tail)[0][0]
    if curve is None and search.tries_fitted:
        log_odds = model.bernoulli.log_odds[:, None]
        return FITTED if search.needs_fitted(log_odds, model.residuals, log_tail)[0] else None
    return curve


def _logistic(y: Array, covariates: Covariates, used: np.ndarray, response: int) -> NullModel:
    design = covariates.fit(used)
    xp, counts = design.device.xp, design.weights > 0
    y = xp.astype(y == xp.max(xp.where(counts, y, -xp.inf)), xp.float64)
    cases = float(xp.vecdot(y, design.weights))
    start = math.log(max(cases, 0.5) / max(np.count_nonzero(used) - cases, 0.5))
    found = fit_logistic(design.basis[None, ...], y, counts, start, covariates.effect)
    mean, weights = probabilities(found.log_odds[0, :])
    weights = xp.where(counts & (xp.abs(y - mean) > DETERMINED), weights, 0.0)
    fit = LinearFit(covariates.values, weights, covariates.effect)
    left = fit.unit_residuals(((y - mean) / weights)[:, None])
    classes = Bernoulli(y, found.log_odds[0, :], mean, float(found.deviance[0]))
    model = NullModel.of(np.array([response]), covariates, used, design, left)
    return replace(model, fit=fit, classes=classes)


def fit_numbers(
    y: Array,
    covariates: Covariates,
    used: np.ndarray,
    scheduler: Scheduler,
    plain: bool = False,
    responses: np.ndarray | None = None,
) -> Iterator[NullModel]:
    """Least squares for each column of y. Those that need the same curves share a model."""
    if not y.shape[1]:
        return
    xp, responses = scheduler.device.xp, np.arange(y.shape[1]) if responses is None else responses
    fit = covariates.fit(used)
    scheduler = Scheduler(scheduler.device, scheduler.workers, progress=False)
    tiles = scheduler.split(y.shape[1], 8 * len(used), max(TILE_BYTES, 8 * 8 * len(used)))
    found = scheduler.run(lambda tile: fit.unit_residuals(y[:, tile]), tiles)
    left = (xp.concat(field, axis=-1) for field in zip(*found, strict=True))
    model = NullModel.of(responses, covariates, used, fit, left)
    del found
    if plain or model.df < 3:
        yield model
        return

    search = CurveSearch(covariates, used, fit, scheduler)
    spread = spread_search(search)
    by_tile = scheduler.run(lambda at: _check(model.take(at), y[:, at], search, spread.fit), tiles)
    checks = _Checks(*map(np.concatenate, zip(*by_tile, strict=True)))
    needs = by_curve(checks.curve)
    if (settled := needs.get(None)) is not None:
        done = model.take(settled) if len(needs) > 1 else model
        own = _Checks(*(field[settled] for field in checks))
        rows = zip(done.responses.tolist(), own.outlier_row.tolist(), strict=True)
        outliers = {response: row for response, row in rows if row >= 0}
        yield replace(done, noise=_tabulate(done, own, spread, scheduler), outliers=outliers)
    for curve, members in needs.items():
        if curve is None:
            continue
        for some in members[:, None] if curve == FITTED else [members]:
            values = pick(y, ALL, some)
            curved = search.add_curve(curve, model.take(some).fitted(values))
            for one in fit_numbers(values, curved, used, scheduler, False, responses[some]):
                yield replace(one, kept=model.kept)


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
            _add_fitted(curves[:count], model, y, search)

        # The level is shared between a straight and a curved change of spread.
        share = 1 - length * length / _squares_about_mean(model, sizes)
        straight = to_host(share_log_tail(share, rank - 1.0, model.count - 1))
        varies = (np.minimum(straight, curved[count:]) < math.log(LEVEL / 2)) & to_host(length > 0)
    return _Checks(curves[:count], noise.is_not_normal(), varies, noise.outlier_rows())


def _squares_about_mean(model: NullModel, values: Array) -> Array:
    weights = model.fit.weights
    values = model.fit.device.xp.where(weights[:, None] > 0, values, 0.0)
    return weights @ (values - weights @ values / model.count) ** 2


def _add_fitted(curves: np.ndarray, model: NullModel, y: Array, search: CurveSearch) -> None:
    """Where `curves` has None, try a spline of the fitted value, if that is more than noise."""
    explained = _squares_about_mean(model, fitted := model.fitted(y))
    overall = share_log_tail(explained / (explained + 1), model.rank - 1.0, model.count - 1)
    is_open = np.array([curve is None for curve in curves])
    if len(some := np.flatnonzero(is_open & (to_host(overall) < math.log(LEVEL)))):
        own = pick(fitted, ALL, some), pick(model.residuals, ALL, some)
        for at in some[search.needs_fitted(*own, partial(share_log_tail, df_before=model.df))]:
            curves[at] = FITTED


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
