// The roots of secular equations, as backends/panels.py defines them. WIDTH threads share each root's sums.
//
// It bisects on the offset's bits, so 63 rounds find it to the last one, however close the root is to its pole.
#include "linalg/scalars.cuh"

static_assert(sizeof(Real) == 8);

// Of the terms term(i), in every thread of a root.
template <class Term> DEVICE Real sum_of(int count, Term term) {
  Real sum = 0;
  _Pragma("unroll 4") for (int i = threadIdx.x % WIDTH; i < count; i += WIDTH) sum += term(i);
  UNROLL for (int mask = 1; mask < WIDTH; mask *= 2) sum += __shfl_xor_sync(~0u, sum, mask);
  return sum;
}

extern "C" __global__ __launch_bounds__(THREADS) void KERNEL_NAME(const __grid_constant__ Params p) {
  const int index = min(blockIdx.x * (THREADS / WIDTH) + threadIdx.x / WIDTH, p.roots - 1), j = index % p.side;
  const Real* const poles = reinterpret_cast<Real*>(p.poles) + (index - j);
  const Real* const weights = reinterpret_cast<Real*>(p.weights) + (index - j);
  const auto secular = [&](int origin, Real offset) {
    const Real pole = poles[origin];
    return 1 + sum_of(p.side, [&](int i) { return weights[i] / (fma(Real(i - origin), POLE_GAP, poles[i] - pole) - offset); });
  };

  const Real total = sum_of(p.side, [&](int i) { return weights[i]; });
  const Real half_gap = j + 1 < p.side ? (poles[j + 1] - poles[j] + POLE_GAP) / 2 : 2 * total;
  const bool is_nearer_the_next = (secular(j, half_gap) < 0) & (j + 1 < p.side);
  const Real sign = is_nearer_the_next ? -1 : 1;
  i64 low = 0, high = __double_as_longlong(half_gap);  // the offset's magnitude is in (low, high]
  ROLLED for (int round = 0; round < 63; ++round) {
    const i64 middle = high - (high - low) / 2;
    (sign * secular(j + is_nearer_the_next, sign * __longlong_as_double(middle)) < 0 ? low : high) = middle;
  }
  if (threadIdx.x % WIDTH == 0) reinterpret_cast<Real*>(p.offsets)[index] = sign * __longlong_as_double(high);
}
