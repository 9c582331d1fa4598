"""Linear algebra on stacks of matrices, shaped (stack, rows, columns).

Nothing here raises for a singular matrix or loops over a stack on the host. CuPy reports no
failures and its stacked QR is such a loop, so off the CPU the factorisations are written out.
"""

from contextlib import suppress
from functools import cache
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np

from .devices import CPU, Array, device_of, namespace
from .dispatch import fusable
from .ops import all_true, native

# Between these orders factors are built from halves by matmul. SciPy's LAPACK has a thread pool of
# its own, whose fight with NumPy's would cost more than it saves.
DIRECT_ORDER, LARGE_ORDER = 48, 832
WELL_CONDITIONED = 1e4
PANEL = 128  # columns of a triangular matrix that are multiplied together
MANY = 1024  # the height of a stack from which one loop beats a BLAS call for each matrix


def _is_high(stack: Array, *_: Any) -> bool:
    return bool(stack.shape[0] >= MANY)


@fusable("gram", when=_is_high)
def matmul(left: Array, right: Array) -> Array:
    """`left @ right` for two stacks of one height."""
    return left @ right


@fusable("gram", when=_is_high)
def row_dots(left: Array, right: Array) -> Array:
    """The sum of `left * right` over the last axis, for two stacks of one shape."""
    return namespace(left).vecdot(left, right)


def dots(left: Array, right: Array) -> Array:
    """`row_dots` for two arrays (stack, columns)."""
    if type(left) is np.ndarray and not _is_high(left):
        return np.vecdot(left, right)
    return row_dots(left[:, None, :], right[:, None, :])[:, 0]


def count_true(mask: Array) -> Array:
    """The number of true values in each row of (stack, columns), as floats."""
    xp = namespace(mask)
    floats = xp.astype(mask, xp.float64)
    return dots(floats, floats)


def diagonal(stack: Array) -> Array:
    if hasattr(stack, "diagonal"):  # the method starts ten times faster
        return stack.diagonal(0, 1, 2)
    return namespace(stack).linalg.diagonal(stack)


@cache
def _lapack() -> Any:
    return import_module("scipy.linalg.lapack")


def _has_many(gram: Array, _: Array) -> bool:
    return _is_high(gram) or bool(gram.shape[0] >= 16 and gram.size >= 1 << 17)


@fusable("gram", when=_has_many)
def inverse_cholesky(gram: Array, kept: Array) -> Array:
    """The upper triangular T with T' gram T = I, over the `kept` rows and columns.

    The other rows and columns of T are zero. Where `gram` is not positive definite, T holds NaN
    or infinity.
    """
    device = device_of(gram)
    xp, size = device.xp, gram.shape[-1]
    direct = device is CPU and size <= DIRECT_ORDER
    half, first = size // 2, None
    if device is CPU and len(gram) == 1 and not DIRECT_ORDER < size < LARGE_ORDER:
        if direct or (first := _through_dummies(gram[0], kept[0])) is None:
            return _by_lapack(gram[0], kept[0])[None]
        if (half := first.shape[1]) == size:
            return first
    both = kept[:, :, None] & kept[:, None, :]
    if direct:
        with suppress(np.linalg.LinAlgError):
            upper = np.linalg.cholesky(np.where(both, gram, np.eye(size)), upper=True)
            return np.linalg.inv(upper) * both
    if size == 1:
        return xp.where(both, 1 / xp.sqrt(gram), 0.0)
    gram = xp.where(both, gram, 0.0)
    first = inverse_cholesky(gram[:, :half, :half], kept[:, :half]) if first is None else first
    link = first.mT @ gram[:, :half, half:]
    second = inverse_cholesky(gram[:, half:, half:] - link.mT @ link, kept[:, half:])
    factor = xp.zeros_like(gram)
    factor[:, :half, :half] = first
    factor[:, :half, half:] = -(first @ link) @ second
    factor[:, half:, half:] = second
    return factor


