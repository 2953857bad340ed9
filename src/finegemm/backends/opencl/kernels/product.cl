// What the product kernels share: out = a @ b.mT + bias, where both operands are [rows, K].
//
// Each scale block, 128 of K, is summed on its own, and then folded into a total. For residues (INT8) those sums are
// exact, and both a's scales and the bias hold the modulus.

#define PRODUCT_ARGUMENTS \
  MATRICES(a), MATRICES(a_scales), MATRICES(b), MATRICES(b_scales), MATRICES(b_extra), MATRICES(bias), MATRICES(out), \
      const int4 options
#define ACCUMULATES options.x
#define PARTS options.y  // of K
#define A_SHIFT options.z
#define B_BLOCK_K options.z  // instead, if b is widened: a then has no scales
#define B_SHIFT options.w

typedef struct {
  Matrix data, scales, extra;  // the last has the zero points or the global scale, if any
  int shift;  // from a row to that of its scale
  int block_k;  // widened values under one scale
  bool is_widened;  // a constant once all is inlined
} Operand;

#define OPERAND_A(index) {MATRIX(a, index), MATRIX(a_scales, index), {0}, A_SHIFT, 0, false}
#define OPERAND_B(index) {MATRIX(b, index), MATRIX(b_scales, index), MATRIX(b_extra, index), B_SHIFT, B_BLOCK_K, FORMAT != 0}

#define EACH_ROW _Pragma("unroll") for (int i = 0; i < ITEM_ROWS; ++i)
#define EACH_COLUMN _Pragma("unroll") for (int j = 0; j < ITEM_COLUMNS; ++j)

// Rows past the last have the last one's.
INLINE float scale_of(Operand x, int row, int scale_block) {
  if (DTYPE == BFLOAT16 || DTYPE == FLOAT16 || (DTYPE == INT8 && !x.scales.rows)) return 1.0f;
  return *AT(float, x.scales, least(row >> x.shift, x.scales.rows - 1), scale_block);
}

INLINE float4 folded(float4 total, float4 sum, float a_scale, float4 b_scales) {
#if DTYPE == INT8
  const float4 dividend = total + sum;
  const int4 quotient = convert_int4(dividend * (1.0f / a_scale));  // it need not be exact
  return dividend - convert_float4(quotient) * a_scale;
#else
  return fma(sum, a_scale * b_scales, total);
#endif
}

INLINE float load_float(Matrix x, int row, int column) {
  if (x.type == FLOAT32) return *AT(float, x, row, column);
  if (x.type == BFLOAT16) return as_float((uint)*AT(ushort, x, row, column) << 16);
  return vload_half(0, AT(half, x, row, column));
}

INLINE uint bf16_bits(float value) {
  const uint bits = as_uint(value);
  return value != value ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}

// Adds the bias and the old value, and rounds once.
INLINE void finish(Matrix out, Matrix bias, bool accumulates, int row, int column, float total) {
  if (DTYPE == INT8 && out.type == UINT8) {
    const int modulus = (int)*AT(float, bias, 0, 0), remainder = (int)total % modulus;
    *AT(uchar, out, row, column) = remainder + (remainder < 0 ? modulus : 0);
    return;
  }
  if (bias.rows) total += load_float(bias, 0, column);
  if (accumulates) total += load_float(out, row, column);
  if (out.type == FLOAT32) *AT(float, out, row, column) = total;
  else if (out.type == BFLOAT16) *AT(ushort, out, row, column) = bf16_bits(total);
  else vstore_half_rte(total, 0, AT(half, out, row, column));
}

// Of those that lie within `out`, from a column that is a multiple of 4.
INLINE void finish_four(Matrix out, Matrix bias, bool accumulates, int row, int column, float4 totals) {
  if (row >= out.rows) return;
  const bool is_bare = column + 4 <= out.columns && !bias.rows && !accumulates;
  if (is_bare && out.type == FLOAT32 && has_aligned_rows(out, 4, 16)) {
    *AT(float4, out, row, column) = totals;
  } else if (is_bare && out.type == BFLOAT16 && has_aligned_rows(out, 2, 8)) {
    *AT(uint2, out, row, column) =
        (uint2)(bf16_bits(totals.x) | bf16_bits(totals.y) << 16, bf16_bits(totals.z) | bf16_bits(totals.w) << 16);
  } else {
#pragma unroll 1
    for (int i = column; i < least(column + 4, out.columns); ++i, totals = totals.yzwx)
      finish(out, bias, accumulates, row, i, totals.x);
  }
}
