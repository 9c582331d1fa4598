"""What the covariates leave of a few features, row by row.

The saddlepoint tail and the odds ratio need each row's share of a feature's score. For a rare
feature only the rows that differ from its most common value are listed. The others hold little of
the score's variance, in many small parts, and so count as one normal term (as in SAIGE).
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._backend import Array, Columns, Entries, gather, namespace, pick, put_cells, to_host
from .._data import VOTED_ROWS, Block, Products, tiles
from .._linear import NullModel
from .slopes import OwnRows, Slopes

RARE_SHARE = 1 / 8.1  # of the rows that are listed, and of the variance that the others may hold
TILE_SIZE = 4


class ListedRows(NamedTuple):
    """Some features on the rows that are listed for each. Arrays are (features, listed)."""

    features: np.ndarray  # positions in the block
    rows: Array | None  # None if all rows are listed
    present: Array  # False where a cell is missing, has no weight, or is only padding
    values: Array  # the feature less its origin
    unit: Array  # its residual, scaled so that the weighted squares of all rows add up to 1

    def on_rows(self, values: Array) -> Array:
        """Values that the model has for each row, as an array that broadcasts against `unit`."""
        return values[None, :] if self.rows is None else gather(values, self.rows)


class FeatureRows(NamedTuple):
    """A block's features beside one null model."""

    block: Block
    model: NullModel
    sums: Products
    slopes: Slopes

    def listed(self, features: np.ndarray) -> Iterator[ListedRows]:
        """The features a few at a time and in no set order, with only a rare one's own rows."""
        block, model, sums, slopes = self
        rare, moved = np.zeros(len(features), bool), to_host(pick(sums.moved, features))
        if model.covariates.effect is None and block.shape[0] >= VOTED_ROWS:
            kept = to_host(pick(slopes.length**2 / sums.squares, features))
            rare = (moved < RARE_SHARE * model.count) & (kept > 1 - RARE_SHARE)
            rare &= ~slopes.by_row[features]
        yield from self.whole(features[~rare])
        # Features are padded to one size, so each goes with others of about its own.
        widths = 4 ** np.ceil(np.log2(np.maximum(moved, 16)) / 2)
        for width in np.unique(widths[rare]).tolist():
            alike, depth = features[rare & (widths == width)], 1 + model.fit.basis.shape[1] / 8
            for some in tiles(len(alike), int(width * depth), block.device, TILE_SIZE):
                yield self._rare(alike[some])

    def whole(self, features: np.ndarray, depth: int = 1) -> Iterator[ListedRows]:
        """The features on all rows. The caller makes `depth` arrays of that size."""
        block, model, sums, slopes = self
        xp, effect, counts = block.device.xp, model.covariates.effect, model.fit.weights > 0
        if slopes.by_row[features].any():
            depth = max(depth, model.fit.basis.shape[1])
        for some in tiles(len(features), block.shape[0] * depth, block.device, TILE_SIZE):
            own = features[some]
            values = block.floats(own)
            values -= pick(sums.origin, own)[:, None]
            present = (values == values) & counts
            is_complete = bool(xp.all(present))
            values = values if is_complete else xp.where(present, values, 0.0)
            unit = values - pick(slopes.x_coef, own) @ model.plain_basis.T
            if effect is not None:
                unit -= effect.means(values.T[None, ...], model.fit.weights[None, :])[0, ...].T
            unit /= pick(slopes.length, own)[:, None]
            if len(again := np.flatnonzero(slopes.by_row[own])):
                exact = model.unweighted(OwnRows.of(block, model, own[again]).unit.T).T
                unit = put_cells(unit, (again,), exact)
            unit = unit if is_complete else xp.where(present, unit, 0.0)
            yield ListedRows(own, None, present, values, unit)

    def _rare(self, features: np.ndarray) -> ListedRows:
        block, model, sums, slopes = self
        entries = block.off_origin(features, pick(sums.origin, features))
        xp = namespace(entries.values)
        counts = xp.take(model.fit.weights, entries.rows) > 0
        cells = Columns.of_entries(Entries(*(one[counts] for one in entries)), len(features))
        place = block.device.arange(int(xp.max(cells.size)))
        present = place < cells.size[:, None]
        at = xp.where(present, cells.start[:, None] + place, 0)
        rows, values = gather(cells.rows, at), xp.where(present, gather(cells.values, at), 0.0)
        basis = xp.take(model.plain_basis, xp.reshape(rows, (-1,)), axis=0)
        fitted = xp.reshape(basis, (*rows.shape, -1)) @ pick(slopes.x_coef, features)[:, :, None]
        unit = (values - fitted[:, :, 0]) / pick(slopes.length, features)[:, None]
        return ListedRows(features, rows, present, values, xp.where(present, unit, 0.0))
