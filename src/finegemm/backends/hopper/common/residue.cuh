// Remainders by one modulus of the Ozaki scheme.
#pragma once
#include "common/params.cuh"

// The sum of the products of four unsigned bytes with four others, plus `sum`.
DEVICE u32 dot_bytes(u32 bytes, u32 weights, u32 sum) {
  asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(bytes), "r"(weights));
  return sum;
}

// For a value below 2^20. Read as a float, its bits are a subnormal, so the FP32 units divide it exactly, and at twice
// the rate of the integer ones.
DEVICE u32 residue_of(u32 value, const Modulus& modulus) {
  const float dividend = __uint_as_float(value), quotient = __fmul_rz(dividend, modulus.reciprocal);
  return __float_as_uint(__fmaf_rn(-quotient, modulus.value, dividend));
}
