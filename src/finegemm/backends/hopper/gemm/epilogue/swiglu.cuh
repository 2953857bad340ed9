// The epilogue of a Mixture-of-Experts layer's first product: silu(gate) * up, quantised again in FP8.
//
// The tile's left half is the gate and its right half the up values, so a thread has both for each of its
// results, and four lanes have a row's whole block of 128.
#pragma once
#include "gemm/epilogue/tma_writer.cuh"

// g / (1 + exp(-g)), to a few units in the last place.
DEVICE float silu(float gate) {
  float power, share;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(gate * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(share) : "f"(1 + power));
  return gate * share;
}

struct Swiglu : BoxWriter {
  static constexpr int STEPS = 0, RESULTS = 64;
  const GatedParams& gated;

  DEVICE Swiglu(const GatedParams& p, const Ring& ring, int warp) : BoxWriter(p, ring, warp), gated(p) {}

  DEVICE void expect(const Tile&) const {}

  DEVICE void start_storing(Accumulator& total, const Tile& tile) {
    const Share share(tile, warp);
    aim(tile, share);
    if (rows_left <= 0) return;
    float *const gate = total, *const up = total + RESULTS;
    if (share.is_folded()) {
      unfold(total);
      if (share.column) return;
    }
    if (gated.has_limit) {
      UNROLL for (int i = 0; i < RESULTS; ++i)
        gate[i] = smaller(gate[i], gated.limit), up[i] = larger(smaller(up[i], gated.limit), -gated.limit);
    }
    float results[RESULTS];
    UNROLL for (int i = 0; i < RESULTS; ++i) results[i] = silu(gate[i]) * up[i];
    if (SCALED) divide_by_scales(results);
    UNROLL for (int column = 0; column < 128; column += BOX_COLUMNS) store(results + column / 2, column);
  }

  // The second warpgroup has the up values. Each of its warps hands them to its twin, through both their buffers.
  DEVICE void unfold(Accumulator& total) const {
    static_assert(!SCALED || 2 * BUFFERS * BOX_BYTES >= 32 * RESULTS * 4);
    const u32 distance = 4 * p.shared.warp_buffer_bytes, first = buffers - warp / 4 * distance + lane * 16;
    const auto place = [&](int i) { return first + i / 32 * distance + i % 32 * 128; };
    wait_for_buffers<0>();
    pair_sync(1 + warp % 4);  // both warps: the copy engine has read their buffers
    if (warp >= 4) UNROLL for (int i = 0; i < RESULTS; i += 4) store_shared4(place(i), total + i);
    pair_sync(1 + warp % 4);  // both warps: the values are written
    UNROLL for (int i = 0; i < RESULTS; i += 4) {
      const float4 v = load_shared4(place(i));
      total[RESULTS + i] = v.x, total[RESULTS + i + 1] = v.y, total[RESULTS + i + 2] = v.z, total[RESULTS + i + 3] = v.w;
    }
    pair_sync(1 + warp % 4);  // both warps: the values are read
  }

  DEVICE void divide_by_scales(float (&results)[RESULTS]) const {
    float largest[2] = {}, factors[2];
    UNROLL for (int i = 0; i < RESULTS; ++i) largest[i / 2 % 2] = larger(largest[i / 2 % 2], fabsf(results[i]));
    UNROLL for (int half = 0; half < 2; ++half) {
      const float scale = scale_for(largest_in_lanes<1, 4>(largest[half]), gated.power_of_two);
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
