// Rounds an operand to integers, one for each item, and writes their residues as signed bytes.
// Row m of `powers` has modulus m, and then what 2^0, 2^1, ... count for under it.

#define INTEGER_WIDTH options.x

KERNEL split(MATRICES(values), MATRICES(norms), MATRICES(balance), MATRICES(powers), MATRICES(residues), const int4 options) {
  const Matrix x = MATRIX(values, 0), powers = MATRIX(powers, 0);
  uint place = get_group_id(0);
  const int k = take(&place, ceil_div(x.columns, ITEMS)) * ITEMS + (int)get_local_id(0), row = place;
  if (k >= x.columns) return;

  const ulong bits = *AT(Bits, x, row, k);
  const Magnitude value = balanced(bits, MATRIX(balance, 0), k);
  const int exponent = value.exponent + shift_for(INTEGER_WIDTH, *AT(int, MATRIX(norms, 0), 0, row));
  const ulong kept = exponent < 0 ? rounding_shift(value.mantissa, -exponent) : value.mantissa;
  const int raised = 1 + least(most(exponent, 0), 95);  // only a row of zeros goes further
  const uint low = kept & 0x3ffff, middle = kept >> 18 & 0x3ffff, high = kept >> 36;

  for (int m = 0; m < powers.rows; ++m) {
    global const int* const entries = AT(int, powers, m, 0);
    const int modulus = entries[0];
    const int remainder = (low * entries[raised] + middle * entries[raised + 18] + high * entries[raised + 36]) % modulus;
    const int residue = bits & SIGN ? modulus - remainder : remainder;
    *AT(char, MATRIX(residues, m), row, k) = residue < 128 ? residue : residue - modulus;
  }
}
