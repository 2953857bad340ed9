// Prefetches the start of the weights into L2. That needs no tensor map and no barrier, so the memory is busy well
// before the first TMA load. L2 is coherent, so it is safe even while, under PDL, the previous kernel writes them.
#pragma once
#include "common/groups.cuh"
#include "gemm/pipeline.cuh"

DEVICE void warm_up(const Params& p) {
  constexpr int STEP_BYTES = A_BOXES * A_LINE;
  const WarmUp& w = p.warm_up;
  const int first_row = (blockIdx.z * multicast_ctas() + multicast_index()) * w.rows_per_cta;
  const int first_k = divide(split_index() * p.k_steps, p.splits);
#ifdef HAS_PROLOGUE
  // In a model the norm's weight has long left L2, and behind the weights it would keep the prologue waiting.
  if (p.tokens.norm_weight) ROLLED for (int column = 64 * threadIdx.x; column < p.tokens.columns; column += 64 * 32 * CONSUMER_WARPS)
    pull_into_l2(p.tokens.norm_weight + 2 * column);
#endif
#ifdef WIDENS_WEIGHTS
  const int part = threadIdx.x % 2 && p.widening.zero_points.at.data;  // they are as urgent as the weights
  ROLLED for (int i = threadIdx.x / 2; i < w.rows_per_cta; i += 16 * CONSUMER_WARPS)
    pull_into_l2(WeightRow::at(p, {}, first_row + i).first(part) + bytes_before(p, first_k * BLOCK_K, part));
#endif
  ROLLED for (int i = threadIdx.x; i < w.rows_per_cta * w.lines.value; i += 32 * CONSUMER_WARPS) {
    const int row = first_row + divide(i, w.lines), line = u32(first_k) * STEP_BYTES / 128 + remainder(i, w.lines);
    if (row < w.rows && line < w.row_lines) pull_into_l2(w.data + row * w.row_stride + i64(line) * 128);
  }
}

// Likewise for a lone token's products, whose experts are known before the previous kernel ends.
template <class P> DEVICE void warm_up_experts(const P& p) {
  const WarmUp& w = p.warm_up;
  const int first_row = (blockIdx.z * multicast_ctas() + multicast_index()) * w.rows_per_cta;
  if (first_row >= w.rows) return;
  const int experts = expert_of(p.groups, lane_index()), lines = min(w.rows_per_cta, w.rows - first_row) * w.lines.value;
  ROLLED for (u32 slots = __ballot_sync(~0u, experts >= 0); slots; slots &= slots - 1) {
    const int expert = __shfl_sync(~0u, experts, __ffs(slots) - 1);
    ROLLED for (int i = threadIdx.x; i < lines; i += 32 * CONSUMER_WARPS) {
      const int row = first_row + divide(i, w.lines), line = remainder(i, w.lines);
      const Scales& scales = SWAPPED ? p.a_scales : p.b_scales;
      pull_into_l2(element(p.weights, expert, row, 0) + line * 128);
      if constexpr (GATED) pull_into_l2(element(p.up_weights, expert, row, 0) + line * 128);
      if (line == 0 && scales.at.data) pull_into_l2(element(scales.at, expert, row >> scales.row_shift, 0));
    }
  }
}
