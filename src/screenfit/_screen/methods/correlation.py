"""SIS: the absolute correlation of each feature with y, tested as `scan` tests it."""

from functools import partial

import numpy as np

from ..._backend import Array, namespace, to_host
from ..._data import MISSING_CODE, some
from ..._linear import CLASSICAL, check_finite, null_device, null_models, read_covariates
from ..._report import plural
from ..._scan import ScanJob, TestOptions, Tests, all_tests
from ..job import ScreenJob
from ..permutations import Shuffler, Tally
from ..scores import NO_CLASS, Findings, Keeper, PermutationTests, Scores
from ..slices import find_slices, tie_breaker
from ..target import RowData
from .method import Method


class Correlation(Method):
    name, title = "correlation", "SIS"
    needs_numbers = needs_numeric_y = True

    def screen(self, job: ScreenJob, rows: RowData, keeper: Keeper) -> Findings:
        y, strata, covariates = rows
        y.vector()  # which refuses several responses
        y.refuse_several_classes("Use method='lr'")
        device, two_classes = job.scheduler.device, y.n_classes == 2
        values = device.put(y.values, device.xp.float64)
        check_finite(values, "y", y.source.legend.cite)
        columns = 1 + job.permutations + (0 if covariates is None else covariates.shape[1])
        fitting = null_device(device, y.shape[0], columns)
        design = read_covariates(covariates, y.shape[0], fitting, strata)
        options = TestOptions(None if job.calibrate else CLASSICAL, job.min_count, estimates=False)
        scan = ScanJob(job.source, values, two_classes, design, job.scheduler, options)
        found = scan.run(
            lambda _, tests: correlation_scores(tests, bool(two_classes[0])),
            lambda features, _, scores: keeper.add(features, scores),
        )
        found.warn_of_outliers(y.source.legend)
        scores, used = keeper.finish(), design.complete & to_host(values == values)[:, 0]

        labels = y.groups()[1] if two_classes[0] else np.zeros(0)
        notes = [f"y was read as {f'2 classes ({some(labels)})' if len(labels) else 'numbers'}"]
        groups = np.zeros(len(used), np.int64) if strata is None else strata.groups()[0]
        if covariates is not None:
            notes.append(
                f"{plural(design.terms - int(groups.max()), 'covariate term')} regressed out"
            )
        if strata is not None:
            notes.append(f"tested within {groups.max() + 1:,} strata")
        notes += [f"with {name}" for name in found.curves]
        shuffled = _permute(job, scan, scores, groups) if job.permutations else None
        return Findings(scores, shuffled, used, labels, tuple(notes))


def _permute(job: ScreenJob, scan: ScanJob, scores: Scores, strata: np.ndarray) -> PermutationTests:
    """Shuffle what the null model leaves of y within slices, and scan the shuffles as responses.

    The statistic is the correlation of those residuals with what the covariates leave of a feature.
    """
    device, y = job.scheduler.device, to_host(scan.y)[:, 0]
    ((model,),) = null_models(scan.y, scan.two_classes, scan.covariates, False, job.scheduler)
    slices, classes = np.full(len(y), MISSING_CODE), model.classes
    slices[model.used] = find_slices(model, y, tie_breaker(job.seed), strata)
    residuals = to_host(model.residuals[:, 0] if classes is None else classes.y - classes.mean)
    residuals = np.where(model.used, residuals, np.nan)

    def scan_of(responses: Array) -> ScanJob:
        two_classes, options = np.zeros(responses.shape[1], bool), TestOptions(CLASSICAL)
        return ScanJob(job.source, responses, two_classes, model.covariates, job.scheduler, options)

    observed = scores.score
    if scan.covariates.terms:  # the scores may come from another model than the shuffles will
        observed = abs(all_tests(scan_of(residuals[:, None]), device)[0].correlation[:, 0])
    tally = Tally(scores, observed, False, job.permutations)

    def collect(first: int, features: np.ndarray, responses: np.ndarray, sizes: Array) -> None:
        # Shuffles lack the same rows, so `scan` takes adjacent ones together.
        numbers = slice(first + int(responses[0]), first + int(responses[-1]) + 1)
        tally.add(numbers, *tally.count(features, sizes.T))

    shuffler, each_bytes = Shuffler(slices, job.seed, device), 8 * len(y)
    batches = shuffler.batches(residuals, np.nan, job.permutations, each_bytes, job.scheduler)
    for first, shuffled in batches:
        scan_of(shuffled.T).run(lambda _, tests: abs(tests.correlation), partial(collect, first))
    return tally.finish()


def correlation_scores(tests: Tests, two_classes: bool) -> Scores:
    """From the tests of one response."""
    xp, tests = namespace(tests.coef), Tests(*(one[:, 0] for one in tests))
    testable = ~xp.isnan(tests.log_pvalue)
    rising = xp.astype(tests.correlation > 0, xp.int64)
    return Scores(
        score=xp.abs(tests.correlation),
        statistic=tests.tvalue,
        df=tests.df_resid,
        log_pvalue=tests.log_pvalue,
        log_tail=xp.where(testable, tests.log_pvalue, 0.0),
        scale=1 / xp.sqrt(xp.astype(tests.df_resid, xp.float64)),
        n_obs=tests.n_obs,
        n_levels=xp.zeros_like(rising),
        binned=xp.zeros_like(testable),
        enriched=rising if two_classes else xp.full_like(rising, NO_CLASS),
        testable=testable,
    )
