"""A fit as a printed table and as a long frame."""

from typing import TYPE_CHECKING, Any

import numpy as np

from .._backend.devices import to_host
from .._report.tables import Table, format_cell, format_pvalues, plural
from .diagnosis import describe
from .estimates import FitStatus
from .labels import long_table

if TYPE_CHECKING:
    import pandas as pd

    from .result import OLSResult

SHOWN_TERMS = 40
SHOWN_AMONG_MANY = 12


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
