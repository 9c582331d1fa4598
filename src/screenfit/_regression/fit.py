"""Fits every tile of a problem in the same way, and puts the results together."""

from typing import Any

import numpy as np

from .._backend.devices import Array, to_host
from .._backend.linalg import count_true, diagonal, matmul, row_dots
from .._backend.ops import put_block, split_mix
from .._backend.tails import t_tail
from .._input.stacks import Key, positions
from .blocks import Block, RaggedResponses
from .covariance import robust_errors, zero_row
from .estimates import ByDesign, ByResponse, Estimates, FitStatus, each
from .moments import measure
from .passes import Job, Rows
from .problem import Problem
from .solve import polish, solve
from .tiles import Tile, length, plan

NEARLY_DEPENDENT = 1e10  # a sum of variance inflation factors
FEW_RESPONSES = 4
CHEAP_MEATS = 1e7  # multiplications


def fit(problem: Problem, full: bool = False) -> Estimates:
    """`full` keeps whole robust covariances, which otherwise is done only if that is cheap."""
    model = problem.model
    count, size = model.responses.width, model.layout.width + 1
    full = full or count <= FEW_RESPONSES or count * model.fits * model.rows * size**2 < CHEAP_MEATS
    full = full or (problem.sparse_entries is not None and count * size**2 < CHEAP_MEATS)
    scheduler = problem.scheduler()
    try:
        # Looking for gaps costs less than reading a store again.
        return _fit_tiles(Job(problem, scheduler, has_gaps=bool(problem.stored)), None, full)
    except RaggedResponses:
        job = Job(problem, scheduler, has_gaps=True, patterns_known=True)
        return _fit_tiles(job, _find_patterns(job), full)


def _fit_tiles(job: Job, pattern: np.ndarray | None, full: bool) -> Estimates:
    model, home = job.problem.model, job.problem.home
    meat_cells = 4 * (model.layout.width + 1) ** 2 * (full and model.options.cov != "classical")
    tiles = plan(job.problem, job.scheduler, pattern, meat_cells)
    if (
        len(tiles) == 1
        and pattern is None
        and job.problem.groups is None
        and home is job.problem.device
    ):
        design, response = job.run_alone(tiles[0], lambda rows: _fit_tile(rows, full))
        return Estimates(
            model, ByDesign(*each(design, lambda one: one[:, None, ...])), response, None
        )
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
                if wholes[at] is None:
                    wholes[at] = home.zeros((model.fits, count, *rest), part.dtype)
                wholes[at] = put_block(wholes[at], down, across, part)

    def collect(tile: Tile, outcome: tuple[ByDesign, ByResponse]) -> None:
        with home.activate():
            store(designs, patterns, tile.fits, tile.patterns, outcome[0], 1)
            store(responses, model.responses.width, tile.fits, tile.responses, outcome[1], 2)

    job.run(tiles, lambda rows: _fit_tile(rows, full), collect)
    return Estimates(model, ByDesign(*designs), ByResponse(*responses), pattern)


def _fit_tile(rows: Rows, full: bool) -> tuple[ByDesign, ByResponse]:
    model, xp = rows.job.problem.model, rows.device.xp
    moments = measure(rows)
    solution = solve(rows, moments)
    kept, ess, rss = solution.kept, solution.ess, solution.rss
    terms, plain = model.layout.width + model.intercept, solution.plain and not model.clustered
    rank = rows.device.full(kept.shape[0], float(terms)) if plain else count_true(kept)
    df = moments.n_obs - rank
    if not plain:
        df = xp.where((rank > 0) & (df > 0), df, xp.nan)

    # The intercept is the fitted value at x = 0.
    zero = zero_row(moments.origin)
    coef = xp.asarray(solution.coef, copy=True)
    coef[:, :, 0] = matmul(coef, zero.mT)[:, :, 0] + moments.y_origin
    if solution.refined:
        coef = polish(rows, solution.factor, coef, zero)
    unscaled, at_zero = solution.variance, matmul(zero, solution.factor)
    unscaled[:, :1] = row_dots(at_zero, at_zero)
    variance = (rss / df[:, None])[:, :, None] * unscaled[:, None, :]
    meats = rare = None
    if model.options.cov != "classical":
        variance, meats, df, rare = robust_errors(rows, moments, solution, df, variance, full)

    stderr, level = xp.sqrt(variance), solution.coef[:, :, 0]
    status = xp.astype(solution.inflation > NEARLY_DEPENDENT, xp.int8)
    if not plain:
        coef, stderr = (xp.where(kept[:, None, :], one, xp.nan) for one in (coef, stderr))
        status = xp.where(rank < terms, int(FitStatus.ALIASED), status)
        status = xp.where(df > 0, status, int(FitStatus.NO_RESIDUAL_DF))
    if solution.enough is not None:
        status = xp.where(solution.enough, status, int(FitStatus.TOO_FEW_ROWS))
        level, ess, rss = (
            xp.where(solution.enough[:, None], one, xp.nan) for one in (level, ess, rss)
        )
    tvalue = coef / stderr
    tested = tvalue if rare is None else xp.where(rare[:, None, :], xp.nan, tvalue)
    pvalue, log_pvalue = t_tail(tested, df[:, None, None])

    factor = (
        solution.factor if solution.dependence is None else solution.factor + solution.dependence
    )
    design = moments.origin, diagonal(moments.gram), factor, kept, moments.n_obs, rank, df
    tests = coef, stderr, tvalue, pvalue, log_pvalue
    return (
        ByDesign(*design, moments.log_weights, status, rare),
        ByResponse(*tests, moments.y_origin, level, moments.cross, ess, rss, meats),
    )


def _find_patterns(job: Job) -> np.ndarray | None:
    """Number the responses by the rows that they lack. None if all lack the same."""
    problem, job = job.problem, Job(job.problem, job.scheduler)
    device, model = problem.device, problem.model
    xp, marks = device.xp, np.zeros((model.responses.width, 3))

    def mark(rows: Rows) -> np.ndarray:
        tile, total = rows.tile, np.zeros((rows.tile.width, 3))
        fits = positions(tile.fits, model.fits)[:, None]

        def add_up(piece: slice, gaps: Array) -> None:
            keys = _row_keys(fits * model.rows + np.arange(piece.start, piece.stop))
            gaps = xp.reshape(xp.astype(gaps, xp.float64), (len(keys), tile.width))
            total[:] += to_host(gaps.mT @ device.put(keys))

        def find_gaps(block: Block) -> Array:
            gaps = xp.isnan(block.y)
            return gaps if block.weights is None else gaps & (block.weights[:, :, None] > 0)

        rows.each(find_gaps, tile.width + 8, add_up)
        return total

    def collect(tile: Tile, total: np.ndarray) -> None:
        marks[tile.responses] += total

    job.run(plan(problem, job.scheduler, None), mark, collect)
    distinct, pattern = np.unique(marks, axis=0, return_inverse=True)
    return pattern.reshape(-1) if len(distinct) > 1 else None


def _row_keys(numbers: np.ndarray) -> np.ndarray:
    """Three random 21-bit numbers for each row. Their sums are exact in floats."""
    bits = split_mix(numbers.reshape(-1, 1).astype(np.uint64) + 1)
    return ((bits >> np.array([0, 21, 42], np.uint64)) & ((1 << 21) - 1)).astype(np.float64)
