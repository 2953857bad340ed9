// The producer warps of a grouped product whose weights are widened: the dynamic scheduler, one for both operands, and
// two for their scales.
#pragma once
#include "gemm/producer/queued.cuh"
#include "gemm/scheduler/dynamic.cuh"

// A gated tile has a box of the gate's weights, and one of the up weights. The tokens' box is the shortest that holds
// them. Other groups' rows that come along, and the lines left stale, only feed results that are never stored.
template <class P> struct WidenedLoads {
  const P& p;
  const Tile& tile;
  const int height = (tile.extent - 1) / HEIGHT_STEP, lines = min((height + 1) * HEIGHT_STEP, BLOCK_N);
  const int token = GATED && p.groups.form == SLOTS ? 0 : tile.column;

  DEVICE static void prefetch_maps(const P& p) {
    if (lane_index() < p.heights) prefetch_map(p.row_heights[lane_index()]);
    if (lane_index() == 0) prefetch_map(p.a_maps.whole);
    if constexpr (GATED) if (lane_index() == 0) prefetch_map(p.up_map);
  }

  DEVICE void issue(int k, const Ring& ring, u64 policy) const {
    barrier_arrive_expecting(ring.full(), A_BYTES + B_BOXES * lines * 128);
    UNROLL for (int i = 0; i < A_BOXES; ++i) {
      const u32 to = ring.tiles() + i * BLOCK_M * A_LINE, column = (k * A_BOXES + i) * A_LINE;
      tma_load(to, p.a_maps.whole, {int(column), tile.row, tile.batch * p.a.batched}, ring.full(), policy);
      if constexpr (GATED) tma_load(to + BLOCK_M / 2 * A_LINE, p.up_map, {int(column), tile.row, tile.batch * p.up_batched}, ring.full(), policy);
    }
    UNROLL for (int i = 0; i < B_BOXES; ++i) {
      const Box box{(k * B_BOXES + i) * (BLOCK_K / B_BOXES), token, tile.batch * p.b.batched};
      tma_load(ring.tiles() + A_BYTES + i * BLOCK_N * 128, p.row_heights[height], box, ring.full(), p.b.cache_policy);
    }
  }
};

struct Producer {
  static constexpr int QUEUE_READERS = 3;

  DEVICE static int arrivals(const Params&) { return 1 + 2 * 32; }

  DEVICE static void run(const Params& p, const Ring& ring, int role) {
    const Scheduler scheduler(p, ring);
    if (role == 0 && !GATED && p.groups.form == LABELS) DynamicScheduler<LabelScan>::run(p, scheduler.queue);
    else if (role == 0) DynamicScheduler<GroupScan>::run(p, scheduler.queue);
    else if (role == 1) load_queued_tiles<WidenedLoads<Params>>(p, scheduler, ring);
    else if (role == 2) ScaleProducer<true>(p).run(scheduler, ring);
    else ScaleProducer<false>(p).run(scheduler, ring);
  }
};
