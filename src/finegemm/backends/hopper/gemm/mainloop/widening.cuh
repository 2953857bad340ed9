// What the mainloops share that widen the weights to the tokens' type. The weights are A, since the tensor
// cores take only that from registers, and they are read in the checkpoint's layout.
//
// A tile of few rows has too few warps to hide their latencies. Then TEAMS sets of warps split each K step.
#pragma once
#include "gemm/mainloop/decoders.cuh"
#include "gemm/mainloop/scale_slots.cuh"

constexpr int TEAM_K = BLOCK_K / TEAMS, TEAM_WARPS = CONSUMER_WARPS / TEAMS, FRAGMENTS = ROW_WARPS / TEAM_WARPS;

// The scale and the zero point of a group, to apply in FP32 whatever they are.
template <class D = Decoder<ELEMENT>> struct InFp32 {
  float scale;
  u32 zero_point;

  DEVICE u32 pair(const u32* words, u32 selectors) const {
    const float2 values = D::values(words, selectors, zero_point);
    return pack_pair(values.x * scale, values.y * scale, OPERAND_TYPE);
  }
};

// Likewise, if they are usual and the decoder is packed.
template <class D> struct Packed {
  typename D::Factor factor;

  DEVICE u32 pair(const u32* words, u32 selectors) const { return D::pair(words, selectors, factor); }
};

// A warp has FRAGMENTS of 16 rows, and a lane two rows of each. In a gated tile those are a gate's and its up row.
struct WideningReader : RingReader {
  static constexpr int ROWS = 2 * FRAGMENTS, LINE_VECTORS = A_LINE / 16;
  static_assert(SWAPPED);

  const int line;  // the lane's, of each 8 rows
  const int team = TEAMS == 1 ? 0 : warp / TEAM_WARPS, first_row = warp % TEAM_WARPS * FRAGMENTS * (GATED ? 8 : 16) + line;
  Slots slots;
  u32 first_scales[ROWS][1 + HAS_ZERO_POINTS];  // where each row's run starts, in a set of slots
  float global_scales[2];

  DEVICE WideningReader(const Ring& ring, int warp, int line) : RingReader{ring, warp}, line(line) {}

  // From the lane's first row to its row r: always a multiple of 8.
  DEVICE static constexpr int down_to(int r) { return GATED ? r / 2 * 8 + r % 2 * (BLOCK_M / 2) : 8 * r; }

  // Where in a stage the first row has that byte of the K step. Under TMA's swizzle, vector j of a line lies at
  // j ^ (the line's offset / 128).
  DEVICE u32 weights_at(int byte) const {
    return (byte / A_LINE * BLOCK_M + first_row) * A_LINE + (byte % A_LINE ^ first_row * A_LINE / 128 % LINE_VECTORS * 16);
  }

  DEVICE void start_tile(const Params& p, const Tile& tile) {
    slots.start_tile();
    UNROLL for (int r = 0; r < ROWS; ++r) {
      const WeightRow weights = WeightRow::at(p, tile, GATED ? first_row % (BLOCK_M / 2) + down_to(r) : first_row + down_to(r));
      UNROLL for (int part = 0; part <= HAS_ZERO_POINTS; ++part)
        first_scales[r][part] = slot_of(first_row) + slot_of(down_to(r)) + reinterpret_cast<u64>(weights.first(part)) % 16;
      first_scales[r][0] = __shfl_sync(~0u, first_scales[r][0], lane_index());  // or ptxas works it out again in every K step
      const Matrices& global = weights.widening.global_scale;
      if (IS_NVFP4 && r < 2) global_scales[r] = global.data ? *reinterpret_cast<const float*>(element(global, tile.batch, 0, 0)) : 1;
    }
  }

  DEVICE void wait_for_step(const Params& p, int k) {
    slots.move_to(p, k);
    ring.wait_until_full();
  }

