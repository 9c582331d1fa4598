"""The Kolmogorov filter: the largest gap between any two classes' distribution functions.

A gap is packed into one integer with the class that lags at it, the class of the larger values.
One maximum then finds both, and gaps that differ only by rounding tie. With fewer than two classes
the integer is -1.
"""

from collections.abc import Iterator

from ..._backend import (
    GAP_CLASSES,
    GAP_UNITS,
    Array,
    any_true,
    device_of,
    fusable,
    is_large,
    length,
    max_by,
    namespace,
)
from ..._data import Block, Classes, Labelings, SortedRows
from ..._stats import Calibration, Tables
from ..job import ScreenJob
from ..labelings import LabeledValues, on_rows_of
from ..scores import Findings, Keeper, Scores, rank_key
from ..tabulate import CountedColumns, Tabulator
from ..target import RowData
from .method import ClassMethod, Group, SortedColumns

SORTED_CELL_BYTES = 128
STEP_BYTES = 128  # for each sorted value under each permutation, where there is no kernel


class Kolmogorov(ClassMethod):
    """Columns of a few values are counted, and the others are walked along in sorted order."""

    name, title = "kolmogorov", "Kolmogorov filter"
    needs_numbers, has_pvalues, has_df = True, False, False
    cell_bytes = 20  # a count, its share, and the search for the lowest

    def screen(self, job: ScreenJob, rows: RowData, keeper: Keeper) -> Findings:
        if rows.strata is not None:
            raise ValueError("method='kolmogorov' takes no strata. Use method='lr'.")
        return super().screen(job, rows, keeper)

    def groups(self, block: Block, tabulator: Tabulator) -> Iterator[Group]:
        if tabulator.classes.count > GAP_CLASSES:
            raise ValueError(
                f"method='kolmogorov' takes at most {GAP_CLASSES:,} classes. Use method='lr'."
            )
        counted, others = tabulator.count_common_values(block)
        if counted is not None:
            yield counted
        for positions, columns in tabulator.sortable(block, others, SORTED_CELL_BYTES):
            yield SortedColumns(tabulator, positions, columns.sorted_rows())

    def statistic(self, tables: Tables, calibration: Calibration) -> Array:
        high, low, _ = _table_shares(tables)
        return namespace(high).max(high - low, axis=0)

    def scores(self, group: Group) -> Scores:
        min_count = group.tabulator.job.min_count
        if isinstance(group, SortedColumns):
            return _of_sorted(group.rows, min_count)
        return _of_tables(group.tables(), min_count)

    def keys(self, tables: Tables, tabulator: Tabulator) -> Array:
        return rank_key(_of_tables(tables, tabulator.job.min_count), self.rank_by)

    def relabeled(self, group: Group, labelings: Labelings) -> Iterator[LabeledValues]:
        if isinstance(group, CountedColumns):
            yield from super().relabeled(group, labelings)
            return
        (tabulator, positions, columns), job = group, group.tabulator.job
        labelings = on_rows_of(columns.classes, labelings, tabulator)
        device, (count, rows) = job.scheduler.device, labelings.codes.shape
        if labelings.holds_out_last:
            splits = (
                Classes(one, labelings.count, device).without_last for one in labelings.on_host
            )
            for at, seen in enumerate(columns.within(splits)):
                keys = rank_key(_of_sorted(seen, job.min_count), self.rank_by)
                yield positions, slice(at, at + 1), keys[None, :]
            return
        # The CPU's kernels hold only the labels and the gaps.
        steps = columns.rows.shape[0]
        in_kernel = device.kernels == "cpu" and is_large(steps * count, 1 << 18)
        each = 4 * rows + 32 * len(positions) if in_kernel else STEP_BYTES * steps
        for some in job.scheduler.split(count, each, 16 << 20):
            yield positions, some, permuted_gaps(columns.rows, columns, labelings, some)


def _of_tables(tables: Tables, min_count: int) -> Scores:
    xp, device = namespace(tables.cells), device_of(tables.cells)
    high, low, shares = _table_shares(tables)
    numbers = device.arange(shares.shape[1], dtype=xp.int32)[:, None]
    lagging = xp.min(xp.where(shares == low[:, None, :], numbers, GAP_CLASSES - 1), axis=1)
    packed = xp.max(_pack(high - low, xp.astype(lagging, xp.int64)), axis=0)
    packed = xp.where(xp.count_nonzero(tables.class_totals, axis=0) > 1, packed, -1)
    minor_count = tables.n_obs - xp.max(tables.level_totals, axis=0)
    n_levels = xp.count_nonzero(tables.level_totals, axis=0)
    return _scores(packed, tables.n_obs, n_levels, minor_count >= min_count)


