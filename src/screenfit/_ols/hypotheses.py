"""The F tests of a fit, and the terms and constraints by which a user states them."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise
from typing import Any

import numpy as np

from .._backend import Array, pick, to_host
from .._data import ALL, some
from .._linear import Estimates, Model, WaldTest, wald
from .._report import SHOWN_ROWS, Table, format_pvalues
from .summary import LongResult, long_table

COLUMNS = ("sum_sq", "statistic", "df_num", "df_denom", "pvalue", "log_pvalue")


@dataclass(frozen=True, eq=False, repr=False)
class FTest(LongResult):
    """F tests: one for each fit and response, and in `anova` for each of `names` too.

    `statistic`, `df_num`, `df_denom`, `pvalue` and `log_pvalue` have one shape. `sum_sq` is what
    the constraints add to the residual sum of squares. A test that cannot be made is NaN.
    """

    statistic: Array
    df_num: Array
    df_denom: Array
    pvalue: Array
    log_pvalue: Array
    sum_sq: Array
    names: tuple[str, ...] | None

    def _columns(self, most: int | None) -> dict[str, Any]:
        arrays = {name: getattr(self, name) for name in COLUMNS}
        return long_table(self._model, self.names, arrays, most)

    def _table(self) -> Table:
        columns = self._columns(max(SHOWN_ROWS, len(self.names or ())))
        columns["pvalue"] = format_pvalues(columns.pop("log_pvalue"))
        return self._shown(columns, self.statistic)


def collect_tests(
    estimates: Estimates, tests: WaldTest, title: str, names: tuple[str, ...] | None = None
) -> FTest:
    """The result for tests shaped (fits, responses, names), with a last axis of 1 without names."""
    xp = estimates.home.xp
    tests = WaldTest(*xp.broadcast_arrays(*tests))
    dfs = (xp.astype(xp.where(df > 0, df, 0.0), xp.int64) for df in (tests.df_num, tests.df_denom))
    shaped = (
        estimates.public(one[:, :, 0]) if names is None else estimates.public(one, lead=1)
        for one in (tests.sum_sq, tests.statistic, *dfs, *tests.tails())
    )
    return FTest(
        **dict(zip(COLUMNS, shaped, strict=True)), names=names, _title=title, _model=estimates.model
    )


def classical_test(estimates: Estimates, sum_sq: Array, df_num: Array) -> WaldTest:
    """The F test of a sum of squares (fits, responses) that `df_num` columns explain."""
    xp, df = estimates.home.xp, estimates.by_response(estimates.design.df_test)
    statistic = xp.where(df_num > 0, sum_sq / df_num / estimates.response.noise, xp.nan)
    return WaldTest(*(one[:, :, None] for one in (statistic, df_num, df, sum_sq, statistic)))


def overall_test(estimates: Estimates) -> FTest:
    """Whether every coefficient but the intercept is 0."""
    width, xp = estimates.model.layout.width, estimates.home.xp
    if estimates.covariance.is_robust and width:
        test = wald(estimates, np.arange(1, width + 1)[None, :])
    else:
        kept = xp.astype(estimates.by_response(estimates.design.kept), xp.float64)
        test = classical_test(estimates, estimates.response.ess, xp.sum(kept[:, :, 1:], axis=2))
    return collect_tests(estimates, test, "Overall F test")


def type_two_tests(estimates: Estimates) -> FTest:
    """Each term after all the others, except those that contain it."""
    xp, terms = estimates.home.xp, estimates.model.layout.terms
    if not terms:
        raise ValueError("anova needs a model with a term besides the intercept.")
    containing = estimates.model.layout.containing()
    alike = defaultdict(list)  # tests of the same size are made together
    for at, term in enumerate(terms):
        above = containing.get(term, [])
        alike[len(term.columns), len(above)].append((at, term.columns, above))
    places, found = [], []
    for tests in alike.values():
        order, columns, given = map(np.array, zip(*tests, strict=True))
        found.append(wald(estimates, 1 + columns, 1 + given if given.size else None))
        places += order.tolist()
    joined = (xp.concat(one, axis=2) for one in zip(*found, strict=True))
    in_order = WaldTest(*(pick(one, ALL, ALL, np.argsort(places)) for one in joined))
    title = f"Analysis of variance (type II), {estimates.covariance.name} covariance"
    return collect_tests(estimates, in_order, title, tuple(term.name for term in terms))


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
    if matrix.shape[1:] != (count,) or not (matrix.any() and np.isfinite(matrix).all()):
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
