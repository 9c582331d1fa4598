"""What every method finds for each feature, and how the blocks' findings are joined."""

from typing import NamedTuple

import numpy as np

from .._backend import LAST_AXIS, Array, Device, fused, namespace, stable_argsort, to_host
from .._blocks import Concat, TopK
from .._stats import CORRECTIONS, adjust_rising

NO_CLASS = -1
# Correlations that are equal differ in their last digits, and not alike on every device. So the
# keys that rank features are counted in these units, and those within one unit tie.
KEY_UNITS = {"score": 2.0**42, "tail": 2.0**34}
KEY_TIE = 1.0


class Scores(NamedTuple):
    """One entry for each feature. Within a block, one entry may stand for all."""

    score: Array
    statistic: Array
    df: Array
    log_pvalue: Array
    log_tail: Array  # orders the features when they are ranked by tail
    scale: Array  # statistic / scale is comparable among features with one df
    n_obs: Array
    n_levels: Array
    binned: Array
    enriched: Array  # a class's number
    testable: Array


class PermutationTests(NamedTuple):
    pvalue: Array
    max_t: Array


class Kept(NamedTuple):
    """The best features of a screen that dropped the others."""

    positions: np.ndarray  # best first
    adjusted: dict[str, Array]  # their p-values under each correction, for all features
    passing: dict[str, int]  # how many of all features pass each correction
    tested: int
    cut: int  # how many of all features were cut into intervals


class Findings(NamedTuple):
    scores: Scores
    shuffled: PermutationTests | None
    used: np.ndarray  # a mask of the rows
    class_labels: np.ndarray
    notes: tuple[str, ...]  # how the input was read
    kept: Kept | None = None  # if there is one, the arrays have only those features

    def pvalues(self) -> Array:
        """The p-values that the corrections adjust."""
        xp = namespace(self.scores.score)
        pvalue = xp.exp(self.scores.log_pvalue)
        if self.shuffled is not None and xp.all(xp.isnan(pvalue)):  # the Kolmogorov filter
            return self.shuffled.pvalue
        return pvalue


@fused(LAST_AXIS)
def blank_untestable(scores: Scores) -> Scores:
    xp = namespace(scores.score)
    return scores._replace(
        score=xp.where(scores.testable, scores.score, 0.0),
        log_pvalue=xp.where(scores.testable, scores.log_pvalue, xp.nan),
        enriched=xp.where(scores.testable, scores.enriched, NO_CLASS),
    )


@fused(LAST_AXIS)
def rank_key(scores: Scores, by: str) -> Array:
    """A number for each feature that is lowest for the best, and infinite if it is untestable."""
    xp = namespace(scores.score)
    key = scores.log_tail if by == "tail" else -scores.score
    return xp.where(scores.testable, key * KEY_UNITS[by], xp.inf)


class AllScores:
    """Keeps the scores of every feature, in input order."""

    def __init__(self, width: int, device: Device) -> None:
        self._whole = Concat((width,), device)

    def add(self, positions: np.ndarray, scores: Scores) -> None:
        self._whole.add([positions], scores)

    def finish(self) -> Scores:
        return blank_untestable(Scores(*self._whole.arrays))


class BestScores:
    """Keeps the scores of the `top` features, and of the others only the p-values."""

    def __init__(self, width: int, device: Device, top: int, rank_by: str) -> None:
        self.device, self.rank_by = device, rank_by
        self._best = TopK(top, KEY_TIE)  # of the key, position, p-value and scores
        self._pvalues, self._filled = np.empty(width), 0
        self._tested = self._cut = 0

    def add(self, positions: np.ndarray, scores: Scores, pvalue: Array | None = None) -> None:
        """`pvalue` stands in for that of the scores, where they have none."""
        xp, scores = self.device.xp, blank_untestable(scores)
        key = rank_key(scores, self.rank_by)
        pvalue = xp.exp(scores.log_pvalue) if pvalue is None else pvalue
        best = stable_argsort(key, KEY_TIE)[: min(self._best.count or 0, len(positions))]
        fields = [xp.broadcast_to(one, key.shape) for one in (key, pvalue, *scores)]
        key, *rest = (to_host(xp.take(one, best)) for one in fields)
        self._best.add(key, positions[to_host(best)], *rest)
        known = to_host(pvalue[~xp.isnan(pvalue)])
        self._pvalues[self._filled :][: len(known)] = known
        self._filled += len(known)
        self._tested += int(xp.count_nonzero(scores.testable))
        self._cut += int(xp.count_nonzero(xp.broadcast_to(scores.binned, pvalue.shape)))

    def finish(self) -> Scores:
        """The scores of the best features, best first."""
        return Scores(*map(self.device.put, self._best.best()[3:]))

    def narrow(self, found: Findings) -> Findings:
        """The best of findings that cover every feature."""
        xp, width = self.device.xp, len(self._pvalues)
        self.add(np.arange(width), found.scores, found.pvalues())
        scores, shuffled = self.finish(), found.shuffled
        if shuffled is not None:
            best = self.device.put(self._best.best()[1])
            shuffled = PermutationTests(*(xp.take(one, best) for one in shuffled))
        return found._replace(scores=scores, shuffled=shuffled)

    def kept(self, alpha: float) -> Kept:
        """The best features' p-values, adjusted for all the features that were screened."""
        _, positions, own = self._best.best()[:3]
        family = self._pvalues[: self._filled]
        family.sort()
        places, adjusted, passing = np.searchsorted(family, own), {}, {}  # NaN is past the end
        for method in CORRECTIONS:
            values, passing[method] = np.full(len(own), np.nan), 0
            for start, some in adjust_rising(family, method):
                inside = (places >= start) & (places < start + len(some))
                values[inside] = some[places[inside] - start]
                passing[method] += int(np.count_nonzero(some <= alpha))
            adjusted[method] = self.device.put(values)
        return Kept(positions, adjusted, passing, self._tested, self._cut)


Keeper = AllScores | BestScores
