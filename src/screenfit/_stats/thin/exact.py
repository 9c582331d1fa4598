"""The exact null of G under fixed margins, when few observations lie outside the largest row.

Those observations are dealt to the columns in turn. A column of c rows that gets counts k, K in
all, has c! / ((c - K)! prod k!) ways to, and adds a term to G that does not involve the row totals.
So margins with the same columns share one recursion. Partial tables that leave the same counts to
deal, with nearly the same G, are merged.

When some rows are drawn from three totals, the counts are independent binomials but for their sum,
and G adds up their deviances. A 2 x 2 table's first total is 0.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..._backend import special, split_mix
from .margins import Margins, Null, group, ranges
from .saddlepoint import FEW_IN_SMALL_ROWS, TINY_TABLE

MERGE_WIDTH = 0.25  # partial tables merge, at their mean G, within intervals of this width
MAX_TABLES = 6000  # so few are worth listing even if none merge
MAX_WORK = 40_000
FEW_STATES = 15
MAX_STEPS = 600
WAYS_SCALE = 20.0  # ways shrink by this / n for each observation, which keeps them in range
TABLES_AT_ONCE = 1 << 17

MAX_CELLS = 6
TIE = 1e-4  # values of G this close are equal
MAX_G = 32.0  # no tail this far out is large enough to survive a subtraction from 1
MAX_SPREAD = 64.0  # the product of two cells' standard deviations, which sets the size of a box
MAX_NARROW_TABLES = 3000  # in a whole null
NARROW_TABLES_AT_ONCE = 1 << 15


class Partial(NamedTuple):
    """Partly filled tables. A family is the margins that differ only in their two largest rows."""

    family: np.ndarray
    left: np.ndarray  # (rows but the largest, tables): what the family's largest has yet to deal
    weight: np.ndarray
    g: np.ndarray  # but for a constant

    def take(self, index: np.ndarray) -> "Partial":
        return Partial(*(field.take(index, axis=-1) for field in self))

    def join(self, other: "Partial") -> "Partial":
        return Partial(*(np.concat(pair, axis=-1) for pair in zip(self, other, strict=True)))


def few_atoms(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Which margins the recursion is quick on, of those with at most MAX_STATES.

    Totals are sorted, and may start with zeros.
    """
    dealt = np.minimum(rows[:, :-1], columns[:, :-1].sum(axis=1)[:, None])  # before the last column
    total = dealt.sum(axis=1)
    log_tables = np.minimum(_log_ways(rows, columns), _log_ways(columns, rows))
    moves = (dealt + 1) * np.minimum(dealt / 2 + 1, columns[:, -2:-1] + 1)
    steps = np.count_nonzero(_steps_needed(columns[:, :-1], total)[0], axis=1)
    # The values of G that merged tables take grow with the total, and more slowly on a lattice.
    lattice = np.count_nonzero(np.diff(columns, prepend=0), axis=1) == 1
    work = moves.prod(axis=1) * total * steps / np.where(lattice, 3, 1)
    # More work is worth it where the saddlepoint is least accurate.
    few_values = (total <= FEW_IN_SMALL_ROWS) | ((dealt + 1.0).prod(axis=1) <= FEW_STATES)
    most_work = MAX_WORK * np.where(few_values | (rows.sum(axis=1) <= TINY_TABLE), 4, 1)
    quick = (log_tables < np.log(MAX_TABLES + 0.5)) | (work <= most_work)
    return quick & (steps <= MAX_STEPS)


