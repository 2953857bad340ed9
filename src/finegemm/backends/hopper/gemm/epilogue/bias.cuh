// Adds the bias to a finished tile.
#pragma once
#include "gemm/pipeline.cuh"

DEVICE void add_bias(const Output& out, Accumulator& total, const Tile& tile, const WarpTile& warp_tile) {
  if (RAGGED_ROWS && is_empty(tile)) return;  // the rows belong to no group
  const char* const first = out.bias + (RAGGED_ROWS || RAGGED_K ? tile.batch * out.bias_batch_stride : 0);
  const auto bias_at = [&](int column) {
    return load_number(first + min(column, out.columns - 1) * out.bias_stride, out.bias_type);
  };
  const int lane = lane_index();
  if constexpr (SWAPPED) {
    const int row = tile.row + warp_tile.row + lane / 4;
    const float bias[] = {bias_at(row), bias_at(row + 8)};
    UNROLL for (int i = 0; i < BLOCK_N / 2; ++i) total[i] += bias[i / 2 % 2];
  } else {
    // Each lane loads every 32nd value, and shuffles bring each to the lanes that need it.
    float bias[(BLOCK_N + 31) / 32];
    UNROLL for (int i = 0; i < (BLOCK_N + 31) / 32; ++i) bias[i] = bias_at(tile.column + warp_tile.column + 32 * i + lane);
    UNROLL for (int i = 0; i < BLOCK_N / 2; i += 4)
      UNROLL for (int j = 0; j < 2; ++j) {
        const float value = __shfl_sync(~0u, bias[i / 16], i % 16 * 2 + lane % 4 * 2 + j);
        total[i + j] += value, total[i + j + 2] += value;
      }
  }
}
