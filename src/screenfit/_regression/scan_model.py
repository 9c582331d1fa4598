"""The part of a scan that no feature changes: covariates, and responses with them projected out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._backend.devices import Array, Device, device_of, namespace, to_host
from .._backend.linalg import orthonormalize
from .._backend.ops import special
from .solve import LENGTH_NOISE, SPREAD_NOISE

MODEL_BYTES = 32 << 20  # of the models that share one pass over X


class Residuals(NamedTuple):
    unit: Array  # (batch, count, n), of length 1, or zero where only rounding error was left
    scale: Array  # (batch, count): the true length, or NaN where only rounding error was left


class Span(NamedTuple):
    """A batch of orthonormal bases, each on its own rows and zero on the others."""

    present: Array  # (batch, 1, n), bool
    vectors: Array  # (batch, 1 + q, n); the first is constant, and an aliased one is zero
    blur: Array  # (batch, 1 + q, 1 + q): the rounding error that each covariate lends each vector

    def project_out(self, values: Array) -> Residuals:
        """What is left of `values`, of shape (batch, count, n), outside the span."""
        xp = namespace(values)
        left, units, noise = _centre(values, self.present)
        coordinates = left @ self.vectors.mT
        left -= coordinates @ self.vectors
        left -= (left @ self.vectors.mT) @ self.vectors  # once more, for what rounding left behind
        norm = _norm(left)
        kept = norm > noise + xp.sum(xp.abs(coordinates @ self.blur), axis=-1, keepdims=True)
        left *= xp.where(kept, 1 / norm, 0.0)
        return Residuals(left, xp.where(kept, norm * units, xp.nan)[..., 0])


def span_of(covariates: Array, present: Array) -> Span:
    """The span of a constant and `covariates` (q, n), on each row set in `present` (batch, n)."""
    xp = namespace(covariates)
    present = present[:, None, :]
    constant = xp.astype(present, xp.float64)
    constant /= xp.maximum(_norm(constant), 1.0)
    exact = xp.zeros_like(constant[:, :, :1])
    if covariates.shape[0] == 0:
        return Span(present, constant, exact)
    columns, _, noise = _centre(covariates[None, ...], present)
    columns, noise = xp.concat([constant, columns], axis=1), xp.concat([exact, noise], axis=1)
    vectors, factor, kept = orthonormalize(columns.mT, noise[..., 0])
    return Span(present, vectors.mT, xp.where(kept[:, None, :], factor * noise, 0.0).mT)


def _centre(values: Array, present: Array) -> tuple[Array, Array, Array]:
    """Rows centred and in units of their own, those units, and the rounding error of each row."""
    xp = namespace(values)
    values = xp.where(present, values, 0.0)
    # Scaling by a power of two is exact, and keeps squares of any units in range.
    largest = xp.max(xp.abs(values), axis=-1, keepdims=True)
    units = special("exp2", xp.floor(xp.log2(xp.where(largest > 0, largest, 1.0))))
    values /= units
    weight = xp.astype(present, xp.float64)
    mean = (values @ weight.mT) / xp.maximum(xp.sum(weight, axis=-1, keepdims=True), 1.0)
    size = _norm(values)
    values -= mean * weight
    return values, units, LENGTH_NOISE * size + SPREAD_NOISE * _norm(values)


def _norm(values: Array) -> Array:
    xp = namespace(values)
    return xp.sqrt(xp.sum(values * values, axis=-1, keepdims=True))


@dataclass(frozen=True)
class NullModel:
    """Responses that share their rows and their kind of error, fitted on the covariates alone."""

    responses: np.ndarray  # positions among the columns of y
    cov: str
    rows: np.ndarray  # positions of the rows in use
    used: Array  # (n,), bool
    covariates: Array  # (q, n)
    span: Span  # a batch of one
    weights: Array  # (n, rank + m): the basis, then the unit residuals; zero on unused rows
    scale: Array  # (m,): the lengths of the residuals
    aliased: np.ndarray  # (q,), bool

    @property
    def rank(self) -> int:
        return int(self.weights.shape[1]) - len(self.responses)


def null_models(
    y: Array, covariates: Array, cov: str | None, device: Device
) -> Iterator[list[NullModel]]:
    """Models for all columns of `y`, as many at a time as may be held for one pass over X.

    `y` is (n, m) and stays where it is; `covariates` is (n, q). Both have NaN for missing.
    """
    xp, rows = device.xp, y.shape[0]
    covariates = device.put(covariates, xp.float64).T
    complete = ~xp.any(xp.isnan(covariates), axis=0)
    budget = min(MODEL_BYTES, device.work_bytes() // 6) if device.threaded else 8 * MODEL_BYTES
    step = max(1, budget // (8 * rows))
    held: list[NullModel] = []
    for start in range(0, y.shape[1], step):
        values = device.put(y[:, start : min(start + step, y.shape[1])], xp.float64).T
        for members, used, kind in _alike(values, complete, cov):
            if sum(model.weights.shape[1] + model.rank for model in held) >= step:
                yield held
                held = []
            chosen = xp.take(values, device.put(members), axis=0)
            held.append(_fit(start + members, kind, chosen, covariates, used))
    yield held


def _alike(
    values: Array, complete: Array, cov: str | None
) -> Iterator[tuple[np.ndarray, np.ndarray, str]]:
    """Group the responses (m, n) by the rows that they use and the errors that they get."""
    xp = namespace(values)
    used = complete & ~xp.isnan(values)
    kinds = [cov] * values.shape[0]
    if cov is None:
        low = xp.min(xp.where(used, values, xp.inf), axis=1, keepdims=True)
        high = xp.max(xp.where(used, values, -xp.inf), axis=1, keepdims=True)
        between = to_host(xp.any(used & (values > low) & (values < high), axis=1))
        kinds = ["classical" if many else "guarded" for many in between.tolist()]
    used = to_host(used)
    groups: dict[tuple[bytes, str], list[int]] = {}
    for at, pattern in enumerate(np.packbits(used, axis=1)):
        groups.setdefault((pattern.tobytes(), str(kinds[at])), []).append(at)
    for (_, kind), members in groups.items():
        yield np.array(members), used[members[0]], kind


def _fit(
    responses: np.ndarray, cov: str, values: Array, covariates: Array, on_host: np.ndarray
) -> NullModel:
    device = device_of(values)
    xp = device.xp
    used = device.put(on_host)
    span = span_of(covariates, used[None, :])
    residuals = span.project_out(values[None, ...])
    basis, aliased = span.vectors[0, ...], np.zeros(covariates.shape[0], bool)
    if len(aliased):
        aliased = to_host(xp.all(basis[1:, :] == 0, axis=1))
        basis = xp.take(basis, device.put(np.flatnonzero(np.r_[True, ~aliased])), axis=0)
    weights = device.zeros((len(on_host), basis.shape[0] + len(responses)), xp.float64)
    weights[:, : basis.shape[0]] = basis.T
    weights[:, basis.shape[0] :] = residuals.unit[0, ...].T
    rows, scale = np.flatnonzero(on_host), residuals.scale[0, :]
    return NullModel(responses, cov, rows, used, covariates, span, weights, scale, aliased)
