// The epilogue for a split K range, and for a result of any type and strides.
//
// A warp's 16 rows are cut into pieces, each owned by one of the blocks that split K. The warp sends
// each piece to its twin in the owner, which adds them in the order of K and stores them.
// With K split, a cluster has only one tile, so the buffers and barriers are used once.
#pragma once
#include "pipeline.cuh"

// Stores four neighbours of one row, as far as they exist.
DEVICE void store_four(const Output& out, int batch, int row, int column, float (&v)[4]) {
  const int count = out.columns - column;
  if (row >= out.rows || count <= 0) return;
  char* const at = element(out.at, batch, row, column);
  if (UNLIKELY(out.bias)) {
    UNROLL for (int i = 0; i < 4; ++i) v[i] += load_number(out.bias + (column + min(i, count - 1)) * out.bias_stride, out.bias_type);
  }
  if (UNLIKELY(out.accumulate)) {
    UNROLL for (int i = 0; i < 4; ++i) v[i] += load_number(at + min(i, count - 1) * out.at.column_stride, out.type);
  }
  if (UNLIKELY(!out.vectors)) {
    UNROLL for (int i = 0; i < 4; ++i)
      if (i < count) store_number(at + i * out.at.column_stride, v[i], out.type);
  } else if (out.type == FLOAT32) {
    *reinterpret_cast<float4*>(at) = {v[0], v[1], v[2], v[3]};
  } else {
    *reinterpret_cast<uint2*>(at) = {pack_pair(v[0], v[1], out.type), pack_pair(v[2], v[3], out.type)};
  }
}

struct Epilogue {
  static constexpr int STEPS = 0;
  // A fragment is 16 rows by 8 columns, kept as the accumulator has it: 16 bytes a lane.
  static constexpr int FRAGMENT_BYTES = 512, FRAGMENTS = PIECE_COLUMNS / 8, PIECE_BYTES = FRAGMENTS * FRAGMENT_BYTES;
  static constexpr int PIECES = COLUMNS / PIECE_COLUMNS;

  const GemmParams& p;
  const u32 inbox;
  // The warp's first lane arrives, with the bytes to expect. It keeps the warp from adding pieces that are still on their way.
  const u32 barrier;
  const int warp, lane = lane_index(), splits = p.splits.value;
  // Piece i belongs to block (i + warp) % splits.
  const int first_owner = remainder(warp, p.splits);
  const int first_owned = split_index() - first_owner + (split_index() < first_owner ? splits : 0);

  DEVICE Epilogue(const GemmParams& p, const Ring& ring, int warp)
      : p(p), inbox(ring.warp_buffer(warp)), barrier(ring.warp_barrier(warp)), warp(warp) {
    const int owned = divide(PIECES - first_owned + splits - 1, p.splits);
    if (splits > 1 && lane == 0) barrier_arrive_expecting(barrier, owned * (splits - 1) * PIECE_BYTES);
  }

  DEVICE void start_storing(const Accumulator& total, const Tile& tile) const {
    const int row = tile.row + warp * 16;
    if (row >= (SWAPPED ? p.out.columns : p.out.rows)) return;
    scatter(total);
    if (splits > 1) barrier_wait_for_cluster(barrier, 0);
    __syncwarp();  // the warp's own pieces are in the inbox
    u32 pieces = inbox;
    ROLLED for (int i = first_owned; i < PIECES; i += splits, pieces += splits * PIECE_BYTES)
      add_and_store(pieces, tile.batch, row, tile.column + i * PIECE_COLUMNS);
    __syncwarp();  // the inbox is read, so the next tile may fill it
  }
  DEVICE void continue_storing(const Accumulator&, int) const {}
  DEVICE void close(const Accumulator&) const {}

  // An inbox holds its owner's pieces in turn, each as every split sent it.
  DEVICE void scatter(const Accumulator& total) const {
    int owner = first_owner;
    UNROLL for (int i = 0; i < PIECES; ++i, owner = owner + 1 == splits ? 0 : owner + 1) {
      const u32 to = inbox + (divide(i, p.splits) * splits + split_index()) * PIECE_BYTES + lane * 16;
      const int rank = cluster_rank(owner, sharer_index());
      UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
        const float* values = total + 4 * (i * FRAGMENTS + f);
        if (owner == split_index()) store_shared4(to + f * FRAGMENT_BYTES, values);
        else send4(in_block(to, rank) + f * FRAGMENT_BYTES, values, in_block(barrier, rank));
      }
    }
  }

  // Lanes read the piece so that each gets four neighbours in the result, and four lanes a whole sector.
  DEVICE void add_and_store(u32 piece, int batch, int row, int column) const {
    const int line = lane / 4, quarter = lane % 4;
    if constexpr (SWAPPED) {
      float v[4] = {-0.f, -0.f, -0.f, -0.f};
      u32 at = piece + quarter % 2 * 256 + line / 2 * 16 + quarter / 2 * 8 + line % 2 * 4;
#pragma unroll 4
      for (int split = 0; split < splits; ++split, at += PIECE_BYTES)
        UNROLL for (int i = 0; i < 4; ++i) v[i] += load_shared(at + i * 64);
      store_four(p.out, batch, column + line, row + quarter * 4, v);
    } else {
      float upper[4] = {-0.f, -0.f, -0.f, -0.f}, lower[4] = {-0.f, -0.f, -0.f, -0.f};
      u32 at = piece + quarter / 2 * FRAGMENT_BYTES + line * 64 + quarter % 2 * 32;
#pragma unroll 2
      for (int split = 0; split < splits; ++split, at += PIECE_BYTES)
        UNROLL for (int i = 0; i < 4; i += 2) {
          const float4 v = load_shared4(at + i * 8);
          upper[i] += v.x, upper[i + 1] += v.y, lower[i] += v.z, lower[i + 1] += v.w;
        }
      store_four(p.out, batch, row + line, column + quarter * 4, upper);
      store_four(p.out, batch, row + line + 8, column + quarter * 4, lower);
    }
  }
};
