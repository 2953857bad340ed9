// A grouped product's producer warps: the dynamic scheduler, one for both operands and, in FP8, two for their scales.
#pragma once
#include "gemm/scheduler/dynamic.cuh"
#include "gemm/producer/flat.cuh"
#include "gemm/producer/queued.cuh"

// Loads only the group's rows of A, up to the next multiple of 16. Other groups' rows that come along, and the lines
// left stale, only feed results that are never stored.
struct RaggedLoad {
  const GroupedParams& p;
  const Tile& tile;
  const int sixteens = (tile.extent + 15) / 16, per_cta = p.a.multicast ? (sixteens + 1) / 2 : sixteens;
  const int first = p.a.multicast ? multicast_index() * per_cta : 0, own = min(sixteens - first, per_cta);

  DEVICE void issue(int k, const Ring& ring, u64 policy) const {
    barrier_arrive_expecting(ring.full(), sixteens * 16 * 128);
    const Box box{k * BLOCK_K, tile.row + 16 * first, tile.batch * p.a.batched};
    if (own > 0) load_box(ring.tiles() + first * 16 * 128, p.row_heights[own - 1], box, ring, policy, p.a.multicast);
  }
};

template <class LoadOfA> struct BothOperands {
  const GroupedParams& p;
  const Tile& tile;
  const LoadOfA a{p, tile};
  const OperandLoad<false> b{p, tile}, other_half{p, tile, 1 - multicast_index()};

  DEVICE static void prefetch_maps(const GroupedParams& p) {
    if (lane_index() == 0 && p.b.rows >= p.b.box_lines) prefetch_map(p.b_maps.whole);
    if (RAGGED_ROWS && lane_index() < p.heights) prefetch_map(p.row_heights[lane_index()]);
  }

  DEVICE void issue(int k, const Ring& ring, u64 weights_policy) const {
    b.issue(k, ring, weights_policy);
    if (RAGGED_ROWS && tile.apart) other_half.load_lines(k, ring, weights_policy);
    a.issue(k, ring, p.a.cache_policy);
  }
};

struct Producer : TmaProducer {
  static constexpr int QUEUE_READERS = SCALED ? 3 : 1;

  DEVICE static void run(const Params& p, const Ring& ring, int role) {
    const Scheduler scheduler(p, ring);
    if (role == 0 && RAGGED_ROWS && p.groups.form == LABELS) DynamicScheduler<LabelScan>::run(p, scheduler.queue);
    else if (role == 0) DynamicScheduler<GroupScan>::run(p, scheduler.queue);
    else if (role == 1 && RAGGED_ROWS) load_queued_tiles<BothOperands<RaggedLoad>>(p, scheduler, ring);
    else if (role == 1 && SCALED && p.group_maps) load_queued_tiles<FlatLoads>(p, scheduler, ring, GroupMaps());
    else if (role == 1) load_queued_tiles<BothOperands<OperandLoad<true>>>(p, scheduler, ring);
    else if (role == 2) ScaleProducer<true>(p).run(scheduler, ring);
    else ScaleProducer<false>(p).run(scheduler, ring);
  }
};
