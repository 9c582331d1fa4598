"""Ranks the features and decides how many to keep."""

import math
from numbers import Integral
from typing import Any

import numpy as np

from .._backend.devices import Array, namespace
from .._backend.multiplicity import adjust
from .._backend.ops import stable_argsort
from .scores import Findings, Scores

RULES = ("fdr", "fwer", "ratio")
RULE_CORRECTIONS = {"fdr": "bh", "fwer": "holm"}
# Correlations that are equal differ in their last digits, and not alike on every device. So keys
# are counted in these units, and those within one unit tie.
KEY_UNITS = {"score": 2.0**42, "tail": 2.0**34}
TIE = 1.0


def check_keep(keep: Any) -> None:
    counted = isinstance(keep, Integral) and not isinstance(keep, bool) and int(keep) >= 0
    if not (counted or keep is None or (isinstance(keep, str) and keep in RULES)):
        raise ValueError(
            f"keep must be None, a whole number of features, 'fdr', 'fwer' or 'ratio'; got "
            f"{keep!r}. To keep features by significance, pass keep='fdr' with alpha."
        )


def default_size(rows: int) -> int:
    return int(rows / math.log(rows))


def rank(scores: Scores, by: str) -> Array:
    """Best first, ties by index, and what cannot be tested last."""
    return stable_argsort(rank_key(scores, by), TIE)


def rank_key(scores: Scores, by: str) -> Array:
    xp = namespace(scores.score)
    key = scores.log_tail if by == "tail" else -scores.score
    return xp.where(scores.testable, key * KEY_UNITS[by], xp.inf)


def best_of(keys: np.ndarray, positions: np.ndarray, count: int) -> np.ndarray:
    """Which of some features rank first, given their keys and their positions in X."""
    by_position = positions.argsort(kind="stable")
    return by_position[stable_argsort(keys[by_position], TIE)[:count]]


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
