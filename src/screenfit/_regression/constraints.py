"""Reads the arguments of `f_test`."""

from typing import Any

import numpy as np

from .._backend.devices import to_host
from .._input.checks import some
from .._input.design import INTERCEPT
from .problem import Model


def find_terms(model: Model, terms: Any) -> list[int]:
    """Positions among the 1 + p coefficients, for names or positions in the fit's `names`."""
    names, first = model.names, int(not model.intercept)
    by_name: dict[Any, list[int]] = {INTERCEPT: [0]} if model.intercept else {}
    for term in model.layout.terms:
        columns = [1 + at for at in term.columns]
        by_name.setdefault(term.name, []).extend(columns)
        # A factor written as C(g) or C(g, ...) also answers to g.
        if len(term.factors) == 1 and term.name.startswith("C("):
            by_name.setdefault(term.name[2:-1].partition(",")[0].strip("` "), columns)
    for at, name in enumerate(names):
        by_name.setdefault(name, [first + at])
    given = to_host(terms) if hasattr(terms, "dtype") else np.array(terms, dtype=object)
    wanted = np.atleast_1d(given).tolist()
    if len(wanted) == len(names) and all(isinstance(one, bool | np.bool_) for one in wanted):
        wanted = np.flatnonzero(wanted).tolist()
    found, unknown = [], []
    for one in wanted:
        if isinstance(one, str) and one in by_name:
            found += by_name[one]
        elif _is_position(one, len(names)):
            found.append(first + int(one) % len(names))
        else:
            unknown.append(one)
    if unknown or not found:
        raise ValueError(
            f"terms lists {some(unknown) or 'nothing'}, but must list names or positions among the "
            f"fit's terms: {some(list(by_name), 12)}. For other constraints pass R= and q=."
        )
    return sorted(set(found))


def _is_position(value: Any, count: int) -> bool:
    whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    return whole and -count <= value < count


def read_constraints(model: Model, R: Any, q: Any) -> tuple[np.ndarray, np.ndarray]:
    count = len(model.names)
    if isinstance(R, str):
        raise TypeError(
            f"R must be a matrix with a column for each of {some(model.names)}; got text."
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
