"""What every method finds for each feature, and how the blocks' findings are joined."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._backend import LAST_AXIS, Array, Device, fused, namespace
from .._blocks import Concat

NO_CLASS = -1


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


@fused(LAST_AXIS)
def blank_untestable(scores: Scores) -> Scores:
    xp = namespace(scores.score)
    return scores._replace(
        score=xp.where(scores.testable, scores.score, 0.0),
        log_pvalue=xp.where(scores.testable, scores.log_pvalue, xp.nan),
        enriched=xp.where(scores.testable, scores.enriched, NO_CLASS),
    )


class Keeper(Protocol):
    """Gathers the scores of blocks. Workers call `sift(scores)`, and the caller adds the result."""

    sift: Callable[[Scores], Any]

    def add(self, positions: np.ndarray, sifted: Any, /) -> None: ...

    def finish(self) -> Scores: ...


class AllScores:
    """Keeps the scores of every feature, in input order."""

    def __init__(self, width: int, device: Device) -> None:
        self.sift: Callable[[Scores], Any] = Scores._make
        self._whole = Concat((width,), device)

    def add(self, positions: np.ndarray, scores: Scores) -> None:
        self._whole.add([positions], scores)

    def finish(self) -> Scores:
        return blank_untestable(Scores(*self._whole.arrays))
