"""Slices: groups of rows whose y has about the same distribution under the null model.

Plain residuals still depend on the covariates, through ties and unequal spread. Within a slice they
do not. So a screen ranks or shuffles each residual only among the rows of its own slice. Those
ranks are uniform whatever the covariates are, so their bins can be tested like any classes.
"""

import math

import numpy as np

from .._backend import to_host
from .._data import Part, Response, Vector, pair_codes, read_response
from .._linear import Covariates, NullModel

SLICE_ROWS, LEAST_SLICE_ROWS = 40, 8
TIED_SHARE = 0.1  # if one value holds more of y, a slice must be narrow for its ranks to be fair
ROWS_PER_PATTERN = 4
TIE_STREAM = 0x71E5  # keeps the order of ties apart from other uses of the seed


def binned_residuals(model: NullModel, y: np.ndarray, bins: int, seed: int) -> Response:
    """Bins of the residuals' percentiles within slices, for a least-squares model on the host."""
    rng, rows = tie_breaker(seed), np.flatnonzero(model.used)
    slices, residuals = find_slices(model, y, rng), model.residuals[rows, 0]
    if (scales := _scales(model)) is not None:
        residuals = residuals / scales
    if (effect := model.covariates.effect) is not None:
        # A level's own slopes take most of the noise from its outer rows, which would then rank
        # in the middle. So it gets random slopes, of the size that noise alone would give it.
        for unit, _ in effect.terms(model.fit.weights[None, :])[1:]:
            chance = effect.on_rows(rng.normal(0, model.df**-0.5, (1, effect.count)))
            residuals = residuals + (unit * chance)[0, rows]
    # Rows of a slice that have the same y tie, or their order would be that of the fitted values.
    alike = _crossed(slices, y[rows])
    shared = (np.bincount(alike, residuals) / np.bincount(alike))[alike]
    percent = np.full(len(y), np.nan)
    ranks = _ranks(slices, shared, rng) + rng.random(len(rows))
    percent[rows] = 100 * ranks / np.bincount(slices)[slices]
    return read_response(Vector(Part(percent[:, None])), bins, False)


def tie_breaker(seed: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(TIE_STREAM,)))


def find_slices(
    model: NullModel, y: np.ndarray, rng: np.random.Generator, strata: np.ndarray | None = None
) -> np.ndarray:
    """A number for the slice of each row that the model used. No slice spans two `strata`.

    If the covariates take few combinations, each is a slice. Otherwise rows are sorted by their
    spread, if that varies, and then by their fitted value.
    """
    rows, effect = np.flatnonzero(model.used), model.covariates.effect
    if (patterns := _patterns(model.covariates, rows)) is not None:
        return patterns
    slices = np.zeros(len(rows), np.int64) if strata is None else strata[rows]
    if effect is not None and model.covariates.has_small_levels:
        # Such a level's fitted value and spread hold much of its own rows' noise.
        slices = _crossed(slices, to_host(effect.codes)[rows])
    size = SLICE_ROWS
    if np.unique(y[rows], return_counts=True)[1].max() > TIED_SHARE * len(rows):
        size = int(np.clip(math.sqrt(len(rows)), LEAST_SLICE_ROWS, SLICE_ROWS))
    keys = [key for key in (_scales(model), _fitted(model, y)) if key is not None]
    # Each key cuts every group so far into equally many parts.
    parts = np.maximum(np.round((np.bincount(slices) / size) ** (1 / len(keys))), 1)[slices]
    for key in keys:
        place = _ranks(slices, key, rng)
        slices = _crossed(slices, place * parts // np.bincount(slices)[slices])
    return slices


def _fitted(model: NullModel, y: np.ndarray) -> np.ndarray:
    """On the rows in use, numbers in the order of the fitted values."""
    if model.classes is not None:
        return to_host(model.classes.log_odds)[model.used]
    centred = model.fit.device.put(y[:, None] - y[model.used].mean())
    return to_host(model.fitted(centred))[model.used, 0]


def _scales(model: NullModel) -> np.ndarray | None:
    """The spread of each row in use, or None if it is constant."""
    if model.noise is None or not model.noise.scale_of[0]:
        return None
    return to_host(model.noise.scales)[1, model.used]


def _patterns(covariates: Covariates, rows: np.ndarray) -> np.ndarray | None:
    """A number for each row's combination of covariates, unless there are too many of those."""
    columns = [*to_host(covariates.values).T[: len(covariates.names)]]
    if covariates.effect is not None:
        columns.append(to_host(covariates.effect.codes))
    patterns = np.zeros(len(rows), np.int64)
    for column in columns:
        patterns = _crossed(patterns, column[rows])
        if ROWS_PER_PATTERN * (patterns.max() + 1) >= len(rows):
            return None
    return patterns


def _crossed(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Numbers from 0 for the combinations of a group and a value that occur, in sorted order."""
    distinct, own = np.unique(values, return_inverse=True)
    return pair_codes(groups, own, len(distinct))[0]


def _ranks(slices: np.ndarray, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each value's rank from 0 within its slice, with ties broken at random."""
    # Values that differ only by rounding errors must tie.
    values = np.round(values * (math.pi * 1e9 / max(np.abs(values).max(), 1e-300)))
    order, sizes = np.lexsort((rng.random(len(values)), values, slices)), np.bincount(slices)
    ranks = np.empty(len(values), np.int64)
    ranks[order] = np.arange(len(values)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return ranks
