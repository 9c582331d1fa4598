"""Runs a scan over all blocks of features and all groups of responses."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._backend import Array, Device, memory_bytes, namespace, special, t_tail, to_host, true_cells
from .._blocks import Concat, Scheduler, map_blocks
from .._data import Block, Matrix, Numbers, Part, Source
from .._report import plural
from .null import NullModel, null_models
from .plan import ManyLevels, Pass
from .slopes import InfiniteCell, fit_block
from .sums import Fits

COUNTS = ("df_resid", "n_obs")

Hits = dict[str, np.ndarray]


class Tests(NamedTuple):
    """Arrays of one shape. A fit that cannot be made is NaN in all but the counts."""

    coef: Array
    stderr: Array
    tvalue: Array
    pvalue: Array
    log_pvalue: Array
    correlation: Array  # given the covariates, on the feature's own rows
    df_resid: Array  # int64
    n_obs: Array  # int64


@dataclass
class ScanFindings:
    """What a scan learned of its responses and covariates."""

    cov: np.ndarray  # the errors that each response got
    rows: np.ndarray  # how many rows each response had, with all covariates present
    aliased: np.ndarray  # the covariates that depend on earlier ones, for any response
    unfit: list[int] = field(default_factory=list)  # responses with nothing left to explain

    def note(self, model: NullModel) -> None:
        self.cov[model.responses], self.rows[model.responses] = model.cov, model.count
        unfit = np.isnan(to_host(model.scale))
        self.unfit.extend(model.responses[unfit].tolist())
        if not unfit.all():
            self.aliased |= model.aliased


@dataclass(frozen=True)
class ScanJob:
    """Checked inputs. y (n, m) and covariates (n, q) are numbers, finite or NaN, on any device."""

    features: Source
    y: Array
    covariates: Array | Matrix
    scheduler: Scheduler
    cov: str | None = None
    min_count: int = 1

    def run(
        self,
        finish: Callable[[Fits, Array | None], Any],
        collect: Callable[[np.ndarray, np.ndarray, Any], None],
    ) -> ScanFindings:
        """`collect(features, responses, finish(fits, rare))` for each piece of the p x m fits.

        `finish` runs on the workers, and `collect` on the calling thread.
        """
        count, device = self.y.shape[1], self.scheduler.device
        findings = ScanFindings(
            np.empty(count, object), np.zeros(count, int), np.zeros(self.covariates.shape[1], bool)
        )
        design = (
            self.covariates if hasattr(self.covariates, "read") else Numbers(Part(self.covariates))
        )
        with device.activate():
            for models in null_models(self.y, design, self.cov, self.scheduler):
                for model in models:
                    findings.note(model)
                    if count == 1:
                        _check_alone(model, bool(findings.unfit))
                self._pass([model for model in models if model.count], finish, collect)
                models.clear()  # before the next are made
        return findings

    def _pass(self, models: list[NullModel], finish: Callable, collect: Callable) -> None:
        if not models:
            return
        sweep, min_count = Pass.over(self.features, models, self.scheduler), self.min_count
        features = Source((), self.features.shape, self.features.home, self.features.names)

        def work(cut: Block) -> list[tuple[np.ndarray, np.ndarray, Any]]:
            try:
                block = sweep.load(cut)
                return [
                    (
                        cut.positions,
                        model.responses,
                        finish(*fit_block(block, model, *found, min_count)),
                    )
                    for model, found in zip(models, block.sums(models), strict=True)
                ]
            except InfiniteCell as cell:
                row, column = cell.args
                raise infinite_cell("X", row, features.name_of(cut.positions[column])) from None
            except ManyLevels as column:
                raise ValueError(
                    f"Column {features.name_of(cut.positions[column.args[0]])!r} of X is text or "
                    "categorical with more than two levels, so it has no single slope. Convert it "
                    "to numbers or dummies, or test it as a whole with screen(X, y, method='lr')."
                ) from None

        map_blocks(work, self.features, sweep.cost, collect, sweep.across)


def _check_alone(model: NullModel, unfit: bool) -> None:
    """Refuse a lone response that no feature could be tested against."""
    if model.count < model.rank + 2:
        raise too_few_rows(model.count, len(model.aliased))
    if unfit:
        explained = ", or the covariates determine it," if model.rank > 1 else ""
        raise ValueError(
            f"y is constant{explained} on the {model.count:,} rows in use, so no feature can "
            "explain any of it. Check y, and that it is not among the covariates."
        )


def too_few_rows(rows: int, terms: int) -> ValueError:
    if terms == 0:
        return ValueError(f"y is present on {plural(rows, 'row')}, but testing a slope takes 3.")
    return ValueError(
        f"y and the covariates are present on {plural(rows, 'row')}, but testing a feature beside "
        f"{plural(terms, 'covariate term')} takes {terms + 3:,}. Use fewer covariates (text gives "
        "a term for each level), or drop those that are mostly missing."
    )


def infinite_cell(argument: str, row: int, column: Any) -> ValueError:
    return ValueError(
        f"{argument} is infinite in row {row}, column {column!r}. Replace it with a number, or "
        "with NaN to leave it out."
    )


def t_values(fits: Fits, rare: Array | None) -> tuple[Array, Array]:
    """t, and the degrees of freedom (p, 1) to test it on: NaN where no test is given."""
    xp = namespace(fits.df)
    testable = fits.df > 0 if rare is None else (fits.df > 0) & ~rare
    return fits.coef / fits.stderr, xp.where(testable, fits.df, xp.nan)[:, None]


def all_tests(fits: Fits, rare: Array | None) -> Tests:
    xp = namespace(fits.df)
    tvalue, df = t_values(fits, rare)
    counts = (xp.astype(one, xp.int64)[:, None] for one in (xp.maximum(fits.df, 0.0), fits.n_obs))
    return Tests(fits.coef, fits.stderr, tvalue, *t_tail(tvalue, df), fits.correlation, *counts)


def run_all(job: ScanJob, home: Device) -> tuple[Tests, ScanFindings]:
    """Every test, as (p, m) arrays on `home`."""
    whole = Concat((job.features.shape[1], job.y.shape[1]), home)
    findings = job.run(all_tests, lambda *found: whole.add(found[:2], found[2]))
    if len(empty := np.flatnonzero(findings.rows == 0)):
        blank = [np.full((1, 1), np.nan)] * 6 + [np.zeros((1, 1), np.int64)] * 2
        whole.add((np.arange(whole.shape[0]), empty), blank)
    return Tests(*whole.arrays), findings


FIELDS = ("feature", "response", *Tests._fields)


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
