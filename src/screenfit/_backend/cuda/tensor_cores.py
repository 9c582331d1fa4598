"""Exact products of int8 matrices, by cuBLAS on the integer tensor cores.

Those want both sides contiguous along the axis that is summed over, so X is first transposed.
"""

import cupy
import numpy as np

from ..devices import Array
from .device import c_type, compiled, launch, steps

ALIGNMENT = 32  # both axes are padded with zeros to a multiple of this
SHARE_ROWS = 1024  # of one column, for each thread that transposes
_INT8, _INT32, _COMPUTE_INT32, _DEFAULT_ALGORITHM = 3, 10, 72, -1  # CUDA's own numbers for these

# A kernel that starts with the LAYOUT parameters calls TRANSPOSE(convert), and then each cell of
# its column j becomes the byte convert(cell, row).
_TRANSPOSE = f"""
#define SHARE_ROWS {SHARE_ROWS}
#define LAYOUT const T* __restrict__ x, long long rows, long long width, long long row_step, \\
    long long column_step, long long padded_rows, long long padded_width, uint4* out
#define TRANSPOSE(convert) \\
    for (long long top = first; top < min(first + SHARE_ROWS, padded_rows); top += 16) {{ \\
        unsigned words[4] = {{}}; \\
        _Pragma("unroll") for (int k = 0; k < 16; k++) \\
            if (j < width && top + k < rows) words[k / 4] |= (unsigned)(unsigned char) \\
                convert(x[(top + k) * row_step + j * column_step], top + k) << k % 4 * 8; \\
        out[(j * padded_rows + top) / 16] = make_uint4(words[0], words[1], words[2], words[3]); \\
    }}
#define FIND_COLUMN \\
    const long long thread = blockIdx.x * (long long)blockDim.x + threadIdx.x; \\
    const long long j = thread % padded_width, first = thread / padded_width * SHARE_ROWS;
"""


def padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def transposed(source: str, name: str, cells: Array, *arguments: object) -> Array:
    """Padded int8 (columns, rows), from the kernel in `source`, which takes further arguments."""
    out = cupy.empty([padded(size) for size in cells.shape[::-1]], np.int8)
    kernel = compiled(_TRANSPOSE + source, name, T=c_type(cells.dtype))
    layout = cells, *cells.shape, *steps(cells), *out.shape[::-1], out
    launch(kernel, len(out) * -(-out.shape[1] // SHARE_ROWS), *layout, *arguments)
    return out


def int8_product(left: Array, right: Array, out: Array | None = None, add: bool = False) -> Array:
    """`left @ right.T` as int32, written or added to `out`.

    Rows are contiguous and padded, and so is the number of them in `right`.
    """
    from cupy.cuda import cublas  # which loads the library, and compiling does not need that

    out = cupy.empty((len(left), len(right)), np.int32) if out is None else out
    one, kept = np.ones(1, np.int32), np.full(1, add, np.int32)
    # cuBLAS reads each array as its transpose.
    cublas.gemmEx(
        cupy.cuda.device.get_cublas_handle(),
        *(cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N, len(right), len(left), left.shape[1]),
        *(one.ctypes.data, right.data.ptr, _INT8, right.strides[0]),
        *(left.data.ptr, _INT8, left.strides[0]),
        *(kept.ctypes.data, out.data.ptr, _INT32, len(right)),
        *(_COMPUTE_INT32, _DEFAULT_ALGORITHM),
    )
    return out
