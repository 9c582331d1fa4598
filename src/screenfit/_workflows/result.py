"""The result of `screen_and_fit`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._backend import Array, device_of, t_quantile, to_host
from .._data import check_fraction
from .._ols import LogitResult, OLSResult
from .._report import (
    SHOWN_ROWS,
    Formatted,
    Result,
    Table,
    format_cell,
    format_label,
    format_pvalues,
    names_at,
    plural,
)
from .._screen import ScreenResult
from .model import SplitModel

SHOWN_DOUBTFUL = 3


@dataclass(frozen=True, eq=False, repr=False)
class ScreenFitResult(Result):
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
    def names(self) -> np.ndarray:
        """The column names on the host; "x0", "x1" and so on if X has none."""
        return self.screen.names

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

    def to_frame(self) -> Any:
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
                **self.screen._setting.loci.columns(),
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
        names, proxy = self.screen._setting.names, to_host(self.proxy)
        effects = np.c_[to_host(self.coef), to_host(self.conf_int())][best]
        effect = "coef"
        if isinstance(self.fit, LogitResult):
            effect, effects = "odds_ratio", np.exp(np.minimum(effects, 700.0))
        columns: dict[str, Any] = {"feature": names_at(names, best)}
        for name, values in zip((effect, "2.5%", "97.5%"), effects.T.tolist(), strict=True):
            columns[name] = [Formatted("" if one != one else format_cell(one, 3)) for one in values]
        columns["pvalue"] = format_pvalues(to_host(self.log_pvalue)[best])
        footer = ["pvalue allows for the search through all features."]
        if self.splits > 1:
            columns["frequency"] = to_host(self.frequency)[best]
            footer[0] += " frequency is the share of splits that chose one."
        copies = [names_at(names, np.flatnonzero(proxy == one)) for one in best]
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
