#pragma once
#include "common/params.cuh"

struct PrenormParams {
  Matrices out, squares;  // [split, row, ...]
  Runs runs;              // of K steps
  int rows, block_m, columns, splits, out_vectors, triggers_pdl;
  TensorMap b_map;
  Maps a_maps;
};
