"""Sweeps any number of fixed effects out of a stack of fits, in memory linear in the rows.

With D the dummies of all the factors and W the weights, a column v has the effects a that solve
D'WD a = D'W v. The diagonal of D'WD holds each level's weight, and the rest is sparse: the weight
of the rows that two levels share. So one pass over the rows gives the equations, and conjugate
gradients solve them without reading X again. Later passes subtract the effects from each block,
which leaves a regression with the same slopes and residuals (Frisch and Waugh 1933).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations, pairwise
from operator import and_
from typing import NamedTuple

import numpy as np

from .._backend import (
    Array,
    Entries,
    Sparse,
    add_cluster_products,
    all_true,
    any_true,
    cluster_weights,
    column_squares,
    count_true,
    device_of,
    gather,
    max_by,
    namespace,
    shifted,
    sparse,
)
from .rows import Rows, RowSums
from .solve import LENGTH_NOISE, SPREAD_NOISE, heaviest_row, out_of_range
from .stacks import RowBlock

TOLERANCE = 1e-10  # of a column's length: what may be left in the means of the levels
MAX_ITERATIONS = 10_000
RIDGE = 1e-12  # D'WD is singular, so rounding errors alone can leave its equations unsolvable
MOSTLY_EXPLAINED = 1 - 1e-4  # past this share, what is left of a column is swept again
ITERATION_NOISE = 1e-6  # of a swept column's length, which the iterations may have left in it
SOLVER_BYTES = 64  # of work space for each level and column
UNLINKED = 1e-5  # the sum of a row's probes from which its levels are not linked


class FittedEffects(NamedTuple):
    """The effects of all the factors' levels, side by side. A level without rows has NaN.

    A last level, which never has rows, stands for a missing label.
    """

    x: Array  # (stack, levels, p)
    y: Array  # (stack, levels, r)
    weights: Array  # of each level's rows (stack, levels)
    probe: Array  # random effects (stack, levels) that add up to 0 in every row of the fit

    def of_rows(self, table: Array, block: RowBlock) -> Array:
        """For each row, the sum of its levels' entries in a table (stack, levels, columns)."""
        xp, (height, count, width) = namespace(table), table.shape
        flat = xp.reshape(table, (height * count, width))
        first, *rest = (
            xp.take(flat, xp.reshape(_in_stack(one, count), (-1,)), axis=0) for one in block.levels
        )
        for other in rest:
            first += other
        return xp.reshape(first, (*block.x.shape[:2], width))

    def are_known(self, block: RowBlock) -> Array:
        """Whether all the levels of each row (stack, rows) have an effect."""
        xp, count = namespace(self.weights), self.weights.shape[1]
        has_rows = xp.reshape(self.weights > 0, (-1,))
        return reduce(and_, (gather(has_rows, _in_stack(one, count)) for one in block.levels))

    def known(self, block: RowBlock) -> RowBlock:
        """The block with weight 0 in each row that has a level without an effect."""
        return block if all_true(used := self.are_known(block)) else block.only(used)

    def subtract(self, block: RowBlock) -> RowBlock:
        """What the effects leave of a block's x and y."""
        y = None if block.y is None else block.y - self.of_rows(self.y, block)
        return block._replace(x=block.x - self.of_rows(self.x, block), y=y)

    def are_linked(self, block: RowBlock) -> Array:
        """Whether the fit's rows determine the sum of each row's effects (stack, rows, 1).

        They do not for, say, a worker and a firm that no chain of jobs connects.
        """
        return namespace(self.probe).abs(self.of_rows(self.probe[:, :, None], block)) < UNLINKED

    def variances(self, block: RowBlock) -> Array:
        """The variance of each row's effect (stack, rows, 1), if the errors have variance 1."""
        if len(block.levels) > 1:
            raise ValueError(
                "Leverages are not known when several factors are absorbed. HC2, HC3 and guarded "
                "errors, standardised residuals and intervals for predictions need them. Absorb "
                "only the factor with the most levels, as in 'y ~ x + C(year) | firm'."
            )
        return self.of_rows(1 / self.weights[:, :, None], block)


class Sweep(NamedTuple):
    """A stack of fits whose fixed effects were found. Singletons have weight 0 in its rows."""

    effects: FittedEffects
    before: Rows
    after: Rows  # with the effects subtracted
    df: Array  # that the effects take (stack,)
    nested_df: Array  # the part of that from factors whose levels each lie within one cluster
    total: Array  # the sum of squares of y about its mean (stack, r)
    noise: Array  # the length that may be left of a column that the effects determine


