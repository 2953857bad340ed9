// Reduces a Hermitian band matrix, with WIDTH diagonals below the main one, to tridiagonal form by bulge chasing.
//
// Sweep s clears column s, and chases the resulting bulge down the band. Its step k works on the WIDTH rows from
// s + 1 + k WIDTH: on their square on the diagonal, and on the square left of that. So it may start once step k + 1 of
// the sweep before has finished. The CTAs take the sweeps in turn, and wait for each other in a cooperative launch.
#include "linalg/reflector.cuh"

static_assert(WIDTH == 64);  // a lane of the first warp has two entries of a vector
constexpr int STRIPS = THREADS / WIDTH, COLUMNS = WIDTH / STRIPS, ALL_STEPS = 1 << 30;

struct Shared {
  Number left[WIDTH][WIDTH + 1], square[WIDTH][WIDTH + 1];  // to read them transposed
  Number left_sums[STRIPS][WIDTH], square_sums[STRIPS][WIDTH];
  Number x[WIDTH], v[WIDTH], w[WIDTH], z[WIDTH], tau, beta;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A column is stored from the diagonal down, with room for the bulge. Zeros follow the matrix, so no step is cut short.
DEVICE Number& in_band(const Params& p, int row, int column) {
  return entry(p.band, 2 * WIDTH * sizeof(Number), column, row - column);
}

DEVICE Real over_the_warp(Real sum) {
  UNROLL for (int mask = 1; mask < 32; mask *= 2) sum += __shfl_xor_sync(~0u, sum, mask);
  return sum;
}

DEVICE Number over_the_strips(const Number (&sums)[STRIPS][WIDTH], int i) {
  Number sum = sums[0][i];
  UNROLL for (int strip = 1; strip < STRIPS; ++strip) sum = sum + sums[strip][i];
  return sum;
}

// The first warp finds the H = I - tau v v^H for which H^H x = (beta, 0).
DEVICE void find_reflector(Shared& shared, int lane) {
  const Number upper = lane ? shared.x[lane] : Number{}, lower = shared.x[lane + 32];
  const Reflector h(shared.x[0], over_the_warp(real_part(conjugate(upper) * upper + conjugate(lower) * lower)));
  shared.v[lane] = lane ? upper * h.scale : as_number(1);
  shared.v[lane + 32] = lower * h.scale;
  if (lane == 0) shared.tau = h.tau, shared.beta = h.beta;
}

// The first warp finds the w for which H^H square H = square - w v^H - v w^H, from the sums of square v.
DEVICE void find_w(Shared& shared, int lane) {
  const Number tau = shared.tau, v[2] = {shared.v[lane], shared.v[lane + 32]};
  const Number image[2] = {over_the_strips(shared.square_sums, lane), over_the_strips(shared.square_sums, lane + 32)};
  const Real form = over_the_warp(real_part(conjugate(v[0]) * image[0] + conjugate(v[1]) * image[1]));
  UNROLL for (int i = 0; i < 2; ++i)
    shared.w[lane + 32 * i] = tau * image[i] - v[i] * (real_part(conjugate(tau) * tau) * form / 2);
}

// A thread has a strip of one row of each square. A sweep's first step has only the sweep's column in `left`.
DEVICE void step(const Params& p, Shared& shared, int top, bool is_first) {
  const int thread = threadIdx.x, own = thread % WIDTH, strip = thread / WIDTH, start = strip * COLUMNS;
  const int left_width = is_first ? 1 : WIDTH, corner = top - left_width;
  Number left[COLUMNS], square[COLUMNS], left_sum{}, square_sum{};
  UNROLL for (int i = 0; i < COLUMNS; ++i) {
    left[i] = start + i < left_width ? in_band(p, top + own, corner + start + i) : Number{};
    square[i] = start + i <= own ? in_band(p, top + own, top + start + i) : Number{};
  }
  UNROLL for (int i = 0; i < COLUMNS; ++i) shared.square[own][start + i] = square[i];
  if (!is_first) UNROLL for (int i = 0; i < COLUMNS; ++i) left_sum = fused(left[i], shared.v[start + i], left_sum);
  shared.left_sums[strip][own] = left_sum;
  __syncthreads();  // every thread: the square's lower half and the sums of left v are there

  if (!is_first) {  // the last step's reflector, from the right, makes the bulge
    const Number amount = -shared.tau * over_the_strips(shared.left_sums, own);
    UNROLL for (int i = 0; i < COLUMNS; ++i) left[i] = fused(amount, conjugate(shared.v[start + i]), left[i]);
  }
  if (strip == 0) shared.x[own] = left[0];
  UNROLL for (int i = 0; i < COLUMNS; ++i) {
    shared.left[own][start + i] = left[i];
    if (start + i > own) square[i] = conjugate(shared.square[start + i][own]);
    if (start + i == own) square[i] = as_number(real_part(square[i]));
  }
  __syncthreads();  // every thread: the bulge is there, and the last reflector and its sums are read
  if (thread < 32) find_reflector(shared, thread);
  __syncthreads();  // every thread: the new reflector is there

  left_sum = Number{};
  UNROLL for (int i = 0; i < COLUMNS; ++i) {
    left_sum = fused(conjugate(shared.v[start + i]), shared.left[start + i][own], left_sum);
    square_sum = fused(square[i], shared.v[start + i], square_sum);
  }
  shared.left_sums[strip][own] = left_sum, shared.square_sums[strip][own] = square_sum;
  __syncthreads();  // every thread: the sums of v^H left and of square v are there
  if (thread < 32) find_w(shared, thread);
  if (strip == 1) shared.z[own] = conjugate(shared.tau) * over_the_strips(shared.left_sums, own);
  __syncthreads();  // every thread: w is there, and the z for which H^H left = left - v z^T

  const Number v = shared.v[own], w = shared.w[own], cleared = own ? Number{} : shared.beta;
  UNROLL for (int i = 0; i < COLUMNS; ++i) {
    const int column = start + i;
    left[i] = column ? fused(-v, shared.z[column], left[i]) : cleared;
    square[i] = square[i] - fused(v, conjugate(shared.w[column]), w * conjugate(shared.v[column]));
  }
  UNROLL for (int i = 0; i < COLUMNS; ++i) {
    if (start + i < left_width) in_band(p, top + own, corner + start + i) = left[i];
    if (start + i <= own) in_band(p, top + own, top + start + i) = square[i];
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void KERNEL_NAME(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  int* const finished = reinterpret_cast<int*>(p.finished);
  ROLLED for (int sweep = blockIdx.x; sweep < p.side - 2; sweep += gridDim.x) {
    ROLLED for (int k = 0, top = sweep + 1; top < p.side; ++k, top += WIDTH) {
      // Not the announcing thread's warp, which still waits for its stores.
      if (threadIdx.x == 32 && sweep > 0) while (load_acquiring(&finished[sweep - 1]) < k + 2);
      __syncthreads();  // every thread: the sweep before has left these rows
      step(p, shared, top, k == 0);
      if (const int i = threadIdx.x - (THREADS - WIDTH); p.reflectors && i >= 0)
        entry(p.reflectors, p.pitch, sweep, k * WIDTH + i) = i ? shared.v[i] : shared.tau;
      __syncthreads();  // every thread: the rows are stored
      if (threadIdx.x == 0) store_releasing(&finished[sweep], top + WIDTH < p.side ? k + 1 : ALL_STEPS);
    }
  }
}
