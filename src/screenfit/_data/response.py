"""Reads a response as classes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from .._backend import Array, Device, device_of, in_c_order, namespace, sum_by, to_host
from .checks import as_text, some, warn
from .levels import MAX_WHOLE_LEVELS, OrderedColumns, dense_codes, read_levels
from .source import MISSING_CODE, Vector

LABEL_FILL = 0.9  # the share of the numbers up to the largest label that must be in use
MOST_PLAIN_LABELS = 25  # more labels of about equal counts could as well be an even score
THIN_TAIL_ROWS = 3


@dataclass(frozen=True)
class Response:
    """Each row's class on the host (MISSING_CODE if it has none), and the classes' labels."""

    codes: np.ndarray
    labels: np.ndarray
    binned: bool

    def describe(self) -> str:
        if self.binned:
            return f"y was cut into {len(self.labels)} intervals"
        return f"y was read as {len(self.labels):,} classes ({some(self.labels, 4)})"


def read_response(y: Vector, bins: int, categorical: bool | None) -> Response:
    codes, labels = y.groups()
    numeric = y.part.labels is None and not y.part.is_boolean
    if categorical is False and not numeric:
        raise ValueError(
            f"categorical_y=False asks to cut y into intervals, but y holds {some(labels)}. "
            "Leave categorical_y out, or convert y to numbers."
        )
    if numeric and categorical is None:
        categorical = y.part.dates is None and _are_classes(codes, labels, True)
    if numeric and not categorical and len(labels) > 1:
        return _cut(codes, labels, bins)
    return Response(codes, labels, False)


def are_many_labels(y: Vector) -> bool:
    """Whether y holds numbers that only label classes, and too many to be a count or a rating."""
    codes, distinct = y.groups()
    is_number = y.part.labels is None and y.part.dates is None
    return is_number and len(distinct) > MAX_WHOLE_LEVELS and _are_classes(codes, distinct, False)


def _are_classes(codes: np.ndarray, distinct: np.ndarray, in_doubt: bool) -> bool:
    """A few whole numbers are classes. So are more from 0 or 1 up, unless they look measured.

    The counts of a measurement's values change smoothly from each value to the next, and those of
    labels do not. Where that cannot tell them apart, the answer is `in_doubt`, with a warning.
    """
    distinct, count = distinct.astype(float), len(distinct)
    if not np.all(np.isfinite(distinct) & (np.floor(distinct) == distinct)):
        return False
    if count <= MAX_WHOLE_LEVELS:
        return True
    sizes = np.bincount(codes[codes != MISSING_CODE])
    is_filled = distinct[0] in (0, 1) and count >= LABEL_FILL * (distinct[-1] - distinct[0] + 1)
    if not is_filled or 2 * count > sizes.sum():
        return False
    roots = np.sqrt(sizes)  # whose variance is 1/4 by chance alone
    # This is von Neumann's ratio, which is near 1 if the sizes are in no order.
    roughness = np.mean(np.diff(roots) ** 2) / max(2 * roots.var(), 1e-9)
    is_smooth = roots.var() > 0.1 and roughness < max(0.25, 1 - 3 / np.sqrt(count))
    has_thin_tail = sizes[-3:].min() <= THIN_TAIL_ROWS
    is_smooth |= has_thin_tail and sizes[-count // 3 :].mean() < sizes.mean() / 2  # on few rows
    if is_smooth and sizes.max() > 1.5 * max(sizes[0], sizes[-1]):  # a bell
        return False
    if not (is_smooth or (count > MOST_PLAIN_LABELS and 0.1 < roots.var() < 0.5)):
        return True
    read, other = ("classes", "a measurement") if in_doubt else ("a measurement", "labels")
    remedy = "pass categorical_y=False" if in_doubt else "test one class against the rest"
    warn(
        f"y holds the whole numbers {distinct[0]:.0f} to {distinct[-1]:.0f}, and was read as "
        f"{read}. If they are {other}, {remedy}."
    )
    return in_doubt


def _cut(ranks: np.ndarray, distinct: np.ndarray, bins: int) -> Response:
    # Cuts depend only on order, so the ranks stand in for numbers and dates alike.
    column = np.where(ranks == MISSING_CODE, np.nan, ranks)[:, None]
    levels = read_levels(OrderedColumns.of_dense(column), bins, np.array([False]), False)
    low, high = (distinct[edge[:, 0].astype(int)] for edge in (levels.lowest, levels.highest))
    return Response(dense_codes(column, levels)[:, 0], interval_labels(low, high), True)


def interval_labels(lowest: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """Text such as "[18, 35]", with as many digits as it takes to tell the intervals apart."""
    count, edges = len(lowest), np.concatenate([lowest, highest])
    for form in ("{:.4g}", "{:.8g}", "{:.17g}"):
        text = [*map(form.format, edges.tolist())] if edges.dtype.kind == "f" else as_text(edges)
        labels = [*map("[{}, {}]".format, text[:count], text[count:])]
        if len(set(labels)) == len(labels):
            break
    return np.array(labels, dtype=object)


class Classes:
    """Class codes in the forms that counting needs. Rows coded MISSING_CODE are not counted."""

    def __init__(self, codes: np.ndarray, count: int, device: Device) -> None:
        self.on_host = codes.astype(np.int32)
        self.count = count
        self.device = device
        self.totals_on_host = np.bincount(self.on_host + 1, minlength=count + 1)[1:]
        self.rows = int(self.totals_on_host.sum())

    @cached_property
    def codes(self) -> Array:
        return self.device.put(self.on_host)

    @cached_property
    def totals(self) -> Array:
        return self.device.put(self.totals_on_host.astype(np.int32))

    @cached_property
    def order(self) -> Array:
        """The counted rows, class by class."""
        narrow = self.on_host.astype(np.min_scalar_type(-self.count))  # these sort by radix
        skipped = len(narrow) - self.rows
        return self.device.put(np.argsort(narrow, kind="stable")[skipped:].astype(np.int32))

    def rows_of(self, classes: slice) -> Array:
        """The rows of a run of classes."""
        first, last = (
            int(self.totals_on_host[:edge].sum()) for edge in (classes.start, classes.stop)
        )
        return self.order[first:last]

    @cached_property
    def counted(self) -> Array | None:
        """The counted rows in input order, or None if all are."""
        if self.rows == len(self.on_host):
            return None
        return self.device.put(np.flatnonzero(self.on_host != MISSING_CODE))

    @cached_property
    def without_last(self) -> "Classes":
        """The same classes, except that the rows of the last one are not counted."""
        last = self.count - 1
        return Classes(
            np.where(self.on_host == last, MISSING_CODE, self.on_host), last, self.device
        )

    @cached_property
    def compact(self) -> "Classes":
        """The classes of the counted rows alone."""
        if self.counted is None:
            return self
        return Classes(self.on_host[self.on_host != MISSING_CODE], self.count, self.device)


@dataclass(frozen=True)
class Labelings:
    """Many assignments of the same rows to classes, all with the same class totals.

    They are permutations of y, or splits of the rows, in which the last class is held out.
    """

    codes: Array  # (labelings, rows), negative on rows that no labeling counts
    count: int
    holds_out_last: bool = False
    _forms: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def on_host(self) -> np.ndarray:
        return to_host(self.codes)

    @cached_property
    def totals(self) -> Array:
        """How many rows each class has."""
        xp = namespace(self.codes)
        counts = sum_by(xp.astype(self.codes[0, :], xp.int64) + 1, self.count + 1)
        return xp.astype(counts[1:], xp.int32)

    def form(self, key: Any, make: Callable[[], Any]) -> Any:
        """Something derived from the codes that all blocks need, made once."""
        if key not in self._forms:
            self._forms[key] = make()
        return self._forms[key]

    def onehot(self, dtype: Any) -> Array:
        """((classes - 1) x labelings, rows). The last class follows from the totals."""
        device = device_of(self.codes)
        xp = device.xp

        def make() -> Array:
            classes = device.arange(self.count - 1, dtype=self.codes.dtype)[:, None, None]
            return xp.reshape(xp.astype(self.codes == classes, dtype), (-1, self.codes.shape[1]))

        return self.form(dtype, make)

    def by_row(self, dtype: Any) -> Array:
        """The transpose of `onehot`, in C order."""
        xp = device_of(self.codes).xp
        return self.form(
            ("by row", dtype), lambda: xp.astype(in_c_order(self.onehot(xp.bool).T), dtype)
        )

    def on_rows(self, key: Any, rows: Array | None) -> "Labelings":
        """The labelings of some rows, which are remembered under `key`. None is all rows."""
        if rows is None:
            return self
        xp = device_of(rows).xp
        return self.form(
            key,
            lambda: Labelings(xp.take(self.codes, rows, axis=1), self.count, self.holds_out_last),
        )
