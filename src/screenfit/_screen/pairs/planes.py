"""Columns as bit planes: one bit for each level and row, with the rows in class order.

The rows of each class fill whole 64-bit words, so a class's counts are a sum over its own words.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..._backend import Array, device_of, namespace, to_host
from ..._data import Block, Classes, DenseCodes, block_of, tiles
from ..tabulate import CountedColumns, Tabulator

WORD = 64
DENSE_TILES = 64  # so many tiles of cells are made dense at once


def word_edges(classes: Classes) -> np.ndarray:
    """The word at which each class starts, and the one at which the last stops."""
    return np.r_[0, np.cumsum(-(-classes.totals_on_host // WORD))]


def _places(classes: Classes) -> np.ndarray:
    """The bit that each row has, for the rows in class order."""
    sizes = classes.totals_on_host
    padding = WORD * word_edges(classes)[:-1] - (sizes.cumsum() - sizes)
    return np.arange(classes.rows) + padding.repeat(sizes)


@dataclass(frozen=True)
class Planes:
    """Columns that have equally many levels. Missing values, if there are any, take a last slot.

    The last slot has no plane, since its counts follow from the totals. Columns with too many
    levels for planes have no totals, and `cells` then holds the level of each row, or -1.
    """

    positions: np.ndarray  # in X, rising
    levels: int
    cells: Array  # uint64 (slots - 1, words, columns), or else (rows, columns)
    totals: Array | None  # int32 (slots, classes, columns)

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, columns: slice | np.ndarray) -> "Planes":
        def pick(array: Array) -> Array:
            if isinstance(columns, slice):
                return array[..., columns]
            return namespace(array).take(array, device_of(array).put(columns), axis=-1)

        totals = None if self.totals is None else pick(self.totals)
        return Planes(self.positions[columns], self.levels, pick(self.cells), totals)

    def codes(self, classes: Classes) -> np.ndarray:
        """On the host, (columns, rows) levels for the rows in class order, and -1 if missing."""
        if self.totals is None:
            return to_host(self.cells).T
        last = self.cells.shape[0]
        codes = np.full((len(self), classes.rows), last if last < self.levels else -1, np.int8)
        for level, plane in enumerate(to_host(self.cells)):
            codes[unpack(plane[None], np.bool_)[:, _places(classes)]] = level
        return codes


def unpack(words: Array, dtype: object) -> Array:
    """(planes, words, columns) bits as a one-hot matrix (planes x columns, rows)."""
    device = device_of(words)
    xp, (planes, _, width) = device.xp, words.shape
    bits = xp.permute_dims(words, (0, 2, 1))[..., None] >> device.arange(WORD, dtype=xp.uint64)
    return xp.reshape(xp.astype(bits & 1, dtype), (planes * width, -1))


def _pack(flags: Array) -> Array:
    """(rows, columns) flags as (words, columns) bits, by way of bytes, which is quicker."""
    device = device_of(flags)
    xp, place = device.xp, np.arange(8)[:, None]
    flags = xp.reshape(xp.astype(flags, xp.uint8), (-1, 8, 8, flags.shape[1]))
    octets = xp.sum(flags * device.put(1 << place, xp.uint8), axis=2, dtype=xp.uint8)
    return xp.sum(xp.astype(octets, xp.uint64) << device.put(8 * place, xp.uint64), axis=1)


def planes_of(block: Block, tabulator: Tabulator) -> list[Planes]:
    """The block's columns that have at least two levels."""
    found: list[Planes] = []
    for columns in tiles(block.shape[1], block.shape[0], block.device, DENSE_TILES):
        part = replace(block.part, data=block.dense(columns), columns=block.positions[columns])
        for group in tabulator.count(block_of(part, block.device)):
            found.extend(_of_group(group))
    return join_alike(found)


def _of_group(group: CountedColumns) -> Iterator[Planes]:
    codes, classes, missing = group.codes, group.classes, group.missing_slots
    assert isinstance(codes, DenseCodes)
    device, xp = classes.device, classes.device.xp
    if group.counts is None:
        added = group.missing_levels
        cells = xp.take(codes.cells, classes.order, axis=0) + added
        yield Planes(group.positions, codes.slots - missing + added, cells, None)
        return

    # The columns of a group share their slots, but each keeps only those that occur in it.
    counts = to_host(group.counts)
    counts = np.concatenate([counts[missing:], counts[:missing].sum(0, np.int32, keepdims=True)])
    occurs = counts.sum(axis=1) > 0
    slots, order = occurs.sum(axis=0), np.argsort(~occurs, axis=0, kind="stable")
    levels = slots - (occurs[-1] & (not group.missing_levels))
    if levels.max() < 2:
        return
    counts = np.take_along_axis(counts, order[:, None, :], axis=0)
    values = device.put(codes.values[missing:].take(order[: slots.max() - 1], mode="clip"))

    rows = np.full(WORD * word_edges(classes)[-1], -1)
    rows[_places(classes)] = to_host(classes.order)
    cells = xp.take(codes.cells, device.put(rows.clip(0)), axis=0)
    words = xp.stack([_pack(cells == values[at, :]) for at in range(values.shape[0])])
    words &= _pack(device.put(rows[:, None] >= 0))
    for count, size in np.unique([levels, slots], axis=1).T.tolist():
        if count > 1:
            alike = Planes(
                group.positions, count, words[: size - 1, ...], device.put(counts[:size])
            )
            yield alike.take(np.flatnonzero((levels == count) & (slots == size)))


def join_alike(groups: Iterable[Planes]) -> list[Planes]:
    """One group for each number of levels and slots."""
    alike = defaultdict(list)
    for group in groups:
        alike[group.levels, group.cells.shape[:-1]].append(group)
    return [some[0] if len(some) == 1 else _joined(some) for some in alike.values()]


def _joined(groups: list[Planes]) -> Planes:
    first, positions = groups[0], np.concatenate([one.positions for one in groups])
    xp = namespace(first.cells)
    cells = xp.concat([one.cells for one in groups], axis=-1)
    totals = None if first.totals is None else xp.concat([one.totals for one in groups], axis=-1)
    return Planes(positions, first.levels, cells, totals).take(positions.argsort())
