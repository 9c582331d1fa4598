"""What fitting keeps: arrays (fits, patterns, ...) for designs, (fits, responses, ...) for y.

A pattern is a set of missing rows. Responses that share one share all that depends on X alone.
Vectors over terms have 1 + p entries, the first for the intercept, even if the model has none.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from .._backend.devices import Array, Device, device_of, namespace
from .._backend.ops import all_true, pick
from .._report.display import read_only
from .problem import Model
from .tiles import Tile


class FitStatus(IntEnum):
    """The values of a fit's `status`. Where several apply, it is the last."""

    OK = 0
    NEARLY_DEPENDENT = 1
    ALIASED = 2
    NO_RESIDUAL_DF = 3
    TOO_FEW_ROWS = 4


class ByDesign(NamedTuple):
    origin: Array  # (p,)
    squares: Array  # of the columns of z = [1, x - origin]
    factor: Array  # see `Solution`; its dependences are in the columns that are not kept
    kept: Array
    n_obs: Array
    rank: Array
    df_test: Array  # NaN if there can be no test
    log_weights: Array  # None without weights
    status: Array
    rare: Array | None

    def df_resid(self) -> Array:
        """0 for a fit with too few rows."""
        return namespace(self.rank).where(
            self.status < int(FitStatus.TOO_FEW_ROWS), self.n_obs - self.rank, 0.0
        )

    def kept_factor(self) -> Array:
        """T, which may be `factor` itself."""
        if self.kept.shape[-1] > 256 and all_true(self.kept):  # a copy would be costly
            return self.factor
        return namespace(self.factor).where(self.kept[..., None, :], self.factor, 0.0)


class ByResponse(NamedTuple):
    coef: Array
    stderr: Array
    tvalue: Array
    pvalue: Array
    log_pvalue: Array
    y_origin: Array
    level: Array  # the fitted value at x = origin, less y_origin
    cross: Array
    ess: Array
    rss: Array
    meats: Array  # see `Robust`; None if the errors are classical, or the meats were too large

    def shifted_coef(self) -> Array:
        """The coefficients of z, with 0 for those that are aliased."""
        xp, slopes = namespace(self.coef), self.coef[..., 1:]
        return xp.concat([self.level[..., None], xp.where(xp.isnan(slopes), 0.0, slopes)], axis=-1)


def each(record: ByDesign | ByResponse, function: Callable[[Array], Array]) -> list[Array]:
    return [None if array is None else function(array) for array in record]


@dataclass(frozen=True)
class Estimates:
    model: Model
    design: ByDesign
    response: ByResponse
    pattern: np.ndarray | None  # each response's, unless they all share one

    @property
    def home(self) -> Device:
        return device_of(self.response.coef)

    def by_response(self, array: Array) -> Array:
        """An array (fits, patterns, ...) as one that broadcasts against (fits, responses, ...)."""
        return array if self.pattern is None else pick(array, slice(None), self.pattern)

    def noise(self) -> Array:
        """s^2 (fits, responses), which is NaN without residual degrees of freedom."""
        xp, df = self.home.xp, self.by_response(self.design.df_resid())
        return self.response.rss / xp.where(df > 0, df, xp.nan)

    def of_tile(self, tile: Tile, device: Device) -> tuple[ByDesign, ByResponse]:
        if self.pattern is None and device == self.home and tile.is_all(self.model):
            return ByDesign(*each(self.design, lambda array: array[:, 0, ...])), self.response
        design = each(self.design, lambda array: device.put(tile.cut(array, False)))
        response = each(self.response, lambda array: device.put(tile.cut(array, True)))
        return ByDesign(*design), ByResponse(*response)

    def stacked(self) -> tuple[ByDesign, ByResponse]:
        """All of it as one stack. A reshape to (fits, responses, ...) undoes this."""
        count = self.model.responses.width
        patterns = slice(0, 1) if self.pattern is None else self.pattern
        return self.of_tile(
            Tile(slice(0, self.model.fits), patterns, slice(0, count), 0), self.home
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
