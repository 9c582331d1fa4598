"""Reads the terms and the constraints that a user names, as a formula may have spelled them."""

import re
from contextlib import suppress
from decimal import Decimal
from itertools import pairwise
from typing import Any

import numpy as np

from .._backend import to_host
from .._data import some
from .._linear import Model


def _squeezed(text: str) -> str:
    """A name without the spaces and the choice of quotes that do not change its meaning."""
    return re.sub(r"[\s`]", "", text).replace('"', "'")


def _positions_by_name(model: Model) -> dict[str, list[int]]:
    """The positions in the fit's `names` for each term, and for each single column."""
    found: dict[str, list[int]] = {}
    for term in model.layout.terms:
        found.setdefault(term.name, []).extend(model.intercept + at for at in term.columns)
    for at, name in enumerate(model.names):
        found.setdefault(name, [at])
    for term in model.layout.terms:
        # A factor written as C(g) or C(g, ...) also answers to g.
        if len(term.factors) == 1 and term.name.startswith("C("):
            found.setdefault(term.name[2:-1].partition(",")[0].strip("` "), found[term.name])
    return found


def _look_up(model: Model, by_name: dict[str, list[int]], text: str) -> list[int]:
    """The positions for a name, or for other spellings of it, such as b:a for a:b."""
    if text in by_name:
        return by_name[text]
    alike = [name for name in by_name if _squeezed(name) == _squeezed(text)]
    if len(alike) == 1:
        return by_name[alike[0]]
    if hasattr(model.layout.recipe, "text"):
        from .._data.formula import term_factors

        terms = {term.factors: term.name for term in model.layout.terms}
        with suppress(KeyError, ValueError):
            (factors,) = term_factors(text)  # "a + b" could mean their sum, or both
            return by_name[terms[factors]]
    return []


def find_terms(model: Model, terms: Any) -> np.ndarray:
    """Positions in the fit's `names`, for names, positions or a mask. Each comes once, in order."""
    count, by_name = len(model.names), _positions_by_name(model)
    given = to_host(terms) if hasattr(terms, "dtype") else np.array(terms, dtype=object)
    listed = np.atleast_1d(given).tolist()
    if len(listed) == count and all(isinstance(one, bool | np.bool_) for one in listed):
        listed = np.flatnonzero(listed).tolist()
    found, unknown = [], []
    for one in listed:
        is_whole = isinstance(one, int | np.integer) and not isinstance(one, bool)
        if is_whole and -count <= one < count:
            found.append(int(one) % count)
        elif isinstance(one, str) and (positions := _look_up(model, by_name, one)):
            found += positions
        else:
            unknown.append(one)
    if unknown or not found:
        absorbed = f" {some(list(model.effects))} were absorbed, and are not terms."
        raise ValueError(
            f"terms lists {some(unknown) or 'nothing'}, but must list names or positions among the "
            f"fit's terms: {some(list(by_name), 12)}.{absorbed * bool(model.effects)} f_test also "
            "takes equations, such as 'a - b = 0'."
        )
    return np.array(list(dict.fromkeys(found)))


def read_equations(model: Model, terms: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """The constraints that text such as "a = b, 2 * c = 1" states. None if `terms` has no such."""
    texts = [terms] if isinstance(terms, str) else terms
    if not (isinstance(texts, list | tuple) and all(isinstance(one, str) for one in texts)):
        return None
    by_name = _positions_by_name(model)
    if not any("=" in one and not _look_up(model, by_name, one) for one in texts):
        return None
    from formulaic.errors import FormulaicError
    from formulaic.utils.constraints import LinearConstraints

    # Names can hold any characters, so each is swapped for a plain word before parsing.
    text, words = ",".join(texts), [f"term_{at}_" for at in range(len(model.names))]
    squeezed = _squeezed(text)
    present = (name for name, at in by_name.items() if len(at) == 1 and _squeezed(name) in squeezed)
    for name in sorted(present, key=len, reverse=True):
        pattern = r"[\s`]*".join(map(re.escape, _squeezed(name))).replace("'", "['\"]")
        bare = "" if re.fullmatch(r"[\d.]*", name) else rf"|(?<![\w.]){pattern}(?![\w.(\[:])"
        text = re.sub(f"`{re.escape(name)}`{bare}", words[by_name[name][0]], text)
    text = re.sub(r"(?<![\w.])\d+\.?\d*[eE][-+]?\d+", lambda found: f"{Decimal(found[0]):f}", text)
    equations = (re.split("==?", one if "=" in one else f"{one} = 0") for one in text.split(","))
    zeros = [f"({left}) - ({right})" for sides in equations for left, right in pairwise(sides)]
    try:
        found = LinearConstraints.from_spec(zeros, words)
    except (FormulaicError, KeyError, RuntimeError, ValueError, ArithmeticError):
        found = None
    if found is None or not found.constraint_matrix.any():
        raise ValueError(
            f"{some(texts)} must be linear equations in single coefficients, such as 'a = b' or "
            f"'a + 2 * b = 1'. The fit has {some(model.names, 12)}."
        )
    return read_constraints(model, found.constraint_matrix, found.constraint_values)


def read_constraints(model: Model, R: Any, q: Any) -> tuple[np.ndarray, np.ndarray]:
    """R and q of the constraints R b = q, checked, and with a column for the intercept."""
    count = len(model.names)
    if isinstance(R, str):
        raise TypeError(
            f"R must be a matrix with a column for each of {some(model.names)}; got text. "
            "Pass an equation as the first argument."
        )
    matrix = np.atleast_2d(to_host(R).astype(np.float64))
    if (
        matrix.ndim != 2
        or matrix.shape[1] != count
        or not matrix.any()
        or not np.isfinite(matrix).all()
    ):
        raise ValueError(
            f"R needs a row for each constraint and a column for each of the {count} terms "
            f"({some(model.names)}), with finite numbers that are not all 0; got shape "
            f"{matrix.shape}."
        )
    target = to_host(0.0 if q is None else q).astype(np.float64).reshape(-1)
    if len(target) not in (1, len(matrix)) or not np.isfinite(target).all():
        raise ValueError(
            f"q needs a finite number for each of R's {len(matrix)} rows; got {some(target)}."
        )
    target = np.broadcast_to(target, len(matrix)).copy()
    # Only a row that follows from the others can contradict them, and units must not decide that.
    scaled = matrix / np.maximum(np.abs(matrix).max(axis=0), 1e-300)
    unmet = scaled @ np.linalg.lstsq(scaled, target)[0] - target
    if np.abs(unmet).max() > 1e-8 * np.abs(target).max():
        raise ValueError("The constraints R b = q contradict each other. Drop the repeated rows.")
    return np.pad(matrix, ((0, 0), (int(not model.intercept), 0))), target
