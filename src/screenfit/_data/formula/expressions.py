"""Runs the Python code of a formula's factor, with formulaic's transforms.

formulaic's own evaluator keeps what a transform learns under the call's text. So it loses that for
a call that occurs twice, and mixes it up for names that differ only in their punctuation.
"""

import ast
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from types import CodeType
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from ..source import Vector
from ..variables import read_vector
from .parse import STRING

# These make a value of a missing one, as comparisons do. The others say what to do with it.
_FILLING = {
    *("isin", "between", "eq", "ne", "lt", "le", "gt", "ge", "contains", "startswith", "endswith"),
    *("digitize", "hashed", "bs"),
}
_TESTS_FOR_MISSING = {"isna", "isnull", "isnan", "notna", "notnull"}
_SPOILT_BY_NAN = [TRANSFORMS[name] for name in ("center", "scale", "standardize", "cr", "cc")]
_SCOPES = ast.Lambda, ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp
_SUMMARIES = float, np.floating, pd.Timestamp, pd.Timedelta
_MATCHING = {"isin", "map", "replace", "eq", "ne"}
_QUOTED = re.compile(rf"({STRING})|`([^`]*)`")


@dataclass(frozen=True)
class Categorical:
    """What `C` gives. `values` may be the name of a column, which is then read as it is."""

    values: Any
    contrasts: Any = None
    levels: Any = field(default=None, kw_only=True)


@cache
def functions() -> Mapping[str, Any]:
    """What any formula can call."""
    return {
        **TRANSFORMS,
        **{name: getattr(np, name) for name in ("sqrt", "log1p", "sin", "cos")},
        "exp10": lambda values: np.power(10.0, values),  # formulaic's is values ** 10
        "C": Categorical,
    }


class _Rewriter(ast.NodeTransformer):
    """Sends names, calls and the operands of comparisons through the methods of `Evaluation`."""

    def __init__(self, tree: ast.AST) -> None:
        nodes = list(ast.walk(tree))
        self.calls = 0
        scopes = (one for one in nodes if isinstance(one, _SCOPES))
        self.repeated = {node for scope in scopes for node in ast.walk(scope)}
        self.watches = not any(_called(node) in _TESTS_FOR_MISSING for node in nodes)
        self.as_text = {one for node in nodes for one in _used_as_text(node)}
        self.own = {node.arg for node in nodes if isinstance(node, ast.arg)}
        self.own |= {
            one.id for one in nodes if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)
        }

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return node if node.id in self.own else self._look_up(node, ast.Constant(node.id))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        node.left, *node.comparators = map(self._watched, (node.left, *node.comparators))
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name, first = _called(node), node.args[0] if node.args else None
        # A column named like a function, such as C, must not hide it where it is called.
        standard = isinstance(node.func, ast.Name) and name in functions()
        self.generic_visit(node)
        if standard and name == "Q":
            return self._look_up(node, *node.args)
        if standard and name == "C" and (column := _name_in(first)) is not None:
            node.args[0] = _method("column_or_value", ast.Constant(column))
        if name in _FILLING:
            owner = node.func
            while isinstance(owner, ast.Attribute) and isinstance(owner.value, ast.Attribute):
                owner = owner.value  # past .str
            if isinstance(owner, ast.Attribute):
                owner.value = self._watched(owner.value)
            node.args[:1] = map(self._watched, node.args[:1])
        function = _method("function", ast.Constant(name)) if standard else node.func
        self.calls += 1
        node.func = _method("remembering", function, ast.Constant(self.calls))
        return node if node in self.repeated else _method("summary", node, ast.Constant(self.calls))

    def _look_up(self, node: ast.expr, *name: ast.expr) -> ast.expr:
        return _method("look_up", *name, ast.Constant(node in self.as_text))

    def _watched(self, node: ast.expr) -> ast.expr:
        return _method("watch", node) if self.watches else node


def _used_as_text(node: ast.AST) -> list[ast.expr]:
    """Operands that are treated as strings, as in dose == "0.5", whatever their text spells."""
    if isinstance(node, ast.Attribute) and node.attr == "str":
        return [node.value]
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq | ast.NotEq):
        sides = [node.left, *node.comparators]
        return sides if any(isinstance(getattr(one, "value", 0), str) for one in sides) else []
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        inner = (getattr(one, "value", 0) for argument in node.args for one in ast.walk(argument))
        if node.func.attr in _MATCHING and any(isinstance(value, str) for value in inner):
            return [node.func.value]
    return []


def _called(node: ast.AST) -> str | None:
    function = getattr(node, "func", None)
    return getattr(function, "id", None) or getattr(function, "attr", None)


def _name_in(node: Any) -> str | None:
    """For a plain name, or Q("name"), before or after it is rewritten."""
    if _called(node) in ("Q", "look_up") and node.args:
        return getattr(node.args[0], "value", None)
    return getattr(node, "id", None)


def _method(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(
        ast.Attribute(ast.Name("__evaluation__", ast.Load()), name, ast.Load()), [*arguments], []
    )


@lru_cache(maxsize=1024)
def _compiled(code: str) -> CodeType:
    tree = ast.parse(_QUOTED.sub(lambda found: found[1] or f"Q({found[2]!r})", code), mode="eval")
    return compile(ast.fix_missing_locations(_Rewriter(tree).visit(tree)), "<formula>", "eval")


@dataclass
class Evaluation:
    """One run of a factor's code. The rewritten code calls the methods below `run`."""

    look_up: Callable[[str, bool], Any]  # a name, and whether its text must stay as it is written
    function: Callable[[str], Any]  # a name that is called, and is one of `functions()`
    is_column: Callable[[str], bool]
    state: dict[Any, Any]
    missing: np.ndarray  # the rows whose value comes from comparing what is missing
    turns: Counter[int] = field(default_factory=Counter)

    def run(self, code: str) -> Any:
        with np.errstate(all="ignore"):
            return eval(_compiled(code), {"__evaluation__": self})

    def column_or_value(self, name: str) -> Any:
        return name if self.is_column(name) else self.look_up(name, False)

    def watch(self, values: Any) -> Any:
        if isinstance(values, pd.Series | np.ndarray) and values.shape == self.missing.shape:
            self.missing |= np.asarray(pd.isna(values))
        return values

    def summary(self, value: Any, call: int) -> Any:
        """A number such as a.mean() stays what it was in the fit."""
        return self.state.setdefault(call, value) if isinstance(value, _SUMMARIES) else value

    def remembering(self, function: Any, call: int) -> Any:
        """A transform that learns from the data is given its own state, and dates in days."""
        if not getattr(function, "__is_stateful_transform__", False):
            return function

        def apply(values: Any, *arguments: Any, **options: Any) -> Any:
            self.turns[call] += 1
            state = self.state.setdefault((call, self.turns[call]), {})
            if getattr(getattr(values, "dtype", None), "kind", "") in ("M", "m"):
                values = Vector(read_vector(values, "A date").part.in_days()).floats()
            if function in _SPOILT_BY_NAN:
                values = np.asarray(values, np.float64)
                missing = np.isnan(values.reshape(len(values), -1)).any(axis=1)
                if missing.any() and not state:
                    function(values[~missing], *arguments, _state=state, **options)
            return function(values, *arguments, _state=state, **options)

        return apply
