"""The null of G under given margins: exact if it has few atoms, and otherwise a saddlepoint."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .exact import MAX_CELLS, MAX_STATES, exact_nulls, few_atoms, narrow_nulls
from .margins import Margins, Null
from .saddlepoint import MAX_ROWS, saddlepoint_nulls

SADDLEPOINT_CELLS = 6000  # at once, which bounds the work space
G_UNIT = 2.0**-20  # a margin's number and G, in this unit, pack into one searchable integer
G_BITS = 52
UNKNOWN = Null(np.array([[0.0], [np.nan], [0.0]]), 0.0, False)


class Tails(NamedTuple):
    log_tail: np.ndarray  # NaN where no method applies
    exact: np.ndarray
    beyond: np.ndarray  # the null is unknown, or has no G so large


def build_nulls(margins: Margins) -> list[Null]:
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
    hopeful = ~narrow & (states.min(axis=0) < np.log(MAX_STATES + 0.5))
    if hopeful.any():
        oriented = np.where((states[1] < states[0] - 1e-9)[:, None], sides[::-1], sides)
        hopeful[hopeful] = few_atoms(*oriented[:, hopeful])
        for batch in _batches(oriented, hopeful, margins.width):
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
