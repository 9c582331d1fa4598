"""Formulas. formulaic parses them, evaluates their factors and picks the coding of each.

The columns themselves are built block by block, as for a frame without a formula.
"""

import re
import sys
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, wraps
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.transforms import TRANSFORMS
from formulaic.transforms.contrasts import Contrasts, CustomContrasts
from formulaic.utils.layered_mapping import LayeredMapping
from formulaic.utils.stateful_transforms import stateful_eval

from .._backend.devices import CPU
from .cells import array_parts
from .checks import some
from .datatable import DataTable, any_vector
from .design import (
    Dummies,
    Layout,
    Term,
    as_numbers,
    code_levels,
    side_by_side,
)
from .groups import code_labels
from .parts import MISSING_CODE, Part
from .sources import Vector
from .stacks import ALL, Matrix


@dataclass(frozen=True)
class Recipe:
    """What a formula learnt from the data that it was fitted on."""

    text: str
    terms: tuple[tuple[tuple[str, str], ...], ...]  # each factor's code, and how it is evaluated
    state: dict[str, Any] = field(default_factory=dict)  # knots, means and the like
    levels: dict[str, tuple[Any, ...] | None] = field(default_factory=dict)  # None for numbers

    @property
    def intercept(self) -> bool:
        return () in self.terms


@dataclass(frozen=True)
class _Categorical:
    values: Any
    contrasts: Any = None
    levels: Any = field(default=None, kw_only=True)


def caller_names() -> Mapping[str, Any]:
    """The variables and functions that the caller of screenfit can see."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("screenfit."):
        frame = frame.f_back
    return LayeredMapping(dict(frame.f_locals), frame.f_globals)


def parse(text: str, columns: list[Any]) -> tuple[Recipe, Recipe]:
    """The two sides of a formula. A dot in it stands for those of `columns` that are unused."""
    # Only a dot depends on the columns, so other formulas share their cache entry.
    left, right = _parse(text, tuple(map(str, columns)) if "." in text else ())
    return Recipe(text, left), Recipe(text, right)


@lru_cache(maxsize=256)
def _parse(text: str, columns: tuple[str, ...]) -> tuple[Any, Any]:
    try:
        formula = Formula(text, _context={"__formulaic_variables_available__": columns})
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(
            f"The formula {text!r} cannot be parsed: {str(error).splitlines()[0]} Put names that "
            "are not plain words in backticks, and arithmetic inside I(...)."
        ) from error
    sides = [getattr(formula, side, None) for side in ("lhs", "rhs")]
    if any(not hasattr(side, "ordering") for side in sides) or not sides[0]:
        raise ValueError(
            f"The formula {text!r} must read 'response ~ terms', with one '~' and no '|'."
        )
    left, right = (tuple(_factors(term) for term in side) for side in sides)  # type: ignore[union-attr]
    return left, right


def _factors(term: Any) -> tuple[tuple[str, str], ...]:
    factors = tuple((factor.expr, factor.eval_method.value) for factor in term.factors)
    return () if factors == (("1", "literal"),) else factors


class _Columns(dict[str, Any]):
    """A table's columns, read on first use. Whole numbers become floats, which cannot wrap."""

    def __init__(self, table: DataTable) -> None:
        self._table = table
        self._names: dict[int, str] = {}

    def __missing__(self, name: str) -> Any:
        if name not in self._table:
            raise KeyError(name)
        part = self._table.vector(name).part
        if part.labels is not None or part.dates is not None or part.is_boolean:
            self[name] = self._table.series(name)
        else:
            self[name] = pd.Series(part.read_floats(ALL, CPU)[:, 0], copy=False)
        self._names[id(self[name])] = name
        return self[name]

    def __contains__(self, name: object) -> bool:
        return name in self._table

    def vector(self, values: Any, code: str) -> Vector:
        """The values. If they are a column, it is read in its own type, to label its levels."""
        name = self._names.get(id(values))
        return any_vector(values, code) if name is None else self._table.vector(name)


def _skipping_gaps(transform: Any) -> Any:
    """A transform that learns from the values present, so that one NaN does not spoil them all."""

    @wraps(transform)
    def apply(values: Any, *args: Any, **options: Any) -> Any:
        values = np.asarray(values, np.float64)
        if not options["_state"]:
            present = ~np.isnan(values.reshape(len(values), -1)).any(axis=1)
            transform(values[present], *args, **options)
        return transform(values, *args, **options)

    return apply


@cache
def _functions() -> Mapping[str, Any]:
    return {
        **TRANSFORMS,
        **{name: _skipping_gaps(TRANSFORMS[name]) for name in ("center", "scale", "standardize")},
        **{name: getattr(np, name) for name in ("sqrt", "log1p", "sin", "cos")},
        "exp10": lambda values: np.power(10.0, values),
        "C": _Categorical,
    }


