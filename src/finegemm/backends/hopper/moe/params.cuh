#pragma once
#include "common/params.cuh"

// A slot is one of a token's top_k choices, and a row its place once the slots are sorted by expert.
struct SortParams {
  Matrices ids;
  char* ends;
  char* token_of_row;
  char* row_of_slot;
  Divisor top_k;
  int is_int64, experts, slots, triggers_pdl;
};

struct PermuteParams {
  Matrices x, x_scales, out, out_scales;
  char* row_of_slot;
  Divisor ctas_per_token;
  int top_k, vectors, scale_blocks, row_shift, triggers_pdl;
};

struct CombineParams {
  Matrices results, weights, out;
  Groups slots;  // of a lone token, if there is no row_of_slot
  char* row_of_slot;
  Divisor ctas_per_token;
  int top_k, columns, weight_type, out_type, out_vectors, triggers_pdl;
};
