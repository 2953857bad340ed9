// The loading warps of a dense product: one for each operand and, in FP8, one for each operand's scales.
#pragma once
#include "gemm/producer/operand.cuh"
#include "gemm/scheduler/static.cuh"

struct Loaders {
  static constexpr int READERS = 0;

  DEVICE static int arrivals(const Params& p) {
    return 2 + ScaleLoader<true>(p).arrivals() + ScaleLoader<false>(p).arrivals();
  }

  DEVICE static void run(const Params& p, const Ring& ring, int loader) {
    if (loader == 0) load_operand<true>(p, Schedule(p, ring), ring);
    else if (loader == 1) load_operand<false>(p, Schedule(p, ring), ring);
    else if (loader == 2) ScaleLoader<true>(p).run(Schedule(p, ring), ring);
    else ScaleLoader<false>(p).run(Schedule(p, ring), ring);
  }

  template <bool IS_A> DEVICE static void load_operand(const Params& p, Schedule schedule, Ring ring) {
    const OperandLoad<IS_A> first{p, schedule.first};
    if (first.has_lines && elect_one()) prefetch_map(first.map);
    wait_for_barriers(first.source.shared);
    if (!elect_one()) return;
    wait_for_previous_kernel();
    schedule.for_each_tile<1>([&](const Tile& tile) {
      const OperandLoad<IS_A> load{p, tile};
      ROLLED for (int k = tile.first_k; k < tile.first_k + tile.k_blocks; ++k, ring.advance()) {
        ring.wait_until_empty();
        load.issue(k, ring, load.source.cache_policy);
      }
    });
    // From here the memory falls idle, and the next kernel's warm-up can have it.
    if (p.next_may_start) let_next_kernel_start();
    if (first.source.shared) wait_for_last_releases(ring);
  }
};