def sweep_effects(rows: Rows) -> Sweep:
    """Find the effects of each column of x and y. Degrees of freedom are counted as in fixest."""
    model, device = rows.problem.model, rows.device
    xp, count, p = device.xp, model.levels + 1, model.layout.width
    edges = np.cumsum([0, *map(len, model.effects.values())]).tolist()
    weights, levels, clusters = _read_labels(rows, count)
    weights = _without_singletons(weights, levels, count)
    equations = _LevelEquations.of(weights, levels, count)
    has_rows = equations.weights > 0
    sizes = [count_true(has_rows[:, start:stop]) for start, stop in pairwise(edges)]
    nested_df = sum(
        xp.where(_is_nested(one, clusters, weights > 0, count), size - 1, 0.0)
        for one, size in zip(levels, sizes, strict=True)
    )
    del weights, levels, clusters

    def effects_in(table: Array) -> FittedEffects:
        halves = table[:, :, :p], table[:, :, p:]
        x, y = (xp.where(has_rows[:, :, None], one, xp.nan) for one in halves)
        return FittedEffects(x, y, equations.weights, probe)

    def level_sums() -> RowSums:
        """What the effects so far leave of each column: its sums in the levels, and its squares."""
        sums, squares = xp.zeros_like(table[:, :, None, :]), xp.zeros_like(origin)

        def weighted(block: RowBlock) -> tuple[Array, ...]:
            values = shifted(xp.concat(block[:2], axis=2), block.weights, xp.zeros_like(origin))
            roots = xp.ones_like(values[:, :, :1]) * block.precisions() ** 0.5
            return column_squares(values), roots, values, *block.levels

        def add(_: slice, found: tuple[Array, ...]) -> None:  # in place, since the table is large
            own, roots, values, *levels = found
            squares[...] += own
            for one in levels:
                add_cluster_products(sums, roots, values, one)

        rows.adjusted(effects_in(table).subtract).each(weighted, 0, add)
        return sums[:, :, 0, :], squares

    probe = equations.probe()
    table = device.zeros((rows.stack.height, count, p + rows.stack.width))
    rows = rows.adjusted(FittedEffects(None, None, equations.weights, probe).known)
    # To start from one of the rows removes any large offset, and makes a constant exactly 0.
    origin = xp.concat(heaviest_row(rows), axis=1)
    table[:, : edges[1], :] = origin[:, None, :]
    for is_first in (True, False):
        sums, squares = level_sums()
        if not all_true(xp.isfinite(squares)):
            raise out_of_range("large")
        if is_first:
            weight = xp.sum(equations.weights[:, : edges[1]], axis=1, keepdims=True)
            total = squares - xp.sum(sums[:, : edges[1], :], axis=1) ** 2 / weight
            length = xp.sqrt(squares + weight * origin * origin)
            noise = LENGTH_NOISE * length + SPREAD_NOISE * xp.sqrt(squares)
        explained = xp.zeros_like(squares)
        for some in rows.problem.scheduler.split(table.shape[2], SOLVER_BYTES * has_rows.size):
            step = equations.solve(sums[:, :, some], squares[:, some])
            table[:, :, some] += step
            explained[:, some] = _column_dots(step, sums[:, :, some])
        del sums
        if all_true(explained <= MOSTLY_EXPLAINED * squares):
            break
    if equations.links is not None:
        noise += ITERATION_NOISE * xp.sqrt(xp.maximum(squares - explained, 0.0))
    noise = xp.concat([xp.zeros_like(weight), noise[:, :p]], axis=1)
    effects, df = effects_in(table), xp.maximum(sum(sizes) - (len(sizes) - 1), 0.0)
    return Sweep(effects, rows, rows.adjusted(effects.subtract), df, nested_df, total[:, p:], noise)


def _in_stack(levels: Array, count: int) -> Array:
    """Levels (stack, rows) as positions in a flattened table (stack, count)."""
    height = levels.shape[0]
    return levels if height == 1 else levels + count * device_of(levels).arange(height)[:, None]


def _level_totals(weights: Array, levels: Sequence[Array], count: int) -> Array:
    """The sum of the weights (stack, rows) in each level (stack, count)."""
    return sum(cluster_weights(weights, one, count) for one in levels)


