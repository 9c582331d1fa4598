"""Thin tables get the null of their own margins: exact if it has few atoms, else a saddlepoint.

A null is a (3, pieces) array of edges, log tails and slopes. From an edge to the next,
ln P(G >= g) is `log_tail + slope * (g - edge)`. The first edge is 0, and an exact null's last edge
is its largest G. Nulls are built on the host, and every choice depends on the one table alone.
"""

from collections.abc import Iterator

import numpy as np

from .thin_exact import ENUMERATED_CELLS, exact_nulls, log_states, worth_trying
from .thin_memo import MarginMemo, Margins
from .thin_saddle import MAX_ROWS, saddlepoint_nulls

ENUMERATED_BATCH = 64  # these bound the work space
MERGED_BATCH = 16
SADDLEPOINT_BATCH_CELLS = 3000
G_UNIT = 2.0**-20  # a margin's number and G, in this unit, pack into one searchable integer
G_BITS = 52

Nulls = list[np.ndarray | None]


def own_log_tail(nulls: MarginMemo, margins: Margins, g: np.ndarray) -> np.ndarray:
    """ln P(G >= g) for each feature, or NaN where neither method applies, above its slope in g."""
    found = np.empty((2, g.size))
    for features, built, sharing in nulls.batches(margins):
        found[:, features] = look_up(built, sharing, g.take(features))
    return found


def build_nulls(margins: Margins) -> Nulls:
    levels, classes, null_mean = margins
    sides = np.zeros((2, null_mean.size, max(len(levels), len(classes))), np.int64)
    sides[0, :, : len(levels)], sides[1, :, : len(classes)] = levels.T, classes.T
    sides.sort(axis=2)
    lengths = np.count_nonzero(sides, axis=2)
    nulls: dict[int, np.ndarray | None] = {}

    # The recursion tracks the side with fewer states, and the saddlepoint the shorter one.
    swap = log_states(sides[1]) < log_states(sides[0]) - 1e-9
    oriented = np.where(swap[:, None], sides[::-1], sides)
    few_atoms, narrow = worth_trying(*oriented), lengths.prod(axis=0) <= ENUMERATED_CELLS
    for chosen, size in ((narrow, ENUMERATED_BATCH), (~narrow, MERGED_BATCH)):
        for batch, rows, columns in _batches(oriented, few_atoms & chosen, size):
            nulls.update(zip(batch, exact_nulls(rows, columns), strict=True))

    every = range(null_mean.size)
    rest = np.array([nulls.get(at) is None for at in every]) & (lengths.min(axis=0) <= MAX_ROWS)
    oriented = np.where((lengths[1] < lengths[0])[:, None], sides[::-1], sides)
    size = max(SADDLEPOINT_BATCH_CELLS // lengths.prod(axis=0).max(), 1)
    for batch, rows, columns in _batches(oriented, rest, size):
        nulls.update(zip(batch, saddlepoint_nulls(rows, columns, null_mean[batch]), strict=True))
    return [nulls.get(at) for at in every]


def _batches(
    sides: np.ndarray, chosen: np.ndarray, size: int
) -> Iterator[tuple[list[int], np.ndarray, np.ndarray]]:
    """The chosen margins in batches with one number of rows: their indices, rows and columns."""
    if not chosen.any():
        return
    n_rows, n_columns = np.count_nonzero(sides, axis=2)
    for count in set(n_rows[chosen].tolist()):
        members = np.flatnonzero(chosen & (n_rows == count))
        for start in range(0, members.size, size):
            batch = members[start : start + size]
            rows, columns = sides[:, batch]
            yield batch.tolist(), rows[:, -count:], columns[:, -n_columns[batch].max() :]


def look_up(nulls: Nulls, sharing: np.ndarray, g: np.ndarray) -> np.ndarray:
    """The log tail and slope at `g`, whose first `sharing[0]` go with `nulls[0]`, and so on."""
    unknown = np.array([[0.0], [np.nan], [0.0]])
    pieces = [unknown if null is None else null for null in nulls]
    edge, log_tail, slope = np.concat(pieces, axis=1)
    number = np.arange(len(nulls)) << G_BITS

    def pack(values: np.ndarray, repeats: np.ndarray | list[int]) -> np.ndarray:
        units = np.clip(values / G_UNIT, 0, 2.0**G_BITS - 1)
        return number.repeat(repeats) + units.astype(np.int64)

    edges = pack(edge, [piece.shape[1] for piece in pieces])
    piece = edges.searchsorted(pack(g, sharing), side="right") - 1
    slope = slope.take(piece)
    return np.stack([log_tail.take(piece) + slope * (g - edge.take(piece)), slope])
