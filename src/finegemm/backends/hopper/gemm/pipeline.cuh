// The tile's geometry, and the ring of shared-memory stages between the loading and the multiplying warps.
//
// Accumulator layout: in warp w and lane l, register i holds row 16w + l/4 + 8(i/2 % 2), column 8(i/4) + 2(l%4) + i%2.
#pragma once
#include "common/numbers.cuh"
#include "gemm/params.cuh"
#include "variant.cuh"

constexpr int ROWS = 64 * WARPGROUPS, COLUMNS = WIDTH * PARTS, MULTIPLYING_WARPS = 4 * WARPGROUPS;
constexpr bool SCALED = OPERAND_TYPE == FLOAT8_E4M3FN, RESIDUES = OPERAND_TYPE == UINT8;
constexpr int BLOCK_K = 128 / size_of(OPERAND_TYPE);  // a K block is one 128-byte line of each row
constexpr int A_BYTES = ROWS * 128, TILE_BYTES = (ROWS + COLUMNS) * 128;

static_assert(MOST_STAGES * 16 + MULTIPLYING_WARPS * 8 <= QUEUE_AT && TILES_AT % 1024 == 0);

using Accumulator = Sum[COLUMNS / 2];

// One block's piece of work. In a grouped product the batch is the group.
struct Tile {
  int batch, row, column, first_k, k_blocks;
  int extent;   // how many of its rows (RAGGED_ROWS) or values of k (RAGGED_K) are the group's
  int streams;  // 1: its weights need not stay in L2
};

// An empty group's tile, or one of rows in no group.
DEVICE bool is_empty(const Tile& tile) { return (RAGGED_ROWS || RAGGED_K) && tile.k_blocks == 0; }

// A warp's share of a tile: 16 rows from `row` on, by `parts` times WIDTH columns from `column` on.
struct Share {
  int row, column, parts;

  // A warpgroup alone takes as long over its two parts as both warpgroups take over four. So a tile with rows
  // for only one is folded: each takes a part of those rows.
  DEVICE Share(const Tile& tile, int warp) {
    const bool folded = RAGGED_ROWS && PARTS == 2 && tile.extent <= 64;
    row = 16 * (folded ? warp % 4 : warp), column = folded ? warp / 4 * WIDTH : 0, parts = folded ? 1 : PARTS;
  }
  DEVICE bool is_folded() const { return parts < PARTS; }
};

// Whether a warp's warpgroup has anything to multiply.
DEVICE bool has_work(const Tile& tile, const Share& share) {
  return !is_empty(tile) && (!RAGGED_ROWS || share.row / 64 * 64 < tile.extent);
}

// The address of a row's scale for a tile's first K block. Rows past the end repeat the last one.
DEVICE const char* first_scale(const Scales& scales, const Tile& tile, int row) {
  return element(scales.at, tile.batch, min(row, scales.last_row) >> scales.row_shift, tile.first_k);
}

// The grid is (splits, sharers, clusters). The blocks of a cluster either split a tile's K range,
// or take neighbouring tiles and share the loads of the operand that those have in common.
DEVICE int split_index() { return blockIdx.x; }
DEVICE int sharer_index() { return blockIdx.y; }
DEVICE int sharers() { return gridDim.y; }
DEVICE int cluster_rank(int split, int sharer) { return split + gridDim.x * sharer; }

// Every warp calls this once. It returns when this block's barriers exist and, for a warp that touches
// other blocks, when theirs do too.
DEVICE void wait_for_barriers(bool in_other_blocks) {
  block_sync();
  if (gridDim.x * gridDim.y == 1) return;
  cluster_arrive();
  if (in_other_blocks) cluster_wait();
}

// A position in the ring. Every stage has two barriers:
//   full:  the loaders of the operands and of their scales arrive, with the bytes to expect.
//          It keeps the multiplying warps off a stage until its data is there.
//   empty: each multiplying warp of each sharing block arrives.
//          It keeps the loaders from overwriting a stage that is still being read.
struct Ring {
  const SharedLayout& layout;
  const u32 base;
  int stage = 0, phase = 0;

