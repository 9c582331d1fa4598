"""Parses a formula with formulaic, and refuses operators that were meant as arithmetic."""

import keyword
import re
import sys
from collections import ChainMap
from collections.abc import Container, Iterator, Mapping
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

# These marks end a name in backticks while formulaic parses it. After the second, the backticks
# are ours, and are taken off again.
_MARK = "\N{SECTION SIGN}\N{PILCROW SIGN}"
_UNQUOTE = "\N{PILCROW SIGN}\N{SECTION SIGN}"
_AVAILABLE = "__formulaic_variables_available__"  # the columns that a dot may stand for

STRING = r"""["](?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_DOTTED = re.compile(rf"{STRING}|`[^`]*`|(?<![\w.])([^\W\d]\w*(?:\.\w+\b(?!\())+)")


@dataclass(frozen=True)
class FormulaRecipe:
    """One side of a formula, and what it learnt from the data that it was fitted on."""

    text: str
    terms: Terms
    absorbed: Terms = ()  # the fixed effects after a "|"
    nested: tuple[tuple[str, ...], ...] = ()  # for each "/", the factors on both sides of it
    state: dict[str, Any] = field(default_factory=dict)  # knots, means and the like
    levels: dict[str, tuple[Any, ...] | None] = field(default_factory=dict)  # None for numbers
    cells: dict[tuple[str, ...], Any] = field(default_factory=dict)  # combinations that occurred
    columns: dict[str, Any] = field(default_factory=dict)  # with their notations, once read
    constants: dict[str, Any] = field(default_factory=dict)  # the caller's, as they were then
    others: set[str] = field(default_factory=set)  # the caller's functions and arrays
    replaced: dict[tuple[str, bool], bool] = field(default_factory=dict)  # see `Evaluator.look_up`
    # For each factor whose value in a row depends on other rows, a digest of the columns it read.
    digests: dict[str, bytes] = field(default_factory=dict)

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
        left, *right = _parse(text, tuple(map(str, columns)) if "." in text else ())
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(
            f"The formula {text!r} cannot be parsed: {str(error).splitlines()[0]} Put names that "
            "are not plain words in backticks, and arithmetic inside I(...)."
        ) from error
    return FormulaRecipe(text, left), FormulaRecipe(text, *right)


def term_factors(text: str) -> list[frozenset[str]]:
    """The names of each term's factors, spelled as a fit spells them, for text such as "a:g"."""
    return [
        frozenset(code for code, _ in term)
        for term in parse_formula(f"y ~ {text}", [])[1].terms
        if term
    ]


def quote_dotted(code: str, columns: Container[str], mark: str = "") -> str:
    """Put backticks around columns such as Petal.Length, which Python would take for attributes."""

    def quote(found: re.Match[str]) -> str:
        name = found[1] or ""
        while "." in name and name not in columns:
            name = name.rpartition(".")[0]
        return f"`{name}{mark}`{found[0][len(name) :]}" if "." in name else found[0]

    return _DOTTED.sub(quote, code)


@lru_cache(maxsize=256)
def _parse(text: str, columns: tuple[str, ...]) -> tuple[Any, ...]:
    """The terms on the left, and then the parsed fields of the recipe for the right."""
    marked = re.sub(r"`([^`]*)`", lambda found: f"`{_marked(found[1])}`", text)
    sides = _split(marked, "~")
    if len(sides) != 2 or not sides[0].strip() or len(parts := _split(sides[1], "|")) > 2:
        raise ValueError(
            f"The formula {text!r} must read 'response ~ terms' or 'response ~ terms | effects'."
        )
    left, right, *rest = (_quote_in_code(one, columns) for one in (_responses(sides[0]), *parts))
    absorbed = _effects(rest[0]) if rest else ()
    taken = {code for effect in absorbed for code, _ in effect}
    taken.update(re.findall(f"`([^`]*){_UNQUOTE}`", left))
    unused = [_marked(name) for name in columns if name not in taken]
    formula: Any = Formula(f"{left} ~ {right}", _context={_AVAILABLE: unused})
    return _terms(formula.lhs), _terms(formula.rhs), absorbed, _check_operators(right)


def _quote_in_code(side: str, columns: tuple[str, ...]) -> str:
    for token in reversed([*tokenize(side)]):
        if token.kind is token.Kind.PYTHON:
            start, stop = token.source_start or 0, (token.source_end or 0) + 1
            side = side[:start] + quote_dotted(side[start:stop], columns, _UNQUOTE) + side[stop:]
    return side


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


def _check_operators(terms: str) -> tuple[tuple[str, ...], ...]:
    """Refuse an operator that changes no term, as in x**2. Give the factors of each "/"."""
    context = {_AVAILABLE: ["", " "]}  # a dot stands for several terms
    nodes: list[Any] = [DefaultFormulaParser().parse(terms, target="ast", context=context)]
    context["__formulaic_variables_used_lhs__"], nested = [], []
    while nodes:
        if not isinstance(node := nodes.pop(), ASTNode):
            continue
        nodes += (operands := list(node.args))
        if (symbol := node.operator.symbol) == "+" or len(operands) != 2:
            continue
        before, other, after = (
            [[code for code, _ in term] for term in _terms(one.to_terms(context=context))]
            for one in (*operands, node)
        )
        if symbol == "/":
            nested.append(tuple(chain(*before, *other)))
        # To remove the intercept twice is harmless, and so is to remove a column from a dot.
        if before and any(other) and before == after and [""] not in before:
            first, second = ":".join(before[-1]) or "1", ":".join(other[0])
            arithmetic = {"^": "**", ":": "*"}.get(symbol, symbol)
            raise ValueError(
                f"In a formula {symbol!r} acts on terms, so '{first} {symbol} {second}' changes "
                f"nothing. For arithmetic write I({first} {arithmetic} {second})."
            )
    return tuple(nested)


def _marked(name: str) -> str:
    """formulaic takes a column named 1 for the intercept, and one named `class` for Python's."""
    return name + _MARK if name in ("0", "1") or keyword.iskeyword(name) else name


def _unmarked(code: str) -> str:
    return re.sub(f"`([^`]*){_UNQUOTE}`", r"\1", code).replace(_MARK, "")


def _terms(formula: Any) -> Terms:
    """The terms of one side that formulaic parsed. The intercept has no factors."""
    terms = (
        tuple((_unmarked(one.expr), one.eval_method.value) for one in term.factors)
        for term in formula
    )
    return tuple(() if term == (("1", "literal"),) else term for term in terms)
