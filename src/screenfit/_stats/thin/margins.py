"""Margins and nulls as the thin-table code holds them, and the ways in which tables share a null.

A memo builds each null once, and rounding lets margins that differ little share one. The totals of
a side are sorted into a few bands, and each band's mean is rounded to a geometric grid on which
equal totals stay equal. The steps are set so that a tail above 0.002 seldom moves by a quarter.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._backend import split_mix

MEMO_BYTES = 16 << 20
ENTRY_BYTES = 400
LOG_UNDERFLOW = -600.0
# Without a salt, the hash of 2 x would now and then be twice that of x.
LEVEL_SALT, CLASS_SALT = 1 << 40, 1 << 50
MAX_STATES = 300  # the remainders that the rows can leave in the exact recursion

BANDS = np.array([0, 0.04, 0.15, 0.32, 0.5, 0.68, 0.83, 0.93, 0.98])  # and the largest total
SHORT_SIDE = len(BANDS) + 1  # so few totals each have a band
KEPT_BITS = 6  # of the number of rows, and of the number of totals
STEP = math.log(1.3)
MINOR_SHARES = 0.12, 0.03  # of the rows outside the largest total; each adds a step
KEPT_TOTAL = 3
TRIMMED_LEVELS = 4

# With few rows outside one level or class, G takes few values, and they must stay in place.
FEW_OUTSIDE = 24
FEW_KEPT_TOTAL = 16
FEW_STEP = math.log(1.15)
FINE_STEP = math.log(1.04)  # for a short side, or one whose largest total holds this share:
LARGE_SHARE = 0.15
# On a long side they cannot with fewer rows outside, a smaller mean total or a wider band.
LEAST_OUTSIDE, LEAST_MEAN, WIDEST_BAND = 5, 4, 2.5


class Margins(NamedTuple):
    """On the host. Totals are unsorted and padded with zeros."""

    levels: np.ndarray  # (levels, tables)
    classes: np.ndarray  # (classes, tables), or (classes, 1) if all share them

    @property
    def width(self) -> int:
        return self.levels.shape[1]

    def take(self, tables: np.ndarray) -> "Margins":
        shared = self.classes.shape[1] == 1
        classes = self.classes if shared else self.classes.take(tables, axis=1)
        return Margins(self.levels.take(tables, axis=1), classes)

    def lengths(self) -> tuple[np.ndarray, np.ndarray]:
        """How many levels occur, and how many classes."""
        return np.count_nonzero(self.levels, axis=0), np.count_nonzero(self.classes, axis=0)

    def fingerprints(self) -> np.ndarray:
        return _fingerprint(self.levels, LEVEL_SALT) + _fingerprint(self.classes, CLASS_SALT)

    def sides(self) -> np.ndarray:
        """(2, tables, totals): the level totals and the class totals, each rising from zeros."""
        sides = np.zeros((2, self.width, max(len(self.levels), len(self.classes))), np.int64)
        for side, totals in zip(sides, self, strict=True):
            side[:, -len(totals) :] = np.sort(totals.T, axis=1)
        return sides


class Null(NamedTuple):
    """From each edge to the next, ln P(G >= g) is `log_tail + slope * (g - edge)`.

    The first edge is 0. An exact null has no slopes, and its last edge is its largest G.
    """

    pieces: np.ndarray  # (3, pieces): edges, log tails and slopes
    mean: float
    exact: bool

    @classmethod
    def of_atoms(cls, g: np.ndarray, weight: np.ndarray, slack: float) -> "Null":
        """The tail at G counts every atom down to `G - slack`, which covers errors in them."""
        order = g.argsort()
        g, weight = g.take(order), weight.take(order)
        tail = weight[::-1].cumsum()[::-1]
        pieces = np.zeros((3, g.size + 1))
        pieces[0, 1:] = g + slack
        np.log(tail / tail[0], out=pieces[1, :-1])
        pieces[1, -1] = pieces[1, -2]
        pieces[1, pieces[1] < LOG_UNDERFLOW] = -np.inf
        return cls(pieces, float((g * weight).sum() / tail[0]), True)

    @property
    def nbytes(self) -> int:
        return self.pieces.nbytes


class MarginMemo:
    """What `build` gave for the margins met so far in one call."""

    def __init__(self, build: Callable[[Margins], list[Any]]) -> None:
        self._build = build
        self._built: dict[int, Any] = {}
        self._bytes = 0

    def get(self, margins: Margins) -> list[Any]:
        if self._bytes > MEMO_BYTES:
            self._built, self._bytes = {}, 0
        keys, built = margins.fingerprints().tolist(), self._built
        if new := {key: at for at, key in enumerate(keys) if key not in built}:
            with np.errstate(all="ignore"):
                made = self._build(margins.take(np.array([*new.values()])))
            built.update(zip(new, made, strict=True))
            self._bytes += sum(ENTRY_BYTES + one.nbytes for one in made)
        return [built[key] for key in keys]


def group(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The position of one entry for each distinct key, and which of those each entry equals."""
    order = keys.argsort()
    ordered = keys.take(order)
    new = np.concat([[True], ordered[1:] != ordered[:-1]])
    which = np.empty(keys.size, np.intp)
    which[order] = new.cumsum() - 1
    return order[new], which


