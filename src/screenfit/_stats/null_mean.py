"""E0[G]: the mean of G over the tables with given margins, when there is no association.

Each cell N is then hypergeometric, so E0[G] = 2 sum E[N ln(N / E N)] splits into terms that each
depend on one level total, one class total and n.
"""

from functools import lru_cache

import numpy as np

from .._backend import (
    Array,
    device_of,
    expected_gains,
    gather,
    namespace,
    put_columns,
    sum_by,
    to_host,
)
from .tables import ALWAYS_TABULATED_ROWS, Tables, count_distinct, lookup_sum

MAX_PLAIN_TOTALS = 32
MAX_PLAIN_CELLS = 512


def null_mean_g(tables: Tables) -> Array:
    """E0[G] of each table, with the work shared among tables that share their classes."""
    levels, shared = tables.level_totals, tables.stratum_totals
    cells = levels.shape[0] * tables.class_totals.shape[0] * tables.width
    if shared is None or cells <= MAX_PLAIN_CELLS:
        return null_mean_of(levels, tables.class_totals)

    # All features share each stratum's classes, so a level's terms depend on its total alone.
    device = device_of(levels)
    xp = device.xp
    if not device.threaded and tables.strata == 1:
        totals = tuple(to_host(shared)[:, 0].tolist())
        if sum(totals) * len(totals) <= ALWAYS_TABULATED_ROWS:
            return lookup_sum(levels, device.put(_terms_of_every_total(totals)))[0, :]
    rows = xp.sum(shared, axis=0, dtype=xp.int64)
    if tables.strata == 1:
        keys, size = levels, int(xp.max(levels)) + 1
    else:
        starts = xp.cumulative_sum(rows + 1, include_initial=True)
        by_stratum = xp.reshape(levels, (levels.shape[0], tables.strata, -1)) + starts[:-1, None]
        keys, size = xp.reshape(by_stratum, levels.shape), int(starts[-1])
    (seen,) = xp.nonzero(sum_by(xp.reshape(keys, (-1,)), size))
    totals, (classes, repeats) = seen, _distinct(shared)
    if tables.strata > 1:
        stratum = xp.searchsorted(starts, seen, side="right") - 1
        totals = seen - xp.take(starts, stratum)
        classes, repeats, rows = (
            xp.take(one, stratum, axis=-1) for one in (classes, repeats, rows)
        )
    terms = 2 * expected_gains(totals[None, :], classes, repeats, rows)[0, :]
    return xp.sum(gather(put_columns(device.zeros(size, xp.float64), seen, terms), keys), axis=0)


@lru_cache(maxsize=2)
def _terms_of_every_total(class_totals: tuple[int, ...]) -> np.ndarray:
    """Worked out on the host, since a GPU would take a hundred launches for the thin cells."""
    classes, rows = np.array(class_totals)[:, None], sum(class_totals)
    return 2 * expected_gains(np.arange(rows + 1)[None, :], *_distinct(classes), np.array([rows]))


def null_mean_of(levels: Array, classes: Array) -> Array:
    """From (levels, tables) totals, and class totals of which one column may stand for all."""
    xp, rows = namespace(levels), namespace(levels).sum(classes, axis=0)
    levels, repeats = _distinct(levels)
    terms = expected_gains(levels, *_distinct(classes), rows)
    return 2 * xp.sum(terms * xp.astype(repeats, xp.float64), axis=0)


def _distinct(totals: Array) -> tuple[Array, Array]:
    """Totals and how often each occurs. Those that add up to n take at most sqrt(2 n) values."""
    device = device_of(totals)
    xp, (height, width) = device.xp, totals.shape
    if height <= MAX_PLAIN_TOTALS:
        return totals, xp.ones_like(totals)
    size = int(xp.max(totals)) + 1
    if size > height // 2:
        return count_distinct(totals)
    keys = xp.astype(totals, xp.int64) * width + device.arange(width)
    repeats = xp.reshape(sum_by(xp.reshape(keys, (-1,)), size * width), (size, width))
    return xp.broadcast_to(device.arange(size)[:, None], repeats.shape), repeats
