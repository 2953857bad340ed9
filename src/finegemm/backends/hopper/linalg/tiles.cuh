// Square tiles that a CTA multiplies, and solves with, in any type of Number.
#pragma once
#include "linalg/scalars.cuh"

static_assert(TILE == 64 && THREADS == 256);

using Tile = Number[TILE][TILE + 4];

// A matrix in global memory. What lies outside it reads as 0.
struct View {
  Matrices at;
  int rows, columns;
};

// A thread's values of a tile, in the FP64 tensor cores' layout. Eight lanes of one warp hold a row.
struct Piece {
  Number at[2][8];

  DEVICE static int row(int i) { return threadIdx.x / 32 * 8 + lane_index() % 4 * 2 + i; }
  DEVICE static int column(int j) { return 8 * j + lane_index() / 4; }
  template <class Visit> DEVICE void each(Visit visit) {
    UNROLL for (int j = 0; j < 8; ++j) UNROLL for (int i = 0; i < 2; ++i) visit(at[i][j], row(i), column(j));
  }
  template <class Visit> DEVICE void each_place(const View& matrix, int down, int across, Visit visit) {
    const int top = down * TILE + row(0), left = across * TILE + column(0);
    UNROLL for (int i = 0; i < 2; ++i) {
      char* place = element(matrix.at, 0, top + i, left);
      const int columns_left = top + i < matrix.rows ? matrix.columns - left : 0;
      UNROLL for (int j = 0; j < 8; ++j, place += 8 * matrix.at.column_stride)
        visit(at[i][j], *reinterpret_cast<Number*>(place), 8 * j < columns_left);
    }
  }

  DEVICE Piece(const View& matrix, int down, int across) {
    each_place(matrix, down, across, [](Number& value, Number& place, bool exists) { value = exists ? place : Number{}; });
  }
  DEVICE Piece(const Tile& tile) {
    each([&](Number& value, int row, int column) { value = tile[row][column]; });
  }
  DEVICE void store(const View& matrix, int down, int across) {
    each_place(matrix, down, across, [](Number& value, Number& place, bool exists) { if (exists) place = value; });
  }
  DEVICE void stage(Tile& tile, bool strictly_lower = false, bool conjugated = false) {
    each([&](Number& value, int row, int column) {
      tile[row][column] = strictly_lower && column >= row ? Number{} : conjugated ? conjugate(value) : value;
    });
  }

  // Subtracts a b^H.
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

  // Multiplies by the inverse of a lower triangle's conjugate transpose. `strict` is zero on and above its diagonal.
  template <class Reciprocal> DEVICE void solve(const Tile& strict, Reciprocal of_diagonal) {
    UNROLL for (int j = 0; j < 8; ++j) {
      const auto reciprocal = of_diagonal(column(j));
      _Pragma("unroll 4") for (int c = 0; c < 8; ++c) {
        Number solved[2];
        UNROLL for (int i = 0; i < 2; ++i) solved[i] = from_lane(at[i][j] * reciprocal, 4 * c + lane_index() % 4);
        UNROLL for (int later = j; later < 8; ++later)
          UNROLL for (int i = 0; i < 2; ++i)
            at[i][later] = fused(-solved[i], conjugate(strict[column(later)][8 * j + c]), at[i][later]);
      }
      UNROLL for (int i = 0; i < 2; ++i) at[i][j] = at[i][j] * reciprocal;
    }
  }
};
