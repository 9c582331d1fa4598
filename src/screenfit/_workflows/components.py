"""Principal components of the features, for the tests to control for.

When many features follow a hidden factor, such as ancestry or a batch, a selected one can stand in
for causes that were not selected. The components take that role instead. They come from X alone, so
all splits can share them.
"""

from dataclasses import dataclass

import numpy as np

from .._data import Source
from .columns import ColumnReader

MOST_COMPONENTS, SAMPLED_COLUMNS, SAMPLED_ROWS, LEAST_COLUMNS = 5, 384, 2048, 24
MOST_KURTOSIS = 50.0  # a rarer feature would make a component out of a few rows
# A component must stand this far above noise, and above the eigenvalue of this rank. The second
# rule passes over many small groups of neighbours, each of which is above the noise.
ABOVE_NOISE, ABOVE_OTHERS, OTHERS_RANK = 1.15, 2.0, 12
READ_CELLS = 1 << 21


@dataclass(frozen=True)
class Components:
    positions: np.ndarray  # of the sampled columns in X
    means: np.ndarray
    loadings: np.ndarray  # (columns, components), for the columns less their means
    scores: np.ndarray  # (rows of X, components)

    def without(self, features: list[int], cells: np.ndarray) -> np.ndarray:
        """The scores less what some features, whose cells are given, add to them."""
        _, sampled, own = np.intersect1d(self.positions, features, return_indices=True)
        return self.scores - _centred(cells[:, own], self.means[sampled]) @ self.loadings[sampled]


def find_components(source: Source, is_text: np.ndarray, usable: np.ndarray) -> Components:
    """From evenly spaced columns that are not text, and evenly spaced usable rows."""
    height, numbers = source.shape[0], np.flatnonzero(~is_text)
    nothing = Components(numbers[:0], np.zeros(0), np.zeros((0, 0)), np.zeros((height, 0)))
    if len(numbers) < LEAST_COLUMNS:
        return nothing
    positions, rows = _spaced(numbers, SAMPLED_COLUMNS), _spaced(usable, SAMPLED_ROWS)
    reader, step = ColumnReader(source, positions), READ_CELLS // len(positions)
    bands = [slice(start, min(start + step, height)) for start in range(0, height, step)]
    own_rows = (rows[(rows >= band.start) & (rows < band.stop)] - band.start for band in bands)
    sample = np.vstack(
        [reader.read(positions, band)[own] for band, own in zip(bands, own_rows, strict=True)]
    )

    known = np.isfinite(sample)
    means = np.where(known, sample, 0.0).sum(axis=0) / np.maximum(known.sum(axis=0), 1)
    sample = _centred(sample, means)
    largest = np.abs(sample).max(axis=0)
    squares = (sample / largest) ** 2
    variance = squares.mean(axis=0)
    varies = largest > 1e-12 * np.abs(means)
    varies &= np.mean(squares * squares, axis=0) < MOST_KURTOSIS * variance**2
    if (width := np.count_nonzero(varies)) < LEAST_COLUMNS or len(rows) < LEAST_COLUMNS:
        return nothing
    scales = (largest * np.sqrt(variance))[varies]
    sample = sample[:, varies] / scales
    gram = sample.T @ sample / len(rows)
    values = np.linalg.eigvalsh(gram)[::-1]
    noise = (1 + np.sqrt(width / len(rows))) ** 2  # the edge of the Marchenko-Pastur law
    least = max(ABOVE_NOISE * noise, ABOVE_OTHERS * values[OTHERS_RANK])
    if not (count := int(np.count_nonzero(values[:MOST_COMPONENTS] > least))):
        return nothing
    positions, means = positions[varies], means[varies]
    loadings = np.linalg.eigh(gram)[1][:, -count:] / scales[:, None]
    scores = np.vstack([_centred(reader.read(positions, band), means) @ loadings for band in bands])
    return Components(positions, means, loadings, scores)


def _spaced(values: np.ndarray, most: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(most, len(values))).round().astype(int)]


def _centred(cells: np.ndarray, means: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(cells), cells - means, 0.0)
