// Recovers each integer X of a product from its residues r by the Chinese remainder theorem, and rounds it once. A
// thread takes four neighbours in a row. X has WORDS words, and each holds the period of up to four moduli.
//
// The left operand's residues were inverted, so X = sum(r * period / modulus) - round(sum(r / modulus)) * period.
#include "ozaki/high_precision.cuh"

constexpr int PAIRS = 2 * WORDS, TOP = WORDS - 1;
using Integer = u32[WORDS];  // in two's complement

// The sum of the products of two 16-bit numbers with the lower, or the upper, two bytes.
DEVICE u32 dot_half(u32 numbers, u32 bytes, bool upper) {
  u32 sum;
  if (upper) asm("dp2a.hi.u32.u32 %0, %1, %2, 0;" : "=r"(sum) : "r"(numbers), "r"(bytes));
  else asm("dp2a.lo.u32.u32 %0, %1, %2, 0;" : "=r"(sum) : "r"(numbers), "r"(bytes));
  return sum;
}

// Each word of `bytes` has two moduli's residues in its lower half, and a neighbour's in its upper half.
DEVICE void recover(Integer& x, const Params& p, const u32 (&bytes)[PAIRS], bool upper) {
  u32 residues[PAIRS], turns = 1 << 26;
  UNROLL for (int j = 0; j < PAIRS; ++j) {
    residues[j] = dot_half(p.pairs[j].others, bytes[j], upper);
    turns += residues[j] * p.pairs[j].reciprocal;
  }
  u64 sum = 0;
  UNROLL for (int i = 0; i < WORDS; ++i) {
    sum = (sum >> 32) + u64(turns >> 27) * p.minus_period[i];
    UNROLL for (int j = 0; j < PAIRS; ++j) sum += u64(residues[j]) * p.pairs[j].cofactor[i];
    x[i] = sum;
  }
}

// x over a power of two, whose exponent is added to `exponent`. It is either exact, or has 63 bits of which the lowest
// is sticky: set if any below it is. So it rounds as x does.
DEVICE i64 leading_bits(Integer& x, int& exponent) {
  if constexpr (WORDS == 2) {
    return i64(x[1]) << 32 | x[0];
  } else {
    int words = WORDS;
    ROLLED for (; words > 2 && int(x[TOP]) == int(x[TOP - 1]) >> 31; --words)
      UNROLL for (int i = TOP; i >= 0; --i) x[i] = i ? x[i - 1] : 0;
    const int spare = __clz(x[TOP] ^ int(x[TOP]) >> 31) - 1;
    u32 rest = x[TOP - 2] << spare;
    UNROLL for (int i = 0; i < TOP - 2; ++i) rest |= x[i];
    exponent += 32 * (words - 2) - spare;
    return i64(__funnelshift_l(x[TOP - 1], x[TOP], spare)) << 32 | __funnelshift_l(x[TOP - 2], x[TOP - 1], spare) | min(rest, 1u);
  }
}

// The nearest value to leading * 2^exponent, even if that is zero, subnormal or infinite.
DEVICE Bits rounded_anywhere(i64 leading, int exponent) {
  if (leading == 0) return 0;
  const u64 magnitude = leading < 0 ? -leading : leading;
  const int dropped = max(64 - __clzll(magnitude) - PRECISION, LOWEST_EXPONENT - exponent);
  const u64 kept = down(magnitude, dropped) | up(magnitude, -dropped), rest = up(magnitude, 64 - dropped);
  const int binades = exponent + dropped - LOWEST_EXPONENT;
  const Bits bits = (Bits(binades) << (PRECISION - 1)) + kept + (rest + (kept & 1) > 1ull << 63);
  return (binades >= INFINITE_FIELD - 1 ? INFINITE : bits) | (leading < 0 ? SIGN : 0);
}

DEVICE Bits to_real(Integer& x, const Params& p, int row_norm, int column_norm) {
  int exponent = -shift_for(p.a, row_norm) - shift_for(p.b, column_norm);
  const i64 leading = leading_bits(x, exponent);
  constexpr int SAFE = INFINITE_FIELD / 2 - 1;  // from 2^-SAFE to 2^SAFE all is normal
  if (UNLIKELY(leading == 0 || u32(exponent + SAFE) > 2 * SAFE - 64))
    return max(row_norm, column_norm) == NOT_FINITE ? ~SIGN : rounded_anywhere(leading, exponent);
  const Real nearest = leading;
  return reinterpret_cast<const Bits&>(nearest) + (Bits(exponent) << (PRECISION - 1));
}

union Quad {
  Vector vectors[4 / VECTOR];
  Bits bits[4];
  Real values[4];
};

extern "C" __global__ __launch_bounds__(256) void KERNEL_NAME(const __grid_constant__ Params p) {
  const int quad = blockIdx.x * 256 + threadIdx.x, row = divide(quad, p.quads_per_row);
  const int column = 4 * (quad - row * p.quads_per_row.value), columns_left = p.b.rows - column;
  if (row >= p.a.rows) return;

  u32 residues[2 * PAIRS];
  const char* from = element(p.products, 0, row, column);
  UNROLL for (int m = 0; m < 2 * PAIRS; ++m, from += p.products.batch_stride)
    residues[m] = (WORDS > 2 && m <= 2 * PAIRS - 4) || m < p.count ? load<u32>(from) : 0;
  int norms[4];
  UNROLL for (int i = 0; i < 4; ++i) norms[i] = norm_of(p.b, min(column + i, p.b.rows - 1));
  const int row_norm = norm_of(p.a, row);
  Quad addend, result;
  const char* const old = element(p.addend, 0, row, column);
  if (p.addend_vectors) {
    UNROLL for (int i = 0; i < 4 / VECTOR; ++i) addend.vectors[i] = load<Vector>(old + 16 * i);
  } else if (p.addend.data) {
    UNROLL for (int i = 0; i < 4; ++i) addend.bits[i] = i < columns_left ? load<Bits>(old + i * p.addend.column_stride) : 0;
  }

  Integer integers[4];
  UNROLL for (int i = 0; i < 4; ++i) {
    u32 bytes[PAIRS];
    UNROLL for (int j = 0; j < PAIRS; ++j) bytes[j] = __byte_perm(residues[2 * j], residues[2 * j + 1], i < 2 ? 0x5140 : 0x7362);
    recover(integers[i], p, bytes, i % 2);
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    result.bits[i] = to_real(integers[i], p, row_norm, norms[i]) ^ (p.negated ? SIGN : 0);
    if (p.addend.data) result.values[i] += addend.values[i];
  }

  char* const to = element(p.out, 0, row, column);
  if (p.out_vectors) {
    UNROLL for (int i = 0; i < 4 / VECTOR; ++i) store(to + 16 * i, result.vectors[i]);
  } else {
    UNROLL for (int i = 0; i < 4; ++i) if (i < columns_left) store(to + i * p.out.column_stride, result.bits[i]);
  }
}
