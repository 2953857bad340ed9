// Adds up the totals of K's parts in a fixed order. An item takes four neighbours; the parts' rows are padded to that.

KERNEL add_parts(MATRICES(parts), MATRICES(bias), MATRICES(out), const int4 options) {
  uint place = get_group_id(0);
  const int column = 4 * (take(&place, ceil_div(out_layout.columns, 4 * ITEMS)) * ITEMS + (int)get_local_id(0));
  const int row = take(&place, out_layout.rows), batch = place;
  if (column >= out_layout.columns) return;
  float4 totals = (float4)(0.0f);
  for (int part = 0; part < PARTS; ++part) totals += *AT(float4, MATRIX(parts, batch * PARTS + part), row, column);
  finish_four(MATRIX(out, batch), MATRIX(bias, batch), ACCUMULATES, row, column, totals);
}
