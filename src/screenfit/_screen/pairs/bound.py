"""The tables of many pairs at once, and a bound on G that rules most of them out.

For each class k, the tables are one product: onehot(left[y == k])' @ onehot(right[y == k]).

G is the least deviance of any fit that the null model allows, so each such fit bounds it (BOOST;
Wan et al. 2010). Without an interaction, naive Bayes is one: a cell's rows are shared among the
classes in proportion to N_ak N_bk / N_k. The deviance is bounded in turn, without a logarithm, by
ln r <= (r - 1)(r + 5) / (4r + 2), which is exact to third order at r = 1.
"""

import numpy as np

from ..._backend import Array, device_of, fusable, gather, is_large, true_cells
from .planes import Planes, unpack

WORDS_AT_ONCE = 32  # few enough rows for float32 to count exactly, in little memory


def _has_many_cells(
    starts: Array, left: Planes, right: Planes, edges: np.ndarray, *_: object
) -> bool:
    size = left.levels * right.levels * max(len(edges) - 1, int(edges[-1]) // 2)
    return is_large(len(left) * len(right) * size)


@fusable("pairs", when=_has_many_cells)
def promising_pairs(
    starts: Array, left: Planes, right: Planes, edges: np.ndarray, interaction: bool, least: Array
) -> tuple[Array, Array, Array]:
    """The pairs whose G may reach `least[df]`: their columns on each side, and their tables.

    Left column i is paired with the right columns from `starts[i]` on. The tables are int32
    (pairs, left levels, right levels, classes).
    """
    device = device_of(starts)
    xp, tables = device.xp, _count(left, right, edges)
    bound, df = _bound(xp.astype(tables, xp.float64), interaction)
    paired = device.arange(len(right)) >= starts[:, None]
    first, second = true_cells(paired & (bound >= gather(least, df)))
    tables = xp.reshape(tables, (*tables.shape[:3], -1))
    kept = xp.take(tables, first * len(right) + second, axis=3)
    return first, second, xp.permute_dims(kept, (3, 0, 1, 2))


def _count(left: Planes, right: Planes, edges: np.ndarray) -> Array:
    """Int32 counts (left levels, right levels, classes, left columns, right columns)."""
    assert left.totals is not None and right.totals is not None
    device = device_of(left.cells)
    xp, down, across = device.xp, left.cells.shape[0], right.cells.shape[0]
    counts = device.zeros((down + 1, across + 1, len(edges) - 1, len(left), len(right)), xp.int32)
    for number in range(len(edges) - 1):
        for start in range(edges[number], edges[number + 1], WORDS_AT_ONCE):
            words = slice(start, min(start + WORDS_AT_ONCE, int(edges[number + 1])))
            one, other = (unpack(side.cells[:, words, :], xp.float32) for side in (left, right))
            product = xp.reshape(xp.astype(one @ other.T, xp.int32), (down, -1, across, len(right)))
            counts[:-1, :-1, number, ...] += xp.permute_dims(product, (0, 2, 1, 3))
    inner = xp.sum(counts[:-1, ...], axis=1, dtype=xp.int32)
    counts[:-1, -1, ...] = left.totals[:-1, :, :, None] - inner
    counts[-1, ...] = right.totals[:, :, None, :] - xp.sum(counts, axis=0, dtype=xp.int32)
    return counts[: left.levels, : right.levels, ...]


def _bound(tables: Array, interaction: bool) -> tuple[Array, Array]:
    """For each pair, a number that G does not exceed, and one that its df is not below."""
    xp = device_of(tables).xp
    first, second, pair = (xp.sum(tables, axis=axis, keepdims=True) for axis in (1, 0, 2))
    classes = xp.sum(first, axis=0, keepdims=True)
    share = first * second / xp.maximum(classes, 1.0) if interaction else classes
    fitted = pair * share / xp.maximum(xp.sum(share, axis=2, keepdims=True), 1e-300)
    terms = tables * (tables - fitted) * (tables + 5 * fitted)
    bound = xp.sum(terms / (fitted * (2 * tables + fitted) + 1e-300), axis=(0, 1, 2))

    def occupied(totals: Array) -> Array:
        return xp.count_nonzero(totals, axis=(0, 1, 2))

    cells = occupied(pair)
    if interaction:  # it takes four cells to show one
        levels = sum(occupied(xp.sum(one, axis=2, keepdims=True)) for one in (first, second))
        free = xp.where(cells < 4, 0, xp.maximum(cells - levels + 1, 1))
    else:
        free = cells - 1
    return bound, free * (occupied(classes) - 1)
