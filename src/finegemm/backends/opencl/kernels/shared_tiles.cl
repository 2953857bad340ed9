// For GPUs: a work-group shares a tile of BLOCK_M x BLOCK_N, and one part of K. Each item keeps ITEM_ROWS x
// ITEM_COLUMNS of it in registers, in squares of four that are spread so that neighbours read neighbouring vectors.
// With several parts, `out` has a matrix for each.

#define DOWN (BLOCK_M / ITEM_ROWS)
#define ACROSS (BLOCK_N / ITEM_COLUMNS)
#define QUADS (ITEM_COLUMNS / 4)
#define CHUNKS(rows) ((rows) * BLOCK_K / 16)
#define TURN (i * ITEMS + item)
#define EACH_TURN(count) \
  _Pragma("unroll") for (int i = 0; i * ITEMS < (count); ++i) if ((count) % ITEMS == 0 || TURN < (count))
#define EACH_CHUNK(rows) EACH_TURN(CHUNKS(rows))
#define EACH_QUAD EACH_ROW _Pragma("unroll") for (int j = 0; j < QUADS; ++j)
#define OWN_ROW (4 * (down + i / 4 * DOWN) + i % 4)
#define OWN_QUAD (across + j * ACROSS)

KERNEL shared_tiles(PRODUCT_ARGUMENTS) {
  local float4 a_stage[BLOCK_K][PITCH(BLOCK_M) / 4], b_stage[BLOCK_K][PITCH(BLOCK_N) / 4], b_factors[BLOCK_N / 4];
  local float a_factors[BLOCK_M];

  uint place = get_group_id(0);
  const int first_row = take(&place, ceil_div(out_layout.rows, BLOCK_M)) * BLOCK_M;
  const int first_column = take(&place, ceil_div(out_layout.columns, BLOCK_N)) * BLOCK_N;
  const int result = place, part = take(&place, PARTS), batch = place;
  const Operand a = OPERAND_A(batch), b = OPERAND_B(batch);
  const int item = get_local_id(0), down = item / ACROSS, across = item % ACROSS;
  const int span = 128 * ceil_div(ceil_div(a.data.columns, 128), most(PARTS, 1));
  const int first_k = part * span, end_k = least(first_k + span, a.data.columns);

  float4 sums[ITEM_ROWS][QUADS], totals[ITEM_ROWS][QUADS];
  EACH_QUAD sums[i][j] = totals[i][j] = (float4)(0.0f);
  Chunk a_next[(CHUNKS(BLOCK_M) + ITEMS - 1) / ITEMS], b_next[(CHUNKS(BLOCK_N) + ITEMS - 1) / ITEMS];
  EACH_CHUNK(BLOCK_M) a_next[i] = fetch(a, first_row, BLOCK_M, first_k, TURN);
  EACH_CHUNK(BLOCK_N) b_next[i] = fetch(b, first_column, BLOCK_N, first_k, TURN);

  for (int k = first_k; k < end_k; k += BLOCK_K) {
    const bool ends_scale_block = (k + BLOCK_K) % 128 == 0 || k + BLOCK_K >= end_k;
    if (ends_scale_block) {
      EACH_TURN(BLOCK_M) a_factors[TURN] = scale_of(a, first_row + TURN, k >> 7);
      EACH_TURN(BLOCK_N) ((local float*)b_factors)[TURN] = scale_of(b, first_column + TURN, k >> 7);
    }
    EACH_CHUNK(BLOCK_M) put((local float*)a_stage, a, first_row, BLOCK_M, k, TURN, a_next[i]);
    EACH_CHUNK(BLOCK_N) put((local float*)b_stage, b, first_column, BLOCK_N, k, TURN, b_next[i]);
    barrier(CLK_LOCAL_MEM_FENCE);  // every item: the stages and the factors are written

    EACH_CHUNK(BLOCK_M) a_next[i] = fetch(a, first_row, BLOCK_M, k + BLOCK_K, TURN);
    EACH_CHUNK(BLOCK_N) b_next[i] = fetch(b, first_column, BLOCK_N, k + BLOCK_K, TURN);
#pragma unroll 8
    for (int line = 0; line < BLOCK_K; ++line) {
#pragma unroll
      for (int i = 0; i < ITEM_ROWS; i += 4) {
        const float4 left = a_stage[line][OWN_ROW / 4];
#pragma unroll
        for (int j = 0; j < QUADS; ++j) {
          const float4 right = b_stage[line][OWN_QUAD];
          sums[i][j] += left.x * right, sums[i + 1][j] += left.y * right;
          sums[i + 2][j] += left.z * right, sums[i + 3][j] += left.w * right;
        }
      }
    }
    if (ends_scale_block) {
      EACH_QUAD {
        totals[i][j] = folded(totals[i][j], sums[i][j], a_factors[OWN_ROW], b_factors[OWN_QUAD]);
        sums[i][j] = (float4)(0.0f);
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);  // every item: the stages and the factors are read, and may be overwritten
  }

  const Matrix out = MATRIX(out, result), bias = MATRIX(bias, batch);
  EACH_QUAD finish_four(out, bias, ACCUMULATES, first_row + OWN_ROW, first_column + 4 * OWN_QUAD, totals[i][j]);
}
