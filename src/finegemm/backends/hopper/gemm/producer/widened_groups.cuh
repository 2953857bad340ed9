// The producer warps of a grouped product whose weights are widened: the dynamic scheduler, and one each for the
// weights, their scales and the tokens.
#pragma once
#include "gemm/producer/queued.cuh"
#include "gemm/scheduler/dynamic.cuh"

// A gated tile has a box of the gate's weights, and one of the up weights.
struct WeightLoad {
  const GatedParams& p;
  const Tile& tile;

  DEVICE static void prefetch_maps(const GatedParams& p) {
    if (lane_index() < 1 + GATED) prefetch_map(lane_index() ? p.up_map : p.a_maps.whole);
  }

  DEVICE void issue(int k, const Ring& ring, u64 policy) const {
    barrier_arrive_expecting(ring.full(), A_BYTES);
    UNROLL for (int i = 0; i < A_BOXES; ++i)
      UNROLL for (int up = 0; up <= GATED; ++up) {
        const Box box{(k * A_BOXES + i) * A_LINE, tile.row, tile.batch * (up ? p.up_batched : p.a.batched)};
        tma_load(ring.tiles() + (2 * i + up) * (BLOCK_M / 2) * A_LINE, up ? p.up_map : p.a_maps.whole, box, ring.full(), policy);
      }
  }
};

// A warp copies just the group's tokens by cp.async, into TMA's 128-byte swizzle, and any scales. They may be gathered.
struct TokenLoad {
  static constexpr int VECTORS = 8 * B_BOXES, AT_ONCE = 32 / VECTORS, HELD = (BLOCK_N + 31) / 32;
  const GatedParams& p;
  const Tile& tile;
  const int lane = lane_index(), vector = lane % VECTORS, in_copy = lane / VECTORS;
  u32 rows[HELD];  // lane l has those of tokens l, l + 32 and so on; past the tile's last they repeat it

  DEVICE TokenLoad(const GatedParams& p, const Tile& tile) : p(p), tile(tile) {
    UNROLL for (int i = 0; i < HELD; ++i) {
      const int row = tile.column + min(32 * i + lane, tile.extent - 1);
      rows[i] = p.tokens && tile.k_steps ? reinterpret_cast<const u32*>(p.tokens)[row] : row;
    }
  }

  DEVICE void run(Ring& ring) const {
    const char* from = p.inputs + tile.batch * p.input_batch_stride + 16 * vector;
    ROLLED for (u32 k = 0; k < tile.k_steps; ++k, from += 16 * VECTORS, ring.advance()) {
      const u32 left = p.row_bytes - k * 16 * VECTORS;
      ring.wait_until_empty();
      // Each instruction here delays a consumer warp, so only the last step counts its bytes.
      if (left >= 16 * VECTORS) {
        UNROLL for (int token = 0; token < BLOCK_N; token += AT_ONCE) {
          if (token % (4 * AT_ONCE) == 0 && token >= tile.extent) break;
          copy_vector(place(ring, token), in_row(from, rows[token / 32], token));
        }
      } else {
        const int bytes = max(min(int(left) - 16 * vector, 16), 0);
        UNROLL for (int i = 0; i < HELD; ++i)
          ROLLED for (int token = 32 * i; token < min(32 * i + 32, tile.extent); token += AT_ONCE)
            copy_bytes(place(ring, token), in_row(bytes ? from : from - 16 * vector, rows[i], token), bytes);
      }
      if (SCALED)
        UNROLL for (int i = 0; i < HELD; ++i)
          if (32 * i + lane < min(tile.extent, BLOCK_N)) copy_token_scales(p, ring, tile, 32 * i + lane, rows[i], k);
      arrive_after_copies(ring.full());
    }
  }

  // For this lane's part of the copy that starts with `token`.
  DEVICE u32 place(const Ring& ring, int token) const {
    return ring.tiles() + A_BYTES + (vector / 8 * BLOCK_N + in_copy + token) * 128 + (vector % 8 ^ in_copy ^ token % 8) * 16;
  }
  DEVICE const char* in_row(const char* from, u32 held, int token) const {
    return offset_by(from, __shfl_sync(~0u, held, token % 32 + in_copy), p.input_stride);
  }
};

struct Producer {
  static constexpr int QUEUE_READERS = 3;

  DEVICE static int arrivals(const Params&) { return 1 + 2 * 32; }

  DEVICE static void run(const Params& p, Ring ring, int role) {
    Scheduler scheduler(p, ring);
    if (role == 0 && !GATED && p.groups.form == LABELS) return DynamicScheduler<LabelScan>::run(p, scheduler.queue);
    if (role == 0) return DynamicScheduler<GroupScan>::run(p, scheduler.queue);
    if (role == 1) return load_queued_tiles<WeightLoad>(p, scheduler, ring);
    if (role == 2) return ScaleProducer<true>(p).run(scheduler, ring);
    wait_for_barriers(true);
    pdl_wait();
    scheduler.for_each_tile<32>([&](const Tile& tile) { TokenLoad(p, tile).run(ring); });
    wait_for_copies();
  }
};
