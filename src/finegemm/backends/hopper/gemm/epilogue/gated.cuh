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
  // If PAIRED, the same warp of the other CTA arrives. In the up CTA it keeps the values out of buffers that are still
  // in use. In the gate's it counts their bytes, and keeps the warp from reading them too early.
  const u32 barrier;
  int phase = 0;

  DEVICE Gated(const GatedParams& p, const Ring& ring, int warp)
      : TmaWriter(p, ring, warp), gated(p), barrier(ring.warp_barrier(warp)) {}

  DEVICE void expect(const Tile& tile) const {
    if (!PAIRED || is_up_column(0) || tile.extent <= 16 * warp) return;
    wait_for_buffers<0>();
    if (lane == 0) barrier_arrive(in_cta(barrier, 1));
  }

  DEVICE void start_storing(Accumulator& total, const Tile& tile) {
    const WarpTile warp_tile(tile, warp);
    aim(tile, warp_tile);
    if (rows_left <= 0) return;
    float received[RESULTS], *const gate = total, *const up = PAIRED ? received : total + RESULTS;
    if constexpr (PAIRED) {
      barrier_wait_for_cluster(barrier, phase), phase ^= 1;
      __syncwarp();  // the whole warp: no lane is still waiting when the next phase ends
      if (is_up_column(0)) return send_to_gate(total);
      receive(up);
    } else if (warp_tile.is_folded()) {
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
  DEVICE void unfold(float* total) const {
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

  DEVICE void send_to_gate(const float* up) const {
    static_assert(!PAIRED || BUFFERS * BOX_BYTES >= 32 * RESULTS * 4);
    const u32 to = in_cta(buffers + lane * 16, 0), arrived = in_cta(barrier, 0);
    if (lane == 0) barrier_arrive_expecting_in_cta(arrived, 32 * RESULTS * 4);
    UNROLL for (int i = 0; i < RESULTS; i += 4) send4(to + i * 128, up + i, arrived);
  }

  DEVICE void receive(float* up) const {
    UNROLL for (int i = 0; i < RESULTS; i += 4) {
      const float4 v = load_shared4(buffers + lane * 16 + i * 128);
      up[i] = v.x, up[i + 1] = v.y, up[i + 2] = v.z, up[i + 3] = v.w;
    }
    __syncwarp();  // the whole warp: the values are read, so the results may overwrite them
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
