// For CPUs and few rows of a, where reading b takes the time. A single item has ITEM_ROWS x BLOCK_N results to itself.
// It decodes BLOCK_K of a's rows, and streams b's past them, ITEM_COLUMNS at a time.

// Adds one scale block. b's values stay divided by GAIN until they are summed, which loses no bit.
INLINE void sum_scale_block(float8 sums[ITEM_ROWS][ITEM_COLUMNS], uint4* marks, const float16* left, Operand b, int column, int k,
                            bool is_aligned) {
#pragma unroll 1
  for (int chunk = 0; chunk < 8; ++chunk) {
    EACH_COLUMN {
      const Chunk bits = chunk_at(b, column + j, k + 16 * chunk, is_aligned);
      const float16 right = values_of(b, bits, column + j, k + 16 * chunk, is_aligned);
      marks[j] |= nan_marks(bits);
      EACH_ROW {
        const float16 x = left[i * (BLOCK_K / 16) + chunk];
        sums[i][j] = x.hi * right.hi + (x.lo * right.lo + sums[i][j]);
      }
    }
  }
}

INLINE float whole(float8 sum) {
  const float4 four = sum.lo + sum.hi;
  return (four.x + four.z) + (four.y + four.w);
}

KERNEL own_rows(PRODUCT_ARGUMENTS) {
  uint place = get_group_id(0);
  const int first_row = take(&place, ceil_div(out_layout.rows, ITEM_ROWS)) * ITEM_ROWS;
  const int first_column = take(&place, ceil_div(out_layout.columns, BLOCK_N)) * BLOCK_N, batch = place;
  const Operand a = OPERAND_A(batch), b = OPERAND_B(batch);
  const Matrix out = MATRIX(out, batch);
  const int columns = least(BLOCK_N, b.data.rows - first_column);
  const int aligned_k = is_aligned_along_k(b) ? a.data.columns : 0;
  float results[ITEM_ROWS][BLOCK_N] = {{0.0f}};

  for (int first_k = 0; first_k < a.data.columns; first_k += BLOCK_K) {
    const int scale_blocks = ceil_div(least(BLOCK_K, a.data.columns - first_k), 128);
    float16 left[ITEM_ROWS * BLOCK_K / 16];
    for (int i = 0; i < ITEM_ROWS; ++i) {
      for (int chunk = 0; chunk < 8 * scale_blocks; ++chunk) {
        const int row = first_row + i, k = first_k + 16 * chunk;
        const Chunk bits = chunk_at(a, row, k, false);
        left[i * (BLOCK_K / 16) + chunk] = values_of(a, bits, row, k, false) * (shows_nan(merged(nan_marks(bits))) ? NAN : GAIN);
      }
    }
    for (int own = 0; own < columns; own += ITEM_COLUMNS) {
      const int column = first_column + own;
      float8 totals[ITEM_ROWS][ITEM_COLUMNS];
      uint4 marks[ITEM_COLUMNS];
      EACH_ROW EACH_COLUMN totals[i][j] = (float8)(0.0f), marks[j] = (uint4)(0);
      for (int block = 0, k = first_k; block < scale_blocks; ++block, k += 128) {
        float8 sums[ITEM_ROWS][ITEM_COLUMNS];
        EACH_ROW EACH_COLUMN sums[i][j] = (float8)(0.0f);
        if (k + 128 <= aligned_k) sum_scale_block(sums, marks, left + 8 * block, b, column, k, true);
        else sum_scale_block(sums, marks, left + 8 * block, b, column, k, false);
        EACH_ROW EACH_COLUMN
          totals[i][j] += sums[i][j] * GAIN * (scale_of(a, first_row + i, k >> 7) * scale_of(b, column + j, k >> 7));
      }
      EACH_ROW EACH_COLUMN results[i][own + j] += shows_nan(merged(marks[j])) ? NAN : whole(totals[i][j]);
    }
  }

  for (int i = 0; i < least(ITEM_ROWS, out.rows - first_row); ++i)
    for (int j = 0; j < columns; ++j) finish(out, MATRIX(bias, batch), ACCUMULATES, first_row + i, first_column + j, results[i][j]);
}
