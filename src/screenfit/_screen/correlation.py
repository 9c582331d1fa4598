"""SIS: the absolute correlation of each feature with y, tested by `scan`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._backend import Array, namespace
from .._blocks import Scheduler
from .._data import Source
from .._scan import Fits, ScanJob, Tests, all_tests, run_all
from .scores import NO_CLASS, Keeper, Scores, blank_untestable


@dataclass(frozen=True)
class CorrelationScorer:
    features: Source
    y: np.ndarray  # NaN on the rows that are left out
    covariates: Array | None
    scheduler: Scheduler

    def scores(self, calibrate: bool, min_count: int, two_classes: bool, keeper: Keeper) -> Scores:
        covariates = np.empty((len(self.y), 0)) if self.covariates is None else self.covariates
        cov, sift = None if calibrate else "classical", keeper.sift
        job = ScanJob(self.features, self.y[:, None], covariates, self.scheduler, cov, min_count)

        def finish(fits: Fits, rare: Array | None) -> Any:
            return sift(_scores(all_tests(fits, rare), two_classes))

        found = job.run(finish, lambda features, _, sifted: keeper.add(features, sifted))
        scores = keeper.finish()
        if min_count == 1:
            return scores
        # Guarded errors withhold p-values from rare features too, which does not exclude them.
        tested = scores.log_pvalue
        if found.cov[0] == "guarded":
            plain, _ = run_all(replace(job, cov="classical"), self.scheduler.device)
            tested = plain.log_pvalue[:, 0]
        return blank_untestable(scores._replace(testable=~namespace(tested).isnan(tested)))


def _scores(tests: Tests, two_classes: bool) -> Scores:
    xp, tests = namespace(tests.coef), Tests(*(one[:, 0] for one in tests))
    testable = ~xp.isnan(tests.correlation) & (tests.df_resid > 0)
    rising = xp.astype(tests.correlation > 0, xp.int64)
    return Scores(
        score=xp.abs(tests.correlation),
        statistic=tests.tvalue,
        df=tests.df_resid,
        log_pvalue=tests.log_pvalue,
        log_tail=xp.where(xp.isnan(tests.log_pvalue), 0.0, tests.log_pvalue),
        scale=1 / xp.sqrt(xp.astype(tests.df_resid, xp.float64)),
        n_obs=tests.n_obs,
        n_levels=xp.zeros_like(rising),
        binned=xp.zeros_like(testable),
        enriched=rising if two_classes else xp.full_like(rising, NO_CLASS),
        testable=testable,
    )
