// Stream-K: in a last wave that is partly empty, idle clusters help with the K steps of the others' tiles. A helper's
// sums go through L2 to the tile's owner, which adds them in the order of K.
//
// Only owners wait. Helpers have the lowest block indices, so they start first even if not all CTAs fit at once.
#pragma once
#include "gemm/pipeline.cuh"

DEVICE bool is_helping(const Tile& tile) { return tile.shared && tile.first_k > 0; }

// A warp's partial sums of one tile. Helper h has slot h + t for the last wave's tile t.
//
// Each slot has a flag for every warp. The helper's warp sets it, which keeps the owner's off unwritten sums. Nothing
// clears the workspace beforehand: the owner clears the flag again, so no other 64 bits there are ever these.
struct Partials {
  static constexpr u64 WRITTEN = 0xFFD3A6C15B72E94D;
  const StreamK& s;
  const int warp;

  DEVICE int place(int slot) const { return (slot * multicast_ctas() + multicast_index()) * ROW_WARPS + warp; }
  DEVICE u64* flag(int slot) const { return reinterpret_cast<u64*>(s.flags) + place(slot); }
  DEVICE float4* sums(int slot) const { return reinterpret_cast<float4*>(s.partials) + place(slot) * 4 * BLOCK_N + lane_index(); }

  DEVICE void send(const Accumulator& total, const Tile& tile) const {
    const int slot = blockIdx.z + tile.shared - 1;
    Four* const to = reinterpret_cast<Four*>(sums(slot));
    UNROLL for (int i = 0; i < BLOCK_N / 2; i += 4) to[8 * i] = Four::of(total + i);
    __syncwarp();  // the whole warp: every lane has written its sums
    if (lane_index() == 0) store_releasing(flag(slot), WRITTEN);
  }

  DEVICE void add_to(Accumulator& total, const Tile& tile) const {
    const int t = tile.shared - 1, helped = s.helped.value;
    const int first = t + divide(t * helped, s.share), last = t + divide(t * helped + helped - 1, s.share);
    // The lanes wait together. Where they may part, ptxas keeps the whole mainloop out of its uniform registers.
    u64* const awaited = flag(min(first + lane_index(), last));
    while (!__all_sync(~0u, load_acquiring(awaited) == WRITTEN)) continue;
    *awaited = 0;
    __syncwarp();  // the whole warp: each helper's flag has been seen by some lane
#pragma unroll BLOCK_N <= 32 ? 2 : 1
    for (int slot = first; slot <= last; ++slot) {
      const float4* const from = sums(slot);
      UNROLL for (int i = 0; i < BLOCK_N / 2; i += 4) {
        const Four v = Four::of(__ldcg(from + 8 * i));
        UNROLL for (int j = 0; j < 4; ++j) total[i + j] += v[j];
      }
    }
  }
};
