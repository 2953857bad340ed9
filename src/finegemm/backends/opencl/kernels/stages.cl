// A stage is one K step (BLOCK_K) of some rows of an operand, decoded, in local memory: one line of floats for each k.
// Its chunks run the way that the operand's memory does, but widened ones always along K, as their blocks do.

#define PITCH(rows) ((rows) + PADDING)

INLINE bool is_k_major(Operand x) { return x.is_widened || x.data.column_stride <= x.data.row_stride || x.data.rows == 1; }

// Of a chunk's first value, within the stage.
INLINE int row_of(Operand x, int rows, int chunk) { return is_k_major(x) ? chunk % rows : chunk / BLOCK_K * 16; }
INLINE int line_of(Operand x, int rows, int chunk) { return is_k_major(x) ? chunk / rows * 16 : chunk % BLOCK_K; }

// Values past K are zero. Rows past the last may hold anything.
INLINE Chunk fetch(Operand operand, int first_row, int rows, int first_k, int chunk) {
  const int row = first_row + row_of(operand, rows, chunk), k = first_k + line_of(operand, rows, chunk);
  if (operand.is_widened) return chunk_at(operand, row, k, false);
  const Matrix x = operand.data;
  const bool along_k = is_k_major(operand);
  const int count = row >= x.rows || k >= x.columns ? 0 : along_k ? x.columns - k : x.rows - row;
  return load_chunk(AT(uchar, x, row, k), along_k ? x.column_stride : x.row_stride, count);
}

INLINE void put(local float* stage, Operand x, int first_row, int rows, int first_k, int chunk, Chunk fetched) {
  const bool along_k = is_k_major(x);
  const int row = row_of(x, rows, chunk), line = line_of(x, rows, chunk);
  local float* const first = stage + line * PITCH(rows) + row;
  Floats values;
  values.all = values_of(x, fetched, first_row + row, first_k + line, false) * GAIN;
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
