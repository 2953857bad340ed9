// The tile's geometry, and the ring of shared-memory stages between producers and consumers. A stage holds one K step.
//
// Accumulator layout: in warp w and lane l, register i holds row 16w + l/4 + 8(i/2 % 2), column 8(i/4) + 2(l%4) + i%2.
#pragma once
#include "common/numbers.cuh"
#include "variant.cuh"

constexpr int BLOCK_N = WGMMA_N * PARTS, ROW_WARPS = BLOCK_M / 16;
constexpr bool SCALED = OPERAND_TYPE == FLOAT8_E4M3FN, RESIDUES = OPERAND_TYPE == UINT8;
// A K step is one 128-byte line of each row. Only where A is widened, the two differ in their lines' length and number.
constexpr int B_BOXES = BLOCK_K * size_of(OPERAND_TYPE) / 128;
constexpr int A_BYTES = A_BOXES * BLOCK_M * A_LINE, B_BYTES = B_BOXES * BLOCK_N * 128;
constexpr int TILE_BYTES = A_BYTES + (RESIDENT ? 0 : B_BYTES);  // a prologue leaves all of B beside the ring

static_assert(MOST_STAGES * 16 + CONSUMER_WARPS * 8 <= QUEUE_AT && TILES_AT % 1024 == 0);

using Accumulator = Sum[BLOCK_N / 2];

// Four totals, for a trip through memory. A vector ties its values to the registers' banks, and FP8 loses 3% unless
// each total is in another bank than the wgmma's sum that it adds. So there, neighbours change places.
struct alignas(16) Four {
  static constexpr int SWAP = SCALED && !WIDENS;
  float values[4];

  DEVICE static Four of(const Sum* v) { return of(make_float4(v[SWAP], v[1 ^ SWAP], v[2 ^ SWAP], v[3 ^ SWAP])); }
  DEVICE static Four of(float4 v) { return {v.x, v.y, v.z, v.w}; }
  DEVICE float operator[](int i) const { return values[i ^ SWAP]; }
};

// One CTA's piece of work. In a grouped product, `batch` is the group.
struct Tile {
  int batch, row, column, first_k, k_steps;
  int extent;   // how many of its rows (RAGGED_ROWS; its columns if SWAPPED) or values of k (RAGGED_K) are the group's
  int streams;  // 1: its weights need not stay in L2
  int apart;    // 1: the other multicast CTA has other weights, so this one loads all of its own
  int shared;   // under stream-K, its number in the last wave, from 1
};

// An empty group's tile, or one of rows in no group.
DEVICE bool is_empty(const Tile& tile) { return (RAGGED_ROWS || RAGGED_K) && tile.k_steps == 0; }

// A consumer warp's part of a tile: 16 rows from `row` on, by `parts` times WGMMA_N columns from `column` on.
struct WarpTile {
  int row, column, parts;

  // One warpgroup takes as long over its two parts as two warpgroups take over four. So a tile with rows for only one
  // is folded: each warpgroup takes one of the two parts of those rows.
  DEVICE WarpTile(const Tile& tile, int warp) {
    const bool folded = RAGGED_ROWS && PARTS == 2 && tile.extent <= 64;
    row = 16 * (folded ? warp % 4 : warp), column = folded ? warp / 4 * WGMMA_N : 0, parts = folded ? 1 : PARTS;
  }
  DEVICE bool is_folded() const { return parts < PARTS; }
};

// Whether a warp's warpgroup has anything to multiply.
DEVICE bool has_work(const Tile& tile, const WarpTile& warp_tile) {
  return !is_empty(tile) && (!RAGGED_ROWS || SWAPPED || warp_tile.row / 64 * 64 < tile.extent);
}

__device__ float unit_scale = 1;

// The address of a row's scale for a tile's first K step. Rows past the end repeat the last one.
DEVICE const char* first_scale(const Scales& scales, const Tile& tile, int row) {
  const char* const at = element(scales.at, tile.batch, min(row, scales.last_row) >> scales.row_shift, tile.first_k);
  return scales.at.data ? at : reinterpret_cast<const char*>(&unit_scale);
}

// The grid is (splits, multicast CTAs, clusters). A cluster's CTAs split a tile's K range along x. Along y they take
// neighbouring tiles, and multicast the operand that those have in common.
DEVICE int split_index() { return blockIdx.x; }
DEVICE int multicast_index() { return blockIdx.y; }
DEVICE int multicast_ctas() { return gridDim.y; }
DEVICE int cluster_rank(int split, int multicast_cta) { return split + gridDim.x * multicast_cta; }

// A gated tile has 128 gate columns, and then as many up columns. Where it is PAIRED, two CTAs have one half each.
constexpr bool PAIRED = GATED && !SWAPPED && BLOCK_N == 128;
DEVICE bool is_up_column(int column) { return PAIRED ? multicast_index() : column >= 128; }

// Every warp calls this once. It returns when this CTA's mbarriers are initialised and, for a warp that touches other
// CTAs, when theirs are too.
DEVICE void wait_for_barriers(bool in_other_ctas) {
  cta_sync();
  if (gridDim.x * gridDim.y == 1) return;
  cluster_arrive();
  if (in_other_ctas) cluster_wait();
}

