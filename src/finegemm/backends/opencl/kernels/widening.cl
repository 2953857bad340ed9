// Decodes weights that meet a 16-bit `a`, to the very values that Quantized.dequantize gives in FP32.
//
// FORMAT picks the decoder. The type of `a`, and the block and the scales' type of those formats that have several,
// are run-time values, since each program takes a second or two to compile.

#if FORMAT
#define PACKING (FORMAT == WIDEN_MXFP4 || FORMAT == WIDEN_NVFP4 || FORMAT == WIDEN_INT4 ? 2 : 1)  // values in a byte
#define CODE_BYTES (16 / PACKING)  // of a chunk, at whose start they lie

INLINE Chunk aligned_codes(global const uchar* at) {
  if (PACKING == 2) return (Chunk)(*(global const uint2*)at, (uint2)(0), (uint4)(0));
  return (Chunk)(*(global const uint4*)at, (uint4)(0));
}

// In any stride, with zeros after the row's end.
INLINE Chunk load_codes(Matrix data, int row, int k, bool is_aligned) {
  const int column = (uint)k / PACKING, count = least(data.columns - column, CODE_BYTES);
  global const uchar* const start = AT(uchar, data, row, 0);
  if (is_aligned || (count == CODE_BYTES && has_aligned_rows(data, 1, CODE_BYTES))) return aligned_codes(start + column);
  union {
    uint4 all;
    uchar each[16];
  } codes;
  codes.all = (uint4)(0);
#pragma unroll 1
  for (int i = 0; i < count; ++i) codes.each[i] = start[(column + i) * data.column_stride];
  return (Chunk)(codes.all, (uint4)(0));
}

// Each 4-bit code at the top of a lane.
INLINE ushort16 nibbles(Chunk codes) {
  return as_ushort4(codes.s01).s0000111122223333 << (ushort16)(12, 8, 4, 0, 12, 8, 4, 0, 12, 8, 4, 0, 12, 8, 4, 0);
}

#define E2M1_GAIN 0x1p14f  // by way of FP16, as for e4m3
INLINE float16 moved_e2m1(Chunk codes) { return from_fp16(as_ushort16(as_short16(nibbles(codes)) >> 3) & (ushort16)(0x8e00)); }

INLINE float from_e8m0(uchar byte) { return as_float((uint)byte << 23 | (byte == 0 || byte == 255) << 22); }

INLINE float16 from_e4m3(uint4 bytes) {
  const float16 values = moved_e4m3(bytes) * E4M3_GAIN;
  return fabs(values) > 448.0f ? (float16)(NAN) : values;
}

INLINE float load_scale(Matrix scales, int row, int block) {
  if (scales.type == FLOAT8_E8M0FNU || scales.type == UINT8) return from_e8m0(*AT(uchar, scales, row, block));
  if (scales.type != FLOAT16) return load_float(scales, row, block);
  return from_fp16((ushort16)(*AT(ushort, scales, row, block))).s0;  // PoCL converts only vectors in hardware
}

// A chunk lies within one block, since those are multiples of 16 long.
INLINE float16 widened(Operand b, Chunk codes, int row, uint k) {
#if FORMAT == WIDEN_MXFP4
  return moved_e2m1(codes) * E2M1_GAIN * from_e8m0(*AT(uchar, b.scales, row, k / 32));
#elif FORMAT == WIDEN_NVFP4
  const float global_scale = b.extra.rows ? *AT(float, b.extra, 0, 0) : 1.0f;
  return moved_e2m1(codes) * (E2M1_GAIN * from_e4m3((uint4)(*AT(uchar, b.scales, row, k / 16))).s0) * global_scale;
#elif FORMAT == WIDEN_INT4
  const int block = k / b.block_k, zero_point = b.extra.rows ? *AT(uchar, b.extra, row, block) : USUAL_ZERO_POINT;
  return convert_float16(convert_int16(nibbles(codes) >> 12) - zero_point) * load_scale(b.scales, row, block);
#elif FORMAT == WIDEN_INT8
  return convert_float16(as_char16(codes.lo)) * load_scale(b.scales, row >> b.shift, k / b.block_k);
#else
  return from_e4m3(codes.lo) * load_scale(b.scales, row >> b.shift, k / b.block_k);
#endif
}
#endif
