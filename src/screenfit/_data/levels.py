"""The rule that reads a numeric column as levels or cuts it into intervals.

Either way a level is a run of the sorted column, so a column's reading is where its runs end.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._backend import (
    EVERY_AXIS,
    LAST_AXIS,
    LOOKUP,
    Array,
    Columns,
    any_true,
    device_of,
    fusable,
    fused,
    gather,
    is_kind,
    is_large,
    namespace,
    pick,
    sort_rows,
    stable_argsort,
    sum_by,
    to_host,
)
from .source import MISSING_CODE, Part

MAX_WHOLE_LEVELS = 10
ROWS_PER_GROUP = 10
FEW_LEVELS = 32  # up to here, comparing with every level beats searching for the right one
SAMPLE_CELLS = 1 << 13


@dataclass(frozen=True)
class OrderedColumns:
    """Each column's values in rising order, without its missing ones.

    Methods take and give arrays with one column for each of these columns.
    """

    values: Array  # all columns end to end
    start: Array
    stored: Array
    zeros: Array | None = None  # zeros that are not stored
    negatives: Array | None = None  # where those zeros belong

    @classmethod
    def of_dense(cls, block: Array) -> "OrderedColumns":
        device = device_of(block)
        xp, (rows, width) = device.xp, block.shape
        values = xp.reshape(sort_rows(block.T), (-1,))
        start = device.arange(width) * rows
        stored = device.full(width, rows)
        if is_kind(block, "real floating"):  # NaN sorts last, past infinity
            infinity = device.full((1, width), xp.inf, block.dtype)
            stored = count_up_to(values, start, stored, infinity, True)[0, :]
        return cls(values, start, stored)

    @classmethod
    def of_stored(cls, columns: Columns, rows: int) -> "OrderedColumns":
        values, start, stored = sort_stored(columns.values, columns)
        zero = device_of(values).zeros((1, start.shape[0]), values.dtype)
        negatives = count_up_to(values, start, stored, zero, False)[0, :]
        return cls(values, start, stored, rows - columns.size, negatives)

    def take(self, columns: np.ndarray) -> "OrderedColumns":
        fields = (self.start, self.stored, self.zeros, self.negatives)
        start, stored, *sparse = (pick(one, columns) for one in fields if one is not None)
        return OrderedColumns(self.values, start, stored, *sparse)

    @cached_property
    def size(self) -> Array:
        return self.stored if self.zeros is None else self.stored + self.zeros

    @fused(EVERY_AXIS, values=LOOKUP)
    def at(self, position: Array) -> Array:
        """The value at each position; the last one for a position past the end."""
        xp, zeros, negatives = namespace(position), self.zeros, self.negatives
        position = xp.maximum(xp.minimum(position, self.size - 1), 0)
        if zeros is None or negatives is None:
            return gather(self.values, self.start + position)
        past_zeros = position >= negatives + zeros
        stored = xp.where(past_zeros, position - zeros, xp.minimum(position, negatives))
        found = gather(self.values, self.start + stored)
        return xp.where(past_zeros | (position < negatives), found, 0)

    def rank(self, value: Array, inclusive: bool) -> Array:
        """How many of the column's values lie below each value, or at or below it."""
        count = count_up_to(self.values, self.start, self.stored, value, inclusive)
        if self.zeros is None:
            return count
        return count + namespace(count).where(value >= 0 if inclusive else value > 0, self.zeros, 0)


def _has_many(values: Array, *_: Any) -> bool:
    return is_large(values.size, 1 << 18)


@fusable("sorted", when=_has_many)
def sort_stored(values: Array, columns: Columns) -> tuple[Array, Array, Array]:
    """The first three fields of `OrderedColumns`."""
    device = device_of(values)
    _, column, values = columns.entries()
    xp, present = device.xp, values == values
    values, column = values[present], column[present]
    stored = sum_by(column, columns.size.shape[0])
    by_value = stable_argsort(values)
    values = xp.take(values, xp.take(by_value, stable_argsort(xp.take(column, by_value))))
    # One spare value lets a column with nothing stored be looked up like the rest.
    values = xp.concat([values, device.zeros(1, values.dtype)])
    return values, xp.cumulative_sum(stored) - stored, stored


