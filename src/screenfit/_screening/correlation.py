"""SIS: the absolute correlation of each feature with y, tested by `scan`."""

from dataclasses import dataclass

import numpy as np

from .._backend.devices import Array
from .._backend.schedule import Scheduler
from .._input.parts import Features
from .._regression.scan_run import scan_features
from .scores import NO_CLASS, Scores


@dataclass(frozen=True)
class CorrelationScorer:
    features: Features
    y: np.ndarray  # NaN on the rows that are left out
    covariates: Array | None
    scheduler: Scheduler

    def scores(self, calibrate: bool, min_count: int, two_classes: bool) -> Scores:
        device = self.scheduler.device
        xp, inputs = device.xp, (self.features, self.y, self.covariates, self.scheduler)
        tests, findings = scan_features(*inputs, None if calibrate else "classical", min_count)
        testable = ~xp.isnan(tests.log_pvalue)
        if findings.cov[0] == "guarded":  # which withholds p-values from rare features too
            plain = scan_features(*inputs, "classical", min_count)[0] if min_count > 1 else None
            testable = ~xp.isnan(tests.correlation if plain is None else plain.log_pvalue)
            testable &= tests.df_resid > 0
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
