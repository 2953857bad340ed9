// The widening mainloop for up to 16 tokens, where the decoding sets the pace, by mma.
//
// That takes the tokens from registers too, so K may come in any order that both operands share. A lane then has 32
// neighbours of each of its rows: no word is read twice, and one scale serves them all.
#pragma once
#include "gemm/mainloop/widening.cuh"

struct Mainloop : WideningReader {
  static constexpr int HALF_WORDS = BITS / 2, GROUPS = 32 / GROUP;  // a half has 16 values
  static_assert(TEAM_K == 128 && TEAMS > 1 && A_LINE == 128);

  // Two lanes of four start with the second half of their values, and 4-bit rows are dealt out in twos. Both spare
  // bank conflicts.
  const int first_value = team * TEAM_K + lane_index() % 4 * 32 + lane_index() % 4 / 2 * 16;
  u32 first_weights = weights_at(first_value * BITS / 8);
  u32 first_tokens = (first_value / 64 * BLOCK_N + lane_index() / 4) * 128 + (first_value % 64 / 8 ^ lane_index() / 4) * 16;

  DEVICE static int line_of(int g) { return BITS == 4 ? g % 4 * 2 + g / 4 : g; }
  DEVICE Mainloop(const RingReader& reader) : WideningReader(reader.ring, reader.warp, line_of(lane_index() / 4)) {
    asm volatile("" : "+r"(first_weights), "+r"(first_tokens));  // or they are worked out again in every K step
  }

  template <class Epilogue>
  DEVICE void run(const Params& p, Accumulator& total, const Tile& tile, const WarpTile&, Epilogue&) {
    start_tile(p, tile);
    Accumulator sums[FRAGMENTS] = {};
    int k = tile.first_k;
    ROLLED do {
      wait_for_step(p, k);
      add_step(p, sums, k);
      __syncwarp();  // the whole warp: every lane has read the stage
      releaser.release(ring.stage);
      ring.advance();
    } while (++k < tile.first_k + tile.k_steps);
    finish_tile<0>(total, sums);
  }

  template <class D = Decoder<ELEMENT>> DEVICE void add_step(const Params& p, Accumulator (&sums)[FRAGMENTS], int k) const {
    u32 words[ROWS][2][HALF_WORDS];
    UNROLL for (int half = 0; half < 2; ++half)
      UNROLL for (int r = 0; r < ROWS; ++r)
        load_shared_words<HALF_WORDS>(ring.tiles() + (first_weights ^ 4 * HALF_WORDS * half) + down_to(r) * A_LINE, words[r][half]);
    if constexpr (D::IS_PACKED)
      if (may_pack(p)) {
        Packed<D> scalers[ROWS][GROUPS];
        u32 doubt = 0;
        if constexpr (ELEMENT == E4M3) doubt = D::template doubt_of<ROWS * 2 * HALF_WORDS>(words[0][0]);
        UNROLL for (int i = 0; i < ROWS * GROUPS; ++i) scalers[i / GROUPS][i % GROUPS] = packed<D>(p, doubt, k, i / GROUPS, first_value ^ i % GROUPS * 16);
        if (!UNLIKELY(is_unusual<D>(p, doubt))) return multiply(sums, words, scalers);
      }
    InFp32<> scalers[ROWS][GROUPS];
    UNROLL for (int i = 0; i < ROWS * GROUPS; ++i) scalers[i / GROUPS][i % GROUPS] = in_fp32(p, k, i / GROUPS, first_value ^ i % GROUPS * 16);
    multiply(sums, words, scalers);
  }

  template <class Scaler>
  DEVICE void multiply(Accumulator (&sums)[FRAGMENTS], const u32 (&words)[ROWS][2][HALF_WORDS], const Scaler (&scalers)[ROWS][GROUPS]) const {
    UNROLL for (int run = 0; run < 4; ++run) {  // of 8 values
      u32 tokens[BLOCK_N / 8][4];
      UNROLL for (int n = 0; n < BLOCK_N / 8; ++n) load_shared_words<4>(ring.b_tile() + (first_tokens ^ 16 * run) + n * 8 * 128, tokens[n]);
      UNROLL for (int j = 0; j < 4; j += 2)
        UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
          u32 weights[4];
          UNROLL for (int i = 0; i < 4; ++i) {
            const int r = 2 * f + i % 2;
            weights[i] = scalers[r][run / 2 % GROUPS].pair(words[r][run / 2] + run % 2 * BITS / 4, Decoder<ELEMENT>::selectors(j + i / 2));
          }
          UNROLL for (int n = 0; n < BLOCK_N / 8; ++n) mma_16_bit<IS_BF16>(sums[f] + 4 * n, weights, tokens[n] + j);
        }
    }
  }
};
