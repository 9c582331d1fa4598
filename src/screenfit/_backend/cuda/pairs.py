"""The tables of pairs by int8 products. A thread then completes one pair's table and bounds G."""

from typing import Any

import cupy
import numpy as np

from ..devices import Array, device_of
from .device import compiled, launch
from .tensor_cores import int8_product, padded

_SOURCE = r"""
typedef long long Index;
#define EACH(at, count) for (int at = 0; at < (count); at++)

extern "C" __global__ void search_pairs(const int* products, Index line, const int* left_totals,
        const int* right_totals, const Index* starts, Index height, Index width, Index interaction,
        const double* least, int* found, int* pairs, int* tables) {
    // A warp takes 32 right columns, and the next warps take the same ones with other left columns.
    Index warp = ((Index)blockIdx.x * blockDim.x + threadIdx.x) / 32;
    Index i = warp % height, j = warp / height * 32 + threadIdx.x % 32;
    if (j >= width || j < starts[i]) return;

    int n[LEFT_PLANES + 1][RIGHT_PLANES + 1][CLASSES] = {};
    EACH(k, CLASSES) {
        EACH(a, LEFT_PLANES) EACH(b, RIGHT_PLANES)
            n[a][b][k] = products[((k * LEFT_PLANES + a) * height + i) * line + b * width + j];
        EACH(b, RIGHT_PLANES + 1)
            n[LEFT_PLANES][b][k] = right_totals[(b * CLASSES + k) * width + j];
        EACH(a, LEFT_PLANES) {
            n[a][RIGHT_PLANES][k] = left_totals[(a * CLASSES + k) * height + i];
            EACH(b, RIGHT_PLANES) n[a][RIGHT_PLANES][k] -= n[a][b][k];
            EACH(b, RIGHT_PLANES + 1) n[LEFT_PLANES][b][k] -= n[a][b][k];
        }
    }

    int first[DOWN][CLASSES] = {}, second[ACROSS][CLASSES] = {}, total[CLASSES] = {};
    EACH(a, DOWN) EACH(b, ACROSS) EACH(k, CLASSES) {
        first[a][k] += n[a][b][k];
        second[b][k] += n[a][b][k];
        total[k] += n[a][b][k];
    }
    int cells = 0, levels = 0, classes = 0;
    EACH(k, CLASSES) classes += total[k] > 0;
    EACH(a, DOWN) { int any = 0; EACH(k, CLASSES) any |= first[a][k]; levels += any > 0; }
    EACH(b, ACROSS) { int any = 0; EACH(k, CLASSES) any |= second[b][k]; levels += any > 0; }
    double bound = 0;
    EACH(a, DOWN) EACH(b, ACROSS) {
        double share[CLASSES], shares = 0, rows = 0;
        EACH(k, CLASSES) {
            share[k] = total[k];
            if (interaction) share[k] = 1.0 / max(total[k], 1) * first[a][k] * second[b][k];
            shares += share[k];
            rows += n[a][b][k];
        }
        cells += rows > 0;
        EACH(k, CLASSES) {
            double observed = n[a][b][k] * shares, fitted = rows * share[k];
            bound += n[a][b][k] * (observed - fitted) * (observed + 5 * fitted)
                     / (fitted * (2 * observed + fitted) + 1e-300);
        }
    }
    int df = !interaction ? cells - 1 : cells < 4 ? 0 : max(cells - levels + 1, 1);
    if (bound < least[df * (classes - 1)]) return;

    Index at = atomicAdd(found, 1);
    pairs[2 * at] = i;
    pairs[2 * at + 1] = j;
    EACH(a, DOWN) EACH(b, ACROSS) EACH(k, CLASSES)
        tables[((at * DOWN + a) * ACROSS + b) * CLASSES + k] = n[a][b][k];
}
"""


def promising_pairs(
    starts: Array, left: Any, right: Any, edges: np.ndarray, interaction: bool, least: Array
) -> tuple[Array, Array, Array]:
    shape = {"DOWN": left.levels, "ACROSS": right.levels, "CLASSES": len(edges) - 1}
    planes = {"LEFT_PLANES": len(left.cells), "RIGHT_PLANES": len(right.cells)}
    kernel = compiled(_SOURCE, "search_pairs", **shape, **planes)
    room, found = len(left) * len(right), cupy.zeros(1, np.int32)
    pairs, tables = cupy.empty((room, 2), np.int32), cupy.empty((room, *shape.values()), np.int32)
    products = _products(left.cells, right.cells, edges)
    totals = map(cupy.ascontiguousarray, (left.totals, right.totals))
    given = (
        products,
        products.shape[2],
        *totals,
        starts,
        len(left),
        len(right),
        int(interaction),
        least,
    )
    launch(kernel, len(left) * -(-len(right) // 32) * 32, *given, found, pairs, tables)
    count = int(found[0])
    return pairs[:count, 0], pairs[:count, 1], tables[:count].copy()


# The product moves the bits of each half of a byte to the low bits of four bytes.
_spread = cupy.ElementwiseKernel(
    "uint64 word, uint8 shift",
    "uint32 flags",
    "flags = (word >> shift & 15) * 0x204081 & 0x01010101;",
    "spread",
)


def _onehot(planes: Array) -> Array:
    """(planes, words, columns) bits as int8 (planes x columns, rows), with rows of padding."""
    count, words, width = planes.shape
    flags = cupy.zeros((padded(count * width), words, 16), np.uint32)
    shifts = cupy.asarray(np.arange(0, 64, 4, dtype=np.uint8))
    _spread(planes.mT[..., None], shifts, flags[: count * width].reshape(count, width, words, 16))
    return flags.reshape(len(flags), -1).view(np.int8)


def _products(left: Array, right: Array, edges: np.ndarray) -> Array:
    """Counts (classes, left planes x columns, right planes x columns and padding)."""
    height, width = (len(side) * side.shape[2] for side in (left, right))
    products = cupy.zeros((len(edges) - 1, height, padded(width)), np.int32)
    step = device_of(left).work_bytes() // (4 * 64 * (height + width)) + 1
    for out, first, last in zip(products, edges[:-1], edges[1:], strict=True):
        for start in range(first, last, step):
            words = slice(start, min(start + step, last))
            int8_product(
                _onehot(left[:, words])[:height], _onehot(right[:, words]), out, start > first
            )
    return products
