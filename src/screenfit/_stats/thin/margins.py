"""Margins and nulls as the thin-table code holds them, and a memo that builds each null once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._backend import split_mix

MEMO_BYTES = 16 << 20
ENTRY_BYTES = 400
LOG_UNDERFLOW = -600.0
# Without a salt, the hash of 2 x would now and then be twice that of x.
LEVEL_SALT, CLASS_SALT = 1 << 40, 1 << 50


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
