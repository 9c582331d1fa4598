"""The sums of `products.py`, in one read. A team of threads shares a stretch of one fit's rows."""

from typing import Any

import cupy

from ..devices import Array, device_of
from ..products import FULL_LEVERAGE, HIGH_LEVERAGE, cluster_weights, has_kernel
from .launch import compiled, launch, steps

TEAM = 4
BUSY_TEAMS = 1 << 17  # enough to fill a card
LEAST_STRETCH = 128
CROSS, RESIDUAL, SANDWICH, CLUSTER = range(4)

SUMS = f"""
#define WIDTH (SIZE + RESPONSES)
extern "C" __global__ void sums(
    const double* __restrict__ x, const double* __restrict__ y, const double* __restrict__ weights,
    const double* __restrict__ x_origin, const double* __restrict__ y_origin,
    const double* __restrict__ coef, const double* __restrict__ factor,
    const double* __restrict__ stand_in, const long long* __restrict__ clusters, double* out,
    long long teams, long long stretches, long long stretch, long long rows, long long option,
    long long x_fit, long long x_row, long long x_column, long long y_fit, long long y_row,
    long long y_column, long long weights_fit, long long weights_row
) {{
    const long long team = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / TEAM;
    const int lane = threadIdx.x % TEAM;
    // Spare threads repeat the last team's place, since all must take part in the shuffles.
    const long long fit = min(team, teams - 1) / stretches, start = team % stretches * stretch;
    const long long stop = team < teams ? min(rows, start + stretch) : 0;
    double sum[WIDTH][WIDTH] = {{}};
    for (long long row = start + lane; row < stop; row += TEAM) {{
        const double weight = WEIGHTED ? weights[fit * weights_fit + row * weights_row] : 1;
        if (!(weight > 0)) continue;
        double v[WIDTH] = {{WEIGHTED ? sqrt(weight) : 1}};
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
        for (int cell = 0; cell < (MODE != {CROSS}) * RESPONSES * SIZE; ++cell)
            v[SIZE + cell / SIZE] -= coef[fit * RESPONSES * SIZE + cell] * v[cell % SIZE];

        if (MODE == {CLUSTER}) {{
            const long long cluster = clusters[fit * rows + row];
            #pragma unroll
            for (int cell = 0; cell < RESPONSES * SIZE; ++cell) {{
                const long long line = (fit * option + cluster) * RESPONSES + cell / SIZE;
                atomicAdd(out + line * SIZE + cell % SIZE, v[SIZE + cell / SIZE] * v[cell % SIZE]);
            }}
            continue;
        }}
        double scale = 1;
        if (MODE == {SANDWICH}) {{  // there is one response, whose place then counts high leverages
            double leverage = 0;
            #pragma unroll
            for (int j = SIZE - 1; j >= 0; --j) {{
                v[j] *= factor[(fit * SIZE + j) * SIZE + j];
                #pragma unroll
                for (int i = 0; i < j; ++i) v[j] += v[i] * factor[(fit * SIZE + i) * SIZE + j];
                leverage += v[j] * v[j];
            }}
            const double rest = option ? 1 - leverage : 1;
            scale = v[SIZE] * v[SIZE] / (option == 2 ? rest * rest : rest);
            if (option && leverage > {FULL_LEVERAGE!r}) scale = stand_in[fit];
            sum[SIZE][SIZE] += leverage > {HIGH_LEVERAGE!r};
        }}
        #pragma unroll
        for (int i = 0; i < (MODE == {SANDWICH} ? SIZE : WIDTH); ++i) {{
            #pragma unroll
            for (int j = i; j < (MODE == {SANDWICH} ? SIZE : WIDTH); ++j)
                sum[i][j] += scale * v[i] * v[j];
        }}
    }}
    if (MODE == {CLUSTER}) return;
    #pragma unroll
    for (int i = 0; i < WIDTH; ++i) {{
        #pragma unroll
        for (int j = i; j < WIDTH; ++j) {{
            #pragma unroll
            for (int gap = TEAM / 2; gap; gap /= 2)
                sum[i][j] += __shfl_xor_sync(~0u, sum[i][j], gap);
        }}
    }}
    // Each lane picks its own entry first, so that the team stores neighbouring entries at once.
    #pragma unroll
    for (int first = 0; first < WIDTH * WIDTH; first += TEAM) {{
        double mine = 0;
        #pragma unroll
        for (int cell = first; cell < first + TEAM && cell < WIDTH * WIDTH; ++cell) {{
            const int i = cell / WIDTH, j = cell % WIDTH;
            if (cell - first == lane) mine = i < j ? sum[i][j] : sum[j][i];
        }}
        if (team < teams && first + lane < WIDTH * WIDTH)
            out[team * WIDTH * WIDTH + first + lane] = mine;
    }}
}}
"""


