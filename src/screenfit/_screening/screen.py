"""Scores every feature against y, ranks them and keeps the best."""

from typing import Any

import numpy as np

from .._backend.devices import Array, to_host
from .._input.align import check_rows
from .._input.checks import check_choice, check_count, check_flag, check_fraction
from .._input.sources import read_features, read_vector
from . import selection
from .methods import METHODS, Options, score_features
from .prepare import make_reading, make_scheduler, with_names
from .prune import Pruner
from .result import ScreenResult, Setting


def screen(
    X: Any,
    y: Any,
    *,
    method: str = "lr",
    keep: int | str | None = None,
    rank_by: str | None = None,
    calibrate: bool = True,
    bins: int = 4,
    categorical: Any = None,
    missing: str = "omit",
    min_count: int = 1,
    strata: Any = None,
    covariates: Any = None,
    prune: float | None = None,
    permutations: int = 0,
    alpha: float = 0.05,
    categorical_y: bool | None = None,
    missing_value: Any = None,
    names: Any = None,
    seed: int = 0,
    device: str | None = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> ScreenResult:
    """Test each column of X for independence of y, rank the columns and keep the best.

    Text, booleans, categoricals and whole numbers with at most 10 distinct values are read as
    levels. Other numbers are cut at quantiles. y is read alike, and labels such as 0 to 19 are
    classes too. Rows are assumed to be independent; those with a missing y are left out.

    Parameters
    ----------
    X : dense or sparse matrix, or data frame, of shape (n, p)
    y : (n,) classes or numbers
    method : {"lr", "chi2", "ig", "kolmogorov", "correlation"}
        LR-SIS (G / n), PC-SIS (X2 / n), IG-SIS (mutual information / ln levels), the largest gap
        between the classes' distribution functions, or the absolute Pearson correlation.
    keep : int, "fdr", "fwer" or "ratio", optional
        The most features to keep, by default floor(n / ln n); those that pass Benjamini-Hochberg
        or Holm (max(T), with `permutations`) at `alpha`; or those above the steepest drop in score.
    rank_by : {"tail", "score"}, optional
        "tail" lets features with different numbers of levels compete fairly. It is the default
        for "lr" and "chi2".
    calibrate : bool
        False gives the textbook p-values, which are too small on thin tables.
    bins : int
        About how many intervals a numeric column or y is cut into.
    categorical, categorical_y : bool, or for `categorical` a list of columns, optional
        True makes every distinct value a level or class, and False cuts all numbers.
    missing : {"omit", "level"}
        Leave missing values out feature by feature, or count them as a level.
    missing_value : number or string, optional
        Marks missing cells of X, beside NaN, None, NA and masked cells.
    min_count : int
        A feature with fewer rows off its commonest value is not tested.
    strata : (n,) groups, optional
        Test within these groups, such as batches, adding up the statistics and df.
    covariates : (n,) or (n, q), optional
        Regressed out of a continuous y first.
    prune : float, optional
        Skip a feature whose squared association with one already selected exceeds this.
    permutations, seed : int
        Shuffle y this often (within strata) for `perm_pvalue` and `adjusted("maxT")`.
    names : (p,), optional
        Names for the columns, such as a vectoriser's words.
    device, n_jobs, progress
        Where to compute, the most threads to use, and whether long work shows a progress bar.

    Returns
    -------
    ScreenResult
        A feature that cannot be tested (constant, all missing or under `min_count`) has score 0
        and a NaN p-value. It ranks last, is never selected and does not count in `adjusted`.
    """
    check_choice("method", method, METHODS)
    check_choice("rank_by", rank_by, (None, "tail", "score"))
    selection.check_keep(keep)
    alpha = check_fraction("alpha", alpha, 0.05)
    prune = None if prune is None else check_fraction("prune", prune, 0.9)
    options = Options(
        method,
        check_flag("calibrate", calibrate),
        check_count("min_count", min_count, 1),
        None if categorical_y is None else check_flag("categorical_y", categorical_y),
        check_count("permutations", permutations, 0),
        check_count("seed", seed, 0),
    )
    if method == "kolmogorov":
        _check_needs_no_pvalues(keep, rank_by, permutations)
    if keep == "fwer" and permutations and 1 / (1 + permutations) > alpha:
        raise ValueError(
            f"With permutations={permutations} no p-value can reach alpha={alpha}, so keep='fwer' "
            f"could select nothing. Use at least {int(np.ceil(1 / alpha)) - 1:,}."
        )

    features = with_names(read_features(X, "X", missing_value), names)
    response = read_vector(y, "y")
    groups = None if strata is None else read_vector(strata, "strata")
    given = None if covariates is None else read_features(covariates, "covariates")
    check_rows(X=features, y=response, strata=groups, covariates=given)
    reading = make_reading(features, bins, categorical, missing)
    scheduler = make_scheduler(features, device, n_jobs, progress)
    rank_by = rank_by or METHODS[method].rank_by

    with scheduler.device.activate():
        found = score_features(features, response, groups, given, reading, options, scheduler)
        scores, rows = found.scores, int(found.used.sum())
        ranking = selection.rank(scores, rank_by)
        admitted, most = selection.candidates(found, ranking, keep, rows, alpha)
        selected: Array = admitted[: min(most, admitted.shape[0])]
        proxy = None
        if prune is not None:
            pruner = Pruner(features, found.used, to_host(scores.n_levels), scheduler)
            selected, proxy = pruner.walk(to_host(admitted), most, prune)
        setting = Setting(features.shape[0], rows, found.notes, found.class_labels, features.names)
        return ScreenResult.assemble(
            features.home,
            found,
            ranking,
            selected,
            proxy,
            method=method,
            rank_by=rank_by,
            device=scheduler.device.name,
            _setting=setting,
        )


def _check_needs_no_pvalues(keep: Any, rank_by: str | None, permutations: int) -> None:
    if rank_by == "tail":
        raise ValueError("method='kolmogorov' has no tail to rank by. Leave rank_by out.")
    if keep in ("fdr", "fwer") and not permutations:
        raise ValueError(
            f"keep={keep!r} needs p-values, which method='kolmogorov' has only by permutation. "
            "Pass permutations=999, or keep a number of features."
        )
