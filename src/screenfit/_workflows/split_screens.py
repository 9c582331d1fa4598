"""Screens the screening rows of many splits in one pass over X.

Levels and cuts come from all rows of X, which says nothing of y. The rows held out are counted
under a class of their own, whose tables are thrown away, so their y never enters this module.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .._backend.devices import CPU, Array, to_host
from .._backend.ops import sort_rows, true_cells
from .._backend.schedule import Scheduler
from .._backend.tails import chi2_log_tail
from .._input.classes import Classes
from .._input.parts import MISSING_CODE, Features, Part
from .._screening.calibration import Calibration, add_up
from .._screening.categorical import TableScorer, varies_enough
from .._screening.coded import DenseCodes
from .._screening.methods import Options, score_features
from .._screening.null_mean import null_mean_g
from .._screening.permuted_counts import count_permuted
from .._screening.pieces import Piece
from .._screening.prepare import Target
from .._screening.scores import AllScores, Findings
from .._screening.shuffles import Labels
from .._screening.summed import run_on_counts
from .._screening.tables import Tables
from .._screening.tabulate import Block, Reading, Tabulator
from .splits import Split, Study, as_vector

TABLE_METHODS = ("lr", "chi2", "ig")
MAX_PRODUCT_CLASSES = 32  # beyond this, counting each split afresh is the cheaper way


@dataclass(frozen=True)
class SplitScreener:
    features: Features
    study: Study
    reading: Reading
    options: Options
    scheduler: Scheduler

    def screen(
        self, split: Split, others: list[Split] | None = None, depth: int = 0
    ) -> tuple[Findings, list[np.ndarray]]:
        """All scores of one split, and the best `depth` features of each of the others."""
        study, device = self.study, self.scheduler.device
        if self.options.method not in TABLE_METHODS:
            return self._screen_values(split), []
        target, note = study.target(split)
        size, strata = len(target.response.labels), target.n_strata
        codes = np.full(len(study.y), MISSING_CODE)
        codes[study.usable] = size * strata
        codes[split.screening] = _class_codes(target, size)[split.screening]
        classes = Classes(codes, size * (strata + 1), device)
        tabulator = Tabulator(self.features, self.reading, classes, self.scheduler)
        calibration = Calibration(classes.rows, device, True)
        scorer = TableScorer(
            tabulator, self.options.method, calibration, self.options.min_count, strata + 1
        )
        lists = Shortlists(scorer, [study.target(one)[0] for one in others or ()], depth)
        whole = AllScores(self.features.shape[1], device)

        def work(block: Block, data: Any) -> list[Any]:
            return [
                (at, scorer.score(piece, scorer.tables(piece)[:-1]), [*lists.offers(piece, at)])
                for piece in tabulator.pieces(block, data)
                for at in [block.positions(piece.columns)]
            ]

        def collect(outcomes: list[Any]) -> None:
            for positions, scores, offers in outcomes:
                whole.add(positions, scores)
                for offer in offers:
                    lists.add(offer)

        if others:  # their classes are counted against the cells
            tabulator.run(work, collect)
        else:
            run_on_counts(tabulator, work, collect)
        scores = whole.finish()
        notes = (target.response.describe(), *([note] if note else []))
        used = target.response.codes != MISSING_CODE
        return Findings(scores, None, used, target.response.labels, notes), lists.best()

    def _screen_values(self, split: Split) -> Findings:
        """The methods that read no levels. They see y as missing on the rows held out."""
        study = self.study
        classed = study.classes is not None and self.options.method == "kolmogorov"
        covariates = None
        if study.covariates.shape[1] and not classed:
            covariates = Features((Part(study.covariates),), study.covariates.shape, CPU)
        options = replace(self.options, categorical_y=classed)
        y = as_vector(study.seen(split))
        return score_features(
            self.features, y, None, covariates, self.reading, options, self.scheduler
        )


def _class_codes(target: Target, size: int) -> np.ndarray:
    """Each stratum has its own `size` classes. Rows that are not screened are MISSING_CODE."""
    codes = target.response.codes.astype(np.int32)
    if target.strata is None:
        return codes
    return np.where(codes == MISSING_CODE, MISSING_CODE, target.strata.astype(int) * size + codes)


@dataclass(frozen=True)
class _Layout:
    """The classes of some splits, on the rows that a piece has."""

    classes: list[Classes]
    labels: Labels


class _Offer(NamedTuple):
    """The best features of a piece, for some of the splits."""

    numbers: np.ndarray  # of those splits
    split: np.ndarray  # for each feature, a position in `numbers`
    keys: np.ndarray
    positions: np.ndarray


class Shortlists:
    """The best features of each split so far. Workers make offers, and the caller adds them."""

    def __init__(self, scorer: TableScorer, targets: list[Target], depth: int) -> None:
        self.scorer, self.depth = scorer, depth
        self.keys = [np.zeros(0) for _ in targets]
        self.positions = [np.zeros(0, np.int64) for _ in targets]
        if not targets:
            return
        self.device = device = scorer.tabulator.scheduler.device
        plain = Calibration(scorer.tabulator.classes.rows, device, False)
        self.textbook = replace(scorer, calibration=plain)
        self.size = max(len(one.response.labels) for one in targets)
        self.strata = max(one.n_strata for one in targets)
        count = self.size * self.strata
        codes = np.stack([_class_codes(one, self.size) for one in targets])

        def layout(codes: np.ndarray) -> _Layout:
            held_out_last = np.where(codes < 0, count, codes).astype(np.min_scalar_type(-count - 1))
            labels = Labels(device.put(held_out_last), count + 1)
            return _Layout([Classes(one, count, device) for one in codes], labels)

        counted = scorer.tabulator.classes.on_host != MISSING_CODE
        self.layouts = {len(counted): layout(codes)}
        if not counted.all():
            self.layouts[int(counted.sum())] = layout(codes[:, counted])
        # Splits with the same class totals are scored as one set of tables.
        totals = np.stack([one.totals_on_host for one in self.layouts[len(counted)].classes])
        kind = np.unique(totals, axis=0, return_inverse=True)[1].reshape(-1)
        self.alike = [np.flatnonzero(kind == one) for one in range(kind.max() + 1)]

    def best(self) -> list[np.ndarray]:
        return self.positions

    def offers(self, piece: Piece, positions: np.ndarray) -> Iterator[_Offer]:
        if not self.keys or piece.codes.slots - piece.gaps < 2:
            return
        layout, codes = self.layouts[len(piece.classes.on_host)], piece.codes
        count = self.size * self.strata
        if piece.counts is None or count > MAX_PRODUCT_CLASSES or not isinstance(codes, DenseCodes):
            for number, classes in enumerate(layout.classes):
                keys = self._keys(piece, piece.tables(False, self.strata, classes))
                yield self._offer(np.array([number]), keys, positions)
            return
        xp, scheduler = self.device.xp, self.scorer.tabulator.scheduler
        table_bytes = 100 + 12 * codes.slots * count
        column_bytes = len(self.keys) * table_bytes + len(piece.classes.on_host)
        for run in scheduler.split(codes.width, column_bytes):
            inner = count_permuted(codes.take(run).cells, codes.values[:-1], layout.labels)
            for numbers in self.alike:
                classes = layout.classes[numbers[0]]
                part = inner
                if len(self.alike) > 1:
                    part = xp.take(inner, self.device.put(numbers), axis=2)
                part = xp.reshape(part, (*part.shape[:2], -1))
                last = classes.totals[:, None] - xp.sum(part, axis=0, dtype=part.dtype)
                counts = xp.concat([part, last[None, ...]])
                tables = replace(piece, counts=counts, classes=classes).tables(False, self.strata)
                yield self._offer(numbers, self._keys(piece, tables), positions[run])

    def _offer(self, numbers: np.ndarray, keys: Array, positions: np.ndarray) -> _Offer:
        """`keys` holds those of each of the splits, one split's after another's."""
        xp = self.device.xp
        keys = xp.reshape(keys, (len(numbers), len(positions)))
        bound = sort_rows(keys)[:, min(self.depth, len(positions)) - 1]
        rows, columns = true_cells((keys <= bound[:, None]) & (keys < xp.inf))
        found = to_host(xp.take(xp.reshape(keys, (-1,)), rows * len(positions) + columns))
        rows, columns = to_host(rows), to_host(columns)
        return _Offer(numbers, rows, found, positions[columns])

    def add(self, offer: _Offer) -> None:
        for at, number in enumerate(offer.numbers):
            own = offer.split == at
            key = np.concatenate([self.keys[number], offer.keys[own]])
            position = np.concatenate([self.positions[number], offer.positions[own]])
            order = np.lexsort((position, key))[: self.depth]
            self.keys[number], self.positions[number] = key[order], position[order]

    def _keys(self, piece: Piece, strata: list[Tables]) -> Array:
        """What ranks the features, without the work of their calibrated p-values."""
        xp, method = self.device.xp, self.scorer.method
        if method != "lr":  # these rank by what needs no calibration
            scores = self.textbook.score(piece, strata)
            key = -scores.score if method == "ig" else scores.log_tail
            return xp.where(scores.testable, key, xp.inf)
        terms = self.scorer.calibration.terms
        g = add_up([terms.likelihood(tables).g for tables in strata])
        df = add_up([tables.df for tables in strata])
        tail_df = xp.astype(xp.maximum(df, 1), xp.float64)
        scale = xp.maximum(add_up([null_mean_g(tables) for tables in strata]) / tail_df, 1.0)
        totals = add_up([tables.level_totals for tables in strata])
        n_obs = add_up([tables.n_obs for tables in strata])
        testable = (df > 0) & varies_enough(totals, n_obs, self.scorer.min_count)
        return xp.where(testable, chi2_log_tail(g / scale, tail_df), xp.inf)
