// The dense schedule. Clusters take turns along a walk that goes down bands of rows, column by
// column, so that the tiles in flight share their operands in L2.
#pragma once
#include "gemm/pipeline.cuh"

struct Schedule {
  static constexpr bool ANSWERS_OTHER_BLOCKS = false;
  const GemmParams& p;
  int step;
  Tile first;  // every cluster has one; it is worked out while the barriers are being set up

  DEVICE Schedule(const GemmParams& p, const Ring&) : p(p) {
    // Read anew in each role. One value shared by roles with different register counts gets spilled.
    asm volatile("mov.u32 %0, %%ctaid.z;" : "=r"(step));
    first = tile();
  }
  DEVICE static void init_barriers(const Ring&, int, int) {}

  template <int LANES, class Visit> DEVICE void for_each_tile(Visit visit) {
    for (Tile current = first;; current = tile()) {
      visit(current);
      step += gridDim.z;
      if (step >= p.walk.steps) return;
    }
  }

  DEVICE Tile tile() const {
    const Walk& walk = p.walk;
    const int batch = divide(step, walk.per_batch), in_batch = step - batch * walk.per_batch.value;
    const int band = divide(in_batch, walk.per_band), in_band = in_batch - band * walk.per_band.value;
    const Divisor height = band < walk.full_bands ? walk.band_height : walk.last_band_height;
    const int column = divide(in_band, height), row = band * walk.band_height.value + in_band - column * height.value;
    const int first_k = SUMS_BATCH ? first_of(p.batch_sum.runs, batch) : divide(split_index() * p.k_blocks, p.splits);
    const int end_k = SUMS_BATCH ? first_of(p.batch_sum.runs, batch + 1) : divide((split_index() + 1) * p.k_blocks, p.splits);
    return {batch, row * walk.row_step + sharer_index() * walk.sharer_rows,
            column * walk.column_step + sharer_index() * walk.sharer_columns, first_k, end_k - first_k};
  }
};
