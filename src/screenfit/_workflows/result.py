"""The result of `screen_and_fit`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._backend import Array, to_host
from .._ols import OLSResult
from .._report import (
    SHOWN_ROWS,
    Formatted,
    Result,
    Table,
    format_cell,
    format_label,
    format_pvalues,
    plural,
)
from .._screen import NO_PROXY, ScreenResult


class FirstSplit(NamedTuple):
    """On the host, one entry for each feature that the first split selected."""

    selected: np.ndarray
    terms: np.ndarray
    log_pvalue: np.ndarray
    log_alone: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class ScreenFitResult(Result):
    """Tests of the features that screening chose, made on rows that it did not see.

    Attributes
    ----------
    pvalue, log_pvalue
        For each input feature, adjusted for the whole family; 1 if it was not selected or tested.
    frequency
        For each input feature, the share of splits that selected it.
    coef
        For each input feature, its coefficient (the median, over the splits that fitted it). NaN
        if it was not fitted, or has several dummies: see `fit` for those.
    proxy
        For each input feature, the one that stands for it if it was pruned, and otherwise -1.
    selected, significant
        Positions of the features that any split selected, smallest p-value first, and of those
        with `pvalue <= alpha`.
    screen, fit
        The two steps of the first split, with p-values that are not adjusted.
    screening_rows, fitting_rows
        The positions of the rows that those two steps used.
    """

    pvalue: Array
    log_pvalue: Array
    frequency: Array
    coef: Array
    proxy: Array
    selected: Array
    significant: Array
    screen: ScreenResult
    fit: OLSResult
    screening_rows: Array
    fitting_rows: Array
    splits: int
    alpha: float
    device: str
    _first: FirstSplit
    _header: tuple[str, ...]
    _footer: tuple[str, ...]

    @property
    def names(self) -> np.ndarray:
        """The column names on the host; "x0", "x1" and so on if X has none."""
        return self.screen.names

    def to_frame(self) -> Any:
        """A pandas frame with a row for each feature, in input order.

        `terms`, `raw_pvalue` (beside the other selected features) and `alone_pvalue` (beside the
        covariates only) describe the first split, and are not adjusted.
        """
        import pandas as pd

        every, frequency = np.arange(self.pvalue.shape[0]), to_host(self.frequency)
        first = self._of_first_split(every)
        return pd.DataFrame(
            {
                "feature": self.names,
                "selected": frequency > 0,
                "significant": to_host(self.pvalue) <= self.alpha,
                "pvalue": to_host(self.pvalue),
                "log_pvalue": to_host(self.log_pvalue),
                "frequency": frequency,
                "coef": to_host(self.coef),
                "terms": first.terms,
                "raw_pvalue": np.exp(first.log_pvalue),
                "alone_pvalue": np.exp(first.log_alone),
                "proxy": np.append(self.names, [None])[to_host(self.proxy)],  # -1 is the None
            }
        )

    def _of_first_split(self, positions: np.ndarray) -> FirstSplit:
        first = self._first
        place = np.full(self.pvalue.shape[0], -1)
        place[first.selected] = np.arange(len(first.selected))
        blanks = (NO_PROXY, 0, np.nan, np.nan)
        return FirstSplit(
            *(np.append(one, gap)[place[positions]] for one, gap in zip(first, blanks, strict=True))
        )

    def _table(self) -> Table:
        hits, chosen = self.significant.shape[0], self.selected.shape[0]
        best = to_host(self.selected)[: min(max(SHOWN_ROWS, hits), 2 * SHOWN_ROWS)]
        first, proxy = self._of_first_split(best), to_host(self.proxy)
        coef = to_host(self.coef)[best]
        columns: dict[str, Any] = {"feature": self.screen._names_at(best)}
        if self.splits > 1:
            columns["frequency"] = to_host(self.frequency)[best]
        elif (first.terms != 1).any():
            columns["terms"] = first.terms
        if not np.isnan(coef).all():
            columns["coef"] = _without_nan([format_cell(one) for one in coef.tolist()])
        columns["pvalue"] = format_pvalues(to_host(self.log_pvalue)[best])
        if self.splits == 1:
            columns["raw_pvalue"] = _without_nan(format_pvalues(first.log_pvalue))
        columns["alone_pvalue"] = _without_nan(format_pvalues(first.log_alone))
        copies = [self.screen._names_at(np.flatnonzero(proxy == one)) for one in best]
        if any(map(len, copies)):
            columns["stands_for"] = [_listed(names) for names in copies]

        raw = "the others are not" if self.splits == 1 else "alone_pvalue (first split) is not"
        footer = [f"pvalue is adjusted for the whole family of features; {raw}.", *self._footer]
        if len(best) < chosen:
            footer.insert(0, f"The best {len(best)} of {chosen:,} selected; to_frame() has all.")
        title = (
            f"Screen and fit: {hits:,} of {plural(len(proxy), 'feature')} significant at "
            f"{self.alpha:g}"
        )
        return Table(title, self._header, columns, footer)


def _listed(names: np.ndarray) -> str:
    more = f" and {len(names) - 2:,} more" if len(names) > 3 else ""
    return ", ".join(map(format_label, names[:2] if more else names)) + more


def _without_nan(cells: list[Any]) -> list[Formatted]:
    return [Formatted("" if cell == "NaN" else cell) for cell in cells]
