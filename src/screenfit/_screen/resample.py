"""Permutation p-values and max(T), without ever holding features x permutations statistics."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._backend import Array, Entries, chi2_log_tail, device_of, is_large, namespace, put_columns
from .._blocks import Scheduler
from .._data import Classes
from .._scan import ScanJob
from .._stats import Tables, pearson
from .categorical import TableScorer
from .correlation import CorrelationScorer
from .count import Codes, DenseCodes, SparseCodes
from .kolmogorov import GapScorer, SortedRows, permuted_gaps, table_gaps
from .scores import PermutationTests, Scores
from .shuffles import (
    KEY_BYTES,
    Labels,
    Shuffler,
    inner_counts,
    permuted_tables,
    sum_table_terms,
    tally,
)
from .tabulate import Block, Piece

# Beyond these, counting each permutation afresh is the cheaper way.
MAX_DENSE_CLASSES, MAX_SPARSE_CLASSES = 64, 17
MAX_CELLS_PER_ROW, MAX_CELLS = 4, 1 << 15
ROWS_PER_TILE = 16
STEP_BYTES = 128  # for each sorted value under each permutation, where there is no kernel

Scorer = TableScorer | GapScorer
Tile = tuple[np.ndarray, slice, Array]  # columns of the part, permutations, and their statistics

EQUAL_STATISTICS = 1e-9  # statistics this close count as equal
BATCH_BYTES = 96 << 20


def permuted_statistics(scorer: Scorer, block: Block, data: Any, labels: Labels) -> Iterator[Tile]:
    tabulator = scorer.tabulator
    if isinstance(scorer, GapScorer):
        sources = scorer.sources(block, data)
    else:
        sources = ((piece.columns, piece) for piece in tabulator.pieces(block, data))
    for columns, source in sources:
        compact = source.classes is not tabulator.classes
        own = labels.on_rows("counted", tabulator.classes.counted if compact else None)
        if isinstance(source, SortedRows):
            yield from _sorted_tiles(tabulator.scheduler, columns, source, own)
        elif (piece := _for_product(source, labels.count)) is None:
            yield from _one_by_one(scorer, source, own)
        elif piece.counts.shape[0] > 1:
            yield from _Product(scorer, piece, own).tiles()


def _sorted_tiles(
    scheduler: Scheduler, columns: np.ndarray, source: SortedRows, labels: Labels
) -> Iterator[Tile]:
    (permutations, rows), steps = labels.codes.shape, source.rows.shape[0]
    # The CPU's kernels hold only the labels and the gaps.
    in_kernel = scheduler.device.kernels == "cpu" and is_large(steps * permutations, 1 << 18)
    each = 4 * rows + 32 * len(columns) if in_kernel else STEP_BYTES * steps
    for run in scheduler.split(permutations, each, 16 << 20):
        yield columns, run, permuted_gaps(source.rows, source, labels, run, source.classes.totals)


def _for_product(piece: Piece, classes: int) -> Piece | None:
    """The piece with its counts, if one product is the way to count all its permutations."""
    codes = piece.codes
    if piece.counts is not None:
        most = MAX_DENSE_CLASSES if isinstance(codes, DenseCodes) else MAX_SPARSE_CLASSES
        return piece if classes <= most else None
    cells = codes.slots * piece.classes.count
    if classes > MAX_SPARSE_CLASSES or cells > min(
        MAX_CELLS_PER_ROW * piece.classes.rows, MAX_CELLS
    ):
        return None
    # With so many levels, their one-hot is sparse.
    assert isinstance(codes, DenseCodes)
    device, (height, width) = piece.classes.device, codes.cells.shape
    place = device.arange(height * width)
    slots = device.xp.reshape(codes.cells, (-1,)) + piece.gaps
    stored = SparseCodes(Entries(place // width, place % width, slots), codes.slots, width, 0)
    return replace(piece, make_codes=lambda: stored, counts=stored.count(piece.classes))


def _statistic(scorer: Scorer) -> Callable[[Tables], Array]:
    if isinstance(scorer, GapScorer):
        return table_gaps
    if scorer.method == "chi2":
        return pearson
    return lambda tables: scorer.calibration.terms.likelihood(tables).g


def _one_by_one(scorer: Scorer, piece: Piece, labels: Labels) -> Iterator[Tile]:
    classes, statistic = piece.classes, _statistic(scorer)
    missing_is_level, device = scorer.tabulator.reading.missing_is_level, classes.device
    first_of_stratum = np.maximum(classes.on_host, 0) // labels.count * labels.count

    def evaluate(codes: np.ndarray) -> Array:
        shuffled = Classes(first_of_stratum + codes, classes.count, device)
        tables = piece.tables(missing_is_level, classes.count // labels.count, shuffled)
        return tables.total(statistic(tables))

    for first in range(0, len(labels.on_host), ROWS_PER_TILE):
        some = labels.on_host[first : first + ROWS_PER_TILE]
        yield (
            piece.columns,
            slice(first, first + len(some)),
            device.xp.stack([*map(evaluate, some)]),
        )


@dataclass(frozen=True)
class _Product:
    """All the permutations of a few columns at once."""

    scorer: Scorer
    piece: Piece
    labels: Labels

    def tiles(self) -> Iterator[Tile]:
        piece, size, permutations = self.piece, self.labels.count, self.labels.codes.shape[0]
        codes, classes = piece.codes, piece.classes
        xp, cells = classes.device.xp, codes.slots * size
        column_bytes = permutations * (16 + cells * (4 if self._sums_suffice() else 40))
        dense = isinstance(codes, DenseCodes)
        runs = self.scorer.tabulator.scheduler.split(
            codes.width, column_bytes + dense * 8 * classes.rows, 16 << 20 if dense else 32 << 20
        )
        strata = [
            (first, slice(first, first + size))
            for first in range(0, classes.count, size)
            if np.count_nonzero(classes.totals_on_host[first : first + size]) > 1
        ]
        for run in runs:
            some, total = codes.take(run), None
            for first, span in strata:
                rows = None if classes.count == size else classes.rows_of(span)
                statistics = self._statistics(
                    some if rows is None else some.take_rows(rows, len(classes.on_host)),
                    self.labels.on_rows(first, rows),
                    xp.sum(piece.counts[:, span, run], axis=1, dtype=xp.int32),
                    classes.totals[span],
                )
                total = statistics if total is None else total + statistics
            yield piece.columns[run], slice(0, permutations), total

    def _sums_suffice(self) -> bool:
        """Whether G can be summed from the product, without building the tables."""
        return (
            isinstance(self.scorer, TableScorer)
            and self.scorer.method != "chi2"
            and self.scorer.calibration.terms.tabulated
            and not (self.scorer.tabulator.reading.missing_is_level and self.piece.gaps > 1)
        )

    def _statistics(
        self, codes: Codes, labels: Labels, slot_totals: Array, class_totals: Array
    ) -> Array:
        xp, gaps = namespace(slot_totals), self.piece.gaps
        missing_is_level = self.scorer.tabulator.reading.missing_is_level
        inner = inner_counts(codes, labels, class_totals)
        if not (isinstance(self.scorer, TableScorer) and self._sums_suffice()):
            tables = permuted_tables(inner, slot_totals, class_totals, gaps, missing_is_level)
            return xp.reshape(_statistic(self.scorer)(tables), inner.shape[2:])
        terms, gaps = self.scorer.calibration.terms, 0 if missing_is_level else gaps
        level_totals = slot_totals[gaps:, :]
        rows = xp.sum(level_totals, axis=0, keepdims=True, dtype=xp.int32)
        offset = (terms.sum(rows, 1) - terms.sum(level_totals, 1))[0, :]
        return sum_table_terms(
            inner, slot_totals, class_totals, gaps, terms.table[0, :], offset, 2 * terms.unit
        )


class Tally:
    """For each feature, how often it was matched; for each permutation, its best feature.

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
        job = ScanJob(scorer.features, shuffled.T, covariates, scheduler, "classical")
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
