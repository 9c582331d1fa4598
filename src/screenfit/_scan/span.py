"""Explicit residuals on a batch of row sets, for the fits whose sums lose too many digits."""

from typing import NamedTuple

from .._backend import Array, namespace, orthonormalize, special
from .._linear import LENGTH_NOISE, SPREAD_NOISE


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
