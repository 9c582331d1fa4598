"""Screens on one half of the rows and fits on the other, once or many times."""

import statistics
from collections import defaultdict
from itertools import chain
from typing import Any

import numpy as np

from .._backend import CPU
from .._blocks import limit_blas
from .._data import (
    check_choice,
    check_count,
    check_fraction,
    check_rows,
    in_days,
    levels_as_numbers,
    read_features,
    read_outcomes,
    read_predictors,
    read_vector,
    some,
)
from .._linear import COVARIANCES, Covariance, read_covariance
from .._report import plural
from .._screen import (
    METHODS,
    NO_PROXY,
    ScreenJob,
    check_keep,
    default_size,
    make_reading,
    make_scheduler,
)
from .inference import Combined, Components, FeatureTest, HeldOut
from .result import ScreenFitResult, SplitModel
from .rivals import find_rivals
from .rounds import Rounds
from .selection import Limits, Selection
from .study import read_study

MAX_SPLITS = 10_000
MOST_BY_DEFAULT = 100  # features
MOST_SPLITS = 64  # that share their passes over X
ROW_BYTES = 400  # of work space, for each row of each of those splits


def screen_and_fit(
    X: Any,
    y: Any,
    *,
    keep: int | str | None = None,
    covariates: Any = None,
    clusters: Any = None,
    prune: float | None = 0.9,
    cov: str | None = None,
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
    """Choose features on a random half of the rows, then fit and test them on the other half.

    The features are chosen by iterative screening: each round screens them all against what the
    model leaves of y, and adds the best one at a time. The null hypothesis is that a feature adds
    nothing to the model of the covariates and the other chosen features. The chance of any false
    p-value under `alpha` is at most `alpha`.

    A finding means "this feature or one of its rivals", which are the correlated features that
    would fit about as well. Text enters as dummies, and so do whole numbers if a slope clearly
    fits worse. A missing value is filled by regression on the other terms. Rows with a missing y,
    covariate or cluster are left out.

    Parameters
    ----------
    X : dense or sparse matrix, or data frame, of shape (n, p)
    y : (n,) numbers, or two classes
        Two classes get a logistic model, in which the later in sorted order counts as 1,
        but "control" and the like count as 0.
    keep : int, "fdr", "fwer" or "ratio", optional
        The most features to fit, by default floor(m / ln m) for the m fitting rows, up to 100. Or
        a rule of `screen`, which then says which features each round may propose.
    covariates : (n,) or (n, q), optional
        In every fit, and allowed for in screening. Text and categorical columns become dummies.
    clusters : (n,) labels, optional
        Rows that may be correlated, such as one person's visits. No split divides a cluster.
    prune : float or None
        Skip a feature whose squared correlation with one already selected exceeds this.
    cov : {None, "guarded", "classical", "HC0", "HC1", "HC2", "HC3", "CR1"}
        Naming one asks for a linear model with the errors of `ols`, for any y. By default numbers
        get "guarded". With `clusters` it can be "guarded" or "CR1".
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

    Examples
    --------
    >>> import numpy as np
    >>> import screenfit as sf
    >>> rng = np.random.default_rng(0)
    >>> X = rng.binomial(2, 0.3, (600, 5000))
    >>> y = X[:, 7] - X[:, 42] + rng.normal(size=600)
    >>> result = sf.screen_and_fit(X, y)
    >>> sorted(result.significant.tolist())
    [7, 42]
    >>> result.predict(X[:3]).shape
    (3,)
    """
    keep = check_keep(keep)
    check_choice("method", method, METHODS)
    check_choice("cov", cov, [None, *COVARIANCES])
    if method == "kolmogorov" and keep in ("fdr", "fwer"):
        raise ValueError(
            f"keep={keep!r} needs p-values, which method='kolmogorov' lacks. Keep a number of "
            "features, or use method='lr'."
        )
    errors = read_covariance(cov or "guarded", clusters is not None)
    alpha, seed = check_fraction("alpha", alpha, 0.05), check_count("seed", seed, 0)
    prune = None if prune is None else check_fraction("prune", prune, 0.9)
    if (splits := check_count("splits", splits, 1)) > MAX_SPLITS:
        raise ValueError(f"splits must be at most {MAX_SPLITS:,}; got {splits:,}. 50 is plenty.")
    min_count, chosen = check_count("min_count", min_count, 1), METHODS[method]

    response = read_outcomes(y, categorical_y)
    as_levels = False if chosen.needs_numbers and categorical is None else categorical
    features = in_days(read_predictors(X, missing_value, names, as_levels))
    given = None if covariates is None else read_features(covariates, "covariates")
    groups = None if clusters is None else read_vector(clusters, "clusters")
    check_rows(X=features, y=response, covariates=given, clusters=groups)
    scheduler = make_scheduler(features, device, n_jobs, progress)
    response.warn_of_plink_codes(X)
    remedy = "Use screen(X, y, top=...) on half of the rows, and ols on the other half."
    reading = make_reading(features, bins, categorical, "omit")
    job = ScreenJob(features, reading, scheduler, min_count=min_count, seed=seed)
    job.check_room(remedy, copies=2)
    chosen.check_source(job)
    numbers = levels_as_numbers(features) if chosen.needs_numbers else features
    with scheduler.activate(), limit_blas():
        study = read_study(response, given, groups, linear=cov is not None)
        most = keep
        if keep is None or isinstance(keep, str):
            most = min(default_size(-(-len(study.usable) // 2)), MOST_BY_DEFAULT)
        limits = Limits(features.shape[1], int(most or 0), prune)
        rounds = Rounds(job, numbers, study, chosen, keep, alpha, limits)
        return _run_splits(rounds, None if study.is_logistic else errors, splits, missing_value)


def _run_splits(
    rounds: Rounds, covariance: Covariance | None, count: int, missing_value: Any
) -> ScreenFitResult:
    study, source, scheduler = rounds.study, rounds.job.source, rounds.job.scheduler
    size = int(np.clip(CPU.work_bytes() // (ROW_BYTES * len(study.y)), 1, MOST_SPLITS))
    by_split: list[list[FeatureTest]] = []
    stand_ins: dict[int, list[int]] = defaultdict(list)  # of each feature that was pruned

    def test_split(selection: Selection) -> list[FeatureTest]:
        return HeldOut(selection, covariance).test_all(components)

    for start in range(0, count, size):
        splits = [study.split(rounds.job.seed, at) for at in range(start, min(start + size, count))]
        found, own_kinds, selections = rounds.select(splits)
        if not start:
            screened, kinds, first = found, own_kinds, selections[0]
            components = Components.of(source, kinds.is_text, study.usable)
        by_split += rounds.on_host(test_split, selections)
        for copy, stand_in in (pair for one in selections for pair in one.copies.items()):
            stand_ins[copy].append(stand_in)

    tests: dict[int, list[FeatureTest]] = defaultdict(list)
    for test in chain.from_iterable(by_split):
        tests[test.coding.position].append(test)
    combined = {at: Combined.of(own, count) for at, own in tests.items()}
    # Rounded, so that p-values tied by Holm's steps fall in the same order on every device.
    selected = sorted(tests, key=lambda at: (round(combined[at].log_pvalue, 8), -len(tests[at])))
    fields = np.repeat([[0.0], [0.0], [np.nan], [np.nan]], source.shape[1], axis=1)
    table = np.reshape([combined[at] for at in selected], (-1, len(Combined._fields))).T
    fields[:, selected], pvalue = table[:4], np.exp(table[0])
    significant = np.array(selected, np.int64)[pvalue <= rounds.alpha]

    proxy = np.full(source.shape[1], NO_PROXY)
    for copy, others in stand_ins.items():  # it has a proxy if it was pruned more than selected
        if len(others) > len(tests.get(copy, ())):
            proxy[copy] = statistics.mode(sorted(others))
    findings = [tests[at][0].coding for at in significant]
    rivals = find_rivals(source, study, kinds, findings, scheduler)
    proxy[list(rivals)], proxy[significant] = list(rivals.values()), NO_PROXY

    held_out, put = HeldOut(first, covariance), source.home.put
    pairs = zip(by_split[0], held_out.test_alone(), strict=True)
    return ScreenFitResult(
        pvalue=put(np.exp(fields[0])),
        log_pvalue=put(fields[0]),
        frequency=put(fields[1]),
        coef=put(fields[2]),
        stderr=put(fields[3]),
        proxy=put(proxy),
        selected=put(np.array(selected, np.int64)),
        significant=put(significant),
        screen=rounds.first_screen(screened, first),
        screening_rows=put(first.split.screening.positions),
        fitting_rows=put(first.split.fitting.positions),
        splits=count,
        alpha=rounds.alpha,
        device=scheduler.device.name,
        _legend=source.legend,
        _df=table[4],
        _model=SplitModel(source, held_out, scheduler, missing_value),
        _first={
            one.coding.position: (one.coding.width, one.log_pvalue, alone.log_pvalue)
            for one, alone in pairs
        },
        _header=_header(rounds, first, covariance, count, components.scores.shape[1]),
        _footer=_footer(rounds, first, by_split[0], count),
    )


def _header(
    rounds: Rounds, first: Selection, covariance: Covariance | None, count: int, components: int
) -> tuple[str, ...]:
    study, (screening, fitting) = rounds.study, first.split
    clusters = f" in {fitting.units:,} clusters" * (study.clusters is not None)
    model = "a logistic model" if covariance is None else "least squares"
    if covariance is not None and covariance.name != "guarded":
        model += f" with {covariance.name} errors"
    read = "y was read as numbers"
    if study.classes is not None:
        read = f"y was read as 2 classes, and {some(study.classes[1:])} counts as 1"
        if covariance is not None and set(study.y[study.usable]) != {0, 1}:
            read = "y was read as two numbers"
    controls = [plural(terms := study.covariates.shape[1], "covariate term")] * (terms > 0)
    controls += [plural(components, "principal component") + " of X"] * (components > 0)
    return (
        f"Chosen by iterative {rounds.method.title} on {len(screening):,} rows, and "
        f"tested by {model} on the other {len(fitting):,}{clusters}",
        f"{read}; {plural(count, 'split')}, on {rounds.job.scheduler.device.name}"
        + f"; the tests allow for {' and '.join(controls)}" * bool(controls),
    )


def _footer(
    rounds: Rounds, first: Selection, tests: list[FeatureTest], count: int
) -> tuple[str, ...]:
    lines, where = [], " in the first split" * (count > 1)
    kept = plural(len(tests), "feature")
    if untested := sum(np.isnan(one.log_pvalue) for one in tests):
        lines.append(
            f"{untested:,} could not be tested{where}: too rare on the fitting rows, or aliased."
        )
    if first.cut_short:
        lines.append(f"Selection stopped at {kept}{where}: the fit could bear no more terms.")
    elif len(tests) == rounds.limits.most and not isinstance(rounds.keep, int):
        lines.append(f"Selection stopped at {kept}{where}. A larger number for keep allows more.")
    if lost := len(rounds.study.y) - len(rounds.study.usable):
        lines.append(f"{plural(lost, 'row')} left out for a missing y, covariate or cluster.")
    return tuple(lines)
