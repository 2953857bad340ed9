// The loading warps of a Mixture-of-Experts layer's first product: the dealer, one for the weights, and two
// that gather the tokens' rows, which the copy engine cannot do.
#pragma once
#include "dealer.cuh"
#include "load_queued.cuh"

static_assert(ROWS == 128 && COLUMNS == 256);

// B is 128 rows of the gate's weights, then the same rows of the up weights. Two sharing blocks load one each.
struct GateAndUp {
  const GatedParams& p;
  const Tile& tile;
  const char* const scales[2] = {first_scale(p.b_scales, tile, tile.column), first_scale(p.up_scales, tile, tile.column)};

  DEVICE static void prefetch_maps(const GatedParams& p) {
    if (lane_index() < 2) prefetch_map(lane_index() ? p.up_map : p.b_maps.whole);
  }

  DEVICE void issue(int k, const Ring& ring, u64 policy) const {
    if (SCALED) {
      copy_float(ring.scales() + ROWS * 4, scales[0] + k * p.b_scales.at.column_stride);
      copy_float(ring.scales() + ROWS * 4 + 4, scales[1] + k * p.up_scales.at.column_stride);
      hold_until_copied(ring.full());
    }
    barrier_arrive_expecting(ring.full(), COLUMNS * 128);
    UNROLL for (int up = 0; up < 2; ++up) {
      if (p.b.shared && up != sharer_index()) continue;
      const Box box{k * BLOCK_K, tile.column, tile.batch * (up ? p.up_batched : p.b.batched)};
      load_box(ring.tiles() + A_BYTES + up * 128 * 128, up ? p.up_map : p.b_maps.whole, box, ring, policy, p.b.shared);
    }
  }
};

// A warp gathers 64 rows and their scales. Eight lanes copy a line, and swizzle it as the copy engine would.
DEVICE void gather_tile(const GatedParams& p, const Tile& tile, Ring& ring, int top) {
  const int lane = lane_index(), piece = lane % 8, line = lane / 8, rows = tile.extent - top;
  const u32* const first_token = reinterpret_cast<const u32*>(p.tokens) + tile.row + top;
  // Rows come 16 at a time, and the spare ones repeat token 0.
  u32 tokens[16], scale_rows[2];
  UNROLL for (int i = 0; i < 16; ++i) tokens[i] = line < rows - 4 * i ? first_token[line + 4 * i] : 0;
  UNROLL for (int i = 0; i < 2 * SCALED; ++i)
    scale_rows[i] = lane < rows - 32 * i ? first_token[lane + 32 * i] >> p.a_scales.row_shift : 0;

  ROLLED for (int k = 0; k < tile.k_blocks; ++k, ring.advance()) {
    const int offset = 128 * k + 16 * piece, bytes = max(min(p.row_bytes - offset, 16), 0);
    const char* const from = p.inputs + (bytes ? offset : 0);
    const u32 to = ring.tiles() + (top + line) * 128 + (piece ^ line) * 16;
    ring.wait_until_empty();
    UNROLL for (int i = 0; i < 16; ++i) {
      if (i % 4 == 0 && 4 * i >= rows) break;
      copy_vector((to ^ i % 2 * 64) + i * 4 * 128, from, tokens[i], p.input_stride, bytes);
    }
    UNROLL for (int i = 0; i < 2 * SCALED; ++i)
      if (lane < rows - 32 * i) copy_float(ring.scales() + (top + 32 * i + lane) * 4, element(p.a_scales.at, 0, scale_rows[i], k));
    arrive_after_copies(ring.full());
  }
}

struct Loaders {
  static constexpr int READERS = 3;

  DEVICE static int arrivals(const Params&) { return 1 + 2 * 32; }

  DEVICE static void run(const Params& p, Ring ring, int loader) {
    Schedule schedule(p, ring);
    if (loader == 0) return Dealer::run(p, schedule.queue);
    if (loader == 1) return load_queued_tiles<GateAndUp>(p, schedule, ring);
    wait_for_barriers(true);
    wait_for_previous_kernel();
    schedule.for_each_tile<32>([&](const Tile& tile) { gather_tile(p, tile, ring, 64 * (loader - 2)); });
    wait_for_copies();
  }
};
