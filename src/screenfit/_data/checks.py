"""Checks on options and on rows that must match, and the package's warning."""

import inspect
import os
import warnings
from collections.abc import Collection, Sequence
from importlib import import_module
from itertools import pairwise
from numbers import Integral, Real
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from .._backend import Device, host_scalar, memory_bytes

_PACKAGE_FOLDER = str(Path(__file__).parent.parent) + os.sep


class ScreenfitWarning(UserWarning):
    """Something in the data that the result accounts for, but that may not be intended."""


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the package the cause was found."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, ScreenfitWarning, stacklevel=level)


def some(items: Sequence[Any] | np.ndarray, most: int = 5) -> str:
    """The first few items, for a message."""
    shown = ", ".join(map(_brief, items[:most]))
    return shown + (f" and {len(items) - most:,} more" if len(items) > most else "")


def _brief(item: Any) -> str:
    if isinstance(item, np.datetime64 | np.timedelta64):
        return as_text(np.array([item]))[0]
    text = repr(item.item() if isinstance(item, np.generic) else item)
    return text if len(text) <= 80 else f"{text[:60]}...{text[-17:]}"


def as_text(values: np.ndarray) -> list[str]:
    """Whole numbers, dates or durations, without decimals that are all zero."""
    if values.dtype.kind in "Mm" and np.datetime_data(values.dtype)[0] in ("ms", "us", "ns"):
        units = (f"{values.dtype.kind}8[{unit}]" for unit in ("s", "ms", "us"))
        exact = (unit for unit in units if (values.astype(unit) == values).all())
        values = values.astype(next(exact, values.dtype))
    return list(map(str, values))


def check_choice(name: str, value: Any, choices: Collection[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_count(name: str, value: Any, least: int) -> int:
    value = host_scalar(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}.")
    return int(value)


def check_fraction(name: str, value: Any, example: float) -> float:
    value = host_scalar(value)
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must lie between 0 and 1, such as {example}; got {value!r}.")
    return float(value)


def check_flag(name: str, value: Any) -> bool:
    value = host_scalar(value)
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module.partition('.')[0]}. Install screenfit with its "
            f"{extra!r} extra: pip install '.[{extra}]' in a copy of its repository."
        ) from error


def check_room(what: str, needed: float, device: Device, remedy: str) -> None:
    """Refuse, before any work, what takes more bytes than the device has."""
    if needed > (available := memory_bytes(device)):
        raise MemoryError(
            f"{what} would take {needed / 1e9:,.1f} GB, and {device.name} has "
            f"{available / 1e9:,.1f} GB. {remedy}"
        )


class RowIds(NamedTuple):
    """The names that a .bed file or an AnnData object has for its rows, in place of an index."""

    ids: np.ndarray
    attribute: str  # where users find them

    def check(self, holder: str, name: str, index: Any) -> None:
        """Refuse a pandas index that holds these IDs in another order. Any other is no guide."""
        if np.array_equal(index, np.arange(len(index))):
            return
        own, ids = index.get_level_values(-1).astype(str), self.ids.astype(str)
        if own.isin(ids).mean() > 0.5 and not np.array_equal(own, ids):
            raise ValueError(
                f"The index of {name} holds the IDs in {holder}.{self.attribute}, but not in their "
                f"order, so the rows would not match. Make the index text and align it with "
                f"{name}.reindex({holder}.{self.attribute}), or pass {name}.to_numpy() to pair "
                "rows by position."
            )


def check_rows(**inputs: Any) -> None:
    """Refuse inputs (each with `shape` and `index`, or None) whose lengths or indexes differ."""
    given = {name: one for name, one in inputs.items() if one is not None}
    first, rows = next((name, one.shape[0]) for name, one in given.items())
    for name, one in given.items():
        if one.shape[0] != rows:
            remedy = "if they have IDs, match them with reindex"
            if given[first].shape[-1] == one.shape[0]:
                remedy = f"if {first} has features as rows, transpose it"
            raise ValueError(
                f"{first} has {rows:,} rows but {name} has {one.shape[0]:,}. Both need one row "
                f"for each observation; {remedy}."
            )
    check_indexes(**{name: one.index for name, one in given.items()})


def check_indexes(**indexes: Any) -> None:
    """Refuse pandas indexes that differ, since rows are paired by position. None is skipped."""
    labelled = [(name, index) for name, index in indexes.items() if index is not None]
    for (first, reference), (name, index) in pairwise(labelled):
        if isinstance(reference, RowIds) and not isinstance(index, RowIds):
            reference.check(first, name, index)
        if RowIds in (type(reference), type(index)) or reference.equals(index):
            continue
        strays = np.asarray(index.difference(reference, sort=False), dtype=object)
        how = f"{name} has the labels {some(strays)}" if len(strays) else "the order differs"
        raise ValueError(
            f"The pandas indexes of {first} and {name} differ ({how}), so their rows may not "
            f"match. Align them with {name}.loc[{first}.index], or pass {name}.to_numpy() to pair "
            "rows by position."
        )
