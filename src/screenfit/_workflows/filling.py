"""Fills the missing values of a design by regression on its other columns, without y.

If a cause is filled with its mean, then its correlates know more about those rows than it does, and
so they seem to matter. Its expected value given the other columns leaves them nothing to add.
"""

from dataclasses import dataclass

import numpy as np

MAX_STEPS, SETTLED = 25, 1e-3  # of the EM algorithm, and a change in correlation that ends it
RIDGE = 1e-6
BATCH_CELLS = 1 << 21


@dataclass(frozen=True)
class Filling:
    """The columns' joint mean and spread."""

    means: np.ndarray
    scales: np.ndarray
    precision: np.ndarray  # the inverse of the correlation matrix

    @classmethod
    def of(cls, columns: np.ndarray) -> "Filling":
        """By maximum likelihood as if the columns were normal (Dempster, Laird and Rubin 1977)."""
        missing, (rows, width) = np.isnan(columns), columns.shape
        means = np.where(missing, 0.0, columns).sum(axis=0) / np.maximum((~missing).sum(axis=0), 1)
        centred = np.where(missing, 0.0, columns - means)
        scales = np.abs(centred).max(axis=0, initial=0.0)
        scales[scales <= 1e-14 * np.abs(means)] = np.inf
        centred /= scales
        spread = np.maximum(centred.std(axis=0), 1e-100)
        centred /= spread
        covariance, unsure, centre = np.eye(width), np.zeros((width, width)), np.zeros(width)
        for _ in range(MAX_STEPS):
            before, covariance = covariance, (centred.T @ centred + unsure) / rows
            precision = np.linalg.inv(covariance + RIDGE * np.eye(width))
            if not missing.any() or np.abs(covariance - before).max() < SETTLED:
                break
            unsure = _fill(centred, missing, precision)
            centre += (shift := centred.mean(axis=0))
            centred -= shift
        scales = np.where(np.isinf(scales), 1.0, scales * spread)
        return cls(means + centre * scales, scales, precision)

    def fill(self, columns: np.ndarray) -> np.ndarray:
        """The columns, with each missing value predicted from the rest of its row."""
        if not (missing := np.isnan(columns)).any():
            return columns
        centred = (columns - self.means) / self.scales
        _fill(centred, missing, self.precision)
        return np.where(missing, self.means + centred * self.scales, columns)


def _fill(centred: np.ndarray, missing: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Write the conditional means in place, and return the sum of the conditional covariances."""
    counts, width = missing.sum(axis=1), len(precision)
    centred[missing], unsure = 0.0, np.zeros(width * width)
    for count in np.unique(counts[counts > 0]).tolist():
        alike = np.flatnonzero(counts == count)
        for rows in np.array_split(alike, 1 + len(alike) * count * count // BATCH_CELLS):
            lost = np.nonzero(missing[rows])[1].reshape(len(rows), count)
            cells = lost[:, :, None] * width + lost[:, None, :]
            covariance = np.linalg.inv(precision.reshape(-1)[cells])
            pull = np.take_along_axis(centred[rows] @ precision, lost, axis=1)
            centred[rows[:, None], lost] = -(covariance @ pull[:, :, None])[:, :, 0]
            unsure += np.bincount(cells.ravel(), covariance.ravel(), len(unsure))
    return unsure.reshape(width, width)
