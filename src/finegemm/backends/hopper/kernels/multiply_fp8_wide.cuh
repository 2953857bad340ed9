// The FP8 main loop for wide tiles, which have registers for one K block's sum beside the total, or for
// half of it. While one warpgroup scales a sum and adds it to the FP32 total, another one multiplies.
#pragma once
#include "scales.cuh"

struct Loop {
  Ring ring;
  const int warp;
  const Releaser releaser{ring};
  Descriptors next{ring, warp};
  float sum[WIDTH / 2];  // of one part of one K block

  template <class Epilogue> DEVICE void multiply(Accumulator& total, int k_blocks, Epilogue& epilogue) {
    int k = 0;
    // The inner loop runs on while the stages are known to be full, with no wait before its wgmmas.
    ROLLED do {
      ring.wait_until_full();
      ROLLED while (add_block(total, k == 0, epilogue) & (++k < k_blocks)) {}
    } while (k < k_blocks);
  }

  // Returns whether the next stage is full already.
  template <class Epilogue> DEVICE bool add_block(Accumulator& total, bool first, Epilogue& epilogue) {
    const Ring stage = ring;
    const Descriptors operands = next;
    const auto start_part = [&](int part) {
      wgmma_begin();
      UNROLL for (int i = 0; i < 4; ++i) wgmma(sum, operands.a + 2 * i, operands.b + part * WIDTH * 8 + 2 * i, i > 0);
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
    ring.advance();
    next.follow(ring);
    const bool next_is_full = barrier_passed(ring.full(), ring.phase);
    stage.wait_until_full();

    UNROLL for (int part = 0; part < PARTS; ++part) {
      if (part > 0) start_part(part);
      wgmma_wait<0>();
      pin(sum);
      if (part == PARTS - 1) releaser.release(stage.stage);
      UNROLL for (int i = 0; i < WIDTH / 2; ++i) {
        const int at = part * WIDTH / 2 + i;
        total[at] = fmaf(factors[factor_of_register(at)], sum[i], total[at]);
      }
    }
    return next_is_full;
  }
};
