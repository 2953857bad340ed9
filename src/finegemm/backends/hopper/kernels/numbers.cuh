// Number formats and conversions between them.
#pragma once
#include "ptx.cuh"

// Python reads these codes from here.
enum Type { BFLOAT16, FLOAT16, FLOAT32, FLOAT8_E4M3FN };

DEVICE constexpr int size_of(int type) { return type == FLOAT32 ? 4 : type == FLOAT8_E4M3FN ? 1 : 2; }

// A BF16 or FP16 value from its bits.
DEVICE float widen(u16 bits, int type) {
  float from_half;
  asm("cvt.f32.f16 %0, %1;" : "=f"(from_half) : "h"(bits));
  return type == BFLOAT16 ? __uint_as_float(u32(bits) << 16) : from_half;
}

// Two BF16 or FP16 values, rounded to nearest.
DEVICE u32 pack_pair(float low, float high, int type) {
  u32 pair;
  if (type == BFLOAT16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Four e4m3 values, rounded to nearest.
DEVICE u32 pack_e4m3(float v0, float v1, float v2, float v3) {
  u32 four;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      " mov.b32 %0, {low, high};}" : "=r"(four) : "f"(v0), "f"(v1), "f"(v2), "f"(v3));
  return four;
}

DEVICE float load_number(const char* at, int type) {
  return type == FLOAT32 ? *reinterpret_cast<const float*>(at) : widen(*reinterpret_cast<const u16*>(at), type);
}

DEVICE void store_number(char* at, float value, int type) {
  if (type == FLOAT32) *reinterpret_cast<float*>(at) = value;
  else *reinterpret_cast<u16*>(at) = pack_pair(value, 0, type);
}
