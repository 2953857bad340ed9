"""The main loops of the product. Each gives a tuple of the tile's parts, from the top.

A side of a tile is its operand's data and scales, its matrix, its first row, and the end of the rows that count.
"""

import triton
import triton.language as tl

from finegemm.backends.triton.kernels.indexing import at
from finegemm.backends.triton.kernels.numbers import INTERPRETED, for_tensor_cores, restoring


@triton.jit
def _scales_of(side: tl.tuple, rows: tl.tensor, block: tl.tensor, ROWS_PER_SCALE: tl.constexpr) -> tl.tensor:
    _, scales, batch, first, end = side
    return at(scales, batch, tl.minimum(first + rows, end - 1) // ROWS_PER_SCALE, block)


@triton.jit
def _load(
    side: tl.tuple,
    boxes: tl.tensor_descriptor,
    skipped: tl.tensor,
    first_k: tl.tensor,
    done: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
) -> tl.tensor:
    data, _, batch, first, end = side
    if boxes is None:
        rows, depths = first + skipped + tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
        wanted = rows < end if WHOLE_STEPS else (rows < end) & (depths < length - done)
        values = tl.load(at(data, batch, rows, first_k + depths) + done * data[3], wanted, other=0.0)
    else:
        values = boxes.load([batch, first + skipped, first_k + done]).reshape(ROWS, DEPTH)
    return values


@triton.jit
def sum_in_parts(
    a: tl.tuple,
    b: tl.tuple,
    a_boxes: tl.tensor_descriptor,
    b_boxes: tl.tensor_descriptor,
    first_k: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
    A_ROWS_PER_SCALE: tl.constexpr,
    B_ROWS_PER_SCALE: tl.constexpr,
    DECODING: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
) -> tl.tuple:
    """In FP8 the parts take turns with the registers for one K block's sum."""
    totals, first_block = (tl.zeros((ROWS, COLUMNS), tl.float32),) * PARTS, first_k // DEPTH
    # Such tiles lie within one block. Narrower ones may be a's rows, which start anywhere.
    columns = 0 if B_ROWS_PER_SCALE > 1 and (COLUMNS == 64 or COLUMNS == 128) else tl.arange(0, COLUMNS)
    for step in tl.range(0, tl.cdiv(length, DEPTH), num_stages=STAGES, loop_unroll_factor=UNROLL):
        y = _load(b, b_boxes, 0, first_k, step * DEPTH, length, COLUMNS, DEPTH, WHOLE_STEPS)
        y, sums = for_tensor_cores(y, DECODING).T, ()
        if b[1] is not None:
            column_scales = tl.load(_scales_of(b, columns, first_block, B_ROWS_PER_SCALE) + step * b[1][3])
        for part in tl.static_range(PARTS):
            x = _load(a, a_boxes, part * ROWS, first_k, step * DEPTH, length, ROWS, DEPTH, WHOLE_STEPS)
            x = for_tensor_cores(x, DECODING)
            if a[1] is None:
                total = tl.dot(x, y, totals[part])
            else:
                rows = part * ROWS + tl.arange(0, ROWS)
                row_scales = tl.load(_scales_of(a, rows, first_block, A_ROWS_PER_SCALE) + step * a[1][3])[:, None]
                total = totals[part] + tl.dot(x, y) * restoring(row_scales * column_scales, DECODING)
                if PARTS > 1 and not INTERPRETED:  # or else the compiler starts the next part first, and spills
                    total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, is_pure=False, pack=1)
            sums += (total,)
        totals = sums
    return totals


@triton.jit
def sum_in_ways(
    a: tl.tuple,
    b: tl.tuple,
    first_k: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WAYS: tl.constexpr,
    STAGES: tl.constexpr,
    A_ROWS_PER_SCALE: tl.constexpr,
    B_ROWS_PER_SCALE: tl.constexpr,
    DECODING: tl.constexpr,
) -> tl.tuple:
    """For a few rows in FP8. Each warp sums K blocks of its own, so a narrow tile still keeps many bytes in flight."""
    ways, depths = tl.arange(0, WAYS)[:, None, None], tl.arange(0, 128)
    rows, columns = tl.arange(0, ROWS)[None, None, :], tl.arange(0, COLUMNS)[None, :, None]
    xs = at(a[0], a[2], a[3] + rows, first_k + ways * 128 + depths[None, :, None])
    ys = at(b[0], b[2], b[3] + columns, first_k + ways * 128 + depths[None, None, :])
    row_scales = _scales_of(a, rows, first_k // 128 + ways, A_ROWS_PER_SCALE)
    column_scales = _scales_of(b, columns if B_ROWS_PER_SCALE == 1 else 0, first_k // 128 + ways, B_ROWS_PER_SCALE)
    sums = tl.zeros((WAYS, COLUMNS, ROWS), tl.float32)
    for block in tl.range(0, tl.cdiv(length, 128), WAYS, num_stages=STAGES):
        rest = length - (block + ways) * 128
        y = tl.load(ys + block * 128 * b[0][3], (b[3] + columns < b[4]) & (depths[None, None, :] < rest), other=0.0)
        x = tl.load(xs + block * 128 * a[0][3], (a[3] + rows < a[4]) & (depths[None, :, None] < rest), other=0.0)
        scales = tl.load(row_scales + block * a[1][3], rest > 0, other=0.0)
        scales *= tl.load(column_scales + block * b[1][3], rest > 0, other=0.0)
        sums += tl.dot(for_tensor_cores(y, DECODING), for_tensor_cores(x, DECODING)) * restoring(scales, DECODING)
    return (tl.sum(sums, 0).T,)
