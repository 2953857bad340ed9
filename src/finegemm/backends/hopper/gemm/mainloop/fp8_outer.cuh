// The FP8 mainloop for a scale on every row and every column, as in weight gradients.
//
// Each sum then has a factor of its own. Loading every thread's column scales and multiplying them out would take as
// long as the product itself, so the tensor cores form the factors, as an outer product in TF32. A scale is split into
// two TF32 numbers, high and low, which keep it to within FP32's last bit or two.
#pragma once
#include "gemm/pipeline.cuh"

// A stage holds 16 bytes for each row, then for each column: its side of the four terms of (high + low)(high + low).
// Neighbouring columns change places, which puts a sum and its factor into different register banks.
static_assert((BLOCK_M + BLOCK_N) * 16 <= SCALE_BYTES && PARTS == 1);

template <bool IS_A> struct ScaleProducer {
  static constexpr int SLOTS = IS_A ? BLOCK_M : BLOCK_N, COPIES = (SLOTS + 31) / 32;
  static constexpr int AHEAD = 4;  // K steps whose scales are being loaded
  const Scales& scales;

  DEVICE ScaleProducer(const GemmParams& p) : scales(IS_A ? p.a_scales : p.b_scales) {}
  DEVICE int arrivals() const { return 1; }

  template <class Scheduler> DEVICE void run(Scheduler scheduler, Ring ring) const {
    wait_for_barriers(Scheduler::SIGNALS_OTHER_CTAS);
    pdl_wait();
    scheduler.template for_each_tile<32>([&](const Tile& tile) { load_tile(tile, ring); });
  }

  DEVICE void load_tile(const Tile& tile, Ring& ring) const {
    const int lane = lane_index();
    const char* from[COPIES];
    UNROLL for (int i = 0; i < COPIES; ++i)
      from[i] = first_scale(scales, tile, (IS_A ? tile.row : tile.column) + 32 * i + lane);
    float values[AHEAD][COPIES];
    const auto fetch = [&](int k, bool exists) {
      UNROLL for (int i = 0; i < COPIES; ++i) {
        if (exists) values[k][i] = *reinterpret_cast<const float*>(from[i]);
        from[i] += scales.at.column_stride;
      }
    };
    UNROLL for (int k = 0; k < AHEAD; ++k) fetch(k, k < tile.k_steps);
    ROLLED for (int left = tile.k_steps; left > 0; left -= AHEAD) {
      UNROLL for (int k = 0; k < AHEAD; ++k) {
        if (k >= left) break;
        ring.wait_until_empty();
        UNROLL for (int i = 0; i < COPIES; ++i)
          if (32 * i + lane < SLOTS) store_terms(ring.scales() + (32 * i + (IS_A ? lane : BLOCK_M + (lane ^ 1))) * 16, values[k][i]);
        __syncwarp();  // the whole warp: every lane has written its terms
        if (lane == 0) barrier_arrive(ring.full());
        ring.advance();
        fetch(k, k + AHEAD < left);
      }
    }
  }

  // The wgmma sums over 8 values of k and reads these four twice, so A's are halved.
  DEVICE static void store_terms(u32 at, float scale) {
    if (IS_A) scale *= 0.5f;
    const float high = round_to_tf32(scale), low = round_to_tf32(scale - high);
    const float terms[] = {high, IS_A ? high : low, IS_A ? low : high, low};
    store_shared4(at, terms);
  }
};

struct Mainloop : RingReader {
  Accumulator sum, factors;

  template <class Epilogue>
  DEVICE void run(const Params&, Accumulator& total, const Tile& tile, const WarpTile&, Epilogue& epilogue) {
    const int k_steps = tile.k_steps;
    start_step();
    // The total still holds the previous tile, which is stored while the tensor cores work.
    epilogue.continue_storing(total, 0);
    UNROLL for (int i = 0; i < BLOCK_N / 2; ++i) total[i] = 0;
    end_step(total);
    ROLLED for (int k = 1; k < k_steps; ++k) start_step(), epilogue.keep_pace(), end_step(total);
  }

  DEVICE void start_step() {
    if (!next_is_full) wait_until_full();
    wgmma_begin();
    wgmma_outer(factors, terms_descriptor(ring.scales() + warp / 4 * 64 * 16),
                terms_descriptor(ring.scales() + BLOCK_M * 16), false);
    issue_step(sum, operands.a, operands.b);
  }

  DEVICE void end_step(Accumulator& total) {
    retire_step(sum, factors);
    UNROLL for (int i = 0; i < BLOCK_N / 2; ++i) total[i] = fmaf(factors[i ^ 1], sum[i], total[i]);
  }

  // No swizzle, and a distance of 0 from the first 16 bytes of k to the second, so that they are read twice.
  DEVICE static u32 terms_descriptor(u32 at) { return (at & 0x3FFFF) >> 4; }
};
