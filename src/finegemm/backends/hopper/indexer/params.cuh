#pragma once
#include "common/params.cuh"

// A row of the logits is one token of one sequence. A team is the rows that a block multiplies at once.
struct LogitsParams {
  Matrices q;             // [row, head, 0]
  Matrices scales;        // [page, 0, key]
  Matrices weights, out;  // [0, row, ...]
  Matrices starts, ends;  // [0, sequence, token]
  Matrices table;         // [0, sequence, page]
  Divisor tokens, teams_per_sequence, page_keys;
  int rows, teams, teams_per_thread, heads, head_bytes, keys, pages, columns, out_type;
  int wide_starts, wide_ends, wide_table;  // 1: int64
  int staggered, windowed, cleans, next_may_start;
  TensorMap key_map;
};
