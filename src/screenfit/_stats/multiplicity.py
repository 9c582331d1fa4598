"""Corrections for testing many hypotheses at once, and a check on all their p-values."""

import math
from collections.abc import Iterator

import numpy as np

from .._backend import (
    Array,
    argsort_rows,
    device_of,
    put_columns,
    running_max,
    slices,
    special,
    to_host,
)

CORRECTIONS = ("bh", "holm", "bonferroni")
AT_ONCE = 1 << 20


def adjust(pvalue: Array, method: str, logs: bool = False, tests: int | None = None) -> Array:
    """Adjusted p-values, all entries being one family. NaN stays NaN and is not counted.

    With `logs`, both the p-values and the result are natural logs, which cannot underflow.
    `tests` is the size of the family, if these are only its smallest p-values.
    """
    device = device_of(pvalue)
    xp = device.xp
    with device.activate():
        flat = xp.reshape(pvalue, (-1,))
        untested = xp.isnan(flat)
        count = flat.shape[0] - int(xp.count_nonzero(untested))
        if method == "bonferroni" and not logs:
            return xp.minimum(pvalue * (tests or count), 1.0)
        # Equal p-values are adjusted alike, so ties may fall in any order.
        order = argsort_rows(xp.where(untested, xp.inf, flat)[None, :])[0, :count]
        adjusted = xp.full_like(flat, xp.nan)
        for start, values in adjust_rising(flat, method, order, logs, tests):
            adjusted = put_columns(adjusted, order[start : start + values.shape[0]], values)
        return xp.reshape(adjusted, pvalue.shape)


def adjust_rising(
    pvalue: Array,
    method: str,
    order: Array | None = None,
    logs: bool = False,
    tests: int | None = None,
) -> Iterator[tuple[int, Array]]:
    """`adjust` for p-values that rise (in `order`), in little memory: a slice at a time."""
    device = device_of(pvalue)
    xp, count = device.xp, (pvalue if order is None else order).shape[0]
    batches, tests = slices(0, count, AT_ONCE), tests or count
    carried: Array = xp.inf if method == "bh" else -xp.inf
    for some in reversed(batches) if method == "bh" else batches:
        values = pvalue[some] if order is None else xp.take(pvalue, order[some])
        rank = device.arange(some.start + 1, some.stop + 1, dtype=xp.float64)
        factor = tests / rank if method == "bh" else tests - (rank - 1) * float(method == "holm")
        values = values + xp.log(factor) if logs else values * factor
        if method == "bh":
            values = xp.minimum(-xp.flip(running_max(xp.flip(-values))), carried)
            carried = values[0]
        else:
            values = xp.maximum(running_max(values), carried)
            carried = values[-1]
        yield some.start, xp.minimum(values, 0.0 if logs else 1.0)


def inflation_factor(log_pvalue: Array) -> float:
    """The median of the tests' chi-square statistics on 1 df, over its value under the null."""
    known = to_host(log_pvalue).ravel()
    if not len(known := known[~np.isnan(known)]):
        return math.nan
    z = special("ndtri_exp", np.array([np.median(known) - math.log(2), math.log(0.25)]))
    return float((z[0] / z[1]) ** 2)
