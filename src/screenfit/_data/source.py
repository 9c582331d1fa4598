"""A matrix of features, held as groups of columns that are stored alike."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .._backend import (
    CPU,
    Array,
    Device,
    device_of,
    is_kind,
    namespace,
    pick,
    sparse,
    take_rows,
)
from .legend import Legend
from .stores import ALL, Key, Store, dense

MISSING_CODE = -1


@dataclass(frozen=True)
class Part:
    """Columns of real numbers with one dtype, dense, sparse (canonical CSR or CSC) or in a store.

    Text and categorical columns hold codes, which are positions in the column's labels. A column
    need not use all of its labels. NaN is always missing, and so is `missing_value`.
    """

    data: Any
    columns: np.ndarray | None = None  # positions in the input, rising; None if they are all here
    labels: np.ndarray | None = None  # an array of labels for each column
    missing_value: float | None = None
    dates: np.dtype | None = None  # the dtype of dates or durations, which `data` counts in ticks
    is_text: bool = False  # whether the labels are plain strings, not declared as categories
    is_ordered: bool = False  # whether the labels were declared to be in order

    def __post_init__(self) -> None:
        # Here, because only its sections show that a store is sparse.
        if self.missing_value == 0 and self.is_sparse:
            raise ValueError(
                "missing_value=0 cannot be used with sparse X, whose implicit zeros are the value "
                "0. Store missing values as NaN, or pass X.toarray()."
            )

    @property
    def width(self) -> int:
        return int(self.data.shape[1])

    @property
    def stored_cells(self) -> int:
        return int(self.data.nnz if self.is_sparse else self.data.shape[0] * self.width)

    @property
    def is_sparse(self) -> bool:
        return sparse.is_sparse(self.data)

    @property
    def is_stored(self) -> bool:
        return isinstance(self.data, Store)

    @property
    def is_packed(self) -> bool:
        """Whether whole columns can be had as 2-bit calls."""
        return self.is_stored and self.data.packed is not None

    @property
    def is_boolean(self) -> bool:
        return is_kind(self.data.data if self.is_sparse else self.data, "bool")

    def positions(self) -> np.ndarray:
        return np.arange(self.width) if self.columns is None else self.columns

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of some columns of the input are in this part, and where."""
        if self.columns is None:
            return np.ones(len(positions), bool), positions
        within = np.searchsorted(self.columns, positions).clip(max=self.width - 1)
        held = self.columns[within] == positions
        return held, within[held]

    def take(self, columns: Key) -> "Part":
        """Some of the columns, as a part that stands alone."""
        labels = None if self.labels is None else self.labels[columns]
        data = self._cells(ALL, columns)
        data = sparse.canonical(data) if self.is_sparse else data
        return replace(self, data=data, columns=None, labels=labels)

    def _cells(self, rows: Key, columns: Key) -> Any:
        """Some rows crossed with some columns, stored as the part's own cells are."""
        if self.is_sparse:
            return sparse.take(self.data, rows, columns)
        if self.is_stored or (isinstance(rows, slice) and isinstance(columns, slice)):
            return self.data[rows, columns]
        if isinstance(columns, slice):
            return take_rows(self.data[:, columns], rows)
        return pick(self.data, rows if isinstance(rows, slice) else rows[:, None], columns)

    def read(self, columns: Key, device: Device, rows: Key = ALL) -> Array:
        """A dense block on `device`, in its own dtype if possible. Do not write to it."""
        cells = self._cells(rows, columns)
        with device_of(cells).activate():
            return device.put(computable(cells.toarray() if self.is_sparse else cells))

    def read_floats(self, columns: Key, device: Device, rows: Key = ALL) -> Array:
        """A dense float64 block on `device`, NaN where missing. Do not write to it."""
        return as_floats(self.read(columns, device, rows), self.missing_value)

    def label_values(self, values: np.ndarray, column: int = 0) -> np.ndarray:
        """What the user wrote for some values that were read from a column."""
        if self.labels is not None:
            labels = self.labels[column] if len(self.labels[column]) else np.array([None])
            return labels.take(values.astype(np.int64), mode="clip")
        if self.dates is not None:
            return values.astype(np.int64).astype(self.dates)
        return values.astype(bool) if self.is_boolean else values

    def in_days(self) -> "Part":
        """Dates as days since 1970 and durations as days, to the same digits in any unit."""
        if self.dates is None:
            return self
        times = self.data.view(self.dates)
        if np.datetime_data(self.dates) not in [(unit, 1) for unit in ("ms", "us", "ns")]:
            times = times.astype(f"{self.dates.kind}8[s]")
        day = np.timedelta64(1, "D") // np.array(1, times.dtype.str.replace("M", "m"))
        days, rest = np.divmod(times.view(np.int64), day)
        return Part(np.where(np.isnat(times), np.nan, days + rest / day), self.columns)

    def read_entries(self, columns: slice, device: Device) -> sparse.Entries:
        """The stored entries of a block of a sparse part, on `device`."""
        with device_of(self.data).activate():
            entries = sparse.column_entries(self.data, columns)
            return entries._replace(values=computable(entries.values)).on(device)


def as_floats(block: Array, missing_value: float | None) -> Array:
    """Float64 values, with NaN for `missing_value`."""
    xp = namespace(block)
    floats = xp.astype(block, xp.float64, copy=False)
    return floats if missing_value is None else xp.where(floats == missing_value, xp.nan, floats)


def is_computable(block: Array) -> bool:
    dtype = block.dtype
    return not isinstance(dtype, np.dtype) or (dtype.isnative and dtype.char not in "eg")


