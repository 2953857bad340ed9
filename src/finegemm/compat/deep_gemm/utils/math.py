"""Casts to FP8 and FP4 with DeepGEMM's rounding, whose smallest scale is far larger than `finegemm.quantize`'s."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from finegemm.backends.interface import Quantization
from finegemm.base import integers
from finegemm.base.formats import E4M3, E8M0, ROW_BLOCK, SCALE_TYPES, fp8
from finegemm.base.layout import Layout
from finegemm.base.quantized import unchecked
from finegemm.base.tracing import check_memory, is_traced
from finegemm.compat.deep_gemm._arguments import check_axes, entry
from finegemm.compat.deep_gemm._knobs import knobs
from finegemm.compat.deep_gemm._operands import MXFP4, stored_shape
from finegemm.compat.deep_gemm._operations import operation
from finegemm.ops import quantize
from finegemm.ops.checks import RESULT_TYPES, check_shape, check_tensor
from finegemm.ops.dispatch.plan import Plan
from finegemm.ops.indexer import FP4_TYPES
from finegemm.reference.quantize import LARGEST_E2M1, LARGEST_E4M3, encoded

__all__ = [
    "align",
    "cast_back_from_fp4",
    "ceil_div",
    "ceil_to_ue8m0",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp4",
    "per_token_cast_to_fp8",
    "transpose_packed_fp4",
    "unpack_ue8m0_from_int",
]


_SMALLEST_AMAX = 1e-4

# Callers may name the arguments, so these keep DeepGEMM's.


def ceil_div(x: int, y: int) -> int:
    return integers.ceil_div(x, y)


def align(x: int, y: int) -> int:
    return integers.round_up(x, y)


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """The least power of two that is at least |x|, within 2^-126 and 2^127."""
    bits = x.float().abs().view(torch.int32)
    return (((bits >> 23) + (bits & 0x7FFFFF != 0)).clamp(1, 254) << 23).view(torch.float32)


def is_ue8m0(x: Tensor) -> Tensor:
    """Where a byte stands for an FP32 scale. Engines unpack the byte 0 to 0 or 2^-127, and 255 to infinity or NaN."""
    return (x.view(torch.int32) & ~0x7F800000 == 0) | (x == 2.0**-127) | x.isnan()


def _packed(powers: Tensor) -> Tensor:
    exponents = (powers.view(torch.int32) >> 23).to(torch.uint8)
    padded = pad(exponents, (0, -powers.shape[-1] % 4))
    return padded.flatten().view(torch.int32).view(*powers.shape[:-1], padded.shape[-1] // 4)


def pack_ue8m0_to_int(x: Tensor) -> Tensor:
    """The exponents of each four neighbouring powers of two, lowest byte first. Zeros fill the last word.

    Any other value becomes NaN. It cannot be an error, since the scales of padding rows are uninitialised.
    """
    check_memory(x=x)
    return _packed(torch.where(is_ue8m0(x := x.float()), x, torch.nan))


def unpack_ue8m0_from_int(packed_sf: Tensor) -> Tensor:
    exponents = packed_sf[..., None] >> torch.arange(0, 32, 8, device=packed_sf.device, dtype=torch.int32) & 0xFF
    return (exponents.flatten(-2) << 23).view(torch.float32)


def _scales(values: Tensor, axes: Sequence[int], largest: float) -> Tensor:
    """One over `axes`, which it keeps."""
    return (values.abs().amax(tuple(axes), keepdim=True) if axes else values.abs()).clamp(min=_SMALLEST_AMAX) / largest


def _to_fp8(values: Tensor, axes: Sequence[int], use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    scales = _scales(values, axes, LARGEST_E4M3)
    scales = ceil_to_ue8m0(scales) if use_ue8m0 else scales
    return (values * (1 / scales)).to(E4M3), scales


def _for_fp4(values: Tensor, axes: Sequence[int], use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """The values that are left to round. FP4 has no NaN, so a value that is not finite shows in its scale."""
    scales = _scales(values, axes, LARGEST_E2M1)
    scales = torch.where(scales.isfinite(), ceil_to_ue8m0(scales) if use_ue8m0 else scales, torch.nan)
    ratios = values * (1 / scales)
    return torch.where(ratios.abs() > 0.25, ratios, 0), scales  # DeepGEMM writes no -0


def _cast_in_blocks(
    x: Tensor, height: int, width: int, use_ue8m0: bool, cast: Callable[..., tuple[Tensor, Tensor]] = _to_fp8
) -> tuple[Tensor, Tensor]:
    if x.ndim != 2:
        raise RuntimeError(f"x has shape {tuple(x.shape)}; expected two axes")
    if min(height, width) < 1:
        raise RuntimeError(f"gran_k is {min(height, width)}; expected a positive int")
    check_memory(x=x)
    rows, columns = x.shape
    padded = pad(x, (0, -columns % width, 0, -rows % height)).float()
    data, scales = cast(
        padded.reshape(ceil_div(rows, height), height, ceil_div(columns, width), width), (1, 3), use_ue8m0
    )
    return data.reshape(padded.shape)[:rows, :columns].contiguous(), scales[:, 0, :, 0].contiguous()


def _check_packable(use_ue8m0: bool) -> None:
    if not use_ue8m0:
        raise RuntimeError("use_packed_ue8m0 is True, but only powers of two can be packed; set use_ue8m0 too")


@operation(tensors=1)
def _cast_rows(plan: Plan, x: Layout, use_ue8m0: bool) -> list[Layout]:
    """In one kernel, since layers do it on every call."""
    format = fp8(ROW_BLOCK, use_ue8m0)
    data, scales = plan.contiguous(x.shape, E4M3), plan.contiguous(format.scales_shape(x.shape), torch.float32)
    job = Quantization(x.matrices, data.matrices, scales.matrices, format, smallest_amax=_SMALLEST_AMAX)
    plan.submit(job, partial(quantize.work_of, x.shape))
    return [data, scales]


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    if use_packed_ue8m0:
        _check_packable(use_ue8m0)
    usual = x.is_cuda and x.ndim == 2 and x.dtype in RESULT_TYPES and x.numel() and gran_k == 128
    if usual and not is_traced():
        data, scales = _cast_rows((x,), (bool(use_ue8m0),), knobs)
    else:
        data, scales = _cast_in_blocks(x, 1, gran_k, use_ue8m0)
    return data, _packed(scales) if use_packed_ue8m0 else scales


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    return _cast_in_blocks(x, gran_k, gran_k, use_ue8m0)


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    return _cast_in_blocks(x, gran_k, 1, use_ue8m0)


def per_custom_dims_cast_to_fp8(x: Tensor, dims: Sequence[int], use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """One scale for each index of `dims`."""
    check_memory(x=x)
    kept = {dim % x.ndim for dim in dims}
    data, scales = _to_fp8(x.float(), [axis for axis in range(x.ndim) if axis not in kept], use_ue8m0)
    return data, scales.squeeze()


@entry
def per_token_cast_to_fp4(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """The data is int8 [m, n / 2]. Unlike MXFP4's usual exponent, this one never clips."""
    check_axes(2, "x", x)
    if x.shape[1] % 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected an even number of columns, since two share a byte")
    if use_packed_ue8m0:
        _check_packable(use_ue8m0)
    ratios, scales = _cast_in_blocks(x, 1, gran_k, use_ue8m0, _for_fp4)
    return encoded(ratios, MXFP4).view(torch.int8), _packed(scales) if use_packed_ue8m0 else scales


