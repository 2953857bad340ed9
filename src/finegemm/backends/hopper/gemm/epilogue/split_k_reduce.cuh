// The epilogue that reduces a split K through DSMEM. Split or not, it stores results of any type and strides.
//
// A warp's 16 rows are cut into pieces, each owned by one of the CTAs that split K. The warp sends each piece to the
// `partials` buffer of the same warp in the owner, which adds them in the order of K and stores the sums. With K split,
// a cluster has only one tile, so the buffers and barriers are used once.
#pragma once
#include "gemm/pipeline.cuh"

using Quad = float[4];  // neighbours in a row of the result

struct SplitKReduce {
  static constexpr int SLICES = 0;
  // A fragment is 16 rows by 8 columns, in the accumulator's layout: 16 bytes a lane.
  static constexpr int FRAGMENT_BYTES = 512, FRAGMENTS = PIECE_COLUMNS / 8, PIECE_BYTES = FRAGMENTS * FRAGMENT_BYTES;
  static constexpr int PIECES = BLOCK_N / PIECE_COLUMNS;
  static constexpr int ROUND = PIECES < UNSPLIT_PIECES ? PIECES : UNSPLIT_PIECES;  // the buffer's, if K is not split

  const GemmParams& p;
  const u32 partials;
  // The warp's first lane arrives, with the bytes to expect. It keeps the warp from adding partials that are still on
  // their way.
  const u32 barrier;
  const int warp, lane = lane_index(), splits = CAN_SPLIT ? p.splits.value : 1;
  // Piece i belongs to CTA (i + warp) % splits.
  const int first_owner = CAN_SPLIT ? remainder(warp, p.splits) : 0;
  const int first_owned = CAN_SPLIT ? split_index() - first_owner + (split_index() < first_owner ? splits : 0) : 0;
  const int owned = CAN_SPLIT ? divide(PIECES - first_owned + splits - 1, p.splits) : PIECES;
  // From one owned piece to the next, in the result.
  const int rows_apart = SWAPPED ? splits * PIECE_COLUMNS : 0, columns_apart = SWAPPED ? 0 : splits * PIECE_COLUMNS;
  const i64 bytes_apart = rows_apart * p.out.at.row_stride + columns_apart * p.out.at.column_stride;
  const int vector_type = early(p.out.vectors && !p.out.accumulate ? p.out.type : -1);  // -1: store_carefully()

  // Where this lane's first quad goes.
  char* target;
  int rows_left, columns_left;
  bool has_rows;

  DEVICE SplitKReduce(const GemmParams& p, const Ring& ring, int warp)
      : p(p), partials(ring.warp_buffer(warp)), barrier(ring.warp_barrier(warp)), warp(warp) {
    if (splits > 1 && lane == 0) barrier_arrive_expecting(barrier, owned * (splits - 1) * PIECE_BYTES);
  }

  // Works out the addresses before the mainloop, while the first loads are on their way.
  DEVICE void expect(const Tile& tile) {
    const int down = tile.row + warp * 16, across = tile.column + first_owned * PIECE_COLUMNS;
    const int row = (SWAPPED ? across : down) + lane / 4, column = (SWAPPED ? down : across) + lane % 4 * 4;
    target = element(p.out.at, tile.batch, row, column);
    const int rows = RAGGED_ROWS ? (SWAPPED ? tile.column : tile.row) + tile.extent : p.out.rows;
    rows_left = rows - row, columns_left = p.out.columns - column;
    has_rows = down < (SWAPPED ? p.out.columns : rows);
    asm volatile("" : "+l"(target), "+r"(rows_left), "+r"(columns_left));
  }

  DEVICE void start_storing(const Accumulator& total, const Tile&) const {
    if (!has_rows) return;
    int done = 0;
    ROLLED do {
      if (splits == 1) {
        UNROLL for (int i = 0; i < PIECES; ++i)
          if (i - i % ROUND == done) keep(partials + i % ROUND * PIECE_BYTES, total + 4 * FRAGMENTS * i);
      } else {
        scatter(total);
        barrier_wait_for_cluster(barrier, 0);
      }
      __syncwarp();  // the whole warp: its own pieces are in `partials`
      const int end = ROUND < PIECES && splits == 1 ? min(done + ROUND, PIECES) : owned, odd = (end - done) % 2;
      if (UNLIKELY(vector_type < 0)) {
        ROLLED for (int piece = done; piece < end; ++piece) store_carefully(piece);
      } else {
        // Two at a time, so that the loads of both are in flight together.
        if (odd) store_vectors<1>(done);
        if (PIECES > 1) ROLLED for (int first = done + odd; first < end; first += 2) store_vectors<2>(first);
      }
      __syncwarp();  // the whole warp: the partials are read, so the next ones may overwrite them
      done = end;
    } while (ROUND < PIECES && done < owned);
  }
  DEVICE void continue_storing(const Accumulator&, int) const {}
  DEVICE void keep_pace() const {}
  DEVICE void close(const Accumulator&) const {}

