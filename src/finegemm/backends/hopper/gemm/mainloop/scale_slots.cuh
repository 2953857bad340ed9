// The scales of weights that are widened, and any zero points. Each row of the tile has a slot for a run of 16 bytes of
// them, which lasts for several K steps; or for all those of one step, if they are more.
//
// A checkpoint's rows of scales start at any address, so a slot gets the two aligned vectors that hold the run, and its
// reader skips what comes before that. Whatever lies past the row's end arrives as zeros.
// The scales of FP8 tokens come with every stage.
#pragma once
#include "gemm/pipeline.cuh"

constexpr bool HAS_ZERO_POINTS = ELEMENT == UINT4;
constexpr int SLOTS_BYTES = BLOCK_M * 36;
static_assert(SLOTS_BYTES * (1 + HAS_ZERO_POINTS) + SCALED * B_BOXES * BLOCK_N * 4 <= SCALE_BYTES);

// The gaps spare the readers of eight rows bank conflicts.
DEVICE u32 slot_of(int row) { return row * 32 + row / 4 * 16; }

// The weights that a row of the tile has. A gated tile has the gate's rows, and then the same rows of the up weights.
struct WeightRow {
  const Scales& scales;
  const Widening& widening;
  const int batch, row;

  template <class P> DEVICE static WeightRow at(const P& p, const Tile& tile, int row) {
    if constexpr (GATED) {
      const bool up = row >= BLOCK_M / 2;
      return {up ? p.up_scales : p.a_scales, up ? p.up_widening : p.widening, tile.batch, tile.row + row - up * (BLOCK_M / 2)};
    } else {
      return {p.a_scales, p.widening, tile.batch, tile.row + row};
    }
  }
  // Rows past the end repeat the last one.
  DEVICE const char* first(bool zero_points) const {
    const Scales& of = zero_points ? widening.zero_points : scales;
    return element(of.at, batch, min(row, of.last_row) >> of.row_shift, 0);
  }
};

// The bytes in a row of scales, or of zero points, before those of value k.
DEVICE int bytes_before(const GemmParams& p, int k, bool zero_points) {
  if (ELEMENT == E2M1) return u32(k) / (SCALE_TYPE == FLOAT8_E4M3FN ? 16 : 32);
  return k >> p.widening.k_shift << (zero_points ? 0 : p.widening.size_shift);
}

// Each stage has a set of slots, and the runs take those in turn. No run is shorter than a K step, so once the stage of
// a run's first step is empty, the next set is free too; and once that stage is full, so is the set.
struct Slots {
  int set = -1, run;

  DEVICE void start_tile() { run = -1; }
  // Gives whether K step k starts a run.
  DEVICE bool move_to(const GemmParams& p, int k) {
    const int last = run;
    run = u32(bytes_before(p, k * BLOCK_K, false)) / 16;
    if (run != last && ++set == p.shared.stages) set = 0;
    return run != last;
  }
  DEVICE u32 first(const Ring& ring, bool zero_points) const { return ring.base + SCALES_AT + set * SCALE_BYTES + zero_points * SLOTS_BYTES; }
};

DEVICE u32 token_slot(const Ring& ring, int block, int token) { return ring.b_scales(SLOTS_BYTES) + (block * BLOCK_N + token) * 4; }

// For K step k. Tokens and blocks past the end repeat the last one.
DEVICE void copy_token_scales(const GemmParams& p, const Ring& ring, const Tile& tile, int token, int k) {
  const Scales& scales = p.b_scales;
  const char* const first = element(scales.at, tile.batch, min(tile.column + token, scales.last_row) >> scales.row_shift, 0);
  UNROLL for (int i = 0; i < B_BOXES; ++i)
    copy_float(token_slot(ring, i, token), first + min(k * B_BOXES + i, (p.widening.groups - 1) >> 2) * scales.at.column_stride);
}

