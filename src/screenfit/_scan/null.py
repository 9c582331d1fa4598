"""The part of a scan that no feature changes: covariates, and responses with them projected out.

A round takes the columns' Gram matrix and divides by its Cholesky factor. One round is enough for
well-conditioned columns, and a further one removes the rounding errors of the one before.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._backend import (
    Array,
    Device,
    cast_into,
    in_c_order,
    inverse_cholesky,
    is_kind,
    orthonormalize,
    pick,
    to_host,
    triangularize,
)
from .._blocks import Scheduler, Sum
from .._data import ALL, Key, Matrix
from .._linear import LENGTH_NOISE, SPREAD_NOISE

BAND_BYTES = 1 << 20
NARROW = 24  # fewer columns than this are stored one by one, so that inner loops are long
MAX_ROUNDS = 3
MILD_INFLATION = 100.0  # of a variance: a round that meets no more than this is the last
CHOLESKY_INFLATION = 1e8  # beyond this a Gram matrix cannot tell which columns are aliased
SQUARES_RANGE = 1e-200, 1e200

MODEL_BYTES = 48 << 20  # of the models that share one pass over X
TALL_RESPONSES = 128  # that share a pass, when their weights are too tall to hold
SAMPLE_ROWS = 32
HEAVY_KURTOSIS = 6.0  # twice the normal's
CHANCE = 1e-10  # that normal errors are taken for heavy-tailed ones


class Round(NamedTuple):
    """[basis, y] becomes basis @ mix, with y * factors added to its last columns."""

    mix: Array
    factors: Array


@dataclass(frozen=True)
class BasisRecipe:
    """The columns of one model, which are 0 on the rows that it does not use."""

    covariates: Matrix
    y: Array  # (n, m) on any device
    responses: Key
    used: np.ndarray
    device: Device
    size: int  # 1 + covariates + responses
    units: Array | None = None  # powers of two, if squares would leave the range of floats
    origin: Array | None = None
    rounds: tuple[Round, ...] = ()

    def read(self, rows: slice) -> Array:
        device, width, used = self.device, 1 + self.covariates.shape[1], self.used[rows]
        xp, narrow = device.xp, self.size < NARROW
        shape = (self.size, len(used)) if narrow else (len(used), self.size)
        block = xp.empty(shape, dtype=xp.float64, device=device.handle)
        block = block.T if narrow else block
        block[:, 0] = 1.0
        if width > 1:
            block[:, 1:width] = self.covariates.read(ALL, rows, ALL, device)[0, ...]
        cast_into(block[:, width:], device.put(pick(self.y[rows, :], ALL, self.responses)))
        if self.units is not None:
            block /= self.units
        if self.origin is not None:
            block -= self.origin
        if not used.all():
            block = xp.where(device.put(used)[:, None], block, 0.0)
        for mix, factors in self.rounds:
            y = block[:, mix.shape[0] :]
            y *= factors
            block = block[:, : mix.shape[0]] @ mix
            block[:, mix.shape[1] - y.shape[1] :] += y
        return block

    def bands(self, scheduler: Scheduler) -> list[slice]:
        least = 32 * self.size * (1 + self.covariates.shape[1])  # four times a band's products
        return scheduler.alone().split(len(self.used), 8 * self.size, max(BAND_BYTES, least))


def over_bands(
    work: Callable[[slice], Sequence[Array]],
    bands: Sequence[slice],
    scheduler: Scheduler,
    merge: Callable[[Array, Array], Array] = lambda left, right: left + right,
) -> Sequence[Array]:
    """The arrays that `work` gives for each band of rows, merged in order."""
    if len(bands) == 1:
        return work(bands[0])
    total = Sum(merge)
    scheduler.run(work, bands, lambda _, found: total.add(*found))
    return total.totals


def orthonormal(
    recipe: BasisRecipe, scheduler: Scheduler
) -> tuple[BasisRecipe, np.ndarray, np.ndarray]:
    """The recipe of the weights, the lengths of the residuals, and which covariates are aliased.

    A response of which only rounding error is left has a length of NaN and a residual of 0.
    """
    device, width, bands = recipe.device, 1 + recipe.covariates.shape[1], recipe.bands(scheduler)
    units = np.ones(recipe.size)
    recipe, origin = _centred(recipe, bands[0].stop)
    cross, squares = _measure(recipe, width, bands, scheduler)
    if not (SQUARES_RANGE[0] < squares.min() and squares.max() < SQUARES_RANGE[1]):
        recipe = replace(recipe, origin=None)
        units = _units(recipe, bands, scheduler)
        recipe, origin = _centred(replace(recipe, units=device.put(units)), bands[0].stop)
        cross, squares = _measure(recipe, width, bands, scheduler)
    spread = np.sqrt(squares)
    noise = LENGTH_NOISE * np.hypot(spread, origin * spread[0]) + SPREAD_NOISE * spread
    noise[0] = 0.0

    factor, inflation = _whiten(cross[:, :width])
    kept = np.ones(width, bool)
    if not (inflation < CHOLESKY_INFLATION and (noise[:width] @ np.abs(factor)).max() < 0.5):
        _, (factor,), (kept,) = orthonormalize(
            _triangle(recipe, width, bands, scheduler), noise[None, :width]
        )
        factor, inflation = factor[:, kept], np.inf

    for number in range(MAX_ROUNDS):
        coordinates = factor.T @ cross[:, width:]
        coef, rss = factor @ coordinates, squares[width:] - (coordinates * coordinates).sum(axis=0)
        if number == 0:
            floor, y_units = noise[width:] + noise[:width] @ np.abs(coef), units[width:]
        mild = inflation < MILD_INFLATION and (squares[width:] <= MILD_INFLATION * rss).all()
        last = mild or number == MAX_ROUNDS - 1
        length = np.sqrt(np.maximum(rss, 0.0))
        factors = np.where(length > floor, 1 / length, 0.0) if last else np.ones(len(rss))
        step = Round(device.put(np.concatenate([factor, coef * -factors], 1)), device.put(factors))
        recipe = replace(recipe, rounds=(*recipe.rounds, step))
        if last:
            break
        width = factor.shape[1]
        cross, squares = _measure(recipe, width, bands, scheduler)
        factor, inflation = _whiten(cross[:, :width])
    return recipe, np.where(length > floor, length * y_units, np.nan), ~kept[1:]


def _centred(recipe: BasisRecipe, height: int) -> tuple[BasisRecipe, np.ndarray]:
    """About the means of the first rows in use, which keeps offsets from swamping the spread."""
    first = int(recipe.used.argmax())
    block = recipe.read(slice(first, min(first + height, len(recipe.used))))
    origin = block[:, 0] @ block
    origin = origin / origin[0]
    origin[0] = 0.0
    return replace(recipe, origin=origin), to_host(origin)


def _measure(
    recipe: BasisRecipe, width: int, bands: list[slice], scheduler: Scheduler
) -> tuple[np.ndarray, np.ndarray]:
    """The products of the first `width` columns with all, and the squared length of each."""

    def work(rows: slice) -> tuple[Array, Array]:
        block = recipe.read(rows)
        if block.shape[1] <= 2 * width:  # a symmetric product takes half the work
            gram = block.T @ block
            return gram[:width, :], recipe.device.xp.linalg.diagonal(gram)
        cross, ones = block[:, :width].T @ block, recipe.device.xp.ones_like(block[:, 0])
        block *= block
        return cross, ones @ block

    cross, squares = over_bands(work, bands, scheduler)
    return to_host(cross), to_host(squares)


def _units(recipe: BasisRecipe, bands: list[slice], scheduler: Scheduler) -> np.ndarray:
    xp = recipe.device.xp
    (largest,) = over_bands(
        lambda rows: [xp.max(xp.abs(recipe.read(rows)), axis=0)], bands, scheduler, xp.maximum
    )
    return np.ldexp(1.0, np.frexp(to_host(largest))[1] - 1)


def _whiten(gram: np.ndarray) -> tuple[np.ndarray, float]:
    """T with T' gram T = I, and the largest variance inflation factor."""
    if len(gram) == 1:
        return gram**-0.5, 1.0
    factor = inverse_cholesky(gram[None], np.ones((1, len(gram)), bool))[0]
    return factor, float(((factor * factor).sum(axis=1) * gram.diagonal()).max())


