"""Fixed effects, which are swept out of the columns and never get dummies.

What a factor's dummies leave of a column is that column less its weighted mean in each level. This
takes time and memory linear in the rows, however many levels there are.
"""

from dataclasses import dataclass

from .._backend import Array, Sparse, cluster_sums, cluster_weights, device_of, namespace, sparse


@dataclass(frozen=True)
class FixedEffect:
    """A factor whose levels each have their own intercept."""

    codes: Array  # each row's level as int64, from 0, on the device that does the work
    count: int

    def totals(self, weights: Array) -> Array:
        """The sum (stack, count) of the weights (stack, rows) in each level."""
        codes = namespace(weights).broadcast_to(self.codes, weights.shape)
        return cluster_weights(weights, codes, self.count)

    def indicator(self, weights: Array) -> Sparse:
        """The matrix (count, rows) that gives the coordinates of columns in the levels' basis."""
        device = device_of(weights)
        xp, totals = device.xp, self.totals(weights[None, :])[0, :]
        values = weights / xp.sqrt(xp.take(xp.where(totals > 0, totals, 1.0), self.codes))
        entries = sparse.Entries(self.codes, device.arange(weights.shape[0]), values)
        return sparse.from_entries(entries, (self.count, weights.shape[0]))

    def means(self, values: Array, weights: Array) -> Array:
        """For each row of `values` (stack, rows, columns), the weighted mean of its level.

        The values must be finite, even on rows of weight 0. A level without weight has mean 0.
        """
        if not values.shape[2]:
            return values
        xp, totals = namespace(values), self.totals(weights)
        sums = cluster_sums(values, weights, xp.broadcast_to(self.codes, weights.shape), self.count)
        return xp.take(sums / xp.where(totals > 0, totals, 1.0)[:, :, None], self.codes, axis=1)
