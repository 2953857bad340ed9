// The mainloop for MXFP4 weights and FP8 tokens. As in block FP8, each scale block of 128 is summed on its own, and then
// added to the FP32 total times the tokens' scales.
//
// A weight is an e4m3 number times its row's unit, a power of two, if its scale lies in the row's window. The total is
// kept in that unit, and the window moves with the row's scales. A group outside it is left out of the wgmmas, and
// summed apart with its own scale.
#pragma once
#include "common/mxfp4.cuh"
#include "gemm/mainloop/widening.cuh"

struct Window {
  // The unit is at most 1, so the total cannot underflow in it. It falls at most FALL, or the total might overflow.
  static constexpr int HIGHEST = 127 - UNSCALED, FALL = 20;
  static constexpr int HEADROOM = 2;  // for larger scales, when it has moved
  int first = 0, lowest = 0;

  // Gives the factor from the old unit to the new one.
  DEVICE float follow(int largest) {
    const int old = first;
    if (!is_in_window(largest - first)) first = min(max(largest + HEADROOM - LAST_OFFSET, lowest), HIGHEST);
    lowest = max(lowest, first - FALL);
    return __int_as_float(127 + old - first << 23);
  }
};

struct Mainloop : WideningReader {
  static constexpr int BLOCKS = TEAM_K / 128, GROUPS = 4;
  static_assert(ELEMENT == E2M1 && !IS_NVFP4 && BLOCKS <= 2 && BLOCKS * 64 <= A_LINE);
  using Fragment = u32[4];  // of one group: register i has four neighbours of row i % 2
  using Fragments = Fragment[GROUPS];
  using Offsets = u32[2][GROUPS];  // of the scales in their rows' windows

  u32 first_codes = weights_at(team * TEAM_K / 2) + lane_index() % 4 * 2, first_token = lane_index() % 4 * 2;
  Window windows[2];

  DEVICE Mainloop(const RingReader& reader) : WideningReader(reader.ring, reader.warp, lane_index() / 4) {
    asm volatile("" : "+r"(first_codes), "+r"(first_token));  // or they are worked out again in every K step
  }

  template <class Epilogue>
  DEVICE void run(const Params& p, Accumulator& total, const Tile& tile, const WarpTile&, Epilogue&) {
    start_tile(p, tile);
    UNROLL for (float& value : total) clear(value);
    windows[0] = windows[1] = {};
    add_steps(p, total, tile.first_k, tile.first_k + tile.k_steps);
    UNROLL for (int i = 0; i < BLOCK_N / 2; ++i) total[i] *= unit_of(windows[i / 2 % 2].first);
    finish_tile<1>(total, &total);
  }

  DEVICE void add_steps(const Params& p, Accumulator& total, int k, int end) {
    Fragments even = {}, odd = {};
    bool is_decoded = false;
    // Gives whether another block follows, and decodes that while the wgmmas run.
    const auto add_block = [&](int block, Fragments& fragments, Fragments& next) __attribute__((always_inline)) {
      if (UNLIKELY(!is_decoded)) decode_carefully(p, total, fragments, k, block);
      Accumulator sum;
      wgmma_begin();
      UNROLL for (int g = 0; g < GROUPS; ++g) wgmma(sum, fragments[g], descriptor(tokens_at(block)) + 2 * g, g > 0);
      wgmma_commit();

      const Ring summed = ring;
      const bool ends_step = block == BLOCKS - 1, goes_on = !ends_step || ++k < end;
      if (ends_step) ring.advance();
      if (goes_on) {
        if (ends_step) wait_for_step(p, k);
        is_decoded = decode(p, next, k, (block + 1) % BLOCKS);
      }
      add_sum(total, sum, summed, block);
      return goes_on;
    };
    wait_for_step(p, k);
    ROLLED while (add_block(0, even, odd) && add_block(BLOCKS - 1, odd, even));
  }

  // Once the wgmmas have written it.
  DEVICE void add_sum(Accumulator& total, Accumulator& sum, const Ring& summed, int block) const {
    constexpr int EARLY = BLOCK_N <= (CONSUMER_WARPS <= 8 ? 128 : 32) ? BLOCK_N / 8 : 4;  // for which there are registers
    float2 factors[BLOCK_N / 8];
    UNROLL for (int j = 0; j < EARLY; ++j) factors[j] = token_scales(summed, block, j);
    wgmma_wait<0>();
    pin(sum);
    UNROLL for (int j = EARLY; j < BLOCK_N / 8; ++j) factors[j] = token_scales(summed, block, j);
    UNROLL for (int i = 0; i < BLOCK_N / 2; ++i) total[i] = fmaf(i % 2 ? factors[i / 4].y : factors[i / 4].x, sum[i], total[i]);
    if (block < BLOCKS - 1) return;
    __syncwarp();  // the whole warp: every lane has read the stage
    releaser.release(summed.stage);
  }

