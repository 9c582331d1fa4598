"""Keeps the best tests of a scan as its blocks go by."""

import numpy as np

from .._backend.devices import Array, Device, memory_bytes, namespace, to_host
from .._backend.ops import special, true_cells
from .._backend.tails import t_tail
from .scan_run import COUNTS, Tests, t_values
from .scan_sums import Fits

FIELDS = ("feature", "response", *Tests._fields)

Hits = dict[str, np.ndarray]


class HitList:
    """The `top` smallest p-values among those whose log is at most `log_limit`."""

    def __init__(self, top: int | None, log_limit: float, home: Device) -> None:
        self.top, self.log_limit, self.home = top, log_limit, home
        self.n_tests = 0
        self._pieces: list[Hits] = []
        self._held = 0
        self._room = memory_bytes(home) / (3 * 8 * len(FIELDS))  # sorting copies them twice

    def sift(self, fits: Fits, rare: Array | None) -> tuple[Hits, int]:
        """A block's hits, and how many tests it made. Workers call this.

        The limit only ever falls, so one that is out of date merely lets more through.
        """
        xp, log_limit = namespace(fits.df), self.log_limit
        tvalue, df = t_values(fits, rare)
        size = xp.where(xp.isnan(df), xp.nan, xp.abs(tvalue))
        tested = int(xp.count_nonzero(~xp.isnan(size)))
        # The tail of t lies above the normal's, so most fits need no p-value.
        least = -float(special("ndtri_exp", np.array(log_limit - np.log(2)))) - 1e-9
        feature, response = true_cells(size >= least)
        log_pvalue = t_tail(tvalue[feature, response], xp.take(df[:, 0], feature))[1]
        if self.top is not None and log_pvalue.shape[0] > self.top:
            log_limit = min(log_limit, float(xp.sort(log_pvalue, stable=False)[self.top - 1]))
        kept = log_pvalue <= log_limit
        feature, response, log_pvalue = feature[kept], response[kept], log_pvalue[kept]
        pairs = (fits.coef, fits.stderr, tvalue, fits.correlation)
        coef, stderr, tvalue, correlation = (one[feature, response] for one in pairs)
        counts = (xp.astype(xp.take(one, feature), xp.int64) for one in (fits.df, fits.n_obs))
        tests = Tests(coef, stderr, tvalue, xp.exp(log_pvalue), log_pvalue, correlation, *counts)
        return dict(zip(FIELDS, map(to_host, (feature, response, *tests)), strict=True)), tested

    def add(self, features: np.ndarray, responses: np.ndarray, sifted: tuple[Hits, int]) -> None:
        hits, tested = sifted
        hits["feature"], hits["response"] = features[hits["feature"]], responses[hits["response"]]
        self._pieces.append(hits)
        self._held += len(hits["feature"])
        self.n_tests += tested
        if self.top is not None and self._held >= 2 * self.top:
            self._pieces, self._held = [self._best()], self.top
            self.log_limit = float(self._pieces[0]["log_pvalue"][-1])
        if self._held > self._room:
            raise MemoryError(
                f"scan_hits has found {self._held:,} hits, and more would not fit in memory. "
                "Lower max_pvalue, or bound their number with top."
            )

    def finish(self) -> dict[str, Array]:
        with self.home.activate():
            return {name: self.home.put(values) for name, values in self._best().items()}

    def _best(self) -> Hits:
        counts = ("feature", "response", *COUNTS)
        hits = {
            name: np.concatenate(
                [np.zeros(0, np.int64 if name in counts else np.float64)]
                + [piece[name] for piece in self._pieces]
            )
            for name in FIELDS
        }
        order = np.lexsort((hits["response"], hits["feature"], hits["log_pvalue"]))[: self.top]
        return {name: values[order] for name, values in hits.items()}
