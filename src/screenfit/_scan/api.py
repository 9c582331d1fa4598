"""One regression for each column of X."""

import math
from typing import Any, NamedTuple

import numpy as np

from .._backend import CPU, Array, Device, any_true, choose_device, is_kind, to_host
from .._blocks import Scheduler
from .._data import (
    ALL,
    MISSING_CODE,
    Matrix,
    Numbers,
    Part,
    Source,
    as_floats,
    check_choice,
    check_count,
    check_flag,
    check_fraction,
    check_room,
    check_rows,
    count_axes,
    in_days,
    matrix_design,
    parse_terms,
    read_features,
    read_outcomes,
    read_predictors,
    settle,
    some,
    warn,
)
from .._linear import COVARIANCES
from .._report import plural
from .blocks import as_indicators
from .null import BAND_BYTES
from .result import ScanHits, ScanResult, ScanSetting
from .run import HitList, ScanFindings, ScanJob, Tests, infinite_cell, run_all, too_few_rows

HELD_BYTES = 16 << 20


def scan(
    X: Any,
    y: Any,
    *,
    covariates: Any = None,
    cov: str | None = None,
    missing_value: Any = None,
    names: Any = None,
    device: str | None = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> ScanResult:
    """Fit y ~ 1 + covariates + X[:, j] for every column j, and test that its slope is 0.

    Rows are assumed to be independent. Classical errors also assume one error variance and, for
    rare or skewed features, errors that are near to normal.

    Parameters
    ----------
    X : dense or sparse matrix, or data frame, of shape (n, p)
        Ordered categories count 0, 1, 2. Other text may have two levels: the later counts as 1.
    y : (n,) for one response, or (n, m) for many
        Numbers, or two classes, of which the later in sorted order counts as 1.
    covariates : (n,) or (n, q), optional
        In every fit beside the intercept. Text and categorical columns become dummies.
    cov : {None, "classical", "HC0", "HC1", "HC2", "HC3", "guarded"}
        The standard errors. None is "classical", but "guarded" for a response that has two values
        or heavy-tailed residuals. "guarded" takes the larger of the classical and HC3 errors, and
        gives no p-value to a feature with fewer than 5 rows off its commonest value.
    missing_value : number or string, optional
        Marks missing cells of X, beside NaN. Each fit uses exactly the rows on which its feature,
        its response and all covariates are present.
    names : (p,), optional
        Names for the columns of X, such as a vocabulary. A frame has its own.
    device, n_jobs, progress
        Where to compute, the most threads to use, and whether long work shows a progress bar.

    Returns
    -------
    ScanResult
        Arrays of shape (p,) or (p, m), where X lives. A feature that is constant on its rows, or
        that the covariates determine, is NaN and does not count in `adjusted`.
    """
    inputs = _read(X, y, covariates, cov, missing_value, names, device, n_jobs, progress)
    home, width, count = inputs.job.features.home, inputs.job.features.shape[1], inputs.y.shape[1]
    check_room(
        f"The results for {width:,} features and {plural(count, 'response')}",
        8 * len(Tests._fields) * width * count,
        home,
        "Use scan_hits(X, y, top=...) or scan_hits(X, y, max_pvalue=...) to keep only the hits.",
    )
    tests, findings = run_all(inputs.job, home)
    if inputs.one_response:
        tests = Tests(*(one[:, 0] for one in tests))
    return ScanResult(**tests._asdict(), **inputs.describe(findings))


def scan_hits(
    X: Any,
    y: Any,
    *,
    top: int | None = None,
    max_pvalue: float | None = None,
    covariates: Any = None,
    cov: str | None = None,
    missing_value: Any = None,
    names: Any = None,
    device: str | None = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> ScanHits:
    """As `scan`, keeping only the best (feature, response) pairs, so that p x m may be any size.

    Parameters
    ----------
    X, y, covariates, cov, missing_value, names, device, n_jobs, progress
        As in `scan`.
    top : int, optional
        Keep this many pairs, over all responses.
    max_pvalue : float, optional
        Keep the pairs at or under this p-value. Give it, `top`, or both.

    Returns
    -------
    ScanHits
        Smallest p-value first, ties by feature and then by response. A pair that `scan` gives no
        p-value is never a hit, and does not count in `n_tests`.
    """
    if top is None and max_pvalue is None:
        raise ValueError(
            "scan_hits needs top or max_pvalue to say which hits to keep, such as top=100 or "
            "max_pvalue=5e-8. To keep every result, use scan."
        )
    most = None if top is None else check_count("top", top, 1)
    limit = 1.0 if max_pvalue is None else check_fraction("max_pvalue", max_pvalue, 5e-8)
    inputs = _read(X, y, covariates, cov, missing_value, names, device, n_jobs, progress)
    hits = HitList(most, math.log(limit), inputs.job.features.home)
    findings = inputs.job.run(hits.sift, hits.add)
    return ScanHits(**hits.finish(), n_tests=hits.n_tests, **inputs.describe(findings))


class _Inputs(NamedTuple):
    job: ScanJob
    y: Source
    one_response: bool
    counted_class: Any  # the class of a lone text response that counts as 1
    terms: tuple[str, ...]  # the names of the covariates' columns, dummies included

    def describe(self, findings: ScanFindings) -> dict[str, Any]:
        """Warn of what the scan found amiss, and give the fields that both results have."""
        if findings.aliased.any():
            aliased = [self.terms[at] for at in np.flatnonzero(findings.aliased)]
            warn(
                "Left out of the covariates, being constant or a combination of earlier ones on "
                f"the rows in use: {some(aliased)}. The results equal those without."
            )
        if findings.unfit:
            unfit = [self.y.name_of(at) for at in sorted(findings.unfit)]
            warn(
                "These columns of y are constant, missing or determined by the covariates, so "
                f"their results are NaN: {some(unfit)}."
            )
        kinds = findings.cov.astype(str)
        features, terms = self.job.features, len(self.terms)
        setting = ScanSetting(
            features.shape, features.names, terms, findings.rows, self.counted_class
        )
        return {
            "responses": None if self.one_response else self.y.names,
            "cov": str(kinds[0]) if (kinds == kinds[0]).all() else kinds,
            "device": self.job.scheduler.device.name,
            "_setting": setting,
        }


def _read(
    X: Any,
    y: Any,
    covariates: Any,
    cov: str | None,
    missing_value: Any,
    names: Any,
    device: str | None,
    n_jobs: int | None,
    progress: bool,
) -> _Inputs:
    check_choice("cov", cov, [None, *(name for name in COVARIANCES if name != "CR1")])
    y = settle(y, "y")
    features = in_days(read_predictors(X, missing_value, names, numeric=True))
    outcomes = read_outcomes(y, numeric=True)
    responses = in_days(outcomes.source)
    if all(part.is_ordered for part in responses.parts):
        responses = responses.with_parts([Part(outcomes.values)])
    none = covariates is None or getattr(covariates, "shape", ())[1:] == (0,)
    given = None if none else read_features(covariates, "covariates")
    check_rows(X=features, y=responses, covariates=given)
    working = choose_device(device, features.home)
    scheduler = Scheduler(working, n_jobs, check_flag("progress", progress))
    with responses.home.activate():
        values, counted_class = _response_values(responses)
    design, terms = covariate_design(given, features.shape[0])
    job = ScanJob(features, values, design, scheduler, cov)
    return _Inputs(job, responses, count_axes(y) == 1, counted_class, terms)


def _response_values(y: Source) -> tuple[Array, Any]:
    """y as an (n, m) array of numbers, and the class that counts as 1 if y is one text column."""
    pieces, counted_class = [], None
    for part in y.parts:
        if part.labels is None:
            read = part.read if part.missing_value is None else part.read_floats
            pieces.append(read(slice(None), y.home))
            continue
        indicators, crowded = as_indicators(part.data)
        if len(crowded):
            codes = np.unique(part.data[:, crowded[0]])
            name = y.name_of(part.positions()[crowded[0]])
            raise ValueError(
                f"{'y' if y.shape[1] == 1 else f'Column {name!r} of y'} has the classes "
                f"{some(part.labels[codes[codes >= 0]])}, but must be numeric or have two classes. "
                "Convert numbers stored as text, test one class against the rest, or use "
                "screen(X, y)."
            )
        pieces.append(as_floats(indicators, MISSING_CODE))
        if y.shape[1] == 1 and part.data.max() >= 0:
            counted_class = part.labels[part.data.max()]
    values = pieces[0]
    if len(pieces) > 1:  # only host data come in several parts
        values = np.empty(y.shape)
        for part, piece in zip(y.parts, pieces, strict=True):
            values[:, part.columns] = piece
    if is_kind(values, "real floating"):
        _check_finite(Numbers(Part(values)), y.home, "y", y.name_of)
    return values, counted_class


def covariate_design(covariates: Source | None, rows: int) -> tuple[Matrix, tuple[str, ...]]:
    """Covariates as an (n, q) matrix, text as dummies, and the names of its columns."""
    if covariates is None:
        return Numbers(Part(np.empty((rows, 0)))), ()
    matrix, layout = matrix_design(parse_terms(covariates, "covariates"), intercept=True)
    if layout.width + 3 > rows:
        raise too_few_rows(rows, layout.width)
    with covariates.home.activate():
        if 8 * rows * layout.width <= HELD_BYTES:  # each model reads them several times
            matrix = Numbers(Part(matrix.read(ALL, ALL, ALL, covariates.home)[0, ...]))
        _check_finite(matrix, covariates.home, "covariates", layout.names.__getitem__)
    return matrix, layout.names


def covariate_values(covariates: Source | None, rows: int) -> tuple[Array, tuple[str, ...]]:
    """As `covariate_design`, with the matrix as one float64 array."""
    matrix, names = covariate_design(covariates, rows)
    home = CPU if covariates is None else covariates.home
    with home.activate():
        return matrix.read(ALL, ALL, ALL, home)[0, ...], names


def _check_finite(matrix: Matrix, home: Device, argument: str, name_of: Any) -> None:
    for rows in Scheduler(home, 1).split(matrix.shape[0], 8 * matrix.shape[1], BAND_BYTES):
        if any_true(infinite := home.xp.isinf(matrix.read(ALL, rows, ALL, home))):
            _, row, column = np.argwhere(to_host(infinite))[0]
            raise infinite_cell(argument, rows.start + row, name_of(column))
