// The FP8 main loop for wide tiles, which have registers for one K block's sum beside the total, or for
// half of it. While one warpgroup scales a sum and adds it to the FP32 total, another one multiplies.
#pragma once
#include "scales.cuh"

struct Loop : RingReader {
  float sum[WIDTH / 2];  // of one part of one K block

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
      ROLLED do add_block<COUNT>(total, k == 0, row, column, epilogue);
      while (next_is_full & (++k < k_blocks));
    } while (k < k_blocks);
  }

  // Of COUNT parts, from the warp's `row` and `column` of the tile on.
  template <int COUNT, class Epilogue>
  DEVICE void add_block(Accumulator& total, bool first, int row, int column, Epilogue& epilogue) {
    const Ring stage = ring;
    const u32 a = operands.a + (row - 16 * warp) * 8, b = operands.b + column * 8;
    const auto start_part = [&](int part) {
      wgmma_begin();
      UNROLL for (int i = 0; i < 4; ++i) wgmma(sum, a + 2 * i, b + part * WIDTH * 8 + 2 * i, i > 0);
      wgmma_commit();
      // The total still holds the previous tile, which leaves while the tensor core works.
      if (UNLIKELY(first)) {
        UNROLL for (int step = part; step < PARTS; step += COUNT) epilogue.continue_storing(total, step);
        UNROLL for (int i = 0; i < WIDTH / 2; ++i) clear(total[part * WIDTH / 2 + i]);
      }
    };

    // All bookkeeping belongs here, in the wgmmas' shadow. Two branches keep the compiler from moving it in
    // between the wgmmas, or to after them: the one in start_part, and a wait that passes at once.
    start_part(0);
    ThreadScales scales;
    scales.load(stage.scales(), row);
    if constexpr (COUNT < PARTS) scales.columns[0] = column ? scales.columns[1] : scales.columns[0];
    float factors[FACTORS * COUNT / PARTS];
    UNROLL for (int i = 0; i < FACTORS * COUNT / PARTS; ++i) factors[i] = scales.factor(i);
    pin(factors);
    advance_and_look_ahead();
    stage.wait_until_full();

    UNROLL for (int part = 0; part < COUNT; ++part) {
      if (part > 0) start_part(part);
      wgmma_wait<0>();
      pin(sum);
      if (part == COUNT - 1) releaser.release(stage.stage);
      UNROLL for (int i = 0; i < WIDTH / 2; ++i) {
        const int at = part * WIDTH / 2 + i;
        total[at] = fmaf(factors[factor_of_register(at)], sum[i], total[at]);
      }
    }
  }
};
