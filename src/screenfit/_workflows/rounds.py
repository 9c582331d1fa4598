"""Iterative sure independence screening (Fan and Lv 2008), on the screening rows of many splits.

A round screens all features against what a split's model leaves of y, and hands the best to forward
selection. So a feature that matters only beside others is seen once those are in. Splits share each
pass over X, and the y of a split's fitting rows never enters its rounds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from .._backend import CPU, f_tail, special, to_host
from .._blocks import Scheduler, TopK
from .._data import MISSING_CODE, Part, Response, Source, Vector, read_response, some
from .._linear import LinearFit, NullModel, infinite_cell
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
from .selection import Candidates, Limits, Selection
from .study import Split, Study
from .terms import Kinds, column_reader

MAX_ROUNDS = 12
# A round lists n / ln n features, but no more than selection can weigh quickly and in little room.
MOST_CANDIDATES, LEAST_CANDIDATES, CANDIDATE_CELLS = 200, 16, 1 << 21
THREADED_ROWS = 8000  # on fewer, a split's steps are so short that threads only fight for the GIL
RISK_GROUPS = 4
RISK_LEVEL = 0.01  # strata cost power, so the covariates must first show that they matter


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
        workers = scheduler.workers if len(self.study.y) >= THREADED_ROWS else 1
        return Scheduler(CPU, workers, scheduler.progress).run(work, items)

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
                raise infinite_cell("X", row, self.job.source.legend.cite(listed[column]))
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
        return ScreenResult.assemble(
            self.job, found, method, method.rank_by, ranking, selected, proxy
        )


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
