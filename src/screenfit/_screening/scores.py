"""What every method finds for each feature, and how the blocks' findings are joined."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from .._backend.devices import Array
from .._backend.ops import put_columns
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


class Findings(NamedTuple):
    scores: Scores
    shuffled: PermutationTests | None
    used: np.ndarray  # a mask of the rows
    class_labels: np.ndarray
    notes: tuple[str, ...]  # how the input was read


ScoreBlock = Callable[[Block, Any], Iterable[tuple[np.ndarray, Scores]]]


def score_blocks(tabulator: Tabulator, score: ScoreBlock) -> Scores:
    """Join what `score(block, data)` yields: the part's columns, and their scores."""
    device, width = tabulator.scheduler.device, tabulator.features.shape[1]
    xp = device.xp
    whole: list[Array] = []

    def collect(block: Block, outcomes: list[tuple[np.ndarray, Scores]]) -> None:
        for columns, scores in outcomes:
            if not whole:
                whole.extend(
                    xp.empty(width, dtype=one.dtype, device=device.handle) for one in scores
                )
            positions = block.positions(columns)
            first, last = int(positions[0]), int(positions[-1])
            if last - first + 1 == len(positions):
                for target, values in zip(whole, scores, strict=True):
                    target[first : last + 1] = values
            else:
                index = device.put(positions)
                whole[:] = (put_columns(a, index, b) for a, b in zip(whole, scores, strict=True))

    tabulator.run(lambda block, data: list(score(block, data)), collect)
    return Scores(*whole)
