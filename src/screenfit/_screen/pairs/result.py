"""The result of `screen_pairs`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._backend import Array, to_host
from ..._data import check_choice
from ..._report import SHOWN_ROWS, FeatureResult, Table, format_pvalues, plural
from ..._stats import CORRECTIONS, adjust
from ..result import Setting

if TYPE_CHECKING:
    import pandas as pd

SIDES = ("first", "second")
COLUMNS = (*SIDES, "statistic", "df", "pvalue", "log_pvalue", "n_obs")


@dataclass(frozen=True, eq=False, repr=False)
class PairHits(FeatureResult):
    """The best pairs of features, smallest p-value first and ties by position.

    Attributes
    ----------
    first, second
        The pair's column positions in X, the lower one first.
    statistic, df, pvalue, log_pvalue, n_obs
        The likelihood ratio G with its degrees of freedom, the p-value and its natural log, and
        the rows on which both features and y are present.
    test
        The test that was asked for.
    n_tests
        The pairs that were searched: all those of two features that vary.
    """

    first: Array
    second: Array
    statistic: Array
    df: Array
    pvalue: Array
    log_pvalue: Array
    n_obs: Array
    n_tests: int
    test: str
    device: str
    _setting: Setting

    def __len__(self) -> int:
        return int(self.first.shape[0])

    def adjusted(self, method: str = "bh") -> Array:
        """P-values adjusted for all `n_tests`, by "bh", "holm" or "bonferroni".

        "bh" is an upper bound: the pairs that were not kept could only lower it.
        """
        check_choice("method", method, CORRECTIONS)
        return adjust(self.pvalue, method, tests=self.n_tests)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each pair: the features' names, the test, and each feature's place.

        That is its position in X and, for a .bed file, its chromosome, base pair and alleles.
        """
        import pandas as pd

        columns = self._columns(slice(None))
        for side in SIDES:
            at = to_host(getattr(self, side))
            place = {"position": at} | self._legend.loci_at(at)
            columns |= {f"{side}_{name}": values for name, values in place.items()}
        return pd.DataFrame(columns)

    def _columns(self, some: slice) -> dict[str, np.ndarray]:
        columns = {name: to_host(getattr(self, name))[some] for name in COLUMNS}
        return columns | {name: self._legend.names_at(columns[name]) for name in SIDES}

    def _table(self) -> Table:
        columns: dict[str, Any] = self._columns(slice(SHOWN_ROWS))
        columns["pvalue"] = format_pvalues(columns.pop("log_pvalue"))
        passing = np.count_nonzero(to_host(self.pvalue) * self.n_tests <= 0.05)
        footer = f"{passing:,} of the {len(self):,} kept pass Bonferroni at 0.05."
        if len(self) > SHOWN_ROWS:
            footer += f" These are the best {SHOWN_ROWS}; to_frame() has all."
        title = f"{self.test.title()} test of {plural(self.n_tests, 'pair')}"
        return Table(title, self._setting.header(f"on {self.device}"), columns, [footer])
