"""Rows sorted into groups and clusters."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._backend import sort_rows_by, to_host
from .containers import Vector, as_array, read_vector
from .source import MISSING_CODE, Part
from .stacks import Numbers


@dataclass(frozen=True)
class Groups:
    labels: np.ndarray  # sorted
    codes: np.ndarray  # each row's position in `labels`, or MISSING_CODE
    order: np.ndarray  # the rows that have a group, group after group
    sizes: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes


def read_groups(keys: list[Vector]) -> Groups:
    """The groups of rows that agree in every key. With several keys the labels are tuples."""
    codes, labels = keys[0].groups()
    if len(keys) > 1:
        labels = np.fromiter(((label,) for label in labels.tolist()), object)
    for key in keys[1:]:
        inner, names = key.groups()
        codes, pairs = _pair_codes(codes, inner, len(names))
        outer, at = divmod(pairs, len(names))
        both = zip(labels[outer], names[at].tolist(), strict=True)
        labels = np.fromiter(((*first, last) for first, last in both), object)
    if not len(labels):
        raise ValueError("by is missing in every row, so there is no group to fit.")
    return Groups(labels, codes, *sort_rows_by(codes, len(labels)))


def _pair_codes(outer: np.ndarray, inner: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Codes for the pairs that occur, and those pairs as outer * count + inner."""
    missing = (outer == MISSING_CODE) | (inner == MISSING_CODE)
    pairs = np.where(missing, MISSING_CODE, outer * count + inner)
    codes, found = Vector(Part(pairs[:, None])).groups()
    return (codes - 1, found[1:]) if missing.any() else (codes, found)


@dataclass(frozen=True)
class Clusters:
    codes: Numbers  # numbered from 0 within each fit, so never above its number of rows
    count: int  # the most in one fit


def number_clusters(vector: Vector, fits: np.ndarray | None, shape: tuple[int, ...]) -> Clusters:
    """Number each fit's clusters. `fits` says which fit a row is in, unless all share them."""
    codes, labels = vector.groups()
    if fits is not None and len(labels):
        codes, pairs = _pair_codes(fits, codes, len(labels))
        firsts = np.searchsorted(pairs, np.arange(fits.max() + 1) * len(labels))
        codes = np.where(codes == MISSING_CODE, MISSING_CODE, codes - firsts[fits])
    floats = np.where(codes == MISSING_CODE, np.nan, codes).reshape(*shape, 1)
    return Clusters(Numbers(Part(floats)), max(int(codes.max()) + 1, 1))


def stacked_clusters(data: Any) -> Clusters:
    """Clusters that differ from fit to fit, shaped (..., rows)."""
    array = as_array(data, "clusters")
    array = array if isinstance(array, np.ndarray) else to_host(array)
    fits = np.arange(array.size) // array.shape[-1]
    return number_clusters(read_vector(array.reshape(-1), "clusters"), fits, array.shape)
