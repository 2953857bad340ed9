// The threads of lu_panel.cu each hold one row in registers.
//
// Registers cannot be indexed by the column, so the row rotates: the current column is always first, and a finished one
// goes to the end. After `width` eliminations, column c is at WIDTH - width + c.
#pragma once
#include "linalg/scalars.cuh"

using Row = Number[WIDTH];

// row = row - factor * line, rotated. The line is 0 in finished columns.
DEVICE void eliminate(Row& row, Number factor, const Line<WIDTH>& line, Number finished) {
  UNROLL for (int i = 1; i < WIDTH; ++i) row[i - 1] = fused(-factor, line.numbers[i], row[i]);
  row[WIDTH - 1] = finished;
}

// Moves a warp's rows to and from memory, coalesced in runs of 128 bytes. Each lane names its row; negative is none.
struct RowMover {
  static constexpr int RUN = 128 / sizeof(Number), ROWS_AT_ONCE = 32 / RUN;
  using Tile = Number[32][RUN + 1];
  static_assert(THREADS / 32 * sizeof(Tile) <= SHARED_BYTES);

  const PanelParams& p;
  Tile& tile;
  const int lane = lane_index(), across = lane % RUN;

  DEVICE RowMover(const PanelParams& p, char* memory) : p(p), tile(reinterpret_cast<Tile*>(memory)[threadIdx.x / 32]) {}
  DEVICE int holder(int i) const { return i * ROWS_AT_ONCE + lane / RUN; }

  DEVICE void load(Row& row, int own) const {
    UNROLL for (int i = 0; i < RUN; ++i) {
      const int from = __shfl_sync(~0u, own, holder(i));
      UNROLL for (int first = 0; first < WIDTH; first += RUN)
        row[first + i] = from >= 0 && first + across < p.width ? entry(p.data, p.pitch, from, first + across) : Number{};
    }
    UNROLL for (int first = 0; first < WIDTH; first += RUN) {
      UNROLL for (int i = 0; i < RUN; ++i) tile[holder(i)][across] = row[first + i];
      __syncwarp();  // the whole warp: the tile is written
      UNROLL for (int i = 0; i < RUN; ++i) row[first + i] = tile[lane][i];
      __syncwarp();  // the whole warp: the tile is read
    }
  }

  DEVICE void store(const Row& row, int own) const {
    UNROLL for (int first = 0; first < WIDTH; first += RUN) {
      UNROLL for (int i = 0; i < RUN; ++i) tile[lane][i] = row[first + i];
      __syncwarp();  // the whole warp: the tile is written
      const int column = first + across - (WIDTH - p.width);
      UNROLL for (int i = 0; i < RUN; ++i) {
        const int to = __shfl_sync(~0u, own, holder(i));
        const Number value = tile[holder(i)][across];
        if (to >= 0 && column >= 0) entry(p.data, p.pitch, to, column) = value;
      }
      __syncwarp();  // the whole warp: the tile is read
    }
  }
};
