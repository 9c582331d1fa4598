"""Predictions for new rows, which pass through the same transforms and stacks as the fit's own."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .._backend import CPU, Array, choose_device, to_host
from .._data import (
    MISSING_CODE,
    DataTable,
    Matrix,
    MatrixRecipe,
    Vector,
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
from .._report import SHOWN_ROWS, Result, Table
from . import row_values
from .arguments import Extras, Side, common_batch, over, read_design, read_effects, read_weights
from .labels import look_up, read_keys
from .summary import long_table

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Result):
    """The predicted `mean` of each row, with the `lower` and `upper` ends of its interval."""

    mean: Array
    lower: Array
    upper: Array
    _title: str = field(kw_only=True)
    _model: Model = field(kw_only=True)

    def _columns(self, most: int | None = None) -> dict[str, Any]:
        arrays = {"mean": self.mean, "lower": self.lower, "upper": self.upper}
        return long_table(self._model, range(self._model.rows), arrays, most, item="row")

    def to_frame(self) -> "pd.DataFrame":
        """A row for each fit, response and new row."""
        import pandas as pd

        return pd.DataFrame(self._columns())

    def _table(self) -> Table:
        hidden = int(np.prod(self.mean.shape)) - SHOWN_ROWS
        footer = [f"and {hidden:,} more; to_frame() has them all"] if hidden > 0 else []
        return Table(self._title, [], self._columns(SHOWN_ROWS), footer)


def predict(
    estimates: Estimates,
    scope: Mapping[str, Any] | None,
    X: Any,
    interval: str | None,
    level: float,
    extras: Extras,
) -> Any:
    """See `OLSResult.predict`. `scope` is what the fit's formula could see."""
    if interval is not None and estimates.model.effects and estimates.covariance.is_robust:
        raise ValueError(
            "Absorbed fixed effects have no robust errors, so these predictions have no interval. "
            "Leave interval out, or fit with cov='classical' if the rows are independent."
        )
    problem, estimates = _new_rows(estimates, scope, X, extras)
    mean = row_values.for_each_row(problem, estimates, row_values.predicted)
    with estimates.home.activate():
        aliased = bool(estimates.home.xp.any(estimates.design.status >= int(FitStatus.ALIASED)))
    if aliased or problem.levels:
        _warn_of_lost(problem, estimates)
    if interval is None:
        return mean
    margin = row_values.margin(estimates.covariance, level, interval == "prediction")
    half = row_values.for_each_row(problem, estimates, margin)
    model = (
        problem.model if problem.groups is None else replace(problem.model, batch=(), groups=None)
    )
    with problem.home.activate():
        title = f"Predictions with {100 * level:g}% {interval} intervals"
        return Prediction(mean, mean - half, mean + half, _title=title, _model=model)


def _warn_of_lost(problem: Problem, estimates: Estimates) -> None:
    """Warn of the rows whose prediction the data of the fit do not determine."""
    marks = row_values.for_each_row(problem, estimates, row_values.undetermined)
    if lost := np.count_nonzero(to_host(marks) == 1):
        levels = ", or have levels that the fit left out or never saw connected"
        warn(
            f"{lost:,} predictions are NaN: their rows break a dependence that made a term "
            f"aliased{levels * bool(problem.levels)}, so the fit says nothing about them. To "
            "predict them, fit without that term."
        )


