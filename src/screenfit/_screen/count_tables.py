"""The contingency tables themselves, with their labels."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._backend import CPU, Array, Device, to_host
from .._blocks import Outcome
from .._data import (
    Block,
    Legend,
    check_room,
    check_rows,
    interval_labels,
    read_outcomes,
    read_predictors,
    read_response,
)
from .._report import SHOWN_ROWS, Result, Table, as_objects, plural
from .job import ScreenJob, make_reading, make_scheduler
from .tabulate import CountedColumns, Tabulator
from .target import make_target

if TYPE_CHECKING:
    import pandas as pd

CELL_BYTES = 96  # at the peak; a feature has at least one cell for each class


class _Cells(NamedTuple):
    """The cells that occur, in order of feature, level and class."""

    feature: np.ndarray
    level: np.ndarray  # a position in `labels`
    class_code: np.ndarray
    rows: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class CountTables(Result):
    """One table of levels x classes for each feature, which is given by position or name.

    `tables[j]` is an array of counts where X lives, `tables.levels(j)` and `tables.classes` label
    its rows and columns, and `tables.table(j)` is all three as a pandas frame. Only levels that
    occur are listed, lowest first; with `missing="level"`, missing values lead as None. `names`
    holds the column names or None, and `binned` says whether each column was cut into intervals.
    """

    classes: np.ndarray
    names: np.ndarray | None
    binned: np.ndarray
    device: str
    _cells: _Cells
    _home: Device

    def __len__(self) -> int:
        return len(self.binned)

    def __iter__(self) -> Iterator[Array]:
        return (self._home.put(self._counts(at)) for at in range(len(self)))

    def __getitem__(self, feature: Any) -> Array:
        return self._home.put(self._counts(self._position(feature)))

    def levels(self, feature: Any) -> np.ndarray:
        """The feature's values or, if it was cut, its intervals such as "[18, 35]"."""
        return self._cells.labels[
            np.unique(self._cells.level[self._cells_of(self._position(feature))])
        ]

    def table(self, feature: Any) -> "pd.DataFrame":
        """One feature's counts as a pandas frame, labelled by level and class."""
        import pandas as pd

        return pd.DataFrame(
            self._counts(self._position(feature)),
            pd.Index(self.levels(feature), name="level"),
            pd.Index(self.classes, name="class"),
            copy=False,
        )

    def to_frame(self) -> "pd.DataFrame":
        """A pandas frame with a row for each cell that is not empty."""
        import pandas as pd

        return pd.DataFrame(self._columns(slice(None)), copy=False)

    @cached_property
    def _by_name(self) -> dict[Any, int | None]:
        """The position of each name, or None for one that repeats."""
        names = [] if self.names is None else self.names.tolist()
        found: dict[Any, int | None] = dict(zip(names, range(len(names)), strict=True))
        if len(found) < len(names):
            found |= {name: None for at, name in enumerate(names) if found[name] != at}
        return found

    def _position(self, feature: Any) -> int:
        if getattr(feature, "ndim", None) == 0:  # such as an entry of `selected` on a GPU
            feature = to_host(feature).item()
        if isinstance(feature, Hashable) and feature in self._by_name:
            if (position := self._by_name[feature]) is None:
                raise ValueError(f"Several columns are named {feature!r}. Give a position.")
            return position
        if self.names is None and isinstance(feature, str) and re.fullmatch(r"x\d+", feature):
            feature = int(feature[1:])  # the name that a screen gives the column
        (position,) = Legend(len(self)).find("feature", [feature])
        return int(position)

    def _cells_of(self, position: int) -> slice:
        return slice(*np.searchsorted(self._cells.feature, [position, position + 1]))

    def _counts(self, position: int) -> np.ndarray:
        cells, some = self._cells, self._cells_of(position)
        levels, row = np.unique(cells.level[some], return_inverse=True)
        counts = np.zeros((len(levels), len(self.classes)), np.int64)
        counts[row, cells.class_code[some]] = cells.rows[some]
        return counts

    def _columns(self, some: slice) -> dict[str, np.ndarray]:
        cells = self._cells
        return {
            "feature": cells.feature[some].copy()
            if self.names is None
            else self.names[cells.feature[some]],
            "level": cells.labels[cells.level[some]],
            "class": self.classes[cells.class_code[some]],
            "count": cells.rows[some].astype(np.int64),
        }

    def _table(self) -> Table:
        cut = plural(int(self.binned.sum()), "column")
        columns = self._columns(slice(SHOWN_ROWS))
        return Table(
            f"Count tables of {plural(len(self), 'feature')}",
            [f"{plural(len(self.classes), 'class')}; {cut} cut into intervals; on {self.device}"],
            columns | {"class": as_objects(columns["class"])},
            [f"{plural(len(self._cells.rows), 'cell')} in all; table(feature) gives one table."],
        )


