"""The null model of some responses: their mean given the covariates, and their noise."""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..._backend import (
    Array,
    Device,
    pick,
    to_host,
)
from ..._data import ALL, Weighting
from ..fixed_effect import FixedEffect
from ..linear_fit import LinearFit
from .covariates import Covariates
from .noise import Noise


class Bernoulli(NamedTuple):
    """A response of two classes under its logistic model. Each array has an entry for each row."""

    y: Array  # 0 or 1
    log_odds: Array
    mean: Array
    deviance: float


@dataclass(frozen=True)
class NullModel:
    """Responses that share their rows and their design, fitted on the covariates alone.

    A logistic model has one response. Its fit is weighted by p (1 - p) and its residuals are
    Pearson's, so that a feature's score and its variance are those of weighted least squares.
    Rows whose class the covariates determine are used, but have weight 0.
    """

    responses: np.ndarray  # positions among the columns of y
    covariates: Covariates
    used: np.ndarray  # the rows that have y and every covariate
    fit: LinearFit
    rank: int  # of the design on the rows in use, whatever their weights
    kept: np.ndarray  # whether each covariate term adds to the earlier ones, before any curves
    residuals: Array  # (rows, m), each of length 1, or 0 if nothing is left of the response
    lengths: Array  # (m,): their true lengths, or NaN if nothing is left
    classes: Bernoulli | None = None
    noise: Noise | None = None  # None if the noise of every response seems normal
    outliers: dict[int, int] = field(default_factory=dict)  # a gross outlier's row, by response

    @classmethod
    def of(
        cls,
        responses: np.ndarray,
        covariates: Covariates,
        used: np.ndarray,
        fit: LinearFit,
        left: Iterable[Array],
    ) -> "NullModel":
        """From the unweighted fit, and the responses' unit residuals and their lengths."""
        xp, (residuals, lengths) = fit.device.xp, left
        kept = to_host(fit.kept)[1 : 1 + len(covariates.names)]
        lengths = xp.where(lengths > 0, lengths, xp.nan)
        return cls(responses, covariates, used, fit, int(fit.rank), kept, residuals, lengths)

    def take(self, some: slice | np.ndarray) -> "NullModel":
        """The model of some of the responses, before their noise is known."""
        residuals, lengths = pick(self.residuals, ALL, some), pick(self.lengths, some)
        return replace(self, responses=self.responses[some], residuals=residuals, lengths=lengths)

    def fitted(self, y: Array) -> Array:
        """The fitted values of least squares, in units of the residuals' lengths."""
        return y / self.lengths - self.residuals

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(self.used))

    @property
    def df(self) -> int:
        """The residual degrees of freedom."""
        return self.count - self.rank

    @property
    def bernoulli(self) -> Bernoulli:
        assert self.classes is not None
        return self.classes

    @cached_property
    def weighting(self) -> Weighting:
        """What a block multiplies its columns by: the basis, and then the residuals."""
        device, weights = self.fit.device, self.fit.weights
        columns = device.xp.concat([self.fit.basis, self.residuals], axis=1)
        if self.classes is not None:
            columns *= device.xp.sqrt(weights)[:, None]
        return Weighting(columns, weights, device.put(self.used))

    def on(self, device: Device) -> "NullModel":
        """The model on the device that tests features, wherever it was fitted."""
        return self if self.fit.device == device else _moved(self, device)

    def unweighted(self, columns: Array) -> Array:
        """Columns such as the basis or the residuals, without the roots of the rows' weights."""
        if self.classes is None:
            return columns
        xp, weights = self.fit.device.xp, self.fit.weights
        return columns * xp.where(weights > 0, 1 / xp.sqrt(weights), 0.0)[:, None]

    @cached_property
    def plain_basis(self) -> Array:
        """The basis as a function of the covariates alone."""
        return self.unweighted(self.fit.basis)


def _moved(part: Any, device: Device) -> Any:
    """A part of a model with its floats on the device. Masks and positions stay on the host."""
    if isinstance(part, np.ndarray) and part.dtype.kind == "f":
        return device.put(part)
    if isinstance(part, FixedEffect):
        return FixedEffect(device.put(part.codes), part.count, tuple(map(device.put, part.slopes)))
    if isinstance(part, NullModel | Covariates | LinearFit):
        part = copy(part)
        vars(part).update({name: _moved(one, device) for name, one in vars(part).items()})
        if isinstance(part, LinearFit):
            part.kept, part.rank = device.put(part.kept), device.put(part.rank)
    elif hasattr(part, "_make"):
        return part._make(_moved(one, device) for one in part)
    return device if isinstance(part, Device) else part
