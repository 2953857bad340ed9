"""From the codes of any format to 16-bit values, two at a time: a pair is the two halves of a uint32.

Weights are a tuple of their data, scales, matrix, first row, end of rows, zero points, and the widths of the data
and of the scales.
"""

import triton
import triton.language as tl

from finegemm.backends.triton.kernels.indexing import at, own_tile
from finegemm.backends.triton.kernels.numbers import halves_of, narrowed, widened

BOTH = tl.constexpr(0x10001)  # times 16 bits, it repeats them
SIGNS = tl.constexpr(0x80008000)
# So much smaller, an e4m3 scale times the difference in bias still fits 16 bits, which saves a multiplication.
HEADROOM = tl.constexpr(256.0)


@triton.jit
def _unpacked(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(HALF, bitcast=True)


@triton.jit
def _repeated(x: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return narrowed(x, HALF).to(tl.uint16, bitcast=True).to(tl.uint32) * BOTH


@triton.jit
def _fma(x: tl.tensor, y: tl.tensor, z: tl.tensor, HALF: tl.constexpr, IN_PTX: tl.constexpr) -> tl.tensor:
    """Of pairs. Triton's own arithmetic would take one value at a time."""
    y, z = tl.cast(y, tl.uint32).broadcast_to(x.shape), tl.cast(z, tl.uint32).broadcast_to(x.shape)
    if IN_PTX:
        PTX: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if HALF.is_bf16() else "fma.rn.f16x2 $0, $1, $2, $3;"
        pairs = tl.inline_asm_elementwise(PTX, "=r,r,r,r", [x, y, z], tl.uint32, is_pure=True, pack=1)
    else:
        exact = widened(_unpacked(x, HALF)) * widened(_unpacked(y, HALF)) + widened(_unpacked(z, HALF))
        low, high = narrowed(exact, HALF).to(tl.uint16, bitcast=True).to(tl.uint32).split()
        pairs = low | (high << 16)
    return pairs


@triton.jit
def _inserted(codes: tl.tensor, MASK: tl.constexpr, BITS: tl.constexpr, IN_PTX: tl.constexpr) -> tl.tensor:
    """With two constants, ptxas would take two instructions."""
    mask, bits = tl.full(codes.shape, MASK * BOTH, tl.uint32), tl.full(codes.shape, BITS, tl.uint32)
    if IN_PTX:
        PTX: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xea;"
        pairs = tl.inline_asm_elementwise(PTX, "=r,r,r,r", [codes, mask, bits], tl.uint32, is_pure=True, pack=1)
    else:
        pairs = (codes & mask) | bits
    return pairs


@triton.jit
def _integers(codes: tl.tensor, zero_points: tl.tensor, HALF: tl.constexpr, ENCODING: tl.constexpr) -> tl.tensor:
    """Codes become the last bits of a power of two, which is then subtracted."""
    ONE: tl.constexpr = (HALF.exponent_bias << HALF.fp_mantissa_width) * BOTH
    POWER: tl.constexpr = ONE + (HALF.fp_mantissa_width << HALF.fp_mantissa_width) * BOTH
    if ENCODING.bits == 4:
        pairs = _inserted(tl.join(codes, codes >> 4), 15, POWER, ENCODING.in_ptx)
        offsets = tl.cast(zero_points, tl.uint32) * BOTH + (POWER + SIGNS)
    else:  # the top bit means -128
        pairs = _inserted(codes[:, :, :, :, None], 127, POWER, ENCODING.in_ptx)
        offsets = _inserted(codes[:, :, :, :, None], 128, POWER + SIGNS, ENCODING.in_ptx)
    return _fma(pairs, ONE, offsets, HALF, ENCODING.in_ptx)


@triton.jit
def _floats(codes: tl.tensor, HALF: tl.constexpr, ENCODING: tl.constexpr) -> tl.tensor:
    """The fields move into the wider float's, subnormals too. The values are too small by the difference in bias."""
    if ENCODING.bits == 8:
        SHIFT: tl.constexpr = HALF.fp_mantissa_width - 3
        moved = (codes << SHIFT) & ((127 << SHIFT) * BOTH)
        is_nan = (moved + (BOTH << SHIFT)) & (BOTH << (SHIFT + 7))  # only NaN carries out of its fields
        pairs = ((moved + is_nan * ((1 << (8 - SHIFT)) - 1)) | ((codes << 8) & SIGNS))[:, :, :, :, None]
    elif HALF.is_bf16():  # one multiplication moves the magnitude and the sign
        pairs = tl.join((codes & (0x0F * BOTH)) * 0x1040, (codes & (0xF0 * BOTH)) * 0x104) & (0x81C0 * BOTH)
    else:  # there the two would overlap
        nibbles = tl.join(codes, codes >> 4)
        pairs = ((nibbles << 9) & (0x0E00 * BOTH)) | ((nibbles << 12) & SIGNS)
    return pairs


@triton.jit
def _scale_values(stored: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    if ENCODING.scale_type == "e8m0":  # 2^-127 is subnormal, and the last code is NaN
        bits = stored.to(tl.int32) << 23
        stored = tl.where(bits == 0x7F800000, 0x7FC00000, tl.maximum(bits, 0x400000)).to(tl.float32, bitcast=True)
    elif ENCODING.scale_type == "e4m3":
        stored = halves_of(stored)
    return widened(stored)


@triton.jit
def _words(weights: tl.tuple, rows: tl.tensor, k: tl.tensor, LENGTH: tl.constexpr, ENCODING: tl.constexpr) -> tl.tensor:
    data, _, batch, _, end, _, widths = weights
    PER_BYTE: tl.constexpr = 8 // ENCODING.bits
    offsets = k // (4 * PER_BYTE) + tl.arange(0, LENGTH // (4 * PER_BYTE))[None, :]
    if ENCODING.in_words:
        starts = at(data, batch, rows, 0).to(tl.pointer_type(tl.uint32))
        words = tl.load(starts + offsets, (rows < end) & (offsets < widths[0] // 4), other=0)
    else:
        words = tl.zeros((rows.shape[0], offsets.shape[1]), tl.uint32)
        for byte in tl.static_range(4):
            wanted = (rows < end) & (4 * offsets + byte < widths[0])
            words |= tl.load(at(data, batch, rows, 4 * offsets + byte), wanted, other=0).to(tl.uint32) << (8 * byte)
    return words


@triton.jit
def _load_by_lane(sources: tl.tensor, wanted: tl.tensor, WAYS: tl.constexpr, EACH: tl.constexpr) -> tl.tensor:
    """A load of [rows, runs], in a shape that Triton deals to the threads as the tensor cores need it: a lane has EACH
    runs. A load that is not pipelined imposes its layout on the weights, which would pass through shared memory."""
    ROWS: tl.constexpr = sources.shape[0]
    RUNS: tl.constexpr = sources.shape[1] * sources.shape[2]
    WARPS: tl.constexpr = 4 if WAYS == 1 and ROWS >= 64 else 1  # down the rows
    SHAPE: tl.constexpr = (ROWS // (16 * WARPS), WARPS, 2, 8, WAYS, RUNS // (4 * WAYS * EACH), 4, EACH)
    sources = sources.reshape(SHAPE).permute(0, 2, 5, 7, 4, 1, 3, 6)
    wanted = wanted.reshape(SHAPE).permute(0, 2, 5, 7, 4, 1, 3, 6)
    found = tl.load(sources.reshape(ROWS * RUNS), wanted.reshape(ROWS * RUNS), other=0)
    return found.reshape(sources.shape).permute(0, 5, 1, 6, 4, 2, 7, 3)


@triton.jit
def _of_runs(
    part: tl.tuple,
    weights: tl.tuple,
    rows: tl.tensor,
    k: tl.tensor,
    LENGTH: tl.constexpr,
    WAYS: tl.constexpr,
    ENCODING: tl.constexpr,
) -> tl.tensor:
    """Scales or zero points: one for each run, which is 32 values or a smaller group.

    Triton pipelines only loads of four bytes or more a thread. So it must see the alignment, and large groups repeat.
    """
    _, _, batch, _, end, _, widths = weights
    VECTOR: tl.constexpr = ENCODING.scale_vector
    SPAN: tl.constexpr = LENGTH if ENCODING.span > LENGTH else ENCODING.span
    SPANS: tl.constexpr = LENGTH // SPAN
    REPEATS: tl.constexpr = (SPAN + 31) // 32
    spans = (k // LENGTH * SPANS + tl.arange(0, SPANS))[None, :, None]
    groups = (spans // (ENCODING.group // SPAN)).broadcast_to(1, SPANS, REPEATS)
    aligned = part[0], part[1] // VECTOR * VECTOR, part[2] // VECTOR * VECTOR, part[3]
    sources = at(aligned, batch, rows[:, :, None] // ENCODING.rows_per_scale, groups)
    wanted = (rows[:, :, None] < end) & (groups < widths[1] // VECTOR * VECTOR)
    BITS: tl.constexpr = part[0].dtype.element_ty.primitive_bitwidth
    PER_THREAD: tl.constexpr = rows.shape[0] * SPANS * REPEATS // (32 * WAYS if WAYS > 1 else 128)
    if WAYS == 0 or (VECTOR > 1 and ENCODING.group == SPAN and SPANS * BITS >= 32 and PER_THREAD * BITS >= 32):
        found = tl.load(sources, wanted, other=0)
    else:
        found = _load_by_lane(sources, wanted, WAYS, 32 * SPANS * REPEATS // LENGTH)
    # With the new axes in the reshape, Triton 3.9 deals K out otherwise than `_adjacent_values` expects.
    return found.reshape(rows.shape[0], SPANS * REPEATS)[:, :, None, None, None]


@triton.jit
def decoded(
    weights: tl.tuple,
    k: tl.tensor,
    ROWS: tl.constexpr,
    LENGTH: tl.constexpr,
    WAYS: tl.constexpr,
    DTYPE: tl.constexpr,
    ENCODING: tl.constexpr,
) -> tl.tensor:
    """The tile from `k` on, a multiple of LENGTH, rounded once. WAYS is the product's, or 0 outside of one.

    It lacks the global scale, and in a product all that `restored` makes up for.
    """
    HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_fp32() else DTYPE
    RUNS: tl.constexpr = LENGTH // (32 if ENCODING.span > 32 else ENCODING.span)
    FOLDED: tl.constexpr = WAYS > 0 and ENCODING.scale_type == "e4m3"
    rows = weights[3] + tl.arange(0, ROWS)[:, None]
    words = _words(weights, rows, k, LENGTH, ENCODING)
    codes = tl.join(words, words >> 8).reshape(ROWS, RUNS, words.shape[1] // RUNS, 2)

    if ENCODING.element == "uint4" or ENCODING.element == "int8":
        zero_points = 8 if weights[5] is None else _of_runs(weights[5], weights, rows, k, LENGTH, WAYS, ENCODING)
        pairs = _integers(codes, zero_points, HALF, ENCODING)
    else:
        pairs = _floats(codes, HALF, ENCODING)
        if not FOLDED:
            EXPONENT: tl.constexpr = 2 * HALF.exponent_bias - (1 if ENCODING.bits == 4 else 7)
            pairs = _fma(pairs, (EXPONENT << HALF.fp_mantissa_width) * BOTH, SIGNS, HALF, ENCODING.in_ptx)

    if WAYS > 0 and ENCODING.is_rowwise:
        values = _unpacked(pairs, HALF)
    else:
        stored = _of_runs(weights[1], weights, rows, k, LENGTH, WAYS, ENCODING)
        scales = _scale_values(stored, ENCODING)
        if FOLDED:
            scales *= 2.0 ** (HALF.exponent_bias - 1) / HEADROOM
        if DTYPE == HALF and (FOLDED or stored.dtype == HALF or (ENCODING.scale_type == "e8m0" and HALF.is_bf16())):
            values = _unpacked(_fma(pairs, _repeated(scales, HALF), SIGNS, HALF, ENCODING.in_ptx), HALF)
        else:
            values = narrowed(widened(_unpacked(pairs, HALF)) * scales[:, :, :, :, :, None], DTYPE)
    return values.permute(0, 1, 2, 5, 3, 4).reshape(ROWS, LENGTH)


@triton.jit
def restored(sums: tl.tensor, weights: tl.tuple, global_scale: tl.tuple, ENCODING: tl.constexpr) -> tl.tensor:
    """Times what `decoded` leaves out of a product's weights, one row of which gives each column."""
    _, scales, batch, first, end, _, _ = weights
    if ENCODING.is_rowwise:
        rows = tl.minimum(first + tl.arange(0, sums.shape[1])[None, :], end - 1)
        sums *= _scale_values(tl.load(at(scales, batch, rows // ENCODING.rows_per_scale, 0)), ENCODING)
    if ENCODING.scale_type == "e4m3":
        sums *= HEADROOM
    if global_scale is not None:
        sums *= tl.load(at(global_scale, batch, 0, 0))
    return sums


@triton.jit
def dequantize(
    x: tl.tuple,
    x_scales: tl.tuple,
    zero_points: tl.tuple,
    global_scale: tl.tuple,
    out: tl.tuple,
    shape: tl.tuple,
    widths: tl.tuple,
    tiles: tl.tuple,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ENCODING: tl.constexpr,
) -> None:
    batch, slot, tile_column = own_tile(tiles)
    top, left_edge = slot * BLOCK_M, tile_column * BLOCK_N
    weights = x, x_scales, batch, top, shape[0], zero_points, widths
    DTYPE: tl.constexpr = out[0].dtype.element_ty
    if global_scale is None:
        values = decoded(weights, left_edge, BLOCK_M, BLOCK_N, 0, DTYPE, ENCODING)
    else:
        values = decoded(weights, left_edge, BLOCK_M, BLOCK_N, 0, tl.float32, ENCODING)
        values = narrowed(values * tl.load(at(global_scale, batch, 0, 0)), DTYPE)
    rows, columns = top + tl.arange(0, BLOCK_M)[:, None], left_edge + tl.arange(0, BLOCK_N)[None, :]
    tl.store(at(out, batch, rows, columns), values, (rows < shape[0]) & (columns < shape[1]))
