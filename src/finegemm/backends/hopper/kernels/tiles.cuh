// Square tiles that a block multiplies, and solves with, in any type of Number.
#pragma once
#include "scalars.cuh"

static_assert(TILE == 64 && THREADS == 256);

using Tile = Number[TILE][TILE + 4];

// A matrix in global memory. What lies outside it reads as 0.
struct View {
  Matrices at;
  int rows, columns;

  DEVICE bool has(int row, int column) const { return row < rows && column < columns; }
  DEVICE Number& operator()(int row, int column) const { return *reinterpret_cast<Number*>(element(at, 0, row, column)); }
};

// A thread's share of a tile, as the FP64 tensor cores have it. Eight lanes of one warp hold a row.
struct Piece {
  Number at[2][8];

  DEVICE static int row(int i) { return threadIdx.x / 32 * 8 + lane_index() % 4 * 2 + i; }
  DEVICE static int column(int j) { return 8 * j + lane_index() / 4; }
  template <class Visit> DEVICE void each(Visit visit) {
    UNROLL for (int j = 0; j < 8; ++j) UNROLL for (int i = 0; i < 2; ++i) visit(at[i][j], row(i), column(j));
  }

  DEVICE Piece(const View& matrix, int down, int across) {
    each([&](Number& value, int row, int column) {
      row += down * TILE, column += across * TILE;
      value = matrix.has(row, column) ? matrix(row, column) : Number{};
    });
  }
  DEVICE void store(const View& matrix, int down, int across) {
    each([&](Number& value, int row, int column) {
      row += down * TILE, column += across * TILE;
      if (matrix.has(row, column)) matrix(row, column) = value;
    });
  }
  DEVICE void stage(Tile& tile, bool conjugated = false) {
    each([&](Number& value, int row, int column) { tile[row][column] = conjugated ? conjugate(value) : value; });
  }

  // Of a b^H.
  DEVICE void subtract_product(const Tile& a, const Tile& b) {
    _Pragma("unroll 2") for (int first = 0; first < TILE; first += 4) subtract_four(at, a, b, first);
  }
  template <class T> DEVICE static void subtract_four(T (&at)[2][8], const Tile& a, const Tile& b, int first) {
    if constexpr (sizeof(Real) == 8 && !IS_COMPLEX) {
      const int k = first + lane_index() % 4;
      const T left = -a[threadIdx.x / 4][k];
      UNROLL for (int j = 0; j < 8; j += 2)
        mma_fp64(at[0][j], at[1][j], at[0][j + 1], at[1][j + 1], b[column(j)][k], b[column(j + 1)][k], left);
    } else {
      UNROLL for (int k = first; k < first + 4; ++k)
        UNROLL for (int j = 0; j < 8; ++j)
          UNROLL for (int i = 0; i < 2; ++i) at[i][j] = fused(-a[row(i)][k], conjugate(b[column(j)][k]), at[i][j]);
    }
  }

  // Column c, which is one of those at j, gets `finished`. Those right of it lose factors * conjugate(right(column)).
  template <class Right> DEVICE void eliminate(int j, int c, const Number (&finished)[2], const Number (&factors)[2], Right right) {
    UNROLL for (int later = 0; later < 8; ++later) {
      if (later < j) continue;
      const Number value = conjugate(right(column(later)));
      UNROLL for (int i = 0; i < 2; ++i)
        if (later > j || column(j) > c) at[i][later] = fused(-factors[i], value, at[i][later]);
    }
    UNROLL for (int i = 0; i < 2; ++i) if (column(j) == c) at[i][j] = finished[i];
  }

  // Times the inverse of the lower triangle's conjugate transpose, whose first `width` columns count.
  template <class Reciprocal> DEVICE void solve(const Tile& lower, int width, Reciprocal of_diagonal) {
    UNROLL for (int j = 0; j < 8; ++j)
      _Pragma("unroll 2") for (int c = 8 * j; c < min(8 * j + 8, width); ++c) {
        Number finished[2];
        UNROLL for (int i = 0; i < 2; ++i) finished[i] = from_lane(at[i][j] * of_diagonal(c), c % 8 * 4 + lane_index() % 4);
        eliminate(j, c, finished, finished, [&](int column) { return lower[column][c]; });
      }
  }
};
