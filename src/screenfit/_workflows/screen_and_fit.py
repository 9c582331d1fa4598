"""Screens on one half of the rows and fits on the other, once or many times."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from .._backend.devices import Array, Device, to_host
from .._backend.schedule import Scheduler
from .._input.align import check_rows
from .._input.checks import check_choice, check_count, check_flag, check_fraction
from .._input.design import in_days
from .._input.parts import Features
from .._input.sources import read_features, read_vector
from .._input.variables import read_predictors, read_y
from .._regression.covariance import COVARIANCES
from .._regression.estimates import ByDesign, ByResponse, each
from .._regression.result import OLSResult
from .._report.tables import plural
from .._screening import selection
from .._screening.methods import METHODS, Options
from .._screening.prepare import RESULT_BYTES, check_feature_room, make_reading, make_scheduler
from .._screening.result import ScreenResult, Setting
from .._screening.scores import Findings
from .aggregate import Verdict, combine, proxies
from .choice import Choice, Chooser, most_features
from .excerpt import Excerpt
from .result import FirstSplit, ScreenFitResult
from .split_fits import Fitter, Tests
from .split_screens import TABLE_METHODS, SplitScreener
from .splits import Split, read_study
from .terms import Kinds

MAX_SPLITS = 10_000
ROUND_SPLITS = 64  # the most that share one pass over X
ROW_BYTES = 64  # of work space, for each row of each of those splits
SPLIT_CELL_BYTES = 16  # and for each cell of the shortlisted columns of a split being fitted
SPLIT_BYTES = 96 << 20  # beyond this, a split works in blocks


def screen_and_fit(
    X: Any,
    y: Any,
    *,
    keep: int | str | None = None,
    covariates: Any = None,
    clusters: Any = None,
    prune: float | None = 0.9,
    cov: str = "guarded",
    splits: int = 1,
    seed: int = 0,
    alpha: float = 0.05,
    method: str = "lr",
    bins: int = 4,
    categorical: Any = None,
    categorical_y: bool | None = None,
    min_count: int = 1,
    missing_value: Any = None,
    names: Any = None,
    device: str | None = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> ScreenFitResult:
    """Screen on a random half of the rows, then fit and test the chosen features on the other.

    The null hypothesis is that a feature adds nothing to the linear model of the covariates and
    the other selected features. The chance of any false p-value under `alpha` is at most `alpha`.

    A feature read as levels is fitted as dummies, with levels under 5 rows pooled, and tested as a
    whole. A cut feature is fitted as a number. A missing value takes its column's mean. Rows with
    a missing y, covariate or cluster are left out.

    Parameters
    ----------
    X : dense or sparse matrix, or data frame, of shape (n, p)
    y : (n,) numbers, or two classes, of which the later in sorted order counts as 1
    keep : int, "fdr", "fwer" or "ratio", optional
        The most features to fit, by default floor(m / ln m) for the m fitting rows, or a rule of
        `screen`. Selection always stops before the terms exceed m / 2.
    covariates : (n,) or (n, q), optional
        In every fit, and allowed for in screening. Text and categorical columns become dummies.
    clusters : (n,) labels, optional
        Rows that may be correlated, such as one person's visits. No split divides a cluster.
    prune : float or None
        Skip a feature whose squared association with one already selected exceeds this.
    cov : {"guarded", "classical", "HC0", "HC1", "HC2", "HC3", "CR1"}
        The errors, as in `ols`. With `clusters` it is "guarded" or "CR1".
    splits, seed : int
        How many random splits to aggregate. With 50 the result hardly depends on the seed.
    alpha : float
        The level for `significant`, and for `keep="fdr"` and `"fwer"`.
    method, bins, categorical, categorical_y, min_count, missing_value, names
        As in `screen`.
    device, n_jobs, progress
        Where to compute, the most threads to use, and whether long work shows a progress bar.

    Returns
    -------
    ScreenFitResult
    """
    _check_options(keep, method, cov, clusters is not None)
    alpha, seed = check_fraction("alpha", alpha, 0.05), check_count("seed", seed, 0)
    prune = None if prune is None else check_fraction("prune", prune, 0.9)
    if (splits := check_count("splits", splits, 1)) > MAX_SPLITS:
        raise ValueError(f"splits must be at most {MAX_SPLITS:,}; got {splits:,}. 50 is plenty.")
    categorical_y = None if categorical_y is None else check_flag("categorical_y", categorical_y)
    options = Options(method, True, check_count("min_count", min_count, 1), categorical_y, 0, seed)

    response = read_y(y, categorical_y)
    numeric = method not in TABLE_METHODS
    features = in_days(read_predictors(X, missing_value, names, categorical, numeric))
    given = None if covariates is None else read_features(covariates, "covariates")
    groups = None if clusters is None else read_vector(clusters, "clusters")
    check_rows(X=features, y=response, covariates=given, clusters=groups)
    scheduler = make_scheduler(features, device, n_jobs, progress)
    remedy = "Use screen(X, y, top=...) on half of the rows, and ols on the other half."
    check_feature_room(features, scheduler, 2 * RESULT_BYTES, remedy)
    reading = make_reading(features, bins, categorical, "omit")
    with scheduler.device.activate():
        study = read_study(response, given, groups, reading.bins, categorical_y)
        screener = SplitScreener(features, study, reading, options, scheduler)
        run = _Run(screener, Fitter(study.y, cov, scheduler, n_jobs), keep, prune, alpha)
        return run.result(splits, seed)


def _check_options(keep: Any, method: str, cov: str, clustered: bool) -> None:
    selection.check_keep(keep)
    check_choice("method", method, METHODS)
    check_choice("cov", cov, COVARIANCES)
    if method == "kolmogorov" and keep in ("fdr", "fwer"):
        raise ValueError(
            f"keep={keep!r} needs p-values, which method='kolmogorov' lacks. Keep a number of "
            "features, or use method='lr'."
        )
    if cov != "guarded" and (cov == "CR1") != clustered:
        raise ValueError(
            f"cov={cov!r} {'would ignore' if clustered else 'needs'} clusters. Leave cov out: the "
            "default allows for clusters if they are given."
        )


@dataclass(frozen=True)
class _Screened:
    found: Findings
    ranking: Array
    admitted: np.ndarray  # best first


@dataclass(frozen=True)
class _Run:
    screener: SplitScreener
    fitter: Fitter
    keep: Any
    prune: float | None
    alpha: float

    def result(self, count: int, seed: int) -> ScreenFitResult:
        features, study = self.screener.features, self.screener.study
        verdicts: list[Verdict] = []
        for splits in self._rounds(count, seed):
            most = max(most_features(self.keep, len(one.fitting)) for one in splits)
            depth = 2 * most + 64
            screened, shortlists = self._screen(splits[0], splits[1:], depth)
            chooser = self._chooser(screened.found)
            pool = Excerpt(features, np.arange(features.shape[0]))
            if shortlists and any(part.is_sparse or part.is_stored for part in features.parts):
                pool = pool.narrowed(np.concatenate([screened.admitted[:depth], *shortlists]))
            lists = [screened.admitted, *shortlists]
            if not verdicts:
                first, choice = screened, self._choose(chooser, splits[0], lists[0], 0, pool)
                fit, tests = self._first_fit(choice)
                verdicts.append(_verdict(choice, tests))
                splits, lists = splits[1:], lists[1:]
            verdicts += self._verdicts(chooser, splits, lists, depth, pool)

        home, width, combined = features.home, features.shape[1], combine(verdicts)

        def spread(values: np.ndarray, blank: float) -> Array:
            whole = np.full(width, blank)
            whole[combined.selected] = values
            return home.put(whole)

        design, pvalue = choice.design, np.exp(combined.log_pvalue)
        alone = self.fitter.test_alone(choice)
        return ScreenFitResult(
            pvalue=spread(pvalue, 1.0),
            log_pvalue=spread(combined.log_pvalue, 0.0),
            frequency=spread(combined.frequency, 0.0),
            coef=spread(combined.coef, np.nan),
            proxy=home.put(proxies(verdicts, width)),
            selected=home.put(combined.selected),
            significant=home.put(combined.selected[pvalue <= self.alpha]),
            screen=self._first_screen(first, choice, proxies(verdicts[:1], width)),
            fit=fit,
            screening_rows=home.put(choice.split.screening),
            fitting_rows=home.put(choice.split.fitting),
            splits=count,
            alpha=self.alpha,
            device=self.screener.scheduler.device.name,
            _first=FirstSplit(design.selected, design.widths(), tests.log_pvalue, alone),
            _header=self._header(first.found, choice, count),
            _footer=_footer(choice, tests, features.shape[0] - len(study.usable), count),
        )

    def _rounds(self, count: int, seed: int) -> Iterator[list[Split]]:
        """The splits, in sets that are screened together."""
        study, size = self.screener.study, 1
        if self.screener.options.method in TABLE_METHODS and not isinstance(self.keep, str):
            room = self.screener.scheduler.device.work_bytes() // (2 * ROW_BYTES * len(study.y))
            size = min(ROUND_SPLITS, max(room, 1))
        for first in range(0, count, size):
            yield [study.split(seed, number) for number in range(first, min(first + size, count))]

    def _screen(
        self, split: Split, others: list[Split], depth: int
    ) -> tuple[_Screened, list[np.ndarray]]:
        found, shortlists = self.screener.screen(split, others, depth)
        ranking = selection.rank(found.scores, METHODS[self.screener.options.method].rank_by)
        rows = max(len(split.screening), 2)
        admitted = selection.candidates(found, ranking, self.keep, rows, self.alpha)[0]
        return _Screened(found, ranking, to_host(admitted)), shortlists

    def _chooser(self, found: Findings) -> Chooser:
        features = self.screener.features
        is_text = np.zeros(features.shape[1], bool)
        for part in features.parts:
            is_text[part.positions()] = part.labels is not None
        is_number = ~is_text
        if self.screener.options.method in TABLE_METHODS:
            is_number = to_host(found.scores.binned)
        kinds, n_levels = Kinds(features, is_number, is_text), to_host(found.scores.n_levels)
        return Chooser(self.screener.study, kinds, n_levels, self.keep, self.prune)

    def _choose(
        self,
        chooser: Chooser,
        split: Split,
        best: np.ndarray,
        depth: int,
        pool: Excerpt,
        scheduler: Scheduler | None = None,
    ) -> Choice:
        """`best` was cut off at `depth` if it is that long. Pruning seldom runs past its end."""
        whole = cache(lambda: self._screen(split, [], 0)[0].admitted)

        def candidates(count: int) -> np.ndarray:
            return (whole() if count > len(best) == depth > 0 else best)[:count]

        return chooser.choose(split, candidates, pool, scheduler or self.screener.scheduler)

    def _verdicts(
        self,
        chooser: Chooser,
        splits: list[Split],
        lists: list[np.ndarray],
        depth: int,
        pool: Excerpt,
    ) -> list[Verdict]:
        """Large splits run side by side, each on one thread."""
        scheduler = self.screener.scheduler
        alone = Scheduler(scheduler.device, 1, False)
        fitter = replace(self.fitter, scheduler=alone, n_jobs=1)

        def work(run: slice, _: Any) -> list[Verdict]:
            choices = [
                self._choose(chooser, split, best, depth, pool, alone)
                for split, best in zip(splits[run], lists[run], strict=True)
            ]
            return [*map(_verdict, choices, fitter.test_together(choices))]

        size = min(depth, self.screener.features.shape[1])
        cells = len(self.fitter.y) * size
        room = scheduler.device.work_bytes() // min(SPLIT_CELL_BYTES * cells, SPLIT_BYTES)
        side_by_side = Scheduler(
            scheduler.device, min(scheduler.workers, max(room, 1)), scheduler.progress
        )
        runs = side_by_side.split(len(splits), 4 * cells, 16 << 20)
        return [verdict for some in side_by_side.run(work, runs, id) for verdict in some]

    def _first_fit(self, choice: Choice) -> tuple[OLSResult, Tests]:
        features, study = self.screener.features, self.screener.study
        problem = self.fitter.problem(choice, choice.design.layout(features, study.covariate_names))
        estimates, (tests,) = self.fitter.test(problem, [choice])
        home: Device = features.home
        estimates = replace(
            estimates,
            design=ByDesign(*each(estimates.design, home.put)),
            response=ByResponse(*each(estimates.response, home.put)),
        )
        return OLSResult(estimates, replace(problem, home=home), problem.device.name), tests

    def _first_screen(self, first: _Screened, choice: Choice, proxy: np.ndarray) -> ScreenResult:
        features: Features = self.screener.features
        found, method, rows = first.found, self.screener.options.method, len(choice.split.screening)
        notes = (*found.notes, f"{plural(len(choice.split.fitting), 'row')} held out")
        return ScreenResult.assemble(
            features.home,
            found,
            first.ranking,
            choice.design.selected,
            None if self.prune is None else proxy,
            method=method,
            rank_by=METHODS[method].rank_by,
            device=self.screener.scheduler.device.name,
            _setting=Setting(rows, rows, notes, found.class_labels, features.names),
        )

    def _header(self, found: Findings, choice: Choice, count: int) -> tuple[str, ...]:
        split, study = choice.split, self.screener.study
        rows = f"{len(split.fitting):,}"
        if study.clusters is not None:
            rows += f" in {choice.units.count:,} clusters"
        return (
            f"{METHODS[self.screener.options.method].title} on {len(split.screening):,} rows, "
            f"least squares on {rows}, {plural(count, 'split')}, {self.fitter.cov} errors, on "
            f"{self.screener.scheduler.device.name}",
            "; ".join(filter(None, (*found.notes, study.note))),
        )


def _verdict(choice: Choice, tests: Tests) -> Verdict:
    return Verdict(choice.design.selected, tests, choice.skipped, choice.stand_ins)


def _footer(choice: Choice, tests: Tests, lost: int, count: int) -> tuple[str, ...]:
    lines, where = [], " in the first split" * (count > 1)
    if untested := int(np.isnan(tests.log_pvalue).sum()):
        lines.append(
            f"{untested:,} could not be tested{where}: too rare on the fitting rows, or aliased."
        )
    if choice.cut_short:
        kept = plural(len(choice.design.selected), "feature")
        lines.append(f"Selection stopped at {kept}{where}: the fit could bear no more terms.")
    if lost:
        lines.append(f"{plural(lost, 'row')} left out for a missing y, covariate or cluster.")
    return tuple(lines)
