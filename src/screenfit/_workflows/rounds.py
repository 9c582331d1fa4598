"""Screens, chooses and fits each split, in rounds of splits that share their passes over X."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .._backend import Array, Device, to_host
from .._blocks import Scheduler
from .._linear import ByDesign, ByResponse, each
from .._ols import OLSResult
from .._screen import Findings, candidates, rank
from .aggregate import Verdict
from .choice import Choice, Chooser, most_features
from .excerpt import Excerpt
from .split_fits import Fitter, SplitTests
from .split_screens import SplitScreener
from .splits import Split
from .terms import Kinds

ROUND_SPLITS = 64  # the most that share one pass over X
ROW_BYTES = 64  # of work space, for each row of each of those splits
SPLIT_CELL_BYTES = 16  # and for each cell of the shortlisted columns of a split being fitted
SPLIT_BYTES = 96 << 20  # beyond this, a split works in blocks


class Screened(NamedTuple):
    found: Findings
    ranking: Array
    admitted: np.ndarray  # best first


class First(NamedTuple):
    """The first split, of which everything is kept."""

    screened: Screened
    choice: Choice
    fit: OLSResult
    tests: SplitTests


@dataclass(frozen=True)
class Rounds:
    screener: SplitScreener
    fitter: Fitter
    keep: Any
    prune: float | None
    alpha: float

    def run(self, count: int, seed: int) -> tuple[First, list[Verdict]]:
        features = self.screener.features
        verdicts: list[Verdict] = []
        for splits in self._rounds(count, seed):
            depth = 2 * max(most_features(self.keep, len(one.fitting)) for one in splits) + 64
            screened, shortlists = self._screen(splits[0], splits[1:], depth)
            lists, chooser = [screened.admitted, *shortlists], self._chooser(screened.found)
            pool = Excerpt(features, np.arange(features.shape[0]))
            if shortlists and any(part.is_sparse or part.is_stored for part in features.parts):
                pool = pool.narrowed(np.concatenate([one[:depth] for one in lists]))
            if not verdicts:
                choice = self._choose(chooser, splits[0], lists[0], 0, pool)
                first = First(screened, choice, *self._first_fit(choice))
                verdicts.append(_verdict(choice, first.tests))
                splits, lists = splits[1:], lists[1:]
            verdicts += self._verdicts(chooser, splits, lists, depth, pool)
        return first, verdicts

    def _rounds(self, count: int, seed: int) -> Iterator[list[Split]]:
        study = self.screener.study
        needed = ROW_BYTES * len(study.y)
        room = self.screener.scheduler.device.work_bytes() // (2 * needed)
        size = min(ROUND_SPLITS, max(room, 1))
        for first in range(0, count, size):
            yield [study.split(seed, number) for number in range(first, min(first + size, count))]

    def _screen(
        self, split: Split, others: list[Split], depth: int
    ) -> tuple[Screened, list[np.ndarray]]:
        """One split in full, and the features that each of the others admits, up to `depth`."""
        by_rule = isinstance(self.keep, str)  # which needs all the scores of each split
        found, shortlists = self.screener.screen(split, [] if by_rule else others, depth)
        if by_rule:
            shortlists = [self._screen(one, [], depth)[0].admitted for one in others]
        ranking = rank(found.scores, self.screener.method.rank_by)
        rows = max(len(split.screening), 2)
        admitted = candidates(found, ranking, self.keep, rows, self.alpha)[0]
        return Screened(found, ranking, to_host(admitted)), shortlists

    def _chooser(self, found: Findings) -> Chooser:
        features = self.screener.features
        is_text = np.zeros(features.shape[1], bool)
        for part in features.parts:
            is_text[part.positions()] = part.labels is not None
        is_number = ~is_text
        if not self.screener.method.needs_numbers:
            is_number = to_host(found.scores.binned)
        kinds, n_levels = Kinds(features, is_number, is_text), to_host(found.scores.n_levels)
        return Chooser(self.screener.study, kinds, n_levels, self.keep, self.prune)

    def _choose(
        self,
        chooser: Chooser,
        split: Split,
        best: np.ndarray,
        depth: int,
        pool: Excerpt,
        scheduler: Scheduler | None = None,
    ) -> Choice:
        """`best` was cut off at `depth` if it is that long. Pruning seldom runs past its end."""
        whole = cache(lambda: self._screen(split, [], 0)[0].admitted)

        def candidates(count: int) -> np.ndarray:
            return (whole() if count > len(best) == depth > 0 else best)[:count]

        return chooser.choose(split, candidates, pool, scheduler or self.screener.scheduler)

    def _verdicts(
        self,
        chooser: Chooser,
        splits: list[Split],
        lists: list[np.ndarray],
        depth: int,
        pool: Excerpt,
    ) -> list[Verdict]:
        """Large splits run side by side, each on one thread."""
        scheduler = self.screener.scheduler
        alone = scheduler.alone()
        fitter = replace(self.fitter, scheduler=alone, n_jobs=1)

        def work(run: slice) -> list[Verdict]:
            choices = [
                self._choose(chooser, split, best, depth, pool, alone)
                for split, best in zip(splits[run], lists[run], strict=True)
            ]
            return [*map(_verdict, choices, fitter.test_together(choices))]

        size = min(depth, self.screener.features.shape[1])
        cells = len(self.fitter.y) * size
        room = scheduler.device.work_bytes() // min(SPLIT_CELL_BYTES * cells, SPLIT_BYTES)
        side_by_side = Scheduler(
            scheduler.device, min(scheduler.workers, max(room, 1)), scheduler.progress
        )
        runs = side_by_side.split(len(splits), 4 * cells, 16 << 20)
        return [verdict for some in side_by_side.run(work, runs) for verdict in some]

    def _first_fit(self, choice: Choice) -> tuple[OLSResult, SplitTests]:
        features, study = self.screener.features, self.screener.study
        problem = self.fitter.problem(choice, choice.design.layout(features, study.covariate_names))
        estimates, (tests,) = self.fitter.test(problem, [choice])
        home: Device = features.home
        estimates = replace(
            estimates,
            design=ByDesign(*each(estimates.design, home.put)),
            response=ByResponse(*each(estimates.response, home.put)),
        )
        return OLSResult(estimates, replace(problem, home=home), problem.device.name), tests


def _verdict(choice: Choice, tests: SplitTests) -> Verdict:
    return Verdict(choice.design.selected, tests, choice.skipped, choice.stand_ins)
