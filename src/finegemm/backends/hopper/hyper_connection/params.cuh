#pragma once
#include "common/params.cuh"

struct PrenormParams {
  Matrices out, squares;  // [split, row, ...]
  Runs runs;              // of K blocks
  int rows, tile_rows, columns, splits, out_vectors, next_may_start;
  TensorMap b_map;
  Maps a_maps;
};
