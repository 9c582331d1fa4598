"""Runs the splits of `screen_and_fit`, and puts together what they found."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._backend import CPU, Array, to_host
from .._blocks import Scheduler
from .._data import some
from .._linear import Covariance
from .._report import plural
from .._screen import NO_PROXY, Findings, ScreenResult, candidates, rank
from .aggregate import Verdict, combine, proxies
from .components import Components, find_components
from .filling import Filling
from .held_out import HeldOut
from .model import fit_model
from .result import FirstSplit, ScreenFitResult
from .rivals import Finding, find_rivals
from .rounds import Rounds
from .selection import Selection

MOST_SPLITS = 64  # that share their passes over X
ROW_BYTES = 400  # of work space, for each row of each of those splits


class Prepared(NamedTuple):
    """A split's fitting rows, with the missing values filled."""

    held_out: HeldOut
    filling: Filling
    design: np.ndarray  # the covariates, and then the selected terms
    controls: np.ndarray  # the covariates, their curves and the principal components

    @classmethod
    def of(
        cls, selection: Selection, components: Components, covariance: Covariance | None
    ) -> "Prepared":
        study, rows = selection.study, selection.split.fitting
        design = np.c_[study.covariates, selection.terms.columns(selection.cells)]
        filling = Filling.of(design[study.usable])
        controls = study.covariates
        if controls.shape[1] and selection.features:
            controls = study.null_model(rows).covariates.values
        controls = np.c_[controls, components.without(selection.features, selection.cells)][rows]
        clusters = None if study.clusters is None else selection.fitting_units.codes
        return cls(
            HeldOut(study.y[rows], clusters, covariance),
            filling,
            filling.fill(design[rows]),
            controls,
        )

    def columns(self, selection: Selection) -> np.ndarray:
        return self.design[:, selection.study.covariates.shape[1] :]


