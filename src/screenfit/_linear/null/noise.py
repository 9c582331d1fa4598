"""The noise of a numeric response, and whether it is normal.

A row's noise is its own scale times a random draw from the standardised residuals.
"""

import math
from typing import NamedTuple

import numpy as np

from ..._backend import FULL_LEVERAGE, Array, namespace, pick, to_host
from ..._data import ALL
from ..._stats import NoiseTables
from ..linear_fit import LinearFit

# Skewness in either direction and heavy tails are each tested at half of 1%.
SKEWNESS_Z, KURTOSIS_Z = 2.807, 2.576
LEAST_TESTED_ROWS = 8
FEW_ROWS, FEW_ROWS_Z = 40, 1.96  # on fewer, that test would miss too much skewness
# One residual is a gross outlier if it holds this share of the squares, and dwarfs the next.
OUTLIER_SHARE, OUTLIER_RATIO, OUTLIER_ROWS = 0.4, 5.0, 30


class Noise(NamedTuple):
    """For the responses of one model whose noise is not normal with a constant spread."""

    table_of: np.ndarray  # each response's entry in `tables`, or -1 if it needs none
    scale_of: np.ndarray  # each response's row of `scales`; the first row is for a constant spread
    tables: NoiseTables
    scales: Array  # (1 + responses of varying spread, rows), in units of the residuals' sigma


class Standardised(NamedTuple):
    """Residuals of mean 0 and variance 1, on the rows that say something of the noise."""

    values: Array  # (rows, m), and 0 on the other rows
    known: Array  # (rows, 1), bool
    size: int  # the number of those rows
    spread: Array  # (m,): the standard deviation that the values were divided by

    @classmethod
    def of(cls, residuals: Array, fit: LinearFit) -> "Standardised":
        """A fit shrinks each residual by the root of 1 - leverage, which is undone here."""
        xp = fit.device.xp
        known = ((fit.weights > 0) & (fit.leverage < FULL_LEVERAGE))[:, None]
        values = residuals * xp.where(known, 1 / xp.sqrt(1 - fit.leverage[:, None]), 0.0)
        return cls._rescaled(values, known, max(int(xp.count_nonzero(known)), 1))

    def take(self, some: np.ndarray) -> "Standardised":
        return self._replace(values=pick(self.values, ALL, some), spread=pick(self.spread, some))

    def divided_by(self, scales: Array) -> "Standardised":
        found = self._rescaled(self.values / scales, self.known, self.size)
        return found._replace(spread=found.spread * self.spread)

    @classmethod
    def _rescaled(cls, values: Array, known: Array, count: int) -> "Standardised":
        xp = namespace(values)
        ones = xp.astype(known, xp.float64)
        values -= ones * (ones.T @ values / count)
        spread = xp.sqrt(ones.T @ (values * values) / count)
        values /= xp.where(spread > 0, spread, 1.0)
        return cls(values, known, count, spread[0, :])

    def is_not_normal(self) -> np.ndarray:
        """By D'Agostino's test of skewness (1970) and Anscombe and Glynn's of kurtosis (1983)."""
        xp, n = namespace(self.values), self.size
        if n < LEAST_TESTED_ROWS:
            return np.zeros(self.values.shape[1], bool)
        squares = self.values * self.values
        skewness = to_host(xp.sum(squares * self.values, axis=0)) / n
        kurtosis = to_host(xp.sum(squares * squares, axis=0)) / n
        return (np.abs(skewness) > _critical_skewness(n)) | (kurtosis > _critical_kurtosis(n))

    def sizes(self) -> Array:
        """The absolute residuals, for a test of whether the covariates affect the spread.

        Under skewed noise, errors in the fitted mean would show as changes of spread. Taking off
        the residuals times their mean sign prevents that (Im 2000; Machado and Santos Silva 2000).
        Ranks of the absolute residuals have no such remedy, and fail where y has few values.
        """
        xp = namespace(self.values)
        sizes = xp.abs(self.values) - self.values * (
            xp.sum(xp.sign(self.values), axis=0) / self.size
        )
        return xp.where(self.known, sizes, xp.sum(sizes, axis=0) / self.size)

    def outlier_rows(self) -> np.ndarray:
        """For each response, the row of its one gross outlier, or -1."""
        xp, squares = namespace(self.values), self.values * self.values
        largest = xp.max(squares, axis=0)
        gross = largest > OUTLIER_SHARE * self.size
        if self.size < OUTLIER_ROWS or not xp.any(gross):
            return np.full(squares.shape[1], -1)
        second = xp.max(xp.where(squares < largest, squares, 0.0), axis=0)
        return to_host(
            xp.where(gross & (largest > OUTLIER_RATIO**2 * second), xp.argmax(squares, axis=0), -1)
        )


def _critical_skewness(n: int) -> float:
    kurtosis = (
        3 * (n * n + 27 * n - 70) * (n + 1) * (n + 3) / ((n - 2) * (n + 5) * (n + 7) * (n + 9))
    )
    w2 = math.sqrt(2 * (kurtosis - 1)) - 1
    z = FEW_ROWS_Z if n < FEW_ROWS else SKEWNESS_Z
    standardised = math.sinh(z * math.sqrt(math.log(w2) / 2)) * math.sqrt(2 / (w2 - 1))
    return standardised * math.sqrt(6 * (n - 2) / ((n + 1) * (n + 3)))


def _critical_kurtosis(n: int) -> float:
    variance = 24 * n * (n - 2) * (n - 3) / ((n + 1) ** 2 * (n + 3) * (n + 5))
    skewness = 6 * (n * n - 5 * n + 2) / ((n + 7) * (n + 9))
    skewness *= math.sqrt(6 * (n + 3) * (n + 5) / (n * (n - 2) * (n - 3)))
    df = 6 + 8 / skewness * (2 / skewness + math.sqrt(1 + 4 / skewness**2))
    root = 1 - 2 / (9 * df) - KURTOSIS_Z * math.sqrt(2 / (9 * df))
    standardised = ((1 - 2 / df) / root**3 - 1) / math.sqrt(2 / (df - 4))
    return 3 * (n - 1) / (n + 1) + standardised * math.sqrt(variance)
