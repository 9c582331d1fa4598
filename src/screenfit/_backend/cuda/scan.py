"""A scan's sums over a dense block, which is turned into floats in registers only."""

from typing import Any

import cupy
import numpy as np

from ..devices import Array
from .device import c_type, compiled, steps
from .int8_scan import int8_sums

WARPS, CHUNK_ROWS = 8, 16  # a warp takes 16 features; weights are staged a chunk at a time
MAX_TILES = 14  # of 8 weights each, whose sums fill a thread's registers
BLOCKS_WANTED, LEAST_ROWS = 1024, 512  # few features fill the card by sharing out their rows

# Lane 4 g + t of a warp holds row t of features g and g + 8, row t of weight g, and the sums of
# those two features with weights 2 t and 2 t + 1 (PTX ISA, "Matrix fragments for mma.m16n8k4").
_SUMS = r"""
__device__ void multiply(double (&sum)[4], const double (&x)[2], double weight) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3},{%4,%5},{%6},{%0,%1,%2,%3};"
      : "+d"(sum[0]), "+d"(sum[1]), "+d"(sum[2]), "+d"(sum[3]) : "d"(x[0]), "d"(x[1]), "d"(weight));
#else
  for (int h = 0; h < 2; h++)
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1},{%2},{%3},{%0,%1};"
        : "+d"(sum[2 * h]), "+d"(sum[2 * h + 1]) : "d"(x[h]), "d"(weight));
#endif
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) run(
    const T* values, long long rows, long long width, long long row_step, long long column_step,
    double missing, const double* origins, const bool* used, const double* row_weights,
    long long share,
    const double* weights, double* cross, double* totals) {
  constexpr int STEPS = CHUNK / 4, STAGED = CHUNK * TILES * 8;
  __shared__ __align__(16) double staged[2][STAGED];
  const int lane = threadIdx.x % 32, t = lane % 4;
  const long long feature = (blockIdx.x * (long long)WARPS + threadIdx.x / 32) * 16 + lane / 4;
  const long long first = blockIdx.z * share, last = min(first + share, rows);
  const long long at[2] = {min(feature, width - 1), min(feature + 8, width - 1)};
  const double origin[2] = {origins[at[0]], origins[at[1]]};
  weights += blockIdx.y * ((rows + CHUNK - 1) / CHUNK) * STAGED;

  T coming[STEPS][2];
  bool wanted[STEPS];
  double weight[STEPS];
  auto fetch = [&](long long top, int side) {
    for (int i = 2 * threadIdx.x; i < STAGED; i += 64 * WARPS)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::
          "r"((unsigned)__cvta_generic_to_shared(&staged[side][i])),
          "l"(weights + top / CHUNK * STAGED + i) : "memory");
#pragma unroll
    for (int s = 0; s < STEPS; s++) {
      const long long row = min(top + 4 * s + t, rows - 1);
      wanted[s] = used[row] & (top + 4 * s + t < rows);
      weight[s] = row_weights[row];
      for (int h = 0; h < 2; h++) coming[s][h] = values[row * row_step + at[h] * column_step];
    }
  };

  double sums[TILES][4] = {}, squares[2] = {}, cubes[2] = {};
  int lost[2] = {}, moved[2] = {}, side = 0;
  fetch(first, 0);
  for (long long top = first; top < last; top += CHUNK, side ^= 1) {
    double x[STEPS][2];
#pragma unroll
    for (int s = 0; s < STEPS; s++)
      for (int h = 0; h < 2; h++) {
        const double value = coming[s][h];
        const bool absent = coming[s][h] != coming[s][h] || value == missing;
        x[s][h] = wanted[s] && !absent ? value - origin[h] : 0.0;
        const double square = weight[s] * x[s][h] * x[s][h];
        squares[h] += square;
        cubes[h] += square * x[s][h];
        lost[h] += wanted[s] && absent;
        moved[h] += x[s][h] != 0;
      }
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    if (top + CHUNK < last) fetch(top + CHUNK, side ^ 1);
#pragma unroll
    for (int s = 0; s < STEPS; s++)
#pragma unroll
      for (int k = 0; k < TILES; k++)
        multiply(sums[k], x[s], staged[side][(s * TILES + k) * 32 + lane]);
  }

#pragma unroll
  for (int h = 0; h < 2; h++) {
    double total[4] = {squares[h], cubes[h], (double)lost[h], (double)moved[h]};
    for (int i = 0; i < 4; i++)
      for (int apart = 1; apart < 4; apart *= 2) total[i] += __shfl_xor_sync(~0u, total[i], apart);
    if (feature + 8 * h >= width) continue;
    const long long out = blockIdx.z * width + at[h];
    if (t == 0 && blockIdx.y == 0)
      for (int i = 0; i < 4; i++) totals[4 * out + i] = total[i];
#pragma unroll
    for (int k = 0; k < TILES; k++)
      ((double2*)cross)[((out * gridDim.y + blockIdx.y) * TILES + k) * 4 + t] =
          make_double2(sums[k][2 * h], sums[k][2 * h + 1]);
  }
}
"""


def column_sums(cells: Array, missing_value: float | None, origin: Array, weighting: Any) -> Any:
    if cells.dtype == np.int8:
        return int8_sums(cells, missing_value, origin, weighting)
    if int(cells.device.compute_capability) < 80:  # no float64 matrix instruction
        return NotImplemented
    (rows, width), size = cells.shape, weighting.columns.shape[1]
    panels = -(-size // (8 * MAX_TILES))
    tiles = -(-size // (8 * panels))
    padded = cupy.zeros((-(-rows // CHUNK_ROWS) * CHUNK_ROWS, panels * tiles * 8))
    padded[:rows, :size] = weighting.columns
    by_lane = padded.reshape(-1, 4, panels, tiles, 8).transpose(2, 0, 3, 4, 1).copy(order="C")
    grid, share = _grid(-(-width // (16 * WARPS)), panels, rows)
    cross, totals = cupy.empty((grid[2], width, padded.shape[1])), cupy.empty((grid[2], width, 4))
    kernel = compiled(
        _SUMS, "run", T=c_type(cells.dtype), WARPS=WARPS, CHUNK=CHUNK_ROWS, TILES=tiles
    )
    sizes = map(np.int64, (rows, width, *steps(cells)))
    missing = np.float64(np.nan if missing_value is None else missing_value)
    vectors = map(cupy.ascontiguousarray, (origin, weighting.used, weighting.weights))
    kernel(grid, (32 * WARPS,), (cells, *sizes, missing, *vectors, share, by_lane, cross, totals))
    return _total(cross)[:, :size], *_total(totals).T


def _grid(across: int, deep: int, rows: int) -> tuple[tuple[int, int, int], np.int64]:
    """The grid, whose last axis shares out the rows, and how many rows a share has."""
    share = max(LEAST_ROWS, rows // -(-BLOCKS_WANTED // (across * deep)))
    share = -(-share // CHUNK_ROWS) * CHUNK_ROWS
    return (across, deep, -(-rows // share)), np.int64(share)


def _total(shares: Array) -> Array:
    return shares[0] if len(shares) == 1 else shares.sum(axis=0)
