"""The main loops of the product. Each gives a tuple of the tile's parts, which divide its rows, from the top.

A side of a tile is its operand's data and scales, its matrix, its first row, and the end of the rows that count.
"""

import triton
import triton.language as tl

from finegemm.backends.triton.kernels.decoding import decoded, restored
from finegemm.backends.triton.kernels.indexing import at
from finegemm.backends.triton.kernels.numbers import INTERPRETED, for_tensor_cores, restoring


@triton.jit
def _scales_of(side: tl.tuple, rows: tl.tensor, step: tl.tensor, ROWS_PER_SCALE: tl.constexpr) -> tl.tensor:
    """In FP8 a K step is one scale block long."""
    _, scales, batch, first, end = side
    return at(scales, batch, tl.minimum(first + rows, end - 1) // ROWS_PER_SCALE, step)


@triton.jit
def _load(
    side: tl.tuple,
    tma: tl.tensor_descriptor,
    skipped: tl.tensor,
    first_k: tl.tensor,
    done: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
) -> tl.tensor:
    data, _, batch, first, end = side
    if tma is None:
        rows, depths = first + skipped + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_K)[None, :]
        wanted = rows < end if WHOLE_STEPS else (rows < end) & (depths < length - done)
        values = tl.load(at(data, batch, rows, first_k + depths) + done * data[3], wanted, other=0.0)
    else:
        values = tma.load([batch, first + skipped, first_k + done]).reshape(ROWS, BLOCK_K)
    return values


