// D = A B^T on Hopper. GROUPS warpgroups multiply 64 rows of the tile each, a warp for each operand
// loads it and, in FP8, one more loads the scales. The shape is a run-time value.
//
// A variant (variants.py writes variant.cuh) picks a schedule, a main loop and an epilogue.
// A SWAPPED one computes the transposed product, so that few rows take the tile's flexible side.
#include "variant.cuh"

#include "load_operand.cuh"
#include "scales.cuh"
#include SCHEDULE_HEADER
#include LOOP_HEADER
#include EPILOGUE_HEADER

DEVICE void multiply_tiles(const GemmParams& p, Schedule schedule, const Ring& ring, int warp) {
  if (elect_one()) ring.init_barriers(warp);
  wait_for_barriers(true);
  if constexpr (MULTIPLYING_REGISTERS > 0) grow_registers<MULTIPLYING_REGISTERS>();
  Loop loop{ring, warp};
  Epilogue epilogue(p, ring, warp);
  Accumulator total;
  wait_for_previous_kernel();
  do {
    const Tile tile = schedule.tile();
    loop.multiply(total, tile.k_blocks, epilogue);
    epilogue.start_storing(total, tile);
    schedule.advance();
  } while (!schedule.done());
  epilogue.close(total);
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void KERNEL_NAME(const __grid_constant__ GemmParams p) {
  extern __shared__ __align__(1024) char memory[];
  const Ring ring{p.shared, shared_address(memory)};
  const Schedule schedule{p};
  const int warp = warp_index(), loader = warp - MULTIPLYING_WARPS;
  if (loader >= 0) {
    if constexpr (MULTIPLYING_REGISTERS > 0) shrink_registers<LOADING_REGISTERS>();
    if (loader == 0) load_operand<true>(p, schedule, ring);
    else if (loader == 1) load_operand<false>(p, schedule, ring);
    else if (SCALED && loader == 2) load_scales(p, schedule, ring);
    else wait_for_barriers(false);
  } else {
    multiply_tiles(p, schedule, ring, warp);
  }
}
