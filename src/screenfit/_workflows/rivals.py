"""Finds the features that could take a finding's place.

Among correlated features, the data often cannot say which one is the cause. A finding therefore
means "this feature or one of its rivals". A rival is closely correlated with it given the other
findings, and fits y almost as well in its place.
"""

from collections.abc import Sequence

import numpy as np

from .._backend import to_host
from .._blocks import Scheduler, TopK
from .._data import Source
from .._linear import CLASSICAL, Covariates, LinearFit, fit_numbers
from .._scan import TestOptions, Tests, test_models
from .selection import GrowingFit
from .study import Sample, Study, mean_filled, standardised
from .terms import Coding, Kinds, column_reader

LEAST_CORRELATION = 0.5
MOST_LOSS = 10.0  # in deviance, on all rows
# The search looks at this many features for each finding, whose plain correlation is this high.
SHORTLIST, SHORTLIST_CORRELATION, SHORTLIST_CELLS = 200, 0.25, 1 << 22
SAMPLED_ROWS, EXTREME_ROWS = 1_000, 20


def find_rivals(
    source: Source, study: Study, kinds: Kinds, findings: Sequence[Coding], scheduler: Scheduler
) -> dict[int, int]:
    """The position of each rival, and that of the finding which it could best replace."""
    if not findings:
        return {}
    rows, positions = study.usable, np.array([one.position for one in findings])
    cells = column_reader(source, positions)(positions).take(rows, 1)
    columns = [
        standardised(one.columns(values)) for one, values in zip(findings, cells, strict=True)
    ]

    def others(at: int) -> np.ndarray:
        return np.vstack([study.covariates[rows].T, *columns[:at], *columns[at + 1 :]]).T

    own = np.full((len(study.y), len(findings)), np.nan)
    for at, values in enumerate(mean_filled(cells)):
        own[rows, at] = LinearFit(others(at)).unit_residuals(values[:, None])[0][:, 0]
    shortlists = [
        np.setdiff1d(one, positions) for one in _shortlists(source, own, study, scheduler)
    ]
    read, losses = column_reader(source, np.concatenate(shortlists)), []
    for at, listed in enumerate(shortlists):
        if not len(listed):
            continue
        cells, finding = read(listed).take(rows, 1), findings[at]
        partial = own[rows, at] @ LinearFit(others(at)).unit_residuals(mean_filled(cells).T)[0]
        fit = GrowingFit.of(study.y[rows], study.is_logistic, others(at))
        best = fit.grown(columns[at]).deviance
        for close in np.flatnonzero(np.abs(partial).round(10) > LEAST_CORRELATION):
            # A rival has dummies if the finding has them and it can, or else a slope.
            codings = kinds.codings(int(listed[close]), cells[close], Sample(rows))
            for rival in codings[:1] if finding.ranges is None else codings[-1:]:
                loss = fit.grown(standardised(rival.columns(cells[close]))).deviance - best
                losses.append((loss, rival.position, finding.position))
    return {rival: finding for loss, rival, finding in sorted(losses)[::-1] if loss < MOST_LOSS}


def _shortlists(
    source: Source, own: np.ndarray, study: Study, scheduler: Scheduler
) -> list[np.ndarray]:
    """For each column of `own`, the features most correlated with it, from one pass over X."""
    device, used = scheduler.device, study.mask(study.usable)
    if study.covariates.shape[1] < SAMPLED_ROWS / 10:
        # A sample of the rows is enough, with those on which a rare finding stands out.
        extremes = np.argsort(-np.abs(own[study.usable]), axis=0)[:EXTREME_ROWS]
        spaced = study.usable[:: max(len(study.usable) // SAMPLED_ROWS, 1)]
        used = study.mask(np.r_[spaced, study.usable[extremes.ravel()]])
    covariates = Covariates(device.put(study.covariates), study.covariate_layout.names, None, used)
    most = int(np.clip(SHORTLIST_CELLS // len(used), 16, SHORTLIST))
    best = [TopK(most, 1e-12) for _ in own.T]

    def collect(features: np.ndarray, _: np.ndarray, sizes: np.ndarray) -> None:
        for kept, size in zip(best, sizes.T, strict=True):
            close = size > SHORTLIST_CORRELATION
            kept.add(-size[close], features[close])

    def sizes(_: np.ndarray, tests: Tests) -> np.ndarray:
        return np.abs(to_host(tests.correlation))

    models = list(fit_numbers(device.put(own), covariates, used, scheduler, plain=True))
    test_models(source, models, TestOptions(CLASSICAL), scheduler, sizes, collect)
    return [kept.best()[1] for kept in best]