@lru_cache(maxsize=1024)
def _only_called(code: str) -> set[str]:
    """The standard functions that `code` calls, unless it also uses their names as values."""
    uses = re.findall(r"(?<![\w.])(\w+)\s*(\(?)", code)
    return {name for name, _ in uses if name in _functions() and (name, "") not in uses}


@dataclass(frozen=True)
class _Factor:
    """An evaluated factor: numbers with their column names, or the codes of levels."""

    name: str
    values: Any
    labels: tuple[Any, ...]
    categorical: bool = False
    contrasts: Any = None

    def columns(self, reduced: bool) -> tuple[Matrix, list[str]]:
        if not self.categorical:
            return self.values, list(self.labels)
        count, contrasts = len(self.labels), self.contrasts
        if contrasts is None or count == 1:
            first = int(reduced and count > 1)  # a lone level is kept, to be aliased
            names = [f"{self.name}[{'T.' * first}{level}]" for level in self.labels[first:]]
            return Dummies(self.values, count, first), names
        contrasts = contrasts() if isinstance(contrasts, type) else contrasts
        contrasts = contrasts if isinstance(contrasts, Contrasts) else CustomContrasts(contrasts)
        coding = contrasts.get_coding_matrix(list(self.labels), reduced_rank=reduced)
        pattern = contrasts.get_factor_format(self.labels, reduced_rank=reduced)
        names = [pattern.format(name=self.name, field=field) for field in coding.columns]
        return Dummies(self.values, count, coding=coding.to_numpy(np.float64)), names


class _Evaluator:
    def __init__(
        self, recipe: Recipe, table: DataTable, names: Mapping[str, Any], used: np.ndarray | None
    ) -> None:
        self.recipe, self.table, self.columns, self.used = recipe, table, _Columns(table), used
        # The caller's own `C` or `scale` is more likely a stray variable than a replacement.
        data = LayeredMapping(self.columns, name="data")
        self.scope = LayeredMapping(data, _functions(), names)

    def __call__(self, code: str, method: str) -> _Factor:
        if method == "lookup" and code in self.table:
            return self._read(code, self.table.vector(code))
        factor = self._convert(code, self._value(code, method))
        if re.search("[<>]|[=!]=", code) and not re.search(r"(isn|notn|filln|nan_to)\w*\(", code):
            return self._with_gaps(factor)
        return factor

    def _with_gaps(self, factor: _Factor) -> _Factor:
        """A comparison makes False of a missing value, so the gaps of its columns are put back."""
        gaps = np.zeros(self.table.rows, bool)
        for name, column in self.columns.items():
            if re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", factor.name):
                gaps |= column.isna().to_numpy()
        if not gaps.any():
            return factor
        if factor.categorical:
            return replace(factor, values=np.where(gaps, MISSING_CODE, factor.values))
        floats = factor.values.read(ALL, ALL, ALL, CPU)[0]
        return replace(factor, values=as_numbers(Part(np.where(gaps[:, None], np.nan, floats))))

    def _convert(self, code: str, value: Any) -> _Factor:
        if isinstance(value, _Categorical):
            return self._read(code, self.columns.vector(value.values, code), value)
        metadata = getattr(value, "__formulaic_metadata__", None)
        value = getattr(value, "__wrapped__", value)
        if metadata is not None and metadata.kind.value == "categorical":
            return self._read(code, any_vector(value, code), _Categorical(value))
        fields = getattr(metadata, "column_names", None) or getattr(value, "columns", None)
        if isinstance(value, dict):
            fields = [key for key in value if not str(key).startswith("__")]
            value = np.array([np.asarray(value[key], np.float64) for key in fields]).T
        if np.ndim(value) != 2:
            column = np.full(self.table.rows, value) if np.ndim(value) == 0 else value
            return self._read(code, any_vector(column, code))
        (part,) = array_parts(np.asarray(value, np.float64), None, lambda _: code)
        fields = range(part.width) if fields is None else fields
        return self._numbers(code, part, tuple(f"{code}[{one}]" for one in fields))

    def _value(self, code: str, method: str) -> Any:
        if method == "lookup" and not hasattr(self.scope.get(code), "__len__"):
            raise ValueError(
                f"{self.table.argument} has no column {code!r}, which the formula uses. It has "
                f"{some(self.table.names, 10)}."
            )
        # A column named like a function, such as C, must not hide it where it is called.
        called = {name: _functions()[name] for name in _only_called(code)}
        scope = LayeredMapping(called, self.scope) if called else self.scope
        try:
            with np.errstate(all="ignore"):
                if method == "lookup":
                    return self.scope[code]
                return stateful_eval(code, scope, None, self.recipe.state, None)
        except Exception as error:
            raise ValueError(
                f"The formula's term {code!r} cannot be evaluated: {type(error).__name__}: {error}"
            ) from error

    def _read(self, code: str, vector: Vector, marked: _Categorical | None = None) -> _Factor:
        was_text = self.recipe.levels.get(code) and vector.part.labels is None
        if was_text and np.isnan(vector.floats()).all():  # an empty column has no type
            marked = marked or _Categorical(None)
        if vector.part.labels is None and marked is None:
            return self._numbers(code, vector.part, (code,))
        self._check(code, vector.part, categorical=True)
        levels = self.recipe.levels.get(code, None if marked is None else marked.levels)
        part = vector.part
        codes, labels = (
            code_labels(vector) if part.labels is None else (part.data[:, 0], part.labels)
        )
        codes, levels = code_levels(codes, labels, code, levels, self.used)
        self.recipe.levels[code] = levels
        return _Factor(code, codes, levels, True, None if marked is None else marked.contrasts)

    def _numbers(self, code: str, part: Part, labels: tuple[str, ...]) -> _Factor:
        self._check(code, part, categorical=False)
        self.recipe.levels[code] = None
        return _Factor(code, as_numbers(part), labels)

    def _check(self, code: str, part: Part, categorical: bool) -> None:
        if part.data.shape[0] != self.table.rows:
            raise ValueError(
                f"The formula's term {code!r} has {part.data.shape[0]:,} rows, but the data have "
                f"{self.table.rows:,}. Make it a column of the data."
            )
        if code in self.recipe.levels and (self.recipe.levels[code] is None) == categorical:
            raise TypeError(
                f"{code!r} held {'numbers' if categorical else 'text'} in the fit, but not in the "
                "new data. Convert it to match."
            )


