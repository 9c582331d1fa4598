"""A matrix of features, held as groups of columns that are stored alike."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from itertools import compress, count
from typing import Any

import numpy as np

from .._backend import (
    CPU,
    Array,
    Device,
    device_of,
    is_kind,
    item_bytes,
    namespace,
    pick,
    sparse,
    to_host,
)
from .checks import some
from .loci import NO_LOCI, Loci
from .stores import BedStore, Store, dense

MISSING_CODE = -1
EXACT_FLOATS = 2**53  # float64 holds every whole number up to here


@dataclass(frozen=True)
class Part:
    """Columns of real numbers with one dtype, dense, sparse (canonical CSR or CSC) or in a store.

    Text and categorical columns are held as positions in `labels`. The columns share that array,
    so one column need not use all of it. NaN is always missing, and so is `missing_value`.
    """

    data: Any
    columns: np.ndarray | None = None  # positions in the input, rising; None if they are all here
    labels: np.ndarray | None = None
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
    def is_sparse(self) -> bool:
        return sparse.is_sparse(self.data)

    @property
    def is_stored(self) -> bool:
        return isinstance(self.data, Store)

    @property
    def is_packed(self) -> bool:
        """Whether whole columns can be had as 2-bit calls."""
        return isinstance(self.data, BedStore) and self.data.packed is not None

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

    def read(self, columns: slice | np.ndarray, device: Device, rows: slice = slice(None)) -> Array:
        """A dense block on `device`, in its own dtype if possible. Do not write to it."""
        if not self.is_sparse:
            is_sliced = isinstance(columns, slice) or self.is_stored
            block = self.data[rows, columns] if is_sliced else pick(self.data, rows, columns)
            return device.put(computable(block))
        with device_of(self.data).activate():
            if isinstance(columns, slice) or rows != slice(None):
                block = self.data[rows, columns]
            else:
                block = sparse.take_columns(self.data, columns)
            return device.put(computable(block.toarray()))

    def read_floats(
        self, columns: slice | np.ndarray, device: Device, rows: slice = slice(None)
    ) -> Array:
        """A dense float64 block on `device`, NaN where missing. Do not write to it."""
        return as_floats(self.read(columns, device, rows), self.missing_value)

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

    def read_bytes(self, device: Device) -> int:
        """The memory that `read` takes for one cell: 0 if it gives a view."""
        if isinstance(self.data, np.ma.MaskedArray) or self.is_sparse:
            return 16
        if device_of(self.data) == device and _is_computable(self.data):
            return 0
        return max(item_bytes(self.data), 1 if _is_computable(self.data) else 8)


def dates_part(times: np.ndarray, columns: np.ndarray | None) -> Part:
    """Dates or durations as their whole ticks, so that stamps a nanosecond apart stay apart."""
    times = times.astype(times.dtype.newbyteorder("="), copy=False)
    not_a_time = float(np.iinfo(np.int64).min) if np.isnat(times).any() else None
    return Part(times.view(np.int64), columns, missing_value=not_a_time, dates=times.dtype)


def with_missing(values: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """Values of which some may be missing: NaN or NaT, or masked where floats would lose them."""
    if not missing.any():
        return values
    if values.dtype.kind in "Mm":
        return np.where(missing, np.array("NaT", values.dtype), values)
    if values.dtype.kind == "b" or (values.dtype.kind != "f" and is_past_floats(values)):
        return np.ma.MaskedArray(values, missing)
    return np.where(missing, np.result_type(values.dtype, np.float32).type(np.nan), values)


def is_past_floats(values: np.ndarray) -> bool:
    """Whether float64 may round some of these whole numbers, or did."""
    if values.itemsize < 8:
        return False
    low, high = (extreme.reduce(values, axis=None) for extreme in (np.fmin, np.fmax))
    return bool(high >= EXACT_FLOATS or low <= -EXACT_FLOATS)


def as_floats(block: Array, missing_value: float | None) -> Array:
    """Float64 values, with NaN for `missing_value`."""
    xp = namespace(block)
    floats = xp.astype(block, xp.float64, copy=False)
    return floats if missing_value is None else xp.where(floats == missing_value, xp.nan, floats)


def _is_computable(block: Array) -> bool:
    dtype = block.dtype
    return not isinstance(dtype, np.dtype) or (dtype.isnative and dtype.char not in "eg")


def computable(block: Array) -> Array:
    """The block in a dtype that every backend and kernel takes: no mask, bool or odd float."""
    if isinstance(block, np.ma.MaskedArray):
        block = dense(block)
    if not _is_computable(block):
        odd_floats = {"e": np.dtype("f4"), "g": np.dtype("f8")}
        return block.astype(odd_floats.get(block.dtype.char, block.dtype.newbyteorder("=")))
    if is_kind(block, "bool"):
        xp = namespace(block)
        return block.view(xp.int8) if hasattr(block, "view") else xp.astype(block, xp.int8)
    return block


@dataclass(frozen=True)
class Source:
    """An input matrix, checked but not copied where that can be avoided."""

    parts: tuple[Part, ...]
    shape: tuple[int, int]
    home: Device  # where the input lives, and so where results go
    names: np.ndarray | None = None  # a frame's column names
    index: Any = None  # a pandas frame's row labels
    loci: Loci = NO_LOCI

    def with_parts(self, parts: Iterable[Part]) -> "Source":
        """The same input, with its columns held in other parts."""
        parts = tuple(parts)
        return replace(self, parts=(replace(parts[0], columns=None),) if len(parts) == 1 else parts)

    def name_of(self, column: int) -> Any:
        return int(column) if self.names is None else self.names[column]

    def describe(self, column: int, argument: str) -> str:
        """A column, as the subject of a message."""
        return argument if self.shape[1] == 1 else f"Column {self.name_of(column)!r} of {argument}"

    def read_floats(
        self, positions: np.ndarray, device: Device, rows: slice = slice(None)
    ) -> Array:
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

    def find(self, argument: str, columns: Any) -> np.ndarray:
        """The positions of columns given by name, by position or as a mask."""
        width = self.shape[1]
        names = [] if self.names is None else self.names.tolist()
        if hasattr(columns, "dtype"):
            wanted = np.atleast_1d(to_host(columns)).tolist()
        elif isinstance(columns, Iterable) and not isinstance(columns, str | bytes):
            # A tuple may be one name in a MultiIndex.
            is_name = isinstance(columns, tuple) and any(name == columns for name in names)
            wanted = [columns] if is_name else list(columns)
        else:
            wanted = [columns]
        if wanted and all(isinstance(one, bool | np.bool_) for one in wanted):
            if len(wanted) != width:
                raise ValueError(
                    f"{argument} is a mask of {len(wanted)} values, but X has {width} columns. "
                    "Give one value for each column, or a list of names or positions."
                )
            return np.flatnonzero(wanted)
        by_name, found, unknown = positions_by_name(names, wanted), [], []
        for one in wanted:
            if isinstance(one, Hashable) and one in by_name:
                found.extend(by_name[one])
            elif isinstance(one, int | np.integer) and -width <= one < width:
                found.append(int(one) % width)
            else:
                unknown.append(one)
        if unknown:
            raise ValueError(
                f"{argument} lists {some(unknown)}, which X does not have. Give column names, "
                f"or positions below {width}."
            )
        return np.array(found, dtype=np.int64)


def positions_by_name(names: list[Any], wanted: list[Any]) -> dict[Any, list[int]]:
    """Where each of the wanted names that occurs is."""
    sought = {name for name in wanted if isinstance(name, Hashable)}
    found: dict[Any, list[int]] = {}
    for position in compress(count(), map(sought.__contains__, names)):
        found.setdefault(names[position], []).append(position)
    return found
