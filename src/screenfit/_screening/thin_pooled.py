"""A test across many tiny strata, where the sum of their G says little or nothing.

A matched pair that differs has the same G whichever way it differs. The Cochran-Mantel-Haenszel
statistic adds up the strata's departures from their expected counts instead, signs and all.
"""

from .._backend.devices import Array, device_of, namespace
from .._backend.ops import any_true, special
from .._backend.tails import chi2_log_tail
from .tables import Tables

LEAST_STRATA = 8
MAX_MEAN_ROWS = 12
MAX_LEVELS, MAX_CLASSES = 10, 4
LEAST_VARIANCE = 1e-7  # far above rounding errors, and far below what one stratum adds
GRID = 2.0**20  # equal tables must tie, in whatever order their strata are added


def pooled_log_tail(tables: Tables) -> tuple[Array, Array] | None:
    """Which features have many tiny strata and a small table, and their tails. None if none has."""
    xp, strata = namespace(tables.cells), tables.strata
    if strata < LEAST_STRATA or tables.class_totals.shape[0] > MAX_CLASSES:
        return None
    occupied = tables.total(xp.astype(tables.n_obs > 0, xp.int32))
    applies = (occupied >= LEAST_STRATA) & (tables.total(tables.n_obs) <= MAX_MEAN_ROWS * occupied)
    if not any_true(applies):
        return None
    absent = tables.total(tables.level_totals) == 0
    n_levels = xp.count_nonzero(~absent, axis=0)
    applies &= (n_levels > 1) & (n_levels <= MAX_LEVELS)
    if not any_true(applies):
        return None

    count = int(xp.max(xp.where(applies, n_levels, 0)))
    levels = xp.argsort(xp.astype(absent, xp.int8), axis=0, stable=True)[:count, :]
    rows = [tables.row(xp.tile(levels[at, :], (strata,))) for at in range(count)]
    observed = xp.astype(xp.stack([tables.total(row) for row in rows]), xp.float64)
    totals = [xp.astype(xp.sum(row, axis=0, dtype=row.dtype), xp.float64) for row in rows]
    n = xp.astype(xp.maximum(tables.n_obs, 1), xp.float64)
    shares = xp.astype(tables.class_totals, xp.float64) / n
    expected = xp.stack([tables.total(total * shares) for total in totals])

    # The last level and class follow from the rest, and so may others.
    departure = xp.reshape((observed - expected)[:-1, :-1, :], (-1, observed.shape[2])).T
    variance, axes = xp.linalg.eigh(_covariance(tables, totals[:-1], shares[:-1, :], n))
    varies = variance > LEAST_VARIANCE
    along = xp.sum(axes * departure[:, :, None], axis=1)
    statistic = xp.sum(xp.where(varies, along * along / variance, 0.0), axis=1)
    df = xp.sum(xp.astype(varies, xp.float64), axis=1)
    df = xp.where(applies & (df > 0), df, 1.0)
    statistic = xp.round(statistic * _shrinkage(observed, expected, df) * GRID) / GRID
    return applies, chi2_log_tail(xp.where(applies, statistic, 0.0), df)


def _covariance(tables: Tables, totals: list[Array], shares: Array, n: Array) -> Array:
    """(features, cells, cells) of the added tables, given each stratum's margins."""
    device = device_of(n)
    xp, size = device.xp, shares.shape[0]
    same = xp.eye(size, dtype=xp.float64, device=device.handle)[:, :, None]
    by_class = shares[:, None, :] * (same - shares) / xp.maximum(n - 1, 1.0)
    blocks = {
        (i, j): tables.total(by_class * (totals[i] * (n * float(i == j) - totals[j])))
        for i in range(len(totals))
        for j in range(i + 1)
    }
    every = range(len(totals))
    rows = [xp.concat([blocks[max(i, j), min(i, j)] for j in every], axis=1) for i in every]
    return xp.permute_dims(xp.concat(rows), (2, 0, 1))


def _shrinkage(observed: Array, expected: Array, df: Array) -> Array:
    """What makes a chi-square tail safe on few counts, as a share of the added table's X2.

    Each count moves towards its expected one, by half a row on 1 df and less on more, and G takes
    X2's place if it is smaller.
    """
    xp = namespace(observed)
    gap, expected = observed - expected, xp.maximum(expected, 1e-9)
    nearer = xp.sign(gap) * xp.maximum(xp.abs(gap) - 0.5 / df**2, 0.0)
    moved = expected + nearer
    g = 2 * xp.sum(special("xlogy", moved, moved / expected) - nearer, axis=(0, 1))
    plain, corrected = (xp.sum(one * one / expected, axis=(0, 1)) for one in (gap, nearer))
    return xp.minimum(g, corrected) / xp.maximum(plain, 1e-9)
