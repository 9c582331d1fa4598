"""Evaluates the factors of a formula, so that new data are read as the fit's were."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms.contrasts import Contrasts, CustomContrasts

from ..._backend import CPU
from ..checks import some
from ..design import Dummies, as_numbers, code_levels
from ..matrices import Matrix
from ..response import reference_first
from ..source import MISSING_CODE, Part, Vector
from ..stores import ALL
from ..variables import DataTable, read_vector
from .expressions import Categorical, Evaluation, functions
from .parse import FormulaRecipe, quote_dotted

SYNTAX = ("C", "I", "Q", "np", "contr")  # names that the caller's own never replace
UNSUITED = ("math", "patsy")  # modules whose `log` or `bs` would not work here
TRIAL_ROWS = 100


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

    def without(self, missing: np.ndarray) -> "Factor":
        if not missing.any():
            return self
        if self.categorical:
            return replace(self, values=np.where(missing, MISSING_CODE, self.values))
        floats = as_numbers(self.values).read(ALL, ALL, ALL, CPU)[0]
        return replace(self, values=Part(np.where(missing[:, None], np.nan, floats)))


class Evaluator:
    """Makes each factor from its code. In a fit it writes to `recipe`, and later it obeys it."""

    def __init__(
        self,
        recipe: FormulaRecipe,
        table: DataTable,
        names: Mapping[str, Any],
        used: np.ndarray | None = None,
        is_response: bool = False,
    ) -> None:
        self.recipe, self.table, self.names, self.used = recipe, table, names, used
        self.is_response = is_response
        self._series: dict[tuple[str, bool], pd.Series] = {}
        self._inputs: dict[tuple[str, bool], pd.Series] = {}  # those that the last code read

    def __call__(self, code: str, method: str) -> Factor:
        if method == "lookup":
            if self._is_column(code):
                vector = self._vector(code, self.is_response)
                part = reference_first(vector.part) if self.is_response else vector.part
                return self._read(code, Vector(part))
            if not hasattr(self.recipe.constants.get(code, self.names.get(code)), "__len__"):
                self.table.column(code)  # which raises, naming the columns that there are
            return self._factor(code, self.look_up(code))
        value, missing = self._evaluate(code)
        if code not in self.recipe.levels and not self.is_response:
            if self._depends_on_other_rows(code, value):
                self.recipe.digests[code] = self._digest()
        elif code in self.recipe.digests and self.recipe.digests[code] != self._digest():
            raise ValueError(
                f"The formula's term {code!r} cannot be repeated on other rows, because its value "
                "in a row depends on the rest of the column. Use center, scale or summaries such "
                "as x.mean(), which keep the fit's values, or make the term a column of the data."
            )
        return self._factor(code, value).without(missing)

    def labels(self, code: str, method: str) -> Vector:
        """A factor whose distinct values name groups of rows, whether they are text or numbers."""
        if method == "lookup" and (self._is_column(code) or code not in self.names):
            return self.table.vector(code)
        value = self.look_up(code) if method == "lookup" else self._evaluate(code)[0]
        value = value.values if isinstance(value, Categorical) else value
        vector = self.table.vector(value) if isinstance(value, str) else self._own(value, code)
        self._check_rows(code, vector.part)
        return vector

    def look_up(self, name: str, as_text: bool = False, is_called: bool = False) -> Any:
        """A column, or else one of the caller's names, or else one of the standard functions."""
        if not is_called and self._is_column(name):
            if (key := (name, as_text)) not in self._series:
                vector = self.table.vector(name) if as_text else self._vector(name)
                self._series[key] = self.table.series(name, vector)
            return self._inputs.setdefault(key, self._series[key])
        if name in functions():
            own = self.names.get(name)
            suits = str(getattr(own, "__module__", "")).partition(".")[0] not in UNSUITED
            replaces = name not in SYNTAX and suits and (callable(own) or not is_called)
            if not self.recipe.replaced.setdefault((name, is_called), replaces and own is not None):
                return functions()[name]
        if name in self.recipe.constants:
            return self.recipe.constants[name]
        if name not in self.names:
            raise NameError(f"name {name!r} is not defined")
        value = self.names[name]
        if name not in self.recipe.others and _is_constant(value, self.table.rows):
            self.recipe.constants[name] = deepcopy(value)
        else:
            self.recipe.others.add(name)
        return value

    def _is_column(self, name: str) -> bool:
        """What was a column in the fit must be one again, and what was a constant is none."""
        if name in self.recipe.columns:
            if name not in self.table:
                self.table.column(name)  # which raises
        elif name in self.table and name not in self.recipe.constants:
            self.recipe.columns[name] = None
        return name in self.recipe.columns

    def _vector(self, name: str, needs_numbers: bool = False) -> Vector:
        known = self.recipe.columns[name]
        column = self.table.term(name, {} if needs_numbers and known is None else known)
        self.recipe.columns[name] = column.notations if known is None else known
        return Vector(column.parts[0], column.index)

    def _evaluate(self, code: str) -> tuple[Any, np.ndarray]:
        self._inputs = {}
        try:
            return self._run(code, ALL)
        except Exception as error:
            text = [name for (name, _), one in self._inputs.items() if one.dtype.kind == "O"]
            hint = f" The data hold text in {some(text)}." * bool(text)
            raise ValueError(
                f"The formula's term {code!r} cannot be evaluated: {type(error).__name__}: "
                f"{str(error).rstrip('.')}.{hint}{' A power is written **.' * ('^' in code)}"
            ) from error

    def _run(self, code: str, rows: slice) -> tuple[Any, np.ndarray]:
        """The value on some rows, and where it comes from comparing what is missing."""

        def look_up(name: str, as_text: bool) -> Any:
            value = self.look_up(name, as_text)
            return value.iloc[rows] if rows != ALL and name in self.recipe.columns else value

        evaluation = Evaluation(
            look_up,
            lambda name: self.look_up(name, is_called=True),
            self._is_column,
            self.recipe.state.setdefault(code, {}),
            np.zeros(len(range(self.table.rows)[rows]), bool),
        )
        columns = {*self.table.names, *self.recipe.columns} if "." in code else ()
        return evaluation.run(quote_dotted(code, columns)), evaluation.missing

    def _depends_on_other_rows(self, code: str, value: Any) -> bool:
        """Whether the code gives a few rows other values by themselves than in the whole column."""
        whole: Any = _cells(value)[0] if self._inputs else None
        if np.shape(whole)[:1] != (self.table.rows,):
            return False
        whole = getattr(whole, "iloc", whole)
        for rows in _trial_rows([*self._inputs.values()], self.table.rows):
            # Code that fails on these rows will also fail, and say so, in a prediction.
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                alone, _ = _cells(self._run(code, rows)[0])
                if not _agree(np.asarray(alone), np.asarray(whole[rows])):
                    return True
        return False

    def _digest(self) -> bytes:
        rows = [pd.util.hash_pandas_object(one, index=False) for one in self._inputs.values()]
        return hashlib.sha256(np.array(rows).tobytes()).digest()

    def _factor(self, code: str, value: Any) -> Factor:
        if isinstance(value, Categorical):
            given = value.values
            vector = self.table.vector(given) if isinstance(given, str) else self._own(given, code)
            return self._read(code, vector, value)
        metadata = getattr(value, "__formulaic_metadata__", None)
        value, fields = _cells(value)
        if metadata is not None and metadata.kind.value == "categorical":
            return self._read(code, read_vector(value, code), Categorical(value))
        if np.ndim(value) != 2:
            column = np.full(self.table.rows, value) if np.ndim(value) == 0 else value
            return self._read(code, self._own(column, code))
        self.table.check_index(value, code)
        part = Part(np.asarray(value, np.float64))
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


