// Quantises as reference/quantize.py does, bit for bit. A work-group takes a square of 128, and an item whole rows
// of it. `data` may have more columns than x, which become zeros.
//
// Only FP32 products and sums of normal numbers decide a bit: those are the same on every device.

#define IS_SQUARE options.x  // or else each row has its own scale
#define POWER_OF_TWO options.y
#define SMALLEST_AMAX options.z  // its bits

// The bits of magnitudes are in their order, with NaN above Inf.
INLINE int16 magnitudes(float16 values) { return as_int16(values) & 0x7fffffff; }

INLINE int largest(int16 x) {
  const int8 eight = max(x.lo, x.hi);
  const int4 four = max(eight.lo, eight.hi);
  return most(most(four.x, four.y), most(four.z, four.w));
}

INLINE float scale_for(int amax, int4 options) {
  const float scale = as_float(most(amax, SMALLEST_AMAX)) * 0x1.24924ap-9f;  // 1 / 448
  return POWER_OF_TWO && scale == scale ? as_float((as_int(scale) + 0x7fffff) & 0x7f800000) : scale;
}

// Rounded to nearest, which OpenCL's division need not be. No quotient is a tie, or subnormal.
INLINE float reciprocal(float scale) {
  const int bits = as_int(scale);
  if ((bits & 0x7f800000) == 0x7f800000) return scale == scale ? 0.0f : scale;
  const int mantissa = (int)((((ulong)1 << 48) / (ulong)((bits & 0x7fffff) | 0x800000) + 1) >> 1);
  return as_float(((252 - (bits >> 23)) << 23) + mantissa);
}

INLINE uchar16 to_e4m3(float16 values, float factor) {
  const int16 bits = min(magnitudes(values * factor), (int16)(0x43f00000));  // NaN goes to 480, whose byte means NaN
  const int16 normal = (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  const int16 subnormal = as_int16(as_float16(bits) + 0x1p14f) - as_int(0x1p14f);  // the sum rounds to steps of 2^-9
  return convert_uchar16((bits < (121 << 23) ? subnormal : normal) | (as_int16(values) >> 24 & 0x80));
}

INLINE float16 values_at(Matrix x, int row, int column) { return moved(chunk_of_row(x, row, column, false)); }

INLINE void store_bytes(Matrix data, int row, int column, uchar16 bytes) {
  if (column + 16 <= data.columns && has_aligned_rows(data, 1, 16)) {
    *AT(uint4, data, row, column) = as_uint4(bytes);
    return;
  }
  union {
    uchar16 all;
    uchar each[16];
  } chunk;
  chunk.all = bytes;
  for (int i = 0; i < least(16, data.columns - column); ++i) *AT(uchar, data, row, column + i) = chunk.each[i];
}

KERNEL quantize(MATRICES(x), MATRICES(data), MATRICES(scales), const int4 options) {
  local int amaxes[128];

  uint place = get_group_id(0);
  const int block = take(&place, ceil_div(data_layout.columns, 128));
  const int first_row = take(&place, ceil_div(data_layout.rows, 128)) * 128, batch = place;
  const Matrix x = MATRIX(x, batch), data = MATRIX(data, batch), scales = MATRIX(scales, batch);
  const int item = get_local_id(0), rows = least(128, data.rows - first_row), end = least(128 * block + 128, data.columns);

  for (int i = item; i < rows; i += ITEMS) {
    int16 amax = (int16)(0);
    for (int column = 128 * block; column < end; column += 16) amax = max(amax, magnitudes(values_at(x, first_row + i, column)));
    amaxes[i] = largest(amax);
  }
  barrier(CLK_LOCAL_MEM_FENCE);  // every item: its rows' maxima are written, for all to find the square's

  int square_amax = 0;
  for (int i = 0; i < (IS_SQUARE ? rows : 0); ++i) square_amax = most(square_amax, amaxes[i]);
  for (int i = item; i < rows; i += ITEMS) {
    const float scale = scale_for(most(amaxes[i], square_amax), options), factor = reciprocal(scale);
    if (!IS_SQUARE || i == 0) *AT(float, scales, IS_SQUARE ? first_row / 128 : first_row + i, block) = scale;
    for (int column = 128 * block; column < end; column += 16)
      store_bytes(data, first_row + i, column, to_e4m3(values_at(x, first_row + i, column), factor));
  }
}