def ranges(low: np.ndarray | int, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ranges `low[i]` to `low[i] + size[i]` end to end: the i of each value, and the values."""
    owner = np.repeat(np.arange(size.size), size)
    return owner, np.arange(owner.size) + (low + size - size.cumsum()).take(owner)


def _fingerprint(totals: np.ndarray, salt: int) -> np.ndarray:
    """A 64-bit hash of each column of totals that ignores their order and zeros."""
    return (split_mix(totals.astype(np.uint64) + np.uint64(salt)) * (totals > 0)).sum(axis=0)


class Rounded(NamedTuple):
    margins: Margins  # the distinct ones
    which: np.ndarray  # stands for each table, or is -1 if none can
    outside: np.ndarray  # each table's rows outside its largest level or class


class RoundedSide(NamedTuple):
    edges: np.ndarray  # (bands + 1, tables)
    means: np.ndarray  # (bands, tables)
    close: np.ndarray  # whether it is close enough for a table with few values of G
    like_ids: np.ndarray  # whether it is long, yet few of its rows share a total


def coarsen(margins: Margins) -> Rounded:
    """Rounded margins for the tables whose null would hardly be moved by that."""
    rows = margins.levels.sum(axis=0)
    rounded = _leading_bits(rows)
    outside = rows - np.maximum(*(totals.max(axis=0) for totals in margins))
    few = outside <= FEW_OUTSIDE
    # Where most cells are empty, the variance of G goes with the square of the rows outside.
    step = np.where(outside < np.maximum(*margins.lengths()), STEP / 2, STEP)
    levels, classes = sides = [_round_side(totals, rows, rounded, few, step) for totals in margins]
    which = np.full(margins.width, -1)
    short = np.maximum(levels.edges[-1], classes.edges[-1]) <= SHORT_SIDE
    close = ~few | (levels.close & classes.close & (short | (outside >= LEAST_OUTSIDE)))
    (at,) = (close & ~(levels.like_ids | classes.like_ids)).nonzero()
    if not at.size:
        return Rounded(margins.take(at), which, outside)

    keys = rounded.astype(np.uint64)
    salts = split_mix(np.arange(1, len(BANDS) + 2, dtype=np.uint64))[:, None]
    for edges, means, *_ in sides:
        keys = split_mix(keys + edges[-1].astype(np.uint64))
        keys += split_mix(means.view(np.uint64) + salts).sum(axis=0)
    first, which[at] = group(keys.take(at))
    first = at.take(first)
    totals = (
        _fill(
            np.broadcast_to(edges, (len(edges), rows.size))[:, first],
            means[:, first],
            rounded[first],
        )
        for edges, means, *_ in sides
    )
    return Rounded(Margins(*totals), which, outside)


def trim(margins: Margins) -> Margins:
    """A few large level totals beside many classes, moved by some 2%, which no tail can tell."""
    levels, (n_levels, n_classes) = margins.levels, margins.lengths()
    least = levels.min(axis=0, where=levels > 0, initial=np.iinfo(levels.dtype).max)
    wanted = (n_levels <= TRIMMED_LEVELS) & (n_classes > SHORT_SIDE) & (least > MAX_STATES)
    wanted &= levels.sum(axis=0) - margins.classes.max(axis=0) > MAX_STATES  # no exact null
    if not wanted.any():
        return margins
    trimmed = np.sort(_leading_bits(levels).astype(np.int64), axis=0)
    trimmed[-1] += levels.sum(axis=0) - trimmed.sum(axis=0)
    return margins._replace(levels=np.where(wanted, trimmed, levels))


def _leading_bits(counts: np.ndarray) -> np.ndarray:
    fraction, exponent = np.frexp(counts)
    return np.ldexp(np.rint(fraction * 2**KEPT_BITS), exponent - KEPT_BITS)


def _edges(length: np.ndarray) -> np.ndarray:
    """Where the bands start and stop."""
    even = np.minimum(np.arange(len(BANDS))[:, None], length - 1)
    spread = np.rint(BANDS[:, None] * (length - 1))
    inner = np.where(length <= SHORT_SIDE, even, spread)
    return np.vstack([inner, length - 1, length]).astype(np.intp)


def _round_side(
    totals: np.ndarray, rows: np.ndarray, rounded: np.ndarray, few: np.ndarray, step: np.ndarray
) -> RoundedSide:
    length = np.count_nonzero(totals, axis=0)
    kept, edges = _leading_bits(length), _edges(length)
    running = np.zeros((totals.shape[1], len(totals) + 1), np.int64)
    np.sort(totals.T, axis=1).cumsum(axis=1, out=running[:, 1:])
    ends = edges + np.arange(totals.shape[1]) * (len(totals) + 1) + (len(totals) - length)
    sizes, sums = np.diff(edges, axis=0), running.take(ends)
    means = np.diff(sums, axis=0) / np.maximum(sizes, 1)
    lowest, highest = running.take(ends[:-1] + 1) - sums[:-1], sums[1:] - running.take(ends[1:] - 1)
    close = (highest <= WIDEST_BAND * lowest).all(axis=0)
    rest, long = rows - means[-1], length > SHORT_SIDE
    close = close & ~(long & (rest < LEAST_MEAN * (length - 1)))

    share = means * sizes / rest
    step = step + STEP * (share < MINOR_SHARES[0]) + STEP * (share < MINOR_SHARES[1])
    fine = ~long | (means[-1] >= LARGE_SHARE * rows)
    # With few totals, the errors of the rows outside are alike and add up.
    step = np.where(few, np.where(fine, FINE_STEP * np.minimum(length / 8, 1), FEW_STEP), step)
    # What a total has beyond one row is what can vary, so that is what is rounded.
    steps = np.rint(np.log((means - 1) / (rows / length - 1)) / step)
    near = 1 + np.where(means > 1, (rounded / kept - 1) * np.exp(steps * step), 0.0)
    whole = np.rint(means)
    small = whole <= np.where(few, FEW_KEPT_TOTAL, KEPT_TOTAL)
    means = np.where(small & (abs(means - whole) <= abs(means - 1) / 25), whole, near)
    return RoundedSide(_edges(kept), means, close, long & (rest - length < FEW_OUTSIDE))


def _fill(edges: np.ndarray, means: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Whole totals that add up to `rows`. The largest take up most of what rounding left over."""
    sizes = np.diff(edges, axis=0)
    pull = np.where(sizes > 0, means - 1, 0.0) ** 2 + 1e-9
    # Running sums add in order, so that the other margins cannot change the rounding.
    spare = rows - (sizes * means).cumsum(axis=0)[-1]
    means = np.maximum(means + spare * pull / (sizes * pull).cumsum(axis=0)[-1], 1)
    place = np.arange(edges[-1].max())[:, None]
    band = (place >= edges[1:-1, None]).sum(axis=0)
    totals = np.take_along_axis(means, band, axis=0) * (place < edges[-1])
    running = np.where(place < edges[-1] - 1, np.floor(totals.cumsum(axis=0) + 0.5), rows)
    return np.diff(running, axis=0, prepend=0).astype(np.int64)
