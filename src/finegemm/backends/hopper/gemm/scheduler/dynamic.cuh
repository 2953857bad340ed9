// The warp that turns the groups' sizes into tiles.
//
// The steps are numbered group by group. A cluster takes the next free number just before it runs out of work.
// Tiles differ in cost, so fixed turns would leave some clusters far behind; and this way the tiles that read
// the same weights start together, and find them in L2. Which cluster takes a tile has no bearing on its bits.
#pragma once
#include "common/groups.cuh"
#include "gemm/scheduler/queue.cuh"

// The last cluster of a launch leaves its counter at zero.
struct Counter { u32 steps_taken, clusters_done; };
__device__ Counter counters[COUNTERS];

template <class Scan> struct Dealer {
  const GroupedParams& p;
  Scan scan{p.groups, RAGGED_ROWS && p.clears};
  int scanned_steps = 0;  // of all groups so far, the lanes' 32 included
  int first_step, steps;  // of this lane's group
  Span padding = {};      // that goes with the latest tile

  DEVICE static void run(const GroupedParams& p, Queue queue) {
    if (lane_index() * 16 < p.groups.count) pull_into_l2(p.groups.data + lane_index() * 16 * p.groups.stride);
    wait_for_barriers(true);
    if (sharer_index() > 0) return;
    wait_for_previous_kernel();
    Dealer dealer{p};
    for (int step = blockIdx.z;; step = gridDim.z + (p.counter < 0 ? step : take_step(counters[p.counter]))) {
      const Tile tile = dealer.tile_at(step);
      hand_out(tile, queue);
      if (tile.k_blocks == Queue::NO_MORE_TILES) break;
      if (RAGGED_ROWS && dealer.padding.size && !p.out.accumulate) dealer.clear_padding(early(tile.column));
      barrier_wait(queue.wanted(), queue.position++ % 2);
    }
    if (p.counter >= 0 && lane_index() == 0) leave(counters[p.counter]);

    // The other sharing block still arrives on this block's barriers: stay until it has.
    ROLLED for (int i = 1; i < Queue::SLOTS; ++i) ++queue.position, barrier_wait(queue.empty(), queue.phase() ^ 1);
  }

  DEVICE static int take_step(Counter& counter) {
    return early(lane_index() == 0 ? atomicAdd(&counter.steps_taken, 1) : 0);
  }
  DEVICE static void leave(Counter& counter) {
    if (atomicInc(&counter.clusters_done, gridDim.z - 1) == gridDim.z - 1) counter.steps_taken = 0;
  }

  // Lane s has sharing block s's tile.
  DEVICE static void hand_out(const Tile& tile, const Queue& queue) {
    float words[Queue::TILE_WORDS];
    Queue::encode(tile, words);
    barrier_wait(queue.empty(), queue.phase() ^ 1);
    __syncwarp();  // the whole warp: no lane is still waiting when the slot's next phase ends
    if (lane_index() == 0) {
      store_shared4(queue.tile(), words), store_shared4(queue.tile() + 16, words + 4);
      barrier_arrive(in_block(queue.full(), 0));
    } else if (lane_index() < sharers()) {
      const u32 to = in_block(queue.tile(), 1), full = in_block(queue.full(), 1);
      barrier_arrive_expecting_in_block(full, sizeof(words));
      send4(to, words, full), send4(to + 16, words + 4, full);
    }
  }

  DEVICE int own_size() const { return scan.span.size - (RAGGED_ROWS ? scan.span.padding : 0); }

  DEVICE int steps_down(int size) const {
    return RAGGED_ROWS ? divide(size + p.row_step.value - 1, p.row_step) : size || p.clears ? p.down : 0;
  }

  // The steps must be asked for in rising order.
  DEVICE Tile tile_at(int step) {
    padding.size = 0;
    while (step >= scanned_steps) {
      if (!scan.advance()) return {0, 0, 0, 0, Queue::NO_MORE_TILES};
      steps = RAGGED_ROWS || scan.group < p.groups.count ? steps_down(own_size()) * p.across : 0;
      const int before = scanned_steps;
      scanned_steps += __reduce_add_sync(~0u, steps);
      if (step < scanned_steps) first_step = before + running_sum(steps) - steps;
    }
    const int owner = __popc(__ballot_sync(~0u, first_step + steps <= step));
    const auto owners = [&](int value) { return __shfl_sync(~0u, value, owner); };
    const Span span{owners(scan.span.start), owners(own_size()), owners(scan.span.padding)};
    return tile_in(owners(scan.group), span, step - owners(first_step));
  }

  // This warp is idle while the tile runs. As a tile of their own, the zeros would stall the pipeline.
  DEVICE void clear_padding(int first_column) const {
    constexpr int AT_ONCE = BUFFERS ? 16 / size_of(OUT_TYPE) : 1;  // a result that is stored in boxes is aligned
    const int end = min(first_column + p.walk.column_step, p.out.columns);
    ROLLED for (int column = first_column + AT_ONCE * lane_index(); column < end; column += AT_ONCE * 32) {
      char* at = element(p.out.at, 0, padding.start, column);
#pragma unroll 4
      for (int row = 0; row < padding.size; ++row, at += p.out.at.row_stride) {
        if (BUFFERS) store_four(at, {}, FLOAT32, true);
        else store_number(at, 0, p.out.type, true);
      }
    }
    __syncwarp();  // the whole warp: it goes on undivided
  }

  // The span's size leaves out its padding.
  DEVICE Tile tile_in(int group, Span span, int step) {
    const Walk& walk = p.walk;
    const int sharer = lane_index(), down = steps_down(span.size);
    const int band_top = divide(step, walk.per_band) * walk.band_height.value, in_band = remainder(step, walk.per_band);
    const u32 height = min(walk.band_height.value, down - band_top);
    const int step_across = in_band / height, step_down = band_top + in_band - step_across * height;
    const int column = step_across * walk.column_step + sharer * walk.sharer_columns;
    if constexpr (RAGGED_K) {
      const int first_k = !SCALED ? span.start : p.groups.form == SIZES ? span.start / 128 : first_block(group, span.start);
      return {group, step_down * walk.row_step + sharer * walk.sharer_rows, column, first_k,
              (span.size + BLOCK_K - 1) / BLOCK_K, span.size};
    } else {
      // The rows are spread evenly over the steps, in units of one warpgroup's rows in each block.
      const int unit_shift = walk.sharer_rows ? 7 : 6, units = (span.size - 1 >> unit_shift) + 1;
      const int least = u32(units) / down, larger_steps = units - least * down;
      const int own_units = least + (step_down < larger_steps);
      const int top = step_down * least + min(step_down, larger_steps) << unit_shift;
      const int first = top + (walk.sharer_rows ? sharer * 64 * own_units : 0);
      if (step_down == down - 1) padding = {span.start + span.size, span.padding};
      return {group, span.start + first, column, 0, group < p.groups.count ? p.k_blocks : 0,
              max(min(span.size - first, 64 * own_units), 0), span.size <= p.streaming_rows};
    }
  }
};
