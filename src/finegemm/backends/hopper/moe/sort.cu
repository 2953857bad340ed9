// A counting sort of the MoE layer's slots by expert. A slot with no such expert gets row -1.
//
// The grid is one cluster. Each CTA counts its own slots, reads the others' counts through DSMEM, and places its slots.
// The order of an expert's rows varies from run to run; no row's result depends on it.
#include "common/numbers.cuh"
#include "variant.cuh"

// Calls visit(slot, its expert or -1) for each of this thread's slots.
template <class Visit> DEVICE void for_each_slot(const SortParams& p, Visit visit) {
  constexpr int AT_ONCE = 4;  // loads in flight
  const int stride = gridDim.x * THREADS;
  ROLLED for (int first = blockIdx.x * THREADS + threadIdx.x; first < p.slots; first += AT_ONCE * stride) {
    int experts[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      const int slot = min(first + i * stride, p.slots - 1);
      experts[i] = load_clamped(element(p.ids, 0, divide(slot, p.top_k), remainder(slot, p.top_k)), p.is_int64, -1, p.experts);
    }
    UNROLL for (int i = 0; i < AT_ONCE; ++i)
      if (first + i * stride < p.slots) visit(first + i * stride, experts[i] < p.experts ? experts[i] : -1);
  }
}

// Thread e looks after expert e.
extern "C" __global__ __launch_bounds__(THREADS) void KERNEL_NAME(const __grid_constant__ SortParams p) {
  __shared__ int counts[THREADS], warp_totals[THREADS / 32], next_row[THREADS];
  const int thread = threadIdx.x;
  const bool alone = gridDim.x == 1;
  counts[thread] = 0;
  __syncthreads();  // all threads: the counts are zero
  pdl_wait();
  if (p.triggers_pdl) pdl_trigger();

  for_each_slot(p, [&](int, int expert) {
    if (expert >= 0) atomicAdd(counts + expert, 1);
  });
  alone ? __syncthreads() : (cluster_release(), cluster_wait());  // all threads of all CTAs: every slot is counted

  int total = 0, from_here_on = 0;  // the expert's slots in all CTAs, and in this and the later ones
  if (alone) {
    total = from_here_on = counts[thread];
  } else if (thread < p.experts) {
    UNROLL for (int cta = 0; cta < MOST_CTAS; ++cta) {
      const int count = cta < gridDim.x ? load_from_cta(in_cta(shared_address(counts + thread), cta)) : 0;
      total += count, from_here_on += cta >= blockIdx.x ? count : 0;
    }
  }
  const int end_in_warp = running_sum(total);
  if (lane_index() == 31) warp_totals[thread / 32] = end_in_warp;
  if (!alone) cluster_arrive();
  __syncthreads();  // all threads: every warp's total is written
  const int end = end_in_warp + __reduce_add_sync(~0u, lane_index() < thread / 32 ? warp_totals[lane_index()] : 0);
  if (blockIdx.x == 0 && thread < p.experts) reinterpret_cast<int*>(p.ends)[thread] = end;
  next_row[thread] = end - from_here_on;
  __syncthreads();  // all threads: every expert's next row is written

  for_each_slot(p, [&](int slot, int expert) {
    const int row = expert >= 0 ? atomicAdd(next_row + expert, 1) : -1;
    reinterpret_cast<int*>(p.row_of_slot)[slot] = row;
    if (row >= 0) reinterpret_cast<int*>(p.token_of_row)[row] = divide(slot, p.top_k);
  });
  __syncwarp();  // the whole warp: its lanes have left the loop, as the aligned barrier below requires
  if (!alone) cluster_wait();  // all threads of all CTAs: this CTA's counts have been read
}
