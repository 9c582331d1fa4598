"""A factor whose levels each have their own intercept, and perhaps slopes, but never a dummy.

What the dummies would leave of a column is that column less its fit within each level. This takes
time and memory linear in the rows, however many levels there are.
"""

from dataclasses import dataclass
from typing import NamedTuple

from .._backend import Array, Sparse, cluster_sums, cluster_weights, device_of, namespace, sparse

ROUNDING = 1e-18  # the share of a covariate's squares in a level that is too small to give a slope


class LevelTerm(NamedTuple):
    """The intercept or one slope of all levels, less what their earlier terms explain of it."""

    unit: Array  # (stack, rows): its weighted squares add up to 1 in each level that has the term
    squares: Array  # (stack, levels): those squares before scaling, or 0 if the level lacks it


@dataclass(frozen=True)
class FixedEffect:
    """Weights are shaped (stack, rows). Values must be finite, even on rows of weight 0."""

    codes: Array  # each row's level as int64, from 0, on the device that does the work
    count: int
    slopes: tuple[Array, ...] = ()  # the covariates (rows,) whose slope differs among the levels

    def totals(self, values: Array) -> Array:
        """The sum (stack, levels) of the values (stack, rows) in each level."""
        codes = namespace(values).broadcast_to(self.codes, values.shape)
        return cluster_weights(values, codes, self.count)

    def on_rows(self, of_levels: Array) -> Array:
        """For each row, its level's entry of an array (stack, levels, ...)."""
        return namespace(of_levels).take(of_levels, self.codes, axis=1)

    def terms(self, weights: Array) -> list[LevelTerm]:
        """The intercept and then the slopes, made orthonormal within each level."""
        found: list[LevelTerm] = []
        for column in (namespace(weights).ones_like(weights), *self.slopes):
            found.append(self.next_term(column, weights, found))
        return found

    def next_term(self, column: Array, weights: Array, earlier: list[LevelTerm]) -> LevelTerm:
        """The term that a column (rows,), or each of a stack of them, adds to the earlier ones."""
        xp = namespace(weights)
        squares = whole = self.totals(weights * column * column)
        for unit, _ in earlier:
            column = column - unit * self.on_rows(self.totals(weights * unit * column))
        if earlier:
            squares = self.totals(weights * column * column)
            squares = xp.where(squares > ROUNDING * whole, squares, 0.0)
        return LevelTerm(
            column * self.on_rows(xp.where(squares > 0, squares, xp.inf) ** -0.5), squares
        )

    def fitted(self, values: Array, weights: Array) -> Array:
        """The weighted least-squares fit of `values` (stack, rows, columns) within each level."""
        if not values.shape[2]:
            return values
        codes, found = namespace(values).broadcast_to(self.codes, weights.shape), None
        for unit, _ in self.terms(weights):
            own = self.on_rows(cluster_sums(values, weights * unit, codes, self.count))
            own *= unit[:, :, None]
            found = own if found is None else found + own
        return found

    def leverage(self, weights: Array) -> Array:
        """The effect's part (stack, rows) of the hat matrix's diagonal."""
        return weights * sum(unit * unit for unit, _ in self.terms(weights))

    def rank(self, weights: Array) -> Array:
        """The number (stack,) of intercepts and slopes that the rows determine."""
        xp = namespace(weights)
        return sum(xp.count_nonzero(squares, axis=1) for _, squares in self.terms(weights))

    def coordinates(self, weights: Array) -> list[Sparse]:
        """For each term, the matrix (levels, rows) that gives columns' coordinates on it.

        Here the weights are those of one fit (rows,).
        """
        shape, rows = (self.count, weights.shape[0]), device_of(weights).arange(weights.shape[0])
        return [
            sparse.from_entries(sparse.Entries(self.codes, rows, weights * unit[0, :]), shape)
            for unit, _ in self.terms(weights[None, :])
        ]
