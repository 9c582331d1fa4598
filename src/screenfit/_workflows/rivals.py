"""Finds the features that could take a finding's place.

Among correlated features, the data often cannot say which one is the cause. A finding therefore
means "this feature or one of its rivals". A rival is closely correlated with it given the other
findings, and fits y almost as well in its place.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._backend import CPU, to_host
from .._blocks import Scheduler, TopK
from .._data import Source
from .._linear import CLASSICAL, Covariates, LinearFit, fit_logistic, fit_numbers
from .._scan import TestOptions, test_models
from .columns import ColumnReader
from .study import Study
from .terms import Kinds, Terms, Units, plan_terms

LEAST_CORRELATION = 0.5
MOST_LOSS = 10.0  # in deviance, on all rows
# The search looks at this many features for each finding, whose plain correlation is this high.
SHORTLIST, SHORTLIST_CORRELATION, SHORTLIST_CELLS = 200, 0.25, 1 << 22
SAMPLED_ROWS, EXTREME_ROWS = 1_000, 20


class Finding(NamedTuple):
    position: int
    terms: Terms  # as the first split that selected it coded it


def find_rivals(
    source: Source, study: Study, kinds: Kinds, findings: Sequence[Finding], scheduler: Scheduler
) -> dict[int, int]:
    """The position of each rival, and that of the finding which it could best replace."""
    if not findings:
        return {}
    rows, positions = study.usable, np.array([one.position for one in findings])
    cells = ColumnReader(source, positions).read(positions)[rows]
    terms = Terms.join(
        one.terms._replace(feature=0 * one.terms.feature + at) for at, one in enumerate(findings)
    )
    columns, values = terms.filled(cells), _mean_filled(cells)

    def without(at: int) -> LinearFit:
        return LinearFit(np.c_[study.covariates[rows], columns[:, terms.feature != at]])

    own = np.full((len(study.y), len(findings)), np.nan)
    for at in range(len(findings)):
        own[rows, at] = without(at).unit_residuals(values[:, at : at + 1])[0][:, 0]
    shortlists = [
        one[~np.isin(one, positions)] for one in _shortlists(source, own, study, scheduler)
    ]
    reader, losses = (
        ColumnReader(source, np.concatenate(shortlists)),
        list[tuple[float, int, int]](),
    )
    for at, listed in enumerate(shortlists):
        if not len(listed):
            continue
        others, cells = without(at), reader.read(listed)[rows]
        partial = own[rows, at] @ others.unit_residuals(_mean_filled(cells))[0]
        close = np.abs(partial).round(10) > LEAST_CORRELATION
        listed, cells = listed[close], cells[:, close]
        codings = _coded_like(findings[at].terms, cells, kinds.take(listed))
        deviances = _deviances(study, others, [columns[:, terms.feature == at], *codings])
        losses += zip(
            deviances[1:] - deviances[0],
            listed.tolist(),
            [positions[at]] * len(listed),
            strict=True,
        )
    return {
        rival: int(finding) for loss, rival, finding in sorted(losses)[::-1] if loss < MOST_LOSS
    }


def _mean_filled(cells: np.ndarray) -> np.ndarray:
    known = np.isfinite(cells)
    return np.where(known, cells, np.where(known, cells, 0.0).sum(axis=0) / known.sum(axis=0))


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

    models = list(fit_numbers(device.put(own), covariates, used, scheduler, plain=True))
    options = TestOptions(CLASSICAL)
    test_models(
        source,
        models,
        options,
        scheduler,
        lambda _, tests: np.abs(to_host(tests.correlation)),
        collect,
    )
    return [kept.best()[1] for kept in best]


def _coded_like(finding: Terms, cells: np.ndarray, kinds: Kinds) -> list[np.ndarray]:
    """The columns of each feature: dummies if the finding has them and it can, or else a slope."""
    as_dummies = kinds.has_dummies & (~kinds.has_slope | ~np.isnan(finding.low[0]))
    kinds = kinds._replace(has_slope=~as_dummies, has_dummies=as_dummies)
    terms = Terms.join(plan_terms(cells, kinds, Units(len(cells), None)))
    columns = terms.filled(cells)
    return [columns[:, terms.feature == at] for at in range(cells.shape[1])]


def _deviances(study: Study, others: LinearFit, additions: list[np.ndarray]) -> np.ndarray:
    """The deviance of y on the others and each of the additions, over all usable rows."""
    y, found = study.y[study.usable], []
    width = max(one.shape[1] for one in additions)
    y = y if study.is_logistic else others.unit_residuals(y[:, None])[0][:, 0]
    size = 32 * len(y) * (width + others.basis.shape[1] * study.is_logistic)
    for some in Scheduler(CPU, 1).split(len(additions), size):
        padded = np.hstack(
            [np.pad(one, ((0, 0), (0, width - one.shape[1]))) for one in additions[some]]
        )
        left = others.unit_residuals(padded)[0].T.reshape(-1, width, len(y)).mT
        if study.is_logistic:
            design = np.concatenate(
                [np.broadcast_to(others.basis, (len(left), *others.basis.shape)), left], axis=2
            )
            found.append(fit_logistic(design, y, np.True_, 0.0, tolerance=1e-4).deviance)
        else:
            fitted = left @ np.linalg.solve(
                left.mT @ left + 1e-12 * np.eye(width), left.mT @ y[:, None]
            )
            found.append(len(y) * np.log(np.sum((y - fitted[:, :, 0]) ** 2, axis=1) + 1e-20))
    return np.concatenate(found)
