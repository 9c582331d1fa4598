"""A thread for each entry or matrix of a stack. cuBLAS pads small matrices to whole tiles."""

from typing import Any

import cupy
import numpy as np

from ..devices import Array
from .launch import compiled, launch, steps

MAX_DEPTH = 64
MAX_ORDER = 12

DOTS = """
extern "C" __global__ void dots(
    const double* left, const double* right, double* out, long long count, long long rows,
    long long columns, long long depth, long long left_at, long long left_row, long long left_step,
    long long right_at, long long right_row, long long right_step, long long right_column
) {
    const long long cell = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (cell >= count) return;
    const long long line = cell / columns, at = line / rows, row = line - at * rows;
    left += at * left_at + row * left_row;
    right += at * right_at + row * right_row + (cell - line * columns) * right_column;
    double total = 0;
    for (int step = 0; step < depth; ++step)
        total += left[step * left_step] * right[step * right_step];
    out[cell] = total;
}
"""

INVERSE_CHOLESKY = """
extern "C" __global__ void inverse_cholesky(
    const double* gram, const bool* kept, double* out, long long count, long long gram_at,
    long long gram_row, long long gram_column
) {
    const long long at = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (at >= count) return;
    double factor[SIZE][SIZE] = {}, link[SIZE];
    #pragma unroll
    for (int column = 0; column < SIZE; ++column) {
        if (!kept[at * SIZE + column]) continue;
        const double* cells = gram + at * gram_at + column * gram_column;
        double pivot = cells[column * gram_row];
        #pragma unroll
        for (int row = 0; row < column; ++row) {
            link[row] = 0;
            #pragma unroll
            for (int step = 0; step <= row; ++step)
                link[row] += factor[step][row] * cells[step * gram_row];
            pivot -= link[row] * link[row];
        }
        factor[column][column] = 1 / sqrt(pivot);
        #pragma unroll
        for (int row = 0; row < column; ++row) {
            double total = 0;
            #pragma unroll
            for (int step = row; step < column; ++step) total += factor[row][step] * link[step];
            factor[row][column] = -total * factor[column][column];
        }
    }
    #pragma unroll
    for (int cell = 0; cell < SIZE * SIZE; ++cell)
        out[at * SIZE * SIZE + cell] = factor[cell / SIZE][cell % SIZE];
}
"""


def _dots(left: Array, right: Array, columns: int, right_steps: tuple[int, ...]) -> Array:
    out = cupy.empty((*left.shape[:2], columns))
    sizes = (out.size, left.shape[1], columns, left.shape[2])
    launch(compiled(DOTS, "dots"), out.size, left, right, out, *sizes, *steps(left), *right_steps)
    return out


def _is_short(left: Array, right: Array) -> bool:
    return bool(left.shape[2] <= MAX_DEPTH and left.dtype == right.dtype == np.float64)


def matmul(left: Array, right: Array) -> Any:
    if not _is_short(left, right) or min(left.shape[1], right.shape[2]) > 16:
        return NotImplemented
    at, step, column = steps(right)
    return _dots(left, right, right.shape[2], (at, 0, step, column))


def row_dots(left: Array, right: Array) -> Array:
    if not _is_short(left, right):
        return (left * right).sum(axis=2)
    return _dots(left, right, 1, (*steps(right), 0))[:, :, 0]


def inverse_cholesky(gram: Array, kept: Array) -> Any:
    if gram.shape[1] > MAX_ORDER:
        return NotImplemented
    factor = cupy.empty(gram.shape)
    kernel = compiled(INVERSE_CHOLESKY, "inverse_cholesky", SIZE=gram.shape[1])
    launch(kernel, len(gram), gram, cupy.ascontiguousarray(kept), factor, len(gram), *steps(gram))
    return factor
