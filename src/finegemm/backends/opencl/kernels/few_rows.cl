// For few rows of a, where reading b takes the time. b goes from memory straight to registers.
//
// A team of PARTS items takes ITEM_ROWS x ITEM_COLUMNS results, and its items take turns at DEPTH of K. So on a GPU
// a team's loads are neighbours, and a CPU's single item streams whole K blocks.

#define RESULTS (ITEM_ROWS * ITEM_COLUMNS)
#define EACH_ROW _Pragma("unroll") for (int i = 0; i < ITEM_ROWS; ++i)
#define EACH_COLUMN _Pragma("unroll") for (int j = 0; j < ITEM_COLUMNS; ++j)

#if ITEMS == 1
typedef float8 Sum;
typedef uint4 Marks;
#define MARKS(x) nan_marks(x)
#define MERGED(marks) merged(marks)
INLINE Sum with_products(Sum sum, float16 x, float16 y) { return x.hi * y.hi + (x.lo * y.lo + sum); }
INLINE float whole(Sum sum) {
  const float4 four = sum.lo + sum.hi;
  const float2 two = four.lo + four.hi;
  return two.x + two.y;
}
#else
typedef float Sum;
typedef uint Marks;
#define MARKS(x) merged(nan_marks(x))
#define MERGED(marks) (marks)
INLINE Sum with_four(Sum sum, float4 x, float4 y) { return x.w * y.w + (x.z * y.z + (x.y * y.y + (x.x * y.x + sum))); }
INLINE Sum with_products(Sum sum, float16 x, float16 y) {
  return with_four(with_four(with_four(with_four(sum, x.s0123, y.s0123), x.s4567, y.s4567), x.s89ab, y.s89ab), x.scdef, y.scdef);
}
INLINE float whole(Sum sum) { return sum; }
#endif

// Rows past the last repeat it.
INLINE Chunk chunk_of(Matrix x, int row, int k, bool is_aligned) {
  global const uchar* const start = AT(uchar, x, least(row, x.rows - 1), 0);
  if (is_aligned) return load_aligned(start + (size_t)k * ELEMENT_BYTES);
  return load_chunk(start + k * x.column_stride, x.column_stride, x.columns - k);
}

typedef struct {
  Matrix a, a_scales, b, b_scales;
  int row, column;
} Task;

// Adds DEPTH of K to the totals. b's values stay over GAIN until they are summed, which loses no bit.
INLINE void advance(float* totals, Marks* marks, Task t, int4 options, int first_k, bool is_aligned) {
  float a_factors[ITEM_ROWS], b_factors[ITEM_COLUMNS];
  Sum sums[RESULTS];
  EACH_ROW a_factors[i] = scale_of(t.a_scales, A_SHIFT, t.row + i, first_k >> 7);
  EACH_COLUMN b_factors[j] = scale_of(t.b_scales, B_SHIFT, t.column + j, first_k >> 7);
  EACH_ROW EACH_COLUMN sums[i * ITEM_COLUMNS + j] = (Sum)(0.0f);
#pragma unroll 1
  for (int step = 0; step < DEPTH; step += 16) {
    Chunk right[ITEM_COLUMNS];
    float16 left[ITEM_ROWS];
    EACH_COLUMN right[j] = chunk_of(t.b, t.column + j, first_k + step, is_aligned);
    EACH_ROW {
      const Chunk chunk = chunk_of(t.a, t.row + i, first_k + step, is_aligned);
      left[i] = moved(chunk) * GAIN;
#if FORMAT == FLOAT8_E4M3FN
      marks[ITEM_COLUMNS + i] |= MARKS(chunk);
#endif
    }
    EACH_COLUMN {
      const float16 values = moved(right[j]);
      EACH_ROW sums[i * ITEM_COLUMNS + j] = with_products(sums[i * ITEM_COLUMNS + j], left[i], values);
#if FORMAT == FLOAT8_E4M3FN
      marks[j] |= MARKS(right[j]);
#endif
    }
  }
  EACH_ROW EACH_COLUMN totals[i * ITEM_COLUMNS + j] += whole(sums[i * ITEM_COLUMNS + j]) * GAIN * (a_factors[i] * b_factors[j]);
}

KERNEL few_rows(PRODUCT_ARGUMENTS) {
  local float shares[ITEMS][RESULTS];

  uint place = get_group_id(0);
  const int item = get_local_id(0), members = most(PARTS, 1), columns = ITEMS / members * ITEM_COLUMNS;
  const int first_row = take(&place, ceil_div(out_layout.rows, ITEM_ROWS)) * ITEM_ROWS;
  const int first_column = take(&place, ceil_div(out_layout.columns, columns)) * columns, batch = place;
  const Task t = {MATRIX(a, batch), MATRIX(a_scales, batch), MATRIX(b, batch), MATRIX(b_scales, batch),
                  first_row, first_column + item / members * ITEM_COLUMNS};

  float totals[RESULTS];
  Marks marks[ITEM_COLUMNS + ITEM_ROWS];  // of NaN in b's rows, and then in a's
  EACH_ROW EACH_COLUMN totals[i * ITEM_COLUMNS + j] = 0.0f, marks[j] = marks[ITEM_COLUMNS + i] = (Marks)(0);
  int k = item % members * DEPTH;
  if (has_aligned_rows(t.a, ELEMENT_BYTES, 16) && has_aligned_rows(t.b, ELEMENT_BYTES, 16))
    for (; k + DEPTH <= t.a.columns; k += members * DEPTH) advance(totals, marks, t, options, k, true);
  for (; k < t.a.columns; k += members * DEPTH) advance(totals, marks, t, options, k, false);

  EACH_ROW EACH_COLUMN {
#if FORMAT == FLOAT8_E4M3FN
    if (shows_nan(MERGED(marks[j] | marks[ITEM_COLUMNS + i]))) totals[i * ITEM_COLUMNS + j] = NAN;
#endif
    shares[item][i * ITEM_COLUMNS + j] = totals[i * ITEM_COLUMNS + j];
  }
  barrier(CLK_LOCAL_MEM_FENCE);  // every item: its shares are written, for the item that adds up each result

  const Matrix out = MATRIX(out, batch);
  for (int result = item; result < ITEM_ROWS * columns; result += ITEMS) {
    const int team = result / RESULTS, own = result % RESULTS;
    const int row = first_row + own / ITEM_COLUMNS, column = first_column + team * ITEM_COLUMNS + own % ITEM_COLUMNS;
    float total = 0.0f;
#pragma unroll 8
    for (int member = 0; member < members; ++member) total += shares[team * members + member][own];
    if (row < out.rows && column < out.columns) finish(out, MATRIX(bias, batch), ACCUMULATES, row, column, total);
  }
}
