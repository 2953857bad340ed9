// Widens ELEMENTs to 16 bits, as Quantized.dequantize does. A thread has a run of 8 values in each of ROWS rows, and no
// scale covers part of a run. The rows of both matrices are aligned, and the result's are padded to whole vectors.
#include "common/elements.cuh"
#include "variant.cuh"

constexpr int BITS = ELEMENT < INT8 ? 4 : 8;

DEVICE u32 load_bits(const char* at, int size) {
  return size == 1 ? *reinterpret_cast<const u8*>(at) : size == 2 ? *reinterpret_cast<const u16*>(at) : *reinterpret_cast<const u32*>(at);
}

// The `count` bytes at the end of a row, or all of a run's.
DEVICE uint2 load_codes(const char* at, int count) {
  if (count >= BITS) return BITS == 4 ? uint2{load_bits(at, 4)} : *reinterpret_cast<const uint2*>(at);
  u64 bytes = 0;
  ROLLED for (int i = 0; i < count; ++i) bytes |= u64(load_bits(at + i, 1)) << 8 * i;
  return {u32(bytes), u32(bytes >> 32)};
}

extern "C" __global__ __launch_bounds__(THREADS) void KERNEL_NAME(const __grid_constant__ DequantizeParams p) {
  const int batch = divide(blockIdx.x, p.ctas_per_batch), in_batch = remainder(blockIdx.x, p.ctas_per_batch);
  const int top = divide(in_batch, p.ctas_per_row) * ROWS, run = remainder(in_batch, p.ctas_per_row) * THREADS + threadIdx.x;
  const int bytes_left = p.row_bytes - run * BITS, group = divide(run, p.runs_per_scale);
  pdl_wait();
  if (p.triggers_pdl) pdl_trigger();
  if (bytes_left <= 0) return;

  uint2 codes[ROWS];
  u32 scales[ROWS], zero_points[ROWS];
  UNROLL for (int i = 0; i < ROWS; ++i) {
    const int row = min(top + i, p.rows - 1);
    codes[i] = load_codes(element(p.data, batch, row, 0) + run * BITS, bytes_left);
    scales[i] = load_bits(element(p.scales, batch, row >> p.row_shift, group), size_of(p.scale_type));
    zero_points[i] = ELEMENT != UINT4 ? 0 : p.zero_points.data ? load_bits(element(p.zero_points, batch, row, group), 1) : 8;
  }
  const float global_scale = p.global_scale.data ? *reinterpret_cast<const float*>(element(p.global_scale, batch, 0, 0)) : 1;
  UNROLL for (int i = 0; i < ROWS; ++i) {
    const float scale = scale_value(scales[i], p.scale_type), zero_point = zero_points[i];
    const auto scaled = [&](float value) {
      return ELEMENT == E2M1 ? value * scale * global_scale : (ELEMENT == UINT4 ? value - zero_point : value) * scale;
    };
    u32 pairs[4];
    UNROLL for (int j = 0; j < 4; ++j) {
      const float2 pair = element_pair<ELEMENT>((j * BITS < 16 ? codes[i].x : codes[i].y) >> 2 * j * BITS % 32);
      pairs[j] = pack_pair(scaled(pair.x), scaled(pair.y), OUT_TYPE);
    }
    if (top + i < p.rows) *reinterpret_cast<uint4*>(element(p.out, batch, top + i, 8 * run)) = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
}
