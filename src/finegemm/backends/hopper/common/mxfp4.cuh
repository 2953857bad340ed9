// MXFP4 weights as e4m3 numbers times a power of two, their unit. That is exact for scales within a window.
#pragma once
#include "common/elements.cuh"

// At offset 0 in the window, code 1 is e4m3's least normal number, 2^-6. At UNSCALED, a code has its own value.
constexpr int LAST_OFFSET = 11, UNSCALED = 5;

DEVICE bool is_in_window(u32 offset) { return offset <= LAST_OFFSET; }
// For a window that starts at that scale, an e8m0 byte.
DEVICE float unit_of(int first) { return __int_as_float(first + UNSCALED << 23); }
// Whether codes outside the window add anything. Zeros usually have the least scale, and a large one may be NaN.
DEVICE bool matters(u32 codes, int offset) { return codes & 0x77777777 || offset > 0; }

// Four codes as e4m3, from the low end of a word. prmt gives 0 for a selector with bit 3 set, so the positive and the
// negative ones are looked up apart. No table may have a byte's sign bit set, so the negative values are halved in theirs.
struct Tables {
  u32 positive[2], negative[2];

  DEVICE Tables(u32 offset) {
    UNROLL for (int i = 0; i < 2; ++i) {
      const u32 values = i ? 0x24201C18 : 0x14100800, step = i ? 0x08080808 : 0x08080800;
      positive[i] = values + offset * step, negative[i] = (values | 0x80808080) / 2 + offset * (step / 2);
    }
  }
  DEVICE u32 operator()(u32 codes) const {
    return permute(positive[0], positive[1], codes) + 2 * permute(negative[0], negative[1], codes ^ 0x8888);
  }
};
