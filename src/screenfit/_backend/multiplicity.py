"""Corrections for testing many hypotheses at once."""

from collections.abc import Iterator

import numpy as np

from .devices import Array, device_of
from .ops import put_columns, running_max, stable_argsort

CORRECTIONS = ("bh", "holm", "bonferroni")
RUN = 1 << 20


def adjust(pvalue: Array, method: str) -> Array:
    """Adjusted p-values, all entries being one family. NaN stays NaN and is not counted."""
    device = device_of(pvalue)
    xp = device.xp
    with device.activate():
        flat = xp.reshape(pvalue, (-1,))
        untested = xp.isnan(flat)
        count = flat.shape[0] - int(xp.count_nonzero(untested))
        if method == "bonferroni":
            return xp.minimum(pvalue * count, 1.0)
        order = stable_argsort(xp.where(untested, xp.inf, flat))[:count]
        ordered = xp.take(flat, order)
        rank = device.arange(1, count + 1, dtype=xp.float64)
        if method == "holm":
            stepped = running_max(ordered * (count + 1 - rank))
        else:
            stepped = -xp.flip(running_max(xp.flip(-ordered * (count / rank))))
        adjusted = put_columns(xp.full_like(flat, xp.nan), order, xp.minimum(stepped, 1.0))
        return xp.reshape(adjusted, pvalue.shape)


def adjust_rising(pvalue: np.ndarray, method: str) -> Iterator[tuple[int, np.ndarray]]:
    """`adjust` for sorted host p-values without NaN, in little memory: runs, and their starts."""
    count, starts = len(pvalue), range(0, len(pvalue), RUN)
    carried = 1.0 if method == "bh" else 0.0
    for start in reversed(starts) if method == "bh" else starts:
        run = pvalue[start : start + RUN]
        rank = np.arange(start + 1.0, start + 1 + len(run))
        if method == "bh":
            run = np.minimum(np.minimum.accumulate((run * (count / rank))[::-1])[::-1], carried)
            carried = run[0]
        else:
            tests = count + 1 - rank if method == "holm" else count
            run = np.maximum(np.maximum.accumulate(run * tests), carried)
            carried = run[-1]
        yield start, np.minimum(run, 1.0)
