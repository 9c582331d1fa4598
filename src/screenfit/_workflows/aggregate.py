"""From each split's tests to one adjusted p-value for each feature."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._screen import NO_PROXY
from .split_fits import SplitTests

LEAST_QUANTILE = 0.05


class Verdict(NamedTuple):
    """What is kept of one split."""

    selected: np.ndarray
    tests: SplitTests
    skipped: np.ndarray
    stand_ins: np.ndarray


class Combined(NamedTuple):
    """One entry for each feature that some split selected, most significant first."""

    selected: np.ndarray
    log_pvalue: np.ndarray
    frequency: np.ndarray
    coef: np.ndarray


def log_holm(log_pvalue: np.ndarray) -> np.ndarray:
    """Holm's adjustment in logs, which cannot underflow. What was not tested gets p = 1."""
    order = np.argsort(log_pvalue)[: np.count_nonzero(~np.isnan(log_pvalue))]
    adjusted = np.zeros(len(log_pvalue))
    stepped = log_pvalue[order] + np.log(np.arange(len(order), 0, -1))
    adjusted[order] = np.minimum(np.maximum.accumulate(stepped), 0.0)
    return adjusted


def combine(verdicts: Sequence[Verdict]) -> Combined:
    """Meinshausen, Meier and Buehlmann's rule (2009): the best of all quantiles from 5% up.

    A feature's k-th smallest adjusted p-value among B splits is multiplied by B / k, and the least
    of these by 1 - ln 0.05, which pays for the search.
    """
    splits = len(verdicts)
    listed = np.concatenate([one.selected for one in verdicts])
    selected, first, feature, times = np.unique(
        listed, return_index=True, return_inverse=True, return_counts=True
    )
    starts = np.cumsum(times) - times
    adjusted = np.concatenate([log_holm(one.tests.log_pvalue) for one in verdicts])
    ordered = adjusted[np.lexsort((adjusted, feature))]
    log_pvalue = ordered
    if splits > 1:
        k = np.arange(1, len(listed) + 1) - np.repeat(starts, times)
        scaled = ordered + np.log(splits / k * (1 - math.log(LEAST_QUANTILE)))
        log_pvalue = np.zeros(len(selected))
        counts = k >= LEAST_QUANTILE * splits - 1e-9
        np.minimum.at(log_pvalue, np.sort(feature)[counts], scaled[counts])

    coef = np.concatenate([one.tests.coef for one in verdicts])
    known = np.bincount(feature[~np.isnan(coef)], minlength=len(selected))
    coef = coef[np.lexsort((coef, feature))]  # NaN last
    median = (coef[starts + np.maximum(known - 1, 0) // 2] + coef[starts + known // 2]) / 2
    # Rounded, so that p-values tied by Holm's steps fall in the same order on every device.
    order = np.lexsort((first, -times, log_pvalue.round(8)))
    return Combined(selected[order], log_pvalue[order], times[order] / splits, median[order])


def proxies(verdicts: Sequence[Verdict], width: int) -> np.ndarray:
    """The commonest stand-in of each feature that was skipped more often than it was selected."""
    selected, skipped, stand_ins = (
        np.concatenate([getattr(one, name) for one in verdicts])
        for name in ("selected", "skipped", "stand_ins")
    )
    pairs, times = np.unique(skipped * width + stand_ins, return_counts=True)
    feature, stand_in = np.divmod(pairs[np.lexsort((pairs, -times))], width)
    feature, best = np.unique(feature, return_index=True)
    proxy = np.full(width, NO_PROXY)
    proxy[feature] = stand_in[best]
    proxy[np.bincount(skipped, minlength=width) <= np.bincount(selected, minlength=width)] = (
        NO_PROXY
    )
    return proxy