@fusable("sorted", when=lambda values, _, marks: _has_many(values) and len(marks) > 256)
def alike_columns(
    values: Array, ordered: OrderedColumns, marks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Groups of columns with one mark, and ties, signs and whole numbers in the same places.

    Gives a column from each group, and each column's group. The kernel compares 64-bit hashes.
    Array operations would take longer to find groups than those save, so here each stands alone.
    """
    return np.arange(len(marks)), np.arange(len(marks))


@fusable("sorted", when=lambda values, *rest: _has_many(values) or _has_many(rest[2]))
def count_up_to(values: Array, start: Array, size: Array, targets: Array, inclusive: bool) -> Array:
    """Binary search for `targets[:, j]` in the sorted run `values[start[j]:start[j] + size[j]]`."""
    xp = namespace(values)
    count = xp.zeros_like(targets, dtype=xp.int64)
    for power in reversed(range(int(xp.max(size)).bit_length())):
        tried = xp.minimum(count + (1 << power), size)
        found = gather(values, start + xp.maximum(tried - 1, 0))
        count = xp.where(found <= targets if inclusive else found < targets, tried, count)
    return count


@dataclass(frozen=True)
class Reading:
    """How columns become levels."""

    bins: int
    as_levels: np.ndarray  # for each input column, whether every distinct value is a level
    whole_too: bool  # whether the same holds for columns of a few whole numbers
    missing_is_level: bool

    def levels_in(self, part: Part, positions: np.ndarray) -> np.ndarray:
        """`as_levels` for some of a part's columns, given their positions in the input."""
        return self.as_levels[positions] | (part.labels is not None or part.is_boolean)


@dataclass(frozen=True)
class Levels:
    """Each column's levels as the range of values they hold: (levels, columns), lowest first.

    A column with fewer levels repeats its largest value. One column may stand for all.
    """

    lowest: Array
    highest: Array
    binned: Array  # whether each column was cut


def guess_values(cells: Array, most: int, whole: bool, missing_value: float | None) -> np.ndarray:
    """The commonest values in a sample of 1-D or 2-D `cells`, if they cover half of it.

    At most `most` of them are not missing. Counting verifies the guess, column by column.
    """
    if cells.ndim == 1:
        sample = cells[:: cells.shape[0] // SAMPLE_CELLS | 1]
    else:
        columns = cells[:, :: cells.shape[1] // 128 | 1]
        sample = columns[:: cells.shape[0] * columns.shape[1] // SAMPLE_CELLS | 1, :]
    sample = to_host(sample)
    values, counts = np.unique(sample, return_counts=True)
    values[values == 0] = 0  # not -0.0
    missing = is_missing(values, missing_value)
    usable = np.flatnonzero(~missing & (_is_whole(values) | (not whole)))
    chosen = missing.copy()
    chosen[usable[np.argsort(-counts[usable], kind="stable")[:most]]] = True
    return values[chosen & (2 * counts[chosen].sum() >= sample.size)]


def is_missing(values: np.ndarray, missing_value: float | None) -> np.ndarray:
    marked = missing_value is not None and values.astype(float) == missing_value
    return (values != values) | marked


@dataclass(frozen=True)
class Cuts:
    """Where the levels of sorted columns end. Columns that are read alike may share an entry."""

    ends: Array  # (levels, entries), padded with the column's size
    binned: Array
    entry: np.ndarray  # of each column

    @cached_property
    def counts(self) -> np.ndarray:
        """How many levels each column has, on the host."""
        ends = self.ends
        return to_host(namespace(ends).count_nonzero(ends < ends[-1, :], axis=0))[self.entry] + 1

    def levels(self, ordered: OrderedColumns, columns: np.ndarray) -> Levels:
        """Of some of the columns, with no more rows than those need."""
        xp, at = namespace(self.ends), device_of(self.ends).put(self.entry[columns])
        ends = xp.take(self.ends[: int(self.counts[columns].max()), :], at, axis=1)
        return Levels(*_ranges(ordered.take(columns), ends), xp.take(self.binned, at))


@fused(LAST_AXIS, values=LOOKUP)
def _ranges(ordered: OrderedColumns, ends: Array) -> tuple[Array, Array]:
    xp = namespace(ends)
    starts = xp.concat([xp.zeros_like(ends[:1, :]), ends[:-1, :]])
    return ordered.at(starts) + 0, ordered.at(ends - 1) + 0  # -0.0 becomes 0.0


def find_cuts(ordered: OrderedColumns, bins: int, as_levels: np.ndarray, whole_too: bool) -> Cuts:
    """Apply the rule.

    Columns marked in `as_levels` take every distinct value as a level, and with `whole_too` so do
    columns of a few whole numbers. The others are cut.
    """
    # The rule sees only a column's pattern, and most short or untied columns share theirs.
    examples, entry = alike_columns(ordered.values, ordered, as_levels)
    if len(examples) < len(entry):
        ordered, as_levels = ordered.take(examples), as_levels[examples]
    device = device_of(ordered.values)
    size, as_levels = ordered.size, device.put(as_levels)
    ends, kept = few_values(ordered, as_levels, whole_too)
    if any_true(as_levels & ~kept):
        ends = _either(kept | ~as_levels, ends, _distinct_values(ordered), size)
    binned = ~(kept | as_levels)
    if any_true(binned):
        ends = _either(binned, _quantile_cuts(ordered, bins), ends, size)
    return Cuts(_without_repeats(ends, size), binned, entry)


def read_levels(
    ordered: OrderedColumns, bins: int, as_levels: np.ndarray, whole_too: bool
) -> Levels:
    return find_cuts(ordered, bins, as_levels, whole_too).levels(ordered, np.arange(len(as_levels)))


def _is_whole(values: Array) -> Array:
    xp = namespace(values)
    if not is_kind(values, "real floating"):
        return xp.ones_like(values, dtype=xp.bool)
    return xp.isfinite(values) & (xp.floor(values) == values)


def few_values(ordered: OrderedColumns, as_levels: Array, whole_too: bool) -> tuple[Array, Array]:
    """The ends of each column's first runs, and whether those are all its runs and are levels.

    That holds for FEW_LEVELS values in `as_levels` columns, and for a few whole numbers elsewhere.
    """
    xp, size = namespace(ordered.values), ordered.size
    end = xp.zeros_like(size)[None, :]
    whole, ends = (end == 0) & whole_too, []
    for step in range(FEW_LEVELS):
        end, whole, has_more = _next_run(ordered, end, whole, as_levels, step < MAX_WHOLE_LEVELS)
        ends.append(end)
        if not any_true(has_more):
            break
    return xp.concat(ends), ((whole | as_levels) & (end == size))[0, :]


@fused(LAST_AXIS, values=LOOKUP)
def _next_run(
    ordered: OrderedColumns, end: Array, whole: Array, as_levels: Array, is_few: bool
) -> tuple[Array, Array, Array]:
    """The next run's end, whether all so far are a few whole numbers, and whether to go on."""
    value = ordered.at(end)
    whole = whole & ((_is_whole(value) & is_few) | (end == ordered.size))
    end = namespace(end).maximum(ordered.rank(value, True), end)
    return end, whole, (whole | as_levels) & (end < ordered.size)


def _distinct_values(ordered: OrderedColumns) -> Array:
    device = device_of(ordered.values)
    xp = device.xp
    position = device.arange(max(1, int(xp.max(ordered.size))))[:, None]
    values = ordered.at(position)
    changes = xp.concat([values[1:, :] != values[:-1, :], values[:1, :] != values[:1, :]])
    most = int(xp.max(xp.count_nonzero(changes, axis=0))) + 1
    return sort_rows(xp.where(changes, position + 1, ordered.size).T)[:, :most].T


def _quantile_cuts(ordered: OrderedColumns, bins: int) -> Array:
    """A value that fills a bin stands alone; the stretches between such values share the rest."""
    xp, size = namespace(ordered.values), ordered.size
    low, high, heavy, *spare = _heavy_runs(ordered, bins)
    ends, start = [], xp.zeros_like(size)
    for at in np.flatnonzero(to_host(xp.any(heavy, axis=1))).tolist():
        stop, resume = (xp.where(heavy[at, :], edge[at, :], start) for edge in (low, high))
        ends += [_cut_stretch(ordered, bins, start, stop, *spare), xp.stack([stop, resume])]
        start = resume
    return xp.concat([*ends, _cut_stretch(ordered, bins, start, size, *spare)])


@fused(LAST_AXIS, values=LOOKUP)
def _heavy_runs(ordered: OrderedColumns, bins: int) -> tuple[Array, ...]:
    """The ends of some runs, which of them fill a bin, and the bins and rows that those leave."""
    device = device_of(ordered.values)
    xp, size = device.xp, ordered.size
    # A run as long as a bin must cover one of these positions.
    candidates = ordered.at(device.arange(1, bins + 1)[:, None] * -(-size // bins) - 1)
    low, high = ordered.rank(candidates, False), ordered.rank(candidates, True)
    repeated = xp.concat([low[:1, :] < 0, low[1:, :] == low[:-1, :]])
    heavy = ((high - low) * bins >= size) & ~repeated
    spare_bins = bins - xp.count_nonzero(heavy, axis=0)
    light_rows = xp.maximum(size - xp.sum(xp.where(heavy, high - low, 0), axis=0), 1)
    return low, high, heavy, spare_bins, light_rows


@fused(LAST_AXIS, values=LOOKUP)
def _cut_stretch(
    ordered: OrderedColumns,
    bins: int,
    start: Array,
    stop: Array,
    spare_bins: Array,
    light_rows: Array,
) -> Array:
    device = device_of(start)
    xp, size, rows = device.xp, ordered.size, stop - start
    share = (2 * spare_bins * rows + light_rows) // (2 * light_rows)
    # However short a column is, it needs two groups to be tested.
    least = 1 + xp.astype(rows == size, xp.int64)
    groups = xp.maximum(xp.minimum(share, rows // ROWS_PER_GROUP), least)
    step = device.arange(1, bins + 1)[:, None]
    quantile = start + xp.minimum(step, groups) * (rows - 1) // groups
    end = ordered.rank(ordered.at(quantile[:-1, :]), True)
    # Ties can push a cut almost to the next one, which would leave a sliver.
    roomy = 2 * (quantile[1:, :] + 1 - end) >= xp.minimum(rows // groups, ROWS_PER_GROUP)
    return xp.where(roomy & (step[:-1, :] < groups), end, size)


@fused(LAST_AXIS)
def _either(first_wanted: Array, first: Array, second: Array, size: Array) -> Array:
    xp = namespace(size)
    return xp.concat([xp.where(first_wanted, first, size), xp.where(first_wanted, size, second)])


def _without_repeats(ends: Array, size: Array) -> Array:
    """Each column's distinct ends in order, padded with its size."""
    xp = namespace(size)
    ends = sort_rows(xp.concat([xp.where(ends > 0, ends, size), size[None, :]]).T)
    repeated = xp.concat([ends[:, :1] < 0, ends[:, 1:] == ends[:, :-1]], axis=1)
    most = int(xp.max(xp.count_nonzero(~repeated, axis=1)))
    return sort_rows(xp.where(repeated, size[:, None], ends))[:, :most].T


def dense_codes(block: Array, levels: Levels) -> Array:
    """Each cell's level, or MISSING_CODE for NaN."""
    if levels.highest.shape[0] <= FEW_LEVELS:
        return count_bounds_passed(block, levels.highest[:-1, :])
    return _search_levels(block, device_of(block).arange(block.shape[1]), levels)


def entry_codes(values: Array, columns: Array, levels: Levels) -> Array:
    """The level of each value in the column given for it, or MISSING_CODE for NaN."""
    xp = namespace(values)
    if values.shape[0] == 0:
        return xp.astype(values, xp.int32)
    return _search_levels(values[None, :], xp.astype(columns, xp.int64), levels)[0, :]


def _search_levels(values: Array, columns: Array, levels: Levels) -> Array:
    xp, count = namespace(values), levels.highest.shape[0]
    bounds = xp.reshape(levels.highest.T, (-1,))
    codes = count_up_to(bounds, columns * count, xp.full_like(columns, count - 1), values, False)
    return xp.where(values == values, xp.astype(codes, xp.int32), MISSING_CODE)


@fusable("sorted", when=lambda block, bounds: is_large(block.size))
@fused(EVERY_AXIS, bounds=LAST_AXIS)
def count_bounds_passed(block: Array, bounds: Array) -> Array:
    """How many of its column's bounds each cell exceeds, as int8, and -1 for NaN."""
    xp = namespace(block)
    codes = -xp.astype(block != block, xp.int8)
    for at in range(bounds.shape[0]):
        codes += xp.astype(block > bounds[at, :], xp.int8)
    return codes
