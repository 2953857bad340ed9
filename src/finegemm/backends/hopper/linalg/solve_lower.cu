// B = L^-1 B, for a lower triangle L. A CTA takes TILE columns of B, as the rows of its tiles.
#include "linalg/tiles.cuh"

struct Shared {
  Tile own, other;
  Number reciprocals[TILE];  // of the diagonal, unless IS_UNIT says that it holds ones
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ __launch_bounds__(THREADS, IS_COMPLEX ? 1 : 2) void KERNEL_NAME(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const View lower{{p.lower, 0, p.lower_row_stride, p.lower_column_stride}, p.side, p.side};
  const View sides{{p.b, 0, p.b_column_stride, p.b_row_stride}, p.columns, p.side};
  const int own = blockIdx.x;
  ROLLED for (int across = 0; across * TILE < p.side; ++across) {
    Piece piece(sides, own, across);
    ROLLED for (int k = 0; k <= across; ++k) {
      __syncthreads();  // every thread: the staged tiles are read
      Piece(lower, across, k).stage(shared.other, k == across, true);
      if (k < across) Piece(sides, own, k).stage(shared.own);
      else if (!IS_UNIT && threadIdx.x < TILE) {
        const int corner = k * TILE + threadIdx.x;
        const Number one = as_number(1);
        shared.reciprocals[threadIdx.x] =
            corner < p.side ? one / *reinterpret_cast<Number*>(element(lower.at, 0, corner, corner)) : one;
      }
      __syncthreads();  // every thread: the tiles are staged
      if (k < across) piece.subtract_product(shared.own, shared.other);
    }
    if constexpr (IS_UNIT) piece.solve(shared.other, [](int) { return Real(1); });
    else piece.solve(shared.other, [&](int c) { return shared.reciprocals[c]; });
    piece.store(sides, own, across);
  }
}
