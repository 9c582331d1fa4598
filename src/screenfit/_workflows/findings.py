"""Builds the result of `screen_and_fit` from what its splits found."""

import numpy as np

from .._backend import Array
from .._report import plural
from .._screen import METHODS, ScreenResult, Setting
from .aggregate import Verdict, combine, proxies
from .result import FirstSplit, ScreenFitResult
from .rounds import First, Rounds


def make_result(rounds: Rounds, first: First, verdicts: list[Verdict]) -> ScreenFitResult:
    features, choice, count = rounds.screener.features, first.choice, len(verdicts)
    home, width, combined = features.home, features.shape[1], combine(verdicts)

    def spread(values: np.ndarray, blank: float) -> Array:
        whole = np.full(width, blank)
        whole[combined.selected] = values
        return home.put(whole)

    design, pvalue = choice.design, np.exp(combined.log_pvalue)
    alone = rounds.fitter.test_alone(choice)
    return ScreenFitResult(
        pvalue=spread(pvalue, 1.0),
        log_pvalue=spread(combined.log_pvalue, 0.0),
        frequency=spread(combined.frequency, 0.0),
        coef=spread(combined.coef, np.nan),
        proxy=home.put(proxies(verdicts, width)),
        selected=home.put(combined.selected),
        significant=home.put(combined.selected[pvalue <= rounds.alpha]),
        screen=_first_screen(rounds, first, verdicts[0]),
        fit=first.fit,
        screening_rows=home.put(choice.split.screening),
        fitting_rows=home.put(choice.split.fitting),
        splits=count,
        alpha=rounds.alpha,
        device=rounds.screener.scheduler.device.name,
        _first=FirstSplit(design.selected, design.widths(), first.tests.log_pvalue, alone),
        _header=_header(rounds, first, count),
        _footer=_footer(first, features.shape[0] - len(rounds.screener.study.usable), count),
    )


def _first_screen(rounds: Rounds, first: First, verdict: Verdict) -> ScreenResult:
    screener, (found, ranking, _), split = rounds.screener, first.screened, first.choice.split
    features, method, rows = screener.features, screener.method.name, len(split.screening)
    notes = (*found.notes, f"{plural(len(split.fitting), 'row')} held out")
    return ScreenResult.assemble(
        features.home,
        found,
        ranking,
        verdict.selected,
        None if rounds.prune is None else proxies([verdict], features.shape[1]),
        method=method,
        rank_by=METHODS[method].rank_by,
        device=screener.scheduler.device.name,
        _setting=Setting(rows, rows, notes, found.class_labels, features.names),
    )


def _header(rounds: Rounds, first: First, count: int) -> tuple[str, ...]:
    screener, split = rounds.screener, first.choice.split
    rows = f"{len(split.fitting):,}"
    if screener.study.clusters is not None:
        rows += f" in {first.choice.units.count:,} clusters"
    return (
        f"{METHODS[screener.method.name].title} on {len(split.screening):,} rows, least "
        f"squares on {rows}, {plural(count, 'split')}, {rounds.fitter.cov} errors, on "
        f"{screener.scheduler.device.name}",
        "; ".join(filter(None, (*first.screened.found.notes, screener.study.note))),
    )


def _footer(first: First, lost: int, count: int) -> tuple[str, ...]:
    lines, where = [], " in the first split" * (count > 1)
    if untested := int(np.isnan(first.tests.log_pvalue).sum()):
        lines.append(
            f"{untested:,} could not be tested{where}: too rare on the fitting rows, or aliased."
        )
    if first.choice.cut_short:
        kept = plural(len(first.choice.design.selected), "feature")
        lines.append(f"Selection stopped at {kept}{where}: the fit could bear no more terms.")
    if lost:
        lines.append(f"{plural(lost, 'row')} left out for a missing y, covariate or cluster.")
    return tuple(lines)
