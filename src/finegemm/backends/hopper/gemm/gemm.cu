// D = A B^T on Hopper. WARPGROUPS warpgroups multiply, and up to four more warps load for them. The shape is a
// run-time value.
//
// A variant (variants.py writes variant.cuh) picks the loaders with their schedule, a main loop and an epilogue.
//   Schedule     for_each_tile(): the block's tiles in turn. Every warp walks its own copy.
//   Loaders      run(): what each loading warp does.
//   Loop         multiply(): one tile's sum over K. Its header also brings the ScaleLoader that it needs.
//   Epilogue     expect() before a tile and start_storing() after it; continue_storing() for each of its STEPS
//                during the next tile; close() after the last.
// A SWAPPED variant computes the transposed product, so that few rows take the tile's flexible side.
#include "variant.cuh"

#include "gemm/epilogue/bias.cuh"
#include "gemm/producer/warm_up.cuh"
#include MAINLOOP_HEADER
#include PRODUCER_HEADER
#include EPILOGUE_HEADER
using Epilogue = EPILOGUE;

DEVICE void multiply_tiles(const Params& p, const Ring& ring, int warp) {
  if (elect_one()) {
    Schedule::init_barriers(ring, warp, Loaders::READERS);
    ring.init_barriers(warp, Loaders::arrivals(p));
  }
  wait_for_barriers(true);
  if constexpr (MULTIPLYING_REGISTERS > 0) grow_registers<MULTIPLYING_REGISTERS>();
  Loop loop{{ring, warp}};
  Epilogue epilogue(p, ring, warp);
  Accumulator total = {};  // left undefined, it makes NVRTC before 12.9 serialise the wgmmas
  const int adds_bias = !RESIDUES && early(p.out.bias && split_index() == 0);
  Schedule schedule(p, ring);
  wait_for_previous_kernel();
  schedule.for_each_tile<32>([&](const Tile& tile) {
    epilogue.expect(tile);
    const Share share(tile, warp);
    if (has_work(tile, share)) {
      loop.multiply(total, tile.k_blocks, share, epilogue);
    } else {
      ROLLED for (int step = 0; step < Epilogue::STEPS; ++step) epilogue.continue_storing(total, step);
      loop.skip(tile.k_blocks);
    }
    if (UNLIKELY(is_empty(tile))) UNROLL for (Sum& value : total) clear(value);
    if (UNLIKELY(adds_bias)) add_bias(p.out, total, tile, share);
    if (CAN_BORROW && p.shared.borrows) loop.ring.wait_until_empty();  // every warp has left the borrowed stage
    epilogue.start_storing(total, tile);
  });
  epilogue.close(total);
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void KERNEL_NAME(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const Ring ring{p.shared, shared_address(memory)};
  if (!RAGGED_ROWS && !RAGGED_K && threadIdx.x < 32 * MULTIPLYING_WARPS) warm_up(p);
  const int warp = warp_index(), loader = warp - MULTIPLYING_WARPS;
  if (loader >= 0) {
    if constexpr (MULTIPLYING_REGISTERS > 0) shrink_registers<LOADING_REGISTERS>();
    Loaders::run(p, ring, loader);
  } else {
    multiply_tiles(p, ring, warp);
  }
}
