// The mainloop for MXFP4 weights and FP8 tokens. As in block FP8, each scale block of 128 is summed on its own, and then
// added to the FP32 total times the tokens' scales.
//
// A weight is an e4m3 number times its row's unit, a power of two, if its scale lies in the row's window. The total is
// kept in that unit, and the window moves with the row's scales. A group outside it is left out of the wgmmas, and
// summed apart with its own scale.
#pragma once
#include "gemm/mainloop/widening.cuh"

struct Window {
  // At offset 0, code 1 is e4m3's least normal number, 2^-6. The unit is at most 1, so the total cannot underflow in it.
  static constexpr int LAST_OFFSET = 11, UNSCALED = 5, HIGHEST = 127 - UNSCALED;
  // A window that has moved leaves HEADROOM for larger scales. It falls at most FALL, or the total might overflow.
  static constexpr int HEADROOM = 2, FALL = 20;
  int first = 0, lowest = 0;  // scales, as e8m0 bytes

  DEVICE float unit() const { return __int_as_float(first + UNSCALED << 23); }
  DEVICE static bool holds(u32 offset) { return offset <= LAST_OFFSET; }

  // Gives the factor from the old unit to the new one.
  DEVICE float follow(int largest) {
    const int old = first;
    if (!holds(largest - first)) first = min(max(largest + HEADROOM - LAST_OFFSET, lowest), HIGHEST);
    lowest = max(lowest, first - FALL);
    return __int_as_float(127 + old - first << 23);
  }
};

// Four codes as e4m3. prmt gives 0 for a selector with bit 3 set, so the positive and the negative ones are looked up
// apart. No table may have a byte's sign bit set, so the negative values are halved in theirs.
struct Tables {
  u32 positive[2], negative[2];

  DEVICE Tables(u32 offset) {
    UNROLL for (int i = 0; i < 2; ++i) {
      const u32 values = i ? 0x24201C18 : 0x14100800, step = i ? 0x08080808 : 0x08080800;
      positive[i] = values + offset * step, negative[i] = (values | 0x80808080) / 2 + offset * (step / 2);
    }
  }
  DEVICE u32 operator()(u32 codes) const {
    return permute(positive[0], positive[1], codes) + 2 * permute(negative[0], negative[1], codes ^ 0x8888);
  }
};

struct Mainloop : WideningReader {
  static constexpr int BLOCKS = TEAM_K / 128, GROUPS = 4;
  static_assert(ELEMENT == E2M1 && !IS_NVFP4 && BLOCKS * 64 <= A_LINE);
  using Fragment = u32[4];  // of one group: register i has four neighbours of row i % 2

  u32 first_codes = weights_at(team * TEAM_K / 2) + lane_index() % 4 * 2;
  Window windows[2];

  DEVICE Mainloop(const RingReader& reader) : WideningReader(reader.ring, reader.warp, lane_index() / 4) {
    asm volatile("" : "+r"(first_codes));  // or it is worked out again in every K step
  }

  template <class Epilogue>
  DEVICE void run(const Params& p, Accumulator& total, const Tile& tile, const WarpTile&, Epilogue&) {
    start_tile(p, tile);
    UNROLL for (float& value : total) clear(value);
    windows[0] = windows[1] = {};
    int k = tile.first_k;
    ROLLED do {
      wait_until_full();
      UNROLL for (int block = 0; block < BLOCKS; ++block) add_block(p, total, k, block);
      __syncwarp();  // the whole warp: every lane has read the stage
      releaser.release(ring.stage);
      ring.advance();
    } while (++k < tile.first_k + tile.k_steps);
    UNROLL for (int i = 0; i < BLOCK_N / 2; ++i) total[i] *= windows[i / 2 % 2].unit();
    finish_tile<1>(total, &total);
  }

  DEVICE u32 scale(const Params& p, int k, int r, int group) const {
    return load_shared_bytes<1>(scale_at(p, k, r, team * TEAM_K, 0, false) + group);
  }
  DEVICE void load_codes(Fragment& to, int group) const {
    UNROLL for (int i = 0; i < 4; ++i)
      to[i] = load_shared_bytes<2>(ring.tiles() + (first_codes ^ 16 * group) + i / 2 * 8 + down_to(i % 2) * A_LINE);
  }
  DEVICE u32 tokens_at(int block) const { return ring.tiles() + A_BYTES + (team * BLOCKS + block) * BLOCK_N * 128; }
  // Those of the lane's two columns in the eight from 8 * j on.
  DEVICE float2 token_scales(int block, int j) const {
    return load_shared2(token_slot(ring, team * BLOCKS + block, lane_index() % 4 * 2) + 32 * j);
  }