def _triangle(
    recipe: BasisRecipe, width: int, bands: list[slice], scheduler: Scheduler
) -> np.ndarray:
    """R of the first `width` columns, as a stack of one."""

    def upper(*blocks: Array) -> Any:
        stack = recipe.device.xp.concat(blocks)[None, :, :width]
        return triangularize(stack, stack[:, :, :0])[0][0, ...]

    (triangle,) = over_bands(lambda rows: [upper(recipe.read(rows))], bands, scheduler, upper)
    return to_host(triangle)[None]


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
    recipe: BasisRecipe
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
    recipe = BasisRecipe(
        covariates, y, chosen, used, device, 1 + covariates.shape[1] + len(members)
    )
    scale, aliased = np.full(len(responses), np.nan), np.ones(recipe.covariates.shape[1], bool)
    held = None
    if count:
        recipe, scale, aliased = orthonormal(recipe, scheduler)
        held = _whole(recipe, scheduler) if hold else None
    return NullModel(
        responses, cov, count, device.put(used), device.put(scale), aliased, recipe, held
    )


def _whole(recipe: BasisRecipe, scheduler: Scheduler) -> Array:
    bands, device = recipe.bands(scheduler), recipe.device
    if len(bands) == 1:
        return in_c_order(recipe.read(bands[0]))
    shape = (len(recipe.used), recipe.rounds[-1].mix.shape[1])
    whole = device.xp.empty(shape, dtype=device.xp.float64, device=device.handle)

    def write(rows: slice) -> None:
        whole[rows, :] = recipe.read(rows)

    scheduler.run(write, bands)
    return whole
