"""The part of a scan that no feature changes: covariates, and responses with them projected out."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._backend.devices import Array, to_host
from .._backend.ops import in_c_order, is_kind
from .._backend.schedule import Scheduler
from .._input.stacks import ALL, Key, Matrix
from .scan_weights import BAND_BYTES, Recipe, orthonormal, over_bands

MODEL_BYTES = 48 << 20  # of the models that share one pass over X
TALL_RESPONSES = 128  # that share a pass, when their weights are too tall to hold
SAMPLE_ROWS = 32
HEAVY_KURTOSIS = 6.0  # twice the normal's
CHANCE = 1e-10  # that normal errors are taken for heavy-tailed ones


class Band(NamedTuple):
    """Some rows of a model."""

    used: Array  # (rows,), bool
    weights: Array  # (rows, rank + m): the basis, then the unit residuals; zero on unused rows


@dataclass(frozen=True)
class NullModel:
    """Responses that share their rows and their kind of error, fitted on the covariates alone."""

    responses: np.ndarray  # positions among the columns of y
    cov: str
    count: int  # of the rows in use
    used: Array  # (n,), bool
    scale: Array  # (m,): the lengths of the residuals, or NaN where nothing is left
    aliased: np.ndarray  # (q,), bool
    recipe: Recipe
    held: Array | None  # the weights, unless they are so large that each pass makes them afresh
    memo: dict[str, Any] = field(default_factory=dict)  # what one block made for all to use

    @property
    def rank(self) -> int:
        return 1 + len(self.aliased) - int(np.count_nonzero(self.aliased))

    @property
    def size(self) -> int:
        return self.rank + len(self.responses)

    def band(self, rows: slice) -> Band:
        weights = self.recipe.read(rows) if self.held is None else self.held[rows, :]
        return Band(self.used[rows], weights)

    def residuals(self, responses: Array) -> Array:
        """The unit residuals of some of its responses, on all rows."""
        device = self.recipe.device
        bands = [ALL] if self.held is not None else self.recipe.bands(Scheduler(device, 1))
        at = responses + self.rank
        return device.xp.concat(
            [device.xp.take(self.band(one).weights, at, axis=1) for one in bands]
        )


def null_models(
    y: Array, covariates: Matrix, cov: str | None, scheduler: Scheduler
) -> Iterator[list[NullModel]]:
    """Models for all columns of `y`, as many at a time as may be held for one pass over X.

    `y` is (n, m) and stays where it is; `covariates` is (n, q). Both have NaN for missing.
    """
    device, (rows, count) = scheduler.device, y.shape
    complete = _complete_rows(covariates, scheduler)
    budget = min(MODEL_BYTES, device.work_bytes() // 4) if device.threaded else 6 * MODEL_BYTES
    step = max(budget // (12 * rows), min(budget // (2 * rows), TALL_RESPONSES), 1)
    models: list[NullModel] = []
    taken = 0
    for start in range(0, count, step):
        values = y[:, start : min(start + step, count)]
        for members, used, kind in _alike(values, complete, cov, scheduler):
            size = 1 + covariates.shape[1] + len(members)
            hold = 8 * rows * size <= budget
            needed = rows * (2 + 8 * size * hold)
            if models and (taken + needed > budget or not hold):
                yield models
                models, taken = [], 0
            fit = partial(_fit, covariates, values, start, used, hold, scheduler)
            models.append(fit(members, kind))
            by_default = cov is None and kind == "classical"
            if by_default and (heavy := _heavy_tailed(models[-1], scheduler)).any():
                models.pop()
                groups = ((members[~heavy], kind), (members[heavy], "guarded"))
                models.extend(fit(*group) for group in groups if len(group[0]))
            taken += needed if hold else budget
    yield models


def _complete_rows(covariates: Matrix, scheduler: Scheduler) -> np.ndarray:
    device, (rows, width) = scheduler.device, covariates.shape
    complete = np.ones(rows, bool)
    for band in scheduler.split(rows, 8 * width, BAND_BYTES) if width else ():
        if device.xp.any(missing := device.xp.isnan(covariates.read(ALL, band, ALL, device))):
            complete[band] = ~to_host(device.xp.any(missing, axis=(0, 2)))
    return complete


def _alike(
    y: Array, complete: np.ndarray, cov: str | None, scheduler: Scheduler
) -> Iterator[tuple[np.ndarray, np.ndarray, str]]:
    """Group the responses by the rows that they use and the errors that they get."""
    device, (rows, count) = scheduler.device, y.shape
    bands = scheduler.split(rows, 8 * count, 4 * BAND_BYTES)
    missing = None
    for band in bands if is_kind(y, "real floating") else ():
        if device.xp.any(gaps := device.xp.isnan(device.put(y[band, :]))):
            missing = np.zeros((count, rows), bool) if missing is None else missing
            missing[:, band] = to_host(gaps).T
    guarded = np.zeros(count, bool)
    if cov is None:  # the first rows clear most responses
        guarded = _two_valued(y, complete, [slice(0, min(SAMPLE_ROWS, rows))], scheduler)
        if rows > SAMPLE_ROWS and guarded.any():
            guarded = _two_valued(y, complete, bands, scheduler)
    kinds = (cov or "classical", "guarded")
    if missing is None:
        for kind, members in zip(kinds, (~guarded, guarded), strict=True):
            if members.any():
                yield np.flatnonzero(members), complete, kind
        return
    groups: dict[tuple[bytes, str], list[int]] = {}
    missing &= complete
    for at, pattern in enumerate(np.packbits(missing, axis=1)):
        groups.setdefault((pattern.tobytes(), kinds[int(guarded[at])]), []).append(at)
    for (_, kind), group in groups.items():
        yield np.array(group), complete & ~missing[group[0]], kind


def _two_valued(
    y: Array, complete: np.ndarray, bands: list[slice], scheduler: Scheduler
) -> np.ndarray:
    """Whether each response has at most two values on the complete rows of some bands."""
    device = scheduler.device
    xp = device.xp
    if is_kind(y, "bool"):
        return np.ones(y.shape[1], bool)

    def read(rows: slice) -> Array:
        values = device.put(y[rows, :], xp.float64)
        whole = complete[rows].all()
        return values if whole else xp.where(device.put(complete[rows])[:, None], values, xp.nan)

    def extremes(rows: slice) -> list[Array]:
        values = read(rows)
        known = values == values
        return [xp.max(xp.where(known, one, -xp.inf), axis=0) for one in (-values, values)]

    def between(rows: slice) -> list[Array]:
        values = read(rows)
        return [xp.any((values > -below) & (values < high), axis=0)]

    below, high = over_bands(extremes, bands, scheduler, xp.maximum)
    return ~to_host(over_bands(between, bands, scheduler, xp.logical_or)[0])


def _heavy_tailed(model: NullModel, scheduler: Scheduler) -> np.ndarray:
    """Which responses have residuals so far from normal that a few rows could make a false hit."""
    df = model.count - model.rank
    if df < 3:
        return np.zeros(len(model.responses), bool)

    def fourth_powers(rows: slice) -> list[Array]:
        residuals = model.band(rows).weights[:, model.rank :]
        squares = residuals * residuals
        return [scheduler.device.xp.sum(squares * squares, axis=0)]

    # On few rows one normal residual can make the kurtosis: this share of the RSS is its most.
    share = 1 - (CHANCE / model.count) ** (2 / (df - 1))
    (found,) = over_bands(fourth_powers, model.recipe.bands(scheduler), scheduler)
    return to_host(found) > max(HEAVY_KURTOSIS / df, share**2 + 3 / df)


def _fit(
    covariates: Matrix,
    y: Array,
    first: int,
    used: np.ndarray,
    hold: bool,
    scheduler: Scheduler,
    members: np.ndarray,
    cov: str,
) -> NullModel:
    """The model of some columns of `y`, which itself starts at response number `first`."""
    device, count, responses = scheduler.device, int(np.count_nonzero(used)), first + members
    chosen: Key = ALL if len(members) == y.shape[1] else members
    recipe = Recipe(covariates, y, chosen, used, device, 1 + covariates.shape[1] + len(members))
    scale, aliased = np.full(len(responses), np.nan), np.ones(recipe.covariates.shape[1], bool)
    held = None
    if count:
        recipe, scale, aliased = orthonormal(recipe, scheduler)
        held = _whole(recipe, scheduler) if hold else None
    return NullModel(
        responses, cov, count, device.put(used), device.put(scale), aliased, recipe, held
    )


def _whole(recipe: Recipe, scheduler: Scheduler) -> Array:
    bands, device = recipe.bands(scheduler), recipe.device
    if len(bands) == 1:
        return in_c_order(recipe.read(bands[0]))
    shape = (len(recipe.used), recipe.rounds[-1].mix.shape[1])
    whole = device.xp.empty(shape, dtype=device.xp.float64, device=device.handle)

    def write(rows: slice, _: object) -> None:
        whole[rows, :] = recipe.read(rows)

    scheduler.run(write, bands, id)
    return whole
