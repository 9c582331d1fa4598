"""Screens on one half of the rows and fits on the other, once or many times."""

from typing import Any

from .._data import (
    check_choice,
    check_count,
    check_flag,
    check_fraction,
    check_rows,
    in_days,
    read_features,
    read_predictors,
    read_vector,
    read_y,
)
from .._linear import COVARIANCES
from .._screen import (
    METHODS,
    RESULT_BYTES,
    ScreenJob,
    check_feature_room,
    check_keep,
    make_reading,
    make_scheduler,
)
from .findings import make_result
from .result import ScreenFitResult
from .rounds import Rounds
from .split_fits import Fitter
from .split_screens import SplitScreener
from .splits import read_study

MAX_SPLITS = 10_000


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
    min_count = check_count("min_count", min_count, 1)

    response = read_y(y, categorical_y)
    numeric = METHODS[method].needs_numbers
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
        job = ScreenJob(features, reading, scheduler, min_count=min_count, seed=seed)
        METHODS[method].check_source(job)
        screener = SplitScreener(job, study, METHODS[method])
        rounds = Rounds(screener, Fitter(study.y, cov, scheduler, n_jobs), keep, prune, alpha)
        return make_result(rounds, *rounds.run(splits, seed))


def _check_options(keep: Any, method: str, cov: str, clustered: bool) -> None:
    check_keep(keep)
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
