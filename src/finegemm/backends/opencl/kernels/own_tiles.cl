// For CPUs: a single item has a tile of BLOCK_M x BLOCK_N to itself. It decodes a K step of both operands, which stays
// in the cache, and multiplies it ITEM_ROWS x 16 at a time, which fills the vector registers.

INLINE void fill(local float* stage, Operand x, int first_row, int rows, int first_k) {
  for (int chunk = 0; chunk < rows * BLOCK_K / 16; ++chunk)
    if (row_of(x, rows, chunk) < x.data.rows - first_row)
      put(stage, x, first_row, rows, first_k, chunk, fetch(x, first_row, rows, first_k, chunk));
}

KERNEL own_tiles(PRODUCT_ARGUMENTS) {
  local float16 a_lines[BLOCK_K * PITCH(BLOCK_M) / 16], b_lines[BLOCK_K * PITCH(BLOCK_N) / 16];
  local float *const a_stage = (local float*)a_lines, *const b_stage = (local float*)b_lines;

  uint place = get_group_id(0);
  const int first_row = take(&place, ceil_div(out_layout.rows, BLOCK_M)) * BLOCK_M;
  const int first_column = take(&place, ceil_div(out_layout.columns, BLOCK_N)) * BLOCK_N, batch = place;
  const Operand a = OPERAND_A(batch), b = OPERAND_B(batch);
  const int rows = least(BLOCK_M, a.data.rows - first_row), columns = least(BLOCK_N, b.data.rows - first_column);

  float4 totals[BLOCK_M][BLOCK_N / 4];
  for (int row = 0; row < ceil_div(rows, ITEM_ROWS) * ITEM_ROWS; ++row)
    for (int quad = 0; quad < BLOCK_N / 4; ++quad) totals[row][quad] = (float4)(0.0f);
  // Rows past the last are multiplied too, and subnormal leftovers would slow that down.
  if (rows < BLOCK_M) for (int i = 0; i < BLOCK_K * PITCH(BLOCK_M) / 16; ++i) a_lines[i] = (float16)(0.0f);
  if (columns < BLOCK_N) for (int i = 0; i < BLOCK_K * PITCH(BLOCK_N) / 16; ++i) b_lines[i] = (float16)(0.0f);

  for (int k = 0; k < a.data.columns; k += BLOCK_K) {
    fill(a_stage, a, first_row, BLOCK_M, k);
    fill(b_stage, b, first_column, BLOCK_N, k);
    float a_factors[BLOCK_M];
    for (int row = 0; row < BLOCK_M; ++row) a_factors[row] = scale_of(a, first_row + row, k / 128);
    const int lines = least(BLOCK_K, a.data.columns - k);

    for (int column = 0; column < columns; column += 16) {
      Floats b_factors;
      for (int j = 0; j < 16; ++j) b_factors.each[j] = scale_of(b, first_column + column + j, k / 128);
      for (int row = 0; row < rows; row += ITEM_ROWS) {
        float16 sums[ITEM_ROWS];
        EACH_ROW sums[i] = (float16)(0.0f);
        local const float* left = a_stage + row;
        local const float16* right = b_lines + column / 16;
        for (int line = 0; line < lines; ++line, left += PITCH(BLOCK_M), right += PITCH(BLOCK_N) / 16)
          EACH_ROW sums[i] += left[i] * *right;
        EACH_ROW {
          float4* const total = &totals[row + i][column / 4];
          const float factor = a_factors[row + i];
          total[0] = folded(total[0], sums[i].s0123, factor, b_factors.quads[0]);
          total[1] = folded(total[1], sums[i].s4567, factor, b_factors.quads[1]);
          total[2] = folded(total[2], sums[i].s89ab, factor, b_factors.quads[2]);
          total[3] = folded(total[3], sums[i].scdef, factor, b_factors.quads[3]);
        }
      }
    }
  }

  const Matrix out = MATRIX(out, batch), bias = MATRIX(bias, batch);
  for (int row = 0; row < rows; ++row)
    for (int column = 0; column < columns; column += 4)
      finish_four(out, bias, ACCUMULATES, first_row + row, first_column + column, totals[row][column / 4]);
}
