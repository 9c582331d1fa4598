"""What the columns of a matrix are called, and how a user's names are turned into positions."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import compress, count
from typing import Any

import numpy as np

from .._backend import read_only, to_host
from .checks import some


@dataclass(frozen=True)
class Legend:
    """So many columns, any names that they have, and for SNPs the columns of a frame of loci."""

    width: int
    names: np.ndarray | None = None
    loci: Mapping[str, np.ndarray] = field(default_factory=dict)

    def names_at(self, positions: np.ndarray) -> np.ndarray:
        """The names of some columns, which are "x0", "x1" and so on if X has none."""
        if self.names is not None:
            return self.names[positions]
        return np.fromiter((f"x{at}" for at in positions.tolist()), object, len(positions))

    def name_at(self, position: int) -> Any:
        return self.names_at(np.array([position]))[0]

    def all_names(self) -> np.ndarray:
        """`names_at` for every column, read-only."""
        if self.names is not None:
            return read_only(self.names)
        # Joining two strings is several times faster than writing out a number.
        first = self.names_at(np.arange(min(self.width, 1000)))
        thousands = self.names_at(np.arange(1, self.width // 1000 + 1))
        units = np.array([f"{at:03}" for at in range(len(first))], object)
        return read_only(np.append(first, np.add.outer(thousands, units))[: self.width])

    def loci_at(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        return {key: values[positions] for key, values in self.loci.items()}

    def cite(self, column: int) -> Any:
        """A column in a message: its name, or else its position."""
        return int(column) if self.names is None else self.names[column]

    def describe(self, column: int, argument: str) -> str:
        """A column, as the subject of a message."""
        return argument if self.width == 1 else f"Column {self.cite(column)!r} of {argument}"

    def find(self, argument: str, columns: Any) -> np.ndarray:
        """The positions of columns given by name, by position or as a mask."""
        width = self.width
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
