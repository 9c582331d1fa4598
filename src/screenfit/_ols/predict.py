"""Predictions for new rows, which pass through the same transforms and stacks as the fit's own."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from .._backend import CPU, Array, choose_device, to_host
from .._data import (
    MISSING_CODE,
    DataTable,
    Matrix,
    MatrixRecipe,
    count_axes,
    group_codes,
    is_frame,
    is_pandas,
    number_levels,
    read_groups,
    settle,
    some,
    warn,
)
from .._linear import Estimates, FitStatus, Model, Problem
from .._report import SHOWN_ROWS, Table
from .arguments import Side, common_batch, over, read_design, read_effects, read_keys, read_weights
from .row_values import for_each_row, margin, predicted, undetermined
from .summary import LongResult, long_table

Scope = Mapping[str, Any] | None  # what a fit's formula could see, unless it was pickled


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(LongResult):
    """The predicted `mean` of each row, with the `lower` and `upper` ends of its interval."""

    mean: Array
    lower: Array
    upper: Array

    def _columns(self, most: int | None) -> dict[str, Any]:
        arrays = {"mean": self.mean, "lower": self.lower, "upper": self.upper}
        columns = long_table(self._model, range(self._model.rows), arrays, most)
        return {"row" if name == "term" else name: values for name, values in columns.items()}

    def _table(self) -> Table:
        return self._shown(self._columns(SHOWN_ROWS), self.mean)


def predict(
    estimates: Estimates, scope: Scope, X: Any, interval: str | None, level: float, *by_row: Any
) -> Any:
    """See `OLSResult.predict`, whose `weights`, `by` and `absorb` come last."""
    if interval is not None and estimates.model.effects and estimates.covariance.is_robust:
        raise ValueError(
            "Absorbed fixed effects have no robust errors, so these predictions have no interval. "
            "Leave interval out, or fit with classical errors if the rows are independent."
        )
    problem, estimates = _new_rows(estimates, scope, X, *by_row)
    mean, model = for_each_row(problem, estimates, predicted), problem.model
    is_doubtful = problem.levels or (to_host(estimates.design.status) >= FitStatus.ALIASED).any()
    if is_doubtful and (lost := to_host(for_each_row(problem, estimates, undetermined)) == 1).any():
        levels = ", or have levels that the fit left out or never saw connected"
        warn(
            f"{lost.sum():,} predictions are NaN: their rows break a dependence that made a term "
            f"aliased{levels * bool(problem.levels)}, so the fit says nothing about them. To "
            "predict them, fit without that term."
        )
    if interval is None:
        return mean
    half_width = margin(estimates.covariance, level, interval == "prediction")
    half = for_each_row(problem, estimates, half_width)
    model = model if problem.groups is None else replace(model, batch=(), groups=None)
    with problem.home.activate():
        title = f"Predictions with {100 * level:g}% {interval} intervals"
        return Prediction(mean, mean - half, mean + half, _title=title, _model=model)


def _new_rows(
    estimates: Estimates,
    scope: Scope,
    X: Any,
    weights: Any = None,
    by: Any = None,
    absorb: Any = None,
) -> tuple[Problem, Estimates]:
    """The new rows as a problem without a y, and the estimates of the fits that predict them."""
    model, names = estimates.model, list(estimates.model.effects)
    x, table = _read_design(model, scope, X, "X_new")
    rows, columns = x.matrix.shape[-2], set(table.names if table else ())
    if table and absorb is None and getattr(model.layout.recipe, "absorbed", None):
        from .._data.formula import caller_names, formula_effects

        effects = formula_effects(deepcopy(model.layout.recipe), table, scope or caller_names())
    else:
        absorb = names if absorb is None and names and columns >= set(names) else absorb
        effects = read_effects(absorb, table, rows)
    if len(effects) != len(names):
        raise ValueError(
            f"The fit absorbed {some(names) or 'nothing'}, but the new rows have labels for "
            f"{some(list(effects)) or 'nothing'}. Give X_new those columns, or pass absorb=."
        )
    factors = [effects[name] for name in (names if set(names) == set(effects) else effects)]
    sides = {"X_new": x, **read_weights(weights, table, rows)}
    by = model.by if by is None and model.by and columns >= set(model.by) else by
    by = list(read_keys("by", by, table, rows).values())
    batch, groups = common_batch(sides, by=by, absorb=[*chain(*factors)]), None
    with estimates.home.activate():
        if by:
            if model.groups is None:
                raise ValueError("by picks each row's group, but this fit has none. Leave it out.")
            groups = read_groups(by)
            fits = _find_labels("by", groups.labels, model.groups, "fit")
            estimates = estimates.of_fits(fits, groups.labels.shape)
        elif batch and batch != model.batch:
            own: Any = np.broadcast_to(0, (*model.batch, rows, 1))
            batch = common_batch({**sides, "the fit": Side(own, model.layout)})
            fits = np.broadcast_to(np.arange(model.fits).reshape(model.batch), batch)
            estimates = estimates.of_fits(fits.flatten(), batch)
    own_groups = model.groups if estimates.model.batch == model.batch else None
    model, found = replace(estimates.model, rows=rows, groups=own_groups), []
    for vectors, (name, known) in zip(factors, model.effects.items(), strict=True):
        codes, labels = group_codes(vectors)
        places = np.append(_find_labels(repr(name), labels, known, "fixed effect"), MISSING_CODE)
        found.append((places[codes], known))
    X, weights = (over(sides.get(name), model.batch) for name in ("X_new", "weights"))
    device, levels = choose_device(model.options.device, x.home), number_levels(found)
    return Problem(model, X, None, x.home, device, weights, (), groups, levels), estimates


def new_design(model: Model, X: Any) -> Matrix:
    """The design of new covariates, for a model that was made without a formula."""
    return _read_design(model, None, X, "covariates")[0].matrix


def _read_design(model: Model, scope: Scope, X: Any, name: str) -> tuple[Side, DataTable | None]:
    """The design of new rows, and the table that they came in, if any.

    One row may come as a number, a vector, a dict of plain values, or a row of a pandas frame.
    """
    recipe = model.layout.recipe
    is_formula = not (recipe is None or isinstance(recipe, MatrixRecipe))
    needed = recipe.columns if is_formula else recipe and recipe.names
    if needed and is_pandas(X) and X.ndim == 1 and X.index.dtype.kind == "O":
        X = X.to_dict() if set(needed) <= set(X.index) else X
    X = X if isinstance(X, Mapping) else settle(X, "X_new")
    is_table = is_formula or isinstance(X, Mapping) or (count_axes(X) == 2 and is_frame(X))
    table, width = DataTable(X, name) if is_table else None, model.layout.width
    if table and is_formula:
        from .._data.formula import caller_names, formula_design

        scope = caller_names() if scope is None else scope
        return Side(*formula_design(recipe, table, scope), CPU, table.index), table
    width = width if recipe is None else recipe.width
    if table:  # a fit of an array may have been given names
        given = model.layout.labels or ()
        needed = needed or (given if given and set(given) <= set(table.names) else table.names)
        X = table.select([*map(str, needed)])
    elif not count_axes(X) or (width > 1 and X.shape == (width,) and not is_frame(X)):
        X = X[None, ...]
    if (found := X.shape[-1] if count_axes(X) > 1 else 1) != width:
        raise ValueError(
            f"X_new has {found:,} columns, but the fit's X had {width:,}. Give the same columns, "
            "without one for the intercept."
        )
    return read_design(X, "X_new", model.intercept or bool(model.effects), recipe), table


def _find_labels(holder: str, labels: np.ndarray, known: Any, noun: str) -> np.ndarray:
    """The position of each label among those that the fit knows."""
    import pandas as pd

    found = pd.Index(known, tupleize_cols=False).get_indexer(pd.Index(labels, tupleize_cols=False))
    if (found < 0).any():
        raise ValueError(
            f"{holder} holds {some(labels[found < 0])}, for which there is no {noun}. There are "
            f"{noun}s for {some(known)}. Drop those rows, or fit on data that have these labels."
        )
    return found
