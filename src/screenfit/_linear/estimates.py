"""What is kept of the fits: a few arrays for each design, and a few for each response.

The arrays are (fits, patterns, ...) for designs and (fits, responses, ...) for y, or (stack, ...)
and (stack, r, ...) for one stack. A pattern is a set of missing rows. Responses that share one
share all that depends on X alone. Vectors over terms have 1 + p entries, the first for the
intercept, even if the model has none.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from .._backend import (
    Array,
    Device,
    SparseRows,
    all_true,
    device_of,
    namespace,
    pick,
    quadratic_forms,
    read_only,
    row_dots,
    to_host,
)
from .._data import ALL, Key
from .covariance import Covariance
from .problem import Model
from .rows import Rows, RowSums
from .solve import SPARSE_QR_LIMIT, design_and_residuals, outer_factor
from .stacks import RowBlock, Stack
from .sweep import FittedEffects


class FitStatus(IntEnum):
    """The values of a fit's `status`. Where several apply, it is the last.

    They are OK, NEARLY_DEPENDENT, ALIASED, NO_RESIDUAL_DF and TOO_FEW_ROWS, the integers 0 to 4.
    """

    OK = 0
    NEARLY_DEPENDENT = 1
    ALIASED = 2
    NO_RESIDUAL_DF = 3
    TOO_FEW_ROWS = 4


class ByDesign(NamedTuple):
    """What depends on X and on the rows used, but not on y. A field that does not apply is None."""

    origin: Array  # (p,), about which x is taken in z = [1, x - origin]
    sums: Array  # of the columns of z
    squares: Array
    factor: Array  # see `Factors`; its dependences are in the columns that are not kept
    kept: Array
    n_obs: Array
    log_weights: Array
    rank: Array  # with the degrees of freedom that fixed effects take
    df_test: Array  # NaN if there can be no test
    status: Array
    rare: Array = None  # the terms whose minor count is too small for a test
    n_clusters: Array = None  # for each way of clustering
    confounded: Array = None  # the terms that an aliased level leaves without a meaning
    x_effects: Array = None  # these three are as in `FittedEffects`
    level_weights: Array = None
    probe: Array = None

    def df_resid(self) -> Array:
        """The rows used less the rank, or 0 for a fit with too few rows."""
        is_fitted = self.status < int(FitStatus.TOO_FEW_ROWS)
        return namespace(self.rank).where(is_fitted, self.n_obs - self.rank, 0.0)

    def kept_factor(self) -> Array:
        """The factor T without the dependences. Do not write to it."""
        if all_true(self.kept):
            return self.factor
        return namespace(self.factor).where(self.kept[..., None, :], self.factor, 0.0)

    def outer(self) -> Array:
        """The matrix that turns coordinates in the orthonormal basis into coefficients."""
        return outer_factor(self.kept_factor(), self.origin)

    def inflation(self) -> Array:
        """The variance inflation factor of each column of z, taken about the origin."""
        factor = self.kept_factor()
        return row_dots(factor, factor) * self.squares

    def vif(self) -> Array:
        """The same about the column's mean, if there is an intercept."""
        means = namespace(self.sums).where(self.kept[..., :1], self.sums / self.sums[..., :1], 0.0)
        return self.inflation() * (1 - means * self.sums / self.squares)

    def vanishing(self) -> tuple[np.ndarray, Array]:
        """The columns that some fit aliased, and why.

        For each, this gives the combination of z that vanishes (..., 1 + p, aliased), which is 0
        in the fits that kept the column. It is None if there are no such columns.
        """
        device, (*lead, size) = device_of(self.kept), self.kept.shape
        always_kept = np.min(to_host(self.kept).reshape(-1, size), axis=0)
        xp, aliased, every = device.xp, 1 + np.flatnonzero(~always_kept[1:]), [ALL] * len(lead)
        if not len(aliased):
            return aliased, None
        # A constant column was aliased without a combination: it is its own.
        own = device.arange(size)[:, None] == device.put(aliased)
        combinations = xp.where(own, 1.0, pick(self.factor, *every, ALL, aliased))
        return aliased, xp.where(pick(self.kept, *every, aliased)[..., None, :], 0.0, combinations)

    def dependences(self) -> tuple[np.ndarray, Array]:
        """`vanishing` as combinations of [1, x], with exact zeros for columns that take no part."""
        aliased, weights = self.vanishing()
        if weights is None:
            return aliased, None
        xp, lengths = namespace(weights), self.squares[..., None] ** 0.5
        root, sizes = lengths[..., :1, :], xp.abs(weights)
        rounding = 1e-7 * (lengths.mT @ sizes)
        offsets = root * (xp.abs(self.origin)[..., None, :] @ sizes[..., 1:, :])
        weights = xp.where(sizes * lengths > rounding + 1e-13 * offsets, weights, 0.0)
        weights = outer_factor(weights, self.origin)
        has_intercept = xp.abs(weights[..., :1, :]) * root > rounding + 1e-7 * offsets
        weights[..., :1, :] *= xp.astype(has_intercept, xp.float64)
        return aliased, weights


class ByResponse(NamedTuple):
    """What depends on y as well. With fixed effects, y and x are what those leave of them."""

    y_origin: Array
    cross: Array  # the sums of (y - y_origin) z
    level: Array  # the fitted value at x = origin, less y_origin
    ess: Array  # the explained sum of squares
    rss: Array
    noise: Array  # s^2, which is NaN without residual degrees of freedom
    coef: Array
    stderr: Array
    tvalue: Array = None
    pvalue: Array = None
    log_pvalue: Array = None
    meats: Array = None  # (sandwiches, 1 + p, 1 + p), unless errors are classical or it is too big
    y_effects: Array = None  # (levels,)
    total: Array = None  # the sum of squares about the mean, before fixed effects were swept out


