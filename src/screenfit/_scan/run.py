"""Runs a scan over all blocks of features and all groups of responses."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._backend import Array, Device, memory_bytes, namespace, pick, slices, to_host, true_cells
from .._blocks import Concat, Cost, Outcome, Scheduler, TopK, limit_blas, map_blocks
from .._data import Block, Legend, Source, warn
from .._linear import Covariates, NullModel, infinite_cell, null_models, too_few_rows
from .._report import plural
from .pvalues import TestOptions, Tests, test_block
from .slopes import InfiniteCell

FIT_BYTES = 64  # of one fit's results, and again of the arrays that it passes through
ENTRY_BYTES = 24
MANY_RESPONSES, MOST_SPARSE_MODELS = 128, 8
SAMPLED_TESTS = 50_000  # from which `best_tests` lets the inflation factor be estimated

# The tail that each response's p-values come from.
T_TAIL, SADDLEPOINT, UNEQUAL_SPREAD, SCORE = range(4)
TAILS = (
    "least squares with {cov} errors, and the t tail",
    "least squares, with p-values from the residuals themselves since the noise is not normal",
    "least squares, with p-values from the residuals since the spread follows the covariates",
    "logistic regression, with a score test that allows for rare features and rare cases",
)


@dataclass
class ScanFindings:
    """What a scan learned of its responses and covariates."""

    tail: np.ndarray  # for each response
    rows: np.ndarray  # how many rows each response had, with all covariates present
    aliased: np.ndarray  # the covariates that depend on earlier ones, for any response
    curves: dict[str, None] = field(default_factory=dict)  # the names of all models' curves
    unfit: list[int] = field(default_factory=list)  # responses with nothing left to explain
    outliers: dict[int, int] = field(default_factory=dict)  # a gross outlier's row, by response

    def note(self, model: NullModel) -> None:
        self.rows[model.responses] = model.count
        if model.classes is not None:
            self.tail[model.responses] = SCORE
        elif model.noise is not None:
            self.tail[model.responses[model.noise.table_of >= 0]] = SADDLEPOINT
            self.tail[model.responses[model.noise.scale_of > 0]] = UNEQUAL_SPREAD
        unfit = np.isnan(to_host(model.lengths))
        self.unfit.extend(model.responses[unfit].tolist())
        if not unfit.all():
            self.aliased |= ~model.kept
        self.curves |= dict.fromkeys(model.covariates.curve_names())
        self.outliers |= model.outliers

    def warn_of_outliers(self, y: Legend) -> None:
        if not self.outliers:
            return
        (response, row), others = min(self.outliers.items()), len(self.outliers) - 1
        more = f" {others:,} more responses have one." * (others > 0)
        warn(
            f"{y.describe(response, 'y')} has a gross outlier in row {row}, which takes most of "
            f"the power to find any feature.{more} If it is an error, correct it or make it NaN. "
            "Otherwise transform y, as by a log or by ranks."
        )

    def describe(self, cov: str = "classical") -> list[str]:
        """Lines that say which model and tail were used."""
        counts = np.bincount(self.tail, minlength=len(TAILS)).tolist()
        lines = [
            f"{plural(count, 'response')}: " * (count < len(self.tail)) + words.format(cov=cov)
            for words, count in zip(TAILS, counts, strict=True)
            if count
        ]
        if self.curves:
            where = " for some responses" * (len(self.tail) > 1)
            listed = ", ".join([*self.curves][:5])
            more = " and more" * (len(self.curves) > 5)
            lines.append(f"y is curved{where}, so the model has {listed}{more}")
        return lines


@dataclass(frozen=True)
class ScanJob:
    """Checked inputs. y is (rows, m) on any device, and finite or NaN."""

    features: Source
    y: Array
    two_classes: np.ndarray  # whether each response has exactly two values
    covariates: Covariates
    scheduler: Scheduler
    options: TestOptions

    def run(
        self,
        finish: Callable[[np.ndarray, Tests], Any],
        collect: Callable[[np.ndarray, np.ndarray, Any], None],
        log_limit: Callable[[], float] = float,
    ) -> ScanFindings:
        """Call `collect(features, responses, finish(features, tests))` for all tests, in parts.

        `finish` runs on the workers, and `collect` on the calling thread. A test whose log p-value
        is above `log_limit()` may be left rough.
        """
        count, plain = self.y.shape[1], self.options.covariance is not None
        terms = len(self.covariates.names)
        findings = ScanFindings(np.full(count, T_TAIL), np.zeros(count, int), np.zeros(terms, bool))
        with self.scheduler.activate(), limit_blas():
            inputs = self.y, self.two_classes, self.covariates, plain, self.scheduler
            for models in null_models(*inputs):
                for model in models:
                    findings.note(model)
                    if count == 1:
                        self._check_alone(model, bool(findings.unfit))
                test_models(
                    self.features, models, self.options, self.scheduler, finish, collect, log_limit
                )
                models.clear()  # before the next are made
        return findings

    def _check_alone(self, model: NullModel, unfit: bool) -> None:
        """Refuse a lone response that no feature could be tested against."""
        if model.count < max(model.rank, 1) + 2:
            raise too_few_rows(model.count, self.covariates.terms)
        if unfit:
            explained = ", or the covariates determine it," if model.rank > 1 else ""
            raise ValueError(
                f"y is constant{explained} on the {model.count:,} rows in use, so no feature can "
                "explain any of it. Check y, and that it is not among the covariates."
            )


def test_models(
    features: Source,
    models: list[NullModel],
    options: TestOptions,
    scheduler: Scheduler,
    finish: Callable[[np.ndarray, Tests], Any],
    collect: Callable[[np.ndarray, np.ndarray, Any], None],
    log_limit: Callable[[], float] = float,
) -> None:
    """One pass over X for some null models. The callables are those of `ScanJob.run`."""
    if not (models := [model.on(scheduler.device) for model in models if model.count]):
        return
    few = [model for model in models if len(model.responses) < MANY_RESPONSES]
    many = [model for model in models if len(model.responses) >= MANY_RESPONSES]
    # Each response makes the blocks narrower, and each model pays for every block. Only dense
    # cells make up for that, by one product for all the models.
    step = MOST_SPARSE_MODELS if features.parts[0].is_sparse else len(models)
    if len(few) > step or (many and len(few) > 1):
        for some in [*(few[part] for part in slices(0, len(few), step)), many]:
            test_models(features, some, options, scheduler, finish, collect, log_limit)
        return
    legend = features.legend  # so that `work` does not carry X to a Dask worker
    counts, weightings = [len(one.responses) for one in models], [one.weighting for one in models]
    feature_bytes = FIT_BYTES * (sum(counts) + max(counts) + 2)
    feature_bytes += 16 * sum(one.columns.shape[1] + 4 for one in weightings)

    def cost(whole: Block) -> Cost:
        if whole.part.is_sparse:
            return Cost(feature_bytes, ENTRY_BYTES, 2 * len(models), 64 << 20)
        # With many responses, wider blocks reread the weights less often.
        room = 32 << 20 if feature_bytes > 64 * FIT_BYTES else 16 << 20
        return Cost(feature_bytes, 0, 4 * len(models) / whole.cell_bytes().visited, room)

    def work(block: Block) -> Iterator[Outcome]:
        try:
            for model, sums in zip(models, block.products(weightings), strict=True):
                tests = test_block(block, model, sums, options, log_limit())
                yield block.positions, model.responses, finish(block.positions, tests)
        except InfiniteCell as cell:
            raise infinite_cell("X", cell.args[0], legend.cite(cell.args[1])) from None

    map_blocks(work, features, cost, collect, scheduler)


def all_tests(job: ScanJob, home: Device) -> tuple[Tests, ScanFindings]:
    """Every test, as (features, responses) arrays on `home`."""
    whole = Concat((job.features.shape[1], job.y.shape[1]), home)
    findings = job.run(lambda _, tests: tests, lambda *found: whole.add(found[:2], found[2]))
    if len(empty := np.flatnonzero(findings.rows == 0)):
        blank = [np.full((1, 1), np.nan)] * 6 + [np.zeros((1, 1), np.int64)] * 2
        whole.add((np.arange(whole.shape[0]), empty), blank)
    return Tests(*whole.arrays), findings


def best_tests(
    job: ScanJob, top: int | None, limit: float
) -> tuple[list[np.ndarray], int, np.ndarray, ScanFindings]:
    """The `top` smallest p-values up to `limit`, in memory that does not grow with all the tests.

    The result has the hits' features, responses and fields of `Tests`, all on the host. It also
    has the number of tests, and an evenly spaced sample of their log p-values.
    """
    best, count, tested, sample = TopK(top), job.y.shape[1], [0], [np.zeros(0)]
    stride = -(-job.features.shape[1] * count // SAMPLED_TESTS)
    room = memory_bytes(job.features.home) / (3 * (FIT_BYTES + 16))  # sorting copies them twice
    floats, counts = np.zeros(0), np.zeros(0, np.int64)
    best.add(floats, counts, *[floats] * 6, counts, counts)

    def log_limit() -> float:
        """The limit only ever falls, so a worker whose copy is out of date merely keeps more."""
        return min(math.log(limit), best.bound)

    def sift(features: np.ndarray, tests: Tests) -> tuple[Any, ...]:
        log_pvalue = tests.log_pvalue
        xp, (feature, response) = namespace(log_pvalue), true_cells(log_pvalue <= log_limit())
        if top is not None and feature.shape[0] > top:
            own = log_pvalue[feature, response]
            kept = own <= xp.sort(own, stable=False)[top - 1]
            feature, response = feature[kept], response[kept]
        hits = (xp.broadcast_to(field, log_pvalue.shape)[feature, response] for field in tests)
        sampled = pick(log_pvalue, np.flatnonzero(features % stride == 0))
        number = int(xp.count_nonzero(~xp.isnan(log_pvalue)))
        return Tests(*map(to_host, hits)), *map(to_host, (feature, response, sampled)), number

    def collect(features: np.ndarray, responses: np.ndarray, sifted: tuple[Any, ...]) -> None:
        hits, feature, response, sampled, number = sifted
        best.add(hits.log_pvalue, features[feature] * count + responses[response], *hits)
        tested.append(number)
        sample.append(sampled.ravel())
        if best.held > room:
            raise MemoryError(
                f"scan_hits has found {best.held:,} hits, and more would not fit in memory. "
                "Lower max_pvalue, or bound their number with top."
            )

    findings = job.run(sift, collect, log_limit)
    _, numbers, *fields = best.best()
    return [*np.divmod(numbers, count), *fields], sum(tested), np.concatenate(sample), findings
