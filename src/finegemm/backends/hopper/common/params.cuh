// The pieces of the kernels' parameter structs. Python parses every folder's params.cuh (jit/structs.py), so these
// structs hold plain fields only. Strides count bytes.
#pragma once
#include "common/ptx.cuh"

// Division by a run-time constant as one multiplication: see divide().
struct Divisor {
  u32 multiplier, shift;
  int value;
};

struct Matrices {
  char* data;
  i64 batch_stride, row_stride, column_stride;
};

struct Maps {
  TensorMap whole, last;  // `last` has a shorter box, for the rows left over at the matrix's end
};

// Cuts units of work into even runs: the first `larger` runs have one more unit than `least`. See first_of().
struct Runs {
  int least, larger;
};

// As Groups in backends/interface.py. Python reads these codes from here.
enum Form { COUNTS, ENDS, SIZES, LABELS, SLOTS };
struct Groups {
  char* data;
  i64 stride;
  int count, form;
  int is_int64;  // the entries' type; else int32
  int limit;     // the length of the axis that the groups cut
  Divisor alignment;
};

// One modulus of the Ozaki scheme. An integer's residue is that of `offset` plus its bytes times their weights.
struct Modulus {
  u32 weights[3];  // four bytes for each word of the integer
  u32 offset;
  float value, reciprocal;  // the latter rounded up
};

// n / d for 0 <= n < 2^31.
DEVICE int divide(int n, const Divisor& d) { return u64(u32(n)) * d.multiplier >> d.shift; }
DEVICE int remainder(int n, const Divisor& d) { return n - divide(n, d) * d.value; }

DEVICE int first_of(const Runs& runs, int index) { return index * runs.least + min(index, runs.larger); }

DEVICE char* element(const Matrices& m, int batch, int row, int column) {
  return m.data + batch * m.batch_stride + row * m.row_stride + column * m.column_stride;
}
