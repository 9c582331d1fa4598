"""Screens on one half of the rows and fits on the other, once or many times."""

from typing import Any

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
)
from .._linear import COVARIANCES
from .._screen import (
    METHODS,
    ScreenJob,
    check_keep,
    default_size,
    make_reading,
    make_scheduler,
)
from .result import ScreenFitResult
from .rounds import Rounds
from .selection import Limits
from .splits import run_splits
from .study import read_study

MAX_SPLITS = 10_000
MOST_BY_DEFAULT = 100  # features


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
        Two classes get a logistic model, in which the later in sorted order counts as 1.
    keep : int, "fdr", "fwer" or "ratio", optional
        The most features to fit, by default floor(m / ln m) for the m fitting rows, up to 100. Or
        a rule of `screen`, which then says what each round may offer.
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
    _check_options(keep, method, cov, clusters is not None)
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
    remedy = "Use screen(X, y, top=...) on half of the rows, and ols on the other half."
    reading = make_reading(features, bins, categorical, "omit")
    job = ScreenJob(features, reading, scheduler, min_count=min_count, seed=seed)
    job.check_room(remedy, copies=2)
    chosen.check_source(job)
    numbers = levels_as_numbers(features) if chosen.needs_numbers else features
    with scheduler.activate():
        study = read_study(response, given, groups, linear=cov is not None)
        most = keep
        if keep is None or isinstance(keep, str):
            most = min(default_size(-(-len(study.usable) // 2)), MOST_BY_DEFAULT)
        limits = Limits(features.shape[1], int(most or 0), prune)
        rounds = Rounds(job, numbers, study, chosen, keep, alpha, limits)
        covariance = None if study.is_logistic else COVARIANCES[cov or "guarded"]
        return run_splits(rounds, covariance, splits, missing_value)


def _check_options(keep: Any, method: str, cov: str | None, clustered: bool) -> None:
    check_choice("method", method, METHODS)
    check_choice("cov", cov, [None, *(name for name in COVARIANCES if name != "HAC")])
    if method == "kolmogorov" and keep in ("fdr", "fwer"):
        raise ValueError(
            f"keep={keep!r} needs p-values, which method='kolmogorov' lacks. Keep a number of "
            "features, or use method='lr'."
        )
    if cov not in (None, "guarded") and (cov == "CR1") != clustered:
        raise ValueError(
            f"cov={cov!r} {'would ignore' if clustered else 'needs'} clusters. Leave cov out: the "
            "default allows for clusters if they are given."
        )