// Two of these warps take turns with the rows and the tokens.
template <bool IS_FIRST> struct ScaleProducer {
  static constexpr int LANES = 64, ROWS = BLOCK_M / LANES;
  const Params& p;

  DEVICE ScaleProducer(const Params& p) : p(p) {}
  DEVICE int arrivals() const { return 32; }

  template <class Scheduler> DEVICE void run(Scheduler scheduler, Ring ring) const {
    wait_for_barriers(Scheduler::SIGNALS_OTHER_CTAS);
    const int own = lane_index() + 32 * !IS_FIRST;
    Slots slots;
    scheduler.template for_each_tile<32>([&](const Tile& tile) {
      const char* rows[1 + HAS_ZERO_POINTS][ROWS];
      UNROLL for (int i = 0; i < ROWS; ++i)
        UNROLL for (int part = 0; part <= HAS_ZERO_POINTS; ++part) {
          rows[part][i] = WeightRow::at(p, tile, own + LANES * i).first(part);
          asm volatile("" : "+l"(rows[part][i]));
        }
      slots.start_tile();
      pdl_wait();  // only here, so that the first tile's addresses are ready by then
      ROLLED for (int k = tile.first_k; k < tile.first_k + tile.k_steps; ++k, ring.advance()) {
        ring.wait_until_empty();
        if (slots.move_to(p, k)) {
          copy(slots.first(ring, false) + slot_of(own), rows[0], k, false);
          if (HAS_ZERO_POINTS && p.widening.zero_points.at.data) copy(slots.first(ring, true) + slot_of(own), rows[HAS_ZERO_POINTS], k, true);
        }
        if (SCALED && !RESIDENT)
          UNROLL for (int i = 0; i < BLOCK_N; i += LANES)
            if (own + i < BLOCK_N) copy_token_scales(p, ring, tile, own + i, k);
        arrive_after_copies(ring.full());
      }
    });
    wait_for_copies();
  }

  DEVICE void copy(u32 to, const char* const (&rows)[ROWS], int k, bool zero_points) const {
    const int size = zero_points ? 1 : 1 << p.widening.size_shift, first = bytes_before(p, k * BLOCK_K, zero_points) & ~15;
    const int wanted = max(bytes_before(p, BLOCK_K, zero_points), 16), left = p.widening.groups * size - first;
    // Each instruction here delays a consumer warp, so only the runs near a row's end count their bytes.
    if (left >= wanted + 15) for_each_vector(to, rows, first, wanted, [](u32 to, const char* from, int) { copy_cached_vector(to, from); });
    else for_each_vector(to, rows, first, wanted, [&](u32 to, const char* from, int offset) {
      const int bytes = max(min(left - offset, 16), 0);
      if (bytes == 0) from -= 16;
      if (UNLIKELY(ends_inside(p, from, zero_points))) copy_bytewise(to, from, bytes);
      else copy_bytes(to, from, bytes);
    });
  }

  // Whether the tensor does, in that vector. Then memcheck would object to any cp.async of it.
  template <class P> DEVICE static bool ends_inside(const P& p, const char* vector, bool zero_points) {
    const auto ends = [&](const Scales& of) { return u64(of.at.data + of.bytes - vector) < 16; };
    if constexpr (GATED) if (ends(zero_points ? p.up_widening.zero_points : p.up_scales)) return true;
    return ends(zero_points ? p.widening.zero_points : p.a_scales);
  }

  DEVICE static void copy_bytewise(u32 to, const char* from, int bytes) {
    ROLLED for (int i = 0; i < 16; ++i) store_shared_byte(to + i, i < bytes ? from[i] : 0);
    __threadfence_block();  // the lane's arrival covers only cp.async
  }

  // Calls visit(to, from, how far that is past the row's byte `first`) for the vectors with the `wanted` bytes.
  template <class Visit> DEVICE static void for_each_vector(u32 to, const char* const (&rows)[ROWS], u32 first, int wanted, Visit visit) {
    UNROLL for (int i = 0; i < ROWS; ++i) {
      const u64 at = reinterpret_cast<u64>(rows[i]) + first;
      const char* const vector = reinterpret_cast<const char*>(at & ~15ull);
      const int skipped = at % 16;
      visit(to + slot_of(LANES * i), vector, -skipped);
      if (skipped > 16 - wanted) visit(to + slot_of(LANES * i) + 16, vector + 16, 16 - skipped);
    }
  }
};
