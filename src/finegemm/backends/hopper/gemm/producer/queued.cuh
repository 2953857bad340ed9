// The thread that drives the copy engine in a grouped product, and tells the dealer when more work is wanted.
#pragma once
#include "gemm/producer/operand.cuh"
#include "gemm/scheduler/queue.cuh"

constexpr int LEAD = 3;  // K blocks in which the dealer can fetch and work out the next tile

// `Loads` is made for each tile, with any `state` that outlasts it, and issues a stage's loads.
template <class Loads, class... State>
DEVICE void load_queued_tiles(const Params& p, Schedule schedule, Ring ring, State... state) {
  Loads::prefetch_maps(p);
  wait_for_barriers(true);
  if (!elect_one()) return;
  wait_for_previous_kernel();
  schedule.for_each_tile<1>([&](const Tile& tile) {
    const Loads loads{p, tile, state...};
    const u64 policy = tile.streams ? EVICT_FIRST : p.b.cache_policy;
    const int end = tile.first_k + tile.k_blocks, wants_next = max(end - LEAD, tile.first_k);
    if (tile.k_blocks == 0) schedule.want_next_tile();
    ROLLED for (int k = tile.first_k; k < end; ++k, ring.advance()) {
      if (k == wants_next) schedule.want_next_tile();
      ring.wait_until_empty();
      loads.issue(k, ring, policy);
    }
  });
  if (p.next_may_start) let_next_kernel_start();
  if (sharers() > 1) wait_for_last_releases(ring);
  wait_for_copies();
}
