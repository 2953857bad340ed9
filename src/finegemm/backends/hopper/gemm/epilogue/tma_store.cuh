// The epilogue for an aligned, row-major result.
//
// A finished tile does not leave at once: the main loop calls continue_storing() while the tensor core
// works on the next one.
#pragma once
#include "gemm/epilogue/tma_writer.cuh"

struct TmaStore : BoxWriter {
  static constexpr int BOXES_PER_PART = (WIDTH + BOX_COLUMNS - 1) / BOX_COLUMNS, BOXES = PARTS * BOXES_PER_PART;
  // The FP8 loop leaves each part of the total alone until that part's step. The unscaled loop overwrites
  // it at once, so the tile waits as a rounded copy; for a copy in FP32 there are no registers.
  static constexpr bool COPIES = !SCALED && OUT_TYPE != FLOAT32;
  static constexpr int STEPS = SCALED ? PARTS : COPIES ? BOXES : 0;
  static_assert(WIDTH >= BOX_COLUMNS && !SWAPPED);
  // An FP32 tile is so large that storing it at once would hold up the loads, which queue in the same copy
  // engine. Where the buffers hold all of it, its boxes leave one by one all through the next tile.
  static constexpr bool PACED = LOOP_KEEPS_PACE && OUT_TYPE == FLOAT32 && BUFFERS == BOXES;

  int parts = PARTS;
  int unsent = 0, interval, countdown;  // of paced boxes; the last two count K blocks
  Words copy[COPIES ? BOXES : 1];

  using BoxWriter::BoxWriter;

  DEVICE void expect(const Tile&) const {}

  DEVICE void start_storing(const Accumulator& total, const Tile& tile) {
    if (PACED) send_the_rest();
    interval = max((tile.k_blocks - 2) / BOXES, 1), countdown = 1 + warp * interval / MULTIPLYING_WARPS;
    const Share share(tile, warp);
    aim(tile, share);
    parts = share.parts;
    UNROLL for (int box = 0; box < BOXES; ++box) {
      if (COPIES) pack(copy[box], total + first_column(box) / 2);
      if (STEPS == 0 && exists(box)) store(total + first_column(box) / 2, first_column(box));
    }
  }

  DEVICE void continue_storing(const Accumulator& total, int step) {
    if (!exists(0)) return;
    if constexpr (PACED) {
      wait_for_buffers<0>();
      UNROLL for (int box = 0; box < BOXES; ++box) {
        Words words;
        pack(words, total + first_column(box) / 2);
        stage(words, box);
      }
      publish();
      unsent = BOXES;
    } else if constexpr (STEPS > 0) {
      UNROLL for (int box = 0; box < BOXES; ++box) {
        if (box * STEPS / BOXES != step || !exists(box)) continue;
        if (COPIES) stage_and_send(copy[box], first_column(box));
        else store(total + first_column(box) / 2, first_column(box));
      }
    }
  }

  // A main loop with LOOP_KEEPS_PACE calls this once in every K block.
  DEVICE void keep_pace() {
    if (!PACED || unsent == 0 || --countdown > 0) return;
    countdown = interval;
    send_one();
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
  DEVICE bool exists(int box) const { return rows_left > 0 && (box < BOXES_PER_PART || parts > 1); }

  DEVICE void send_one() {
    --unsent;
    send(unsent, first_column(unsent));
    __syncwarp();  // the whole warp: tells the compiler that the main loop goes on undivided
  }

  DEVICE void send_the_rest() {
    ROLLED while (unsent > 0) send_one();
  }
};