Record = TypeVar("Record", ByDesign, ByResponse)


def _each(record: Record, function: Callable[[Array], Array]) -> Record:
    return type(record)(*(None if array is None else function(array) for array in record))


class StackFit:
    """The estimates of one stack, and what they say about a block of its rows.

    All comes from z = [1, x - origin] and from q = T' z, the row in the fit's orthonormal basis, so
    that no n x n matrix is formed.
    """

    def __init__(self, design: ByDesign, response: ByResponse) -> None:
        self.design, self.response, self.xp = design, response, namespace(design.kept)
        self.factor, self.noise = design.kept_factor(), response.noise[:, None, :]
        self.effects = None
        slopes = self.xp.where(design.kept[:, None, 1:], response.coef[:, :, 1:], 0.0)
        self.coef = self.xp.concat([response.level[:, :, None], slopes], axis=2)  # of z
        if response.y_effects is not None:
            shared = design.level_weights, design.probe
            self.effects = FittedEffects(design.x_effects, response.y_effects.mT, *shared)

    def accurate(self, rows: Rows) -> Rows:
        """Products of sparse rows lose as many digits as the normal equations, so not after QR."""
        if rows.is_sparse and not self.design.inflation().sum() <= SPARSE_QR_LIMIT:
            return rows.dense()
        return rows

    def weighted(self, block: RowBlock) -> RowSums:
        """The block's z and its residuals, times the roots of the weights."""
        return design_and_residuals(block, self.design.origin, self.response.y_origin, self.coef)

    def basis(self, design: Array) -> Array:
        """The rows q. Sparse rows would fill in, so they stay z, which `variances` allows for."""
        return design if isinstance(design, SparseRows) else design @ self.factor

    def variances(self, basis: Array, sandwich: int | None = None) -> Array:
        """q'q (stack, rows, 1), or q' M q for each response's meat M of one of the sandwiches."""
        if isinstance(basis, SparseRows):
            metrics = self._inverse if sandwich is None else self._sandwiches[:, sandwich]
            return np.stack([quadratic_forms(basis.matrix, one) for one in metrics], axis=1)[None]
        if sandwich is None:
            return row_dots(basis, basis)[:, :, None]
        basis = basis[:, None, :, :]
        return self.xp.vecdot(basis @ self.response.meats[:, :, sandwich, :, :], basis).mT

    @cached_property
    def _inverse(self) -> list[np.ndarray]:
        return [self.factor[0] @ self.factor[0].T]

    @cached_property
    def _sandwiches(self) -> np.ndarray:
        return self.factor[0] @ self.response.meats[0] @ self.factor[0].T


@dataclass(frozen=True)
class Estimates:
    """The fits of a whole problem, without its data."""

    model: Model
    design: ByDesign
    response: ByResponse
    pattern: np.ndarray | None  # each response's, unless they all share one
    has_missing: bool  # as in the `Problem` that was fitted

    @property
    def home(self) -> Device:
        return device_of(self.response.coef)

    @property
    def covariance(self) -> Covariance:
        return self.model.options.covariance

    def by_response(self, array: Array) -> Array:
        """An array (fits, patterns, ...) as one that broadcasts against (fits, responses, ...)."""
        return array if self.pattern is None else pick(array, ALL, self.pattern)

    def of_stack(self, stack: Stack, device: Device) -> StackFit:
        """The estimates of one stack, on `device`."""

        def cut(array: Array, across: Key, *lead: int) -> Array:
            both = isinstance(stack.fits, np.ndarray) and isinstance(across, np.ndarray)
            share = pick(array, np.asarray(stack.fits)[:, None] if both else stack.fits, across)
            return device.xp.reshape(device.put(share), (stack.height, *lead, *array.shape[2:]))

        return StackFit(
            _each(self.design, lambda array: cut(array, stack.patterns)),
            _each(self.response, lambda array: cut(array, stack.responses, stack.width)),
        )

    def of_fits(self, fits: np.ndarray, batch: tuple[int, ...]) -> "Estimates":
        """The estimates of some fits, repeated as need be, under new batch axes."""
        design = _each(self.design, lambda array: pick(array, fits))
        response = _each(self.response, lambda array: pick(array, fits))
        model = replace(self.model, batch=batch)
        return replace(self, model=model, design=design, response=response)

    def public(self, array: Array, lead: int = 0) -> Array:
        """From (fits, responses or 1, ...) to the batch axes, `lead` axes, then responses."""
        model, xp = self.model, namespace(array)
        if not model.many:
            if not model.batch:
                return frozen(array[0, 0, ...])
            array = array[:, 0, ...]
        else:
            array = xp.broadcast_to(array, (model.fits, model.responses.width, *array.shape[2:]))
            order = (0, *range(2, 2 + lead), 1, *range(2 + lead, array.ndim))
            array = xp.permute_dims(array, order)
        return frozen(xp.reshape(array, (*model.batch, *array.shape[1:])))

    def terms(self, array: Array) -> Array:
        """`public`, for an array (fits, responses or 1, 1 + p, ...)."""
        return self.public(array if self.model.intercept else array[:, :, 1:, ...], lead=1)


def frozen(array: Array) -> Array:
    """A NumPy array as read-only, or as a scalar if it has no axes."""
    if not isinstance(array, np.ndarray):
        return array
    return read_only(array) if array.ndim else array[()]