def count_tables(
    X: Any,
    y: Any,
    *,
    bins: int = 4,
    categorical: Any = None,
    categorical_y: bool | None = None,
    missing: str = "omit",
    missing_value: Any = None,
    names: Any = None,
    device: str | None = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> CountTables:
    """Count each column's levels against the classes of y.

    Parameters
    ----------
    X, y, bins, categorical, categorical_y, missing, missing_value, names, device, n_jobs, progress
        As in `screen`, which reads X and y in the same way.

    Returns
    -------
    CountTables

    Examples
    --------
    >>> import screenfit as sf
    >>> tables = sf.count_tables({"dose": [0, 0, 1, 1, 1]}, ["ill", "well", "well", "well", "ill"])
    >>> tables["dose"].tolist()
    [[1, 1], [1, 2]]
    """
    features = read_predictors(X, missing_value, names, categorical)
    outcomes = read_outcomes(y, categorical_y)
    check_rows(X=features, y=outcomes)
    scheduler = make_scheduler(features, device, n_jobs, progress)
    job = ScreenJob(features, make_reading(features, bins, categorical, missing), scheduler)
    response = read_response(outcomes.vector(), bins, outcomes.declared)
    check_room(
        f"The tables of {features.shape[1]:,} features",
        CELL_BYTES * len(response.labels) * features.shape[1],
        CPU,
        "Find the features of interest with screen(X, y, top=...), and count only their columns.",
    )
    tabulator = Tabulator(job, make_target(response, None).classes(scheduler.device))
    found: list[_Cells] = []
    binned = np.zeros(features.shape[1], bool)

    def work(block: Block) -> Iterator[Outcome]:
        for group in tabulator.count(block):
            yield group.positions, to_host(group.levels.binned), _occurring_cells(group)

    def collect(positions: np.ndarray, were_binned: np.ndarray, cells: _Cells) -> None:
        binned[positions] = were_binned
        found.append(cells)

    tabulator.map(work, collect)
    starts = np.cumsum([0, *(len(cells.labels) for cells in found[:-1])])
    found = [
        cells._replace(level=cells.level + start)
        for cells, start in zip(found, starts, strict=True)
    ]
    *joined, labels = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(joined[0], kind="stable")
    cells = _Cells._make([*(one[order] for one in joined), labels])
    return CountTables(
        response.labels, features.names, binned, scheduler.device.name, cells, features.home
    )


def _occurring_cells(group: CountedColumns) -> _Cells:
    tables = group.tables()
    counts = to_host(tables.cells).T
    column, cell = np.nonzero(counts)
    keys = cell if tables.keys is None else to_host(tables.keys)[cell, column]
    level, class_code = np.divmod(keys, group.classes.count)
    labels = _level_labels(group)
    if group.missing_levels:
        labels = np.hstack([np.full((len(labels), 1), None), labels])
    if len(labels) > 1:
        level += column * labels.shape[1]
    return _Cells(group.positions[column], level, class_code, counts[column, cell], labels.ravel())


def _level_labels(group: CountedColumns) -> np.ndarray:
    """(columns, levels) objects, or one row for all columns."""
    low, high = (to_host(edge).T for edge in (group.levels.lowest, group.levels.highest))
    if (part := group.part).labels is not None:  # each column has its own
        within = part.locate(group.positions)[1]
        codes = np.broadcast_to(low, (len(within), low.shape[1]))
        return np.stack([*map(part.label_values, np.nan_to_num(codes), within)])
    counts = 1 + np.count_nonzero(high[:, 1:] > high[:, :-1], axis=1)
    lowest, highest = (part.label_values(np.where(one == one, one, 0)) for one in (low, high))
    labels = as_objects(lowest)
    for column in np.flatnonzero(to_host(group.levels.binned)):
        used = column, slice(counts[column])
        labels[used] = interval_labels(lowest[used], highest[used])
    return labels
