"""Scores a piece of X for many splits at once, as far as ranking and selection need."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from .._backend import Array, device_of, namespace, put_columns
from .._data import MISSING_CODE, Classes
from .._scan import Fits, all_tests
from .._screen import (
    DenseCodes,
    GapScorer,
    Labels,
    Piece,
    Scores,
    SortedRows,
    TableScorer,
    Target,
    count_permuted,
    table_gaps,
    varies_enough,
)
from .._stats import Calibration, Tables
from .shortlists import Offer, Wanted, some_scores

MAX_PRODUCT_CLASSES = 32  # beyond this, counting each split afresh is the cheaper way


@dataclass(frozen=True)
class _Layout:
    """The classes of the splits, on the rows that a piece has."""

    classes: list[Classes]
    labels: Labels


class SplitScorer:
    """For the methods that have classes."""

    def __init__(
        self, targets: list[Target], scorer: TableScorer | GapScorer, wanted: Wanted
    ) -> None:
        self.scorer, self.wanted, self.scheduler = scorer, wanted, scorer.tabulator.scheduler
        device, counted = self.scheduler.device, scorer.tabulator.classes.on_host != MISSING_CODE
        if isinstance(scorer, TableScorer) and scorer.method != "lr" and not wanted.pvalues:
            plain = Calibration(int(counted.sum()), device, False)  # these rank without it
            self.scorer = replace(scorer, calibration=plain)
        size = max(len(one.response.labels) for one in targets)
        self.strata = max(one.n_strata for one in targets)
        self.count = count = size * self.strata
        codes = np.stack([one.class_codes(size) for one in targets], dtype=np.int32)

        def layout(codes: np.ndarray) -> _Layout:
            held_out_last = np.where(codes < 0, count, codes).astype(np.min_scalar_type(-count - 1))
            labels = Labels(device.put(held_out_last), count + 1)
            return _Layout([Classes(one, count, device) for one in codes], labels)

        self.layouts = {len(counted): layout(codes)}
        if not counted.all():
            self.layouts[int(counted.sum())] = layout(codes[:, counted])
        # Splits with the same class totals are scored as one set of tables.
        totals = np.stack([one.totals_on_host for one in self.layouts[len(counted)].classes])
        kind = np.unique(totals, axis=0, return_inverse=True)[1].reshape(-1)
        self.alike = [np.flatnonzero(kind == one) for one in range(kind.max() + 1)]

    def offers(self, source: Piece | SortedRows, positions: np.ndarray) -> Iterator[Offer]:
        if isinstance(source, SortedRows):
            assert isinstance(self.scorer, GapScorer)
            for number, own in enumerate(
                _by_split(source, self.layouts[len(source.classes.on_host)].classes)
            ):
                scores = self.scorer.of_sorted(own)
                yield self.wanted.offer(np.array([number]), positions, scores)
        elif source.codes.slots - source.gaps > 1:
            for numbers, run, tables in self._tables(source):
                yield self.wanted.offer(numbers, positions[run], self._of_tables(source, tables))

    def _tables(self, piece: Piece) -> Iterator[tuple[np.ndarray, slice, Tables]]:
        """Some splits, a run of the piece's columns, and their tables."""
        layout, codes = self.layouts[len(piece.classes.on_host)], piece.codes
        many = piece.counts is None or self.count > MAX_PRODUCT_CLASSES
        if many or not isinstance(codes, DenseCodes):
            for number, classes in enumerate(layout.classes):
                yield np.array([number]), slice(None), piece.tables(False, self.strata, classes)
            return
        device, table_bytes = self.scheduler.device, 100 + 12 * codes.slots * self.count
        xp, column_bytes = device.xp, len(layout.classes) * table_bytes + len(piece.classes.on_host)
        for run in self.scheduler.split(codes.width, column_bytes):
            inner = count_permuted(codes.take(run).cells, codes.values[:-1], layout.labels)
            for numbers in self.alike:
                classes = layout.classes[numbers[0]]
                part = xp.take(inner, device.put(numbers), axis=2) if len(self.alike) > 1 else inner
                part = xp.reshape(part, (*part.shape[:2], -1))
                last = classes.totals[:, None] - xp.sum(part, axis=0, dtype=part.dtype)
                own = replace(piece, counts=xp.concat([part, last[None, ...]]), classes=classes)
                yield numbers, run, own.tables(False, self.strata)

    def _of_tables(self, piece: Piece, tables: Tables) -> Scores:
        scorer = self.scorer
        if isinstance(scorer, TableScorer) and scorer.method != "lr":
            return scorer.score(piece, tables)
        xp, n_obs = namespace(tables.cells), tables.total(tables.n_obs)
        varies = varies_enough(tables.total(tables.level_totals), n_obs, scorer.min_count)
        testable = (tables.total(tables.df) > 0) & varies
        if isinstance(scorer, GapScorer):
            return some_scores(testable, score=table_gaps(tables))
        test = scorer.calibration.test(tables, pvalues=self.wanted.pvalues)
        score = test.g / xp.astype(n_obs, xp.float64)
        return some_scores(
            testable, score=score, log_tail=test.log_tail, log_pvalue=test.log_pvalue
        )


def _by_split(columns: SortedRows, splits: list[Classes]) -> Iterator[SortedRows]:
    """Each split's screening rows. Leaving rows out keeps the order, so one sort serves all."""
    device = device_of(columns.rows)
    xp = device.xp
    (marks,) = xp.nonzero(columns.rows < 0)
    # The entries of a run of equal values share a number, and missing ones have none.
    run = xp.cumulative_sum(xp.astype(columns.ends, xp.int32), dtype=xp.int32, include_initial=True)
    entry = device.arange(columns.rows.shape[0])
    present = entry < xp.take(
        columns.stops, xp.searchsorted(columns.edges, entry, side="right") - 1
    )
    run = xp.where(present, run[:-1], -1)
    for classes in splits:
        screened = xp.take(device.put(np.append(classes.on_host >= 0, False)), columns.rows)
        (kept,) = xp.nonzero(screened)
        if marks.shape[0]:  # which stay where some screening row is not stored
            stored = xp.diff(xp.searchsorted(kept, columns.edges))
            column = xp.searchsorted(columns.edges, marks, side="right") - 1
            (kept,) = xp.nonzero(
                put_columns(screened, marks, xp.take(stored, column) < classes.rows)
            )
        own = xp.take(run, kept)
        ends = (own != xp.concat([own[1:], device.full(1, -1, own.dtype)])) & (own >= 0)
        bounds = (xp.searchsorted(kept, at) for at in (columns.edges, columns.stops))
        yield SortedRows(xp.take(columns.rows, kept), ends, next(bounds), next(bounds), classes)


def correlation_scores(fits: Fits, rare: Array | None, pvalues: bool) -> Scores:
    """Of a block's fits, one response's after another's."""
    xp = namespace(fits.df)
    testable = ~xp.isnan(fits.correlation) & (fits.df > 0)[:, None]
    fields = {"score": xp.abs(fits.correlation)}
    if pvalues:  # which a rare feature does not get
        fields["log_pvalue"] = all_tests(fits, rare).log_pvalue
    elif rare is not None:
        testable &= ~rare[:, None]
    flat = {name: xp.reshape(one.T, (-1,)) for name, one in fields.items()}
    return some_scores(xp.reshape(testable.T, (-1,)), **flat)
