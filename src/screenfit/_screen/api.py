"""Scores every feature against y, ranks them and keeps the best."""

from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from .._backend import CPU, Array, namespace, to_host
from .._data import (
    check_choice,
    check_count,
    check_flag,
    check_fraction,
    check_room,
    check_rows,
    read_features,
    read_outcomes,
    read_predictors,
    read_vector,
    warn,
)
from .job import RESULT_BYTES, ScreenJob, make_reading, make_scheduler
from .methods import METHODS
from .prune import NO_PROXY, prune_candidates
from .result import ScreenHits, ScreenResult
from .scores import KEY_TIE, AllScores, BestScores, Findings, Kept, rank_key
from .select import RULE_CORRECTIONS, candidates, check_keep, describe_rule, rank
from .target import RowData

MAX_PERMUTATIONS = 10_000_000
MOSTLY_TIED = 0.5  # of the selected features


def screen(
    X: Any,
    y: Any,
    *,
    method: str = "lr",
    keep: int | str | None = None,
    top: int | None = None,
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
) -> ScreenResult | ScreenHits:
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
    top : int, optional
        Return only this many of the best features, when there are too many to hold results for.
        Ranks and corrections still count them all, and `keep` chooses among those returned.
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
        A feature is not tested if fewer rows than this differ from its most common value.
    strata : (n,) groups, optional
        Test within these groups, such as batches. The statistics and df are added up, and the
        p-value also looks for an effect that the groups share (Cochran-Mantel-Haenszel).
    covariates : (n,) or (n, q), optional
        Allowed for as in `scan`. The methods that count need a y of numbers, whose residuals they
        rank among rows of like fitted value, breaking ties by `seed`.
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
    ScreenResult, or ScreenHits with `top`
        A feature that cannot be tested (constant, all missing or under `min_count`) has score 0
        and a NaN p-value. It ranks last, is never selected and does not count in `adjusted`.

    Examples
    --------
    >>> import screenfit as sf
    >>> X, y, active = sf.simulate(n=400, p=2000)
    >>> result = sf.screen(X, y, keep="fwer")
    >>> sorted(result.selected.tolist()) == active.tolist()
    True
    """
    check_choice("method", method, METHODS)
    check_choice("rank_by", rank_by, (None, "tail", "score"))
    keep = check_keep(keep)
    alpha = check_fraction("alpha", alpha, 0.05)
    prune = None if prune is None else check_fraction("prune", prune, 0.9)
    options = (
        check_flag("calibrate", calibrate),
        check_count("min_count", min_count, 1),
        check_count("permutations", permutations, 0),
        check_count("seed", seed, 0),
    )
    if permutations > MAX_PERMUTATIONS:
        raise ValueError(
            f"permutations must be at most {MAX_PERMUTATIONS:,}; got {permutations:,}. For smaller "
            "p-values than those can give, use pvalue, which is calibrated without permutations."
        )
    chosen = METHODS[method]
    if not chosen.has_pvalues:
        _check_needs_no_pvalues(method, keep, rank_by, permutations)
    top = None if top is None else _check_top(top, keep)
    if keep == "fwer" and permutations and 1 / (1 + permutations) > alpha:
        raise ValueError(
            f"With permutations={permutations} no p-value can reach alpha={alpha}, so keep='fwer' "
            f"could select nothing. Use at least {int(np.ceil(1 / alpha)) - 1:,}."
        )

    features = read_predictors(X, missing_value, names, categorical, chosen.needs_numbers)
    response = read_outcomes(y, categorical_y, chosen.needs_numeric_y or covariates is not None)
    groups = None if strata is None else read_vector(strata, "strata")
    given = None if covariates is None else read_features(covariates, "covariates")
    check_rows(X=features, y=response, strata=groups, covariates=given)
    scheduler = make_scheduler(features, device, n_jobs, progress)
    job = ScreenJob(
        features, make_reading(features, bins, categorical, missing), scheduler, *options
    )
    _check_size(job, top)
    chosen.check_source(job)
    rank_by = rank_by or chosen.rank_by

    with scheduler.activate():
        score = partial(chosen.screen, job, RowData(response, groups, given))
        every = AllScores(features.shape[1], scheduler.device)
        if top is None:
            found = score(every)
        else:
            best = BestScores(features.shape[1], scheduler.device, top, rank_by)
            found = best.narrow(score(every)) if permutations else score(best)
            found = found._replace(kept=best.kept(alpha))
        scores, rows = found.scores, int(found.used.sum())
        ranking = rank(scores, rank_by)
        admitted, most = candidates(found, ranking, keep, rows, alpha)
        selected: Array = admitted[: min(most, admitted.shape[0])]
        if not isinstance(keep, str):
            _warn_of_ties(rank_key(scores, rank_by), admitted, most)
        proxy = None
        if prune is not None:
            selected, proxy = _prune(job, found, to_host(admitted), most, prune)
        result = ScreenResult.assemble(job, found, chosen, rank_by, ranking, selected, proxy)
        result = replace(result, _rule=describe_rule(keep, alpha))
        if found.kept is None:
            return result
        _warn_of_dropped(found, found.kept, keep, admitted.shape[0], selected.shape[0], most)
        return ScreenHits.assemble(features.home, result, found.kept)


def _prune(
    job: ScreenJob, found: Findings, admitted: np.ndarray, most: int, limit: float
) -> tuple[np.ndarray, np.ndarray]:
    """The features selected and the proxies, all numbered as in `found`."""
    n_levels = to_host(found.scores.n_levels)
    columns = admitted if found.kept is None else found.kept.positions[admitted]
    kept, stand_in = prune_candidates(job, found.used, columns, n_levels[admitted], most, limit)
    proxy = np.full(len(n_levels), NO_PROXY)
    proxy[admitted] = np.append(admitted, NO_PROXY)[stand_in]  # -1 is the last
    return admitted[kept], proxy


def _check_top(top: Any, keep: Any) -> int:
    top = check_count("top", top, 1)
    if keep == "ratio" or (isinstance(keep, Integral) and keep > top):
        raise ValueError(
            f"keep={keep!r} needs more than the best top={top:,} features. Keep at most that many, "
            "use keep='fdr', or leave top out."
        )
    return top


def _check_size(job: ScreenJob, top: int | None) -> None:
    width, remedy = job.source.shape[1], "Pass top=100_000, say, to keep only the best."
    if job.permutations:
        job.check_room(f"{remedy} That saves memory only without permutations.")
    elif top is None:
        job.check_room(remedy)
    else:
        what = f"The p-values of {width:,} features, with the results of the best {top:,},"
        needed = 8 * width + 3 * RESULT_BYTES * min(top, width)
        check_room(what, needed, CPU, "Lower top, or screen the columns in portions.")


def _warn_of_ties(keys: Array, admitted: Array, most: int) -> None:
    """On very few rows many features have the same table, and only their order can part them."""
    if not 0 < most < admitted.shape[0]:
        return
    xp = namespace(keys)
    around = admitted[int(most * (1 - MOSTLY_TIED)) : min(2 * most + 1, admitted.shape[0])]
    first, last = to_host(xp.take(keys, xp.concat([around[:1], around[-1:]]))).tolist()
    if last - first <= KEY_TIE:
        tied = int(xp.count_nonzero(xp.abs(keys - last) <= KEY_TIE))
        warn(
            f"{tied:,} features tie at the cut-off, so the order of the columns decided most of "
            f"the {most:,} that were selected. There are too few rows to tell them apart: keep "
            "more features, or choose by significance with keep='fdr'."
        )


def _warn_of_dropped(
    found: Findings, kept: Kept, keep: Any, admitted: int, selected: int, most: int
) -> None:
    """`keep` could choose only among the best, and the user should know if it wanted more."""
    top = len(kept.positions)
    if keep == "fwer" and found.shuffled is not None:
        short = admitted == top < kept.tested
    elif isinstance(keep, str):
        short = admitted < kept.passing[RULE_CORRECTIONS[keep]]
    else:
        short = selected < most <= top < kept.tested  # pruning ran out of features
    if short:
        warn(
            f"keep={keep!r} reaches past the best top={top:,} features, so the {selected:,} "
            "selected may not be all that it would select. Raise top."
        )


def _check_needs_no_pvalues(method: str, keep: Any, rank_by: str | None, permutations: int) -> None:
    if rank_by == "tail":
        raise ValueError(f"method={method!r} has no tail to rank by. Leave rank_by out.")
    if keep in ("fdr", "fwer") and not permutations:
        raise ValueError(
            f"keep={keep!r} needs p-values, which method={method!r} has only by permutation. "
            "Pass permutations=999, or keep a number of features."
        )