  // Where in a piece a lane's values of a fragment lie. The XOR spares the reader bank conflicts.
  DEVICE static u32 place(int fragment, int lane) { return fragment * FRAGMENT_BYTES + (lane ^ fragment) * 16; }
  DEVICE void keep(u32 piece, const float* values) const {
    UNROLL for (int f = 0; f < FRAGMENTS; ++f) store_shared4(piece + place(f, lane), values + 4 * f);
  }

  // An owner's buffer holds its pieces one after another, and for each piece the partial of every split.
  DEVICE void scatter(const Accumulator& total) const {
    int owner = first_owner;
    UNROLL for (int i = 0; i < PIECES; ++i, owner = owner + 1 == splits ? 0 : owner + 1) {
      const u32 to = partials + (divide(i, p.splits) * splits + split_index()) * PIECE_BYTES;
      const float* values = total + 4 * FRAGMENTS * i;
      const int rank = cluster_rank(owner, multicast_index());
      if (owner == split_index()) {
        keep(to, values);
      } else {
        UNROLL for (int f = 0; f < FRAGMENTS; ++f)
          send4(in_cta(to, rank) + place(f, lane), values + 4 * f, in_cta(barrier, rank));
      }
    }
  }

  // A lane's values of COUNT owned pieces. It has a quad in each, and unless SWAPPED one more 8 rows down.
  template <int COUNT> struct Sums { Quad quads[COUNT][FRAGMENTS]; };

  template <int COUNT> DEVICE Sums<COUNT> add_splits(int first) const {
    Sums<COUNT> sums;
    const int line = lane / 4, quarter = lane % 4;
    UNROLL for (int i = 0; i < 4 * FRAGMENTS * COUNT; ++i) sums.quads[i / 4 / FRAGMENTS][i / 4 % FRAGMENTS][i % 4] = -0.f;
    u32 piece = partials + (ROUND < PIECES && splits == 1 ? first % ROUND : first * splits) * PIECE_BYTES;
#pragma unroll SWAPPED ? 4 : 1
    for (int split = 0; split < splits; ++split, piece += PIECE_BYTES)
      UNROLL for (int j = 0; j < COUNT; ++j) {
        const u32 at = piece + j * splits * PIECE_BYTES;
        Quad* quads = sums.quads[j];
        if constexpr (SWAPPED) {
          UNROLL for (int i = 0; i < 4; ++i)
            quads[0][i] += load_shared(at + place(0, (quarter % 2 * 4 + i) * 4 + line / 2) + quarter / 2 * 8 + line % 2 * 4);
        } else {
          UNROLL for (int i = 0; i < 4; i += 2) {
            const float4 v = load_shared4(at + place(quarter / 2, line * 4 + quarter % 2 * 2 + i / 2));
            quads[0][i] += v.x, quads[0][i + 1] += v.y, quads[1][i] += v.z, quads[1][i + 1] += v.w;
          }
        }
      }
    return sums;
  }

  // Calls visit(quad, its address, how many of its values lie in the result).
  template <int COUNT, class Visit> DEVICE void for_each_quad(Sums<COUNT>& sums, int first, Visit visit) const {
    UNROLL for (int j = 0; j < COUNT; ++j)
      UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
        const int piece = first + j;
        const int count = piece * rows_apart + 8 * f < rows_left ? columns_left - piece * columns_apart : 0;
        visit(sums.quads[j][f], target + piece * bytes_apart + 8 * f * p.out.at.row_stride, count);
      }
  }

  template <int COUNT> DEVICE void store_vectors(int first) const {
    auto sums = add_splits<COUNT>(first);
    const auto store_as = [&](int type) {
      for_each_quad(sums, first, [&](Quad& v, char* at, int count) { store_four(at, v, type, count > 0); });
    };
    vector_type == BFLOAT16 ? store_as(BFLOAT16) : vector_type == FLOAT16 ? store_as(FLOAT16) : store_as(FLOAT32);
  }

  DEVICE void store_carefully(int first) const {
    const i64 stride = p.out.at.column_stride;
    auto sums = add_splits<1>(first);
    if (p.out.accumulate)
      for_each_quad(sums, first, [&](Quad& v, char* at, int count) {
        UNROLL for (int i = 0; i < 4; ++i) v[i] += load_number(at + i * stride, p.out.type, i < count);
      });
    for_each_quad(sums, first, [&](Quad& v, char* at, int count) {
      UNROLL for (int i = 0; i < 4; ++i) store_number(at + i * stride, v[i], p.out.type, i < count);
    });
  }
};
