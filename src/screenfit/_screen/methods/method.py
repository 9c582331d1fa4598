"""What a screening method must provide, and all that the methods with classes have in common."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._backend import Array, Device, to_host
from ..._blocks import Outcome, TopK
from ..._data import (
    MISSING_CODE,
    Block,
    Classes,
    Labelings,
    Response,
    SortedRows,
)
from ..._stats import Calibration, Tables
from ..job import ScreenJob
from ..labelings import MAX_DENSE_PRODUCT_CLASSES, MAX_TABLE_CELLS, LabeledValues, under_labelings
from ..permutations import Shuffler, Tally, shifted_by
from ..scores import KEY_TIE, AllScores, Findings, Keeper, PermutationTests, Scores
from ..tabulate import TABLE_CELL_BYTES, CountedColumns, Tabulator
from ..target import RowData, Target, classes_of, make_target


class Method(ABC):
    """All that is particular to one way of scoring features."""

    name: str  # as users pass it
    title: str  # as it is printed
    rank_by = "score"  # or "tail", unless the user chooses
    needs_numbers = False  # whether the values of X must be in order, and are not just levels
    needs_numeric_y = False
    has_pvalues = True  # without permutations

    @abstractmethod
    def screen(self, job: ScreenJob, rows: RowData, keeper: Keeper) -> Findings:
        """Score every feature, and hand the scores of each block to the keeper."""

    def check_source(self, job: ScreenJob) -> None:
        """Refuse options that ask for levels, if the method needs numbers."""
        if not self.needs_numbers:
            return
        if job.reading.missing_is_level or job.reading.as_levels.any():
            raise ValueError(
                f"method={self.name!r} uses the values of X as numbers, so missing='level' and "
                "categorical= do not apply. Leave them out, or use method='lr'."
            )


class SortedColumns(NamedTuple):
    """Columns that a method compares by their order alone, without count tables."""

    tabulator: Tabulator
    positions: np.ndarray  # in X
    rows: SortedRows

    def without_last_class(self) -> "SortedColumns":
        return self._replace(rows=next(self.rows.within([self.rows.classes.without_last])))


Group = CountedColumns | SortedColumns


class ClassMethod(Method):
    """A method that compares each feature among the classes of y, or among its bins."""

    cell_bytes = TABLE_CELL_BYTES  # of work space, for each cell of a table
    has_df = True  # whether statistics must be compared through their chi-square tails

    @abstractmethod
    def statistic(self, tables: Tables, calibration: Calibration) -> Array:
        """The statistic of each table. Larger is stronger, and it adds up over strata."""

    @abstractmethod
    def scores(self, group: Group) -> Scores:
        """All that the result holds for each column."""

    @abstractmethod
    def keys(self, tables: Tables, tabulator: Tabulator) -> Array:
        """The `rank_key` of each table, at less cost than all its scores."""

    def tally(self, scores: Scores, tabulator: Tabulator) -> Tally:
        """What compares the values that `relabeled` gives for permutations with the data's own."""
        return Tally(scores, scores.statistic, self.has_df, tabulator.job.permutations)

    def groups(self, block: Block, tabulator: Tabulator) -> Iterator[Group]:
        """Every column of the block, in one group or another."""
        return tabulator.count(block)

    def relabeled(self, group: Group, labelings: Labelings) -> Iterator[LabeledValues]:
        """The statistics of permutations, or the keys of splits."""
        assert isinstance(group, CountedColumns)
        if labelings.holds_out_last:
            of_tables = partial(self.keys, tabulator=group.tabulator)
        else:
            of_tables = partial(self.statistic, calibration=group.tabulator.calibration)
        return under_labelings(group, labelings, of_tables)

    def screen(self, job: ScreenJob, rows: RowData, keeper: Keeper) -> Findings:
        response, notes = classes_of(job, rows)
        target = make_target(response, rows.strata)
        if rows.strata is not None:
            notes.append(f"tested within {target.n_strata:,} strata")
        classes = target.classes(job.scheduler.device)
        tabulator = Tabulator(job, classes, target.n_strata, self.cell_bytes)

        def work(block: Block) -> Iterator[Outcome]:
            for group in self.groups(block, tabulator):
                yield group.positions, self.scores(group)

        tabulator.map(work, keeper.add)
        scores = keeper.finish()
        shuffled = self._permute(scores, tabulator) if job.permutations else None
        return Findings(scores, shuffled, classes.on_host >= 0, response.labels, tuple(notes))

    def screen_splits(
        self,
        job: ScreenJob,
        usable: np.ndarray,
        first: Target,
        others: Sequence[Response],
        depth: int,
    ) -> tuple[Scores, list[np.ndarray]]:
        """All scores for one split of the rows, and the best `depth` features for each other one.

        A split has no class on the rows that it holds out. Levels and bins come from all the
        `usable` rows of X, which says nothing of y, so one pass over X serves every split.
        """
        device, width = job.scheduler.device, job.source.shape[1]
        seen = first.classes(device)
        codes = _with_held_out(seen.on_host, usable, seen.count)
        classes = Classes(codes, seen.count + 1, device)
        tabulator = Tabulator(job, classes, first.n_strata, self.cell_bytes)
        batches = _by_class_totals(others, usable, device)
        scores, best = AllScores(width, device), [TopK(depth, KEY_TIE) for _ in others]

        def work(block: Block) -> Iterator[Outcome]:
            for group in self.groups(block, tabulator):
                yield None, group.positions, self.scores(group.without_last_class())
                for numbers, labelings in batches:
                    for positions, some, keys in self.relabeled(group, labelings):
                        yield numbers[some], positions, _lowest(keys, depth)

        def collect(numbers: np.ndarray | None, positions: np.ndarray, found: Any) -> None:
            if numbers is None:
                return scores.add(positions, found)
            for number, (keys, columns) in zip(numbers, found, strict=True):
                best[number].add(keys, positions[columns])
            return None

        for kept in best:
            kept.add(np.zeros(0), np.zeros(0, np.int64))
        tabulator.map(work, collect, passes=len(others) // 8 + 1)
        return scores.finish(), [kept.best()[1] for kept in best]

    def _permute(self, scores: Scores, tabulator: Tabulator) -> PermutationTests:
        """Shuffle the classes within each stratum."""
        job, codes = tabulator.job, tabulator.classes.on_host
        size, device = tabulator.classes.count // tabulator.strata, job.scheduler.device
        tally = self.tally(scores, tabulator)

        def work(block: Block, first: int, labelings: Labelings) -> Iterator[Outcome]:
            for group in self.groups(block, tabulator):
                for positions, numbers, statistics in self.relabeled(group, labelings):
                    yield shifted_by(numbers, first), *tally.count(positions, statistics)

        # A batch holds its labels, and all its tables for at least one column.
        levels = int(device.xp.max(scores.n_levels)) if self.has_df else 0
        table_bytes = 100 * min(max(levels, 16) * size, MAX_TABLE_CELLS)
        label_bytes = len(codes) * (8 + 4 * (size - 1) * (size <= MAX_DENSE_PRODUCT_CLASSES))
        within = (codes % size).astype(np.min_scalar_type(-size))
        batches = Shuffler(codes // size, job.seed, device).batches(
            within, MISSING_CODE, job.permutations, max(label_bytes, table_bytes), job.scheduler
        )
        for first, shuffled in batches:
            batch = partial(work, first=first, labelings=Labelings(shuffled, size))
            tabulator.map(batch, tally.add, passes=shuffled.shape[0] // 8 + 1)
            del batch, shuffled  # before the next are drawn
        return tally.finish()


def _with_held_out(codes: np.ndarray, usable: np.ndarray, count: int) -> np.ndarray:
    """The codes of `count` classes, with one more class for the usable rows that have none."""
    whole = np.full(len(codes), MISSING_CODE, np.min_scalar_type(-count - 1))
    whole[usable] = np.where(codes[usable] == MISSING_CODE, count, codes[usable])
    return whole


def _by_class_totals(
    splits: Sequence[Response], usable: np.ndarray, device: Device
) -> list[tuple[np.ndarray, Labelings]]:
    """The numbers and labelings of each set of splits that have the same class totals."""
    count = max((len(split.labels) for split in splits), default=0)
    codes = [_with_held_out(split.codes, usable, count) for split in splits]
    alike = defaultdict(list)
    for number, own in enumerate(codes):
        alike[np.bincount(own[usable]).tobytes()].append(number)
    return [
        (
            np.array(some),
            Labelings(device.put(np.stack([codes[at] for at in some])), count + 1, True),
        )
        for some in alike.values()
    ]


def _lowest(keys: Array, depth: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """On the host, the finite keys that may be among the lowest `depth` of a row, and where."""
    keys = to_host(keys)
    bounds = np.partition(keys, min(depth, keys.shape[1]) - 1)[:, min(depth, keys.shape[1]) - 1]
    kept = (keys <= bounds[:, None] + KEY_TIE) & (keys < np.inf)
    return [(own[mask], np.flatnonzero(mask)) for own, mask in zip(keys, kept, strict=True)]
