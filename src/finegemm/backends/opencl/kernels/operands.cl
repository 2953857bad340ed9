// How the product kernels read a chunk along K of either operand. Rows past the last repeat it.

// Whether all chunks that end within K may be read with `is_aligned`.
INLINE bool is_aligned_along_k(Operand x) {
#if FORMAT
  if (x.is_widened) return has_aligned_rows(x.data, 1, CODE_BYTES);
#endif
  return has_aligned_rows(x.data, ELEMENT_BYTES, 16);
}

INLINE Chunk chunk_at(Operand x, int row, int k, bool is_aligned) {
#if FORMAT
  if (x.is_widened) return load_codes(x.data, least(row, x.data.rows - 1), k, is_aligned);
#endif
  return chunk_of_row(x.data, row, k, is_aligned);
}

// Divided by GAIN, and zero past K. Only widened values include their scales; the others' are `scale_of`.
INLINE float16 values_of(Operand x, Chunk chunk, int row, int k, bool is_aligned) {
#if FORMAT
  if (x.is_widened) {
    const int count = x.data.columns * PACKING - k;
    if (!is_aligned && count <= 0) return (float16)(0.0f);
    const float16 values = widened(x, chunk, least(row, x.data.rows - 1), k);
    return is_aligned ? values : (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15) < count ? values : (float16)(0.0f);
  }
  if (x.data.type == FLOAT16) return from_fp16(as_ushort16(chunk));
#endif
  return moved(chunk);
}
