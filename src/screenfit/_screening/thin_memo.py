"""Builds something once for each distinct pair of margins, however many features share it."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

BATCH_TOTALS = 1 << 16  # these bound the work space
BATCH_MARGINS = 192
MEMO_BYTES = 16 << 20
ENTRY_BYTES = 400


class Margins(NamedTuple):
    """On the host. Totals are unsorted and padded with zeros."""

    levels: np.ndarray  # (levels, features)
    classes: np.ndarray  # (classes, features)
    null_mean: np.ndarray  # E0[G]

    def take(self, features: np.ndarray) -> "Margins":
        return Margins(*(field[..., features] for field in self))


class MarginMemo:
    """What `build` gave for the margins met so far in one call. Threads share it."""

    def __init__(self, build: Callable[[Margins], list[Any]]) -> None:
        self._build = build
        self._lock = threading.Lock()
        self._built: dict[int, tuple[Future[list[Any]], int]] = {}
        self._bytes = 0

    def batches(self, margins: Margins) -> Iterator[tuple[np.ndarray, list[Any], np.ndarray]]:
        """Features ordered by margin, what was built for each margin, and how many share it."""
        keys = _fingerprint(margins.levels, 0x9E3779B97F4A7C15)
        keys += _fingerprint(margins.classes, 0xD6E8FEB86659FD93)
        order = keys.argsort()
        keys = keys.take(order)
        starts = np.flatnonzero(np.concat([[True], keys[1:] != keys[:-1], [True]]))
        totals = len(margins.levels) + len(margins.classes)
        size = min(max(BATCH_TOTALS // totals, 1), BATCH_MARGINS)
        for first in range(0, starts.size - 1, size):
            bounds = starts[first : first + size + 1]
            built = self._get(keys[bounds[:-1]].tolist(), margins.take(order[bounds[:-1]]))
            yield order[bounds[0] : bounds[-1]], built, np.diff(bounds)

    def _get(self, keys: list[int], margins: Margins) -> list[Any]:
        """Build the margins that no thread has claimed, then wait for the rest."""
        mine: Future[list[Any]] = Future()
        with self._lock:
            if self._bytes > MEMO_BYTES:
                self._built, self._bytes = {}, 0
            new = [index for index, key in enumerate(keys) if key not in self._built]
            self._built.update((keys[index], (mine, place)) for place, index in enumerate(new))
            places = [self._built[key] for key in keys]
        if new:
            try:
                fresh = margins.take(np.array(new))
                # Rounding hides the last bits, which may depend on the block that came first.
                with np.errstate(all="ignore"):
                    built = self._build(fresh._replace(null_mean=fresh.null_mean.round(6)))
            except BaseException as error:
                mine.set_exception(error)
                raise
            mine.set_result(built)
            with self._lock:
                self._bytes += sum(ENTRY_BYTES + getattr(one, "nbytes", 0) for one in built)
        return [batch.result()[place] for batch, place in places]


def _fingerprint(totals: np.ndarray, salt: int) -> np.ndarray:
    """A 64-bit hash of each feature's totals that ignores their order and zeros."""
    if totals.strides[1] == 0:
        totals = totals[:, :1]
    # Without the salt, the hash of 2 x would now and then be twice that of x.
    mixed = totals.astype(np.uint64) + np.uint64(salt)
    for factor, shift in ((0xBF58476D1CE4E5B9, 27), (0x94D049BB133111EB, 31)) * 2:  # SplitMix64's
        mixed *= np.uint64(factor)
        mixed ^= mixed >> np.uint64(shift)
    mixed *= totals > 0
    return mixed.sum(axis=0)
