"""The exact null of G under fixed margins, by a recursion over the columns of the table.

Given its margins, a table's probability is proportional to the product of its cells' Poisson
probabilities, and G is the sum of their deviances. So tables are filled cell by cell, and partial
tables that leave the same row totals with nearly the same G are merged. A margin drops out when it
needs too many partial tables: its null then has many atoms, which suits the saddlepoint.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .._backend.ops import special

TIE = 1e-4  # values of G this close are equal
MERGE_WIDTH = 0.25  # partial tables merge, at their mean G, within intervals of this width
ENUMERATED_CELLS = 6  # 2 x 2 and 3 x 2 tables are listed without merging
MAX_ENUMERATED = 3000
MAX_MERGED = 6000  # partial tables at any one cell
MAX_STATES = 25  # or more in narrow tables and fewer in wide ones, to keep states x columns within:
STATES_BY_COLUMNS = 600, 3200
LOG_UNDERFLOW = -600.0


class Cells(NamedTuple):
    """The weight and deviance of count k in cell (i, j) of a margin are at `origin[i, j] + k`."""

    origin: np.ndarray  # (rows, columns, margins)
    weight: np.ndarray
    deviance: np.ndarray


class Partial(NamedTuple):
    """Partly filled tables, in the order of their margins."""

    margin: np.ndarray
    left: np.ndarray  # (rows, tables): what each row has yet to place
    weight: np.ndarray
    g: np.ndarray

    def take(self, index: np.ndarray) -> "Partial":
        return Partial(*(field.take(index, axis=-1) for field in self))

    def fill(self, cells: Cells, row: int, column: int, count: np.ndarray) -> None:
        entry = cells.origin[row, column].take(self.margin) + count
        self.weight[:] *= cells.weight.take(entry)
        self.g[:] += cells.deviance.take(entry)
        self.left[row] -= count


def log_states(totals: np.ndarray) -> np.ndarray:
    """ln of the number of remainders that sorted totals can leave; the largest is implied."""
    return np.log1p(totals[:, :-1]).sum(axis=1)


def worth_trying(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Which margins the recursion stands a chance of finishing."""
    width = np.count_nonzero(columns, axis=1)
    limit = np.clip(MAX_STATES * width, *STATES_BY_COLUMNS) // width
    few_states = log_states(rows) < np.log(limit + 0.5)
    # The smallest tables have at most two free cells, whose ranges bound the number of tables.
    ranges = np.minimum(rows[:, -3:-1, None], columns[:, None, -3:-1]) + 1.0
    two_free = np.count_nonzero(rows, axis=1) * width <= ENUMERATED_CELLS
    return np.where(two_free, ranges.prod(axis=(1, 2)) <= MAX_ENUMERATED, few_states)


def exact_nulls(rows: np.ndarray, columns: np.ndarray) -> list[np.ndarray | None]:
    """The null of each margin, or None, in the form that `thin.py` describes.

    Totals are sorted, and `columns` may start with zeros. The margins are either all of at most
    `ENUMERATED_CELLS` cells or all of more.
    """
    n_margins, n_rows = rows.shape
    merged = n_rows * columns.shape[1] > ENUMERATED_CELLS
    budget, slack = (MAX_MERGED, MERGE_WIDTH) if merged else (MAX_ENUMERATED, TIE)
    cells = _cells(rows, columns)
    tables = Partial(np.arange(n_margins), rows.T.copy(), np.ones(n_margins), np.zeros(n_margins))
    last = columns.shape[1] - 1
    for column in range(last):
        if merged:
            tables = _merge(tables, rows)
        room = columns[:, column].take(tables.margin)
        for row in range(n_rows - 1):
            low = np.maximum(room - tables.left[row + 1 :].sum(axis=0), 0)
            choices = np.minimum(tables.left[row], room) - low + 1
            choices *= (np.bincount(tables.margin, choices, n_margins) <= budget)[tables.margin]
            if not choices.any():
                return [None] * n_margins
            parent, count = _ranges(low, choices)
            tables, room = tables.take(parent), room.take(parent) - count
            tables.fill(cells, row, column, count)
        tables.fill(cells, n_rows - 1, column, room)
    for row in range(n_rows):
        tables.fill(cells, row, last, tables.left[row])
    ends = np.searchsorted(tables.margin, np.arange(n_margins + 1))
    return [
        _steps(tables.g[start:end], tables.weight[start:end], slack) if end > start else None
        for start, end in pairwise(ends.tolist())
    ]


def _ranges(low: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ranges `low[i]` to `low[i] + size[i]` end to end: the i of each value, and the values."""
    owner = np.repeat(np.arange(size.size), size)
    return owner, np.arange(owner.size) + (low + size - size.cumsum()).take(owner)


def _cells(rows: np.ndarray, columns: np.ndarray) -> Cells:
    row, column, n = rows.T[:, None], columns.T[None], rows.sum(axis=1)
    low = np.maximum(row + column - n, 0)
    size = np.minimum(row, column) - low + 1
    cell, count = _ranges(low.ravel(), size.ravel())
    expected = np.maximum(row * (column / n), 1e-300).take(cell)
    k = count.astype(float)
    k_log_k = k * np.log(np.maximum(k, 1.0))
    half_deviance = k_log_k - k * np.log(expected) - k + expected
    # The last term keeps the likeliest count's weight near 1, so that products stay in range.
    log_weight = (
        k_log_k - k - special("gammaln", k + 1) - half_deviance + np.log1p(6 * expected) / 2
    )
    origin = size.cumsum().reshape(size.shape) - size - low
    return Cells(origin, np.exp(log_weight), 2 * half_deviance)


def _merge(tables: Partial, rows: np.ndarray) -> Partial:
    state = tables.left[0]
    for row in range(1, rows.shape[1] - 1):
        state = state * (rows[:, row] + 1).take(tables.margin) + tables.left[row]
    interval = (tables.g * (1 / MERGE_WIDTH)).astype(np.int64)
    key = (tables.margin * (state.max() + 1) + state) * (interval.max() + 1) + interval
    if key.max() > 16 * key.size:  # too sparse to count in place
        key = np.unique(key, return_inverse=True)[1]
    weight = np.bincount(key, tables.weight)
    kept = np.flatnonzero(weight > 0)
    member = np.empty(weight.size, np.int64)
    member[key] = np.arange(key.size)
    weight = weight.take(kept)
    g = np.bincount(key, tables.weight * tables.g).take(kept) / weight
    return tables.take(member.take(kept))._replace(weight=weight, g=g)


def _steps(g: np.ndarray, weight: np.ndarray, slack: float) -> np.ndarray:
    """The tail at G counts every atom down to `G - slack`, which covers what merging moved."""
    order = g.argsort()
    tail = weight.take(order[::-1]).cumsum()[::-1]
    null = np.zeros((3, g.size + 1))
    null[0, 1:] = g.take(order) + slack
    np.log(tail / tail[0], out=null[1, :-1])
    null[1, -1] = null[1, -2]
    null[1, null[1] < LOG_UNDERFLOW] = -np.inf
    return null
