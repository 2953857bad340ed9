// The FP8 main loop. The tensor core keeps only about 13 bits of a sum, so each K block is summed on its
// own, then scaled and added to the FP32 total. While one warpgroup does that, another one multiplies.
#pragma once
#include "scales.cuh"

struct Loop {
  Ring ring;
  const int warp;
  const Releaser releaser{ring};
  Descriptors next{ring, warp};
  float sum[WIDTH / 2];  // of one part of one K block

  template <class Epilogue> DEVICE void multiply(Accumulator& total, int k_blocks, Epilogue& epilogue) {
    ring.wait_until_full();
    add_block<true>(total, epilogue);
    // The inner loop runs on while the stages are known to be full, with no wait before its wgmmas.
    ROLLED for (int k = 1; k < k_blocks;) {
      ring.wait_until_full();
      ROLLED while (add_block<false>(total, epilogue) & (++k < k_blocks)) {}
    }
  }

  // Returns whether the next stage is full already.
  template <bool FIRST, class Epilogue> DEVICE bool add_block(Accumulator& total, Epilogue& epilogue) {
    const Ring stage = ring;
    const Descriptors operands = next;
    start_part(operands.a, operands.b);
    // The total still holds the previous tile, which leaves while the tensor core works.
    if (FIRST) epilogue.continue_storing(total, 0);

    // All bookkeeping belongs here, in the wgmmas' shadow. Both waits pass at once. As branches, they stop
    // the compiler from moving it in between the wgmmas, or to after them.
    stage.wait_until_full();
    const Factors factors(stage.scales(), warp);
    ring.advance();
    next.follow(ring);
    const bool next_is_full = barrier_passed(ring.full(), ring.phase);
    stage.wait_until_full();

    UNROLL for (int part = 0; part < PARTS; ++part) {
      if (part > 0) start_part(operands.a, operands.b + part * WIDTH * 8);
      if (part > 0 && FIRST) epilogue.continue_storing(total, part);
      wgmma_wait<0>();
      pin(sum);
      if (part == PARTS - 1) releaser.release(stage.stage);
      UNROLL for (int i = 0; i < WIDTH / 2; ++i) {
        const int at = part * WIDTH / 2 + i;
        total[at] = fmaf(factors.of_register(at), sum[i], FIRST ? 0.f : total[at]);
      }
    }
    return next_is_full;
  }

  DEVICE void start_part(u32 a, u32 b) {
    wgmma_begin();
    UNROLL for (int i = 0; i < 4; ++i) wgmma(sum, a + 2 * i, b + 2 * i, i > 0);
    wgmma_commit();
  }
};