  DEVICE u32 full_barrier(int index) const { return base + index * 16; }
  DEVICE u32 full() const { return full_barrier(stage); }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE u32 scales() const { return base + SCALES_AT + stage * SCALE_BYTES; }
  DEVICE u32 tiles() const { return base + TILES_AT + stage * TILE_BYTES; }
  // The epilogue has a barrier and a buffer for each multiplying warp.
  DEVICE u32 warp_barrier(int warp) const { return full_barrier(MOST_STAGES) + warp * 8; }
  DEVICE u32 warp_buffer(int warp) const { return base + layout.warp_buffers + warp * layout.warp_buffer_bytes; }

  // Barriers are set up one at a time, so the multiplying warps share the work.
  DEVICE void init_barriers(int warp, int loader_arrivals) const {
    UNROLL for (int first = 0; first < MOST_STAGES; first += MULTIPLYING_WARPS) {
      if (first + warp >= MOST_STAGES) break;
      barrier_init(full_barrier(first + warp), loader_arrivals);
      barrier_init(full_barrier(first + warp) + 8, MULTIPLYING_WARPS * sharers());
    }
    barrier_init(warp_barrier(warp), 1);
    publish_barriers();
  }
  DEVICE void wait_until_full() const { barrier_wait(full(), phase); }
  DEVICE void wait_until_empty() const { barrier_wait(empty(), phase ^ 1); }
  DEVICE void advance() {
    if (++stage == layout.stages) stage = 0, phase ^= 1;
  }
};

// The wgmma descriptors of a warpgroup's operands, which follow the ring.
struct Descriptors {
  u32 a, b;

  DEVICE Descriptors(const Ring& ring, int warp)
      : a(descriptor(ring.tiles() + warp / 4 * 64 * 128)), b(descriptor(ring.tiles() + A_BYTES)) {}
  DEVICE void follow(const Ring& advanced) {
    const int step = (advanced.stage == 0 ? 1 - advanced.layout.stages : 1) * (TILE_BYTES / 16);
    a += step, b += step;
  }
};

// A multiplying warp's way to hand a stage back: lane s arrives in sharing block s.
struct Releaser {
  const bool arrives = lane_index() < sharers();
  const u32 first_barrier;

  DEVICE Releaser(const Ring& ring)
      : first_barrier(in_block(ring.full_barrier(0) + 8, cluster_rank(split_index(), arrives ? lane_index() : 0))) {}
  DEVICE void release(int stage) const {
    if (arrives) barrier_arrive(first_barrier + stage * 16);
  }
};

// What every main loop knows of the ring.
struct RingReader {
  Ring ring;
  const int warp;
  const Releaser releaser{ring};
  Descriptors operands{ring, warp};
  bool next_is_full = false;

  // Where threads fill part of a stage, the tensor cores need a fence to be sure of seeing it. Here it costs
  // nothing; in the loader it would wait for the loads in flight.
  DEVICE void wait_until_full() const {
    ring.wait_until_full();
    if (THREADS_FILL_STAGES) fence_async_units();
  }
  DEVICE void advance() {
    ring.advance();
    operands.follow(ring);
  }
  // Best asked while a wgmma runs, where the answer costs no time.
  DEVICE void advance_and_look_ahead() {
    advance();
    next_is_full = barrier_passed(ring.full(), ring.phase);
    if (THREADS_FILL_STAGES) fence_async_units();
  }
  // Lets a tile's stages go by unread.
  DEVICE void skip(int k_blocks) {
    ROLLED for (int k = 0; k < k_blocks; ++k, advance()) {
      ring.wait_until_full();
      __syncwarp();  // the whole warp: no lane is still waiting when the stage is filled again
      releaser.release(ring.stage);
    }
    next_is_full = false;
  }
};
