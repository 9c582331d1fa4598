"""The five methods: what each makes of y, strata and covariates, and how it scores."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .._backend import CPU, Array, to_host
from .._blocks import Scheduler
from .._data import (
    ALL,
    MISSING_CODE,
    Dummies,
    Matrix,
    Numbers,
    Part,
    Reading,
    Source,
    Vector,
    read_response,
    side_by_side,
    some,
)
from .._report import plural
from .._scan import as_indicators, covariate_values, infinite_cell, span_of
from .._stats import Calibration
from .categorical import TableScorer
from .correlation import CorrelationScorer
from .kolmogorov import GAP_CELL_BYTES, MAX_CLASSES, GapScorer
from .prepare import make_target
from .resample import permute_classes, permute_response
from .scores import AllScores, Findings, Keeper, score_blocks


class Method(NamedTuple):
    title: str
    rank_by: str


METHODS = {
    "lr": Method("LR-SIS", "tail"),
    "chi2": Method("PC-SIS", "tail"),
    "ig": Method("IG-SIS", "score"),
    "kolmogorov": Method("Kolmogorov filter", "score"),
    "correlation": Method("SIS", "score"),
}


@dataclass(frozen=True)
class ScreenOptions:
    method: str
    calibrate: bool
    min_count: int
    categorical_y: bool | None
    permutations: int
    seed: int

    @property
    def one_pass(self) -> bool:
        """Whether a feature is done with once its block is, so that its scores may be dropped."""
        return not (self.permutations or (self.method == "correlation" and self.min_count > 1))


def score_features(
    features: Source,
    y: Vector,
    strata: Vector | None,
    covariates: Source | None,
    reading: Reading,
    options: ScreenOptions,
    scheduler: Scheduler,
    keeper: Keeper | None = None,
) -> Findings:
    """`keeper` takes the scores of the blocks. One that drops some needs `options.one_pass`."""
    keeper = keeper or AllScores(features.shape[1], scheduler.device)
    if options.method in ("kolmogorov", "correlation"):
        _check_ordered(features, reading, options.method)
    design = None if covariates is None else covariate_values(covariates, features.shape[0])[0]
    if options.method == "correlation":
        return _score_correlations(features, y, strata, design, options, scheduler, keeper)

    response, notes = read_response(y, reading.bins, options.categorical_y), []
    if design is not None:
        if not response.binned:
            raise ValueError(
                f"covariates are regressed out of a continuous y, but {response.describe()}. Pass "
                "groups as strata=, or use method='correlation'. If y is a measurement, pass "
                "categorical_y=False."
            )
        residuals = Vector(Part(regress_out(finite_numbers(y), design)[:, None]))
        response = read_response(residuals, reading.bins, False)
        notes.append(f"{plural(design.shape[1], 'covariate term')} regressed out of y")
    target = make_target(response, strata)
    tabulator = target.tabulator(features, reading, scheduler)
    notes.insert(0, response.describe())

    scorer: TableScorer | GapScorer
    if options.method == "kolmogorov":
        if strata is not None or len(response.labels) > MAX_CLASSES:
            raise ValueError(
                f"method='kolmogorov' takes no strata and at most {MAX_CLASSES:,} classes. "
                "Use method='lr'."
            )
        tabulator = replace(tabulator, cell_bytes=GAP_CELL_BYTES)
        scorer = GapScorer(tabulator, options.min_count)
    else:
        calibration = Calibration(tabulator.classes.rows, scheduler.device, options.calibrate)
        scorer = TableScorer(tabulator, options.method, calibration, options.min_count)
    if strata is not None:
        notes.append(f"tested within {target.n_strata:,} strata")
    scores = score_blocks(tabulator, scorer, keeper)
    shuffled = None
    if options.permutations:
        size = len(response.labels)
        shuffled = permute_classes(scorer, scores, size, options.permutations, options.seed)
    return Findings(scores, shuffled, tabulator.classes.on_host >= 0, response.labels, tuple(notes))


def _score_correlations(
    features: Source,
    y: Vector,
    strata: Vector | None,
    design: Array | None,
    options: ScreenOptions,
    scheduler: Scheduler,
    keeper: Keeper,
) -> Findings:
    classed = y.part.labels is not None or options.categorical_y
    # The first rows show that most numbers are not two classes, and spare a sort of them all.
    codes, labels = Vector(replace(y.part, data=y.part.data[: min(y.shape[0], 100), :])).groups()
    if classed or len(labels) <= 2:
        codes, labels = y.groups()
    if len(labels) > 2 and classed:
        raise ValueError(
            f"method='correlation' needs a numeric or two-class y, but y has the classes "
            f"{some(labels)}. Use method='lr', or one class against the rest."
        )
    values = (
        np.where(codes == MISSING_CODE, np.nan, codes) if len(labels) <= 2 else finite_numbers(y)
    )
    notes = [f"y was read as {f'2 classes ({some(labels)})' if len(labels) == 2 else 'numbers'}"]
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

    scorer = CorrelationScorer(features, values, adjusted_for, scheduler)
    scores = scorer.scores(options.calibrate, options.min_count, len(labels) == 2, keeper)
    shuffled = None
    if options.permutations:
        residuals = values
        if adjusted_for is not None:
            residuals = regress_out(values, adjusted_for.read(ALL, ALL, ALL, CPU)[0, ...])
        shuffled = permute_response(
            scorer, scores, residuals, groups, options.permutations, options.seed
        )
    return Findings(scores, shuffled, ~np.isnan(values), labels[:2], tuple(notes))


def finite_numbers(y: Vector) -> np.ndarray:
    values = to_host(y.floats())
    if np.isinf(values).any():
        raise infinite_cell("y", int(np.isinf(values).argmax()), 0)
    return values


def regress_out(y: np.ndarray, design: Array) -> np.ndarray:
    """What an intercept and the covariates leave of y; NaN where any of them is missing."""
    design = to_host(design)
    present = ~(np.isnan(y) | np.isnan(design).any(axis=1))
    unit, scale = span_of(design.T, present[None, :]).project_out(y[None, None, :])
    if np.isnan(scale).all():
        raise ValueError(
            f"The covariates determine y on the {present.sum():,} rows where all are present, so "
            "nothing is left to screen for. Check that y is not among them."
        )
    # Rounding keeps rows that agree in y and the covariates tied.
    return np.where(present, unit[0, 0].round(13) * scale[0, 0], np.nan)


def _check_ordered(features: Source, reading: Reading, method: str) -> None:
    if reading.missing_is_level or reading.as_levels.any():
        raise ValueError(
            f"method={method!r} uses the values of X as numbers, so missing='level' and "
            "categorical= do not apply. Leave them out, or use method='lr'."
        )
    for part in features.parts:
        if part.labels is not None and len(part.labels) > 2:
            _, crowded = as_indicators(part.data)
            if len(crowded):
                raise ValueError(
                    f"Column {features.name_of(part.positions()[crowded[0]])!r} of X is text or "
                    f"categorical with more than two levels, and method={method!r} needs numbers. "
                    "Convert it, or use method='lr'."
                )
