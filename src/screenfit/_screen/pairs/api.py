"""Checks the arguments of a search for pairs, and refuses one that could not finish."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..._backend import CPU
from ..._data import (
    FEW_LEVELS,
    check_choice,
    check_count,
    check_fraction,
    check_room,
    check_rows,
    read_outcomes,
    read_predictors,
    read_response,
)
from ..job import ScreenJob, make_reading, make_scheduler
from ..result import Setting
from ..tabulate import Tabulator
from ..target import make_target
from .planes import word_edges
from .result import PairHits
from .search import PairSearch, count_levels

DAY = 24 * 3600
# One fast core's seconds for a word of two planes, a cell of a table, and a row that is sorted.
WORD_SECONDS, CELL_SECONDS, ROW_SECONDS = 5e-11, 6e-10, 5e-8
GPU_CORES = 100  # about as many as count at the speed of a large GPU
HIT_BYTES = 160  # at the peak


def screen_pairs(
    X: Any,
    y: Any,
    *,
    test: str = "interaction",
    top: int | None = 100,
    max_pvalue: float | None = None,
    features: Any = None,
    bins: int = 4,
    categorical: Any = None,
    categorical_y: bool | None = None,
    missing: str = "omit",
    missing_value: Any = None,
    names: Any = None,
    device: str | None = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> PairHits:
    """Test every pair of columns against y, and keep the best pairs.

    Columns and y are read as `screen` reads them, and rows are assumed to be independent. The
    time grows as the square of the number of features. A search of over a day is refused.

    Parameters
    ----------
    X : dense or sparse matrix, or data frame, of shape (n, p)
    y : (n,) classes or numbers
    test : {"interaction", "joint"}
        "interaction" asks whether the two features do more together than their own effects add up
        to, on the scale of log odds. It is the likelihood ratio against the log-linear model with
        no three-way term. "joint" asks whether the pair tells anything about y, even through one
        feature alone. It is LR-SIS's G for the pair's combined levels.
    top : int or None
        The most pairs to keep. None keeps all that pass `max_pvalue`.
    max_pvalue : float, optional
        Keep only the pairs at or under this p-value.
    features : names, positions or a mask, optional
        Search only the pairs within these columns.
    bins, categorical, categorical_y, missing, missing_value, names, device, n_jobs, progress
        As in `screen`. By default a pair's test leaves out the rows that either feature lacks.

    Returns
    -------
    PairHits
        The p-value is the chi-square tail of the smaller of G and Pearson's X2, and the df are
        reduced for combinations of levels that never occur. A pair with no df left, such as a
        feature and its copy in the interaction test, is never a hit.

    References
    ----------
    Wan et al. (2010), BOOST, American Journal of Human Genetics 87, 325-340.

    Examples
    --------
    >>> import numpy as np, screenfit as sf
    >>> X = np.random.default_rng(0).integers(0, 2, (200, 300))
    >>> hits = sf.screen_pairs(X, X[:, 7] != X[:, 42], max_pvalue=1e-8)
    >>> hits.first.tolist(), hits.second.tolist(), hits.n_tests
    ([7], [42], 44850)
    """
    check_choice("test", test, ("interaction", "joint"))
    top = None if top is None else check_count("top", top, 1)
    limit = 1.0 if max_pvalue is None else check_fraction("max_pvalue", max_pvalue, 1e-8)
    whole = source = read_predictors(X, missing_value, names, categorical)
    outcomes = read_outcomes(y, categorical_y)
    check_rows(X=source, y=outcomes)
    scheduler = make_scheduler(source, device, n_jobs, progress)
    reading = make_reading(source, bins, categorical, missing)
    response = read_response(outcomes.vector(), reading.bins, outcomes.declared)
    classes = make_target(response, None).classes(scheduler.device)
    columns = np.arange(source.shape[1])
    if features is not None:
        columns = np.unique(source.legend.find("features", features))
    if len(columns) < 2:
        raise ValueError(
            f"{'X has' if features is None else 'features names'} {len(columns)} column(s), but a "
            "pair needs two. Give more, or use screen to test features one at a time."
        )
    tabulator = Tabulator(ScreenJob(source, reading, scheduler), classes)
    _check_time(np.full(len(columns), 2), tabulator)  # before X is read, at the fewest levels
    kept = min(top or math.inf, limit * math.comb(len(columns), 2))
    remedy = "Lower top or max_pvalue."
    check_room(f"The results for {kept:,.0f} pairs", HIT_BYTES * kept, CPU, remedy)

    with scheduler.device.activate():
        if features is not None:
            with source.home.activate():
                source = source.take(columns)
            reading = replace(reading, as_levels=reading.as_levels[columns])
            tabulator = Tabulator(ScreenJob(source, reading, scheduler), classes)
        levels = count_levels(tabulator)
        _check_time(levels[levels > 1], tabulator)
        search = PairSearch(tabulator, test == "interaction", top, math.log(limit))
        log_pvalue, pair, statistic, df, n_obs = search.run(levels)
        first, second = (columns[one] for one in np.divmod(pair, len(columns)))
        arrays = {"first": first, "second": second, "statistic": statistic, "df": df}
        arrays |= {"pvalue": np.exp(log_pvalue), "log_pvalue": log_pvalue, "n_obs": n_obs}
    return PairHits(
        **{name: whole.home.put(one) for name, one in arrays.items()},
        n_tests=math.comb(int(np.count_nonzero(levels > 1)), 2),
        test=test,
        device=scheduler.device.name,
        _setting=Setting(whole.rows, classes.rows, (response.describe(),), response.labels),
        _legend=whole.legend,
    )


def _check_time(levels: np.ndarray, tabulator: Tabulator) -> None:
    """Refuse a search of features with these numbers of levels, if it must take over a day."""
    classes, scheduler = tabulator.classes, tabulator.job.scheduler
    few, pairs = levels[levels <= FEW_LEVELS] * 1.0, math.comb(len(levels), 2)
    seconds = WORD_SECONDS * word_edges(classes)[-1] * (few - 1).sum() ** 2 / 2
    seconds += CELL_SECONDS * classes.count * few.sum() ** 2 / 2
    seconds /= 1 if scheduler.device.threaded else GPU_CORES
    seconds += ROW_SECONDS * classes.rows * (pairs - math.comb(len(few), 2))
    part = tabulator.job.source.parts[0]
    seconds /= (part.is_stored and part.data.cluster_threads()) or scheduler.workers
    if seconds > DAY:
        hour = int(len(levels) * math.sqrt(3600 / seconds))
        raise ValueError(
            f"X has {len(levels):,} features to pair, and their {pairs:,} pairs would take at "
            f"least {seconds / DAY:,.1f} days here. Pass features= to search within fewer, such as "
            f"the best of a screen: {hour:,} would take an hour or more."
        )
