"""Linear algebra on stacks of matrices, shaped (stack, rows, columns).

Nothing here raises for a singular matrix or loops over a stack on the host. CuPy reports no
failures and its stacked QR is such a loop, so off the CPU the factorisations are written out.
"""

from contextlib import suppress

import numpy as np

from .devices import CPU, Array, device_of, namespace
from .dispatch import FIRST_AXIS, fusable, fused
from .ops import native

# Between these orders factors are built from halves by matmul. SciPy's LAPACK has a thread pool of
# its own, whose fight with NumPy's would cost more than it saves.
DIRECT_ORDER, LARGE_ORDER = 48, 832
MANY = 1024  # the height of a stack from which one loop beats a LAPACK call for each matrix


def row_dots(left: Array, right: Array) -> Array:
    """The sum of `left * right` over the last axis. CuPy's `vecdot` is slow for many short rows."""
    if isinstance(left, np.ndarray):
        return np.vecdot(left, right)
    return namespace(left).sum(left * right, axis=-1)


def count_true(mask: Array) -> Array:
    """The number of true values in each row of (stack, columns), as floats."""
    xp = namespace(mask)
    floats = xp.astype(mask, xp.float64)
    return row_dots(floats, floats)


def diagonal(stack: Array) -> Array:
    if hasattr(stack, "diagonal"):  # the method starts ten times faster
        return stack.diagonal(0, -2, -1)
    return namespace(stack).linalg.diagonal(stack)


def _has_many(gram: Array, _: Array) -> bool:
    return bool(gram.shape[0] >= MANY or (gram.shape[0] >= 16 and gram.size >= 1 << 17))


@fusable("gram", when=_has_many)
def inverse_cholesky(gram: Array, kept: Array) -> Array:
    """The upper triangular T with T' gram T = I, over the `kept` rows and columns.

    The other rows and columns of T are zero. Where `gram` is not positive definite, T holds NaN
    or infinity.
    """
    size, on_host = gram.shape[-1], isinstance(gram, np.ndarray)
    if on_host and len(gram) == 1 and not DIRECT_ORDER < size < LARGE_ORDER:
        return _by_lapack(gram[0], kept[0])[None]
    if on_host and size <= DIRECT_ORDER:
        both = kept[:, :, None] & kept[:, None, :]
        with suppress(np.linalg.LinAlgError):
            upper = np.linalg.cholesky(np.where(both, gram, np.eye(size)), upper=True)
            return np.linalg.inv(upper) * both
    return _by_halves(gram, kept)


@fused(FIRST_AXIS)
def _by_halves(gram: Array, kept: Array) -> Array:
    xp, half = namespace(gram), gram.shape[-1] // 2
    if not half:
        return xp.where(kept[:, :, None], 1 / xp.sqrt(gram), 0.0)
    first = inverse_cholesky(gram[:, :half, :half], kept[:, :half])
    link = first.mT @ xp.where(
        kept[:, :half, None] & kept[:, None, half:], gram[:, :half, half:], 0.0
    )
    second = inverse_cholesky(gram[:, half:, half:] - link.mT @ link, kept[:, half:])
    factor = xp.zeros_like(gram)
    factor[:, :half, :half] = first
    factor[:, :half, half:] = -(first @ link) @ second
    factor[:, half:, half:] = second
    return factor


def whiten(gram: Array, kept: Array, least: Array | float = 0.0) -> tuple[Array, Array]:
    """`inverse_cholesky` under any leading axes, and the sum of the variance inflation factors.

    In that sum a diagonal entry counts as at least `least`. It is NaN or huge for a singular gram.
    """
    xp, size = namespace(gram), gram.shape[-1]
    kept = xp.reshape(xp.broadcast_to(kept, gram.shape[:-1]), (-1, size))
    factor = xp.reshape(inverse_cholesky(xp.reshape(gram, (-1, size, size)), kept), gram.shape)
    return factor, row_dots(row_dots(factor, factor), xp.maximum(diagonal(gram), least))


def _by_lapack(gram: np.ndarray, kept: np.ndarray) -> np.ndarray:
    from scipy.linalg import lapack

    lower, left_out = gram.T.copy(order="F"), np.flatnonzero(~kept)
    lower[left_out] = lower[:, left_out] = 0.0
    lower[left_out, left_out] = 1.0
    lower, failed = lapack.dpotrf(lower, lower=True, overwrite_a=True)
    if failed:
        return np.full(gram.shape, np.nan)
    factor = lapack.dtrtri(lower, lower=True, overwrite_c=True)[0].T
    factor[left_out, left_out] = 0.0
    return factor


