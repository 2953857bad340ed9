// The FP8 main loop for tiles narrow enough that two K blocks' sums fit beside the total. The tensor core
// keeps only about 13 bits of a sum, so each K block is summed on its own, then scaled and added to the
// FP32 total while the next one is being summed.
#pragma once
#include "gemm/mainloop/scales.cuh"

struct Loop : RingReader {
  Accumulator even, odd;
  ThreadScales scales;  // of the last block that ended

  template <class Epilogue> DEVICE void multiply(Accumulator& total, int k_blocks, const Share&, Epilogue& epilogue) {
    start_block(even);
    // The total still holds the previous tile, which leaves while the tensor core works.
    epilogue.continue_storing(total, 0);
    UNROLL for (int i = 0; i < COLUMNS / 2; ++i) clear(total[i]);
    end_block(even);
    ROLLED for (int pair = 0; pair < (k_blocks - 1) / 2; ++pair) {
      start_block(odd), add(total, even), end_block(odd);
      start_block(even), add(total, odd), end_block(even);
    }
    if (k_blocks % 2 == 0) start_block(odd), add(total, even), end_block(odd), add(total, odd);
    else add(total, even);
  }

  DEVICE void start_block(Accumulator& sum) {
    if (!next_is_full) wait_until_full();
    wgmma_begin();
    UNROLL for (int i = 0; i < 4; ++i) wgmma(sum, operands.a + 2 * i, operands.b + 2 * i, i > 0);
    wgmma_commit();
  }

  DEVICE void end_block(Accumulator& sum) {
    const int stage = ring.stage;
    scales.load(ring.scales(), 16 * warp);
    advance_and_look_ahead();
    wgmma_wait<0>();
    pin(sum);
    releaser.release(stage);
  }

  DEVICE void add(Accumulator& total, const Accumulator& sum) const {
    UNROLL for (int i = 0; i < COLUMNS / 2; ++i) total[i] = fmaf(scales.factor(factor_of_register(i)), sum[i], total[i]);
    pin(total);
  }
};
