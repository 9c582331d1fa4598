"""The exact null of G under fixed margins, when few observations lie outside the largest row.

Those observations are dealt to the columns in turn. A column of c rows that gets counts k, K in
all, has c! / ((c - K)! prod k!) ways to, and adds a term to G that does not involve the row totals.
So margins with the same columns share one recursion. Partial tables that leave the same counts to
deal, with nearly the same G, are merged.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .._backend.ops import special
from .thin_memo import Margins, Null, group, ranges
from .thin_saddle import FEW_IN_SMALL_ROWS, TINY_TABLE

MERGE_WIDTH = 0.25  # partial tables merge, at their mean G, within intervals of this width
MAX_TABLES = 6000  # so few are worth listing even if none merge
MAX_WORK = 40_000
FEW_STATES = 15
MAX_STEPS = 600
MAX_STATES = 300  # the remainders that the rows can leave
WAYS_SCALE = 20.0  # ways shrink by this / n for each observation, which keeps them in range
TABLES_AT_ONCE = 1 << 17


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
    # More work is worth it where the saddlepoint is bluntest.
    blunt = (total <= FEW_IN_SMALL_ROWS) | ((dealt + 1.0).prod(axis=1) <= FEW_STATES)
    most_work = MAX_WORK * np.where(blunt | (rows.sum(axis=1) <= TINY_TABLE), 4, 1)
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
        run = slice(start, stop)
        (members,) = ((family >= start) & (family < stop)).nonzero()
        tables = _deal(most[run], columns[first[run]])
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

    Of a run of equal columns, no more can get an observation than there are to deal.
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
