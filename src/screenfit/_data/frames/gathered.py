"""The columns of a frame that share a dtype, and how they become one part."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..._backend import CPU
from ..cells import coded_part
from ..source import MISSING_CODE, Part
from ..stores import Key, Store, dense

COPY_SHARE = 2 / 3  # of the CPU's work space, which is what a store's slabs take
SMALL_CELLS = 1 << 16
PACKED_LABELS = 127


class Scattered(NamedTuple):
    """Columns of numbers that lie apart in memory, so that reading them makes a copy."""

    gather: Callable[[Key], np.ndarray]  # some of the columns, side by side
    shape: tuple[int, int]
    dtype: np.dtype  # holds whatever `gather` gives
    columns: np.ndarray | None


Found = Iterator[Part | Scattered]


def nested_type(column: str, dtype: Any) -> TypeError:
    return TypeError(
        f"{column} has the nested type {dtype}. Expand it into one column for each value, or "
        "drop it."
    )


class _Columns(Store):
    def __init__(self, source: Scattered) -> None:
        super().__init__(source, source.dtype, (source.shape[0], 1))

    def _slice(self, rows: slice, columns: Key) -> Any:
        return self.source.gather(columns)[rows]

    def _pick(self, columns: np.ndarray) -> Iterator[np.ndarray]:
        for run in self.cut(1, slice(0, len(columns))):
            cells = dense(self.source.gather(columns[run]))
            yield cells.astype(np.float32 if self.dtype.kind == "b" else self.dtype, copy=False)


def as_parts(found: Found, in_slabs: bool) -> tuple[Part, ...]:
    """With `in_slabs`, numbers too many to copy stay in the frame, and are read as a store."""
    parts: list[Part] = []
    room = COPY_SHARE * CPU.work_bytes()
    for one in found:
        if isinstance(one, Part):
            parts.append(one)
            continue
        size = one.shape[0] * one.shape[1] * one.dtype.itemsize
        if in_slabs and size > room and one.shape[1] > 1:
            parts.append(Part(_Columns(one), one.columns))
        else:
            parts.append(Part(one.gather(slice(None)), one.columns))
            room -= size
    return _packed(parts)


def group_positions(keys: np.ndarray) -> list[np.ndarray]:
    """Where each of the keys 0, 1, ... occurs."""
    if not keys.any():
        return [np.arange(len(keys))]
    return np.split(np.argsort(keys, kind="stable"), np.cumsum(np.bincount(keys))[:-1])


def _packed(parts: list[Part]) -> tuple[Part, ...]:
    """Join small categoricals. Each column may have categories of its own, as from `qcut`."""
    if len(parts) < 32:
        return tuple(parts)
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
    return (*kept, *map(_joined, batches[False] + batches[True]))


def _joined(parts: list[Any]) -> Part:
    sizes, widths = ([len(part.labels) for part in parts], [part.width for part in parts])
    columns = np.concatenate([part.columns for part in parts])
    codes, order = np.concatenate([part.data.T for part in parts]), np.argsort(columns)
    starts = np.repeat(np.cumsum(sizes) - sizes, widths)[:, None]
    codes = np.where(codes == MISSING_CODE, MISSING_CODE, codes + starts)[order]
    labels = np.concatenate([part.labels for part in parts])
    return coded_part(codes.T, labels, columns[order], parts[0].is_ordered)
