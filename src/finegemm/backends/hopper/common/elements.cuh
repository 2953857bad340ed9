// The elements and scales of the formats that are widened, as FP32 values. Those of base/formats.py.
#pragma once
#include "common/numbers.cuh"

// Python reads these codes from here. The 4-bit elements come before INT8.
enum Element { E2M1, UINT4, INT8, E4M3 };

// __byte_perm, but a selector with bit 3 set gives the byte's sign in all 8 bits.
DEVICE u32 permute(u32 low, u32 high, u32 selectors) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

// Two neighbours, from the low end of `bits`.
template <int ELEMENT> DEVICE float2 element_pair(u32 bits) {
  // Around an FP32's binary point, an e2m1 code means its value times 2^-126.
  const auto e2m1 = [](u32 code) { return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126f; };
  if (ELEMENT == E2M1) return {e2m1(bits), e2m1(bits >> 4)};
  if (ELEMENT == UINT4) return {float(bits & 15), float(bits >> 4 & 15)};
  if (ELEMENT == INT8) return {float(int(permute(bits, 0, 0x8880))), float(int(permute(bits, 0, 0x9991)))};
  return {widen_e4m3(bits, 0), widen_e4m3(bits, 1)};
}

// A scale of any Type, from the low end of `bits`.
DEVICE float scale_value(u32 bits, int type) {
  const u32 byte = bits & 255, power = byte == 255 ? 0x7FC00000 : max(byte << 23, 0x400000u);
  if (type == FLOAT8_E4M3FN) return widen_e4m3(bits, 0);
  return type < FLOAT32 ? widen(bits, type) : __uint_as_float(type == FLOAT32 ? bits : power);
}
