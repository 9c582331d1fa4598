"""Skips features that repeat one already selected."""

from collections.abc import Iterator

import numpy as np

from .._backend.schedule import Scheduler
from .._input.parts import Features
from .prune_association import Associations, Group

NO_PROXY = -1
BATCH = 512
MAX_FETCHED = 1 << 14
DIGITS = 10  # associations are rounded, so that every device draws the line in the same place


class Pruner:
    def __init__(
        self, features: Features, used: np.ndarray, n_levels: np.ndarray, scheduler: Scheduler
    ) -> None:
        """`used` is a mask of the rows to measure association on."""
        self.features, self.scheduler = features, scheduler
        self.associations = Associations(features, used, n_levels, scheduler)

    def walk(
        self, candidates: np.ndarray, most: int, limit: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The features kept, in order, and for each input feature the one that stands for it."""
        self.features.hold(candidates[: max(min(BATCH, 2 * most + 8), most + most // 4)])
        # As a scheduler's one block, the products keep to `n_jobs`.
        return self.scheduler.run(lambda _, __: self._walk(candidates, most, limit), [0], id)[0]

    def _walk(
        self, candidates: np.ndarray, most: int, limit: float
    ) -> tuple[np.ndarray, np.ndarray]:
        measure, proxy = self.associations, np.full(self.features.shape[1], NO_PROXY)
        groups: list[Group] = []
        selected: list[int] = []
        near = limit - 10.0**-DIGITS
        for batch in self._batches(candidates, most):
            batch, within = measure.within(batch)
            positions = batch.positions
            closest, stand_in = np.zeros(len(positions)), np.full(len(positions), NO_PROXY)
            for group in groups:
                among = measure.between(group, batch)
                (at,) = (among.max(axis=0) > near).nonzero()
                among = among[:, at].round(DIGITS)
                closer = among.max(axis=0) > closest[at]
                stand_in[at[closer]] = group.positions[among.argmax(axis=0)[closer]]
                closest[at[closer]] = among.max(axis=0)[closer]

            kept, has_like = (
                [],
                (np.triu(within > near, 1)).any(axis=1) | measure.unordered[positions],
            )
            for index, position in enumerate(positions.tolist()):
                if closest[index] > limit:
                    proxy[position] = stand_in[index]
                    continue
                if len(selected) == most:
                    return np.array(selected, np.int64), proxy
                selected.append(position)
                kept.append(index)
                if has_like[index]:
                    row = measure.with_later(batch, index, within[index]).round(DIGITS)
                    stand_in[row > closest] = position
                    closest = np.maximum(closest, row)
            if kept:
                joined = bool(groups) and len(groups[-1].positions) + len(kept) <= BATCH
                groups.append(measure.keep(batch, np.array(kept), groups.pop() if joined else None))
        return np.array(selected, np.int64), proxy

    def _batches(self, candidates: np.ndarray, most: int) -> Iterator[Group]:
        """Fetching from a CSR matrix reads all of it, so ever more batches are fetched at once."""
        size = min(BATCH, most + most // 8 + 8)
        start, fetched = 0, -(-(most + most // 8) // size) * size
        while start < len(candidates):
            fetched = min(max(fetched, size), MAX_FETCHED)
            yield from self.associations.read(candidates[start : start + fetched], size)
            start, fetched, size = start + fetched, 4 * fetched, min(BATCH, 2 * size)
