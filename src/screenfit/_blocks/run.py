"""`map_blocks`: the one way in which a pass is made over X.

X in memory or in a mapped .bed file is cut into blocks that fit the work space. X in a store is
read a section at a time, one section ahead, and each section is cut in the same way. On Dask each
section is a task. The function that works on a block cannot tell these cases apart.
"""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import count as count_up
from typing import Any

import numpy as np

from .._backend import Array, length, within_job
from .._data import Block, Part, Source, block_of
from .scheduler import Scheduler

ROWS, COLUMNS = 0, 1
ENTRY_CELLS = 8  # a sparse entry or column takes about as long as this many dense cells

Outcome = tuple[Any, ...]


@dataclass(frozen=True)
class Cost:
    """What the work on a block takes, from which the size of the blocks follows."""

    line_bytes: float  # of work space for each column, or for each row if blocks are of rows
    cell_bytes: float = 0  # of work space for each stored cell, beyond what loading it takes
    passes: float = 1  # how often each cell is visited, which takes time but no space
    block_bytes: int = 32 << 20  # the work space of one block that best suits a CPU


def map_blocks(
    work: Callable[[Block], Iterable[Outcome]],
    source: Source,
    cost: Callable[[Block], Cost],
    collect: Callable[..., None],
    scheduler: Scheduler,
    axis: int = COLUMNS,
) -> None:
    """Call `collect(*outcome)` for each outcome that `work` gives for each block of the source.

    A block has whole columns, or whole rows if `axis` is ROWS. `cost` is asked about all the
    columns that are stored alike, as one block. `collect` is usually the `add` of a reducer, and
    runs on the calling thread. `work` may run in another process, so it must pickle and must
    change nothing outside itself.
    """
    device, job_cells = scheduler.device, sum(map(_cells, source.parts))

    def tasks(part: Part, first_row: int = 0) -> list[tuple[Block, Cost]]:
        whole = block_of(part, device, first_row)
        needs = cost(whole)
        return [(block, needs) for block in _cut(whole, axis, needs, scheduler)]

    def load(task: tuple[Block, Cost]) -> tuple[Block, Cost]:
        block, needs = replace(task[0]), task[1]  # the copy holds the cells, and is soon let go
        if not device.threaded and axis == COLUMNS:
            block.cells  # noqa: B018  (they go to a GPU while it works on the block before)
        return block, needs

    def outcomes(task: tuple[Block, Cost]) -> list[Outcome]:
        with within_job(int(job_cells * max(task[1].passes, 1))):
            return list(work(task[0]))

    def hand_over(_: Any, found: Iterable[Outcome]) -> None:
        for outcome in found:
            collect(*outcome)

    def section_tasks(part: Part, where: slice, cells: Array) -> list[tuple[Block, Cost]]:
        if axis == ROWS:
            return tasks(replace(part, data=cells), where.start)
        columns = np.r_[where] if part.columns is None else part.columns[where]
        return tasks(replace(part, data=cells, columns=columns))

    def on_worker(part: Part, where: slice, cells: Array) -> list[Outcome]:
        found = scheduler.alone().run(outcomes, section_tasks(part, where, cells), load=load)
        return [outcome for some in found for outcome in some]

    def has_sections(part: Part) -> bool:
        return part.is_stored and not (part.is_packed and axis == COLUMNS)

    in_memory = [task for part in source.parts if not has_sections(part) for task in tasks(part)]
    scheduler.run(outcomes, in_memory, hand_over, load)
    quiet = Scheduler(device, scheduler.workers, progress=False)
    for part in filter(has_sections, source.parts):
        store = part.data
        with scheduler.progress_bar(store.shape[axis], ("row", "column")[axis]) as advance:
            if done := store.run_tasks(partial(on_worker, part), axis, device, scheduler.workers):
                with device.activate():
                    for where, found in done:
                        hand_over(None, found)
                        advance(length(where))
                continue
            with (
                closing(store.sections(axis)) as sections,
                closing(
                    Scheduler(source.home, 1).ahead(lambda _: next(sections, None), count_up())
                ) as read,
            ):
                for where, cells in sections if scheduler.is_single else iter(read.__next__, None):
                    if cells is not None:
                        quiet.run(outcomes, section_tasks(part, where, cells), hand_over, load)
                    del cells  # before a third section is begun
                    advance(length(where))


def _cut(whole: Block, axis: int, cost: Cost, scheduler: Scheduler) -> list[Block]:
    part, count, (loaded, visited) = whole.part, whole.shape[axis], whole.cell_bytes()
    cells, cell_bytes = part.stored_cells / count, cost.cell_bytes + loaded
    visited = cost.passes * (cells * visited + cost.line_bytes)
    slices = scheduler.split(count, cost.line_bytes + cells * cell_bytes, cost.block_bytes, visited)
    if axis == COLUMNS:
        return whole.cut_columns(slices, cost.line_bytes, cell_bytes)
    data, first = part.data.tocsr() if part.is_sparse else part.data, whole.first_row
    return [
        block_of(replace(part, data=data[rows, :]), whole.device, first + rows.start)
        for rows in slices
    ]


def _cells(part: Part) -> int:
    """The size of a part, in dense cells."""
    return ENTRY_CELLS * (part.stored_cells + part.width) if part.is_sparse else part.stored_cells
