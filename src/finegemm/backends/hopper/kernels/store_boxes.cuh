// The epilogue for an aligned, row-major result. Each warp stages its own 16 rows, 128 bytes of each at
// a time, and the copy engine stores them, so no warp waits for another.
//
// A finished tile does not leave at once: the main loop calls continue_storing() while the tensor core
// works on the next one.
#pragma once
#include "pipeline.cuh"

struct Epilogue {
  static constexpr int BOX_COLUMNS = 128 / size_of(OUT_TYPE), BOX_BYTES = 16 * 128;
  static constexpr int BOXES_PER_PART = (WIDTH + BOX_COLUMNS - 1) / BOX_COLUMNS, BOXES = PARTS * BOXES_PER_PART;
  // The FP8 loop leaves each part of the total alone until that part's step. The 16-bit loop overwrites
  // it at once, so the tile waits as a rounded copy; for a copy in FP32 there are no registers.
  static constexpr bool COPIES = !SCALED && OUT_TYPE != FLOAT32;
  static constexpr int STEPS = SCALED ? PARTS : COPIES ? BOXES : 0;
  static_assert(WIDTH >= BOX_COLUMNS && !SWAPPED);
  // An FP32 tile is so large that storing it at once would hold up the loads, which queue in the same copy
  // engine. Where the buffers hold all of it, its boxes leave one by one all through the next tile.
  static constexpr bool PACED = LOOP_KEEPS_PACE && OUT_TYPE == FLOAT32 && BUFFERS == BOXES;
  using Words = u32[16];  // one thread's share of a box

  const GemmParams& p;
  const u32 buffers;
  const int warp, lane = lane_index();
  int next_buffer = 0;
  bool waiting = false;
  int unsent = 0, interval, countdown;  // of paced boxes; the last two count K blocks
  Box corner;
  Words copy[COPIES ? BOXES : 1];

  DEVICE Epilogue(const GemmParams& p, const Ring& ring, int warp) : p(p), buffers(ring.warp_buffer(warp)), warp(warp) {
    if (warp == 0 && elect_one()) prefetch_map(p.out_map);
  }

  DEVICE void expect(const Tile&) const {}

  DEVICE void start_storing(const Accumulator& total, const Tile& tile) {
    if (PACED) send_the_rest();
    interval = max((tile.k_blocks - 2) / BOXES, 1), countdown = 1 + warp * interval / MULTIPLYING_WARPS;
    corner = {tile.column, tile.row + warp * 16, tile.batch};
    waiting = corner.y < p.out.rows;
    UNROLL for (int box = 0; box < BOXES; ++box) {
      if (COPIES) pack(copy[box], total, box);
      if (STEPS == 0 && waiting) store(total, box);
    }
  }

  DEVICE void continue_storing(const Accumulator& total, int step) {
    if (!waiting) return;
    if constexpr (PACED) {
      wait_for_buffers<0>();
      UNROLL for (int box = 0; box < BOXES; ++box) {
        Words words;
        pack(words, total, box);
        stage(words, box);
      }
      publish();
      unsent = BOXES;
    } else if constexpr (STEPS > 0) {
      UNROLL for (int box = 0; box < BOXES; ++box)
        if (box * STEPS / BOXES == step) COPIES ? stage_and_send(copy[box], box) : store(total, box);
    }
  }

  // A main loop with LOOP_KEEPS_PACE calls this once in every K block.
  DEVICE void keep_pace() {
    if (!PACED || unsent == 0 || --countdown > 0) return;
    countdown = interval, --unsent;
    send(unsent, unsent);
  }

  DEVICE void close(const Accumulator& total) {
    UNROLL for (int step = 0; step < STEPS; ++step) continue_storing(total, step);
    if (PACED) send_the_rest();
    wait_for_buffers<0>();  // shared memory must outlive the stores
  }

  // A part's last box ends with the part, so it may store some columns of the box before it again.
  static_assert(OUT_TYPE != FLOAT32 || WIDTH % BOX_COLUMNS == 0, "no column may be added twice");
  DEVICE static constexpr int first_column(int box) {
    const int in_part = box % BOXES_PER_PART * BOX_COLUMNS;
    return box / BOXES_PER_PART * WIDTH + (in_part < WIDTH - BOX_COLUMNS ? in_part : WIDTH - BOX_COLUMNS);
  }

  DEVICE static void pack(Words& words, const Accumulator& total, int box) {
    const float* values = total + first_column(box) / 2;
    UNROLL for (int i = 0; i < 16; ++i)
      words[i] = OUT_TYPE == FLOAT32 ? __float_as_uint(values[i]) : pack_pair(values[2 * i], values[2 * i + 1], OUT_TYPE);
  }

  DEVICE void store(const Accumulator& total, int box) {
    Words words;
    pack(words, total, box);
    stage_and_send(words, box);
  }

  DEVICE void stage_and_send(const Words& words, int box) {
    wait_for_buffers<BUFFERS - 1>();
    stage(words, next_buffer);
    publish();
    send(box, next_buffer);
    next_buffer = next_buffer + 1 == BUFFERS ? 0 : next_buffer + 1;
  }

  DEVICE void send_the_rest() {
    ROLLED while (unsent > 0) --unsent, send(unsent, unsent);
  }

  template <int STILL_BUSY> DEVICE static void wait_for_buffers() {
    if (elect_one()) wait_for_box_stores<STILL_BUSY>();
    __syncwarp();  // the whole warp: the copy engine has read the other buffers
  }

  DEVICE static void publish() {
    fence_async_units();
    __syncwarp();  // the whole warp: every lane has written its share
  }

  DEVICE void stage(const Words& words, int buffer) const {
    const u32 lines = buffers + buffer * BOX_BYTES;
    // Under the 128-byte swizzle, piece j of line r lies at j ^ (r % 8).
    UNROLL for (int j = 0; j < 4; ++j) {
      if (OUT_TYPE == FLOAT32) {
        // Odd lines take their pieces in another order, or they would share banks with the even ones.
        const bool odd = lane / 4 % 2;
        const u32 at = lines + lane / 4 * 128 + ((2 * (j ^ 2 * odd) + lane % 4 / 2) ^ lane / 4) * 16 + lane % 2 * 8;
        u32 pairs[4];
        UNROLL for (int i = 0; i < 4; ++i) pairs[i] = odd ? words[4 * (j ^ 2) + i] : words[4 * j + i];
        store_shared2(at, pairs), store_shared2(at + 8 * 128, pairs + 2);
      } else {
        store_matrices(lines + lane % 16 * 128 + ((2 * j + lane / 16) ^ lane % 8) * 16, words + 4 * j);
      }
    }
  }

  DEVICE void send(int box, int buffer) const {
    const Box to{corner.x + first_column(box), corner.y, corner.z};
    if (elect_one()) {
      // One value is added to each element, so the sum has no order that could vary.
      if (OUT_TYPE == FLOAT32 && p.out.accumulate) box_add(p.out_map, to, buffers + buffer * BOX_BYTES);
      else box_store(p.out_map, to, buffers + buffer * BOX_BYTES);
    }
    if (PACED) __syncwarp();  // the whole warp: tells the compiler that the main loop goes on undivided
  }
};
