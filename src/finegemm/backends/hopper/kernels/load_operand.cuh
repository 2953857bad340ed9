// An operand's loader: one warp that keeps its part of the ring filled, through the copy engine.
#pragma once
#include "pipeline.cuh"

// The operand's part of a stage is EXTENT rows of one K block. K-major, that is one box with a line for
// each row. MN-major, it is a box for every 64 rows, with a line for each k.
template <bool IS_A, class Schedule> DEVICE void load_operand(const GemmParams& p, Schedule schedule, Ring ring) {
  constexpr bool K_MAJOR = IS_A ? A_K_MAJOR : B_K_MAJOR;
  constexpr int EXTENT = IS_A ? ROWS : COLUMNS, BOXES = K_MAJOR ? 1 : EXTENT / 64;
  const TensorMap& map = IS_A ? p.a_map : p.b_map;
  const Source& source = IS_A ? p.a : p.b;
  const int first_line = sharer_index() * source.shared_lines;
  const u16 sharing_blocks = (1 | 1 << gridDim.x) << split_index();
  const bool issues = elect_one();

  if (issues) prefetch_map(map);
  Tile tile = schedule.tile();
  const auto box = [&](int index, int k) {
    const int row = IS_A ? tile.row : tile.column, z = tile.batch * source.batched;
    return K_MAJOR ? Box{k * BLOCK_K, row + first_line, z} : Box{row + 64 * index, k * BLOCK_K + first_line, z};
  };

  // L2 is coherent, so a prefetch is safe even while the previous kernel still writes the operand.
  if (issues) {
    ROLLED for (int k = 0; k < min(source.prefetch_depth, tile.k_blocks); ++k)
      UNROLL for (int i = 0; i < BOXES; ++i) box_prefetch(map, box(i, tile.first_k + k));
  }
  wait_for_barriers(source.shared_lines);
  if (!elect_one()) return;
  wait_for_previous_kernel();
  if (p.next_may_start == 1) let_next_kernel_start();

  while (true) {
    ROLLED for (int k = tile.first_k; k < tile.first_k + tile.k_blocks; ++k, ring.advance()) {
      ring.wait_until_empty();
      barrier_arrive_expecting(ring.full(), source.stage_bytes);
      UNROLL for (int i = 0; i < BOXES; ++i) {
        const u32 to = ring.tiles() + (IS_A ? 0 : A_BYTES) + (64 * i + first_line) * 128;
        if (source.shared_lines) box_multicast(to, map, box(i, k), ring.full(), source.cache_policy, sharing_blocks);
        else box_load(to, map, box(i, k), ring.full(), source.cache_policy);
      }
    }
    schedule.advance();
    if (schedule.done()) break;
    tile = schedule.tile();
  }
  if (p.next_may_start == 2) let_next_kernel_start();

  // The other sharing block still arrives on this block's barriers: stay until it has.
  if (source.shared_lines) {
    ROLLED for (int i = 0; i < p.shared.stages; ++i, ring.advance()) ring.wait_until_empty();
  }
}
