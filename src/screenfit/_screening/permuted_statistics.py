"""A block's statistics under a batch of permutations, a tile at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._backend.devices import Array, namespace
from .._backend.fusion import is_large
from .._backend.schedule import Scheduler
from .._backend.sparse import Entries
from .._input.classes import Classes
from .categorical import TableScorer
from .coded import Codes, DenseCodes, SparseCodes
from .contingency import pearson
from .kolmogorov import GapScorer, SortedRows, permuted_gaps, table_gaps
from .permuted_counts import inner_counts, permuted_tables, sum_table_terms
from .pieces import Piece
from .shuffles import Labels
from .tables import Tables
from .tabulate import Block

# Beyond these, counting each permutation afresh is the cheaper way.
MAX_DENSE_CLASSES, MAX_SPARSE_CLASSES = 64, 17
MAX_CELLS_PER_ROW, MAX_CELLS = 4, 1 << 15
ROWS_PER_TILE = 16
STEP_BYTES = 128  # for each sorted value under each permutation, where there is no kernel

Scorer = TableScorer | GapScorer
Tile = tuple[np.ndarray, slice, Array]  # columns of the part, permutations, and their statistics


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