def _cells(value: Any) -> tuple[Any, Any]:
    """What a transform gave, without formulaic's wrapping, and the names of its columns if any."""
    value = value.values if isinstance(value, Categorical) else value
    fields = getattr(getattr(value, "__formulaic_metadata__", None), "column_names", None)
    value = getattr(value, "__wrapped__", value)
    if not isinstance(value, dict):
        return value, fields or getattr(value, "columns", None)
    fields = [key for key in value if not str(key).startswith("__")]
    return np.array([np.asarray(value[key], np.float64) for key in fields]).T, fields


def _trial_rows(columns: list[pd.Series], rows: int) -> Iterator[slice]:
    """Rows that expose ranks, scores, clipping and filling: ordinary ones, and the odd ones."""
    count = min(rows // 2, TRIAL_ROWS)
    yield slice(rows // 3, rows // 3 + count)
    for column in columns[:2]:
        if column.dtype.kind == "f":
            largest = int(np.nan_to_num(column.to_numpy()[: 100 * TRIAL_ROWS]).argmax())
            yield slice(largest, largest + 1)
        if (missing := column.isna().to_numpy()).any():
            first = int(missing.argmax())
            yield slice(max(first - count // 2, 0), first + 1 + count // 2)


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    if found.shape != expected.shape or (pd.isna(found) != (missing := pd.isna(expected))).any():
        return False
    found, expected = found[~missing], expected[~missing]
    if expected.dtype.kind != "f":
        return bool((found == expected).all())
    largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    return np.allclose(found, expected, rtol=1e-9, atol=1e-12 * largest)
