// Loads flat operands, in which each group's [rows, K] matrix follows the one before. Their rows' pitch is the group's
// size, so each group needs tensor maps of its own, which the producer thread makes when it gets there.
#pragma once
#include "gemm/producer/operand.cuh"

// A CTA has a pair of maps for each stage and one more, so that the pair which it edits has no load in flight.
struct GroupMaps {
  int group = -1, slot = 0;

  DEVICE const TensorMap* of(const GroupedParams& p, const Tile& tile) {
    const bool is_new = tile.batch != group && tile.k_steps > 0;
    if (is_new) group = tile.batch, slot = slot == p.shared.stages ? 0 : slot + 1;
    const int cta = blockIdx.z * multicast_ctas() + multicast_index();
    TensorMap* const pair = reinterpret_cast<TensorMap*>(p.group_maps) + 2 * (cta * (p.shared.stages + 1) + slot);
    if (is_new) {
      pair[0] = p.a_maps.whole, pair[1] = p.b_maps.whole;
      point_map(pair[0], p.a_flat + i64(p.a.rows) * tile.first_k * 128, tile.extent);
      point_map(pair[1], p.b_flat + i64(p.b.rows) * tile.first_k * 128, tile.extent);
      release_maps();
      acquire_map(pair[0]), acquire_map(pair[1]);
    }
    return pair;
  }
};

struct FlatLoads {
  const GroupedParams& p;
  const Tile& tile;
  const TensorMap* const maps;

  DEVICE FlatLoads(const GroupedParams& p, const Tile& tile, GroupMaps& maps) : p(p), tile(tile), maps(maps.of(p, tile)) {}
  DEVICE static void prefetch_maps(const GroupedParams&) {}

  DEVICE void issue(int k, const Ring& ring, u64 policy) const {
    const auto load = [&](const Source& source, const TensorMap& map, u32 to, int row, int rows) {
      const int first_line = source.multicast ? multicast_index() * source.box_lines : 0;
      barrier_arrive_expecting(ring.full(), rows * 128);
      load_box(to + first_line * 128, map, {(k - tile.first_k) * BLOCK_K, row + first_line, 0}, ring, policy, source.multicast);
    };
    load(p.b, maps[1], ring.tiles() + A_BYTES, tile.column, BLOCK_N);
    load(p.a, maps[0], ring.tiles(), tile.row, BLOCK_M);
  }
};
