// Sums each token's weighted expert results in FP32, in the order of its slots. A thread has 8 columns.
// The variant gives RESULT_TYPE. The results' rows are padded to whole vectors.
#include "common/groups.cuh"
#include "variant.cuh"

// Or -1, if the slot has no expert.
DEVICE int row_of(const CombineParams& p, int token, int slot) {
  if (!p.row_of_slot) return expert_of(p.slots, slot) < 0 ? -1 : slot;
  return slot < p.top_k ? reinterpret_cast<const int*>(p.row_of_slot)[token * p.top_k + slot] : -1;
}

extern "C" __global__ __launch_bounds__(THREADS) void KERNEL_NAME(const __grid_constant__ CombineParams p) {
  const int token = divide(blockIdx.x, p.ctas_per_token);
  const int column = 8 * (remainder(blockIdx.x, p.ctas_per_token) * THREADS + threadIdx.x);
  if (column >= p.columns) return;

  constexpr int AT_ONCE = 8;  // loads in flight
  float sums[2][4] = {};
  ROLLED for (int first = 0; first < p.top_k; first += AT_ONCE) {
    int rows[AT_ONCE];
    float weights[AT_ONCE];
    uint4 results[AT_ONCE] = {};
    // The routing was written before the product that precedes this kernel passed its own wait.
    UNROLL for (int i = 0; i < AT_ONCE; ++i) rows[i] = row_of(p, token, first + i);
    UNROLL for (int i = 0; i < AT_ONCE; ++i)
      weights[i] = load_number(element(p.weights, 0, token, first + i), p.weight_type, first + i < p.top_k);
    pdl_wait();
    if (p.triggers_pdl) pdl_trigger();
    // Streaming loads are evicted first, which leaves in L2 the results that are still to be read.
    UNROLL for (int i = 0; i < AT_ONCE; ++i)
      if (rows[i] >= 0) results[i] = __ldcs(reinterpret_cast<const uint4*>(element(p.results, 0, rows[i], column)));
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      const u32 words[] = {results[i].x, results[i].y, results[i].z, results[i].w};
      UNROLL for (int j = 0; j < 8; ++j)
        sums[j / 4][j % 4] = fmaf(rows[i] < 0 ? 0 : weights[i], widen(words[j / 2] >> j % 2 * 16, RESULT_TYPE), sums[j / 4][j % 4]);
    }
  }

  UNROLL for (int half = 0; half < 2; ++half) {
    char* const to = element(p.out, 0, token, column + 4 * half);
    const int count = p.columns - column - 4 * half;
    if (p.out_vectors) store_four(to, sums[half], p.out_type, count > 0);
    else UNROLL for (int j = 0; j < 4; ++j) store_number(to + j * p.out.column_stride, sums[half][j], p.out_type, j < count);
  }
}
