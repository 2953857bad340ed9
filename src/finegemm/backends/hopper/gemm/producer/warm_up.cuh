// Prefetches the start of the weights into L2. That needs no tensor map and no barrier, so the memory is busy well
// before the first TMA load. L2 is coherent, so it is safe even while, under PDL, the previous kernel writes them.
#pragma once
#include "gemm/pipeline.cuh"

DEVICE void warm_up(const GemmParams& p) {
  const WarmUp& w = p.warm_up;
  const int first_row = (blockIdx.z * multicast_ctas() + multicast_index()) * w.rows_per_cta;
  const int first_k = divide(split_index() * p.k_steps, p.splits);
  ROLLED for (int i = threadIdx.x; i < w.rows_per_cta * w.lines.value; i += 32 * CONSUMER_WARPS) {
    const int row = first_row + divide(i, w.lines), k = first_k + remainder(i, w.lines);
    if (row < w.rows && k < p.k_steps) pull_into_l2(w.data + row * w.row_stride + i64(k) * 128);
  }
}
