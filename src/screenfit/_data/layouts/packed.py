"""Blocks of genotypes that stay as a .bed file holds them: four calls of 2 bits in each byte.

`packed` is always (SNPs, bytes), with the first row's call in the lowest bits. `values` says what
each of the four codes stands for. Counts and products come from the packed bytes, and all other
work unpacks a few columns at a time.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..._backend import (
    LOOKUP,
    Array,
    device_of,
    fusable,
    fused,
    gather,
    is_large,
    namespace,
    pick,
    true_cells,
)
from ..bed import MISSING_CALL
from ..groups import Classes
from ..source import as_floats
from ..stores import ALL, Key
from .block import Block, CellBytes, column_floats
from .dense import DenseCodes, count_values
from .products import Products, Weighting, column_sums, median_origin, tiles, voting_rows

TILE_SIZE = 64  # unpacked cells are single bytes, so a tile can hold many
LOW_BITS = 0b01010101  # of each call in a byte


class PackedBlock(Block):
    def cell_bytes(self) -> CellBytes:
        return CellBytes(0 if self.device.kernels == "cpu" else 1 / 4, 1 / 4)

    @cached_property
    def cells(self) -> Array:
        return self.device.put(self.part.data.packed[self.columns])

    def dense(self, columns: Key) -> Array:
        return unpack(self._cells_of(columns), self.part.data.values, self.shape[0])

    def _cells_of(self, columns: Key) -> Array:
        return pick(self.cells, columns)

    def floats(self, columns: np.ndarray, rows: slice = ALL) -> Array:
        return column_floats(self.dense(columns)[rows, :], np.arange(len(columns)), MISSING_CALL)

    def products(self, weightings: Sequence[Weighting]) -> list[Products]:
        rows, values = voting_rows(self.shape[0]), self.part.data.values
        held = unpack_calls(pick(self.cells, ALL, rows // 4), values)
        sample = pick(held.T, 4 * np.arange(len(rows)) + rows % 4)
        origin = median_origin(as_floats(sample, MISSING_CALL))
        return [Products(origin, *call_sums(self.cells, values, origin, one)) for one in weightings]

    def missing_cells(self) -> tuple[Array, Array]:
        xp, found = self.device.xp, []
        bits = self.device.put(np.array([1, 4, 16, 64], np.uint8))
        for some in tiles(self.shape[1], self.shape[0], self.device, TILE_SIZE // 4):
            marks = self.cells[some, :] & ~(self.cells[some, :] >> 1) & LOW_BITS  # the code 01
            column, byte = true_cells(marks != 0)
            at, within = true_cells(marks[column, byte][:, None] & bits != 0)
            found.append((xp.take(column, at) + some.start, 4 * xp.take(byte, at) + within))
        column, row = map(xp.concat, zip(*found, strict=True))
        is_cell = row < self.shape[0]  # a last partial byte may be padded with anything
        return column[is_cell], row[is_cell]

    def common_values(self, most: int, whole: bool, classes: int) -> np.ndarray:
        return np.sort(self.part.data.values)

    def coded(self, values: np.ndarray) -> "PackedCodes":
        return PackedCodes(self.cells, self.part.data.values, self.shape[0], values)


class PackedCodes(DenseCodes):
    """Dense codes that are unpacked only when their cells are asked for."""

    def __init__(self, packed: Array, of_code: np.ndarray, rows: int, values: np.ndarray) -> None:
        self._packed, self._of_code, self._rows, self.values = packed, of_code, rows, values
        self.slots, self.width = len(values), packed.shape[0]

    @cached_property
    def cells(self) -> Array:
        return unpack(self._packed, self._of_code, self._rows)

    def count(self, classes: Classes) -> Array:
        codes = np.argmax(self.values[:, None] == self._of_code, axis=1)
        return pick(count_calls(self._packed, classes), codes)

    def take(self, columns: Key) -> "PackedCodes":
        return PackedCodes(pick(self._packed, columns), self._of_code, self._rows, self.values)


def unpack(packed: Array, values: np.ndarray, rows: int) -> Array:
    """The calls as a dense int8 matrix (rows, SNPs)."""
    return unpack_calls(packed, values)[:, :rows].T


@fusable("packed", when=lambda packed, _: is_large(4 * packed.size))
def unpack_calls(packed: Array, values: np.ndarray) -> Array:
    """Int8 (SNPs, 4 x bytes): the value of every code, those that pad the last byte included."""
    device = device_of(packed)
    cells = _calls_of_bytes(packed, device.put(values))
    return device.xp.reshape(cells, (packed.shape[0], 4 * packed.shape[1]))


@fused(slice(2), values=LOOKUP)
def _calls_of_bytes(packed: Array, values: Array) -> Array:
    xp = namespace(packed)
    return xp.stack([gather(values, packed >> shift & 3) for shift in (0, 2, 4, 6)], axis=2)


@fusable("packed", when=lambda packed, _: is_large(4 * packed.size))
def count_calls(packed: Array, classes: Classes) -> Array:
    """How often each code occurs in each class and SNP: int32 (4, classes, SNPs)."""
    device, rows, codes = classes.device, len(classes.on_host), np.arange(4, dtype=np.int8)
    counts = [
        count_values(unpack(packed[some, :], codes, rows), codes, classes)
        for some in tiles(packed.shape[0], rows, device, TILE_SIZE)
    ]
    return device.xp.concat(counts, axis=2)


@fusable("packed", when=lambda packed, *_: is_large(4 * packed.size))
def call_sums(
    packed: Array, values: np.ndarray, origin: Array, weighting: Weighting
) -> tuple[Array, ...]:
    """The fields of `Products` after the origin, which is 0, 1 or 2 for each SNP."""
    device, rows = device_of(packed), weighting.used.shape[0]
    found = [
        column_sums(unpack(packed[some, :], values, rows), MISSING_CALL, origin[some], weighting)
        for some in tiles(packed.shape[0], rows, device, TILE_SIZE)
    ]
    return tuple(map(device.xp.concat, zip(*found, strict=True)))
