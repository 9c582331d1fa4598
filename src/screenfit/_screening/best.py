"""Keeps the best features of a screen as its blocks go by.

Of the others only the p-values stay, until the kept ones have been adjusted for them all.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from .._backend.devices import Array, Device, namespace, to_host
from .._backend.multiplicity import CORRECTIONS, adjust_rising
from .._backend.ops import stable_argsort
from .scores import Findings, Kept, PermutationTests, Scores, blank_untestable
from .selection import TIE, best_of, rank_key, tested_pvalues


class _Sifted(NamedTuple):
    """On the host."""

    best: np.ndarray  # positions in the block
    fields: list[np.ndarray]  # of the best: the key, the p-value and then the scores
    pvalues: np.ndarray  # of all that have one
    counts: np.ndarray  # of the features that were tested, and that were cut


def _sift(top: int, rank_by: str, scores: Scores, pvalue: Array | None = None) -> _Sifted:
    xp, scores = namespace(scores.score), blank_untestable(scores)
    key = rank_key(scores, rank_by)
    pvalue = xp.exp(scores.log_pvalue) if pvalue is None else pvalue
    best = stable_argsort(key, TIE)[: min(top, key.shape[0])]
    fields = [xp.take(xp.broadcast_to(one, key.shape), best) for one in (key, pvalue, *scores)]
    masks = (scores.testable, xp.broadcast_to(scores.binned, key.shape))
    counts, pvalues = np.array([int(xp.count_nonzero(one)) for one in masks]), to_host(pvalue)
    return _Sifted(to_host(best), [*map(to_host, fields)], pvalues[~np.isnan(pvalues)], counts)


class BestScores:
    """Stands in for `AllScores`. Workers call `sift`, and the caller adds what that returns."""

    def __init__(self, width: int, device: Device, top: int, rank_by: str) -> None:
        self.device, self.top = device, top
        self.sift = partial(_sift, top, rank_by)
        self._pieces: list[list[np.ndarray]] = []  # positions, and then `_Sifted.fields`
        self._pvalues = np.empty(width)
        self._held, self._tests, self._counts = 0, 0, np.zeros(2, np.int64)

    def add(self, positions: np.ndarray, sifted: _Sifted) -> None:
        self._pvalues[self._tests :][: len(sifted.pvalues)] = sifted.pvalues
        self._tests += len(sifted.pvalues)
        self._counts += sifted.counts
        self._pieces.append([positions[sifted.best], *sifted.fields])
        self._held += len(sifted.best)
        if self._held >= 2 * self.top:
            self._merge()

    def finish(self) -> Scores:
        """The scores of the best features, best first."""
        return Scores(*map(self.device.put, self._merge()[3:]))

    def narrow(self, found: Findings) -> Findings:
        """The best of findings that cover every feature."""
        xp, width = self.device.xp, len(self._pvalues)
        self.add(np.arange(width), self.sift(found.scores, tested_pvalues(found)))
        scores, shuffled = self.finish(), found.shuffled
        if shuffled is not None:
            best = self.device.put(self._merge()[0])
            shuffled = PermutationTests(*(xp.take(one, best) for one in shuffled))
        return found._replace(scores=scores, shuffled=shuffled)

    def kept(self, alpha: float) -> Kept:
        positions, _, own = self._merge()[:3]
        family = self._pvalues[: self._tests]
        family.sort()
        places, adjusted, passing = np.searchsorted(family, own), {}, {}  # NaN is past the end
        for method in CORRECTIONS:
            values, passing[method] = np.full(len(own), np.nan), 0
            for start, run in adjust_rising(family, method):
                inside = (places >= start) & (places < start + len(run))
                values[inside] = run[places[inside] - start]
                passing[method] += int(np.count_nonzero(run <= alpha))
            adjusted[method] = self.device.put(values)
        return Kept(positions, adjusted, passing, *self._counts.tolist())

    def _merge(self) -> list[np.ndarray]:
        fields = [np.concatenate(field) for field in zip(*self._pieces, strict=True)]
        order = best_of(fields[1], fields[0], self.top)
        self._pieces, self._held = [[field[order] for field in fields]], len(order)
        return self._pieces[0]
