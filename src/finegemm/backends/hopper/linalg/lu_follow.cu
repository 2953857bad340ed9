// After lu_panel.cu, the panel's other columns follow the subpanel's row swaps, and some of those to its right get
// their rows of U. A thread takes one of the subpanel's top rows in one column.
//
// `moves` says where each top row comes from, and then where each old top row goes.
#include "linalg/scalars.cuh"

constexpr int COLUMNS = THREADS / WIDTH;

extern "C" __global__ __launch_bounds__(THREADS) void KERNEL_NAME(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) char memory[];
  auto& lower = *reinterpret_cast<Number(*)[WIDTH][WIDTH + 1]>(memory);
  auto& solved = *reinterpret_cast<Number(*)[WIDTH][COLUMNS]>(memory + sizeof(lower));
  static_assert(sizeof(lower) + sizeof(solved) <= SHARED_BYTES);
  const int* const moves = reinterpret_cast<const int*>(p.moves);
  const int row = threadIdx.x / COLUMNS, across = threadIdx.x % COLUMNS;
  const int first = blockIdx.x * COLUMNS - p.left, column = first + across;  // counted from the subpanel's first
  const bool exists = row < p.width && (column < 0 || (column >= p.width && column < p.right));
  const bool solves = first + COLUMNS > p.width && first < p.solved;

  Number value{}, displaced{};
  const int to = exists ? moves[WIDTH + row] : 0;
  if (exists) value = entry(p.data, p.pitch, moves[row], column), displaced = entry(p.data, p.pitch, row, column);
  if (solves && row < p.width)
    UNROLL for (int i = 0; i < WIDTH; i += COLUMNS)
      if (i + across < row) lower[row][i + across] = entry(p.data, p.pitch, row, i + across);
  __syncthreads();  // every thread: all of these columns' values are read before any is overwritten
  if (to >= p.width) entry(p.data, p.pitch, to, column) = displaced;

  ROLLED for (int k = 0; solves && k + 1 < p.width; ++k) {
    if (row == k) solved[k][across] = value;
    __syncthreads();  // every thread: row k is final
    if (exists && row > k && column >= 0 && column < p.solved) value = fused(-lower[row][k], solved[k][across], value);
  }
  if (exists) entry(p.data, p.pitch, row, column) = value;
}
