"""The tables of many pairs at once, and a bound on G that rules most of them out.

For each class k, the tables are one product: onehot(left[y == k])' @ onehot(right[y == k]).

G is the least deviance of any fit that the null model allows, so each such fit bounds it (BOOST;
Wan et al. 2010). Without an interaction, naive Bayes is one: a cell's rows are shared among the
classes in proportion to N_ak N_bk / N_k. The deviance is bounded in turn, without a logarithm, by
ln r <= (r - 1)(r + 5) / (4r + 2), which is exact to third order at r = 1.
"""

import numpy as np

from ..._backend import (
    LOOKUP,
    Array,
    device_of,
    fusable,
    fused,
    gather,
    is_large,
    namespace,
    pick,
    slices,
    to_host,
    true_cells,
)
from ..._data import ALL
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
    device, inner = device_of(starts), count_common_rows(left.cells, right.cells, edges)
    assert left.totals is not None and right.totals is not None
    totals, levels = (
        (left.totals[..., None], right.totals[..., None, :]),
        (left.levels, right.levels),
    )
    passes = _may_reach(inner, *totals, levels, interaction, least)
    first, second = map(
        to_host, true_cells(passes & (device.arange(len(right)) >= starts[:, None]))
    )
    down, across = pick(left.totals, ALL, ALL, first), pick(right.totals, ALL, ALL, second)
    tables = _complete(pick(inner, ALL, ALL, ALL, first, second), down, across, levels)
    return first, second, device.xp.permute_dims(tables, (3, 0, 1, 2))


@fusable("pairs", when=lambda *_: False)  # the CPU's kernel takes all the steps at once
def count_common_rows(left: Array, right: Array, edges: np.ndarray) -> Array:
    """Int32 counts (left planes, right planes, classes, left columns, right columns)."""
    device, (down, _, height), (across, _, width) = device_of(left), left.shape, right.shape
    xp = device.xp
    counts = device.zeros((down, across, len(edges) - 1, height, width), xp.int32)
    for number in range(len(edges) - 1):
        for words in slices(int(edges[number]), int(edges[number + 1]), WORDS_AT_ONCE):
            one, other = (unpack(side[:, words, :], xp.float32) for side in (left, right))
            product = xp.reshape(xp.astype(one @ other.T, xp.int32), (down, height, across, width))
            counts[:, :, number, ...] += xp.permute_dims(product, (0, 2, 1, 3))
    return counts


def _complete(inner: Array, left: Array, right: Array, levels: tuple[int, int]) -> Array:
    """The tables, whose last slots follow from each side's totals. Missing values are left out."""
    xp = namespace(inner)
    last = left[:-1, ...] - xp.sum(inner, axis=1, dtype=xp.int32)
    upper = xp.concat([inner, last[:, None, ...]], axis=1)
    last = right - xp.sum(upper, axis=0, dtype=xp.int32)
    return xp.concat([upper, last[None, ...]])[: levels[0], : levels[1], ...]


@fused(slice(-2, None), least=LOOKUP)
def _may_reach(
    inner: Array,
    left: Array,
    right: Array,
    levels: tuple[int, int],
    interaction: bool,
    least: Array,
) -> Array:
    """Whether an upper bound on each pair's G reaches `least`, at a lower bound on its df."""
    xp = namespace(inner)
    tables = xp.astype(_complete(inner, left, right, levels), xp.float64)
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
        sides = sum(occupied(xp.sum(one, axis=2, keepdims=True)) for one in (first, second))
        free = xp.where(cells < 4, 0, xp.maximum(cells - sides + 1, 1))
    else:
        free = cells - 1
    return bound >= gather(least, xp.maximum(free * (occupied(classes) - 1), 0))
