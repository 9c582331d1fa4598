"""Counts 2-bit genotype calls, which reach the GPU as a .bed file holds them."""

from typing import Any

import cupy
import numpy as np

from ..devices import Array
from ..ops import call_masks
from .device import compiled, launch

MAX_MASKED_CLASSES = 16  # three registers for each


_COUNT = r"""
// A warp takes one SNP. A class's mask has the low bit set in the call of each of its rows.
extern "C" __global__ void count(const unsigned char* packed, long long width, long long size,
        const unsigned int* masks, const int* totals, int* counts) {
    long long j = ((long long)blockIdx.x * blockDim.x + threadIdx.x) / 32, words = (size + 3) / 4;
    if (j >= width) return;
    int found[CLASSES][3] = {};  // the calls with the low bit, with the high bit and with both
    for (long long at = threadIdx.x % 32; at < words; at += 32) {
        unsigned int calls = 0;  // a SNP may start at any byte
        for (int k = 0; k < 4 && 4 * at + k < size; k++)
            calls |= (unsigned int)packed[j * size + 4 * at + k] << 8 * k;
        #pragma unroll
        for (int c = 0; c < CLASSES; c++) {
            unsigned int mask = masks[c * words + at], low = calls & mask, high = calls >> 1 & mask;
            found[c][0] += __popc(low);
            found[c][1] += __popc(high);
            found[c][2] += __popc(low & high);
        }
    }
    #pragma unroll
    for (int c = 0; c < CLASSES; c++) {
        for (int k = 0; k < 3; k++)
            for (int by = 16; by; by /= 2) found[c][k] += __shfl_down_sync(~0u, found[c][k], by);
        int low = found[c][0], high = found[c][1], both = found[c][2];
        int of_code[4] = {totals[c] - low - high + both, low - both, high - both, both};
        if (threadIdx.x % 32 == 0)
            for (int k = 0; k < 4; k++) counts[(k * CLASSES + c) * width + j] = of_code[k];
    }
}
"""


def count_calls(packed: Array, classes: Any) -> Array:
    if classes.count > MAX_MASKED_CLASSES:
        return NotImplemented
    counts = cupy.empty((4, classes.count, len(packed)), np.int32)
    masks = cupy.asarray(
        call_masks(classes.on_host == np.arange(classes.count)[:, None], np.uint32)
    )
    arguments = cupy.ascontiguousarray(packed), *packed.shape, masks, classes.totals, counts
    launch(compiled(_COUNT, "count", CLASSES=classes.count), 32 * len(packed), *arguments)
    return counts
