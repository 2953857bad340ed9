// The epilogue that stores an aligned, row-major result by TMA.
//
// A finished tile is not stored at once: the mainloop calls continue_storing() for one slice of it at a time, while the
// tensor cores work on the next tile.
#pragma once
#include "gemm/epilogue/tma_writer.cuh"

struct TmaStore : TmaWriter {
  static constexpr int BOXES_PER_PART = (WGMMA_N + BOX_COLUMNS - 1) / BOX_COLUMNS, BOXES = PARTS * BOXES_PER_PART;
  // An FP8 mainloop leaves each part of the total alone until that part's slice is stored. The unscaled one overwrites
  // the total at once, so the tile waits as a rounded copy; for a copy in FP32 there are no registers.
  static constexpr bool COPIES = !SCALED && OUT_TYPE != FLOAT32;
  static constexpr int SLICES = SCALED ? PARTS : COPIES ? BOXES : 0;
  static_assert(WGMMA_N >= BOX_COLUMNS && !SWAPPED);
  // An FP32 tile is so large that storing it at once would hold up the loads, which wait in the same TMA queue. Where
  // the buffers hold all of it, its boxes are paced: sent one by one all through the next tile.
  static constexpr bool PACED = MAINLOOP_KEEPS_PACE && OUT_TYPE == FLOAT32 && BUFFERS == BOXES;

  int parts = PARTS;
  int unsent = 0, interval, countdown;  // of paced boxes; the last two count K steps
  Words copy[COPIES ? BOXES : 1];

  using TmaWriter::TmaWriter;

  DEVICE void expect(const Tile&) const {}

  DEVICE void start_storing(const Accumulator& total, const Tile& tile) {
    if (PACED) send_the_rest();
    interval = max((tile.k_steps - 2) / BOXES, 1), countdown = 1 + warp * interval / CONSUMER_WARPS;
    const WarpTile warp_tile(tile, warp);
    aim(tile, warp_tile);
    parts = warp_tile.parts;
    UNROLL for (int box = 0; box < BOXES; ++box) {
      if (COPIES) pack(copy[box], total + first_column(box) / 2);
      if (SLICES == 0 && exists(box)) store(total + first_column(box) / 2, first_column(box));
    }
  }

  DEVICE void continue_storing(const Accumulator& total, int slice) {
    if (!exists(0)) return;
    if constexpr (PACED) {
      wait_for_buffers<0>();
      UNROLL for (int box = 0; box < BOXES; ++box) {
        Words words;
        pack(words, total + first_column(box) / 2);
        stage(words, box);
      }
      finish_staging();
      unsent = BOXES;
    } else if constexpr (SLICES > 0) {
      UNROLL for (int box = 0; box < BOXES; ++box) {
        if (box * SLICES / BOXES != slice || !exists(box)) continue;
        if (COPIES) stage_and_send(copy[box], first_column(box));
        else store(total + first_column(box) / 2, first_column(box));
      }
      if (STREAM_K && slice == SLICES - 1) rows_left = 0;  // if this is a helper's tile, the next one has none to store
    }
  }

  // A mainloop with MAINLOOP_KEEPS_PACE calls this once in every K step.
  DEVICE void keep_pace() {
    if (!PACED || unsent == 0 || --countdown > 0) return;
    countdown = interval;
    send_one();
  }

  DEVICE void close(const Accumulator& total) {
    UNROLL for (int slice = 0; slice < SLICES; ++slice) continue_storing(total, slice);
    if (PACED) send_the_rest();
    wait_for_buffers<0>();  // shared memory must outlive the stores
  }

  // A part's last box ends with the part, so it may store some columns of the box before it again.
  static_assert(OUT_TYPE != FLOAT32 || WGMMA_N % BOX_COLUMNS == 0, "no column may be added twice");
  DEVICE static constexpr int first_column(int box) {
    const int in_part = box % BOXES_PER_PART * BOX_COLUMNS;
    return box / BOXES_PER_PART * WGMMA_N + (in_part < WGMMA_N - BOX_COLUMNS ? in_part : WGMMA_N - BOX_COLUMNS);
  }
  DEVICE bool exists(int box) const { return rows_left > 0 && (box < BOXES_PER_PART || parts > 1); }

  DEVICE void send_one() {
    --unsent;
    send(unsent, first_column(unsent));
    __syncwarp();  // the whole warp: tells the compiler that the mainloop goes on converged
  }

  DEVICE void send_the_rest() {
    ROLLED while (unsent > 0) send_one();
  }
};
