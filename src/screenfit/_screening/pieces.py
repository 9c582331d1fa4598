"""Some columns of a block, with their levels found and counted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._backend.devices import Array, namespace
from .._input.classes import Classes
from .._input.levels import Levels
from .coded import Codes, DenseCodes
from .tables import Tables


@dataclass(frozen=True)
class Piece:
    """The first `gaps` slots of the codes stand for missing values, and the rest for `levels`."""

    columns: np.ndarray  # positions in the part, rising
    make_codes: Callable[[], Codes]
    gaps: int
    levels: Levels
    classes: Classes  # of the rows that the codes have
    counts: Array  # (slots, classes, columns), or None if there are too many slots

    @cached_property
    def codes(self) -> Codes:
        """Made on demand: that may copy the block, and most screens need only the counts."""
        return self.make_codes()

    def tables(
        self, missing_is_level: bool, strata: int = 1, classes: Classes | None = None
    ) -> list[Tables]:
        """The tables of each stratum, whose classes are numbered after those of the one before.

        Missing values are left out, or make the lowest level. `classes` replaces the piece's own.
        """
        counts = self.counts
        if classes is None:
            classes = self.classes
        elif counts is not None:
            counts = self.codes.count(classes)
        size = classes.count // strata
        spans = [slice(first, first + size) for first in range(0, classes.count, size)]
        spans = [span for span in spans if classes.totals_on_host[span].any()]
        if counts is None:
            return [self._occurring_cells(classes, span, missing_is_level) for span in spans]
        counts = level_counts(counts, self.gaps, missing_is_level)
        complete = missing_is_level or not self.gaps
        return [
            Tables.of_grid(counts[:, span, :], classes.totals[span] if complete else None)
            for span in spans
        ]

    def _occurring_cells(self, classes: Classes, span: slice, missing_is_level: bool) -> Tables:
        assert isinstance(self.codes, DenseCodes)
        xp, added = classes.device.xp, int(missing_is_level and self.gaps)
        rows = classes.rows_of(span)
        return Tables.of_codes(
            xp.take(self.codes.cells, rows, axis=0) + added,
            self.codes.slots - self.gaps + added,
            xp.take(classes.codes, rows) - span.start,
            span.stop - span.start,
        )


def level_counts(counts: Array, gaps: int, missing_is_level: bool) -> Array:
    """Counts by slot as counts by level."""
    if not (missing_is_level and gaps):
        return counts[gaps:, ...]
    if gaps == 1:
        return counts
    xp = namespace(counts)
    missing = xp.sum(counts[:gaps, ...], axis=0, keepdims=True, dtype=counts.dtype)
    return xp.concat([missing, counts[gaps:, ...]])
