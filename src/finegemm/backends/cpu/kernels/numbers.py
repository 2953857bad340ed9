"""Conversions between FP32 vectors and the bits of narrower numbers. None goes through FP32's slow subnormals."""

import math
import struct

import torch

from finegemm.backends.cpu.code import F16, F32, I8, I16, I32, Type, Value, as_value, least, look_up, look_up_128, where
from finegemm.backends.cpu.target import Target
from finegemm.base.formats import E4M3, E8M0

MAGNITUDE, INFINITY = 0x7FFFFFFF, 0x7F800000
DECODED_SCALE, QUICK_SCALE = 2.0**-8, 2.0**-117


def bits_of(dtype: torch.dtype) -> Type:
    return {1: I8, 2: I16, 4: I32}[dtype.itemsize]


def _from_fp16(bits: Value, target: Target) -> Value:
    if target.converts_fp16:
        return bits.view(F16).to(F32)
    wide = bits.to(I32)
    magnitude = wide & 0x7FFF
    rebiased = (magnitude << 13) + (127 - 15 << 23)
    normal = where(magnitude >= 0x7C00, rebiased | INFINITY, rebiased)
    return (where(magnitude < 0x400, (magnitude.to(F32) * 2.0**-24).view(I32), normal) | wide & ~MAGNITUDE).view(F32)


def decoded(e4m3: Value, target: Target) -> Value:
    """The values times DECODED_SCALE: moved up by 7 bits, they are FP16, subnormals included."""
    moved = e4m3.to(I16) << 7
    # Only FP16's top exponent bit is wrong: it copies the sign, and should be set for NaN. Only NaN carries into it.
    return _from_fp16(moved ^ (moved + 0x80 & 0x4000), target)


def _halves_of_runs(count: int) -> list[list[int]]:
    """Bytes change places quickest within their run of 16."""
    return [[i for i in range(count) if i // 8 % 2 == half] for half in (0, 1)]


def shuffled_order(count: int) -> list[int]:
    """Of the lanes of `decoded_quickly`."""
    return [i for half in _halves_of_runs(count) for i in (*half[::2], *half[1::2])]


def joined_bytes(low: Value, high: Value) -> list[Value]:
    """Two registers of 16-bit lanes."""
    count = low.type.count
    return [low.pick([j for i in half for j in (i, count + i)], high).view(I16) for half in _halves_of_runs(count)]


def decoded_in_pairs(e4m3: Value) -> list[Value]:
    """Two registers of BF16 from one, in an order of their own."""
    magnitudes = [(8 * (i >= 8) + i % 8) * 2.0 ** (max(i // 8, 1) - 10) for i in range(127)]
    fp32 = struct.pack("<128f", *magnitudes, math.nan)
    low, high = (look_up_128(list(fp32[byte::4]), e4m3) for byte in (2, 3))
    return [half.view(F32) for half in joined_bytes(low, high | e4m3 & -0x80)]


def paired(first: Value, second: Value) -> Value:
    """Lanes of two BF16 values, from FP32 ones that need no rounding."""
    return (second.view(I32) | first.view(I32) >> 16 & 0xFFFF).view(F32)


def unpaired(bf16: Value) -> tuple[Value, Value]:
    """The even values and the odd ones, in FP32."""
    pairs = bf16.view(I32)
    return (pairs << 16).view(F32), (pairs & -0x10000).view(F32)


def decoded_quickly(e4m3: Value, target: Target) -> list[Value]:
    """Four registers from one, by integer instructions alone. They hold the values times QUICK_SCALE, which makes the
    smallest one FP32's smallest normal number. NaN becomes a number."""
    magnitudes = e4m3 & 0x7F
    # Five bits of exponent and three of mantissa, for the subnormals and the first normal value. The rest count on.
    normalised = 0, 8, 16, 20, 24, 26, 28, 30, 32
    codes = magnitudes + look_up([code - i for i, code in enumerate(normalised)], least(magnitudes, 8), target.look_up)
    signs = (e4m3.view(I16) >> 4 & 0x0808).view(I8)
    return [values for half in joined_bytes(codes, signs) for values in unpaired(half << 4)]


def _rounded(x: Value, bias: int, mantissa_bits: int) -> Value:
    """The magnitudes' bits in that format, to the nearest and ties to even, if its exponents had no end."""
    magnitude, dropped = x.view(I32) & MAGNITUDE, 23 - mantissa_bits
    normal = magnitude + (bias - 127 << 23) + (1 << dropped - 1) - 1 + (magnitude >> dropped & 1) >> dropped
    # The last bit of this number is worth the smallest subnormal, so adding it rounds.
    rounder = as_value(2.0 ** (1 - bias + dropped), F32)
    subnormal = (magnitude.view(F32) + rounder).view(I32) - rounder.view(I32)
    return where(magnitude < 128 - bias << 23, subnormal, normal)


def encoded(x: Value) -> Value:
    """As e4m3. Quantised values never pass its largest, so all that does is NaN."""
    return (least(_rounded(x, 7, 3), 0x7F) | x.view(I32) >> 24 & 0x80).to(I8)


def widened(bits: Value, dtype: torch.dtype, target: Target) -> Value:
    if dtype == torch.float16:
        return _from_fp16(bits, target)
    if dtype == E4M3:
        return decoded(bits, target) * (1 / DECODED_SCALE)
    if dtype == E8M0:  # FP32's exponent, but for the two ends: 2^-127 and NaN
        moved = (bits.to(I32) & 0xFF) << 23
        return where(moved.equals(0) | moved.equals(INFINITY), moved | 1 << 22, moved).view(F32)
    if dtype == torch.uint8:  # zero points, which are subtracted from four bytes at once
        return ((bits.to(I32) & 0xFF) * 0x01010101).view(F32)
    return (bits.to(I32) << 16 if dtype == torch.bfloat16 else bits).view(F32)


def narrowed(x: Value, dtype: torch.dtype, target: Target) -> Value:
    bits = x.view(I32)
    is_nan = bits & MAGNITUDE > INFINITY
    if dtype == torch.float32:
        return bits
    if dtype == torch.bfloat16:
        return where(is_nan, 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16).to(I16)
    if target.converts_fp16:
        return x.to(F16).view(I16)
    return (where(is_nan, 0x7E00, least(_rounded(x, 15, 10), 0x7C00)) | bits >> 16 & 0x8000).to(I16)
