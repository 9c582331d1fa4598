"""The first split's model: its fit, the names of its columns, and how to make them for new rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from .._backend import CPU, Array, device_of
from .._blocks import Scheduler
from .._data import (
    ALL,
    Layout,
    MatrixRecipe,
    Source,
    in_days,
    match_columns,
    plain_term,
    read_predictors,
    some,
    take_columns,
)
from .._linear import fit_logit, fit_problem
from .._ols import LogitResult, OLSResult, new_design
from .._report import names_at
from .inference import HeldOut
from .terms import Coding


class SplitModel:
    """The fit of the covariates and the selected terms. Only `fit` holds any data of X."""

    def __init__(
        self, source: Source, held_out: HeldOut, scheduler: Scheduler, missing_value: Any
    ) -> None:
        study, self._codings = held_out.selection.study, held_out.selection.codings
        self._features = [one.position for one in self._codings]
        self._filling, self._covariates = held_out.filling, study.covariate_layout
        self._width, self._names, self._missing_value = source.shape[1], source.names, missing_value
        self._labels, read = list(map(source.labels_of, self._features)), source.notations
        self._notations = {at: read[one] for at, one in enumerate(self._features) if one in read}
        layout = _layout(source, study.covariate_layout, self._codings)
        problem = replace(held_out.problem(held_out.design, scheduler, layout), home=source.home)
        self.fit: OLSResult | LogitResult
        if study.is_logistic and study.classes is not None:
            responses = Layout(1, recipe=tuple(study.classes.tolist()))
            problem = replace(problem, model=replace(problem.model, responses=responses))
            self.fit = LogitResult.of(problem, fit_logit(problem))
        else:
            self.fit = OLSResult(fit_problem(problem, full=True), problem, scheduler.device.name)

    def predict(self, X: Any, covariates: Any) -> Array:
        if (covariates is None) != (self._covariates.width == 0):
            raise ValueError(
                f"The model has the covariates {some(self._covariates.names)}, so predict needs "
                "covariates= for the new rows."
                if covariates is None
                else "The model has no covariates, so predict takes none. Leave covariates out."
            )
        positions = np.array(self._features or [0])  # one column at least, to count the rows
        chosen = take_columns(X, match_columns(X, positions, self._width, self._names))
        is_coded = [labels is not None for labels in self._labels] or None
        source = read_predictors(
            chosen, self._missing_value, None, is_coded, notations=self._notations
        )
        cells, rows = in_days(source).read_floats(np.arange(len(positions)), CPU).T, source.shape[0]
        design = np.zeros((rows, 0))
        if covariates is not None:
            model = replace(self.fit._estimates.model, layout=self._covariates)
            design = new_design(model, covariates).read(ALL, ALL, ALL, CPU)[0]
            if len(design) != rows:
                raise ValueError(f"X_new has {rows:,} rows but covariates has {len(design):,}.")
        for at, (coding, known) in enumerate(zip(self._codings, self._labels, strict=True)):
            values = _recoded(cells[at], source.labels_of(at), known, source.name_of(at))
            design = np.c_[design, coding.columns(values).T]
        if not design.shape[1]:
            return device_of(X).full(rows, float(self.fit.fitted[0]))
        given = self._covariates.width  # a missing covariate is not filled
        design[:, given:] = self._filling.fill(design)[:, given:]
        return self.fit.predict(device_of(X).put(design))


def _recoded(
    cells: np.ndarray, labels: np.ndarray | None, known: np.ndarray | None, name: Any
) -> np.ndarray:
    """New cells in the coding of the fit's own. A label that the fit never saw is missing."""
    if labels is None and known is None:
        return cells
    distinct, place = np.unique(cells[present := ~np.isnan(cells)], return_inverse=True)
    found = (distinct if labels is None else labels[distinct.astype(int)]).tolist()
    if known is None:
        values = [one if isinstance(one, int | float) else None for one in found]
        held, differs = "numbers", None in values
    else:
        values = list(map({label: code for code, label in enumerate(known.tolist())}.get, found))
        held = f"labels such as {some(known[:2])}"
        differs = set(values) == {None} and type(found[0]) is not type(known[0])
    if differs:
        raise ValueError(
            f"Column {name!r} of X_new holds {some(found[:2])}, but held {held} in the fit. "
            "Convert it to match."
        )
    cells[present] = np.array(values, float)[place]
    return cells


def _layout(source: Source, covariates: Layout, codings: list[Coding]) -> Layout:
    """A slope has its feature's name, and dummies are named as in `ols`."""
    names, grouped = list(covariates.names), list(covariates.terms)
    if source.names is None and names == [f"x{at}" for at in range(len(names))]:
        names = [f"covariate{at}" for at in range(len(names))]
        grouped = [plain_term(name, at, 1) for at, name in enumerate(names)]
    for coding in codings:
        name = str(names_at(source.names, np.array([coding.position]))[0])
        grouped.append(plain_term(name, len(names), coding.width))
        if coding.ranges is None:
            names.append(name)
            continue
        part, column = source.part_of(coding.position)
        for ends in part.label_values(coding.ranges, column).tolist():
            low, high = (
                int(one) if isinstance(one, float) and one.is_integer() else one for one in ends
            )
            names.append(f"{name}[T.{low}]" if low == high else f"{name}[T.{low} to {high}]")
    recipe = MatrixRecipe(len(names), tuple(names), {}, True)  # `predict` then matches by name
    return Layout(len(names), tuple(names), tuple(grouped), recipe)
