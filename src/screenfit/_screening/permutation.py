"""Permutation p-values and max(T), without ever holding features x permutations statistics."""

from typing import Any

import numpy as np

from .._backend.devices import Array, device_of, namespace
from .._backend.ops import put_columns
from .._backend.schedule import Scheduler
from .._backend.tails import chi2_log_tail
from .._regression.scan_run import Job
from .categorical import TableScorer
from .correlation import CorrelationScorer
from .kolmogorov import GapScorer
from .permuted_counts import tally
from .permuted_statistics import MAX_CELLS, MAX_DENSE_CLASSES, permuted_statistics
from .scores import PermutationTests, Scores
from .shuffles import KEY_BYTES, Labels, Shuffler
from .tabulate import Block

TIE = 1e-9  # statistics this close count as equal
BATCH_BYTES = 96 << 20


class Tally:
    """For each feature, how often it was matched; for each permutation, its best feature.

    Features compete by `statistic / scale`, and across df by the chi-square tail of that.
    """

    def __init__(self, scores: Scores, observed: Array, by_df: bool, permutations: int) -> None:
        self.device = device = device_of(observed)
        xp = device.xp
        self.testable, self.by_df = scores.testable, by_df
        self.observed = xp.where(scores.testable, observed, 0.0)
        self.threshold = self.observed * (1 - TIE) - TIE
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

    def add(self, numbers: Any, index: Array, matched: Array, tops: Array) -> None:
        xp = self.device.xp
        self.matched = put_columns(self.matched, index, xp.take(self.matched, index) + matched)
        self.tops[:, numbers] = xp.maximum(self.tops[:, numbers], tops)

    def finish(self) -> PermutationTests:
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


def permute_classes(
    scorer: TableScorer | GapScorer, scores: Scores, size: int, permutations: int, seed: int
) -> PermutationTests:
    """Shuffle the classes, of which each stratum has `size`."""
    tabulator = scorer.tabulator
    scheduler, codes = tabulator.scheduler, tabulator.classes.on_host
    shuffler = Shuffler(codes // size, seed, scheduler.device)
    within = (codes % size).astype(np.min_scalar_type(-size))
    total = Tally(scores, scores.statistic, isinstance(scorer, TableScorer), permutations)

    def run(numbers: slice) -> None:
        labels = Labels(_draw(shuffler, within, numbers, -1, scheduler), size)

        def work(block: Block, data: Any) -> list[tuple[slice, Array, Array, Array]]:
            return [
                (_shifted(rows, numbers.start), *total.count(block.positions(columns), statistics))
                for columns, rows, statistics in permuted_statistics(scorer, block, data, labels)
            ]

        def collect(outcomes: list[tuple[slice, Array, Array, Array]]) -> None:
            for outcome in outcomes:
                total.add(*outcome)

        tabulator.run(work, collect, passes=(numbers.stop - numbers.start) // 8 + 1)

    onehot_bytes = 4 * (size - 1) * (size <= MAX_DENSE_CLASSES)
    # A tile holds all of a batch's tables for at least one column.
    levels = int(scheduler.device.xp.max(scores.n_levels)) if isinstance(scorer, TableScorer) else 0
    cells = min(max(levels, 16) * size, MAX_CELLS)
    for numbers in _batches(
        scheduler, permutations, max(len(codes) * (8 + onehot_bytes), 100 * cells)
    ):
        run(numbers)
    return total.finish()


def permute_response(
    scorer: CorrelationScorer,
    scores: Scores,
    residuals: np.ndarray,
    strata: np.ndarray,
    permutations: int,
    seed: int,
) -> PermutationTests:
    """Shuffle what the covariates leave of y, and scan all the shuffles as many responses."""
    scheduler, rows = scorer.scheduler, len(residuals)
    shuffler = Shuffler(np.where(np.isnan(residuals), -1, strata), seed, scheduler.device)
    covariates = np.empty((rows, 0)) if scorer.covariates is None else scorer.covariates
    total = Tally(scores, scores.score, False, permutations)

    def run(numbers: slice) -> None:
        def collect(features: np.ndarray, responses: np.ndarray, sizes: Array) -> None:
            # Shuffles lack the same rows, so `scan` takes them in runs.
            within = slice(int(responses[0]), int(responses[-1]) + 1)
            total.add(_shifted(within, numbers.start), *total.count(features, sizes.T))

        shuffled = _draw(shuffler, residuals, numbers, np.nan, scheduler)
        job = Job(scorer.features, shuffled.T, covariates, scheduler, "classical")
        job.run(lambda fits, _: abs(fits.correlation), collect)

    for numbers in _batches(scheduler, permutations, 8 * rows):
        run(numbers)
    return total.finish()


def _batches(scheduler: Scheduler, permutations: int, each_bytes: int) -> list[slice]:
    """Every batch reads X again, so they are as large as memory allows."""
    return Scheduler(scheduler.device, 1).split(permutations, each_bytes, BATCH_BYTES)


def _draw(
    shuffler: Shuffler, values: np.ndarray, numbers: slice, gap: float, scheduler: Scheduler
) -> Array:
    runs = scheduler.split(numbers.stop - numbers.start, len(values) * KEY_BYTES, 8 << 20)
    drawn = scheduler.run(
        lambda run, _: shuffler.shuffle(values, _shifted(run, numbers.start), gap), runs, id
    )
    return scheduler.device.xp.concat(drawn)


def _shifted(run: slice, by: int) -> slice:
    return slice(run.start + by, run.stop + by)
