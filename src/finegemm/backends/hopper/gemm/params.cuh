#pragma once
#include "common/params.cuh"

// The order of the cluster tiles, which are the tiles of a cluster's multicast CTAs together: see scheduler/static.cuh.
struct Raster {
  int cluster_tiles, cluster_rows, cluster_columns;
  int cta_offset_m, cta_offset_n;  // from one multicast CTA's tile to the next one's
  int full_swizzles;               // swizzle groups of `swizzle` rows of cluster tiles; one more may have fewer
  Divisor per_batch, per_swizzle, swizzle, last_swizzle;  // the first two count cluster tiles
};

// The part of the shared memory's layout that is chosen at launch.
struct SharedLayout {
  int stages, warp_buffers, warp_buffer_bytes;
  int borrows;  // 1: the CTA has one tile, and the epilogue's buffers lie in the stage after its last K step
  int resident, resident_steps;  // after a prologue: where B lies, with room for so many K steps and then their scales
};

// How TMA loads one operand.
struct Source {
  u64 cache_policy;
  int rows, box_lines;
  int batched;    // 0: one matrix serves the whole batch
  int multicast;  // 1: two CTAs each load half of it, and multicast that to both
};

struct Scales {
  Matrices at;    // [batch, row >> row_shift, scale block]; in FP8, no address means that all are 1
  i64 bytes;      // from the first to past the last
  int row_shift;  // 0: a scale for each row; 7: one for 128 rows
  int last_row;
  int contiguous;  // 1: each K step's scales are one run that starts at a multiple of 16 bytes
};

// What weights that are widened have beside their scales. Those have no gaps along K.
struct Widening {
  Scales zero_points;     // no address: all are 8
  Matrices global_scale;  // no address: 1
  int k_shift, groups;    // a row's value k has its scale k >> k_shift, of `groups`
  int scale_type, size_shift;
  int powers_of_two;      // 1: they are e8m0, or FP32 that is said to hold such values
};

// A value for each column of the result, if it has an address.
struct Columns {
  char* data;
  i64 stride, batch_stride;
  int type, last;
};

// The result as the caller sees it, whether the operands are swapped or not.
struct Output {
  Matrices at;
  Columns scale, bias;
  int rows, columns, type, accumulate;
  int vectors;  // 1: any four neighbours from a multiple of 4 are one aligned vector
};

// Each CTA prefetches the first `lines` lines of its K range in rows_per_cta rows of the weights, or of each expert's.
struct WarmUp {
  char* data;
  i64 row_stride;
  int rows, rows_per_cta, row_lines;
  Divisor lines;
};

// The result leaves out `width` columns after every `period`, counted from `lead` columns before its first.
struct Gaps {
  Divisor period;
  int lead, width;
};

// K runs on through the operands' batch, and each matrix of the result takes a run of it.
struct BatchSum {
  Divisor k_steps;  // of one matrix of the operands
  Runs runs;
};

// The last wave, if it has helpers: see scheduler/stream_k.cuh. They take the last K steps of all its tiles, in one run.
struct StreamK {
  char* partials;
  char* flags;
  int tiles, helpers;     // both count clusters
  Divisor helped, share;  // those K steps of one tile, and the K steps of one helper
};

// D = A B^T. A's rows are the tile's rows and B's rows its columns.
struct GemmParams {
  WarmUp warm_up;
  Divisor splits;
  int k_steps, triggers_pdl;
  Raster raster;
  SharedLayout shared;
  Source a, b;
  Scales a_scales, b_scales;
  Output out;
  Gaps gaps;
  BatchSum batch_sum;
  Widening widening;
  StreamK stream_k;
  Matrices residual;
  TensorMap out_map;
  Maps a_maps, b_maps;
};

// The float rows that prologue/resident.cuh reads.
struct Tokens {
  char* data;
  char* norm_weight;  // no address: no norm
  i64 row_stride;
  Divisor rows;
  int columns, power_of_two;
  float eps;
  int of_spans, staged, staged_bytes;  // in shared memory; the last is the length of a row
};

struct PrologueParams : GemmParams {
  Tokens tokens;
};

// Each group is rasterised on its own. Of `raster`, only the sizes of a cluster tile and of a swizzle group apply.
struct GroupedParams : GemmParams {
  Groups groups;
  Matrices weights;    // for the warm-up
  char* a_flat;        // with flat operands: their addresses,
  char* b_flat;
  char* group_maps;    // and room for producer/flat.cuh's tensor maps; else null
  int streaming_rows;  // the weights of a group of up to this many rows need not stay in L2
  Divisor cluster_rows;
  int down, across;  // a group's cluster tiles; `down` only if the groups cut K
  int clears;        // 1: what belongs to no group, or to an empty one, is stored too
  int counter;       // which of the dynamic scheduler's counters this launch has to itself; -1: none
  int known_early;   // 1: the previous kernel does not write the groups, and triggers only after its own wait
  int heights;
  TensorMap row_heights[8];  // of the operand whose rows are cut: the first `heights`, with ever taller boxes
};

// See epilogue/activation.cuh. The polynomial's coefficients are times -log2(e).
struct Activation {
  float limit, linear, cubic, up_offset;
};

// The MoE layer's first product. The usual weights are the gate's. If it gathers, row r is row tokens[r] of `inputs`.
// A lone token needs no `tokens`, and gives every row.
struct GatedParams : GroupedParams {
  char* inputs;
  char* tokens;
  u32 input_stride;
  u32 line_bytes;  // always 128: see offset_by()
  u32 row_bytes;
  int up_batched, power_of_two, has_limit;
  Activation activation;
  Matrices up_weights;
  Scales up_scales;
  Widening up_widening;
  Columns up_scale, up_bias;
  Matrices out_scales;
  TensorMap up_map;
};

struct AddSlabsParams {
  Matrices slabs, out;
  Divisor quads_per_row;
  int count, rows, columns, out_type, accumulate, triggers_pdl;
};

// Matrix i of the batch has modulus i.
struct ResidueGemmParams : GemmParams {
  Modulus moduli[24];
};
