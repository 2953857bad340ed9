// Adds up FP32 slabs in a fixed order. Their rows are padded to quads of four values, and four lanes sum each quad.
#include "common/numbers.cuh"
#include "variant.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void KERNEL_NAME(const __grid_constant__ Params p) {
  const int quad = blockIdx.x * (THREADS / 4) + threadIdx.x / 32 * 8 + threadIdx.x % 8, turn = lane_index() / 8;
  const int row = divide(quad, p.quads_per_row), column = 4 * remainder(quad, p.quads_per_row);
  pdl_wait();
  if (p.triggers_pdl) pdl_trigger();

  constexpr int AT_ONCE = 12;  // loads in flight
  float sums[4] = {};
  ROLLED for (int first = turn; first < p.count && row < p.rows; first += 4 * AT_ONCE) {
    float4 terms[AT_ONCE] = {};
    UNROLL for (int i = 0; i < AT_ONCE; ++i)
      if (first + 4 * i < p.count) terms[i] = *reinterpret_cast<const float4*>(element(p.slabs, first + 4 * i, row, column));
    UNROLL for (const float4& term : terms) sums[0] += term.x, sums[1] += term.y, sums[2] += term.z, sums[3] += term.w;
  }

  float own = 0;
  UNROLL for (int i = 0; i < 4; ++i) {
    const float sum = sum_in_lanes<8, 32>(sums[i]);
    if (i == turn) own = sum;
  }
  char* const to = element(p.out, 0, row, column + turn);
  const bool exists = row < p.rows && column + turn < p.columns;
  store_number(to, own + load_number(to, p.out_type, exists && p.accumulate), p.out_type, exists);
}
