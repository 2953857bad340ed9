// The static tile scheduler of dense products: the clusters take the cluster tiles in turn. The rasterisation covers a
// swizzle group of `swizzle` rows of them column by column, so that the tiles in flight find their operands in L2.
#pragma once
#include "gemm/pipeline.cuh"

struct Scheduler {
  static constexpr bool SIGNALS_OTHER_CTAS = false;
  const GemmParams& p;
  int index;
  Tile first;  // every cluster has one; it is worked out while the barriers are being set up

  DEVICE Scheduler(const GemmParams& p, const Ring&) : p(p) {
    // Read anew in each role: one value that lives on in roles with different register counts gets spilled.
    asm volatile("mov.u32 %0, %%ctaid.z;" : "=r"(index));
    first = tile();
  }
  DEVICE static void init_barriers(const Ring&, int, int) {}

  template <int LANES, class Visit> DEVICE void for_each_tile(Visit visit) {
    for (Tile current = first;; current = tile()) {
      visit(current);
      index += gridDim.z;
      if (index >= p.raster.cluster_tiles) return;
    }
  }

  DEVICE Tile tile() const {
    const Raster& raster = p.raster;
    const int batch = divide(index, raster.per_batch), in_batch = index - batch * raster.per_batch.value;
    const int above = divide(in_batch, raster.per_swizzle), in_swizzle = in_batch - above * raster.per_swizzle.value;
    const Divisor height = above < raster.full_swizzles ? raster.swizzle : raster.last_swizzle;
    const int column = divide(in_swizzle, height), row = above * raster.swizzle.value + in_swizzle - column * height.value;
    const int first_k = SUMS_BATCH ? first_of(p.batch_sum.runs, batch) : divide(split_index() * p.k_steps, p.splits);
    const int end_k = SUMS_BATCH ? first_of(p.batch_sum.runs, batch + 1) : divide((split_index() + 1) * p.k_steps, p.splits);
    return {batch, row * raster.cluster_rows + multicast_index() * raster.cta_offset_m,
            column * raster.cluster_columns + multicast_index() * raster.cta_offset_n, first_k, end_k - first_k};
  }
};
