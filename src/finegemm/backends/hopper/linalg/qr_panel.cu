// Householder QR of a subpanel of up to WIDTH columns, as LAPACK's, with the explicit reflectors V and the triangle T
// for which their product is I - V T V^H. A thread holds one column of a strip of rows. CTA 0 has the top square.
//
// For each column x, one sum over all CTAs gives x^H times every column below the diagonal: its norm, the updates of
// the later columns, and from the earlier ones a column of V^H V. Finished columns are scaled only at the end.
#include "linalg/mail.cuh"
#include "linalg/reflector.cuh"

constexpr int WARPS = THREADS / 32, STRIPS = THREADS / WIDTH, ROW_PARTS = WIDTH * PARTS;
static_assert(2 * ROW_PARTS <= THREADS && WIDTH % STRIPS == 0);

struct Mailbox {
  Packet partials[2][ROW_PARTS][MOST_CTAS];
  Packet results[2][2 * ROW_PARTS];  // the totals, then the diagonal's row
};
static_assert(sizeof(Mailbox) <= MAILBOX_BYTES);

struct Shared {
  Line<ROWS_EACH> columns[2][STRIPS];  // slow warps still read one while the next is written
  Line<WIDTH> partials[STRIPS];
  Line<2 * WIDTH> results;
  Number products[WIDTH], triangle[WIDTH][WIDTH + 1];  // CTA 0's column of V^H V, and T
};

// An all-reduce of each column's partials into shared.results, always in the same order. One warp of the grid reduces
// each real or imaginary part. The results that follow the totals, up to `count`, are fetched with them.
template <class Combine, class Meanwhile>
DEVICE void over_all_ctas(Shared& shared, Mailbox& mail, Number partial, int tag, int count, Combine combine, Meanwhile meanwhile) {
  const int thread = threadIdx.x, lane = lane_index();
  shared.partials[thread / WIDTH].numbers[thread % WIDTH] = partial;
  __syncthreads();  // every thread: the CTA's partials are there, and the last results are read
  if (thread < ROW_PARTS) {
    Real total = shared.partials[0].parts[thread];
    UNROLL for (int strip = 1; strip < STRIPS; ++strip) total = combine(total, shared.partials[strip].parts[thread]);
    post(&mail.partials[tag & 1][thread][blockIdx.x], {bits_of(total), 0, tag});
  }
  meanwhile();
  ROLLED for (int part = thread / 32 * gridDim.x + blockIdx.x; part < ROW_PARTS; part += WARPS * gridDim.x) {
    Packet packets[CTAS_PER_LANE];
    receive(packets, mail.partials[tag & 1][part], lane, gridDim.x - 1, tag);
    Real total = 0;
    UNROLL for (int i = 0; i < CTAS_PER_LANE; ++i) total = combine(total, lane + 32 * i < gridDim.x ? value_of(packets[i]) : 0);
    UNROLL for (int mask = 1; mask < 32; mask *= 2) total = combine(total, __shfl_xor_sync(~0u, total, mask));
    if (lane == 0) post(&mail.results[tag & 1][part], {bits_of(total), 0, tag});
  }
  if (thread < count) {
    Packet packet[1];
    receive(packet, mail.results[tag & 1], thread, thread, tag);
    shared.results.parts[thread] = value_of(packet[0]);
  }
  __syncthreads();  // every thread: the results are there, and the partials are read
}

// A power of two near `value`, whose reciprocal is normal too.
DEVICE Real power_near(Real value) {
  constexpr Real LEAST = sizeof(Real) == 8 ? 0x1p-1022 : 0x1p-126;
  constexpr u64 EXPONENT = sizeof(Real) == 8 ? 0x7FFull << 52 : 0xFFu << 23;
  return value_of({bits_of(fmin(fmax(value, LEAST), 1 / LEAST)) & EXPONENT, 0, 0});
}

