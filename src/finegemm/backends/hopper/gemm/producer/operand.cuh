// The TMA loads of one operand's part of a tile, K step by K step. One thread issues them.
#pragma once
#include "gemm/pipeline.cuh"

// On a stage's `full` barrier, one thread arrives for each operand that TMA loads, and so do the scales' producers.
struct TmaProducer {
  DEVICE static int arrivals(const Params& p) {
    return 2 - RESIDENT + ScaleProducer<true>(p).arrivals() + ScaleProducer<false>(p).arrivals();
  }
};

// Loads a box into this CTA or, with `multicast`, into both multicast CTAs.
DEVICE void load_box(u32 to, const TensorMap& map, Box box, const Ring& ring, u64 policy, bool multicast) {
  if (multicast) tma_load_multicast(to, map, box, ring.full(), policy, (1 | 1 << gridDim.x) << split_index());
  else tma_load(to, map, box, ring.full(), policy);
}

// The other multicast CTA still arrives on this CTA's barriers, so a producer must not exit before it has.
DEVICE void wait_for_last_releases(Ring& ring) {
  ROLLED for (int i = 0; i < ring.layout.stages; ++i, ring.advance()) ring.wait_until_empty();
}

// The operand's part of a stage is EXTENT rows of one K step. K-major, a box has a line for each row, and only
// a product that widens has several. MN-major, there is a box for every 64 rows, with a line for each k. With
// multicast, each of the two CTAs loads half of every box's lines for both.
template <bool IS_A> struct OperandLoad {
  static constexpr bool K_MAJOR = IS_A ? A_K_MAJOR : B_K_MAJOR;
  static constexpr int EXTENT = IS_A ? BLOCK_M : BLOCK_N, LINE = IS_A ? A_LINE : 128;
  static constexpr int BOXES = !K_MAJOR ? EXTENT / 64 : IS_A ? A_BOXES : B_BOXES, BOX_LINES = K_MAJOR ? EXTENT : 64;
  const GemmParams& p;
  const Tile& tile;
  const int half = multicast_index();
  const Source& source = IS_A ? p.a : p.b;
  const Maps& maps = IS_A ? p.a_maps : p.b_maps;
  const int first_line = source.multicast ? half * source.box_lines : 0;
  const int row = IS_A ? tile.row : tile.column, rows_left = source.rows - row, z = tile.batch * source.batched;
  const int bytes = (K_MAJOR ? max(min(rows_left, EXTENT), 0) : 64) * BOXES * LINE;
  // TMA zero-fills lines past the last row several times more slowly than it loads real ones, so the last rows have a
  // tensor map with a shorter box. The lines left stale only feed results that are never stored.
  const bool has_lines = !K_MAJOR || rows_left > first_line;
  const TensorMap& map = K_MAJOR && rows_left - first_line < source.box_lines ? maps.last : maps.whole;

  DEVICE void issue(int k, const Ring& ring, u64 policy) const {
    barrier_arrive_expecting(ring.full(), bytes);
    load_lines(k, ring, policy);
  }

  DEVICE void load_lines(int k, const Ring& ring, u64 policy) const {
    if (!has_lines) return;
    const bool multicast = source.multicast && !(RAGGED_ROWS && tile.apart);
    UNROLL for (int i = 0; i < BOXES; ++i)
      load_box(ring.tiles() + (IS_A ? 0 : A_BYTES) + (BOX_LINES * i + first_line) * LINE, map, box(k, i), ring, policy, multicast);
  }

  DEVICE Box box(int k, int i) const {
    if (SUMS_BATCH) return {remainder(k, p.batch_sum.k_steps) * BLOCK_K, row + first_line, divide(k, p.batch_sum.k_steps)};
    if (RESIDUES) return {0, row + first_line, tile.batch * p.k_steps + k};  // each K step is a matrix of its own
    if (K_MAJOR) return {(k * BOXES + i) * (IS_A && WIDENS ? A_LINE : BLOCK_K / BOXES), row + first_line, z};
    if (!RAGGED_K) return {row + 64 * i, k * BLOCK_K + first_line, z};
    // The tensor map has a window of 64 lines at every k (tensor_maps.py). A group's last box starts above its window,
    // so that it holds zeros and then the group's last lines, and none of the next group's.
    const int done = (k - tile.first_k) * BLOCK_K;
    return {row + 64 * i, first_line + min(tile.extent - done - BLOCK_K, 0), tile.first_k + done};
  }
};
