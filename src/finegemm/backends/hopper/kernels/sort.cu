// Sorts a Mixture-of-Experts layer's slots by expert, by counting. A slot with no such expert gets row -1.
//
// Every block counts all the slots, so no block waits for another, and then places its own. The order of an
// expert's rows varies from run to run; no row's result depends on it.
#include "numbers.cuh"
#include "params.cuh"
#include "variant.cuh"

// -1 or p.experts if there is no such expert.
DEVICE int expert_of(const SortParams& p, int slot) {
  return load_clamped(element(p.ids, 0, divide(slot, p.top_k), remainder(slot, p.top_k)), p.wide, -1, p.experts);
}

// Thread e looks after expert e.
extern "C" __global__ __launch_bounds__(THREADS) void KERNEL_NAME(const __grid_constant__ SortParams p) {
  __shared__ int earlier[THREADS], later[THREADS];  // each expert's slots before this block's own, and from there on
  __shared__ int warp_totals[THREADS / 32], next_row[THREADS];
  const int thread = threadIdx.x, first = blockIdx.x * p.slots_per_block, end = min(first + p.slots_per_block, p.slots);
  earlier[thread] = later[thread] = 0;
  __syncthreads();  // all threads: the counts are zero
  wait_for_previous_kernel();
  if (p.next_may_start) let_next_kernel_start();

  constexpr int AT_ONCE = 8;  // loads in flight
  ROLLED for (int start = thread; start < p.slots; start += AT_ONCE * THREADS) {
    int experts[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; ++i) experts[i] = expert_of(p, min(start + i * THREADS, p.slots - 1));
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      const int slot = start + i * THREADS;
      if (slot < p.slots && u32(experts[i]) < p.experts) atomicAdd((slot < first ? earlier : later) + experts[i], 1);
    }
  }
  __syncthreads();  // all threads: every slot is counted

  const int end_in_warp = running_sum(earlier[thread] + later[thread]);
  if (lane_index() == 31) warp_totals[thread / 32] = end_in_warp;
  __syncthreads();  // all threads: every warp's total is written
  const int last_row = end_in_warp + __reduce_add_sync(~0u, lane_index() < thread / 32 ? warp_totals[lane_index()] : 0);
  if (blockIdx.x == 0 && thread < p.experts) reinterpret_cast<int*>(p.ends)[thread] = last_row;
  next_row[thread] = last_row - later[thread];
  __syncthreads();  // all threads: every expert's next row is written

  ROLLED for (int slot = first + thread; slot < end; slot += THREADS) {
    const int expert = expert_of(p, slot), row = u32(expert) < p.experts ? atomicAdd(next_row + expert, 1) : -1;
    reinterpret_cast<int*>(p.row_of_slot)[slot] = row;
    if (row >= 0) reinterpret_cast<int*>(p.token_of_row)[row] = divide(slot, p.top_k);
  }
}
