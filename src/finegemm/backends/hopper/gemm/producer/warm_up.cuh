// Pulls the start of the weights into L2. It needs no tensor map and no barrier, so the memory is busy
// well before the first box is asked for. L2 is coherent, which makes this safe even while the previous
// kernel still writes the weights.
#pragma once
#include "gemm/pipeline.cuh"

DEVICE void warm_up(const GemmParams& p) {
  const WarmUp& w = p.warm_up;
  const int first_row = (blockIdx.z * sharers() + sharer_index()) * w.rows_per_block;
  const int first_k = divide(split_index() * p.k_blocks, p.splits);
  ROLLED for (int i = threadIdx.x; i < w.rows_per_block * w.lines.value; i += 32 * MULTIPLYING_WARPS) {
    const int row = first_row + divide(i, w.lines), k = first_k + remainder(i, w.lines);
    if (row < w.rows && k < p.k_blocks) pull_into_l2(w.data + row * w.row_stride + i64(k) * 128);
  }
}
