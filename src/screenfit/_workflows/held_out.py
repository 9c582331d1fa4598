"""The design of a split's fit, built block by block, and the names of its columns."""

from dataclasses import dataclass

import numpy as np

from .._backend import CPU, Array, Device, Sparse, pick, sparse_rows
from .._blocks import Scheduler
from .._data import (
    ALL,
    Key,
    Layout,
    MatrixRecipe,
    Part,
    Source,
    label_values,
    plain_term,
    positions,
)
from .excerpt import Excerpt
from .terms import Terms


@dataclass(frozen=True)
class HeldOutDesign:
    """The covariates and then the terms, on the fitting rows. It is built block by block."""

    source: Excerpt
    selected: np.ndarray
    terms: Terms
    covariates: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.covariates), self.covariates.shape[1] + len(self.terms.feature)

    def widths(self) -> np.ndarray:
        """Each selected feature's number of columns."""
        return np.bincount(self.terms.feature, minlength=len(self.selected))

    def robust_df(self) -> np.ndarray:
        """For each selected feature, q (q + 1) / (2 sum of its q columns' squared leverages)."""
        df = np.full(len(self.selected), np.nan)
        df[self.terms.feature] = self.terms.df
        return df

    def read(self, fits: Key, rows: Key, columns: Key, device: Device) -> Array:
        rows = rows if isinstance(rows, slice) else rows.reshape(-1)
        block = self.read_terms(self.terms, rows, device)
        if self.covariates.shape[1]:
            block = device.xp.concat([device.put(self.covariates[rows]), block], axis=1)
        return pick(block, ALL, columns)[None, ...]

    @property
    def entries(self) -> float:
        """As for `row_entries`. A dummy's mean is the share of the rows that it marks."""
        shares = np.where(np.isnan(self.terms.low), 1.0, self.terms.fill)
        return self.covariates.shape[1] + float(shares.sum())

    def read_sparse(self, rows: Key) -> Sparse:
        rows = positions(rows, self.shape[0])
        runs = Scheduler(CPU, 1).split(len(rows), 24 * self.shape[1])
        blocks = (self.read(ALL, rows[run], ALL, CPU)[0] for run in runs)
        return sparse_rows.joined([*map(sparse_rows.nonzero_cells, blocks)], axis=0)

    def read_terms(self, terms: Terms, rows: Key, device: Device) -> Array:
        xp, is_number = device.xp, np.isnan(terms.low)
        if not len(is_number):
            return device.zeros((len(self.covariates[rows]), 0), xp.float64)
        block = cells = self.source.read(self.selected[terms.feature], device, rows)
        if not is_number.all():
            marked = (cells >= device.put(terms.low)) & (cells <= device.put(terms.high))
            block = xp.astype(marked, xp.float64)
            if is_number.any():
                block = xp.where(device.put(is_number), cells, block)
        missing = xp.isnan(cells)
        return xp.where(missing, device.put(terms.fill), block) if xp.any(missing) else block

    def layout(self, features: Source, covariate_names: tuple[str, ...]) -> Layout:
        """Numbers and indicators have their feature's name, and dummies are named as in `ols`."""
        names, terms = list(covariate_names), self.terms
        grouped = [plain_term(name, at, 1) for at, name in enumerate(names)]
        part_of = np.zeros(len(self.selected), np.int64)
        for at, part in enumerate(features.parts[1:], 1):
            part_of[np.isin(self.selected, part.positions())] = at
        as_it_is = np.isnan(terms.low)
        ones = np.flatnonzero((terms.low == 1) & (self.widths()[terms.feature] == 1))
        for some in Scheduler(CPU, 1).split(len(ones), 24 * self.shape[0]):
            cells = self.source.read(self.selected[terms.feature[ones[some]]], CPU)
            as_it_is[ones[some]] = ((cells == 0) | (cells == 1) | np.isnan(cells)).all(axis=0)
        for position, number, width in zip(self.selected, part_of, self.widths(), strict=True):
            name = f"x{position}" if features.names is None else str(features.names[position])
            part, first = features.parts[number], len(names) - len(covariate_names)
            if not width:
                continue
            grouped.append(plain_term(name, len(names), width))
            if as_it_is[first] and part.labels is None:
                names.append(name)
                continue
            lows, highs = (
                _labels(part, one[first : first + width]) for one in (terms.low, terms.high)
            )
            for low, high in zip(lows, highs, strict=True):
                names.append(f"{name}[T.{low}]" if low == high else f"{name}[T.{low} to {high}]")
        recipe = MatrixRecipe(len(names), tuple(names), {}, True)  # `predict` then matches by name
        return Layout(len(names), tuple(names), tuple(grouped), recipe)


def _labels(part: Part, values: np.ndarray) -> list[object]:
    labels = label_values(part, values).tolist()
    return [int(one) if isinstance(one, float) and one.is_integer() else one for one in labels]
