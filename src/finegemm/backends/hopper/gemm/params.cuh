#pragma once
#include "common/params.cuh"

// The order of the output tiles. A cluster's step covers the tiles of all its sharing blocks.
struct Walk {
  int steps, row_step, column_step;
  int sharer_rows, sharer_columns;  // from one sharing block's tile to the next one's
  int full_bands;
  Divisor per_batch, per_band, band_height, last_band_height;
};

// The part of the shared memory's layout that is chosen at launch.
struct SharedLayout {
  int stages, warp_buffers, warp_buffer_bytes;
  int borrows;  // 1: the block has one tile, and the buffers lie in the stage after its last K block
};

// How the copy engine loads one operand.
struct Source {
  u64 cache_policy;
  int rows, box_lines;
  int batched;  // 0: one matrix serves the whole batch
  int shared;   // 1: two blocks share its loads
};

struct Scales {
  Matrices at;    // [batch, row >> row_shift, K block]
  int row_shift;  // 0: a scale for each row; 7: one for 128 rows
  int last_row;
  int contiguous;  // 1: each K block's scales are one run that starts at a multiple of 16 bytes
};

// The result as the caller sees it, whichever operand takes the tile's rows.
struct Output {
  Matrices at;
  char* bias;
  i64 bias_stride, bias_batch_stride;
  int rows, columns, type, bias_type, accumulate;
  int vectors;  // 1: any four neighbours from a multiple of 4 are one aligned vector
};

// Each block pulls the first `lines` K blocks of rows_per_block rows into L2.
struct WarmUp {
  char* data;
  i64 row_stride;
  int rows, rows_per_block;
  Divisor lines;
};

// The result leaves out `width` columns after every `period`, counted from `lead` columns before its first.
struct Gaps {
  Divisor period;
  int lead, width;
};

// K runs on through the operands' batch, and each matrix of the result takes a run of it.
struct BatchSum {
  Divisor k_blocks;  // of one matrix of the operands
  Runs runs;
};

// D = A B^T. A's rows are the tile's rows and B's rows its columns.
struct GemmParams {
  WarmUp warm_up;
  Divisor splits;
  int k_blocks, next_may_start;
  Walk walk;
  SharedLayout shared;
  Source a, b;
  Scales a_scales, b_scales;
  Output out;
  Gaps gaps;
  BatchSum batch_sum;
  TensorMap out_map;
  Maps a_maps, b_maps;
};

// Each group has a walk of its own. Of `walk`, only the steps' sizes and the bands' apply.
struct GroupedParams : GemmParams {
  Groups groups;
  char* a_flat;        // with flat operands: their addresses,
  char* b_flat;
  char* group_maps;    // and room for load_flat.cuh's maps; else null
  int streaming_rows;  // the weights of a group of up to this many rows need not stay in L2
  Divisor row_step;
  int down, across;  // steps of a group; `down` only if the groups cut K
  int clears;        // 1: what belongs to no group, or to an empty one, is stored too
  int counter;       // which of the dealer's counters this launch has to itself; -1: none
  int heights;
  TensorMap a_heights[8];  // the first `heights` have boxes of 16, 32, ... lines
};

// A's row r is row tokens[r] of `inputs`, and B is the gate's weights.
struct GatedParams : GroupedParams {
  char* inputs;
  char* tokens;
  u32 input_stride;
  u32 line_bytes;  // always 128: see stepped()
  int row_bytes, up_batched, power_of_two, has_limit;
  float limit;
  Scales up_scales;
  Matrices out_scales;
  TensorMap up_map;
};

struct AddSlabsParams {
  Matrices slabs, out;
  Divisor quads_per_row;
  int count, rows, columns, out_type, accumulate, next_may_start;
};

// Matrix i of the batch has modulus i.
struct ResidueGemmParams : GemmParams {
  Modulus moduli[24];
};
