"""Builds the columns of a formula's terms. formulaic picks the coding of each factor.

The columns are made block by block, as for a frame without a formula.
"""

import math
from collections.abc import Mapping
from copy import deepcopy
from functools import lru_cache, reduce
from itertools import chain, compress, product
from typing import Any

import numpy as np
import pandas as pd
from formulaic import Formula

from ..checks import some, warn
from ..design import Dummies, Layout, Term, side_by_side
from ..matrices import Matrix
from ..source import MISSING_CODE, Vector
from ..stores import ALL
from ..variables import DataTable
from .factors import Evaluator, Factor
from .parse import FormulaRecipe


def formula_design(
    recipe: FormulaRecipe,
    table: DataTable,
    names: Mapping[str, Any],
    used: np.ndarray | None = None,
    is_response: bool = False,
) -> tuple[Matrix, Layout]:
    """The columns of one side of a formula, without its intercept.

    `names` are the caller's. Only the rows that are `used` decide which levels get a column.
    """
    recipe = deepcopy(recipe) if recipe.levels else recipe  # new data must not teach it anything
    evaluate = Evaluator(recipe, table, names, used, is_response)
    order = {factor: at for at, factor in enumerate(dict.fromkeys(chain(*recipe.terms)))}
    factors = [evaluate(*factor) for factor in order]
    _refuse_quotients(recipe)
    outline = tuple(tuple(order[factor] for factor in term) for term in recipe.terms)
    codings = _codings(outline, tuple(factor.spans_intercept for factor in factors))

    products: list[tuple[Matrix, ...]] = []
    labels: list[str] = []
    terms = []
    for members, coding in zip(outline, codings, strict=True):
        start = len(labels)
        for coded in coding if members else ():
            columns = _columns([(factors[at], reduced) for at, reduced in coded], recipe, used)
            matrices, parts = zip(*columns, strict=True)
            if all(parts):
                products.append(matrices)
                labels += [":".join(one[::-1]) for one in product(*parts[::-1])]
        if len(labels) > start:
            own = [factors[at].name for at in members]
            terms.append(Term(":".join(own), range(start, len(labels)), frozenset(own)))
    layout = Layout(len(labels), tuple(labels), tuple(terms), recipe)
    return side_by_side(products, table.rows), layout


def _refuse_quotients(recipe: FormulaRecipe) -> None:
    for codes in recipe.nested:
        if all(recipe.levels.get(code, ()) is None for code in codes):
            raise ValueError(
                f"In a formula '/' nests one factor in another, but {some(codes)} hold numbers. "
                "To divide, write it inside I(...). If they are labels, put each inside C(...)."
            )


def _columns(
    coded: list[tuple[Factor, bool]], recipe: FormulaRecipe, used: np.ndarray | None
) -> list[tuple[Matrix, list[str]]]:
    """The matrices, with their names, whose products make the columns of an interaction.

    Each factor comes with whether its first level is left out. If some combinations of levels
    never occur, the factors are merged into one that has a column only for those that do.
    """
    merges = [len(one.labels) > 1 and one.categorical and one.contrasts is None for one, _ in coded]
    crossed = list(compress(coded, merges))
    if len(crossed) > 1:
        key, factors = tuple(one.name for one, _ in crossed), [one for one, _ in crossed]
        if key not in recipe.cells:
            recipe.cells[key] = _occurring(factors, used)
        if (cells := recipe.cells[key]) is not None:
            columns = [
                one.columns(less) for (one, less), yes in zip(coded, merges, strict=True) if not yes
            ]
            columns.insert(merges.index(True), _cell_dummies(crossed, cells, used))
            return columns
    return [factor.columns(reduced) for factor, reduced in coded]


def _cell_numbers(factors: list[Factor], rows: slice | np.ndarray = ALL) -> np.ndarray:
    """A number for each row's combination of levels, or MISSING_CODE. The first varies fastest."""
    codes, sizes = [one.values[rows] for one in factors], [len(one.labels) for one in factors]
    numbers = np.ravel_multi_index(codes, sizes, mode="clip", order="F")
    return np.where(reduce(np.minimum, codes) == MISSING_CODE, MISSING_CODE, numbers)


def _occurring(factors: list[Factor], used: np.ndarray | None) -> np.ndarray | None:
    """The numbers of the combinations that occur, or None if all do."""
    count = math.prod(len(one.labels) for one in factors)
    # The first rows usually show that all occur.
    for rows in (slice(20 * count), ALL) if used is None else (used,):
        cells = np.sort(pd.unique(_cell_numbers(factors, rows)))
        if len(cells := cells[cells != MISSING_CODE]) == count:
            return None
    return cells


