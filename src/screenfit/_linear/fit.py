"""Fits every stack of a problem in the same way, and gathers the estimates."""

from typing import Any

import numpy as np

from .._backend import (
    FIRST_AXIS,
    Array,
    count_true,
    device_of,
    diagonal,
    fused,
    length,
    matmul,
    namespace,
    put_block,
    row_dots,
    split_mix,
    t_tail,
    to_host,
)
from .._data import Key, Layout, positions
from .estimates import ByDesign, ByResponse, Estimates, FitStatus
from .moments import measure
from .plan import Stack, plan_stacks
from .problem import Problem
from .read import RaggedResponses, RowBlock
from .rows import FitJob, Rows
from .sandwich import robust_errors
from .solve import Solution, polish, solve, zero_row
from .sweep import sweep_effects

NEARLY_DEPENDENT = 1e10  # a sum of variance inflation factors
FEW_RESPONSES = 4
CHEAP_MEATS = 1e7  # multiplications


def fit_problem(problem: Problem, full: bool = False) -> Estimates:
    """`full` keeps whole robust covariances, which otherwise is done only if that is cheap."""
    model = problem.model
    count, size = model.responses.width, model.layout.width + 1
    full = full or count <= FEW_RESPONSES or count * model.fits * model.rows * size**2 < CHEAP_MEATS
    full = full or (problem.sparse_entries is not None and count * size**2 < CHEAP_MEATS)
    scheduler = problem.scheduler()
    try:
        # To look for missing values costs less than to read a store or to sweep again.
        job = FitJob(problem, scheduler, has_missing=bool(problem.stored or problem.levels))
        return _fit_stacks(job, None, full)
    except RaggedResponses:
        job = FitJob(problem, scheduler, has_missing=True, patterns_known=True)
        return _fit_stacks(job, _find_patterns(job), full)


def _fit_stacks(job: FitJob, pattern: np.ndarray | None, full: bool) -> Estimates:
    model, home = job.problem.model, job.problem.home
    meat_cells = 4 * (model.layout.width + 1) ** 2 * (full and model.options.covariance.is_robust)
    stacks = plan_stacks(job.problem, job.scheduler, pattern, meat_cells)
    patterns = 1 if pattern is None else int(pattern.max()) + 1
    designs: list[Array] = [None] * len(ByDesign._fields)
    responses: list[Array] = [None] * len(ByResponse._fields)

    def store(
        wholes: list[Array], count: int, down: Key, across: Key, parts: Any, lead: int
    ) -> None:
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

    job.run(stacks, lambda rows: _fit_stack(rows, full), collect)
    return Estimates(model, ByDesign(*designs), ByResponse(*responses), pattern)


