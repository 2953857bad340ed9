// The dynamic tile scheduler: one warp of each cluster, which turns the groups' sizes into tiles for queue.cuh.
//
// The cluster tiles are numbered group by group. A cluster takes the next index from a global counter just before it
// runs out of work. Tiles differ in cost, so a static order would leave some clusters far behind; and this way tiles
// that read the same weights start together, and find them in L2. A tile's bits do not depend on who takes it.
//
// A last wave that is half empty is avoided if enough of the last groups are small. On those a pair works apart: each
// CTA takes all the rows and columns of its own, which makes one cluster tile of two. Otherwise that wave's tiles are
// halved by their rows.
#pragma once
#include "common/groups.cuh"
#include "gemm/scheduler/queue.cuh"

// The last cluster of a launch leaves its counter at zero.
struct Counter { u32 tiles_taken, clusters_done; };
__device__ Counter counters[COUNTERS];

template <class Scan> struct DynamicScheduler {
  static constexpr bool FITS_TAIL = RAGGED_ROWS && !SWAPPED;
  static constexpr int WHOLE = -1;  // in place of a half's number
  const GroupedParams& p;
  Scan scan{p.groups, RAGGED_ROWS && p.clears};
  int scanned_tiles = 0;  // cluster tiles of all groups so far, the lanes' 32 included
  int first_half;         // the index from which two of them are the halves of one tile
  int first_tile, tiles;  // of this lane's group
  bool works_apart;       // likewise
  Span padding = {};      // the rows to clear while the latest tile runs

  DEVICE static void run(const GroupedParams& p, TileQueue queue) {
    if (lane_index() * 16 < (p.groups.form == SLOTS ? p.groups.limit : p.groups.count)) pull_into_l2(p.groups.data + lane_index() * 16 * p.groups.stride);
    wait_for_barriers(true);
    if (multicast_index() > 0) return;
    p.known_early ? pdl_skip_wait() : pdl_wait();
    DynamicScheduler scheduler{p};
    for (int index = blockIdx.z;; index = gridDim.z + (p.counter < 0 ? index : next_tile(counters[p.counter]))) {
      const Tile tile = scheduler.tile_at(index);
      publish(tile, queue);
      if (tile.k_steps == TileQueue::NO_MORE_TILES) break;
      if (RAGGED_ROWS && scheduler.padding.size && !p.out.accumulate) scheduler.clear_padding(early(SWAPPED ? tile.row : tile.column), tile.apart);
      barrier_wait(queue.wanted(), queue.position++ % 2);
    }
    if (p.counter >= 0 && lane_index() == 0) leave(counters[p.counter]);

    // The other multicast CTA still arrives on this CTA's barriers, so this warp must not exit before it has.
    ROLLED for (int i = 1; i < TileQueue::SLOTS; ++i) ++queue.position, barrier_wait(queue.empty(), queue.phase() ^ 1);
  }

  DEVICE static int next_tile(Counter& counter) {
    return early(lane_index() == 0 ? atomicAdd(&counter.tiles_taken, 1) : 0);
  }
  DEVICE static void leave(Counter& counter) {
    if (atomicInc(&counter.clusters_done, gridDim.z - 1) == gridDim.z - 1) counter.tiles_taken = 0;
  }

  // Lane s has the tile of multicast CTA s, and writes it to that CTA's queue.
  DEVICE static void publish(const Tile& tile, const TileQueue& queue) {
    float words[TileQueue::TILE_WORDS];
    TileQueue::encode(tile, words);
    barrier_wait(queue.empty(), queue.phase() ^ 1);
    __syncwarp();  // the whole warp: no lane is still waiting when the slot's next phase ends
    if (lane_index() == 0) {
      store_shared4(queue.tile(), words), store_shared4(queue.tile() + 16, words + 4);
      barrier_arrive(in_cta(queue.full(), 0));
    } else if (lane_index() < multicast_ctas()) {
      const u32 to = in_cta(queue.tile(), 1), full = in_cta(queue.full(), 1);
      barrier_arrive_expecting_in_cta(full, sizeof(words));
      send4(to, words, full), send4(to + 16, words + 4, full);
    }
  }

  DEVICE int own_size() const { return scan.span.size - (RAGGED_ROWS ? scan.span.padding : 0); }

  DEVICE int tiles_down(int size) const {
    return RAGGED_ROWS ? divide(size + p.cluster_rows.value - 1, p.cluster_rows) : size || p.clears ? p.down : 0;
  }

  // The indices must be asked for in rising order.
  DEVICE Tile tile_at(int index) {
    padding.size = 0;
    while (index >= scanned_tiles) {
      if (!scan.advance()) return {0, 0, 0, 0, TileQueue::NO_MORE_TILES};
      tiles = RAGGED_ROWS || scan.group < p.groups.count ? tiles_down(own_size()) * p.across : 0;
      const int before = scanned_tiles;
      first_half = scanned_tiles += __reduce_add_sync(~0u, tiles), works_apart = false;
      if (FITS_TAIL && scan.has_last_group()) fit_tail(before);
      if (index < scanned_tiles) first_tile = before + running_sum(tiles) - tiles;
    }
    const int half = FITS_TAIL && index >= first_half ? (index - first_half) % 2 : WHOLE;
    if (half != WHOLE) index = first_half + (index - first_half) / 2;
    const int owner = __popc(__ballot_sync(~0u, first_tile + tiles <= index));
    const auto owners = [&](int value) { return __shfl_sync(~0u, value, owner); };
    const Span span{owners(scan.span.start), owners(own_size()), owners(scan.span.padding)};
    return tile_in(owners(scan.group), span, index - owners(first_tile), half, FITS_TAIL && owners(works_apart));
  }

  // Changes only the lanes' groups, which come after `before` tiles.
  DEVICE void fit_tail(int before) {
    const int last_wave = scanned_tiles % gridDim.z, saving = p.b.multicast && own_size() <= BLOCK_M ? tiles / 2 : 0;
    if (last_wave == 0 || 2 * last_wave > gridDim.z) return;
    const int savings = __reduce_add_sync(~0u, saving), later_savings = savings - running_sum(saving);
    if (scanned_tiles > gridDim.z && savings >= last_wave) {
      works_apart = saving && later_savings < last_wave;
      tiles -= works_apart * saving;
      first_half = scanned_tiles = before + __reduce_add_sync(~0u, tiles);
    } else if (BLOCK_M > 64) {
      const int halved = min(last_wave, scanned_tiles - before);
      first_half -= halved, scanned_tiles += halved;
    }
  }

  // This warp is idle while the tile runs. As a tile of their own, the zeros would stall the pipeline.
  DEVICE void clear_padding(int first_column, int apart) const {
    constexpr int AT_ONCE = BUFFERS ? 16 / size_of(OUT_TYPE) : 1;  // a result that TMA stores is aligned
    const int end = min(first_column + (p.raster.cluster_columns << apart), p.out.columns);
    ROLLED for (int column = first_column + AT_ONCE * lane_index(); column < end; column += AT_ONCE * 32) {
      char* at = element(p.out.at, 0, padding.start, column);
#pragma unroll 4
      for (int row = 0; row < padding.size; ++row, at += p.out.at.row_stride) {
        if (BUFFERS) store_four(at, {}, FLOAT32, true);
        else store_number(at, 0, p.out.type, true);
      }
    }
    __syncwarp();  // the whole warp: it goes on converged
  }

  // `index` counts the group's cluster tiles, rasterised as in static.cuh. The span's size leaves out its padding.
  DEVICE Tile tile_in(int group, Span span, int index, int half, bool apart) {
    const Raster& raster = p.raster;
    const int cta = lane_index(), down = tiles_down(span.size);
    const int swizzle_top = divide(index, raster.per_swizzle) * raster.swizzle.value;
    const int in_swizzle = remainder(index, raster.per_swizzle);
    const u32 height = min(raster.swizzle.value, down - swizzle_top);
    const int in_row = in_swizzle / height, tile_m = swizzle_top + in_swizzle - in_row * height;
    // The whole warp acts on the padding and on the K steps, so those must not depend on `cta`.
    const int tile_n = apart ? 2 * in_row + cta : in_row;
    const int column = tile_n * raster.cluster_columns + cta * raster.cta_offset_n;
    if constexpr (RAGGED_K) {
      const int first_k = !SCALED ? span.start : p.groups.form == SIZES ? span.start / 128 : first_scale_block(group, span.start);
      return {group, tile_m * raster.cluster_rows + cta * raster.cta_offset_m, column, first_k,
              (span.size + BLOCK_K - 1) / BLOCK_K, span.size};
    } else {
      // The rows are spread evenly over the cluster tiles, in units of one warpgroup's rows in each CTA. If SWAPPED
      // they are the tile's columns, which come in eights; the raster is still the result's.
      constexpr int UNIT = SWAPPED ? 8 : 64;
      const int unit_shift = SWAPPED ? 3 : raster.cta_offset_m ? 7 : 6, units = (span.size - 1 >> unit_shift) + 1;
      const int least = u32(units) / down, larger_tiles = units - least * down;
      const int whole_units = least + (tile_m < larger_tiles), own_units = half == WHOLE ? whole_units : half < whole_units;
      const int top = tile_m * least + min(tile_m, larger_tiles) + max(half, 0) << unit_shift;
      const int first = top + (raster.cta_offset_m && !apart ? cta * 64 * own_units : 0);
      const int rows = !apart ? max(min(span.size - first, UNIT * own_units), 0) : tile_n < p.across ? span.size : 0;
      if (tile_m == down - 1 && half < 1) padding = {span.start + span.size, span.padding};
      [[maybe_unused]] const int row = span.start + first;  // NVRTC 13.5 warns of it where this branch is discarded
      return {group, SWAPPED ? column : row, SWAPPED ? row : column, 0, group < p.groups.count && own_units ? p.k_steps : 0,
              rows, span.size <= p.streaming_rows && half == WHOLE, apart};
    }
  }
};
