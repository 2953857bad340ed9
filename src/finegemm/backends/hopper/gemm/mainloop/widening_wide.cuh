// The widening mainloop for many tokens, by wgmma. While one batch of wgmmas runs, the next one's weights are decoded.
//
// Of every 8 neighbours in a row, wgmma wants two in each of four lanes. So the four read the same words, and each
// picks its own pair.
#pragma once
#include "gemm/mainloop/widening.cuh"

// A packed decoder takes e4m3's NaN for the largest number. It spoils all sums of its row, so the tile's end is soon
// enough to look for it. A search before each batch would hold up the wgmmas.
template <class D> struct Watched : Packed<D> {
  u32* largest;

  DEVICE u32 pair(const u32* words, u32 selectors) const {
    if constexpr (ELEMENT == E4M3) asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(*largest) : "r"(D::unscaled(words, selectors)));
    return Packed<D>::pair(words, selectors);
  }
};

struct Mainloop : WideningReader {
  static constexpr int BATCHES = TEAM_K / BATCH_K, BATCH_BYTES = BATCH_K * BITS / 8, GROUPS = BATCH_K / GROUP;
  static_assert(BATCHES % 2 == 0 && BATCHES * BATCH_BYTES <= A_LINE);
  static constexpr int STEPS_PER_SLICE = 4;  // in which TMA reads a box
  using Batch = u32[BATCH_K / 16][4];

  const u32 first_vector = weights_at(team * BATCHES * BATCH_BYTES);
  u32 selectors = Decoder<ELEMENT>::selectors(lane_index() % 4);
  Batch fragments[2];
  u32 largest[2];  // of each row's e4m3 codes in this tile

  DEVICE Mainloop(const RingReader& reader) : WideningReader(reader.ring, reader.warp, lane_index() / 4) {
    asm volatile("" : "+r"(selectors));  // or they are worked out again in every batch
  }

  template <class Epilogue>
  DEVICE void run(const Params& p, Accumulator& total, const Tile& tile, const WarpTile&, Epilogue& epilogue) {
    start_tile(p, tile);
    UNROLL for (float& value : total) clear(value);
    largest[0] = largest[1] = 0;
    int k = tile.first_k, previous_stage = -1, slice = 0;
    ROLLED do {
      wait_for_step(p, k);
      const u32 tokens = descriptor(ring.b_tile() + team * (TEAM_K / 64) * BLOCK_N * 128);
      UNROLL for (int batch = 0; batch < BATCHES; ++batch) {
        decode(p, fragments[batch % 2], k, batch);
        wgmma_begin();
        UNROLL for (int i = 0; i < BATCH_K / 16; ++i) {
          const int first = batch * BATCH_K + 16 * i;
          wgmma(total, fragments[batch % 2][i], tokens + first / 64 * BLOCK_N * 8 + first % 64 / 8);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (batch == 0 && previous_stage >= 0) releaser.release(previous_stage);
      }
      if (UNLIKELY(slice < Epilogue::SLICES && k == tile.first_k + STEPS_PER_SLICE * (slice + 1))) epilogue.continue_storing(total, slice++);
      previous_stage = ring.stage;
      ring.advance();
    } while (++k < tile.first_k + tile.k_steps);
    wgmma_wait<0>();
    pin(total);
    releaser.release(previous_stage);
    ROLLED for (; slice < Epilogue::SLICES; ++slice) epilogue.continue_storing(total, slice);
    if constexpr (ELEMENT == E4M3) show_nans(total);
    finish_tile<1>(total, &total);
  }

  template <class D = Decoder<ELEMENT>> DEVICE void show_nans(Accumulator& total) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      const u32 lanes = __ballot_sync(~0u, D::has_nan(largest[r]));
      if (UNLIKELY(lanes))
        UNROLL for (int i = 0; i < BLOCK_N / 4; ++i)
          if (lanes >> 4 * line & 15) total[i / 2 * 4 + 2 * r + i % 2] = __int_as_float(0x7FFFFFFF);
    }
  }

  template <class D = Decoder<ELEMENT>> DEVICE void decode(const Params& p, Batch& to, int k, int batch) {
    if constexpr (D::IS_PACKED)
      if (may_pack(p)) {
        u32 doubt = 0;
        decode_by(to, batch, [&](int r, int first) { return Watched<D>{packed<D>(p, doubt, k, r, team * TEAM_K, first), largest + r}; });
        if (!UNLIKELY(is_unusual<D>(p, doubt))) return;
      }
    decode_by(to, batch, [&](int r, int first) { return in_fp32(p, k, r, team * TEAM_K, first); });
  }

  DEVICE u32 vector_at(int r, int byte) const { return ring.tiles() + (first_vector ^ byte) + down_to(r) * A_LINE; }

  // scaler_for(row, a group's first value) gives an InFp32 or a Watched.
  template <class ScalerFor> DEVICE void decode_by(Batch& to, int batch, ScalerFor scaler_for) const {
    u32 words[2][BATCH_BYTES / 4];
    decltype(scaler_for(0, 0)) scalers[2][GROUPS];
    UNROLL for (int r = 0; r < 2; ++r) {
      UNROLL for (int byte = 0; byte < BATCH_BYTES; byte += 16)
        load_shared_words<4>(vector_at(r, batch * BATCH_BYTES + byte), words[r] + byte / 4);
      UNROLL for (int g = 0; g < GROUPS; ++g) scalers[r][g] = scaler_for(r, batch * BATCH_K + g * GROUP);
    }
    UNROLL for (int j = 0; j < BATCH_K / 8; ++j)
      UNROLL for (int r = 0; r < 2; ++r) to[j / 2][r + j % 2 * 2] = scalers[r][8 * j / GROUP].pair(words[r] + j * BITS / 4, selectors);
  }
};
