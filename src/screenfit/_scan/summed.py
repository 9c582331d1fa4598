"""A scan's sums add over rows, so chunks of rows are summed where they are.

That settles classical fits of complete columns. The others need their rows again, and are gathered.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import add
from typing import Any, NamedTuple

import numpy as np

from .._backend import to_host
from .._data import Part
from .blocks import DenseScanBlock, Plan
from .null import NullModel
from .plan import Pass
from .slopes import from_sums
from .sums import Fits, Sums

MAX_SHRINKAGE = 100.0  # of the squares, when chunks move to one shift: it costs as many ulps


class Subtotal(NamedTuple):
    """One model's sums over some of its rows, on the host."""

    sums: Sums
    shift: np.ndarray
    own_squares: np.ndarray  # with each chunk about its own shift
    weights: np.ndarray  # the sum of each of the model's
    rows: int

    def plus(self, other: "Subtotal") -> "Subtotal":
        step, (cross, squares, gaps, moved) = other.shift - self.shift, other.sums
        total = cross[:, 0] * (other.rows / other.weights[0])  # the first weight is constant
        squares = squares + step * (2 * total + other.rows * step)
        shifted = (cross + step[:, None] * other.weights, squares, gaps, moved + (step != 0))
        sums = Sums(*map(add, self.sums, shifted))
        return Subtotal(sums, self.shift, *map(add, self[2:], other[2:]))


Subtotals = list[Subtotal | None]  # for each model; None if it uses none of the rows


def suits_sums(stored: Part, models: list[NullModel]) -> bool:
    """Whether sums may settle the columns, and are smaller than a chunk."""
    floats = sum(model.size + 5 for model in models)
    return all(one.cov == "classical" for one in models) and stored.data.column_bytes > 8 * floats


@dataclass(frozen=True)
class SummedScan:
    part: Part
    models: list[NullModel]
    sweep: Pass  # with one thread
    finish_fits: Callable[[Fits, None], Any]

    def summarise(self, rows: slice, _: slice, cells: Any) -> Subtotals:
        with self.sweep.across.device.activate():
            return [self._sum(replace(self.part, data=cells), rows, one) for one in self.models]

    def _sum(self, part: Part, rows: slice, model: NullModel) -> Subtotal | None:
        used, sweep = model.recipe.used[rows], self.sweep
        if not used.any():
            return None
        band = model.band(rows)
        model = replace(
            model, recipe=replace(model.recipe, used=used), used=band.used, held=band.weights
        )

        def work(_: Any, block: Any) -> list[np.ndarray]:
            ((sums, shift),) = block.sums([model])
            return [*map(to_host, (*sums, shift))]

        found = sweep.across.run(work, sweep.cut(replace(part, columns=None)), sweep.load)
        cross, squares, gaps, moved, shift = map(np.concatenate, zip(*found, strict=True))
        weights = to_host(sweep.across.device.xp.sum(band.weights, axis=0))
        return Subtotal(Sums(cross, squares, gaps, moved), shift, squares, weights, int(used.sum()))

    def merge(self, sums: Sequence[Subtotals]) -> Subtotals:
        totals: Subtotals = [None] * len(self.models)
        with np.errstate(all="ignore"):
            for some in sums:
                pairs = zip(totals, some, strict=True)
                totals = [a.plus(b) if a and b else a or b for a, b in pairs]
        return totals

    def finish(self, columns: slice, totals: list[Subtotal]) -> tuple[list[Any], np.ndarray]:
        """The outcomes of the columns that are settled, and the positions of the others."""
        scheduler, positions = self.sweep.across, np.r_[columns]
        device, left = scheduler.device, positions < 0
        block = DenseScanBlock(
            Plan(scheduler, (), self.sweep.large, self.sweep.features), self.part
        )
        for one in totals:
            left |= (one.sums.gaps > 0) | ~(one.own_squares / MAX_SHRINKAGE <= one.sums.squares)

        def work(at: np.ndarray, _: Any) -> Any:
            found = [
                from_sums(
                    block, model, Sums(*(device.put(field[at]) for field in one.sums)), None, False
                )
                for model, one in zip(self.models, totals, strict=True)
            ]
            doubtful = np.any([to_host(mask).any(axis=1) for _, mask in found], axis=0)
            if not doubtful.any():
                return positions[at], [self.finish_fits(fits, None) for fits, _ in found]
            left[at[doubtful]] = True
            return None if doubtful.all() else work(at[~doubtful], None)

        done = np.flatnonzero(~left)
        runs = [done[run] for run in scheduler.split(len(done), self.sweep.feature_bytes)]
        return [*filter(None, scheduler.run(work, runs, id))], positions[left]
