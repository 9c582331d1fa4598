"""Thin tables get the null of their own margins: exact if it has few atoms, else a saddlepoint.

A null is a (3, pieces) array of edges, log tails and slopes. From an edge to the next,
ln P(G >= g) is `log_tail + slope * (g - edge)`. The first edge is 0. Nulls are built on the host,
and every choice on the way depends on the one table alone.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from .thin_exact import ENUMERATED_CELLS, exact_nulls, log_states, worth_trying
from .thin_saddle import MAX_ROWS, saddlepoint_nulls

BATCH_TOTALS = 1 << 16  # these bound the work space
BATCH_MARGINS = 192
MEMO_BYTES = 16 << 20
ENTRY_BYTES = 400
ENUMERATED_BATCH = 64
MERGED_BATCH = 16
SADDLEPOINT_BATCH_CELLS = 3000
G_UNIT = 2.0**-20  # a margin's number and G, in this unit, pack into one searchable integer
G_BITS = 52

Nulls = list[np.ndarray | None]


class ThinNulls:
    """The nulls met so far in one call. Threads share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._built: dict[int, tuple[Future[Nulls], int]] = {}
        self._bytes = 0

    def log_tail(
        self, levels: np.ndarray, classes: np.ndarray, g: np.ndarray, null_mean: np.ndarray
    ) -> np.ndarray:
        """ln P(G >= g) for each feature, or NaN where neither method applies, and its slope in g.

        `levels` and `classes` are (totals, features), unsorted and padded with zeros. `classes`
        may have one column for all. `null_mean` is E0[G].
        """
        keys = _fingerprint(levels, 0x9E3779B97F4A7C15) + _fingerprint(classes, 0xD6E8FEB86659FD93)
        order = keys.argsort()
        keys = keys.take(order)
        starts = np.flatnonzero(np.concat([[True], keys[1:] != keys[:-1], [True]]))
        classes = np.broadcast_to(classes, (len(classes), g.size))
        size = int(np.clip(BATCH_TOTALS // (len(levels) + len(classes)), 1, BATCH_MARGINS))
        log_tail = np.empty((2, g.size))
        for first in range(0, starts.size - 1, size):
            bounds = starts[first : first + size + 1]
            one = order[bounds[:-1]]
            margins = levels[:, one].T, classes[:, one].T, null_mean[one]
            nulls = self._nulls(keys[bounds[:-1]].tolist(), margins)
            features = order[bounds[0] : bounds[-1]]
            log_tail[:, features] = _look_up(nulls, np.diff(bounds), g.take(features))
        return log_tail

    def _nulls(self, keys: list[int], margins: tuple[np.ndarray, ...]) -> Nulls:
        """Build the margins that no thread has claimed, then wait for the rest."""
        mine: Future[Nulls] = Future()
        with self._lock:
            if self._bytes > MEMO_BYTES:
                self._built, self._bytes = {}, 0
            new = [index for index, key in enumerate(keys) if key not in self._built]
            self._built.update((keys[index], (mine, place)) for place, index in enumerate(new))
            places = [self._built[key] for key in keys]
        if new:
            try:
                nulls = build_nulls(*(one[new] for one in margins))
            except BaseException as error:
                mine.set_exception(error)
                raise
            mine.set_result(nulls)
            with self._lock:
                self._bytes += sum(ENTRY_BYTES + getattr(null, "nbytes", 0) for null in nulls)
        return [batch.result()[place] for batch, place in places]


def build_nulls(levels: np.ndarray, classes: np.ndarray, null_mean: np.ndarray) -> Nulls:
    """The null of each margin, from (margins, totals) arrays."""
    sides = np.zeros((2, len(levels), max(levels.shape[1], classes.shape[1])), np.int64)
    sides[0, :, : levels.shape[1]], sides[1, :, : classes.shape[1]] = levels, classes
    sides.sort(axis=2)
    lengths = np.count_nonzero(sides, axis=2)
    every = np.arange(len(levels))
    nulls: Nulls = [None] * len(levels)

    def run(build: Callable[..., Nulls], side: np.ndarray, chosen: np.ndarray, size: int) -> None:
        """Build in batches of equal row count, with `side` as the rows."""
        n_rows, n_columns = lengths[side, every], lengths[1 - side, every]
        for count in np.unique(n_rows[chosen]).tolist():
            members = np.flatnonzero(chosen & (n_rows == count))
            step = size or max(SADDLEPOINT_BATCH_CELLS // (count * n_columns[members].max()), 1)
            for start in range(0, members.size, step):
                batch = members[start : start + step]
                rows = sides[side[batch], batch, -count:]
                columns = sides[1 - side[batch], batch, -n_columns[batch].max() :]
                for index, null in zip(batch, build(rows, columns, batch), strict=True):
                    nulls[index] = null

    with np.errstate(all="ignore"):
        side = (log_states(sides[1]) < log_states(sides[0]) - 1e-9).astype(np.int64)
        few_atoms = worth_trying(sides[side, every], sides[1 - side, every])
        narrow = lengths.prod(axis=0) <= ENUMERATED_CELLS
        for chosen, size in ((narrow, ENUMERATED_BATCH), (~narrow, MERGED_BATCH)):
            run(lambda rows, columns, _: exact_nulls(rows, columns), side, few_atoms & chosen, size)

        side = (lengths[1] < lengths[0]).astype(np.int64)
        rest = np.array([null is None for null in nulls]) & (lengths.min(axis=0) <= MAX_ROWS)
        # Rounding hides the last bits, which may depend on the feature that brought the margin.
        mean = null_mean.round(6)
        run(
            lambda rows, columns, batch: saddlepoint_nulls(rows, columns, mean[batch]),
            side,
            rest,
            0,
        )
    return nulls


def _fingerprint(totals: np.ndarray, odd: int) -> np.ndarray:
    """A 64-bit hash of each feature's totals that ignores their order and zeros."""
    mixed = totals.astype(np.uint64)
    for _ in range(2):
        mixed *= np.uint64(odd)
        mixed ^= mixed >> np.uint64(32)
    return mixed.sum(axis=0)


def _look_up(nulls: Nulls, n_features: np.ndarray, g: np.ndarray) -> np.ndarray:
    """The log tail and slope at `g`, whose first `n_features[0]` go with `nulls[0]`, and so on."""
    unknown = np.array([[0.0], [np.nan], [0.0]])
    pieces = [unknown if null is None else null for null in nulls]
    edge, log_tail, slope = np.concat(pieces, axis=1)
    number = np.arange(len(nulls)) << G_BITS

    def pack(values: np.ndarray, repeats: np.ndarray | list[int]) -> np.ndarray:
        units = np.clip(values / G_UNIT, 0, 2.0**G_BITS - 1)
        return number.repeat(repeats) + units.astype(np.int64)

    edges = pack(edge, [piece.shape[1] for piece in pieces])
    piece = edges.searchsorted(pack(g, n_features), side="right") - 1
    slope = slope.take(piece)
    return np.stack([log_tail.take(piece) + slope * (g - edge.take(piece)), slope])