template <bool ON_TOP> DEVICE void factor(const Params& p, Shared& shared, Mailbox& mail) {
  constexpr int ROWS = ON_TOP ? WIDTH / STRIPS : ROWS_EACH;
  static_assert(ROWS <= ROWS_EACH);
  const int own = threadIdx.x % WIDTH, strip = threadIdx.x / WIDTH;
  const int first_row = ON_TOP ? strip * ROWS : WIDTH + ((blockIdx.x - 1) * STRIPS + strip) * ROWS;
  const int rows_left = own < p.width ? p.rows - first_row : 0;
  Number values[ROWS], own_scale{}, last_tau{};
  Real largest = 0;
  UNROLL for (int i = 0; i < ROWS; ++i) values[i] = i < rows_left ? entry(p.data, p.pitch, first_row + i, own) : Number{};
  UNROLL for (int i = 0; i < ROWS; ++i) largest = fmax(largest, magnitude(values[i]));
  over_all_ctas(shared, mail, as_number(largest), p.first_tag, ROW_PARTS, [](Real a, Real b) { return fmax(a, b); }, [] {});
  const Real unit = power_near(real_part(shared.results.numbers[own])), per_unit = 1 / unit;
  UNROLL for (int i = 0; i < ROWS; ++i) values[i] = values[i] * per_unit;

  // Each thread of the last strip works out one row of T, a column at a time, while the CTA waits for the others.
  const auto extend_triangle = [&](int column) {
    if (!ON_TOP || strip != STRIPS - 1 || column < 0) return;
    Number sum{};
    _Pragma("unroll 4") for (int k = own; k < column; ++k) sum = fused(shared.triangle[own][k], shared.products[k], sum);
    shared.triangle[own][column] = own == column ? last_tau : -last_tau * sum;
  };

  ROLLED for (int column = 0; column < p.width; ++column) {
    const int tag = p.first_tag + 1 + column, diagonal = column - first_row;
    Number(&x)[ROWS_EACH] = shared.columns[column & 1][strip].numbers;
    if (own == column) UNROLL for (int i = 0; i < ROWS; ++i) x[i] = ON_TOP && i <= diagonal ? Number{} : values[i];
    __syncthreads();  // every thread: the column is there
    Number sums[4] = {};
    UNROLL for (int i = 0; i < ROWS; ++i) sums[i % 4] = fused(conjugate(x[i]), values[i], sums[i % 4]);
    if (ON_TOP && diagonal >= 0 && diagonal < ROWS) {
      Number value = values[0];
      UNROLL for (int i = 1; i < ROWS; ++i) value = i == diagonal ? values[i] : value;
      UNROLL for (int part = 0; part < PARTS; ++part)
        post(&mail.results[tag & 1][ROW_PARTS + own * PARTS + part], {bits_of(part ? imaginary_part(value) : real_part(value)), 0, tag});
    }
    over_all_ctas(shared, mail, (sums[0] + sums[1]) + (sums[2] + sums[3]), tag, 2 * ROW_PARTS,
                  [](Real a, Real b) { return a + b; }, [&] { extend_triangle(column - 1); });

    const Number *totals = shared.results.numbers, *diagonal_row = totals + WIDTH;
    const Reflector reflector(diagonal_row[column], real_part(totals[column]));
    const Number projection = fused(conjugate(reflector.scale), totals[own], diagonal_row[own]);  // v^H times this column
    const Number amount = own > column ? conjugate(reflector.tau) * projection : Number{}, factor = -amount * reflector.scale;
    if (own > column) UNROLL for (int i = 0; i < ROWS; ++i) values[i] = fused(x[i], factor, values[i]);
    if (own == column) own_scale = reflector.scale;
    if constexpr (ON_TOP) {
      UNROLL for (int i = 0; i < ROWS; ++i)
        if (i == diagonal) values[i] = own == column ? reflector.beta : values[i] - amount;
      if (strip == 0) shared.products[own] = conjugate(own_scale * projection);
      if (threadIdx.x == 0) reinterpret_cast<Number*>(p.tau)[column] = reflector.tau;
      last_tau = reflector.tau;
    }
  }

  UNROLL for (int i = 0; i < ROWS; ++i) {
    const int row = first_row + i;
    const bool in_r = ON_TOP && row <= own;
    const Number value = in_r ? values[i] * unit : values[i] * own_scale;
    if (i >= rows_left) continue;
    entry(p.data, p.pitch, row, own) = value;
    entry(p.v, p.v_pitch, row, own) = in_r ? as_number(row == own) : value;
  }
  if constexpr (ON_TOP) {
    __syncthreads();  // every thread: the last products are there
    extend_triangle(p.width - 1);
    __syncthreads();  // every thread: T is whole
    ROLLED for (int row = strip; row < p.width && own < p.width; row += STRIPS)
      entry(p.t, p.width * sizeof(Number), row, own) = shared.triangle[row][own];
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void KERNEL_NAME(const __grid_constant__ Params p) {
  __shared__ Shared room;
  Shared& shared = kept(room);
  Mailbox& mail = *reinterpret_cast<Mailbox*>(p.mail);
  if (blockIdx.x == 0) factor<true>(p, shared, mail);
  else factor<false>(p, shared, mail);
}
