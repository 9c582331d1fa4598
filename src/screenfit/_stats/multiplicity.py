"""Corrections for testing many hypotheses at once."""

from collections.abc import Iterator

from .._backend import Array, argsort_rows, device_of, put_columns, running_max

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
        # Equal p-values are adjusted alike, so ties may fall in any order.
        order = argsort_rows(xp.where(untested, xp.inf, flat)[None, :])[0, :count]
        adjusted = xp.full_like(flat, xp.nan)
        for start, run in adjust_rising(flat, method, order):
            adjusted = put_columns(adjusted, order[start : start + run.shape[0]], run)
        return xp.reshape(adjusted, pvalue.shape)


def adjust_rising(
    pvalue: Array, method: str, order: Array | None = None
) -> Iterator[tuple[int, Array]]:
    """`adjust` for p-values that rise (in `order`), in little memory: runs, and their starts."""
    device = device_of(pvalue)
    xp, count = device.xp, (pvalue if order is None else order).shape[0]
    starts = range(0, count, RUN)
    carried: Array = 1.0 if method == "bh" else 0.0
    for start in reversed(starts) if method == "bh" else starts:
        some = slice(start, min(start + RUN, count))
        run = pvalue[some] if order is None else xp.take(pvalue, order[some])
        rank = device.arange(some.start + 1, some.stop + 1, dtype=xp.float64)
        if method == "bh":
            run = xp.minimum(-xp.flip(running_max(xp.flip(run * (-count / rank)))), carried)
            carried = run[0]
        else:
            tests = count + 1 - rank if method == "holm" else count
            run = xp.maximum(running_max(run * tests), carried)
            carried = run[-1]
        yield start, xp.minimum(run, 1.0)
