// Works out each row's Survey (backends/emulator.py) in one pass. A CTA takes ROWS rows, with 32 threads for each.
// These take the same columns under any strides, so the result does not depend on the layout.
#include "ozaki/high_precision.cuh"

constexpr int UNIT = 1 << UNIT_BITS, FLOAT_ONE = 127 * UNIT, FIELDS = 6;
constexpr int RUN = BALANCED ? 8 : 16;  // the sum of that many rough logs fits an int

// A float's bits, read as a fixed-point number, are a lower bound of its logarithm: a "rough log".
DEVICE int rough_log(Bits integer, int exponent) {
  const float value = BITS == 64 ? __ull2float_rz(integer) : __uint2float_rz(integer);
  return (__float_as_uint(value) >> (23 - UNIT_BITS)) + exponent * UNIT - FLOAT_ONE;
}
DEVICE float from_rough_log(int log) { return __int_as_float(max(log + FLOAT_ONE, 0) << (23 - UNIT_BITS)); }
// The margin covers the bits that a rough log drops, terms that underflow, and the error of __log2f.
DEVICE int log_above(float value) { return __float2int_ru(__log2f(value) * UNIT) + 4; }

template <class T> DEVICE T across(T value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

// What is known of some of a row's nonzeros.
struct Tally {
  i64 logs;         // the sum of their rough logs
  int count;
  int top, lowest;  // the rough logs of the largest, and of the lowest bit that is set in any
  float sum, squares;  // of their magnitudes over 2^base(), rounded up

  DEVICE static Tally of_nothing() { return {0, 0, ALL_ZERO, NOT_FINITE, 0, 0}; }
  DEVICE int base() const { return top & -UNIT; }

  DEVICE void add(const Tally& other) {
    const int old_base = base();
    top = max(top, other.top), lowest = min(lowest, other.lowest), logs += other.logs, count += other.count;
    const float own = from_rough_log(old_base - base()), others = from_rough_log(other.base() - base());
    sum = __fmaf_ru(sum, own, other.sum * others);
    squares = __fmaf_ru(squares, own * own, other.squares * (others * others));
  }

  DEVICE Tally in_lane(int mask) const {
    return {across(logs, mask), across(count, mask), across(top, mask),
            across(lowest, mask), across(sum, mask), across(squares, mask)};
  }
};

// The tally of RUN values, 32 columns apart.
template <bool AT_THE_END> DEVICE Tally tally_run(const Integers& x, int row, int first) {
  const char* at = element(x.values, 0, row, first);
  Bits values[RUN];
  UNROLL for (int i = 0; i < RUN; ++i, at += 32 * x.values.column_stride)
    values[i] = AT_THE_END && first + 32 * i >= x.columns ? 0 : load<Bits>(at);

  Tally tally = Tally::of_nothing();
  int logs[RUN], sum_of_logs = 0;
  u32 least = ~0u;
  UNROLL for (int i = 0; i < RUN; ++i) least = min(least, u32(values[i] << 1 >> (BITS - 32)));
  if (!BALANCED && least >> (32 - BITS + PRECISION)) {  // all are normal, so their bits are their rough logs
    UNROLL for (int i = 0; i < RUN; ++i) {
      const Bits marked = values[i] | Bits(1) << (PRECISION - 1);
      logs[i] = int(values[i] << 1 >> (PRECISION - UNIT_BITS)) - INFINITE_FIELD / 2 * UNIT;
      tally.lowest = min(tally.lowest, rough_log(marked & -marked, 1 - PRECISION) + (logs[i] & -UNIT));
      sum_of_logs += logs[i], ++tally.count;
    }
  } else {
    UNROLL for (int i = 0; i < RUN; ++i) {
      const Magnitude value(values[i]);
      const int exponent = value.exponent + (BALANCED ? balance_of(x, first + 32 * i) : 0);
      const int log = rough_log(value.mantissa, exponent), lowest = rough_log(value.mantissa & -value.mantissa, exponent);
      const int counts = value.mantissa != 0;
      logs[i] = counts ? log : ALL_ZERO, tally.lowest = min(tally.lowest, counts ? lowest : NOT_FINITE);
      sum_of_logs += counts * log, tally.count += counts;
    }
  }
  tally.logs = sum_of_logs;
  UNROLL for (int i = 0; i < RUN; ++i) tally.top = max(tally.top, logs[i]);
  UNROLL for (int log : logs) {
    const float magnitude = from_rough_log(log - tally.base());
    tally.sum = __fadd_ru(tally.sum, magnitude), tally.squares = __fmaf_ru(magnitude, magnitude, tally.squares);
  }
  return tally;
}

// Stores the row's norm, and raises the CTA's largest fields.
DEVICE void report(const Integers& x, int row, const Tally& tally, int (&largest)[FIELDS]) {
  const int top = log_above(from_rough_log(tally.top - tally.base()));
  const int two_norm = (log_above(tally.squares) + 5) / 2, one_norm = log_above(tally.sum);
  const int sag = (i64(tally.count) * (tally.base() + top) - tally.logs + x.columns - 1) / x.columns;
  const int norm = tally.top >= (INFINITE_FIELD / 2 + 1) * UNIT ? NOT_FINITE : tally.base() + two_norm;
  const int fields[FIELDS] = {norm, x.columns - tally.count, norm - tally.lowest, sag, two_norm - top + sag, one_norm - top + sag};
  store<int>(x.norms + 4ll * row, tally.count ? norm : ALL_ZERO);
  if (tally.count) UNROLL for (int i = 0; i < FIELDS; ++i) atomicMax(&largest[i], fields[i]);
}

extern "C" __global__ __launch_bounds__(32 * ROWS, 32 / ROWS) void KERNEL_NAME(const __grid_constant__ Params p) {
  __shared__ Tally tallies[ROWS][33];
  __shared__ int largest[FIELDS];
  if (threadIdx.x < FIELDS) largest[threadIdx.x] = threadIdx.x ? 0 : ALL_ZERO;
  const Integers& x = p.x;
  const int warp = threadIdx.x / 32, lane = lane_index(), first_row = blockIdx.x * ROWS;
  const bool k_major = x.values.column_stride <= x.values.row_stride || x.rows == 1;
  const int own_row = k_major ? warp : threadIdx.x % ROWS, member = k_major ? lane : threadIdx.x / ROWS;
  const int row = min(first_row + own_row, x.rows - 1);

  Tally tally = Tally::of_nothing();
  int first = member;
  ROLLED for (; first + 32 * (RUN - 1) < x.columns; first += 32 * RUN) tally.add(tally_run<false>(x, row, first));
  if (first < x.columns) tally.add(tally_run<true>(x, row, first));

  tallies[own_row][member] = tally;
  __syncthreads();  // every thread: each row's tallies are there for the warp that adds them up
  tally = tallies[warp][lane];
  ROLLED for (int mask = 1; mask < 32; mask *= 2) tally.add(tally.in_lane(mask));
  if (lane == 0 && first_row + warp < x.rows) report(x, first_row + warp, tally, largest);
  __syncthreads();  // every thread: all rows are reported
  if (p.largest && threadIdx.x < FIELDS) atomicMax(reinterpret_cast<int*>(p.largest) + threadIdx.x, largest[threadIdx.x]);
}
