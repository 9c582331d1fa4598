"""Labels of rows as codes: groups to fit apart, clusters, fixed effects, and classes to count."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from .._backend import (
    Array,
    Device,
    device_of,
    in_c_order,
    namespace,
    sort_rows_by,
    sum_by,
    to_host,
)
from .containers import as_array
from .matrices import Numbers
from .source import MISSING_CODE, Part, Vector
from .variables import read_vector


@dataclass(frozen=True)
class Groups:
    labels: np.ndarray  # sorted
    codes: np.ndarray  # each row's position in `labels`, or MISSING_CODE
    order: np.ndarray  # the rows that have a group, group after group
    sizes: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes


def read_groups(keys: Sequence[Vector]) -> Groups:
    """The groups of rows that agree in every key."""
    codes, labels = group_codes(keys)
    if not len(labels):
        raise ValueError("by is missing in every row, so there is no group to fit.")
    return Groups(labels, codes, *sort_rows_by(codes, len(labels)))


def group_codes(keys: Sequence[Vector]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's group, and the groups' sorted labels, which are tuples for several keys."""
    codes, labels = keys[0].groups()
    if len(keys) > 1:
        labels = np.fromiter(((label,) for label in labels.tolist()), object)
    for key in keys[1:]:
        inner, names = key.groups()
        codes, pairs = pair_codes(codes, inner, len(names))
        outer, at = divmod(pairs, len(names))
        both = zip(labels[outer], names[at].tolist(), strict=True)
        labels = np.fromiter(((*first, last) for first, last in both), object)
    return codes, labels


def pair_codes(outer: np.ndarray, inner: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Codes for the pairs that occur, and those pairs as outer * count + inner."""
    missing = (outer == MISSING_CODE) | (inner == MISSING_CODE)
    pairs = np.where(missing, MISSING_CODE, outer * count + inner)
    codes, found = Vector(Part(pairs[:, None])).groups()
    return (codes - 1, found[1:]) if missing.any() else (codes, found)


@dataclass(frozen=True)
class Clusters:
    """One way to cluster the rows."""

    codes: Numbers  # numbered from 0 within each fit, so never above its number of rows
    count: int  # the most in one fit


def number_clusters(codes: np.ndarray, fits: np.ndarray | None = None) -> Clusters:
    """Number each fit's clusters afresh, given host `codes` (..., rows) that may be MISSING_CODE.

    Each row of a stack of codes is a fit. Otherwise `fits` may say which fit a row is in.
    """
    shape, codes = codes.shape, codes.reshape(-1).astype(np.int64, copy=False)
    count = max(int(codes.max()) + 1, 1)
    if len(shape) > 1 or (fits is None and count > len(codes)):
        fits = np.arange(len(codes)) // shape[-1]
    if fits is not None:
        codes, pairs = pair_codes(fits, codes, count)
        firsts = np.searchsorted(pairs, np.arange(fits.max() + 1) * count)
        codes = np.where(codes == MISSING_CODE, MISSING_CODE, codes - firsts[fits])
    floats = np.where(codes == MISSING_CODE, np.nan, codes).reshape(*shape, 1)
    return Clusters(Numbers(Part(floats)), max(int(codes.max()) + 1, 1))


def read_clusters(keys: Sequence[Vector], fits: np.ndarray | None) -> tuple[Clusters, ...]:
    """The clusters of each of up to two keys, and after two those of the rows that share both."""
    codes = [key.groups()[0] for key in keys]
    if len(keys) == 2:
        codes.append(pair_codes(codes[0], codes[1], int(codes[1].max()) + 1)[0])
    return tuple(number_clusters(one, fits) for one in codes)


def stacked_clusters(data: Any) -> Clusters:
    """Clusters that differ from fit to fit, shaped (..., rows)."""
    array = as_array(data, "clusters")
    array = array if isinstance(array, np.ndarray) else to_host(array)
    codes, _ = read_vector(array.reshape(-1), "clusters").groups()
    return number_clusters(codes.reshape(array.shape))


def number_levels(factors: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, ...]:
    """The codes of some factors (each its codes and labels), numbered on from one to the next.

    A missing label gets the number after the last level of all.
    """
    starts = np.cumsum([0, *(len(labels) for _, labels in factors)])
    return tuple(
        np.where(codes == MISSING_CODE, starts[-1], codes + start)
        for (codes, _), start in zip(factors, starts, strict=False)
    )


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
        """The rows of some adjacent classes."""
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
