"""Ranks the features and decides how many to keep."""

import math
from numbers import Integral
from typing import Any

from .._backend import Array, host_scalar, namespace, stable_argsort
from .._stats import adjust
from .scores import KEY_TIE, Findings, Scores, rank_key

RULES = ("fdr", "fwer", "ratio")
RULE_CORRECTIONS = {"fdr": "bh", "fwer": "holm"}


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
            adjusted = adjust(found.pvalues(), RULE_CORRECTIONS[keep])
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


def describe_rule(keep: int | str | None, alpha: float) -> str:
    """What being selected means, for a printed result."""
    if keep == "fdr":
        return f"The selected features are significant at a false discovery rate of {alpha:g}."
    if keep == "fwer":
        return f"The selected features are significant at a family-wise error rate of {alpha:g}."
    rules = {None: "the best n / ln n", "ratio": "cut at the largest ratio between two scores"}
    rule = rules[keep] if keep is None or isinstance(keep, str) else f"the best {keep:,}"
    return f'This is a shortlist, {rule}. For significant features only, use keep="fdr".'
