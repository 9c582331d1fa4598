"""Some columns of a block, with their levels found and counted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._backend.devices import Array, namespace
from .._backend.ops import pick
from .._input.classes import Classes
from .._input.levels import Levels
from .._input.parts import MISSING_CODE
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
    ) -> Tables:
        """The tables of each stratum that has rows. Its classes follow those of the one before.

        Missing values are left out, or make the lowest level. `classes` replaces the piece's own.
        """
        counts = self.counts
        if classes is None:
            classes = self.classes
        elif counts is not None:
            counts = self.codes.count(classes)
        device, size = classes.device, classes.count // strata
        xp, used = device.xp, classes.totals_on_host.reshape(strata, size).any(axis=1).repeat(size)
        strata, kept = int(used.sum()) // size, slice(None) if used.all() else np.flatnonzero(used)
        totals = pick(classes.totals, kept) if missing_is_level or not self.gaps else None
        if counts is not None:
            counts = counts if used.all() else xp.take(counts, device.put(kept), axis=1)
            return Tables.of_grid(level_counts(counts, self.gaps, missing_is_level), totals, strata)
        assert isinstance(self.codes, DenseCodes)
        added = int(missing_is_level and self.gaps)
        numbers = device.put(np.r_[MISSING_CODE, used.cumsum() - 1][classes.on_host + 1])
        levels = self.codes.slots - self.gaps + added
        return Tables.of_codes(self.codes.cells + added, levels, numbers, size, strata, totals)


def level_counts(counts: Array, gaps: int, missing_is_level: bool) -> Array:
    """Counts by slot as counts by level."""
    if not (missing_is_level and gaps):
        return counts[gaps:, ...]
    if gaps == 1:
        return counts
    xp = namespace(counts)
    missing = xp.sum(counts[:gaps, ...], axis=0, keepdims=True, dtype=counts.dtype)
    return xp.concat([missing, counts[gaps:, ...]])