def _read_labels(rows: Rows, count: int) -> tuple[Array, list[Array], list[Array]]:
    """The weights, levels and clusters of all rows. A row with a missing label has weight 0."""
    xp, found = rows.device.xp, list[tuple[Array, ...]]()

    def labels(block: RowBlock) -> tuple[Array, ...]:
        block = block.only(block.is_labelled(count))
        return block.weights, *block.levels, *block.clusters[:2]

    rows.each(labels, 0, lambda _, arrays: found.append(arrays))
    weights, *codes = (xp.concat(parts, axis=1) for parts in zip(*found, strict=True))
    factors = len(rows.problem.levels)
    return weights, codes[:factors], codes[factors:]


def _without_singletons(weights: Array, levels: Sequence[Array], count: int) -> Array:
    """The weights, with 0 for each row that is alone in a level, or is once others are left out.

    Such a row says nothing about the slopes. To count it would only shrink clustered errors.
    """
    xp, used = namespace(weights), weights > 0
    while any_true(alone := _level_totals(xp.astype(used, xp.float64), levels, count) == 1):
        for one in levels:
            used &= ~gather(xp.reshape(alone, (-1,)), _in_stack(one, count))
    return xp.where(used, weights, 0.0)


def _is_nested(levels: Array, clusters: Sequence[Array], used: Array, count: int) -> Array:
    """For each fit, whether one of the clusterings keeps the rows of every level together."""
    xp, cells = namespace(used), _in_stack(levels, count)
    nested = xp.zeros_like(used[:, 0])
    for codes in clusters:
        own = xp.reshape(xp.where(used, codes, 0), (-1,))
        last = max_by(xp.reshape(cells, (-1,)), used.shape[0] * count, own)
        nested |= xp.all(~used | (gather(last, cells) == codes), axis=1)
    return nested


def _column_dots(left: Array, right: Array) -> Array:
    return namespace(left).vecdot(left, right, axis=-2)


@dataclass(frozen=True)
class _LevelEquations:
    """The matrix D'WD for each fit of a stack."""

    weights: Array  # the diagonal (stack, levels)
    links: Sparse | None  # the part above it, for the whole stack. One factor has none.

    @classmethod
    def of(cls, weights: Array, levels: Sequence[Array], count: int) -> "_LevelEquations":
        xp, size, links = namespace(weights), weights.shape[0] * count, None
        for pair in combinations((_in_stack(one, count) for one in levels), 2):
            entries = Entries(*(xp.reshape(one, (-1,)) for one in (*pair, weights)))
            shared = sparse.from_entries(entries, (size, size))
            links = shared if links is None else links + shared
        return cls(_level_totals(weights, levels, count), links)

    def times(self, effects: Array) -> Array:
        device, product = device_of(effects), self.weights[:, :, None] * effects
        if self.links is not None:
            flat = device.xp.reshape(effects, (-1, effects.shape[2]))
            product *= 1 + RIDGE
            for half in (self.links, self.links.T):
                product += device.xp.reshape(sparse.product(half, flat, device), effects.shape)
        return product

    def solve(self, sums: Array, squares: Array) -> Array:
        """The effects (stack, levels, columns) of columns with these sums and squared lengths.

        This is the conjugate gradient method, preconditioned by the diagonal. One factor takes one
        step. A column that has converged stays as it is, so that the others do not change it.
        """
        xp = namespace(sums)
        inverse = xp.where(self.weights > 0, 1 / self.weights, 0.0)[:, :, None]
        effects, direction = xp.zeros_like(sums), inverse * sums
        left = _column_dots(sums, direction)
        for _ in range(MAX_ITERATIONS):
            if not any_true(active := left > TOLERANCE**2 * squares):
                return effects
            change = self.times(direction)
            step = xp.where(active, left / _column_dots(direction, change), 0.0)[:, None, :]
            effects += step * direction
            sums = sums - step * change
            means = inverse * sums
            before, left = left, _column_dots(sums, means)
            direction = means + xp.where(active, left / before, 0.0)[:, None, :] * direction
        raise RuntimeError(
            f"The fixed effects did not converge in {MAX_ITERATIONS:,} iterations, since few rows "
            "link the levels of one factor to those of another. Absorb only the factor with the "
            "most levels and write the others as terms, as in 'y ~ x + C(year) | firm'."
        )

    def probe(self) -> Array:
        """A random solution of D a = 0: random effects, less those fitted to their sums."""
        device = device_of(self.weights)
        drawn = device.put(np.random.default_rng(0).standard_normal((self.weights.shape[1], 1)))
        drawn = device.xp.where(self.weights[:, :, None] > 0, drawn, 0.0)
        sums = self.times(drawn)
        return (drawn - self.solve(sums, _column_dots(drawn, sums)))[:, :, 0]
