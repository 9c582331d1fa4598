"""Sums of products over the rows of stacked regressions. Blocks of rows add up.

The arguments are float64 stacks: x (stack, rows, p), y (stack, rows, r), weights (stack, rows) or
None, and origins (stack, p) and (stack, r). With s the root of a row's weight, its design is
z = s [1, x - x_origin] and its response is v = s (y - y_origin). A row of weight 0 counts for
nothing, whatever it holds. For one fit on the host, x and z may be `SparseRows`.
"""

import numpy as np

from . import sparse
from .devices import Array, Device, device_of, namespace
from .dispatch import fusable, is_large
from .ops import native, sum_by
from .sparse_rows import SparseRows, sparse_design

KERNEL_CELLS = 1 << 19
FULL_LEVERAGE = 1 - 1e-9


def has_gram_kernel(device: Device, terms: int, responses: int) -> bool:
    """For more terms BLAS is faster. A GPU thread must hold all the sums in its registers."""
    if device.kernels == "cuda":
        return terms + responses <= 12
    return device.kernels == "cpu" and terms <= 320


def shifted(values: Array, weights: Array | None, origin: Array) -> Array:
    """The responses v: the values less their origin, times the roots of the weights."""
    rows = values - origin[:, None, :]
    if weights is None:
        return rows
    xp = namespace(rows)
    rows *= xp.sqrt(weights)[:, :, None]
    return xp.where(weights[:, :, None] > 0, rows, 0.0)


@fusable("gram", when=lambda x, *_: is_large(x.size, KERNEL_CELLS))
def design_rows(x: Array, weights: Array | None, origin: Array) -> Array:
    """The design z: ones and x less its origin, times the roots of the weights."""
    if isinstance(x, SparseRows):
        own = None if weights is None else weights[0]
        return SparseRows(sparse_design(x.matrix, own, origin[0]))
    device = device_of(x)
    ones = device.full((*x.shape[:2], 1), 1.0)
    if weights is not None:
        ones *= device.xp.sqrt(weights)[:, :, None]
    return device.xp.concat([ones, shifted(x, weights, origin)], axis=2)


def column_squares(values: Array) -> Array:
    """The sum of squares of each column (stack, columns)."""
    if isinstance(values, np.ndarray):
        return np.einsum("bij,bij->bj", values, values)
    return namespace(values).sum(values * values, axis=1)


@fusable("gram", when=lambda x, y, *_: is_large(x.size + y.size, KERNEL_CELLS))
def cross_products(
    x: Array, y: Array, weights: Array | None, x_origin: Array, y_origin: Array
) -> tuple[Array, Array, Array]:
    """The sums of z z' (stack, 1 + p, 1 + p), v z' (stack, r, 1 + p) and v^2 (stack, r)."""
    design, responses = design_rows(x, weights, x_origin), shifted(y, weights, y_origin)
    is_sparse = isinstance(design, SparseRows)
    gram = design.grams(np.ones((y.shape[1], 1))) if is_sparse else design.mT @ design
    return gram, (design.mT @ responses).mT, column_squares(responses)


def weighted_grams(values: Array, weights: Array) -> Array:
    """The sums of u q q' (stack, r, m, m), for values q (stack, rows, m) and u (stack, rows, r)."""
    if isinstance(values, SparseRows):
        return values.grams(weights[0])[None]
    device, (height, rows, size), count = device_of(values), values.shape, weights.shape[2]
    xp, origin = device.xp, device.zeros((height * count, size))
    values = xp.broadcast_to(values[:, None, :, :], (height, count, rows, size))
    values, weights = xp.reshape(values, (-1, rows, size)), xp.reshape(weights.mT, (-1, rows))
    gram = cross_products(values, values[:, :, :1], weights, origin, origin[:, :1])[0]
    return xp.reshape(gram[:, 1:, 1:], (height, count, size, size))


@fusable("gram", when=lambda _, left, right, __: is_large(left.size + right.size, KERNEL_CELLS))
def add_cluster_products(table: Array, left: Array, right: Array, clusters: Array) -> None:
    """Add each row's outer product of `left` and `right` to the table's entry for its cluster.

    The table is (stack, clusters, columns of left, columns of right), and `clusters` (stack, rows).
    """
    device = device_of(table)
    xp, (height, count, size, width) = device.xp, table.shape
    cluster = clusters + count * device.arange(height)[:, None]
    target = cluster[:, :, None] * size + device.arange(size)
    columns, values = (xp.reshape(one, (-1, size)) for one in (target, left))
    members = sparse.from_rows(columns, values, height * count * size).T
    if isinstance(right, SparseRows):
        total = (members.tocsr() @ right.matrix).toarray()
    else:
        total = sparse.product(members, xp.reshape(right, (-1, width)), device)
    table += xp.reshape(total, table.shape)


def cluster_products(left: Array, right: Array, clusters: Array, count: int) -> Array:
    """The table of `add_cluster_products` for these rows alone."""
    if left.shape[2] > right.shape[2] and not isinstance(right, SparseRows):
        return cluster_products(right, left, clusters, count).mT  # long rows are added faster
    table = device_of(left).zeros((left.shape[0], count, left.shape[2], right.shape[2]))
    add_cluster_products(table, left, right, clusters)
    return table


def cluster_sums(values: Array, weights: Array | None, clusters: Array, count: int) -> Array:
    """The weighted sum (stack, count, columns) of the rows of `values` in each cluster."""
    weights = device_of(clusters).full(clusters.shape, 1.0) if weights is None else weights
    return cluster_products(weights[:, :, None], values, clusters, count)[:, :, 0, :]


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
