// Loads and decodes chunks: 16 elements of the type DTYPE.

#if DTYPE == FLOAT32
typedef uint Element;
typedef uint16 Chunk;
#define JOINED(v) (Chunk)(v[0], v[1], v[2], v[3])
#elif DTYPE == BFLOAT16 || DTYPE == FLOAT16
typedef ushort Element;
typedef uint8 Chunk;
#define JOINED(v) (Chunk)(v[0], v[1])
#else
typedef uchar Element;
typedef uint4 Chunk;
#define JOINED(v) v[0]
#endif
#define ELEMENT_BYTES ((int)sizeof(Element))

typedef union {
  float16 all;
  float4 quads[4];
  float each[16];
} Floats;

INLINE Chunk load_aligned(global const uchar* at) {
  global const uint4* const vectors = (global const uint4*)at;
  return JOINED(vectors);
}

// In any stride, with zeros after the first `count` elements. A GPU faults on a vector that is not aligned.
INLINE Chunk load_chunk(global const uchar* at, long stride, int count) {
  if (count >= 16 && stride == ELEMENT_BYTES && ((size_t)at & 15) == 0) return load_aligned(at);
  union {
    Chunk all;
    Element each[16];
  } chunk;
  chunk.all = (Chunk)(0);
#pragma unroll 1
  for (int i = 0; i < least(count, 16); ++i) chunk.each[i] = *(global const Element*)(at + i * stride);
  return chunk.all;
}

// Rows past the last repeat it.
INLINE Chunk chunk_of_row(Matrix x, int row, int column, bool is_aligned) {
  global const uchar* const start = AT(uchar, x, least(row, x.rows - 1), 0);
  if (is_aligned) return load_aligned(start + (uint)column * ELEMENT_BYTES);
  return load_chunk(start + column * x.column_stride, x.column_stride, x.columns - column);
}

INLINE float16 from_fp16(ushort16 bits) { return vload_half16(0, (const private half*)&bits); }

// Gives the values divided by E4M3_GAIN. It only moves bits, so it misses NaN.
#if KEEPS_SUBNORMALS
#define E4M3_GAIN 0x1p120f
INLINE float4 moved_word(uint word) {
  return as_float4(as_uint4(as_int4((uint4)(word << 24, word << 16, word << 8, word)) >> 4) & 0x87f00000u);
}
INLINE float16 moved_e4m3(uint4 x) { return (float16)(moved_word(x.x), moved_word(x.y), moved_word(x.z), moved_word(x.w)); }
#else
#define E4M3_GAIN 0x1p8f  // by way of FP16, whose subnormals no device may flush
INLINE float16 moved_e4m3(uint4 x) { return from_fp16(as_ushort16(convert_short16(as_char16(x))) << 7 & (ushort16)(0xbf80)); }
#endif

// `moved` gives a chunk's values divided by GAIN.
#define GAIN (DTYPE == FLOAT8_E4M3FN ? E4M3_GAIN : 1.0f)
INLINE float16 moved(Chunk x) {
#if DTYPE == FLOAT8_E4M3FN
  return moved_e4m3(x);
#elif DTYPE == FLOAT32
  return as_float16(x);
#elif DTYPE == BFLOAT16
  return as_float16(convert_uint16(as_ushort16(x)) << 16);
#elif DTYPE == FLOAT16
  return from_fp16(as_ushort16(x));
#else
  return convert_float16(as_char16(x));
#endif
}

// Marks of the NaN that `moved` misses, which may be merged by `|`. Only a NaN carries into its byte's top bit.
#if DTYPE == FLOAT8_E4M3FN
INLINE uint4 nan_marks(Chunk x) { return (x & 0x7f7f7f7fu) + 0x01010101u; }
#else
INLINE uint4 nan_marks(Chunk x) { return (uint4)(0); }
#endif
INLINE uint merged(uint4 marks) { return marks.x | marks.y | marks.z | marks.w; }
INLINE bool shows_nan(uint marks) { return (marks & 0x80808080u) != 0; }
