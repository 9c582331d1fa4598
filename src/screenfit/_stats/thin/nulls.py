"""The tail of a thin table, from the cheapest null that is sharp enough where its G lies.

Most features of a screen have large p-values, for which the null of rounded margins will do, and
few rounded margins serve any number of features. Only a feature that may be a discovery gets the
null of its own margins. The work is done on the host, and every choice depends on the table alone.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .exact import MAX_CELLS, exact_nulls, few_atoms, narrow_nulls, narrow_tail
from .margins import FEW_OUTSIDE, MAX_STATES, MarginMemo, Margins, Null, coarsen, group, trim
from .saddlepoint import FEW_IN_SMALL_ROWS, MAX_ROWS, saddlepoint_nulls

LEAST_NARROW = 1e-5
OWN_FROM, OWN_TO = math.log(2e-3), math.log(1e-16)
SMOOTH_FLOOR = math.log(1.5)
BATCH_TOTALS = 1 << 17  # these bound the work space
BATCH_MARGINS = 256
SADDLEPOINT_CELLS = 6000  # at once, which bounds the work space
G_UNIT = 2.0**-20  # a margin's number and G, in this unit, pack into one searchable integer
G_BITS = 52
UNKNOWN = Null(np.array([[0.0], [np.nan], [0.0]]), 0.0, False)


class Tails(NamedTuple):
    log_tail: np.ndarray  # NaN where no method applies
    exact: np.ndarray
    beyond: np.ndarray  # the null is unknown, or has no G so large


def thin_log_tail(
    nulls: MarginMemo,
    margins: Margins,
    g: np.ndarray,
    mean: np.ndarray,
    log_probability: np.ndarray,
) -> np.ndarray:
    """ln P(G >= g) for each table, or NaN where no method applies. `mean` is E0[G].

    A null that takes over further out is held to the range left to it, so tails fall as G rises.
    """
    log_tail, exact = np.full(g.size, np.nan), np.ones(g.size, bool)
    least, most = np.full(g.size, -np.inf), np.zeros(g.size)
    first, which = group(margins.fingerprints())
    distinct = margins.take(first)
    levels, classes = distinct.lengths()
    own = (np.minimum(levels, classes) <= MAX_ROWS).take(which)  # until a cheaper null has served

    def chosen(tables: np.ndarray) -> tuple[Margins, np.ndarray]:
        """The distinct margins of some tables, and which of them each has."""
        used = np.bincount(which.take(tables), minlength=first.size) > 0
        return distinct.take(used.nonzero()[0]), (used.cumsum() - 1).take(which.take(tables))

    (at,) = (levels * classes <= MAX_CELLS).take(which).nonzero()
    if at.size:
        tail = narrow_tail(distinct, which[at], g[at])
        log_tail[at], own[at] = np.log(np.maximum(tail, 0)), ~(tail >= LEAST_NARROW)
        most[at[tail < LEAST_NARROW]] = math.log(LEAST_NARROW)

    (at,) = (own & np.isnan(log_tail)).nonzero()
    if at.size:
        some, number = chosen(at)
        rounded = coarsen(some)
        at, number = (one[rounded.which.take(number) >= 0] for one in (at, number))
    if at.size:
        found = _read(nulls, rounded.margins, rounded.which.take(number), g[at], mean[at], False)
        log_tail[at], exact[at] = found.log_tail, found.exact
        outside = rounded.outside.take(number)
        # Only some exact nulls keep their atoms in place, and only some saddlepoints are sharp.
        sound = np.where(found.exact, outside <= FEW_OUTSIDE, outside > FEW_IN_SMALL_ROWS)
        between = (found.log_tail < OWN_FROM) & (found.log_tail > OWN_TO)
        own[at] = between | found.beyond | ~sound
        least[at[sound & ~found.beyond]] = OWN_TO
        most[at] = np.where(sound, np.where(between, OWN_FROM, np.fmin(found.log_tail, 0)), 0)

    (at,) = own.nonzero()
    if at.size:
        some, number = chosen(at)
        found = _read(nulls, trim(some), number, g[at], mean[at], True)
        log_tail[at], exact[at] = np.clip(found.log_tail, least[at], most[at]), found.exact
    # An exact tail holds the table already; its floor only stands in where it underflows.
    return np.maximum(log_tail, log_probability + SMOOTH_FLOOR * ~exact)


def _read(
    nulls: MarginMemo,
    margins: Margins,
    which: np.ndarray,
    g: np.ndarray,
    mean: np.ndarray,
    own: bool,
) -> Tails:
    """Each g in the null of `margins[which]`, as `look_up` reads it."""
    size = min(max(BATCH_TOTALS // (len(margins.levels) + len(margins.classes)), 1), BATCH_MARGINS)
    if margins.width <= size:
        return look_up(nulls.get(margins), which, g, mean, own)
    found = Tails(np.empty(g.size), np.empty(g.size, bool), np.empty(g.size, bool))
    order, starts = which.argsort(), np.arange(0, margins.width, size)
    batches = np.split(order, which.take(order).searchsorted(starts[1:]))
    for start, batch in zip(starts.tolist(), batches, strict=True):
        built = nulls.get(margins.take(np.arange(start, min(start + size, margins.width))))
        part = look_up(built, which[batch] - start, g[batch], mean[batch], own)
        for whole, values in zip(found, part, strict=True):
            whole[batch] = values
    return found


def build_nulls(margins: Margins) -> list[Null]:
    """The null of G under each margin: exact if it has few atoms, and otherwise a saddlepoint."""
    sides = margins.sides()
    lengths = np.count_nonzero(sides, axis=2)
    nulls: list[Null | None] = [None] * margins.width

    def build(
        method: Callable[..., Sequence[Null | None]], at: np.ndarray, *totals: np.ndarray
    ) -> None:
        for index, null in zip(at.tolist(), method(*totals), strict=True):
            nulls[index] = null

    narrow = lengths.prod(axis=0) <= MAX_CELLS
    if narrow.any():
        build(narrow_nulls, np.flatnonzero(narrow), sides[:, narrow])
    # The recursion deals out the side that can leave fewer remainders.
    states = np.log1p(sides[..., :-1]).sum(axis=2)
    exact = ~narrow & (states.min(axis=0) < np.log(MAX_STATES + 0.5))
    if exact.any():
        oriented = np.where((states[1] < states[0] - 1e-9)[:, None], sides[::-1], sides)
        exact[exact] = few_atoms(*oriented[:, exact])
        for batch in _batches(oriented, exact, margins.width):
            build(exact_nulls, *batch)

    rest = np.array([null is None for null in nulls]) & (lengths.min(axis=0) <= MAX_ROWS)
    if rest.any():
        oriented = np.where((lengths[1] < lengths[0])[:, None], sides[::-1], sides)
        cells = lengths.min(axis=0) * (1 + np.count_nonzero(np.diff(oriented[1]), axis=1))
        for batch in _batches(oriented, rest, max(SADDLEPOINT_CELLS // cells.max(), 1)):
            build(saddlepoint_nulls, *batch)
    return [null or UNKNOWN for null in nulls]


def _batches(sides: np.ndarray, chosen: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, ...]]:
    """The chosen margins in batches with one number of rows: their indices, rows and columns."""
    n_rows, n_columns = np.count_nonzero(sides, axis=2)
    for count in set(n_rows[chosen].tolist()):
        members = np.flatnonzero(chosen & (n_rows == count))
        for start in range(0, members.size, size):
            batch = members[start : start + size]
            rows, columns = sides[:, batch]
            yield batch, rows[:, -count:], columns[:, -n_columns[batch].max() :]


def look_up(
    nulls: list[Null], which: np.ndarray, g: np.ndarray, mean: np.ndarray, own: bool
) -> Tails:
    """Each g in `nulls[which]`, moved to the mean E0[G] unless it is exact and g's `own`."""
    exact = np.array([null.exact for null in nulls]).take(which)
    moved = g + (np.array([null.mean for null in nulls]).take(which) - mean)
    g = np.where(exact, g, moved) if own else moved
    edge, log_tail, slope = np.concat([null.pieces for null in nulls], axis=1)
    sizes = np.array([null.pieces.shape[1] for null in nulls])

    def pack(number: np.ndarray, values: np.ndarray) -> np.ndarray:
        return (number << G_BITS) + np.clip(values / G_UNIT, 0, 2.0**G_BITS - 1).astype(np.int64)

    edges = pack(np.arange(len(nulls)).repeat(sizes), edge)
    piece = edges.searchsorted(pack(which, g), side="right") - 1
    last, slope = (sizes.cumsum() - 1).take(which), slope.take(piece)
    log_tail = log_tail.take(piece) + slope * (g - edge.take(piece))
    return Tails(log_tail, exact, (piece == last) & (slope == 0))