def computable(block: Array) -> Array:
    """The block in a dtype that every backend and kernel takes: no mask, bool or odd float."""
    if isinstance(block, np.ma.MaskedArray):
        block = dense(block)
    if not is_computable(block):
        odd_floats = {"e": np.dtype("f4"), "g": np.dtype("f8")}
        return block.astype(odd_floats.get(block.dtype.char, block.dtype.newbyteorder("=")))
    if is_kind(block, "bool"):
        xp = namespace(block)
        return block.view(xp.int8) if hasattr(block, "view") else xp.astype(block, xp.int8)
    return block


@dataclass(frozen=True)
class Vector:
    """One value for each row, such as y, weights or groups."""

    part: Part
    index: Any = None  # a pandas series' row labels

    @property
    def shape(self) -> tuple[int]:
        return (self.part.data.shape[0],)

    def floats(self) -> Array:
        """Float64 values (codes, for text) where the input lives, with NaN for missing."""
        return self.part.read_floats(ALL, device_of(self.part.data))[:, 0]

    def groups(self) -> tuple[np.ndarray, np.ndarray]:
        """On the host: each row's group (-1 if missing), and the sorted labels that occur."""
        part, mask = self.part, np.ma.getmask(self.part.data)
        if mask is not np.ma.nomask:  # reading it as floats would merge large whole numbers
            part = replace(part, data=part.data.data)
        values = part.read(ALL, CPU)[:, 0]
        present = (values == values) & ~np.ravel(mask)
        if part.missing_value is not None:
            present &= values != part.missing_value
        if present.all():
            distinct, codes = _distinct(values)
        else:
            codes = np.full(len(values), MISSING_CODE)
            distinct, codes[present] = _distinct(values[present])
        return codes, part.label_values(distinct)


def _distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with its inverse. Whole numbers that lie close together need no sort."""
    if values.dtype.kind not in "iu" or not len(values):
        return np.unique(values, return_inverse=True)
    least, most = int(values.min()), int(values.max())
    if most > min(least + max(1 << 12, 4 * len(values)), 1 << 62):
        return np.unique(values, return_inverse=True)
    steps = np.subtract(values, least, dtype=np.int64, casting="unsafe")
    occurs = np.zeros(most - least + 1, bool)
    occurs[steps] = True
    distinct = (np.flatnonzero(occurs) + least).astype(values.dtype)
    return distinct, steps if occurs.all() else (np.cumsum(occurs) - 1)[steps]


@dataclass(frozen=True)
class Source:
    """An input matrix, checked but not copied where that can be avoided."""

    parts: tuple[Part, ...]
    rows: int
    legend: Legend
    home: Device = CPU  # where the input lives, and so where results go
    index: Any = None  # a pandas frame's row labels
    # How each column of text was read, by its position, so that new rows can be read alike.
    notations: Mapping[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, part: Part, home: Device = CPU) -> "Source":
        """One part, whose columns have no names."""
        return cls((part,), part.data.shape[0], Legend(part.width), home)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.legend.width

    @property
    def names(self) -> np.ndarray | None:
        return self.legend.names

    def with_parts(self, parts: Iterable[Part]) -> "Source":
        """The same input, with its columns held in other parts."""
        parts = list(parts)
        if len(parts) == 1:
            return replace(self, parts=(replace(parts[0], columns=None),))
        return replace(self, parts=tuple(sorted(parts, key=lambda part: part.positions()[0])))

    def part_of(self, position: int) -> tuple[Part, int]:
        """The part that holds a column, and the column's place in it."""
        found = ((part, part.locate(np.array([position]))[1]) for part in self.parts)
        return next((part, int(within[0])) for part, within in found if len(within))

    def column(self, position: int) -> Vector:
        part, at = self.part_of(position)
        return Vector(part.take(slice(at, at + 1)), self.index)

    def labels_of(self, position: int) -> np.ndarray | None:
        """What the codes of a column stand for, or None if it holds numbers."""
        part, at = self.part_of(position)
        return None if part.labels is None else part.labels[at]

    def take(self, positions: np.ndarray) -> "Source":
        """A copy of the columns at some rising positions, each in its own dtype and layout."""
        names = None if self.names is None else self.names[positions]
        found = ((part, *part.locate(positions)) for part in self.parts)
        return Source((), self.rows, Legend(len(positions), names), self.home).with_parts(
            replace(part.take(within), columns=np.flatnonzero(held))
            for part, held, within in found
            if len(within)
        )

    def read_floats(self, positions: np.ndarray, device: Device, rows: slice = ALL) -> Array:
        """Some columns, in the order given, as dense float64 with NaN where missing."""
        if len(self.parts) == 1:
            return self.parts[0].read_floats(positions, device, rows)
        cells = np.empty((len(range(self.shape[0])[rows]), len(positions)))
        for part in self.parts:  # only host data come in several parts
            held, within = part.locate(positions)
            if len(within):
                cells[:, held] = part.read_floats(within, CPU, rows)
        return device.put(cells)

    def hold(self, positions: np.ndarray) -> None:
        """Say that these columns will be read, so that a store fetches them in one pass."""
        for part in self.parts:
            if part.is_stored:
                part.data.hold(part.locate(positions)[1])


def one_column(features: Source, argument: str) -> Vector:
    if features.shape[1] != 1:
        raise ValueError(
            f"{argument} must hold one value for each row; got shape {features.shape}. "
            "Pass a single column."
        )
    return Vector(features.parts[0], features.index)


def in_days(features: Source) -> Source:
    """Dates and durations count in days, as they do in `ols`."""
    return features.with_parts(part.in_days() for part in features.parts)
