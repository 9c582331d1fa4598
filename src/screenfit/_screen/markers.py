"""`markers`: the features that are higher in each class than in the other rows.

One pass counts each feature's levels in every class. A class's table against the rest is then its
own counts beside what they leave of the totals.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .._backend import CPU, Array, namespace, sum_by, to_host
from .._blocks import Concat, Outcome, TopK
from .._data import (
    MISSING_CODE,
    Block,
    Classes,
    Outcomes,
    Response,
    check_count,
    check_room,
    check_rows,
    read_outcomes,
    read_predictors,
    read_response,
    some,
    tiles,
)
from .._report import FeatureResult, Table, as_objects, format_pvalues, plural
from .._stats import Tables, adjust
from .job import ScreenJob, make_reading, make_scheduler
from .result import Setting
from .tabulate import Tabulator
from .target import make_target

if TYPE_CHECKING:
    import pandas as pd

CELL_BYTES = 100  # of work space for each count, which here takes part in a test of its own
TEST_BYTES = 48  # for each p-value, while all are adjusted
MARKER_BYTES = 200  # for each marker that is kept
MEASURES = ("mean_in", "mean_out", "nonzero_in", "nonzero_out")
KEPT = ("log_pvalue", "feature", "statistic", "df", *MEASURES)  # for each marker
SHOWN_CLASSES, SHOWN_MARKERS = 30, 5


@dataclass(frozen=True, eq=False, repr=False)
class MarkerHits(FeatureResult):
    """Each class's markers, class by class, and within a class the smallest p-value first.

    Attributes
    ----------
    classes
        The labels of the classes, on the host.
    class_number, feature
        Each marker's position in `classes`, and its column in X.
    statistic, df, pvalue, log_pvalue
        G for the feature's levels in the class against the rest, with its calibrated p-value.
    mean_in, mean_out, nonzero_in, nonzero_out
        The feature's mean and its share of non-zeros, inside and outside the class.
    n_tests
        The tests that were made, over all classes.
    """

    class_number: Array
    feature: Array
    statistic: Array
    df: Array
    pvalue: Array
    log_pvalue: Array
    mean_in: Array
    mean_out: Array
    nonzero_in: Array
    nonzero_out: Array
    classes: np.ndarray
    n_tests: int
    device: str
    _adjusted: Array
    _setting: Setting

    def __len__(self) -> int:
        return int(self.feature.shape[0])

    def to_frame(self) -> "pd.DataFrame":
        """A row for each marker. `adjusted` is Benjamini-Hochberg's over all `n_tests`."""
        import pandas as pd

        feature = to_host(self.feature)
        columns = {"class": self.classes[to_host(self.class_number)]}
        columns["feature"] = self._legend.names_at(feature)
        for name in ("statistic", "df", "pvalue", "log_pvalue", "_adjusted", *MEASURES):
            columns[name.lstrip("_")] = to_host(getattr(self, name))
        return pd.DataFrame(columns | {"position": feature} | self._legend.loci_at(feature))

    def _table(self) -> Table:
        setting, count = self._setting, min(len(self.classes), SHOWN_CLASSES)
        edges = to_host(self.class_number).searchsorted(np.arange(count + 1))
        own = np.split(np.arange(edges[-1]), edges[1:-1])
        feature, adjusted, log_pvalue = map(
            to_host, (self.feature, self._adjusted, self.log_pvalue)
        )
        best = (self._legend.names_at(feature[at[:SHOWN_MARKERS]]) for at in own)
        columns = {
            "class": as_objects(self.classes[:count]),
            "markers": [len(at) for at in own],
            "significant": [int((adjusted[at] <= 0.05).sum()) for at in own],
            "pvalue": format_pvalues(log_pvalue[at[0]] if len(at) else np.nan for at in own),
            "best": [", ".join(map(str, names)) for names in best],
        }
        footer = "Significant is at a false discovery rate of 0.05. to_frame() has every marker."
        title = f"Markers of {plural(len(self.classes), 'class')}"
        title += f" among {plural(self.n_features, 'feature')}"
        return Table(title, setting.header(f"on {self.device}"), columns, [footer])