def _fit_stack(rows: Rows, full: bool) -> tuple[ByDesign, ByResponse]:
    model, xp = rows.job.problem.model, rows.device.xp
    sweep = sweep_effects(rows) if model.effects else None
    rows = rows if sweep is None else sweep.after
    moments = measure(rows)._replace(noise=sweep and sweep.noise)
    solution = solve(rows, moments)
    kept, ess, rss = solution.kept, solution.ess, solution.rss
    terms = model.layout.width + model.intercept
    plain = solution.plain and not model.clustered and sweep is None
    fitted = rows.device.full(kept.shape[0], float(terms)) if plain else count_true(kept)
    rank = fitted if sweep is None else fitted + sweep.df
    df = moments.n_obs - rank
    if not plain:
        df = xp.where((rank > 0) & (df > 0), df, xp.nan)

    zero = zero_row(moments.origin)
    coef, variance = _with_intercept(solution, zero, moments.y_origin, df)
    if solution.refined:
        coef = polish(rows, solution.factor, coef, zero)
    meats = rare = n_clusters = None
    if model.options.covariance.is_robust:
        robust = robust_errors(rows, moments, solution, sweep, df, variance, full)
        variance, meats, df, rare, n_clusters = robust

    stderr, level = xp.sqrt(variance), solution.coef[:, :, 0]
    status = xp.astype(solution.inflation > NEARLY_DEPENDENT, xp.int8)
    if not plain:
        coef, stderr = (xp.where(kept[:, None, :], one, xp.nan) for one in (coef, stderr))
        status = xp.where(fitted < terms, int(FitStatus.ALIASED), status)
        status = xp.where(df > 0, status, int(FitStatus.NO_RESIDUAL_DF))
    if solution.enough is not None:
        status = xp.where(solution.enough, status, int(FitStatus.TOO_FEW_ROWS))
        level, ess, rss = (
            xp.where(solution.enough[:, None], one, xp.nan) for one in (level, ess, rss)
        )
    columns = moments.origin, moments.gram[:, 0, :], diagonal(moments.gram), solution.factor, kept
    design = ByDesign(
        *columns, moments.n_obs, rank, df, moments.log_weights, status, rare, n_clusters
    )
    if solution.dependence is not None:
        design = design._replace(factor=solution.factor + solution.dependence)
        design = design._replace(confounded=_confounded(design, model.layout))
        stderr = xp.where(design.confounded[:, None, :], xp.nan, stderr)

    tvalue = coef / stderr
    tested = tvalue if rare is None else xp.where(rare[:, None, :], xp.nan, tvalue)
    tests = coef, stderr, tvalue, *t_tail(tested, df[:, None, None])
    response = ByResponse(*tests, moments.y_origin, level, moments.cross, ess, rss, meats)
    if sweep is None:
        return design, response
    x_effects, y_effects, level_weights, probe = sweep.effects
    return (
        design._replace(x_effects=x_effects, level_weights=level_weights, probe=probe),
        response._replace(y_effects=y_effects.mT, total=sweep.total),
    )


@fused(FIRST_AXIS)
def _with_intercept(
    solution: Solution, zero: Array, y_origin: Array, df: Array
) -> tuple[Array, Array]:
    """Coefficients and classical variances, the intercept being the fitted value at x = 0."""
    xp, at_zero = namespace(zero), matmul(zero, solution.factor)
    coef, unscaled = (xp.asarray(one, copy=True) for one in (solution.coef, solution.variance))
    coef[:, :, 0] = matmul(coef, zero.mT)[:, :, 0] + y_origin
    unscaled[:, :1] = row_dots(at_zero, at_zero)
    return coef, (solution.rss / df[:, None])[:, :, None] * unscaled[:, None, :]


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


def _find_patterns(job: FitJob) -> np.ndarray | None:
    """Number the responses by the rows that they lack. None if all lack the same.

    Each row has random keys, and a response is known by the sums of the keys of its missing rows.
    """
    problem, job = job.problem, FitJob(job.problem, job.scheduler)
    device, model = problem.device, problem.model
    xp, marks = device.xp, np.zeros((model.responses.width, 3))

    def mark(rows: Rows) -> np.ndarray:
        stack, total = rows.stack, np.zeros((rows.stack.width, 3))
        fits = positions(stack.fits, model.fits)[:, None]

        def add_up(some: slice, missing: Array) -> None:
            keys = _row_keys(fits * model.rows + np.arange(some.start, some.stop))
            missing = xp.reshape(xp.astype(missing, xp.float64), (len(keys), stack.width))
            total[:] += to_host(missing.mT @ device.put(keys))

        def find_missing(block: RowBlock) -> Array:
            return xp.isnan(block.y) & block.used()[:, :, None]

        rows.each(find_missing, stack.width + 8, add_up)
        return total

    def collect(stack: Stack, total: np.ndarray) -> None:
        marks[stack.responses] += total

    job.run(plan_stacks(problem, job.scheduler, None), mark, collect)
    distinct, pattern = np.unique(marks, axis=0, return_inverse=True)
    return pattern.reshape(-1) if len(distinct) > 1 else None


def _row_keys(numbers: np.ndarray) -> np.ndarray:
    """Three random 21-bit numbers for each row. Their sums are exact in floats."""
    bits = split_mix(numbers.reshape(-1, 1).astype(np.uint64) + 1)
    return ((bits >> np.array([0, 21, 42], np.uint64)) & ((1 << 21) - 1)).astype(np.float64)
