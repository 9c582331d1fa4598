"""Loops over high stacks of small matrices, where a BLAS call for each would cost the most."""

from typing import Any

import numpy as np

from .blocks import any_layout

MAX_PRODUCTS = 128  # in one matrix product
MAX_ORDER = 64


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
    factor = np.zeros(gram.shape)
    _inverse_cholesky(gram, kept, factor)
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
def _inverse_cholesky(gram: np.ndarray, kept: np.ndarray, factor: np.ndarray) -> None:
    size = gram.shape[1]
    link = np.empty(size)  # a column of the Cholesky factor
    for at in range(len(gram)):
        for column in range(size):
            if not kept[at, column]:
                continue
            pivot = gram[at, column, column]
            for row in range(column):
                total = 0.0
                for step in range(row + 1):
                    total += factor[at, step, row] * gram[at, step, column]
                link[row] = total
                pivot -= total * total
            scale = 1 / np.sqrt(pivot)
            for row in range(column):
                total = 0.0
                for step in range(row, column):
                    total += factor[at, row, step] * link[step]
                factor[at, row, column] = -total * scale
            factor[at, column, column] = scale