def run_splits(
    rounds: Rounds, covariance: Covariance | None, count: int, missing_value: object
) -> ScreenFitResult:
    study, source, scheduler = rounds.study, rounds.job.source, rounds.job.scheduler
    size = int(np.clip(CPU.work_bytes() // (ROW_BYTES * len(study.y)), 1, MOST_SPLITS))
    on_host, verdicts = Scheduler(CPU, scheduler.workers, scheduler.progress), list[Verdict]()

    def verdict(selection: Selection) -> Verdict:
        own = Prepared.of(selection, components, covariance)
        tests = own.held_out.test(own.controls, own.columns(selection), selection.terms)
        copies = np.array(list(selection.copies.items()), np.int64).reshape(-1, 2).T
        return Verdict(np.array(selection.features, np.int64), selection.terms, tests, *copies)

    for start in range(0, count, size):
        splits = [study.split(rounds.job.seed, at) for at in range(start, min(start + size, count))]
        found, own_kinds, selections = rounds.select(splits)
        if not start:
            screened, kinds, first = found, own_kinds, selections[0]
            components = find_components(source, kinds.is_text, study.usable)
        verdicts += on_host.run(verdict, selections)

    combined, width, home = combine(verdicts), source.shape[1], source.home
    significant = combined.selected[np.exp(combined.log_pvalue) <= rounds.alpha]
    findings = [_as_first_coded(position, verdicts) for position in significant.tolist()]
    rivals, proxy = find_rivals(source, study, kinds, findings, scheduler), proxies(verdicts, width)
    proxy[list(rivals)], proxy[significant] = list(rivals.values()), NO_PROXY

    def spread(values: np.ndarray, blank: float) -> Array:
        whole = np.full(width, blank)
        whole[combined.selected] = values
        return home.put(whole)

    prepared = Prepared.of(first, components, covariance)
    model = fit_model(
        source, first, prepared.filling, prepared.design, covariance, scheduler, missing_value
    )
    return ScreenFitResult(
        pvalue=spread(np.exp(combined.log_pvalue), 1.0),
        log_pvalue=spread(combined.log_pvalue, 0.0),
        frequency=spread(combined.frequency, 0.0),
        coef=spread(combined.coef, np.nan),
        stderr=spread(combined.stderr, np.nan),
        proxy=home.put(proxy),
        selected=home.put(combined.selected),
        significant=home.put(significant),
        screen=_first_screen(rounds, screened, first),
        screening_rows=home.put(first.split.screening),
        fitting_rows=home.put(first.split.fitting),
        splits=count,
        alpha=rounds.alpha,
        device=scheduler.device.name,
        _df=combined.df,
        _model=model,
        _first=_first_split(first, verdicts[0], prepared),
        _header=_header(rounds, first, covariance, count, components),
        _footer=_footer(rounds, first, verdicts[0], count),
    )


def _as_first_coded(position: int, verdicts: list[Verdict]) -> Finding:
    verdict = next(one for one in verdicts if position in one.selected)
    return Finding(
        position, verdict.terms.take(verdict.selected[verdict.terms.feature] == position)
    )


def _first_split(selection: Selection, verdict: Verdict, prepared: Prepared) -> FirstSplit:
    terms, columns = selection.terms, prepared.columns(selection)
    covariates = prepared.design[:, : selection.study.covariates.shape[1]]
    masks = [terms.feature == at for at in range(len(verdict.selected))]
    alone = [prepared.held_out.test(covariates, columns[:, own], terms.take(own)) for own in masks]
    widths, log_alone = (
        np.array([own.sum() for own in masks], int),
        np.array([one.log_pvalue[0] for one in alone]),
    )
    return FirstSplit(verdict.selected, widths, verdict.tests.log_pvalue, log_alone)


def _first_screen(rounds: Rounds, found: Findings, first: Selection) -> ScreenResult:
    """The first round, as `screen` would give it for the screening rows."""
    source, method = rounds.numbers, rounds.method
    ranking, rows = rank(found.scores, method.rank_by), len(first.split.screening)
    admitted, most = candidates(found, ranking, rounds.keep, max(rows, 2), rounds.alpha)
    selected, proxy = to_host(admitted)[:most], None
    if rounds.limits.prune is not None:
        proxy = np.full(source.shape[1], NO_PROXY)
        proxy[list(first.copies)] = list(first.copies.values())
        selected = to_host(admitted)[: most + len(first.copies)]
        selected = selected[proxy[selected] == NO_PROXY][:most]
    notes = (*found.notes, f"{plural(len(first.split.fitting), 'row')} held out")
    found = found._replace(used=np.ones(rows, bool), notes=notes)
    job = replace(rounds.job, source=replace(source, shape=(rows, source.shape[1])))
    return ScreenResult.assemble(job, found, method, method.rank_by, ranking, selected, proxy)


def _header(
    rounds: Rounds,
    first: Selection,
    covariance: Covariance | None,
    count: int,
    components: Components,
) -> tuple[str, ...]:
    study, split = rounds.study, first.split
    rows = f"{len(split.fitting):,}"
    if study.clusters is not None:
        rows += f" in {first.fitting_units.count:,} clusters"
    model = "a logistic model" if covariance is None else "least squares"
    if covariance is not None and covariance.name != "guarded":
        model += f" with {covariance.name} errors"
    read = "y was read as numbers"
    if study.classes is not None:
        read = f"y was read as 2 classes, and {some(study.classes[1:])} counts as 1"
        if covariance is not None and set(study.y[study.usable]) != {0, 1}:
            read = "y was read as two numbers"
    controls = [plural(study.covariates.shape[1], "covariate term")] * bool(
        study.covariates.shape[1]
    )
    controls += [plural(components.scores.shape[1], "principal component") + " of X"] * bool(
        components.scores.shape[1]
    )
    return (
        f"Chosen by iterative {rounds.method.title} on {len(split.screening):,} rows, and "
        f"tested by {model} on the other {rows}",
        f"{read}; {plural(count, 'split')}, on {rounds.job.scheduler.device.name}"
        + f"; the tests allow for {' and '.join(controls)}" * bool(controls),
    )


def _footer(rounds: Rounds, first: Selection, verdict: Verdict, count: int) -> tuple[str, ...]:
    lines, where = [], " in the first split" * (count > 1)
    kept = plural(len(first.features), "feature")
    if untested := int(np.isnan(verdict.tests.log_pvalue).sum()):
        lines.append(
            f"{untested:,} could not be tested{where}: too rare on the fitting rows, or aliased."
        )
    if first.cut_short:
        lines.append(f"Selection stopped at {kept}{where}: the fit could bear no more terms.")
    elif len(first.features) == rounds.limits.most and not isinstance(rounds.keep, int):
        lines.append(f"Selection stopped at {kept}{where}. A larger number for keep allows more.")
    if lost := len(rounds.study.y) - len(rounds.study.usable):
        lines.append(f"{plural(lost, 'row')} left out for a missing y, covariate or cluster.")
    return tuple(lines)
