"""The results of `screen`: of every feature, or of the best ones alone."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._backend import Array, Device, device_of, read_only, to_host
from .._data import Legend, check_choice, match_columns, take_columns
from .._report import (
    SHOWN_ROWS,
    FeatureResult,
    Table,
    as_objects,
    format_pvalues,
    plural,
)
from .._stats import CORRECTIONS, adjust
from .job import ScreenJob
from .methods import METHODS
from .methods.method import Method
from .prune import NO_PROXY
from .scores import NO_CLASS, Findings, Kept

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

PER_FEATURE = ("score", "statistic", "df", "pvalue", "log_pvalue", "n_obs", "n_levels", "binned")

SHARED = (*PER_FEATURE, "perm_pvalue", "enriched", "method", "rank_by", "device")
RANKED_BY = {"score": "score", "tail": "strength of evidence"}


class Setting(NamedTuple):
    """What the result of a screen, of markers or of pairs knows of its input."""

    rows: int
    rows_used: int
    notes: tuple[str, ...]  # how the input was read
    class_labels: np.ndarray
    cut: int | None = None  # the columns cut into intervals, if the result lacks some columns

    def header(self, how: str, missing: str = "y") -> list[str]:
        """The lines under a printed result's title. `missing` is what a row may have lacked."""
        lines = [f"{plural(self.rows_used, 'row')}, {how}", "; ".join(self.notes)]
        if lost := self.rows - self.rows_used:
            lines.append(f"{plural(lost, 'row')} left out for a missing {missing}")
        return lines