@triton.jit
def sum_in_parts(
    a: tl.tuple,
    b: tl.tuple,
    a_tma: tl.tensor_descriptor,
    b_tma: tl.tensor_descriptor,
    first_k: tl.tensor,
    length: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PARTS: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
    A_ROWS_PER_SCALE: tl.constexpr,
    B_ROWS_PER_SCALE: tl.constexpr,
    DECODING: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
) -> tl.tuple:
    """In FP8 the parts take turns with the registers for one K step's sum."""
    totals, first_step = (tl.zeros((BLOCK_M, BLOCK_N), tl.float32),) * PARTS, first_k // BLOCK_K
    # Such tiles lie within one scale block. Narrower ones may be a's rows, which start anywhere.
    columns = 0 if B_ROWS_PER_SCALE > 1 and (BLOCK_N == 64 or BLOCK_N == 128) else tl.arange(0, BLOCK_N)
    for step in tl.range(0, tl.cdiv(length, BLOCK_K), num_stages=STAGES, loop_unroll_factor=UNROLL):
        y = _load(b, b_tma, 0, first_k, step * BLOCK_K, length, BLOCK_N, BLOCK_K, WHOLE_STEPS)
        y, sums = for_tensor_cores(y, DECODING).T, ()
        if b[1] is not None:
            column_scales = tl.load(_scales_of(b, columns, first_step, B_ROWS_PER_SCALE) + step * b[1][3])
        for part in tl.static_range(PARTS):
            x = _load(a, a_tma, part * BLOCK_M, first_k, step * BLOCK_K, length, BLOCK_M, BLOCK_K, WHOLE_STEPS)
            x = for_tensor_cores(x, DECODING)
            if a[1] is None:
                total = tl.dot(x, y, totals[part])
            else:
                rows = part * BLOCK_M + tl.arange(0, BLOCK_M)
                row_scales = tl.load(_scales_of(a, rows, first_step, A_ROWS_PER_SCALE) + step * a[1][3])[:, None]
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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WAYS: tl.constexpr,
    STAGES: tl.constexpr,
    A_ROWS_PER_SCALE: tl.constexpr,
    B_ROWS_PER_SCALE: tl.constexpr,
    DECODING: tl.constexpr,
) -> tl.tuple:
    """For a few rows in FP8. Each warp sums K steps of its own, so a narrow tile still keeps many bytes in flight."""
    ways, depths = tl.arange(0, WAYS)[:, None, None], tl.arange(0, 128)
    rows, columns = tl.arange(0, BLOCK_M)[None, None, :], tl.arange(0, BLOCK_N)[None, :, None]
    xs = at(a[0], a[2], a[3] + rows, first_k + ways * 128 + depths[None, :, None])
    ys = at(b[0], b[2], b[3] + columns, first_k + ways * 128 + depths[None, None, :])
    row_scales = _scales_of(a, rows, first_k // 128 + ways, A_ROWS_PER_SCALE)
    column_scales = _scales_of(b, columns if B_ROWS_PER_SCALE == 1 else 0, first_k // 128 + ways, B_ROWS_PER_SCALE)
    sums = tl.zeros((WAYS, BLOCK_N, BLOCK_M), tl.float32)
    for step in tl.range(0, tl.cdiv(length, 128), WAYS, num_stages=STAGES):
        rest = length - (step + ways) * 128
        y = tl.load(ys + step * 128 * b[0][3], (b[3] + columns < b[4]) & (depths[None, None, :] < rest), other=0.0)
        x = tl.load(xs + step * 128 * a[0][3], (a[3] + rows < a[4]) & (depths[None, :, None] < rest), other=0.0)
        scales = tl.load(row_scales + step * a[1][3], rest > 0, other=0.0)
        scales *= tl.load(column_scales + step * b[1][3], rest > 0, other=0.0)
        sums += tl.dot(for_tensor_cores(y, DECODING), for_tensor_cores(x, DECODING)) * restoring(scales, DECODING)
    return (tl.sum(sums, 0).T,)


@triton.jit
def _dealt(tile: tl.tensor, WAYS: tl.constexpr, ADJACENT: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """K in another order, which changes no product if both operands have it.

    The tensor cores deal K out to four lanes, ADJACENT values at a time. In this order each lane gets 32 weights
    that lie together and share a scale, and gets them in the decoder's pairs. So no weight moves between registers.
    """
    ROWS: tl.constexpr = tile.shape[0]
    LENGTH: tl.constexpr = tile.shape[1]
    tile = tile.reshape(ROWS, LENGTH * BITS // 32, 2, 16 // BITS).permute(0, 1, 3, 2)
    tile = tile.reshape(ROWS, LENGTH // 128, 4, 32 // ADJACENT, ADJACENT).permute(0, 1, 3, 2, 4)
    tile = tile.reshape(ROWS, WAYS, LENGTH // WAYS).permute(1, 0, 2) if WAYS > 1 else tile.reshape(ROWS, LENGTH)
    return for_tensor_cores(tile, "none")


@triton.jit
def sum_widening(
    a: tl.tuple,
    b: tl.tuple,
    global_scale: tl.tuple,
    first_k: tl.tensor,
    length: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WAYS: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
    ADJACENT: tl.constexpr,
    ENCODING: tl.constexpr,
) -> tl.tuple:
    """The weights `b` are decoded in registers, and so take the tensor cores' first operand."""
    LENGTH: tl.constexpr = WAYS * BLOCK_K
    sums = tl.zeros((WAYS, BLOCK_N, BLOCK_M) if WAYS > 1 else (BLOCK_N, BLOCK_M), tl.float32)
    for step in tl.range(0, tl.cdiv(length, LENGTH), num_stages=STAGES, loop_unroll_factor=UNROLL):
        x = _load(a, None, 0, first_k, step * LENGTH, length, BLOCK_M, LENGTH, False)
        y = decoded(b, first_k + step * LENGTH, BLOCK_N, LENGTH, WAYS, x.dtype, ENCODING)
        x, y = _dealt(x, WAYS, ADJACENT, ENCODING.bits), _dealt(y, WAYS, ADJACENT, ENCODING.bits)
        # Without the addition Triton reshapes x in shared memory, and fails to compile if x is column-major.
        sums = tl.dot(y, x.permute(0, 2, 1) if WAYS > 1 else (x + 0.0).T, sums)
    total = (tl.sum(sums, 0) if WAYS > 1 else sums).T
    if length > 0:  # rows in no group have no weights
        total = restored(total, b, global_scale, ENCODING)
    return (total,)
