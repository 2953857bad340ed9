// The thread that issues a grouped product's TMA loads, and tells the dynamic scheduler when the next tile is wanted.
#pragma once
#include "gemm/producer/operand.cuh"
#include "gemm/scheduler/queue.cuh"

constexpr int LEAD = 3;  // K steps before a tile's end, in which the scheduler can take and work out the next tile

// `Loads` is made for each tile, with any `state` that outlasts it, and issues a stage's loads.
template <class Loads, class... State>
DEVICE void load_queued_tiles(const Params& p, Scheduler scheduler, Ring ring, State... state) {
  Loads::prefetch_maps(p);
  wait_for_barriers(true);
  if (!elect_one()) return;
  pdl_wait();
  scheduler.for_each_tile<1>([&](const Tile& tile) {
    const Loads loads{p, tile, state...};
    const u64 policy = tile.streams ? EVICT_FIRST : p.b.cache_policy;
    const int end = tile.first_k + tile.k_steps, wants_next = max(end - LEAD, tile.first_k);
    if (tile.k_steps == 0) scheduler.want_next_tile();
    ROLLED for (int k = tile.first_k; k < end; ++k, ring.advance()) {
      if (k == wants_next) scheduler.want_next_tile();
      ring.wait_until_empty();
      loads.issue(k, ring, policy);
    }
  });
  if (p.triggers_pdl) pdl_trigger();
  if (multicast_ctas() > 1) wait_for_last_releases(ring);
  wait_for_copies();
}
