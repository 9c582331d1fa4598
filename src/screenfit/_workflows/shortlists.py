"""Keeps, for each of many splits, what decides which features it admits."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._backend import Array, namespace, sort_rows, stable_argsort, to_host, true_cells
from .._screen import KEY_TIE, RULE_CORRECTIONS, Findings, Scores, best_of, candidates, rank_key

RULE_BYTES = 16  # for each feature of each split, if a rule decides


class Offer(NamedTuple):
    """Some features, for some of the splits. On the host, with splits along the first axis."""

    numbers: np.ndarray  # of the splits
    positions: np.ndarray
    keys: np.ndarray  # lowest is best, and infinite where a feature cannot be tested
    values: np.ndarray | None  # what a rule needs: log p-values or scores


@dataclass(frozen=True)
class Wanted:
    """What the workers need to know to make offers."""

    keep: Any
    depth: int  # how many of the best features to list, unless a rule decides
    rank_by: str

    @property
    def by_rule(self) -> bool:
        return isinstance(self.keep, str)

    @property
    def pvalues(self) -> bool:
        return self.keep in RULE_CORRECTIONS

    def offer(self, numbers: np.ndarray, positions: np.ndarray, scores: Scores) -> Offer:
        """`scores` holds those of each of the splits, one split's after another's."""
        xp, shape = namespace(scores.testable), (len(numbers), len(positions))
        keys = xp.reshape(rank_key(scores, self.rank_by), shape)
        if self.by_rule:
            value, blank = (scores.log_pvalue, xp.nan) if self.pvalues else (scores.score, 0.0)
            values = xp.reshape(xp.where(scores.testable, value, blank), shape)
            return Offer(numbers, positions, to_host(keys), to_host(values))
        if len(positions) <= 4 * self.depth:
            return Offer(numbers, np.broadcast_to(positions, shape), to_host(keys), None)
        bound = sort_rows(keys)[:, self.depth - 1] + KEY_TIE
        split, column = true_cells((keys <= bound[:, None]) & (keys < xp.inf))
        found = to_host(xp.take(xp.reshape(keys, (-1,)), split * len(positions) + column))
        return _best_of(numbers, to_host(split), positions[to_host(column)], found, self.depth)


def _best_of(
    numbers: np.ndarray, split: np.ndarray, positions: np.ndarray, keys: np.ndarray, depth: int
) -> Offer:
    """The `depth` lowest keys of each split, ties by position, padded with infinite ones."""
    shape = (len(numbers), depth)
    best = Offer(numbers, np.zeros(shape, np.int64), np.full(shape, np.inf), None)
    by_split = np.split(split.argsort(), np.bincount(split).cumsum()[:-1])
    for at, own in enumerate(by_split):
        own = own[best_of(keys[own], positions[own], depth)]
        best.positions[at, : len(own)], best.keys[at, : len(own)] = positions[own], keys[own]
    return best


def some_scores(testable: Array, **fields: Array) -> Scores:
    """Only the fields that ranking and selection will read."""
    return Scores(**{**dict.fromkeys(Scores._fields), "testable": testable, **fields})


class Shortlists:
    """The caller adds the workers' offers."""

    def __init__(self, wanted: Wanted, splits: int, width: int) -> None:
        self.wanted = wanted
        shape = (splits, width if wanted.by_rule else wanted.depth)
        self.keys = np.full(shape, np.inf)
        self.beside = np.full(shape, np.nan) if wanted.by_rule else np.zeros(shape, np.int64)

    def add(self, offer: Offer) -> None:
        numbers = offer.numbers
        if offer.values is not None:
            for number, keys, values in zip(numbers, offer.keys, offer.values, strict=True):
                self.keys[number, offer.positions] = keys
                self.beside[number, offer.positions] = values
            return
        every_key = np.hstack([self.keys[numbers], offer.keys])
        every_position = np.hstack([self.beside[numbers], offer.positions])
        for number, keys, positions in zip(numbers, every_key, every_position, strict=True):
            best = best_of(keys, positions, self.wanted.depth)
            self.keys[number], self.beside[number] = keys[best], positions[best]

    def admitted(self, number: int, rows: int, alpha: float) -> np.ndarray:
        """The features of one split, best first. It had `rows` screening rows."""
        keys, beside = self.keys[number], self.beside[number]
        if not self.wanted.by_rule:
            return beside[keys < np.inf]
        scores = some_scores(keys < np.inf, log_pvalue=beside, score=beside)
        found = Findings(scores, None, np.zeros(0), np.zeros(0), ())
        # Only a feature under alpha can pass a correction, so the others need no rank.
        ranked = np.flatnonzero(
            beside <= np.log(alpha) + 1e-9 if self.wanted.pvalues else keys < np.inf
        )
        ranking = ranked[stable_argsort(keys[ranked], KEY_TIE)]
        return candidates(found, ranking, self.wanted.keep, rows, alpha)[0]
