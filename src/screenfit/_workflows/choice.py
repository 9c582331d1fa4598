"""Walks down a split's ranking: skips near copies, and stops when the fit can bear no more."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._blocks import Scheduler
from .._screen import NO_PROXY, Pruner, default_size
from .excerpt import Excerpt
from .held_out import HeldOutDesign
from .splits import Split, Study
from .terms import Kinds, Units, plan_terms

BETWEEN_CLUSTERS = 1 / 3  # of the clusters, the most terms that may describe whole clusters

Candidates = Callable[[int], np.ndarray]  # the best so many features of a split, or all there are


@dataclass(frozen=True)
class Choice:
    split: Split
    units: Units
    design: HeldOutDesign
    skipped: np.ndarray  # near copies of a selected feature
    stand_ins: np.ndarray  # that feature, for each of them
    cut_short: bool  # whether the limit on terms ended the walk


@dataclass(frozen=True)
class Chooser:
    study: Study
    kinds: Kinds
    n_levels: np.ndarray
    keep: Any
    prune: float | None

    def choose(
        self, split: Split, candidates: Candidates, pool: Excerpt, scheduler: Scheduler
    ) -> Choice:
        """`pool` has all rows, and the columns that are likely to be needed."""
        study, rows = self.study, split.fitting
        most = most_features(self.keep, len(rows))
        depth = most if self.prune is None else most + most // 4 + 8
        while True:
            listed = candidates(depth)
            source = pool if pool.has(listed) else Excerpt(self.kinds.features, rows)
            source = replace(source, rows=rows).narrowed(listed)
            selected, proxy = self._prune(source, listed, most, scheduler)
            if len(selected) == most or len(listed) < depth:
                break
            depth *= 4

        units = Units(len(rows), None if study.clusters is None else study.clusters[rows])
        terms = plan_terms(source, selected, rows, self.kinds, units)
        count = 1 + study.covariates.shape[1] + np.arange(1, len(terms.feature) + 1)
        over = (count > len(rows) / 2) | (terms.between.cumsum() > units.count * BETWEEN_CLUSTERS)
        if cut_short := bool(over.any()):
            selected = selected[: terms.feature[over.argmax()]]
            terms = terms.take(terms.feature < len(selected))
        design = HeldOutDesign(source, selected, terms, study.covariates[rows])
        stands = np.isin(proxy, selected)
        return Choice(split, units, design, listed[stands], proxy[stands], cut_short)

    def _prune(
        self, source: Excerpt, listed: np.ndarray, most: int, scheduler: Scheduler
    ) -> tuple[np.ndarray, np.ndarray]:
        """The features kept, and the proxy of each one listed.

        Association is measured on the fitting rows, since that is where a near copy does harm.
        """
        if self.prune is None or not len(listed):
            return listed[:most], np.full(len(listed), NO_PROXY)
        used = np.zeros(source.features.shape[0], bool)
        used[source.rows] = True
        held = np.arange(len(self.n_levels)) if source.held is None else source.held
        pruner = Pruner(source.features, used, self.n_levels[held], scheduler)
        kept, proxy = pruner.walk(source.locate(listed), most, self.prune)
        proxy = proxy[source.locate(listed)]
        return held[kept], np.where(proxy == NO_PROXY, NO_PROXY, held[proxy])


def most_features(keep: Any, rows: int) -> int:
    """No fit of `rows` rows can use more features than that, whatever the rule."""
    if keep is None:
        return default_size(max(rows, 2))
    return rows if isinstance(keep, str) else min(int(keep), rows)