def triangularize(matrix: Array, sides: Array) -> tuple[Array, Array]:
    """R and Q' sides, for matrix = Q R with R square and upper triangular."""
    device = device_of(matrix)
    xp, (height, rows, size) = device.xp, matrix.shape
    joined = xp.concat([matrix, sides], axis=2)
    if rows < size:
        joined = xp.concat([joined, device.zeros((height, size - rows, joined.shape[2]))], axis=1)
    if device is not CPU and height > 1:
        joined = _reflect(joined, size)
    elif sides.shape[2] <= size:
        joined = native(lambda module, joined: module.linalg.qr(joined, mode="r"), joined)
    else:
        basis, upper = xp.linalg.qr(joined[:, :, :size])
        return upper, basis.mT @ joined[:, :, size:]
    return joined[:, :size, :size], joined[:, :size, size:]


def _reflect(joined: Array, size: int) -> Array:
    """Householder's reflections of the first `size` columns, in place."""
    xp = namespace(joined)
    for at in range(size):
        mirror = xp.asarray(joined[:, None, at:, at], copy=True)
        length = xp.copysign(xp.sqrt(row_dots(mirror, mirror)), mirror[:, :, 0])
        mirror[:, :, 0] = mirror[:, :, 0] + length
        half_square = (length * mirror[:, :, 0])[:, :, None]
        along = (mirror @ joined[:, at:, at:]) / xp.where(half_square > 0, half_square, 1.0)
        joined[:, at:, at:] -= mirror.mT * along
        if at + 1 < joined.shape[1]:
            joined[:, at + 1 :, at] = 0.0
    return joined


def orthonormalize(matrix: Array, noise: Array) -> tuple[Array, Array, Array]:
    """Orthonormal columns Q = matrix @ T, the upper triangular T, and which columns are kept.

    Columns are taken in order. One is dropped when a combination w of itself (with weight 1) and
    the kept ones before it is no longer than sum |w_k| noise_k. It is then 0 in Q, and w in T.
    """
    device = device_of(matrix)
    xp, (*lead, rows, size) = device.xp, matrix.shape
    # Each vector carries its own combination, so that one operation updates both.
    combinations = xp.broadcast_to(device.eye(size), (*lead, size, size))
    vectors = xp.concat([matrix.mT, combinations], axis=-1)
    kept = device.zeros((*lead, size), xp.bool)

    def sweep(start: int, stop: int) -> None:
        if stop - start == 1:
            vector, weights = vectors[..., start:stop, :rows], vectors[..., start:stop, rows:]
            length = xp.sqrt(row_dots(vector, vector))
            kept[..., start:stop] = length > row_dots(xp.abs(weights), noise[..., None, :])
            vectors[..., start:stop, :] /= xp.where(kept[..., start:stop], length, 1.0)[..., None]
            return
        middle = (start + stop) // 2
        sweep(start, middle)
        done = xp.where(kept[..., start:middle, None], vectors[..., start:middle, :], 0.0)
        for _ in range(2):  # the second round removes the rounding errors of the first
            along = vectors[..., middle:stop, :rows] @ done[..., :rows].mT
            vectors[..., middle:stop, :] -= along @ done
        sweep(middle, stop)

    sweep(0, size)
    return xp.where(kept[..., None], vectors[..., :rows], 0.0).mT, vectors[..., rows:].mT, kept


def precise_dots(left: Array, right: Array) -> Array:
    """The sum of `left * right` over the last axis, as if in twice the precision.

    Dekker's splitting gives each product's rounding error. Adding and taking away a large number
    leaves multiples of one unit, whose sum is exact (Rump, Ogita and Oishi 2008).
    """
    xp, products = namespace(left), left * right
    (a, b), (c, d) = _halves(left), _halves(right)
    errors = ((a * c - products) + a * d + b * c) + b * d
    bound = 2.0 ** xp.ceil(xp.log2(4 * xp.sum(xp.abs(products), axis=-1, keepdims=True)))
    coarse = (products + bound) - bound
    return xp.sum(coarse, axis=-1) + xp.sum((products - coarse) + errors, axis=-1)


def _halves(values: Array) -> tuple[Array, Array]:
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return high, values - high