def formula_design(
    recipe: Recipe, table: DataTable, names: Mapping[str, Any], used: np.ndarray | None = None
) -> tuple[Matrix, Layout]:
    """The columns of one side of a formula, without its intercept."""
    recipe = deepcopy(recipe) if recipe.levels else recipe  # new data must not teach it anything
    evaluate = _Evaluator(recipe, table, names, used)
    order = {factor: at for at, factor in enumerate(dict.fromkeys(sum(recipe.terms, ())))}
    factors = [evaluate(*factor) for factor in order]
    outline = tuple(tuple(order[factor] for factor in term) for term in recipe.terms)
    codings = _codings(outline, tuple(factor.categorical for factor in factors))

    pieces: list[tuple[Matrix, ...]] = []
    labels: list[str] = []
    terms = []
    for members, coding in zip(outline, codings, strict=True):
        start = len(labels)
        for piece in coding if members else ():
            matrices, parts = zip(*(factors[at].columns(less) for at, less in piece), strict=True)
            pieces.append(matrices)
            labels += [":".join(one[::-1]) for one in product(*parts[::-1])]
        if len(labels) > start:
            own = [factors[at].name for at in members]
            terms.append(Term(":".join(own), range(start, len(labels)), frozenset(own)))
    return side_by_side(pieces, table.rows), Layout(
        len(labels), tuple(labels), tuple(terms), recipe
    )


@lru_cache(maxsize=256)
def _codings(outline: tuple[tuple[int, ...], ...], categorical: tuple[bool, ...]) -> list[Any]:
    """For each term, its pieces as (factor, whether a level is left out), for full rank."""
    if not any(categorical):
        return [[[(at, False) for at in members]] for members in outline]
    # The choice depends only on which factors are categorical, so two rows of stand-ins settle it.
    stand_ins = {
        f"f{at}": ["a", "b"] if kind else [0.0, 1.0] for at, kind in enumerate(categorical)
    }
    terms = [":".join(f"f{at}" for at in members) or "1" for members in outline]
    spec = Formula(terms, _ordering="none").get_model_matrix(pd.DataFrame(stand_ins)).model_spec
    return [
        [
            [(int(one.factor.expr[1:]), one.reduced) for one in piece.factors]
            for piece in term.scoped_terms
        ]
        for term in spec.structure
    ]


def formula_response(
    recipe: Recipe, table: DataTable, names: Mapping[str, Any]
) -> tuple[Matrix, Layout]:
    """The left side of a formula: one response, or several joined by +."""
    matrix, layout = formula_design(recipe, table, names)
    for code, levels in recipe.levels.items():
        if levels is not None:
            raise TypeError(
                f"The response {code!r} must hold numbers or booleans, but it has the levels "
                f"{some(levels)}. For two classes write I({code} == {levels[-1]!r}) ~ ..."
            )
    return matrix, layout
