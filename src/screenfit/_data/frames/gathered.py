"""What the readers of pandas and Polars frames share: columns of one dtype become one part."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..._backend import CPU
from ..cells import coded_part
from ..source import MISSING_CODE, Part
from ..stores import Key, Store, dense

COPY_SHARE = 2 / 3  # of the CPU's work space, which is what a store's sections take
SMALL_CELLS = 1 << 16
PACKED_LABELS = 127  # whose codes fit in one byte


class FrameColumns(Store):
    """Columns of numbers that lie apart in memory, so that reading them makes a copy.

    `gather(rows, columns)` puts some side by side, in a dtype that `dtype` can hold.
    """

    def __init__(
        self, gather: Callable[[slice, Key], np.ndarray], shape: tuple[int, int], dtype: Any
    ) -> None:
        self.gather, self.shape = gather, shape
        super().__init__(self, dtype, (shape[0], 1))

    def _slice(self, rows: slice, columns: Key) -> Any:
        return self.gather(rows, columns)

    def _pick(self, columns: np.ndarray) -> Iterator[np.ndarray]:
        for within in self.cut(1, slice(0, len(columns))):
            cells = dense(self.gather(slice(None), columns[within]))
            yield cells.astype(np.float32 if self.dtype.kind == "b" else self.dtype, copy=False)


def gathered(found: Iterable[Part], lazily: bool) -> list[Part]:
    """Copy numbers out of the frame. With `lazily`, those too many to copy stay there."""
    parts, room = [], COPY_SHARE * CPU.work_bytes()
    for part in found:
        if part.is_stored:
            size = part.data.bytes_of(part.data.shape[0] * part.width)
            if not lazily or size <= room or part.width == 1:
                part = replace(part, data=part.data.gather(slice(None), slice(None)))
                room -= size
        parts.append(part)
    return _packed(parts)


def group_positions(keys: Sequence[Hashable]) -> list[np.ndarray]:
    """For each distinct key, where it occurs."""
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    if len(numbers) == 1:
        return [np.arange(len(keys))]
    codes = np.fromiter(map(numbers.__getitem__, keys), np.intp, len(keys))
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])


def _packed(parts: list[Part]) -> list[Part]:
    """Join small categoricals. Each column may have categories of its own, as from `qcut`."""
    if len(parts) < 32:
        return parts
    kept: list[Part] = []
    batches: dict[bool, list[list[Part]]] = {False: [], True: []}
    spare = dict.fromkeys(batches, -1)
    for part in parts:
        if part.labels is None or part.is_text or part.data.size > SMALL_CELLS:
            kept.append(part)
            continue
        if len(part.labels) > spare[part.is_ordered]:
            batches[part.is_ordered].append([])
            spare[part.is_ordered] = PACKED_LABELS
        batches[part.is_ordered][-1].append(part)
        spare[part.is_ordered] -= len(part.labels)
    return [*kept, *map(_joined, batches[False] + batches[True])]


def _joined(parts: list[Any]) -> Part:
    sizes, widths = ([len(part.labels) for part in parts], [part.width for part in parts])
    columns = np.concatenate([part.columns for part in parts])
    codes, order = np.concatenate([part.data.T for part in parts]), np.argsort(columns)
    starts = np.repeat(np.cumsum(sizes) - sizes, widths)[:, None]
    codes = np.where(codes == MISSING_CODE, MISSING_CODE, codes + starts)[order]
    labels = np.concatenate([part.labels for part in parts])
    return coded_part(codes.T, labels, columns[order], parts[0].is_ordered)
