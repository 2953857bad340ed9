// From a weight format's codes to pairs of OPERAND_TYPE. Each value is exact, or rounded once.
//
// All but INT8 use packed 16-bit arithmetic. Its first step leaves a code at the low end of the type's exponents, where
// bits and values are proportional. Only scales that are unusual there are applied in FP32.
#pragma once
#include "common/elements.cuh"
#include "gemm/pipeline.cuh"

constexpr bool IS_BF16 = OPERAND_TYPE == BFLOAT16, IS_NVFP4 = ELEMENT == E2M1 && SCALE_TYPE == FLOAT8_E4M3FN;
constexpr int BITS = ELEMENT < INT8 ? 4 : 8, MANTISSA = IS_BF16 ? 7 : 10, BIAS = IS_BF16 ? 127 : 15;
constexpr int GROUP = IS_NVFP4 ? 16 : 32;  // no scale covers fewer values
// NVFP4's scales are applied this much too small, which keeps their factors finite. The sums make up for it.
constexpr float HEADROOM = IS_NVFP4 ? 256 : 1;

DEVICE constexpr u32 twice(u32 half) { return half * 0x10001; }
DEVICE constexpr u32 two_to_the(int exponent) { return exponent + BIAS << MANTISSA; }
DEVICE float2 widen_pair(u32 pair) { return {widen(pair, OPERAND_TYPE), widen(pair >> 16, OPERAND_TYPE)}; }

DEVICE u32 multiply_pairs(u32 a, u32 b) {
  if (IS_BF16) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  if (IS_BF16) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// A Decoder takes one of the four pairs out of the words of 8 neighbours: the one whose selectors() it is given. Its
// values() have no scale. A packed one also makes a Factor from the bits of a scale and a zero point, and with that a
// scaled pair(). That is right unless the factor has raised a doubt that is_unusual().
template <int> struct Decoder {
  static constexpr bool IS_PACKED = false;
  DEVICE static u32 selectors(int pair) { return 0x10 + 0x22 * pair; }
  DEVICE static float2 values(const u32* words, u32 selectors, u32) {
    return element_pair<ELEMENT>(__byte_perm(words[0], words[1], selectors));
  }
};

template <> struct Decoder<E4M3> {
  static constexpr bool IS_PACKED = true;
  // A scale's bits, as BF16, become those of a factor by a shift and a sum, if they lie from LEAST to MOST.
  static constexpr int EXPONENT = 2 * BIAS - 7 - 127, LEAST = (IS_BF16 ? 1 : 1 - EXPONENT) << 7, MOST = (135 << 7) - 1;
  static constexpr u32 NAN_BITS = 127 << MANTISSA - 3;  // in a half of an unscaled() pair
  using Factor = u32;

  DEVICE static u32 selectors(int pair) { return 0x9180 + 0x2222 * pair; }
  DEVICE static bool is_unusual(u32 doubt) { return doubt > MOST - LEAST; }
  // pair() would take NaN for a number. Only NaN carries into its sign.
  template <int COUNT> DEVICE static u32 doubt_of(const u32* words) {
    u32 changed = 0;
    UNROLL for (int i = 0; i < COUNT; ++i) changed |= words[i] ^ words[i] + 0x01010101;
    return changed & 0x80808080 ? ~0u : 0;
  }
  DEVICE static Factor factor(u32 scale, u32, u32& doubt) {
    doubt = max(doubt, scale - LEAST);
    return scale * twice(1 << MANTISSA - 7) + twice(u32(EXPONENT) << MANTISSA);
  }
  // Each half gets a code, extended by its sign. Its other seven bits then move to either side of the binary point.
  DEVICE static u32 unscaled(const u32* words, u32 selectors) {
    return permute(words[0], words[1], selectors) << MANTISSA - 3 & twice(0x8000 | NAN_BITS);
  }
  DEVICE static bool has_nan(u32 unscaled) { return (unscaled & NAN_BITS) == NAN_BITS || (unscaled >> 16 & NAN_BITS) == NAN_BITS; }
  DEVICE static u32 pair(const u32* words, u32 selectors, Factor factor) { return multiply_pairs(unscaled(words, selectors), factor); }
  DEVICE static float2 values(const u32* words, u32 selectors, u32) {
    return element_pair<E4M3>(__byte_perm(words[0], words[1], selectors & 15 | selectors >> 4 & 0xF0));
  }
};

template <> struct Decoder<E2M1> {
  static constexpr bool IS_PACKED = true;
  // A scale's bits become those of a factor by a shift and a sum, if they lie from LEAST to MOST.
  static constexpr int SHIFT = MANTISSA - (IS_NVFP4 ? 3 : 0), EXPONENT = 2 * BIAS - 1 - (IS_NVFP4 ? 7 + 8 : 127);
  static constexpr int LEAST = IS_NVFP4 ? 8 : IS_BF16 ? 0 : 1 - EXPONENT, MOST = IS_NVFP4 ? 126 : 128;
  using Factor = u32;

  DEVICE static u32 selectors(int pair) { return 0xC480 + 0x1111 * pair; }
  DEVICE static bool is_unusual(u32 doubt) { return doubt > MOST - LEAST; }
  DEVICE static Factor factor(u32 scale, u32, u32& doubt) {
    doubt = max(doubt, scale - LEAST);
    return scale * twice(1 << SHIFT) + twice(u32(EXPONENT) << MANTISSA);
  }
  // Each half gets a code, extended by its sign. Its other three bits then move to either side of the binary point.
  DEVICE static u32 pair(const u32* word, u32 selectors, Factor factor) {
    return multiply_pairs(permute(*word << 4, *word, selectors) << MANTISSA - 5 & twice(0x8000 | 7 << MANTISSA - 1), factor);
  }
  DEVICE static float2 values(const u32* word, u32 selectors, u32) {
    return widen_pair(pair(word, selectors, twice(two_to_the(BIAS - 1))));
  }
};

template <> struct Decoder<UINT4> {
  static constexpr bool IS_PACKED = true;
  static constexpr int LIFT = MANTISSA - 1;  // the largest power of two takes a subnormal code to 2^-LIFT of its value
  struct Factor { u32 scale, offset; };

  DEVICE static u32 selectors(int pair) { return 0x4040 + 0x0101 * pair; }
  DEVICE static bool is_unusual(u32 doubt) { return doubt != 0; }
  DEVICE static Factor factor(u32 scale, u32 zero_point, u32& doubt) {
    const u32 lifted = multiply_pairs(twice(scale), twice(two_to_the(LIFT)));
    doubt = multiply_add_pairs(lifted, 0, doubt);  // NaN, once a factor is not finite
    return {lifted, multiply_pairs(twice(zero_point), twice(0x8000 | two_to_the(BIAS)))};
  }
  // Both halves get the byte. The upper one keeps its high code, which counts 16 times.
  DEVICE static u32 pair(const u32* word, u32 selectors, Factor factor) {
    const u32 codes = permute(*word, 0, selectors) & 0x00F0000F, units = two_to_the(BIAS - 4) << 16 | two_to_the(BIAS);
    return multiply_pairs(multiply_add_pairs(codes, units, factor.offset), factor.scale);
  }
  DEVICE static float2 values(const u32* word, u32 selectors, u32 zero_point) {
    u32 doubt = 0;
    return widen_pair(pair(word, selectors, factor(two_to_the(0), zero_point, doubt)));
  }
};
