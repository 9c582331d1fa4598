"""Ranks the features and decides how many to keep."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from .._backend import (
    LAST_AXIS,
    Array,
    Device,
    fused,
    host_scalar,
    namespace,
    stable_argsort,
    to_host,
)
from .._blocks import TopK
from .._stats import CORRECTIONS, adjust, adjust_rising
from .scores import Findings, Kept, PermutationTests, Scores, blank_untestable

RULES = ("fdr", "fwer", "ratio")
RULE_CORRECTIONS = {"fdr": "bh", "fwer": "holm"}
# Correlations that are equal differ in their last digits, and not alike on every device. So keys
# are counted in these units, and those within one unit tie.
KEY_UNITS = {"score": 2.0**42, "tail": 2.0**34}
KEY_TIE = 1.0


def check_keep(keep: Any) -> int | str | None:
    keep = host_scalar(keep)
    counted = isinstance(keep, Integral) and not isinstance(keep, bool) and int(keep) >= 0
    if not (counted or keep is None or (isinstance(keep, str) and keep in RULES)):
        raise ValueError(
            f"keep must be None, a whole number of features, 'fdr', 'fwer' or 'ratio'; got "
            f"{keep!r}. To keep features by significance, pass keep='fdr' with alpha."
        )
    return keep


def default_size(rows: int) -> int:
    return int(rows / math.log(rows))


def rank(scores: Scores, by: str) -> Array:
    """The positions of the features, best first. Ties go by position, and untestable ones last."""
    return stable_argsort(rank_key(scores, by), KEY_TIE)


@fused(LAST_AXIS)
def rank_key(scores: Scores, by: str) -> Array:
    """A number for each feature that is lowest for the best, and infinite if it is untestable."""
    xp = namespace(scores.score)
    key = scores.log_tail if by == "tail" else -scores.score
    return xp.where(scores.testable, key * KEY_UNITS[by], xp.inf)


def tested_pvalues(found: Findings) -> Array:
    """The p-values that the corrections adjust."""
    xp = namespace(found.scores.score)
    pvalue = xp.exp(found.scores.log_pvalue)
    if found.shuffled is not None and xp.all(xp.isnan(pvalue)):  # the Kolmogorov filter
        return found.shuffled.pvalue
    return pvalue


def candidates(
    found: Findings, ranking: Array, keep: Any, rows: int, alpha: float
) -> tuple[Array, int]:
    """The features that the rule admits, best first, and the most of them to keep."""
    xp, scores = namespace(ranking), found.scores
    if keep in ("fdr", "fwer"):
        if found.shuffled is not None and keep == "fwer":
            adjusted = found.shuffled.max_t
        elif found.kept is not None:
            adjusted = found.kept.adjusted[RULE_CORRECTIONS[keep]]
        else:
            adjusted = adjust(tested_pvalues(found), RULE_CORRECTIONS[keep])
        return ranking[xp.take(adjusted <= alpha, ranking)], ranking.shape[0]
    testable = ranking[: int(xp.count_nonzero(scores.testable))]
    if keep == "ratio":
        ordered = xp.take(scores.score, testable)
        order = stable_argsort(-ordered)
        chosen = xp.sort(order[: _steepest_drop(xp.take(ordered, order), rows)])
        return xp.take(testable, chosen), ranking.shape[0]
    return testable, default_size(rows) if keep is None else int(keep)


def _steepest_drop(falling: Array, rows: int) -> int:
    xp = namespace(falling)
    positive = int(xp.count_nonzero(falling > 0))
    last = min(rows, positive // 2)
    if last == 0:
        return positive
    return int(xp.argmax(falling[:last] / falling[1 : last + 1])) + 1


class _Sifted(NamedTuple):
    """What is kept of one block, on the host."""

    best: np.ndarray  # positions in the block
    fields: list[np.ndarray]  # of the best: the key, the p-value and then the scores
    pvalues: np.ndarray  # of all that have one
    counts: np.ndarray  # of the features that were tested, and that were cut


def _sift(top: int, rank_by: str, scores: Scores, pvalue: Array | None = None) -> _Sifted:
    xp, scores = namespace(scores.score), blank_untestable(scores)
    key = rank_key(scores, rank_by)
    pvalue = xp.exp(scores.log_pvalue) if pvalue is None else pvalue
    best = stable_argsort(key, KEY_TIE)[: min(top, key.shape[0])]
    fields = [xp.take(xp.broadcast_to(one, key.shape), best) for one in (key, pvalue, *scores)]
    masks = (scores.testable, xp.broadcast_to(scores.binned, key.shape))
    counts, pvalues = np.array([int(xp.count_nonzero(one)) for one in masks]), to_host(pvalue)
    return _Sifted(to_host(best), [*map(to_host, fields)], pvalues[~np.isnan(pvalues)], counts)


class BestScores:
    """Keeps the scores of the best features, and of the others only the p-values."""

    def __init__(self, width: int, device: Device, top: int, rank_by: str) -> None:
        self.device = device
        self.sift: Callable[..., Any] = partial(_sift, top, rank_by)
        self._best = TopK(top, KEY_TIE)  # of the key, position, p-value and scores
        self._pvalues = np.empty(width)
        self._tests, self._counts = 0, np.zeros(2, np.int64)

    def add(self, positions: np.ndarray, sifted: _Sifted) -> None:
        self._pvalues[self._tests :][: len(sifted.pvalues)] = sifted.pvalues
        self._tests += len(sifted.pvalues)
        self._counts += sifted.counts
        self._best.add(sifted.fields[0], positions[sifted.best], *sifted.fields[1:])

    def finish(self) -> Scores:
        """The scores of the best features, best first."""
        return Scores(*map(self.device.put, self._best.best()[3:]))

    def narrow(self, found: Findings) -> Findings:
        """The best of findings that cover every feature."""
        xp, width = self.device.xp, len(self._pvalues)
        self.add(np.arange(width), self.sift(found.scores, tested_pvalues(found)))
        scores, shuffled = self.finish(), found.shuffled
        if shuffled is not None:
            best = self.device.put(self._best.best()[1])
            shuffled = PermutationTests(*(xp.take(one, best) for one in shuffled))
        return found._replace(scores=scores, shuffled=shuffled)

    def kept(self, alpha: float) -> Kept:
        _, positions, own = self._best.best()[:3]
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


def describe_rule(keep: int | str | None, alpha: float) -> str:
    """What being selected means, for a printed result."""
    if keep == "fdr":
        return f"The selected features are significant at a false discovery rate of {alpha:g}."
    if keep == "fwer":
        return f"The selected features are significant at a family-wise error rate of {alpha:g}."
    rules = {None: "the best n / ln n", "ratio": "cut at the largest ratio between two scores"}
    rule = rules[keep] if keep is None or isinstance(keep, str) else f"the best {keep:,}"
    return f'This is a shortlist, {rule}. For significant features only, use keep="fdr".'
