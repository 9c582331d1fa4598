"""The F tests of a fit as a result, and the covariance matrix that they rest on."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from .._backend import Array, pick
from .._data import ALL
from .._linear import Estimates, Model, WaldTest, wald
from .._report import SHOWN_ROWS, Result, Table, format_pvalues
from .summary import long_table

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("sum_sq", "statistic", "df_num", "df_denom", "pvalue", "log_pvalue")


@dataclass(frozen=True, eq=False, repr=False)
class FTest(Result):
    """F tests: one for each fit and response, and in `anova` for each of `names` too.

    `statistic`, `df_num`, `df_denom`, `pvalue` and `log_pvalue` have one shape. `sum_sq` is what
    the constraints add to the residual sum of squares. A test that cannot be made is NaN.
    """

    statistic: Array
    df_num: Array
    df_denom: Array
    pvalue: Array
    log_pvalue: Array
    sum_sq: Array
    names: tuple[str, ...] | None
    _title: str = field(kw_only=True)
    _model: Model = field(kw_only=True)

    def _columns(self, most: int | None = None) -> Mapping[str, Any]:
        arrays = {name: getattr(self, name) for name in COLUMNS}
        return long_table(self._model, self.names, arrays, most)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each test."""
        import pandas as pd

        return pd.DataFrame(self._columns())

    def _table(self) -> Table:
        columns = dict(self._columns(max(SHOWN_ROWS, len(self.names or ()))))
        columns["pvalue"] = format_pvalues(columns.pop("log_pvalue"))
        hidden = int(np.prod(self.statistic.shape)) - len(columns["pvalue"])
        footer = [f"and {hidden:,} more; to_frame() has them all"] if hidden else []
        return Table(self._title, [], columns, footer)


def collect_tests(
    estimates: Estimates, tests: WaldTest, title: str, names: tuple[str, ...] | None = None
) -> FTest:
    """The result for tests shaped (fits, responses, names), with a last axis of 1 without names."""
    xp = estimates.home.xp
    tests = WaldTest(*xp.broadcast_arrays(*tests))
    dfs = (xp.astype(xp.where(df > 0, df, 0.0), xp.int64) for df in (tests.df_num, tests.df_denom))
    shaped = (
        estimates.public(one[:, :, 0]) if names is None else estimates.public(one, lead=1)
        for one in (tests.sum_sq, tests.statistic, *dfs, *tests.tails())
    )
    return FTest(
        **dict(zip(COLUMNS, shaped, strict=True)), names=names, _title=title, _model=estimates.model
    )


def classical_test(estimates: Estimates, sum_sq: Array, df_num: Array) -> WaldTest:
    """The F test of a sum of squares (fits, responses) that `df_num` columns explain."""
    xp, df = estimates.home.xp, estimates.by_response(estimates.design.df_test)
    statistic = xp.where(df_num > 0, sum_sq / df_num / estimates.response.noise, xp.nan)
    return WaldTest(*(one[:, :, None] for one in (statistic, df_num, df, sum_sq, statistic)))


def covariance(estimates: Estimates) -> Array:
    """The coefficients' covariance (fits, responses, terms, terms), NaN where one is aliased."""
    home, response, first = estimates.home, estimates.response, int(not estimates.model.intercept)
    xp, outer = home.xp, estimates.by_response(estimates.design.outer())
    if response.meats is None:
        matrix = outer @ outer.mT * response.noise[:, :, None, None]
    else:
        matrix = outer @ response.meats[:, :, -1, :, :] @ outer.mT
    # Guarded errors are the largest of several, which only adds to the diagonal.
    variance = response.stderr[:, :, :, None] * response.stderr[:, :, None, :]
    matrix = xp.where((home.eye(outer.shape[2]) > 0) | xp.isnan(variance), variance, matrix)
    return matrix[:, :, first:, first:]


def overall_test(estimates: Estimates) -> FTest:
    """Whether every coefficient but the intercept is 0."""
    width, xp = estimates.model.layout.width, estimates.home.xp
    if estimates.covariance.is_robust and width:
        test = wald(estimates, np.arange(1, width + 1)[None, :])
    else:
        kept = xp.astype(estimates.by_response(estimates.design.kept), xp.float64)
        test = classical_test(estimates, estimates.response.ess, xp.sum(kept[:, :, 1:], axis=2))
    return collect_tests(estimates, test, "Overall F test")


def type_two_tests(estimates: Estimates) -> FTest:
    """Each term after all the others, except those that contain it."""
    xp, terms = estimates.home.xp, estimates.model.layout.terms
    if not terms:
        raise ValueError("anova needs a model with a term besides the intercept.")
    containing = estimates.model.layout.containing()
    alike = defaultdict(list)  # tests of the same size are made together
    for at, term in enumerate(terms):
        above = containing.get(term, [])
        alike[len(term.columns), len(above)].append((at, term.columns, above))
    places, found = [], []
    for tests in alike.values():
        order, columns, given = map(np.array, zip(*tests, strict=True))
        found.append(wald(estimates, 1 + columns, 1 + given if given.size else None))
        places += order.tolist()
    joined = (xp.concat(one, axis=2) for one in zip(*found, strict=True))
    in_order = WaldTest(*(pick(one, ALL, ALL, np.argsort(places)) for one in joined))
    title = f"Analysis of variance (type II), {estimates.covariance.name} covariance"
    return collect_tests(estimates, in_order, title, tuple(term.name for term in terms))
