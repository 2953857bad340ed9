// The producer warps of the MoE layer's first product: the dynamic scheduler, one for the weights, and two that gather
// the tokens' rows, which TMA cannot do.
#pragma once
#include "gemm/scheduler/dynamic.cuh"
#include "gemm/producer/queued.cuh"

static_assert(BLOCK_N == 2 * BLOCK_M && BLOCK_M == (PAIRED ? 64 : 128));

// B is 128 rows of the gate's weights, then the same rows of the up weights. Two multicast CTAs load one half each.
struct GateAndUp {
  const GatedParams& p;
  const Tile& tile;
  const char* const scales[2] = {first_scale(scales_of(0), tile, tile.column), first_scale(scales_of(1), tile, tile.column)};

  DEVICE const Scales& scales_of(int half) const { return is_up_column(128 * half) ? p.up_scales : p.b_scales; }

  DEVICE static void prefetch_maps(const GatedParams& p) {
    if (lane_index() < 2) prefetch_map(lane_index() ? p.up_map : p.b_maps.whole);
  }

  DEVICE void issue(int k, const Ring& ring, u64 policy) const {
    if (SCALED) {
      UNROLL for (int half = 0; half < BLOCK_N / 128; ++half)
        copy_float(ring.scales() + (BLOCK_M + half) * 4, scales[half] + k * scales_of(half).at.column_stride);
      hold_until_copied(ring.full());
    }
    barrier_arrive_expecting(ring.full(), BLOCK_N * 128);
    const bool multicast = p.b.multicast && !tile.apart;
    UNROLL for (int half = 0; half < BLOCK_N / 128; ++half) {
      if (multicast && half != multicast_index()) continue;
      const bool up = is_up_column(128 * half);
      const Box box{k * BLOCK_K, tile.column, tile.batch * (up ? p.up_batched : p.b.batched)};
      load_box(ring.tiles() + A_BYTES + half * 128 * 128, up ? p.up_map : p.b_maps.whole, box, ring, policy, multicast);
    }
  }
};

// Two warps gather the rows and their scales by cp.async. Eight lanes copy a line, in TMA's 128-byte swizzle. Each
// instruction here delays a consumer warp, so a lane keeps a pointer for each of its rows, and seldom moves it.
struct Gatherer {
  static constexpr int COPIES = BLOCK_M / 8, SCALE_COPIES = SCALED ? BLOCK_M / 64 : 0, UNROLLED = 8;
  const GatedParams& p;
  const int rows, thread = threadIdx.x % 64, piece = thread % 8, line = thread / 8;
  const char *from[COPIES], *scales[2];

  // Rows past the tile's last repeat token 0. With few rows, its slice of L2 would set the pace if many did.
  DEVICE Gatherer(const GatedParams& p, const Tile& tile) : p(p), rows(tile.extent) {
    const u32* const tokens = reinterpret_cast<const u32*>(p.tokens) + tile.row;
    const int listed = p.tokens ? rows : 0;
    const auto token_of = [&](int first, int row) { return row < listed - first ? tokens[row + first] : 0; };
    UNROLL for (int i = 0; i < COPIES; ++i) from[i] = offset_by(p.inputs + 16 * piece, token_of(8 * i, line), p.input_stride);
    UNROLL for (int i = 0; i < SCALE_COPIES; ++i) scales[i] = first_scale(p.a_scales, tile, token_of(64 * i, thread));
  }

  DEVICE void run(Ring& ring) {
    int left = p.row_bytes;
    ROLLED for (; left >= 128 * UNROLLED; left -= 128 * UNROLLED, move_on(UNROLLED))
      UNROLL for (int k = 0; k < UNROLLED; ++k) fill(ring, [&](u32 to, const char* at) { copy_vector(to, at + 128 * k); });
    ROLLED for (; left > 0; left -= 128, move_on(1))
      fill(ring, [&](u32 to, const char* at) { copy_bytes(to, at, max(min(left - 16 * piece, 16), 0)); });
  }

  // Copies are skipped in batches, since there are registers for only four conditions. This is the batch's first row.
  DEVICE int first_of_batch(int copy) const { return copy == 0 ? line : copy < 4 ? 8 : copy < 8 ? 32 : 64; }

  template <class Copy> DEVICE void fill(Ring& ring, Copy copy) {
    const u32 to = ring.tiles() + line * 128 + (piece ^ line) * 16;
    ring.wait_until_empty();
    UNROLL for (int i = 0; i < COPIES; ++i)
      if (first_of_batch(i) < rows) copy(to + 8 * i * 128, from[i]);
    UNROLL for (int i = 0; i < SCALE_COPIES; ++i) {
      if (thread < rows - 64 * i) copy_float(ring.scales() + thread * 4 + 64 * i * 4, scales[i]);
      scales[i] += p.a_scales.at.column_stride;
    }
    arrive_after_copies(ring.full());
    ring.advance();
  }

  DEVICE void move_on(int k_steps) {
    UNROLL for (const char*& at : from) at = offset_by(at, k_steps, p.line_bytes);
  }
};

struct Producer {
  static constexpr int QUEUE_READERS = 3;

  DEVICE static int arrivals(const Params&) { return 1 + 2 * 32; }

  DEVICE static void run(const Params& p, Ring ring, int role) {
    Scheduler scheduler(p, ring);
    if (role == 0) return DynamicScheduler<GroupScan>::run(p, scheduler.queue);
    if (role == 1) return load_queued_tiles<GateAndUp>(p, scheduler, ring);
    wait_for_barriers(true);
    pdl_wait();
    scheduler.for_each_tile<32>([&](const Tile& tile) {
      if (!is_empty(tile)) Gatherer(p, tile).run(ring);
    });
    wait_for_copies();
  }
};