def _takes(x: Array, y: Array) -> bool:
    return has_kernel(device_of(x), x.shape[2] + 1, y.shape[2])


def _sums(
    mode: int,
    x: Array,
    y: Array,
    weights: Array | None,
    *small: Array | None,
    option: int = 0,
    out: Array | None = None,
) -> Array:
    """`small` is the origins, coef, factor, stand_in and clusters, as far as `mode` needs them."""
    (height, rows, columns), width = x.shape, 1 + x.shape[2] + y.shape[2]
    stretch = max(LEAST_STRETCH, -(-height * rows // BUSY_TEAMS))
    stretches = -(-rows // stretch)
    teams = height * stretches
    target = cupy.empty((height, stretches, width, width)) if out is None else out
    shape = {"SIZE": 1 + columns, "RESPONSES": y.shape[2], "WEIGHTED": int(weights is not None)}
    kernel = compiled(SUMS, "sums", MODE=mode, TEAM=TEAM, **shape)
    weights = y[:, :, 0] if weights is None else weights  # what is not used only fills its place
    padded = (*small, *[None] * (6 - len(small)))
    inputs = (y if one is None else cupy.ascontiguousarray(one) for one in padded)
    sizes = (teams, stretches, stretch, rows, option, *steps(x), *steps(y), *steps(weights))
    launch(kernel, teams * TEAM, x, y, weights, *inputs, target, *sizes)
    if out is not None:
        return out
    return target[:, 0] if stretches == 1 else target.sum(axis=1)


def _parts(sums: Array, size: int) -> tuple[Array, Array, Array]:
    return sums[:, :size, :size], sums[:, size:, :size], sums.diagonal(0, 1, 2)[:, size:]


def cross_products(
    x: Array, y: Array, weights: Array | None, x_origin: Array, y_origin: Array
) -> Any:
    if not _takes(x, y):
        return NotImplemented
    return _parts(_sums(CROSS, x, y, weights, x_origin, y_origin), x.shape[2] + 1)


def residual_products(
    x: Array, y: Array, weights: Array | None, x_origin: Array, y_origin: Array, coef: Array
) -> Any:
    if not _takes(x, y):
        return NotImplemented
    return _parts(_sums(RESIDUAL, x, y, weights, x_origin, y_origin, coef), x.shape[2] + 1)[1:]


def sandwich_products(
    x: Array,
    y: Array,
    weights: Array | None,
    x_origin: Array,
    y_origin: Array,
    coef: Array,
    factor: Array,
    power: int,
    stand_in: Array,
    outer: Array | None,
) -> Any:
    if not _takes(x, y):
        return NotImplemented
    found = []
    for one in (slice(at, at + 1) for at in range(y.shape[2])):  # there are at most 11
        small = (x_origin, y_origin[:, one], coef[:, one], factor, stand_in[:, one])
        found.append(_sums(SANDWICH, x, y[:, :, one], weights, *small, option=power))
    meats, high = cupy.stack(found, axis=1)[:, :, :-1, :-1], found[0][:, -1, -1]
    if outer is None:
        return meats, high
    return (outer[:, None] @ meats * outer[:, None]).sum(axis=3), high


def cluster_products(
    x: Array,
    y: Array,
    weights: Array | None,
    x_origin: Array,
    y_origin: Array,
    coef: Array,
    clusters: Array,
    count: int,
) -> Any:
    if not _takes(x, y):
        return NotImplemented
    table = cupy.zeros((len(x), count, y.shape[2], x.shape[2] + 1))
    small = (x_origin, y_origin, coef, None, None, clusters)
    _sums(CLUSTER, x, y, weights, *small, option=count, out=table)
    return table, cluster_weights(weights, clusters, count)
