// Cholesky of a subpanel of up to WIDTH columns, in square tiles from left to right. A CTA has one row of tiles.
//
// The top CTAs also factor the tiles on the diagonal, and announce how many of their tiles are finished. A CTA waits
// only for those that started before it, so any number may run at a time. A pivot that is not positive gives NaN.
#include "linalg/tiles.cuh"

struct Mailbox {
  u32 started;                 // ends each launch at 0 again
  int finished[WIDTH / TILE];  // counted from the launch's first tag
};

struct Shared {
  Tile own, other, diagonal;  // the last only spares registers
  Number columns[2][TILE];  // slow warps still read one while the next is written
  Real pivots[TILE], reciprocals[TILE];
  int index;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// 1 / sqrt(square), as if rounded once, but with less latency than sqrt and a division.
DEVICE Real reciprocal_root(Real square) {
  const Real rough = rsqrt(square);
  return sizeof(Real) == 8 ? rough : fma(fma(-square * rough, rough, Real(1)), rough / 2, rough);
}

// Columns are scaled only once eight are finished, which keeps that off the critical path from one pivot to the next.
DEVICE void factor(Piece& piece, Shared& shared, int width) {
  UNROLL for (int j = 0; j < 8; ++j) {
    Real own_scale = 0;
    ROLLED for (int c = 8 * j; c < min(8 * j + 8, width); ++c) {
      Number(&below)[TILE] = shared.columns[c & 1];
      if (Piece::column(j) == c)
        UNROLL for (int i = 0; i < 2; ++i) {
          below[Piece::row(i)] = Piece::row(i) > c ? piece.at[i][j] : Number{};
          if (Piece::row(i) == c) shared.pivots[c] = real_part(piece.at[i][j]);
        }
      __syncthreads();  // every thread: the column is there
      const Real scale = reciprocal_root(shared.pivots[c]);
      if (Piece::column(j) == c) own_scale = scale;
      UNROLL for (int i = 0; i < 2; ++i) {
        const Number factor = below[Piece::row(i)] * scale * scale;
        UNROLL for (int later = j; later < 8; ++later)
          piece.at[i][later] = fused(-factor, conjugate(below[Piece::column(later)]), piece.at[i][later]);
      }
    }
    const Real pivot = shared.pivots[Piece::column(j)], rough = pivot * own_scale;
    const Real root = fma(fma(-rough, rough, pivot), own_scale / 2, rough);
    UNROLL for (int i = 0; i < 2; ++i)
      piece.at[i][j] = Piece::row(i) == Piece::column(j) ? as_number(root) : piece.at[i][j] * own_scale;
  }
}

extern "C" __global__ __launch_bounds__(THREADS, IS_COMPLEX ? 1 : 2) void KERNEL_NAME(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) char memory[];
  Shared& shared = kept(*reinterpret_cast<Shared*>(memory));
  Mailbox& mail = *reinterpret_cast<Mailbox*>(p.mail);
  const View subpanel{{p.data, 0, p.pitch, sizeof(Number)}, p.rows, p.width};
  if (threadIdx.x == 0) shared.index = atomicInc(&mail.started, gridDim.x - 1);
  __syncthreads();  // every thread: the CTA's index is there
  const int own = shared.index, tiles = (p.width + TILE - 1) / TILE;
  const bool on_top = own < tiles;

  const auto announce = [&](int across) {
    if (threadIdx.x == 0) store_releasing(&mail.finished[own], p.first_tag + across);
  };
  if (on_top) Piece(subpanel, own, own).stage(shared.diagonal);
  ROLLED for (int across = 0; across < min(own, tiles); ++across) {
    Piece piece(subpanel, own, across);
    ROLLED for (int k = 0; k <= across; ++k) {
      if (threadIdx.x == 0) while (load_acquiring(&mail.finished[across]) < p.first_tag + k);
      __syncthreads();  // every thread: that tile is finished, and the staged ones are read
      const int corner = k * TILE + threadIdx.x % TILE;
      const Real pivot = k == across && corner < p.width ? real_part(entry(p.data, p.pitch, corner, corner)) : 1;
      Piece(subpanel, across, k).stage(shared.other, k == across);
      if (k < across) Piece(subpanel, own, k).stage(shared.own);
      else if (threadIdx.x < TILE) shared.reciprocals[threadIdx.x] = 1 / pivot;
      __syncthreads();  // every thread: the tiles are staged
      if (k < across) piece.subtract_product(shared.own, shared.other);
    }
    piece.solve(shared.other, [&](int c) { return shared.reciprocals[c]; });
    piece.store(subpanel, own, across);
    if (!on_top) continue;
    piece.stage(shared.own);
    __syncthreads();  // every thread: the tile is stored, and staged
    Piece diagonal(shared.diagonal);
    diagonal.subtract_product(shared.own, shared.own);
    diagonal.stage(shared.diagonal);
    announce(across);  // quicker now that the stores have arrived
  }
  if (!on_top) return;
  Piece diagonal(shared.diagonal);
  factor(diagonal, shared, p.width - own * TILE);
  diagonal.store(subpanel, own, own);
  __syncthreads();  // every thread: the tile is stored
  announce(own);
}
