"""Counting in one read of X. One-byte cells are compared four at a time, within a 32-bit word."""

from typing import Any

import cupy
import numpy as np

from ..devices import Array
from .device import c_type, compiled

THREADS = 256
SEGMENT_ROWS = 255  # what a byte counter holds
COLUMN_STRETCH = 1 << 16
MAX_MASKED_CLASSES = 8  # one bit for each in a byte
MAX_MASKED_CELLS = 96  # one register for each
COPY_BYTES = 1 << 26

_SOURCE = r"""
typedef unsigned int word;
constexpr int PACK = sizeof(T) == 1 ? 4 : 1;

// PACK cells from any address, of which `left` remain in the row.
struct Cells {
    word bytes;
    T one;
    __device__ Cells(const T* at, long long left) {
        if (PACK == 1) {
            one = *at;
        } else if (left >= 8) {
            word skew = (size_t)at & 3;
            const word* aligned = (const word*)((const char*)at - skew);
            bytes = ALIGNED ? aligned[0] : __funnelshift_r(aligned[0], aligned[1], 8 * skew);
        } else {
            bytes = 0;
            for (int k = 0; k < 4 && k < left; k++) bytes |= (word)(unsigned char)at[k] << 8 * k;
        }
    }
    // 0x80 in the byte of each cell that equals the value.
    __device__ word match(T value) const {
        if (PACK == 1) return one == value || (one != one && value != value) ? 0x80 : 0;
        word differ = bytes ^ (unsigned char)value * 0x01010101u;
        return ~(((differ & 0x7f7f7f7fu) + 0x7f7f7f7fu) | differ) & 0x80808080u;
    }
};

// A thread takes PACK columns down one segment: at most 255 rows of one class.
extern "C" __global__ void count_by_rows(const T* x, long long stride, long long width,
        const T* values, const int* order, const int* segments, int classes, int* counts) {
    long long tiles = (width + PACK * blockDim.x - 1) / (PACK * blockDim.x);
    long long j = (blockIdx.x % tiles * blockDim.x + threadIdx.x) * PACK;
    const int* segment = segments + 3 * (blockIdx.x / tiles);
    if (j >= width) return;
    T value[SLOTS];
    word total[SLOTS] = {};
    for (int s = 0; s < SLOTS; s++) value[s] = values[s];
    auto add_rows = [&](long long left) {
        #pragma unroll 8
        for (int at = segment[0]; at < segment[1]; at++) {
            Cells cells(x + order[at] * stride + j, left);
            #pragma unroll
            for (int s = 0; s < SLOTS; s++) total[s] += cells.match(value[s]) >> 7;
        }
    };
    if (width - j >= 8) add_rows(8); else add_rows(width - j);
    #pragma unroll
    for (int s = 0; s < SLOTS; s++)
        for (int k = 0; k < PACK && j + k < width; k++)
            if (word count = total[s] >> 8 * k & 255)
                atomicAdd(counts + ((long long)s * classes + segment[2]) * width + j + k, count);
}

// A warp takes a stretch of one contiguous column. Bit c of a row's byte in `masks` marks class c.
extern "C" __global__ void count_by_masks(const T* x, long long stride, long long width,
        const T* values, const unsigned char* masks, long long rows, int stretch, int* counts) {
    long long warp = ((long long)blockIdx.x * blockDim.x + threadIdx.x) / 32;
    long long j = warp % width, top = warp / width * stretch;
    if (top >= rows) return;
    int size = min((long long)stretch, rows - top), i = threadIdx.x % 32 * PACK;
    T value[SLOTS];
    word total[SLOTS][CLASSES] = {};
    for (int s = 0; s < SLOTS; s++) value[s] = values[s];
    auto add = [&](int left) {
        Cells cells(x + j * stride + top + i, left);
        word mask = PACK == 1 ? masks[top + i] : *(const word*)(masks + top + i);
        #pragma unroll
        for (int s = 0; s < SLOTS; s++)
            #pragma unroll
            for (int c = 0; c < CLASSES; c++)
                total[s][c] = __dp4a(cells.match(value[s]), mask >> c & 0x01010101u, total[s][c]);
    };
    #pragma unroll 8
    for (; i + 8 <= size; i += 32 * PACK) add(8);
    if (i < size) add(size - i);
    #pragma unroll
    for (int s = 0; s < SLOTS; s++)
        #pragma unroll
        for (int c = 0; c < CLASSES; c++) {
            word count = total[s][c] >> 7;
            for (int by = 16; by; by /= 2) count += __shfl_down_sync(~0u, count, by);
            if (threadIdx.x % 32 == 0) atomicAdd(counts + (s * CLASSES + c) * width + j, count);
        }
}
"""


