"""The product in every format, dense or grouped. A program makes one tile of the result."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from finegemm.backends.triton.kernels.groups import ends_of, entry, rows_in_slot, rows_with_label, span_of
from finegemm.backends.triton.kernels.indexing import at, divide, own_tile
from finegemm.backends.triton.kernels.numbers import narrowed, widened
from finegemm.backends.triton.kernels.sums import sum_in_parts, sum_in_ways, sum_widening


@triton.jit
def _pdl_wait(PDL: tl.constexpr, PDL_TRIGGER: tl.constexpr) -> None:
    """Under programmatic dependent launch, nothing may be read or written before this."""
    if PDL:
        gdc_wait()  # for every program of the kernel before, which may write our operands or read our result's memory
    if PDL_TRIGGER:
        gdc_launch_dependents()


@triton.jit
def _finish(
    total: tl.tensor,
    targets: tl.tensor,
    biases: tl.tensor,
    wanted: tl.tensor,
    added: tl.tensor,
    ACCUMULATE: tl.constexpr,
) -> None:
    if biases is not None:
        total += widened(tl.load(biases, added, other=0.0))
    if ACCUMULATE:
        total += widened(tl.load(targets, added, other=0.0))
    tl.store(targets, narrowed(total, targets.dtype.element_ty), wanted)


@triton.jit
def product(
    a: tl.tuple,
    a_scales: tl.tuple,
    a_tma: tl.tensor_descriptor,
    b: tl.tuple,
    b_scales: tl.tuple,
    b_tma: tl.tensor_descriptor,
    zero_points: tl.tuple,
    global_scale: tl.tuple,
    widths: tl.tuple,
    out: tl.tuple,
    bias: tl.tuple,
    groups: tl.tuple,
    shape: tl.tuple,
    tiles: tl.tuple,
    splits: tl.tuple,
    steps: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PARTS: tl.constexpr,
    WAYS: tl.constexpr,
    SWAPPED: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
    A_ROWS_PER_SCALE: tl.constexpr,
    B_ROWS_PER_SCALE: tl.constexpr,
    DECODING: tl.constexpr,
    ENCODING: tl.constexpr,
    ADJACENT: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    FORM: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROOM: tl.constexpr,
    CUTS_K: tl.constexpr,
    FLAT: tl.constexpr,
    CLEARS_TAIL: tl.constexpr,
    PDL: tl.constexpr,
    PDL_TRIGGER: tl.constexpr,
) -> None:
    """Each split of K has `steps` K steps of BLOCK_K, and a matrix of its own in `out`."""
    m, n, k = shape
    layer, slot, tile_column = own_tile(tiles)
    _pdl_wait(PDL, PDL_TRIGGER)
    group, split = divide(layer, splits)
    a_batch, first_row, end_row, first_k = group, slot.to(tl.int64) * BLOCK_M, m, split * steps * BLOCK_K
    length, is_tail = tl.minimum(k - first_k, steps * BLOCK_K), tl.full((), False, tl.int1)

    if CUTS_K:
        first_k, end = span_of(ends_of(groups, FORM, ALIGNMENT, ROOM), group)
        length = end - first_k
        if a_scales is not None:
            first_k = (first_k // 128 + (group if FORM == "ends" else 0)) * 128
            length = tl.minimum(tl.cdiv(length, 128) * 128, k - first_k)
        if FLAT:
            a = a[0] + first_k.to(tl.int64) * (m - 1), 0, length, 1
            b = b[0] + first_k.to(tl.int64) * (n - 1), 0, length, 1
    elif FORM == "counts":
        end_row = tl.minimum(tl.maximum(entry(groups, group), 0), m).to(tl.int32)
    elif FORM is not None:
        if FORM == "labels":
            group, first_row, end_row = rows_with_label(groups, slot, BLOCK_M, ALIGNMENT)
        else:
            group, first_row, end_row = rows_in_slot(ends_of(groups, FORM, ALIGNMENT, ROOM), slot, BLOCK_M)
        is_tail = group >= groups[2]
        length, end_row = tl.where(is_tail, 0, length), tl.where(is_tail, end_row * CLEARS_TAIL, end_row)
    if first_row >= end_row:
        return

    top, left_edge = first_row.to(tl.int32), tile_column * BLOCK_N
    left, right = (a, a_scales, a_batch, top, end_row), (b, b_scales, group, left_edge, n)
    if ENCODING is not None:
        weights = b, b_scales, group, left_edge, n, zero_points, widths
        totals = sum_widening(
            left, weights, global_scale, first_k, length, BLOCK_M, BLOCK_N, BLOCK_K, WAYS, STAGES, UNROLL,
            ADJACENT, ENCODING,
        )  # fmt: skip
    elif WAYS > 1:
        totals = sum_in_ways(
            left, right, first_k, length, BLOCK_M, BLOCK_N, WAYS, STAGES, A_ROWS_PER_SCALE, B_ROWS_PER_SCALE, DECODING
        )
    elif SWAPPED:
        totals = sum_in_parts(
            right, left, b_tma, a_tma, first_k, length, BLOCK_N, BLOCK_M, BLOCK_K, 1, STAGES, UNROLL,
            B_ROWS_PER_SCALE, A_ROWS_PER_SCALE, DECODING, WHOLE_STEPS,
        )  # fmt: skip
        totals = (totals[0].T,)
    else:
        totals = sum_in_parts(
            left, right, a_tma, b_tma, first_k, length, BLOCK_M // PARTS, BLOCK_N, BLOCK_K, PARTS, STAGES, UNROLL,
            A_ROWS_PER_SCALE, B_ROWS_PER_SCALE, DECODING, WHOLE_STEPS,
        )  # fmt: skip

    columns = left_edge + tl.arange(0, BLOCK_N)[None, :]
    for part in tl.static_range(PARTS):
        rows = top + part * (BLOCK_M // PARTS) + tl.arange(0, BLOCK_M // PARTS)[:, None]
        biases = None if bias is None else at(bias, group, rows * 0, columns)
        wanted, added = (rows < end_row) & (columns < n), (rows < tl.where(is_tail, 0, end_row)) & (columns < n)
        _finish(totals[part], at(out, layer, rows, columns), biases, wanted, added, ACCUMULATE)


@triton.jit
def add_splits(
    sums: tl.tuple,
    out: tl.tuple,
    bias: tl.tuple,
    shape: tl.tuple,
    tiles: tl.tuple,
    splits: tl.tensor,
    SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    PDL: tl.constexpr,
    PDL_TRIGGER: tl.constexpr,
) -> None:
    """A tile is BLOCK_N of one row. All its loads are in flight together."""
    batch, row, tile_column = own_tile(tiles)
    columns = tile_column * BLOCK_N + tl.arange(0, BLOCK_N)
    end, total = tl.where(row < shape[0], shape[1], 0), tl.zeros((BLOCK_N,), tl.float32)
    _pdl_wait(PDL, PDL_TRIGGER)
    for split in tl.static_range(SPLITS):
        present = columns < tl.where(split < splits, end, 0)  # the interpreter cannot `&` with a scalar comparison
        total += tl.load(at(sums, batch * splits + split, row, columns), present, other=0.0)
    biases = None if bias is None else at(bias, 0, 0, columns)
    _finish(total, at(out, batch, row, columns), biases, columns < end, columns < end, ACCUMULATE)
