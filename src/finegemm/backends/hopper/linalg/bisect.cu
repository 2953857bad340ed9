// The eigenvalues of a symmetric tridiagonal matrix, by bisection on Sturm counts.
//
// A count is a chain of divisions, so WIDTH threads share an eigenvalue, and cut its interval at as many points at once.
// Eigenvalues that share an interval see the same counts, so they come out in order.
#include "linalg/scalars.cuh"

constexpr Real LEAST_PIVOT = 0x1p-900;  // no square overflows when divided by it
constexpr int ROUNDS = 19;              // 9^19 > 2^60
static_assert(WIDTH == 8 && sizeof(Real) == 8);

extern "C" __global__ __launch_bounds__(THREADS) void KERNEL_NAME(const __grid_constant__ Params p) {
  __shared__ Real diagonal[THREADS], squares[THREADS];
  const int thread = threadIdx.x, index = blockIdx.x * (THREADS / WIDTH) + thread / WIDTH;
  Real high = *reinterpret_cast<Real*>(p.radius), low = -high;  // the eigenvalue is in (low, high]
  ROLLED for (int round = 0; round < ROUNDS; ++round) {
    const Real section = (high - low) / (WIDTH + 1), shift = fma(section, Real(thread % WIDTH + 1), low);
    Real pivot = 1;
    int count = 0;  // of the eigenvalues up to the shift
    ROLLED for (int first = 0; first < p.side; first += THREADS) {
      const int rows = min(p.side - first, THREADS);
      __syncthreads();  // every thread: the last rows are read
      if (thread < rows) {
        diagonal[thread] = reinterpret_cast<Real*>(p.diagonal)[first + thread];
        squares[thread] = reinterpret_cast<Real*>(p.squares)[first + thread];
      }
      __syncthreads();  // every thread: these rows are there
      _Pragma("unroll 4") for (int i = 0; i < rows; ++i) {
        pivot = (diagonal[i] - shift) - squares[i] / pivot;
        pivot = fabs(pivot) < LEAST_PIVOT ? -LEAST_PIVOT : pivot;
        count += pivot < 0;
      }
    }
    int below = count <= index;  // how many of the points lie below the eigenvalue
    UNROLL for (int mask = 1; mask < WIDTH; mask *= 2) below += __shfl_xor_sync(~0u, below, mask);
    if (below < WIDTH) high = fma(section, Real(below + 1), low);
    low = fma(section, Real(below), low);
  }
  if (thread % WIDTH == 0 && index < p.side) reinterpret_cast<Real*>(p.values)[index] = high;
}
