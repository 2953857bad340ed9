// The Ozaki scheme's epilogue: it reduces each sum by its matrix's modulus, and stores it as one byte.
#pragma once
#include "common/residue.cuh"
#include "gemm/epilogue/tma_store.cuh"

struct Residues : TmaStore {
  static constexpr int SAFE_K_STEPS = 512;  // 255 + 512 * 128 * 255^2 < 2^32
  const Params& params;
  Modulus modulus;

  DEVICE Residues(const Params& p, const Ring& ring, int warp) : TmaStore(p, ring, warp), params(p) {}

  DEVICE void expect(const Tile& tile) { modulus = params.moduli[tile.batch]; }

  DEVICE void reduce(Accumulator& total) const {
    UNROLL for (u32& sum : total) sum = residue_of(dot_bytes(sum, modulus.weights[0], 0), modulus);
  }

  // The mainloop calls this once it has issued K step k.
  DEVICE void keep_from_overflowing(Accumulator& total, int k) const {
    if (UNLIKELY(k % SAFE_K_STEPS == SAFE_K_STEPS - 1)) {
      wgmma_wait<0>();
      pin(total);
      reduce(total);
      pin(total);
    }
  }

  DEVICE void start_storing(Accumulator& total, const Tile& tile) {
    reduce(total);
    TmaStore::start_storing(total, tile);
  }
};
