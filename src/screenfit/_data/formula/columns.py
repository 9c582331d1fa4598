"""Builds the columns of a formula's terms. formulaic picks the coding of each factor.

The columns are made block by block, as for a frame without a formula.
"""

from collections.abc import Mapping
from copy import deepcopy
from functools import lru_cache
from itertools import chain, product
from typing import Any

import numpy as np
import pandas as pd
from formulaic import Formula

from ..checks import some
from ..containers import Vector
from ..datatable import DataTable
from ..design import Layout, Term, side_by_side
from ..stacks import Matrix
from .factors import Evaluator
from .parse import FormulaRecipe


def formula_design(
    recipe: FormulaRecipe,
    table: DataTable,
    names: Mapping[str, Any],
    used: np.ndarray | None = None,
    is_response: bool = False,
) -> tuple[Matrix, Layout]:
    """The columns of one side of a formula, without its intercept."""
    recipe = deepcopy(recipe) if recipe.levels else recipe  # new data must not teach it anything
    evaluate = Evaluator(recipe, table, names, used, is_response)
    order = {factor: at for at, factor in enumerate(dict.fromkeys(chain(*recipe.terms)))}
    factors = [evaluate(*factor) for factor in order]
    outline = tuple(tuple(order[factor] for factor in term) for term in recipe.terms)
    codings = _codings(outline, tuple(factor.spans_intercept for factor in factors))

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
def _codings(outline: tuple[tuple[int, ...], ...], spanning: tuple[bool, ...]) -> list[Any]:
    """For each term, its pieces as (factor, whether a column is left out), for full rank.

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
            [(int(one.factor.expr[1:]), one.reduced) for one in piece.factors]
            for piece in term.scoped_terms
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
    evaluator = Evaluator(recipe, table, names, None, False)
    return {
        ":".join(code for code, _ in effect): [evaluator.labels(*factor) for factor in effect]
        for effect in recipe.absorbed
    }
