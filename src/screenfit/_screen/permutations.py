"""Permutation p-values and max(T), without ever holding features x permutations statistics.

A permutation depends only on the seed and its own number, so it is the same on every device and
however the permutations are batched.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from .._backend import (
    EVERY_AXIS,
    Array,
    Device,
    argsort_rows,
    chi2_log_tail,
    device_of,
    fusable,
    fused,
    gather,
    length,
    namespace,
    put_columns,
    sort_rows,
    split_mix,
)
from .._blocks import Scheduler
from .scores import PermutationTests, Scores

EQUAL_STATISTICS = 1e-9  # statistics this close count as equal
BATCH_BYTES = 96 << 20
KEY_BYTES = 48  # of work space, for each row of each permutation being drawn


class Shuffler:
    """Sorts each stratum's rows by a hash of the seed, the permutation's number and the row."""

    def __init__(self, strata: np.ndarray, seed: int, device: Device) -> None:
        """`strata` has each row's stratum, and a negative number for rows that are left out."""
        self.device, self.height = device, len(strata)
        self.rows = np.argsort(strata, kind="stable")[np.count_nonzero(strata < 0) :]
        self.strata = strata[self.rows].astype(np.uint64)
        self.origin = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])

    def shuffle(self, values: np.ndarray, numbers: slice, blank: float) -> Array:
        """(permutations, rows) shuffled values, with `blank` on the rows that are left out."""
        device, count = self.device, len(self.rows)
        xp, bits = device.xp, max(1, int(self.strata[-1]).bit_length())
        values = values[self.rows] if count < self.height or self.strata[-1] else values
        # Classes ride in the keys' last bits, since a sort is far faster than an argsort.
        riding = values.dtype.kind != "f"
        mask = (1 << int(values.max()).bit_length()) - 1 if riding else 0
        fixed = self.strata << np.uint64(64 - bits)
        fixed |= values.astype(np.uint64) if riding else 0
        keys = random_keys(device.put(fixed), self.origin, numbers, bits, mask)
        if riding:
            shuffled = xp.astype(sort_rows(keys) & mask, getattr(xp, values.dtype.name))
        else:
            shuffled = gather(device.put(values), argsort_rows(keys))
        if count == self.height and self.strata[-1] == 0:
            return shuffled
        whole = device.full((shuffled.shape[0], self.height), blank, shuffled.dtype)
        return put_columns(whole, device.put(self.rows), shuffled)

    def batches(
        self, values: np.ndarray, blank: float, count: int, each_bytes: int, scheduler: Scheduler
    ) -> Iterator[tuple[int, Array]]:
        """The first number and the shuffled values of each batch of `count` permutations.

        Every batch reads X again, so they are as large as memory allows.
        """
        for batch in scheduler.alone().split(count, each_bytes, BATCH_BYTES):
            parts = scheduler.split(length(batch), len(values) * KEY_BYTES, 8 << 20)
            numbers = [shifted_by(part, batch.start) for part in parts]
            drawn = scheduler.run(partial(self.shuffle, values, blank=blank), numbers)
            drawn = scheduler.device.xp.concat(drawn)
            yield batch.start, drawn


def shifted_by(numbers: slice, offset: int) -> slice:
    return slice(numbers.start + offset, numbers.stop + offset)


@fusable("permutations", when=lambda fixed, _, numbers, *__: fixed.size * numbers.stop > 1 << 21)
def random_keys(fixed: Array, origin: int, numbers: slice, top_bits: int, mask: int) -> Array:
    """(permutations, rows) hashes, with the bits of `fixed` at the top and under the mask."""
    device, count = device_of(fixed), fixed.shape[0]
    number = device.arange(numbers.start, numbers.stop, dtype=device.xp.uint64)[:, None]
    row = device.arange(count, dtype=device.xp.uint64)
    return _hashed(number * count + origin, row, fixed, top_bits, mask)


@fused(EVERY_AXIS)
def _hashed(start: Array, row: Array, fixed: Array, top_bits: int, mask: int) -> Array:
    return split_mix(start + row) >> top_bits & ~mask % (1 << 64) | fixed


class Tally:
    """Counts how often each feature's statistic is matched, and finds each permutation's best.

    Features compete by `statistic / scale`, and across df by the chi-square tail of that.
    """

    def __init__(self, scores: Scores, observed: Array, by_df: bool, permutations: int) -> None:
        self.device = device = device_of(observed)
        xp = device.xp
        self.testable, self.by_df = scores.testable, by_df
        self.observed = xp.where(scores.testable, observed, 0.0)
        self.threshold = self.observed * (1 - EQUAL_STATISTICS) - EQUAL_STATISTICS
        self.weight = xp.where(scores.testable, 1 / scores.scale, 0.0)
        self.df, self.group = xp.unique_inverse(xp.maximum(scores.df, 1) * int(by_df))
        self.matched = xp.zeros_like(scores.df)
        self.tops = device.zeros((self.df.shape[0], permutations), xp.float64)

    def count(self, positions: np.ndarray, statistics: Array) -> tuple[Array, Array, Array]:
        """Reduce (permutations, features) statistics. Several threads may call this at once."""
        index = self.device.put(positions)
        threshold, weight, group = (
            self.device.xp.take(one, index) for one in (self.threshold, self.weight, self.group)
        )
        return index, *tally(statistics, threshold, weight, group, self.df.shape[0])

    def add(self, numbers: slice, index: Array, matched: Array, tops: Array) -> None:
        """Take in what `count` gave for the permutations with these numbers."""
        xp = self.device.xp
        self.matched = put_columns(self.matched, index, xp.take(self.matched, index) + matched)
        self.tops[:, numbers] = xp.maximum(self.tops[:, numbers], tops)

    def finish(self) -> PermutationTests:
        """Each feature's own permutation p-value, and its max(T) p-value."""
        xp, permutations = self.device.xp, self.tops.shape[1]
        best = xp.sort(xp.max(self._strength(self.tops, self.df[:, None]), axis=0))
        own = self._strength(self.threshold * self.weight, xp.take(self.df, self.group))
        beaten = permutations - xp.searchsorted(best, own, side="left")
        return PermutationTests(
            *(
                xp.where(self.testable, xp.astype(1 + one, xp.float64) / (1 + permutations), xp.nan)
                for one in (self.matched, xp.maximum(beaten, self.matched))
            )
        )

    def _strength(self, weighted: Array, df: Array) -> Array:
        xp = namespace(weighted)
        if not self.by_df:
            return weighted
        return -chi2_log_tail(weighted, xp.astype(xp.broadcast_to(df, weighted.shape), xp.float64))


@fusable("permutations", when=lambda statistics, *_: statistics.size > 1 << 15)
def tally(
    statistics: Array, threshold: Array, weight: Array, group: Array, groups: int
) -> tuple[Array, Array]:
    """How often each column reaches its threshold, and each row's top weighted value by group.

    Those are (columns,) and (groups, permutations). NaN and negative values count as 0.
    """
    xp, (reached, weighted) = namespace(statistics), _compared(statistics, threshold, weight)
    tops = [xp.max(xp.where(group == one, weighted, 0.0), axis=1) for one in range(groups)]
    return xp.count_nonzero(reached, axis=0), xp.stack(tops)


@fused(EVERY_AXIS)
def _compared(statistics: Array, threshold: Array, weight: Array) -> tuple[Array, Array]:
    statistics = namespace(statistics).where(statistics > 0, statistics, 0.0)
    return statistics >= threshold, statistics * weight
