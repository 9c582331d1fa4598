"""Corrections for testing many hypotheses at once."""

from .devices import Array, device_of
from .ops import put_columns, running_max, stable_argsort

CORRECTIONS = ("bh", "holm", "bonferroni")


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
