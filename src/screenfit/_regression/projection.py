"""Runs a function of single rows over a fit's input, once that is found to be unchanged."""

from typing import Any

import numpy as np

from .._backend.devices import Array, namespace
from .._backend.ops import all_true, pick, put_cells
from .._input.stacks import Key, positions
from .blocks import read_block
from .estimates import ByDesign, ByResponse, Estimates, frozen
from .moments import fingerprint
from .passes import Job, Rows
from .problem import Problem
from .row_values import RowFunction, TileFit
from .tiles import Tile, is_small, length, plan, whole_tile


def for_each_row(
    problem: Problem,
    estimates: Estimates,
    function: RowFunction,
    by_response: bool = True,
    checked: bool = False,
) -> Array:
    """`function` of every row, shaped like y. Rows with missing values get NaN.

    Unless `by_response`, there is no axis of responses where they all share their rows. `checked`
    says that `check_input` has just passed.
    """
    model, home, device = problem.model, problem.home, problem.device
    job = Job(problem, problem.scheduler(), has_gaps=checked, patterns_known=True)
    by_response = by_response or estimates.pattern is not None
    fits = model.fits if problem.groups is None else 1
    whole = (fits, model.rows, model.responses.width if by_response else 1)
    shape = (*(model.batch if problem.groups is None else ()), model.rows)
    shape = (*shape, -1) if model.many and by_response else shape

    def prepare(rows: Rows) -> TileFit:
        fit = TileFit(*estimates.of_tile(rows.tile, device))
        if problem.y is not None and not checked:
            _check_unchanged(rows, fit.design, fit.response)
        return fit

    cells = fits * model.rows * (model.layout.width + model.responses.width)
    if is_small(cells) and problem.groups is None and estimates.pattern is None:
        tile = whole_tile(model)
        with device.activate():
            rows = Rows(job, tile, read_block(problem, tile, slice(0, model.rows)))
            fit = prepare(rows)
            values = function(rows.head(model.rows), fit)
            if values.shape != whole:
                values = device.xp.asarray(device.xp.broadcast_to(values, whole), copy=True)
            return frozen(home.put(device.xp.reshape(values, shape)))

    with home.activate():  # only a row without a group is never written
        out = [home.zeros(whole) if problem.groups is None else home.full(whole, np.nan)]

    def work(rows: Rows) -> list[Any]:
        tile, fit = rows.tile, prepare(rows)
        pieces: list[Any] = []

        def keep(*piece: Any) -> None:
            if tile.streamed:  # it is too large to gather, and this is the calling thread
                write(tile, [piece])
            else:
                pieces.append(piece)

        if by_response or positions(tile.responses, model.responses.width)[0] == 0:
            rows = rows.sparse()
            cells = 2 * tile.width + (0 if rows.is_sparse else rows.x_cells + 2)
            rows.each(lambda block: function(block, fit), cells, keep)
        return pieces

    def write(tile: Tile, pieces: list[Any]) -> None:
        for piece, values in pieces:
            out[0] = _write(out[0], tile, piece, home.put(values), by_response)

    job.run(plan(problem, job.scheduler, estimates.pattern), work, write)
    with home.activate():
        return frozen(home.xp.reshape(out[0], shape))


def _write(out: Array, tile: Tile, piece: slice, values: Array, by_response: bool) -> Array:
    xp, count = namespace(out), length(piece)
    columns: Key = tile.responses if by_response else slice(0, 1)
    width = tile.width if by_response else 1
    values = xp.broadcast_to(values, (tile.height, count, width))
    values = xp.reshape(values, (length(tile.fits), length(tile.patterns), count, width))
    values = xp.reshape(xp.permute_dims(values, (0, 2, 1, 3)), (length(tile.fits), count, -1))
    rows, real = tile.locate(piece)
    if isinstance(rows, slice):
        return put_cells(out, (tile.fits, rows, columns), values)
    values, rows = xp.reshape(values, (rows.size, -1)), rows.reshape(-1)
    if real is not None:
        values, rows = pick(values, np.flatnonzero(real)), rows[real.reshape(-1)]
    keys = (rows, columns) if isinstance(columns, slice) else (rows[:, None], columns)
    return put_cells(out, (slice(0, 1), *keys), values[None, :, :])


def check_input(problem: Problem, estimates: Estimates) -> None:
    job = Job(problem, problem.scheduler(), patterns_known=True)
    job.run(
        plan(problem, job.scheduler, estimates.pattern),
        lambda rows: _check_unchanged(rows, *estimates.of_tile(rows.tile, problem.device)),
        lambda *_: None,
    )


def _check_unchanged(rows: Rows, design: ByDesign, response: ByResponse) -> None:
    """The fit keeps no copy of its input, so it must still give the same sums."""
    xp = rows.device.xp
    try:
        origin, y_origin, squares, cross, y_squares = fingerprint(rows)
    except ValueError:
        raise _changed() from None
    lengths, y_lengths = xp.sqrt(design.squares), xp.sqrt(y_squares)
    root = xp.maximum(lengths[:, :1], 1e-150)
    for old, new, scale in (
        (design.origin, origin, lengths[:, 1:] / root + 1e-3 * xp.abs(origin)),
        (response.y_origin, y_origin, y_lengths / root + 1e-3 * xp.abs(y_origin)),
        (design.squares, squares, design.squares),
        (response.cross, cross, y_lengths[:, :, None] * lengths[:, None, :]),
    ):
        if not all_true(xp.abs(old - new) <= 1e-12 * scale):
            raise _changed()


def _changed() -> RuntimeError:
    return RuntimeError(
        "X, y or the weights were changed after the fit, which holds no copy of them. Fit again, "
        "or pass copies to ols if you mean to change them."
    )
