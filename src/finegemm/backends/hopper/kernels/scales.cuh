// The scales of an FP8 stage: one warp copies them from any strides, in the order that the multiplying
// threads want them. A stage holds a slot for each of the tile's rows, then the slots of its columns.
#pragma once
#include "pipeline.cuh"

// Each run of SCALE_SPAN columns has one slot: 1 with a scale for each column, else as many columns
// as can never straddle two blocks of 128.
constexpr int COLUMN_SLOTS = SCALE_SPAN == 1 ? (COLUMNS + 15) / 16 * 16 : (COLUMNS + SCALE_SPAN - 1) / SCALE_SPAN;
static_assert(!SCALED || (ROWS + COLUMN_SLOTS) * 4 <= SCALE_BYTES);

// A thread's two rows are neighbours, and so are its four columns out of every 16.
DEVICE int row_in_slot(int slot) { return slot / 16 * 16 + slot % 16 / 2 + slot % 2 * 8; }
DEVICE int column_in_slot(int slot) {
  return SCALE_SPAN == 1 ? slot / 16 * 16 + slot % 16 / 4 * 2 + slot % 4 / 2 * 8 + slot % 2 : slot * SCALE_SPAN;
}

// Rows past the end repeat the last one, so nothing outside the scales is read.
DEVICE const char* first_scale(const Scales& scales, const Tile& tile, int row) {
  return element(scales.at, tile.batch, min(row, scales.last_row) >> scales.row_shift, tile.first_k);
}

template <class Schedule> DEVICE void load_scales(const GemmParams& p, Schedule schedule, Ring ring) {
  constexpr int ROW_COPIES = ROWS / 32, COPIES = ROW_COPIES + (COLUMN_SLOTS + 31) / 32;
  const int lane = lane_index();
  const char* from[COPIES];
  int k_blocks;
  const auto start_tile = [&] {
    const Tile tile = schedule.tile();
    k_blocks = tile.k_blocks;
    UNROLL for (int i = 0; i < COPIES; ++i)
      from[i] = i < ROW_COPIES ? first_scale(p.a_scales, tile, tile.row + row_in_slot(32 * i + lane))
                               : first_scale(p.b_scales, tile, tile.column + column_in_slot(32 * i + lane - ROWS));
  };

  start_tile();
  wait_for_barriers(false);
  wait_for_previous_kernel();
  while (true) {
    ROLLED for (int k = 0; k < k_blocks; ++k, ring.advance()) {
      ring.wait_until_empty();
      UNROLL for (int i = 0; i < COPIES; ++i) {
        const int slot = 32 * i + lane;
        if (slot < ROWS + COLUMN_SLOTS) copy_float(ring.scales() + slot * 4, reinterpret_cast<const float*>(from[i]));
        from[i] += (i < ROW_COPIES ? p.a_scales : p.b_scales).at.column_stride;
      }
      arrive_after_copies(ring.full());
    }
    schedule.advance();
    if (schedule.done()) break;
    start_tile();
  }
  wait_for_copies();
}

// The factors by which one thread scales one K block's sums. Each is the same product whichever operand
// takes the rows, so a result's bits do not depend on the tile.
struct Factors {
  static constexpr int COUNT = SCALE_SPAN == 1 ? COLUMNS / 4 : COLUMN_SLOTS;  // for each of its two rows
  float values[2 * COUNT];

  DEVICE Factors(u32 slots, int warp) {
    const float2 rows = load_shared2(slots + (warp * 16 + lane_index() / 4 * 2) * 4);
    UNROLL for (int i = 0; i < COUNT; i += 4) {
      const float4 four = load_shared4(slots + (ROWS + (SCALE_SPAN == 1 ? 4 * i + lane_index() % 4 * 4 : i)) * 4);
      const float columns[] = {four.x, four.y, four.z, four.w};
      UNROLL for (int j = i; j < i + 4 && j < COUNT; ++j)
        values[2 * j] = rows.x * columns[j - i], values[2 * j + 1] = rows.y * columns[j - i];
    }
    pin(values);
  }

  DEVICE float of_register(int i) const {
    return values[2 * (SCALE_SPAN == 1 ? i / 4 * 2 + i % 2 : i / 4 * 8 / SCALE_SPAN) + i / 2 % 2];
  }
};
