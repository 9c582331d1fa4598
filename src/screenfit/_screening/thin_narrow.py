"""2 x 2 and 3 x 2 tables, which have at most two free cells and can be listed.

When some rows are drawn from three totals, the counts are independent binomials but for their sum,
and G adds up their deviances. A 2 x 2 table's first total is 0.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .._backend.ops import special, split_mix
from .thin_memo import Margins, Null, group, ranges

MAX_CELLS = 6
TIE = 1e-4  # values of G this close are equal
MAX_G = 32.0  # no tail this far out is large enough to survive a subtraction from 1
MAX_SPREAD = 64.0  # the product of two cells' standard deviations, which sets the size of a box
MAX_TABLES = 3000  # in a whole null
TABLES_AT_ONCE = 1 << 15


class Boxes(NamedTuple):
    """For each margin, the tables whose first two counts lie in given ranges."""

    totals: np.ndarray  # (3, margins)
    drawn: np.ndarray
    low: np.ndarray  # (2, margins)
    size: np.ndarray

    def runs(self, chosen: np.ndarray) -> list[np.ndarray]:
        """The chosen margins, a few at a time."""
        (at,) = chosen.nonzero()
        work = ((self.size[0, at] + 2) * self.size[1, at]).cumsum() // TABLES_AT_ONCE
        return np.split(at, np.flatnonzero(work[1:] != work[:-1]) + 1) if at.size else []

    def tables(self, margins: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each table: which of the margins it has, its probability, and its G."""
        totals, drawn, low, size = (field[..., margins] for field in self)
        n = totals.sum(axis=0)
        lows = np.concat([low.ravel(), drawn - (low + size - 1).sum(axis=0), drawn])
        sizes = np.concat([size.ravel(), size.sum(axis=0) - 1, np.ones_like(n)])
        line, count = ranges(lows, sizes)
        total, share = np.append(totals, n).take(line), np.tile(drawn / n, 4).take(line)
        weight, deviance = _binomial(count, total, share)
        starts = (sizes.cumsum() - sizes).reshape(4, -1)

        margin, first = ranges(starts[0], size[0])
        row, second = ranges(starts[1].take(margin), size[1].take(margin))
        third = (
            (starts[0] + starts[1] + starts[2] + size.sum(axis=0) - 2).take(margin) - first
        ).take(row) - second
        outer = weight.take(first) / weight.take(starts[3]).take(margin)
        return (
            margin.take(row),
            outer.take(row) * weight.take(second) * weight.take(third),
            deviance.take(first).take(row) + deviance.take(second) + deviance.take(third),
        )


def narrow_tail(margins: Margins, margin: np.ndarray, g: np.ndarray) -> np.ndarray:
    """P(G >= g) under `margins[margin]`: 0 past MAX_G, and NaN if they are too large to list.

    This is 1 less the tables with a smaller G. Those lie in a small box about the expected counts.
    """
    first, which = group(split_mix(margin.astype(np.uint64)) + g.view(np.uint64))
    (totals, drawn), g = _oriented(margins.take(margin[first]).sides()), g.take(first)
    n = totals.sum(axis=0)
    mean = totals[:2] * (drawn / n)
    variance = mean * (1 - totals[:2] / n) * (1 - drawn / n)
    listable = (variance + 1).prod(axis=0) <= MAX_SPREAD**2
    # Bernstein's inequality: a cell that is d from its mean makes G >= d^2 / (variance + d / 3).
    reach = g / 6 + np.sqrt(g * (g / 36 + variance))
    low = np.ceil(np.maximum(mean - reach, 0)).astype(np.int64)
    boxes = Boxes(totals, drawn, low, np.minimum(mean + reach, totals[:2]).astype(int) - low + 1)
    tail = np.where(listable, 0.0, np.nan)
    for run in boxes.runs(listable & (g <= MAX_G)):
        margin, probability, found = boxes.tables(run)
        tail[run] = 1 - np.bincount(margin, probability * (found < (g[run] - TIE).take(margin)))
    return tail.take(which)


def narrow_nulls(sides: np.ndarray) -> list[Null | None]:
    """The whole null of each of `Margins.sides`, or None if it has too many tables."""
    totals, drawn = _oriented(sides)
    size = np.minimum(totals[:2], drawn) + 1
    boxes, nulls = Boxes(totals, drawn, np.zeros_like(size), size), {}
    for run in boxes.runs(size.prod(axis=0) <= MAX_TABLES):
        margin, probability, g = boxes.tables(run)
        (real,) = np.isfinite(g).nonzero()
        ends = margin.take(real).searchsorted(np.arange(run.size + 1)).tolist()
        for at, (a, b) in zip(run.tolist(), pairwise(ends), strict=True):
            nulls[at] = Null.of_atoms(g.take(real[a:b]), probability.take(real[a:b]), TIE)
    return [nulls.get(at) for at in range(drawn.size)]


def _oriented(sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The three totals of one side, and the smaller total of the other."""
    sides = np.concat([np.zeros_like(sides[..., :1]), sides[..., -3:]], axis=2)[..., -3:]
    three, two = np.where(sides[1, :, :1] > 0, sides[::-1], sides)
    return three.T, two[:, 1]


def _binomial(count: np.ndarray, total: np.ndarray, share: np.ndarray) -> list[np.ndarray]:
    """The probability of each count and its deviance, which out of range are 0 and infinity."""
    cells = np.array([count, total - count, total], float)
    ways = special("gammaln", np.maximum(cells + 1, 0))
    k_log_k = np.where(cells < 0, np.inf, cells * np.log(np.maximum(cells, 1)))
    log_likelihood = cells[0] * np.log(share) + cells[1] * np.log1p(-share)
    return [
        np.exp(ways[2] - ways[0] - ways[1] + log_likelihood),
        2 * (k_log_k[0] + k_log_k[1] - k_log_k[2] - log_likelihood),
    ]
