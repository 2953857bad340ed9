// The FP8 main loop for wide tiles, which have registers for one K block's sum beside the total, or for
// half of it. While one warpgroup scales a sum and adds it to the FP32 total, another one multiplies.
#pragma once
#include "gemm/mainloop/scales.cuh"

struct Loop : RingReader {
  float sum[WIDTH / 2];  // of one part of one K block
  ThreadScales scales;   // of the next K block

  template <class Epilogue> DEVICE void multiply(Accumulator& total, int k_blocks, const Share& share, Epilogue& epilogue) {
    static_assert(!RAGGED_ROWS || SCALE_SPAN == WIDTH, "a folded tile's part must have one column scale");
    if (share.is_folded()) add_blocks<1>(total, k_blocks, share.row, share.column, epilogue);
    else add_blocks<PARTS>(total, k_blocks, 16 * warp, 0, epilogue);
  }

  template <int COUNT, class Epilogue>
  DEVICE void add_blocks(Accumulator& total, int k_blocks, int row, int column, Epilogue& epilogue) {
    int k = 0;
    // The inner loop runs on while the stages are known to be full, with no wait before its wgmmas.
    ROLLED do {
      wait_until_full();
      scales.load(ring.scales(), row);
      ROLLED do add_block<COUNT>(total, k == 0, row, column, epilogue);
      while (next_is_full & (++k < k_blocks));
    } while (k < k_blocks);
  }

  // Of COUNT parts, from the warp's `row` and `column` of the tile on.
  template <int COUNT, class Epilogue>
  DEVICE void add_block(Accumulator& total, bool first, int row, int column, Epilogue& epilogue) {
    const int stage = ring.stage;
    const u32 a = operands.a + (row - 16 * warp) * 8, b = operands.b + column * 8;
    float factors[FACTORS * COUNT / PARTS];
    UNROLL for (int part = 0; part < COUNT; ++part) {
      wgmma_begin();
      UNROLL for (int i = 0; i < 4; ++i) wgmma(sum, a + 2 * i, b + part * WIDTH * 8 + 2 * i, i > 0);
      wgmma_commit();
      if (part == 0) {
        if constexpr (COUNT < PARTS) scales.columns[0] = column ? scales.columns[1] : scales.columns[0];
        UNROLL for (int i = 0; i < FACTORS * COUNT / PARTS; ++i) factors[i] = scales.factor(i);
        pin(factors);
      }
      // All bookkeeping belongs in the wgmmas' shadow, and none of it may wait for a load. The branch below keeps
      // the compiler from moving it to after them.
      if (part == COUNT - 1) advance_and_look_ahead();
      // The total still holds the previous tile, which leaves while the tensor core works.
      if (UNLIKELY(first)) {
        UNROLL for (int step = part; step < PARTS; step += COUNT) epilogue.continue_storing(total, step);
        UNROLL for (int i = 0; i < WIDTH / 2; ++i) clear(total[part * WIDTH / 2 + i]);
      }
      if (part == COUNT - 1 && next_is_full) scales.load(ring.scales(), row);
      wgmma_wait<0>();
      pin(sum);
      if (part == COUNT - 1) releaser.release(stage);
      UNROLL for (int i = 0; i < WIDTH / 2; ++i) {
        const int at = part * WIDTH / 2 + i;
        total[at] = fmaf(factors[factor_of_register(at)], sum[i], total[at]);
      }
    }
  }
};
