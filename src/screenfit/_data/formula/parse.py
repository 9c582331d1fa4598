"""Parses a formula with formulaic, and refuses operators that were meant as arithmetic."""

import keyword
import re
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any

from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos import tokenize
from formulaic.parser.types import ASTNode

# A term is a product of factors. Each is its code, and how formulaic would evaluate that.
Terms = tuple[tuple[tuple[str, str], ...], ...]

_MARK = "\N{SECTION SIGN}\N{PILCROW SIGN}"


@dataclass(frozen=True)
class FormulaRecipe:
    """What a formula learnt from the data that it was fitted on."""

    text: str
    terms: Terms
    absorbed: Terms = ()  # the fixed effects after a "|"
    state: dict[str, Any] = field(default_factory=dict)  # knots, means and the like
    levels: dict[str, tuple[Any, ...] | None] = field(default_factory=dict)  # None for numbers
    columns: dict[str, bool | None] = field(default_factory=dict)  # whether each held numbers
    constants: dict[str, Any] = field(default_factory=dict)  # the caller's, as they were then
    others: set[str] = field(default_factory=set)  # the caller's functions and arrays

    @property
    def intercept(self) -> bool:
        return () in self.terms


def caller_names() -> Mapping[str, Any]:
    """The variables and functions that the caller of screenfit can see."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("screenfit."):
        frame = frame.f_back
    return ChainMap(frame.f_locals, frame.f_globals, frame.f_builtins)


def parse_formula(text: str, columns: list[Any]) -> tuple[FormulaRecipe, FormulaRecipe]:
    """The two sides of a formula. A dot in it stands for those of `columns` that are unused."""
    try:
        # Only a dot depends on the columns, so other formulas share their cache entry.
        left, right, absorbed = _parse(text, tuple(map(str, columns)) if "." in text else ())
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(
            f"The formula {text!r} cannot be parsed: {str(error).splitlines()[0]} Put names that "
            "are not plain words in backticks, and arithmetic inside I(...)."
        ) from error
    return FormulaRecipe(text, left), FormulaRecipe(text, right, absorbed)


def term_factors(text: str) -> list[frozenset[str]]:
    """The names of each term's factors, spelled as a fit spells them, for text such as "a:g"."""
    return [
        frozenset(code for code, _ in term)
        for term in parse_formula(f"y ~ {text}", [])[1].terms
        if term
    ]


@lru_cache(maxsize=256)
def _parse(text: str, columns: tuple[str, ...]) -> tuple[Terms, Terms, Terms]:
    sides = _split(re.sub(r"`([^`]*)`", lambda found: f"`{_marked(found[1])}`", text), "~")
    if len(sides) != 2 or not sides[0].strip() or len(parts := _split(sides[1], "|")) > 2:
        raise ValueError(
            f"The formula {text!r} must read 'response ~ terms' or 'response ~ terms | effects'."
        )
    absorbed = _effects(parts[1]) if len(parts) == 2 else ()
    taken = {code for effect in absorbed for code, _ in effect}
    unused = [_marked(name) for name in columns if name not in taken]
    model = f"{_responses(sides[0])} ~ {parts[0]}"
    formula: Any = Formula(model, _context={"__formulaic_variables_available__": unused})
    _refuse_idle_operators(parts[0])
    return _terms(formula.lhs), _terms(formula.rhs), absorbed


def _operators(text: str) -> Iterator[tuple[int, str]]:
    """The place and character of each operator outside of Python code and backticks."""
    for token in tokenize(text):
        if token.kind is token.Kind.OPERATOR:
            places = range(token.source_start or 0, (token.source_end or 0) + 1)
            yield from ((at, text[at]) for at in places if not text[at].isspace())


def _split(text: str, operator: str) -> list[str]:
    cuts = [-1, *(at for at, found in _operators(text) if found == operator), len(text)]
    return [text[start + 1 : stop] for start, stop in pairwise(cuts)]


def _responses(side: str) -> str:
    """On the left, "+" lists several responses, and other operators are arithmetic."""
    used, side = {found for _, found in _operators(side)}, side.strip()
    if used and used <= set("-*/"):
        return f"I({side})"
    if used - {"+"} or any(token.kind is token.Kind.VALUE for token in tokenize(side)):
        raise ValueError(
            f"The formula's left side, {side!r}, is not clear: there '+' lists several responses. "
            f"For arithmetic write I({side.replace('^', '**')})."
        )
    return side


def _effects(text: str) -> Terms:
    """The fixed effects. As in fixest, `firm^year` has an effect for each combination."""
    terms = _terms(Formula(":".join(_split(text, "^")), _ordering="none"))
    if not (effects := tuple(filter(None, terms))):
        raise ValueError("The formula names no fixed effect after its '|'. Leave the '|' out.")
    for code, _ in chain(*effects):
        if re.fullmatch(r"\w+\[+\w+\]+", code):
            raise ValueError(
                f"Slopes that vary by group, as in {code!r}, cannot be absorbed. Write them before "
                "the '|' as an interaction, such as C(firm):year."
            )
    return effects


def _refuse_idle_operators(terms: str) -> None:
    """An operator that adds or removes no term, as in x**2 or x - z, was meant as arithmetic."""
    context = {"__formulaic_variables_available__": ["", " "]}  # a dot stands for several terms
    nodes: list[Any] = [DefaultFormulaParser().parse(terms, target="ast", context=context)]
    context["__formulaic_variables_used_lhs__"] = []
    while nodes:
        if not isinstance(node := nodes.pop(), ASTNode):
            continue
        nodes += (operands := list(node.args))
        if (symbol := node.operator.symbol) == "+" or len(operands) != 2:
            continue
        before, other, after = (
            [str(term).replace(_MARK, "") for term in one.to_terms(context=context)]
            for one in (*operands, node)
        )
        # To remove the intercept twice is harmless, and so is to remove a column from a dot.
        if before and other and before == after and other != ["1"] and "" not in before:
            arithmetic = {"^": "**", ":": "*"}.get(symbol, symbol)
            raise ValueError(
                f"In a formula {symbol!r} acts on terms, so '{before[-1]} {symbol} {other[0]}' "
                f"changes nothing. For arithmetic write I({before[-1]} {arithmetic} {other[0]})."
            )


def _marked(name: str) -> str:
    """formulaic takes a column named 1 for the intercept, and one named `class` for Python's."""
    return name + _MARK if name in ("0", "1") or keyword.iskeyword(name) else name


def _terms(formula: Any) -> Terms:
    """The terms of one side that formulaic parsed. The intercept has no factors."""
    terms = (
        tuple((one.expr.replace(_MARK, ""), one.eval_method.value) for one in term.factors)
        for term in formula
    )
    return tuple(() if term == (("1", "literal"),) else term for term in terms)