@dataclass(frozen=True, eq=False, repr=False)
class ScreenResult(FeatureResult):
    """Scores and tests of every feature, in input order, and the features that were kept.

    Attributes
    ----------
    score, statistic, df
        The method's score, and its textbook statistic with the degrees of freedom.
    pvalue, log_pvalue
        `log_pvalue` is the natural log, finite where `pvalue` underflows.
    perm_pvalue
        (1 + b) / (1 + B), for b of B permutations that match the statistic; None without them.
    n_obs, n_levels, binned
        The rows and levels of each table, and whether the column was cut into intervals.
    ranking, selected
        Column positions, best first and ties by position.
    proxy
        With `prune`, the selected feature that stands for each skipped one, and otherwise -1.
    method, rank_by
        The method, and whether features were ranked by their "score" or their chi-square "tail".
    """

    score: Array
    statistic: Array
    df: Array
    pvalue: Array
    log_pvalue: Array
    perm_pvalue: Array | None
    n_obs: Array
    n_levels: Array
    binned: Array
    ranking: Array
    selected: Array
    proxy: Array | None
    method: str
    rank_by: str
    device: str
    _enriched: Array
    _testable: Array
    _max_t: Array | None
    _setting: Setting
    _rule: str = ""  # a sentence on how the selected features were chosen

    @classmethod
    def assemble(
        cls,
        job: ScreenJob,
        found: Findings,
        method: Method,
        rank_by: str,
        ranking: Array,
        selected: Array,
        proxy: np.ndarray | None,
    ) -> "ScreenResult":
        scores, home, rows = found.scores, job.source.home, len(found.used)
        perm_pvalue, max_t = found.shuffled or (None, None)
        arrays = scores._asdict() | {"pvalue": device_of(ranking).xp.exp(scores.log_pvalue)}
        arrays = {name: arrays[name] for name in PER_FEATURE}
        arrays |= {"ranking": ranking, "selected": selected, "proxy": proxy, "_max_t": max_t}
        arrays |= {"perm_pvalue": perm_pvalue, "_enriched": scores.enriched}
        arrays |= {"_testable": scores.testable}
        arrays = {name: one if one is None else home.put(one) for name, one in arrays.items()}
        return cls(
            **arrays,
            method=method.name,
            rank_by=rank_by,
            device=job.scheduler.device.name,
            _setting=Setting(rows, int(found.used.sum()), found.notes, found.class_labels),
            _legend=job.source.legend,
        )

    @cached_property
    def enriched(self) -> np.ndarray:
        """On the host, the class in which each feature has the highest mean, or None.

        For levels in no order, it is the class most over-represented in the last of them.
        """
        return read_only(self._classes_of(to_host(self._enriched)))

    def adjusted(self, method: str = "bh") -> Array:
        """P-values adjusted by "bh", "holm", "bonferroni" or, after permutations, "maxT"."""
        check_choice("method", method, (*CORRECTIONS, "maxT"))
        if method == "maxT" or not self._method.has_pvalues:
            self._need_permutations(f"adjusted({method!r})")
        if method == "maxT":
            return self._max_t
        return adjust(self.pvalue if self._method.has_pvalues else self.perm_pvalue, method)

    def transform(self, X: Any) -> Any:
        """The selected columns of X, best first, in X's own container. Frames match by name."""
        return take_columns(X, match_columns(X, to_host(self.selected), self._legend))

    def to_frame(self) -> "pd.DataFrame":
        """A pandas frame with a row for each feature, in input order."""
        import pandas as pd

        width = self.score.shape[0]
        rank, selected = np.empty(width, np.int64), np.zeros(width, bool)
        rank[to_host(self.ranking)] = np.arange(1, width + 1)
        selected[to_host(self.selected)] = True
        columns = {"feature": self.names, **self._legend.loci}
        columns |= {"rank": rank, "selected": selected}
        columns |= {name: to_host(getattr(self, name)) for name in PER_FEATURE}
        columns["enriched"] = self.enriched
        if self._max_t is not None:
            columns |= {
                "perm_pvalue": to_host(self.perm_pvalue),
                "maxT_pvalue": to_host(self._max_t),
            }
        if self.proxy is not None:
            columns["proxy"] = np.append(self.names, [None])[to_host(self.proxy)]  # -1 is the None
        return pd.DataFrame(columns)

    def plot(self, kind: str = "scores", **options: Any) -> "Axes":
        """Draw the ranked "scores", a "manhattan" or a "qq" plot, and return its Axes.

        `ax=` draws on one of yours, and `label` is how many features to name. The Manhattan plot
        also takes `groups` (chromosomes, say), `positions` and `alpha`.
        """
        from .._report import plots

        check_choice("kind", kind, ["scores", "manhattan", "qq"])
        log_pvalue = self.log_pvalue
        if kind == "scores":
            ranked = (self.score, self.ranking, self.selected)
            return plots.ranked_scores(*ranked, self._legend, RANKED_BY[self.rank_by], **options)
        if not self._method.has_pvalues:
            self._need_permutations(f"plot({kind!r})")
            log_pvalue = np.log(to_host(self.perm_pvalue))
        if kind == "qq":
            return plots.pvalue_qq(log_pvalue, **options)
        return plots.manhattan(log_pvalue, self._legend, **options)

    @property
    def _method(self) -> Method:
        return METHODS[self.method]

    def _need_permutations(self, call: str) -> None:
        if self._max_t is None:
            raise ValueError(
                f"{call} of method={self.method!r} needs permutations, and this screen made none. "
                "Call screen with permutations=999."
            )

    def _classes_of(self, numbers: np.ndarray) -> np.ndarray:
        return np.append(as_objects(self._setting.class_labels), [None])[numbers]  # NO_CLASS is -1

    def _table(self) -> Table:
        device, setting = device_of(self.score), self._setting
        xp, width, kept = device.xp, self.score.shape[0], self.selected.shape[0]
        with device.activate():
            best = self.selected if kept else self.ranking
            best = best[: min(SHOWN_ROWS, best.shape[0])]
            cut, tested = (int(xp.count_nonzero(one)) for one in (self.binned, self._testable))
            skipped = 0 if self.proxy is None else int(xp.count_nonzero(self.proxy != NO_PROXY))

            def shown(values: Array) -> np.ndarray:
                return to_host(xp.take(values, best))

            columns: dict[str, Any] = {
                "feature": self._legend.names_at(to_host(best)),
                "score": shown(self.score),
            }
            if self._method.has_pvalues:
                columns |= {"statistic": shown(self.statistic), "df": shown(self.df)}
                columns["pvalue"] = format_pvalues(shown(self.log_pvalue))
            if self._max_t is not None:
                columns["maxT_pvalue"] = format_pvalues(np.log(shown(self._max_t)))
            columns["n_obs"] = shown(self.n_obs)
            if ((enriched := shown(self._enriched)) != NO_CLASS).any():
                columns["enriched"] = self._classes_of(enriched)

        how = f"ranked by {RANKED_BY[self.rank_by]}, on {self.device}"
        header = setting.header(how, "y, stratum or covariate")
        if not self._method.needs_numbers:
            header[1] += f"; {plural(setting.cut or cut, 'column')} cut into intervals"
        footer = [self._rule] if self._rule else []
        if kept > SHOWN_ROWS:
            footer.append(f"The best {SHOWN_ROWS} selected features; to_frame() has all.")
        elif tested and not kept:
            footer.append("The best features, none of them selected; to_frame() has all.")
        elif tested and kept < width:
            footer.append("The selected features; to_frame() has all.")
        if skipped:
            footer.append(f"{skipped:,} skipped as near copies of a selected feature; see proxy.")
        if tested < width:
            footer.append(f"{width - tested:,} could not be tested: constant, missing or too rare.")
        title = f"{self._method.title}: {kept:,} of {plural(width, 'feature')} selected"
        return Table(title, header, columns, footer)


