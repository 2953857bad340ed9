// Quantises to FP8 with a scale for each row. A CTA reads its row twice, the second time from the cache.
#include "quantize/tile.cuh"

// Calls visit(run, its first column) for each of this thread's runs in the row.
template <class Visit> DEVICE void for_each_run(const QuantizeParams& p, int batch, int row, Visit visit) {
  constexpr int AT_ONCE = 4;  // loads in flight
  const int columns = p.result.columns;
  ROLLED for (int first = 8 * threadIdx.x; first < columns; first += 8 * THREADS * AT_ONCE) {
    Run runs[AT_ONCE];
    UNROLL for (int i = 0, column = first; i < AT_ONCE; ++i, column += 8 * THREADS)
      runs[i] = load_run(p, element(p.x, batch, row, column), columns - column);
    UNROLL for (int i = 0, column = first; i < AT_ONCE; ++i, column += 8 * THREADS)
      if (column < columns) visit(runs[i], column);
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void KERNEL_NAME(const __grid_constant__ QuantizeParams p) {
  __shared__ float warp_largest[THREADS / 32];
  const int batch = divide(blockIdx.x, p.tiles_per_batch), row = remainder(blockIdx.x, p.tiles_per_batch);
  p.runs_beside ? pdl_skip_wait() : pdl_wait();
  if (p.triggers_pdl) pdl_trigger();

  float largest = 0;
  for_each_run(p, batch, row, [&](const Run& run, int) {
    UNROLL for (int j = 0; j < 8; ++j) largest = larger(largest, fabsf(run[j]));
  });
  largest = largest_in_lanes<1, 32>(largest);
  if (lane_index() == 0) warp_largest[threadIdx.x / 32] = largest;
  __syncthreads();  // all threads: every warp's maximum is written
  largest = largest_in_lanes<1, THREADS / 32>(warp_largest[threadIdx.x % (THREADS / 32)]);
  const float scale = rounded_scale(__fdiv_rn(larger(largest, p.smallest_amax), 448), p.power_of_two);
  if (threadIdx.x == 0) *reinterpret_cast<float*>(element(p.result.scales, batch, row, 0)) = scale;

  for_each_run(p, batch, row, [&](const Run& run, int column) {
    float v[8];
    UNROLL for (int j = 0; j < 8; ++j) v[j] = __fdiv_rn(run[j], scale);
    const uint2 bytes{pack_e4m3(v[0], v[1], v[2], v[3]), pack_e4m3(v[4], v[5], v[6], v[7])};
    store_bytes(p.result, element(p.result.data, batch, row, column), p.result.data.column_stride, bytes, p.result.columns - column);
  });
  if (p.runs_beside && blockIdx.x == 0) pdl_wait();  // the next kernel waits only for this one
}
