// D = A B^T on Hopper, in a persistent, warp-specialised kernel whose shape is a run-time value. Consumer
// warpgroups issue the wgmmas, and up to four producer warps fill a ring of shared-memory stages for them.
//
// A variant (variants.py writes variant.cuh) picks one header from each of producer/, prologue/, mainloop/ and epilogue/.
//   Producer     run(): what each producer warp does. Its header also brings the Scheduler.
//   Scheduler    for_each_tile(): the CTA's tiles in turn. Every warp has its own copy.
//   Prologue     run(): before the first tile, it may make B of a few float rows.
//   Mainloop     run(): one tile's sum over K, into `total`. Its header also brings the ScaleProducer that it needs.
//   Epilogue     expect() before a tile and start_storing() after it; continue_storing() for each of its SLICES
//                during the next tile; close() after the last.
// A SWAPPED variant computes the transposed product, so that a small M takes wgmma's N, which can be as small as 8.
#include "variant.cuh"

#include "gemm/epilogue/columns.cuh"
#include "gemm/epilogue/residual.cuh"
#include MAINLOOP_HEADER
#include "gemm/producer/warm_up.cuh"
#include "gemm/scheduler/stream_k.cuh"
#include PRODUCER_HEADER
#include EPILOGUE_HEADER
#include PROLOGUE_HEADER
using Epilogue = EPILOGUE;

DEVICE void consume_tiles(const Params& p, const Ring& ring, int warp) {
  if (elect_one()) {
    Scheduler::init_barriers(ring, warp, Producer::QUEUE_READERS);
    ring.init_barriers(warp, Producer::arrivals(p));
  }
  wait_for_barriers(true);
  if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
  Mainloop mainloop{{ring, warp}};
  Epilogue epilogue(p, ring, warp);
  Accumulator total = {};  // left undefined, it makes NVRTC before 12.9 serialise the wgmmas
  const int scales_columns = SCALED && !WIDENS && early(scales_of(p).exist());
  const int adds_bias = !RESIDUES && early(biases_of(p).exist() && split_index() == 0);
  Residual residual{p, warp};
  Scheduler scheduler(p, ring);
  const Prologue prologue(p, ring, warp, scheduler);
  if constexpr (RAGGED_ROWS) warm_up_experts(p);
  pdl_wait();
  prologue.run();
  scheduler.for_each_tile<32>([&](const Tile& tile) {
    epilogue.expect(tile);
    const WarpTile warp_tile(tile, warp);
    if (BLOCK_N <= 32 && SWAPPED && UNLIKELY(scales_columns)) scales_of(p).expect(tile, warp_tile);
    if (BLOCK_N <= 32 && SWAPPED && UNLIKELY(adds_bias)) biases_of(p).expect(tile, warp_tile);
    if (UNLIKELY(residual.exists())) residual.expect(tile);
    if (has_work(tile, warp_tile)) {
      mainloop.run(p, total, tile, warp_tile, epilogue);
    } else {
      ROLLED for (int slice = 0; slice < Epilogue::SLICES; ++slice) epilogue.continue_storing(total, slice);
      mainloop.skip(tile.k_steps);
    }
    if (UNLIKELY(is_empty(tile))) UNROLL for (Sum& value : total) clear(value);
    if (TEAMS > 1 && warp >= ROW_WARPS) return;  // the first team has the sums of all
    if (STREAM_K && UNLIKELY(tile.shared)) {
      const Partials partials{p.stream_k, warp};
      if (is_helping(tile)) return partials.send(total, tile);
      partials.add_to(total, tile);
    }
    if (UNLIKELY(scales_columns)) scales_of(p).apply(total, tile, warp_tile, [](Sum sum, float scale) { return sum * scale; });
    if (UNLIKELY(adds_bias)) biases_of(p).apply(total, tile, warp_tile, [](Sum sum, float bias) { return sum + bias; });
    if (UNLIKELY(residual.exists())) residual.add_to(total, tile);
    if (CAN_BORROW && p.shared.borrows) mainloop.ring.wait_until_empty();  // every consumer has left the borrowed stage
    epilogue.start_storing(total, tile);
  });
  epilogue.close(total);
}

extern "C" __global__ __launch_bounds__(THREADS, CTAS_PER_SM) void KERNEL_NAME(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const Ring ring{p.shared, shared_address(memory)};
  if (!RAGGED_ROWS && !RAGGED_K && threadIdx.x < 32 * CONSUMER_WARPS) warm_up(p);
  const int warp = warp_index(), role = warp - CONSUMER_WARPS;
  if (role >= 0) {
    if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
    Producer::run(p, ring, role);
  } else {
    consume_tiles(p, ring, warp);
  }
}
