// A x and |A||x| in one pass over A, for a few columns x. A CTA takes some rows and one column. The lanes of a warp
// follow A's contiguous axis, and the CTAs of the same rows are neighbours, so they find A in L2.
#include "linalg/scalars.cuh"

constexpr int SUMS = 8;  // of a thread: loads in flight, and shorter chains of roundings

DEVICE Real absolute(Number a) { return IS_COMPLEX ? hypot(real_part(a), imaginary_part(a)) : fabs(real_part(a)); }

extern "C" __global__ __launch_bounds__(THREADS) void KERNEL_NAME(const __grid_constant__ Params p) {
  __shared__ Number products[THREADS];
  __shared__ Real bounds[THREADS];
  const int lanes = THREADS / p.cta_rows;  // threads that sum one row
  const bool along_rows = p.cta_rows < 32;
  const int own = along_rows ? threadIdx.x / lanes : threadIdx.x % p.cta_rows;
  const int lane = along_rows ? threadIdx.x % lanes : threadIdx.x / p.cta_rows;
  const int row = blockIdx.x / p.count * p.cta_rows + own, column = blockIdx.x % p.count;
  const char* const a = p.a + min(row, p.rows - 1) * p.row_stride;
  const Number* const x = reinterpret_cast<const Number*>(p.x) + i64(column) * p.terms;

  Number product[SUMS] = {};
  Real bound[SUMS] = {};
  for (int first = lane; first < p.terms; first += SUMS * lanes) {
    Number left[SUMS] = {}, right[SUMS] = {};
    UNROLL for (int i = 0; i < SUMS; ++i)
      if (const int k = first + i * lanes; k < p.terms)
        left[i] = *reinterpret_cast<const Number*>(a + k * p.column_stride), right[i] = x[k];
    UNROLL for (int i = 0; i < SUMS; ++i) {
      product[i] = fused(p.conjugated ? conjugate(left[i]) : left[i], right[i], product[i]);
      bound[i] = fused(absolute(left[i]), absolute(right[i]), bound[i]);
    }
  }
  UNROLL for (int i = 1; i < SUMS; ++i) product[0] = product[0] + product[i], bound[0] += bound[i];
  products[own * lanes + lane] = product[0], bounds[own * lanes + lane] = bound[0];
  __syncthreads();  // all threads: the partial sums are there

  if (lane != 0 || row >= p.rows) return;
  for (int i = own * lanes + 1; i < (own + 1) * lanes; ++i)
    product[0] = product[0] + products[i], bound[0] += bounds[i];
  const i64 pitch = 2 * p.count * sizeof(Number);
  entry(p.out, pitch, row, column) = product[0];
  entry(p.out, pitch, row, p.count + column) = as_number(bound[0]);
}
