"""Fits every part of a problem in the same way, and keeps the estimates.

The arrays are (fits, patterns, ...) for designs and (fits, responses, ...) for y.

A pattern is a set of missing rows. Responses that share one share all that depends on X alone.
Vectors over terms have 1 + p entries, the first for the intercept, even if the model has none.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from .._backend import (
    Array,
    Device,
    all_true,
    count_true,
    device_of,
    diagonal,
    length,
    matmul,
    namespace,
    pick,
    put_block,
    read_only,
    row_dots,
    split_mix,
    t_tail,
    to_host,
)
from .._data import Key, positions
from .covariance import robust_errors, zero_row
from .moments import measure
from .plan import Tile, plan_tiles
from .problem import Model, Problem
from .rows import FitJob, RaggedResponses, RowBlock, Rows
from .solve import polish, solve

NEARLY_DEPENDENT = 1e10  # a sum of variance inflation factors
FEW_RESPONSES = 4
CHEAP_MEATS = 1e7  # multiplications


class FitStatus(IntEnum):
    """The values of a fit's `status`. Where several apply, it is the last."""

    OK = 0
    NEARLY_DEPENDENT = 1
    ALIASED = 2
    NO_RESIDUAL_DF = 3
    TOO_FEW_ROWS = 4


class ByDesign(NamedTuple):
    origin: Array  # (p,)
    squares: Array  # of the columns of z = [1, x - origin]
    factor: Array  # see `Solution`; its dependences are in the columns that are not kept
    kept: Array
    n_obs: Array
    rank: Array
    df_test: Array  # NaN if there can be no test
    log_weights: Array  # None without weights
    status: Array
    rare: Array | None

    def df_resid(self) -> Array:
        """0 for a fit with too few rows."""
        return namespace(self.rank).where(
            self.status < int(FitStatus.TOO_FEW_ROWS), self.n_obs - self.rank, 0.0
        )

    def kept_factor(self) -> Array:
        """T, which may be `factor` itself."""
        if self.kept.shape[-1] > 256 and all_true(self.kept):  # a copy would be costly
            return self.factor
        return namespace(self.factor).where(self.kept[..., None, :], self.factor, 0.0)


class ByResponse(NamedTuple):
    coef: Array
    stderr: Array
    tvalue: Array
    pvalue: Array
    log_pvalue: Array
    y_origin: Array
    level: Array  # the fitted value at x = origin, less y_origin
    cross: Array
    ess: Array
    rss: Array
    meats: Array  # see `Robust`; None if the errors are classical, or the meats were too large

    def shifted_coef(self) -> Array:
        """The coefficients of z, with 0 for those that are aliased."""
        xp, slopes = namespace(self.coef), self.coef[..., 1:]
        return xp.concat([self.level[..., None], xp.where(xp.isnan(slopes), 0.0, slopes)], axis=-1)


def each(record: ByDesign | ByResponse, function: Callable[[Array], Array]) -> list[Array]:
    return [None if array is None else function(array) for array in record]


@dataclass(frozen=True)
class Estimates:
    model: Model
    design: ByDesign
    response: ByResponse
    pattern: np.ndarray | None  # each response's, unless they all share one

    @property
    def home(self) -> Device:
        return device_of(self.response.coef)

    def by_response(self, array: Array) -> Array:
        """An array (fits, patterns, ...) as one that broadcasts against (fits, responses, ...)."""
        return array if self.pattern is None else pick(array, slice(None), self.pattern)

    def noise(self) -> Array:
        """s^2 (fits, responses), which is NaN without residual degrees of freedom."""
        xp, df = self.home.xp, self.by_response(self.design.df_resid())
        return self.response.rss / xp.where(df > 0, df, xp.nan)

    def of_tile(self, tile: Tile, device: Device) -> tuple[ByDesign, ByResponse]:
        if self.pattern is None and device == self.home and tile.is_all(self.model):
            return ByDesign(*each(self.design, lambda array: array[:, 0, ...])), self.response
        design = each(self.design, lambda array: device.put(tile.cut(array, False)))
        response = each(self.response, lambda array: device.put(tile.cut(array, True)))
        return ByDesign(*design), ByResponse(*response)

    def stacked(self) -> tuple[ByDesign, ByResponse]:
        """All of it as one stack. A reshape to (fits, responses, ...) undoes this."""
        count = self.model.responses.width
        patterns = slice(0, 1) if self.pattern is None else self.pattern
        return self.of_tile(
            Tile(slice(0, self.model.fits), patterns, slice(0, count), 0), self.home
        )

    def of_fits(self, fits: np.ndarray, batch: tuple[int, ...]) -> "Estimates":
        """The estimates of some fits, repeated as need be, under new batch axes."""
        design = ByDesign(*each(self.design, lambda array: pick(array, fits)))
        response = ByResponse(*each(self.response, lambda array: pick(array, fits)))
        return Estimates(replace(self.model, batch=batch), design, response, self.pattern)

    def public(self, array: Array, lead: int = 0) -> Array:
        """From (fits, responses or 1, ...) to the batch axes, `lead` axes, then responses."""
        model, xp = self.model, namespace(array)
        if not model.many:
            if not model.batch:
                return frozen(array[0, 0, ...])
            array = array[:, 0, ...]
        else:
            array = xp.broadcast_to(array, (model.fits, model.responses.width, *array.shape[2:]))
            order = (0, *range(2, 2 + lead), 1, *range(2 + lead, array.ndim))
            array = xp.permute_dims(array, order)
        return frozen(xp.reshape(array, (*model.batch, *array.shape[1:])))

    def terms(self, array: Array) -> Array:
        """`public`, for an array (fits, responses or 1, 1 + p, ...)."""
        return self.public(array if self.model.intercept else array[:, :, 1:, ...], lead=1)


