"""The result of `screen_and_fit`, and the first split's model, which predicts new rows."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .._backend import CPU, Array, device_of, t_quantile, to_host
from .._blocks import Scheduler
from .._data import (
    ALL,
    Layout,
    MatrixRecipe,
    Source,
    check_fraction,
    in_days,
    match_columns,
    plain_term,
    read_predictors,
    some,
    take_columns,
)
from .._linear import fit_logit, fit_problem
from .._ols import LogitResult, OLSResult, new_design
from .._report import (
    SHOWN_ROWS,
    FeatureResult,
    Formatted,
    Table,
    format_cell,
    format_label,
    format_pvalues,
    plural,
)
from .._screen import ScreenResult
from .inference import HeldOut
from .terms import Coding

if TYPE_CHECKING:
    import pandas as pd

SHOWN_DOUBTFUL = 3


class SplitModel:
    """The fit of the covariates and the selected terms. Only `fit` holds any data of X."""

    def __init__(
        self, source: Source, held_out: HeldOut, scheduler: Scheduler, missing_value: Any
    ) -> None:
        study, self._codings = held_out.selection.study, held_out.selection.codings
        self._features = [one.position for one in self._codings]
        self._filling, self._covariates = held_out.filling, study.covariate_layout
        self._legend, self._missing_value = source.legend, missing_value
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
        chosen = take_columns(X, match_columns(X, positions, self._legend))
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
            values = _recoded(cells[at], source.labels_of(at), known, source.legend.cite(at))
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
        name = str(source.legend.name_at(coding.position))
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


@dataclass(frozen=True, eq=False, repr=False)
class ScreenFitResult(FeatureResult):
    """Tests of the features that screening chose, made on rows that it did not see.

    Attributes
    ----------
    pvalue, log_pvalue
        For each input feature, adjusted for the whole family; 1 if it was not selected or tested.
    frequency
        For each input feature, the share of splits that selected it.
    coef, stderr
        For each input feature, its coefficient and standard error (the medians, over the splits
        that fitted it). NaN if it was not fitted, or has several dummies: see `fit` for those.
        In a logistic model the coefficient is a log odds ratio.
    proxy
        For each input feature, the finding that it is a rival of, or the selected feature that it
        nearly repeats, and otherwise -1.
    selected, significant
        Positions of the features that any split selected, smallest p-value first, and of those
        with `pvalue <= alpha`.
    screen, fit
        The first split's first round and its model, with p-values that are not adjusted.
    screening_rows, fitting_rows
        The positions of the rows that those two steps used.
    """

    pvalue: Array
    log_pvalue: Array
    frequency: Array
    coef: Array
    stderr: Array
    proxy: Array
    selected: Array
    significant: Array
    screen: ScreenResult
    screening_rows: Array
    fitting_rows: Array
    splits: int
    alpha: float
    device: str
    _df: np.ndarray  # of the interval of each of `selected`
    _model: SplitModel
    _first: dict[int, tuple[int, float, float]]  # terms, and log p-values beside others and alone
    _header: tuple[str, ...]
    _footer: tuple[str, ...]

    @property
    def fit(self) -> OLSResult | LogitResult:
        """The first split's model of the covariates and the selected terms, on its fitting rows."""
        return self._model.fit

    def predict(self, X_new: Any, covariates: Any = None) -> Array:
        """What `fit` predicts for new rows that have the columns of X: means, or probabilities.

        Frames are matched by name. A missing value, or a label that the fit never saw, is filled as
        in the fit. A model with covariates needs them for the new rows too.
        """
        return self._model.predict(X_new, covariates)

    def conf_int(self, level: float = 0.95) -> Array:
        """Intervals (features, 2) for `coef`. They hold one at a time, not for the whole family."""
        level, df = check_fraction("level", level, 0.95), np.full(self.coef.shape[0], np.nan)
        df[to_host(self.selected)] = self._df
        reach = t_quantile((1 + level) / 2, df) * to_host(self.stderr)
        with (home := device_of(self.coef)).activate():
            return home.put(to_host(self.coef)[:, None] + reach[:, None] * [-1, 1])

    def to_frame(self) -> "pd.DataFrame":
        """A pandas frame with a row for each feature, in input order.

        `terms`, `raw_pvalue` (beside the other selected features) and `alone_pvalue` (beside the
        covariates only) describe the first split, and are not adjusted.
        """
        import pandas as pd

        frequency = to_host(self.frequency)
        first = np.tile([0, np.nan, np.nan], (len(frequency), 1))
        first[list(self._first)] = np.reshape(list(self._first.values()), (-1, 3))
        return pd.DataFrame(
            {
                "feature": self.names,
                **self._legend.loci,
                "selected": frequency > 0,
                "significant": to_host(self.pvalue) <= self.alpha,
                "pvalue": to_host(self.pvalue),
                "log_pvalue": to_host(self.log_pvalue),
                "frequency": frequency,
                "coef": to_host(self.coef),
                "stderr": to_host(self.stderr),
                **dict(zip(("lower", "upper"), to_host(self.conf_int()).T, strict=True)),
                "terms": first[:, 0].astype(int),
                "raw_pvalue": np.exp(first[:, 1]),
                "alone_pvalue": np.exp(first[:, 2]),
                "proxy": np.append(self.names, [None])[to_host(self.proxy)],  # -1 is the None
            }
        )

    def _table(self) -> Table:
        hits, chosen = self.significant.shape[0], self.selected.shape[0]
        best = to_host(self.selected)[: min(hits or SHOWN_DOUBTFUL, 2 * SHOWN_ROWS)]
        names_at, proxy = self._legend.names_at, to_host(self.proxy)
        effects = np.c_[to_host(self.coef), to_host(self.conf_int())][best]
        effect = "coef"
        if isinstance(self.fit, LogitResult):
            effect, effects = "odds_ratio", np.exp(np.minimum(effects, 700.0))
        columns: dict[str, Any] = {"feature": names_at(best)}
        for name, values in zip((effect, "2.5%", "97.5%"), effects.T.tolist(), strict=True):
            columns[name] = [Formatted("" if one != one else format_cell(one, 3)) for one in values]
        columns["pvalue"] = format_pvalues(to_host(self.log_pvalue)[best])
        footer = ["pvalue allows for the search through all features."]
        if self.splits > 1:
            columns["frequency"] = to_host(self.frequency)[best]
            footer[0] += " frequency is the share of splits that chose one."
        copies = [names_at(np.flatnonzero(proxy == one)) for one in best]
        if any(map(len, copies)):
            columns["stands_for"] = list(map(_listed, copies))
            footer.append(
                "The data cannot tell a feature from those it stands for: any may be the cause."
            )
        if np.isnan(effects[:, 0]).any() and any(self._first.get(at, [0])[0] > 1 for at in best):
            footer.append("A feature without one effect has several dummies; see fit.")
        if not hits and chosen:
            footer.insert(
                0, f"None is significant. These are the best of the {chosen:,} that were tested."
            )
        elif len(best) < chosen:
            footer.insert(0, f"{chosen - len(best):,} more were tested; to_frame() has all.")
        among = plural(len(proxy), "feature")
        title = f"Screen and fit: {hits:,} of {among} significant at {self.alpha:g}"
        return Table(title, self._header, columns, [*footer, *self._footer])


def _listed(names: np.ndarray) -> str:
    more = f" and {len(names) - 2:,} more" if len(names) > 3 else ""
    return ", ".join(map(format_label, names[:2] if more else names)) + more
