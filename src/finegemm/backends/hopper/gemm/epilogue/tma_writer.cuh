// Stores a consumer warp's 16 rows of a tile. The warp stages a box of one line of each row in its own buffers in
// shared memory, and TMA stores it, so no warp waits for another.
#pragma once
#include "gemm/pipeline.cuh"

struct TmaWriter {
  static constexpr int BOX_COLUMNS = 128 / size_of(OUT_TYPE), BOX_BYTES = 16 * 128;
  using Words = u32[16];  // one thread's values of a box

  const GemmParams& p;
  const u32 buffers;
  const int warp, lane = lane_index();
  int next_buffer = 0;
  Box corner;
  int rows_left = 0;  // from the corner on

  DEVICE TmaWriter(const GemmParams& p, const Ring& ring, int warp) : p(p), buffers(ring.warp_buffer(warp)), warp(warp) {
    if (warp == 0 && elect_one()) prefetch_map(p.out_map);
  }

  DEVICE void aim(const Tile& tile, const WarpTile& warp_tile) {
    corner = {tile.column + warp_tile.column, tile.row + warp_tile.row, RAGGED_ROWS && !p.out.at.batch_stride ? 0 : tile.batch};
    rows_left = RAGGED_ROWS ? tile.extent - warp_tile.row : p.out.rows - corner.y;
  }

  DEVICE static void pack(Words& words, const float* v) {
    UNROLL for (int i = 0; i < 16; ++i) {
      // The multiplication makes a copy, which leaves a total free to lie in either bank: see Four.
      if (OUT_TYPE == FLOAT32) words[i] = __float_as_uint(SCALED ? __fmul_rn(v[i], 1) : v[i]);
      else if (OUT_TYPE == FLOAT8_E4M3FN) words[i] = pack_e4m3(v[4 * i], v[4 * i + 1], v[4 * i + 2], v[4 * i + 3]);
      else words[i] = pack_pair(v[2 * i], v[2 * i + 1], OUT_TYPE);
    }
  }

  DEVICE static void pack(Words& words, const u32* v) {
    UNROLL for (int i = 0; i < 16; ++i) words[i] = pack_bytes(v[4 * i], v[4 * i + 1], v[4 * i + 2], v[4 * i + 3]);
  }

  // The box lies `across` columns from the corner.
  DEVICE void store(const Sum* values, int across) {
    Words words;
    pack(words, values);
    stage_and_send(words, across);
  }

  DEVICE void stage_and_send(const Words& words, int across) {
    wait_for_buffers<BUFFERS - 1>();
    stage(words, next_buffer);
    finish_staging();
    send(next_buffer, across);
    next_buffer = next_buffer + 1 == BUFFERS ? 0 : next_buffer + 1;
  }

  template <int STILL_BUSY> DEVICE static void wait_for_buffers() {
    if (elect_one()) tma_store_wait<STILL_BUSY>();
    __syncwarp();  // the whole warp: TMA has read the other buffers
  }

  DEVICE static void finish_staging() {
    fence_proxy_async();
    __syncwarp();  // the whole warp: every lane has written its values
  }

  DEVICE void stage(const Words& words, int buffer) const {
    const u32 lines = buffers + buffer * BOX_BYTES;
    // Under the 128-byte swizzle, the 16-byte piece j of line r lies at j ^ (r % 8).
    if constexpr (size_of(OUT_TYPE) == 1) {
      UNROLL for (int j = 0; j < 16; ++j) {
        const u32 at = lines + lane / 4 * 128 + (j / 2 ^ lane / 4) * 16 + j % 2 * 8 + lane % 4 * 2;
        store_shared_pair(at, words[j]), store_shared_pair(at + 8 * 128, words[j] >> 16);
      }
    } else if constexpr (OUT_TYPE == FLOAT32) {
      UNROLL for (int j = 0; j < 4; ++j) {
        // Odd lines take their pieces in another order, or they would have bank conflicts with the even ones.
        const bool odd = lane / 4 % 2;
        const u32 at = lines + lane / 4 * 128 + ((2 * (j ^ 2 * odd) + lane % 4 / 2) ^ lane / 4) * 16 + lane % 2 * 8;
        u32 pairs[4];
        UNROLL for (int i = 0; i < 4; ++i) pairs[i] = odd ? words[4 * (j ^ 2) + i] : words[4 * j + i];
        store_shared_words<2>(at, pairs), store_shared_words<2>(at + 8 * 128, pairs + 2);
      }
    } else {
      UNROLL for (int j = 0; j < 4; ++j)
        store_matrices(lines + lane % 16 * 128 + ((2 * j + lane / 16) ^ lane % 8) * 16, words + 4 * j);
    }
  }

  DEVICE void send(int buffer, int across) const {
    const u32 from = buffers + buffer * BOX_BYTES;
    // TMA adds only one value to each element, so the sum has no order that could vary.
    const bool adds = OUT_TYPE == FLOAT32 && p.out.accumulate;
    if constexpr (RAGGED_ROWS) {
      // The tensor map has a window of 16 lines that ends at every row (tensor_maps.py). In the one that ends with the
      // last row to store, the box starts so late that TMA clips the next group's rows.
      const int rows = min(rows_left, 16);
      const Box to{corner.x + across, corner.y + rows, corner.z};
      if (elect_one()) adds ? tma_reduce_add(p.out_map, to, 16 - rows, from) : tma_store(p.out_map, to, 16 - rows, from);
    } else {
      const int column = corner.x + across, skipped = GAPS ? divide(column + p.gaps.lead, p.gaps.period) * p.gaps.width : 0;
      const Box to{column + skipped, corner.y, corner.z};
      if (elect_one()) adds ? tma_reduce_add(p.out_map, to, from) : tma_store(p.out_map, to, from);
    }
  }
};