  // Where row r has its scale or its zero point for value `own` + `further` of K step k. The latter is a constant.
  DEVICE u32 scale_at(const Params& p, int k, int r, int own, int further, bool zero_point) const {
    const u32 step = slots.first(ring, zero_point) + u32(bytes_before(p, k * BLOCK_K, zero_point)) % 16;
    return first_scales[r][zero_point] + step + (ELEMENT == E2M1 ? u32(own) / GROUP + further / GROUP : bytes_before(p, own + further, zero_point));
  }

  DEVICE u32 zero_point(const Params& p, int k, int r, int own, int further) const {
    if constexpr (HAS_ZERO_POINTS)
      if (p.widening.zero_points.at.data) return load_shared_bytes<1>(scale_at(p, k, r, own, further, true));
    return 8;
  }

  DEVICE InFp32<> in_fp32(const Params& p, int k, int r, int own, int further = 0) const {
    const u32 at = scale_at(p, k, r, own, further, false);
    const u32 bits = ELEMENT == E2M1 ? load_shared_bytes<1>(at) : __float_as_uint(load_shared(at & ~3)) >> at % 4 * 8;
    return {scale_value(bits, ELEMENT == E2M1 ? SCALE_TYPE : p.widening.scale_type) * (1 / HEADROOM), zero_point(p, k, r, own, further)};
  }

  DEVICE static bool may_pack(const Params& p) { return ELEMENT != E4M3 || p.widening.powers_of_two; }

  template <class D> DEVICE Packed<D> packed(const Params& p, u32& doubt, int k, int r, int own, int further = 0) const {
    const u32 at = scale_at(p, k, r, own, further, false);
    u32 bits;
    if constexpr (ELEMENT == E4M3) {  // as BF16, and above that whatever does not fit
      const bool is_fp32 = p.widening.scale_type == FLOAT32;
      bits = is_fp32 ? load_shared_bytes<4>(at) : load_shared_bytes<1>(at);
      bits = __funnelshift_l(bits, bits, is_fp32 ? 16 : 7);
    } else {
      bits = load_shared_bytes<ELEMENT == E2M1 ? 1 : 2>(at);
    }
    return {D::factor(bits, zero_point(p, k, r, own, further), doubt)};
  }

  // For the whole warp.
  template <class D> DEVICE static bool is_unusual(const Params& p, u32 doubt) {
    return __any_sync(~0u, D::is_unusual(doubt) || (ELEMENT == UINT4 && p.widening.scale_type != OPERAND_TYPE));
  }

  // The first ROW_WARPS warps get the sums of all teams, in their order, in the accumulator's layout.
  // Any team before FIRST has its own in `total` already.
  template <int FIRST> DEVICE void finish_tile(Accumulator& total, const Accumulator* sums) const {
    const auto place = [&](int team, int fragment, int lane, int i) {
      return ring.base + TEAM_SUMS_AT + (((team - FIRST) * ROW_WARPS + fragment) * BLOCK_N / 2 + i) * 128 + lane * 16;
    };
    if constexpr (TEAMS > 1) {
      if (team >= FIRST)
        UNROLL for (int f = 0; f < FRAGMENTS; ++f)
          UNROLL for (int i = 0; i < BLOCK_N / 2; i += 4)
            store_shared4(place(team, warp % TEAM_WARPS * FRAGMENTS + f, 4 * line + lane_index() % 4, i), sums[f] + i);
      warps_sync<CONSUMER_WARPS>(1);  // all consumers: the sums are written
      if (warp < ROW_WARPS)
        UNROLL for (int other = FIRST; other < TEAMS; ++other)
          UNROLL for (int i = 0; i < BLOCK_N / 2; i += 4) {
            const float4 v = load_shared4(place(other, warp, lane_index(), i));
            const float values[] = {v.x, v.y, v.z, v.w};
            UNROLL for (int j = 0; j < 4; ++j) total[i + j] = other ? total[i + j] + values[j] : values[j];
          }
      warps_sync<CONSUMER_WARPS>(1);  // all consumers: the sums are read, so the next tile may overwrite them
    }
    if (IS_NVFP4) UNROLL for (int i = 0; i < BLOCK_N / 2; ++i) total[i] = total[i] * HEADROOM * global_scales[i / 2 % 2];
  }
};
