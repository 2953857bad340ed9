// The activation of a gate and an up value, as reference/moe.py has it.
#pragma once
#include "gemm/pipeline.cuh"

DEVICE void clamp_to_limit(const Activation& a, float& gate, float& up) {
  gate = smaller(gate, a.limit), up = larger(smaller(up, a.limit), -a.limit);
}

// All are gate * sigmoid(a polynomial of the gate) * (up + a constant). To a few units in the last place.
DEVICE float activate(const Activation& a, float gate, float up) {
  float power, sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(gate * fmaf(a.cubic * gate, gate, a.linear)));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + power));
  return gate * sigmoid * (up + a.up_offset);
}
