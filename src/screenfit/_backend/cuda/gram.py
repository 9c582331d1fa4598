"""The cross-products of `_backend/gram.py` in one read of the rows.

A team of threads shares a stretch of one fit's rows, and each holds all the sums in its registers.
"""

from typing import Any

import cupy

from ..devices import Array, device_of
from ..gram import has_gram_kernel
from .device import compiled, launch, steps

TEAM = 4
BUSY_TEAMS = 1 << 17  # enough to fill a card
LEAST_STRETCH = 128

SUMS = """
#define WIDTH (SIZE + RESPONSES)
extern "C" __global__ void sums(
    const double* __restrict__ x, const double* __restrict__ y, const double* __restrict__ weights,
    const double* __restrict__ x_origin, const double* __restrict__ y_origin, double* out,
    long long teams, long long stretches, long long stretch, long long rows,
    long long x_fit, long long x_row, long long x_column, long long y_fit, long long y_row,
    long long y_column, long long weights_fit, long long weights_row
) {
    const long long team = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / TEAM;
    const int lane = threadIdx.x % TEAM;
    // Spare threads repeat the last team's place, since all must take part in the shuffles.
    const long long fit = min(team, teams - 1) / stretches, start = team % stretches * stretch;
    const long long stop = team < teams ? min(rows, start + stretch) : 0;
    double sum[WIDTH][WIDTH] = {};
    for (long long row = start + lane; row < stop; row += TEAM) {
        const double weight = WEIGHTED ? weights[fit * weights_fit + row * weights_row] : 1;
        if (!(weight > 0)) continue;
        double v[WIDTH] = {WEIGHTED ? sqrt(weight) : 1};
        #pragma unroll
        for (int j = 0; j < SIZE - 1; ++j)
            v[1 + j] = x[fit * x_fit + row * x_row + j * x_column] - x_origin[fit * (SIZE - 1) + j];
        #pragma unroll
        for (int j = 0; j < RESPONSES; ++j)
            v[SIZE + j] = y[fit * y_fit + row * y_row + j * y_column]
                - y_origin[fit * RESPONSES + j];
        #pragma unroll
        for (int j = 1; j < WIDTH; ++j) v[j] *= v[0];
        #pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
            #pragma unroll
            for (int j = i; j < WIDTH; ++j) sum[i][j] += v[i] * v[j];
        }
    }
    #pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
        #pragma unroll
        for (int j = i; j < WIDTH; ++j) {
            #pragma unroll
            for (int step = TEAM / 2; step; step /= 2)
                sum[i][j] += __shfl_xor_sync(~0u, sum[i][j], step);
        }
    }
    // Each lane picks its own entry first, so that the team stores neighbouring entries at once.
    #pragma unroll
    for (int first = 0; first < WIDTH * WIDTH; first += TEAM) {
        double mine = 0;
        #pragma unroll
        for (int cell = first; cell < first + TEAM && cell < WIDTH * WIDTH; ++cell) {
            const int i = cell / WIDTH, j = cell % WIDTH;
            if (cell - first == lane) mine = i < j ? sum[i][j] : sum[j][i];
        }
        if (team < teams && first + lane < WIDTH * WIDTH)
            out[team * WIDTH * WIDTH + first + lane] = mine;
    }
}
"""


def cross_products(
    x: Array, y: Array, weights: Array | None, x_origin: Array, y_origin: Array
) -> Any:
    (height, rows, responses), size = y.shape, x.shape[2] + 1
    if not has_gram_kernel(device_of(x), size, responses):
        return NotImplemented
    stretch = max(LEAST_STRETCH, -(-height * rows // BUSY_TEAMS))
    stretches = -(-rows // stretch)
    teams, out = height * stretches, cupy.empty((height, stretches, *[size + responses] * 2))
    shape = {"SIZE": size, "RESPONSES": responses, "WEIGHTED": int(weights is not None)}
    kernel = compiled(SUMS, "sums", TEAM=TEAM, **shape)
    weights = y[:, :, 0] if weights is None else weights  # what is not used only fills its place
    origins = map(cupy.ascontiguousarray, (x_origin, y_origin))
    sizes = (teams, stretches, stretch, rows, *steps(x), *steps(y), *steps(weights))
    launch(kernel, teams * TEAM, x, y, weights, *origins, out, *sizes)
    sums = out[:, 0] if stretches == 1 else out.sum(axis=1)
    return sums[:, :size, :size], sums[:, size:, :size], sums.diagonal(0, 1, 2)[:, size:]
