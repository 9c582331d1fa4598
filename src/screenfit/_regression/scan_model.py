"""The part of a scan that no feature changes: covariates, and responses with them projected out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._backend.devices import Array, Device, device_of, namespace, to_host

ROUNDING, CENTRED_ROUNDING = 1e-14, 1e-11
MODEL_BYTES = 32 << 20  # of the models that share one pass over X


class Span(NamedTuple):
    """A batch of orthonormal bases, each on its own rows and zero on the others."""

    present: Array  # (batch, 1, n), bool
    vectors: Array  # (batch, k, n); the first is constant, and an aliased one is zero
    blur: Array  # (batch, k, k): the rounding error that each covariate lends to each vector

    def project_out(self, values: Array) -> "Residuals":
        """What is left of `values`, of shape (batch, count, n), outside the span."""
        xp = namespace(values)
        values = xp.where(self.present, values, 0.0)
        # Scaling by a power of two is exact, and keeps squares of any units in range.
        largest = xp.max(xp.abs(values), axis=-1, keepdims=True)
        units = 2.0 ** xp.floor(xp.log2(xp.where(largest > 0, largest, 1.0)))
        values = values / units
        count = xp.sum(xp.astype(self.present, xp.float64), axis=-1, keepdims=True)
        left = xp.where(self.present, values - xp.sum(values, axis=-1, keepdims=True) / count, 0.0)
        own = ROUNDING * _norm(values) + CENTRED_ROUNDING * _norm(left)
        coordinates = left @ self.vectors.mT
        left = left - coordinates @ self.vectors
        left -= (left @ self.vectors.mT) @ self.vectors  # once more, for what rounding left behind
        lent = coordinates @ self.blur
        norm = _norm(left)
        kept = norm > own + xp.sum(xp.abs(lent), axis=-1, keepdims=True)
        shrink = xp.where(kept, 1 / norm, 0.0)
        scale = xp.where(kept, norm * units, xp.nan)[..., 0]
        return Residuals(left * shrink, scale, own * shrink, lent * shrink)


class Residuals(NamedTuple):
    unit: Array  # (batch, count, n), of length 1, or zero where only rounding error was left
    scale: Array  # (batch, count): the true length, or NaN where only rounding error was left
    own_error: Array
    lent_error: Array


def span_of(covariates: Array, present: Array) -> Span:
    """The span of a constant and `covariates` (q, n), on each row set in `present` (batch, n)."""
    device = device_of(covariates)
    xp = device.xp
    (batch, rows), size = present.shape, covariates.shape[0] + 1
    present = present[:, None, :]
    vectors = device.zeros((batch, size, rows), xp.float64)
    blur = device.zeros((batch, size, size), xp.float64)
    ones = xp.astype(present, xp.float64)
    vectors[:, :1, :] = ones / xp.maximum(_norm(ones), 1.0)
    for at in range(1, size):
        earlier = Span(present, vectors[:, :at, :], blur[:, :at, :at])
        new = earlier.project_out(covariates[None, at - 1 : at, :])
        vectors[:, at : at + 1, :] = new.unit
        blur[:, at : at + 1, :at] = -new.lent_error
        blur[:, at : at + 1, at : at + 1] = new.own_error
    return Span(present, vectors, blur)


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
