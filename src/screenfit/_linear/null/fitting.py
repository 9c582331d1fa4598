"""Fits the null model of each response: its mean given the covariates, and its noise.

Two classes get a logistic regression, and numbers get least squares. Either gains a natural spline
of a covariate, or of the fitted value, wherever that clearly improves the fit.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..._backend import (
    CPU,
    Array,
    Device,
    any_true,
    chi2_log_tail,
    device_of,
    pick,
    put_columns,
    to_host,
)
from ..._blocks import Scheduler
from ..._data import ALL
from ..._stats import NoiseTables
from ..linear_fit import LinearFit
from ..logistic import fit_logistic, probabilities
from .covariates import FITTED, Covariates
from .curves import LEVEL, CurveSearch, share_log_tail
from .model import Bernoulli, NullModel
from .noise import Noise, Standardised, fit_scales

DETERMINED = 1e-9  # a row whose class has all but this much of the probability says nothing more

MODEL_BYTES = 96 << 20  # of the models that share one pass over X
LEAST_RESPONSES = 32  # that share a pass, however tall they are
TILE_BYTES = 1 << 20
HOST_CELLS = 1 << 16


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
            fitted = (
                fit_numbers(own, covariates, used, scheduler, plain, start + numbers),
                (
                    fit_classes(values[:, at], covariates, used, scheduler, response=start + at)
                    for at in members[is_logistic].tolist()
                ),
            )
            for model in (model for some in fitted for model in some):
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
    xp, model = scheduler.device.xp, _logistic(y, covariates, used, response)
    while covariates.names and not (plain or math.isnan(length := float(model.lengths[0]))):
        assert model.classes is not None
        search = CurveSearch(model.covariates, model.fit, scheduler)
        found, fitted = [search.explained(model.residuals)], model.classes.log_odds[:, None]
        if search.tries_fitted:
            found.append(search.explained_by_fitted(fitted, model.residuals))
        squares, df = (xp.concat(field) for field in zip(*found, strict=True))
        if not squares.shape[0]:
            break
        shrinkage, df = model.df / model.count, xp.maximum(df, 1.0)
        (curve,) = search.best(chi2_log_tail(squares * (length**2 * shrinkage), df))
        if np.isnan(curve):
            break
        # With few cases the score test is too eager, so the likelihood ratio has the last word.
        curved = _logistic(y, search.with_curve(int(curve), fitted), used, response)
        assert curved.classes is not None
        gain = np.array([shrinkage * (model.classes.deviance - curved.classes.deviance)])
        terms = np.array([max(curved.rank - model.rank, 1.0)])
        if not chi2_log_tail(gain, terms)[0] < search.log_level:
            break
        model = curved
    return model


def _logistic(y: Array, covariates: Covariates, used: np.ndarray, response: int) -> NullModel:
    design = _unweighted_fit(covariates, used)
    xp, counts = design.device.xp, design.weights > 0
    y = xp.astype(y == xp.max(xp.where(counts, y, -xp.inf)), xp.float64)
    cases = float(xp.vecdot(y, design.weights))
    start = math.log(max(cases, 0.5) / max(np.count_nonzero(used) - cases, 0.5))
    found = fit_logistic(design.basis[None, ...], y, counts, start, covariates.effect)
    mean, weights = probabilities(found.log_odds[0, :])
    weights = xp.where(counts & (xp.abs(y - mean) > DETERMINED), weights, 0.0)
    fit = LinearFit(covariates.values, weights, covariates.effect)
    residuals, lengths = fit.unit_residuals(((y - mean) / weights)[:, None])
    classes = Bernoulli(y, found.log_odds[0, :], mean, float(found.deviance[0]))
    model = _model(np.array([response]), covariates, used, design, residuals, lengths)
    return replace(model, fit=fit, classes=classes)


def _unweighted_fit(covariates: Covariates, used: np.ndarray) -> LinearFit:
    weights = device_of(covariates.values).put(used.astype(float))
    return LinearFit(covariates.values, weights, covariates.effect)


def _model(
    responses: np.ndarray,
    covariates: Covariates,
    used: np.ndarray,
    fit: LinearFit,
    residuals: Array,
    lengths: Array,
) -> NullModel:
    xp, kept = fit.device.xp, to_host(fit.kept)[1 : 1 + len(covariates.names)]
    lengths = xp.where(lengths > 0, lengths, xp.nan)
    return NullModel(responses, covariates, used, fit, int(fit.rank), kept, residuals, lengths)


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
    fit = _unweighted_fit(covariates, used)
    scheduler = Scheduler(scheduler.device, scheduler.workers, progress=False)
    tiles = scheduler.split(y.shape[1], 8 * len(used), max(TILE_BYTES, 8 * 8 * len(used)))
    found = scheduler.run(lambda tile: fit.unit_residuals(y[:, tile]), tiles)
    residuals, lengths = (xp.concat(field, axis=-1) for field in zip(*found, strict=True))
    model = _model(responses, covariates, used, fit, residuals, lengths)
    del found
    if plain or model.df < 3:
        yield model
        return

    checker = _Checker(model, CurveSearch(covariates, fit, scheduler))
    checks = scheduler.run(lambda tile: checker.check(y[:, tile], tile), tiles)
    checked = _Checked(*map(np.concatenate, zip(*checks, strict=True)))
    if len(settled := np.flatnonzero(np.isnan(checked.curve))):
        yield checker.with_noise(checked, settled, scheduler)
    for curve in np.unique(checked.curve[~np.isnan(checked.curve)]).astype(int).tolist():
        members = np.flatnonzero(checked.curve == curve)
        for some in members[:, None] if curve == FITTED else [members]:
            own = pick(y, ALL, some)
            fitted = own / pick(lengths, some) - pick(residuals, ALL, some)
            curved = checker.search.with_curve(curve, fitted)
            yield from fit_numbers(own, curved, used, scheduler, False, responses[some])


class _Checked(NamedTuple):
    """What the residuals of a least-squares fit show, for each response."""

    curve: np.ndarray  # the spline that its mean needs most, or NaN
    not_normal: np.ndarray
    spread_varies: np.ndarray
    spread_curves: np.ndarray  # (responses, candidates): the splines that its spread needs
    outlier: np.ndarray


class _Checker:
    """Tests a least-squares model for curves, and for noise that is not normal or not constant."""

    def __init__(self, model: NullModel, search: CurveSearch) -> None:
        self.model, self.search, self.xp = model, search, model.fit.device.xp

    @cached_property
    def spread_covariates(self) -> Covariates:
        covariates = self.model.covariates
        return replace(covariates, effect=None) if covariates.has_small_levels else covariates

    @cached_property
    def spread_fit(self) -> LinearFit:
        if self.spread_covariates is self.model.covariates:
            return self.model.fit
        return _unweighted_fit(self.spread_covariates, self.model.used)

    def check(self, y: Array, tile: slice) -> _Checked:
        model, search, xp, count = self.model, self.search, self.xp, y.shape[1]
        residuals = model.residuals[:, tile]
        noise = Standardised.of(residuals, model.fit)
        curve, varies = np.full(count, np.nan), np.zeros(count, bool)
        spread_curves = np.zeros((count, len(search.candidates)), bool)
        if model.rank > 1:
            sizes, rank = noise.sizes(), int(self.spread_fit.rank)
            left, length = self.spread_fit.unit_residuals(sizes)
            squares, df = search.explained(xp.concat([residuals, left], axis=1))
            of_mean = share_log_tail(squares[:, :count], df, model.df)
            curve = search.best(xp.concat([of_mean, self._of_fitted(y, tile)]))

            # The level is shared between a straight and a curved change of spread.
            of_spread = share_log_tail(squares[:, count:], df, model.count - rank)
            spread_curves = search.log_level - math.log(2) > to_host(of_spread).T
            share = 1 - length * length / self._squares_about_mean(sizes)
            straight = to_host(share_log_tail(share, rank - 1.0, model.count - 1))
            varies = (straight < math.log(LEVEL / 2)) | spread_curves.any(axis=1)
            varies &= to_host(length > 0)
        return _Checked(curve, noise.is_not_normal(), varies, spread_curves, noise.outlier_rows())

    def _squares_about_mean(self, values: Array) -> Array:
        weights = self.model.fit.weights
        values = self.xp.where(weights[:, None] > 0, values, 0.0)
        return weights @ (values - weights @ values / self.model.count) ** 2

    def _of_fitted(self, y: Array, tile: slice) -> Array:
        """The log p-values (1, m) of a spline of the fitted value, if that is more than noise."""
        model, xp = self.model, self.xp
        log_pvalue = xp.zeros_like(y[:1, :])
        if not self.search.tries_fitted:
            return log_pvalue
        fitted = y / model.lengths[tile] - model.residuals[:, tile]
        explained = self._squares_about_mean(fitted)
        overall = share_log_tail(explained / (explained + 1), model.rank - 1.0, model.count - 1)
        if not len(some := np.flatnonzero(to_host(overall) < math.log(LEVEL))):
            return log_pvalue
        own = (pick(one, ALL, some) for one in (fitted, model.residuals[:, tile]))
        found = share_log_tail(*self.search.explained_by_fitted(*own), model.df)
        return put_columns(log_pvalue, some, found)

    def with_noise(self, checked: _Checked, settled: np.ndarray, scheduler: Scheduler) -> NullModel:
        """The model of the responses that need no further curve."""
        model, xp = self.model, self.xp
        checked = _Checked(*(field[settled] for field in checked))
        if len(settled) < len(model.responses):
            residuals, lengths = pick(model.residuals, ALL, settled), pick(model.lengths, settled)
            responses = model.responses[settled]
            model = replace(model, responses=responses, residuals=residuals, lengths=lengths)
        pairs = zip(model.responses.tolist(), checked.outlier.tolist(), strict=True)
        model = replace(model, outliers={response: row for response, row in pairs if row >= 0})

        alike: dict[tuple[int, ...] | None, list[int]] = defaultdict(list)
        for at in np.flatnonzero(checked.not_normal | checked.spread_varies).tolist():
            curves = tuple(self.search.candidates[checked.spread_curves[at]].tolist())
            alike[curves if checked.spread_varies[at] else None].append(at)
        tasks = [
            (curves, np.array(members[tile]))
            for curves, members in alike.items()
            for tile in scheduler.split(len(members), 8 * model.count + (1 << 17), 4 * TILE_BYTES)
        ]
        if not tasks:
            return model

        def tabulate(task: tuple[tuple[int, ...] | None, np.ndarray]) -> tuple[Array, ...]:
            noise = Standardised.of(pick(model.residuals, ALL, task[1]), model.fit)
            scales = noise.values[:, :0]
            if task[0] is not None:
                scales = fit_scales(noise, self._spread_design(task[0]))
                noise = noise.divided_by(scales)
                scales *= noise.spread * math.sqrt(model.df)
            return scales.T, *NoiseTables.of(noise.values.T, noise.size)

        scales, *tables = map(xp.concat, zip(*scheduler.run(tabulate, tasks), strict=True))
        order = np.concatenate([members for _, members in tasks])
        table_of, scale_of = np.full(len(settled), -1), np.zeros(len(settled), np.int64)
        table_of[order] = np.arange(len(order))
        scale_of[order[checked.spread_varies[order]]] = 1 + np.arange(scales.shape[0])
        scales = xp.concat([xp.ones_like(model.fit.weights)[None, :], scales])
        return replace(model, noise=Noise(table_of, scale_of, NoiseTables(*tables), scales))

    def _spread_design(self, curves: tuple[int, ...]) -> LinearFit:
        if not curves:
            return self.spread_fit
        covariates = self.spread_covariates
        for curve in curves:
            covariates = covariates.with_curve(
                curve, self.search.terms(np.array([curve]))[0, ...].T
            )
        return _unweighted_fit(covariates, self.model.used)