def _source(dtype: np.dtype, slots: int, classes: int, aligned: bool) -> str:
    constants = f"constexpr int SLOTS = {slots}, CLASSES = {classes}, ALIGNED = {int(aligned)};"
    return f"typedef {c_type(dtype)} T; {constants}{_SOURCE}"


def count_values(block: Array, values: np.ndarray, classes: Any) -> Array:
    (rows, width), size, slots = block.shape, block.itemsize, len(values)
    masked = classes.count <= MAX_MASKED_CLASSES and slots * classes.count <= MAX_MASKED_CELLS
    by_columns = block.strides[0] == size and masked
    if not by_columns and block.strides[1] != size and width > 1:
        step = max(1, COPY_BYTES // (rows * size))
        tiles = (block[:, at : at + step].copy("C") for at in range(0, width, step))
        return cupy.concatenate([count_values(tile, values, classes) for tile in tiles], axis=2)

    stride = block.strides[by_columns]
    aligned = size > 1 or (block.data.ptr % 4 == 0 and stride % 4 == 0)
    source = _source(block.dtype, slots, classes.count if by_columns else 1, aligned)
    counts = cupy.zeros((slots, classes.count, width), np.int32)
    shared = (block, np.int64(stride // size), np.int64(width), cupy.asarray(values, block.dtype))
    if by_columns:
        masks = np.zeros(rows + 3, np.uint8)
        masks[:rows] = (1 << classes.on_host + 1) >> 1
        warps = width * -(-rows // COLUMN_STRETCH)
        arguments = (*shared, cupy.asarray(masks), np.int64(rows), np.int32(COLUMN_STRETCH), counts)
        compiled(source, "count_by_masks")((-(-warps * 32 // THREADS),), (THREADS,), arguments)
    else:
        segments = _segments(classes.totals_on_host)
        across = -(-width // (THREADS * (4 if size == 1 else 1)))
        arguments = (
            *shared,
            classes.order,
            cupy.asarray(segments),
            np.int32(classes.count),
            counts,
        )
        compiled(source, "count_by_rows")((across * len(segments),), (THREADS,), arguments)
    return counts


def _segments(totals: np.ndarray) -> np.ndarray:
    """The start, stop and class of short segments of the rows in class order."""
    stops, segments_of_class = np.cumsum(totals), -(-totals // SEGMENT_ROWS)
    class_code = np.repeat(np.arange(len(totals)), segments_of_class)
    within = (
        np.arange(len(class_code)) - (np.cumsum(segments_of_class) - segments_of_class)[class_code]
    )
    start = (stops - totals)[class_code] + within * SEGMENT_ROWS
    stop = np.minimum(start + SEGMENT_ROWS, stops[class_code])
    return np.column_stack([start, stop, class_code]).astype(np.int32)


_count_entries = cupy.ElementwiseKernel(
    "S slot, R row, C column, raw int32 classes, int64 count, int64 width",
    "raw int32 counts",
    """
    int class_code = classes[row];
    if (slot >= 0 && class_code >= 0)
        atomicAdd(&counts[(slot * count + class_code) * width + column], 1);
    """,
    "count_entries",
)


def count_entries(
    codes: Array, rows: Array, columns: Array, shape: tuple[int, int], classes: Any
) -> Array:
    counts = cupy.zeros((shape[0], classes.count, shape[1]), np.int32)
    _count_entries(codes, rows, columns, classes.codes, classes.count, shape[1], counts)
    return counts
