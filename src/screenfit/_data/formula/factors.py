"""Evaluates the factors of a formula, so that new data are read as the fit's were."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from formulaic.transforms.contrasts import Contrasts, CustomContrasts

from ..._backend import CPU
from ..cells import array_parts
from ..checks import some
from ..containers import Vector, read_vector
from ..datatable import DataTable
from ..design import Dummies, as_numbers, code_levels
from ..source import MISSING_CODE, Part
from ..stacks import ALL, Matrix
from .expressions import Categorical, evaluate, functions
from .parse import FormulaRecipe


@dataclass(frozen=True)
class Factor:
    """An evaluated factor: numbers with their column names, or the codes of levels."""

    name: str
    values: Any
    labels: tuple[Any, ...]
    categorical: bool = False
    contrasts: Any = None
    spans_intercept: bool = False

    def columns(self, reduced: bool) -> tuple[Matrix, list[str]]:
        """`reduced` leaves out what the intercept spans."""
        if not self.categorical:
            return as_numbers(self.values, slice(1, None) if reduced else ALL), [
                *self.labels[reduced:]
            ]
        count, contrasts = len(self.labels), self.contrasts
        if contrasts is None or count == 1:
            first = int(reduced and count > 1)  # a lone level is kept, to be aliased
            names = [f"{self.name}[{'T.' * first}{level}]" for level in self.labels[first:]]
            return Dummies(self.values, count, first), names
        try:
            contrasts = contrasts() if isinstance(contrasts, type) else contrasts
            contrasts = (
                contrasts if isinstance(contrasts, Contrasts) else CustomContrasts(contrasts)
            )
            coding = contrasts.get_coding_matrix(list(self.labels), reduced_rank=reduced)
        except (ValueError, TypeError, IndexError) as error:
            raise ValueError(
                f"The contrasts of {self.name!r} do not suit its levels, {some(self.labels)}: "
                f"{error}"
            ) from error
        pattern = contrasts.get_factor_format(self.labels, reduced_rank=reduced)
        names = [pattern.format(name=self.name, field=field) for field in coding.columns]
        return Dummies(self.values, count, coding=coding.to_numpy(np.float64)), names

    def without(self, gaps: np.ndarray) -> "Factor":
        if not gaps.any():
            return self
        if self.categorical:
            return replace(self, values=np.where(gaps, MISSING_CODE, self.values))
        floats = as_numbers(self.values).read(ALL, ALL, ALL, CPU)[0]
        return replace(self, values=Part(np.where(gaps[:, None], np.nan, floats)))


class Evaluator:
    def __init__(
        self,
        recipe: FormulaRecipe,
        table: DataTable,
        names: Mapping[str, Any],
        used: np.ndarray | None,
        is_response: bool,
    ) -> None:
        self.recipe, self.table, self.names, self.used = recipe, table, names, used
        self.is_response, self.series = is_response, dict[str, Any]()

    def __call__(self, code: str, method: str) -> Factor:
        if method == "lookup":
            if self._is_column(code):
                return self._read(code, self._vector(code))
            if not hasattr(self.recipe.constants.get(code, self.names.get(code)), "__len__"):
                raise self._no_column(code)
            return self._factor(code, self._look_up(code))
        value, missing = self._evaluate(code)
        return self._factor(code, value).without(missing)

    def _evaluate(self, code: str) -> tuple[Any, np.ndarray]:
        state, rows = self.recipe.state.setdefault(code, {}), self.table.rows
        try:
            return evaluate(code, self._look_up, self._is_column, state, rows)
        except Exception as error:
            text = [name for name, one in self.series.items() if one.dtype.kind == "O"]
            hint = f" The data hold text in {some(text)}." if text else ""
            raise ValueError(
                f"The formula's term {code!r} cannot be evaluated: {type(error).__name__}: "
                f"{str(error).rstrip('.')}.{hint}"
            ) from error

    def labels(self, code: str, method: str) -> Vector:
        """A factor whose distinct values name groups of rows, whether they are text or numbers."""
        if method == "lookup" and (self._is_column(code) or code not in self.names):
            return self.table.vector(code)
        value = self._look_up(code) if method == "lookup" else self._evaluate(code)[0]
        value = value.values if isinstance(value, Categorical) else value
        vector = self.table.vector(value) if isinstance(value, str) else self._own(value, code)
        self._check_rows(code, vector.part)
        return vector

    def _no_column(self, name: str) -> ValueError:
        return ValueError(
            f"{self.table.argument} has no column {name!r}, which the formula uses. It has "
            f"{some(self.table.names, 10)}."
        )

    def _is_column(self, name: str) -> bool:
        """What was a column in the fit must be one again, and what was a constant is none."""
        if name not in self.table:
            if name in self.recipe.columns:
                raise self._no_column(name)
            return False
        if name in self.recipe.constants:
            return False
        self.recipe.columns.setdefault(name, None)
        return True

    def _vector(self, name: str) -> Vector:
        vector = self.table.term(name, True if self.is_response else self.recipe.columns[name])
        self.recipe.columns[name] = vector.part.labels is None
        return vector

    def _look_up(self, name: str) -> Any:
        if self._is_column(name):
            if name not in self.series:
                # A response such as I(y == "1") compares text.
                kept = self.is_response and self.table.term(name, None).part.labels is not None
                vector = self.table.term(name, None) if kept else self._vector(name)
                self.series[name] = self.table.series(name, vector)
            return self.series[name]
        if name in self.recipe.constants:
            return self.recipe.constants[name]
        # The caller's own `scale` or `np` is more likely a stray variable than a replacement.
        if name in functions():
            return functions()[name]
        if name not in self.names:
            raise NameError(f"name {name!r} is not defined")
        value = self.names[name]
        if name not in self.recipe.others and _is_constant(value, self.table.rows):
            self.recipe.constants[name] = deepcopy(value)
        else:
            self.recipe.others.add(name)
        return value

    def _factor(self, code: str, value: Any) -> Factor:
        if isinstance(value, Categorical):
            given = value.values
            vector = self.table.vector(given) if isinstance(given, str) else self._own(given, code)
            return self._read(code, vector, value)
        metadata = getattr(value, "__formulaic_metadata__", None)
        value = getattr(value, "__wrapped__", value)
        if metadata is not None and metadata.kind.value == "categorical":
            return self._read(code, read_vector(value, code), Categorical(value))
        fields = getattr(metadata, "column_names", None) or getattr(value, "columns", None)
        if isinstance(value, dict):
            fields = [key for key in value if not str(key).startswith("__")]
            value = np.array([np.asarray(value[key], np.float64) for key in fields]).T
        if np.ndim(value) != 2:
            column = np.full(self.table.rows, value) if np.ndim(value) == 0 else value
            return self._read(code, self._own(column, code))
        self.table.check_index(value, code)
        (part,) = array_parts(np.asarray(value, np.float64), None, lambda _: code)
        fields = range(part.width) if fields is None else fields
        factor = self._numbers(code, part, tuple(f"{code}[{one}]" for one in fields))
        return replace(factor, spans_intercept=bool(metadata and metadata.spans_intercept))

    def _own(self, values: Any, code: str) -> Vector:
        self.table.check_index(values, code)
        return read_vector(values, code)

    def _read(self, code: str, vector: Vector, marked: Categorical | None = None) -> Factor:
        part, known = vector.part, self.recipe.levels.get(code)
        if part.labels is None and marked is None and known is None:
            return self._numbers(code, part, (code,))
        self._check_rows(code, part)
        if code in self.recipe.levels and known is None:
            raise TypeError(
                f"{code!r} held numbers in the fit, but not in the new data. Convert it to match."
            )
        levels = known or (None if marked is None else marked.levels)
        codes, levels = code_levels(vector, code, levels, self.used)
        self.recipe.levels[code] = levels
        return Factor(code, codes, levels, True, marked and marked.contrasts, True)

    def _numbers(self, code: str, part: Part, labels: tuple[str, ...]) -> Factor:
        self._check_rows(code, part)
        self.recipe.levels[code] = None
        return Factor(code, part, labels)

    def _check_rows(self, code: str, part: Part) -> None:
        if part.data.shape[0] != self.table.rows:
            raise ValueError(
                f"The formula's term {code!r} has {part.data.shape[0]:,} rows, but the data have "
                f"{self.table.rows:,}. Make it a column of the data."
            )


def _is_constant(value: Any, rows: int) -> bool:
    """Whether this is a setting, such as a power or knots, and not a value for each row."""
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return len(value) != rows and all(_is_constant(one, -1) for one in value)
    return value is None or np.isscalar(value)
