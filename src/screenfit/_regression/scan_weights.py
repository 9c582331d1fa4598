"""Turns [1, covariates, y] into an orthonormal basis and unit residuals, a band of rows at a time.

A round takes the columns' Gram matrix and divides by its Cholesky factor. One round is enough for
well-conditioned columns, and a further one removes the rounding errors of the one before.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .._backend.devices import Array, Device, to_host
from .._backend.linalg import inverse_cholesky, orthonormalize, triangularize
from .._backend.ops import cast_into, pick
from .._backend.schedule import Scheduler
from .._input.stacks import ALL, Key, Matrix
from .ill_conditioned import LENGTH_NOISE, SPREAD_NOISE

BAND_BYTES = 1 << 20
NARROW = 24  # fewer columns than this are stored one by one, so that inner loops are long
MAX_ROUNDS = 3
MILD_INFLATION = 100.0  # of a variance: a round that meets no more than this is the last
CHOLESKY_INFLATION = 1e8  # beyond this a Gram matrix cannot tell which columns are aliased
SQUARES_RANGE = 1e-200, 1e200


class Round(NamedTuple):
    """[basis, y] becomes basis @ mix, with y * factors added to its last columns."""

    mix: Array
    factors: Array


@dataclass(frozen=True)
class Recipe:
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
    total: list[Array] = []

    def collect(_: slice, found: Sequence[Array]) -> None:
        total[:] = map(merge, total, found) if total else found

    scheduler.run(lambda rows, _: work(rows), bands, id, collect)
    return total


def orthonormal(recipe: Recipe, scheduler: Scheduler) -> tuple[Recipe, np.ndarray, np.ndarray]:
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


def _centred(recipe: Recipe, height: int) -> tuple[Recipe, np.ndarray]:
    """About the means of the first rows in use, which keeps offsets from swamping the spread."""
    first = int(recipe.used.argmax())
    block = recipe.read(slice(first, min(first + height, len(recipe.used))))
    origin = block[:, 0] @ block
    origin = origin / origin[0]
    origin[0] = 0.0
    return replace(recipe, origin=origin), to_host(origin)


def _measure(
    recipe: Recipe, width: int, bands: list[slice], scheduler: Scheduler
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


def _units(recipe: Recipe, bands: list[slice], scheduler: Scheduler) -> np.ndarray:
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


def _triangle(recipe: Recipe, width: int, bands: list[slice], scheduler: Scheduler) -> np.ndarray:
    """R of the first `width` columns, as a stack of one."""

    def upper(*blocks: Array) -> Any:
        stack = recipe.device.xp.concat(blocks)[None, :, :width]
        return triangularize(stack, stack[:, :, :0])[0][0, ...]

    (triangle,) = over_bands(lambda rows: [upper(recipe.read(rows))], bands, scheduler, upper)
    return to_host(triangle)[None]
