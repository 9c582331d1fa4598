"""The result of `screen(top=...)`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._backend.devices import Array, Device, to_host
from .._input.checks import check_choice
from .._input.subset import match_columns, take_columns
from .._report.display import Result
from .._report.tables import Table, plural
from .methods import METHODS
from .prune import NO_PROXY
from .result import PER_FEATURE, ScreenResult
from .scores import Kept

SHARED = (*PER_FEATURE, "perm_pvalue", "names", "enriched", "method", "rank_by", "device")


@dataclass(frozen=True, eq=False, repr=False)
class ScreenHits(Result):
    """The best features of a screen, best first: entry i is the feature of rank i + 1.

    `score`, `statistic`, `df`, `pvalue`, `log_pvalue`, `perm_pvalue`, `n_obs`, `n_levels`,
    `binned`, `names` and `enriched` are as in `ScreenResult`, with an entry for each of them.

    Attributes
    ----------
    feature, selected
        Column positions in X: of each entry, and of the features that `keep` chose among them.
    proxy
        With `prune`, the column that stands for each skipped entry, and otherwise -1.
    n_features, n_tests
        How many features were screened, and how many of them could be tested.
    """

    feature: Array
    selected: Array
    proxy: Array | None
    n_features: int
    n_tests: int
    _best: ScreenResult  # as if X had only these columns, in this order
    _adjusted: dict[str, Array]
    _names: np.ndarray | None  # of all columns

    @classmethod
    def assemble(cls, home: Device, best: ScreenResult, kept: Kept, width: int) -> "ScreenHits":
        """`best` still has the names of all columns."""
        positions, setting = kept.positions, best._setting
        proxy = best.proxy
        if proxy is not None:
            proxy = home.put(np.append(positions, NO_PROXY)[to_host(proxy)])  # -1 is the last
        return cls(
            home.put(positions),
            home.put(positions[to_host(best.selected)]),
            proxy,
            width,
            kept.tested,
            replace(best, _setting=setting._replace(names=best._names_at(positions), cut=kept.cut)),
            {method: home.put(values) for method, values in kept.adjusted.items()},
            setting.names,
        )

    def __getattr__(self, name: str) -> Any:
        if name not in SHARED:
            raise AttributeError(f"'ScreenHits' object has no attribute {name!r}")
        return getattr(self._best, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *SHARED]

    def __len__(self) -> int:
        return int(self.feature.shape[0])

    def adjusted(self, method: str = "bh") -> Array:
        """As `ScreenResult.adjusted`, and equal to it: every feature that was tested counts."""
        among_best = self._best.adjusted(method)  # which refuses what this screen cannot give
        if method == "maxT":
            return among_best
        return self._adjusted[method] + 0.0  # a copy, which the caller may change

    def transform(self, X: Any) -> Any:
        """The selected columns of X, best first, in X's own container. Frames match by name."""
        selected = to_host(self.selected)
        return take_columns(X, match_columns(X, selected, self.n_features, self._names))

    def to_frame(self) -> Any:
        """A pandas frame with a row for each of the best features, indexed by its column in X."""
        return self._best.to_frame().set_index(to_host(self.feature))

    def plot(self, kind: str = "scores", **options: Any) -> Any:
        """Draw the ranked scores. The other plots need every feature."""
        check_choice("kind", kind, ["scores"])
        return self._best.plot(kind, **options)

    def _table(self) -> Table:
        chosen, total = self.selected.shape[0], plural(self.n_features, "feature")
        return replace(
            self._best._table(),
            title=f"{METHODS[self.method].title}: {chosen:,} of {total} selected",
            footer=[f"to_frame() has the best {len(self):,} of {self.n_tests:,} that were tested."],
        )
