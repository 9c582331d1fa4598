"""Forward selection on the screening rows of one split.

Each step adds the candidate whose terms improve the model most. Its p-value only decides when to
stop, so it need not be exact: the other rows will judge whatever is chosen.
"""

import math
from typing import NamedTuple

import numpy as np

from .._backend import chi2_log_tail, inverse_cholesky
from .._linear import LinearFit, fit_logistic, probabilities
from .study import Split, Study
from .terms import Terms, Units

BETWEEN_CLUSTERS = 1 / 3  # of the clusters, the most terms that may describe whole clusters
LOG_PREFERS_DUMMIES = math.log(0.01)
LEAST_NEW_SHARE = 1e-6  # of a candidate's variance, that the model must leave for it to count
DOUBTFUL_SHARE = 0.6  # and for one that misses the mark, which would else only blunt a neighbour
MAX_REFUSALS = 5
TOLERANCE = 1e-4  # in the deviance of a logistic fit
# The mark that a candidate must beat is set by how many noise features would beat it by chance.
CHANCE_PASSES, MORE_FOR_EACH_FOUND, MORE_FOR_DOUBTFUL = 1.0, 0.5, 10.0
MOST_DOUBTFUL = 3


class Limits(NamedTuple):
    width: int  # the number of features in X
    most: int  # features that may be selected
    prune: float | None

    def log_mark(self, found: int, doubtful: bool) -> float:
        """The p-value that the next feature must beat. It rises as features are found."""
        expected = CHANCE_PASSES + MORE_FOR_EACH_FOUND * found + MORE_FOR_DOUBTFUL * doubtful
        return math.log(min(expected / self.width, 0.5 if doubtful else 0.05))


class Candidates:
    """The features that one round proposes, with the columns of each way to code them."""

    def __init__(
        self,
        positions: np.ndarray,
        cells: np.ndarray,
        slopes: Terms,
        dummies: Terms,
        rows: np.ndarray,
    ) -> None:
        self.positions, self.cells = positions, cells
        self.open = np.ones(len(positions), bool)
        widths = np.bincount(dummies.feature, minlength=len(positions))
        has_slope = np.isin(np.arange(len(positions)), slopes.feature)
        dummies = dummies.take(~(has_slope & (widths == 1))[dummies.feature])
        self.codings = [_Coding.of(slopes, 1, cells[rows])] if len(slopes.feature) else []
        for width in np.unique(widths[dummies.feature]).tolist():
            own = dummies.take(widths[dummies.feature] == width)
            self.codings.append(_Coding.of(own, width, cells[rows]))


class _Coding(NamedTuple):
    """Features that have equally many columns, of one kind."""

    terms: Terms
    features: np.ndarray  # places among the candidates
    columns: np.ndarray  # (features, width, screening rows), each of mean 0 and length 1

    @classmethod
    def of(cls, terms: Terms, width: int, cells: np.ndarray) -> "_Coding":
        columns = terms.filled(cells).T
        columns -= columns.mean(axis=1, keepdims=True)
        largest = np.abs(columns).max(axis=1, keepdims=True)
        columns /= np.where(largest > 1e-14 * np.abs(terms.mean[:, None]), largest, np.inf)
        columns /= np.maximum(np.linalg.norm(columns, axis=1, keepdims=True), 1.0)
        return cls(terms, terms.feature[::width], columns.reshape(-1, width, len(cells)))


class _Model(NamedTuple):
    """A fit on the screening rows."""

    design: np.ndarray  # orthonormal
    basis: np.ndarray  # its span, made orthonormal under the weights, and times those weights
    weights: np.ndarray | None
    residuals: np.ndarray
    deviance: float
    log_odds: np.ndarray | float = 0.0


