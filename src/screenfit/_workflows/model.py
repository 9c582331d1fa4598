"""The first split's model: its fit, the names of its columns, and how to make them for new rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._backend import CPU, Array, device_of
from .._blocks import Scheduler
from .._data import (
    ALL,
    Layout,
    MatrixRecipe,
    Part,
    Source,
    in_days,
    match_columns,
    plain_term,
    read_predictors,
    some,
    take_columns,
)
from .._linear import (
    CLASSICAL,
    COVARIANCES,
    Covariance,
    FitOptions,
    fit_logit,
    fit_problem,
    plain_problem,
)
from .._ols import LogitResult, OLSResult, new_design
from .._report import names_at
from .filling import Filling
from .selection import Selection
from .terms import Terms


@dataclass(frozen=True)
class SplitModel:
    """It holds no data of X, apart from what `fit` does."""

    fit: OLSResult | LogitResult
    features: np.ndarray  # positions in X
    terms: Terms
    labels: list[np.ndarray | None]  # of each feature that is text or categorical
    filling: Filling  # of the covariates and then the terms
    covariate_layout: Layout
    width: int  # of X
    names: np.ndarray | None
    missing_value: Any
    notations: dict[int, str]  # of each feature that was read from text

    def predict(self, X: Any, covariates: Any) -> Array:
        if (covariates is None) != (self.covariate_layout.width == 0):
            raise ValueError(
                f"The model has the covariates {some(self.covariate_layout.names)}, so predict "
                "needs covariates= for the new rows."
                if covariates is None
                else "The model has no covariates, so predict takes none. Leave covariates out."
            )
        wanted = np.append(self.features, 0)[: max(len(self.features), 1)]  # to count the rows
        chosen = take_columns(X, match_columns(X, wanted, self.width, self.names))
        is_coded = [labels is not None for labels in self.labels] or None
        options: dict[str, Any] = {"categorical": is_coded, "notations": self.notations}
        source = in_days(read_predictors(chosen, self.missing_value, **options))
        cells = source.read_floats(np.arange(len(self.features)), CPU)
        for at, known in enumerate(self.labels):
            cells[:, at] = _recoded(cells[:, at], source.labels_of(at), known, source.name_of(at))
        given = np.zeros((len(cells), 0))
        if covariates is not None:
            model = replace(self.fit._estimates.model, layout=self.covariate_layout)
            given = new_design(model, covariates).read(ALL, ALL, ALL, CPU)[0]
            if len(given) != len(cells):
                raise ValueError(
                    f"X_new has {len(cells):,} rows but covariates has {len(given):,}."
                )
        design = np.c_[
            given, self.filling.fill(np.c_[given, self.terms.columns(cells)])[:, given.shape[1] :]
        ]
        return self.fit.predict(device_of(X).put(design))


def fit_model(
    source: Source,
    selection: Selection,
    filling: Filling,
    design: np.ndarray,
    covariance: Covariance | None,
    scheduler: Scheduler,
    missing_value: Any,
) -> SplitModel:
    """Fit the covariates and the selected terms, whose `design` is given on the fitting rows."""
    study, rows = selection.study, selection.split.fitting
    clusters = None if study.clusters is None else study.clusters[rows]
    chosen = covariance or (CLASSICAL if clusters is None else COVARIANCES["guarded"])
    options = FitOptions(
        chosen, device=scheduler.device, n_jobs=scheduler.workers, progress=scheduler.progress
    )
    layout = _layout(source, selection)
    problem = plain_problem(design, study.y[rows], options, clusters=clusters, layout=layout)
    problem = replace(problem, home=source.home)
    if study.is_logistic:
        assert study.classes is not None
        responses = Layout(1, recipe=tuple(study.classes.tolist()))
        problem = replace(problem, model=replace(problem.model, responses=responses))
        fit: OLSResult | LogitResult = LogitResult.of(problem, fit_logit(problem))
    else:
        fit = OLSResult(fit_problem(problem, full=True), problem, scheduler.device.name)
    features = np.array(selection.features, np.int64)
    labels = [source.labels_of(position) for position in features]
    read = source.notations
    notations = {at: read[one] for at, one in enumerate(selection.features) if one in read}
    known = study.covariate_layout, source.shape[1], source.names, missing_value, notations
    return SplitModel(fit, features, selection.terms, labels, filling, *known)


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
    else:
        values = list(map({label: code for code, label in enumerate(known.tolist())}.get, found))
    if found and (
        None in values
        if known is None
        else all(one is None for one in values) and type(found[0]) is not type(known[0])
    ):
        held = "numbers" if known is None else f"labels such as {some(known[:2])}"
        raise ValueError(
            f"Column {name!r} of X_new holds {some(found[:2])}, but held {held} in the fit. "
            "Convert it to match."
        )
    cells[present] = np.array(values, float)[place]
    return cells


def _layout(source: Source, selection: Selection) -> Layout:
    """A slope has its feature's name, and dummies are named as in `ols`."""
    covariates, terms = selection.study.covariate_layout, selection.terms
    names, grouped = list(covariates.names), list(covariates.terms)
    if source.names is None and names == [f"x{at}" for at in range(len(names))]:
        names = [f"covariate{at}" for at in range(len(names))]
        grouped = [plain_term(name, at, 1) for at, name in enumerate(names)]
    for at, position in enumerate(selection.features):
        name = str(names_at(source.names, np.array([position]))[0])
        own, column = terms.take(terms.feature == at), source.part_of(position)
        grouped.append(plain_term(name, len(names), len(own.low)))
        if np.isnan(own.low[0]):
            names.append(name)
            continue
        for low, high in zip(_labels(own.low, *column), _labels(own.high, *column), strict=True):
            names.append(f"{name}[T.{low}]" if low == high else f"{name}[T.{low} to {high}]")
    recipe = MatrixRecipe(len(names), tuple(names), {}, True)  # `predict` then matches by name
    return Layout(len(names), tuple(names), tuple(grouped), recipe)


def _labels(values: np.ndarray, part: Part, at: int) -> list[object]:
    labels = part.label_values(values, at).tolist()
    return [int(one) if isinstance(one, float) and one.is_integer() else one for one in labels]
