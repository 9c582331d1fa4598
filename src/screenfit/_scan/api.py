"""One regression for each column of X."""

from typing import Any

import numpy as np

from .._backend import choose_device, is_kind
from .._blocks import Scheduler
from .._data import (
    Outcomes,
    check_choice,
    check_count,
    check_flag,
    check_fraction,
    check_room,
    check_rows,
    in_days,
    read_features,
    read_outcomes,
    read_predictors,
    some,
    warn,
)
from .._linear import COVARIANCES, check_finite, null_device, read_covariates
from .._report import plural
from .._stats import inflation_factor
from .pvalues import TestOptions, Tests
from .result import ScanHits, ScanResult, ScanSetting
from .run import ScanFindings, ScanJob, all_tests, best_tests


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

    Two classes get a logistic model and a score test. Numbers get least squares and a t test. The
    rows must be independent, but the noise need not be normal: a small p-value that a few rows
    decide comes from the saddlepoint tail of the noise that y really has. Where y is clearly not
    a straight line in the covariates, the model gains splines, steps, products or slopes by level.
    The printed result says what was done.

    Parameters
    ----------
    X : dense or sparse matrix, or data frame, of shape (n, p)
        Ordered categories count 0, 1, 2. Other text may have two levels: the later counts as 1.
    y : (n,) for one response, or (n, m) for many
        Numbers, or two classes, of which the later in sorted order counts as 1, but "control" and
        the like count as 0.
    covariates : (n,) or (n, q), optional
        In every fit beside the intercept. Text and categorical columns become dummies.
    cov : {None, "classical", "HC0", "HC1", "HC2", "HC3", "guarded"}
        Naming one asks for the plain linear model with those standard errors, for any y.
        "classical" gives the numbers of PLINK and statsmodels. "guarded" takes the larger of the
        classical and HC3 errors, and gives no p-value to a feature whose minor count (the rows
        that differ from its most common value) is under 5.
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

    Examples
    --------
    >>> import numpy as np
    >>> import screenfit as sf
    >>> rng = np.random.default_rng(0)
    >>> X = rng.binomial(2, 0.3, (2000, 500))
    >>> case = rng.random(2000) < 1 / (1 + np.exp(2 - 0.7 * X[:, 7]))
    >>> result = sf.scan(X, case)
    >>> np.flatnonzero(result.adjusted("bonferroni") < 0.05).tolist()
    [7]
    >>> round(float(result.coef[7]), 1)  # the log odds ratio
    0.5
    """
    job, responses = _read(X, y, covariates, cov, missing_value, names, device, n_jobs, progress)
    home, width, count = job.features.home, job.features.shape[1], responses.shape[1]
    check_room(
        f"The results for {width:,} features and {plural(count, 'response')}",
        8 * len(Tests._fields) * width * count,
        home,
        "Use scan_hits(X, y, top=...) or scan_hits(X, y, max_pvalue=...) to keep only the hits.",
    )
    tests, findings = all_tests(job, home)
    arrays = (one[:, 0] if responses.is_vector else one for one in tests)
    return ScanResult(*arrays, **_describe(job, responses, findings))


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

    Examples
    --------
    >>> import numpy as np
    >>> import screenfit as sf
    >>> rng = np.random.default_rng(0)
    >>> X, Y = rng.binomial(2, 0.3, (300, 500)), rng.normal(size=(300, 40))
    >>> Y[:, 3] += X[:, 7]
    >>> hits = sf.scan_hits(X, Y, max_pvalue=1e-8)
    >>> hits.feature.tolist(), hits.response.tolist(), hits.n_tests
    ([7], [3], 20000)
    """
    if top is None and max_pvalue is None:
        raise ValueError(
            "scan_hits needs top or max_pvalue to say which hits to keep, such as top=100 or "
            "max_pvalue=5e-8. To keep every result, use scan."
        )
    most = None if top is None else check_count("top", top, 1)
    limit = 1.0 if max_pvalue is None else check_fraction("max_pvalue", max_pvalue, 5e-8)
    job, responses = _read(X, y, covariates, cov, missing_value, names, device, n_jobs, progress)
    hits, n_tests, sample, findings = best_tests(job, most, limit)
    with job.features.home.activate():
        feature, response, *arrays = map(job.features.home.put, hits)
    found = _describe(job, responses, findings) | {"feature": feature, "response": response}
    found |= {"n_tests": n_tests, "inflation": inflation_factor(sample)}
    return ScanHits(*arrays, **found)


def _describe(job: ScanJob, y: Outcomes, findings: ScanFindings) -> dict[str, Any]:
    """Warn of what the scan found amiss, and give the fields that both results have."""
    if aliased := [job.covariates.names[at] for at in np.flatnonzero(findings.aliased)]:
        warn(
            "Left out of the covariates, being constant or a combination of earlier ones on the "
            f"rows in use: {some(aliased)}. The results equal those without."
        )
    if unfit := [y.source.legend.cite(at) for at in sorted(findings.unfit)]:
        warn(
            "These columns of y are constant, missing or determined by the covariates, so their "
            f"results are NaN: {some(unfit)}."
        )
    findings.warn_of_outliers(y.source.legend)
    X, covariance, labels = job.features, job.options.covariance, None
    if y.shape[1] == 1 and job.two_classes[0]:
        labels = y.groups()[1] if covariance is None or y.vector().part.labels is not None else None
    return {
        "responses": None if y.is_vector else y.source.names,
        "cov": "classical" if covariance is None else covariance.name,
        "device": job.scheduler.device.name,
        "_setting": ScanSetting(X.rows, job.covariates.terms, labels, findings),
        "_legend": X.legend,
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
) -> tuple[ScanJob, Outcomes]:
    check_choice("cov", cov, [None, "classical", "HC0", "HC1", "HC2", "HC3", "guarded"])
    features = in_days(read_predictors(X, missing_value, names, numeric=True))
    responses = read_outcomes(y, numeric=True)
    none = covariates is None or getattr(covariates, "shape", ())[1:] == (0,)
    given = None if none else read_features(covariates, "covariates")
    check_rows(X=features, y=responses, covariates=given)
    working = choose_device(device, features.home)
    scheduler = Scheduler(working, n_jobs, check_flag("progress", progress))
    responses.refuse_several_classes()
    responses.warn_of_plink_codes(X)
    with responses.source.home.activate():
        if is_kind(responses.values, "real floating"):
            check_finite(responses.values, "y", responses.source.legend.cite)
    columns = responses.shape[1] + (0 if given is None else given.shape[1])
    with (fitting := null_device(working, features.shape[0], columns)).activate():
        design = read_covariates(given, features.shape[0], fitting)
    options = TestOptions(None if cov is None else COVARIANCES[cov])
    job = ScanJob(features, responses.values, responses.n_classes == 2, design, scheduler, options)
    return job, responses