def _through_dummies(gram: np.ndarray, kept: np.ndarray) -> np.ndarray | None:
    """T of the leading columns, if most of them meet only the first few, as a factor's dummies do.

    Such columns need only the first few columns of T T', so the work is quadratic, not cubic.
    """
    size, middle = len(gram), len(gram) // 2
    few = 1 + int(np.flatnonzero(gram[:middle, middle : middle + PANEL].any(axis=1)).max(initial=0))
    stop = few
    while stop < size and not gram[few:stop, stop : stop + PANEL].any():
        stop = min(stop + PANEL, size)
    if 8 * few > size or 4 * stop < 3 * size:
        return None
    factor, inverse = np.zeros((stop, stop)), np.zeros((stop, few))
    for start, end in pairwise([0, *range(few, stop, PANEL), stop]):
        panel = slice(start, end)
        links = np.where(kept[: min(start, few), None], gram[: min(start, few), panel], 0.0)
        along = inverse[:start, : len(links)] @ links
        rest = gram[panel, panel] - links.T @ along[:few]
        factor[panel, panel] = inverse_cholesky(rest[None], kept[None, panel])[0]
        factor[:start, panel] = along @ -factor[panel, panel]
        inverse[:end] += factor[:end, panel] @ factor[:few, panel].T
        if not start and not inverse.diagonal() @ gram.diagonal()[:few] < WELL_CONDITIONED:
            return None  # T T' would lose twice the digits that T does
    return factor[None]


def _by_lapack(gram: np.ndarray, kept: np.ndarray) -> np.ndarray:
    lower = gram.T.copy(order="F")
    left_out = None if all_true(kept) else np.flatnonzero(~kept)
    if left_out is not None:
        lower[left_out] = lower[:, left_out] = 0.0
        lower[left_out, left_out] = 1.0
    lower, failed = _lapack().dpotrf(lower, lower=True, overwrite_a=True)
    if failed:
        return np.full(gram.shape, np.nan)
    factor = _lapack().dtrtri(lower, lower=True, overwrite_c=True)[0].T
    if left_out is not None:
        factor[left_out, left_out] = 0.0
    return factor


def times_upper(left: Array, upper: Array, transposed: bool = False) -> Array:
    """`left @ upper`, or `left @ upper.mT`. The zeros of a large triangular matrix are skipped."""
    size, right = upper.shape[2], upper.mT if transposed else upper
    if size < 2 * PANEL:
        return matmul(left, right)
    out, step = namespace(left).empty_like(left), max(PANEL, size // 8)
    for start in range(0, size, step):
        panel = slice(start, min(start + step, size))
        filled = slice(start, size) if transposed else slice(0, panel.stop)
        out[:, :, panel] = left[:, :, filled] @ right[:, filled, panel]
    return out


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
        along = matmul(mirror, joined[:, at:, at:]) / xp.where(half_square > 0, half_square, 1.0)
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
    xp, (height, rows, size) = device.xp, matrix.shape
    # Each vector carries its own combination, so that one operation updates both.
    combinations = xp.broadcast_to(device.eye(size), (height, size, size))
    vectors = xp.concat([matrix.mT, combinations], axis=2)
    kept = device.zeros((height, size), xp.bool)

    def sweep(start: int, stop: int) -> None:
        if stop - start == 1:
            vector, weights = vectors[:, start:stop, :rows], vectors[:, start:stop, rows:]
            length = xp.sqrt(row_dots(vector, vector))
            kept[:, start:stop] = length > row_dots(xp.abs(weights), noise[:, None, :])
            vectors[:, start:stop, :] /= xp.where(kept[:, start:stop], length, 1.0)[:, :, None]
            return
        middle = (start + stop) // 2
        sweep(start, middle)
        done = xp.where(kept[:, start:middle, None], vectors[:, start:middle, :], 0.0)
        for _ in range(2):  # the second round removes the rounding errors of the first
            along = matmul(vectors[:, middle:stop, :rows], done[:, :, :rows].mT)
            vectors[:, middle:stop, :] -= matmul(along, done)
        sweep(middle, stop)

    sweep(0, size)
    return xp.where(kept[:, :, None], vectors[:, :, :rows], 0.0).mT, vectors[:, :, rows:].mT, kept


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
    spread = values * (2.0**27 + 1)
    high = spread - (spread - values)
    return high, values - high