class Selection:
    """The features that one split has selected so far."""

    def __init__(self, study: Study, split: Split, base: np.ndarray, limits: Limits) -> None:
        """`base` has the columns of the covariates and their curves, on all rows."""
        self.study, self.split, self.limits = study, split, limits
        self.features: list[int] = []
        self.terms = Terms.join([])
        self.columns = base  # and then those of the terms
        self.cells = base[:, :0]  # of the features
        self.copies: dict[int, int] = {}  # the selected feature that stands for each pruned one
        self.cut_short = False  # whether the limit on terms kept a feature out
        # Only features that beat the first mark raise it, or else noise would let in more noise.
        self._found = 0
        self.fitting_units, self._units = (
            Units(len(rows), None if study.clusters is None else study.clusters[rows])
            for rows in (split.fitting, split.screening)
        )
        y = study.y[split.screening]
        self._y = y if study.is_logistic else (y - y.mean()) / (np.ptp(y) or 1.0)
        fit = LinearFit(base[split.screening])
        self._model = self._fit(fit.basis[:, fit.kept], 0.0)
        self._first_deviance = self._model.deviance

    @property
    def is_complete(self) -> bool:
        """Whether no more features may be added, or nothing is left for them to explain."""
        is_exact = self._model.deviance <= (
            1e-3 if self.study.is_logistic else 1e-20 * self._first_deviance
        )
        return len(self.features) >= self.limits.most or is_exact

    def grow(self, candidates: Candidates, doubtful: bool = False) -> int:
        """Add the candidates that beat the mark, or else a few `doubtful` ones. Return how many."""
        before, refusals = len(self.features), 0
        while not self.is_complete and refusals < MAX_REFUSALS and candidates.codings:
            if doubtful and len(self.features) == before + MOST_DOUBTFUL:
                break
            log_mark = self.limits.log_mark(self._found, doubtful)
            log_pvalue, coding_of = self._test(
                candidates, DOUBTFUL_SHARE if doubtful else LEAST_NEW_SHARE
            )
            best = int(np.argmin(np.where(candidates.open, log_pvalue.round(6), np.inf)))
            if not (candidates.open[best] and log_pvalue[best] < log_mark):
                break
            if self._add(candidates, best, candidates.codings[coding_of[best]], log_mark):
                self._found += int(log_pvalue[best] < self.limits.log_mark(0, False))
            else:
                candidates.open[best], refusals = False, refusals + 1
        return len(self.features) - before

    def _test(self, candidates: Candidates, least_share: float) -> tuple[np.ndarray, np.ndarray]:
        """Each candidate's log p-value beside the model, and which of the codings suits it."""
        count, model = len(candidates.positions), self._model
        gain, df, coding_of = np.zeros(count), np.zeros(count), np.zeros(count, int)
        between = self._units.between(model.residuals[:, None], np.zeros(1))[0]
        for number, coding in enumerate(candidates.codings):
            own_gain, own_df = self._gains(coding.columns, least_share)
            # Rows of one cluster repeat each other, as far as both y and the feature are shared.
            shared = between * coding.terms.between[:: coding.columns.shape[1]]
            own_gain /= 1 + shared * (len(self._y) / self._units.count - 1)
            at, chosen = coding.features, own_df > 0
            if (rivals := df[at] > 0).any():  # dummies must clearly beat a slope
                extra = chi2_log_tail(own_gain - gain[at], np.maximum(own_df - df[at], 1.0))
                chosen &= ~rivals | (extra < LOG_PREFERS_DUMMIES)
            at = at[chosen]
            gain[at], df[at], coding_of[at] = own_gain[chosen], own_df[chosen], number
        return chi2_log_tail(gain, np.maximum(df, 1.0)), coding_of

    def _gains(self, columns: np.ndarray, least_share: float) -> tuple[np.ndarray, np.ndarray]:
        """The chi-square statistic and df of each set of columns, beside the model."""
        model, (count, width, rows) = self._model, columns.shape
        cross = (columns.reshape(-1, rows) @ np.c_[model.basis, model.residuals]).reshape(
            count, width, -1
        )
        whole = (columns if model.weights is None else columns * model.weights) @ columns.mT
        gram = whole - cross[:, :, :-1] @ cross[:, :, :-1].mT
        new = gram.diagonal(0, 1, 2) > least_share * np.maximum(whole.diagonal(0, 1, 2), 1e-9)
        factor = inverse_cholesky(gram + 1e-9 * whole * np.eye(width), new)
        squares = np.nan_to_num(np.sum((cross[:, None, :, -1] @ factor) ** 2, axis=(1, 2)))
        df = new.sum(axis=1).astype(float)
        if model.weights is not None:
            return squares, df
        left = np.maximum(1 - squares / model.deviance, 1e-300)
        return -(rows - model.design.shape[1] - df / 2 - 1) * np.log(left), df

    def _add(self, candidates: Candidates, best: int, coding: _Coding, log_mark: float) -> bool:
        terms = coding.terms.take(coding.terms.feature == best)
        if not self._has_room_for(terms):
            self.cut_short = True
            return False
        own, model = coding.columns[np.flatnonzero(coding.features == best)[0]], self._model
        left = own.T - model.design @ (model.design.T @ own.T)
        vectors, sizes, _ = np.linalg.svd(left - model.design @ (model.design.T @ left), False)
        grown = self._fit(np.c_[model.design, vectors[:, sizes > 1e-4]], model.log_odds)
        # With few cases the score is too eager for a rare feature, so the likelihood decides.
        fall, df = np.array([model.deviance - grown.deviance]), np.array([float(len(own))])
        if self.study.is_logistic and chi2_log_tail(fall, df)[0] > log_mark:
            return False

        position, place = int(candidates.positions[best]), len(self.features)
        self.terms = Terms.join([self.terms, terms._replace(feature=np.full(len(own), place))])
        self.columns = np.c_[self.columns, terms.filled(candidates.cells)]
        self.cells = np.c_[self.cells, candidates.cells[:, best]]
        self.features.append(position)
        self._model, candidates.open[best] = grown, False
        self._prune(candidates, best)
        return True

    def _has_room_for(self, terms: Terms) -> bool:
        """The fitting rows can bear terms for half their number, and a third of their clusters."""
        count = 1 + self.columns.shape[1] + len(terms.feature)
        between = self.terms.between.sum() + terms.between.sum()
        return bool(
            count <= len(self.split.fitting) / 2
            and between <= BETWEEN_CLUSTERS * self.fitting_units.count
        )

    def _prune(self, candidates: Candidates, best: int) -> None:
        """Set aside the candidates that nearly repeat the one just added."""
        coding = candidates.codings[0]
        own = np.flatnonzero(coding.features == best)
        if self.limits.prune is None or coding.columns.shape[1] > 1 or not len(own):
            return
        squared = (coding.columns[:, 0] @ coding.columns[own[0], 0]) ** 2
        copies = coding.features[
            (squared.round(10) > self.limits.prune) & candidates.open[coding.features]
        ]
        candidates.open[copies] = False
        self.copies |= dict.fromkeys(candidates.positions[copies].tolist(), self.features[-1])

    def _fit(self, design: np.ndarray, start: np.ndarray | float) -> _Model:
        if not self.study.is_logistic:
            residuals = self._y - design @ (design.T @ self._y)
            return _Model(design, design, None, residuals, float(residuals @ residuals))
        fit = fit_logistic(design[None], self._y, np.True_, start, tolerance=TOLERANCE)
        mean, weights = probabilities(fit.log_odds[0])
        basis = weights[:, None] * (design @ fit.factor[0])
        return _Model(
            design, basis, weights, self._y - mean, float(fit.deviance[0]), fit.log_odds[0]
        )
