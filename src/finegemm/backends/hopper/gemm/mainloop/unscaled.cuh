// The main loop for BF16, FP16 and bytes. The tensor core sums straight into the total, and one K block's
// wgmmas stay in flight while the next are issued.
#pragma once
#include "gemm/pipeline.cuh"

// There are no scales. Their warps exist only to complete a warpgroup.
template <bool IS_A> struct ScaleLoader {
  DEVICE ScaleLoader(const GemmParams&) {}
  DEVICE int arrivals() const { return 0; }
  template <class Schedule> DEVICE void run(Schedule, Ring) const { wait_for_barriers(false); }
};

struct Loop : RingReader {
  // From one wgmma's 32 bytes of k to the next, in descriptor units.
  static constexpr int A_STEP = A_K_MAJOR ? 2 : 128, B_STEP = B_K_MAJOR ? 2 : 128;

  template <class Epilogue> DEVICE void multiply(Accumulator& total, int k_blocks, const Share&, Epilogue& epilogue) {
    int k = 0, previous_stage = 0;
    pin(total);
    ROLLED do {
      wait_until_full();
      wgmma_begin();
      UNROLL for (int i = 0; i < 4; ++i) wgmma(total, operands.a + i * A_STEP, operands.b + i * B_STEP, k > 0 || i > 0);
      wgmma_commit();
      wgmma_wait<1>();
      if (k > 0) releaser.release(previous_stage);
      previous_stage = ring.stage;
      if (k < Epilogue::STEPS) epilogue.continue_storing(total, k);
      if constexpr (RESIDUES) epilogue.keep_from_overflowing(total, k);
      advance();
    } while (++k < k_blocks);
    wgmma_wait<0>();
    pin(total);
    releaser.release(previous_stage);
    ROLLED for (; k < Epilogue::STEPS; ++k) epilogue.continue_storing(total, k);
  }
};