  DEVICE void add_block(const Params& p, Accumulator& total, int k, int block) {
    Fragment fragments[GROUPS];
    u32 offsets[2][GROUPS], farthest = 0;
    UNROLL for (int r = 0; r < 2; ++r)
      UNROLL for (int g = 0; g < GROUPS; ++g)
        farthest = max(farthest, offsets[r][g] = scale(p, k, r, block * GROUPS + g) - windows[r].first);
    UNROLL for (int g = 0; g < GROUPS; ++g) load_codes(fragments[g], block * GROUPS + g);
    if (UNLIKELY(__any_sync(~0u, !Window::holds(farthest)))) {
      move_windows(total, offsets, fragments);
      ROLLED for (int g = 0; g < GROUPS; ++g) add_outsiders(p, total, k, block, g);
    }

    Accumulator sum;
    UNROLL for (int g = 0; g < GROUPS; ++g) {
      UNROLL for (int i = 0; i < 4; ++i) fragments[g][i] = Tables(offsets[i % 2][g])(fragments[g][i]);
      wgmma_begin();
      wgmma(sum, fragments[g], descriptor(tokens_at(block)) + 2 * g, g > 0);
    }
    wgmma_commit();
    constexpr int EARLY = BLOCK_N / 8 < EARLY_SCALES ? BLOCK_N / 8 : EARLY_SCALES;
    float2 factors[BLOCK_N / 8];
    UNROLL for (int j = 0; j < EARLY; ++j) factors[j] = token_scales(block, j);
    wgmma_wait<0>();
    pin(sum);
    UNROLL for (int j = EARLY; j < BLOCK_N / 8; ++j) factors[j] = token_scales(block, j);
    UNROLL for (int i = 0; i < BLOCK_N / 2; ++i) total[i] = fmaf(i % 2 ? factors[i / 4].y : factors[i / 4].x, sum[i], total[i]);
  }

  // To each row's largest scale. The groups that are still outside become zeros.
  DEVICE void move_windows(Accumulator& total, u32 (&offsets)[2][GROUPS], Fragment (&fragments)[GROUPS]) {
    UNROLL for (int r = 0; r < 2; ++r) {
      int largest = 0;
      UNROLL for (u32& offset : offsets[r]) largest = max(largest, int(offset += windows[r].first));
      const float factor = windows[r].follow(largest);
      UNROLL for (int i = 0; i < BLOCK_N / 4; ++i) total[i / 2 * 4 + 2 * r + i % 2] *= factor;
      UNROLL for (int g = 0; g < GROUPS; ++g)
        if (!Window::holds(offsets[r][g] -= windows[r].first)) fragments[g][r] = fragments[g][r + 2] = 0;
    }
  }

  // By mma, since a wgmma would need the other warps too.
  DEVICE void add_outsiders(const Params& p, Accumulator& total, int k, int block, int g) const {
    Fragment fragment;
    float factors[2];
    bool matters = false;  // a group of zeros usually has the least scale, and so have those past the end of K
    load_codes(fragment, block * GROUPS + g);
    UNROLL for (int r = 0; r < 2; ++r) {
      const u32 own = scale(p, k, r, block * GROUPS + g), offset = own - windows[r].first;
      factors[r] = Window::holds(offset) ? 0 : scale_value(offset + Window::HIGHEST, FLOAT8_E8M0FNU);
      matters |= !Window::holds(offset) && ((fragment[r] | fragment[r + 2]) & 0x7777 || own == 255);
    }
    if (!__any_sync(~0u, matters)) return;
    UNROLL for (u32& codes : fragment) codes = Tables(Window::UNSCALED)(codes);
    const u32 first = tokens_at(block) + line * 128 + (2 * g ^ line) * 16 + lane_index() % 4 * 4;
    UNROLL for (int j = 0; j < BLOCK_N / 8; ++j) {
      float sum[4] = {};
      mma_fp8(sum, fragment, load_shared_bytes<4>(first + j * 8 * 128), load_shared_bytes<4>((first ^ 16) + j * 8 * 128));
      const float2 tokens = token_scales(block, j);
      UNROLL for (int i = 0; i < 4; ++i) total[4 * j + i] += sum[i] * (i % 2 ? tokens.y : tokens.x) * factors[i / 2];
    }
  }
};
