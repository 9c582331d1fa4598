"""Loops over high stacks of small matrices, where a BLAS call for each would cost the most."""

from typing import Any

import numpy as np

from .blocks import any_layout, padded, scratch
from .buffer import clear
from .runs import LANES, add_run, row_dot

MAX_PRODUCTS = 128  # in one matrix product
MAX_ORDER = 128


def matmul(left: np.ndarray, right: np.ndarray) -> Any:
    if left.shape[1] * left.shape[2] * right.shape[2] > MAX_PRODUCTS:
        return NotImplemented
    out = np.empty((*left.shape[:2], right.shape[2]))
    _matmul(left, right, out)
    return out


def row_dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    out = np.empty(left.shape[:2])
    _row_dots(left, right, out)
    return out


def inverse_cholesky(gram: np.ndarray, kept: np.ndarray) -> Any:
    if gram.shape[1] > MAX_ORDER:
        return NotImplemented
    factor, size = np.empty(gram.shape), gram.shape[1]
    _inverse_cholesky(gram, kept, scratch(size, padded(size)), scratch(1, padded(size)), factor)
    return factor


@any_layout(2)
def _matmul(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    for at in range(len(out)):
        for row in range(out.shape[1]):
            for column in range(out.shape[2]):
                total = 0.0
                for step in range(left.shape[2]):
                    total += left[at, row, step] * right[at, step, column]
                out[at, row, column] = total


@any_layout(2)
def _row_dots(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    for at in range(len(out)):
        for row in range(out.shape[1]):
            total = 0.0
            for step in range(left.shape[2]):
                total += left[at, row, step] * right[at, row, step]
            out[at, row] = total


@any_layout(2)
def _inverse_cholesky(
    gram: np.ndarray, kept: np.ndarray, upper: np.ndarray, link: np.ndarray, factor: np.ndarray
) -> None:
    """`upper` is room for one factor, and `link` for a column of the Cholesky factor."""
    size = gram.shape[1]
    for at in range(len(gram)):
        clear(upper)
        for column in range(size):
            if not kept[at, column]:
                continue
            clear(link)
            for first in range(0, column, LANES):
                for step in range(column if column < first + LANES else first + LANES):
                    if kept[at, step]:
                        add_run(gram[at, step, column], upper, link, (step, first), (0, first))
            scale = 1 / np.sqrt(gram[at, column, column] - row_dot(link, link, (0, 0)))
            for row in range(column):
                factor[at, row, column] = -row_dot(upper, link, (row, 0)) * scale
            for row in range(column):
                upper[row, column] = factor[at, row, column]
            upper[column, column] = scale
        for row in range(size):
            for column in range(size):
                factor[at, row, column] = upper[row, column]
