// For GPUs and few rows of a, where reading b takes the time. b goes from memory straight to registers.
//
// A team of PARTS items shares ITEM_ROWS x ITEM_COLUMNS results. Its items take turns at the chunks, so that their loads
// are neighbours. An item's rows are those of a, and then those of b.

#define RESULTS (ITEM_ROWS * ITEM_COLUMNS)

typedef struct {
  Operand a, b;
  int row, column;
} Task;

INLINE float with_four(float sum, float4 x, float4 y) { return x.w * y.w + (x.z * y.z + (x.y * y.y + (x.x * y.x + sum))); }

INLINE float dot16(float16 x, float16 y) {
  const float half_way = with_four(with_four(0.0f, x.s0123, y.s0123), x.s4567, y.s4567);
  return with_four(with_four(half_way, x.s89ab, y.s89ab), x.scdef, y.scdef);
}

// Of every `stride` of K, from `first_k` on. b's values stay divided by GAIN until they are summed, which loses no bit.
INLINE void sum_share(local float* share, Task t, int first_k, int stride, bool is_aligned) {
  float totals[ITEM_ROWS][ITEM_COLUMNS] = {{0.0f}};
  uint marks[ITEM_ROWS + ITEM_COLUMNS] = {0};
#pragma unroll 1  // few registers leave room for more items, and so for more loads in flight
  for (int k = first_k; k < t.a.data.columns; k += stride) {
    Chunk chunks[ITEM_ROWS + ITEM_COLUMNS];
    float factors[ITEM_ROWS + ITEM_COLUMNS];
    EACH_COLUMN chunks[ITEM_ROWS + j] = chunk_at(t.b, t.column + j, k, is_aligned);
    EACH_ROW chunks[i] = chunk_at(t.a, t.row + i, k, is_aligned);
    EACH_COLUMN factors[ITEM_ROWS + j] = scale_of(t.b, t.column + j, k >> 7);
    EACH_ROW factors[i] = scale_of(t.a, t.row + i, k >> 7);

    float16 left[ITEM_ROWS];
    EACH_ROW left[i] = values_of(t.a, chunks[i], t.row + i, k, is_aligned) * GAIN, marks[i] |= merged(nan_marks(chunks[i]));
    EACH_COLUMN {
      const float16 right = values_of(t.b, chunks[ITEM_ROWS + j], t.column + j, k, is_aligned);
      marks[ITEM_ROWS + j] |= merged(nan_marks(chunks[ITEM_ROWS + j]));
      EACH_ROW totals[i][j] += dot16(left[i], right) * GAIN * (factors[i] * factors[ITEM_ROWS + j]);
    }
  }
  EACH_ROW EACH_COLUMN share[i * ITEM_COLUMNS + j] = shows_nan(marks[i] | marks[ITEM_ROWS + j]) ? NAN : totals[i][j];
}

KERNEL shared_rows(PRODUCT_ARGUMENTS) {
  local float shares[ITEMS][RESULTS];

  uint place = get_group_id(0);
  const int item = get_local_id(0), members = most(PARTS, 1), team_bits = 31 - clz(members);
  const int columns = (ITEMS >> team_bits) * ITEM_COLUMNS, first_k = 16 * (item & (members - 1));
  const int first_row = take(&place, ceil_div(out_layout.rows, ITEM_ROWS)) * ITEM_ROWS;
  const int first_column = take(&place, ceil_div(out_layout.columns, columns)) * columns, batch = place;
  const Task t = {OPERAND_A(batch), OPERAND_B(batch), first_row, first_column + (item >> team_bits) * ITEM_COLUMNS};

  const bool is_aligned = is_aligned_along_k(t.a) && is_aligned_along_k(t.b) && t.a.data.columns % 16 == 0;
  if (is_aligned) sum_share(shares[item], t, first_k, 16 * members, true);
  else sum_share(shares[item], t, first_k, 16 * members, false);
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