// A position in the ring. Every stage has two mbarriers:
//   full:  the producers of the operands and of their scales arrive, with the bytes to expect.
//          It keeps the consumers off a stage until its data is there.
//   empty: each consumer warp of each multicast CTA arrives.
//          It keeps the producers from overwriting a stage that is still being read.
struct Ring {
  const SharedLayout& layout;
  const u32 base;
  int stage = 0, phase = 0;
  int step = 0;  // of a resident B

  DEVICE u32 full_barrier(int index) const { return base + index * 16; }
  DEVICE u32 full() const { return full_barrier(stage); }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE u32 scales() const { return base + SCALES_AT + stage * SCALE_BYTES; }
  DEVICE u32 tiles() const { return base + TILES_AT + stage * TILE_BYTES; }
  DEVICE u32 b_tile() const { return RESIDENT ? base + layout.resident + step * B_BYTES : tiles() + A_BYTES; }
  DEVICE u32 resident_scales() const { return base + layout.resident + layout.resident_steps * B_BYTES; }
  DEVICE u32 b_scales(int in_stage) const { return RESIDENT ? resident_scales() + step * B_BOXES * BLOCK_N * 4 : scales() + in_stage; }
  // The epilogue has a barrier and a buffer for each consumer warp.
  DEVICE u32 warp_barrier(int warp) const { return full_barrier(MOST_STAGES) + warp * 8; }
  DEVICE u32 warp_buffer(int warp) const { return base + layout.warp_buffers + warp * layout.warp_buffer_bytes; }

  // mbarrier.init runs one at a time within a warp, so the consumer warps divide the work.
  DEVICE void init_barriers(int warp, int producer_arrivals) const {
    UNROLL for (int first = 0; first < MOST_STAGES; first += CONSUMER_WARPS) {
      if (first + warp >= MOST_STAGES) break;
      barrier_init(full_barrier(first + warp), producer_arrivals);
      barrier_init(full_barrier(first + warp) + 8, CONSUMER_WARPS * multicast_ctas());
    }
    barrier_init(warp_barrier(warp), 1);
    fence_barrier_init();
  }
  DEVICE void wait_until_full() const { barrier_wait(full(), phase); }
  DEVICE void wait_until_empty() const { barrier_wait(empty(), phase ^ 1); }
  DEVICE void advance() {
    if (++stage == layout.stages) stage = 0, phase ^= 1;
    if (RESIDENT && ++step == layout.resident_steps) step = 0;
  }
};

// The wgmma descriptors of a warpgroup's operands in the ring's current stage.
struct Descriptors {
  u32 a, b;

  DEVICE Descriptors(const Ring& ring, int warp)
      : a(descriptor(ring.tiles() + warp / 4 * 64 * 128)), b(descriptor(ring.b_tile())) {}
  DEVICE void follow(const Ring& advanced) {
    const int distance = (advanced.stage == 0 ? 1 - advanced.layout.stages : 1) * (TILE_BYTES / 16);
    a += distance, b = RESIDENT ? descriptor(advanced.b_tile()) : b + distance;
  }
};

// Hands a stage back to the producers: lane s of a consumer warp arrives on `empty` in multicast CTA s.
struct Releaser {
  const bool arrives = lane_index() < multicast_ctas();
  const u32 first_barrier;

  DEVICE Releaser(const Ring& ring)
      : first_barrier(in_cta(ring.full_barrier(0) + 8, cluster_rank(split_index(), arrives ? lane_index() : 0))) {}
  DEVICE void release(int stage) const {
    if (arrives) barrier_arrive(first_barrier + stage * 16);
  }
};

// A consumer warp's view of the ring, and the base of every Mainloop.
struct RingReader {
  Ring ring;
  const int warp;
  const Releaser releaser{ring};
  Descriptors operands{ring, warp};
  bool next_is_full = false;

  // Where threads and not TMA fill part of a stage, wgmma needs a proxy fence to be sure of seeing it. Here the fence
  // costs nothing; in the producer it would wait for the loads in flight.
  DEVICE void wait_until_full() const {
    ring.wait_until_full();
    if (THREADS_FILL_STAGES) fence_proxy_async();
  }
  DEVICE void advance() {
    ring.advance();
    operands.follow(ring);
  }
  // Also tests whether the next stage is full. That costs no time while a wgmma runs.
  DEVICE void advance_and_look_ahead() {
    advance();
    next_is_full = barrier_passed(ring.full(), ring.phase);
    if (THREADS_FILL_STAGES) fence_proxy_async();
  }
  // Issues the four wgmmas that sum a K step on its own, as FP8 needs.
  template <class Sums> DEVICE static void issue_step(Sums& sums, u32 a, u32 b) {
    UNROLL for (int i = 0; i < 4; ++i) wgmma(sums, a + 2 * i, b + 2 * i, i > 0);
    wgmma_commit();
  }
  // Waits until the wgmmas have written `sums`, and releases their stage.
  template <class... Sums> DEVICE void retire_step(Sums&... sums) {
    const int stage = ring.stage;
    advance_and_look_ahead();
    wgmma_wait<0>();
    (pin(sums), ...);
    releaser.release(stage);
  }
  // Releases a tile's stages unread.
  DEVICE void skip(int k_steps) {
    ROLLED for (int k = 0; k < k_steps; ++k, advance()) {
      ring.wait_until_full();
      __syncwarp();  // the whole warp: no lane is still waiting when the stage is filled again
      releaser.release(ring.stage);
    }
    next_is_full = false;
  }
};
