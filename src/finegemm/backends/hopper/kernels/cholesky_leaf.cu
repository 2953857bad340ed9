// Cholesky of up to WIDTH columns. Every block factors the top square for itself, with its first WIDTH threads, while
// its other threads solve for rows below. So no block waits for another. Where a pivot is not positive, NaN follows.
#include "leaf_rows.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void KERNEL_NAME(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) char memory[];
  __shared__ Line<WIDTH> columns[2];  // slow warps still read one while the next is written
  __shared__ bool is_last;
  const int thread = threadIdx.x, below = p.width + blockIdx.x * (THREADS - WIDTH) + thread - WIDTH;
  const bool on_top = thread < WIDTH;
  const int own = on_top ? (thread < p.width ? thread : -1) : (below < p.rows ? below : -1);
  const RowMover mover(p, memory);
  Row row;
  mover.load(row, own);

  ROLLED for (int column = 0; column < p.width; ++column) {
    Line<WIDTH>& line = columns[column % 2];
    const bool has_entry = own >= column;
    if (on_top) line.numbers[(thread - column) & (WIDTH - 1)] = has_entry ? conjugate(row[0]) : Number{};
    __syncthreads();  // every thread: the top square's column is there
    const Real pivot = real_part(line.numbers[0]), scale = rsqrt(pivot);
    const Number finished = has_entry ? (own == column ? Number{pivot} : row[0]) * scale : Number{};
    eliminate(row, has_entry ? finished * scale : Number{}, line, finished);
  }

  // The last block to come stores the top square, since by then all have loaded it. The count ends at 0 again.
  if (thread == 0) {
    __threadfence();
    is_last = atomicInc(reinterpret_cast<u32*>(p.mail), gridDim.x - 1) == gridDim.x - 1;
  }
  if (!on_top) mover.store(row, own);
  __syncthreads();  // every thread: is_last is known
  if (on_top && is_last) mover.store(row, own);
}
