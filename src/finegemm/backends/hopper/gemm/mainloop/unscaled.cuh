// The mainloop for BF16, FP16 and bytes. The tensor cores sum straight into the total, and one K step's wgmmas stay in
// flight while the next one's are issued.
#pragma once
#include "gemm/pipeline.cuh"

// There are no scales. Their producer warps exist only to complete a warpgroup.
template <bool IS_A> struct ScaleProducer {
  DEVICE ScaleProducer(const GemmParams&) {}
  DEVICE int arrivals() const { return 0; }
  template <class Scheduler> DEVICE void run(Scheduler, Ring) const { wait_for_barriers(false); }
};

struct Mainloop : RingReader {
  // From one wgmma's 32 bytes of k to the next, in a descriptor's units of 16 bytes.
  static constexpr int A_ADVANCE = A_K_MAJOR ? 2 : 128, B_ADVANCE = B_K_MAJOR ? 2 : 128;

  template <class Epilogue>
  DEVICE void run(const Params&, Accumulator& total, const Tile& tile, const WarpTile&, Epilogue& epilogue) {
    const int k_steps = tile.k_steps;
    int k = 0, previous_stage = 0;
    pin(total);
    ROLLED do {
      wait_until_full();
      wgmma_begin();
      UNROLL for (int i = 0; i < 4; ++i) wgmma(total, operands.a + i * A_ADVANCE, operands.b + i * B_ADVANCE, k > 0 || i > 0);
      wgmma_commit();
      wgmma_wait<1>();
      if (k > 0) releaser.release(previous_stage);
      previous_stage = ring.stage;
      if (k < Epilogue::SLICES) epilogue.continue_storing(total, k);
      if constexpr (RESIDUES) epilogue.keep_from_overflowing(total, k);
      advance();
    } while (++k < k_steps);
    wgmma_wait<0>();
    pin(total);
    releaser.release(previous_stage);
    ROLLED for (; k < Epilogue::SLICES; ++k) epilogue.continue_storing(total, k);
  }
};
