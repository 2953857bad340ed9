// Rounds an operand to integers of WORDS words, and writes their residues. A CTA takes 32 rows of one K step, and a
// thread 16 values of one row. Their order within the K step is free, since both operands have the same.
#include "common/numbers.cuh"
#include "common/residue.cuh"
#include "ozaki/high_precision.cuh"

using Integer = u32[WORDS];

// value * 2^shift, rounded, plus 2^(32 WORDS - 1). The moduli's offsets take that away again.
DEVICE void round_to_integer(Integer& integer, Bits bits, int shift) {
  const Magnitude value(bits);
  const int exponent = value.exponent + shift, raise = max(exponent, 0);
  // Taking 1 off an even quotient's mantissa sends a tie down, so ties go to even.
  const Bits nudged = value.mantissa - (~down(value.mantissa, -exponent) & u32(value.mantissa != 0));
  const Bits kept = exponent < 0 ? (down(nudged, -exponent - 1) + 1) >> 1 : value.mantissa;
  u64 low = WORDS == 1 ? up(u32(kept), raise) : up(u64(kept), raise);
  u32 high = down(u64(kept), 64 - raise) | up(u32(kept), raise - 64);
  if (bits & SIGN) high = ~high + (low == 0), low = -low;
  const u32 words[] = {u32(low), u32(low >> 32), high};
  UNROLL for (int i = 0; i < WORDS; ++i) integer[i] = words[i] ^ (i == WORDS - 1 ? 1u << 31 : 0);
}

extern "C" __global__ __launch_bounds__(256) void KERNEL_NAME(const __grid_constant__ Params p) {
  const Integers& x = p.x;
  const int outer = divide(blockIdx.x, p.tiles), inner = blockIdx.x - outer * p.tiles.value;
  const int k_step = p.k_major ? inner : outer, warp = threadIdx.x / 32, lane = lane_index();
  const int own_row = p.k_major ? threadIdx.x / 8 : warp / 4 * 16 + lane / 2;
  const int member = p.k_major ? threadIdx.x % 8 : warp % 4 * 2 + lane % 2;
  const int row = (p.k_major ? outer : inner) * 32 + own_row, first = k_step * 128 + member * VECTOR;
  if (row >= x.rows) return;
  const auto distance = [](int i) { return i / VECTOR * 8 * VECTOR + i % VECTOR; };  // of value i from the first

  const char* const from = element(x.values, 0, row, first);
  Vector vectors[16 / VECTOR];
  if (p.vectors && k_step * 128 + 128 <= x.columns) {
    UNROLL for (int i = 0; i < 16; i += VECTOR) vectors[i / VECTOR] = load<Vector>(from + distance(i) * sizeof(Bits));
  } else {
    UNROLL for (int i = 0; i < 16; ++i)
      vectors[i / VECTOR].values[i % VECTOR] =
          distance(i) < x.columns - first ? load<Bits>(from + distance(i) * x.values.column_stride) : 0;
  }

  const int shift = shift_for(x, norm_of(x, row));
  Integer integers[16];
  UNROLL for (int i = 0; i < 16; ++i) {
    const int balance = x.balance ? balance_of(x, first + distance(i)) : 0;
    round_to_integer(integers[i], vectors[i / VECTOR].values[i % VECTOR], shift + balance);
  }

  char* to = p.residues + (i64(k_step) * x.rows + row) * 128 + member * 16;
  ROLLED for (int m = 0; m < p.count; ++m, to += 128ll * p.k_steps * x.rows) {
    const Modulus modulus = p.moduli[m];
    u32 r[16];
    UNROLL for (int i = 0; i < 16; ++i) {
      u32 sum = modulus.offset;
      UNROLL for (int word = 0; word < WORDS; ++word) sum = dot_bytes(integers[i][word], modulus.weights[word], sum);
      r[i] = residue_of(sum, modulus);
    }
    const auto four = [&](int i) { return pack_bytes(r[i], r[i + 1], r[i + 2], r[i + 3]); };
    store(to, uint4{four(0), four(4), four(8), four(12)});
  }
}
