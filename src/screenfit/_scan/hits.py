"""Keeps the best tests of a scan, so that its memory does not grow with their number."""

from typing import NamedTuple

import numpy as np

from .._backend import Array, Device, memory_bytes, namespace, pick, to_host, true_cells
from .._blocks import TopK
from .pvalues import Tests

FIELDS = ("feature", "response", *Tests._fields)
SAMPLED_TESTS = 50_000  # from which the inflation factor is estimated


class Sifted(NamedTuple):
    """What is kept of one block, on the host."""

    fields: list[np.ndarray]  # of its hits, as in FIELDS
    tested: int
    sample: np.ndarray  # log p-values


class HitList:
    """The `top` smallest p-values among those whose log is at most `log_limit`."""

    def __init__(
        self, top: int | None, log_limit: float, shape: tuple[int, int], home: Device
    ) -> None:
        self.home, self.n_tests, self.sample = home, 0, [np.zeros(0)]
        self._best, self._log_limit, self._responses = TopK(top), log_limit, shape[1]
        self._stride = -(-shape[0] * shape[1] // SAMPLED_TESTS)
        self._room = memory_bytes(home) / (3 * 8 * len(FIELDS))  # sorting copies them twice
        floats, counts = np.zeros(0), np.zeros(0, np.int64)
        self._best.add(floats, counts, counts, counts, *[floats] * 6, counts, counts)

    def log_limit(self) -> float:
        """The limit only ever falls, so a worker whose copy is out of date merely keeps more."""
        return min(self._log_limit, self._best.bound)

    def sift(self, features: np.ndarray, tests: Tests) -> Sifted:
        log_pvalue, top = tests.log_pvalue, self._best.count
        xp, (feature, response) = namespace(log_pvalue), true_cells(log_pvalue <= self.log_limit())
        if top is not None and feature.shape[0] > top:
            own = log_pvalue[feature, response]
            kept = own <= xp.sort(own, stable=False)[top - 1]
            feature, response = feature[kept], response[kept]
        found = (xp.broadcast_to(field, log_pvalue.shape)[feature, response] for field in tests)
        sample = to_host(pick(log_pvalue, np.flatnonzero(features % self._stride == 0)))
        tested = int(xp.count_nonzero(~xp.isnan(log_pvalue)))
        return Sifted([*map(to_host, (feature, response, *found))], tested, sample.ravel())

    def add(self, features: np.ndarray, responses: np.ndarray, sifted: Sifted) -> None:
        feature, response = features[sifted.fields[0]], responses[sifted.fields[1]]
        log_pvalue, number = sifted.fields[FIELDS.index("log_pvalue")], feature * self._responses
        self._best.add(log_pvalue, number + response, feature, response, *sifted.fields[2:])
        self.n_tests += sifted.tested
        self.sample.append(sifted.sample)
        if self._best.held > self._room:
            raise MemoryError(
                f"scan_hits has found {self._best.held:,} hits, and more would not fit in memory. "
                "Lower max_pvalue, or bound their number with top."
            )

    def finish(self) -> dict[str, Array]:
        with self.home.activate():
            return dict(zip(FIELDS, map(self.home.put, self._best.best()[2:]), strict=True))
