"""The one reading of y: each response holds numbers, two classes or several classes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._backend import Array, namespace, to_host
from .checks import check_flag, some
from .containers import count_axes, read_features, settle
from .source import MISSING_CODE, Source, Vector, in_days, one_column
from .stores import ALL
from .text import Role, parse_text
from .variables import warn_of_codes

FIRST_ROWS = 100  # which show that most responses have more than two values


@dataclass(frozen=True)
class Outcomes:
    """One or many responses. `shape` is (rows, responses), also where y was a vector.

    A response with exactly two distinct values has two classes, whatever its type. With more,
    text and categories are classes, and numbers are numbers unless they were declared classes.
    """

    source: Source
    is_vector: bool  # whether y had one axis, so that results need no axis of responses
    declared: bool | None  # the caller's `categorical_y`
    numeric: bool  # whether three or more ordered categories count 0, 1, 2

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape

    @property
    def index(self) -> Any:
        return self.source.index

    def vector(self) -> Vector:
        """The only response. Several are refused."""
        return one_column(self.source, "y")

    def groups(self, column: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Each row's class (MISSING_CODE if it has none) and the classes' labels, on the host."""
        return self.source.column(column).groups()

    @cached_property
    def n_classes(self) -> np.ndarray:
        """For each response, its number of classes, or 0 if it holds numbers or is constant."""
        counts = np.zeros(self.shape[1], np.int64)
        for part in self.source.parts:
            columns = part.positions()
            if part.labels is not None or self.declared:
                found = np.array([len(self.groups(at)[1]) for at in columns])
                is_scale = self.numeric and part.is_ordered and not self.declared
                counts[columns] = np.where((found < 2) | ((found > 2) & is_scale), 0, found)
            elif self.declared is None:
                with self.source.home.activate():
                    first = part.read_floats(
                        ALL, self.source.home, slice(0, min(FIRST_ROWS, self.shape[0]))
                    )
                    few = np.flatnonzero(_count_up_to_three(first) < 3)
                    if len(few):
                        cells = part.read_floats(few, self.source.home)
                        counts[columns[few]] = 2 * (_count_up_to_three(cells) == 2)
        return counts

    @cached_property
    def values(self) -> Array:
        """The responses as numbers where y lives, with NaN for missing. Do not write to them.

        Numbers keep their values (and their dtype, if all share one), and dates count in days.
        Classes of text or categories count 0, 1, 2 in the order of their labels.
        """
        source = in_days(self.source)
        first = source.parts[0]
        with source.home.activate():
            if len(source.parts) == 1 and first.labels is None and first.missing_value is None:
                return first.read(ALL, source.home)
            values = source.read_floats(np.arange(self.shape[1]), source.home)
        for part in source.parts:  # only host data have labels
            for at in part.positions() if part.labels is not None else ():
                if self.n_classes[at]:
                    codes = self.groups(at)[0]
                    values[:, at] = np.where(codes == MISSING_CODE, np.nan, codes)
        return values

    def refuse_several_classes(self, remedy: str = "Use screen(X, y)") -> None:
        """For a model that needs numbers or two classes. `remedy` says what takes more."""
        if len(several := np.flatnonzero(self.n_classes > 2)):
            labels = self.groups(several[0])[1]
            raise ValueError(
                f"{self.source.describe(several[0], 'y')} has the classes {some(labels)}, but must "
                f"be numeric or have two classes. {remedy}, or test one class against the rest, "
                f"as in y == {some(labels[-1:])} on the rows where y is known."
            )


def read_outcomes(y: Any, categorical_y: bool | None = None, numeric: bool = False) -> Outcomes:
    """Read y, of shape (n,) or (n, m). `numeric` is for a model that uses its values."""
    role = Role.NUMBERS if numeric else Role.RESPONSE
    if categorical_y is not None:
        categorical_y = check_flag("categorical_y", categorical_y)
        role = Role.DECLARED if categorical_y else Role.NUMBERS
    remedy = "make y a categorical" if numeric else "pass categorical_y=True"
    source = parse_text(read_features(y := settle(y, "y"), "y"), "y", role, remedy)
    if not categorical_y:
        warn_of_codes(source, "y")
    return Outcomes(source, count_axes(y) == 1, categorical_y, role == Role.NUMBERS)


def _extremes(cells: Array) -> tuple[Array, Array]:
    xp, present = namespace(cells), cells == cells
    low = xp.min(xp.where(present, cells, xp.inf), axis=0)
    return low, xp.max(xp.where(present, cells, -xp.inf), axis=0)


def _count_up_to_three(cells: Array) -> np.ndarray:
    """How many distinct values each column has, where 3 stands for more, and 1 for none."""
    xp, (low, high) = namespace(cells), _extremes(cells)
    between = xp.any((cells > low) & (cells < high), axis=0)
    return to_host(1 + xp.astype(low < high, xp.int8) + xp.astype(between, xp.int8))
