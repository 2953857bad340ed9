// Surveys the rows (backends/emulator.py), one for each item. Its sums are in fixed point, and rounded up.

// A lower bound of a nonzero's logarithm, by under 0.087: its leading bits stand for their own logarithm.
INLINE int rough_log(Magnitude x) {
  const int length = bit_length(x.mantissa);
  return (x.exponent + length - 2) * UNIT + (int)(x.mantissa << (64 - length) >> (63 - UNIT_BITS));
}

// An upper bound, by one to three units. The margin covers the conversion and the error of log2.
INLINE int log_above(ulong x) {
  const int length = bit_length(x);
  const float leading = (float)(uint)(x << (64 - length) >> 40) * 0x1p-23f;
  return (length - 1) * UNIT + (int)(log2(leading) * UNIT + 0.5f) + 2;
}

KERNEL survey(MATRICES(values), MATRICES(balance), MATRICES(table), const int4 options) {
  const Matrix x = MATRIX(values, 0), balance = MATRIX(balance, 0), table = MATRIX(table, 0);
  const int row = get_global_id(0);
  if (row >= x.rows) return;

  long logs = 0;
  int count = 0, top = ALL_ZERO, lowest = NOT_FINITE;
  bool finite = true;
  for (int k = 0; k < x.columns; ++k) {
    const ulong bits = *AT(Bits, x, row, k);
    const Magnitude value = balanced(bits, balance, k);
    if (value.mantissa == 0) continue;
    const int rough = rough_log(value);
    finite = finite && is_finite(bits), ++count, logs += rough, top = most(top, rough);
    lowest = least(lowest, value.exponent + bit_length(value.mantissa & -value.mantissa) - 1);
  }

  int fields[6] = {count ? NOT_FINITE : ALL_ZERO, 0, 0, 0, 0, 0};
  if (count && finite) {
    const int base = (top >> UNIT_BITS) - 30;  // over 2^base, the largest magnitude has 31 bits
    ulong largest = 0, sum = 0, squares = 0;
    for (int k = 0; k < x.columns; ++k) {
      const Magnitude value = balanced(*AT(Bits, x, row, k), balance, k);
      if (value.mantissa == 0) continue;
      const int up = value.exponent - base;
      const ulong above = 1 + (up >= 0 ? value.mantissa << up : value.mantissa >> least(-up, 63));
      largest = max(largest, above), sum += above, squares += (above * above >> 30) + 1;
    }
    // The norms get the larger margin, since the top is taken off them.
    const int peak = log_above(largest), two_norm = log_above(squares) / 2 + 15 * UNIT + 4, one_norm = log_above(sum) + 4;
    const int sag = ((long)count * (base * UNIT + peak) - logs + x.columns - 1) / x.columns, norm = base * UNIT + two_norm;
    fields[0] = norm, fields[1] = x.columns - count, fields[2] = norm - lowest * UNIT;
    fields[3] = sag, fields[4] = two_norm - peak + sag, fields[5] = one_norm - peak + sag;
  }
  for (int i = 0; i < 6; ++i) *AT(int, table, i, row) = fields[i];
}
