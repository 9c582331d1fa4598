"""Least squares on a design that is held in memory, for any number of later responses.

Each column is taken about its mean, so that an offset costs no digits. The design is
made orthonormal by Cholesky's method, twice if need be, and by Householder's where it is nearly
dependent. These are the steps, and the rule for aliasing, that `solve.py` uses on blocks of rows.
"""

from functools import cached_property
from typing import NamedTuple

from .._backend import (
    Array,
    all_true,
    any_true,
    column_squares,
    device_of,
    diagonal,
    inverse_cholesky,
    namespace,
    orthonormalize,
    row_dots,
    special,
    triangularize,
    whiten,
)
from .fixed_effect import FixedEffect
from .solve import LENGTH_NOISE, SPREAD_NOISE

MILD_INFLATION = 1e3  # of variances, up to which one projection leaves no error that matters
CHOLESKY_INFLATION = 1e8  # beyond this the normal equations cannot tell which columns are aliased
LEAST_SQUARES, MOST_SQUARES = 1e-200, 1e200  # outside these, a column gets units of its own


class _Centred(NamedTuple):
    """Columns less their origin and any fixed effect, times the roots of the weights."""

    values: Array  # (stack, rows, columns)
    units: Array  # powers of two (stack, columns), by which the values were divided
    squares: Array  # of the values, before the fixed effect was swept out
    noise: Array  # the length that rounding alone could leave of each column


class LinearFit:
    """An intercept and the columns of x, made orthonormal once, on the device that holds x.

    x is float64 and shaped (rows, p), where p may be 0. `weights` are precision weights (rows,),
    or a stack (fits, rows) of them, and then every array here has a leading axis of fits. A row of
    weight 0 counts for nothing, whatever it holds. A fixed `effect` takes the intercept's place.
    Use this inside `device.activate()`, where undefined values raise no warnings.

    Attributes
    ----------
    basis
        Orthonormal columns (rows, 1 + p) that span the rows of [1, x] times the roots of their
        weights. Column j is what the earlier ones and the fixed effect leave of term j, and is 0
        if that term is aliased.
    kept
        Whether each of the 1 + p terms is in the basis.
    rank
        The number of those terms, with those of the fixed effect.
    """

    def __init__(
        self, x: Array, weights: Array | None = None, effect: FixedEffect | None = None
    ) -> None:
        self.device = device = device_of(x)
        xp = device.xp
        self.weights = device.full(x.shape[0], 1.0) if weights is None else weights
        self.effect, self._is_stack = effect, self.weights.ndim > 1
        self._weights = self.weights if self._is_stack else self.weights[None, :]
        self._is_weighted = weights is not None and any_true(weights != 1)

        columns = self._centred(x)
        constant = xp.sqrt(self._weights)[:, :, None] * float(effect is None)
        design = xp.concat([constant, columns.values], axis=2)
        self._noise = xp.concat([xp.zeros_like(constant[:, 0, :]), columns.noise], axis=1)
        del columns
        gram = design.mT @ design
        kept = diagonal(gram) > self._noise**2
        factor, inflation = whiten(gram, kept)
        rounding = self._noise[:, None, :] @ xp.abs(factor)
        if not (all_true(inflation < CHOLESKY_INFLATION) and all_true(rounding < 0.5)):
            upper = triangularize(design, design[:, :, :0])[0]
            _, factor, kept = orthonormalize(upper, self._noise)
            factor = xp.where(kept[:, None, :], factor, 0.0)
        basis = design @ factor
        if not all_true(inflation < MILD_INFLATION):
            # The first basis is nearly orthonormal, so its own normal equations lose nothing.
            del design
            mend = inverse_cholesky(basis.mT @ basis, kept)
            basis, factor = basis @ mend, factor @ mend
        self._basis, self._factor = basis, factor
        rank = xp.count_nonzero(kept, axis=1)
        if effect is not None:
            rank += effect.rank(self._weights)
        self.basis, self.kept, self.rank = map(self._shaped, (basis, kept, rank))

    @cached_property
    def leverage(self) -> Array:
        """The diagonal of the hat matrix (rows,)."""
        leverage = row_dots(self._basis, self._basis)
        if self.effect is not None:
            leverage += self.effect.leverage(self._weights)
        return self._shaped(leverage)

    def unit_residuals(self, values: Array) -> tuple[Array, Array]:
        """The weighted residuals of the columns of `values` (rows, m) at length 1, and the lengths.

        A column that the design determines, by the rule for aliasing, is 0 and has length 0.
        """
        xp, basis = self.device.xp, self._basis
        left, units, before, noise = self._centred(values)
        effects = basis.mT @ left
        left -= basis @ effects
        squares = column_squares(left)
        if any_true(MILD_INFLATION * squares < before):
            left -= basis @ (basis.mT @ left)  # once more, for what rounding left behind
            squares = column_squares(left)
        noise += (self._noise[:, None, :] @ xp.abs(self._factor @ effects))[:, 0, :]
        length = xp.where(squares > noise * noise, xp.sqrt(squares), 0.0)
        left *= xp.where(length > 0, 1 / length, 0.0)[:, None, :]
        return self._shaped(left), self._shaped(length * units)

    def residualize(self, values: Array) -> Array:
        """The residuals of the columns of `values` (rows, m), times the roots of the weights."""
        left, length = self.unit_residuals(values)
        left *= length[..., None, :]
        return left

    def _shaped(self, array: Array) -> Array:
        return array if self._is_stack else array[0, ...]

    def _centred(self, values: Array) -> _Centred:
        xp, weights = self.device.xp, self._weights
        values = values if values.ndim > 2 else values[None, :, :]
        if self._is_weighted or values.shape[0] < weights.shape[0]:
            values = xp.where(weights[:, :, None] > 0, values, 0.0)
        centred, origin = self._about_origin(values)
        squares, units = column_squares(centred), xp.ones_like(origin)
        if not all_true((squares > LEAST_SQUARES) & (squares < MOST_SQUARES)):
            largest = xp.max(xp.abs(values), axis=1)
            units = special("exp2", xp.floor(xp.log2(xp.where(largest > 0, largest, 1.0))))
            centred, origin = self._about_origin(values / units[:, None, :])
            squares = column_squares(centred)
        length = xp.sqrt(squares + xp.sum(weights, axis=1, keepdims=True) * origin * origin)
        if self.effect is not None:
            roots = xp.sqrt(weights)[:, :, None]
            unweighted = centred / xp.where(roots > 0, roots, 1.0)
            centred -= roots * self.effect.fitted(unweighted, weights)
        noise = LENGTH_NOISE * length + SPREAD_NOISE * xp.sqrt(squares)
        return _Centred(centred, units, squares, noise)

    def _about_origin(self, values: Array) -> tuple[Array, Array]:
        """The weighted columns about their means, and those means."""
        xp, weights = namespace(values), self._weights
        total = xp.sum(weights, axis=1, keepdims=True)
        mean = (weights / xp.where(total > 0, total, 1.0))[:, None, :] @ values
        centred = values - mean
        if self._is_weighted:
            centred *= xp.sqrt(weights)[:, :, None]
        return centred, mean[:, 0, :]