def _cell_dummies(
    crossed: list[tuple[Factor, bool]], cells: np.ndarray, used: np.ndarray | None
) -> tuple[Matrix, list[str]]:
    """Dummies for the combinations `cells`, apart from those that serve as references."""
    factors, reduced = [one for one, _ in crossed], np.array([less for _, less in crossed])
    sizes = [len(one.labels) for one in factors]
    levels = np.array(np.unravel_index(cells, sizes, order="F"))
    references = np.zeros_like(levels)
    if reduced.sum() == 1:  # it is nested in the others, so each group's first level is its own
        groups = np.ravel_multi_index(tuple(levels * ~reduced[:, None]), sizes, order="F")
        _, firsts, group = np.unique(groups, return_index=True, return_inverse=True)
        references = levels[:, firsts[group]]
    kept = (levels != references)[reduced].all(axis=0)

    def name(factor: Factor, is_reduced: bool, level: int, reference: int) -> str:
        if is_reduced and reference:
            return f"{factor.name}[{factor.labels[level]} vs {factor.labels[reference]}]"
        return f"{factor.name}[{'T.' * is_reduced}{factor.labels[level]}]"

    pairs = zip(levels.T[kept], references.T[kept], strict=True)
    names = [":".join(map(name, factors, reduced.tolist(), *pair)) for pair in pairs]
    numbers = _cell_numbers(factors)
    places = pd.Index(cells).get_indexer(numbers)
    if used is None and (unseen := np.sum(places[numbers != MISSING_CODE] == MISSING_CODE)):
        warn(
            f"{unseen:,} predictions are NaN: the fit had no row with their combination of "
            f"{' and '.join(one.name for one in factors)}."
        )
    codes = np.append(np.cumsum(kept) * kept, MISSING_CODE)[places]
    return Dummies(codes, len(names) + 1, 1), names


@lru_cache(maxsize=256)
def _codings(outline: tuple[tuple[int, ...], ...], spanning: tuple[bool, ...]) -> list[Any]:
    """For each term, the products of (factor, whether a column is left out) that give full rank.

    That depends only on which factors are `spanning` the intercept, as dummies do.
    """
    codings = {members: [[(at, False) for at in members]] for members in outline}
    # Only terms with the same other factors can span each other.
    others = {members: frozenset(at for at in members if not spanning[at]) for members in outline}
    shared = {others[members] for members in outline if len(others[members]) < len(members)}
    if asked := [members for members in outline if others[members] in shared]:
        codings.update(zip(asked, _ask_formulaic(asked, spanning), strict=True))
    return [codings[members] for members in outline]


def _ask_formulaic(outline: list[tuple[int, ...]], spanning: tuple[bool, ...]) -> list[Any]:
    stand_ins = {f"f{at}": ["a", "b"] if spanning[at] else [0.0, 1.0] for at in chain(*outline)}
    terms = [":".join(f"f{at}" for at in members) or "1" for members in outline]
    spec = Formula(terms, _ordering="none").get_model_matrix(pd.DataFrame(stand_ins)).model_spec
    return [
        [
            [(int(one.factor.expr[1:]), one.reduced) for one in scoped.factors]
            for scoped in term.scoped_terms
        ]
        for term in spec.structure
    ]


def formula_response(
    recipe: FormulaRecipe, table: DataTable, names: Mapping[str, Any]
) -> tuple[Matrix, Layout]:
    """The left side of a formula: one response, or several joined by +."""
    matrix, layout = formula_design(recipe, table, names, is_response=True)
    for code, levels in recipe.levels.items():
        if levels is not None:
            raise TypeError(
                f"The response {code!r} must hold numbers or booleans, but it has the levels "
                f"{some(levels)}. For two classes write I({code} == {levels[-1]!r}) ~ ..."
            )
    return matrix, layout


def formula_effects(
    recipe: FormulaRecipe, table: DataTable, names: Mapping[str, Any]
) -> dict[str, list[Vector]]:
    """The fixed effects after the "|", each by its name, with the labels of each of its factors."""
    evaluator = Evaluator(recipe, table, names)
    return {
        ":".join(code for code, _ in effect): [evaluator.labels(*factor) for factor in effect]
        for effect in recipe.absorbed
    }