  DEVICE u32 tokens_at(int block) const { return ring.b_tile() + (team * BLOCKS + block) * BLOCK_N * 128; }
  // Those of the lane's two columns in the eight from 8 * j on.
  DEVICE float2 token_scales(const Ring& at, int block, int j) const {
    return load_shared2(token_slot(at, team * BLOCKS + block, first_token) + 32 * j);
  }
  DEVICE u32 offset_of(const Params& p, int k, int r, int group) const {
    return load_shared_bytes<1>(scale_at(p, k, r, team * TEAM_K, 0, false) + group) - windows[r].first;
  }
  DEVICE void load_codes(Fragment& to, int group) const {
    UNROLL for (int i = 0; i < 4; ++i)
      to[i] = load_shared_bytes<2>(ring.tiles() + (first_codes ^ 16 * group) + i / 2 * 8 + down_to(i % 2) * A_LINE);
  }
  DEVICE void load(const Params& p, Fragments& codes, Offsets& offsets, int k, int block) const {
    UNROLL for (int i = 0; i < 2 * GROUPS; ++i) offsets[i % 2][i / 2] = offset_of(p, k, i % 2, block * GROUPS + i / 2);
    UNROLL for (int g = 0; g < GROUPS; ++g) load_codes(codes[g], block * GROUPS + g);
  }
  DEVICE static void look_up(Fragments& fragments, const Offsets& offsets) {
    UNROLL for (int g = 0; g < GROUPS; ++g) {
      UNROLL for (int i = 0; i < 4; ++i) fragments[g][i] = Tables(offsets[i % 2][g])(fragments[g][i]);
      pin(fragments[g]);
    }
  }

  // Whether all of the warp's scales were in their windows.
  DEVICE bool decode(const Params& p, Fragments& to, int k, int block) const {
    Offsets offsets;
    u32 farthest = 0;
    load(p, to, offsets, k, block);
    look_up(to, offsets);
    UNROLL for (int i = 0; i < 2 * GROUPS; ++i) farthest = max(farthest, offsets[i % 2][i / 2]);
    return __all_sync(~0u, is_in_window(farthest));
  }

  // Moves the windows to the rows' largest scales. Groups that are still outside are added at once, and leave zeros.
  DEVICE void decode_carefully(const Params& p, Accumulator& total, Fragments& to, int k, int block) {
    Offsets offsets;
    u32 outsiders = 0;
    load(p, to, offsets, k, block);
    UNROLL for (int r = 0; r < 2; ++r) {
      int largest = 0;
      UNROLL for (u32& offset : offsets[r]) largest = max(largest, int(offset += windows[r].first));
      const float factor = windows[r].follow(largest);
      UNROLL for (int i = 0; i < BLOCK_N / 4; ++i) total[i / 2 * 4 + 2 * r + i % 2] *= factor;
      UNROLL for (int g = 0; g < GROUPS; ++g) {
        if (is_in_window(offsets[r][g] -= windows[r].first)) continue;
        if (matters(to[g][r] | to[g][r + 2], offsets[r][g])) outsiders |= 1 << g;
        to[g][r] = to[g][r + 2] = 0;
      }
    }
    look_up(to, offsets);
    ROLLED for (u32 left = __reduce_or_sync(~0u, outsiders); UNLIKELY(left); left &= left - 1)
      add_outsiders(p, total, k, block, __ffs(left) - 1);
  }

  // By mma, since a wgmma would need the other warps too.
  DEVICE void add_outsiders(const Params& p, Accumulator& total, int k, int block, int g) const {
    Fragment fragment;
    float factors[2];
    load_codes(fragment, block * GROUPS + g);
    UNROLL for (int r = 0; r < 2; ++r) {
      const u32 offset = offset_of(p, k, r, block * GROUPS + g);
      factors[r] = is_in_window(offset) ? 0 : scale_value(offset + Window::HIGHEST, FLOAT8_E8M0FNU);
    }
    UNROLL for (u32& codes : fragment) codes = Tables(UNSCALED)(codes);
    const u32 first = tokens_at(block) + line * 128 + (2 * g ^ line) * 16 + lane_index() % 4 * 4;
    UNROLL for (int j = 0; j < BLOCK_N / 8; ++j) {
      float sum[4] = {};
      mma_fp8(sum, fragment, load_shared_bytes<4>(first + j * 8 * 128), load_shared_bytes<4>((first ^ 16) + j * 8 * 128));
      const float2 tokens = token_scales(ring, block, j);
      UNROLL for (int i = 0; i < 4; ++i) total[4 * j + i] += sum[i] * (i % 2 ? tokens.y : tokens.x) * factors[i / 2];
    }
  }
};
