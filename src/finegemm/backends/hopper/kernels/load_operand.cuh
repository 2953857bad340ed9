// An operand's loader: one thread that keeps its part of the ring filled, through the copy engine.
#pragma once
#include "pipeline.cuh"

// The operand's part of a stage is EXTENT rows of one K block. K-major, that is one box with a line for
// each row. MN-major, it is a box for every 64 rows, with a line for each k. Where two blocks share the
// operand, each loads half of every box's lines for both.
template <bool IS_A> struct OperandLoader {
  static constexpr bool K_MAJOR = IS_A ? A_K_MAJOR : B_K_MAJOR;
  static constexpr int EXTENT = IS_A ? ROWS : COLUMNS, BOXES = K_MAJOR ? 1 : EXTENT / 64;
  const GemmParams& p;
  const Source& source = IS_A ? p.a : p.b;
  const Maps& maps = IS_A ? p.a_maps : p.b_maps;
  const int first_line = source.shared ? sharer_index() * source.box_lines : 0;

  template <class Schedule> DEVICE void run(Schedule schedule, Ring ring) const {
    Tile tile = schedule.tile();
    if (has_lines(tile) && elect_one()) prefetch_map(map_for(tile));
    wait_for_barriers(source.shared);
    if (!elect_one()) return;
    wait_for_previous_kernel();
    do load_tile(tile, ring);
    while (schedule.next(tile));
    // From here the memory falls idle, and the next kernel's warm-up can have it.
    if (p.next_may_start) let_next_kernel_start();

    // The other sharing block still arrives on this block's barriers: stay until it has.
    if (source.shared) {
      ROLLED for (int i = 0; i < p.shared.stages; ++i, ring.advance()) ring.wait_until_empty();
    }
  }

  // The copy engine fills lines past the last row several times more slowly than it loads real ones, so
  // the last box has a lower map of its own. The lines left stale only feed results that are never stored.
  DEVICE int rows_left(const Tile& tile) const { return source.rows - (IS_A ? tile.row : tile.column); }
  DEVICE bool has_lines(const Tile& tile) const { return !K_MAJOR || rows_left(tile) > first_line; }
  DEVICE const TensorMap& map_for(const Tile& tile) const {
    return K_MAJOR && rows_left(tile) - first_line < source.box_lines ? maps.last : maps.whole;
  }

  DEVICE void load_tile(const Tile& tile, Ring& ring) const {
    const TensorMap& map = map_for(tile);
    const int row = IS_A ? tile.row : tile.column, z = tile.batch * source.batched;
    const int bytes = (K_MAJOR ? max(min(rows_left(tile), EXTENT), 0) : EXTENT) * 128;
    const u16 sharing_blocks = (1 | 1 << gridDim.x) << split_index();

    ROLLED for (int k = tile.first_k; k < tile.first_k + tile.k_blocks; ++k, ring.advance()) {
      ring.wait_until_empty();
      barrier_arrive_expecting(ring.full(), bytes);
      if (!has_lines(tile)) continue;
      UNROLL for (int i = 0; i < BOXES; ++i) {
        const u32 to = ring.tiles() + (IS_A ? 0 : A_BYTES) + (64 * i + first_line) * 128;
        const Box box = K_MAJOR ? Box{k * BLOCK_K, row + first_line, z} : Box{row + 64 * i, k * BLOCK_K + first_line, z};
        if (source.shared) box_multicast(to, map, box, ring.full(), source.cache_policy, sharing_blocks);
        else box_load(to, map, box, ring.full(), source.cache_policy);
      }
    }
  }
};
