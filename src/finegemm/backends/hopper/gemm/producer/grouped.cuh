// The loading warps of a grouped product: the dealer, one for both operands and, in FP8, one for each operand's scales.
#pragma once
#include "gemm/scheduler/dynamic.cuh"
#include "gemm/producer/flat.cuh"
#include "gemm/producer/queued.cuh"

// Only the group's rows of A, to the next multiple of 16. What comes along of other groups, and the lines left
// stale, only feed results that are never stored.
struct RaggedLoad {
  const GroupedParams& p;
  const Tile& tile;
  const int sixteens = (tile.extent + 15) / 16, share = p.a.shared ? (sixteens + 1) / 2 : sixteens;
  const int first = p.a.shared ? sharer_index() * share : 0, own = min(sixteens - first, share);

  DEVICE void issue(int k, const Ring& ring, u64 policy) const {
    barrier_arrive_expecting(ring.full(), sixteens * 16 * 128);
    const Box box{k * BLOCK_K, tile.row + 16 * first, tile.batch * p.a.batched};
    if (own > 0) load_box(ring.tiles() + first * 16 * 128, p.a_heights[own - 1], box, ring, policy, p.a.shared);
  }
};

template <class LoadOfA> struct BothOperands {
  const GroupedParams& p;
  const Tile& tile;
  const LoadOfA a{p, tile};
  const OperandLoad<false> b{p, tile};

  DEVICE static void prefetch_maps(const GroupedParams& p) {
    if (lane_index() == 0 && p.b.rows >= p.b.box_lines) prefetch_map(p.b_maps.whole);
    if (RAGGED_ROWS && lane_index() < p.heights) prefetch_map(p.a_heights[lane_index()]);
  }

  DEVICE void issue(int k, const Ring& ring, u64 weights_policy) const {
    b.issue(k, ring, weights_policy);
    a.issue(k, ring, p.a.cache_policy);
  }
};

struct Loaders {
  static constexpr int READERS = SCALED ? 3 : 1;

  DEVICE static int arrivals(const Params& p) {
    return 2 + ScaleLoader<true>(p).arrivals() + ScaleLoader<false>(p).arrivals();
  }

  DEVICE static void run(const Params& p, const Ring& ring, int loader) {
    const Schedule schedule(p, ring);
    if (loader == 0 && RAGGED_ROWS && p.groups.form == LABELS) Dealer<LabelScan>::run(p, schedule.queue);
    else if (loader == 0) Dealer<GroupScan>::run(p, schedule.queue);
    else if (loader == 1 && RAGGED_ROWS) load_queued_tiles<BothOperands<RaggedLoad>>(p, schedule, ring);
    else if (loader == 1 && SCALED && p.group_maps) load_queued_tiles<FlatLoads>(p, schedule, ring, GroupMaps());
    else if (loader == 1) load_queued_tiles<BothOperands<OperandLoad<true>>>(p, schedule, ring);
    else if (loader == 2) ScaleLoader<true>(p).run(schedule, ring);
    else ScaleLoader<false>(p).run(schedule, ring);
  }
};
