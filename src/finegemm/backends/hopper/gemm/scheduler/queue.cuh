// The Scheduler of grouped products. Their tiles depend on sizes in device memory, so the dynamic scheduler
// (dynamic.cuh) works them out, and all other warps read them from a queue in shared memory.
#pragma once
#include "gemm/pipeline.cuh"

// A position in the queue. Every slot has two mbarriers:
//   full:  the dynamic scheduler arrives. It keeps the readers off the slot until the tile is there.
//   empty: each reading warp of each multicast CTA arrives, in the scheduler's CTA. It keeps the scheduler from
//          overwriting a tile that is still to be read.
struct TileQueue {
  static constexpr int SLOTS = 4, SLOT_BYTES = 48, TILE_WORDS = 8, NO_MORE_TILES = -1;
  static_assert(QUEUE_AT + SLOTS * SLOT_BYTES + 8 <= SCALES_AT);
  const u32 base;
  int position = 0;

  DEVICE u32 tile() const { return base + position % SLOTS * SLOT_BYTES; }
  DEVICE u32 full() const { return tile() + 4 * TILE_WORDS; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE int phase() const { return position / SLOTS % 2; }
  // The weights' producer arrives near the end of each tile. It keeps the scheduler from taking a tile too early, which
  // another cluster might have started sooner.
  DEVICE u32 wanted() const { return base + SLOTS * SLOT_BYTES; }

  DEVICE static void encode(const Tile& t, float (&words)[TILE_WORDS]) {
    const int fields[] = {t.batch, t.row, t.column, t.first_k, t.k_steps, t.extent, t.streams, t.apart};
    UNROLL for (int i = 0; i < TILE_WORDS; ++i) words[i] = __int_as_float(fields[i]);
  }
  template <bool WHOLE_WARP> DEVICE Tile read() const {
    const float4 low = load_shared4(tile()), high = load_shared4(tile() + 16);
    const auto field = [](float word) { return WHOLE_WARP ? early(__float_as_int(word)) : __float_as_int(word); };
    return {field(low.x), field(low.y), field(low.z), field(low.w), field(high.x), field(high.y), field(high.z), field(high.w)};
  }
};

struct Scheduler {
  static constexpr bool SIGNALS_OTHER_CTAS = true;
  TileQueue queue;

  DEVICE Scheduler(const GemmParams&, const Ring& ring) : queue{ring.base + QUEUE_AT} {}

  // The consumer warps divide this work, as for the ring's barriers.
  DEVICE static void init_barriers(const Ring& ring, int warp, int producer_readers) {
    if (warp >= TileQueue::SLOTS) return;
    const TileQueue slot{ring.base + QUEUE_AT, warp};
    barrier_init(slot.full(), 1);
    barrier_init(slot.empty(), (CONSUMER_WARPS + producer_readers) * multicast_ctas());
    if (warp == 0) barrier_init(slot.wanted(), 1);
  }

  // Called by any one lane, or by the first LANES of a warp together.
  template <int LANES, class Visit> DEVICE void for_each_tile(Visit visit) {
    ROLLED while (true) {
      barrier_wait(queue.full(), queue.phase());
      const Tile tile = queue.read<LANES == 32>();
      if (tile.k_steps == TileQueue::NO_MORE_TILES) return;
      if (LANES > 1) __syncwarp(~0u >> (32 - LANES));  // those lanes: all have read the tile
      if (LANES == 1 || lane_index() == 0) barrier_arrive(in_cta(queue.empty(), 0));
      ++queue.position;
      visit(tile);
    }
  }

  DEVICE void want_next_tile() const { barrier_arrive(in_cta(queue.wanted(), multicast_index())); }
};
