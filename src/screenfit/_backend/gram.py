"""Sums of products over the rows of stacked regressions. Blocks of rows add up.

The arguments are float64 stacks: x (stack, rows, p), y (stack, rows, r), weights (stack, rows) or
None, and origins (stack, p) and (stack, r). With s the root of a row's weight, its design is
z = s [1, x - x_origin], its response is v = s (y - y_origin), and its residual is e = v - coef z
for coef (stack, r, 1 + p). A row of weight 0 counts for nothing, whatever it holds.

`design_rows`, `design_and_residuals` and `residual_products` also take x as `SparseRows`.
"""

import math
from typing import Any

import numpy as np

from . import sparse
from .devices import Array, Device, device_of, namespace
from .dispatch import fusable
from .linalg import count_true, row_dots, times_upper
from .ops import any_true, sum_by
from .sparse_rows import SparseRows, sparse_design

KERNEL_CELLS = 1 << 19
FULL_LEVERAGE = 1 - 1e-9
HIGH_LEVERAGE = 0.249


def _is_large(x: Array, y: Array, *_: Any) -> bool:
    return bool(x.size + y.size >= KERNEL_CELLS)


def has_kernel(device: Device, terms: int, responses: int) -> bool:
    """For more terms BLAS is faster. A GPU thread must hold all the sums in its registers."""
    if device.kernels == "cuda":
        return terms + responses <= 12
    return device.kernels == "cpu" and terms <= 320


def work_cells(device: Device, terms: int, responses: int) -> int:
    """The floats of work space that these sums take for each row."""
    return 0 if has_kernel(device, terms, responses) else 3 * (terms + responses)


def shifted(values: Array, weights: Array | None, origin: Array) -> Array:
    """v, for y and its origin."""
    return _weigh(values - origin[:, None, :], weights)


def design_rows(x: Array, weights: Array | None, origin: Array) -> Array:
    """z."""
    if isinstance(x, SparseRows):
        return SparseRows(
            sparse_design(x.matrix, None if weights is None else weights[0], origin[0])
        )
    device = device_of(x)
    ones = device.full((*x.shape[:2], 1), 1.0)
    return _weigh(device.xp.concat([ones, x - origin[:, None, :]], axis=2), weights)


def _weigh(rows: Array, weights: Array | None) -> Array:
    if weights is None:
        return rows
    xp = namespace(rows)
    rows *= xp.sqrt(weights)[:, :, None]
    return xp.where(weights[:, :, None] > 0, rows, 0.0)


def design_and_residuals(
    x: Array, y: Array, weights: Array | None, x_origin: Array, y_origin: Array, coef: Array
) -> tuple[Array, Array]:
    """z and e."""
    design, residuals = design_rows(x, weights, x_origin), shifted(y, weights, y_origin)
    residuals -= design @ coef.mT
    return design, residuals


def column_squares(values: Array) -> Array:
    if isinstance(values, np.ndarray):
        return np.einsum("bij,bij->bj", values, values)
    return namespace(values).sum(values * values, axis=1)


@fusable("gram", when=_is_large)
def cross_products(
    x: Array, y: Array, weights: Array | None, x_origin: Array, y_origin: Array
) -> tuple[Array, Array, Array]:
    """The sums of z z' (stack, 1 + p, 1 + p), v z' (stack, r, 1 + p) and v^2 (stack, r)."""
    design, responses = design_rows(x, weights, x_origin), shifted(y, weights, y_origin)
    return design.mT @ design, (design.mT @ responses).mT, column_squares(responses)


@fusable("gram", when=_is_large)
def residual_products(
    x: Array, y: Array, weights: Array | None, x_origin: Array, y_origin: Array, coef: Array
) -> tuple[Array, Array]:
    """The sums of e z' (stack, r, 1 + p) and e^2 (stack, r)."""
    design, residuals = design_and_residuals(x, y, weights, x_origin, y_origin, coef)
    return (design.mT @ residuals).mT, column_squares(residuals)


@fusable("gram", when=_is_large)
def sandwich_products(
    x: Array,
    y: Array,
    weights: Array | None,
    x_origin: Array,
    y_origin: Array,
    coef: Array,
    factor: Array,
    power: int,
    stand_in: Array,
    outer: Array | None,
) -> tuple[Array, Array]:
    """The sum of u q q' (stack, r, 1 + p, 1 + p), and the number of rows with a high h (stack,).

    Here q = factor' z, h = q'q and u = e^2 / (1 - h)^power. With a power, u is `stand_in`
    (stack, r) where h is 1. Given `outer`, the sum is of u (outer q)^2 (stack, r, 1 + p) instead.
    """
    xp = namespace(x)
    design, spread = design_and_residuals(x, y, weights, x_origin, y_origin, coef)
    basis = times_upper(design, factor)
    leverage = row_dots(basis, basis)[:, :, None]
    spread, high = error_variances(spread, leverage, power, stand_in)
    if outer is not None:
        return (((basis @ outer.mT) ** 2).mT @ spread).mT, high
    scores = basis[:, None, :, :] * xp.sqrt(spread).mT[:, :, :, None]
    return scores.mT @ scores, high


