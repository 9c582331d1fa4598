"""Screens the screening rows of many splits together.

Levels and cuts come from all rows of X, which says nothing of y. The rows held out are counted
under a class of their own, whose tables are thrown away, so their y never enters this module.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from .._backend import CPU, Array, within_job
from .._blocks import Scheduler
from .._data import MISSING_CODE, Classes, Part, Reading, Source
from .._scan import Fits, ScanJob
from .._screen import (
    AllScores,
    Block,
    Findings,
    GapScorer,
    ScreenOptions,
    TableScorer,
    Tabulator,
    run_on_counts,
    score_features,
)
from .._stats import Calibration
from .shortlists import Offer, Shortlists
from .split_scores import SplitScorer, correlation_scores
from .splits import Split, Study, as_vector

TABLE_METHODS = ("lr", "chi2", "ig")


@dataclass(frozen=True)
class SplitScreener:
    features: Source
    study: Study
    reading: Reading
    options: ScreenOptions
    scheduler: Scheduler

    def screen(self, split: Split, others: list[Split], lists: Shortlists) -> Findings:
        """All scores of one split. Those of the others go to `lists`."""
        if self.options.method in TABLE_METHODS:
            return self._by_tables(split, others, lists)
        study, by_gaps = self.study, self.options.method == "kolmogorov"
        classed = by_gaps and study.classes is not None
        if classed:  # the filter has no strata, in which to allow for covariates
            study = replace(study, covariates=study.covariates[:, :0])
        covariates = None
        if study.covariates.shape[1]:
            covariates = Source((Part(study.covariates),), study.covariates.shape, CPU)
        y, options = as_vector(study.seen(split)), replace(self.options, categorical_y=classed)
        found = score_features(
            self.features, y, None, covariates, self.reading, options, self.scheduler
        )
        if others:
            (self._by_gaps if by_gaps else self._by_correlation)(study, others, lists)
        return found

    def _by_tables(self, split: Split, others: list[Split], lists: Shortlists) -> Findings:
        study, device = self.study, self.scheduler.device
        target, note = study.target(split)
        size, strata = len(target.response.labels), target.n_strata
        codes = np.full(len(study.y), MISSING_CODE)
        codes[study.usable] = size * strata
        codes[split.screening] = target.class_codes(size)[split.screening]
        classes = Classes(codes, size * (strata + 1), device)
        tabulator = Tabulator(self.features, self.reading, classes, self.scheduler, strata + 1)
        calibration = Calibration(classes.rows, device, True)
        scorer = TableScorer(tabulator, self.options.method, calibration, self.options.min_count)
        targets = [study.target(one)[0] for one in others]
        more = SplitScorer(targets, scorer, lists.wanted) if others else None
        whole = AllScores(self.features.shape[1], device)

        def work(block: Block, data: Any) -> list[Any]:
            outcomes = []
            for piece in tabulator.pieces(block, data):
                tables, at = scorer.tables(piece), block.positions(piece.columns)
                scores = scorer.score(piece, tables.without_last_stratum())
                outcomes.append((at, scores, [] if more is None else [*more.offers(piece, at)]))
            return outcomes

        def collect(outcomes: list[Any]) -> None:
            for positions, scores, offers in outcomes:
                whole.add(positions, scores)
                for offer in offers:
                    lists.add(offer)

        if others:  # their classes are counted against the cells
            tabulator.run(work, collect, passes=len(others) // 8 + 1)
        else:
            run_on_counts(tabulator, work, collect)
        notes = (target.response.describe(), *([note] if note else []))
        used = target.response.codes != MISSING_CODE
        return Findings(whole.finish(), None, used, target.response.labels, notes)

    def _by_gaps(self, study: Study, splits: list[Split], lists: Shortlists) -> None:
        codes = np.full(len(study.y), MISSING_CODE)
        codes[study.usable] = 0
        classes = Classes(codes, 1, self.scheduler.device)
        tabulator = Tabulator(self.features, self.reading, classes, self.scheduler)
        gaps = GapScorer(tabulator, self.options.min_count)
        scorer = SplitScorer([study.target(one)[0] for one in splits], gaps, lists.wanted)

        def offers(block: Block, data: Any) -> list[Offer]:
            return [
                offer
                for columns, source in gaps.sources(block, data)
                for offer in scorer.offers(source, block.positions(columns))
            ]

        def collect(found: list[Offer]) -> None:
            for offer in found:
                lists.add(offer)

        work = partial(within_job, len(splits) * math.prod(self.features.shape), offers)
        tabulator.run(work, collect, passes=len(splits) // 8 + 1)

    def _by_correlation(self, study: Study, splits: list[Split], lists: Shortlists) -> None:
        """Each split is a response that is missing on the rows held out."""
        wanted = lists.wanted

        def finish(fits: Fits, rare: Array | None) -> Offer:
            places, numbers = map(np.arange, fits.coef.shape)
            return wanted.offer(numbers, places, correlation_scores(fits, rare, wanted.pvalues))

        def collect(features: np.ndarray, responses: np.ndarray, offer: Offer) -> None:
            lists.add(offer._replace(numbers=responses, positions=features[offer.positions]))

        y = np.stack([study.seen(split) for split in splits]).T
        cov, min_count = None if wanted.pvalues else "classical", self.options.min_count
        ScanJob(self.features, y, study.covariates, self.scheduler, cov, min_count).run(
            finish, collect
        )
