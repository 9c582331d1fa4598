"""Fits every stack of a problem in the same way, and gathers the estimates."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from .._backend import (
    FIRST_AXIS,
    Array,
    any_true,
    count_true,
    device_of,
    diagonal,
    fused,
    length,
    namespace,
    put_block,
    row_dots,
    t_tail,
)
from .._data import Key, Layout
from .estimates import ByDesign, ByResponse, Estimates, FitStatus, StackFit
from .problem import Problem
from .rows import Rows, RowSums, run_stacks
from .sandwich import robust_errors
from .solve import (
    Factors,
    MissingValues,
    Moments,
    Solution,
    candidates,
    measure,
    out_of_range,
    polish,
    solve,
)
from .stacks import Stack, find_patterns, plan_stacks
from .sweep import sweep_effects

NEARLY_DEPENDENT = 1e10  # a sum of variance inflation factors
FEW_RESPONSES = 4
CHEAP_MEATS = 1e7  # multiplications


def fit_problem(problem: Problem, full: bool = False) -> Estimates:
    """`full` keeps whole robust covariances, which otherwise is done only if that is cheap."""
    model = problem.model
    count, size = model.responses.width, model.layout.width + 1
    rows = model.fits * model.rows if problem.sparse_entries is None else 1
    full = full or count <= FEW_RESPONSES or count * rows * size**2 < CHEAP_MEATS
    # To look for missing values costs less than to read a store or to sweep again.
    if not (problem.stored or problem.levels):
        with suppress(MissingValues):
            return _fit_stacks(problem, None, full)
    return _fit_stacks(replace(problem, has_missing=True), find_patterns(problem), full)


def _fit_stacks(problem: Problem, pattern: np.ndarray | None, full: bool) -> Estimates:
    model, home = problem.model, problem.home
    meat_cells = 4 * (model.layout.width + 1) ** 2 * (full and model.options.covariance.is_robust)
    stacks = list(plan_stacks(problem, pattern, meat_cells))
    patterns = 1 if pattern is None else int(pattern.max()) + 1
    designs: list[Array] = [None] * len(ByDesign._fields)
    responses: list[Array] = [None] * len(ByResponse._fields)

    def store(wholes: list, count: int, down: Key, across: Key, parts: RowSums, lead: int) -> None:
        for at, part in enumerate(parts):
            if part is not None:
                rest = part.shape[lead:]
                part = home.xp.reshape(home.put(part), (length(down), length(across), *rest))
                if len(stacks) == 1 and isinstance(down, slice) and isinstance(across, slice):
                    wholes[at] = part  # a copy of a large factor would double the memory
                    continue
                if wholes[at] is None:
                    wholes[at] = home.zeros((model.fits, count, *rest), part.dtype)
                wholes[at] = put_block(wholes[at], down, across, part)

    def collect(stack: Stack, outcome: tuple[ByDesign, ByResponse]) -> None:
        with home.activate():
            store(designs, patterns, stack.fits, stack.patterns, outcome[0], 1)
            store(responses, model.responses.width, stack.fits, stack.responses, outcome[1], 2)

    run_stacks(problem, stacks, lambda rows: _fit_stack(rows, full), collect)
    design, response = ByDesign(*designs), ByResponse(*responses)
    return Estimates(model, design, response, pattern, problem.has_missing)


def _fit_stack(rows: Rows, full: bool) -> tuple[ByDesign, ByResponse]:
    model, xp = rows.problem.model, rows.device.xp
    sweep = sweep_effects(rows) if model.effects else None
    rows, noise, absorbed = (sweep.after, sweep.noise, sweep.df) if sweep else (rows, 0.0, 0.0)
    moments = measure(rows)
    kept, enough, underflows = candidates(moments, noise, model.intercept)
    if any_true(underflows):
        raise out_of_range("small")
    factors, solution, refined = solve(rows, moments, kept, noise)
    terms = float(model.layout.width + model.intercept)
    of_design, of_response = _classical(moments, factors, solution, enough, terms, absorbed)
    sums = moments.origin, moments.gram[:, 0, :], diagonal(moments.gram)
    design = ByDesign(*sums, *factors[:2], moments.n_obs, moments.log_weights, *of_design)
    response = ByResponse(moments.y_origin, moments.cross, *of_response)
    if refined:
        response = response._replace(coef=polish(rows, factors, response.coef, moments.origin))
    if sweep is not None:
        x_effects, y_effects, level_weights, probe = sweep.effects
        design = design._replace(x_effects=x_effects, level_weights=level_weights, probe=probe)
        response = response._replace(y_effects=y_effects.mT, total=sweep.total)
    if model.options.covariance.is_robust:
        design, response = robust_errors(rows, StackFit(design, response), sweep, full)
    stderr = response.stderr
    if factors.dependence is not None:
        design = design._replace(factor=factors.factor + factors.dependence)
        design = design._replace(confounded=_confounded(design, model.layout))
        stderr = xp.where(design.confounded[:, None, :], xp.nan, stderr)
    tvalue = response.coef / stderr
    tested = tvalue if design.rare is None else xp.where(design.rare[:, None, :], xp.nan, tvalue)
    p, log_p = t_tail(tested, design.df_test[:, None, None])
    return design, response._replace(stderr=stderr, tvalue=tvalue, pvalue=p, log_pvalue=log_p)


@fused(FIRST_AXIS)
def _classical(
    moments: Moments,
    factors: Factors,
    solution: Solution,
    enough: Array,
    terms: float,
    absorbed: Array,
) -> tuple[RowSums, RowSums]:
    """The fields of `ByDesign` from `rank` to `status`, and of `ByResponse` from `level` on."""
    xp, kept, origin = namespace(moments.gram), factors.kept, moments.origin
    rank = count_true(kept) + absorbed
    df = xp.where((rank > 0) & (moments.n_obs > rank), moments.n_obs - rank, xp.nan)
    status = xp.astype(solution.inflation > NEARLY_DEPENDENT, xp.int8)
    status = xp.where(rank < terms + absorbed, int(FitStatus.ALIASED), status)
    status = xp.where(df > 0, status, int(FitStatus.NO_RESIDUAL_DF))
    status = xp.where(enough, status, int(FitStatus.TOO_FEW_ROWS))
    sums = solution.coef[:, :, 0], solution.ess, solution.rss
    level, ess, rss = (xp.where(enough[:, None], one, xp.nan) for one in sums)
    # The intercept is the fitted value at x = 0, where z is [1, -origin].
    zero = xp.concat([xp.ones_like(moments.gram[:, :1, :1]), -origin[:, None, :]], axis=2)
    at_zero = zero @ factors.factor
    unscaled = xp.concat([row_dots(at_zero, at_zero), solution.variance[:, 1:]], axis=1)
    noise, scale = rss / df[:, None], xp.sqrt(xp.where(kept, unscaled, xp.nan))
    coef = solution.coef + 0 * scale[:, None, :]  # NaN where a column is not kept
    coef[:, :, 0] += row_dots(solution.coef[:, :, 1:], zero[:, :, 1:]) + moments.y_origin
    stderr = xp.sqrt(noise)[:, :, None] * scale[:, None, :]
    return (rank, df, status), (level, ess, rss, noise, coef, stderr)


def _confounded(design: ByDesign, layout: Layout) -> Array:
    """The columns (stack, 1 + p) whose coefficients depend on which of a term's dummies is aliased.

    To leave out a whole term gives a smaller model that means what it says. To leave out one level
    makes it a second reference level, which changes what every column in its dependence measures.
    """
    device, (aliased, dependences) = device_of(design.kept), design.dependences()
    xp, term = device.xp, np.arange(1 + layout.width)
    if dependences is None or layout.grouped is None:
        return xp.zeros_like(design.kept)
    for one in layout.grouped:
        term[1 + one.columns.start : 1 + one.columns.stop] = 1 + one.columns.start
    is_same_term = device.put(term[:, None] == term[aliased])
    is_partly_kept = xp.any(design.kept[:, :, None] & is_same_term, axis=1, keepdims=True)
    return design.kept & xp.any((dependences != 0) & is_partly_kept, axis=2)
