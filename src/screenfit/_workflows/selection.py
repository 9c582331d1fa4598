"""Forward selection among the candidates of a round, on the screening rows of one split.

Each step adds the candidate whose terms improve the model most. Its p-value only decides when to
stop, so it need not be exact: the other rows will judge whatever is chosen.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from .._backend import chi2_log_tail, inverse_cholesky
from .._linear import LinearFit, NullModel, fit_logistic, own_information, probabilities
from .study import Split, Study, mean_filled, standardised
from .terms import Coding, Kinds

BETWEEN_CLUSTERS = 1 / 3  # of the clusters, the most terms that may describe whole clusters
LOG_PREFERS_DUMMIES = math.log(0.01)
LEAST_NEW_SHARE = 1e-6  # of a candidate's variance, that the model must leave for it to count
DOUBTFUL_SHARE = 0.6  # and for one that misses the mark, which would else only weaken a neighbour
MAX_REFUSALS = 5
EXACT = 1e-20  # the share of y's squares that rounding errors can leave
# The mark that a candidate must beat is set by how many noise features would beat it by chance.
CHANCE_PASSES, MORE_FOR_EACH_FOUND, MORE_FOR_DOUBTFUL = 1.0, 0.5, 10.0
MOST_DOUBTFUL = 3


class GrowingFit:
    """A linear or logistic fit on the host, which can gain columns without starting again."""

    def __init__(
        self,
        y: np.ndarray,
        is_logistic: bool,
        design: np.ndarray,
        start: Any = 0.0,
        tolerance: float = 1e-4,
    ) -> None:
        """`design` is orthonormal, and `start` holds log odds that it can reach."""
        self.y, self.is_logistic, self.design, self.log_odds = y, is_logistic, design, start
        if is_logistic:
            fit = fit_logistic(design[None], y, np.True_, start, tolerance=tolerance)
            self.log_odds, self.deviance = fit.log_odds[0], float(fit.deviance[0])
            mean, self.weights = probabilities(self.log_odds)
            self.residuals, self.basis = y - mean, design @ fit.factor[0]  # under those weights
            self.is_exact = self.deviance <= 1e-3
        else:
            self.residuals, self.basis = y - design @ (design.T @ y), design
            squares = float(self.residuals @ self.residuals)
            self.deviance, self.is_exact = len(y) * math.log(squares + EXACT), squares <= EXACT

    @classmethod
    def of(
        cls, y: np.ndarray, is_logistic: bool, x: np.ndarray, tolerance: float = 1e-4
    ) -> "GrowingFit":
        fit = LinearFit(x)
        y = y if is_logistic else fit.unit_residuals(y[:, None])[0][:, 0]
        return cls(y, is_logistic, fit.basis[:, fit.kept], 0.0, tolerance)

    def grown(self, columns: np.ndarray) -> "GrowingFit":
        """The fit with some more standardised columns (width, rows)."""
        for _ in range(2):  # the second time takes out the rounding errors of the first
            columns = columns - (columns @ self.design) @ self.design.T
        vectors, sizes, _ = np.linalg.svd(columns.T, full_matrices=False)
        design = np.c_[self.design, vectors[:, sizes > 1e-4]]
        return GrowingFit(self.y, self.is_logistic, design, self.log_odds)

    def gains(self, columns: np.ndarray, least_share: float) -> tuple[np.ndarray, np.ndarray]:
        """The chi-square statistic and df of each of some sets of columns (sets, width, rows)."""
        (count, width, rows), weighted, basis = columns.shape, columns, self.basis
        if self.is_logistic:
            weighted, basis = columns * self.weights, basis * self.weights[:, None]
        cross = (columns.reshape(-1, rows) @ np.c_[basis, self.residuals]).reshape(count, width, -1)
        whole, scores = weighted @ columns.mT, cross[:, None, :, -1]
        gram = whole - cross[:, :, :-1] @ cross[:, :, :-1].mT
        new = gram.diagonal(0, 1, 2) > least_share * np.maximum(whole.diagonal(0, 1, 2), 1e-9)
        factor = inverse_cholesky(gram + 1e-9 * whole * np.eye(width), new)
        squares, df = np.nan_to_num(np.sum((scores @ factor) ** 2, axis=(1, 2))), new.sum(axis=1)
        if self.is_logistic:
            return squares, df
        left = np.maximum(1 - squares / (self.residuals @ self.residuals), 1e-300)
        return -(rows - self.design.shape[1] - df / 2 - 1) * np.log(left), df


class Limits(NamedTuple):
    width: int  # the number of features in X
    most: int  # features that may be selected
    prune: float | None

    def log_mark(self, found: int, doubtful: bool) -> float:
        """The p-value that the next feature must beat. It rises as features are found."""
        expected = CHANCE_PASSES + MORE_FOR_EACH_FOUND * found + MORE_FOR_DOUBTFUL * doubtful
        return math.log(min(expected / self.width, 0.5 if doubtful else 0.05))


class Candidates:
    """Each way to code each of the features that one round proposes."""

    def __init__(
        self, positions: np.ndarray, cells: np.ndarray, kinds: Kinds, split: Split
    ) -> None:
        self.values = dict(zip(positions.tolist(), cells, strict=True))
        screening, fitting = (
            dict(zip(self.values, cells.take(rows.positions, axis=1), strict=True))
            for rows in split
        )
        self.codings = [
            one for at, own in fitting.items() for one in kinds.codings(at, own, split.fitting)
        ]
        self.positions = np.array([one.position for one in self.codings], int)
        self.absent = np.isnan([screening[at] for at in self.positions.tolist()])
        self.is_open = np.ones(len(self.codings), bool)
        # The codings of each width, and their columns (codings, width, screening rows).
        self.stacks, widths = {}, np.array([one.width for one in self.codings], int)
        for width in np.unique(widths).tolist():
            alike = np.flatnonzero(widths == width)
            columns = [self.codings[at].columns(screening[self.positions[at]]) for at in alike]
            self.stacks[width] = alike, standardised(np.array(columns))


class Selection:
    """The features that one split has selected so far."""

    def __init__(self, study: Study, split: Split, limits: Limits) -> None:
        self.study, self.split, self.limits = study, split, limits
        self.null = study.null_model(split.screening)
        self.codings: list[Coding] = []
        self.values: dict[int, np.ndarray] = {}  # of each selected feature, on all rows
        self.columns = self.null.covariates.values  # and then those of the features
        self.copies: dict[int, int] = {}  # the selected feature that stands for each pruned one
        self.cut_short = False  # whether the limit on terms kept a feature out
        # Only features that beat the first mark raise it, or else noise would let in more noise.
        self._found, rows = 0, split.screening.positions
        self._fit = GrowingFit.of(study.y[rows], study.is_logistic, self.columns[rows])

    @property
    def is_complete(self) -> bool:
        """Whether no more features may be added, or nothing is left for them to explain."""
        return len(self.codings) >= self.limits.most or self._fit.is_exact

    def model(self) -> NullModel:
        """The model of the covariates and the selected features, for a round to screen against."""
        return (
            self.study.null_model(self.split.screening, self.columns) if self.codings else self.null
        )

    def grow(self, candidates: Candidates, doubtful: bool = False) -> int:
        """Add the candidates that beat the mark, or else a few `doubtful` ones. Return how many."""
        before, refusals = len(self.codings), 0
        while not self.is_complete and refusals < MAX_REFUSALS and candidates.is_open.any():
            if doubtful and len(self.codings) == before + MOST_DOUBTFUL:
                break
            log_mark = self.limits.log_mark(self._found, doubtful)
            log_pvalue = self._test(candidates, DOUBTFUL_SHARE if doubtful else LEAST_NEW_SHARE)
            if not log_pvalue[best := int(np.argmin(log_pvalue.round(6)))] < log_mark:
                break
            candidates.is_open &= candidates.positions != candidates.positions[best]
            if self._add(candidates, best, log_mark):
                self._found += int(log_pvalue[best] < self.limits.log_mark(0, False))
            else:
                refusals += 1
        return len(self.codings) - before

    def _test(self, candidates: Candidates, least_share: float) -> np.ndarray:
        """The log p-value of each coding beside the model, or 0 if it is out of the running."""
        rows, (gain, df) = self.split.screening, np.zeros((2, len(candidates.codings)))
        for alike, columns in candidates.stacks.values():
            gain[alike], df[alike] = self._fit.gains(columns, least_share)
        if self.study.is_logistic and candidates.absent.any():
            fit, present = self._fit, ~candidates.absent
            drift = present @ fit.residuals / np.maximum(present @ fit.weights, 1e-9)
            gain /= own_information(drift, fit.y - fit.residuals, fit.weights)
        # Rows of one cluster repeat each other, as far as both y and the feature are shared.
        shared = np.array([one.between for one in candidates.codings])
        gain /= rows.repeats(shared * rows.between(self._fit.residuals))
        log_pvalue = np.where(candidates.is_open, chi2_log_tail(gain, np.maximum(df, 1.0)), 0.0)
        # A feature's dummies, which come next, must clearly beat its slope.
        slope = np.flatnonzero(np.diff(candidates.positions) == 0)
        extra = chi2_log_tail(np.diff(gain)[slope], np.maximum(np.diff(df)[slope], 1.0))
        log_pvalue[np.where((extra < LOG_PREFERS_DUMMIES) | (df[slope] == 0), slope, slope + 1)] = 0
        return log_pvalue

    def _add(self, candidates: Candidates, best: int, log_mark: float) -> bool:
        coding, fitting = candidates.codings[best], self.split.fitting
        # The fitting rows can bear terms for half their number, and a third of their clusters.
        count = 1 + self.columns.shape[1] + coding.width
        between = sum(one.width * one.between for one in [*self.codings, coding])
        if count > len(fitting) / 2 or between > BETWEEN_CLUSTERS * fitting.units:
            self.cut_short = True
            return False
        alike, columns = candidates.stacks[coding.width]
        grown = self._fit.grown(columns[np.searchsorted(alike, best)])
        # With few cases the score is too eager for a rare feature, so the likelihood decides.
        fall, df = np.array([self._fit.deviance - grown.deviance]), np.array([float(coding.width)])
        if self.study.is_logistic and chi2_log_tail(fall, df)[0] > log_mark:
            return False
        self._fit, self.codings = grown, [*self.codings, coding]
        self.values[coding.position] = values = candidates.values[coding.position].copy()
        self.columns = np.c_[self.columns, mean_filled(coding.columns(values)).T]
        if self.limits.prune is not None and 1 in candidates.stacks:
            self._prune(candidates, coding.position, self.limits.prune)
        return True

    def _prune(self, candidates: Candidates, position: int, limit: float) -> None:
        """Set aside the candidates whose one column nearly repeats that of a feature."""
        alike, columns = candidates.stacks[1]
        positions = candidates.positions[alike]
        squared = np.sum((columns[:, 0] @ columns[positions == position, 0].T) ** 2, axis=1)
        copies = positions[(squared.round(10) > limit) & candidates.is_open[alike]]
        candidates.is_open &= ~np.isin(candidates.positions, copies)
        self.copies |= dict.fromkeys(copies.tolist(), position)
