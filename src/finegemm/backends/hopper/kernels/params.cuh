// What the host passes to the kernels. Python reads these definitions (jit/structs.py), so they hold
// plain fields only. Strides count bytes.
#pragma once
#include "ptx.cuh"

// Division by a run-time constant as one multiplication: see divide().
struct Divisor {
  u32 multiplier, shift;
  int value;
};

struct Matrices {
  char* data;
  i64 batch_stride, row_stride, column_stride;
};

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

struct Maps {
  TensorMap whole, last;  // last: for a last box with fewer lines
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

// Deals out units of work in runs: the first `larger` runs have one more than `least`. See first_of().
struct Runs {
  int least, larger;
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

// As Groups in interface.py. Python reads these codes from here.
enum Form { COUNTS, ENDS, SIZES, LABELS };
struct Groups {
  char* data;
  i64 stride;
  int count, form;
  int wide;   // 1: int64
  int limit;  // the length of the axis that they cut
  Divisor alignment;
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

// A slot is one of a token's top_k choices, and a row its place once the slots are sorted by expert.
struct SortParams {
  Matrices ids;
  char* ends;
  char* token_of_row;
  char* row_of_slot;
  Divisor top_k;
  int wide, experts, slots, next_may_start;
};

struct CombineParams {
  Matrices results, weights, out;
  char* row_of_slot;
  Divisor blocks_per_token;
  int top_k, columns, weight_type, out_type, out_vectors, next_may_start;
};

struct Quantized {
  Matrices data, scales;
  int columns;
  int vectors;  // 1: runs along the contiguous axis are aligned vectors
};

// Python reads these codes from here.
enum Origin { PLAIN, SWIGLU, SWIGLU_GRADIENT };
struct QuantizeParams {
  Matrices x;
  Quantized result, twin, gate_up;  // the last two as TwoWays in interface.py has them
  Groups groups;
  int rows;
  Divisor tiles_per_batch, tiles_per_row;
  int x_vectors, power_of_two, next_may_start;
  float smallest_amax;
  float limit;      // SwiGLU's; infinite for none
  int runs_beside;  // 1: the previous kernel shares no memory with this one
};

struct AddSlabsParams {
  Matrices slabs, out;
  Divisor quads_per_row;
  int count, rows, columns, out_type, accumulate, next_may_start;
};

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

struct PrenormParams {
  Matrices out, squares;  // [split, row, ...]
  Runs runs;              // of K blocks
  int rows, tile_rows, columns, splits, out_vectors, next_may_start;
  TensorMap b_map;
  Maps a_maps;
};

// One modulus of the emulated products. An integer's residue is that of `offset` plus its bytes times their weights.
struct Modulus {
  u32 weights[3];  // four bytes for each word of the integer
  u32 offset;
  float value, reciprocal;  // the latter rounded up
};

// Matrix i of the batch has modulus i.
struct ResidueGemmParams : GemmParams {
  Modulus moduli[24];
};

// As Integers in emulator.py.
struct Integers {
  Matrices values;
  char* norms;
  char* balance;  // may be null
  int rows, columns, width;
};

struct SurveyParams {
  Integers x;
  char* largest;  // may be null
};

struct SplitParams {
  Integers x;
  char* residues;  // [modulus, K block, row, 128]
  Divisor tiles;   // along the axis that comes first in memory
  int count, k_blocks, k_major;
  int vectors;  // 1: the rows are aligned vectors
  Modulus moduli[24];
};

// Two moduli p and q, which act as the one modulus pq.
struct ModulusPair {
  u32 others;       // q and p, as its halves
  u32 reciprocal;   // 2^27 / pq
  u32 cofactor[6];  // period / pq
};

struct RecombineParams {
  Matrices products;  // [modulus, row, column]
  Matrices out, addend;
  Integers a, b;
  Divisor quads_per_row;
  int count, negated;
  int out_vectors, addend_vectors;  // 1: any four neighbours from a multiple of 4 are aligned vectors
  u32 minus_period[6];
  ModulusPair pairs[12];
};

// A leaf of a factorization, as in leaves.py.
struct LeafParams {
  char* data;
  i64 pitch;
  char* mail;  // zero at first
  int rows, width, first_tag;
  int first_row;  // of the leaf in its panel
};

struct LuParams : LeafParams {
  char* pivots;
  char* order;
  char* moves;  // for lu_follow.cu
};

struct QrParams : LeafParams {
  char* v;
  i64 v_pitch;
  char* tau;
  char* t;
};

// Columns are counted from the leaf's first. The panel reaches from -left to `right`.
struct FollowParams {
  char* data;
  i64 pitch;
  char* moves;
  int width, left, solved, right;
};

struct TakeRowsParams {
  char* data;
  i64 pitch;
  char* order;
  char* top;
  int count, columns;
};

struct BoundParams {
  char* a;
  i64 row_stride, column_stride;
  char* x;  // column-major
  char* out;
  int rows, terms, count, block_rows, conjugated;
};

struct SolveParams {
  char* lower;
  i64 lower_row_stride, lower_column_stride;
  char* b;
  i64 b_row_stride, b_column_stride;
  int side, columns;
};

// n / d for 0 <= n < 2^31.
DEVICE int divide(int n, const Divisor& d) { return u64(u32(n)) * d.multiplier >> d.shift; }
DEVICE int remainder(int n, const Divisor& d) { return n - divide(n, d) * d.value; }

DEVICE int first_of(const Runs& runs, int index) { return index * runs.least + min(index, runs.larger); }

DEVICE char* element(const Matrices& m, int batch, int row, int column) {
  return m.data + batch * m.batch_stride + row * m.row_stride + column * m.column_stride;
}
