"""SIS: the absolute correlation of each feature with y, tested by `scan`."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..._backend import CPU, Array, namespace, to_host
from ..._data import (
    ALL,
    MISSING_CODE,
    Dummies,
    Matrix,
    Numbers,
    Part,
    Source,
    Vector,
    side_by_side,
    some,
)
from ..._report import plural
from ..._scan import Fits, ScanJob, Tests, all_tests, covariate_values, run_all
from ..covariates import finite_numbers, regress_out
from ..job import ScreenJob
from ..permutations import Shuffler, Tally
from ..scores import NO_CLASS, Findings, Keeper, PermutationTests, Scores, blank_untestable
from .method import Method


class Correlation(Method):
    name, title = "correlation", "SIS"
    needs_numbers = needs_numeric_y = True

    def needs_all_scores(self, job: ScreenJob) -> bool:
        return super().needs_all_scores(job) or job.min_count > 1

    def screen(
        self,
        job: ScreenJob,
        y: Vector,
        strata: Vector | None,
        covariates: Source | None,
        keeper: Keeper,
    ) -> Findings:
        design = None if covariates is None else covariate_values(covariates, y.shape[0])[0]
        classed = y.part.labels is not None or job.categorical_y
        # The first rows show that most numbers are not two classes, and spare a sort of them all.
        codes, labels = Vector(
            replace(y.part, data=y.part.data[: min(y.shape[0], 100), :])
        ).groups()
        if classed or len(labels) <= 2:
            codes, labels = y.groups()
        if len(labels) > 2 and classed:
            raise ValueError(
                f"method='correlation' needs a numeric or two-class y, but y has the classes "
                f"{some(labels)}. Use method='lr', or one class against the rest."
            )
        values = (
            np.where(codes == MISSING_CODE, np.nan, codes)
            if len(labels) <= 2
            else finite_numbers(y)
        )
        notes = [
            f"y was read as {f'2 classes ({some(labels)})' if len(labels) == 2 else 'numbers'}"
        ]
        if design is not None:
            values = np.where(np.isnan(to_host(design)).any(axis=1), np.nan, values)
            notes.append(f"{plural(design.shape[1], 'covariate term')} regressed out")
        groups, terms = np.zeros(len(values), np.int64), list[tuple[Matrix]]()
        if design is not None:
            terms.append((Numbers(Part(design)),))
        if strata is not None:
            groups, names = strata.groups()
            values = np.where(groups == MISSING_CODE, np.nan, values)
            terms.append((Dummies(groups, len(names), 1),))
            notes.append(f"tested within {len(names):,} strata")
        adjusted_for = side_by_side(terms, len(values)) if terms else None

        terms_or_none = np.empty((len(values), 0)) if adjusted_for is None else adjusted_for
        cov = None if job.calibrate else "classical"
        scan = ScanJob(
            job.source, values[:, None], terms_or_none, job.scheduler, cov, job.min_count
        )
        scores, shuffled = _scan(scan, len(labels) == 2, keeper), None
        if job.permutations:
            residuals = values
            if adjusted_for is not None:
                residuals = regress_out(values, adjusted_for.read(ALL, ALL, ALL, CPU)[0, ...])
            shuffled = _permute(job, scan, scores, residuals, groups)
        return Findings(scores, shuffled, ~np.isnan(values), labels[:2], tuple(notes))


def _scan(scan: ScanJob, two_classes: bool, keeper: Keeper) -> Scores:
    sift = keeper.sift

    def finish(fits: Fits, rare: Array | None) -> Any:
        return sift(_scores(all_tests(fits, rare), two_classes))

    found = scan.run(finish, lambda features, _, sifted: keeper.add(features, sifted))
    scores = keeper.finish()
    if scan.min_count == 1:
        return scores
    # Guarded errors withhold p-values from rare features too, which does not exclude them.
    tested = scores.log_pvalue
    if found.cov[0] == "guarded":
        plain, _ = run_all(replace(scan, cov="classical"), scan.scheduler.device)
        tested = plain.log_pvalue[:, 0]
    return blank_untestable(scores._replace(testable=~namespace(tested).isnan(tested)))


def _permute(
    job: ScreenJob, scan: ScanJob, scores: Scores, residuals: np.ndarray, strata: np.ndarray
) -> PermutationTests:
    """Shuffle what the covariates leave of y, and scan all the shuffles as many responses."""
    shuffler = Shuffler(np.where(np.isnan(residuals), -1, strata), job.seed, job.scheduler.device)
    tally = Tally(scores, scores.score, False, job.permutations)

    def collect(first: int, features: np.ndarray, responses: np.ndarray, sizes: Array) -> None:
        # Shuffles lack the same rows, so `scan` takes adjacent ones together.
        numbers = slice(first + int(responses[0]), first + int(responses[-1]) + 1)
        tally.add(numbers, *tally.count(features, sizes.T))

    each_bytes = 8 * len(residuals)
    for first, shuffled in shuffler.batches(
        residuals, np.nan, job.permutations, each_bytes, job.scheduler
    ):
        batch = replace(scan, y=shuffled.T, cov="classical", min_count=1)
        batch.run(lambda fits, _: abs(fits.correlation), partial(collect, first))
    return tally.finish()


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
