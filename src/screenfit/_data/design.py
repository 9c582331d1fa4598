"""A design matrix that is built block by block, so that dummies and products are never whole."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from .._backend import CPU, Array, Device, Sparse, namespace, pick, sparse_rows
from .checks import some
from .matrices import Matrix, Numbers, row_entries
from .source import MISSING_CODE, Part, Source, Vector
from .stores import ALL, Key

INTERCEPT = "Intercept"


@dataclass(frozen=True)
class Term:
    """Columns that are tested together, such as the dummies of a factor."""

    name: str
    columns: range  # positions among the design's columns, which leave out the intercept
    factors: frozenset[str]  # a term contains another if it has all the other's factors


@dataclass(frozen=True)
class Layout:
    """What a fit keeps of its design: no data, only how the columns are named and were made."""

    width: int
    labels: tuple[str, ...] | None = None  # None for an array, whose columns are x0, x1, ...
    grouped: tuple[Term, ...] | None = None  # None if each column is a term
    recipe: Any = None  # what repeats the design on new data

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"x{at}" for at in range(self.width)) if self.labels is None else self.labels

    @property
    def terms(self) -> tuple[Term, ...]:
        if self.grouped is not None:
            return self.grouped
        return tuple(plain_term(name, at, 1) for at, name in enumerate(self.names))

    def containing(self) -> dict[Term, list[int]]:
        """For each term that is part of interactions, the columns of those."""
        found: dict[Term, list[int]] = {}
        for product in (one for one in self.grouped or () if len(one.factors) > 1):
            for term in (one for one in self.terms if one.factors < product.factors):
                found.setdefault(term, []).extend(product.columns)
        return found


def plain_term(name: str, start: int, width: int) -> Term:
    return Term(name, range(start, start + width), frozenset([f"{start}"]))


@dataclass(frozen=True)
class Dummies:
    """The columns that stand for a factor: its indicators from level `first` on, times `coding`."""

    codes: np.ndarray  # each row's level, or MISSING_CODE
    levels: int
    first: int = 0
    coding: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        width = self.levels - self.first if self.coding is None else self.coding.shape[1]
        return len(self.codes), width

    def read(self, fits: Key, rows: Key, columns: Key, device: Device) -> Array:
        xp, on_host = device.xp, np.atleast_2d(self.codes[rows])
        codes = device.put(on_host)
        if self.coding is None:
            levels = device.arange(self.first, self.levels, dtype=codes.dtype)
            block = xp.astype(codes == levels[:, None, None], xp.float64)
        else:
            block = pick(device.put(self.coding.T), ALL, on_host)
        if on_host.min() == MISSING_CODE:
            block = xp.where(codes == MISSING_CODE, xp.nan, block)
        return xp.permute_dims(block, (1, 2, 0))

    @cached_property
    def _by_level(self) -> Sparse:
        return sparse_rows.level_rows(self.levels, self.first, self.coding)

    @property
    def entries(self) -> float:
        return 1.0 if self.coding is None else self._by_level.nnz / self.levels

    def read_sparse(self, rows: Key) -> Sparse:
        return self._by_level[self.codes[rows]]  # MISSING_CODE takes the last row


@dataclass(frozen=True)
class Design:
    """Products side by side. Each has a column for every choice of one from each of its factors."""

    products: tuple[tuple[Matrix, ...], ...]
    rows: int

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self.rows, sum(
            math.prod(one.shape[1] for one in factors) for factors in self.products
        )

    @cached_property
    def entries(self) -> float:
        def count(one: Matrix, alone: bool) -> float:
            return row_entries(one) if alone or isinstance(one, Dummies) else one.shape[1]

        return sum(
            math.prod(count(one, len(factors) == 1) for one in factors) for factors in self.products
        )

    def read_sparse(self, rows: Key) -> Sparse:
        def read(one: Any, alone: bool) -> Sparse:
            if alone or isinstance(one, Dummies):
                return one.read_sparse(rows)
            return sparse_rows.every_cell(one.read(ALL, rows, ALL, CPU).reshape(-1, one.shape[1]))

        products = [
            reduce(sparse_rows.row_products, (read(one, len(factors) == 1) for one in factors))
            for factors in self.products
        ]
        return sparse_rows.joined(products, axis=1)

    def read(self, fits: Key, rows: Key, columns: Key, device: Device) -> Array:
        xp = device.xp
        size = (1, len(range(self.rows)[rows])) if isinstance(rows, slice) else rows.shape
        # Columns come first while the block is built, so that each is contiguous.
        block, start = xp.empty((self.shape[1], *size), dtype=xp.float64, device=device.handle), 0
        for factors in self.products:
            found = reduce(
                _multiplied, (_by_column(one.read(fits, rows, ALL, device)) for one in factors)
            )
            block[start : start + found.shape[0], ...] = found
            start += found.shape[0]
        return xp.permute_dims(pick(block, columns), (1, 2, 0))


def _by_column(block: Array) -> Array:
    return namespace(block).permute_dims(block, (2, 0, 1))


def _multiplied(left: Array, right: Array) -> Array:
    shape = (right.shape[0] * left.shape[0], *left.shape[1:])
    return namespace(left).reshape(right[:, None, ...] * left, shape)


def side_by_side(products: Sequence[tuple[Matrix, ...]], rows: int) -> Matrix:
    alone = len(products) == 1 and len(products[0]) == 1 and isinstance(products[0][0], Numbers)
    return products[0][0] if alone else Design(tuple(products), rows)


def as_numbers(part: Part, columns: slice = ALL) -> Numbers:
    """Some columns of a part that is not text. Dates and durations count in days."""
    if part.is_sparse:
        part = replace(part, data=part.data.tocsr())  # it is read by rows
    if columns != ALL and columns != slice(0, part.width):
        part = part.take(columns)
    return Numbers(part.in_days())


def code_levels(
    vector: Vector,
    name: str,
    levels: Sequence[Any] | None,
    used: np.ndarray | None,
) -> tuple[np.ndarray, tuple[Any, ...]]:
    """Each row's position in `levels`, which by default are those that the `used` rows have."""
    part = vector.part
    codes, labels = vector.groups() if part.labels is None else (part.data[:, 0], part.labels[0])
    occurs = np.zeros(len(labels) + 1, bool)  # the last entry takes MISSING_CODE
    occurs[codes if used is None else codes[used]] = True
    found = np.flatnonzero(occurs[:-1])
    seen = labels[found].tolist()
    position = {level: at for at, level in enumerate(seen if levels is None else levels)}
    if not position:
        raise ValueError(f"{name!r} is missing in every row, so no row can be used. Drop it.")
    if unseen := [label for label in seen if label not in position]:
        raise ValueError(
            f"{name!r} holds {some(unseen)}, which the model has no coefficient for: its levels "
            f"are {some(list(position))}. Drop those rows, or fit on data that have these levels."
        )
    recode = np.full(len(labels) + 1, MISSING_CODE, np.min_scalar_type(-len(position) - 1))
    recode[found] = [position[label] for label in seen]
    return recode[codes], tuple(position)


