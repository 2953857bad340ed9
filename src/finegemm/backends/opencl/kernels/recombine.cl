// Recovers each integer X of a product from its residues r, exactly, and rounds it once. An item takes one.
//
// The left operand's residues were inverted, so X = sum(r * period / modulus) - round(sum(r / modulus)) * period.
// Row m of `terms` has 2^26 / modulus, and then the words of period / modulus. Its last row has those of -period.

#define A_WIDTH options.x
#define B_WIDTH options.y
#define NEGATED options.z
#define EACH_WORD _Pragma("unroll") for (int i = 0; i < WORDS; ++i)

KERNEL recombine(MATRICES(products), MATRICES(terms), MATRICES(a_norms), MATRICES(b_norms), MATRICES(addend), MATRICES(out),
                 const int4 options) {
  const Matrix out = MATRIX(out, 0), terms = MATRIX(terms, 0), addend = MATRIX(addend, 0);
  uint place = get_group_id(0);
  const int column = take(&place, ceil_div(out.columns, ITEMS)) * ITEMS + (int)get_local_id(0), row = place;
  if (column >= out.columns) return;

  ulong words[WORDS];  // of 32 bits, lowest first, once they are carried
  uint turns = 1 << 25;
  EACH_WORD words[i] = 0;
  for (int m = 0; m < terms.rows; ++m) {
    global const uint* const entries = AT(uint, terms, m, 0);
    const uint factor = m < products_layout.batch ? *AT(uchar, MATRIX(products, m), row, column) : turns >> 26;
    turns += factor * entries[0];
    EACH_WORD words[i] += (ulong)factor * entries[1 + i];
  }
  ulong carry = 0;
  EACH_WORD carry += words[i], words[i] = (uint)carry, carry >>= 32;
  const bool negative = words[WORDS - 1] >> 31;
  carry = 1;
  if (negative) EACH_WORD carry += (uint)~words[i], words[i] = (uint)carry, carry >>= 32;

  // Up to 63 leading bits, of which the lowest is set if any below it is. So they round as X does.
  ulong leading = 0;
  int exponent = 0;
#pragma unroll
  for (int i = WORDS - 1; i >= 0; --i) {
    const int taken = least(63 - bit_length(leading), 32);
    leading = leading << taken | sticky_shift(words[i], 32 - taken), exponent += 32 - taken;
  }

  const int a_norm = *AT(int, MATRIX(a_norms, 0), 0, row), b_norm = *AT(int, MATRIX(b_norms, 0), 0, column);
  ulong result = nearest(leading, exponent - shift_for(A_WIDTH, a_norm) - shift_for(B_WIDTH, b_norm));
  if (negative != (NEGATED != 0)) result |= SIGN;
  if (most(a_norm, b_norm) == NOT_FINITE) result = NOT_A_NUMBER;
  *AT(Bits, out, row, column) = addend.rows ? sum_of(result, *AT(Bits, addend, row, column)) : result;
}
