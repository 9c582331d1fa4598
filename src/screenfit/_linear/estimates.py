"""What is kept of the fits: a few arrays for each design, and a few for each response.

The arrays are (fits, patterns, ...) for designs and (fits, responses, ...) for y, or (stack, ...)
and (stack, r, ...) for one stack. A pattern is a set of missing rows. Responses that share one
share all that depends on X alone. Vectors over terms have 1 + p entries, the first for the
intercept, even if the model has none.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from .._backend import (
    Array,
    Device,
    all_true,
    device_of,
    matmul,
    namespace,
    pick,
    read_only,
    to_host,
)
from .._data import ALL
from .covariance import Covariance
from .plan import Stack
from .problem import Model
from .solve import outer_factor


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
    factor: Array  # see `Solution`; its dependences are in the columns that are not kept
    kept: Array
    n_obs: Array
    rank: Array  # with the degrees of freedom that fixed effects take
    df_test: Array  # NaN if there can be no test
    log_weights: Array
    status: Array
    rare: Array = None  # the terms whose minor count is too small for a test
    n_clusters: Array = None  # for each way of clustering
    confounded: Array = None  # the terms that an aliased level leaves without a meaning
    x_effects: Array = None  # these three are as in `FittedEffects`
    level_weights: Array = None
    probe: Array = None

    def df_resid(self) -> Array:
        """The rows used less the rank, or 0 for a fit with too few rows."""
        return namespace(self.rank).where(
            self.status < int(FitStatus.TOO_FEW_ROWS), self.n_obs - self.rank, 0.0
        )

    def kept_factor(self) -> Array:
        """The factor T without the dependences. Do not write to it."""
        if all_true(self.kept):
            return self.factor
        return namespace(self.factor).where(self.kept[..., None, :], self.factor, 0.0)

    def vanishing(self) -> tuple[np.ndarray, Array]:
        """The columns that some fit of a stack aliased, and why.

        For each, this gives the combination of z that vanishes (stack, 1 + p, aliased), which is 0
        in the fits that kept the column. It is None if there are no such columns.
        """
        device, kept = device_of(self.kept), self.kept
        xp, aliased = device.xp, 1 + np.flatnonzero(~to_host(kept)[:, 1:].all(axis=0))
        if not len(aliased):
            return aliased, None
        # A constant column was aliased without a combination: it is its own.
        own = device.arange(kept.shape[1])[:, None] == device.put(aliased)
        combinations = xp.where(own, 1.0, pick(self.factor, ALL, ALL, aliased))
        return aliased, xp.where(pick(kept, ALL, aliased)[:, None, :], 0.0, combinations)

    def dependences(self) -> tuple[np.ndarray, Array]:
        """`vanishing` as combinations of [1, x], with exact zeros for columns that take no part."""
        aliased, weights = self.vanishing()
        if weights is None:
            return aliased, None
        xp, lengths = namespace(weights), namespace(weights).sqrt(self.squares)
        offsets = xp.concat(
            [xp.zeros_like(lengths[:, :1]), xp.abs(self.origin) * lengths[:, :1]], axis=1
        )
        rounding, of_intercept = (
            matmul((1e-7 * lengths + share * offsets)[:, None, :], xp.abs(weights))
            for share in (1e-13, 1e-7)
        )
        weights = xp.where(xp.abs(weights) * lengths[:, :, None] > rounding, weights, 0.0)
        weights = outer_factor(weights, self.origin)
        weights[:, :1, :] *= xp.astype(
            xp.abs(weights[:, :1, :]) * lengths[:, :1, None] > of_intercept, xp.float64
        )
        return aliased, weights


class ByResponse(NamedTuple):
    """What depends on y as well. With fixed effects, y and x are what those leave of them."""

    coef: Array
    stderr: Array
    tvalue: Array
    pvalue: Array
    log_pvalue: Array
    y_origin: Array
    level: Array  # the fitted value at x = origin, less y_origin
    cross: Array  # the sums of (y - y_origin) z
    ess: Array  # the explained sum of squares
    rss: Array
    meats: Array  # see `Robust`; None if the errors are classical, or the meats were too large
    y_effects: Array = None  # (levels,)
    total: Array = None  # the sum of squares about the mean, before fixed effects were swept out

    def shifted_coef(self) -> Array:
        """The coefficients of z, with 0 for those that are aliased."""
        xp, slopes = namespace(self.coef), self.coef[..., 1:]
        return xp.concat([self.level[..., None], xp.where(xp.isnan(slopes), 0.0, slopes)], axis=-1)


def each(record: ByDesign | ByResponse, function: Callable[[Array], Array]) -> list[Array]:
    """`function` of each of the record's arrays."""
    return [None if array is None else function(array) for array in record]


@dataclass(frozen=True)
class Estimates:
    """The fits of a whole problem, without its data."""

    model: Model
    design: ByDesign
    response: ByResponse
    pattern: np.ndarray | None  # each response's, unless they all share one

    @property
    def home(self) -> Device:
        return device_of(self.response.coef)

    @property
    def covariance(self) -> Covariance:
        return self.model.options.covariance

    def by_response(self, array: Array) -> Array:
        """An array (fits, patterns, ...) as one that broadcasts against (fits, responses, ...)."""
        return array if self.pattern is None else pick(array, slice(None), self.pattern)

    def noise(self) -> Array:
        """s^2 (fits, responses), which is NaN without residual degrees of freedom."""
        xp, df = self.home.xp, self.by_response(self.design.df_resid())
        return self.response.rss / xp.where(df > 0, df, xp.nan)

    def of_stack(self, stack: Stack, device: Device) -> tuple[ByDesign, ByResponse]:
        """The estimates of one stack, on `device`."""
        design = each(self.design, lambda array: device.put(stack.cut(array, False)))
        response = each(self.response, lambda array: device.put(stack.cut(array, True)))
        return ByDesign(*design), ByResponse(*response)

    def stacked(self) -> tuple[ByDesign, ByResponse]:
        """All of it as one stack. A reshape to (fits, responses, ...) undoes this."""
        count = self.model.responses.width
        patterns = slice(0, 1) if self.pattern is None else self.pattern
        return self.of_stack(
            Stack(slice(0, self.model.fits), patterns, slice(0, count), 0), self.home
        )

    def of_fits(self, fits: np.ndarray, batch: tuple[int, ...]) -> "Estimates":
        """The estimates of some fits, repeated as need be, under new batch axes."""
        design = ByDesign(*each(self.design, lambda array: pick(array, fits)))
        response = ByResponse(*each(self.response, lambda array: pick(array, fits)))
        return Estimates(replace(self.model, batch=batch), design, response, self.pattern)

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
