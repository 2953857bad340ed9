// FP32 and FP64 values as their bits, with arithmetic in integers: a device may lack FP64, and flush FP32's subnormals.

#define UNIT (1 << UNIT_BITS)
#define WIDTH (DTYPE == FLOAT64 ? 64 : 32)
#define PRECISION (DTYPE == FLOAT64 ? 53 : 24)
#define INFINITE_FIELD ((1 << (WIDTH - PRECISION)) - 1)       // the exponent's, in Inf and NaN
#define LOWEST_EXPONENT (2 - INFINITE_FIELD / 2 - PRECISION)  // of the smallest subnormal
#define SIGN ((ulong)1 << (WIDTH - 1))
#define INFINITE ((ulong)INFINITE_FIELD << (PRECISION - 1))
#define NOT_A_NUMBER (SIGN - 1)

#if DTYPE == FLOAT64
typedef ulong Bits;
#else
typedef uint Bits;
#endif

// mantissa * 2^exponent
typedef struct {
  ulong mantissa;
  int exponent;
} Magnitude;

INLINE Magnitude magnitude_of(ulong bits) {
  const int steps = most((int)((bits & ~SIGN) >> (PRECISION - 1)) - 1, 0);
  const Magnitude x = {(bits & ~SIGN) - ((ulong)steps << (PRECISION - 1)), LOWEST_EXPONENT + steps};
  return x;
}

INLINE bool is_finite(ulong bits) { return (bits & ~SIGN) < INFINITE; }
INLINE int bit_length(ulong x) { return 64 - (int)clz(x); }

// x >> distance for x below 2^63, with the lowest bit set if any is lost. So it rounds as the exact quotient does.
INLINE ulong sticky_shift(ulong x, int distance) {
  const int bounded = least(distance, 63);
  return x >> bounded | (ulong)(x >> bounded << bounded != x);
}

// x / 2^distance, to nearest even, for x below 2^63 and a positive distance.
INLINE ulong rounding_shift(ulong x, int distance) {
  return distance > 63 ? 0 : (x + ((ulong)1 << (distance - 1)) - 1 + (x >> distance & 1)) >> distance;
}

// The nearest value to mantissa * 2^exponent, even if that is zero, subnormal or infinite.
INLINE ulong nearest(ulong mantissa, int exponent) {
  if (mantissa == 0) return 0;
  const int dropped = most(bit_length(mantissa) - PRECISION, LOWEST_EXPONENT - exponent);
  const int steps = exponent + dropped - LOWEST_EXPONENT;
  if (steps >= INFINITE_FIELD - 1) return INFINITE;
  return ((ulong)steps << (PRECISION - 1)) + (dropped > 0 ? rounding_shift(mantissa, dropped) : mantissa << -dropped);
}

// As IEEE 754 adds.
INLINE ulong sum_of(ulong x, ulong y) {
  const bool in_order = (x & ~SIGN) >= (y & ~SIGN);
  const ulong large = in_order ? x : y, small = in_order ? y : x;
  if (!is_finite(large)) return (large ^ small) == SIGN ? NOT_A_NUMBER : large;
  const Magnitude p = magnitude_of(large), q = magnitude_of(small);
  const ulong first = p.mantissa << 8, second = sticky_shift(q.mantissa << 8, p.exponent - q.exponent);
  const ulong total = (x ^ y) & SIGN ? first - second : first + second;
  return nearest(total, p.exponent - 8) | (SIGN & (total ? large : x & y));
}

// Of `values * 2^balance`.
INLINE Magnitude balanced(ulong bits, Matrix balance, int column) {
  Magnitude x = magnitude_of(bits);
  if (balance.rows) x.exponent += *AT(int, balance, 0, column);
  return x;
}

INLINE int shift_for(int width, int norm) { return (width - norm) >> UNIT_BITS; }
