"""Covariates as one matrix of numbers and dummies.

At most one factor of many levels is swept out in place of getting dummies.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..._backend import (
    Array,
    Device,
    any_true,
    device_of,
    to_host,
)
from ..._data import (
    ALL,
    MISSING_CODE,
    Dummies,
    Layout,
    Legend,
    Source,
    Vector,
    matrix_design,
    parse_terms,
)
from ..fixed_effect import FixedEffect
from ..linear_fit import LinearFit
from .splines import SPLINE_TERMS

# A factor is swept out, in place of getting dummies, if it has more than this many levels,
MOST_DUMMIES = 30
# or if it has more than a few and they are this small on average.
FEW_LEVELS, SMALL_LEVEL_ROWS = 5, 20

SPLINE, STEP, PRODUCT, SLOPES = "spline", "step", "product", "slopes"


class Curve(NamedTuple):
    """Something that a null model gains beyond a straight line in each covariate."""

    kind: str
    columns: tuple[int, ...]  # of the covariates' values: two for a product, and otherwise one
    cut: float = 0.0  # a step is 1 above this value


FITTED = Curve(SPLINE, ())  # the spline of the fitted value


class LargestFactor(NamedTuple):
    """The factor with the most levels, among which the other covariates' slopes may differ."""

    name: str
    levels: FixedEffect


@dataclass(frozen=True)
class Covariates:
    """On the device that does the work, apart from `complete`."""

    values: Array  # (rows, terms), float64: the named terms, and then those of the curves
    names: tuple[str, ...]
    effect: FixedEffect | None
    complete: np.ndarray  # whether each row has every covariate
    factor: LargestFactor | None = None
    curves: tuple[Curve, ...] = ()

    @property
    def terms(self) -> int:
        """The number of columns, if the fixed effect too were written as dummies."""
        return len(self.names) + (0 if self.effect is None else self.effect.count - 1)

    @property
    def has_small_levels(self) -> bool:
        """Whether the fixed effect's levels, such as matched pairs, are too small to learn from."""
        rows = len(self.complete)
        return self.effect is not None and rows < SMALL_LEVEL_ROWS * self.effect.count

    def fit(self, used: np.ndarray) -> LinearFit:
        """Least squares on a mask of the rows."""
        return LinearFit(self.values, device_of(self.values).put(1.0 * used), self.effect)

    def curve_names(self) -> list[str]:
        """Phrases such as "a spline of age" and "the product of age and dose"."""
        parts, phrases = [[name] for name in self.names], []  # of what each column is made
        for kind, columns, _ in self.curves:
            own = [part for at in columns for part in parts[at]] or ["the fitted value"]
            if kind == PRODUCT:
                phrase, width = f"the product of {', '.join(own[:-1])} and {own[-1]}", 1
            elif kind == STEP:
                phrase, width = f"a step in {own[0]}", 1
            elif kind == SLOPES and (factor := self.factor) is not None:
                phrase = f"a slope of {own[0]} for each level of {factor.name}"
                width = factor.levels.count - 1 if self.effect is None else 0
            else:
                phrase, width = f"a spline of {own[0]}", SPLINE_TERMS
            phrases.append(phrase)
            parts += [own if kind == PRODUCT else [phrase]] * width
        return list(dict.fromkeys(phrases))


def read_covariates(
    given: Source | None, rows: int, device: Device, strata: Vector | None = None
) -> Covariates:
    """Text and categories become dummies, or a fixed effect. The strata are one more factor."""
    factors: dict[int | None, tuple[np.ndarray, np.ndarray]] = {}
    if strata is not None:
        factors[None] = strata.groups()
    if given is not None:
        given = parse_terms(given, "covariates")
        for part in (part for part in given.parts if part.labels is not None):
            for column in part.positions().tolist():
                factors[column] = given.column(column).groups()

    factor, effect, complete = None, None, np.ones(rows, bool)
    if factors:
        widest = max(factors, key=lambda column: len(factors[column][1]))
        codes, labels = factors[widest]
        if len(labels) > FEW_LEVELS:
            levels = FixedEffect(device.put(np.maximum(codes, 0).astype(np.int64)), len(labels))
            name = (
                "strata"
                if widest is None or given is None
                else str(Legend(given.shape[1], given.names).name_at(widest))
            )
            factor = LargestFactor(name, levels)
        if factor is not None and len(labels) > min(MOST_DUMMIES, rows // SMALL_LEVEL_ROWS):
            effect, complete, _ = factor.levels, codes != MISSING_CODE, factors.pop(widest)
            if widest is not None and given is not None:
                given = given.take(np.delete(np.arange(given.shape[1]), widest))

    matrices, names = [], tuple[str, ...]()
    if given is not None and given.shape[1]:
        matrix, layout = matrix_design(given, intercept=True)
        matrices, names = [matrix], layout.names
    if None in factors:
        codes, labels = factors[None]
        complete &= codes != MISSING_CODE
        matrices += [Dummies(codes, len(labels), 1)] * (len(labels) > 1)
        names += tuple(f"strata[T.{label}]" for label in labels[1:])
    xp = device.xp
    found = Covariates(device.zeros((rows, 0), xp.float64), names, effect, complete, factor)
    if found.terms and found.terms + 3 > rows:
        raise too_few_rows(rows, found.terms)
    if not matrices:
        return found
    columns = [matrix.read(ALL, ALL, ALL, device)[0, ...] for matrix in matrices]
    values = columns[0] if len(columns) == 1 else xp.concat(columns, axis=1)
    check_finite(values, "covariates", names.__getitem__)
    if any_true(missing := xp.isnan(values)):
        complete &= ~to_host(xp.any(missing, axis=1))
        values = xp.where(missing, 0.0, values)
    return replace(found, values=values)


def factor_of_dummies(values: np.ndarray, layout: Layout) -> LargestFactor | None:
    """The factor with the most dummies in a design on the host, if its levels can have slopes."""
    term = max(layout.terms, key=lambda one: len(one.columns), default=None)
    if term is None or not FEW_LEVELS <= len(term.columns) < len(values) // SMALL_LEVEL_ROWS:
        return None
    codes = values[:, term.columns] @ np.arange(1, count := len(term.columns) + 1)
    return LargestFactor(term.name, FixedEffect(codes.astype(np.int64), count))


def check_finite(values: Array, argument: str, name_of: Callable[[int], Any]) -> None:
    """Refuse infinity in a matrix of floats. NaN is a missing value."""
    if any_true(infinite := device_of(values).xp.isinf(values)):
        row, column = np.argwhere(to_host(infinite))[0].tolist()
        raise infinite_cell(argument, row, name_of(column))


def infinite_cell(argument: str, row: int, column: Any) -> ValueError:
    return ValueError(
        f"{argument} is infinite in row {row}, column {column!r}. Replace it with a number, or "
        "with NaN to leave it out."
    )


def too_few_rows(rows: int, terms: int) -> ValueError:
    present = f"present on {rows:,} row{'s' * (rows != 1)}"
    if terms == 0:
        return ValueError(f"y is {present}, but testing a slope takes 3.")
    return ValueError(
        f"y and the covariates are {present}, but testing a feature beside {terms:,} covariate "
        f"term{'s' * (terms != 1)} takes {terms + 3:,}. Use fewer covariates (text gives a term "
        "for each level), or drop those that are mostly missing."
    )
