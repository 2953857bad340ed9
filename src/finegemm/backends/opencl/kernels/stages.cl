// A stage is one K step (BLOCK_K) of some rows of an operand, decoded, in local memory: one line of floats for each k.
// Its chunks run the way that the operand's memory does.

#define PITCH(rows) ((rows) + PADDING)

INLINE bool is_k_major(Matrix x) { return x.column_stride <= x.row_stride || x.rows == 1; }

// Values past K are zero. Rows past the last may hold anything.
INLINE Chunk fetch(Matrix x, int first_row, int rows, int first_k, int chunk) {
  const bool along_k = is_k_major(x);
  const int row = first_row + (along_k ? chunk % rows : chunk / BLOCK_K * 16);
  const int k = first_k + (along_k ? chunk / rows * 16 : chunk % BLOCK_K);
  const int count = row >= x.rows || k >= x.columns ? 0 : along_k ? x.columns - k : x.rows - row;
  return load_chunk(AT(uchar, x, row, k), along_k ? x.column_stride : x.row_stride, count);
}

INLINE void put(local float* stage, Matrix x, int rows, int chunk, Chunk fetched) {
  const bool along_k = is_k_major(x);
  local float* const first =
      stage + (along_k ? chunk / rows * 16 * PITCH(rows) + chunk % rows : chunk % BLOCK_K * PITCH(rows) + chunk / BLOCK_K * 16);
  Floats values;
  values.all = moved(fetched) * GAIN;
  if (along_k) {
#pragma unroll
    for (int i = 0; i < 16; ++i) first[i * PITCH(rows)] = values.each[i];
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) ((local float4*)first)[i] = values.quads[i];
  }
  if (!shows_nan(merged(nan_marks(fetched)))) return;
#pragma unroll 1
  for (int i = 0; i < 16; ++i) {
    local float* const value = first + i * (along_k ? PITCH(rows) : 1);
    if (fabs(*value) > 448.0f) *value = NAN;
  }
}
