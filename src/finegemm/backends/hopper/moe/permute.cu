// Copies each token, and any scales, to the rows of its slots. A thread has one vector of it, and perhaps a scale.
#include "variant.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void KERNEL_NAME(const __grid_constant__ PermuteParams p) {
  const int token = divide(blockIdx.x, p.ctas_per_token), own = remainder(blockIdx.x, p.ctas_per_token) * THREADS + threadIdx.x;
  pdl_wait();
  if (p.triggers_pdl) pdl_trigger();
  if (own >= p.vectors) return;

  const bool has_scale = own < p.scale_blocks;
  const uint4 vector = reinterpret_cast<const uint4*>(element(p.x, 0, token, 0))[own];
  const float scale = has_scale ? *reinterpret_cast<const float*>(element(p.x_scales, 0, token >> p.row_shift, own)) : 0;
  constexpr int AT_ONCE = 8;  // loads in flight
  ROLLED for (int first = 0; first < p.top_k; first += AT_ONCE) {
    int rows[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; ++i)
      rows[i] = first + i < p.top_k ? reinterpret_cast<const int*>(p.row_of_slot)[token * p.top_k + first + i] : -1;
    UNROLL for (const int row : rows) {
      if (row >= 0) reinterpret_cast<uint4*>(element(p.out, 0, row, 0))[own] = vector;
      if (row >= 0 && has_scale) *reinterpret_cast<float*>(element(p.out_scales, 0, row, own)) = scale;
    }
  }
}
