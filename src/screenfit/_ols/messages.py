"""The errors and the one warning about fits that are too large, or that fail in some way."""

import numpy as np

from .._backend import Array, Device, any_true, to_host
from .._data import check_room, some, warn
from .._linear import NEARLY_DEPENDENT, Estimates, FitStatus, Model
from .._report import plural

MAX_TERMS = 20_000  # each terms x terms matrix then takes 3.2 GB
COEFFICIENT_BYTES = 50  # with its tests


def check_size(model: Model, home: Device) -> None:
    """Refuse, before any work, a model that has no unique fit or whose results are too large."""
    terms = model.layout.width + model.intercept
    if terms > model.rows and not model.batch:
        raise _too_few_rows(model, model.rows)
    if terms > MAX_TERMS:
        raise ValueError(
            f"The model has {terms:,} terms, and ols takes at most {MAX_TERMS:,}.{_widest(model)} "
            "Use screen_and_fit to choose among them, or scan to test one at a time."
        )
    needed = COEFFICIENT_BYTES * model.fits * terms * max(model.responses.width, terms // 6)
    needed += 8 * model.fits * model.levels * (terms + model.responses.width + 2)
    check_room(
        f"{plural(model.fits, 'design')} of {plural(terms + model.levels, 'term')}, each with "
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
        "convert it, and if it labels groups of rows, pass it in absorb= instead."
    )


def _too_few_rows(model: Model, rows: int) -> ValueError:
    if model.effects and rows < model.rows:
        return ValueError(
            f"Only {rows:,} of the {model.rows:,} rows are complete and share their levels of "
            f"{some(list(model.effects))} with other rows, which is too few for a fit. A factor "
            "with a level for nearly every row cannot be absorbed."
        )
    lost = f" without a missing value or zero weight (of {model.rows:,})" * (rows < model.rows)
    remedy = "Drop the columns with the most missing values, or use" if lost else "Use"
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
            effects = " and the fixed effects" * bool(model.effects)
            notes.append(
                f"Aliased, being constant or a combination of earlier columns{effects}: {names}. "
                "The results are NaN there, and otherwise those of the fit without."
            )
        if design.confounded is not None and any_true(design.confounded):
            anywhere = np.max(to_host(design.confounded), axis=(0, 1))[1:]
            terms = [term.name for term in model.layout.terms if anywhere[term.columns].any()]
            notes.append(
                f"Coefficients of {some(terms)} are NaN too, since they would depend on which "
                "level is aliased: a reference level is absent, or one term determines another. "
                "Choose another reference, drop that term, or write a * b in place of a:b."
            )
        if names := _named(model, design.inflation() > NEARLY_DEPENDENT / design.kept.shape[2]):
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
    """A status in plain words."""
    return FitStatus(status).name.lower().replace("_", " ")


def _named(model: Model, flagged: Array) -> str:
    """The terms that are flagged in any fit, for an array (fits, patterns, 1 + p)."""
    anywhere = np.max(to_host(flagged), axis=(0, 1))[1:]
    return some(np.array(model.layout.names, dtype=object)[anywhere])