@dataclass(frozen=True)
class MatrixRecipe:
    """The recipe of a design made without a formula."""

    width: int
    names: tuple[Any, ...] | None
    levels: dict[int, tuple[Any, ...]]  # of the columns that hold text
    intercept: bool
    notations: Mapping[int, str] = field(default_factory=dict)  # see `parse_terms`


def matrix_design(
    features: Source,
    intercept: bool,
    known: MatrixRecipe | None = None,
    used: np.ndarray | None = None,
) -> tuple[Matrix, Layout]:
    """Numbers as they are, and text as dummies. `known` repeats an earlier design."""
    rows, width = features.shape
    given = None if features.names is None else tuple(features.names.tolist())
    recipe = MatrixRecipe(width, given, {}, intercept, features.notations)
    plain = Layout(width, None if given is None else tuple(map(str, given)), None, recipe)
    first_part, *other_parts = features.parts
    if not other_parts and first_part.labels is None and not (known and known.levels):
        return as_numbers(first_part), plain

    names, found = plain.names, recipe.levels
    products: list[tuple[Matrix, ...]] = []
    columns: list[str] = []
    terms: list[Term] = []
    for start, part, adjacent in sorted(_adjacent_columns(features, known), key=lambda one: one[0]):
        stop = start + adjacent.stop - adjacent.start
        levels = None if known is None else known.levels.get(start)
        if known is not None and levels is None and part.labels is not None:
            raise TypeError(
                f"Column {names[start]!r} held numbers in the fit, but not in the new data. "
                "Convert it to match."
            )
        if part.labels is None and levels is None:
            products.append((as_numbers(part, adjacent),))
            terms += [
                plain_term(names[at], len(columns) + at - start, 1) for at in range(start, stop)
            ]
            columns += names[start:stop]
            continue
        codes, levels = code_levels(Vector(part.take(adjacent)), name := names[start], levels, used)
        # Without an intercept the first factor takes its place. A lone level stays, to be aliased.
        first = int((intercept or bool(found)) and len(levels) > 1)
        found[start] = levels
        products.append((Dummies(codes, len(levels), first),))
        terms.append(plain_term(name, len(columns), len(levels) - first))
        columns += [f"{name}[{'T.' * first}{level}]" for level in levels[first:]]
    return side_by_side(products, rows), Layout(len(columns), tuple(columns), tuple(terms), recipe)


def _adjacent_columns(
    features: Source, known: MatrixRecipe | None
) -> Iterator[tuple[int, Part, slice]]:
    """The columns of each part that are also adjacent in the input. A factor comes by itself."""
    for part in features.parts:
        at = part.positions()
        alone = np.isin(at, list(known.levels) if known else []) | (part.labels is not None)
        breaks = np.flatnonzero((np.diff(at) > 1) | alone[1:] | alone[:-1]) + 1
        for start, stop in zip([0, *breaks], [*breaks, len(at)], strict=True):
            yield int(at[start]), part, slice(int(start), int(stop))
