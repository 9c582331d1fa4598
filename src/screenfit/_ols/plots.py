"""Picks out the arrays of one fit for its plots."""

from typing import TYPE_CHECKING, Any

import numpy as np

from .._backend import Array, to_host
from .._data import check_choice, check_flag
from .._report import AS_TEXT, as_text, plots
from .terms import find_terms

if TYPE_CHECKING:
    from .result import OLSResult

# Each diagnostic plot, and the attributes of the result that it takes.
DIAGNOSTICS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "residuals": (plots.residuals_by_fit, ("fitted", "residuals")),
    "qq": (plots.normal_qq, ("studentized_residuals",)),
    "leverage": (plots.influence, ("leverage", "studentized_residuals", "cooks_distance")),
}


def plot_fit(result: "OLSResult", kind: str, fit: Any, response: Any, **options: Any) -> Any:
    check_choice("kind", kind, ["coefficients", *DIAGNOSTICS])
    model = result._estimates.model
    at = plots.position_of("fit", fit, model.groups, model.fits)
    responses = model.responses.width
    column = plots.position_of("response", response, model.responses.labels, responses)
    ax = _draw(result, kind, at, column, **options)
    which = [
        f"{noun} {as_text(position if labels is None else labels[position])}"
        for noun, position, labels, count in [
            ("fit" if model.groups is None else "group", at, model.groups, model.fits),
            ("response", column, model.responses.labels, responses),
        ]
        if count > 1
    ]
    if which:
        ax.set_title(", ".join(which), loc="left", size="medium", **AS_TEXT)
    return ax


def _draw(result: "OLSResult", kind: str, at: int, column: int, **options: Any) -> Any:
    model = result._estimates.model
    responses = model.responses.width
    if kind == "coefficients":
        level, terms = options.setdefault("level", 0.95), len(result.names)
        hidden = not check_flag("intercept", options.pop("intercept", False))
        chosen = np.arange(int(hidden and model.intercept and terms > 1), terms)
        if (named := options.pop("terms", None)) is not None or not terms:
            chosen = find_terms(model, [] if named is None else named)
        coef = to_host(result.coef).reshape(-1, terms, responses)[at, chosen, column]
        ends = to_host(result.conf_int(level)).reshape(-1, terms, responses, 2)[at, chosen, column]
        return plots.coefficients(coef, ends, np.array(result.names, object)[chosen], **options)

    groups = result._inputs().groups

    def own_rows(array: Array) -> np.ndarray:
        values = to_host(array).reshape(model.fits if groups is None else 1, model.rows, -1)
        values = values[at % len(values), :, column % values.shape[2]]  # leverage may be shared
        return values if groups is None else np.where(groups.codes == at, values, np.nan)

    draw, fields = DIAGNOSTICS[kind]
    if kind == "residuals" and model.weighted:  # raw residuals are meant to differ in spread
        fields, options["name"] = ("fitted", "standardized_residuals"), "standardised residual"
    return draw(*(own_rows(getattr(result, name)) for name in fields), **options)
