"""What every method finds for each feature, and how the blocks' findings are joined."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._backend import Array, Device, namespace, put_columns
from .summed import run_on_counts
from .tabulate import Block, Tabulator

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


def blank_untestable(scores: Scores) -> Scores:
    xp = namespace(scores.score)
    return scores._replace(
        score=xp.where(scores.testable, scores.score, 0.0),
        log_pvalue=xp.where(scores.testable, scores.log_pvalue, xp.nan),
        enriched=xp.where(scores.testable, scores.enriched, NO_CLASS),
    )


class Keeper(Protocol):
    """Takes the scores of blocks: `add(positions, sift(scores))`. Workers call only `sift`."""

    sift: Any

    def add(self, positions: np.ndarray, sifted: Any, /) -> None: ...

    def finish(self) -> Scores: ...


class AllScores:
    """Joins the scores of blocks, in input order."""

    def __init__(self, width: int, device: Device) -> None:
        self.width, self.device = width, device
        self.sift = Scores._make
        self._whole: list[Array] = []

    def add(self, positions: np.ndarray, scores: Scores) -> None:
        device, whole = self.device, self._whole
        if not whole:
            whole.extend(
                device.xp.empty(self.width, dtype=one.dtype, device=device.handle) for one in scores
            )
        first, last = int(positions[0]), int(positions[-1])
        if last - first + 1 == len(positions):
            for target, values in zip(whole, scores, strict=True):
                target[first : last + 1] = values
        else:
            index = device.put(positions)
            whole[:] = (put_columns(a, index, b) for a, b in zip(whole, scores, strict=True))

    def finish(self) -> Scores:
        return blank_untestable(Scores(*self._whole))


ScoreBlock = Callable[[Block, Any], Iterable[tuple[np.ndarray, Scores]]]


def score_blocks(tabulator: Tabulator, score: ScoreBlock, keeper: Keeper) -> Scores:
    """Join what `score(block, data)` yields: the part's columns, and their scores."""
    sift = keeper.sift

    def work(block: Block, data: Any) -> list[tuple[np.ndarray, Any]]:
        return [(block.positions(columns), sift(scores)) for columns, scores in score(block, data)]

    def collect(outcomes: list[tuple[np.ndarray, Any]]) -> None:
        for outcome in outcomes:
            keeper.add(*outcome)

    run_on_counts(tabulator, work, collect)
    return keeper.finish()