def _new_rows(
    estimates: Estimates, scope: Mapping[str, Any] | None, X: Any, extras: Extras
) -> tuple[Problem, Estimates]:
    """The new rows as a problem without a y, and the estimates of the fits that predict them."""
    model, (weights, _, by, absorb) = estimates.model, extras
    X = _as_rows(model, X)
    is_table = isinstance(X, Mapping) or (count_axes(X) == 2 and is_frame(X))
    table = DataTable(X, "X_new") if is_table else None
    x = _read_design(model, scope, X, table)
    found, rows = {"X_new": (x.matrix, x.labels)}, x.matrix.shape[-2]
    effects = _read_effects(model, scope, X, table, absorb, rows)
    if weights is not None:
        found["weights"] = read_weights(look_up("weights", weights, table), rows)
    if by is None and model.by and table is not None and all(name in table for name in model.by):
        by = model.by
    by = list(read_keys("by", by, table, rows).values())
    keys = {"by": by, "absorb": [key for vectors in effects for key in vectors]}
    batch, groups = common_batch(found, keys), None

    with estimates.home.activate():
        if by:
            if model.groups is None:
                raise ValueError("by picks each row's group, but this fit has none. Leave it out.")
            groups = read_groups(by)
            fits = _find_labels("by", groups.labels, model.groups, "fit")
            estimates = estimates.of_fits(fits, groups.labels.shape)
        elif batch and batch != model.batch:
            own = np.broadcast_to(0, (*model.batch, *x.matrix.shape[-2:]))
            batch = common_batch({**found, "the fit": (own, None)}, keys)
            fits = np.broadcast_to(np.arange(model.fits).reshape(model.batch), batch)
            estimates = estimates.of_fits(fits.flatten(), batch)
    own_groups = model.groups if estimates.model.batch == model.batch else None
    model = replace(estimates.model, rows=rows, groups=own_groups)
    weights = over(found["weights"][0], model.batch) if "weights" in found else None
    device = choose_device(model.options.device, x.home)
    matrix = over(x.matrix, model.batch)
    factors = []
    for vectors, (name, known) in zip(effects, model.effects.items(), strict=True):
        codes, labels = group_codes(vectors)
        places = np.append(_find_labels(repr(name), labels, known, "fixed effect"), MISSING_CODE)
        factors.append((places[codes], known))
    levels = number_levels(factors)
    return Problem(model, matrix, None, x.home, device, weights, (), groups, levels), estimates


def _read_effects(
    model: Model,
    scope: Mapping[str, Any] | None,
    X: Any,
    table: DataTable | None,
    absorb: Any,
    rows: int,
) -> list[list[Vector]]:
    """The new rows' labels for each of the fit's fixed effects."""
    names = list(model.effects)
    if absorb is None and getattr(model.layout.recipe, "absorbed", None):
        from .._data.formula import caller_names, formula_effects

        table, recipe = table or DataTable(X, "X_new"), deepcopy(model.layout.recipe)
        return list(formula_effects(recipe, table, scope or caller_names()).values())
    if absorb is None and names and table is not None and all(name in table for name in names):
        absorb = names
    found = read_effects(absorb, table, rows)
    if len(found) != len(names):
        raise ValueError(
            f"The fit absorbed {some(names) or 'nothing'}, but the new rows have labels for "
            f"{some(list(found)) or 'nothing'}. Give X_new those columns, or pass absorb=."
        )
    return [found[name] for name in (names if set(names) == set(found) else found)]


def _as_rows(model: Model, X: Any) -> Any:
    """One new row may come as a number, a dict of plain values, or a row of a pandas frame."""
    recipe = model.layout.recipe
    if is_pandas(X) and X.ndim == 1 and recipe is not None:
        names = recipe.names if isinstance(recipe, MatrixRecipe) else recipe.columns
        if names and X.index.dtype.kind == "O" and set(names) <= set(X.index):
            return X.to_dict()
    if isinstance(X, Mapping):
        return X
    X = settle(X, "X_new")
    return X if count_axes(X) else X[None]


def new_design(model: Model, X: Any) -> Matrix:
    """The design of new rows, for a model that was made without a formula."""
    X = _as_rows(model, X)
    is_table = isinstance(X, Mapping) or (count_axes(X) == 2 and is_frame(X))
    return _read_design(model, None, X, DataTable(X, "covariates") if is_table else None).matrix


def _read_design(
    model: Model, scope: Mapping[str, Any] | None, X: Any, table: DataTable | None
) -> Side:
    recipe = model.layout.recipe
    if not (recipe is None or isinstance(recipe, MatrixRecipe)):
        from .._data.formula import caller_names, formula_design

        table = table or DataTable(X, "X_new")
        scope = caller_names() if scope is None else scope
        return Side(*formula_design(recipe, table, scope), CPU, table.index)
    width = model.layout.width if recipe is None else recipe.width
    if table is not None and recipe is not None and recipe.names is not None:
        X = table.select([str(name) for name in recipe.names])
    elif table is not None:  # the fit was of an array, which may have been given names
        names = model.layout.labels or ()
        X = table.select(
            list(names) if names and all(one in table for one in names) else table.names
        )
    elif count_axes(X) == 1 and width > 1 and X.shape[0] == width and not is_frame(X):
        X = X[None, :]
    found = X.shape[-1] if hasattr(X, "shape") and len(X.shape) > 1 else 1
    if found != width:
        raise ValueError(
            f"X_new has {found:,} columns, but the fit's X had {width:,}. Give the same columns, "
            "without one for the intercept."
        )
    return read_design(X, model.intercept or bool(model.effects), recipe, "X_new")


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
