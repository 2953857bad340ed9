// FP32 or FP64 values as integer mantissas and exponents, so that no Ozaki kernel needs a fast FP64 unit. variant.cuh
// names the type Real, and its Bits.
#pragma once
#include "variant.cuh"

constexpr int BITS = 8 * sizeof(Bits), PRECISION = BITS == 64 ? 53 : 24;
constexpr int INFINITE_FIELD = (1 << (BITS - PRECISION)) - 1;          // the exponent field of Inf and NaN
constexpr int LOWEST_EXPONENT = 2 - INFINITE_FIELD / 2 - PRECISION;  // of the smallest subnormal
constexpr Bits SIGN = Bits(1) << (BITS - 1), INFINITE = Bits(INFINITE_FIELD) << (PRECISION - 1);

// As many values as one access can move.
constexpr int VECTOR = 16 / sizeof(Bits);
struct alignas(16) Vector { Bits values[VECTOR]; };

template <class T> DEVICE T load(const char* at) { return *reinterpret_cast<const T*>(at); }
template <class T> DEVICE void store(char* at, const T& value) { *reinterpret_cast<T*>(at) = value; }

// Unlike >> and <<, these give 0 for any distance that is too long or negative.
DEVICE u32 down(u32 value, int distance) { asm("shr.b32 %0, %0, %1;" : "+r"(value) : "r"(distance)); return value; }
DEVICE u64 down(u64 value, int distance) { asm("shr.b64 %0, %0, %1;" : "+l"(value) : "r"(distance)); return value; }
DEVICE u32 up(u32 value, int distance) { asm("shl.b32 %0, %0, %1;" : "+r"(value) : "r"(distance)); return value; }
DEVICE u64 up(u64 value, int distance) { asm("shl.b64 %0, %0, %1;" : "+l"(value) : "r"(distance)); return value; }

// A value's magnitude is mantissa * 2^exponent.
struct Magnitude {
  Bits mantissa;
  int exponent;

  DEVICE Magnitude(Bits bits) {
    const int binades = max(int((bits & ~SIGN) >> (PRECISION - 1)) - 1, 0);
    mantissa = (bits & ~SIGN) - (Bits(binades) << (PRECISION - 1)), exponent = LOWEST_EXPONENT + binades;
  }
};

DEVICE int norm_of(const Integers& x, int row) { return load<int>(x.norms + 4ll * row); }
DEVICE int shift_for(const Integers& x, int norm) { return (x.width - norm) >> UNIT_BITS; }
DEVICE int balance_of(const Integers& x, int column) { return load<int>(x.balance + 4ll * min(column, x.columns - 1)); }