def markers(
    X: Any,
    y: Any,
    *,
    top: int | None = 20,
    bins: int = 4,
    categorical_y: bool | None = None,
    missing_value: Any = None,
    names: Any = None,
    device: str | None = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> MarkerHits:
    """Test each class against the rest, and keep its best features among those higher in it.

    Each test is that of `screen(X, y == label)`. A feature is higher in a class if its mean is,
    and the class's rows also tend to fall in its higher levels, so an outlier alone makes no
    marker. Rows are assumed to be independent, and the p-values mean little for classes that were
    found by clustering X itself.

    Parameters
    ----------
    X : dense or sparse matrix, data frame or AnnData object of numbers, of shape (n, p)
    y : (n,) classes, or (n, m) labels
        Whole numbers are always classes. Each column of a multi-label y has two values, of which
        the later marks its class.
    top : int or None
        The most markers for each class. They are kept whether or not they are significant. None
        keeps every feature that is higher in a class.
    bins, categorical_y, missing_value, names, device, n_jobs, progress
        As in `screen`. Missing values are left out feature by feature.

    Returns
    -------
    MarkerHits

    Examples
    --------
    >>> import numpy as np, screenfit as sf
    >>> y = np.repeat(["B", "NK", "T"], 50)
    >>> X = np.random.default_rng(0).poisson(1, (150, 500))
    >>> X[y == "B", 7] += 3; X[y == "NK", 8] += 3; X[y == "T", 9] += 3
    >>> sf.markers(X, y, top=1).to_frame()[["class", "feature"]].values.tolist()
    [['B', 'x7'], ['NK', 'x8'], ['T', 'x9']]
    """
    top = None if top is None else check_count("top", top, 1)
    source = read_predictors(X, missing_value, names, numeric=True)
    outcomes = read_outcomes(y, categorical_y)
    check_rows(X=source, y=outcomes)
    scheduler = make_scheduler(source, device, n_jobs, progress)
    job = ScreenJob(source, make_reading(source, bins, None, "omit"), scheduler)
    labels, responses = classes_or_labels(outcomes, job.reading.bins)
    width, is_one = source.shape[1], outcomes.shape[1] == 1
    what = f"The p-values of {width:,} features in {len(labels):,} classes"
    size = len(labels) * (TEST_BYTES * width + MARKER_BYTES * min(top or width, width))
    check_room(what, size, CPU, "Merge classes, or pass fewer columns.")

    every, best = Concat((len(labels), width), CPU), [TopK(top) for _ in labels]
    used = np.zeros(source.shape[0], bool)

    def collect(numbers: np.ndarray, positions: np.ndarray, log_pvalue: Array, found: list) -> None:
        every.add([numbers, positions], [log_pvalue])
        for number, fields in zip(numbers, found, strict=True):
            best[number].add(*fields)

    with scheduler.device.activate():
        for column, response in enumerate(responses):
            classes = make_target(response, None).classes(scheduler.device)
            numbers = np.arange(len(labels)) if is_one else np.array([column])
            tabulator = Tabulator(job, classes, cell_bytes=CELL_BYTES)
            tabulator.map(_AgainstTheRest(tabulator, numbers, best), collect)
            used |= response.codes != MISSING_CODE
        kept = [one.best() for one in best]
        arrays = dict(zip(KEPT, map(np.concatenate, zip(*kept, strict=True)), strict=True))
        number = np.arange(len(labels)).repeat([len(one[0]) for one in kept])
        arrays |= {"class_number": number, "pvalue": np.exp(arrays["log_pvalue"])}
        arrays["_adjusted"] = adjust(np.exp(every.arrays[0]), "bh")[number, arrays["feature"]]
    note = response.describe() if is_one else f"y was read as {len(labels):,} labels"
    return MarkerHits(
        **{name: source.home.put(one) for name, one in arrays.items()},
        classes=labels,
        n_tests=int(np.count_nonzero(~np.isnan(every.arrays[0]))),
        device=scheduler.device.name,
        _setting=Setting(source.rows, int(used.sum()), (note,), labels),
        _legend=source.legend,
    )


def classes_or_labels(y: Outcomes, bins: int) -> tuple[np.ndarray, Iterator[Response]]:
    """The classes of a lone y and its one response, or else the names and responses of its columns.

    A column that does not vary, as a rare label may not in a fold, is left out.
    """
    if y.shape[1] == 1:
        vector, declared, distinct = y.vector(), y.declared, y.groups()[1]
        # Clusters are often numbered with some numbers unused, or with -1 for noise.
        if declared is None and distinct.dtype.kind in "iuf" and np.all(distinct % 1 == 0):
            declared = True
        response = make_target(read_response(vector, bins, declared), None).response
        return response.labels, iter([response])
    values = [y.groups(column)[1] for column in range(y.shape[1])]
    for column, own in enumerate(values):
        if len(own) > 2:
            raise ValueError(
                f"{y.source.legend.describe(column, 'y')} has the values {some(own)}, but each "
                "column of a multi-label y must have two, such as 0 and 1. Pass classes as a "
                "single column."
            )
    columns = np.flatnonzero([len(own) == 2 for own in values])
    if not len(columns):
        raise ValueError(
            f"None of the {y.shape[1]:,} columns of y varies, so no feature can be related to it. "
            "Check how the rows were chosen."
        )
    labels = columns if y.source.names is None else y.source.names[columns]
    return labels, (Response(*y.groups(column), False) for column in columns.tolist())


@dataclass(frozen=True)
class _AgainstTheRest:
    """The work on one block. It tests the last classes, which have `numbers` in the result."""

    tabulator: Tabulator
    numbers: np.ndarray
    best: list[TopK]  # of each class so far, which is only read here

    def __call__(self, block: Block) -> Iterator[Outcome]:
        top, classes = self.best[0].count, self.tabulator.classes
        for group in self.tabulator.count(block):
            counts = group.codes.count(group.classes) if group.counts is None else group.counts
            counts = group.by_level(counts)
            statistic, df, log_pvalue, is_higher = self._test(counts)
            bounds = np.array([self.best[number].bound for number in self.numbers])
            keys = np.where(is_higher & (log_pvalue <= bounds[:, None]), log_pvalue, np.inf)
            # The means cost more than the tests, so only those of the best features are taken.
            measures = np.empty((len(MEASURES), *keys.shape))
            measured = np.zeros(keys.shape[1], bool)
            rows = to_host(namespace(counts).sum(counts, axis=0))
            while True:
                orders = [np.argsort(own, kind="stable")[:top] for own in keys]
                best = [at[own[at] < np.inf] for own, at in zip(keys, orders, strict=True)]
                new = np.unique(np.concatenate(best))
                if not len(new := new[~measured[new]]):
                    break
                columns = block.positions.searchsorted(group.positions[new])
                own = _measure(block, columns, classes, rows[:, new])[:, -len(keys) :]
                measures[..., new], measured[new] = own, True
                keys[:, new] = np.where(own[0] <= own[1], np.inf, keys[:, new])
            fields = keys, np.broadcast_to(group.positions, keys.shape), statistic, df, *measures
            found = [[one[number, at] for one in fields] for number, at in enumerate(best)]
            yield self.numbers, group.positions, log_pvalue, found

    def _test(self, counts: Array) -> list[np.ndarray]:
        """G, df, the log p-value and whether the mean rank is higher: each (classes, columns)."""
        xp, count = namespace(counts), len(self.numbers)
        inside = counts[:, -count:, :]
        outside = xp.sum(counts, axis=1, dtype=counts.dtype, keepdims=True) - inside
        grid = xp.reshape(xp.stack([inside, outside], axis=1), (counts.shape[0], 2, -1))
        test = self.tabulator.calibration.test(Tables.of_grid(grid, None))
        log_pvalue = xp.where(test.df > 0, test.log_pvalue, xp.nan)
        # The mean rank is higher inside if Mann-Whitney's U is above its mean.
        below = xp.cumulative_sum(outside, axis=0, dtype=xp.int64)
        is_higher = xp.sum(inside * (2 * below - outside - below[-1, ...]), axis=0) > 0
        fields = test.statistic, test.df, log_pvalue, is_higher
        return [to_host(one).reshape(count, -1) for one in fields]


def _measure(block: Block, columns: np.ndarray, classes: Classes, rows: np.ndarray) -> np.ndarray:
    """The MEASURES of some of a block's columns, which have `rows` (classes, columns) present."""
    xp, totals = block.device.xp, np.empty((2, *rows.shape))
    for part in tiles(len(columns), block.shape[0], block.device, 32):
        width = part.stop - part.start
        row, column, values = block.off_origin(columns[part], block.device.zeros(width, xp.float64))
        slot = xp.astype(xp.take(classes.codes, row) + 1, xp.int64) * width + column
        for total, weights in zip(totals, (values, None), strict=True):
            found = to_host(sum_by(slot, (classes.count + 1) * width, weights))
            total[:, part] = found.reshape(-1, width)[1:]  # the first slots are of no class
    others = (totals.sum(axis=1, keepdims=True) - totals) / (rows.sum(axis=0) - rows)
    return np.stack([totals / rows, others], axis=1).reshape(len(MEASURES), *rows.shape)
