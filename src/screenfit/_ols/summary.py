"""A fit as a printed table, a long frame or a plot."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .._backend import Array, pick, to_host
from .._data import ALL, check_choice, check_flag
from .._linear import FitStatus, Model
from .._report import (
    AS_TEXT,
    Result,
    Table,
    as_objects,
    as_text,
    format_cell,
    format_pvalues,
    plots,
    plural,
)

if TYPE_CHECKING:
    import pandas as pd

    from .result import OLSResult

SHOWN_TERMS = 40
SHOWN_AMONG_MANY = 12


def describe(status: int) -> str:
    """A status in plain words."""
    return FitStatus(status).name.lower().replace("_", " ")


def long_table(
    model: Model,
    terms: Sequence[Any] | None,
    arrays: Mapping[str, Array],
    most: int | None = None,
    every_key: bool = False,
) -> dict[str, Any]:
    """Host columns for arrays shaped (batch..., [terms], [responses]), or their `most` first rows.

    A key that has only one value is left out, unless `every_key` is set.
    """

    def labelled(names: Sequence[Any], codes: np.ndarray) -> Any:
        labels = np.fromiter(names, object, len(names))
        if most is not None:
            return labels[codes]
        import pandas as pd

        return pd.Index(labels.tolist()).array.take(codes)  # far quicker than converting each row

    shape = model.fits, model.responses.width, 1 if terms is None else len(terms)
    count = math.prod(shape) if most is None else min(math.prod(shape), most)
    fit, response, term = np.unravel_index(np.arange(count), shape)
    columns: dict[str, Any] = {}
    if model.batch or every_key:
        columns["fit"] = fit if model.groups is None else model.groups[fit]
        if most is not None and model.groups is not None:  # labels are shown in full
            columns["fit"] = as_objects(columns["fit"])
    if model.many or every_key:
        names = model.responses.labels
        columns["response"] = response if names is None else labelled(names, response)
    if terms is not None:
        columns["term"] = labelled(terms, term)
    for name, array in arrays.items():  # a value for the whole fit repeats
        cells = np.broadcast_to(to_host(array).reshape(model.fits, -1, shape[1]).mT, shape)
        columns[name] = cells.flatten() if most is None else cells.flat[:most]
    return columns


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LongResult(Result):
    """A result whose fields are arrays of one shape, which make one long table."""

    _title: str
    _model: Model

    def _columns(self, most: int | None) -> dict[str, Any]:
        raise NotImplementedError

    def to_frame(self) -> "pd.DataFrame":
        """A row for each value, with columns that say which fit and response it is for."""
        import pandas as pd

        return pd.DataFrame(self._columns(None))

    def _shown(self, columns: dict[str, Any], like: Array) -> Table:
        hidden = math.prod(like.shape) - len(next(iter(columns.values())))
        footer = [f"and {hidden:,} more; to_frame() has them all"] if hidden else []
        return Table(self._title, [], columns, footer)


def _by_term(fit: "OLSResult", chosen: np.ndarray, level: float, *more: str) -> dict[str, Array]:
    """The columns of a table, for the terms at the `chosen` positions."""
    ends, axis = to_host(fit.conf_int(level)), len(fit._estimates.model.batch)
    arrays = {name: to_host(getattr(fit, name)) for name in ("coef", "stderr", "tvalue", *more)}
    arrays.update(lower=ends[..., 0], upper=ends[..., 1])
    return {name: pick(array, *[ALL] * axis, chosen) for name, array in arrays.items()}


def frame(fit: "OLSResult", chosen: np.ndarray, level: float) -> "pd.DataFrame":
    """A row for each fit, response and chosen term."""
    import pandas as pd

    arrays = _by_term(fit, chosen, level, "pvalue", "log_pvalue", "aliased")
    arrays.update(aliased=arrays.pop("aliased"), n_obs=fit.n_obs, status=fit.status)
    model, names = fit._estimates.model, np.array(fit.names, object)[chosen].tolist()
    columns = long_table(model, names, arrays, every_key=True)
    columns["status"] = pd.Categorical.from_codes(columns["status"], [*map(describe, FitStatus)])
    return pd.DataFrame(columns, copy=False)


def _shown_terms(model: Model) -> np.ndarray:
    """As many terms as a table shows. Those with many columns yield their room to the others."""
    places = [0] * model.intercept
    places += [at for term in model.layout.terms for at in range(len(term.columns))]
    return np.sort(np.argsort(places, kind="stable")[:SHOWN_TERMS])


def table(fit: "OLSResult", chosen: np.ndarray | None = None) -> Table:
    """The printed form of the `chosen` terms, or else of as many as can be read at a glance."""
    model, design = fit._estimates.model, fit._estimates.design
    count = model.fits * model.responses.width
    total = count * len(model.names if chosen is None else chosen)
    chosen = _shown_terms(model) if chosen is None else chosen
    most = max(len(chosen), 1)
    most = max(min(max(SHOWN_AMONG_MANY // most, 2) * most, SHOWN_TERMS), most)
    names = np.array(model.names, object)[chosen].tolist()
    columns = long_table(model, names, _by_term(fit, chosen, 0.95, "log_pvalue"), most)
    headings = {
        "fit": "fit" if model.groups is None else ", ".join(model.by) or "group",
        "log_pvalue": "pvalue",
        "lower": "2.5%",
        "upper": "97.5%",
    }
    columns["log_pvalue"] = format_pvalues(columns["log_pvalue"])
    if headings["fit"] in (*columns, *list(headings.values())[1:]):
        headings["fit"] = "fit" if model.groups is None else "group"
    columns = {headings.get(name, name): values for name, values in columns.items()}

    footer = []
    if hidden := total - len(columns["coef"]):
        footer.append(f"and {hidden:,} more rows; to_frame() has them all, and [names] picks terms")
    if count == 1 and (aliased := to_host(fit.aliased).sum()):
        others = design.confounded is not None and to_host(design.confounded).any()
        footer.append(
            f"NaN marks {plural(int(aliased), 'aliased term')}"
            + (", and those that depend on which level is aliased." if others else ".")
        )
    lacking = np.isnan(columns["stderr"]) & ~np.isnan(columns["coef"])
    if lacking.any() and not (to_host(fit.status) >= FitStatus.NO_RESIDUAL_DF).any():
        footer.append(
            f"A term whose {fit.cov} error vanishes has none: the fit leaves it no residuals."
        )
    if design.rare is not None and to_host(design.rare).any():
        least = fit._estimates.covariance.least_minor_count
        units = "clusters" if model.clustered else "rows"
        footer.append(
            f"A term has no p-value if fewer than {least} {units} differ from its most common "
            "value" + (", or are its controls." if model.clustered else ".")
        )
    heading = title("Weighted least squares" if model.weighted else "Least squares", model)
    return Table(heading, _single(fit) if count == 1 else _many(fit), columns, footer)


def title(method: str, model: Model) -> str:
    """The method, and the formula or else the name of the response."""
    subject = getattr(model.layout.recipe, "text", None)
    if subject is None and not model.many and model.responses.labels:
        subject = model.responses.labels[0]
    return f"{method}: {''.join(map(format_cell, subject))}" if subject else method


def _setting(fit: "OLSResult", rows: str) -> list[str]:
    model, lags = fit._estimates.model, fit._estimates.covariance.lags
    errors = f"{fit.cov} errors" + ("" if lags is None else f" with {plural(lags, 'lag')}")
    lines = [f"{rows}, {plural(len(fit.names), 'term')}, {errors}, on {fit.device}"]
    if fit.cov == "guarded":
        lines.append("each guarded error is the largest of the classical and the robust ones")
    if model.effects:
        used = np.max(to_host(fit._estimates.design.level_weights), axis=(0, 1)) > 0
        sizes = np.split(used, np.cumsum([*map(len, model.effects.values())]))
        effects = zip(map(format_cell, model.effects), sizes, strict=False)
        listed = ", ".join(f"{name} ({plural(int(one.sum()), 'level')})" for name, one in effects)
        lines.append(f"fixed effects: {listed}")
    return lines


def _single(fit: "OLSResult") -> list[str]:
    model, overall = fit._estimates.model, fit._overall

    def number(array: Any) -> Any:
        return to_host(array).item()

    def shown(name: str) -> str:
        return format_cell(number(getattr(fit, name)))

    used = number(fit.n_obs)
    rows = plural(used, "row") + f" ({model.rows - used:,} left out)" * (used < model.rows)
    if model.clustered:
        counts = to_host(fit._estimates.design.n_clusters).reshape(-1)
        rows += f" in {' and '.join(f'{int(one):,}' for one in counts)} clusters"
    r2 = "R2" if model.intercept or model.effects else "uncentred R2"
    within = f", within {shown('within_r2')}" if model.effects else ""
    lines = [
        *_setting(fit, rows),
        f"sigma {shown('sigma')} on {number(fit.df_resid):,} df, {r2} {shown('r2')} "
        f"(adjusted {shown('adj_r2')}{within}), AIC {shown('aic')}, BIC {shown('bic')}",
    ]
    if model.layout.width:
        pvalue = format_pvalues([number(overall.log_pvalue)])[0]
        df_num, df_denom = number(overall.df_num), number(overall.df_denom)
        lines.append(f"F({df_num:,}, {df_denom:,}) = {shown('fvalue')}, p = {pvalue}")
    return lines


def _many(fit: "OLSResult") -> list[str]:
    model = fit._estimates.model
    used, status, r2 = (to_host(one) for one in (fit.n_obs, fit.status, fit.r2))
    parts = [plural(model.fits, "design" if model.groups is None else "group")] * bool(model.batch)
    parts += [plural(model.responses.width, "response")] * model.many
    least, most = int(used.min()), int(used.max())
    rows = f"{least:,} to " * (least < most) + plural(most, "row") + " each"
    given = model.rows * model.responses.width * (model.fits if model.groups is None else 1)
    rows += f" ({given - used.sum():,} left out in all)" * bool(used.sum() < given)
    lines = _setting(fit, f"{' x '.join(parts)}, {rows}")
    if np.isfinite(r2).any():
        low, middle, high = np.nanquantile(r2, [0, 0.5, 1])
        lines.append(f"R2 from {low:.3g} to {high:.3g}, median {middle:.3g}")
    if status.any():
        counts = enumerate(np.bincount(status.reshape(-1)))
        lines.append("status: " + ", ".join(f"{n:,} {describe(one)}" for one, n in counts if n))
    return lines


def plot(fit: "OLSResult", kind: str, which: Any, response: Any, **options: Any) -> Any:
    """Draw the fit and the response that `which` and `response` pick."""
    check_choice("kind", kind, ["coefficients", "residuals", "qq", "leverage"])
    model, responses = fit._estimates.model, fit._estimates.model.responses
    at = plots.position_of("fit", which, model.groups, model.fits)
    column = plots.position_of("response", response, responses.labels, responses.width)

    def own_rows(*names: str) -> Iterator[np.ndarray]:
        groups = fit._inputs().groups
        for name in names:
            values = to_host(getattr(fit, name))
            values = values.reshape(model.fits if groups is None else 1, model.rows, -1)
            values = values[at % len(values), :, column % values.shape[2]]  # leverage may be shared
            yield values if groups is None else np.where(groups.codes == at, values, np.nan)

    if kind == "coefficients":
        level, terms = options.setdefault("level", 0.95), len(model.names)
        hidden = not check_flag("intercept", options.pop("intercept", False))
        chosen = np.arange(int(hidden and model.intercept and terms > 1), terms)
        if (named := options.pop("terms", None)) is not None or not terms:
            chosen = fit[[] if named is None else named]._chosen
        arrays = _by_term(fit, chosen, level)
        coef, *ends = (
            arrays[name].reshape(model.fits, len(chosen), -1)[at, :, column]
            for name in ("coef", "lower", "upper")
        )
        labels = np.array(model.names, object)[chosen]
        ax = plots.coefficients(coef, np.column_stack(ends), labels, **options)
    elif kind == "residuals" and model.weighted:  # raw residuals are meant to differ in spread
        options["name"] = "standardised residual"
        ax = plots.residuals_by_fit(*own_rows("fitted", "standardized_residuals"), **options)
    elif kind == "residuals":
        ax = plots.residuals_by_fit(*own_rows("fitted", "residuals"), **options)
    elif kind == "qq":
        ax = plots.normal_qq(*own_rows("studentized_residuals"), **options)
    else:
        names = "leverage", "studentized_residuals", "cooks_distance"
        ax = plots.influence(*own_rows(*names), **options)
    parts = [f"fit {at}" if model.groups is None else f"group {as_text(model.groups[at])}"]
    parts = parts * (model.fits > 1)
    parts += [f"response {as_text(model.response_names[column])}"] * (responses.width > 1)
    if parts:
        ax.set_title(", ".join(parts), loc="left", size="medium", **AS_TEXT)
    return ax
