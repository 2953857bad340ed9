// The epilogue of the MoE layer's first product where the weights are widened. A lane's first row has gate values and
// its second the up values, so a warp has 8 columns of the result. Its rows are padded to whole vectors.
// A tile has no whole scale block of them, so the result is BF16 if the tokens are FP8.
#pragma once
#include "gemm/epilogue/activation.cuh"

struct SwappedGated {
  static constexpr int SLICES = 0;
  const GatedParams& p;
  const int warp;

  DEVICE SwappedGated(const GatedParams& p, const Ring&, int warp) : p(p), warp(warp) {}
  DEVICE void expect(const Tile&) const {}

  DEVICE void start_storing(Accumulator& total, const Tile& tile) const {
    const int lane = lane_index(), column = tile.row + 8 * warp;
    if (column >= p.out.columns) return;
    char* at = element(p.out.at, 0, tile.column + lane / 4, column + lane % 4 * 2);
    UNROLL for (int i = 0; i < BLOCK_N / 2; i += 4, at += 8 * p.out.at.row_stride) {
      if (2 * i >= tile.extent) break;
      float results[2];
      UNROLL for (int j = 0; j < 2; ++j) {
        clamp_to_limit(p.activation, total[i + j], total[i + j + 2]);
        results[j] = activate(p.activation, total[i + j], total[i + j + 2]);
      }
      const u32 pair = transpose_matrix(pack_pair(results[0], results[1], SCALED ? BFLOAT16 : OPERAND_TYPE));
      if (2 * i + lane / 4 < tile.extent) *reinterpret_cast<u32*>(at) = pair;
    }
  }

  DEVICE void continue_storing(const Accumulator&, int) const {}
  DEVICE void close(const Accumulator&) const {}
};
