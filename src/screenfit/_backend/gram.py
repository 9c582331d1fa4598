"""Sums of products over the rows of stacked regressions. Blocks of rows add up.

The arguments are float64 stacks: x (stack, rows, p), y (stack, rows, r), weights (stack, rows) or
None, and origins (stack, p) and (stack, r). With s the root of a row's weight, its design is
z = s [1, x - x_origin], its response is v = s (y - y_origin), and its residual is e = v - coef z
for coef (stack, r, 1 + p). A row of weight 0 counts for nothing, whatever it holds.

The functions that do not multiply z by itself also take x as `SparseRows`, but for
`cluster_products`.
"""

from typing import Any

import numpy as np

from . import sparse
from .devices import Array, Device, device_of, namespace
from .dispatch import fusable
from .linalg import count_true, matmul, row_dots
from .ops import any_true, native, sum_by
from .sparse_rows import SparseRows, sparse_design, sums_in_groups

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
    """The responses v: the values less their origin, times the roots of the weights."""
    return _weigh(values - origin[:, None, :], weights)


def design_rows(x: Array, weights: Array | None, origin: Array) -> Array:
    """The design z: ones and x less its origin, times the roots of the weights."""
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
    """The weighted design z and the weighted residuals e."""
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
    noise: Array,
) -> tuple[Array, Array]:
    """The sum of u q q' (stack, r, 1 + p, 1 + p), and the number of rows with a high h (stack,).

    Here q = factor' z is a row in the orthonormal basis, h = q'q is its leverage, and u is its
    `error_variances` for the residual variances `noise` (stack, r).
    """
    design, residuals = design_and_residuals(x, y, weights, x_origin, y_origin, coef)
    basis = matmul(design, factor)
    leverage = row_dots(basis, basis)
    variances = error_variances(residuals, leverage[:, :, None], power, noise[:, None, :])
    scores = basis[:, None, :, :] * namespace(x).sqrt(variances).mT[:, :, :, None]
    return scores.mT @ scores, count_true(leverage > HIGH_LEVERAGE)


def error_variances(residuals: Array, leverage: Array, power: int, noise: Array) -> Array:
    """Each residual^2 / (1 - leverage)^power, or `noise` where that would divide by 0."""
    squares = residuals * residuals
    if power:
        squares = squares * (1 - leverage) ** -power
        if any_true(is_full := leverage > FULL_LEVERAGE):
            squares = namespace(squares).where(is_full, noise, squares)
    return squares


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
    if isinstance(values, SparseRows):
        weights = np.ones(values.shape[1]) if weights is None else weights[0]
        return sums_in_groups(values.matrix, weights, clusters[0], count).toarray()[None]
    weights = namespace(values).ones_like(values[:, :, 0]) if weights is None else weights
    return _sum_in_clusters(weights[:, :, None], values, clusters, count)[:, :, 0, :]


def _sum_in_clusters(narrow: Array, wide: Array, clusters: Array, count: int) -> Array:
    """The sum of each row's outer product in each cluster: (stack, count, narrow, wide)."""
    device = device_of(wide)
    xp, (height, rows, size) = device.xp, narrow.shape
    cluster = clusters + count * device.arange(height)[:, None]
    target = cluster[:, :, None] * size + device.arange(size)
    shape = (height, count, size, wide.shape[2])
    columns, values = (xp.reshape(one, (height * rows, size)) for one in (target, narrow))
    members = sparse.from_rows(columns, values, height * count * size).T
    total = sparse.product(members, xp.reshape(wide, (height * rows, wide.shape[2])), device)
    return xp.reshape(total, shape)


def cluster_weights(weights: Array | None, clusters: Array, count: int) -> Array:
    """The sum of the weights in each cluster (stack, count)."""
    device = device_of(clusters)
    xp, height = device.xp, clusters.shape[0]
    index = xp.reshape(clusters + count * device.arange(height)[:, None], (-1,))
    total = sum_by(index, height * count, None if weights is None else xp.reshape(weights, (-1,)))
    return xp.reshape(xp.astype(total, xp.float64), (height, count))


def rows_of_each_fit(values: Array, rows: Array) -> Array:
    """For each fit of `values` (stack, rows, columns), its own `rows` (stack, count), as dense."""
    if isinstance(values, SparseRows):
        return values.matrix[rows[0]].toarray()[None]
    return native(
        lambda xp, values, rows: values[xp.arange(len(rows))[:, None], rows], values, rows
    )
