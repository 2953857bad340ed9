// Gives each column of a finished tile its scale and its bias.
#pragma once
#include "gemm/pipeline.cuh"

// The values for a tile's columns. In a gated tile, one half has the gate's and the other the up weights'.
struct TileColumns {
  const Columns &first, &up;

  DEVICE bool exist() const { return first.data || (GATED && up.data); }

  // Before a swapped tile's mainloop, which is so short that the memory's latency after it would count.
  DEVICE void expect(const Tile& tile, const WarpTile& warp_tile) const {
    const Columns& c = GATED && lane_index() >= 16 ? up : first;
    const int column = tile.row + (warp_tile.row + lane_index() % 16) / (1 + GATED);
    if (c.data && !is_empty(tile)) pull_into_l1(address_of(c, tile, column));
  }

  DEVICE static const char* address_of(const Columns& c, const Tile& tile, int column) {
    return c.data + tile.batch * c.batch_stride + min(column, c.last) * c.stride;
  }

  // total = combine(total, its column's value)
  template <class Combine>
  DEVICE void apply(Accumulator& total, const Tile& tile, const WarpTile& warp_tile, Combine combine) const {
    if (RAGGED_ROWS && is_empty(tile)) return;  // the rows belong to no group
    const auto value_at = [&](int column, bool is_up) {
      const Columns& c = GATED && is_up ? up : first;
      return load_number(address_of(c, tile, column), c.type, !GATED || c.data);
    };
    const int lane = lane_index();
    if constexpr (SWAPPED) {
      const int row = tile.row + warp_tile.row / (1 + GATED) + lane / 4;
      const float values[] = {value_at(row, false), value_at(GATED ? row : row + 8, true)};
      UNROLL for (int i = 0; i < BLOCK_N / 2; ++i) total[i] = combine(total[i], values[i / 2 % 2]);
    } else {
      // Each lane loads every 32nd value, and shuffles bring each to the lanes that need it.
      float values[(BLOCK_N + 31) / 32];
      UNROLL for (int i = 0; i < (BLOCK_N + 31) / 32; ++i) {
        const int column = warp_tile.column + 32 * i;
        values[i] = value_at(tile.column + (GATED ? column % 128 : column) + lane, is_up_column(column));
      }
      UNROLL for (int i = 0; i < BLOCK_N / 2; i += 4)
        UNROLL for (int j = 0; j < 2; ++j) {
          const float value = __shfl_sync(~0u, values[i / 16], i % 16 * 2 + lane % 4 * 2 + j);
          total[i + j] = combine(total[i + j], value), total[i + j + 2] = combine(total[i + j + 2], value);
        }
    }
  }
};

template <class P> DEVICE TileColumns scales_of(const P& p) {
  if constexpr (GATED) return {p.out.scale, p.up_scale};
  else return {p.out.scale, p.out.scale};
}
template <class P> DEVICE TileColumns biases_of(const P& p) {
  if constexpr (GATED) return {p.out.bias, p.up_bias};
  else return {p.out.bias, p.out.bias};
}
