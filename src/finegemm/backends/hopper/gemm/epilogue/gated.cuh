// The epilogue of the MoE layer's first product: the activation, which an FP8 product quantises again.
//
// The tile's left half has the gate values and its right half the up values. So a thread has both for each of its
// results, and four lanes have a row's whole scale block of 128.
#pragma once
#include "gemm/epilogue/activation.cuh"
#include "gemm/epilogue/tma_writer.cuh"

struct Gated : TmaWriter {
  static constexpr int SLICES = 0, RESULTS = 64;
  const GatedParams& gated;

  DEVICE Gated(const GatedParams& p, const Ring& ring, int warp) : TmaWriter(p, ring, warp), gated(p) {}

  DEVICE void expect(const Tile&) const {}

  DEVICE void start_storing(Accumulator& total, const Tile& tile) {
    const WarpTile warp_tile(tile, warp);
    aim(tile, warp_tile);
    if (rows_left <= 0) return;
    float *const gate = total, *const up = total + RESULTS;
    if (warp_tile.is_folded()) {
      unfold(total);
      if (warp_tile.column) return;
    }
    if (gated.has_limit) UNROLL for (int i = 0; i < RESULTS; ++i) clamp_to_limit(gated.activation, gate[i], up[i]);
    float results[RESULTS];
    UNROLL for (int i = 0; i < RESULTS; ++i) results[i] = activate(gated.activation, gate[i], up[i]);
    if (SCALED) divide_by_scales(results);
    UNROLL for (int column = 0; column < 128; column += BOX_COLUMNS) store(results + column / 2, column);
  }

  // In a folded tile, warp w + 4 has the up values of warp w's gates. It passes them through both warps' buffers.
  DEVICE void unfold(Accumulator& total) const {
    static_assert(!SCALED || 2 * BUFFERS * BOX_BYTES >= 32 * RESULTS * 4);
    const u32 distance = 4 * p.shared.warp_buffer_bytes, first = buffers - warp / 4 * distance + lane * 16;
    const auto place = [&](int i) { return first + i / 32 * distance + i % 32 * 128; };
    wait_for_buffers<0>();
    warps_sync<2>(1 + warp % 4);  // both warps: TMA has read their buffers
    if (warp >= 4) UNROLL for (int i = 0; i < RESULTS; i += 4) store_shared4(place(i), Four::of(total + i).values);
    warps_sync<2>(1 + warp % 4);  // both warps: the values are written
    UNROLL for (int i = 0; i < RESULTS; i += 4) {
      const Four v = Four::of(load_shared4(place(i)));
      UNROLL for (int j = 0; j < 4; ++j) total[RESULTS + i + j] = v[j];
    }
    warps_sync<2>(1 + warp % 4);  // both warps: the values are read
  }

  DEVICE void divide_by_scales(float (&results)[RESULTS]) const {
    float largest[2] = {}, factors[2];
    UNROLL for (int i = 0; i < RESULTS; ++i) largest[i / 2 % 2] = larger(largest[i / 2 % 2], fabsf(results[i]));
    UNROLL for (int half = 0; half < 2; ++half) {
      const float scale = scale_for(largest_in_lanes<1, 4>(largest[half]), gated.power_of_two, SMALLEST_AMAX);
      const int row = 8 * half + lane / 4;
      if (lane % 4 == 0 && row < rows_left)
        *reinterpret_cast<float*>(element(gated.out_scales, 0, corner.y + row, corner.x / 128)) = scale;
      factors[half] = reciprocal(scale);
    }
    UNROLL for (int i = 0; i < RESULTS; ++i) results[i] *= factors[i / 2 % 2];
  }

  // The IEEE reciprocal is a call, and a call makes the compiler serialise the wgmmas.
  DEVICE static float reciprocal(float value) {
    float guess;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(value));
    return fmaf(guess, fmaf(-value, guess, 1), guess);
  }

  DEVICE void continue_storing(const Accumulator&, int) const {}
  DEVICE void close(const Accumulator&) const { wait_for_buffers<0>(); }  // shared memory must outlive the stores
};
