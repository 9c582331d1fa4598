"""A fit as a printed table and as a long frame, and the errors and warnings about it."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._backend import Array, Device, any_true, device_of, pick, row_dots, to_host
from .._data import check_room, some, warn
from .._linear import NEARLY_DEPENDENT, Estimates, FitStatus, Model
from .._report import Table, as_objects, format_cell, format_pvalues, plural

MAX_TERMS = 20_000  # each terms x terms matrix then takes 3.2 GB
COEFFICIENT_BYTES = 50  # with its tests
ALWAYS_FITS_BYTES = 1 << 26

if TYPE_CHECKING:
    import pandas as pd

    from .result import OLSResult

SHOWN_TERMS = 40
SHOWN_AMONG_MANY = 12


def long_table(
    model: Model,
    terms: Sequence[Any] | None,
    arrays: Mapping[str, Array],
    most: int | None = None,
    every_key: bool = False,
    item: str = "term",
) -> dict[str, Any]:
    """Host columns for arrays shaped (batch..., [terms], [responses]), or their first rows.

    A key that has only one value is left out, unless `every_key` is set.
    """
    count, responses = 1 if terms is None else len(terms), model.responses.width
    total = model.fits * responses * count
    shape = (model.fits, responses, count)
    fit, response, term = np.unravel_index(np.arange(min(total, most or total)), shape)
    columns: dict[str, Any] = {}
    if model.batch or every_key:
        columns["fit"] = fit if model.groups is None else model.groups[fit]
        if most is not None and model.groups is not None:  # labels are shown in full
            columns["fit"] = as_objects(columns["fit"])
    if model.many or every_key:
        names = model.responses.labels
        columns["response"] = response if names is None else _labelled(names, response, most)
    if terms is not None:
        columns[item] = _labelled(terms, term, most)
    for name, array in arrays.items():
        home = device_of(array)
        array = home.xp.asarray(array)
        own = count if math.prod(array.shape) == total else 1  # a value for the whole fit repeats
        with home.activate():
            array = home.xp.reshape(array, (model.fits, own, responses))
            if most is not None:
                columns[name] = to_host(pick(array, fit, term % own, response))
                continue
        columns[name] = np.broadcast_to(to_host(array).mT, shape).flatten()
    return columns


def _labelled(names: Sequence[Any], codes: np.ndarray, most: int | None) -> Any:
    labels = np.fromiter(names, object, len(names))
    if most is not None:
        return labels[codes]
    import pandas as pd

    return pd.Index(labels.tolist()).array.take(codes)  # far quicker than converting each row


def check_size(model: Model, home: Device) -> None:
    terms = model.layout.width + model.intercept
    if terms > model.rows and not model.batch:
        raise _too_few_rows(model, model.rows)
    if terms > MAX_TERMS:
        raise ValueError(
            f"The model has {terms:,} terms, and ols takes at most {MAX_TERMS:,}.{_widest(model)} "
            "Use screen_and_fit to choose among them, or scan to test one at a time."
        )
    needed = COEFFICIENT_BYTES * model.fits * terms * max(model.responses.width, terms // 6)
    if needed > ALWAYS_FITS_BYTES:  # small fits spare themselves the question
        check_room(
            f"{plural(model.fits, 'design')} of {plural(terms, 'term')}, each with "
            f"{plural(model.responses.width, 'response')},",
            needed,
            home,
            "Fit them in portions, or use scan_hits to test single columns and keep only the hits.",
        )


def _widest(model: Model) -> str:
    term = max(model.layout.grouped or (), key=lambda term: len(term.columns), default=None)
    if term is None or 2 * len(term.columns) < model.layout.width or len(term.columns) < 10:
        return ""
    return (
        f" {term.name!r} alone has {len(term.columns):,}: if it holds numbers stored as text, "
        "convert it, and if it is an identifier, drop it."
    )


def _too_few_rows(model: Model, rows: int) -> ValueError:
    lost = f" without a missing value or zero weight (of {model.rows:,})" * (rows < model.rows)
    remedy = "Drop the columns with the most gaps, or use" if lost else "Use"
    return ValueError(
        f"The model has {plural(len(model.names), 'term')} but only {plural(rows, 'row')}{lost}, "
        f"so it has no unique fit.{_widest(model)} {remedy} screen_and_fit to choose among the "
        "columns."
    )


def report(estimates: Estimates) -> None:
    """Raise for a lone fit that failed. Otherwise warn once, of all that is not plain."""
    model, design, home = estimates.model, estimates.design, estimates.home
    with home.activate():
        if not any_true(design.status):
            return
        status = to_host(estimates.by_response(design.status))
        status = np.broadcast_to(status, estimates.response.rss.shape)
        if not model.batch and (status == FitStatus.TOO_FEW_ROWS).all():
            raise _too_few_rows(model, int(home.xp.max(design.n_obs)))
        causes = {one: int((status == one).sum()) for one in FitStatus if one}
        fitted = (design.status < int(FitStatus.TOO_FEW_ROWS))[:, :, None]
        notes = []
        if names := _named(model, ~design.kept & fitted):
            notes.append(
                f"Aliased, being constant or a combination of earlier columns: {names}. The "
                "results are NaN there, and otherwise those of the fit without."
            )
        size = design.kept.shape[2]
        factor = home.xp.reshape(design.kept_factor(), (-1, size, size))
        inflation = home.xp.reshape(row_dots(factor, factor), design.kept.shape) * design.squares
        if names := _named(model, inflation > NEARLY_DEPENDENT / size):
            notes.append(
                f"Nearly dependent on the other columns, and so poorly determined: {names}. Centre "
                "before taking powers, use poly(), or drop a column."
            )
    if causes[FitStatus.NO_RESIDUAL_DF]:
        why = "as many terms as rows" + " or a single cluster" * model.clustered
        notes.append(f"With {why} there are no standard errors.")
    if causes[FitStatus.TOO_FEW_ROWS]:
        notes.append("With fewer rows than terms all results are NaN.")
    if status.size > 1:
        counts = ", ".join(f"{count:,} {describe(one)}" for one, count in causes.items() if count)
        notes.insert(
            0, f"{sum(causes.values()):,} of {status.size:,} fits have a status: {counts}."
        )
    warn(" ".join(notes))


def describe(status: int) -> str:
    return FitStatus(status).name.lower().replace("_", " ")


def _named(model: Model, flagged: Array) -> str:
    """The terms that are flagged in any fit, for an array (fits, patterns, 1 + p)."""
    anywhere = np.max(to_host(flagged), axis=(0, 1))[1:]
    return some(np.array(model.layout.names, dtype=object)[anywhere])


def _by_term(fit: "OLSResult", level: float, *more: str) -> dict[str, Any]:
    ends = fit.conf_int(level)
    return {
        **{name: getattr(fit, name) for name in ("coef", "stderr", "tvalue", *more)},
        "lower": ends[..., 0],
        "upper": ends[..., 1],
    }


def frame(fit: "OLSResult", level: float) -> "pd.DataFrame":
    import pandas as pd

    arrays = _by_term(fit, level, "pvalue", "log_pvalue")
    arrays.update({name: getattr(fit, name) for name in ("aliased", "n_obs", "status")})
    model = fit._estimates.model
    columns = long_table(model, model.names, arrays, every_key=True)
    statuses = [describe(status) for status in FitStatus]
    columns["status"] = pd.Categorical.from_codes(columns["status"], statuses)
    return pd.DataFrame(columns, copy=False)


def table(fit: "OLSResult") -> Table:
    model = fit._estimates.model
    count, terms = model.fits * model.responses.width, len(model.names)
    most = (
        SHOWN_TERMS if count == 1 else min(max(SHOWN_AMONG_MANY // terms, 2) * terms, SHOWN_TERMS)
    )
    columns = long_table(model, model.names, _by_term(fit, 0.95, "log_pvalue"), most)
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
    if count * terms > most:
        footer.append(f"and {count * terms - most:,} more rows; to_frame() has them all")
    if count == 1 and (aliased := to_host(fit.aliased).sum()):
        footer.append(f"NaN marks {plural(int(aliased), 'aliased term')}.")
    lacking = np.isnan(columns["stderr"]) & ~np.isnan(columns["coef"])
    if lacking.any() and not (to_host(fit.status) >= FitStatus.NO_RESIDUAL_DF).any():
        footer.append(
            f"A term whose {fit.cov} error vanishes has none: the fit leaves it no residuals."
        )
    if fit._estimates.design.rare is not None and to_host(fit._estimates.design.rare).any():
        footer.append("A term with under 5 rows off its commonest value has no p-value.")
    return Table(_title(fit), _single(fit) if count == 1 else _many(fit), columns, footer)


def _title(fit: "OLSResult") -> str:
    model = fit._estimates.model
    subject = getattr(model.layout.recipe, "text", None)
    if subject is None and not model.many and model.responses.labels:
        subject = model.responses.labels[0]
    method = "Weighted least squares" if model.weighted else "Least squares"
    return f"{method}: {''.join(map(format_cell, subject))}" if subject else method


def _setting(fit: "OLSResult", left_out: str) -> str:
    return f"{left_out}, {plural(len(fit.names), 'term')}, {fit.cov} errors, on {fit.device}"


def _single(fit: "OLSResult") -> list[str]:
    model, overall = fit._estimates.model, fit._overall

    def number(array: Any) -> Any:
        return to_host(array).item()

    def shown(name: str) -> str:
        return format_cell(number(getattr(fit, name)))

    used = number(fit.n_obs)
    rows = plural(used, "row") + f" ({model.rows - used:,} left out)" * (used < model.rows)
    if model.clustered and (df := number(fit._estimates.design.df_test)) > 0:
        rows += f" in {int(df) + 1:,} clusters"
    r2 = "R2" if model.intercept else "uncentred R2"
    lines = [
        _setting(fit, rows),
        f"sigma {shown('sigma')} on {number(fit.df_resid):,} df, {r2} {shown('r2')} "
        f"(adjusted {shown('adj_r2')}), AIC {shown('aic')}, BIC {shown('bic')}",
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
    lines = [_setting(fit, f"{' x '.join(parts)}, {rows}")]
    if np.isfinite(r2).any():
        low, middle, high = np.nanquantile(r2, [0, 0.5, 1])
        lines.append(f"R2 from {low:.3g} to {high:.3g}, median {middle:.3g}")
    if status.any():
        counts = enumerate(np.bincount(status.reshape(-1)))
        lines.append("status: " + ", ".join(f"{n:,} {describe(one)}" for one, n in counts if n))
    return lines