def exact_nulls(rows: np.ndarray, columns: np.ndarray) -> list[Null]:
    """The null of each margin. Totals are sorted, and `columns` may start with zeros."""
    first, family = group(Margins(rows.T[:-2], columns.T).fingerprints())
    most = rows[first, :-1]
    np.maximum.at(most[:, -1], family, rows[:, -2])
    nulls: dict[int, Null] = {}
    # About how many partial tables a step makes.
    work = np.prod((most + 1) * (most + 2) // 2, axis=1) * most.sum(axis=1) * 8
    starts = np.flatnonzero(np.diff(work.cumsum() // TABLES_AT_ONCE, prepend=-1, append=-1))
    for start, stop in pairwise(starts.tolist()):
        batch = slice(start, stop)
        (members,) = ((family >= start) & (family < stop)).nonzero()
        tables = _deal(most[batch], columns[first[batch]])
        spare = most[family[members], -1] - rows[members, -2]
        found = _finish(tables, family[members] - start, spare, rows[members], columns[members])
        nulls.update(zip(members.tolist(), found, strict=True))
    return [nulls[at] for at in range(len(rows))]


def _log_ways(totals: np.ndarray, others: np.ndarray) -> np.ndarray:
    """ln of the ways to share out all totals but the largest, which bounds the number of tables."""
    dealt, places = totals[:, :-1], np.count_nonzero(others, axis=1)[:, None]
    return -(np.log(dealt + places) + special("betaln", dealt + 1.0, places)).sum(axis=1)


def _steps_needed(columns: np.ndarray, total: np.ndarray) -> tuple[np.ndarray, ...]:
    """Which columns take a step, how many equal ones follow each, and how many go before it.

    Among equal columns, no more can get an observation than there are to deal.
    """
    place = np.arange(columns.shape[1])
    starts = np.diff(columns, prepend=-1) > 0
    before = place - np.maximum.accumulate(starts * place, axis=1)
    stops = np.where(np.roll(starts, -1, axis=1), place, place[-1])
    after = np.minimum.accumulate(stops[:, ::-1], axis=1)[:, ::-1] - place
    return (columns > 0) & (after < total[:, None]), after, before


def _deal(most: np.ndarray, columns: np.ndarray) -> Partial:
    """Each way to fill all columns but the last with at most `most`, in the order of the families.

    With f the ways to put something in one column, r equal columns make (1 + f)^r. Horner's rule
    takes its terms from the highest power that can occur.
    """
    count, total = len(most), most.sum(axis=1)
    needed, after, before = _steps_needed(columns[:, :-1], total)
    # A family with fewer steps starts with idle ones.
    steps = needed.argsort(axis=1, kind="stable")[:, -needed.sum(axis=1).max() :]
    needed, after, before, size = (
        np.take_along_axis(one, steps, axis=1).T for one in (needed, after, before, columns)
    )
    factor, fresh = needed * (before + 1) / (after + 1), (before == 0) | (after == total - 1)
    dealt = np.arange(total.max() + 1)
    ways, gain = _column_terms(size[..., None], dealt, columns.sum(axis=1)[:, None])
    ways *= factor[..., None] * (dealt > 0)
    cell_ways, cell_gain = _cell_terms(dealt)

    base = tables = Partial(np.arange(count), most.T, np.ones(count), np.zeros(count))
    for step in range(len(size)):
        if fresh[step].all():
            base = tables
        elif fresh[step].any():
            kept = base.take(np.flatnonzero(~fresh[step].take(base.family)))
            base = kept.join(tables.take(np.flatnonzero(fresh[step].take(tables.family))))
        entry, room = tables.family * dealt.size, size[step].take(tables.family)
        for row in range(most.shape[1]):
            parent, k = ranges(0, np.minimum(tables.left[row], room) + 1)
            tables, entry = tables.take(parent), entry.take(parent) + k
            room = room.take(parent) - k if row + 1 < most.shape[1] else room
            tables.left[row] -= k
            tables.weight[:] *= cell_ways.take(k)
            tables.g[:] += cell_gain.take(k)
        tables.weight[:] *= ways[step].take(entry)
        tables.g[:] += gain[step].take(entry)
        tables = _merge(tables.join(base), most.max(axis=0))
    return tables


def _finish(
    tables: Partial, family: np.ndarray, spare: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> list[Null]:
    """The last column takes what is left. A margin has `spare` less to deal than its family."""
    edges = tables.family.searchsorted(np.arange(family.max() + 2))
    margin, index = ranges(edges.take(family), np.diff(edges).take(family))
    left = tables.left.take(index, axis=1)
    left[-1] -= spare.take(margin)
    (fits,) = ((left[-1] >= 0) & (left.sum(axis=0) <= columns[:, -1].take(margin))).nonzero()
    margin, index, left = margin.take(fits), index.take(fits), left.take(fits, axis=1)

    total, n = rows[:, :-1].sum(axis=1), rows.sum(axis=1)
    dealt = np.arange(total.max() + 1)
    ways, gain = _column_terms(columns[:, -1:], dealt, n[:, None])
    cell_ways, cell_gain = _cell_terms(dealt)
    # G is 0 for a table of one column.
    gain -= (_column_terms(n, total, n)[1] + cell_gain.take(rows[:, :-1]).cumsum(axis=1)[:, -1])[
        :, None
    ]
    entry = margin * dealt.size + left.sum(axis=0)
    weight = tables.weight.take(index) * ways.take(entry) * cell_ways.take(left).prod(axis=0)
    g = tables.g.take(index) + gain.take(entry) + cell_gain.take(left).sum(axis=0)
    ends = margin.searchsorted(np.arange(len(rows) + 1)).tolist()
    return [Null.of_atoms(g[a:b], weight[a:b], MERGE_WIDTH) for a, b in pairwise(ends)]


def _cell_terms(k: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What a count adds to a table's ways and to G."""
    k = k.astype(float)
    return np.exp(k * np.log(WAYS_SCALE) - special("gammaln", k + 1)), 2 * special("xlogy", k, k)


def _column_terms(size: np.ndarray, dealt: np.ndarray, n: np.ndarray) -> tuple[np.ndarray, ...]:
    """The same for a column's share, `dealt`, which for the ways must count up from 0."""
    size = np.maximum(size, 1)
    rest = np.maximum(size - dealt, 0)
    ways = np.where(dealt > 0, np.maximum(size - dealt + 1, 0) / n, 1.0).cumprod(axis=-1)
    return ways, 2 * (dealt * (np.log(n / size) + 1) + special("xlogy", rest, rest / size))


def _merge(tables: Partial, most: np.ndarray) -> Partial:
    key = tables.family
    for left, size in zip(tables.left, most + 1, strict=True):
        key = key * size + left
    interval = (tables.g * (1 / MERGE_WIDTH)).astype(np.int64)
    key = key * (interval.max() + 1) + interval
    if key.max() > 16 * key.size + 4096:  # too sparse to count in place
        key = group(key)[1]
    weight = np.bincount(key, tables.weight)
    kept = np.flatnonzero(weight > 0)
    member = np.empty(weight.size, np.int64)
    member[key] = np.arange(key.size)
    member, weight = member.take(kept), weight.take(kept)
    g = np.bincount(key, tables.weight * tables.g).take(kept) / weight
    return Partial(tables.family.take(member), tables.left.take(member, axis=1), weight, g)


class Boxes(NamedTuple):
    """For each margin, the tables whose first two counts lie in given ranges."""

    totals: np.ndarray  # (3, margins)
    drawn: np.ndarray
    low: np.ndarray  # (2, margins)
    size: np.ndarray

    def batches(self, chosen: np.ndarray) -> list[np.ndarray]:
        """The chosen margins, a few at a time."""
        (at,) = chosen.nonzero()
        work = ((self.size[0, at] + 2) * self.size[1, at]).cumsum() // NARROW_TABLES_AT_ONCE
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
    for batch in boxes.batches(listable & (g <= MAX_G)):
        margin, probability, found = boxes.tables(batch)
        tail[batch] = 1 - np.bincount(margin, probability * (found < (g[batch] - TIE).take(margin)))
    return tail.take(which)


def narrow_nulls(sides: np.ndarray) -> list[Null | None]:
    """The whole null of each of `Margins.sides`, or None if it has too many tables."""
    totals, drawn = _oriented(sides)
    size = np.minimum(totals[:2], drawn) + 1
    boxes, nulls = Boxes(totals, drawn, np.zeros_like(size), size), {}
    for batch in boxes.batches(size.prod(axis=0) <= MAX_NARROW_TABLES):
        margin, probability, g = boxes.tables(batch)
        (real,) = np.isfinite(g).nonzero()
        ends = margin.take(real).searchsorted(np.arange(batch.size + 1)).tolist()
        for at, (a, b) in zip(batch.tolist(), pairwise(ends), strict=True):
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
