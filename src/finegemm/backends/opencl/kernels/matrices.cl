// How every kernel takes its arguments: some batches of matrices, and then four integers.

#define INLINE static inline __attribute__((always_inline))
#define KERNEL kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void

// As memory.py packs it. Strides count bytes. An absent matrix is all zeros, and a kernel must survive a launch in
// which all are.
typedef struct {
  long batch_stride, row_stride, column_stride;
  int batch, rows, columns, type;
} Layout;

typedef struct {
  global uchar* data;
  long row_stride, column_stride;
  int rows, columns, type;
} Matrix;

#define MATRICES(name) global uchar* name##_data, const Layout name##_layout
#define MATRIX(name, index) matrix_of(name##_data, name##_layout, index)

INLINE Matrix matrix_of(global uchar* data, Layout all, int index) {
  const Matrix x = {data + index * all.batch_stride, all.row_stride, all.column_stride, all.rows, all.columns, all.type};
  return x;
}

#define AT(Type, x, row, column) ((global Type*)((x).data + (row) * (x).row_stride + (column) * (x).column_stride))

INLINE int least(int a, int b) { return a < b ? a : b; }
INLINE int most(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int size, int step) { return (size + step - 1) / step; }

// Splits the fastest-moving coordinate, which is below `count`, off the flat index `place`.
INLINE int take(uint* place, int count) {
  const uint divisor = most(count, 1), coordinate = *place % divisor;
  *place /= divisor;
  return coordinate;
}

// Whether each row is contiguous, and starts at a multiple of `bytes`.
INLINE bool has_aligned_rows(Matrix x, int item_bytes, int bytes) {
  return x.column_stride == item_bytes && (((size_t)x.data | (size_t)x.row_stride) & (bytes - 1)) == 0;
}
