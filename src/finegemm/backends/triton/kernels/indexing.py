"""From programs to tiles, and from indices to addresses."""

import triton
import triton.language as tl


@triton.jit
def divide(index: tl.tensor, divisor: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """The quotient and the remainder. A real division would delay a small product's first load."""
    value, multiplier, shift = divisor
    quotient = ((index.to(tl.int64) * multiplier) >> shift).to(tl.int32)
    return quotient, index - quotient * value


@triton.jit
def own_tile(tiles: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its matrix, row and column. The tiles of a swizzle group run together, and so share their loads in L2."""
    height, across, swizzle_groups = tiles
    rest, row = divide(tl.program_id(0), height)
    rest, column = divide(rest, across)
    layer, swizzle_group = divide(rest, swizzle_groups)
    return layer, swizzle_group * height[0] + row, column


@triton.jit
def at(matrices: tl.tuple, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    data, batch_stride, row_stride, column_stride = matrices
    start = data + tl.cast(batch, tl.int64) * batch_stride
    return start + tl.cast(rows, tl.int64) * row_stride + tl.cast(columns, tl.int64) * column_stride