def _of_sorted(columns: SortedRows, min_count: int) -> Scores:
    classes, n_obs, n_levels = columns.classes, columns.n_obs(), columns.n_levels()
    packed = packed_gaps(columns.rows, columns, classes.codes[None, :], classes.totals)
    varies = n_levels > min_count
    if min_count > 1 and any_true(~varies):
        varies = n_obs - columns.mode_count() >= min_count
    return _scores(packed[0, :], n_obs, n_levels, varies)


def _scores(packed: Array, n_obs: Array, n_levels: Array, varies: Array) -> Scores:
    xp, size = namespace(packed), _size(packed)
    untested = xp.full_like(size, xp.nan)
    return Scores(
        score=size,
        statistic=size,
        df=xp.zeros_like(packed),
        log_pvalue=untested,
        log_tail=untested,
        scale=1 / xp.sqrt(xp.astype(n_obs, xp.float64)),
        n_obs=n_obs,
        n_levels=n_levels,
        binned=size < 0,
        enriched=GAP_CLASSES - 1 - packed % GAP_CLASSES,
        testable=(packed >= 0) & varies,
    )


def _pack(gap: Array, lagging: Array) -> Array:
    xp = namespace(gap)
    units = xp.astype(xp.maximum(gap, 0.0) * GAP_UNITS + 0.5, xp.int64)
    return units * GAP_CLASSES + (GAP_CLASSES - 1 - lagging)


def _size(packed: Array) -> Array:
    xp = namespace(packed)
    return xp.astype(xp.maximum(packed, 0) // GAP_CLASSES, xp.float64) / GAP_UNITS


def _table_shares(tables: Tables) -> tuple[Array, Array, Array]:
    """The highest and lowest of the classes' distribution functions, and all of them.

    The last level, where all are 1, is left out. An absent class is put above the rest.
    """
    xp, grid = namespace(tables.cells), tables.grid()
    shares = xp.astype(grid[: max(grid.shape[0] - 1, 1), ...], xp.float64)
    for level in range(1, shares.shape[0]):  # there are few, and NumPy's running sum is slow
        shares[level, ...] += shares[level - 1, ...]
    totals = xp.astype(tables.class_totals, xp.float64)
    shares /= xp.maximum(totals, 1.0)
    high = xp.max(shares, axis=1)
    shares += 2 * xp.astype(totals == 0, xp.float64)
    return high, xp.min(shares, axis=1), shares


def _many_steps(rows: Array, _: SortedRows, labels: Array, totals: Array) -> bool:
    return is_large(rows.size * labels.shape[0] * totals.size, 1 << 19)


@fusable("kolmogorov", when=_many_steps)
def packed_gaps(rows: Array, columns: SortedRows, labels: Array, totals: Array) -> Array:
    """(labelings, columns) gaps for (labelings, rows) classes, which all have these totals."""
    device = device_of(rows)
    xp, edges, (ends, column) = device.xp, columns.edges, columns.tie_ends()
    count, width = labels.shape[0], columns.stops.shape[0]
    labels = xp.where(rows >= 0, xp.take(labels, xp.maximum(rows, 0), axis=1), -1)
    marks = xp.cumulative_sum(xp.astype(rows < 0, xp.int64), include_initial=True)
    past_zeros = xp.take(marks, ends + 1) > xp.take(xp.take(marks, edges), column)

    high = device.zeros((count, ends.shape[0]), xp.float64)
    low, lagging = high + 2, xp.astype(high, xp.int64)
    occurring = device.zeros((count, width), xp.int64)
    for number in range(totals.shape[0]):
        running = xp.cumulative_sum(
            xp.astype(labels == number, xp.int64), axis=1, include_initial=True
        )
        start, stop, end, below = (
            xp.take(running, at, axis=1) for at in (edges[:-1], columns.stops, edges[1:], ends + 1)
        )
        total = xp.astype(totals[number], xp.int64)
        size, zeros = total - (end - stop), total - (end - start)
        occurring += xp.astype(size > 0, xp.int64)
        start, size, zeros = (xp.take(one, column, axis=1) for one in (start, size, zeros))
        below = below - start + xp.where(past_zeros, zeros, 0)
        share = xp.astype(below, xp.float64) / xp.astype(size, xp.float64)  # NaN if it is absent
        lagging = xp.where(share < low, number, lagging)
        high, low = xp.where(share > high, share, high), xp.where(share < low, share, low)
    index = xp.reshape(device.arange(count)[:, None] * width + column, (-1,))
    best = max_by(index, count * width, xp.reshape(_pack(high - low, lagging), (-1,)))
    return xp.where(occurring > 1, xp.reshape(best, (count, width)), -1)


@fusable("kolmogorov", when=lambda rows, _, __, some: is_large(rows.size * length(some), 1 << 18))
def permuted_gaps(rows: Array, columns: SortedRows, labels: Labelings, some: slice) -> Array:
    """(permutations, columns) gaps under some of the permutations."""
    return _size(packed_gaps(rows, columns, labels.codes[some, :], labels.totals))
