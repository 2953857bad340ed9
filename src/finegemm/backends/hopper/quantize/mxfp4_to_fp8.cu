// Rewrites an MXFP4 matrix as FP8 with a scale for each row. A warp takes a row at a time, whose window ends at its
// largest scale. A CTA that meets a group outside its window says so in `ends`; the result is then of no use.
#include "common/mxfp4.cuh"
#include "variant.cuh"

// Whether all of the lane's groups were exact.
DEVICE bool rewrite_row(const Mxfp4ToFp8Params& p, int row) {
  constexpr int AT_ONCE = 8;  // loads in flight, of half a group each
  const u8* const scales = reinterpret_cast<const u8*>(element(p.scales, 0, row, 0));
  const uint2* const from = reinterpret_cast<const uint2*>(element(p.data, 0, row, 0));
  uint4* const to = reinterpret_cast<uint4*>(element(p.out, 0, row, 0));
  const int lane = lane_index(), halves = 2 * p.groups;
  ROLLED for (int i = 16 * lane; i < halves; i += 16 * 32) pull_into_l2(reinterpret_cast<const char*>(from + i));
  int largest = LAST_OFFSET;
#pragma unroll AT_ONCE
  for (int i = lane; i < p.groups; i += 32) largest = max(largest, scales[i]);
  const int first = min(__reduce_max_sync(~0u, largest), 254) - LAST_OFFSET;  // NaN stays outside
  if (lane == 0) reinterpret_cast<float*>(p.units)[row] = unit_of(first);

  bool is_exact = true;
  ROLLED for (int start = lane; start < halves; start += 32 * AT_ONCE) {
    uint2 codes[AT_ONCE];
    int offsets[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      const int half = min(start + 32 * i, halves - 1);
      codes[i] = __ldcs(from + half), offsets[i] = scales[half / 2] - first;
    }
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      const auto [low, high] = codes[i];
      const Tables tables(is_in_window(offsets[i]) ? offsets[i] : 0);
      is_exact &= is_in_window(offsets[i]) || !matters(low | high, offsets[i]);
      if (start + 32 * i < halves) to[start + 32 * i] = {tables(low), tables(low >> 16), tables(high), tables(high >> 16)};
    }
  }
  return is_exact;
}

extern "C" __global__ __launch_bounds__(THREADS) void KERNEL_NAME(const __grid_constant__ Mxfp4ToFp8Params p) {
  pdl_wait();
  if (p.triggers_pdl) pdl_trigger();
  bool is_exact = true;
  ROLLED for (int row = warp_index() * gridDim.x + blockIdx.x; row < p.rows; row += gridDim.x * (THREADS / 32))
    is_exact &= rewrite_row(p, row);
  is_exact = __syncthreads_and(is_exact);  // all threads: every row is judged
  if (threadIdx.x == 0) reinterpret_cast<int*>(p.ends)[blockIdx.x] = is_exact ? 0 : p.end;
}
