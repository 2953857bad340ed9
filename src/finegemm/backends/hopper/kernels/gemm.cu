// D = A B^T on Hopper. GROUPS warpgroups multiply 64 rows of the tile each, a warp for each operand
// loads it and, in FP8, another loads its scales. The shape is a run-time value.
//
// A variant (variants.py writes variant.cuh) picks a schedule, a main loop and an epilogue.
//   Schedule     tile() and next(): the block's tiles in turn. Every warp walks its own copy.
//   Loop         multiply(): one tile's sum over K. Its header also brings the ScaleLoader that it needs.
//   Epilogue     expect() before a tile and start_storing() after it; continue_storing() for each of its STEPS
//                during the next tile; close() after the last.
// A SWAPPED variant computes the transposed product, so that few rows take the tile's flexible side.
#include "variant.cuh"

#include "bias.cuh"
#include "load_operand.cuh"
#include "warm_up.cuh"
#include SCHEDULE_HEADER
#include LOOP_HEADER
#include EPILOGUE_HEADER

DEVICE void multiply_tiles(const GemmParams& p, Schedule schedule, const Ring& ring, int warp) {
  if (elect_one()) ring.init_barriers(warp, ScaleLoader<true>(p).arrivals() + ScaleLoader<false>(p).arrivals());
  wait_for_barriers(true);
  if constexpr (MULTIPLYING_REGISTERS > 0) grow_registers<MULTIPLYING_REGISTERS>();
  Loop loop{ring, warp};
  Epilogue epilogue(p, ring, warp);
  Accumulator total = {};  // left undefined, it makes NVRTC before 12.9 serialise the wgmmas
  const int adds_bias = early(p.out.bias && split_index() == 0);
  Tile tile = schedule.tile();
  wait_for_previous_kernel();
  do {
    epilogue.expect(tile);
    loop.multiply(total, tile.k_blocks, epilogue);
    if (UNLIKELY(adds_bias)) add_bias(p.out, total, tile, warp);
    if (CAN_BORROW && p.shared.borrows) loop.ring.wait_until_empty();  // every warp has left the borrowed stage
    epilogue.start_storing(total, tile);
  } while (schedule.next(tile));
  epilogue.close(total);
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void KERNEL_NAME(const __grid_constant__ GemmParams p) {
  extern __shared__ __align__(1024) char memory[];
  const Ring ring{p.shared, shared_address(memory)};
  if (threadIdx.x < 32 * MULTIPLYING_WARPS) warm_up(p);
  const int warp = warp_index(), loader = warp - MULTIPLYING_WARPS;
  if (loader >= 0) {
    if constexpr (MULTIPLYING_REGISTERS > 0) shrink_registers<LOADING_REGISTERS>();
    if (loader == 0) OperandLoader<true>{p}.run(Schedule(p), ring);
    else if (loader == 1) OperandLoader<false>{p}.run(Schedule(p), ring);
    else if (loader == 2) ScaleLoader<true>(p).run(Schedule(p), ring);
    else ScaleLoader<false>(p).run(Schedule(p), ring);
  } else {
    multiply_tiles(p, Schedule(p), ring, warp);
  }
}
