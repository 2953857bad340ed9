// Applies a panel's row swaps to other columns, but puts the new top rows into `top`. Row i of the result is row
// order[i]. A row that leaves from below the top is always replaced by one of the old top rows, which nothing writes.
#include "linalg/scalars.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void KERNEL_NAME(const __grid_constant__ Params p) {
  const int* const order = reinterpret_cast<const int*>(p.order);
  const int row = blockIdx.y, from = order[row], refill = from >= p.count ? order[from] : -1;
  const int first = blockIdx.x * THREADS * EACH + threadIdx.x;
  Number taken[EACH], refills[EACH];
  UNROLL for (int i = 0; i < EACH; ++i) {
    const int column = min(first + i * THREADS, p.columns - 1);
    taken[i] = entry(p.data, p.pitch, from, column);
    if (refill >= 0) refills[i] = entry(p.data, p.pitch, refill, column);
  }
  UNROLL for (int i = 0; i < EACH; ++i) {
    const int column = first + i * THREADS;
    if (column >= p.columns) break;
    entry(p.top, i64(p.columns) * sizeof(Number), row, column) = taken[i];
    if (refill >= 0) entry(p.data, p.pitch, from, column) = refills[i];
  }
}