@dataclass(frozen=True, eq=False, repr=False)
class ScreenHits(FeatureResult):
    """The best features of a screen, best first: entry i is the feature of rank i + 1.

    `score`, `statistic`, `df`, `pvalue`, `log_pvalue`, `perm_pvalue`, `n_obs`, `n_levels`,
    `binned` and `enriched` are as in `ScreenResult`, with an entry for each of them.

    Attributes
    ----------
    feature, selected
        Column positions in X: of each entry, and of the features that `keep` chose among them.
    proxy
        With `prune`, the column that stands for each skipped entry, and otherwise -1.
    n_tests
        How many features could be tested.
    """

    feature: Array
    selected: Array
    proxy: Array | None
    n_tests: int
    _best: ScreenResult  # as if X had only these columns, in this order
    _adjusted: dict[str, Array]

    @classmethod
    def assemble(cls, home: Device, best: ScreenResult, kept: Kept) -> "ScreenHits":
        """`best` still has the names of all columns."""
        positions, whole = kept.positions, best._legend
        own = Legend(len(positions), whole.names_at(positions), whole.loci_at(positions))
        proxy = best.proxy
        if proxy is not None:
            proxy = home.put(np.append(positions, NO_PROXY)[to_host(proxy)])  # -1 is the last
        return cls(
            home.put(positions),
            home.put(positions[to_host(best.selected)]),
            proxy,
            kept.tested,
            replace(best, _legend=own, _setting=best._setting._replace(cut=kept.cut)),
            {method: home.put(values) for method, values in kept.adjusted.items()},
            _legend=whole,
        )

    @cached_property
    def names(self) -> np.ndarray:
        """The name of each entry, on the host."""
        return self._best.names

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
        with device_of(self.feature).activate():
            return self._adjusted[method] + 0.0  # a copy, which the caller may change

    def transform(self, X: Any) -> Any:
        """The selected columns of X, best first, in X's own container. Frames match by name."""
        return take_columns(X, match_columns(X, to_host(self.selected), self._legend))

    def to_frame(self) -> "pd.DataFrame":
        """A pandas frame with a row for each of the best features, indexed by its column in X."""
        return self._best.to_frame().set_index(to_host(self.feature))

    def plot(self, kind: str = "scores", **options: Any) -> "Axes":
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
