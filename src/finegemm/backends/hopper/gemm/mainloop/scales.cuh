// The scales of an FP8 stage: a slot for each of the tile's rows, then the slots of its columns.
// For each operand, a warp copies them there from any strides.
#pragma once
#include "gemm/pipeline.cuh"

// Each run of SCALE_SPAN columns has one slot: 1 with a scale for each column, else as many columns
// as can never straddle two blocks of 128.
constexpr int COLUMN_SLOTS = COLUMNS / SCALE_SPAN;
static_assert((ROWS + COLUMN_SLOTS) * 4 <= SCALE_BYTES);

template <bool IS_A> struct ScaleLoader {
  static constexpr int SLOTS = IS_A ? ROWS : COLUMN_SLOTS, SPAN = IS_A ? 1 : SCALE_SPAN, FIRST_SLOT = IS_A ? 0 : ROWS;
  static constexpr int LANES = SLOTS < 32 ? SLOTS : 32, COPIES = (SLOTS + 31) / 32;
  const Scales& scales;

  DEVICE ScaleLoader(const GemmParams& p) : scales(IS_A ? p.a_scales : p.b_scales) {}
  // Small tiles pass so quickly that the copy engine has no time for a third request.
  DEVICE bool in_bulk() const { return SPAN == 1 && SLOTS >= 128 && !RAGGED_ROWS && scales.contiguous; }
  DEVICE int arrivals() const { return in_bulk() ? 1 : LANES; }

  template <class Schedule> DEVICE void run(Schedule schedule, Ring ring) const {
    wait_for_barriers(Schedule::ANSWERS_OTHER_BLOCKS);
    wait_for_previous_kernel();
    if (in_bulk()) {
      if (!elect_one()) return;
      schedule.template for_each_tile<1>([&](const Tile& tile) { copy_in_bulk(tile, ring); });
    } else if (lane_index() < LANES) {
      schedule.template for_each_tile<LANES>([&](const Tile& tile) { copy_singly(tile, ring); });
    }
    wait_for_copies();
  }

  // The copy engine moves multiples of 16 bytes. A last tile's odd scales go singly.
  DEVICE void copy_in_bulk(const Tile& tile, Ring& ring) const {
    const int first = IS_A ? tile.row : tile.column;
    const int count = max(min(scales.last_row + 1 - first, SLOTS), 0), bytes = count / 4 * 16;
    const char* from = first_scale(scales, tile, first);
    ROLLED for (int k = 0; k < tile.k_blocks; ++k, ring.advance(), from += scales.at.column_stride) {
      const u32 to = ring.scales() + FIRST_SLOT * 4;
      ring.wait_until_empty();
      // A warp's loads of the old scales can still be queued when its release arrives. Only a fence keeps
      // the copy engine behind them.
      fence_async_units();
      if (count % 4) {
        ROLLED for (int at = bytes; at < count * 4; at += 4) copy_float(to + at, from + at);
        hold_until_copied(ring.full());
      }
      barrier_arrive_expecting(ring.full(), bytes);
      if (bytes) bulk_load(to, from, bytes, ring.full());
    }
  }

  DEVICE void copy_singly(const Tile& tile, Ring& ring) const {
    const int lane = lane_index(), slots = IS_A && RAGGED_ROWS ? tile.extent : SLOTS;
    const char* from[COPIES];
    UNROLL for (int i = 0; i < COPIES; ++i)
      from[i] = first_scale(scales, tile, (IS_A ? tile.row : tile.column) + (32 * i + lane) * SPAN);
    ROLLED for (int k = 0; k < tile.k_blocks; ++k, ring.advance()) {
      ring.wait_until_empty();
      UNROLL for (int i = 0; i < COPIES; ++i) {
        if (32 * i + lane < slots) copy_float(ring.scales() + (FIRST_SLOT + 32 * i + lane) * 4, from[i]);
        from[i] += scales.at.column_stride;
      }
      arrive_after_copies(ring.full());
    }
  }
};

// A thread has a factor for each of its two rows in each of its column slots.
constexpr int THREAD_COLUMN_SLOTS = SCALE_SPAN == 1 ? COLUMNS / 4 : COLUMN_SLOTS, FACTORS = 2 * THREAD_COLUMN_SLOTS;
DEVICE constexpr int factor_of_register(int i) {
  return 2 * (SCALE_SPAN == 1 ? i / 4 * 2 + i % 2 : i / 4 * 8 / SCALE_SPAN) + i / 2 % 2;
}

// The scales that one thread needs for one K block.
struct ThreadScales {
  float rows[2];
  alignas(16) float columns[(THREAD_COLUMN_SLOTS + 3) / 4 * 4];

  DEVICE void load(u32 slots, int warp_row) {
    const int lane = lane_index();
    UNROLL for (int i = 0; i < 2; ++i) rows[i] = load_shared(slots + (warp_row + lane / 4) * 4 + 32 * i);
    UNROLL for (int i = 0; i < THREAD_COLUMN_SLOTS; i += SCALE_SPAN == 1 ? 2 : 4) {
      if (SCALE_SPAN == 1) reinterpret_cast<float2&>(columns[i]) = load_shared2(slots + (ROWS + 4 * i + lane % 4 * 2) * 4);
      else reinterpret_cast<float4&>(columns[i]) = load_shared4(slots + (ROWS + i) * 4);
    }
  }

  // It is the same product whichever operand takes the rows, so a result's bits do not depend on the tile.
  DEVICE float factor(int index) const { return rows[index % 2] * columns[index / 2]; }
};
