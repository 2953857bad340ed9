// The FP8 mainloop for tiles narrow enough that two K steps' sums fit in registers beside the total. The tensor cores
// keep only about 13 bits of a sum, so each K step is summed on its own, then scaled and added to the FP32 total while
// the next one is being summed.
#pragma once
#include "gemm/mainloop/scales.cuh"

struct Mainloop : RingReader {
  struct Step {
    Accumulator sum;
    ThreadScales scales;
  } even, odd;

  template <class Epilogue>
  DEVICE void run(const Params&, Accumulator& total, const Tile& tile, const WarpTile&, Epilogue& epilogue) {
    const int k_steps = tile.k_steps;
    start(even);
    // The total still holds the previous tile, which is stored while the tensor cores work.
    epilogue.continue_storing(total, 0);
    UNROLL for (int i = 0; i < BLOCK_N / 2; ++i) clear(total[i]);
    retire_step(even.sum);
    ROLLED for (int pair = 0; pair < (k_steps - 1) / 2; ++pair) {
      start(odd), add(total, even), retire_step(odd.sum);
      start(even), add(total, odd), retire_step(even.sum);
    }
    if (k_steps % 2 == 0) start(odd), add(total, even), retire_step(odd.sum), add(total, odd);
    else add(total, even);
  }

  DEVICE void start(Step& step) {
    if (!next_is_full) wait_until_full();
    step.scales.load(ring, 16 * warp);  // any later, and ptxas may put the loads where the stage's release waits for them
    wgmma_begin();
    issue_step(step.sum, operands.a, operands.b);
  }

  DEVICE static void add(Accumulator& total, const Step& step) {
    UNROLL for (int i = 0; i < BLOCK_N / 2; ++i) total[i] = fmaf(step.scales.factor(factor_of_register(i)), step.sum[i], total[i]);
    pin(total);
  }
};