def _codes(name: str, packed: Tensor) -> Tensor:
    check_axes(2, name, packed)
    check_tensor(name, packed, FP4_TYPES)
    check_memory(**{name: packed})
    return packed.view(torch.uint8)


@entry
def cast_back_from_fp4(packed: Tensor, sf: Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False) -> Tensor:
    """In FP32. The type of `sf` tells whether it is packed."""
    if not isinstance(gran_k, int) or gran_k < 1:
        raise ValueError(f"gran_k is {gran_k!r}; expected a positive int")
    codes, format = _codes("packed", packed), MXFP4.in_blocks((1, gran_k))
    check_tensor("sf", sf, (torch.int32,) if use_packed_ue8m0 else (torch.int32, *SCALE_TYPES))
    shape = format.values_shape(codes.shape)
    check_shape("sf", sf, stored_shape(shape, format, sf.dtype), f"packed, with gran_k={gran_k},", packed)
    check_memory(sf=sf)
    if sf.dtype == torch.int32:
        sf = sf[..., None].view(E8M0).flatten(1)[:, : format.scales_shape(shape)[1]]
    return unchecked(codes, sf, format).dequantize()


@entry
def transpose_packed_fp4(a: Tensor) -> Tensor:
    """From [m, n / 2] to [n, m / 2]: rows become neighbours in a byte."""
    codes = _codes("a", a)
    if len(a) % 2:
        raise ValueError(f"a has shape {tuple(a.shape)}; expected an even number of rows, since two will share a byte")
    even, odd = codes[::2].mT, codes[1::2].mT
    return torch.stack((even & 15 | odd << 4, even >> 4 | odd & 0xF0), 1).flatten(0, 1).contiguous().view(a.dtype)
