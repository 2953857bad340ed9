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
  using Words = u32[16];  // one thread's share of a box

  const GemmParams& p;
  const u32 buffers;
  const int warp, lane = lane_index();
  int buffer = 0;
  bool waiting = false;
  Box corner;
  Words copy[COPIES ? BOXES : 1];

  DEVICE Epilogue(const GemmParams& p, const Ring& ring, int warp) : p(p), buffers(ring.warp_buffer(warp)), warp(warp) {
    if (warp == 0 && elect_one()) prefetch_map(p.out_map);
  }

  DEVICE void start_storing(Accumulator& total, const Tile& tile) {
    if (UNLIKELY(p.out.bias)) add_bias(total, tile.column);
    corner = {tile.column, tile.row + warp * 16, tile.batch};
    waiting = corner.y < p.out.rows;
    UNROLL for (int box = 0; box < BOXES; ++box) {
      if (COPIES) pack(copy[box], total, box);
      if (STEPS == 0 && waiting) store(total, box);
    }
  }

  DEVICE void continue_storing(const Accumulator& total, int step) {
    if constexpr (STEPS > 0) {
      if (!waiting) return;
      UNROLL for (int box = 0; box < BOXES; ++box)
        if (box * STEPS / BOXES == step) COPIES ? send(copy[box], box) : store(total, box);
    }
  }

  DEVICE void close(const Accumulator& total) {
    UNROLL for (int step = 0; step < STEPS; ++step) continue_storing(total, step);
    if (elect_one()) wait_for_box_stores<0>();  // shared memory must outlive the stores
  }

  // A part's last box ends with the part, so it may repeat some columns of the box before it.
  DEVICE static constexpr int repeated_columns(int box) {
    return box % BOXES_PER_PART == BOXES_PER_PART - 1 ? BOXES_PER_PART * BOX_COLUMNS - WIDTH : 0;
  }
  DEVICE static constexpr int first_column(int box) {
    return box / BOXES_PER_PART * WIDTH + box % BOXES_PER_PART * BOX_COLUMNS - repeated_columns(box);
  }

  // Each lane loads every 32nd value, and shuffles hand them round.
  DEVICE void add_bias(Accumulator& total, int column) const {
    float bias[(COLUMNS + 31) / 32];
    UNROLL for (int i = 0; i < (COLUMNS + 31) / 32; ++i)
      bias[i] = load_number(p.out.bias + min(column + 32 * i + lane, p.out.columns - 1) * p.out.bias_stride, p.out.bias_type);
    UNROLL for (int i = 0; i < COLUMNS / 2; i += 4)
      UNROLL for (int j = 0; j < 2; ++j) {
        const float value = __shfl_sync(~0u, bias[i / 16], i % 16 * 2 + lane % 4 * 2 + j);
        total[i + j] += value, total[i + j + 2] += value;
      }
  }

  DEVICE void pack(Words& words, const Accumulator& total, int box) const {
    const float* values = total + first_column(box) / 2;
    UNROLL for (int i = 0; i < 16; ++i) {
      if (OUT_TYPE != FLOAT32) words[i] = pack_pair(values[2 * i], values[2 * i + 1], OUT_TYPE);
      // A repeated column must not be added twice, and adding -0 changes nothing.
      else words[i] = __float_as_uint(i < repeated_columns(box) / 2 && p.out.accumulate ? -0.f : values[i]);
    }
  }

  DEVICE void store(const Accumulator& total, int box) {
    Words words;
    pack(words, total, box);
    send(words, box);
  }

  DEVICE void send(const Words& words, int box) {
    const u32 lines = buffers + buffer * BOX_BYTES;
    buffer = buffer + 1 == BUFFERS ? 0 : buffer + 1;
    if (elect_one()) wait_for_box_stores<BUFFERS - 1>();
    __syncwarp();  // the copy engine has read this buffer's last box
    // Under the 128-byte swizzle, piece j of line r lies at j ^ (r % 8).
    UNROLL for (int j = 0; j < 4; ++j) {
      if (OUT_TYPE == FLOAT32) {
        const u32 at = lines + lane / 4 * 128 + ((2 * j + lane % 4 / 2) ^ lane / 4) * 16 + lane % 2 * 8;
        store_shared2(at, words + 4 * j), store_shared2(at + 8 * 128, words + 4 * j + 2);
      } else {
        store_matrices(lines + lane % 16 * 128 + ((2 * j + lane / 16) ^ lane % 8) * 16, words + 4 * j);
      }
    }
    publish_to_copy_engine();
    __syncwarp();  // every lane has written its share
    if (elect_one()) {
      const Box to{corner.x + first_column(box), corner.y, corner.z};
      // One value is added to each element, so the sum has no order that could vary.
      if (OUT_TYPE == FLOAT32 && p.out.accumulate) box_add(p.out_map, to, lines, p.out.cache_policy);
      else box_store(p.out_map, to, lines, p.out.cache_policy);
    }
  }
};
