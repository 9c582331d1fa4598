"""Fits every tile of a problem in the same way, and puts the results together."""

from typing import Any

import numpy as np

from .._backend.devices import Array, Device, to_host
from .._backend.linalg import diagonal, row_dots
from .._backend.ops import put_block
from .._backend.tails import t_tail
from .._input.stacks import Key, positions
from .covariance import robust_errors, unshift
from .estimates import ByDesign, ByResponse, Estimates, FitStatus
from .moments import measure
from .passes import Block, Job, RaggedResponses, Rows
from .problem import Problem
from .solve import count_true, solve
from .tiles import Tile, length, plan

NEARLY_DEPENDENT = 1e10  # a sum of variance inflation factors
FEW_RESPONSES = 4
CHEAP_MEATS = 1e7  # multiplications


def fit(problem: Problem, full: bool = False) -> Estimates:
    """`full` keeps whole robust covariances, which otherwise is done only if that is cheap."""
    model = problem.model
    count, size = model.responses.width, model.layout.width + 1
    full = full or count <= FEW_RESPONSES or count * model.fits * model.rows * size**2 < CHEAP_MEATS
    scheduler = problem.scheduler()
    try:
        return _fit_tiles(Job(problem, scheduler), None, full)
    except RaggedResponses:
        job = Job(problem, scheduler, has_gaps=True, patterns_known=True)
        return _fit_tiles(job, _find_patterns(job), full)


def _fit_tiles(job: Job, pattern: np.ndarray | None, full: bool) -> Estimates:
    model, home = job.problem.model, job.problem.home
    meat_cells = 4 * (model.layout.width + 1) ** 2 * (full and model.options.cov != "classical")
    tiles = plan(job.problem, job.scheduler, pattern, meat_cells)
    patterns = 1 if pattern is None else int(pattern.max()) + 1
    designs = _Gathered(home, (model.fits, patterns))
    responses = _Gathered(home, (model.fits, model.responses.width))

    def collect(tile: Tile, outcome: tuple[ByDesign, ByResponse]) -> None:
        designs.put(tile.fits, tile.patterns, outcome[0], 1)
        responses.put(tile.fits, tile.responses, outcome[1], 2)

    job.run(tiles, lambda rows: _fit_tile(rows, full), collect)
    return Estimates(model, ByDesign(*designs.arrays), ByResponse(*responses.arrays), pattern)


class _Gathered:
    """Arrays that the tiles fill in. A lone tile's own arrays are kept, not copied."""

    def __init__(self, home: Device, shape: tuple[int, int]) -> None:
        self.home, self.shape = home, shape
        self.arrays: list[Any] = []

    def put(self, down: Key, across: Key, parts: tuple[Any, ...], lead: int) -> None:
        home, shape = self.home, (length(down), length(across))
        whole = shape == self.shape and isinstance(down, slice) and isinstance(across, slice)
        self.arrays = self.arrays or [None] * len(parts)
        for at, part in enumerate(parts):
            if part is None:
                continue
            rest = part.shape[lead:]
            part = home.xp.reshape(home.put(part), shape + rest)
            if whole:
                self.arrays[at] = part
                continue
            if self.arrays[at] is None:
                self.arrays[at] = home.zeros(self.shape + rest, part.dtype)
            self.arrays[at] = put_block(self.arrays[at], down, across, part)


def _fit_tile(rows: Rows, full: bool) -> tuple[ByDesign, ByResponse]:
    model, xp = rows.job.problem.model, rows.device.xp
    moments = measure(rows)
    solution = solve(rows, moments)
    origin, factor, kept = moments.origin, solution.factor, solution.kept
    rank = count_true(kept)
    df = moments.n_obs - rank
    usable = xp.where(solution.enough, 1.0, xp.full_like(df, xp.nan))[:, None]
    df = xp.where(solution.enough & (df > 0), df, xp.nan)

    first = unshift(factor.mT, origin)[:, None, :]
    unscaled = xp.concat([row_dots(first, first), solution.variance[:, 1:]], axis=1)
    variance = (solution.rss / df[:, None])[:, :, None] * unscaled[:, None, :]
    meats = rare = None
    if model.options.cov != "classical":
        variance, meats, df, rare = robust_errors(rows, moments, solution, df, variance, full)

    intercept = (unshift(solution.coef, origin) + moments.y_origin)[:, :, None]
    coef = xp.concat([intercept, solution.coef[:, :, 1:]], axis=2)
    coef = xp.where(kept[:, None, :], coef, xp.nan)
    stderr = xp.where(kept[:, None, :], xp.sqrt(variance), xp.nan)
    tvalue = coef / stderr
    tested = tvalue if rare is None else xp.where(rare[:, None, :], xp.nan, tvalue)

    status = xp.astype(solution.inflation > NEARLY_DEPENDENT, xp.int8)
    status = xp.where(rank < model.layout.width + model.intercept, int(FitStatus.ALIASED), status)
    status = xp.where(df > 0, status, int(FitStatus.NO_RESIDUAL_DF))
    status = xp.where(solution.enough, status, int(FitStatus.TOO_FEW_ROWS))
    design = ByDesign(
        origin,
        xp.asarray(diagonal(moments.gram), copy=True),
        factor if solution.dependence is None else factor + solution.dependence,
        *(kept, moments.n_obs, rank, df, moments.log_weights, status, rare),
    )
    return design, ByResponse(
        *(coef, stderr, tvalue, *t_tail(tested, df[:, None, None])),
        *(moments.y_origin, solution.coef[:, :, 0] * usable, moments.cross),
        *(solution.ess * usable, solution.rss * usable, meats),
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
    """Three random 21-bit numbers for each row, by SplitMix64. Their sums are exact in floats."""
    bits = (numbers.reshape(-1, 1).astype(np.uint64) + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    bits ^= bits >> 31
    return ((bits >> np.array([0, 21, 42], np.uint64)) & ((1 << 21) - 1)).astype(np.float64)
