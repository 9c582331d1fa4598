"""Iterative sure independence screening (Fan and Lv 2008), on the screening rows of many splits.

A round screens all features against what a split's model leaves of y, and hands the best to forward
selection. So a feature that matters only beside others is seen once those are in. Splits share each
pass over X, and the y of a split's fitting rows never enters its rounds.

Each step of selection adds the candidate whose terms improve the model most. Its p-value only
decides when to stop, so it need not be exact: the other rows will judge whatever is chosen.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from .._backend import CPU, chi2_log_tail, f_tail, inverse_cholesky, special, to_host
from .._blocks import Scheduler, TopK
from .._data import MISSING_CODE, Part, Response, Source, Vector, read_response, some
from .._linear import LinearFit, NullModel, fit_logistic, infinite_cell, probabilities
from .._report import plural
from .._scan import TestOptions, Tests, test_models
from .._screen import (
    KEY_TIE,
    NO_PROXY,
    AllScores,
    ClassMethod,
    Findings,
    Method,
    ScreenJob,
    ScreenResult,
    Target,
    binned_residuals,
    candidates,
    correlation_scores,
    default_size,
    rank,
    rank_key,
)
from .study import Split, Study, mean_filled, standardised
from .terms import Coding, Kinds, column_reader

BETWEEN_CLUSTERS = 1 / 3  # of the clusters, the most terms that may describe whole clusters
LOG_PREFERS_DUMMIES = math.log(0.01)
LEAST_NEW_SHARE = 1e-6  # of a candidate's variance, that the model must leave for it to count
DOUBTFUL_SHARE = 0.6  # and for one that misses the mark, which would else only weaken a neighbour
MAX_REFUSALS = 5
EXACT = 1e-20  # the share of y's squares that rounding errors can leave
# The mark that a candidate must beat is set by how many noise features would beat it by chance.
CHANCE_PASSES, MORE_FOR_EACH_FOUND, MORE_FOR_DOUBTFUL = 1.0, 0.5, 10.0
MOST_DOUBTFUL = 3

MAX_ROUNDS = 12
# A round lists n / ln n features, but no more than selection can weigh quickly and in little room.
MOST_CANDIDATES, LEAST_CANDIDATES, CANDIDATE_CELLS = 200, 16, 1 << 21
RISK_GROUPS = 4
RISK_LEVEL = 0.01  # strata cost power, so the covariates must first show that they matter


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


@dataclass(frozen=True)
class Rounds:
    job: ScreenJob
    numbers: Source  # X with its text as codes, where the method needs numbers
    study: Study
    method: Method
    keep: int | str | None
    alpha: float
    limits: Limits

    def on_host(self, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        scheduler = self.job.scheduler
        return Scheduler(CPU, scheduler.workers, scheduler.progress).run(work, items)

    def select(self, splits: Sequence[Split]) -> tuple[Findings, Kinds, list[Selection]]:
        """The first split's first round, how features can be coded, and each split's selection."""
        study = self.study
        active = every = self.on_host(lambda split: Selection(study, split, self.limits), splits)
        first, lists = self._screen(active, is_first=True)
        kinds = self._kinds(first)
        for number in range(1, MAX_ROUNDS + 1):
            read = column_reader(self.job.source, np.concatenate(lists))
            step = partial(self._step, read, kinds, number)
            continues = self.on_host(step, list(zip(active, lists, strict=True)))
            if not (active := list(compress(active, continues))):
                break
            lists = self._screen(active, is_first=False)[1]
        return first, kinds, every

    def _step(
        self,
        read: Callable[[np.ndarray], np.ndarray],
        kinds: Kinds,
        number: int,
        task: tuple[Selection, np.ndarray],
    ) -> bool:
        """Let a split choose among the features listed, and say if it needs another round."""
        study, (selection, listed) = self.study, task
        listed = listed[~np.isin(listed, [*selection.values, *selection.copies])]
        listed = listed[: self._candidate_count(selection)]
        if selection.is_complete or not len(listed):
            return False
        cells = read(listed)
        if (infinite := np.isinf(cells) & kinds.has_slope[listed, None]).any():
            if len(in_use := np.argwhere((infinite & study.mask(study.usable)).T)):
                row, column = in_use[0].tolist()
                raise infinite_cell("X", row, self.job.source.name_of(listed[column]))
            cells[infinite] = np.nan
        choices = Candidates(listed, cells, kinds, selection.split)
        is_last = number == MAX_ROUNDS or len(listed) + len(selection.codings) >= self.limits.width
        # Two classes are first screened by another test, so that round is never the last.
        persists = number == 1 and study.is_logistic and bool(study.covariates.shape[1])
        if (selection.grow(choices) or persists) and not is_last:
            return not selection.is_complete
        selection.grow(choices, doubtful=True)
        return False

    def _candidate_count(self, selection: Selection) -> int:
        room = max(CANDIDATE_CELLS // len(self.study.y), LEAST_CANDIDATES)
        usual = default_size(max(len(selection.split.screening), 3))
        return min(MOST_CANDIDATES if isinstance(self.keep, str) else usual, MOST_CANDIDATES, room)

    def _kinds(self, first: Findings) -> Kinds:
        source, scores = self.job.source, first.scores
        is_text, is_coded = np.zeros((2, source.shape[1]), bool)
        for part in source.parts:
            is_coded[part.positions()] = part.labels is not None
            is_text[part.positions()] = part.labels is not None and not part.is_ordered
        if self.method.needs_numbers:
            return Kinds(~is_text, is_text, is_text)
        several = to_host(scores.n_levels) > 2
        only_levels = is_text | np.where(several, self.job.reading.as_levels, is_coded)
        return Kinds(~only_levels, only_levels | (several & ~to_host(scores.binned)), is_text)

    def _screen(
        self, selections: list[Selection], is_first: bool
    ) -> tuple[Findings, list[np.ndarray]]:
        """All scores of the first selection's round, and the best features of each one's."""
        study, skipped = self.study, max(len(one.codings) + len(one.copies) for one in selections)
        depth = max(map(self._candidate_count, selections)) + skipped
        by_classes = isinstance(self.method, ClassMethod) and (is_first or not study.is_logistic)
        targets = self.on_host(self._target if by_classes else self._model, selections)
        rank_by = "tail" if study.is_logistic and not is_first else self.method.rank_by
        rule = self.keep if isinstance(self.keep, str) else depth
        # A rule needs all the scores of each split, and each split has strata of its own.
        alone = rule != depth or (by_classes and any(one.strata is not None for one in targets))
        first, lists = None, list[np.ndarray]()
        for batch in [[one] for one in targets] if alone else [targets]:
            if by_classes:
                found, others = self._by_classes(batch, depth)
            else:
                found, others = self._by_scores(batch, depth, rank_by, is_first or rule != depth)
            rows = max(int(found.used.sum()), 2)
            admitted = candidates(found, rank(found.scores, rank_by), rule, rows, self.alpha)[0]
            first, lists = first or found, [*lists, to_host(admitted)[:depth], *others]
        assert first is not None
        return first, lists

    def _target(self, selection: Selection) -> Target:
        """The classes to screen against: those of y, or bins of what a model leaves of it."""
        study, bins, model = self.study, self.job.reading.bins, selection.model()
        if study.classes is not None and not selection.codings:
            codes = np.where(model.used, study.class_codes, MISSING_CODE)
            response = Response(codes, study.classes, False)
            if not study.covariates.shape[1] or self.method.needs_numbers:
                return Target(response)  # the Kolmogorov filter has no strata
            return _within_risk_groups(response, study.y, model)
        if not selection.columns.shape[1] or np.isnan(model.lengths[0]):
            seen = Vector(Part(np.where(model.used, study.y, np.nan)[:, None]))
            return Target(read_response(seen, bins, False))
        return Target(binned_residuals(model, study.y, bins, self.job.seed))

    def _by_classes(self, targets: list[Target], depth: int) -> tuple[Findings, list[np.ndarray]]:
        assert isinstance(self.method, ClassMethod)
        first, others = targets[0], [one.response for one in targets[1:]]
        job = replace(self.job, source=self.numbers)
        scores, lists = self.method.screen_splits(job, self.study.usable, first, others, depth)
        response, terms = first.response, plural(self.study.covariates.shape[1], "covariate term")
        notes: tuple[str, ...] = (response.describe(),)
        if first.strata is not None:
            notes += (f"tested within {first.n_strata} strata of {terms}",)
        elif self.study.covariates.shape[1] and response.binned:
            notes += (f"{terms} regressed out of y",)
        return Findings(scores, None, response.codes != MISSING_CODE, response.labels, notes), lists

    def _model(self, selection: Selection) -> NullModel:
        model = selection.model()
        if not (self.study.is_logistic and selection.codings):
            return model
        # The residuals already allow for the selected terms. Projecting those out of every feature
        # too would multiply the work, and selection does it for the few that are listed.
        covariates = replace(selection.null.covariates, values=self.study.covariates, curves=())
        fit = LinearFit(covariates.values, model.fit.weights)
        return replace(model, covariates=covariates, fit=fit, rank=int(fit.rank))

    def _by_scores(
        self, models: list[NullModel], depth: int, rank_by: str, all_tails: bool
    ) -> tuple[Findings, list[np.ndarray]]:
        """Screen by the tests of `scan`. Without `all_tails`, only the best get exact tails."""
        classes, width, scheduler = self.study.classes, self.limits.width, self.job.scheduler
        every, best = AllScores(width, scheduler.device), [TopK(depth, KEY_TIE) for _ in models[1:]]
        options = TestOptions(min_count=self.job.min_count, estimates=False)
        if not all_tails:
            least_z = -float(special("ndtri", np.array(min(depth / width, 0.025))))
            options = replace(options, least_z=least_z)

        def collect(features: np.ndarray, responses: np.ndarray, tests: Tests) -> None:
            scores = correlation_scores(tests, classes is not None)
            if not responses[0]:
                return every.add(features, scores)
            keys = to_host(rank_key(scores, rank_by))
            kept = keys < best[responses[0] - 1].bound
            return best[responses[0] - 1].add(keys[kept], features[kept])

        numbered = [replace(one, responses=np.array([at])) for at, one in enumerate(models)]
        test_models(self.numbers, numbered, options, scheduler, lambda _, tests: tests, collect)
        labels = np.zeros(0) if classes is None else classes
        read = f"2 classes ({some(labels)})" if len(labels) else "numbers"
        found = Findings(every.finish(), None, models[0].used, labels, (f"y was read as {read}",))
        return found, [kept.best()[1] for kept in best]

    def first_screen(self, found: Findings, first: Selection) -> ScreenResult:
        """The first round, as `screen` would give it for the screening rows."""
        source, method = self.numbers, self.method
        ranking, rows = rank(found.scores, method.rank_by), len(first.split.screening)
        admitted, most = candidates(found, ranking, self.keep, max(rows, 2), self.alpha)
        selected, proxy = to_host(admitted)[:most], None
        if self.limits.prune is not None:
            proxy = np.full(source.shape[1], NO_PROXY)
            proxy[list(first.copies)] = list(first.copies.values())
            selected = to_host(admitted)[: most + len(first.copies)]
            selected = selected[proxy[selected] == NO_PROXY][:most]
        notes = (*found.notes, f"{plural(len(first.split.fitting), 'row')} held out")
        found = found._replace(used=np.ones(rows, bool), notes=notes)
        job = replace(self.job, source=replace(source, shape=(rows, source.shape[1])))
        return ScreenResult.assemble(job, found, method, method.rank_by, ranking, selected, proxy)


def _within_risk_groups(response: Response, y: np.ndarray, null: NullModel) -> Target:
    """A class has no residual to bin, so rows are compared with rows of like expected y."""
    used, plain = null.used, null.covariates.fit(null.used)
    left, terms = plain.residualize(y[:, None])[:, 0], max(null.rank - 1, 1)
    fvalue = (np.var(y[used]) / np.mean(left[used] ** 2) - 1) * null.df / terms
    if not f_tail(np.array([fvalue]), terms, max(null.df, 1))[0][0] < RISK_LEVEL:
        return Target(response)
    expected = np.where(used, ((y - left) / np.std(y[used])).round(8), np.nan)
    strata = read_response(Vector(Part(expected[:, None])), RISK_GROUPS, False)
    return Target(response, strata.codes, len(strata.labels))
