"""A scan's sums over int8 cells, with next to no float64 arithmetic, which most cards do slowly.

Each column of the weighting is rounded to 62 bits below its largest value, and written as eight
signed bytes. The products of X with those digits are exact, and add up to the float64 answer.
"""

from typing import Any

import cupy
import numpy as np

from ..devices import Array, device_of
from .tensor_cores import SHARE_ROWS, int8_product, padded, transposed

DIGITS, FRACTION_BITS = 8, 62
EXACT_ROWS = 1 << 16  # an int32 holds the sum of this many products of bytes

# A missing cell becomes the origin. Rows of weight 1, as in least squares, are summed as integers.
_FILLED = """
extern "C" __global__ void filled(LAYOUT, long long missing, const double* origins,
        const bool* __restrict__ used, const long long* __restrict__ weights, double* totals) {
    FIND_COLUMN
    const int origin = j < width ? origins[j] : 0;
    int whole_squares = 0, lost = 0, moved = 0;
    long long whole_cubes = 0;
    double squares = 0, cubes = 0;
    auto fill = [&](T cell, long long row) {
        const int offset = cell == missing ? 0 : cell - origin;
        if (used[row]) {
            lost += cell == missing;
            moved += offset != 0;
            if (weights[row] == 0x3FF0000000000000LL) {
                whole_squares += offset * offset;
                whole_cubes += offset * offset * offset;
            } else if (offset) {
                const double square = __longlong_as_double(weights[row]) * (offset * offset);
                squares += square;
                cubes += square * offset;
            }
        }
        return origin + offset;
    };
    TRANSPOSE(fill)
    if (j >= width || first >= rows) return;
    const double found[] = {squares + whole_squares, cubes + whole_cubes, 1.0 * lost, 1.0 * moved};
    for (int i = 0; i < 4; i++) totals[(first / SHARE_ROWS * 4 + i) * width + j] = found[i];
}
"""

_digits = cupy.ElementwiseKernel(
    "float64 value, float64 largest, int64 place",
    "int8 digit",
    f"""
    const int shift = largest > 0 ? {FRACTION_BITS - 1} - ilogb(largest) : 0;
    const long long whole = llrint(ldexp(value, shift));
    // Adding 128 to each byte and taking it away again gives digits from -128 to 127.
    digit = (whole + 0x8080808080808080ULL >> 8 * place & 255) - 128;
    """,
    "digits",
)

_add_digits = cupy.ElementwiseKernel(
    "raw int32 products, int64 step, int64 width, raw int64 sums, float64 origin, float64 largest",
    "float64 cross",
    f"""
    const long long column = i / width, feature = i % width;
    double total = 0;
    for (long long line = {DIGITS} * column + {DIGITS - 1}; line >= {DIGITS} * column; line--)
        total = 256 * total + (products[line * step + feature] - (int)origin * sums[line]);
    if (largest > 0) cross += ldexp(total, ilogb(largest) - {FRACTION_BITS - 1});
    """,
    "add_digits",
)


def int8_sums(cells: Array, missing_value: float | None, origin: Array, weighting: Any) -> Any:
    """`column_sums`, for cells of that dtype."""
    (rows, width), size = cells.shape, weighting.columns.shape[1]
    largest = abs(weighting.columns).max(axis=0)
    digits = cupy.zeros((size, DIGITS, padded(rows)), np.int8)
    places = cupy.asarray(np.arange(DIGITS)[:, None])
    _digits(weighting.columns.T[:, None, :], largest[:, None, None], places, digits[:, :, :rows])
    digits = digits.reshape(size * DIGITS, -1)
    heights = [slice(at, at + EXACT_ROWS) for at in range(0, rows, EXACT_ROWS)]
    digit_sums = [digits[:, some].sum(axis=1) for some in heights]

    missing = next((one for one in range(-128, 128) if one == missing_value), 128)
    vectors = [cupy.ascontiguousarray(one) for one in (weighting.used, weighting.weights)]
    cross, totals = cupy.zeros((size, width)), cupy.empty((4, width))
    step = padded(device_of(cells).work_bytes() // (4 * (rows + 4 * len(digits))) + 1)
    for some in (slice(at, at + step) for at in range(0, width, step)):
        own = cupy.ascontiguousarray(origin[some])
        shares = cupy.empty((-(-rows // SHARE_ROWS), 4, len(own)))
        x = transposed(_FILLED, "filled", cells[:, some], missing, own, *vectors, shares)
        shares.sum(axis=0, out=totals[:, some])
        for height, sums in zip(heights, digit_sums, strict=True):
            products = int8_product(digits[:, height], x[:, height])
            _add_digits(products, len(x), len(own), sums, own, largest[:, None], cross[:, some])
    return cross.T, *totals
