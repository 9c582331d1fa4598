"""Labels of rows as codes: of groups to fit apart, of clusters, and of fixed effects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._backend import sort_rows_by, to_host
from .containers import as_array
from .source import MISSING_CODE, Part, Vector
from .stacks import Numbers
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
        codes, pairs = _pair_codes(codes, inner, len(names))
        outer, at = divmod(pairs, len(names))
        both = zip(labels[outer], names[at].tolist(), strict=True)
        labels = np.fromiter(((*first, last) for first, last in both), object)
    return codes, labels


def _pair_codes(outer: np.ndarray, inner: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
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
        codes, pairs = _pair_codes(fits, codes, count)
        firsts = np.searchsorted(pairs, np.arange(fits.max() + 1) * count)
        codes = np.where(codes == MISSING_CODE, MISSING_CODE, codes - firsts[fits])
    floats = np.where(codes == MISSING_CODE, np.nan, codes).reshape(*shape, 1)
    return Clusters(Numbers(Part(floats)), max(int(codes.max()) + 1, 1))


def read_clusters(keys: Sequence[Vector], fits: np.ndarray | None) -> tuple[Clusters, ...]:
    """The clusters of each of up to two keys, and after two those of the rows that share both."""
    codes = [key.groups()[0] for key in keys]
    if len(keys) == 2:
        codes.append(_pair_codes(codes[0], codes[1], int(codes[1].max()) + 1)[0])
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
