// A warp's way to store its 16 rows of a tile. It stages 128 bytes of each at a time, and the copy engine
// stores them, so no warp waits for another.
#pragma once
#include "gemm/pipeline.cuh"

struct BoxWriter {
  static constexpr int BOX_COLUMNS = 128 / size_of(OUT_TYPE), BOX_BYTES = 16 * 128;
  using Words = u32[16];  // one thread's share of a box

  const GemmParams& p;
  const u32 buffers;
  const int warp, lane = lane_index();
  int next_buffer = 0;
  Box corner;
  int rows_left = 0;  // from the corner on

  DEVICE BoxWriter(const GemmParams& p, const Ring& ring, int warp) : p(p), buffers(ring.warp_buffer(warp)), warp(warp) {
    if (warp == 0 && elect_one()) prefetch_map(p.out_map);
  }

  DEVICE void aim(const Tile& tile, const Share& share) {
    corner = {tile.column + share.column, tile.row + share.row, RAGGED_ROWS && !p.out.at.batch_stride ? 0 : tile.batch};
    rows_left = RAGGED_ROWS ? tile.extent - share.row : p.out.rows - corner.y;
  }

  DEVICE static void pack(Words& words, const float* v) {
    UNROLL for (int i = 0; i < 16; ++i) {
      if (OUT_TYPE == FLOAT32) words[i] = __float_as_uint(v[i]);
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
    publish();
    send(next_buffer, across);
    next_buffer = next_buffer + 1 == BUFFERS ? 0 : next_buffer + 1;
  }

  template <int STILL_BUSY> DEVICE static void wait_for_buffers() {
    if (elect_one()) wait_for_box_stores<STILL_BUSY>();
    __syncwarp();  // the whole warp: the copy engine has read the other buffers
  }

  DEVICE static void publish() {
    fence_async_units();
    __syncwarp();  // the whole warp: every lane has written its share
  }

  DEVICE void stage(const Words& words, int buffer) const {
    const u32 lines = buffers + buffer * BOX_BYTES;
    // Under the 128-byte swizzle, piece j of line r lies at j ^ (r % 8).
    if constexpr (size_of(OUT_TYPE) == 1) {
      UNROLL for (int j = 0; j < 16; ++j) {
        const u32 at = lines + lane / 4 * 128 + (j / 2 ^ lane / 4) * 16 + j % 2 * 8 + lane % 4 * 2;
        store_shared_pair(at, words[j]), store_shared_pair(at + 8 * 128, words[j] >> 16);
      }
    } else if constexpr (OUT_TYPE == FLOAT32) {
      UNROLL for (int j = 0; j < 4; ++j) {
        // Odd lines take their pieces in another order, or they would share banks with the even ones.
        const bool odd = lane / 4 % 2;
        const u32 at = lines + lane / 4 * 128 + ((2 * (j ^ 2 * odd) + lane % 4 / 2) ^ lane / 4) * 16 + lane % 2 * 8;
        u32 pairs[4];
        UNROLL for (int i = 0; i < 4; ++i) pairs[i] = odd ? words[4 * (j ^ 2) + i] : words[4 * j + i];
        store_shared2(at, pairs), store_shared2(at + 8 * 128, pairs + 2);
      }
    } else {
      UNROLL for (int j = 0; j < 4; ++j)
        store_matrices(lines + lane % 16 * 128 + ((2 * j + lane / 16) ^ lane % 8) * 16, words + 4 * j);
    }
  }

  DEVICE void send(int buffer, int across) const {
    const u32 from = buffers + buffer * BOX_BYTES;
    // One value is added to each element, so the sum has no order that could vary.
    const bool adds = OUT_TYPE == FLOAT32 && p.out.accumulate;
    if constexpr (RAGGED_ROWS) {
      // The map has a window of 16 lines that ends at every row. In the one that ends with the last row to
      // store, the box starts so late that the next group's rows fall outside.
      const int rows = min(rows_left, 16);
      const Box to{corner.x + across, corner.y + rows, corner.z};
      if (elect_one()) adds ? box_add(p.out_map, to, 16 - rows, from) : box_store(p.out_map, to, 16 - rows, from);
    } else {
      const int column = corner.x + across, skipped = GAPS ? divide(column + p.gaps.lead, p.gaps.period) * p.gaps.width : 0;
      const Box to{column + skipped, corner.y, corner.z};
      if (elect_one()) adds ? box_add(p.out_map, to, from) : box_store(p.out_map, to, from);
    }
  }
};
