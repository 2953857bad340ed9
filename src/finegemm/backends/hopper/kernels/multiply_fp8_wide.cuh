// The FP8 main loop for wide tiles, which have registers for one K block's sum beside the total, or for
// half of it. While one warpgroup scales a sum and adds it to the FP32 total, another one multiplies.
#pragma once
#include "scales.cuh"

struct Loop : RingReader {
  float sum[WIDTH / 2];  // of one part of one K block

  template <class Epilogue> DEVICE void multiply(Accumulator& total, int k_blocks, int parts, Epilogue& epilogue) {
    int k = 0;
    // The inner loop runs on while the stages are known to be full, with no wait before its wgmmas.
    ROLLED do {
      wait_until_full();
      ROLLED while (add_block(total, k == 0, parts, epilogue) & (++k < k_blocks)) {}
    } while (k < k_blocks);
  }

  // Returns whether the next stage is full already.
  template <class Epilogue> DEVICE bool add_block(Accumulator& total, bool first, int parts, Epilogue& epilogue) {
    const Ring stage = ring;
    const Descriptors at = operands;
    const auto start_part = [&](int part) {
      wgmma_begin();
      UNROLL for (int i = 0; i < 4; ++i)
        wgmma(sum, at.a + part * PART_DOWN * 8 + 2 * i, at.b + part * PART_ACROSS * 8 + 2 * i, i > 0);
      wgmma_commit();
      // The total still holds the previous tile, which leaves while the tensor core works.
      if (UNLIKELY(first)) {
        epilogue.continue_storing(total, part);
        UNROLL for (int i = 0; i < WIDTH / 2; ++i) clear(total[part * WIDTH / 2 + i]);
      }
    };

    // All bookkeeping belongs here, in the wgmmas' shadow. Two branches keep the compiler from moving it in
    // between the wgmmas, or to after them: the one in start_part, and a wait that passes at once.
    start_part(0);
    ThreadScales scales;
    scales.load(stage.scales(), warp);
    float factors[FACTORS];
    UNROLL for (int i = 0; i < FACTORS; ++i) factors[i] = scales.factor(i);
    pin(factors);
    advance_and_look_ahead();
    stage.wait_until_full();

    UNROLL for (int part = 0; part < PARTS; ++part) {
      if (TALL && part == parts) {
        if (UNLIKELY(first)) epilogue.continue_storing(total, part);
        break;
      }
      if (part > 0) start_part(part);
      wgmma_wait<0>();
      pin(sum);
      if (part == PARTS - 1 || (TALL && parts == 1)) releaser.release(stage.stage);
      UNROLL for (int i = 0; i < WIDTH / 2; ++i) {
        const int index = part * WIDTH / 2 + i;
        total[index] = fmaf(factors[factor_of_register(index)], sum[i], total[index]);
      }
    }
    return next_is_full;
  }
};
