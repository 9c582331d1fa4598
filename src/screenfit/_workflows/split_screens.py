"""Screens the screening rows of many splits together. The y of rows held out never enters."""

from dataclasses import dataclass, replace

import numpy as np

from .._backend import CPU, Array, to_host
from .._blocks import Scheduler, TopK
from .._data import MISSING_CODE, Part, Source
from .._scan import Fits, ScanJob
from .._screen import KEY_TIE, KEY_UNITS, AllScores, ClassMethod, Findings, Method, ScreenJob, rank
from .splits import Split, Study, as_vector


@dataclass(frozen=True)
class SplitScreener:
    job: ScreenJob
    study: Study
    method: Method

    @property
    def features(self) -> Source:
        return self.job.source

    @property
    def scheduler(self) -> Scheduler:
        return self.job.scheduler

    def screen(
        self, split: Split, others: list[Split], depth: int
    ) -> tuple[Findings, list[np.ndarray]]:
        """All scores of one split, and the best `depth` features of each of the others."""
        study, method = self.study, self.method
        if not isinstance(method, ClassMethod):
            covariates = None
            if study.covariates.shape[1]:
                covariates = Source((Part(study.covariates),), study.covariates.shape, CPU)
            keeper = AllScores(self.features.shape[1], self.scheduler.device)
            job = replace(self.job, categorical_y=False)
            found = method.screen(job, as_vector(study.seen(split)), None, covariates, keeper)
            return found, self._by_correlation(others, depth) if others else []
        if method.needs_numbers and study.classes is not None:  # the filter has no strata
            study = replace(study, covariates=study.covariates[:, :0])
        (target, note), targets = study.target(split), [study.target(one)[0] for one in others]
        together = [one.response for one in targets if one.strata is None]
        scores, lists = method.screen_splits(self.job, study.usable, target, together, depth)
        for at, one in enumerate(targets):
            if one.strata is not None:
                own = method.screen_splits(self.job, study.usable, one, [], depth)[0]
                best = rank(own, method.rank_by)
                lists.insert(at, to_host(best)[to_host(own.testable)[to_host(best)]][:depth])
        notes = (target.response.describe(), *([note] if note else []))
        used = target.response.codes != MISSING_CODE
        return Findings(scores, None, used, target.response.labels, notes), lists

    def _by_correlation(self, splits: list[Split], depth: int) -> list[np.ndarray]:
        """Each split is a response that is missing on the rows held out."""
        best = [TopK(depth, KEY_TIE) for _ in splits]

        def finish(fits: Fits, rare: Array | None) -> np.ndarray:
            tested = (fits.df > 0) if rare is None else (fits.df > 0) & ~rare
            keys = -np.abs(to_host(fits.correlation)) * KEY_UNITS["score"]
            return np.where(to_host(tested)[:, None], keys, np.nan).T

        def collect(features: np.ndarray, responses: np.ndarray, keys: np.ndarray) -> None:
            for number, own in zip(responses, keys, strict=True):
                best[number].add(own[own == own], features[own == own])

        y = np.stack([self.study.seen(split) for split in splits]).T
        ScanJob(
            self.features, y, self.study.covariates, self.scheduler, "classical", self.job.min_count
        ).run(finish, collect)
        return [kept.best()[1] for kept in best]
