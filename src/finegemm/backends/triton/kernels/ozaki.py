"""The steps of emulated products, as emulator.py says. They need no fast FP64 unit.

`values` is an operand's bits, as matrices of integers, and `balance` may be None.
"""

import triton
import triton.language as tl

from finegemm.backends import emulator
from finegemm.backends.triton.kernels.indexing import at, own_tile

UNIT, ALL_ZERO, NOT_FINITE = map(tl.constexpr, (emulator.UNIT, emulator.ALL_ZERO, emulator.NOT_FINITE))
UNIT_BITS = tl.constexpr(emulator.UNIT.bit_length() - 1)
LIMB_BITS, DIGIT_BITS = tl.constexpr(12), tl.constexpr(16)  # eight limbs times signed bytes add up exactly in FP32
LIMB_MASK, DIGIT_MASK = tl.constexpr(0xFFF), tl.constexpr(0xFFFF)
ROUNDER = tl.constexpr(1.5 * 2**23)  # added to an FP32 value, it leaves the nearest integer in the lowest bits
SAFE_TERMS = tl.constexpr(1 << 16)  # so many products of signed bytes fit an int32
SUM_SCALE = tl.constexpr(2.0**28)


@triton.jit
def _magnitudes(bits: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As mantissa * 2^exponent, and whether they are finite."""
    FRACTION_BITS: tl.constexpr = 52 if bits.dtype == tl.int64 else 23
    INFINITE_FIELD: tl.constexpr = 2047 if bits.dtype == tl.int64 else 255
    field = (bits >> FRACTION_BITS).to(tl.int32) & INFINITE_FIELD
    mantissa = bits & ((1 << FRACTION_BITS) - 1) | (tl.minimum(field, 1).to(bits.dtype) << FRACTION_BITS)
    return mantissa, tl.maximum(field, 1) - (INFINITE_FIELD // 2 + FRACTION_BITS), field < INFINITE_FIELD


@triton.jit
def _tile(
    values: tl.tuple, balance: tl.tensor, rows: tl.tensor, columns: tl.tensor, shape: tl.tuple
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The bits, and their magnitudes with the balance."""
    bits = tl.load(at(values, 0, rows, columns), (rows < shape[0]) & (columns < shape[1]), other=0)
    mantissa, exponent, finite = _magnitudes(bits)
    if balance is not None:
        exponent += tl.load(balance + columns, columns < shape[1], other=0)
    return bits, mantissa, exponent, finite


@triton.jit
def _rough_log(integer: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """A float's bits, read as a fixed-point number, are a lower bound of its logarithm."""
    return (integer.to(tl.float32).to(tl.int32, bitcast=True) >> (23 - UNIT_BITS)) + (exponent - 127) * UNIT


@triton.jit
def _from_rough_log(log: tl.tensor) -> tl.tensor:
    return (tl.maximum(log + 127 * UNIT, 0) << (23 - UNIT_BITS)).to(tl.float32, bitcast=True)


@triton.jit
def _log_above(value: tl.tensor) -> tl.tensor:
    """The margin covers the bits that a rough log drops, and the error of log2."""
    return tl.ceil(tl.log2(tl.maximum(value, 1.0)) * UNIT).to(tl.int32) + 4


@triton.jit
def survey(
    values: tl.tuple,
    balance: tl.tensor,
    norms: tl.tensor,
    largest: tl.tensor,
    shape: tl.tuple,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One pass finds each row's top, and the next adds up integers, so that the order does not matter."""
    height, k = shape
    rows, columns = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K)[None, :]
    tops = tl.full((BLOCK_M, BLOCK_K), ALL_ZERO, tl.int32)
    for first in range(0, k, BLOCK_K):
        _, mantissa, exponent, finite = _tile(values, balance, rows[:, None], first + columns, shape)
        log = tl.where(mantissa == 0, ALL_ZERO, _rough_log(mantissa, exponent))
        tops = tl.maximum(tops, tl.where(finite, log, NOT_FINITE))
    top = tl.max(tops, 1)
    base = top & -UNIT

    counts, lowest = tl.zeros((BLOCK_M, BLOCK_K), tl.int32), tl.full((BLOCK_M, BLOCK_K), NOT_FINITE, tl.int32)
    logs = tl.zeros((BLOCK_M, BLOCK_K), tl.int64)
    ones, squares = logs, logs
    for first in range(0, k, BLOCK_K):
        _, mantissa, exponent, _ = _tile(values, balance, rows[:, None], first + columns, shape)
        counted, log = mantissa != 0, _rough_log(mantissa, exponent) - base[:, None]
        lowest = tl.minimum(lowest, tl.where(counted, _rough_log(mantissa & -mantissa, exponent), NOT_FINITE))
        magnitude = tl.where(counted, _from_rough_log(log), 0.0)
        counts, logs = counts + counted, logs + tl.where(counted, log, 0)
        ones += (magnitude * SUM_SCALE).to(tl.int32)
        squares += (magnitude * magnitude * SUM_SCALE).to(tl.int32)

    count = tl.sum(counts, 1)  # it also makes up for what each term lost to rounding
    one_norm = _log_above((tl.sum(ones, 1) + count).to(tl.float32) / SUM_SCALE)
    two_norm = (_log_above((tl.sum(squares, 1) + count).to(tl.float32) / SUM_SCALE) + 5) >> 1
    above = _log_above(_from_rough_log(top - base))
    sag = ((count.to(tl.int64) * above - tl.sum(logs, 1) + (k - 1)) // k).to(tl.int32)
    norm = tl.where(tl.abs(top) == NOT_FINITE, top, base + two_norm)
    tl.store(norms + rows, norm, rows < height)
    if largest is not None:
        fields = norm, k - count, norm - tl.min(lowest, 1), sag, two_norm - above + sag, one_norm - above + sag
        for i in tl.static_range(len(fields)):
            tl.atomic_max(largest + i, tl.max(tl.where(count > 0, fields[i], 0 if i else ALL_ZERO)), sem="relaxed")


@triton.jit
def _shifts(operand: tl.tuple, rows: tl.tensor, height: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """And the norms."""
    norms = tl.load(operand[0] + rows, rows < height, other=0)
    return (operand[1] - norms) >> UNIT_BITS, norms


@triton.jit
def _moved(integer: tl.tensor, up: tl.tensor) -> tl.tensor:
    """integer * 2^up, rounded down, modulo the type's range. The integer's top bit is clear."""
    MOST: tl.constexpr = integer.dtype.primitive_bitwidth - 1
    return (integer >> tl.minimum(tl.maximum(-up, 0), MOST)) << tl.minimum(tl.maximum(up, 0), MOST)


@triton.jit
def split(
    values: tl.tuple,
    balance: tl.tensor,
    scaling: tl.tuple,
    residues: tl.tensor,
    moduli: tl.tensor,
    shape: tl.tuple,
    count: tl.tensor,
    BLOCK_M: tl.constexpr,
    LIMBS: tl.constexpr,
) -> None:
    """A program takes BLOCK_M rows of a chunk: 128 of K. Residues are signed, and lie as [modulus, chunk, row, 128].

    `scaling` is the norms and the width. A row of `moduli` has one of them, its reciprocal, and each limb's residue.
    """
    height, chunks = shape[0], tl.cdiv(shape[1], 128)
    chunk, depths = tl.program_id(0) % chunks, tl.arange(0, 128)[None, :]
    rows = ((tl.program_id(0) // chunks).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    bits, mantissa, exponent, _ = _tile(values, balance, rows, chunk.to(tl.int64) * 128 + depths, shape)
    exponent += _shifts(scaling, rows, height)[0]
    nudged = tl.maximum(mantissa - 1 + (_moved(mantissa, exponent) & 1), 0)  # one less sends a tie down, to even
    kept = tl.where(exponent < 0, (_moved(nudged, exponent + 1) + 1) >> 1, mantissa)
    limbs = ()
    for i in tl.static_range(LIMBS):
        limb = _moved(kept, tl.maximum(exponent, 0) - i * LIMB_BITS).to(tl.int32) & LIMB_MASK
        limbs += (tl.where(bits < 0, -limb, limb).to(tl.float32),)

    targets = residues + (chunk.to(tl.int64) * height + rows) * 128 + depths
    for _ in range(count):
        total = limbs[0] * tl.load(moduli + 2)
        for i in tl.static_range(1, LIMBS):
            total += limbs[i] * tl.load(moduli + 2 + i)
        quotient = total * tl.load(moduli + 1) + ROUNDER - ROUNDER
        residue = total - quotient * tl.load(moduli) + ROUNDER
        tl.store(targets, residue.to(tl.int32, bitcast=True).to(tl.int8), rows < height)
        targets, moduli = targets + chunks.to(tl.int64) * height * 128, moduli + 2 + LIMBS


@triton.jit
def _remainders(sums: tl.tensor, modulus: tl.tensor) -> tl.tensor:
    """From 0 up. The first quotient may be off by one, which the second mends."""
    reciprocal = 1 / modulus.to(tl.float32)
    near = sums - (sums.to(tl.float32) * reciprocal).to(tl.int32) * modulus
    near -= (near.to(tl.float32) * reciprocal + ROUNDER - ROUNDER).to(tl.int32) * modulus
    return tl.where(near < 0, near + modulus, near)


@triton.jit
def multiply(
    a: tl.tensor,
    b: tl.tensor,
    products: tl.tensor,
    moduli: tl.tensor,
    shape: tl.tuple,
    tiles: tl.tuple,
    skipped: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    IS_LONG: tl.constexpr,
) -> None:
    """The products' residues are unsigned, and lie as [modulus, row, column], in rows padded to a multiple of 128."""
    m, n, chunks = shape
    layer, tile_row, tile_column = own_tile(tiles)
    if tile_row * BLOCK_M >= m - skipped:
        return
    which, pitch = layer.to(tl.int64), tl.cdiv(n, 128) * 128
    rows, columns = tile_row * BLOCK_M + tl.arange(0, BLOCK_M), tile_column * BLOCK_N + tl.arange(0, BLOCK_N)
    depths, modulus = tl.arange(0, BLOCK_K)[None, :], tl.load(moduli + which)
    left = a + (which * chunks * m + tl.minimum(skipped + rows, m - 1))[:, None] * 128 + depths
    right = b + (which * chunks * n + tl.minimum(columns, n - 1))[:, None] * 128 + depths

    sums, steps = tl.zeros((BLOCK_M, BLOCK_N), tl.int32), chunks * (128 // BLOCK_K)
    for first in range(0, steps if IS_LONG else 1, SAFE_TERMS // BLOCK_K):
        for step in range(first, tl.minimum(steps, first + SAFE_TERMS // BLOCK_K)):
            chunk, within = tl.cast(step // (128 // BLOCK_K), tl.int64) * 128, step % (128 // BLOCK_K) * BLOCK_K
            x, y = tl.load(left + (chunk * m + within)), tl.load(right + (chunk * n + within))
            sums = tl.dot(x, y.T, sums, out_dtype=tl.int32)
        sums = _remainders(sums, modulus)
    targets = products + (which * (m - skipped) + rows)[:, None] * pitch + columns[None, :]
    tl.store(targets, sums.to(tl.uint8), (rows < m - skipped)[:, None] & (columns < pitch)[None, :])


@triton.jit
def _carried(digits: tl.tuple, sign: tl.tensor) -> tuple[tl.tuple, tl.tensor]:
    """The integers times the sign in proper digits, and whether they are negative."""
    proper, carry = (), 0
    for i in tl.static_range(len(digits)):
        carry += digits[i] * sign
        proper, carry = proper + (carry & DIGIT_MASK,), carry >> DIGIT_BITS
    return proper, carry < 0


@triton.jit
def _rounded(digits: tl.tuple, exponent: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The bits of the nearest values to digits * 2^exponent."""
    PRECISION: tl.constexpr = 53 if dtype == tl.int64 else 24
    INFINITE_FIELD: tl.constexpr = 2047 if dtype == tl.int64 else 255
    LOWEST: tl.constexpr = 2 - INFINITE_FIELD // 2 - PRECISION
    top, place = digits[0], tl.zeros_like(digits[0])
    for i in tl.static_range(1, len(digits)):
        top, place = tl.where(digits[i] > 0, digits[i], top), tl.where(digits[i] > 0, i * DIGIT_BITS, place)
    length = place + (top.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 126
    dropped = tl.maximum(length - PRECISION, LOWEST - exponent)
    # Two more bits than are kept: the half, and whether anything lies below it.
    kept, lost = tl.zeros(top.shape, dtype), tl.zeros_like(top)
    for i in tl.static_range(len(digits)):
        up = i * DIGIT_BITS + 2 - dropped
        down = tl.minimum(tl.maximum(-up, 0), DIGIT_BITS)
        kept |= (digits[i] >> down).to(dtype) << tl.minimum(tl.maximum(up, 0), PRECISION + 2)
        lost |= digits[i] & ((1 << down) - 1)
    kept |= tl.minimum(lost, 1)
    mantissa, steps = (kept + 1 + ((kept >> 2) & 1)) >> 2, exponent + dropped - LOWEST
    bits = tl.where(
        steps < INFINITE_FIELD - 1, (steps.to(dtype) << (PRECISION - 1)) + mantissa, INFINITE_FIELD << (PRECISION - 1)
    )
    return tl.where(top > 0, bits, 0)


@triton.jit
def recombine(
    products: tl.tensor,
    terms: tl.tensor,
    a: tl.tuple,
    b: tl.tuple,
    out: tl.tuple,
    addend: tl.tuple,
    shape: tl.tuple,
    count: tl.tensor,
    negated: tl.tensor,
    BLOCK_M: tl.constexpr,
    DIGITS: tl.constexpr,
) -> None:
    """X = sum(r * period / modulus) - round(sum(r / modulus)) * period, since one operand's residues were inverted.

    A row of `terms` has the bits of a modulus' reciprocal, then the digits of its cofactor; the last has the period's.
    `a` and `b` are norms and a width.
    """
    m, n = shape
    across = tl.cdiv(n, 128)
    rows = ((tl.program_id(0) // across).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    columns = (tl.program_id(0) % across * 128 + tl.arange(0, 128))[None, :]
    sources = products + rows * (across * 128) + columns
    turns, digits = tl.zeros((BLOCK_M, 128), tl.float32), (tl.zeros((BLOCK_M, 128), tl.int32),) * DIGITS
    for _ in tl.range(count, loop_unroll_factor=4):
        residue, more = tl.load(sources, rows < m, other=0).to(tl.int32), ()
        turns += residue.to(tl.float32) * tl.load(terms).to(tl.float32, bitcast=True)
        for i in tl.static_range(DIGITS):
            more += (digits[i] + residue * tl.load(terms + 1 + i),)
        digits, sources, terms = more, sources + (across * 128).to(tl.int64) * m, terms + 1 + DIGITS
    integers = ()
    for i in tl.static_range(DIGITS):
        integers += (digits[i] - (turns + 0.5).to(tl.int32) * tl.load(terms + 1 + i),)
    negative = _carried(integers, 1)[1]

    REAL: tl.constexpr = out[0].dtype.element_ty
    BITS: tl.constexpr = tl.int64 if tl.float64 == REAL else tl.int32
    row_shifts, row_norms = _shifts(a, rows, m)
    column_shifts, column_norms = _shifts(b, columns, n)
    bits = _rounded(_carried(integers, tl.where(negative, -1, 1))[0], -row_shifts - column_shifts, BITS)
    bits |= (negative != (negated != 0)).to(BITS) << (BITS.primitive_bitwidth - 1)
    result = tl.where(tl.maximum(row_norms, column_norms) == NOT_FINITE, -1, bits).to(REAL, bitcast=True)
    wanted = (rows < m) & (columns < n)
    if addend is not None:
        result += tl.load(at(addend, 0, rows, columns), wanted)
    tl.store(at(out, 0, rows, columns), result, wanted)