@fusable("gram", when=_is_large)
def score_products(
    x: Array, y: Array, weights: Array | None, x_origin: Array, y_origin: Array, coef: Array
) -> Array:
    """The sum of e^2 z z' (stack, r, 1 + p, 1 + p), which takes half the work of a sandwich."""
    device, (height, width, size) = device_of(x), coef.shape
    if has_kernel(device, size, width):
        same = device.xp.broadcast_to(device.eye(size), (height, size, size))
        inputs = x, y, weights, x_origin, y_origin, coef
        return sandwich_products(*inputs, same, 0, y_origin, None)[0]
    design, residuals = design_and_residuals(x, y, weights, x_origin, y_origin, coef)
    scores = design[:, None, :, :] * residuals.mT[:, :, :, None]
    return scores.mT @ scores


def error_variances(
    residuals: Array, leverage: Array, power: int, stand_in: Array
) -> tuple[Array, Array]:
    """u, in place of e, and the number of rows with a high h, for h (stack, rows, 1)."""
    xp = namespace(residuals)
    residuals *= residuals
    if power:
        residuals /= (1 - leverage) ** power
        if any_true(leverage > FULL_LEVERAGE):
            residuals = xp.where(leverage > FULL_LEVERAGE, stand_in[:, None, :], residuals)
    return residuals, count_true(leverage[:, :, 0] > HIGH_LEVERAGE)


@fusable("gram", when=_is_large)
def cluster_products(
    x: Array,
    y: Array,
    weights: Array | None,
    x_origin: Array,
    y_origin: Array,
    coef: Array,
    clusters: Array,
    count: int,
) -> tuple[Array, Array]:
    """The sums of e z' (stack, count, r, 1 + p) and of weights in the clusters (stack, rows)."""
    design, residuals = design_and_residuals(x, y, weights, x_origin, y_origin, coef)
    totals = cluster_weights(weights, clusters, count)
    if residuals.shape[2] <= design.shape[2]:
        return _sum_in_clusters(residuals, design, clusters, count), totals
    return _sum_in_clusters(design, residuals, clusters, count).mT, totals


def cluster_sums(values: Array, weights: Array | None, clusters: Array, count: int) -> Array:
    """The weighted sum (stack, count, columns) of the rows of `values` in each cluster."""
    weights = namespace(values).ones_like(values[:, :, 0]) if weights is None else weights
    return _sum_in_clusters(weights[:, :, None], values, clusters, count)[:, :, 0, :]


def _sum_in_clusters(narrow: Array, wide: Array, clusters: Array, count: int) -> Array:
    """The sum of each row's outer product in each cluster: (stack, count, narrow, wide)."""
    device = device_of(wide)
    xp, (height, rows, size) = device.xp, narrow.shape
    cluster = clusters + count * device.arange(height)[:, None]
    target = cluster[:, :, None] * size + device.arange(size)
    shape = (height, count, size, wide.shape[2])
    if narrow.size * shape[3] <= 1 << 13:  # too little to pay for making a sparse matrix
        index = xp.reshape(target[..., None] * shape[3] + device.arange(shape[3]), (-1,))
        products = xp.reshape(narrow[..., None] * wide[:, :, None, :], (-1,))
        return xp.reshape(sum_by(index, math.prod(shape), products), shape)
    source = xp.reshape(device.arange(height * rows), (height, rows, 1))
    cells = (xp.reshape(one, (-1,)) for one in xp.broadcast_arrays(target, source, narrow))
    spread = sparse.from_entries(sparse.Entries(*cells), (height * count * size, height * rows))
    total = sparse.product(spread, xp.reshape(wide, (height * rows, wide.shape[2])), device)
    return xp.reshape(total, shape)


def cluster_weights(weights: Array | None, clusters: Array, count: int) -> Array:
    """The sum of the weights in each cluster (stack, count)."""
    device = device_of(clusters)
    xp, height = device.xp, clusters.shape[0]
    index = xp.reshape(clusters + count * device.arange(height)[:, None], (-1,))
    total = sum_by(index, height * count, None if weights is None else xp.reshape(weights, (-1,)))
    return xp.reshape(xp.astype(total, xp.float64), (height, count))
