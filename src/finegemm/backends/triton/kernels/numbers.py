"""Narrow floats, for GPUs that lack them and for Triton's interpreter, which gets them wrong."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# Four codes become a 256th of their values, in the tensor cores' own registers. Times 35840 only NaN's overflows.
_HALVES_IN_PTX = tl.constexpr(
    "{ .reg .b32 t, large, zero; mov.b32 large, 0x78607860; mov.b32 zero, 0;"
    + "".join(
        f"prmt.b32 t, $2, 0, {selector}; shl.b32 t, t, 7; and.b32 {pair}, t, 0xbf80bf80;"
        f"mul.rn.f16x2 t, {pair}, large; fma.rn.f16x2 {pair}, t, zero, {pair};"
        for pair, selector in (("$0", "0x9180"), ("$1", "0xb3a2"))
    )
    + "}"
)


@triton.jit
def restoring(scales: tl.tensor, DECODING: tl.constexpr) -> tl.tensor:
    """Makes up for the factors that `for_tensor_cores` leaves out of both operands."""
    return scales * (65536 if DECODING == "ptx" else 4 if DECODING == "fnuz" else 1)


@triton.jit
def halves_of(codes: tl.tensor) -> tl.tensor:
    """e4m3's fields, moved into FP16's, give a 256th of the value. Only NaN carries into the top exponent bit."""
    moved = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080
    return (moved | ((moved + 0x80) & 0x4000)).to(tl.float16, bitcast=True) * 256


@triton.jit
def fnuz_of(codes: tl.tensor) -> tl.tensor:
    """The codes of half the values in MI300's format, where 0x80 is NaN, and 0x7F and 0xFF are numbers."""
    return tl.where((codes & 0x7F) == 0x7F, 0x80, tl.where(codes == 0x80, 0, codes)).to(tl.uint8)


@triton.jit
def for_tensor_cores(x: tl.tensor, DECODING: tl.constexpr) -> tl.tensor:
    """Bytes are e4m3 codes."""
    if x.dtype != tl.uint8:
        if INTERPRETED:
            x = widened(x)
    elif DECODING == "fnuz":
        x = fnuz_of(x).to(tl.float8e4b8, bitcast=True)
    elif DECODING == "ptx":
        x = tl.inline_asm_elementwise(_HALVES_IN_PTX, "=r,=r,r", [x], tl.float16, is_pure=True, pack=4)
    else:
        x = halves_of(x)
        if INTERPRETED:
            x = x.to(tl.float32)
    return x


@triton.jit
def codes_of(x: tl.tensor) -> tl.tensor:
    """The nearest e4m3 values to FP32 ones that are NaN or below 464."""
    bits = x.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude + ((magnitude >> 20) & 1) + (0x7FFFF - (120 << 23))) >> 20
    subnormal = (magnitude.to(tl.float32, bitcast=True) + 2.0**14).to(tl.int32, bitcast=True)  # rounds to 2^-9
    code = tl.where(magnitude < (121 << 23), subnormal & 0xF, tl.minimum(normal, 0x7F))
    return (code | ((bits >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def narrowed(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        x = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)