def frozen(array: Array) -> Array:
    """A NumPy array as read-only, or as a scalar if it has no axes."""
    if not isinstance(array, np.ndarray):
        return array
    return read_only(array) if array.ndim else array[()]


def fit_problem(problem: Problem, full: bool = False) -> Estimates:
    """`full` keeps whole robust covariances, which otherwise is done only if that is cheap."""
    model = problem.model
    count, size = model.responses.width, model.layout.width + 1
    full = full or count <= FEW_RESPONSES or count * model.fits * model.rows * size**2 < CHEAP_MEATS
    full = full or (problem.sparse_entries is not None and count * size**2 < CHEAP_MEATS)
    scheduler = problem.scheduler()
    try:
        # Looking for gaps costs less than reading a store again.
        return _fit_tiles(FitJob(problem, scheduler, has_gaps=bool(problem.stored)), None, full)
    except RaggedResponses:
        job = FitJob(problem, scheduler, has_gaps=True, patterns_known=True)
        return _fit_tiles(job, _find_patterns(job), full)


def _fit_tiles(job: FitJob, pattern: np.ndarray | None, full: bool) -> Estimates:
    model, home = job.problem.model, job.problem.home
    meat_cells = 4 * (model.layout.width + 1) ** 2 * (full and model.options.cov != "classical")
    tiles = plan_tiles(job.problem, job.scheduler, pattern, meat_cells)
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


def _find_patterns(job: FitJob) -> np.ndarray | None:
    """Number the responses by the rows that they lack. None if all lack the same."""
    problem, job = job.problem, FitJob(job.problem, job.scheduler)
    device, model = problem.device, problem.model
    xp, marks = device.xp, np.zeros((model.responses.width, 3))

    def mark(rows: Rows) -> np.ndarray:
        tile, total = rows.tile, np.zeros((rows.tile.width, 3))
        fits = positions(tile.fits, model.fits)[:, None]

        def add_up(piece: slice, gaps: Array) -> None:
            keys = _row_keys(fits * model.rows + np.arange(piece.start, piece.stop))
            gaps = xp.reshape(xp.astype(gaps, xp.float64), (len(keys), tile.width))
            total[:] += to_host(gaps.mT @ device.put(keys))

        def find_gaps(block: RowBlock) -> Array:
            gaps = xp.isnan(block.y)
            return gaps if block.weights is None else gaps & (block.weights[:, :, None] > 0)

        rows.each(find_gaps, tile.width + 8, add_up)
        return total

    def collect(tile: Tile, total: np.ndarray) -> None:
        marks[tile.responses] += total

    job.run(plan_tiles(problem, job.scheduler, None), mark, collect)
    distinct, pattern = np.unique(marks, axis=0, return_inverse=True)
    return pattern.reshape(-1) if len(distinct) > 1 else None


def _row_keys(numbers: np.ndarray) -> np.ndarray:
    """Three random 21-bit numbers for each row. Their sums are exact in floats."""
    bits = split_mix(numbers.reshape(-1, 1).astype(np.uint64) + 1)
    return ((bits >> np.array([0, 21, 42], np.uint64)) & ((1 << 21) - 1)).astype(np.float64)
