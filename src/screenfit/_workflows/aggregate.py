"""From each split's tests to one adjusted p-value for each feature."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._screen import NO_PROXY
from .._stats import adjust
from .held_out import FeatureTests
from .terms import Terms

LEAST_QUANTILE = 0.05


class Verdict(NamedTuple):
    """What is kept of one split."""

    selected: np.ndarray
    terms: Terms
    tests: FeatureTests
    skipped: np.ndarray  # near copies of a selected feature
    stand_ins: np.ndarray  # that feature, for each of them


class Combined(NamedTuple):
    """One entry for each feature that some split selected, most significant first."""

    selected: np.ndarray
    log_pvalue: np.ndarray
    frequency: np.ndarray
    coef: np.ndarray  # these three are medians over the splits that have them
    stderr: np.ndarray
    df: np.ndarray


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
    adjusted = np.concatenate([adjust(one.tests.log_pvalue, "holm", logs=True) for one in verdicts])
    adjusted[np.isnan(adjusted)] = 0.0  # what was not tested has p = 1
    ordered = adjusted[np.lexsort((adjusted, feature))]
    log_pvalue = ordered
    if splits > 1:
        k = np.arange(1, len(listed) + 1) - np.repeat(starts, times)
        scaled = ordered + np.log(splits / k * (1 - math.log(LEAST_QUANTILE)))
        log_pvalue = np.zeros(len(selected))
        counts = k >= LEAST_QUANTILE * splits - 1e-9
        np.minimum.at(log_pvalue, np.sort(feature)[counts], scaled[counts])

    def median(field: str) -> np.ndarray:
        values = np.concatenate([getattr(one.tests, field) for one in verdicts])
        known = np.bincount(feature[~np.isnan(values)], minlength=len(selected))
        values = values[np.lexsort((values, feature))]  # NaN last
        return (values[starts + np.maximum(known - 1, 0) // 2] + values[starts + known // 2]) / 2

    # Rounded, so that p-values tied by Holm's steps fall in the same order on every device.
    order = np.lexsort((first, -times, log_pvalue.round(8)))
    medians = (median(field)[order] for field in ("coef", "stderr", "df"))
    return Combined(selected[order], log_pvalue[order], times[order] / splits, *medians)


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
