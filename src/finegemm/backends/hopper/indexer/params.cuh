#pragma once
#include "common/params.cuh"

// A row of the logits is one token of one sequence. A team is the rows that a CTA multiplies at once.
struct LogitsParams {
  Matrices q;             // [row, head, 0]
  Matrices scales;        // [page, 0, key]
  Matrices weights, out;  // [0, row, ...]
  Matrices starts, ends;  // [0, sequence, token]
  Matrices table;         // [0, sequence, page]
  Divisor tokens, teams_per_sequence, page_keys;
  int rows, teams, teams_per_thread, heads, head_bytes, keys, pages, columns, out_type;
  int starts_is_int64, ends_is_int64, table_is_int64;  // else int32
  int staggered, windowed, cleans, triggers_pdl;
  TensorMap key_map;
};
