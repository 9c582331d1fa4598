"""Iterative sure independence screening (Fan and Lv 2008), for many splits at a time.

A round screens all features against what a split's model leaves of y, and offers the best to
forward selection. So a feature that matters only beside others is seen once those are in. Splits
share each pass over X, and the y of a split's fitting rows never enters its rounds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from .._backend import CPU, Device, f_tail, special, to_host
from .._blocks import Scheduler, TopK
from .._data import MISSING_CODE, Part, Response, Source, Vector, read_response, some
from .._linear import (
    Covariates,
    LinearFit,
    NullModel,
    fit_classes,
    fit_numbers,
    infinite_cell,
    null_device,
)
from .._report import plural
from .._scan import TestOptions, Tests, test_models
from .._screen import (
    KEY_TIE,
    AllScores,
    ClassMethod,
    Findings,
    Method,
    ScreenJob,
    Target,
    binned_residuals,
    candidates,
    correlation_scores,
    default_size,
    rank,
    rank_key,
)
from .columns import ColumnReader
from .selection import Candidates, Limits, Selection
from .study import Split, Study
from .terms import Kinds, plan_terms

MAX_ROUNDS = 12
# A round offers n / ln n features, but no more than selection can weigh quickly and in little room.
MOST_CANDIDATES, LEAST_CANDIDATES, CANDIDATE_CELLS = 200, 16, 1 << 21
RISK_GROUPS = 4
RISK_LEVEL = 0.01  # strata cost power, so the covariates must first show that they matter


@dataclass(frozen=True)
class Rounds:
    job: ScreenJob
    numbers: Source  # X with its text as codes, where the method needs numbers
    study: Study
    method: Method
    keep: Any
    alpha: float
    limits: Limits

    def select(self, splits: Sequence[Split]) -> tuple[Findings, Kinds, list[Selection]]:
        """The first split's first round, how features can be coded, and each split's selection."""
        study, on_host = self.study, Scheduler(CPU, self.job.scheduler.workers, progress=False)
        nulls = on_host.run(lambda split: self._null_model(split.screening), splits)
        bases = [study.covariates if one is None else one.covariates.values for one in nulls]
        every = [Selection(study, *pair, self.limits) for pair in zip(splits, bases, strict=True)]
        first, lists = self._screen(every, nulls, is_first=True)
        kinds, active = self._kinds(first), every
        for number in range(1, MAX_ROUNDS + 1):
            reader = ColumnReader(self.job.source, np.concatenate(lists))
            # Two classes are first screened by another test, so that round is never the last.
            persists = number == 1 and study.is_logistic and bool(study.covariates.shape[1])
            step = partial(self._step, reader, kinds, persists, number == MAX_ROUNDS)
            grew = on_host.run(step, list(zip(active, lists, strict=True)))
            if not (active := [one for one, more in zip(active, grew, strict=True) if more]):
                break
            lists = self._screen(active, [None] * len(active), is_first=False)[1]
        return first, kinds, every

    def _null_model(self, rows: np.ndarray) -> NullModel | None:
        return self.study.null_model(rows) if self.study.covariates.shape[1] else None

    def _step(
        self,
        reader: ColumnReader,
        kinds: Kinds,
        persists: bool,
        is_last: bool,
        offer: tuple[Selection, np.ndarray],
    ) -> bool:
        """Let a split choose among the features on offer, and say if it needs another round."""
        selection, listed = offer
        listed = listed[~np.isin(listed, [*selection.features, *selection.copies])]
        listed = listed[: self._candidate_count(selection)]
        if selection.is_complete or not len(listed):
            return False
        split, cells = selection.split, reader.read(listed)
        if (infinite := np.isinf(cells) & kinds.has_slope[listed]).any():
            if (infinite := infinite & self.study.mask(self.study.usable)[:, None]).any():
                row, column = np.argwhere(infinite)[0].tolist()
                raise infinite_cell("X", row, self.job.source.name_of(listed[column]))
            cells[np.isinf(cells)] = np.nan
        terms = plan_terms(cells[split.fitting], kinds.take(listed), selection.fitting_units)
        offered = Candidates(listed, cells, *terms, split.screening)
        has_all = len(listed) + len(selection.features) >= self.limits.width
        if (selection.grow(offered) or persists) and not (is_last or has_all):
            return not selection.is_complete
        selection.grow(offered, doubtful=True)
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
        n_levels = to_host(scores.n_levels)
        if self.method.needs_numbers:
            return Kinds(~is_text, is_text, is_text)
        only_levels = is_text | (
            (self.job.reading.as_levels | is_coded & (n_levels < 3)) & (is_coded | (n_levels > 2))
        )
        return Kinds(
            ~only_levels, only_levels | (~to_host(scores.binned) & (n_levels > 2)), is_text
        )

    def _screen(
        self, selections: list[Selection], nulls: list[NullModel | None], is_first: bool
    ) -> tuple[Findings, list[np.ndarray]]:
        """All scores of the first selection's round, and the best features of each one's."""
        depth = max(
            self._candidate_count(one) + len(one.features) + len(one.copies) for one in selections
        )
        pairs = list(zip(selections, nulls, strict=True))
        on_host = Scheduler(CPU, self.job.scheduler.workers, progress=False)
        targets: list[Any]
        if isinstance(self.method, ClassMethod) and (is_first or not self.study.is_logistic):
            targets = on_host.run(lambda pair: self._target(*pair), pairs)
            screen: Any = self._by_classes
            alone = any(target.strata is not None for target in targets)
        else:
            targets = [self._model(one, is_first) for one in selections]
            screen, alone = partial(self._by_scores, is_first=is_first), False
        # A rule needs all the scores of each split, and each split has strata of its own.
        batches = [[one] for one in targets] if alone or isinstance(self.keep, str) else [targets]
        first, lists = None, list[np.ndarray]()
        for batch in batches:
            found, rank_by, others = screen(batch, depth)
            rule = self.keep if isinstance(self.keep, str) else depth
            rows = max(int(found.used.sum()), 2)
            admitted = candidates(found, rank(found.scores, rank_by), rule, rows, self.alpha)[0]
            first, lists = first or found, [*lists, to_host(admitted)[:depth], *others]
        assert first is not None
        return first, lists

    def _by_classes(
        self, targets: list[Target], depth: int
    ) -> tuple[Findings, str, list[np.ndarray]]:
        assert isinstance(self.method, ClassMethod)
        first, others = targets[0], [one.response for one in targets[1:]]
        job = replace(self.job, source=self.numbers)
        scores, lists = self.method.screen_splits(job, self.study.usable, first, others, depth)
        response, terms = first.response, self.study.covariates.shape[1]
        notes = [response.describe()]
        if first.strata is not None:
            notes.append(
                f"tested within {first.n_strata} strata of {plural(terms, 'covariate term')}"
            )
        elif terms and response.binned:
            notes.append(f"{plural(terms, 'covariate term')} regressed out of y")
        found = Findings(
            scores, None, response.codes != MISSING_CODE, response.labels, tuple(notes)
        )
        return found, self.method.rank_by, lists

    def _target(self, selection: Selection, null: NullModel | None) -> Target:
        """The classes to screen against: those of y, or bins of what a model leaves of it."""
        study, bins, rows = self.study, self.job.reading.bins, selection.split.screening
        used = study.mask(rows)
        if study.classes is not None and not selection.features:
            response = Response(
                np.where(used, study.class_codes, MISSING_CODE), study.classes, False
            )
            if null is None or self.method.needs_numbers:  # the Kolmogorov filter has no strata
                return Target(response)
            return _within_risk_groups(response, study.y, null)
        if selection.features:
            null = self._fitted(selection, CPU, plain=True)
        if null is None or np.isnan(null.lengths[0]):
            seen = Vector(Part(np.where(used, study.y, np.nan)[:, None]))
            return Target(read_response(seen, bins, False))
        return Target(binned_residuals(null, study.y, bins, self.job.seed))

    def _model(self, selection: Selection, is_first: bool) -> NullModel:
        device = null_device(self.job.scheduler.device, *selection.columns.shape)
        model = self._fitted(selection, device, plain=not is_first)
        if not (self.study.is_logistic and selection.features):
            return model
        # The residuals already allow for the selected terms. Projecting those out of every feature
        # too would multiply the work, and selection does it for the few that are offered.
        names = self.study.covariate_layout.names
        covariates = Covariates(device.put(self.study.covariates), names, None, model.used)
        fit = LinearFit(covariates.values, model.fit.weights)
        return replace(model, covariates=covariates, fit=fit, rank=int(fit.rank))

    def _fitted(self, selection: Selection, device: Device, plain: bool) -> NullModel:
        """The selection's model on its screening rows. Unless `plain`, its noise is studied too."""
        used, scheduler = self.study.mask(selection.split.screening), Scheduler(device, 1)
        names = ("",) * selection.columns.shape[1]
        covariates = Covariates(device.put(selection.columns), names, None, used)
        y = device.put(self.study.y)
        if self.study.is_logistic:
            return fit_classes(y, covariates, used, scheduler, plain=True)
        return next(fit_numbers(y[:, None], covariates, used, scheduler, plain))

    def _by_scores(
        self, models: list[NullModel], depth: int, is_first: bool
    ) -> tuple[Findings, str, list[np.ndarray]]:
        """Screen by the tests of `scan`. Only those that may be among the best get exact tails."""
        study, width, device = self.study, self.limits.width, self.job.scheduler.device
        rank_by = "tail" if study.is_logistic and not is_first else "score"
        every, best = AllScores(width, device), [TopK(depth, KEY_TIE) for _ in models[1:]]
        options = TestOptions(min_count=self.job.min_count, estimates=False)
        if not (is_first or isinstance(self.keep, str)):
            least_z = -float(special("ndtri", np.array(min(depth / width, 0.025))))
            options = replace(options, least_z=least_z)

        def collect(features: np.ndarray, responses: np.ndarray, tests: Tests) -> None:
            scores = correlation_scores(tests, study.classes is not None)
            if not responses[0]:
                return every.add(features, scores)
            keys = to_host(rank_key(scores, rank_by))
            kept = keys < best[responses[0] - 1].bound
            return best[responses[0] - 1].add(keys[kept], features[kept])

        numbered = [replace(one, responses=np.array([at])) for at, one in enumerate(models)]
        test_models(
            self.numbers, numbered, options, self.job.scheduler, lambda _, tests: tests, collect
        )
        labels = np.zeros(0) if study.classes is None else study.classes
        read = f"2 classes ({some(labels)})" if len(labels) else "numbers"
        found = Findings(every.finish(), None, models[0].used, labels, (f"y was read as {read}",))
        return found, rank_by, [kept.best()[1] for kept in best]


def _within_risk_groups(response: Response, y: np.ndarray, null: NullModel) -> Target:
    """A class has no residual to bin, so rows are compared with rows of like expected y."""
    used, plain = null.used, LinearFit(null.covariates.values, null.used.astype(float))
    left, terms = plain.residualize(y[:, None])[:, 0], max(null.rank - 1, 1)
    fvalue = (np.var(y[used]) / np.mean(left[used] ** 2) - 1) * null.df / terms
    if not f_tail(np.array([fvalue]), terms, max(null.df, 1))[0][0] < RISK_LEVEL:
        return Target(response)
    expected = np.where(used, ((y - left) / np.std(y[used])).round(8), np.nan)
    strata = read_response(Vector(Part(expected[:, None])), RISK_GROUPS, False)
    return Target(response, strata.codes, len(strata.labels))
