"""The tail of a thin table, from the cheapest null that is sharp enough where its G lies.

Most features of a screen have large p-values, for which the null of rounded margins will do, and
few rounded margins serve any number of features. Only a feature that may be a discovery gets the
null of its own margins. The work is done on the host, and every choice depends on the table alone.
"""

import math

import numpy as np

from .exact import MAX_CELLS, narrow_tail
from .margins import MarginMemo, Margins, group
from .nulls import Tails, look_up
from .rounding import FEW_OUTSIDE, coarsen, trim
from .saddlepoint import FEW_IN_SMALL_ROWS, MAX_ROWS

LEAST_NARROW = 1e-5
OWN_FROM, OWN_TO = math.log(2e-3), math.log(1e-16)
SMOOTH_FLOOR = math.log(1.5)
BATCH_TOTALS = 1 << 17  # these bound the work space
BATCH_MARGINS = 256


def thin_log_tail(
    nulls: MarginMemo,
    margins: Margins,
    g: np.ndarray,
    mean: np.ndarray,
    log_probability: np.ndarray,
) -> np.ndarray:
    """ln P(G >= g) for each table, or NaN where no method applies. `mean` is E0[G].

    A null that takes over further out is held to the range left to it, so tails fall as G rises.
    """
    log_tail, exact = np.full(g.size, np.nan), np.ones(g.size, bool)
    least, most = np.full(g.size, -np.inf), np.zeros(g.size)
    first, which = group(margins.fingerprints())
    distinct = margins.take(first)
    levels, classes = distinct.lengths()
    own = (np.minimum(levels, classes) <= MAX_ROWS).take(which)  # until a cheaper null has served

    def chosen(tables: np.ndarray) -> tuple[Margins, np.ndarray]:
        """The distinct margins of some tables, and which of them each has."""
        used = np.bincount(which.take(tables), minlength=first.size) > 0
        return distinct.take(used.nonzero()[0]), (used.cumsum() - 1).take(which.take(tables))

    (at,) = (levels * classes <= MAX_CELLS).take(which).nonzero()
    if at.size:
        tail = narrow_tail(distinct, which[at], g[at])
        log_tail[at], own[at] = np.log(np.maximum(tail, 0)), ~(tail >= LEAST_NARROW)
        most[at[tail < LEAST_NARROW]] = math.log(LEAST_NARROW)

    (at,) = (own & np.isnan(log_tail)).nonzero()
    if at.size:
        some, number = chosen(at)
        rounded = coarsen(some)
        at, number = (one[rounded.which.take(number) >= 0] for one in (at, number))
    if at.size:
        found = _read(nulls, rounded.margins, rounded.which.take(number), g[at], mean[at], False)
        log_tail[at], exact[at] = found.log_tail, found.exact
        outside = rounded.outside.take(number)
        # Only some exact nulls keep their atoms in place, and only some saddlepoints are sharp.
        sound = np.where(found.exact, outside <= FEW_OUTSIDE, outside > FEW_IN_SMALL_ROWS)
        between = (found.log_tail < OWN_FROM) & (found.log_tail > OWN_TO)
        own[at] = between | found.beyond | ~sound
        least[at[sound & ~found.beyond]] = OWN_TO
        most[at] = np.where(sound, np.where(between, OWN_FROM, np.fmin(found.log_tail, 0)), 0)

    (at,) = own.nonzero()
    if at.size:
        some, number = chosen(at)
        found = _read(nulls, trim(some), number, g[at], mean[at], True)
        log_tail[at], exact[at] = np.clip(found.log_tail, least[at], most[at]), found.exact
    # An exact tail holds the table already; its floor only stands in where it underflows.
    return np.maximum(log_tail, log_probability + SMOOTH_FLOOR * ~exact)


def _read(
    nulls: MarginMemo,
    margins: Margins,
    which: np.ndarray,
    g: np.ndarray,
    mean: np.ndarray,
    own: bool,
) -> Tails:
    """Each g in the null of `margins[which]`, as `look_up` reads it."""
    size = min(max(BATCH_TOTALS // (len(margins.levels) + len(margins.classes)), 1), BATCH_MARGINS)
    if margins.width <= size:
        return look_up(nulls.get(margins), which, g, mean, own)
    found = Tails(np.empty(g.size), np.empty(g.size, bool), np.empty(g.size, bool))
    order, starts = which.argsort(), np.arange(0, margins.width, size)
    runs = np.split(order, which.take(order).searchsorted(starts[1:]))
    for start, run in zip(starts.tolist(), runs, strict=True):
        built = nulls.get(margins.take(np.arange(start, min(start + size, margins.width))))
        part = look_up(built, which[run] - start, g[run], mean[run], own)
        for whole, values in zip(found, part, strict=True):
            whole[run] = values
    return found
